"""xarray and zarr objects as a group of arrays, which their own library reads."""

import math
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray
import zarr
from numpy.typing import NDArray

from headrace.errors import StorageError
from headrace.sources.arrays import Contents, FileArray, held_array, plain_format
from headrace.storage.group import BARE_NAME
from headrace.storage.reader import Bytes, ChunkReader, Fetched, Opener, Reading, Table
from headrace.storage.zarr.metadata import Node
from headrace.storage.zarr.notes import ATTRIBUTE as WARNINGS
from headrace.storage.zarr.notes import stored_warnings
from headrace.units import MiB

_FREE_CHUNK_BYTES = MiB
"""Of an array that has no chunks of its own. Small ones suit a workload that splits it along any axis."""
_LARGEST_CHUNK_BYTES = 128 * MiB
_LINKS = ("grid_mapping", "bounds", "climatology")
"""xarray may move these attributes, which name other arrays, to a variable's `encoding`."""
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


def describe_object(value: Any) -> Contents:
    """The arrays of a `DataArray`, a `Dataset`, a `zarr.Array` or a `zarr.Group`."""
    if isinstance(value, zarr.Array):
        return Contents({BARE_NAME: _of_zarr(value)})
    if isinstance(value, zarr.Group):
        members = value.members(max_depth=None)
        arrays = {name: _of_zarr(node) for name, node in members if isinstance(node, zarr.Array)}
        return Contents(arrays, dict(value.attrs))
    if isinstance(value, xarray.DataArray):
        is_named = value.name is not None and value.name not in value.coords
        value = value.to_dataset(name=value.name if is_named else BARE_NAME)
    variables = _with_numbers_for_dates(value)
    arrays = {
        str(name): _of_xarray(variable, _attributes(value, name, variable))
        for name, variable in variables.items()
    }
    return Contents(arrays, value.attrs)


def _of_zarr(array: zarr.Array[Any]) -> FileArray:
    attrs, is_v2 = dict(array.attrs), array.metadata.zarr_format == 2
    names = list(getattr(array.metadata, "dimension_names", None) or ())
    document = {"shape": list(array.shape), "dimension_names": names}
    dims = Node(".zarray" if is_v2 else "zarr.json", document, attrs).dims
    if array.dtype.kind not in "biufc":
        return held_array(np.asarray(array[...]), dims, attrs)
    if is_v2 and "_ARRAY_DIMENSIONS" in attrs and array.fill_value is not None:
        attrs["_FillValue"] = array.fill_value  # That is where xarray keeps it in version 2.
    return _sliced(array, dims, array.chunks, attrs, "zarr-python")


def _of_xarray(variable: xarray.Variable, attrs: Mapping[str, Any]) -> FileArray:
    dims = tuple(map(str, variable.dims))
    if variable.dtype.kind not in "biufc":
        labels = [
            each.decode() if isinstance(each, bytes) else str(each) for each in variable.to_numpy().flat
        ]
        return held_array(np.array(labels, object).reshape(variable.shape), dims, attrs)
    stored_chunks = variable.encoding.get("preferred_chunks")
    if variable.chunks:
        chunks = _halved([max(lengths) for lengths in variable.chunks], variable.dtype, _LARGEST_CHUNK_BYTES)
    elif stored_chunks:
        lengths = [
            min(int(np.max(stored_chunks.get(dim, size))), size) for dim, size in variable.sizes.items()
        ]
        chunks = _halved(lengths, variable.dtype, _LARGEST_CHUNK_BYTES)
    else:
        chunks = _halved(variable.shape, variable.dtype, _FREE_CHUNK_BYTES)
    return _sliced(variable.to_base_variable(), dims, chunks, attrs, "xarray")


def _halved(shape: Sequence[int], dtype: np.dtype[Any], most_bytes: int) -> tuple[int, ...]:
    lengths = [max(length, 1) for length in shape]
    while math.prod(lengths) * dtype.itemsize > most_bytes:
        longest = lengths.index(max(lengths))
        lengths[longest] = -(-lengths[longest] // 2)
    return tuple(lengths)


def _attributes(dataset: xarray.Dataset, name: Hashable, variable: xarray.Variable) -> dict[str, Any]:
    """With the links to coordinates that a store would have."""
    attrs = {key: variable.encoding[key] for key in _LINKS if key in variable.encoding} | variable.attrs
    attrs = _without_packing(name, attrs)
    if name in dataset.data_vars:
        labels = [str(other) for other in dataset[name].coords if other not in dataset.dims]
        if labels:
            attrs["coordinates"] = " ".join(labels)
    return attrs


def _without_packing(name: Hashable, attrs: dict[str, Any]) -> dict[str, Any]:
    """xarray keeps attributes through arithmetic, so these may describe values that the object no longer holds."""
    rest = {key: value for key, value in attrs.items() if key not in _PACKING}
    stated = [f"{key} {attrs[key]}" for key in _PACKING if key in attrs and _has_effect(key, attrs[key])]
    if stated:
        rest[WARNINGS] = [
            *stored_warnings(attrs),
            f"{name!r} has the attributes {', '.join(stated)}, which are not applied: an xarray object's values "
            "count as they are. If they are still packed, open the file with mask_and_scale=True, or give its path.",
        ]
    return rest


def _has_effect(key: str, value: Any) -> bool:
    """rioxarray gives every raster a scale and an offset, which are usually 1 and 0."""
    neutral = {"scale_factor": "1.0", "add_offset": "0.0"}.get(key, "nan")
    return str(value) != neutral


def _with_numbers_for_dates(dataset: xarray.Dataset) -> dict[Hashable, xarray.Variable]:
    """Dates and durations become numbers with `units`, as in a store."""
    variables = {}
    for name, variable in dataset.variables.items():
        if _holds_times(variable):
            # The units of the file that it came from may no longer suit the values.
            attrs = {key: value for key, value in variable.attrs.items() if key not in ("units", "calendar")}
            links = {key: value for key, value in variable.encoding.items() if key in _LINKS}
            variable = xarray.Variable(variable.dims, variable.to_numpy(), attrs, links)
            for coder in (xarray.coders.CFDatetimeCoder(), xarray.coders.CFTimedeltaCoder()):
                variable = coder.encode(variable, name)
        variables[name] = variable
    return variables


def _holds_times(variable: xarray.Variable) -> bool:
    if variable.dtype.kind == "O" and variable.size:
        return hasattr(variable.to_numpy().flat[0], "calendar")  # As cftime's dates have.
    return variable.dtype.kind in "Mm"


def _sliced(
    array: Any, dims: tuple[str, ...], chunks: tuple[int, ...], attrs: Mapping[str, Any], library: str
) -> FileArray:
    dtype = np.dtype(array.dtype).newbyteorder("=")
    if not dims or 0 in array.shape:
        return held_array(np.asarray(array[...], dtype), dims, attrs)
    return FileArray(dims, tuple(array.shape), chunks, dtype, attrs, _Slices(array, chunks, dtype, library))


@dataclass(frozen=True, eq=False)
class _Slices(Opener):
    array: Any
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]
    library: str

    def open(self, reading: Reading) -> ChunkReader:
        return _SliceReader(self)

    def identity(self) -> Any:
        return self.library  # The values show in the stamps.


class _SliceReader(ChunkReader):
    """An object has no size and time that tell of a change, so a chunk's stamp is a checksum of its values."""

    def __init__(self, slices: _Slices) -> None:
        self._array, self._chunks = slices.array, slices.chunks
        plain = plain_format(slices.dtype, slices.chunks, "the input is a Python object, not a path")
        self.format = replace(
            plain, scratch_bytes=2 * plain.chunk_bytes, direct=False, library=slices.library
        )

    def read_decoded(self, chunks: Table, out: Bytes, *, is_slab: bool = False) -> Fetched:
        size, stamps = self.format.chunk_bytes, np.empty(len(chunks), np.uint64)
        for row, chunk in enumerate(chunks):
            values = self._values(chunk)
            target = out[row * size : (row + 1) * size].view(self.format.dtype).reshape(self._chunks)
            target[tuple(map(slice, values.shape))] = values
            stamps[row] = _stamp(values)
        return Fetched(stamps, len(chunks) * size, 0, 0.0)

    def stamps(self, chunks: Table) -> NDArray[np.uint64]:
        return np.array([_stamp(self._values(chunk)) for chunk in chunks], np.uint64)

    def key(self, chunk: Table) -> str:
        return f"[{', '.join(f'{side.start}:{side.stop}' for side in self._region(chunk))}]"

    def _region(self, chunk: Table) -> tuple[slice, ...]:
        sides = zip(np.asarray(chunk).tolist(), self._chunks, self._array.shape, strict=True)
        return tuple(slice(place * length, min((place + 1) * length, size)) for place, length, size in sides)

    def _values(self, chunk: Table) -> NDArray[Any]:
        try:
            piece = self._array[self._region(chunk)]
            if isinstance(piece, xarray.Variable):
                # The engine's readers are the threads, and on a Dask worker a cluster's scheduler would deadlock.
                piece = piece.compute(scheduler="synchronous").to_numpy()
        except Exception as error:
            raise StorageError(
                f"{self.format.library} could not give the values {self.key(chunk)}: {type(error).__name__}: "
                f"{error}. Check that the object can be loaded, by any Dask workers too."
            ) from error
        return np.ascontiguousarray(piece, self.format.dtype)


def _stamp(values: NDArray[Any]) -> int:
    return zlib.crc32(values.reshape(-1).view(np.uint8).data) + 1  # 0 stands for an absent chunk.
