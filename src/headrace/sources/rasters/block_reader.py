"""Reading a raster variable as byte ranges of its files, without its format's library."""

import functools
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from headrace import pieces
from headrace.errors import DamagedChunkError, InputError
from headrace.sources.rasters.assembling import assemble_on_gpu, rule_tables
from headrace.sources.rasters.block_map import BlockMap
from headrace.sources.rasters.fetching import Fetcher
from headrace.sources.rasters.small_blocks import decode_parts
from headrace.sources.rasters.stack_reader import Layout, StackReader
from headrace.sources.rasters.steps import NONE, RULE
from headrace.storage.native import parts as p
from headrace.storage.objects.files import RangeFile
from headrace.storage.reader import STEP_BYTES, Bytes, Decoded, Fetched, Table
from headrace.units import MiB
from headrace.workload import Array

_DEVICE_KINDS = {"deflate": pieces.ZLIB, "zstd": pieces.ZSTD}
_MOST_ROOM = 16
"""A chunk's blocks may take so many times its bytes on a device, as where it is one of many interleaved bands."""
_SMALL_BLOCKS, _SMALL_BYTES = 1000, 16 * MiB
"""NumPy decodes a variable of at most so many blocks and bytes in less time than the compiled loop takes to load."""
_FETCHED_BYTES = 16 * MiB
_ENCODED_VALUES = 2**17
"""NumPy turns so many stored values at a time into the variable's, and they stay in the processor's cache."""
_ENCODING_BYTES = 20
"""The room for NumPy's temporary arrays, for each of those values."""


class BlockReader(StackReader):
    def __init__(self, layout: Layout, block_map: BlockMap, cache: Path | None) -> None:
        self._map, self._files = block_map, layout.steps.files
        self._stored_dtype = layout.steps.rules[0].dtype
        self._block_bytes = int(block_map.runs[:, p.BLOCK_BYTES].max())
        self._plane_values = math.prod(layout.chunks[1:])
        self._is_remote = any(access.path.is_remote for access in self._files)
        self._changes_values = any(map(layout.encoding.changes, layout.steps.rules))
        self._fetcher = Fetcher(self._files, cache)
        self._idle: list[Any] = []

        chunk_bytes = math.prod(layout.chunks) * layout.encoding.dtype.itemsize
        reason = self._device_obstacle(chunk_bytes)
        kinds = {_DEVICE_KINDS[name] for name in block_map.codecs if name in _DEVICE_KINDS} or {pieces.COPY}
        scratch_bytes = 4 * self._block_bytes + STEP_BYTES
        if self._changes_values:
            scratch_bytes += _ENCODING_BYTES * min(_ENCODED_VALUES, math.prod(layout.chunks))
        if self._is_remote:
            scratch_bytes += _FETCHED_BYTES
        super().__init__(
            layout,
            block_map.order,
            encoded_bytes=max(-(-chunk_bytes // 16) * 16, 0 if reason else block_map.room_bytes),
            scratch_bytes=scratch_bytes,
            codecs=block_map.codecs,
            direct=True,
            compressed=not p.CODECS.keys().isdisjoint(block_map.codecs),
            checksummed=bool(
                np.isin(block_map.runs[block_map.runs[:, p.RULE] != NONE, p.CODEC], p.ZLIB).all()
            ),
            device_kinds=frozenset(() if reason else kinds),
            reason=reason,
            piece_bytes=self._block_bytes,
            block_bytes=0 if reason else block_map.room_bytes,
        )

    def read_decoded(self, chunks: Table, out: Bytes, *, is_slab: bool = False) -> Fetched:
        out = _checked(out, len(chunks) * self.format.chunk_bytes)
        stored = self._stored_end(out)
        fetched = self._read_small(chunks, stored) or self._read(chunks, stored, packs=False)
        self._encode(chunks, out)
        return fetched

    def read_encoded(self, chunks: Table, slab: Bytes) -> Fetched:
        return self._read(chunks, _checked(slab, len(chunks) * self.format.encoded_bytes), packs=True)

    def is_compiled(self) -> bool:
        from headrace.storage.native import blocks

        return blocks.is_compiled()

    def assemble(self, blocks: Array, decoded: Decoded) -> None:
        parts = self._map.parts(self._with_steps(decoded.chunks))
        if decoded.xp is not np:
            assemble_on_gpu(parts, blocks, decoded.data, self._plane_values, self._rule_tables)
            return
        from headrace.storage.native.filters import place_all

        spare, width = np.empty(self._block_bytes, np.uint8), self._stored_dtype.itemsize
        place_all(parts, blocks, spare, self._stored_end(decoded.data), width, self._plane_values)
        self._encode(decoded.chunks, decoded.data)

    def cancel(self) -> None:
        self._fetcher.cancel()

    def close(self) -> None:
        self._fetcher.close()
        self._idle.clear()

    def _device_obstacle(self, chunk_bytes: int) -> str:
        if "lzw" in self._map.codecs:
            return "lzw is not decoded on the device"
        if self._map.room_bytes > _MOST_ROOM * max(chunk_bytes, 16):
            return "the variable is a small part of each of its blocks, so the host picks it out"
        if not self._map.codecs and not self._changes_values:
            return "the blocks are not compressed"
        return ""

    def _read_small(self, chunks: Table, out: Bytes) -> Fetched | None:
        """None leaves the chunks to the compiled loop."""
        count = len(self._map.sizes)
        is_small = count <= _SMALL_BLOCKS and count * self._block_bytes <= _SMALL_BYTES
        if "lzw" in self._map.codecs or (not is_small and self.is_compiled()):
            return None
        parts, seconds = self._map.parts(self._with_steps(chunks)), 0.0
        for some in _in_portions(parts):
            table, content = self._fetcher.fetch(some)
            began = time.perf_counter()
            if not decode_parts(
                table, content, out.view(f"u{self._stored_dtype.itemsize}"), self._plane_values
            ):
                return None
            seconds += time.perf_counter() - began
        return Fetched(self.stamps(chunks), int(parts[:, p.STORED_BYTES].sum()), 0, seconds)

    def _read(self, chunks: Table, out: Bytes, packs: bool) -> Fetched:
        from headrace.storage.native import blocks, symbols

        if "zstd" in symbols.missing and "zstd" in self._map.codecs:
            raise InputError(
                "This numcodecs has no zstd that headrace can call. Install its wheel from PyPI."
            )
        parts = self._map.parts(self._with_steps(chunks))
        fetched = Fetched(self.stamps(chunks), int(parts[:, p.STORED_BYTES].sum()), 0, 0.0)
        calls = np.zeros(1, blocks.CALL)
        call, packed = calls[0], []
        call["width"] = self._stored_dtype.itemsize
        call["plane_values"] = self._plane_values
        call["packs"] = packs
        in_python = self._is_remote or not symbols.HAS_FILES
        with self._scratch() as scratch:
            for some in _in_portions(parts) if in_python else [parts]:
                table, content = self._fetcher.fetch(some) if in_python else (some, out[:0])
                rows = np.empty((len(some) if packs else 0, pieces.PIECE_COLUMNS), np.int64)
                free = out[fetched.used_bytes :]
                failed = blocks.read_parts(calls, table, *self._file_tables, content, free, scratch, rows)
                if failed >= 0:
                    self._explain(some[failed])
                rows[:, pieces.SOURCE] += fetched.used_bytes
                packed.append(rows[: call["piece_count"]])
                fetched.used_bytes += int(call["used_bytes"])
                fetched.host_decoded += int(call["host_decoded"])
                fetched.decode_seconds += int(call["decode_nanoseconds"]) / 1e9
        fetched.pieces = np.concatenate(packed) if packs else None
        return fetched

    def _explain(self, part: Table) -> NoReturn:
        """Raise the error for a part at which the compiled loop stopped."""
        path, offset = self._files[part[p.FILE]].path, int(part[p.OFFSET])
        if not path.is_remote:
            file = RangeFile(path.location)
            path.check_stamp(file.size_and_stamp()[1])
            file.read_into(offset, np.empty(part[p.STORED_BYTES], np.uint8))
        codec = next(name for name, number in p.CODECS.items() if number == part[p.CODEC])
        fault = (
            "is too short"
            if codec == "none"
            else f"is no sound {codec} stream of {part[p.BLOCK_BYTES]:,} bytes"
        )
        raise DamagedChunkError(
            f"Cannot read {path}: the block of {self._layout.name!r} at byte {offset:,} {fault}. The file is "
            "damaged, so download or copy it again."
        )

    def _stored_end(self, out: Bytes) -> Bytes:
        """Values that will be unpacked wait at the end, where the wider ones before them never overtake them."""
        return out[len(out) - len(out) // self.format.dtype.itemsize * self._stored_dtype.itemsize :]

    def _encode(self, chunks: Table, out: Bytes) -> None:
        """Turn the stored values at the end of `out` into the variable's."""
        encoding, plane = self._layout.encoding, self._plane_values
        rules = self._steps_by_chunk[self._with_steps(chunks)[:, 0], :, RULE].ravel()
        stored, values = self._stored_end(out).view(self._stored_dtype), out.view(self.format.dtype)
        edges = np.flatnonzero(np.diff(rules, prepend=NONE - 1, append=NONE - 1)).tolist()
        for first, end in pairwise(edges):
            if rules[first] == NONE:
                values[first * plane : end * plane] = encoding.gap
            elif self._changes_values:
                for start in range(first * plane, end * plane, _ENCODED_VALUES):
                    some = slice(start, min(start + _ENCODED_VALUES, end * plane))
                    encoded = encoding.encode(self._layout.steps.rules[rules[first]], stored[some])
                    if encoding.unpacks:
                        values[some] = encoded

    @contextmanager
    def _scratch(self) -> Iterator[Any]:
        from headrace.storage.native import blocks, lzw

        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = blocks.Scratch(
                stored=np.zeros(max(self._largest_stored_bytes, STEP_BYTES), np.uint8),
                block=np.zeros(self._block_bytes, np.uint8),
                spare=np.zeros(self._block_bytes, np.uint8),
                lzw_table=np.zeros(lzw.TABLE_WORDS, np.int64),
            )
        yield scratch
        self._idle.append(scratch)

    @functools.cached_property
    def _largest_stored_bytes(self) -> int:
        return int(self._map.sizes.max())

    @functools.cached_property
    def _file_tables(self) -> tuple[Table, Bytes]:
        """For each file, where its path begins and its stamp; and the paths, as C strings."""
        paths = [os.fsencode(access.path.location) + b"\0" for access in self._files]
        table = np.zeros((len(paths), 2), np.uint64)
        table[1:, p.PATH_START] = np.cumsum([len(path) for path in paths[:-1]])
        table[:, p.STAMP] = np.array([access.path.stamp for access in self._files], np.uint64)
        return table.view(np.int64), np.frombuffer(bytearray(b"".join(paths)), np.uint8)

    @functools.cached_property
    def _rule_tables(self) -> Any:
        return rule_tables(self._layout.encoding, self._layout.steps.rules)


def _in_portions(parts: Table) -> list[Table]:
    portions = np.cumsum(parts[:, p.STORED_BYTES]) // _FETCHED_BYTES
    return np.split(parts, np.flatnonzero(np.diff(portions)) + 1)


def _checked(buffer: Bytes, size_bytes: int) -> Bytes:
    """Compiled code writes to the buffer by address, and trusts this."""
    usable = buffer.dtype == np.uint8 and buffer.ndim == 1 and buffer.flags.c_contiguous
    if not (usable and buffer.flags.writeable and len(buffer) >= size_bytes):
        raise ValueError(f"the buffer must be {size_bytes} contiguous, writable bytes")
    return buffer[:size_bytes]
