"""The Python side of the compiled loop: the memory that one call at a time works in."""

import os

import numpy as np
from numpy.typing import NDArray

from headrace.pieces import PIECE_COLUMNS, PLAIN, SHUFFLE_COLUMNS
from headrace.storage.native import frames, groups, streaming, symbols
from headrace.storage.native.job import ALIGNMENT, CODECS, JOB, LEFT, LENGTH, ROW, TAG_WORDS, WANT_COLUMNS
from headrace.storage.reader import STEP_BYTES, Bytes, ChunkFormat, Fetched, Table
from headrace.storage.zarr.array_layout import Layout
from headrace.units import KiB, MiB

RUN_BYTES = MiB
KEPT_INDEX_BYTES = 256 * KiB
SMALLEST_PIECE_BYTES = 2 * KiB
"""On average. Blosc streams shorter than this are not worth a device's while."""
C_INT_LIMIT = 2**31 - 1

_NO_BYTES = np.empty(0, np.uint8)
_NO_TABLE = np.empty((0, PIECE_COLUMNS), np.int64)
_NO_JOBS = np.empty(0, JOB)
_NO_STAMPS = np.empty(0, np.int64)


class Workspace:
    """For one direct array; `folder` is None unless it is local."""

    def __init__(self, layout: Layout, format: ChunkFormat, folder: str | None, *, strict: bool) -> None:
        self._jobs = _job(layout, format, strict)
        self._job = self._jobs[0]
        self._format = format
        self._plain_row = np.array([PLAIN, 1, format.chunk_bytes], np.int64).tobytes()
        self._pieces_per_chunk = int(self._job["pieces_per_chunk"])
        self._path = np.frombuffer(os.fsencode(folder or "") + b"\0", np.uint8).copy()
        self.stats = folder is not None and symbols.HAS_FILES
        checks = self._job["checksummed"] or self._job["index_checksummed"]
        compressor = _compressor_name(layout)
        self.has_gate = compressor in CODECS
        self.packs = self.stats and self.has_gate and not (checks and "crc32c" in symbols.missing)
        fits = compressor != "lz4" or layout.stored_limit_bytes <= C_INT_LIMIT
        self.decodes = self.packs and fits and compressor not in symbols.missing

        index_bytes = int(self._job["index_bytes"]) if self.packs else 0
        slots = max(1, KEPT_INDEX_BYTES // max(index_bytes, 4 * KiB))
        self._indexes = np.empty(slots * index_bytes, np.uint8)
        self._tags = np.zeros((slots, TAG_WORDS), np.int64)
        needs_scratch = compressor or self._job["checksummed"]
        self._scratch_bytes = (
            max(layout.stored_limit_bytes, RUN_BYTES * bool(index_bytes)) if needs_scratch else 0
        )
        self._scratch = _NO_BYTES
        self._pieces = self._shuffles = _NO_TABLE
        self._is_compiled = False

    def is_compiled(self) -> bool:
        """Whether `decode` and `pack` can begin at once. If not, their loop is being compiled meanwhile."""
        self._is_compiled = self._is_compiled or _has_reading_loop()
        return self._is_compiled

    def decode(self, chunks: Table, out: Bytes, *, is_slab: bool) -> tuple[Fetched, list[int]]:
        """Decode what is plainly sound, and give the rows that are left."""
        self._choose_steps(is_slab and not self._scratch_bytes, self._scratch_bytes)
        self._job["encoded"] = False
        return self._read(chunks, out)

    def begin_packing(self, count: int) -> None:
        if len(self._pieces) < count * self._pieces_per_chunk:
            self._pieces = np.empty((count * self._pieces_per_chunk, PIECE_COLUMNS), np.int64)
        if self._format.shuffled:
            self._shuffles = _table(self._plain_row * count, SHUFFLE_COLUMNS)
        self._job["encoded"] = True
        self._job["used_bytes"] = self._job["piece_count"] = 0

    def pack(self, chunks: Table, slab: Bytes) -> tuple[Fetched, list[int]]:
        """Pack what passes the gate, and give the rows that are left."""
        self._choose_steps(True, 0)
        return self._read(chunks, slab)

    def pack_frame(self, row: int, frame: Bytes, slab: Bytes) -> bool:
        """Pack one more chunk, if it passes the gate."""
        at = int(self._job["used_bytes"])
        placed = slab[at : at + len(frame)]
        placed[:] = frame
        arguments = placed, at, row, self._pieces, self._shuffles
        # Where there is a compiled loop, it takes nearly all frames, so compiling the gate alone would not pay.
        if not self.packs and frames.admit_one.is_ready(self._jobs, *arguments):
            admitted = frames.admit_one(self._jobs, *arguments)
        else:
            admitted = frames.admit_one.in_python(self._jobs.view(np.recarray), *arguments)
        if admitted:
            self._advance(len(frame))
        return admitted

    def pack_plain(self, row: int, kind: int, data: Bytes, slab: Bytes) -> None:
        """Pack one more chunk as a single piece."""
        at, size = int(self._job["used_bytes"]), self._format.chunk_bytes
        slab[at : at + len(data)] = data
        self._pieces[self._job["piece_count"]] = kind, at, len(data), row * size, size
        self._job["piece_count"] += 1
        self._advance(len(data))

    def finish_packing(self, fetched: Fetched) -> None:
        """Hand over the tables; they are the caller's to keep."""
        fetched.used_bytes = int(self._job["used_bytes"])
        fetched.pieces = _table(self._pieces[: self._job["piece_count"]].tobytes(), PIECE_COLUMNS)
        fetched.shuffles = self._shuffles if self._format.shuffled else None
        self._shuffles = _NO_TABLE

    def stamps(self, chunks: Table) -> NDArray[np.uint64] | None:
        """None if Python must look instead."""
        wants, stamps = np.empty((len(chunks), WANT_COLUMNS), np.int64), np.empty(len(chunks), np.int64)
        arguments = self._jobs, self._path, chunks, wants, stamps
        is_done = groups.stamp_group.is_ready(*arguments) and groups.stamp_group(*arguments)
        return stamps.view(np.uint64) if is_done else None

    def _choose_steps(self, into_slab: bool, scratch_bytes: int) -> None:
        streamed = self._job["streamed"] = into_slab and streaming.PAYS
        self._job["step_bytes"] = STEP_BYTES if streamed or self._job["checksummed"] else C_INT_LIMIT
        if len(self._scratch) < (needed := STEP_BYTES if streamed else scratch_bytes):
            self._scratch = np.empty(needed, np.uint8)

    def _advance(self, count: int) -> None:
        self._job["used_bytes"] += -(-count // ALIGNMENT) * ALIGNMENT

    def _read(self, chunks: Table, buffer: Bytes) -> tuple[Fetched, list[int]]:
        wants, stamps = np.empty((len(chunks), WANT_COLUMNS), np.int64), np.empty(len(chunks), np.int64)
        memory = (self._scratch, self._indexes, self._tags, self._pieces, self._shuffles)
        stored_bytes, filled, nanoseconds, left = groups.read_group(
            self._jobs, self._path, chunks, wants, stamps, buffer, *memory
        )
        if left < 0:
            raise IndexError("a chunk's position lies off the array's grid")
        fetched = Fetched(stamps.view(np.uint64), stored_bytes, filled, nanoseconds / 1e9)
        return fetched, sorted(wants[wants[:, LENGTH] == LEFT, ROW].tolist()) if left else []


def start_compiling() -> None:
    """Have the loops compiled in the background, unless they have been."""
    _has_reading_loop()
    groups.stamp_group.is_ready(_NO_JOBS, _NO_BYTES, _NO_TABLE, _NO_TABLE, _NO_STAMPS)
    frames.admit_one.is_ready(_NO_JOBS, _NO_BYTES, 0, 0, _NO_TABLE, _NO_TABLE)


def _has_reading_loop() -> bool:
    tables, memory = (_NO_TABLE, _NO_TABLE, _NO_STAMPS), (_NO_BYTES, _NO_BYTES, _NO_BYTES)
    return groups.read_group.is_ready(_NO_JOBS, _NO_BYTES, *tables, *memory, _NO_TABLE, _NO_TABLE, _NO_TABLE)


def _compressor_name(layout: Layout) -> str | None:
    return layout.chain.compressor.name if layout.chain and layout.chain.compressor else None


def _table(cells: bytes, columns: int) -> Table:
    """NumPy's own copies release the GIL, and with many readers, getting it back costs more than the copy."""
    return np.frombuffer(bytearray(cells), np.int64).reshape(-1, columns)


def _job(layout: Layout, format: ChunkFormat, strict: bool) -> NDArray[np.void]:
    chain, index = layout.chain, layout.index
    assert chain is not None
    constants = {
        "codec": CODECS.get(_compressor_name(layout), -1),
        "checksummed": chain.checksummed,
        "device_kind": min(format.device_kinds, default=-1),
        "chunk_bytes": layout.chunk_bytes,
        "stored_limit_bytes": layout.stored_limit_bytes,
        "run_bytes": RUN_BYTES if index else 0,
        "pieces_per_chunk": layout.chunk_bytes // SMALLEST_PIECE_BYTES + 17 if format.shuffled else 1,
        "item_bytes": layout.dtype.itemsize,
        "strict": strict,
        "key_prefix": ord(layout.key_prefix or "\0"),
        "separator": ord(layout.separator),
    }
    if index:
        constants |= {
            "index_bytes": index.size_bytes,
            "index_at_end": index.at_end,
            "index_big_endian": index.big_endian,
            "index_checksummed": index.checksummed,
        }
    jobs = np.zeros(1, JOB)
    for name, value in constants.items():
        jobs[name] = value
    rank, outer = len(layout.shape), layout.shards or layout.chunks
    jobs["per_object"][0, :rank] = layout.per_object
    jobs["object_grid"][0, :rank] = [-(-size // step) for size, step in zip(layout.shape, outer, strict=True)]
    jobs["fill"][0, : chain.dtype.itemsize] = layout.fill_bytes(chain.dtype)
    return jobs
