"""zlib and gzip streams: decoding them with libdeflate, and the gate that they pass on their way to a device.

Only decoding shows that a deflate stream is sound. The gate turns down what usually happens to files: a wrong
offset, a lost end, and a stretch that was never written. The device verifies the checksum of all that it decodes.
"""

import numpy as np

from headrace.codecs.deflate import CHECKSUM_BYTES, MOST_EXPANSION
from headrace.jit import inner
from headrace.storage.native import symbols as c
from headrace.storage.reader import Bytes, Table

ZLIB_HEADER_BYTES, GZIP_HEADER_BYTES, GZIP_SIZE_BYTES = 2, 10, 4
GZIP_NAME = 8
ADLER_PRIME = 65521
HOLE_BYTES = 4096
"""A page of a file. Sound streams have shorter runs of zeros wherever their values are constant."""
STORED, FIXED, DYNAMIC = 0, 1, 2


@inner
def inflate(decoder: int, is_gzip: bool, stream: Bytes, out: Bytes, counts: Table) -> int:
    """Decode one stream and verify its checksum. Gives the decoded bytes, or -1; `counts[0]` gets those read."""
    source, target, words = stream.ctypes.data, out.ctypes.data, np.int64(counts.ctypes.data)
    if is_gzip:
        failed = c.gzip_decompress(decoder, source, len(stream), target, len(out), words, words + 8)
    else:
        failed = c.zlib_decompress(decoder, source, len(stream), target, len(out), words, words + 8)
    return -1 if failed else int(counts[1])


@inner
def _bits(data: Bytes, first: int, count: int) -> int:
    """Deflate packs numbers from the lowest bit of each byte. Bits past the end are 0."""
    value = 0
    for i in range(count):
        at = first + i
        if at >> 3 < len(data):
            value |= (int(np.int64(data[at >> 3])) >> (at & 7) & 1) << i
    return value


@inner
def _begins_well(raw: Bytes) -> bool:
    """Whether the header of the first block is one that RFC 1951 allows."""
    kind = _bits(raw, 1, 2)
    if kind == STORED:
        length = _bits(raw, 8, 16)
        return length ^ _bits(raw, 24, 16) == 0xFFFF and length + 5 <= len(raw)
    if kind != DYNAMIC:
        return kind == FIXED
    # The code in which the block's other codes are written must use up all strings of seven bits.
    used = 0
    for i in range(_bits(raw, 13, 4) + 4):
        length = _bits(raw, 17 + 3 * i, 3)
        used += 128 >> length if length else 0
    return used == 128 and _bits(raw, 3, 5) <= 29 and _bits(raw, 8, 5) <= 29


@inner
def _has_hole(raw: Bytes) -> bool:
    """Whether a page's length of zeros lies in it. Such a run covers one of the bytes that are looked at."""
    for probe in range(HOLE_BYTES - 1, len(raw), HOLE_BYTES):
        start = end = probe
        while end < len(raw) and end - probe < HOLE_BYTES and raw[end] == 0:
            end += 1
        while end > probe and start > 0 and end - start < HOLE_BYTES and raw[start - 1] == 0:
            start -= 1
        if end - start == HOLE_BYTES:
            return True
    return False


@inner
def _is_plausible(raw: Bytes, decoded_bytes: int) -> bool:
    return len(raw) * MOST_EXPANSION >= decoded_bytes and _begins_well(raw) and not _has_hole(raw)


@inner
def zlib_piece(stream: Bytes, decoded_bytes: int) -> tuple[int, int]:
    """Where the raw stream begins and where its checksum ends (RFC 1950). Both are 0 if the gate turns it down."""
    end = len(stream) - CHECKSUM_BYTES
    if end <= ZLIB_HEADER_BYTES:
        return 0, 0
    method, flags = _bits(stream, 0, 8), _bits(stream, 8, 8)
    is_plain = method & 0x8F == 8 and (256 * method + flags) % 31 == 0 and not flags & 0x20
    high = 256 * _bits(stream, 8 * end, 8) + _bits(stream, 8 * end + 8, 8)
    low = 256 * _bits(stream, 8 * end + 16, 8) + _bits(stream, 8 * end + 24, 8)
    has_checksum = high < ADLER_PRIME and low < ADLER_PRIME and high + low > 0
    if is_plain and has_checksum and _is_plausible(stream[ZLIB_HEADER_BYTES:end], decoded_bytes):
        return ZLIB_HEADER_BYTES, len(stream)
    return 0, 0


@inner
def gzip_piece(stream: Bytes, decoded_bytes: int) -> tuple[int, int]:
    """The same for one gzip member (RFC 1952) whose header holds nothing further but a name."""
    start, end = GZIP_HEADER_BYTES, len(stream) - GZIP_SIZE_BYTES - CHECKSUM_BYTES
    if end <= start or _bits(stream, 0, 24) != 0x088B1F or _bits(stream, 24, 8) & ~GZIP_NAME:
        return 0, 0
    if stream[3] == GZIP_NAME:
        while start < end and stream[start] != 0:
            start += 1
        start += 1
    has_size = _bits(stream, 8 * (end + CHECKSUM_BYTES), 32) == decoded_bytes
    if start < end and has_size and _is_plausible(stream[start:end], decoded_bytes):
        return start, end + CHECKSUM_BYTES
    return 0, 0
