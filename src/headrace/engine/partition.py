"""Cutting a pass into parts, and parts into batches.

Both are boxes of *cells*. A cell is the smallest region worth reading: it follows the main input's chunks,
and holds whole output objects, so that no two batches ever write to the same one.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from headrace.engine.feeds import Feed, Indexes, Region
from headrace.engine.passes import Pass

Box = tuple[int, ...]
"""Cells along each split dimension."""

TOLERABLE_AMPLIFICATION = 1.3
_SAMPLED_INTERVALS = 64


@dataclass(frozen=True)
class Grid:
    """Cell i of a dimension starts at position `i * cell - phase`. The manifest fixes all of this."""

    extent: tuple[int, ...]
    phase: tuple[int, ...]
    cell: tuple[int, ...]
    part: Box

    @property
    def cells(self) -> Box:
        return tuple(-(-(n + p) // c) for n, p, c in zip(self.extent, self.phase, self.cell, strict=True))

    @property
    def parts(self) -> tuple[int, ...]:
        return tuple(-(-n // size) for n, size in zip(self.cells, self.part, strict=True))

    @property
    def parts_total(self) -> int:
        return math.prod(self.parts)

    def lengths(self, box: Box) -> tuple[int, ...]:
        return tuple(min(n * c, extent) for n, c, extent in zip(box, self.cell, self.extent, strict=True))

    def part_region(self, part: int) -> Region:
        return next(self.batches(part, self.part))

    def batches(self, part: int, batch: Box) -> Iterator[Region]:
        """A part's batches, in C order."""
        places = np.unravel_index(part, self.parts) if self.parts else ()
        along = []
        for dim, place in enumerate(places):
            first = int(place) * self.part[dim]
            end = min(first + self.part[dim], self.cells[dim])
            edges = self._positions(dim, np.append(np.arange(first, end, batch[dim]), end)).tolist()
            along.append([slice(a, b) for a, b in itertools.pairwise(edges)])
        return itertools.product(*along)

    def intervals(self, dim: int, size: int) -> tuple[Indexes, Indexes, int]:
        """Starts and stops of some evenly spread batches along a dimension, and how many there are in all."""
        part, cells = self.part[dim], self.cells[dim]
        per_part = -(-part // size)
        count = cells // part * per_part + -(-(cells % part) // size)
        chosen = np.linspace(0, count - 1, min(count, _SAMPLED_INTERVALS)).round().astype(np.int64)
        first = chosen // per_part * part + chosen % per_part * size
        end = np.minimum(first + size, (chosen // per_part + 1) * part)
        return self._positions(dim, first), self._positions(dim, end), count

    def batches_total(self, batch: Box) -> int:
        return math.prod(self.intervals(dim, size)[2] for dim, size in enumerate(batch))

    def _positions(self, dim: int, cells: Indexes) -> Indexes:
        positions: Indexes = np.minimum(
            np.maximum(cells * self.cell[dim] - self.phase[dim], 0), self.extent[dim]
        )
        return positions


def volume(region: Region) -> int:
    return math.prod(side.stop - side.start for side in region)


class Coverage:
    """How much a pass decodes when it is cut into boxes of a given shape."""

    def __init__(self, work: Pass, grid: Grid) -> None:
        self.work, self.grid = work, grid
        self._counts: dict[tuple[int, int, int], tuple[float, int]] = {}
        self.once_bytes = sum(
            f.chunk_bytes * math.prod(len(a.whole[0]) for a in f.axes) for f in work.fetches
        )
        """Decoded bytes if no chunk were decoded twice."""
        self.cell_bytes = self.once_bytes / math.prod(grid.cells)

    @property
    def input_bytes(self) -> int:
        """`once_bytes`, less what edge chunks hold beyond the array."""
        total = 0
        for feed in self.work.fetches:
            sides = zip(feed.axes, feed.variable.shape, strict=True)
            inside = (int(np.minimum(n - axis.whole[0] * axis.chunk, axis.chunk).sum()) for axis, n in sides)
            total += math.prod(inside) * feed.variable.dtype.itemsize
        return total

    def bytes(self, box: Box) -> int:
        return max(round(self.cell_bytes * math.prod(box)), 1)

    def most_chunks(self, feed: Feed, box: Box) -> int:
        return math.prod(most for _, most in self._along(feed, box))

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
        while larger := self._grown(box, limit, cells):
            box = larger
        return box

    def efficient(self, box: Box, limit: Box) -> Box:
        """`box`, grown until few chunks are decoded twice."""
        goal = max(TOLERABLE_AMPLIFICATION, self.amplification(limit))
        while self.amplification(box) > goal and (larger := self._grown(box, limit, math.inf)):
            box = larger
        return box

    def _grown(self, box: Box, limit: Box, most_cells: float) -> Box | None:
        options = []
        for dim in reversed(range(len(box))):
            size = int(min(2 * box[dim], limit[dim], most_cells / (math.prod(box) // box[dim])))
            if size > box[dim]:
                options.append((*box[:dim], size, *box[dim + 1 :]))
        if len(options) < 2:
            return options[0] if options else None
        return min(options, key=lambda option: round(self.amplification(option), 3))

    def _along(self, feed: Feed, box: Box) -> Iterator[tuple[float, int]]:
        """For each axis, the chunks that all batches cover between them, and the most that one does."""
        for axis in feed.axes:
            if axis.split is None:
                yield len(axis.whole[0]), len(axis.whole[0])
                continue
            key = id(feed), axis.split, box[axis.split]
            if key not in self._counts:
                starts, stops, count = self.grid.intervals(axis.split, box[axis.split])
                counts = axis.count_chunks(starts, stops)
                covered = float(counts.sum()) * (self.grid.extent[axis.split] / float((stops - starts).sum()))
                self._counts[key] = covered if count > len(counts) else int(counts.sum()), int(counts.max())
            yield self._counts[key]


def evened(box: Box, limit: Box) -> Box:
    """A box that cuts `limit` into as many pieces as `box` does, of nearly equal size."""
    return tuple(-(-n // -(-n // size)) for size, n in zip(box, limit, strict=True))
