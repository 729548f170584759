"""A sample of the real job: the first batches of parts from all over it, run by the real engine.

An *excerpt* is a stretch of batches that an engine takes for a part. Its number says what it holds, so that a
step can go to the workers once and serve excerpts of any length.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from headrace.engine.planning.grid import Box, Coverage, Grid
from headrace.engine.planning.inputs import Region
from headrace.engine.planning.step import Step
from headrace.storage.writing.durable import remove, writing

_WHOLE, _WITNESS = 0, 1
_LOOP_EXCERPTS = 1000
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class SampleGrid(Grid):
    """Excerpt `code * parts_total + part` is the whole part, the witness, or the part's first `code - 1` batches."""

    witness: Box
    """A box in the middle of the job, which every trial computes and so can be checked on."""

    def batches(self, part: int, batch: Box) -> Iterator[Region]:
        code, real = divmod(part, self.parts_total)
        if code == _WITNESS:
            boxes = Grid(self.extent, self.phase, self.cell, self.witness)
            return boxes.batches(_middle(boxes), batch)
        return itertools.islice(super().batches(real, batch), None if code == _WHOLE else code - 1)


@dataclass(frozen=True)
class LoopGrid(Grid):
    """Excerpt `count * _LOOP_EXCERPTS + n` is one and the same batch, `count` times."""

    def batches(self, part: int, batch: Box) -> Iterator[Region]:
        return itertools.repeat(next(super().batches(_middle(self), batch)), part // _LOOP_EXCERPTS)


def _middle(grid: Grid) -> int:
    """A part near the middle, and never the last of several, which may be short."""
    places = [(n - 1) // 2 for n in grid.parts]
    return int(np.ravel_multi_index(places, grid.parts)) if places else 0


class Sample:
    """Excerpts of a step, for timing. `step` writes into a scratch folder."""

    def __init__(self, step: Step, witness_bytes: float = 0) -> None:
        grid = step.layout.grid
        coverage = Coverage(step.work, grid)
        self.input_bytes: float = coverage.input_bytes
        self.grid: Grid = SampleGrid(*_sides(grid), coverage.box_of(witness_bytes, grid.part), cuts=grid.cuts)
        self.step = replace(step, layout=replace(step.layout, grid=self.grid))
        self.witnesses = [_WITNESS * grid.parts_total]

    def choose_excerpts(self, batch: Box, count: int, excerpts: int) -> list[int]:
        """About `excerpts` excerpts that hold `count` batches between them, or else the whole job."""
        total = self.grid.parts_total
        if count >= self.grid.batches_total(batch):
            return list(self._spread())
        most = math.ceil(count / min(excerpts, total))
        while True:
            chosen, left = [], count
            for part in self._spread():
                available = sum(1 for _ in itertools.islice(self.grid.batches(part, batch), most + 1))
                taken = min(available, most, left)
                chosen.append(part if taken == available else (taken + 1) * total + part)
                left -= taken
                if not left:
                    return chosen
            most *= 2

    def is_comparable(self, excerpt: int) -> bool:
        """Whether the excerpt covers the same region under every batch size."""
        return excerpt // self.grid.parts_total in (_WHOLE, _WITNESS)

    def clear(self) -> None:
        """Remove what was written, so that scratch space stays small and each object is new, as in a run."""
        for member, arrays in self.step.layout.arrays.items():
            for name in arrays:
                with writing(self.step.folder):
                    remove(self.step.store(member) / name / "c")

    def _spread(self) -> Iterator[int]:
        """Every part once, from the middle, in an order whose every beginning is spread over the job."""
        total = self.grid.parts_total
        stride = next(n for n in itertools.count(max(round(total * _GOLDEN), 1)) if math.gcd(n, total) == 1)
        first = _middle(self.grid)
        return ((first + n * stride) % total for n in range(total))


class Loop(Sample):
    """One batch without end, for timing a stage on data that is already in place."""

    def __init__(self, step: Step) -> None:
        self.input_bytes, self.witnesses = math.inf, []
        self.grid = LoopGrid(*_sides(step.layout.grid))
        self.step = replace(step, layout=replace(step.layout, grid=self.grid))

    def choose_excerpts(self, batch: Box, count: int, excerpts: int) -> list[int]:
        return [math.ceil(count / excerpts) * _LOOP_EXCERPTS + n for n in range(min(excerpts, count))]


def _sides(grid: Grid) -> tuple[Box, Box, Box, Box]:
    return grid.extent, grid.phase, grid.cell, grid.part
