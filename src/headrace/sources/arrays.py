"""Files as a group of arrays: what an import would write, described without copying anything."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.storage.reader import ByRow, Bytes, ChunkFormat, ChunkReader, Fetched, Opener, Reading, Table
from headrace.units import MiB

_HELD_CHUNK_BYTES = MiB


@dataclass(frozen=True, eq=False)
class FileArray:
    """An array whose chunks `opener` reads."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]
    """In this machine's byte order."""
    attrs: Mapping[str, Any]
    """As a store would hold them, with `_FillValue`, `scale_factor` and `headrace_warnings`."""
    opener: Opener


@dataclass(frozen=True, eq=False)
class Contents:
    """All that some files hold."""

    arrays: Mapping[str, FileArray]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    """For every user of the files. A warning that concerns one array belongs in that array's attributes."""


def held_array(
    values: NDArray[Any], dims: tuple[str, ...], attrs: Mapping[str, Any] | None = None
) -> FileArray:
    """A small array that lies in memory, such as the atoms' names or the scenes' dates."""
    values = np.asarray(values)
    dtype = np.dtypes.StringDType() if values.dtype.kind in "OSTU" else values.dtype.newbyteorder("=")
    values = values.astype(dtype, order="C")
    row_bytes = max(math.prod(values.shape[1:]) * dtype.itemsize, 1)
    rows = [max(1, min(len(values), _HELD_CHUNK_BYTES // row_bytes))] if values.ndim else []
    chunks = (*rows, *(max(size, 1) for size in values.shape[1:]))
    return FileArray(dims, values.shape, chunks, dtype, attrs or {}, HeldValues(values, chunks))


@dataclass(frozen=True, eq=False)
class HeldValues(Opener):
    """Its chunks are cut along the first axis only."""

    values: NDArray[Any]
    chunks: tuple[int, ...]

    def open(self, reading: Reading) -> ChunkReader:
        return _HeldReader(self)

    def identity(self) -> Any:
        return hashlib.sha256(self.values.tobytes()).hexdigest()

    def by_row(self) -> ByRow | None:
        return ByRow(None, self.values) if self.values.ndim else None


def plain_format(dtype: np.dtype[Any], chunks: tuple[int, ...], reason: str) -> ChunkFormat:
    """Of chunks that need no decoding, in C order."""
    chunk_bytes = math.prod(chunks) * dtype.itemsize
    return ChunkFormat(
        dtype=dtype,
        order=tuple(range(len(chunks))),
        chunk_bytes=chunk_bytes,
        encoded_bytes=-(-chunk_bytes // 16) * 16,
        scratch_bytes=0,
        codecs=(),
        shards=None,
        direct=True,
        compressed=False,
        checksummed=False,
        device_kinds=frozenset(),
        shuffled=False,
        reason=reason,
    )


class _HeldReader(ChunkReader):
    def __init__(self, held: HeldValues) -> None:
        self._bytes = held.values.reshape(-1).view(np.uint8)
        reason = "the array is small, and was read when the files were opened"
        self.format = plain_format(held.values.dtype, held.chunks, reason)

    def read_decoded(self, chunks: Table, out: Bytes, *, is_slab: bool = False) -> Fetched:
        size = self.format.chunk_bytes
        for row, chunk in enumerate(chunks.tolist()):
            first = size * (chunk[0] if chunk else 0)
            held = self._bytes[first : first + size]
            out[row * size : row * size + len(held)] = held
        return Fetched(self.stamps(chunks), len(chunks) * size, 0, 0.0)

    def stamps(self, chunks: Table) -> NDArray[np.uint64]:
        return np.ones(len(chunks), np.uint64)  # A change of the values shows in the opener's identity.

    def key(self, chunk: Table) -> str:
        return str(np.asarray(chunk).tolist())
