"""The kinds of output that a workload can declare. Each knows how its batches are put together."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Partial = tuple[NDArray[Any], ...]
"""What a reduction knows of some batches."""


@dataclass(frozen=True)
class Rows:
    """A column of the table, with one row for each position along the only split dimension.

    `compute` returns an array whose first axis is that dimension; further axes become a list in each row.

    Example:
        >>> outputs = {"rg": Rows(), "centre": Rows("float32", shape=(3,))}
    """

    dtype: DTypeLike = np.float64
    """The column's type."""
    shape: tuple[int, ...] = ()
    """The shape of those further axes, for the memory budget."""


@dataclass(frozen=True)
class Tiles:
    """A variable of the result store. `compute` returns the batch's tile of it.

    Example:
        >>> outputs = {"bands": Tiles(("band", "y", "x"), "float32", sizes={"band": 3}, attrs={"units": "1"})}
    """

    dims: tuple[str, ...]
    """The variable's dimensions, among which is every split dimension."""
    dtype: DTypeLike = np.float32
    """The stored type."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The length of each dimension that is not split."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The variable's attributes, such as `units`."""
    chunks: Mapping[str, int] = field(default_factory=dict)
    """Chunk lengths to write. Those left out follow the main input's."""
    codec: str = "zstd"
    """`zstd`, `lz4` (Blosc, shuffled) or `none`. A crc32c follows a compressor."""
    fill: int | float | None = None
    """The array's fill value, where it is not NaN for floats and 0 for the rest."""


class Reduction(ABC):
    """An output that is merged over batches, in order, on the host. `finish` turns it into a table.

    Where a partial can be large, give its size as `Plan.partial_bytes`, so that the memory budget counts it.

    Example:
        >>> class Product(Reduction):
        ...     identity = (1.0,)
        ...
        ...     def merge(self, a, b):
        ...         return (a[0] * b[0],)
    """

    identity: tuple[float, ...]
    """For each array of a partial, the value that changes nothing when merged."""

    @abstractmethod
    def merge(self, a: Partial, b: Partial) -> Partial:
        """The partial of the batches of `a`, followed by those of `b`."""


class Sum(Reduction):
    """A sum over all batches. `compute` returns one array of a fixed shape, int64 or float64.

    Example:
        >>> Sum().merge((np.array([1, 2]),), (np.array([10, 20]),))
        (array([11, 22]),)
    """

    identity = (0,)

    def merge(self, a: Partial, b: Partial) -> Partial:
        with np.errstate(invalid="ignore", over="ignore"):
            return (a[0] + b[0],)


class Extremes(Reduction):
    """The least and greatest values. `compute` returns `(minimum, maximum)`, NaN where it saw no value.

    Example:
        >>> low, high = Extremes().merge((np.nan, np.nan), (1.0, 4.0))
        >>> float(low), float(high)
        (1.0, 4.0)
    """

    identity = (np.nan, np.nan)

    def merge(self, a: Partial, b: Partial) -> Partial:
        return np.fmin(a[0], b[0]), np.fmax(a[1], b[1])


class Moments(Reduction):
    """A count, a mean and a variance over all batches.

    `compute` returns `(count, mean, m2)`, where m2 sums squared distances from the mean. The three broadcast
    together. Where the count is 0 the others are ignored. For a weighted mean, the count is the sum of weights.

    Example:
        >>> of_1_and_3, of_5 = (2, 2.0, 2.0), (1, 5.0, 0.0)
        >>> count, mean, m2 = Moments().merge(of_1_and_3, of_5)
        >>> count, float(mean), float(m2 / (count - 1))
        (3, 3.0, 4.0)
    """

    identity = (0, 0.0, 0.0)

    def merge(self, a: Partial, b: Partial) -> Partial:
        (count_a, mean_a, m2_a), (count_b, mean_b, m2_b) = a, b
        count = count_a + count_b
        with np.errstate(invalid="ignore", over="ignore"):
            # Chan, Golub and LeVeque's update: no cancellation, however far the mean lies from zero.
            share, gap = count_b / np.where(count == 0, 1, count), mean_b - mean_a
            mean, m2 = mean_a + gap * share, m2_a + m2_b + gap * gap * count_a * share
            if not np.isfinite(gap).all():
                # That update would take infinity from infinity. A weighted sum gives what NumPy's mean does.
                mean = np.where(np.isfinite(gap), mean, mean_a * (1 - share) + mean_b * share)
                m2 = np.where(np.isfinite(mean), m2, np.nan)
        mean = np.where(count_a == 0, mean_b, np.where(count_b == 0, mean_a, mean))
        m2 = np.where(count_a == 0, m2_b, np.where(count_b == 0, m2_a, m2))
        return count, mean, m2


class ByKey(Reduction):
    """Reductions kept apart for each key.

    `compute` returns the batch's distinct keys and then each reduction's arrays, an entry per key:
    for `ByKey(Moments(), Sum())`, `(keys, count, mean, m2, total)`. `finish` gets the keys sorted.

    Args:
        *reductions: What is merged for each key.

    Example:
        >>> first, second = (np.array([1, 7]), np.array([2, 3])), (np.array([7, 9]), np.array([10, 1]))
        >>> keys, totals = ByKey(Sum()).merge(first, second)
        >>> keys.tolist(), totals.tolist()
        ([1, 7, 9], [2, 13, 1])
    """

    def __init__(self, *reductions: Reduction) -> None:
        self.reductions = reductions
        self.identity = (0, *(value for reduction in reductions for value in reduction.identity))

    def merge(self, a: Partial, b: Partial) -> Partial:
        keys = np.union1d(a[0], b[0])
        return keys, *self._merge_values(self._spread(a, keys), self._spread(b, keys))

    def merges_in_place(self, partial: Partial) -> bool:
        """Whether merging leaves a key's entries in the shapes that they have in this partial."""
        if any(isinstance(reduction, ByKey | TopK) for reduction in self.reductions):
            return False
        empty = tuple(values[:0] for values in partial[1:])
        return [a.shape for a in self._merge_values(empty, empty)] == [a.shape for a in empty]

    def merge_all(self, partials: Sequence[Partial]) -> Partial:
        """What merging them one after another gives, but each touches only its keys. Needs `merges_in_place`."""
        keys = _distinct(np.concatenate([partial[0][:] for partial in partials]))
        merged = self._identities(partials, len(keys))
        seen = np.zeros(len(keys), bool)

        def put(places: NDArray[Any], values: Partial) -> None:
            for array, new in zip(merged, values, strict=True):
                array[places] = new

        for partial in partials:
            own_keys, *values = (array[:] for array in partial)  # One that lies on disk is read only now.
            places = np.searchsorted(keys, own_keys)
            is_seen = seen[places]
            if is_seen.any():
                so_far = tuple(array[places[is_seen]] for array in merged)
                put(places[is_seen], self._merge_values(so_far, tuple(array[is_seen] for array in values)))
                places, values = places[~is_seen], [array[~is_seen] for array in values]
            put(places, tuple(values))
            seen[places] = True
        return keys, *merged

    def _merge_values(self, a: Partial, b: Partial) -> Partial:
        """Merge the arrays that follow the keys, where both sides have the same keys."""
        merged: Partial = ()
        for reduction in self.reductions:
            arrays = slice(len(merged), len(merged) + len(reduction.identity))
            merged += tuple(reduction.merge(a[arrays], b[arrays]))
        return merged

    def _identities(self, partials: Sequence[Partial], key_count: int) -> Partial:
        """Entries that change nothing, in the shapes and types that merging these partials gives."""
        empty = []
        for place, identity in enumerate(self.identity[1:], 1):
            dtype = np.result_type(*{partial[place].dtype for partial in partials}, identity)
            shape = np.broadcast_shapes(*{partial[place].shape[1:] for partial in partials})
            empty.append(np.empty((0, *shape), dtype))
        forms = self._merge_values(tuple(empty), tuple(empty))
        return tuple(
            np.full((key_count, *form.shape[1:]), identity, form.dtype)
            for form, identity in zip(forms, self.identity[1:], strict=True)
        )

    def _spread(self, partial: Partial, keys: NDArray[Any]) -> Partial:
        places = np.searchsorted(keys, partial[0])
        spread = []
        for values, identity in zip(partial[1:], self.identity[1:], strict=True):
            wide = np.full((len(keys), *values.shape[1:]), identity, np.result_type(values, identity))
            wide[places] = values
            spread.append(wide)
        return tuple(spread)


def _distinct(keys: NDArray[Any]) -> NDArray[Any]:
    """As `numpy.unique`, which hashes integers. Sorting runs that are already in order is many times quicker."""
    if keys.dtype.kind not in "iu":
        return np.unique(keys)
    keys = np.sort(keys, axis=None, kind="stable")
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]


class TopK(Reduction):
    """The best `k` rows for each query: highest score first, then lowest row.

    `compute` returns `(scores, rows)`, each (queries, any width), with rows counted from the start of the
    store. An empty place has score -inf. `finish` gets them in order, at most `k` wide.

    Args:
        k: How many rows are kept for each query.

    Example:
        >>> first = np.array([[0.2, 0.9]]), np.array([[0, 1]])
        >>> second = np.array([[0.9, 0.5]]), np.array([[2, 3]])
        >>> scores, rows = TopK(2).merge(first, second)
        >>> scores.tolist(), rows.tolist()
        ([[0.9, 0.9]], [[1, 2]])
    """

    identity = (-np.inf, -1)

    def __init__(self, k: int) -> None:
        self.k = k

    def merge(self, a: Partial, b: Partial) -> Partial:
        return self.merge_all([a, b])

    def merge_all(self, partials: Sequence[Partial]) -> Partial:
        """What merging them one after another gives, with one sort."""
        scores, rows = (np.concatenate(arrays, axis=1) for arrays in zip(*partials, strict=True))
        if scores.size and scores.shape[1] > self.k:
            # Finding the k-th score costs a tenth of sorting, and whatever lies below it needs no sorting.
            negated = -scores
            is_out = negated > np.partition(negated, self.k - 1, axis=1)[:, self.k - 1, None]
            width = scores.shape[1] - is_out.sum(axis=1).min()
            kept = np.argsort(is_out, axis=1, kind="stable")[:, :width]
            scores, rows = np.take_along_axis(scores, kept, 1), np.take_along_axis(rows, kept, 1)
        best = np.lexsort((rows, -scores), axis=1)[:, : self.k]
        return np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1)


def start(reduction: Reduction, first: Partial) -> Partial:
    """A first partial in the form that merging gives, so that one batch and many look alike."""
    if isinstance(reduction, ByKey):
        return reduction.merge(first, tuple(values[:0] for values in first))
    if isinstance(reduction, TopK):
        return reduction.merge(first, tuple(values[:, :0] for values in first))
    return first


Output = Rows | Tiles | Reduction
