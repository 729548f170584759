"""Every pair of a query and a row that reaches a threshold, and how many of those to expect."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import BudgetError
from headrace.kernels import CudaSource
from headrace.units import MiB
from headrace.workload import Array, Batch, Room
from headrace.workloads.molecular.fingerprints.search_cpu import bit_counts_for, find_similar
from headrace.workloads.molecular.fingerprints.sets import QUAD_BYTES, Stored, padded
from headrace.workloads.molecular.results.room import lacking

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

ROW_KEY_BITS = 37
"""A pair's key is its query, shifted by this, plus its row. So keys stay as they are when a library grows."""

_FIRST_ROOM_PAIRS = 1 << 18  # fits the workspace that plans declare
_MOST_BATCH_PAIRS = 1 << 30
_PAIR_BYTES = 24  # a key, a score, and a place while they are sorted
_MARGIN = 2  # The estimate is of the whole library, and a batch may be denser.
_RUN_ROWS = 256
_THREADS = 128
_WARP_QUERIES = 64
_RATIO_UNITS = 4096
_CORE_BYTES_PER_SECOND = 1e10  # of one query against the library
_PAIR_OVERHEAD_BYTES = 32  # starting and judging a pair take as long as counting this many bytes
_SAMPLE_BYTES = 256 * MiB  # of all sampled pairs together
_SAMPLED_STRETCHES = 16


def query_constants(queries: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    whole_quads = padded(queries, QUAD_BYTES)
    bits = np.bitwise_count(whole_quads.view(np.uint64)).sum(axis=1, dtype=np.int32)
    return {"queries": whole_quads, "query_bits": bits}


def core_bytes_per_second(queries: int, row_bytes: int) -> float:
    return _CORE_BYTES_PER_SECOND * row_bytes / ((queries + 1) * (row_bytes + _PAIR_OVERHEAD_BYTES))


def similar_pairs(batch: Batch, threshold: float, *, earlier_only: bool = False) -> tuple[Array, Array]:
    """The keys in order, and their scores. With `earlier_only`, a row meets only queries of a lower number."""
    xp, room = batch.xp, _FIRST_ROOM_PAIRS
    search = _search_on_cpu if xp is np else _search_on_gpu
    while True:
        keys, scores = xp.empty(room, np.int64), xp.empty(room)
        total = search(batch, float(threshold), earlier_only, keys, scores)
        if total <= room:
            order = xp.argsort(keys[:total])
            return keys[order], scores[order]
        if total > _MOST_BATCH_PAIRS:
            raise BudgetError(
                f"One batch has {total:,} pairs that score {threshold:g} or more, far more than a sample of the "
                "library showed. Ask for more similar pairs, or lower --batch-size."
            )
        room = total


def _search_on_cpu(batch: Batch, threshold: float, earlier_only: bool, keys: Array, scores: Array) -> int:
    rows = padded(batch["fingerprints"], 8).view(np.uint64), batch.region["row"].start
    queries = batch.constants["queries"].view(np.uint64), batch.constants["query_bits"]
    return int(
        find_similar(
            *rows, *queries, threshold, earlier_only, ROW_KEY_BITS, keys, scores, bit_counts_for(rows[0])
        )
    )


def _search_on_gpu(batch: Batch, threshold: float, earlier_only: bool, keys: Array, scores: Array) -> int:
    rows, region, total = batch["fingerprints"], batch.region["row"], batch.xp.zeros(1, np.uint64)
    queries, row_bytes = batch.constants["queries"], rows.shape[1]
    count = min(len(queries), region.stop) if earlier_only else len(queries)
    least_ratio = math.floor(_RATIO_UNITS * threshold / (1 + threshold) * (1 - 1e-9))
    warps = math.ceil(len(rows) / _RUN_ROWS) * math.ceil(count / _WARP_QUERIES)
    asked = (queries, batch.constants["query_bits"], count, threshold, least_ratio, int(earlier_only))
    CUDA.launch(
        "find_similar",
        math.ceil(32 * warps / _THREADS),
        _THREADS,
        (rows, len(rows), region.start, _RUN_ROWS, *asked, ROW_KEY_BITS, len(keys), total, keys, scores),
        ROW_BYTES=row_bytes,
        ALIGNED=int(row_bytes % QUAD_BYTES == 0 and rows.data.ptr % QUAD_BYTES == 0),
    )
    return int(total[0])


class Sample:
    """The scores of up to about a million pairs, from which the number of all hits is estimated."""

    def __init__(self, rows: NDArray[np.uint8], queries: NDArray[np.uint8]) -> None:
        words, query_words = (padded(each, 8).view(np.uint64) for each in (rows, queries))
        row_bits, scores = np.bitwise_count(words).sum(axis=1), []
        for query in query_words:
            common = np.bitwise_count(words & query).sum(axis=1)
            scores.append(common / np.maximum(row_bits + np.bitwise_count(query).sum() - common, 1))
        self._scores, counts = np.unique(np.concatenate(scores), return_counts=True)
        self._at_least = np.append(counts[::-1].cumsum()[::-1], 0)

    @classmethod
    def of_store(cls, library: Stored, queries: NDArray[np.uint8]) -> "Sample":
        """A few stretches of rows are read, since each costs a chunk."""
        total, side = library.fingerprints.shape[0], _sample_side(queries)
        chosen = queries[np.random.default_rng(0).permutation(len(queries))[:side]]
        length = math.ceil(min(side**2 // len(chosen), 64 * side, total) / _SAMPLED_STRETCHES)
        starts = np.unique(np.linspace(0, total - length, _SAMPLED_STRETCHES).astype(np.int64)).tolist()
        rows = [library.source.read(library.fingerprints, slice(start, start + length)) for start in starts]
        return cls(np.concatenate(rows), chosen)

    @classmethod
    def within(cls, fingerprints: NDArray[np.uint8]) -> "Sample":
        """Of pairs of two different rows, unless there is only one."""
        chosen = np.random.default_rng(0).permutation(len(fingerprints))[: 2 * _sample_side(fingerprints)]
        return cls(fingerprints[chosen[::2]], fingerprints[chosen[1::2] if len(chosen) > 1 else chosen])

    def share(self, threshold: float) -> float:
        """Of all pairs, those that reach the threshold. It is never 0, since the sample may have missed some."""
        return min(
            (int(self._at_least[np.searchsorted(self._scores, threshold)]) + 1) / self._at_least[0], 1.0
        )

    def partial_bytes(self, threshold: float, queries: int, rows: int) -> int:
        return math.ceil(_PAIR_BYTES * min(_MARGIN * self.share(threshold), 1) * queries * rows)


def _sample_side(fingerprints: NDArray[np.uint8]) -> int:
    return min(math.isqrt(_SAMPLE_BYTES // fingerprints.shape[1]), 1024)


@dataclass(frozen=True)
class HitLimit:
    """A plan's `check_room`. `needs` gives the room for a number of hits, among so many `pairs`."""

    workload: str
    sample: Sample
    pairs: int
    threshold: float
    needs: Callable[[int], Room]
    is_a_distance: bool = False
    """Whether the user gives `cutoff`, which is 1 - threshold."""

    def __call__(self, room: Room) -> None:
        shortage = lacking(self.needs(self._hits(self.threshold)), room)
        if not shortage:
            return
        remedy = "Raise that, or use fewer compounds"
        for percent in range(math.ceil(100 * self.threshold), 101):
            if not lacking(self.needs(self._hits(percent / 100)), room):
                fitting = (
                    f"cutoff={(100 - percent) / 100:g}"
                    if self.is_a_distance
                    else f"threshold={percent / 100:g}"
                )
                remedy = f"Use {fitting}, which would fit"
                break
        raise BudgetError(
            f"By a sample, {self.workload} would find about {self._hits(self.threshold):,} similar pairs. "
            f"That {shortage}. {remedy}."
        )

    def _hits(self, threshold: float) -> int:
        return math.ceil(self.sample.share(threshold) * self.pairs)
