"""Parts for an input that grows.

What is appended changes the last part, which an update then does again. So the last part is made short, and the
parts before it keep their places however far the input grows.
"""

import bisect
import math
from dataclasses import replace

from headrace.engine.planning.grid import TAIL_SHARE, Grid
from headrace.engine.planning.groups import GroupedAxis
from headrace.engine.planning.part_layout import Arrays, Layout
from headrace.engine.planning.step import Step


def with_short_tail(step: Step, dim: int) -> Step:
    """Cut off the end of a split dimension, unless the parts that growth would change are short already."""
    grid = step.layout.grid
    cells, starts = grid.cells[dim], grid.starts[dim]
    changing, tail = _first_changing_cell(step, dim), max(cells // TAIL_SHARE, 1)
    start, cut = starts[bisect.bisect_right(starts, changing) - 1], min(cells - tail, changing)
    if cut - start < tail:
        return step
    return replace(step, layout=replace(step.layout, grid=_with_cuts(grid, dim, [cut])))


def _first_changing_cell(step: Step, dim: int) -> int:
    """Appending rewrites the input's last chunk or shard, and changes the halos that reach it."""
    grid, main = step.layout.grid, step.work.members[0].main
    number, axis = next((number, axis) for number, axis in enumerate(main.axes) if axis.split == dim)
    length = (step.formats[main.variable.location].shards or main.variable.chunks)[number]
    position = bisect.bisect_left(axis.selected, axis.selected[-1] // length * length)
    if isinstance(axis, GroupedAxis):
        position = bisect.bisect_right(axis.starts, position) - 1
    position = min(max(position - sum(axis.halo), 0), grid.extent[dim] - 1)
    return (position + grid.phase[dim]) // grid.cell[dim]


def continued(before: Layout, fresh: Layout) -> Layout | None:
    """A layout of `fresh`'s size with the parts and objects of `before`. None if those no longer suit the input."""
    old, new = before.grid, fresh.grid
    arrays = _resized(before.arrays, fresh.arrays)
    if arrays is None or old.phase != new.phase:
        return None
    grid = replace(old, extent=new.extent, cuts=())
    for dim, cells in enumerate(old.cells):
        cuts = list(old.cuts[dim]) if old.cuts else []
        if new.extent[dim] > old.extent[dim]:
            if cells == 1 and old.cell[dim] != new.cell[dim]:  # The cell was cut down to a short input.
                return None
            ends_with_a_cell = (old.extent[dim] + old.phase[dim]) % old.cell[dim] == 0
            if ends_with_a_cell and cells - old.starts[dim][-1] > 2 * cells / TAIL_SHARE:
                cuts.append(cells)  # The last part is too long to be done again for the sake of a few cells.
            # A larger input calls for larger parts.
            part = (*grid.part[:dim], 2 * grid.part[dim], *grid.part[dim + 1 :])
            if math.prod(part) * math.prod(old.cell) <= math.prod(new.part) * math.prod(new.cell):
                factor = math.prod(new.lengths(new.part)) // math.prod(grid.lengths(grid.part))
                part = (*grid.part[:dim], max(factor, 1) * grid.part[dim], *grid.part[dim + 1 :])
                grid, cuts = replace(grid, part=part), [*cuts, *old.starts[dim][1:], cells - 1]
        grid = _with_cuts(grid, dim, cuts)
    return Layout(replace(grid, part=tuple(map(min, grid.part, grid.cells))), arrays)


def _resized(before: Arrays, fresh: Arrays) -> Arrays | None:
    """The fresh arrays, in the chunks and shards of the earlier ones."""
    arrays: Arrays = {}
    for member, outputs in fresh.items():
        for name, array in outputs.items():
            old = before.get(member, {}).get(name)
            if old is None or old.dims != array.dims:
                return None
            arrays.setdefault(member, {})[name] = replace(array, chunks=old.chunks, shards=old.shards)
    return arrays


def _with_cuts(grid: Grid, dim: int, more: list[int]) -> Grid:
    cuts = list(grid.cuts or [()] * len(grid.extent))
    cuts[dim] = tuple(sorted({cut for cut in (*cuts[dim], *more) if 0 < cut < grid.cells[dim]}))
    return replace(grid, cuts=tuple(cuts) if any(cuts) else ())
