"""How many zones a batch will meet. The size of its results, and so the memory budget, follows from that."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.source import Source, Variable
from headrace.units import MiB

_HARMLESS_BYTES = 4 * MiB
_SAMPLE_BYTES = 8 * MiB
_SAMPLE_CHUNKS = 16
_LARGEST_SAMPLED_CHUNK_BYTES = 64 * MiB


@dataclass(frozen=True)
class ZoneCount:
    total: int
    most_in_a_chunk: int
    chunk_pixels: int
    zone_bytes: int
    """What one zone takes in a partial."""
    may_overlap: bool = False
    """Whether a pixel may be in several zones."""

    def partial_bytes(self, pixels: int) -> int:
        chunks = math.ceil(pixels / self.chunk_pixels)
        return self.zone_bytes * min(
            self.total if self.may_overlap else pixels, chunks * self.most_in_a_chunk, self.total
        )


def count_zones(source: Source, zones: Variable, zone_bytes: int) -> ZoneCount:
    """An upper bound where that costs little memory. Otherwise an estimate, from chunks spread over the array."""
    pixels = math.prod(zones.shape)
    chunk_pixels = max(math.prod(map(min, zones.chunks, zones.shape)), 1)
    chunk_bytes = math.prod(zones.chunks) * zones.dtype.itemsize
    possible = min(pixels, 256**zones.dtype.itemsize)
    if possible * zone_bytes <= _HARMLESS_BYTES or chunk_bytes > _LARGEST_SAMPLED_CHUNK_BYTES:
        return ZoneCount(possible, possible, chunk_pixels, zone_bytes)

    sample = _sample(source, zones, min(_SAMPLE_CHUNKS, _SAMPLE_BYTES // chunk_bytes))
    in_chunks = [distinct_zones(np, chunk.reshape(-1)) for chunk in sample]
    _, chunks_of_zone = np.unique(np.concatenate(in_chunks), return_counts=True)
    # A zone that several chunks share counts once. The rest of the array has as many of the others as the sample.
    shared, local = int((chunks_of_zone > 1).sum()), int((chunks_of_zone == 1).sum())
    total = shared + local * pixels // sum(chunk.size for chunk in sample)
    return ZoneCount(min(total, possible), max(map(len, in_chunks)), chunk_pixels, zone_bytes)


def distinct_zones(xp: Any, zones: Any) -> Any:
    """The zones of a flat array, in order and without NaN."""
    # Zones come in stretches, so their first pixels are far fewer to sort.
    first = zones == zones
    first[1:] &= zones[1:] != zones[:-1]
    return xp.unique(zones[first])


def _sample(source: Source, zones: Variable, most_chunks: int) -> list[NDArray[Any]]:
    """At least one chunk. They are read with one call, so that a remote store is waited for once."""
    counts = [math.ceil(size / chunk) for size, chunk in zip(zones.shape, zones.chunks, strict=True)]
    taken = [1] * len(counts)
    for _, axis in itertools.product(range(most_chunks), range(len(counts))):
        if taken[axis] < counts[axis] and math.prod(taken) // taken[axis] * (taken[axis] + 1) <= most_chunks:
            taken[axis] += 1
    positions, cuts = [], []
    for size, chunk, count, chosen in zip(zones.shape, zones.chunks, counts, taken, strict=True):
        # The middles of equal stretches. Rounding down keeps a lone one off the last chunk, which may be short.
        starts = [((2 * number + 1) * count - 1) // (2 * chosen) * chunk for number in range(chosen)]
        positions.append(np.concatenate([np.arange(start, min(start + chunk, size)) for start in starts]))
        cuts.append([slice(number * chunk, (number + 1) * chunk) for number in range(chosen)])
    values = source.read(zones, tuple(positions))
    return [values[cut] for cut in itertools.product(*cuts)]
