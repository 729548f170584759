"""On the CPU a chain's batch is computed in strips, so that what passes between its workloads stays in the cache.

A batch holds whole chunks. Its arrays would each be written to fresh memory and read back from there, which takes
longer than the arithmetic on them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.devices.gather import Gather, Positions
from headrace.engine.planning.groups import is_grouped
from headrace.engine.planning.inputs import PlannedInput, Region
from headrace.engine.planning.passes import Pass
from headrace.engine.sinks.base import Key
from headrace.outputs import Tiles
from headrace.workload import Array

STRIP_VALUES = 1 << 19
"""Of the largest input."""
_STRIP_IN_HALOS = 8
"""A strip is this many times as wide as its halo, so that little is computed twice."""


def strips_of(work: Pass, region: Region) -> list[Region]:
    """The region alone, unless its workloads give maps that are known not to depend on the batches."""
    are_built_in = all(step.is_built_in and not step.setup for step in work.steps)
    give_maps = all(
        isinstance(each, Tiles) for member in work.members for each in member.plan.outputs.values()
    )
    lengths = [side.stop - side.start for side in region]
    dim = next((dim for dim in range(is_grouped(work), len(region)) if lengths[dim] > 1), None)
    if dim is None or not (work.members[0].fusion and are_built_in and give_maps):
        return [region]
    values = max(wanted.array_bytes(lengths) // wanted.dtype.itemsize for wanted in work.inputs)
    halo = max(sum(axis.halo) for wanted in work.inputs for axis in wanted.axes if axis.split == dim)
    # A power of two seldom lies across the edge of a chunk.
    width = 2 ** math.floor(math.log2(max(STRIP_VALUES * lengths[dim] / values, _STRIP_IN_HALOS * halo, 1)))
    side = region[dim]
    starts = range(side.start, side.stop, width)
    return [
        (*region[:dim], slice(start, min(start + width, side.stop)), *region[dim + 1 :]) for start in starts
    ]


def narrowed(gather: Gather, wanted: PlannedInput, region: Region, strip: Region) -> Gather:
    """The gather of a strip, from the chunks of its whole region."""
    positions = list(gather.positions)
    for number, axis in enumerate(wanted.axes):
        if axis.split is not None and strip[axis.split] != region[axis.split]:
            whole, own = region[axis.split], strip[axis.split]
            end = len(positions[number]) - (whole.stop - own.stop)
            positions[number] = _between(positions[number], own.start - whole.start, end)
    return replace(gather, positions=tuple(positions))


def _between(positions: Positions, start: int, stop: int) -> Positions:
    def pieces() -> Iterator[Any]:
        before = 0
        for piece in (positions.head, positions.run, positions.tail):
            yield piece[max(start - before, 0) : max(stop - before, 0)]
            before += len(piece)

    head, run, tail = pieces()
    return Positions(head, run, tail) if run else Positions(np.concatenate([head, tail]))


def joined(
    work: Pass, strips: Sequence[Region], outputs: Sequence[dict[Key, tuple[Array, ...]]]
) -> dict[Key, tuple[Array, ...]]:
    """The region's maps from those of its strips."""
    dim = next(dim for dim, first, second in zip(work.split, *strips[:2], strict=True) if first != second)
    tiles: dict[Key, Any] = {
        (m.name, name): each for m in work.members for name, each in m.plan.outputs.items()
    }
    return {
        key: (np.concatenate([each[key][0] for each in outputs], tiles[key].dims.index(dim)),)
        for key in outputs[0]
    }
