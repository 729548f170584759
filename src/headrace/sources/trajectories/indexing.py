"""Finding the frames of a file once: by their headers, or else by reading them all through a library."""

import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.sharing import is_sharing
from headrace.formats.trajectories.files import check_atom_count, checked_frames
from headrace.formats.trajectories.index import Encoding, FileBytes, FrameIndex, file_bytes, stacked_boxes
from headrace.formats.trajectories.library import mdanalysis_version, quiet, refusing
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.readers.base import System
from headrace.sources.trajectories.frame_file import FrameFile, sample_checksums, tail_checksum
from headrace.sources.trajectories.keeping import Arrays, Facts, Keep, kept
from headrace.sources.trajectories.named_file import NamedFile
from headrace.units import KiB, MiB

_COPY = "positions.float32"
_SHORT_FILE_BYTES, _SHORT_BYTES_PER_ATOM = 4 * MiB, KiB
"""Such a file has a few hundred frames at most."""


class Indexed(NamedTuple):
    frames: FrameFile
    atom_count: int
    boxes: Floats
    times: Floats
    warnings: list[str]


def indexed(file: NamedFile, system: System | None, topology: NamedFile, keep: Keep) -> Indexed:
    """`system` is that of the topology; None where the file is the first to say how many atoms there are."""
    # Only these two tell a reader anything, apart from the number of atoms.
    key: list[Any] = [file.key, system and [system.box_angles, system.lammps_units], mdanalysis_version()]
    if system and not file.reader.has_index:
        key.append(system.atom_count)
    # Among many stores, following a short file's headers costs less than a folder that keeps them.
    is_short = is_sharing() and _is_short(file, system)
    indexer = _Indexer(file, system, topology, reads_whole=is_short)
    found = indexer.by_headers if is_short else None
    if isinstance(found, FrameIndex):
        (arrays, facts), folder = indexer.index(Path()), Path()
    else:
        arrays, facts, folder = kept(keep, "frames", key, indexer.index)
    if system:
        check_atom_count(file.location, facts["atom_count"], topology.location, system.atom_count)
    frames = FrameFile(
        file.location,
        file.size_bytes,
        file.stamp,
        facts["tail_checksum"],
        Encoding(*facts["encoding"]),
        arrays["offsets"],
        arrays["sizes"],
        arrays["samples"],
        folder / _COPY if facts["reason"] else None,
        facts["reason"],
    )
    return Indexed(frames, facts["atom_count"], arrays["boxes"], arrays["times"], facts["warnings"])


def _is_short(file: NamedFile, system: System | None) -> bool:
    most_bytes = system.atom_count * _SHORT_BYTES_PER_ATOM if system else _SHORT_FILE_BYTES
    is_indexed_in_place = file.reader.has_index and not file.file.is_remote
    return is_indexed_in_place and file.size_bytes <= min(_SHORT_FILE_BYTES, most_bytes)


class _Indexer:
    """With `reads_whole` it reads the file at once. A read for each frame would give up the GIL each time."""

    def __init__(
        self, file: NamedFile, system: System | None, topology: NamedFile, *, reads_whole: bool
    ) -> None:
        self._file, self._system, self._topology = file, system, topology
        self._reads_whole = reads_whole
        self._content: bytes | None = None
        self._what = f"Cannot read the trajectory {file.location} as {file.reader.format_name}"
        self._next_step = "Check that it is the right file, and that it is whole."
        if system:
            self._what = (
                f"Cannot read positions for the {system.atom_count} atoms of {topology.location} "
                f"from {file.location}"
            )
            self._next_step = "Give a whole trajectory of those atoms."

    @cached_property
    def by_headers(self) -> FrameIndex | str:
        """Or why the frames must be copied."""
        file, reader = self._file, self._file.reader
        reader.system = self._system
        if reader.has_index and file.is_packed:
            return "it is compressed as a whole"
        with refusing(self._what, self._next_step):
            if self._reads_whole:
                with file.file.open() as stream:
                    self._content = content = stream.read(file.size_bytes)
                return reader.index(FileBytes(file.file, file.size_bytes, None, content))
            with file_bytes(file.file, file.size_bytes) as stored:
                return reader.index(stored)

    def index(self, folder: Path) -> tuple[Arrays, Facts]:
        file, reader, found = self._file, self._file.reader, self.by_headers
        if isinstance(found, str):
            index, samples = self._copy_frames(folder / _COPY)
            reader = file.local_reader
            facts = {"reason": found, "tail_checksum": 0}
        else:
            index, samples = found, sample_checksums(file.file, found.offsets, found.sizes, self._content)
            facts = {"reason": "", "tail_checksum": tail_checksum(file.file, index.offsets, index.sizes)}
        arrays = {name: getattr(index, name) for name in ("offsets", "sizes", "boxes", "times")}
        return arrays | {"samples": samples}, facts | {
            "atom_count": index.atom_count,
            "encoding": index.encoding,
            "warnings": reader.warnings,
        }

    def _copy_frames(self, path: Path) -> tuple[FrameIndex, NDArray[np.uint32]]:
        """Such a file's boxes and times are known only once all of it is parsed, which is nearly all the work."""
        reader = self._file.local_reader
        reader.system = self._system
        with refusing(self._what, self._next_step):
            first = reader.first_frame()
            if first is None:
                raise ValueError("it holds no positions")
            atom_count = len(first.positions)
            if self._system:
                check_atom_count(
                    self._file.location, atom_count, self._topology.location, self._system.atom_count
                )
            count = reader.count_frames()
            if not count:
                raise ValueError("it holds no positions")
        boxes, times, checksums = [], [], []
        with quiet(), path.open("wb") as copy:
            for frame in checked_frames(reader, count, atom_count):
                positions = np.ascontiguousarray(frame.positions, np.float32)
                copy.write(positions.data)
                checksums.append(zlib.crc32(positions.data))
                boxes.append(None if frame.box is None else frame.box.copy())
                times.append(np.nan if frame.time is None else float(frame.time))
        sizes = np.full(len(times), 12 * atom_count)
        encoding = Encoding(np.dtype(np.float32).str)
        index = FrameIndex(
            atom_count, encoding, sizes.cumsum() - sizes, sizes, stacked_boxes(boxes), np.array(times)
        )
        return index, np.array(checksums, np.uint32)
