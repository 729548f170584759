"""TIFF's LZW, as section 13 of the TIFF 6.0 specification defines it."""

import numpy as np

from headrace.jit import inner
from headrace.storage.reader import Bytes, Table

CLEAR, END, FIRST_FREE, CODES = 256, 257, 258, 4096
TABLE_WORDS = CODES + 1


@inner
def decode_lzw(stream: Bytes, out: Bytes, starts: Table) -> int:
    """Decode until `out` is full or the stream ends, and give the decoded bytes; -1 for a code that is not defined.

    A new code stands for the previous code's string and the byte after it. Both already lie in `out`, so the
    table holds only where each string starts: code k is `out[starts[k] : starts[k + 1] + 1]`.
    """
    held = held_bits = read = done = 0
    width, newest = 9, FIRST_FREE - 1
    while done < len(out):
        while held_bits < width:
            if read == len(stream):
                return done
            held = (held & 0xFFFF) << 8 | int(np.int64(stream[np.uint64(read)]))
            held_bits += 8
            read += 1
        held_bits -= width
        code = held >> held_bits & ((1 << width) - 1)
        if code == END:
            break
        if code == CLEAR:
            width, newest = 9, FIRST_FREE - 1
            continue
        if code > newest:
            return -1
        if newest < CODES:
            newest += 1
            starts[np.uint64(newest)] = done
            if newest + 1 == 1 << width and width < 12:
                width += 1
        if code < CLEAR:
            out[np.uint64(done)] = code
            done += 1
            continue
        start = starts[np.uint64(code)]
        length = min(starts[np.uint64(code + 1)] + 1 - start, len(out) - done)
        for i in range(length):  # Byte by byte, since the newest code's last byte is its own first.
            out[np.uint64(done + i)] = out[np.uint64(start + i)]
        done += length
    return done
