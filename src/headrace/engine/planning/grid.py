"""Cutting a pass into parts, and parts into batches.

Both are boxes of *cells*. A cell is the smallest region worth reading: it follows the main input's chunks,
and holds whole output objects, so that no two batches ever write to the same one.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from headrace.engine.planning.groups import GroupedAxis, is_grouped
from headrace.engine.planning.inputs import Indexes, PlannedInput, Region
from headrace.engine.planning.passes import Pass

Box = tuple[int, ...]
"""Cells along each split dimension."""

TOLERABLE_AMPLIFICATION = 1.3
TAIL_SHARE = 64
"""The last part of a dimension that may grow is one such share of it, or at most two."""
_SAMPLED_INTERVALS = 64
_NAMES_OF_TIME = ("time", "t", "date", "frame")


@dataclass(frozen=True)
class Grid:
    """Cell i of a dimension starts at position `i * cell - phase`. The manifest fixes all of this."""

    extent: tuple[int, ...]
    phase: tuple[int, ...]
    cell: tuple[int, ...]
    part: Box
    cuts: tuple[tuple[int, ...], ...] = field(default=(), kw_only=True)
    """For each dimension, if any has some: cells at which a part starts although the one before it is short."""

    @functools.cached_property
    def cells(self) -> Box:
        return tuple(-(-(n + p) // c) for n, p, c in zip(self.extent, self.phase, self.cell, strict=True))

    @functools.cached_property
    def starts(self) -> list[Sequence[int]]:
        """The first cell of each part, along each dimension."""
        starts: list[Sequence[int]] = []
        for dim, size in enumerate(self.part):
            runs = [range(first, end, size) for first, end in itertools.pairwise(self._edges(dim))]
            starts.append(runs[0] if len(runs) == 1 else list(itertools.chain(*runs)))
        return starts

    def _edges(self, dim: int) -> list[int]:
        """Between two of these cells, all parts but the last have the full size."""
        return [0, *(self.cuts[dim] if self.cuts else ()), self.cells[dim]]

    @property
    def parts(self) -> tuple[int, ...]:
        return tuple(map(len, self.starts))

    @property
    def parts_total(self) -> int:
        return math.prod(self.parts)

    def lengths(self, box: Box) -> tuple[int, ...]:
        return tuple(min(n * c, extent) for n, c, extent in zip(box, self.cell, self.extent, strict=True))

    def part_region(self, part: int) -> Region:
        return next(self.batches(part, self.part))

    def batches(self, part: int, batch: Box) -> Iterator[Region]:
        """A part's batches, in C order."""
        if not 0 <= part < self.parts_total:
            raise ValueError(f"there is no part {part} of {self.parts_total}")
        firsts = []
        for dim, place in enumerate(_unravelled(part, self.parts)):
            starts = self.starts[dim]
            end = starts[place + 1] if place + 1 < len(starts) else self.cells[dim]
            firsts.append(range(starts[place], end, batch[dim]))
        return self._regions(firsts)

    def _regions(self, firsts: list[range]) -> Iterator[Region]:
        """`firsts` has the first cell of each batch, along each dimension. No list of batches is made."""
        counts = [len(cells) for cells in firsts]
        for number in range(math.prod(counts)):
            region = []
            for dim, place in enumerate(_unravelled(number, counts)):
                first = firsts[dim][place]
                end = min(first + firsts[dim].step, firsts[dim].stop)
                start, stop = first * self.cell[dim] - self.phase[dim], end * self.cell[dim] - self.phase[dim]
                region.append(slice(max(start, 0), min(stop, self.extent[dim])))
            yield tuple(region)

    def intervals(self, dim: int, size: int, most: int = _SAMPLED_INTERVALS) -> tuple[Indexes, Indexes, int]:
        """Starts and stops of some evenly spread batches along a dimension, and how many there are in all."""
        if (
            self.cells[dim] <= most
        ):  # Then these are all the batches, and NumPy would take longer over so few.
            ends = itertools.pairwise([*self.starts[dim], self.cells[dim]])
            firsts = [first for start, end in ends for first in range(start, end, size)]
            positions = self._positions(dim, np.array([*firsts, self.cells[dim]]))
            return positions[:-1], positions[1:], len(firsts)
        part, edges = self.part[dim], np.array(self._edges(dim))
        per_part, lengths = -(-part // size), edges[1:] - edges[:-1]
        counts = lengths // part * per_part + -(-(lengths % part) // size)
        totals, count = counts.cumsum(), int(counts.sum())
        chosen = np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
        run = totals.searchsorted(chosen, side="right")
        place, within = np.divmod(chosen - (totals - counts)[run], per_part)
        part_start = edges[run] + place * part
        first = part_start + within * size
        end = np.minimum(np.minimum(first + size, part_start + part), edges[run + 1])
        return self._positions(dim, first), self._positions(dim, end), count

    def batches_total(self, batch: Box) -> int:
        return math.prod(self.intervals(dim, size)[2] for dim, size in enumerate(batch))

    def _positions(self, dim: int, cells: Indexes) -> Indexes:
        positions: Indexes = np.minimum(
            np.maximum(cells * self.cell[dim] - self.phase[dim], 0), self.extent[dim]
        )
        return positions


def _unravelled(number: int, counts: Sequence[int]) -> list[int]:
    """`numpy.unravel_index` for one number, at a fraction of its cost."""
    places = []
    for count in reversed(counts):
        number, place = divmod(number, count)
        places.append(place)
    return places[::-1]


def growing_dimension(work: Pass) -> int | None:
    """The split dimension along which the input is likely to grow. A map's two sides are not."""
    if not work.members[0].final or not work.split:
        return None
    named = [dim for dim, name in enumerate(work.split) if name.casefold() in _NAMES_OF_TIME]
    if is_grouped(work) or (not named and len(work.split) != 2):
        return 0
    return named[0] if named else None


def volume(region: Region) -> int:
    return math.prod(side.stop - side.start for side in region)


class Coverage:
    """How much a pass decodes when it is cut into boxes of a given shape."""

    def __init__(self, work: Pass, grid: Grid) -> None:
        self.work, self.grid = work, grid
        self._counts: dict[tuple[int, int, int], tuple[float, int]] = {}
        self.once_bytes = work.once_bytes
        self.cell_bytes = self.once_bytes / math.prod(grid.cells)

    @property
    def input_bytes(self) -> int:
        """`once_bytes`, less what edge chunks hold beyond the array."""
        total = 0
        for batch_input in self.work.fetches:
            size_bytes = batch_input.variable.dtype.itemsize
            for axis, length in zip(batch_input.axes, batch_input.variable.shape, strict=True):
                beyond = max((int(axis.chunks[-1]) + 1) * axis.chunk - length, 0)
                size_bytes *= axis.chunk_count * axis.chunk - beyond
            total += size_bytes
        return total

    def bytes(self, box: Box) -> int:
        return max(round(self.cell_bytes * math.prod(box)), 1)

    def most_chunks(self, batch_input: PlannedInput, box: Box) -> int:
        return math.prod(most for _, most in self._along(batch_input, box))

    def amplification(self, box: Box) -> float:
        """Decoded bytes over `once_bytes`. Halos and inputs with other chunks raise it above 1."""
        fetches = self.work.fetches
        return (
            sum(f.chunk_bytes * math.prod(n for n, _ in self._along(f, box)) for f in fetches)
            / self.once_bytes
        )

    def box_of(self, size_bytes: float, limit: Box) -> Box:
        """The box within `limit` that decodes least for about this size. Ties go to contiguous ones."""
        cells = max(round(size_bytes / self.cell_bytes), 1)
        box = (1,) * len(limit)
        while True:
            larger = self.grown(box, limit, cells)
            if larger == box:
                return box
            box = larger

    def efficient(self, box: Box, limit: Box) -> Box:
        """`box`, grown until few chunks are decoded twice."""
        goal = max(TOLERABLE_AMPLIFICATION, self.amplification(limit))
        while self.amplification(box) > goal and self.grown(box, limit) != box:
            box = self.grown(box, limit)
        return box

    def grown(self, box: Box, limit: Box, most_cells: float = math.inf) -> Box:
        """`box` up to twice as long along the dimension where that decodes least; itself if it cannot grow."""
        options = []
        for dim in reversed(range(len(box))):
            size = int(min(2 * box[dim], limit[dim], most_cells / (math.prod(box) // box[dim])))
            if size > box[dim]:
                options.append((*box[:dim], size, *box[dim + 1 :]))
        if len(options) < 2:
            return options[0] if options else box
        return min(options, key=lambda option: round(self.amplification(option), 3))

    def _along(self, batch_input: PlannedInput, box: Box) -> Iterator[tuple[float, int]]:
        """For each axis, the chunks that all batches cover between them, and the most that one does."""
        for axis in batch_input.axes:
            if axis.split is None:
                yield axis.chunk_count, axis.chunk_count
                continue
            key = id(batch_input), axis.split, box[axis.split]
            if key not in self._counts:
                # Groups differ in size, so a sample could miss the largest.
                most = axis.extent if isinstance(axis, GroupedAxis) else _SAMPLED_INTERVALS
                starts, stops, count = self.grid.intervals(axis.split, box[axis.split], most)
                counts = axis.count_chunks(starts, stops)
                covered = float(counts.sum()) * (self.grid.extent[axis.split] / float((stops - starts).sum()))
                self._counts[key] = covered if count > len(counts) else int(counts.sum()), int(counts.max())
            yield self._counts[key]


def evened(box: Box, limit: Box) -> Box:
    """A box that cuts `limit` into as many pieces as `box` does, of nearly equal size."""
    return tuple(-(-n // -(-n // size)) for size, n in zip(box, limit, strict=True))
