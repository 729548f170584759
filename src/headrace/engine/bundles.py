"""Named arrays in one checksummed file: a line of JSON, the arrays' bytes, and a crc32c of all that.

An `.npz` would do, but takes a millisecond of Python to write or read, and a part may last only thirty.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from headrace.units import MiB

_CHECKSUM_BYTES = 4


def write(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """The bytes are durable on return."""
    index, offset = {}, 0
    for name, array in arrays.items():
        index[name] = dtype_to_descr(array.dtype), array.shape, offset
        offset += array.nbytes
    checksum = 0
    with path.open("wb") as file:
        for content in (json.dumps(index).encode() + b"\n", *(array.tobytes() for array in arrays.values())):
            checksum = google_crc32c.extend(checksum, content)
            file.write(content)
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
        file.flush()
        os.fsync(file.fileno())


def read(path: Path, names: Iterable[str]) -> list[NDArray[Any]]:
    with path.open("rb") as file:
        index, start, arrays = json.loads(file.readline()), file.tell(), []
        for descr, shape, offset in (index[name] for name in names):
            arrays.append(np.empty(shape, descr_to_dtype(descr)))
            file.seek(start + offset)
            file.readinto(arrays[-1].reshape(-1).view(np.uint8).data)
    return arrays


def is_sound(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            left, checksum = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES, 0
            if left < 1:
                return False
            while left and (content := file.read(min(left, 16 * MiB))):
                left, checksum = left - len(content), google_crc32c.extend(checksum, content)
            return checksum == int.from_bytes(file.read(), "little")
    except OSError:
        return False
