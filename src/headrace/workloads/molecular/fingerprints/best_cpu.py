"""The Tanimoto search of one batch on a CPU core: hardware popcounts, and a heap of the best rows per query."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.units import KiB

Words = NDArray[np.uint64]

_CACHED_BYTES = 16 * KiB  # this much of the batch stays in the first-level cache while every query passes
_UNCOUNTED = -1


def padded(fingerprints: NDArray[np.uint8], multiple_bytes: int) -> NDArray[np.uint8]:
    """C-contiguous fingerprints, with zeros added up to a multiple of the given width."""
    spare = -fingerprints.shape[1] % multiple_bytes
    return np.ascontiguousarray(np.pad(fingerprints, ((0, 0), (0, spare))) if spare else fingerprints)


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
    _search(words, first_row, query_words, query_bits, threshold, scores, found)
    return scores, found


@intrinsic  # type: ignore[untyped-decorator]
def _popcount(_context: Any, word: Any) -> Any:
    return numba.int64(word), lambda _context, builder, _signature, args: builder.ctpop(args[0])


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _bits_shared(rows: Words, row: int, others: Words, other: int) -> int:
    total = 0
    for word in range(rows.shape[1]):
        total += _popcount(rows[row, word] & others[other, word])
    return total


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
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


@numba.njit(nogil=True, cache=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _search(
    rows: Words,
    first_row: int,
    queries: Words,
    query_bits: NDArray[np.int32],
    threshold: float,
    scores: NDArray[np.float64],
    found: NDArray[np.int64],
) -> None:
    row_bits = np.empty(max(1, _CACHED_BYTES // (8 * rows.shape[1])), np.int64)
    for start in range(0, len(rows), len(row_bits)):
        cached = rows[start : start + len(row_bits)]
        row_bits[:] = _UNCOUNTED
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
