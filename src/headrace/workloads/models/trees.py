"""Decision trees as flat arrays, and the sum of their leaves for a batch.

A node is a threshold and a link, of 4 bytes each, or of 8 each where it is *wide*. The link's low bits are the
feature, and the rest is the distance to the left child, which the right child follows. A row goes right where
its feature is greater than the threshold. A leaf's link is 0, and its threshold's bits are its row in `leaves`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.kernels import CudaSource, c_type
from headrace.units import KiB
from headrace.workload import Array
from headrace.workloads.models.features import Features, blocks

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS, TREES_AT_ONCE = 256, 4
_FEWEST_THREADS = 64
_SHARED_BYTES = 48 * KiB
_MOST_OUTPUTS = 16
"""The sums that a thread keeps in registers. More take further launches."""
_CPU_BLOCK_BYTES = 128 * KiB


class Tree(NamedTuple):
    """One tree as a library holds it: a value for each node, with the root first and parents before children."""

    is_leaf: NDArray[np.bool_]
    left: NDArray[Any]
    right: NDArray[Any]
    feature: NDArray[Any]
    threshold: NDArray[np.float64]
    value: NDArray[np.float64]
    """(nodes, outputs)."""


@dataclass(frozen=True)
class Trees:
    narrow: Array | None
    """(nodes, 2) of uint32. None where the links need more bits."""
    wide: Array | None
    """(nodes, 2) of uint64. None where the narrow nodes serve for every input."""
    feature_bits: int
    roots: Array
    """(groups, trees). Each group of trees sums into outputs of its own, as each class does in boosting."""
    leaves: Array
    """(distinct leaves, outputs of a group)."""
    start: Array
    """What each output's sum begins with."""
    compares_float32: bool
    """Whether features are rounded to float32 first, as scikit-learn's forests round them."""

    @property
    def row_seconds(self) -> float:
        """Roughly what one core takes for a row."""
        return float(self.roots.size) * 3e-8

    def on(self, xp: ModuleType) -> "Trees":
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **{name: xp.asarray(value) for name, value in arrays.items()})

    def scores(self, features: Features) -> Array:
        """(outputs, rows) of float64, with NaN in the rows that lack a feature."""
        xp = features.xp
        if self.compares_float32 and features.values.dtype == np.float64:
            with np.errstate(over="ignore"):
                features = replace(features, values=features.values.astype(np.float32))
        needs_wide = self.narrow is None or features.values.dtype == np.float64
        nodes = self.wide if needs_wide else self.narrow
        scores = xp.empty((len(self.start), len(features)))
        scores[...] = self.start[:, None]
        add = self._add_on_cpu if xp is np else self._add_on_gpu
        for roots, group_scores in zip(self.roots, xp.split(scores, len(self.roots)), strict=True):
            add(features, nodes, roots, group_scores)
        return scores

    def _add_on_cpu(self, features: Features, nodes: Array, roots: Array, scores: Array) -> None:
        from headrace.workloads.models.trees_cpu import add_trees

        columns, words = features.values.shape[1], nodes.reshape(-1)
        trees = words.view(f"f{words.itemsize}"), words, self.feature_bits, roots, self.leaves
        rows_each = min(max(_CPU_BLOCK_BYTES // (columns * features.values.itemsize), 256), 2048)
        walkers = np.empty(2 * rows_each, np.uint64)
        for block in blocks(len(features), rows_each):
            is_whole = features[block].whole_rows()
            values = np.ascontiguousarray(features.values[block][is_whole]).reshape(-1)
            sums = np.ascontiguousarray(scores[:, block].T[is_whole])
            add_trees(values, columns, features.is_packed, *trees, sums, walkers)
            scores[:, block] = np.nan
            scores[:, block].T[is_whole] = sums

    def _add_on_gpu(self, features: Features, nodes: Array, roots: Array, scores: Array) -> None:
        row_bytes = features.values.shape[1] * features.values.itemsize
        fitting_threads = _SHARED_BYTES // row_bytes // 32 * 32
        is_staged = fitting_threads >= _FEWEST_THREADS
        threads = min(THREADS, fitting_threads) if is_staged else THREADS
        for outputs in blocks(len(scores), _MOST_OUTPUTS):
            trees = nodes, roots, len(roots), self.leaves.reshape(-1)[outputs.start :], len(scores)
            CUDA.launch(
                "sum_trees",
                -(-len(features) // threads),
                threads,
                (*features.kernel_arguments(), *trees, scores[outputs]),
                shared_bytes=threads * row_bytes * is_staged,
                VALUE=c_type(features.values.dtype),
                PACKED=int(features.is_packed),
                WIDE=int(nodes.itemsize == 8),
                FEATURE_BITS=self.feature_bits,
                OUTPUTS=outputs.stop - outputs.start,
                THREADS=threads,
                AT_ONCE=TREES_AT_ONCE,
                STAGED=int(is_staged),
            )


def flatten(trees: Iterable[Tree], start: Sequence[float], features: int, *, compares_float32: bool) -> Trees:
    """Where `start` is longer than a leaf, the trees belong to its groups of outputs in turn."""
    feature_bits = max((features - 1).bit_length(), 8)
    thresholds, links, leaves = [], [], _Leaves()
    for tree in trees:
        splits, ends = np.flatnonzero(~tree.is_leaf), np.flatnonzero(tree.is_leaf)
        # The children of the k-th split stand at 2k + 1 and 2k + 2.
        places, left = np.zeros(len(tree.is_leaf), np.int64), 2 * np.arange(len(splits)) + 1
        places[tree.left[splits]], places[tree.right[splits]] = left, left + 1
        threshold, link = np.empty(len(places)), np.zeros(len(places), np.int64)
        link[places[splits]] = (left - places[splits]) << feature_bits | tree.feature[splits]
        threshold[places[splits]] = tree.threshold[splits]
        threshold[places[ends]] = leaves.add(tree.value[ends])
        thresholds.append(threshold)
        links.append(link)
    table = leaves.table()
    roots = np.cumsum([0, *map(len, links[:-1])]).astype(np.uint32).reshape(-1, len(start) // table.shape[1])
    threshold, link = np.concatenate(thresholds), np.concatenate(links)
    fits_narrow = link.max() < 2**32
    return Trees(
        _nodes(_rounded_down(threshold), threshold, link) if fits_narrow else None,
        None if fits_narrow and compares_float32 else _nodes(threshold, threshold, link),
        feature_bits,
        np.ascontiguousarray(roots.T),
        table,
        np.asarray(start, np.float64),
        compares_float32,
    )


class _Leaves:
    """Nearly all leaves of a full tree are sure of one class. Those share a row, which then stays in the cache."""

    def __init__(self) -> None:
        self._blocks: list[NDArray[np.float64]] = []
        self._count = 0

    def add(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        """The rows of the table that hold these values."""
        width = values.shape[1]
        if not self._blocks:
            self._blocks, self._count = [np.eye(width)], width
        is_sure = ((values == 1) @ np.ones(width) == 1) & ((values != 0) @ np.ones(width) == 1)
        rows: NDArray[np.int64] = (values @ np.arange(width) * is_sure).astype(np.int64)
        self._blocks.append(values[~is_sure])
        rows[~is_sure] = self._count + np.arange(len(self._blocks[-1]))
        self._count += len(self._blocks[-1])
        return rows

    def table(self) -> NDArray[np.float64]:
        return np.concatenate(self._blocks)


def _rounded_down(thresholds: NDArray[np.float64]) -> NDArray[np.float32]:
    """A float32 is greater than a threshold exactly where it is greater than the float32 at or below that."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
        return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _nodes(thresholds: NDArray[Any], leaf_rows: NDArray[Any], links: NDArray[np.int64]) -> NDArray[Any]:
    nodes = np.empty((len(links), 2), f"u{thresholds.itemsize}")
    nodes[:, 0], nodes[:, 1] = thresholds.view(nodes.dtype), links
    is_leaf = links == 0
    nodes[is_leaf, 0] = leaf_rows[is_leaf]
    return nodes
