"""Where the frames of a binary trajectory lie, so that any of them can be read without those before it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories.periodic import Floats
from headrace.storage.objects.files import RangeFile
from headrace.units import KiB, MiB

XTC = "xtc"
_REMOTE_BLOCK_BYTES = 16 * MiB
_REMOTE_LEAP_BYTES = 2 * MiB
"""A request to a server takes about as long as receiving this much."""


class Encoding(NamedTuple):
    """How a file stores the positions of a frame."""

    kind: str
    """`XTC`, or NumPy's name for a type of float with its byte order."""
    angstroms: float = 1.0
    """The length of one stored unit, for floats."""
    axis_bytes: int = 0
    """Where all x come before all y and all z: the bytes from an atom's x to its y. Otherwise 0."""


class FrameIndex(NamedTuple):
    atom_count: int
    encoding: Encoding
    offsets: NDArray[np.int64]
    """The byte at which each frame's positions start; for XTC, its header. They differ by multiples of four."""
    sizes: NDArray[np.int64]
    boxes: Floats
    """(frames, 3, 3) in Å; NaN where a frame has none."""
    times: Floats
    """In ps; NaN where a frame has none."""


def stacked_boxes(boxes: Sequence[Floats | None]) -> Floats:
    stack = np.full((len(boxes), 3, 3), np.nan)
    for row, box in enumerate(boxes):
        if box is not None:
            stack[row] = box
    return stack


class FileBytes:
    """The first `size_bytes` of a file, for reading many small headers in their order.

    `content` is the start of the file, where the caller has read that.
    """

    def __init__(
        self, file: RangeFile, size_bytes: int, descriptor: int | None, content: bytes = b""
    ) -> None:
        self.file, self.size_bytes, self._descriptor = file, size_bytes, descriptor
        self._block, self._block_offset, self._last_offset = content, 0, 0

    def read(self, offset: int, count: int) -> bytes:
        """Fewer than `count` bytes only at the end."""
        count = max(0, min(count, self.size_bytes - offset))
        if self._descriptor is not None:
            return os.pread(self._descriptor, count, offset)
        if count and not 0 <= offset - self._block_offset <= len(self._block) - count:
            is_near = 0 < offset - self._last_offset < _REMOTE_LEAP_BYTES
            wanted = max(count, _REMOTE_BLOCK_BYTES if is_near else 8 * KiB)
            block = np.empty(min(wanted, self.size_bytes - offset), np.uint8)
            self.file.read_into(offset, block)
            self._block, self._block_offset = block.tobytes(), offset
        self._last_offset, start = offset, offset - self._block_offset
        return self._block[start : start + count]


@contextmanager
def file_bytes(file: RangeFile, size_bytes: int | None = None) -> Iterator[FileBytes]:
    """By default, as much of the file as there is now."""
    size_bytes = file.size_and_stamp()[0] if size_bytes is None else size_bytes
    if file.is_remote:
        yield FileBytes(file, size_bytes, None)
    else:
        with file.open() as stream:
            yield FileBytes(file, size_bytes, stream.fileno())
