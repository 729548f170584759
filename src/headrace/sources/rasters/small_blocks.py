"""Decoding blocks with NumPy, for a small variable, and for any until the compiled loop is ready.

It does what `storage.native.filters` does, and leaves to the compiled loop any block that is not plainly sound.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from headrace.codecs.deflate import Zlib
from headrace.codecs.interface import Damage
from headrace.codecs.zstd import Zstd
from headrace.storage.native import parts as p
from headrace.storage.reader import Bytes, Table

_CODECS = {p.ZLIB: Zlib(), p.ZSTD: Zstd()}


def decode_parts(parts: Table, fetched: Bytes, out: NDArray[Any], plane_values: int) -> bool:
    """Put the parts' stored values into `out`, which holds unsigned integers of their width. False if it cannot."""
    for part in parts.tolist():
        target = _steps(out[part[p.TARGET] :], part, plane_values, 1)
        if part[p.CODEC] == p.CONSTANT:
            target[...] = np.int64(part[p.CONSTANT_BITS]).astype(out.dtype)
            continue
        block = _decoded(part, fetched[part[p.OFFSET] :][: part[p.STORED_BYTES]])
        if block is None:
            return False
        words = _unfiltered(part, block, out.dtype)
        target[...] = _steps(words[part[p.FIRST] :], part, part[p.STEP_STRIDE], part[p.VALUE_STRIDE])
    return True


def _steps(words: NDArray[Any], part: list[int], step_stride: int, value_stride: int) -> NDArray[Any]:
    strides = step_stride * words.itemsize, value_stride * words.itemsize
    return as_strided(words, (part[p.STEPS], part[p.VALUES]), strides)


def _decoded(part: list[int], stored: Bytes) -> Bytes | None:
    size = part[p.BLOCK_BYTES]
    try:
        content = stored.data if part[p.CODEC] == p.RAW else _CODECS[part[p.CODEC]].decode(stored.data, size)
    except Damage:
        return None
    if len(content) < part[p.LEAST_BYTES]:
        return None
    block = np.zeros(size, np.uint8)
    block[: len(content)] = np.frombuffer(content, np.uint8)[:size]
    return block


def _unfiltered(part: list[int], block: Bytes, word: np.dtype[Any]) -> NDArray[Any]:
    if part[p.PREDICTOR] == p.FLOATING_POINT:
        block = _accumulated(block, part[p.ROW_VALUES] * word.itemsize, part[p.SAMPLES])
    if part[p.SHUFFLED_VALUES]:
        block = block.reshape(-1, word.itemsize, part[p.SHUFFLED_VALUES]).transpose(0, 2, 1).flatten()
    words = block.view(word).byteswap() if part[p.IS_SWAPPED] else block.view(word)
    if part[p.PREDICTOR] == p.HORIZONTAL:
        words = _accumulated(words, part[p.ROW_VALUES], part[p.SAMPLES])
    return words


def _accumulated(words: NDArray[Any], row_length: int, samples: int) -> NDArray[Any]:
    return words.reshape(-1, row_length // samples, samples).cumsum(axis=1, dtype=words.dtype).ravel()
