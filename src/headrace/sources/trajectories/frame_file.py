"""The frames of one file, read as byte ranges."""

import itertools
import os
import threading
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.codecs import xtc
from headrace.errors import DamagedChunkError, StorageError
from headrace.formats.trajectories.files import unreadable_frame
from headrace.formats.trajectories.index import XTC, Encoding
from headrace.storage.objects.files import RangeFile
from headrace.storage.reader import STEP_BYTES, Bytes, Table
from headrace.units import KiB, MiB
from headrace.urls import Location

_TAIL_BYTES = 4 * KiB
_SAMPLE_BYTES = 2 * KiB
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 4 * KiB, MiB
"""Reading on through a shorter gap is quicker than starting another read."""
_own = threading.local()


@dataclass(frozen=True, eq=False)
class FrameFile:
    """A file as it was when it was indexed."""

    location: Location
    size_bytes: int
    stamp: int
    tail_checksum: int
    """Of the end of the last frame. It tells a file that has only grown from one that was replaced."""
    encoding: Encoding
    offsets: Table
    sizes: Table
    samples: NDArray[np.uint32]
    """A checksum of some bytes of each frame. An update takes frames that keep theirs for unchanged."""
    copy: Path | None
    """Where a library's reader left the frames as floats. The offsets are then those of the copy."""
    reason: str
    """Why there is a copy."""


def tail_checksum(file: RangeFile, offsets: Table, sizes: Table) -> int:
    tail = np.empty(min(sizes[-1], _TAIL_BYTES), np.uint8)
    file.read_into(int(offsets[-1] + sizes[-1]) - len(tail), tail)
    return zlib.crc32(tail.data)


def sample_checksums(
    file: RangeFile, offsets: Table, sizes: Table, content: bytes | None
) -> NDArray[np.uint32]:
    """Of the end of one frame and the start of the next, in turn. Indexing has just read those pages.

    A checksum of all bytes would take as long as the run. A remote file cannot grow, so its stamp serves.
    `content` is the whole file, where that has been read.
    """
    if file.is_remote:
        return np.zeros(len(offsets), np.uint32)
    counts = np.minimum(sizes, _SAMPLE_BYTES)
    starts = offsets + (sizes - counts) * (np.arange(len(offsets)) % 2 == 0)
    if content is not None:
        cuts = map(slice, starts.tolist(), (starts + counts).tolist())
        return np.array([zlib.crc32(content[cut]) for cut in cuts], np.uint32)
    with file.open() as stream:
        samples = map(os.pread, itertools.repeat(stream.fileno()), map(int, counts), map(int, starts))
        return np.fromiter(map(zlib.crc32, samples), np.uint32, len(offsets))


class Ranges:
    """The bytes that hold the first atoms of some frames, as few reads that lie back to back in a buffer."""

    def __init__(self, offsets: Table, sizes: Table, gap_bytes: int) -> None:
        self.sizes = sizes
        ends = offsets + sizes
        begins_read, ends_read = np.ones((2, len(offsets)), bool)
        begins_read[1:] = ends_read[:-1] = offsets[1:] - ends[:-1] > gap_bytes
        self.read_offsets = offsets[begins_read]
        self.read_sizes = ends[ends_read] - self.read_offsets
        self.read_starts = self.read_sizes.cumsum() - self.read_sizes
        self.total_bytes = int(self.read_sizes.sum())
        self.starts = offsets + (self.read_starts - self.read_offsets)[begins_read.cumsum() - 1]
        """Where each range lies in the buffer."""


class FrameReader:
    """Reads the first `atom_count` atoms of any frames of a file. Many threads may use it at once."""

    def __init__(self, frames: FrameFile, atom_count: int, cache: Path | None) -> None:
        self.frames, self._atom_count = frames, atom_count
        self.file = RangeFile(frames.copy or frames.location, cache)
        self._harmless_stamp = frames.stamp

    def ranges(self, rows: Table) -> Ranges:
        """For these frames, which are in order. A frame has one range, or one for each axis."""
        encoding, offsets = self.frames.encoding, self.frames.offsets[rows]
        if encoding.kind == XTC:
            sizes = np.minimum(self.frames.sizes[rows], xtc.leading_bytes(self._atom_count))
        else:
            axis_bytes = self._atom_count * np.dtype(encoding.kind).itemsize
            if encoding.axis_bytes:
                offsets = (offsets[:, None] + np.arange(3) * encoding.axis_bytes).ravel()
            sizes = np.full(len(offsets), axis_bytes if encoding.axis_bytes else 3 * axis_bytes)
        return Ranges(offsets, sizes, _REMOTE_GAP_BYTES if self.file.is_remote else _LOCAL_GAP_BYTES)

    def read(self, ranges: Ranges, out: Bytes, *, is_slab: bool = False) -> None:
        """No core will read a slab."""
        stamps = {0 if self.file.is_remote else self._read_locally(ranges, out, is_slab)}
        if stamps == {0}:  # These reads also find the words for whatever stopped the compiled ones.
            reads = zip(ranges.read_offsets, ranges.read_starts, ranges.read_sizes, strict=True)
            stamps = {self.file.read_into(int(at), out[start : start + size]) for at, start, size in reads}
        if stamps - {self._harmless_stamp} and self.stamp() != self.frames.stamp:
            raise StorageError(
                f"{self.frames.location} was changed while it was being read. Run again when nothing "
                "rewrites it."
            )

    def decode(self, rows: Table, ranges: Ranges, packed: Bytes, out: NDArray[np.float32]) -> None:
        """From what `read` gave to (frames, atoms, 3) in Å."""
        from headrace.sources.trajectories import compiled

        encoding = self.frames.encoding
        if encoding.kind == XTC:
            try:
                xtc.decode_frames(packed, ranges.starts, ranges.sizes, out, self._atom_count)
            except xtc.FrameDamage as damage:
                row, count = int(rows[damage.row]), len(self.frames.offsets)
                message = unreadable_frame(self.frames.location, row, count, str(damage))
                raise DamagedChunkError(message) from None
            return
        dtype, starts = np.dtype(encoding.kind), ranges.starts // 4
        if encoding.axis_bytes:
            starts = starts.reshape(-1, 3)
        else:
            starts = starts[:, None] + np.arange(3) * (dtype.itemsize // 4)
        layout = (
            1 if encoding.axis_bytes else 3,
            dtype.itemsize == 8,
            not dtype.isnative,
            float(encoding.angstroms),
        )
        compiled.convert_floats(packed.view(np.uint32), starts, *layout, out, self._atom_count)

    def stamp(self) -> int:
        """The stamp from the time of indexing, unless the indexed frames may have changed since."""
        frames = self.frames
        if frames.copy:
            return frames.stamp
        size_bytes, stamp = self.file.size_and_stamp()
        if stamp == self._harmless_stamp:
            return frames.stamp
        has_grown = size_bytes > frames.size_bytes  # A simulation that still runs appends to its file.
        if has_grown and tail_checksum(self.file, frames.offsets, frames.sizes) == frames.tail_checksum:
            self._harmless_stamp = stamp
            return frames.stamp
        return stamp

    def _read_locally(self, ranges: Ranges, out: Bytes, is_slab: bool) -> int:
        """In one call, since getting the GIL back is slow. Gives the file's stamp, or 0 if Python must read."""
        from headrace.sources.trajectories import compiled

        if not compiled.HAS_FILES:
            return 0
        if not hasattr(_own, "step"):
            _own.step, _own.statuses = np.empty(STEP_BYTES, np.uint8), np.zeros(1, compiled.STATUS)
        path = np.frombuffer(bytearray(os.fsencode(self.file.location) + b"\0"), np.uint8)
        step = _own.step[: STEP_BYTES if is_slab and compiled.STREAMING_PAYS else 0]
        arguments = path, ranges.read_offsets, ranges.read_sizes, out, step, _own.statuses
        is_ready = compiled.read_ranges.is_ready(*arguments)
        return int(compiled.read_ranges(*arguments)) % 2**64 if is_ready else 0
