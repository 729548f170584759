"""Reading the blocks of a group of chunks in one call, by the table of `parts`.

Blocks that follow one another in a file are read together. Each is then decoded and put in place while it is
still in the processor's cache, or else gated and packed for a device.
"""

import time
from typing import Any, NamedTuple

import numpy as np

from headrace import pieces as table
from headrace.jit import entry, inner
from headrace.storage.native import deflate, files, filters, frames, lzw, streaming
from headrace.storage.native import parts as p
from headrace.storage.native import symbols as c
from headrace.storage.native.job import ALIGNMENT
from headrace.storage.reader import STEP_BYTES, Bytes, Table

CLOCK = getattr(time, "CLOCK_MONOTONIC", 0)
MOST_GAP_BYTES = 64
"""A COG has eight bytes between its tiles, and NetCDF pads to four."""

CALL = np.dtype(
    [
        ("width", np.int64),  # Of a stored value, in bytes.
        ("plane_values", np.int64),  # In one step of a chunk.
        ("packs", np.int64),  # Whether blocks are packed for a device rather than decoded.
        ("inflater", np.int64),
        ("zstd_context", np.int64),
        ("used_bytes", np.int64),
        ("piece_count", np.int64),
        ("host_decoded", np.int64),
        ("decode_nanoseconds", np.int64),
        ("status", np.int64, c.STAT_WORDS),
        ("words", np.int64, 2),  # Room for what C functions write back.
    ],
    align=True,
)
Call = Any
"""One element of an array of `CALL`."""


class Scratch(NamedTuple):
    """The memory of one call at a time."""

    stored: Bytes
    """For the largest stored block, and at least `STEP_BYTES`."""
    block: Bytes
    spare: Bytes
    """Each for the largest decoded block."""
    lzw_table: Table


@inner
def _nanoseconds(call: Call) -> int:
    c.clock_gettime(CLOCK, call.words.ctypes.data)
    return int(call.words[0] * 10**9 + call.words[1])


@inner
def _decode(call: Call, part: Table, stored: Bytes, block: Bytes, lzw_table: Table) -> bool:
    if part[p.CODEC] == p.ZLIB:
        size = deflate.inflate(call.inflater, False, stored, block, call.words)
    elif part[p.CODEC] == p.ZSTD:
        size = c.zstd_decompress(
            call.zstd_context, block.ctypes.data, len(block), stored.ctypes.data, len(stored)
        )
    elif part[p.CODEC] == p.LZW:
        size = lzw.decode_lzw(stored, block, lzw_table)
    else:
        size = min(len(stored), len(block))
        c.memmove(block.ctypes.data, stored.ctypes.data, size)
    return bool(size >= part[p.LEAST_BYTES])


@inner
def _gate(part: Table, stored: Bytes) -> tuple[int, int, int]:
    """The kind of piece as which a device may take a block, and which of its bytes; -1 if it may not."""
    size = part[p.BLOCK_BYTES]
    if part[p.CODEC] == p.RAW and len(stored) >= size:
        return table.COPY, 0, size
    if len(stored) <= size and part[p.IS_SIZE_KNOWN]:
        if part[p.CODEC] == p.ZSTD and frames.is_plain_zstd(stored, size):
            return table.ZSTD, 0, len(stored)
        if part[p.CODEC] == p.ZLIB:
            start, end = deflate.zlib_piece(stored, size)
            if end:
                return table.ZLIB, start, end
    return -1, 0, 0


@inner
def _pack(call: Call, part: Table, stored: Bytes, slab: Bytes, scratch: Scratch, pieces: Table) -> bool:
    kind, start, end = _gate(part, stored)
    at, size = call.used_bytes, part[p.BLOCK_BYTES]
    if kind >= 0:
        streaming.copy(slab[at : at + end - start], stored[start:end])
    else:
        began, kind, end = _nanoseconds(call), table.COPY, size
        if not _decode(call, part, stored, slab[at : at + size], scratch.lzw_table):
            return False
        call.host_decoded += part[p.CODEC] != p.RAW and part[p.IS_SIZE_KNOWN] != 0
        call.decode_nanoseconds += _nanoseconds(call) - began
    frames.add_piece(call, pieces, kind, at, end - start, part[p.ROOM], size)
    call.used_bytes = (at + end - start + ALIGNMENT - 1) & -ALIGNMENT
    return True


@inner
def _take(call: Call, part: Table, stored: Bytes, out: Bytes, scratch: Scratch, pieces: Table) -> bool:
    is_stored = part[p.CODEC] != p.CONSTANT
    if call.packs:
        return not is_stored or _pack(call, part, stored, out, scratch, pieces)
    began, block = _nanoseconds(call), scratch.block[: part[p.BLOCK_BYTES]]
    is_plain = part[p.PREDICTOR] == p.NO_PREDICTOR and not part[p.SHUFFLED_VALUES] and not part[p.IS_SWAPPED]
    goes_straight = is_stored and is_plain and part[p.VALUES] * call.width == len(block)
    if goes_straight:
        block = out[part[p.TARGET] * call.width :][: len(block)]
    if is_stored and not _decode(call, part, stored, block, scratch.lzw_table):
        return False
    if not goes_straight:
        filters.place(part, block, scratch.spare, out, call.width, call.plane_values)
    call.decode_nanoseconds += _nanoseconds(call) - began
    return True


@inner
def _read_ahead(file: int, parts: Table, first: int, stored: Bytes) -> int:
    """Read a block, and those after it that lie next to it. Gives the bytes read, or -1."""
    start = parts[first, p.OFFSET]
    end = start + parts[first, p.STORED_BYTES]
    for row in range(first + 1, len(parts)):
        offset, stop = parts[row, p.OFFSET], parts[row, p.OFFSET] + parts[row, p.STORED_BYTES]
        is_next = parts[row, p.FILE] == parts[first, p.FILE] and end <= offset <= end + MOST_GAP_BYTES
        if not is_next or stop - start > STEP_BYTES:
            break
        end = stop
    return int(end - start) if files.read_fully(file, stored[: end - start], start) else -1


@inner
def _take_from_one_file(
    call: Call, file: int, parts: Table, fetched: Bytes, out: Bytes, scratch: Scratch, pieces: Table
) -> int:
    """Gives the number of parts that were taken before one failed. Without a file, they lie in `fetched`."""
    window, window_start = fetched[: len(fetched) if file < 0 else 0], 0
    for row in range(len(parts)):
        part = parts[row]
        at, size = part[p.OFFSET] - window_start, part[p.STORED_BYTES]
        if size and (at < 0 or at + size > len(window)):
            count = _read_ahead(file, parts, row, scratch.stored)
            if count < 0:
                return row
            window, window_start, at = scratch.stored[:count], part[p.OFFSET], 0
        if not _take(call, part, window[at : at + size], out, scratch, pieces):
            return row
    return len(parts)


@entry
def read_parts(
    calls: Call,
    parts: Table,
    known_files: Table,
    paths: Bytes,
    fetched: Bytes,
    out: Bytes,
    scratch: Scratch,
    pieces: Table,
) -> int:
    """Decode the parts into `out`, or pack them there. Gives the row at which it had to stop, or -1.

    It stops at a block that is damaged, and at a file that cannot be read or no longer has its stamp.
    """
    call, start, failed = calls[0], 0, -1
    call.used_bytes = call.piece_count = call.host_decoded = call.decode_nanoseconds = 0
    call.inflater = call.zstd_context = 0
    for row in range(len(parts)):
        if parts[row, p.CODEC] == p.ZLIB and not call.inflater:
            call.inflater = c.inflater_new()
        if parts[row, p.CODEC] == p.ZSTD and not call.zstd_context:
            call.zstd_context = c.zstd_new()
    while start < len(parts) and failed < 0:
        number, end, file = parts[start, p.FILE], start + 1, -1
        while end < len(parts) and parts[end, p.FILE] == number:
            end += 1
        if number != p.FETCHED:
            path = paths[known_files[number, p.PATH_START] :]
            file = c.openat(files.AT_FDCWD, path.ctypes.data, files.READING)
            if file < 0:
                failed = start
                break
        taken = _take_from_one_file(call, file, parts[start:end], fetched, out, scratch, pieces)
        if start + taken < end:
            failed = start + taken
        if file >= 0:
            if not (files.stat_regular(call, file) and files.stamp(call) == known_files[number, p.STAMP]):
                failed = start
            c.close(file)
        start = end
    if call.inflater:
        c.inflater_free(call.inflater)
    if call.zstd_context:
        c.zstd_free(call.zstd_context)
    return failed


def is_compiled() -> bool:
    """Whether `read_parts` can begin at once. If not, it is being compiled meanwhile."""
    no_bytes, no_table = np.empty(0, np.uint8), np.empty((0, 0), np.int64)
    scratch = Scratch(no_bytes, no_bytes, no_bytes, np.empty(0, np.int64))
    return read_parts.is_ready(
        np.empty(0, CALL), no_table, no_table, no_bytes, no_bytes, no_bytes, scratch, no_table
    )
