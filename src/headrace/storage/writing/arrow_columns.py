"""Between NumPy arrays and Arrow columns.

Arrow's own conversions import pandas where it is installed, which takes longer than a small job. So the common
types are made from their buffers.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_FEW_TEXTS = 10_000
"""Arrow encodes more than these so much faster that its import pays."""


def arrow_column(values: NDArray[Any]) -> Any:
    """Axes after the first become lists of a fixed size."""
    if values.dtype.kind == "U" and values.ndim == 1 and values.dtype.isnative and values.nbytes < 1 << 31:
        letters = np.ascontiguousarray(values).view(np.uint32).reshape(len(values), values.itemsize // 4)
        if letters.max(initial=0) < 128:
            return _ascii_column(letters.astype(np.uint8), np.strings.str_len(values))
    if values.dtype.kind in "OTU":
        return _object_column(values)
    column = _flat_column(np.ascontiguousarray(values).reshape(-1))
    for width in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, width)
    return column


def column_values(column: Any) -> NDArray[Any]:
    """The inverse of `arrow_column`, for a column of a table."""
    column, shape = column.combine_chunks(), [len(column)]
    while pa.types.is_fixed_size_list(column.type):
        shape.append(column.type.list_size)
        column = column.flatten()
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if is_number and len(column) and not column.null_count:
        return np.from_dlpack(column).reshape(shape)
    return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)


def _flat_column(values: NDArray[Any]) -> Any:
    if values.dtype.kind not in "biuf" or not values.dtype.isnative:
        return pa.array(values)
    data = np.packbits(values, bitorder="little") if values.dtype.kind == "b" else values
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def _ascii_column(letters: NDArray[np.uint8], lengths: NDArray[np.intp]) -> Any:
    """A table may repeat a few short names in millions of rows, so they do not go through Python."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    if offsets[-1] < letters.size:
        letters = letters[np.arange(letters.shape[1]) < lengths[:, None]]
    return pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(letters))


def _object_column(values: NDArray[Any]) -> Any:
    items = values.tolist()
    if len(items) > _FEW_TEXTS or not all(isinstance(item, str) for item in items):
        return pa.array(items, None if values.dtype.kind == "O" else pa.string())
    encoded = [item.encode() for item in items]
    offsets = np.array(
        np.cumsum([0, *map(len, encoded)]).tolist(), np.int32
    )  # From a list, too much is an error.
    return pa.StringArray.from_buffers(len(items), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
