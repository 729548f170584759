"""The kinds of output that a workload can declare. Each knows how its batches are put together."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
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
    """

    dtype: DTypeLike = np.float64
    shape: tuple[int, ...] = ()
    """Of those further axes, for the memory budget."""


@dataclass(frozen=True)
class Tiles:
    """A variable of the result store. It has every split dimension, and `compute` returns the batch's tile.

    Floats have NaN fill. `sizes` gives the length of each dimension that is not split.
    """

    dims: tuple[str, ...]
    dtype: DTypeLike = np.float32
    sizes: Mapping[str, int] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    chunks: Mapping[str, int] = field(default_factory=dict)
    """Chunk lengths to write. Those left out follow the main input's."""
    codec: str = "zstd"
    """`zstd`, `lz4` (Blosc, shuffled) or `none`. A crc32c follows a compressor."""
    fill: int | float | None = None
    """The array's fill value, where it is not NaN for floats and 0 for the rest."""


class Reduction(ABC):
    """An output that is merged over batches, in order, on the host. `finish` turns it into a table."""

    identity: tuple[float, ...]
    """For each array of a partial, the value that changes nothing when merged."""

    @abstractmethod
    def merge(self, a: Partial, b: Partial) -> Partial: ...


class Sum(Reduction):
    """`compute` returns one array of a fixed shape, int64 or float64."""

    identity = (0,)

    def merge(self, a: Partial, b: Partial) -> Partial:
        with np.errstate(invalid="ignore", over="ignore"):
            return (a[0] + b[0],)


class Extremes(Reduction):
    """`compute` returns `(minimum, maximum)`, NaN where it saw no value."""

    identity = (np.nan, np.nan)

    def merge(self, a: Partial, b: Partial) -> Partial:
        return np.fmin(a[0], b[0]), np.fmax(a[1], b[1])


class Moments(Reduction):
    """`compute` returns `(count, mean, m2)`, where m2 sums squared distances from the mean.

    The three broadcast together. Where the count is 0 the others are ignored.
    """

    identity = (0, 0.0, 0.0)

    def merge(self, a: Partial, b: Partial) -> Partial:
        # Chan, Golub and LeVeque's update: no cancellation, however far the mean lies from zero.
        count = a[0] + b[0]
        with np.errstate(invalid="ignore", over="ignore"):
            share, gap = b[0] / np.maximum(count, 1), b[1] - a[1]
            mean, m2 = a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share
        mean, m2 = (
            np.where(a[0] == 0, b[i], np.where(b[0] == 0, a[i], both)) for i, both in ((1, mean), (2, m2))
        )
        return count, mean, m2


class ByKey(Reduction):
    """Reductions kept apart for each key.

    `compute` returns the batch's distinct keys and then each reduction's arrays, an entry per key:
    for `ByKey(Moments(), Sum())`, `(keys, count, mean, m2, total)`. `finish` gets the keys sorted.
    """

    def __init__(self, *reductions: Reduction) -> None:
        self.reductions = reductions
        self.identity = (0, *(value for reduction in reductions for value in reduction.identity))

    def merge(self, a: Partial, b: Partial) -> Partial:
        keys = np.union1d(a[0], b[0])
        left, right = self._spread(a, keys), self._spread(b, keys)
        merged = [keys]
        for reduction in self.reductions:
            own = slice(len(merged) - 1, len(merged) - 1 + len(reduction.identity))
            merged += reduction.merge(left[own], right[own])
        return tuple(merged)

    def _spread(self, partial: Partial, keys: NDArray[Any]) -> Partial:
        places = np.searchsorted(keys, partial[0])
        spread = []
        for values, identity in zip(partial[1:], self.identity[1:], strict=True):
            wide = np.full((len(keys), *values.shape[1:]), identity, np.result_type(values, identity))
            wide[places] = values
            spread.append(wide)
        return tuple(spread)


class TopK(Reduction):
    """The best `k` rows for each query: highest score first, then lowest row.

    `compute` returns `(scores, rows)`, each (queries, any width), with rows counted from the start of the
    store. An empty place has score -inf. `finish` gets them in order, at most `k` wide.
    """

    identity = (-np.inf, -1)

    def __init__(self, k: int) -> None:
        self.k = k

    def merge(self, a: Partial, b: Partial) -> Partial:
        scores, rows = (np.concatenate(pair, axis=1) for pair in zip(a, b, strict=True))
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
