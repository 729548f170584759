"""The `positions` of trajectory files. A chunk is a few whole frames, which may come from several files."""

import bisect
import hashlib
import json
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import pieces
from headrace.formats.trajectories.index import XTC
from headrace.formats.trajectories.mending import Tables
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.sources.trajectories.frame_file import FrameFile, FrameReader
from headrace.sources.trajectories.keeping import digest_of
from headrace.sources.trajectories.mending import BatchMender, count_outcomes, outcome_warnings
from headrace.storage.reader import (
    ByRow,
    Bytes,
    ChunkFormat,
    ChunkReader,
    Decoded,
    Fetched,
    Findings,
    Opener,
    Reading,
    Table,
)
from headrace.units import MiB
from headrace.urls import is_url

ATOM_BYTES = 12
_STEP_BYTES = 4 * MiB
"""A thread reads and decodes frames of this size at a time, so its buffers stay small."""
_loaded: set[Hashable] = set()
"""The kinds of reader whose compiled code this process has loaded."""


@dataclass(frozen=True, eq=False)
class Positions(Opener):
    files: tuple[FrameFile, ...]
    atom_count: int
    """Of the files."""
    selected: Indices
    """The files' atom for each of the array's."""
    chunk_frames: int
    tables: Tables | None = None
    """For making molecules whole."""
    boxes: Floats | None = None
    """Of each frame, where there are tables. NaN stands for none."""

    def open(self, reading: Reading) -> ChunkReader:
        return _PositionsReader(self, reading)

    def in_single_rows(self) -> Opener:
        return replace(self, chunk_frames=1)

    def identity(self) -> Any:
        return self._identity

    @cached_property
    def _identity(self) -> Any:
        return {"atoms": digest_of([self.selected]), "mending": self.tables and digest_of(self.tables)}

    def by_row(self) -> ByRow:
        rows = []
        for file in self.files:
            origin = [
                str(file.location),
                file.encoding,
                is_url(file.location) and not file.copy and file.stamp,
            ]
            of_file = np.full(len(file.offsets), int.from_bytes(_hashed(json.dumps(origin)), signed=True))
            rows.append(np.column_stack([of_file, file.offsets, file.sizes, file.samples]))
        boxes = [] if self.boxes is None else [self.boxes.reshape(-1, 9).view(np.int64)]
        return ByRow(self.identity(), np.hstack([np.concatenate(rows), *boxes]))

    def growing_files(self) -> dict[str, list[int]]:
        return {str(file.location): [file.size_bytes, file.stamp] for file in self.files if not file.copy}

    def warnings(self, findings: Findings) -> list[str]:
        return outcome_warnings(findings)

    @cached_property
    def first_frames(self) -> Table:
        """That of each file, and then the number of frames."""
        return np.cumsum([0] + [len(file.offsets) for file in self.files])

    @cached_property
    def most_stored_bytes(self) -> int:
        """Of a chunk."""
        sizes = np.concatenate([file.sizes for file in self.files])
        return int(np.add.reduceat(sizes, np.arange(0, len(sizes), self.chunk_frames)).max())


def _hashed(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


class _PositionsReader(ChunkReader):
    """It decodes each frame as far as the last atom that is needed, or that mending those needs.

    Where that much of a frame is also how the array's frame begins, it is decoded and mended in its place, on
    any device. Otherwise the host does both in a buffer, and then picks the selected atoms.
    """

    def __init__(self, positions: Positions, reading: Reading) -> None:
        self._positions, selected = positions, positions.selected
        wanted = reading.needed[1] if reading.needed else None
        needed = selected if wanted is None else selected[wanted]
        self._within = np.arange(positions.chunk_frames)
        self._mender, self._reach = None, int(needed.max()) + 1
        if positions.tables is not None:
            self._mender = BatchMender(positions.tables.restricted(needed))
            self._reach = max(self._reach, self._mender.reach)
        self._readers = [FrameReader(file, self._reach, reading.cache) for file in positions.files]
        self._picks = None if self._decodes_in_place() else np.minimum(selected, self._reach - 1)
        self._outcomes = np.zeros(positions.first_frames[-1] if self._picks is not None else 0, np.uint8)
        self.format = self._format()

    def read_decoded(self, chunks: Table, out: Bytes, *, is_slab: bool = False) -> Fetched:
        if not len(chunks):
            self._load_code()
        atom_count = len(self._positions.selected)
        target = out[: len(chunks) * self.format.chunk_bytes].view(np.float32).reshape(-1, atom_count, 3)
        stored_bytes, decode_seconds = 0, 0.0
        for reader, rows, frames, place in self._runs(chunks, _STEP_BYTES):
            ranges = reader.ranges(rows)
            packed = np.empty(ranges.total_bytes, np.uint8)
            reader.read(ranges, packed)
            start, own = time.perf_counter(), target[place : place + len(rows)]
            if self._picks is None:
                reader.decode(rows, ranges, packed, own)
            else:
                whole = np.empty((len(rows), self._reach, 3), np.float32)
                reader.decode(rows, ranges, packed, whole)
                if self._mender:
                    self._outcomes[frames] = self._mender.mend_on_host(whole, self._boxes(frames))
                whole.take(self._picks, axis=1, out=own, mode="clip")
            stored_bytes += ranges.total_bytes
            decode_seconds += time.perf_counter() - start
        return Fetched(self._stamps(chunks, is_live=False), stored_bytes, 0, decode_seconds)

    def read_encoded(self, chunks: Table, slab: Bytes) -> Fetched:
        if not len(chunks):
            self._load_reading_code()
        frame_bytes = len(self._positions.selected) * ATOM_BYTES
        used_bytes, tables = 0, [np.empty((0, pieces.PIECE_COLUMNS), np.int64)]
        for reader, rows, _, place in self._runs(chunks, None):
            ranges = reader.ranges(rows)
            reader.read(ranges, slab[used_bytes : used_bytes + ranges.total_bytes], is_slab=True)
            table = np.empty((len(rows), pieces.PIECE_COLUMNS), np.int64)
            table[:, pieces.KIND] = pieces.XTC
            table[:, pieces.SOURCE] = used_bytes + ranges.starts
            table[:, pieces.SOURCE_BYTES] = ranges.sizes
            table[:, pieces.TARGET] = range(
                place * frame_bytes, (place + len(rows)) * frame_bytes, frame_bytes
            )
            table[:, pieces.TARGET_BYTES] = self._reach * ATOM_BYTES
            tables.append(table)
            used_bytes += ranges.total_bytes
        stamps = self._stamps(chunks, is_live=False)
        return Fetched(stamps, used_bytes, 0, 0.0, used_bytes, np.concatenate(tables))

    def finish(self, decoded: Decoded) -> Findings:
        assert self._mender
        frames = self._frames(decoded.chunks)
        if self._picks is not None:
            return count_outcomes(frames, self._outcomes[frames])
        values = decoded.data.view(np.float32).reshape(-1, len(self._positions.selected), 3)
        values, boxes = values[: len(frames)], self._boxes(frames)
        if decoded.xp is np:
            return count_outcomes(frames, self._mender.mend_on_host(values, boxes))
        return count_outcomes(frames, self._mender.mend_on_gpu(values, boxes, decoded.scratch))

    def stamps(self, chunks: Table) -> NDArray[np.uint64]:
        return self._stamps(chunks, is_live=True)

    def key(self, chunk: Table) -> str:
        reader, rows, _, _ = next(self._runs(np.asarray(chunk)[None], None))
        return f"frames {rows[0]} to {rows[-1]} of {reader.frames.location}"

    def files(self, chunks: Table) -> list[str]:
        numbers = np.unique(self._files_of(self._room(chunks)))
        files = [self._readers[number].file for number in numbers if number < len(self._readers)]
        return list(dict.fromkeys(str(file.location) for file in files if not file.is_remote))

    def cancel(self) -> None:
        for reader in self._readers:
            reader.file.cancel()

    def _decodes_in_place(self) -> bool:
        """It holds whatever a job needs of the array, since the route is chosen before that is known."""
        selected, tables = self._positions.selected, self._positions.tables
        if len(selected) < self._positions.atom_count and tables and tables.reach > len(selected):
            return False
        return bool((selected == np.arange(len(selected))).all())

    def _format(self) -> ChunkFormat:
        positions = self._positions
        frame_bytes = len(positions.selected) * ATOM_BYTES
        chunk_bytes = positions.chunk_frames * frame_bytes
        copied = next((file for file in positions.files if file.copy), None)
        kinds = dict.fromkeys(file.encoding.kind for file in positions.files)
        reason = ""
        if copied:
            reason = (
                f"{copied.location.rpartition('/')[2]} was read once, and its frames kept: {copied.reason}"
            )
        elif list(kinds) != [XTC]:
            reason = "the positions are stored as plain floats, which need no decoding"
        elif self._picks is not None:
            reason = "the source option `select` picks atoms out of each frame, which the host does"
        encoded_bytes = chunk_bytes if reason else positions.most_stored_bytes
        on_device = self._mender if self._picks is None else None
        return ChunkFormat(
            dtype=np.dtype(np.float32),
            order=(0, 1, 2),
            chunk_bytes=chunk_bytes,
            encoded_bytes=-(-encoded_bytes // 16) * 16,
            scratch_bytes=3 * max(_STEP_BYTES, self._reach * ATOM_BYTES),
            codecs=tuple(kind for kind in kinds if kind == XTC),
            shards=None,
            direct=not copied,
            compressed=XTC in kinds,
            checksummed=False,
            device_kinds=frozenset() if reason else frozenset([pieces.XTC]),
            shuffled=False,
            reason=reason,
            library="its format's reader",
            piece_bytes=frame_bytes,
            finishes="molecules are made whole, and solutes kept together" if self._mender else "",
            finish_scratch=on_device.scratch_bytes / frame_bytes if on_device else 0.0,
        )

    def _room(self, chunks: Table) -> Table:
        """The number of each frame that the chunks have room for."""
        return np.asarray(chunks[:, :1] * len(self._within) + self._within).ravel()

    def _frames(self, chunks: Table) -> Table:
        """Those that there are, of chunks that are in order: only the last can have room to spare."""
        frames = self._room(chunks)
        spare = int(frames[-1]) + 1 - int(self._positions.first_frames[-1]) if len(frames) else 0
        return frames[: len(frames) - max(spare, 0)]

    def _files_of(self, frames: Table) -> Table:
        """One past the last file for a frame that there is not."""
        first_frames = self._positions.first_frames
        # Nearly always one file holds them all. `searchsorted` lets go of the GIL, and getting it back is slow.
        number = bisect.bisect_right(first_frames, frames.max(initial=0)) - 1
        if (frames >= first_frames[number]).all():
            return np.full(len(frames), number)
        return np.asarray(np.searchsorted(first_frames, frames, side="right") - 1)

    def _boxes(self, frames: Table) -> Floats:
        assert self._positions.boxes is not None
        return self._positions.boxes[frames]

    def _runs(self, chunks: Table, most_bytes: int | None) -> Iterator[tuple[FrameReader, Table, Table, int]]:
        """Frames of one file that are read together: its reader, their numbers in it and in the array, and the
        place of the first among the chunks' frames."""
        frames = self._room(chunks)
        if not len(frames):
            return
        files = self._files_of(frames)
        breaks = np.flatnonzero((files[1:] != files[:-1]) | (frames[1:] <= frames[:-1])) + 1
        for start, stop in zip([0, *breaks.tolist()], [*breaks.tolist(), len(frames)], strict=True):
            if files[start] == len(self._readers):  # the rest of the last chunk
                continue
            reader, first = self._readers[files[start]], self._positions.first_frames[files[start]]
            step = stop - start
            if most_bytes:
                # What lies between the wanted bytes may be read too: from a server, nearly always.
                atom_count = self._positions.atom_count if reader.file.is_remote else self._reach
                step = max(1, most_bytes // (atom_count * ATOM_BYTES))
            for place in range(start, stop, step):
                own = frames[place : min(place + step, stop)]
                yield reader, own - first, own, place

    def _stamps(self, chunks: Table, *, is_live: bool) -> NDArray[np.uint64]:
        """A read has checked that the files are as they were indexed, so it need not ask them again."""
        length, count = self._positions.chunk_frames, self._positions.first_frames[-1]
        firsts = self._files_of(chunks[:, 0] * length)
        lasts = self._files_of(np.minimum((chunks[:, 0] + 1) * length, count) - 1)
        of_files = np.zeros(len(self._readers), np.uint64)
        spanning = np.flatnonzero(firsts != lasts).tolist()
        for number in set(firsts.tolist()).union(*(range(firsts[row], lasts[row] + 1) for row in spanning)):
            reader = self._readers[number]
            of_files[number] = self._file_stamp(number, reader.stamp() if is_live else reader.frames.stamp)
        stamps = of_files[firsts]
        for row in spanning:
            stamps[row] = np.bitwise_xor.reduce(of_files[firsts[row] : lasts[row] + 1])
        return np.asarray(stamps | np.uint64(1))

    def _file_stamp(self, number: int, stamp: int) -> int:
        """It also changes when the file's frames get other numbers in the array."""
        text = f"{stamp} {self._positions.first_frames[number]}"
        return int.from_bytes(_hashed(text), "little")

    def _load_reading_code(self) -> None:
        local = [reader for reader in self._readers if not reader.file.is_remote]
        for reader in local[:1]:
            reader.read(reader.ranges(np.empty(0, np.int64)), np.empty(0, np.uint8))

    def _load_code(self) -> None:
        routes = frozenset((reader.frames.encoding, reader.file.is_remote) for reader in self._readers)
        if (routes, bool(self._mender)) in _loaded:
            return
        self._load_reading_code()
        no_rows, no_frames = np.empty(0, np.int64), np.empty((0, self._reach, 3), np.float32)
        for reader in {reader.frames.encoding.kind: reader for reader in self._readers}.values():
            reader.decode(no_rows, reader.ranges(no_rows), np.empty(0, np.uint8), no_frames)
        if self._mender:
            self._mender.mend_on_host(no_frames, self._boxes(no_rows))
        _loaded.add((routes, bool(self._mender)))
