"""The cell list of rdf.cu for one CPU core, in float64 throughout."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices

Cells = tuple[int, ...]
CellList = tuple[NDArray[np.int64], Floats, Indices]
"""Where each cell starts; then, in cell order, the wrapped positions as (3, atoms) and the tags."""
Function = TypeVar("Function", bound=Callable[..., Any])

_PENDING_PAIRS = 2048


def _compiled(function: Function) -> Function:
    return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


@_compiled
def count_frames(
    positions: NDArray[Any],
    angstroms: float,
    boxes: Floats,
    inverses: Floats,
    outer: Indices,
    inner: Indices,
    one_group: bool,
    tags: Indices,
    cells: Cells,
    reach: Cells,
    r_max: float,
    counts: NDArray[np.int64],
    finite: NDArray[np.bool_],
) -> None:
    """Add the ordered pairs of each frame to `counts`, and mark in `finite` the frames that could be counted."""
    for frame in range(len(positions)):
        placing = (positions[frame], angstroms, boxes[frame], inverses[frame], tags, cells)
        inner_finite, inner_list = _cell_list(inner, *placing)
        outer_finite, outer_list = (inner_finite, inner_list) if one_group else _cell_list(outer, *placing)
        finite[frame] = inner_finite and outer_finite
        if finite[frame]:
            _count_pairs(outer_list, inner_list, one_group, boxes[frame], cells, reach, r_max, counts)


@_compiled
def _cell_list(
    atoms: Indices,
    frame: NDArray[Any],
    angstroms: float,
    box: Floats,
    inverse: Floats,
    tags: Indices,
    cells: Cells,
) -> tuple[bool, CellList]:
    wrapped, cell_of = np.zeros((len(atoms), 3)), np.zeros(len(atoms), np.int64)
    starts, finite = np.zeros(cells[0] * cells[1] * cells[2] + 1, np.int64), True
    for i, atom in enumerate(atoms):
        x, y, z = angstroms * frame[atom, 0], angstroms * frame[atom, 1], angstroms * frame[atom, 2]
        wrapped[i, 0], wrapped[i, 1], wrapped[i, 2] = x, y, z
        for vector in range(2, -1, -1):
            fraction = x * inverse[0, vector] + y * inverse[1, vector] + z * inverse[2, vector]
            if not np.isfinite(fraction * fraction):
                fraction, finite = 0.0, False
            whole = np.floor(fraction)
            along = min(int((fraction - whole) * cells[vector]), cells[vector] - 1)
            cell_of[i] = cell_of[i] * cells[vector] + along
            for axis in range(3):
                wrapped[i, axis] -= whole * box[vector, axis]
        starts[cell_of[i]] += 1
    starts = np.cumsum(starts)
    listed, listed_tags = np.empty((3, len(atoms))), np.empty(len(atoms), np.int32)
    for i, atom in enumerate(atoms):
        starts[cell_of[i]] -= 1
        listed_tags[starts[cell_of[i]]] = tags[atom]
        for axis in range(3):
            listed[axis, starts[cell_of[i]]] = wrapped[i, axis]
    return finite, (starts, listed, listed_tags)


@_compiled
def _count_pairs(
    outer: CellList,
    inner: CellList,
    one_group: bool,
    box: Floats,
    cells: Cells,
    reach: Cells,
    r_max: float,
    counts: NDArray[np.int64],
) -> None:
    """Near pairs are gathered without a branch, which would go wrong a quarter of the time, and binned later."""
    outer_starts, outer_places, outer_tags = outer
    inner_starts, places, tags = inner
    runs = np.empty((3 * (2 * reach[1] + 1) * (2 * reach[2] + 1), 2), np.int64)
    shifts = np.empty((len(runs), 3))
    near, pending, farthest = np.empty(_PENDING_PAIRS + len(tags)), 0, r_max * r_max
    for cell in range(len(outer_starts) - 1):
        for run in range(_runs(cell, inner_starts, one_group, box, cells, reach, runs, shifts)):
            sx, sy, sz = shifts[run, 0], shifts[run, 1], shifts[run, 2]
            for i in range(outer_starts[cell], outer_starts[cell + 1]):
                x, y, z, tag = outer_places[0, i], outer_places[1, i], outer_places[2, i], outer_tags[i]
                begin = i + 1 if one_group and run == 0 else runs[run, 0]
                for j in range(
                    np.uint64(begin), np.uint64(runs[run, 1])
                ):  # unsigned: no test for a negative index
                    dx, dy, dz = x - places[0, j] - sx, y - places[1, j] - sy, z - places[2, j] - sz
                    near[np.uint64(pending)] = squared = dx * dx + dy * dy + dz * dz
                    pending += (squared < farthest) & (tags[j] != tag)
                if pending >= _PENDING_PAIRS:
                    _add_to_bins(near[:pending], r_max, 1 + one_group, counts)
                    pending = 0
    _add_to_bins(near[:pending], r_max, 1 + one_group, counts)


@_compiled
def _runs(
    cell: int,
    starts: NDArray[np.int64],
    one_group: bool,
    box: Floats,
    cells: Cells,
    reach: Cells,
    runs: NDArray[np.int64],
    shifts: Floats,
) -> int:
    """Fill in the stretches of the list that are within a cell's reach, and each one's image. Say how many.

    With one group they are only those that follow the cell, and the first begins with the cell itself.
    """
    x, y, z, count = cell % cells[0], cell // cells[0] % cells[1], cell // (cells[0] * cells[1]), 0
    for dz in range(0 if one_group else -reach[2], reach[2] + 1):
        for dy in range(0 if one_group and dz == 0 else -reach[1], reach[1] + 1):
            (image_y, row_y), (image_z, row_z) = divmod(y + dy, cells[1]), divmod(z + dz, cells[2])
            row = (row_z * cells[1] + row_y) * cells[0]
            low, high = x if one_group and dz == 0 and dy == 0 else x - reach[0], x + reach[0]
            for image_x in range(low // cells[0], high // cells[0] + 1):
                runs[count, 0] = starts[row + max(low - image_x * cells[0], 0)]
                runs[count, 1] = starts[row + min(high - image_x * cells[0] + 1, cells[0])]
                for axis in range(3):
                    shifts[count, axis] = (
                        image_x * box[0, axis] + image_y * box[1, axis] + image_z * box[2, axis]
                    )
                count += 1
    return count


@_compiled
def _add_to_bins(squares: Floats, r_max: float, weight: int, counts: NDArray[np.int64]) -> None:
    for k in range(len(squares)):  # on its own, this loop is vectorised
        squares[k] = np.sqrt(squares[k]) * len(counts) / r_max
    for along in squares:
        if along < len(counts):
            counts[int(along)] += weight
