"""The loops that read frames without the GIL."""

from typing import Any

import numpy as np

from headrace.jit import entry, inlined
from headrace.storage.native import files, streaming
from headrace.storage.native import symbols as c

STATUS = np.dtype([("status", np.int64, c.STAT_WORDS)])
HAS_FILES, STREAMING_PAYS = c.HAS_FILES, streaming.PAYS


@entry
def read_ranges(path: Any, offsets: Any, sizes: Any, out: Any, step: Any, statuses: Any) -> Any:
    """Put the ranges back to back in `out`. Gives the file's stamp as a signed number, or 0 if anything failed.

    Unless `step` is empty, the bytes pass through it, and on to `out` without entering the processor's cache.
    """
    file = c.openat(files.AT_FDCWD, path.ctypes.data, files.READING)
    if file < 0:
        return 0
    start, is_whole = 0, True
    for row in range(len(offsets)):
        offset, end = offsets[row], start + sizes[row]
        is_whole &= end <= len(out)
        while is_whole and start < end:
            size = min(end - start, len(step)) if len(step) else end - start
            target = out[start : start + size]
            is_whole = files.read_fully(file, step[:size] if len(step) else target, offset)
            if len(step):
                streaming.copy(target, step[:size])
            start, offset = start + size, offset + size
    stamp = files.stamp(statuses[0]) if is_whole and files.stat_regular(statuses[0], file) else 0
    c.close(file)
    return stamp


@inlined
def _word(words: Any, at: Any, is_swapped: Any) -> Any:
    word = words[np.uint64(at)]
    if not is_swapped:
        return word
    turned = np.uint32(word << np.uint32(24)) | np.uint32((word & np.uint32(0xFF00)) << np.uint32(8))
    turned |= np.uint32((word >> np.uint32(8)) & np.uint32(0xFF00)) | np.uint32(word >> np.uint32(24))
    return np.uint32(turned)


@entry
def convert_floats(
    words: Any, starts: Any, step: Any, is_double: Any, is_swapped: Any, scale: Any, out: Any, atom_count: Any
) -> None:
    """Scale stored floats in their own precision, into `out`, which is (frames, atoms, 3).

    `starts` is (frames, 3): the word at which each axis of the first atom lies. Atoms are `step` numbers apart.
    """
    for frame in range(len(starts)):
        for atom in range(atom_count):
            for axis in range(3):
                if is_double:
                    at = starts[frame, axis] + 2 * step * atom
                    high = np.uint64(_word(words, at + (0 if is_swapped else 1), is_swapped))
                    low = np.uint64(_word(words, at + (1 if is_swapped else 0), is_swapped))
                    out[frame, atom, axis] = np.uint64(high << np.uint64(32) | low).view(np.float64) * scale
                else:
                    word = np.uint32(_word(words, starts[frame, axis] + step * atom, is_swapped))
                    out[frame, atom, axis] = word.view(np.float32) * np.float32(scale)


def start_compiling() -> None:
    """Have `read_ranges` compiled in the background, unless it has been."""
    no_bytes, no_ranges = np.empty(0, np.uint8), np.empty(0, np.int64)
    read_ranges.is_ready(no_bytes, no_ranges, no_ranges, no_bytes, no_bytes, np.empty(0, STATUS))
