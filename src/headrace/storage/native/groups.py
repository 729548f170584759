"""Reading a group of chunks in one call.

Chunks are taken object by object, and within a shard by offset. Each run of neighbours is read together, and
checked and decoded at once, while it is still in the processor's cache.
"""

import time

import numpy as np

from headrace.jit import entry, inner
from headrace.pieces import REPEAT
from headrace.storage.native import checksum, deflate, files, streaming
from headrace.storage.native import symbols as c
from headrace.storage.native.frames import add_piece, admit, has_blosc_sizes, has_lz4_size
from headrace.storage.native.job import (
    ABSENT,
    ALIGNMENT,
    BLOSC_FRAME,
    GZIP_STREAM,
    LEFT,
    LENGTH,
    LZ4_BLOCK,
    OBJECT,
    OFFSET,
    RAW,
    ROW,
    WANT_COLUMNS,
    ZLIB_STREAM,
    ZSTD_FRAME,
    Job,
)
from headrace.storage.reader import Bytes, Table

CLOCK = getattr(time, "CLOCK_MONOTONIC", 0)


@inner
def _nanoseconds(job: Job) -> int:
    c.clock_gettime(CLOCK, job.words.ctypes.data)
    return int(job.words[0] * 10**9 + job.words[1])


@inner
def _sort(wants: Table, column: int) -> None:
    """Shell's sort: it needs no memory, and compiles in a fraction of the time that NumPy's takes."""
    gap = len(wants)
    while gap > 1:
        gap = (gap + 1) // 3
        for i in range(gap, len(wants)):
            at = i
            while at >= gap and wants[at - gap, column] > wants[at, column]:
                for k in range(WANT_COLUMNS):
                    wants[at, k], wants[at - gap, k] = wants[at - gap, k], wants[at, k]
                at -= gap


@inner
def _list_wants(job: Job, chunks: Table, wants: Table) -> bool:
    """False if a position lies off the grid."""
    for row in range(len(chunks)):
        number = 0
        for axis in range(chunks.shape[1]):
            at = chunks[row, axis] // job.per_object[axis]
            if at < 0 or at >= job.object_grid[axis]:
                return False
            number = number * job.object_grid[axis] + at
        wants[row, ROW], wants[row, OBJECT], wants[row, OFFSET], wants[row, LENGTH] = row, number, 0, LEFT
    if job.index_bytes:
        _sort(wants, OBJECT)
    return True


@inner
def _object_end(wants: Table, start: int) -> int:
    end = start + 1
    while end < len(wants) and wants[end, OBJECT] == wants[start, OBJECT]:
        end += 1
    return end


@inner
def _fill(job: Job, row: int, buffer: Bytes, pieces: Table) -> None:
    size, done = job.chunk_bytes, job.item_bytes
    at = job.used_bytes if job.encoded else row * size
    target = np.int64(buffer.ctypes.data) + at
    c.memmove(target, job.fill.ctypes.data, done)
    job.filled += 1
    if job.encoded:
        add_piece(job, pieces, REPEAT, at, done, row * size, size)
        job.used_bytes = (at + done + ALIGNMENT - 1) & -ALIGNMENT
        return
    while done < size:
        step = done if 2 * done < size else size - done
        c.memmove(target + done, target, step)
        done += step


@inner
def _decode(job: Job, frame: Bytes, out: Bytes) -> bool:
    source, length, target, size = frame.ctypes.data, len(frame), out.ctypes.data, len(out)
    if job.codec == ZSTD_FRAME:
        return bool(c.zstd_decompress(job.zstd_context, target, size, source, length) == size)
    if job.codec == BLOSC_FRAME:
        return has_blosc_sizes(frame, size) and c.blosc_decompress(source, target, size, 1) == size
    if job.codec == LZ4_BLOCK:
        return (
            has_lz4_size(frame, size)
            and c.lz4_decompress(np.int64(source) + 4, target, length - 4, size) == size
        )
    if job.codec in (ZLIB_STREAM, GZIP_STREAM):
        decoded = deflate.inflate(job.inflater, job.codec == GZIP_STREAM, frame, out, job.words)
        return decoded == size and bool(job.words[0] == length)
    if length == size:
        c.memmove(target, source, size)
    return length == size


@inner
def _run_end(job: Job, wants: Table, start: int, in_place: bool) -> int:
    end = start + 1
    while end < len(wants):
        offset, length = wants[end, OFFSET], wants[end, LENGTH]
        if length < 0 or offset != wants[end - 1, OFFSET] + wants[end - 1, LENGTH]:
            break
        if offset + length - wants[start, OFFSET] > job.run_bytes:
            break
        if in_place and wants[end, ROW] != wants[end - 1, ROW] + 1:
            break
        end += 1
    return end


@inner
def _read_step(job: Job, file: int, step: Bytes, offset: int, scratch: Bytes) -> bool:
    if not job.streamed:
        return files.read_fully(file, step, offset)
    readable = files.read_fully(file, scratch[: len(step)], offset)
    streaming.copy(step, scratch[: len(step)])
    return readable


@inner
def _read_in_place(job: Job, file: int, stored: Bytes, offset: int, scratch: Bytes) -> bool:
    at = 0
    while at < len(stored) and _read_step(job, file, stored[at : at + job.step_bytes], offset + at, scratch):
        at += job.step_bytes
    return at >= len(stored)


@inner
def _take_run(
    job: Job,
    file: int,
    run: Table,
    stored: Bytes,
    buffer: Bytes,
    scratch: Bytes,
    pieces: Table,
    shuffles: Table,
) -> None:
    """Read chunks that lie back to back into `stored`, step by step, and gate or decode each when it is in."""
    size, at, start, loaded, readable = job.chunk_bytes, 0, 0, 0, True
    for i in range(len(run)):
        row, length = run[i, ROW], run[i, LENGTH]
        chunk, end, crc = stored[at : at + length], at + length, 0
        while readable and at < end:
            if at == loaded:
                step = stored[at : at + job.step_bytes]
                readable = _read_step(job, file, step, run[0, OFFSET] + at, scratch)
                start, loaded = at, at + len(step)
            stop = end if end < loaded else loaded
            if job.checksummed:
                cached = scratch[at - start : stop - start] if job.streamed else stored[at:stop]
                crc = checksum.extend(job, crc, cached)
            at = stop
        sound = readable and (not job.checksummed or (length >= 4 and crc == checksum.RESIDUE))
        frame = chunk[: length - 4 * job.checksummed]
        if sound and job.encoded:
            sound = admit(job, frame, job.used_bytes, row, pieces, shuffles)
        elif sound:
            began = _nanoseconds(job)
            sound = _decode(job, frame, buffer[row * size : (row + 1) * size])
            job.decode_nanoseconds += _nanoseconds(job) - began
        if not sound:
            run[i, LENGTH] = LEFT
        elif job.encoded:
            # Close the gap that a refused neighbour left: it needs its share of the slab later.
            place = np.int64(buffer.ctypes.data) + job.used_bytes
            if place != np.int64(chunk.ctypes.data):
                c.memmove(place, chunk.ctypes.data, length)
            job.used_bytes += length
    job.used_bytes = (job.used_bytes + ALIGNMENT - 1) & -ALIGNMENT


@inner
def _read_runs(
    job: Job, file: int, wants: Table, buffer: Bytes, scratch: Bytes, pieces: Table, shuffles: Table
) -> None:
    in_place = job.codec == RAW and not job.checksummed
    for i in range(len(wants)):
        length = wants[i, LENGTH]
        wrong = length == 0 or length > job.stored_limit_bytes or (in_place and length != job.chunk_bytes)
        if wrong and length != ABSENT:
            wants[i, LENGTH] = LEFT
    start = 0
    while start < len(wants):
        if wants[start, LENGTH] < 0:
            start += 1
            continue
        end = _run_end(job, wants, start, in_place)
        count = wants[end - 1, OFFSET] + wants[end - 1, LENGTH] - wants[start, OFFSET]
        at = wants[start, ROW] * job.chunk_bytes if in_place else job.used_bytes
        stored = buffer[at : at + count] if in_place or job.encoded else scratch[:count]
        if not in_place:
            _take_run(job, file, wants[start:end], stored, buffer, scratch, pieces, shuffles)
        elif not _read_in_place(job, file, stored, wants[start, OFFSET], scratch):
            for i in range(start, end):
                wants[i, LENGTH] = LEFT
        start = end


@inner
def _locate(job: Job, file: int, chunks: Table, wants: Table, indexes: Bytes, tags: Table) -> None:
    """Find where the chunks lie in their object, which is open and in `job.status`."""
    if job.index_bytes == 0:
        for i in range(len(wants)):
            wants[i, LENGTH] = job.status[c.SIZE]
        return
    slot = wants[0, OBJECT] % len(tags)
    index = indexes[slot * job.index_bytes : (slot + 1) * job.index_bytes]
    if files.load_index(job, file, wants[0, OBJECT], index, tags[slot]):
        files.look_up(job, index, chunks, wants)
        _sort(wants, OFFSET)


@entry
def read_group(
    jobs: Job,
    path: Bytes,
    chunks: Table,
    wants: Table,
    stamps: Table,
    buffer: Bytes,
    scratch: Bytes,
    indexes: Bytes,
    tags: Table,
    pieces: Table,
    shuffles: Table,
) -> tuple[int, int, int, int]:
    """Read the chunks of the array at `path` into `buffer`, and mark in `wants` those that are `LEFT`.

    Gives the stored bytes, the chunks filled, the nanoseconds of decoding, and the chunks left, which is -1
    if a position lies off the grid.
    """
    job = jobs[0]
    job.stored_bytes = job.filled = job.left_count = job.decode_nanoseconds = 0
    if not _list_wants(job, chunks, wants):
        return 0, 0, 0, -1
    job.zstd_context = c.zstd_new() if job.codec == ZSTD_FRAME and not job.encoded else 0
    inflates = job.codec in (ZLIB_STREAM, GZIP_STREAM) and not job.encoded
    job.inflater = c.inflater_new() if inflates else 0
    folder = c.openat(files.AT_FDCWD, path.ctypes.data, files.SEARCHING)
    start = 0
    while start < len(wants):
        mine = wants[start : _object_end(wants, start)]
        start += len(mine)
        key_length = files.write_key(job, chunks, mine[0, ROW])
        file = c.openat(folder, job.key.ctypes.data, files.READING)
        absent = file < 0 and files.is_absent(job, folder, key_length)
        stamp = 0
        if file >= 0:
            if files.stat_regular(job, file):
                stamp = files.stamp(job)
                _locate(job, file, chunks, mine, indexes, tags)
                _read_runs(job, file, mine, buffer, scratch, pieces, shuffles)
            c.close(file)
        for i in range(len(mine)):
            stamps[mine[i, ROW]] = stamp
            if (absent or mine[i, LENGTH] == ABSENT) and not job.strict:
                mine[i, LENGTH] = ABSENT
                _fill(job, mine[i, ROW], buffer, pieces)
            elif mine[i, LENGTH] < 0:
                mine[i, LENGTH] = LEFT
                job.left_count += 1
            else:
                job.stored_bytes += mine[i, LENGTH]
    if folder >= 0:
        c.close(folder)
    if job.zstd_context:
        c.zstd_free(job.zstd_context)
    if job.inflater:
        c.inflater_free(job.inflater)
    return job.stored_bytes, job.filled, job.decode_nanoseconds, job.left_count


@entry
def stamp_group(jobs: Job, path: Bytes, chunks: Table, wants: Table, stamps: Table) -> bool:
    """Stamp each chunk with one system call for each object. False if Python must look instead."""
    job = jobs[0]
    folder = c.openat(files.AT_FDCWD, path.ctypes.data, files.SEARCHING)
    sound = folder >= 0 and _list_wants(job, chunks, wants)
    start = 0
    while sound and start < len(wants):
        key_length = files.write_key(job, chunks, wants[start, ROW])
        found = c.syscall(c.SYS_FSTATAT, folder, job.key.ctypes.data, job.status.ctypes.data, 0) == 0
        sound = found or files.is_absent(job, folder, key_length)
        end = _object_end(wants, start)
        for i in range(start, end):
            stamps[wants[i, ROW]] = files.stamp(job) if found else 0
        start = end
    if folder >= 0:
        c.close(folder)
    return sound
