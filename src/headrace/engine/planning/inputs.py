"""From a region of the work to the chunks that cover it, for one input."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.devices.gather import OUTSIDE, Gather, Positions
from headrace.errors import InputError
from headrace.source import Packing, Variable
from headrace.storage.reader import ChunkFormat
from headrace.workload import Boundary, Input

Indexes = NDArray[np.int64]
Region = tuple[slice, ...]
"""A slice for each split dimension."""

MOST_CHUNKS = 100_000_000
"""The most chunks that a job reads of one array. In chunks of 10 MB that is a petabyte."""


@dataclass(frozen=True, eq=False)
class Axis:
    """One stored axis as a workload sees it: selected, and widened by a halo."""

    chunk: int
    selected: range | Indexes
    halo: tuple[int, int]
    boundary: Boundary
    split: int | None
    """Its place among the split dimensions; None if every batch holds all of it."""

    @property
    def extent(self) -> int:
        return len(self.selected) - (sum(self.halo) if self.boundary == "valid" else 0)

    @property
    def key(self) -> Hashable:
        selected = self.selected if isinstance(self.selected, range) else self.selected.tobytes()
        return selected, self.halo, any(self.halo) and self.boundary, self.split

    @functools.cached_property
    def whole(self) -> tuple[Indexes, Positions]:
        return self.cover(0, self.extent)

    @functools.cached_property
    def chunks(self) -> range | Indexes:
        """The chunks that hold a selected position. A long axis of consecutive ones takes no memory."""
        selected = self.selected
        if isinstance(selected, range) and selected.step <= self.chunk:
            return range(selected[0] // self.chunk, selected[-1] // self.chunk + 1)
        if isinstance(selected, range):
            return np.arange(selected.start, selected.stop, selected.step) // self.chunk
        chunks = np.unique(selected // self.chunk)
        return range(chunks[0], chunks[-1] + 1) if chunks[-1] - chunks[0] < len(chunks) else chunks

    @property
    def chunk_count(self) -> int:
        if isinstance(self.selected, range) and self.selected.step > self.chunk:
            return len(self.selected)
        return len(self.chunks)

    def selected_all(self, size: int) -> bool:
        return isinstance(self.selected, range) and len(self.selected) == size

    def cover(self, start: int, stop: int) -> tuple[Indexes, Positions]:
        """The chunks that hold these positions and their halo, and where in those chunks each lies."""
        stored = self.stored(start, stop)
        run, listed = stored.run, np.concatenate([stored.head, stored.tail])
        chunks = np.arange(run[0] // self.chunk, run[-1] // self.chunk + 1) if run else listed[:0]
        if len(listed):
            chunks = np.union1d(chunks, listed[listed != OUTSIDE] // self.chunk)

        def placed(positions: Any) -> Any:
            inside = np.searchsorted(chunks, positions // self.chunk) * self.chunk + positions % self.chunk
            return np.where(positions == OUTSIDE, OUTSIDE, inside)

        first = int(placed(run[0])) if run else 0
        run = range(first, first + len(run) * run.step, run.step)
        if not len(listed):
            return chunks, Positions(run=run)
        return chunks, Positions(placed(stored.head), run, placed(stored.tail))

    def count_chunks(self, starts: Indexes, stops: Indexes) -> Indexes:
        """How many chunks cover each of these intervals."""
        if isinstance(self.selected, range) and not (any(self.halo) and self.boundary == "wrap"):
            low, high = self.widened(starts, stops)
            last = np.minimum(high, len(self.selected)) - 1
            first, last = (self.selected.start + i * self.selected.step for i in (np.maximum(low, 0), last))
            counts: Indexes = np.minimum(last // self.chunk - first // self.chunk + 1, high - low)
            return counts
        return np.array(
            [len(self.cover(a, b)[0]) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
        )

    def widened(self, start: Any, stop: Any) -> tuple[Any, Any]:
        before, after = self.halo
        return (start, stop + before + after) if self.boundary == "valid" else (start - before, stop + after)

    def stored(self, start: int, stop: int) -> Positions:
        low, high = self.widened(start, stop)
        count = len(self.selected)
        inside = self.selected[max(low, 0) : min(high, count)]
        head, tail = self._beyond(np.arange(low, 0)), self._beyond(np.arange(count, high))
        if isinstance(inside, range) and inside.step <= self.chunk:
            return Positions(head, inside, tail)
        return Positions(np.concatenate([head, inside, tail]))

    def _beyond(self, places: Indexes) -> Indexes:
        if not len(places) or self.boundary in ("nan", "constant"):
            return np.full(len(places), OUTSIDE)
        count = len(self.selected)
        if self.boundary == "nearest":
            places = places.clip(0, count - 1)
        elif self.boundary == "wrap":
            places = places % count
        elif self.boundary == "reflect":
            places = np.minimum(places % (2 * count), (-1 - places) % (2 * count))
        else:
            period = max(2 * count - 2, 1)
            places = np.minimum(places % period, -places % period)
        selected = self.selected
        return selected.start + places * selected.step if isinstance(selected, range) else selected[places]


@dataclass(frozen=True, eq=False)
class PlannedInput:
    """An `Input`, checked and spelt out."""

    variable: Variable
    axes: tuple[Axis, ...]
    order: tuple[int, ...]
    dtype: np.dtype[Any]
    packing: Packing
    outside: float
    used: Mapping[int, Indexes]
    """By the number of an axis: the only positions that the workload looks at."""

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for inputs that give the same array."""
        axes = tuple(axis.key for axis in self.axes)
        return self.variable.location, axes, self.order, self.dtype, self.packing

    @functools.cached_property
    def chunks_key(self) -> Hashable:
        """Equal for inputs that need the same chunks."""
        axes: list[Hashable] = []
        for axis in self.axes:
            if axis.split is not None:
                axes.append(axis.key)
            else:
                axes.append(axis.chunks if isinstance(axis.chunks, range) else axis.chunks.tobytes())
        return self.variable.location, *axes

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.variable.chunks) * self.variable.dtype.itemsize

    def array_bytes(self, lengths: Sequence[int]) -> int:
        """The size of what `compute` gets, for a region with these lengths."""
        size_bytes = self.dtype.itemsize
        for axis in self.axes:
            length = axis.extent if axis.split is None else lengths[axis.split]
            size_bytes *= length + sum(axis.halo)
        return size_bytes

    def cover(self, region: Region, form: ChunkFormat) -> tuple[list[Indexes], Gather]:
        covers = [
            axis.whole
            if axis.split is None
            else axis.cover(region[axis.split].start, region[axis.split].stop)
            for axis in self.axes
        ]
        chunks, positions = [cover[0] for cover in covers], tuple(cover[1] for cover in covers)
        grid = tuple(len(along) for along in chunks)
        layout = grid, self.variable.chunks, form.order, form.dtype
        return chunks, Gather(*layout, positions, self.order, self.dtype, self.packing, self.outside)


def chunk_table(along: Sequence[Indexes]) -> Indexes:
    """Every combination, in C order, as the (n, ndim) table that readers take."""
    table = np.empty((*(len(indexes) for indexes in along), len(along)), np.int64)
    for axis, indexes in enumerate(along):
        table[..., axis] = indexes.reshape(-1, *[1] * (len(along) - axis - 1))
    return table.reshape(math.prod(table.shape[:-1]), len(along))


def plan_input(wanted: Input, split: Sequence[str]) -> PlannedInput:
    variable = wanted.variable
    for dim in (*wanted.select, *wanted.halo, *wanted.used, *(wanted.order or ())):
        variable.dim(dim)
    kept = [dim for dim in variable.dims if not isinstance(wanted.select.get(dim), int | np.integer)]
    if sorted(wanted.order or kept) != sorted(kept):
        raise InputError(f"The order {wanted.order} of {variable.name!r} must hold each of {kept} once.")
    axes = tuple(
        Axis(
            chunk,
            _selection(variable, dim, wanted.select.get(dim, range(variable.sizes[dim]))),
            wanted.halo.get(dim, (0, 0)),
            wanted.boundary,
            split.index(dim) if dim in split and dim in kept else None,
        )
        for dim, chunk in zip(variable.dims, variable.chunks, strict=True)
    )
    for dim, axis in zip(variable.dims, axes, strict=True):
        if axis.extent < 1:
            raise InputError(
                f"{variable.name!r} has shape {variable.shape}, which leaves nothing to compute along {dim!r}. "
                "Check the store, and any selection or window."
            )
    _check_chunk_count(variable, math.prod(axis.chunk_count for axis in axes))
    order = tuple(variable.dims.index(dim) for dim in wanted.order or kept)
    dtype = variable.dtype if wanted.dtype is None else np.dtype(wanted.dtype)
    packing = Packing() if wanted.dtype is None else variable.packing
    outside = math.nan if wanted.boundary == "nan" and any(any(axis.halo) for axis in axes) else 0.0
    _check_types(variable, dtype, packing, outside)
    used = {
        variable.dims.index(dim): np.asarray(_selection(variable, dim, positions))
        for dim, positions in wanted.used.items()
    }
    return PlannedInput(variable.whole, axes, order, dtype, packing, outside, used)


def _check_chunk_count(variable: Variable, count: int) -> None:
    if count > MOST_CHUNKS:
        raise InputError(
            f"{variable.name!r} has the shape {variable.shape} in chunks of {variable.chunks}, so the job would "
            f"read {count:,} chunks, and the limit is {MOST_CHUNKS:,}. Check that shape, select less, or write "
            "the store in larger chunks."
        )


def _selection(variable: Variable, dim: str, chosen: Any) -> range | Indexes:
    selected: range | Indexes
    if isinstance(chosen, int | np.integer):
        selected = range(chosen, chosen + 1)
    elif isinstance(chosen, range) and chosen.step > 0:
        selected = chosen
    else:
        selected = np.asarray(chosen, np.int64).reshape(-1)
        if len(selected) and (np.diff(selected) == 1).all():
            selected = range(selected[0], selected[-1] + 1)
    if len(selected):
        ends = (
            (selected[0], selected[-1]) if isinstance(selected, range) else (selected.min(), selected.max())
        )
        if ends[0] < 0 or ends[1] >= variable.sizes[dim]:
            raise InputError(
                f"Positions {ends[0]} to {ends[1]} were selected along {dim!r}, but {variable.name!r} has "
                f"{variable.sizes[dim]}. Select from 0 to {variable.sizes[dim] - 1}."
            )
    if variable.window:
        return _selection(variable.whole, dim, variable.window.stored(variable.dims.index(dim), selected))
    return selected


def _check_types(variable: Variable, dtype: np.dtype[Any], packing: Packing, outside: float) -> None:
    if "c" in (variable.dtype.kind, dtype.kind) and (dtype != variable.dtype or packing != Packing()):
        raise InputError(
            f"{variable.name!r} holds {variable.dtype}, which cannot be read as {dtype}. "
            "Store the real and imaginary parts as arrays of their own."
        )
    if dtype.kind not in "fc" and (packing.missing or math.isnan(outside)):
        raise InputError(f"{variable.name!r} would hold NaN, which {dtype} cannot. Ask for a float type.")
