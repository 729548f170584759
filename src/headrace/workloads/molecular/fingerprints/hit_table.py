"""The table of a search's hits, made a block of queries at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.outputs import Partial
from headrace.workload import Columns
from headrace.workloads.molecular.fingerprints.sets import Stored

ID_BYTES = 48
"""For each compound that is a hit: its row, and an id of up to about 20 characters."""
_BLOCK_HITS = 1 << 16


class HitTable:
    """`hits` are the merged scores and rows, which may lie on disk and may be wider than `k`."""

    def __init__(self, hits: Partial, k: int, library: Stored, query_ids: NDArray[Any] | None) -> None:
        self._scores, self._rows = hits
        self._query_ids, self._width = query_ids, min(k, self._scores.shape[1])
        self.found = np.concatenate([(self._scores[queries] >= 0).sum(axis=1) for queries in self._turns()])
        """How many hits each query has, with those beyond `k`."""
        self.rows = int(np.minimum(self.found, k).sum())
        self._ids = None
        if library.ids is not None:  # They are read once, since every block would need most chunks of them.
            self._hit_rows = self._distinct_rows()
            self._ids = _read_ids(library, self._hit_rows)

    def blocks(self) -> Iterator[Columns]:
        for queries in self._turns():
            scores, rows = (array[queries, : self._width] for array in (self._scores, self._rows))
            is_hit = scores >= 0
            query, place = np.nonzero(is_hit)
            columns = {"query": query + queries.start, "rank": place + 1, "row": rows[is_hit]}
            if self._ids is not None:
                columns["id"] = self._ids[np.searchsorted(self._hit_rows, columns["row"])]
            columns["score"] = scores[is_hit]
            if self._query_ids is not None:
                columns["query_id"] = self._query_ids[columns["query"]]
            yield columns

    def _turns(self) -> Iterator[slice]:
        step = max(_BLOCK_HITS // self._width, 1)
        return (slice(first, first + step) for first in range(0, len(self._scores), step))

    def _distinct_rows(self) -> NDArray[np.int64]:
        """The rows that are hits, in order. New ones are sorted in once they outnumber the known ones."""
        known, new, new_count = np.empty(0, np.int64), [], 0
        for queries in self._turns():
            rows = self._rows[queries, : self._width]
            new.append(rows[rows >= 0])
            new_count += len(new[-1])
            if new_count > len(known):
                known, new, new_count = _sorted_distinct([known, *new]), [], 0
        return _sorted_distinct([known, *new])


def _sorted_distinct(arrays: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """`numpy.unique` would build a hash table of several times their size."""
    rows = np.concatenate(arrays)
    rows.sort()
    is_first = np.ones(len(rows), bool)
    is_first[1:] = rows[1:] != rows[:-1]
    return rows[is_first]


def _read_ids(library: Stored, rows: NDArray[np.int64]) -> NDArray[Any]:
    """Text is kept in NumPy's own strings, which take a quarter of the memory of Python's."""
    ids = None
    for first in range(0, max(len(rows), 1), _BLOCK_HITS):
        piece = library.read_ids(rows[first : first + _BLOCK_HITS])
        assert piece is not None
        if ids is None:
            is_text = len(piece) > 0 and isinstance(piece[0], str)
            ids = np.empty(len(rows), np.dtypes.StringDType() if is_text else piece.dtype)
        ids[first : first + len(piece)] = piece
    assert ids is not None
    return ids
