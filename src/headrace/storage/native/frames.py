"""The gate: which stored chunks a device may decode, and as which pieces.

A device decoder's behaviour on a malformed stream is undefined, so every length and offset that can be checked
without decoding is checked. A frame that is refused here may well be valid: the host decides.
"""

import numpy as np

from headrace import pieces as table
from headrace.jit import entry, inner
from headrace.storage.native.deflate import gzip_piece, zlib_piece
from headrace.storage.native.job import BLOSC_FRAME, GZIP_STREAM, LZ4_BLOCK, ZLIB_STREAM, Job
from headrace.storage.reader import Bytes, Table

ZSTD_MAGIC = 0xFD2FB528
ZSTD_BLOCK_BYTES = 128 << 10
ZSTD_WINDOW_BYTES = 1 << 27
"""The largest that zstd's own decoder takes by default."""
ZSTD_SINGLE_SEGMENT = 0x20
ZSTD_HOST_ONLY = 0x0F
"""The descriptor's bits for a dictionary and a checksum, and its reserved bit."""
ZSTD_RLE, ZSTD_COMPRESSED, ZSTD_RESERVED = 1, 2, 3

BLOSC_HEADER_BYTES = 16
BLOSC_BYTE_SHUFFLE, BLOSC_COPY, BLOSC_BIT_SHUFFLE, BLOSC_RESERVED, BLOSC_UNSPLIT = 1, 2, 4, 8, 16
BLOSC_LZ4, BLOSC_ZSTD = 1, 4


@inner
def little_endian(data: Bytes, at: int, count: int) -> int:
    value = 0
    for i in range(count):
        value |= int(np.int64(data[at + i])) << (8 * i)
    return value


@inner
def add_piece(job: Job, pieces: Table, kind: int, source: int, length: int, target: int, size: int) -> None:
    row = job.piece_count
    pieces[row, table.KIND] = kind
    pieces[row, table.SOURCE] = source
    pieces[row, table.SOURCE_BYTES] = length
    pieces[row, table.TARGET] = target
    pieces[row, table.TARGET_BYTES] = size
    job.piece_count = row + 1


@inner
def is_plain_zstd(frame: Bytes, decoded_bytes: int) -> bool:
    """Whether this is just one frame of that size that a device has room for, with no dictionary or checksum."""
    if len(frame) < 9 or little_endian(frame, 0, 4) != ZSTD_MAGIC or frame[4] & ZSTD_HOST_ONLY:
        return False
    single = (frame[4] & ZSTD_SINGLE_SEGMENT) != 0
    at = 5 if single else 6
    window_bytes = decoded_bytes
    if not single:
        log = 10 + (little_endian(frame, 5, 1) >> 3)
        window_bytes = (8 + (little_endian(frame, 5, 1) & 7)) << (log - 3)
    if window_bytes > ZSTD_WINDOW_BYTES or decoded_bytes > table.ZSTD_MOST_FRAME_BYTES:
        return False
    size_flag = little_endian(frame, 4, 1) >> 6
    width = 1 << size_flag if size_flag or single else 0
    if at + width > len(frame):
        return False
    if width and little_endian(frame, at, width) + (256 if width == 2 else 0) != decoded_bytes:
        return False
    at += width

    block_limit = window_bytes if window_bytes < ZSTD_BLOCK_BYTES else ZSTD_BLOCK_BYTES
    least = most = 0
    for _ in range(decoded_bytes // table.ZSTD_BYTES_PER_BLOCK + table.ZSTD_SPARE_BLOCKS):
        if at + 3 > len(frame):
            return False
        header = little_endian(frame, at, 3)
        kind, size = (header >> 1) & 3, header >> 3
        if kind == ZSTD_RESERVED or size > block_limit or (kind == ZSTD_COMPRESSED and size < 2):
            return False
        at += 3 + (1 if kind == ZSTD_RLE else size)
        least += 0 if kind == ZSTD_COMPRESSED else size
        most += block_limit if kind == ZSTD_COMPRESSED else size
        if header & 1:
            return at == len(frame) and least <= decoded_bytes and decoded_bytes <= most
    return False


@inner
def has_blosc_sizes(frame: Bytes, decoded_bytes: int) -> bool:
    return (
        len(frame) >= BLOSC_HEADER_BYTES
        and little_endian(frame, 4, 4) == decoded_bytes
        and little_endian(frame, 12, 4) == len(frame)
    )


@inner
def has_lz4_size(block: Bytes, decoded_bytes: int) -> bool:
    return len(block) > 4 and little_endian(block, 0, 4) == decoded_bytes


@inner
def _split_blosc(job: Job, frame: Bytes, source: int, target: int, pieces: Table) -> bool:
    """Add a piece for each stream of each block of a compressed Blosc 1 frame."""
    flags, element_bytes = little_endian(frame, 2, 1), little_endian(frame, 3, 1)
    block_bytes = little_endian(frame, 8, 4)
    promised = BLOSC_ZSTD if job.device_kind == table.ZSTD else BLOSC_LZ4
    if frame[1] != 1 or flags >> 5 != promised:
        return False
    blocks = (job.chunk_bytes + block_bytes - 1) // block_bytes
    first = BLOSC_HEADER_BYTES + 4 * blocks
    if first > len(frame):
        return False
    splits = (flags & BLOSC_UNSPLIT) == 0 and element_bytes <= 16 and block_bytes // element_bytes >= 128
    piece_limit = job.piece_count + job.pieces_per_chunk
    for block in range(blocks):
        rest = job.chunk_bytes - block * block_bytes
        size = rest if rest < block_bytes else block_bytes
        streams = element_bytes if splits and size == block_bytes else 1
        at = little_endian(frame, BLOSC_HEADER_BYTES + 4 * block, 4)
        if at < first or size % streams or job.piece_count + streams > piece_limit:
            return False
        size //= streams
        for _ in range(streams):
            length = little_endian(frame, at, 4) if at + 4 <= len(frame) else 0
            at += 4
            if length == 0 or length > size or at + length > len(frame):
                return False
            kind = table.COPY if length == size else job.device_kind
            if kind == table.ZSTD and not is_plain_zstd(frame[at : at + length], size):
                return False
            add_piece(job, pieces, kind, source + at, length, target, size)
            at += length
            target += size
    return True


@inner
def _admit_blosc(job: Job, frame: Bytes, source: int, row: int, pieces: Table, shuffles: Table) -> bool:
    size = job.chunk_bytes
    if not has_blosc_sizes(frame, size):
        return False
    flags, element_bytes, block_bytes = frame[2], frame[3], little_endian(frame, 8, 4)
    if (
        frame[0] != 2
        or flags & BLOSC_RESERVED
        or element_bytes == 0
        or block_bytes == 0
        or block_bytes > size
    ):
        return False
    if flags & BLOSC_COPY:  # Never shuffled, whatever the other flags say.
        if len(frame) != BLOSC_HEADER_BYTES + size:
            return False
        add_piece(job, pieces, table.COPY, source + BLOSC_HEADER_BYTES, size, row * size, size)
        return True
    before = job.piece_count
    if not _split_blosc(job, frame, source, row * size, pieces):
        job.piece_count = before
        return False
    bytewise = (flags & BLOSC_BYTE_SHUFFLE) != 0 and element_bytes > 1
    if bytewise or flags & BLOSC_BIT_SHUFFLE:
        shuffles[row, table.MODE] = table.BYTE_SHUFFLE if bytewise else table.BIT_SHUFFLE
        shuffles[row, table.ELEMENT_BYTES] = element_bytes
        shuffles[row, table.BLOCK_BYTES] = block_bytes
    return True


@inner
def admit(job: Job, frame: Bytes, source: int, row: int, pieces: Table, shuffles: Table) -> bool:
    """Add the pieces of chunk `row`, whose frame lies at byte `source` of the slab; or change nothing."""
    size = job.chunk_bytes
    if job.codec == BLOSC_FRAME:
        return _admit_blosc(job, frame, source, row, pieces, shuffles)
    if job.codec in (ZLIB_STREAM, GZIP_STREAM):
        start, end = zlib_piece(frame, size) if job.codec == ZLIB_STREAM else gzip_piece(frame, size)
        if end:
            add_piece(job, pieces, job.device_kind, source + start, end - start, row * size, size)
        return end > 0
    if not (has_lz4_size(frame, size) if job.codec == LZ4_BLOCK else is_plain_zstd(frame, size)):
        return False
    prefix = 4 if job.codec == LZ4_BLOCK else 0
    add_piece(job, pieces, job.device_kind, source + prefix, len(frame) - prefix, row * size, size)
    return True


@entry
def admit_one(jobs: Job, frame: Bytes, source: int, row: int, pieces: Table, shuffles: Table) -> bool:
    return admit(jobs[0], frame, source, row, pieces, shuffles)
