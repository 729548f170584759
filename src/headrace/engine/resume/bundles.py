"""Named arrays in one checksummed file: a line of JSON, the arrays' bytes, and a crc32c of all that.

The JSON gives each array's type, shape and offset. For a compressed one it also lists the rows and bytes of
each Blosc frame.

An `.npz` would do, but takes a millisecond of Python to write or read, and a part may last only thirty.
"""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from headrace.engine.sinks.spill import Block, SavedArray, read_array
from headrace.storage.writing.durable import flush
from headrace.units import KiB, MiB

_CHECKSUM_BYTES = 4
_PIECE_BYTES = MiB
_SMALL_BYTES = 64 * KiB


def write(path: Path, arrays: Mapping[str, NDArray[Any] | SavedArray]) -> None:
    """The bytes are durable on return. A compressed `SavedArray` stays compressed."""
    index, offset = {}, 0
    for name, array in arrays.items():
        entry: list[Any] = [dtype_to_descr(array.dtype), array.shape, offset]
        if isinstance(array, SavedArray) and array.encoding == "compressed":
            entry.append([(block.rows, block.stored_bytes) for block in array.blocks])
            offset += sum(block.stored_bytes for block in array.blocks)
        else:
            offset += array.nbytes
        index[name] = entry
    checksum = 0
    with path.open("wb") as file:
        for content in itertools.chain([json.dumps(index).encode() + b"\n"], *map(_pieces, arrays.values())):
            checksum = google_crc32c.extend(checksum, content)
            file.write(content)
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
        file.flush()
        flush(file.fileno())


def _pieces(array: NDArray[Any] | SavedArray) -> Iterator[bytes]:
    if isinstance(array, SavedArray) and array.encoding == "compressed":
        yield from array.stored_blocks()
    elif array.nbytes <= _PIECE_BYTES or not array.shape:
        yield np.asarray(array).tobytes()
    else:
        rows = math.ceil(len(array) * _PIECE_BYTES / array.nbytes)
        for start in range(0, len(array), rows):
            yield array[start : start + rows].tobytes()


def read(path: Path, names: Iterable[str]) -> list[NDArray[Any]]:
    return [np.asarray(array) for array in open_arrays(path, names)]


def names(path: Path) -> list[str]:
    with path.open("rb") as file:
        return list(json.loads(file.readline()))


def open_arrays(path: Path, names: Iterable[str]) -> list[NDArray[Any] | SavedArray]:
    """Small arrays are read now, and the others when they are used."""
    arrays: list[NDArray[Any] | SavedArray] = []
    with path.open("rb") as file:
        index, start = json.loads(file.readline()), file.tell()
        for descr, shape, offset, *compressed in (index[name] for name in names):
            dtype, offset = descr_to_dtype(descr), start + offset
            size_bytes = math.prod(shape) * dtype.itemsize
            if compressed:
                blocks = _consecutive_blocks(offset, compressed[0])
                arrays.append(SavedArray(path, dtype, tuple(shape), "compressed", blocks))
            elif shape and size_bytes > _SMALL_BYTES:
                blocks = _consecutive_blocks(offset, [(shape[0], size_bytes)])
                arrays.append(SavedArray(path, dtype, tuple(shape), "rows", blocks))
            else:
                arrays.append(read_array(file, offset, shape, dtype))
    return arrays


def _consecutive_blocks(offset: int, sizes: Iterable[tuple[int, int]]) -> list[Block]:
    blocks, first_row = [], 0
    for rows, stored_bytes in sizes:
        blocks.append(Block(first_row, rows, offset, stored_bytes))
        first_row, offset = first_row + rows, offset + stored_bytes
    return blocks


def is_sound(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            left, checksum = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES, 0
            if left < 1:
                return False
            while content := file.read(min(left, _PIECE_BYTES)):
                left, checksum = left - len(content), google_crc32c.extend(checksum, content)
            return checksum == int.from_bytes(file.read(), "little")
    except OSError:
        return False
