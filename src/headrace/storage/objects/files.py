"""One file that is read by byte ranges, on a disk or on a server."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np

from headrace.errors import InputError, StorageError
from headrace.storage.objects.cache import ChunkCache
from headrace.storage.objects.local import Objects, stamp_of
from headrace.storage.objects.locations import open_objects
from headrace.storage.reader import Bytes
from headrace.units import KiB
from headrace.urls import Location, is_url

_REMOTE_BLOCK_BYTES = 256 * KiB


class RangeFile:
    """Many threads may read at once. It keeps nothing open, so a job may have any number of them."""

    def __init__(self, location: str | Path, cache: Path | None = None) -> None:
        self.location = Location(location)
        self.is_remote = is_url(self.location.reveal())
        self._server: Objects | None = None
        self._cache = ChunkCache(cache) if cache and self.is_remote else None
        if self.is_remote:
            address, mark, query = self.location.reveal().partition("?")
            folder, _, name = address.rpartition("/")
            self._server, self.name = open_objects(folder + mark + query), unquote(name)
        else:
            self.name = Path(location).name

    def read_into(self, offset: int, out: Bytes) -> int:
        """Fill `out` from byte `offset` on, and give the file's stamp. A local read releases the GIL."""
        if self._server is not None:
            return self._fetch_into(self._server, offset, out)
        try:
            descriptor = os.open(self.location, os.O_RDONLY | os.O_NONBLOCK)
            try:
                done = 0
                while done < len(out):
                    count = os.preadv(descriptor, [out[done:].data], offset + done)
                    if not count:
                        raise self._ends_before(offset + len(out))
                    done += count
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._unreadable(error) from error
        return stamp_of(status.st_size, status.st_mtime_ns)

    def size_and_stamp(self) -> tuple[int, int]:
        """The stamp is a hash of the size and the time, or of the ETag."""
        if self._server is not None:
            blob = self._server.get(self.name, 0, 1)
            if blob is None:
                raise InputError(f"{self.location} does not exist. Check the URL.")
            return blob.size, blob.stamp
        try:
            status = Path(self.location).stat()
        except OSError as error:
            raise self._unreadable(error) from error
        return status.st_size, stamp_of(status.st_size, status.st_mtime_ns)

    def open(self) -> BinaryIO:
        """A file object that can seek, for a library that parses the file's headers."""
        if self._server is None:
            try:
                return Path(self.location).open("rb")
            except OSError as error:
                raise self._unreadable(error) from error
        return io.BufferedReader(_RemoteStream(self), _REMOTE_BLOCK_BYTES)

    def cancel(self) -> None:
        if self._server is not None:
            self._server.cancel()

    def _fetch_into(self, server: Objects, offset: int, out: Bytes) -> int:
        view = memoryview(out.data)
        if not len(out):
            return server.stamp(self.name)
        cache_key = f"{len(out)} bytes"
        if self._cache:
            stamp = server.stamp(self.name)
            kept = self._cache.get(self.location, cache_key, stamp, offset)
            if kept is not None:
                view[:] = kept
                return stamp
        blob = server.get(self.name, offset, len(out))
        if blob is None or len(blob.data) < len(out):
            raise self._ends_before(offset + len(out))
        view[:] = blob.data
        if self._cache:
            self._cache.put(self.location, cache_key, blob.stamp, offset, blob.data)
        return blob.stamp

    def _ends_before(self, end: int) -> StorageError:
        return StorageError(
            f"{self.location} ends before byte {end:,}, so it was cut short, replaced or removed. "
            "Restore it, and run again when nothing writes to it."
        )

    def _unreadable(self, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot read {self.location}: {error.strerror or error}. Check that file and its permissions."
        )


class SeekableStream(io.RawIOBase):
    """A position in so many bytes. A subclass gives `readinto`, which moves it on."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes, self._position = size_bytes, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size_bytes)[whence]
        return self._position


class _RemoteStream(SeekableStream):
    def __init__(self, file: RangeFile) -> None:
        super().__init__(file.size_and_stamp()[0])
        self._file = file

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._size_bytes - self._position, 0)]
        if len(out):
            self._file.read_into(self._position, out)
        self._position += len(out)
        return len(out)
