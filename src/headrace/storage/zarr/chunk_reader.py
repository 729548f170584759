"""The reader of a Zarr array: the compiled loop takes the chunks that it can, and Python takes the rest.

Until the loop has been compiled, Python takes them all.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from headrace.codecs.crc32c import strip_crc32c
from headrace.codecs.interface import Buffer
from headrace.errors import DamagedChunkError
from headrace.pieces import COPY, REPEAT
from headrace.storage.objects.local import Folder
from headrace.storage.reader import Bytes, ChunkFormat, ChunkReader, Fetched, Table
from headrace.storage.zarr.array_layout import Layout
from headrace.storage.zarr.decoding import decode_directly, decode_with_zarr
from headrace.storage.zarr.fetching import Fetcher
from headrace.units import MiB

if TYPE_CHECKING:
    from headrace.storage.native.workspace import Workspace

Place = Callable[[int, Buffer | None], float]
"""Puts a row's stored bytes (None if absent) where they belong, and gives the seconds spent decoding."""

_SMALL_CHUNKS, _SMALL_BYTES = 500, 64 * MiB
"""Python reads an array within both bounds in less time than the compiled loop takes to load."""


class ZarrReader(ChunkReader):
    def __init__(self, fetcher: Fetcher, format: ChunkFormat, *, strict: bool) -> None:
        self.format = format
        self._fetcher, self._layout, self._strict = fetcher, fetcher.layout, strict
        self._folder = fetcher.location if isinstance(fetcher.objects, Folder) else None
        self._native = format.direct and self._folder is not None and _compiled_loop_pays(self._layout)
        self._fill = self._layout.fill_bytes(format.dtype)
        self._idle: list[Workspace] = []

    def read_decoded(self, chunks: Table, out: Bytes, *, is_slab: bool = False) -> Fetched:
        size = self.format.chunk_bytes
        chunks = self._checked(chunks, out, size)
        fetched, left = _nothing_read(chunks)
        if self._native:
            with self._workspace() as workspace:
                if workspace.decodes and workspace.is_compiled():
                    fetched, left = workspace.decode(chunks, out, is_slab=is_slab)

        def place(row: int, stored: Buffer | None) -> float:
            target = out[row * size : (row + 1) * size]
            if stored is None:
                target.view(self.format.dtype)[:] = self._fill.view(self.format.dtype)
                return 0.0
            began = time.perf_counter()
            if self.format.direct:
                target[:] = self._decode(stored)
            else:
                values = decode_with_zarr(self._layout, stored)
                target.view(self.format.dtype).reshape(self._layout.chunks)[...] = values
            return time.perf_counter() - began

        return self._finish(chunks, left, fetched, place)

    def read_encoded(self, chunks: Table, slab: Bytes) -> Fetched:
        chain = self._layout.chain
        if chain is None or chain.compressor is None or not self.format.device_kinds:
            raise ValueError(f"{self._fetcher.location} has no device route: {self.format.reason}")
        chunks = self._checked(chunks, slab, self.format.encoded_bytes)
        codec, packing = chain.compressor, threading.Lock()

        def pack_if_sound(row: int, frame: Bytes) -> bool:
            if workspace.has_gate:
                return workspace.pack_frame(row, frame, slab)
            piece = codec.gate(frame, self.format.chunk_bytes)
            if piece is not None:
                workspace.pack_plain(row, min(self.format.device_kinds), piece, slab)
            return piece is not None

        def place(row: int, stored: Buffer | None) -> float:
            if stored is None:
                with packing:
                    workspace.pack_plain(row, REPEAT, self._fill, slab)
                return 0.0
            frame = np.frombuffer(strip_crc32c(stored) if chain.checksummed else stored, np.uint8)
            with packing:
                if pack_if_sound(row, frame):
                    return 0.0
                began = time.perf_counter()
                workspace.pack_plain(row, COPY, self._decode(stored), slab)
                fetched.host_decoded += 1
                return time.perf_counter() - began

        with self._workspace() as workspace:
            workspace.begin_packing(len(chunks))
            packs = self._native and workspace.packs and workspace.is_compiled()
            fetched, left = workspace.pack(chunks, slab) if packs else _nothing_read(chunks)
            workspace.finish_packing(self._finish(chunks, left, fetched, place))
        return fetched

    def is_compiled(self) -> bool:
        if not self._native:
            return True
        with self._workspace() as workspace:
            return not workspace.packs or workspace.is_compiled()

    def stamps(self, chunks: Table) -> NDArray[np.uint64]:
        chunks = self._positions(chunks)
        if self._native:
            with self._workspace() as workspace:
                if workspace.stats and (stamps := workspace.stamps(chunks)) is not None:
                    return stamps
        return np.array(self._fetcher.stamps(chunks.tolist()), np.uint64)

    def absent(self, chunks: Table) -> NDArray[np.bool_]:
        return np.array(self._fetcher.absent(self._positions(chunks).tolist()), bool)

    def key(self, chunk: Table) -> str:
        return self._layout.chunk_name(np.asarray(chunk).tolist())

    def files(self, chunks: Table) -> list[str]:
        if self._folder is None:
            return []
        keys = dict.fromkeys(map(self._layout.object_key, self._positions(chunks).tolist()))
        return [path for key in keys if os.path.isfile(path := f"{self._folder}/{key}")]  # noqa: PTH113

    def cancel(self) -> None:
        self._fetcher.objects.cancel()

    def close(self) -> None:
        self._idle.clear()

    def _positions(self, chunks: Table) -> Table:
        positions = np.ascontiguousarray(chunks, np.int64)
        if positions.shape[1:] != (len(self._layout.shape),):
            raise ValueError(
                f"chunks has shape {positions.shape}, for an array of shape {self._layout.shape}"
            )
        return positions if positions.flags.writeable else positions.copy()  # Else Numba compiles again.

    def _checked(self, chunks: Table, buffer: Bytes, bytes_each: int) -> Table:
        """Compiled code writes to the buffer by address, and trusts this."""
        usable = buffer.dtype == np.uint8 and buffer.ndim == 1 and buffer.flags.c_contiguous
        if not (usable and buffer.flags.writeable and len(buffer) >= len(chunks) * bytes_each):
            raise ValueError(f"the buffer must be {len(chunks) * bytes_each} contiguous, writable bytes")
        return self._positions(chunks)

    @contextmanager
    def _workspace(self) -> Iterator["Workspace"]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            from headrace.storage.native.workspace import Workspace

            workspace = Workspace(self._layout, self.format, self._folder, strict=self._strict)
        yield workspace
        self._idle.append(workspace)

    def _decode(self, stored: Buffer) -> Bytes:
        assert self._layout.chain is not None
        return np.frombuffer(decode_directly(self._layout.chain, stored, self.format.chunk_bytes), np.uint8)

    def _finish(self, chunks: Table, rows: Sequence[int], fetched: Fetched, place: Place) -> Fetched:
        """Read `rows` in Python."""
        if rows:
            self._read_rows(chunks, rows, fetched, place)
        if fetched.filled:
            self._fetcher.check_still_there()
        return fetched

    def _read_rows(self, chunks: Table, rows: Sequence[int], fetched: Fetched, place: Place) -> None:
        found: list[tuple[int | None, float]] = []  # Appending is safe from several threads.

        def deliver(i: int, stored: Buffer | None, stamp: int) -> None:
            if stored is None and self._strict:
                raise DamagedChunkError(
                    f"Chunk {self.key(chunks[rows[i]])} of {self._fetcher.location} is absent, which a strict "
                    "run refuses. Restore it, or run without --strict to read it as the fill value."
                )
            fetched.stamps[rows[i]] = stamp
            found.append((None if stored is None else len(stored), place(rows[i], stored)))

        began = time.perf_counter()
        self._fetcher.fetch(chunks[list(rows)].tolist(), deliver)
        fetched.filled += sum(size is None for size, _ in found)
        fetched.stored_bytes += sum(size or 0 for size, _ in found)
        fetched.decode_seconds += min(sum(seconds for _, seconds in found), time.perf_counter() - began)


def _compiled_loop_pays(layout: Layout) -> bool:
    count = math.prod(-(-size // chunk) for size, chunk in zip(layout.shape, layout.chunks, strict=True))
    is_small = count <= _SMALL_CHUNKS and count * layout.chunk_bytes <= _SMALL_BYTES
    return not is_small or "headrace.storage.native.workspace" in sys.modules


def _nothing_read(chunks: Table) -> tuple[Fetched, Sequence[int]]:
    return Fetched(np.empty(len(chunks), np.uint64), 0, 0, 0.0), range(len(chunks))
