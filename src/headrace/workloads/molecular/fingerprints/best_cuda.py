"""The Tanimoto search of one batch on a GPU. `best.cu` explains the method."""

import math
from pathlib import Path

import numpy as np

from headrace.kernels import CudaSource
from headrace.units import MiB
from headrace.workload import Array
from headrace.workloads.molecular.fingerprints.sets import QUAD_BYTES

SOURCE = CudaSource(Path(__file__).with_name("best.cu"))

LEAST_WORKSPACE_BYTES = 8 * MiB
"""Queries take turns, so that their lists of scores fit in this or in the size of the batch."""

_LEAST_RUN_ROWS = 32
_BLOCK_THREADS = 128
_TILE_QUERIES = 16
_LIST_ENTRY_COST_BYTES = 48  # an entry of a list is written once and read five times
# A few queries wait on memory, so more rows are loaded at once. Many wait on arithmetic, and need the registers.
_FEW_QUERIES = {"QUERY_TILES": 1, "ROW_TILES": 4}
_MANY_QUERIES = {"QUERY_TILES": 4, "ROW_TILES": 2}
_NO_RUNS = np.uintp(0)


class CudaSearch:
    """Finds the best `k` rows of a batch, on the current stream and without waiting for it."""

    def __init__(self, rows: Array, first_row: int, k: int, threshold: float, **macros: int) -> None:
        count, row_bytes = rows.shape
        self.rows, self.first_row, self.k, self.threshold = rows, first_row, min(k, count), threshold
        # Longer runs leave fewer to choose among, and more rows to score again.
        balanced = math.sqrt(count * _LIST_ENTRY_COST_BYTES / (k * (row_bytes + _LIST_ENTRY_COST_BYTES)))
        self.run_rows = _LEAST_RUN_ROWS * math.ceil(balanced / _LEAST_RUN_ROWS)
        self.runs = math.ceil(count / self.run_rows)
        self.kept = min(k, self.runs)
        self.macros = {
            "ROW_BYTES": row_bytes,
            "ALIGNED": int(row_bytes % QUAD_BYTES == 0 and rows.data.ptr % QUAD_BYTES == 0),
            "KEY_BITS": key_bits(row_bytes),
            **macros,
        }

    def best(self, queries: Array, query_bits: Array) -> tuple[Array, Array]:
        """Scores and rows, each (queries, k or fewer), in row order. Queries are padded to whole quads."""
        import cupy

        count = len(queries)
        scores, found = cupy.empty((count, self.k)), cupy.empty((count, self.k), np.int64)
        macros = (_FEW_QUERIES if count <= _TILE_QUERIES else _MANY_QUERIES) | self.macros
        query_bytes = 8 * (self.runs + self.kept * (self.run_rows + 2))
        at_once = max(1, max(self.rows.nbytes, LEAST_WORKSPACE_BYTES) // query_bytes)
        for start in range(0, count, at_once):
            turn = slice(start, start + at_once)
            self._search(queries[turn], query_bits[turn], (scores[turn], found[turn]), macros)
        return scores, found

    def _search(
        self, queries: Array, query_bits: Array, out: tuple[Array, Array], macros: dict[str, int]
    ) -> None:
        import cupy

        def launch(name: str, threads: int, *args: object) -> None:
            SOURCE.launch(name, math.ceil(threads / _BLOCK_THREADS), _BLOCK_THREADS, args, 0, **macros)

        def keep_best(scores: Array, runs: Array, kept: tuple[Array, Array]) -> None:
            args = (scores, scores.shape[1], kept[0].shape[1], runs, self.run_rows, self.first_row, *kept)
            # A few lists cannot fill the card, so each gets the largest block.
            SOURCE.launch("keep_best", count, 1024 if count < 256 else 256, args, 0, **macros)

        count = len(queries)
        best_scores, scores = cupy.empty((count, self.runs)), cupy.empty((count, self.kept * self.run_rows))
        kept_scores, kept_runs = cupy.empty((count, self.kept)), cupy.empty((count, self.kept), np.int64)
        batch, asked = (self.rows, len(self.rows), self.run_rows), (queries, query_bits)
        warps = self.runs * math.ceil(count / (_TILE_QUERIES * macros["QUERY_TILES"]))

        launch("best_of_runs", 32 * warps, *batch, self.runs, *asked, count, self.threshold, best_scores)
        keep_best(best_scores, _NO_RUNS, (kept_scores, kept_runs))
        launch("score_runs", 4 * scores.size, *batch, kept_runs, self.kept, *asked, self.threshold, scores)
        keep_best(scores, kept_runs, out)


def key_bits(row_bytes: int) -> int:
    """Two different scores lie more than 1 / bits² apart, so keys of twice that resolution keep them apart."""
    return 8 * math.ceil((2 * (8 * row_bytes) ** 2 + 2).bit_length() / 8)
