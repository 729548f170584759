"""Fixing what no tuned setting may change: cells, parts, and the chunks and shards of array results."""

import math
from dataclasses import dataclass, replace
from typing import Any

from headrace.engine.planning.grid import TAIL_SHARE, Box, Coverage, Grid, evened, growing_dimension
from headrace.engine.planning.groups import GroupedAxis
from headrace.engine.planning.inputs import Axis
from headrace.engine.planning.memory import Budget, kept_bytes, partial_bytes, stamp_bytes
from headrace.engine.planning.passes import Pass
from headrace.errors import InputError
from headrace.storage.writing.tiles import TileArray
from headrace.units import GiB, MiB, format_bytes

MOST_PARTS = 500_000
"""The most parts of one pass. Each part is a file, and at 2 GiB each they cover a petabyte."""
SMALL_INPUT_BYTES = 16 * MiB
"""Less than this is computed again so quickly that its layout need not allow for growth."""
_USUAL_MOST_PARTS = 100_000
_SMALL_MARKERS_BYTES = 256 * MiB  # Before compression.
_LARGEST_PART_BYTES = 2 * GiB
_SMALLEST_PART_BYTES = 64 * MiB
_PART_SECONDS = 10
_GPU_IN_CORES = 200  # Only sizes parts, so the order of magnitude is enough.
_MANY_CHUNKS = 1024
_GOOD_OBJECT_BYTES = 4 * MiB

Arrays = dict[str, dict[str, TileArray]]
"""The arrays that a pass writes, by member, then by output."""


@dataclass(frozen=True)
class Layout:
    grid: Grid
    arrays: Arrays

    def written_bytes(self, box: Box) -> int:
        """What a batch of this shape writes to the arrays, before compression."""
        whole_bytes = sum(array.size_bytes for arrays in self.arrays.values() for array in arrays.values())
        return whole_bytes * math.prod(self.grid.lengths(box)) // math.prod(self.grid.extent)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Layout":
        def tupled(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}

        arrays = {
            member: {name: TileArray(**tupled(fields)) for name, fields in outputs.items()}
            for member, outputs in saved["arrays"].items()
        }
        cuts = tuple(map(tuple, saved["grid"].get("cuts", ())))
        return cls(replace(Grid(**tupled(saved["grid"])), cuts=cuts), arrays)


def choose_layout(work: Pass, budget: Budget, part_bytes: int | None) -> Layout:
    axes = sorted(
        (axis for axis in work.members[0].main.axes if axis.split is not None), key=lambda a: a.split or 0
    )
    natural = dict(zip(work.split, map(_natural_length, axes), strict=True))
    arrays: Arrays = {}
    for member in work.members:
        main = member.main.variable
        input_chunks = dict(zip(main.dims, main.chunks, strict=True)) | natural
        for sink in member.sinks:
            for name, array in sink.arrays(work.named(work.extent), input_chunks).items():
                arrays.setdefault(member.name, {})[name] = array
    listed = [array for outputs in arrays.values() for array in outputs.values()]
    cell = tuple(_cell_length(dim, natural[dim], listed) for dim in work.split)
    phase = tuple(0 if arrays else _phase(axis, length) for axis, length in zip(axes, cell, strict=True))
    grid = _single_part(Grid(work.extent, phase, cell, ()))
    small = [array for array in listed if _wants_shards(array)]
    if small:
        largest_bytes = min(32 * MiB, budget.batch_room_bytes // 32, part_bytes or GiB)
        grid = _with_cells_worth_a_shard(work, grid, small, largest_bytes)
        cells = dict(zip(work.split, grid.cell, strict=True))
        limit_bytes = min(32 * MiB, budget.host_bytes // 32)
        for outputs in arrays.values():
            for name, array in outputs.items():
                if array in small:
                    outputs[name] = _sharded(array, cells, limit_bytes)
    return Layout(replace(grid, part=_part(Coverage(work, grid), budget, part_bytes)), arrays)


def _single_part(grid: Grid) -> Grid:
    return replace(grid, part=grid.cells)


def _natural_length(axis: Axis) -> int:
    """Selected positions, or groups of them, per chunk."""
    if isinstance(axis, GroupedAxis):
        # More than that, while it is a small share of all groups, so that results have fewer and larger chunks.
        in_a_chunk = round(axis.chunk * axis.extent / len(axis.selected))
        return max(in_a_chunk, min(axis.chunk, axis.extent // TAIL_SHARE), 1)
    step = axis.selected.step if isinstance(axis.selected, range) else 1
    return math.ceil(axis.chunk / step)


def _phase(axis: Axis, cell: int) -> int:
    selected = axis.selected
    return selected.start % axis.chunk // selected.step % cell if isinstance(selected, range) else 0


def _cell_length(dim: str, natural: int, arrays: list[TileArray]) -> int:
    if not arrays:
        return natural
    unit = math.lcm(*(array.chunks[array.dims.index(dim)] for array in arrays))
    natural = min(natural, arrays[0].shape[arrays[0].dims.index(dim)])
    aligned = math.lcm(unit, natural)
    return aligned if aligned <= 4 * max(unit, natural) else math.ceil(natural / unit) * unit


def _wants_shards(array: TileArray) -> bool:
    count = math.prod(math.ceil(n / c) for n, c in zip(array.shape, array.chunks, strict=True))
    return count > _MANY_CHUNKS and array.object_bytes <= _GOOD_OBJECT_BYTES // 4


def _with_cells_worth_a_shard(work: Pass, grid: Grid, arrays: list[TileArray], largest_bytes: int) -> Grid:
    coverage = Coverage(work, grid)
    written = min(array.size_bytes for array in arrays)
    # An update does the last cell of a growing dimension again, so that must stay a small share of it.
    growing = growing_dimension(work) if coverage.once_bytes >= SMALL_INPUT_BYTES else None
    limit = tuple(max(n // TAIL_SHARE, 1) if dim == growing else n for dim, n in enumerate(grid.cells))
    box = coverage.box_of(min(_GOOD_OBJECT_BYTES * coverage.once_bytes / written, largest_bytes), limit)
    cell = tuple(n * length for n, length in zip(evened(box, grid.cells), grid.cell, strict=True))
    return _single_part(replace(grid, cell=cell))


def _sharded(array: TileArray, cells: dict[str, int], limit_bytes: int) -> TileArray:
    """Shards that tile a cell exactly, and that also span whole dimensions while they are small."""
    counts = [1] * len(array.dims)
    for axis in sorted(range(len(counts)), key=lambda axis: (array.dims[axis] not in cells, -axis)):
        dim, chunk = array.dims[axis], array.chunks[axis]
        room = (limit_bytes if dim in cells else min(limit_bytes, _GOOD_OBJECT_BYTES)) // array.object_bytes
        room = max(room // math.prod(counts), 1)
        if dim in cells:
            counts[axis] = largest_divisor(cells[dim] // chunk, room)
        else:
            counts[axis] = min(math.ceil(array.shape[axis] / chunk), room)
    shards = tuple(n * chunk for n, chunk in zip(counts, array.chunks, strict=True))
    return replace(array, shards=shards) if shards != array.chunks else array


def largest_divisor(number: int, limit: int) -> int:
    small = [d for d in range(1, min(math.isqrt(number), max(limit, 1)) + 1) if number % d == 0]
    return max(d for d in (*small, *(number // d for d in small)) if d <= max(limit, 1))


def _part(coverage: Coverage, budget: Budget, part_bytes: int | None) -> Box:
    cells = coverage.grid.cells
    if part_bytes:
        box = coverage.box_of(part_bytes, cells)
        _check_part_count(coverage, box, part_bytes)
        return box
    box = coverage.box_of(_usual_part_bytes(coverage, budget), cells)
    box = evened(coverage.efficient(box, cells), cells)
    while _count_parts(coverage, box) > MOST_PARTS or _has_heavy_markers(coverage, box):
        box = evened(coverage.grown(box, cells), cells)
    return box


def _usual_part_bytes(coverage: Coverage, budget: Budget) -> int:
    work, on_gpu = coverage.work, bool(budget.device_bytes)
    size = max(coverage.once_bytes / (8 if on_gpu else 16), _SMALLEST_PART_BYTES)
    rate = work.core_bytes_per_second * (_GPU_IN_CORES if on_gpu else 1)
    size = min(size, _LARGEST_PART_BYTES, rate * _PART_SECONDS, max(coverage.once_bytes / 16, rate / 4))
    size = max(size, min(coverage.once_bytes / _USUAL_MOST_PARTS, _LARGEST_PART_BYTES))
    # A part's rows, and the stamps of its chunks, wait in host memory for its commit.
    waiting = kept_bytes(work, work.extent) + stamp_bytes(coverage, coverage.grid.cells)
    size = min(size, budget.host_bytes / 16 / (waiting / coverage.once_bytes))
    return int(2 ** math.floor(math.log2(max(size, 1))))


def _count_parts(coverage: Coverage, part: Box) -> int:
    return replace(coverage.grid, part=part).parts_total


def _has_heavy_markers(coverage: Coverage, part: Box) -> bool:
    """Whether so many parts repeat a large partial, such as k hits, that their markers outweigh the result."""
    work, grid = coverage.work, coverage.grid
    markers = _count_parts(coverage, part) * partial_bytes(work, grid.lengths(part))
    return markers > max(
        _SMALL_MARKERS_BYTES, 4 * partial_bytes(work, work.extent), coverage.once_bytes / 256
    )


def _check_part_count(coverage: Coverage, part: Box, part_bytes: int) -> None:
    count, enough = _count_parts(coverage, part), part
    if count <= MOST_PARTS:
        return
    while _count_parts(coverage, enough) > MOST_PARTS:
        enough = coverage.grown(enough, coverage.grid.cells)
    raise InputError(
        f"Parts of {format_bytes(part_bytes)} would cut {coverage.work.name} into {count:,} parts, and the limit "
        f"is {MOST_PARTS:,}. Leave out --part-size, or raise it above {format_bytes(coverage.bytes(enough))}."
    )
