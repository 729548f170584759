"""Reading an array a few chunks at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

from headrace.source import Source, Variable
from headrace.units import MiB

BLOCK_BYTES = 8 * MiB
Advance = Callable[[int], None]
"""Told how many more bytes have been read."""


def read_blocks(
    source: Source, variable: Variable, advance: Advance
) -> Iterator[tuple[tuple[slice, ...], NDArray[Any]]]:
    """Each block's place and stored values. A block is whole chunks, so each chunk is decoded once."""
    lengths = [max(min(chunk, size), 1) for chunk, size in zip(variable.chunks, variable.shape, strict=True)]
    for axis in reversed(range(len(lengths))):
        room = max(BLOCK_BYTES // (math.prod(lengths) * max(variable.dtype.itemsize, 1)), 1)
        lengths[axis] = max(min(lengths[axis] * room, variable.shape[axis]), 1)
    sides = [
        [slice(start, min(start + length, size)) for start in range(0, size, length)]
        for length, size in zip(lengths, variable.shape, strict=True)
    ]
    for place in itertools.product(*sides):
        values = source.read(variable, place)
        yield place, values
        advance(values.nbytes)
