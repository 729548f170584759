"""The table of a search's hits, made a block of queries at a time. The hits may lie on disk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.outputs import Partial
from headrace.source import Variable
from headrace.workload import Columns
from headrace.workloads.molecular.fingerprints.sets import Stored
from headrace.workloads.molecular.fingerprints.similar import ROW_KEY_BITS

_BLOCK_HITS = 1 << 16

Integers = NDArray[np.int64]
Block = tuple[Integers, Integers, Integers, NDArray[np.float64]]
"""The queries, ranks, rows and scores of some hits, in the table's order."""


class BestHits:
    """The merged scores and rows of `TopK`, which may be wider than `k`."""

    def __init__(self, hits: Partial, k: int) -> None:
        self._scores, self._rows = hits
        self._width = min(k, self._scores.shape[1])
        self.found = np.concatenate([(self._scores[queries] >= 0).sum(axis=1) for queries in self._turns()])
        """How many hits each query has, with those beyond `k`."""
        self.count = int(np.minimum(self.found, k).sum())

    def blocks(self) -> Iterator[Block]:
        for queries in self._turns():
            scores, rows = (array[queries, : self._width] for array in (self._scores, self._rows))
            is_hit = scores >= 0
            query, place = np.nonzero(is_hit)
            yield query + queries.start, place + 1, rows[is_hit], scores[is_hit]

    def rows(self) -> Iterator[Integers]:
        for queries in self._turns():
            rows = self._rows[queries, : self._width]
            yield rows[rows >= 0]

    def _turns(self) -> Iterator[slice]:
        step = max(_BLOCK_HITS // self._width, 1)
        return (slice(first, first + step) for first in range(0, len(self._scores), step))


class AllHits:
    """The merged keys and scores of `similar_pairs`."""

    def __init__(self, hits: Partial, query_count: int) -> None:
        self._keys, self._scores = hits
        self.count, self.found = len(self._keys), np.zeros(query_count, np.int64)
        for keys in self._stretches():
            np.add.at(self.found, keys >> ROW_KEY_BITS, 1)

    def blocks(self) -> Iterator[Block]:
        """Each holds whole queries, since their hits are ranked together."""
        ends = self.found.cumsum()
        edges = np.unique(
            [0, *ends[np.searchsorted(ends, range(_BLOCK_HITS, self.count, _BLOCK_HITS))], self.count]
        )
        for start, stop in zip(edges.tolist(), edges[1:].tolist() or [0], strict=False):
            (queries, rows), scores = (
                np.divmod(self._keys[start:stop], 1 << ROW_KEY_BITS),
                self._scores[start:stop],
            )
            order = np.lexsort((-scores, queries))  # It is stable, and the rows are in order.
            ranks = np.arange(start, stop) - (ends[queries] - self.found[queries]) + 1
            yield queries, ranks, rows[order], scores[order]

    def rows(self) -> Iterator[Integers]:
        return (keys % (1 << ROW_KEY_BITS) for keys in self._stretches())

    def _stretches(self) -> Iterator[Integers]:
        return (self._keys[start : start + _BLOCK_HITS] for start in range(0, self.count, _BLOCK_HITS))


class HitTable:
    def __init__(self, hits: BestHits | AllHits, library: Stored, query_ids: NDArray[Any] | None) -> None:
        self._hits, self._query_ids, arrays = hits, query_ids, library.labels()
        # Names are read once, since every block would need most chunks of them.
        self._hit_rows = _distinct_rows(hits.rows() if arrays else iter(()))
        self._labels = {name: held_labels(library, array, self._hit_rows) for name, array in arrays.items()}

    def blocks(self) -> Iterator[Columns]:
        for queries, ranks, rows, scores in self._hits.blocks():
            columns: dict[str, NDArray[Any]] = {"query": queries, "rank": ranks, "row": rows}
            places = np.searchsorted(self._hit_rows, rows)
            if "id" in self._labels:
                columns["id"] = self._labels["id"][places]
            columns["score"] = scores
            if self._query_ids is not None:
                columns["query_id"] = self._query_ids[queries]
            if "smiles" in self._labels:
                columns["smiles"] = self._labels["smiles"][places]
            yield columns


def _distinct_rows(blocks: Iterator[Integers]) -> Integers:
    """The rows that are hits, in order. New ones are sorted in once they outnumber the known ones."""
    known, new, new_count = np.empty(0, np.int64), [], 0
    for rows in blocks:
        new.append(rows)
        new_count += len(rows)
        if new_count > len(known):
            known, new, new_count = _sorted_distinct([known, *new]), [], 0
    return _sorted_distinct([known, *new])


def _sorted_distinct(arrays: list[Integers]) -> Integers:
    """`numpy.unique` would build a hash table of several times their size."""
    rows = np.concatenate(arrays)
    rows.sort()
    is_first = np.ones(len(rows), bool)
    is_first[1:] = rows[1:] != rows[:-1]
    return rows[is_first]


def held_labels(library: Stored, variable: Variable, rows: Integers) -> NDArray[Any]:
    """Text is kept in NumPy's own strings, which take a quarter of the memory of Python's."""
    labels = None
    for first in range(0, max(len(rows), 1), _BLOCK_HITS):
        piece = library.read_labels(variable, rows[first : first + _BLOCK_HITS])
        if labels is None:
            is_text = isinstance(piece[0], str) if len(piece) else variable.dtype.kind in "OSTU"
            labels = np.empty(len(rows), np.dtypes.StringDType() if is_text else piece.dtype)
        labels[first : first + len(piece)] = piece
    assert labels is not None
    return labels
