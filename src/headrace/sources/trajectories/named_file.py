"""One file that a user named, local or remote, with the reader of its format."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from headrace.formats.trajectories.readers.base import Reader
from headrace.formats.trajectories.recognition import format_by_signature, is_compressed
from headrace.formats.trajectories.structures import open_reader, reader_class
from headrace.sources.trajectories.keeping import Keep
from headrace.storage.objects.files import RangeFile
from headrace.units import KiB, MiB

_DOWNLOAD_BYTES = 64 * MiB


class NamedFile:
    """The file as it is now: its size and stamp are taken once. `role` is what the user gave it as."""

    def __init__(self, location: str | Path, role: str, cache: Path | None, keep: Keep) -> None:
        self.file, self._role, self._keep = RangeFile(location, cache), role, keep
        self.location, self.name = self.file.location, self.file.name
        self.is_packed = False
        """Whether the file is compressed as a whole, so that its frames are no byte ranges of it."""
        # A local file's reader comes first, since its errors say best what is wrong with a path.
        reader = None if self.file.is_remote else self.local_reader
        self.size_bytes, self.stamp = self.file.size_and_stamp()
        # A copy may bring along the size and the time of the file that it replaces, but not its time of change.
        self._changed_ns = 0 if self.file.is_remote else Path(self.location).stat().st_ctime_ns
        reader = reader or self._indexing_reader()
        if reader is None or not self.file.is_remote:
            reader = self.local_reader
            self.is_packed = is_compressed(reader.path)
        self.reader = reader

    @property
    def key(self) -> list[Any]:
        """Changes when the file does."""
        return [str(self.location), self.stamp, self._changed_ns]

    @cached_property
    def local_reader(self) -> Reader:
        """A reader that can give frames and atoms. A remote file is downloaded for it."""
        if self.file.is_remote:
            return open_reader(self._keep("downloads", self.key, self._download) / self.name, self._role)
        return open_reader(Path(self.location), self._role)

    def _indexing_reader(self) -> Reader | None:
        """For a remote file whose format can be indexed where it lies. Such a reader can do nothing else."""
        head = np.empty(min(self.size_bytes, KiB), np.uint8)
        self.file.read_into(0, head)
        name = format_by_signature(head.tobytes())
        if name and reader_class(name).has_index:
            return reader_class(name)(Path(self.name), name)
        return None

    def _download(self, folder: Path) -> None:
        block = np.empty(min(self.size_bytes, _DOWNLOAD_BYTES), np.uint8)
        with (folder / self.name).open("wb") as copy:
            for offset in range(0, self.size_bytes, _DOWNLOAD_BYTES):
                part = block[: self.size_bytes - offset]
                self.file.read_into(offset, part)
                copy.write(part.data)
