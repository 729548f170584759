"""Compressing the chunks and shards of an array result, and making each durable. Many threads do so at once."""

import itertools
import math
import os
import threading
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import zstandard
from numcodecs import blosc
from numpy.typing import NDArray

from headrace.codecs.interface import Buffer
from headrace.storage.writing.creation import BLOSC_LEVEL, ZSTD_LEVEL
from headrace.storage.writing.durable import sync, writing
from headrace.storage.writing.tiles import TileArray, default_fill, object_path

_MOST_BUFFERS = 1024  # IOV_MAX


class Draft(NamedTuple):
    """An object that is written, but neither on the disk for sure nor in its place."""

    temporary: Path
    path: Path
    stored_bytes: int

    def put_in_place(self) -> None:
        """Its name is durable only after `sync_names`."""
        with writing(self.path):
            sync(self.temporary)
            try:
                self.temporary.replace(self.path)
            except FileNotFoundError:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.temporary.replace(self.path)


class ObjectWriter:
    """Writes the objects of one array. Each is replaced whole, so a part may be attempted twice at once."""

    def __init__(self, folder: Path, array: TileArray, fill: float | None, temporaries: Path) -> None:
        self.folder, self.array, self._temporaries = folder, array, temporaries
        self._fill = default_fill(array.dtype, fill)
        self._per_thread = threading.local()
        self._name, self._numbers = uuid.uuid4().hex, itertools.count()

    def write(self, place: tuple[int, ...], values: NDArray[Any]) -> Draft:
        path = object_path(self.folder, place)
        temporary = self._temporaries / f"{self._name}-{next(self._numbers)}"
        content = self._shard(values) if self.array.shards else self._chunk(values)
        with writing(path):
            # Unbuffered, since each further system call means waiting for the GIL again.
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                return Draft(temporary, path, _write_all(descriptor, content))
            finally:
                os.close(descriptor)

    def _chunk(self, values: NDArray[Any]) -> list[Buffer]:
        """Its bytes in pieces. Joining them would hold the GIL, and keep every other writer waiting."""
        if values.shape != self.array.chunks:
            whole = np.full(self.array.chunks, self._fill, values.dtype)
            whole[tuple(map(slice, values.shape))] = values
            values = whole
        flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if self.array.codec == "none":
            return [flat.data]
        if self.array.codec == "lz4":
            return _checksummed(
                blosc.compress(flat, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, typesize=values.itemsize)
            )
        if not hasattr(self._per_thread, "zstd"):
            self._per_thread.zstd = zstandard.ZstdCompressor(ZSTD_LEVEL)
        return _checksummed(self._per_thread.zstd.compress(flat))

    def _shard(self, values: NDArray[Any]) -> Iterator[Buffer]:
        counts = [
            size // chunk for size, chunk in zip(self.array.object_shape, self.array.chunks, strict=True)
        ]
        index, offset = np.full((*counts, 2), 2**64 - 1, "<u8"), 0
        inside = [
            math.ceil(size / chunk) for size, chunk in zip(values.shape, self.array.chunks, strict=True)
        ]
        for place in np.ndindex(*inside):
            cuts = (
                slice(i * chunk, (i + 1) * chunk) for i, chunk in zip(place, self.array.chunks, strict=True)
            )
            content = self._chunk(values[tuple(cuts)])
            size_bytes = sum(map(len, content))
            index[place] = offset, size_bytes
            offset += size_bytes
            yield from content
        yield from _checksummed(index.tobytes())


def _write_all(descriptor: int, content: Iterable[Buffer]) -> int:
    """Gives the bytes written. The system may take fewer than it is offered."""
    waiting, size_bytes = deque(memoryview(piece) for piece in content), 0
    while waiting:
        written = os.writev(descriptor, list(itertools.islice(waiting, _MOST_BUFFERS)))
        size_bytes += written
        while waiting and written >= len(waiting[0]):
            written -= len(waiting.popleft())
        if written:
            waiting[0] = waiting[0][written:]
    return size_bytes


def _checksummed(content: bytes) -> list[Buffer]:
    checksum: int = google_crc32c.value(content)
    return [content, checksum.to_bytes(4, "little")]
