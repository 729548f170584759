"""Tanimoto searches of one batch on a CPU core, with hardware popcounts. The best rows of a query wait in a heap."""

import numpy as np
from numpy.typing import NDArray

from headrace.jit import entry, inlined, inner
from headrace.units import KiB
from headrace.workloads.molecular.cpu.bits import popcount
from headrace.workloads.molecular.fingerprints.sets import padded

Words = NDArray[np.uint64]

_CACHED_BYTES = 16 * KiB  # this much of the batch stays in the first-level cache while every query passes
_UNCOUNTED = -1


def best_rows(
    rows: NDArray[np.uint8],
    first_row: int,
    queries: NDArray[np.uint8],
    query_bits: NDArray[np.int32],
    k: int,
    threshold: float,
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Scores and rows, each (queries, k or fewer), in no order. Queries are padded to whole words or more."""
    shape = (len(queries), min(k, len(rows)))
    scores, found = np.full(shape, -np.inf), np.full(shape, -1, np.int64)
    words, query_words = padded(rows, 8).view(np.uint64), queries.view(np.uint64)
    _search(words, first_row, query_words, query_bits, float(threshold), scores, found, bit_counts_for(words))
    return scores, found


def bit_counts_for(rows: Words) -> NDArray[np.int64]:
    """Room for the bit counts of as many rows as are searched together."""
    return np.empty(max(1, _CACHED_BYTES // (8 * rows.shape[1])), np.int64)


@inlined
def _bits_shared(rows: Words, row: int, others: Words, other: int) -> int:
    total = 0
    for word in range(rows.shape[1]):
        total += popcount(rows[row, word] & others[other, word])
    return total


@inner
def _replace_worst(scores: NDArray[np.float64], rows: NDArray[np.int64], score: float, row: int) -> None:
    """Put an entry in place of the root of a heap whose root is its worst: lowest score, then highest row."""
    place = 0
    while 2 * place + 1 < len(scores):
        child = 2 * place + 1
        if child + 1 < len(scores) and (scores[child + 1], -rows[child + 1]) < (scores[child], -rows[child]):
            child += 1
        if (score, -row) < (scores[child], -rows[child]):
            break
        scores[place], rows[place] = scores[child], rows[child]
        place = child
    scores[place], rows[place] = score, row


@entry
def _search(
    rows: Words,
    first_row: int,
    queries: Words,
    query_bits: NDArray[np.int32],
    threshold: float,
    scores: NDArray[np.float64],
    found: NDArray[np.int64],
    row_bits: NDArray[np.int64],
) -> None:
    for start in range(0, len(rows), len(row_bits)):
        cached = rows[start : start + len(row_bits)]
        for row in range(len(cached)):
            row_bits[row] = _UNCOUNTED
        for query in range(len(queries)):
            # No score exceeds common / query_bits. Rounding down keeps the bound safe.
            least_common = int(query_bits[query] * max(scores[query, 0], threshold))
            for row in range(len(cached)):
                common = _bits_shared(cached, row, queries, query)
                if common < least_common:
                    continue
                if row_bits[row] == _UNCOUNTED:
                    row_bits[row] = _bits_shared(cached, row, cached, row)
                score = common / max(query_bits[query] + row_bits[row] - common, 1)
                # Rows come in order, so one that only ties with the worst loses to it.
                if score > scores[query, 0] and score >= threshold:
                    _replace_worst(scores[query], found[query], score, first_row + start + row)


@entry
def find_similar(
    rows: Words,
    first_row: int,
    queries: Words,
    query_bits: NDArray[np.int32],
    threshold: float,
    earlier_only: bool,
    row_key_bits: int,
    keys: NDArray[np.int64],
    scores: NDArray[np.float64],
    row_bits: NDArray[np.int64],
) -> int:
    """Fill in the pairs that reach the threshold as far as there is room, and return how many there are."""
    total = 0
    for start in range(0, len(rows), len(row_bits)):
        cached, top = rows[start : start + len(row_bits)], first_row + start
        for row in range(len(cached)):
            row_bits[row] = _bits_shared(cached, row, cached, row)
        for query in range(min(top + len(cached), len(queries)) if earlier_only else len(queries)):
            least_common = int(query_bits[query] * threshold)
            for row in range(len(cached)):
                common = _bits_shared(cached, row, queries, query)
                if common < least_common or (earlier_only and query >= top + row):
                    continue
                score = common / max(query_bits[query] + row_bits[row] - common, 1)
                if score >= threshold:
                    if total < len(keys):
                        keys[total], scores[total] = (query << row_key_bits) + top + row, score
                    total += 1
    return total
