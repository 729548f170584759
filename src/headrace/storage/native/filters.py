"""From a decompressed block to its values in a chunk: predictors, shuffles and byte order, undone on the host.

`sources/rasters/assembling.cu` does the same on a GPU.
"""

from typing import Any

import numpy as np

from headrace.jit import Intrinsic, entry, inner
from headrace.storage.native import parts as p
from headrace.storage.native import symbols as c
from headrace.storage.reader import Bytes, Table

Words = Any
"""An array of unsigned integers, each as wide as a value."""


def _type_swapped(context: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return arguments[0] if word.bitwidth == 8 else builder.bswap(arguments[0])

    return word(word), emit


_swapped = Intrinsic(_type_swapped)


@inner
def _accumulate(words: Words, row_length: int, samples: int) -> None:
    for start in range(0, len(words), row_length):
        for sample in range(samples):
            row, total = words[start + sample : start + row_length], np.uint64(0)
            for i in range(0, len(row), samples):
                total += np.uint64(row[np.uint64(i)])
                row[np.uint64(i)] = total


@inner
def _unshuffle(shuffled: Bytes, words: Words, run_values: int, is_swapped: bool) -> None:
    width = words.itemsize
    for start in range(0, len(words), run_values):
        run = words[start : start + run_values]
        for i in range(len(run)):
            run[i] = 0
        for byte in range(width):
            plane = shuffled[start * width + byte * run_values :]
            shift = np.uint64(8 * (width - 1 - byte if is_swapped else byte) & 63)
            for i in range(len(run)):
                run[i] |= np.uint64(plane[i]) << shift


@inner
def _place_words(
    part: Table, block: Bytes, words: Words, spare: Words, out: Words, plane_values: int
) -> None:
    if part[p.SHUFFLED_VALUES]:
        words = spare[: len(words)]
        _unshuffle(block, words, part[p.SHUFFLED_VALUES], part[p.IS_SWAPPED] != 0)
    elif part[p.IS_SWAPPED]:
        for i in range(len(words)):
            words[i] = _swapped(words[i])
    if part[p.PREDICTOR] == p.HORIZONTAL:
        _accumulate(words, part[p.ROW_VALUES], part[p.SAMPLES])
    for step in range(part[p.STEPS]):
        source = words[part[p.FIRST] + step * part[p.STEP_STRIDE] :]
        target = out[part[p.TARGET] + step * plane_values :][: part[p.VALUES]]
        stride = part[p.VALUE_STRIDE]
        if stride == 1:
            c.memmove(target.ctypes.data, source.ctypes.data, len(target) * words.itemsize)
        else:
            for i in range(len(target)):
                target[i] = source[np.uint64(i * stride)]


@inner
def _fill(part: Table, out: Bytes, width: int, plane_values: int) -> None:
    size = part[p.VALUES] * width
    for step in range(part[p.STEPS]):
        target = np.int64(out.ctypes.data) + (part[p.TARGET] + step * plane_values) * width
        c.memmove(target, part[p.CONSTANT_BITS :].ctypes.data, width)
        done = width
        while done < size:
            c.memmove(target + done, target, min(done, size - done))
            done *= 2


@inner
def place(part: Table, block: Bytes, spare: Bytes, out: Bytes, width: int, plane_values: int) -> None:
    """Put a part's stored values into `out`. This overwrites `block`, and as much of `spare`."""
    if part[p.CODEC] == p.CONSTANT:
        _fill(part, out, width, plane_values)
        return
    if part[p.PREDICTOR] == p.FLOATING_POINT:
        _accumulate(block, part[p.ROW_VALUES] * width, part[p.SAMPLES])
    if width == 1:
        _place_words(part, block, block, spare, out, plane_values)
    elif width == 2:
        u2 = np.uint16
        _place_words(part, block, block.view(u2), spare.view(u2), out.view(u2), plane_values)
    elif width == 4:
        u4 = np.uint32
        _place_words(part, block, block.view(u4), spare.view(u4), out.view(u4), plane_values)
    else:
        u8 = np.uint64
        _place_words(part, block, block.view(u8), spare.view(u8), out.view(u8), plane_values)


@entry
def place_all(parts: Table, blocks: Bytes, spare: Bytes, out: Bytes, width: int, plane_values: int) -> None:
    """For blocks that a simulated device has decoded, each at its ROOM."""
    for row in range(len(parts)):
        part = parts[row]
        place(part, blocks[part[p.ROOM] :][: part[p.BLOCK_BYTES]], spare, out, width, plane_values)
