"""The kernels of toolkit/frames.cu and toolkit/cells.cu, for one CPU core."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.jit import entry, inlined, inner

Vector = tuple[float, float, float]
Box = tuple[Vector, Vector, Vector]
Lattice = tuple[Box, Box]
"""A box and its reciprocal vectors, each of which is 1 / width long. Without a box all are zero."""
Buckets = tuple[int, int, int]

STEPS, DISTANCES, ANGLES, DIHEDRALS = 1, 2, 3, 4
"""What is measured. frames.cu has the same numbers."""
_FARTHEST_WIDTHS = 4000  # only a position that has lost all its digits is this far off


@inlined
def _minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inlined
def _times(factor: float, a: Vector) -> Vector:
    return factor * a[0], factor * a[1], factor * a[2]


@inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def _cartesian(box: Box, u: float, v: float, w: float) -> Vector:
    a, b, c = box
    return u * a[0] + v * b[0] + w * c[0], u * a[1] + v * b[1] + w * c[1], u * a[2] + v * b[2] + w * c[2]


@inlined
def _fractional(lattice: Lattice, p: Vector) -> Vector:
    return _dot(p, lattice[1][0]), _dot(p, lattice[1][1]), _dot(p, lattice[1][2])


@inlined
def _position(values: NDArray[Any], angstroms: float, frame: int, atom: int) -> Vector:
    return (
        angstroms * values[frame, atom, 0],
        angstroms * values[frame, atom, 1],
        angstroms * values[frame, atom, 2],
    )


@inner
def _lattice(boxes: Floats, frame: int) -> Lattice:
    a, b, c = (
        _position(boxes, 1.0, frame, 0),
        _position(boxes, 1.0, frame, 1),
        _position(boxes, 1.0, frame, 2),
    )
    volume = _dot(a, _cross(b, c))
    scale = 1 / volume if volume else 0.0
    return (a, b, c), (_times(scale, _cross(b, c)), _times(scale, _cross(c, a)), _times(scale, _cross(a, b)))


@inlined
def _inverse_widths_squared(lattice: Lattice) -> Vector:
    a, b, c = lattice[1]
    return _dot(a, a), _dot(b, b), _dot(c, c)


@inlined
def _rounded(lattice: Lattice, step: Vector) -> Vector:
    u, v, w = _fractional(lattice, step)
    return _minus(step, _cartesian(lattice[0], np.rint(u), np.rint(v), np.rint(w)))


@inlined
def _shortest(lattice: Lattice, step: Vector, bound_squared: float) -> Vector:
    start, inverse = _rounded(lattice, step), _inverse_widths_squared(lattice)
    reach_squared = min(_dot(start, start), bound_squared)
    if 0.25 < reach_squared * max(inverse[0], inverse[1], inverse[2]) < _FARTHEST_WIDTHS**2:
        return _best_image(lattice, start, _times(reach_squared, inverse))
    return start


@inner
def _best_image(lattice: Lattice, start: Vector, reach_squared: Vector) -> Vector:
    (u, v, w), best = _fractional(lattice, start), start
    reach_u, reach_v, reach_w = (
        math.sqrt(reach_squared[0]),
        math.sqrt(reach_squared[1]),
        math.sqrt(reach_squared[2]),
    )
    if not math.isfinite(u + v + w):
        return start
    for i in range(math.ceil(u - reach_u), math.floor(u + reach_u) + 1):
        for j in range(math.ceil(v - reach_v), math.floor(v + reach_v) + 1):
            for k in range(math.ceil(w - reach_w), math.floor(w + reach_w) + 1):
                image = _minus(start, _cartesian(lattice[0], float(i), float(j), float(k)))
                if _dot(image, image) < _dot(best, best):
                    best = image
    return best


@entry
def measure(
    positions: NDArray[Any],
    angstroms: float,
    boxes: Floats,
    chosen_frames: Indices,
    atoms: Indices,
    kind: int,
    out: Floats,
) -> None:
    """`atoms` is (2 to 4, tuples). Each tuple is measured in its chosen frame, or without those in every frame."""
    tuples, lattice_frame, lattice = atoms.shape[1], 0, _lattice(boxes, 0)
    for turn in range(1 if len(chosen_frames) else len(positions)):
        for column in range(tuples):
            frame, place = chosen_frames[column] if len(chosen_frames) else turn, turn * tuples + column
            if frame != lattice_frame:
                lattice_frame, lattice = frame, _lattice(boxes, frame)
            b = _position(positions, angstroms, frame, atoms[1, column])
            ab = _shortest(
                lattice, _minus(b, _position(positions, angstroms, frame, atoms[0, column])), np.inf
            )
            if kind == STEPS:
                out[3 * place], out[3 * place + 1], out[3 * place + 2] = ab
                continue
            if kind == DISTANCES:
                out[place] = math.sqrt(_dot(ab, ab))
                continue
            c = _position(positions, angstroms, frame, atoms[2, column])
            bc = _shortest(lattice, _minus(c, b), np.inf)
            normal = _cross(ab, bc)
            if kind == ANGLES:
                out[place] = math.degrees(math.atan2(math.sqrt(_dot(normal, normal)), -_dot(ab, bc)))
                continue
            cd = _shortest(
                lattice, _minus(_position(positions, angstroms, frame, atoms[3, column]), c), np.inf
            )
            far_normal = _cross(bc, cd)
            sine = math.sqrt(_dot(bc, bc)) * _dot(ab, far_normal)
            out[place] = math.degrees(math.atan2(sine, _dot(normal, far_normal)))


@entry
def weighted_sums(
    positions: NDArray[Any], angstroms: float, atoms: Indices, weights: Floats, out: Floats
) -> None:
    for frame in range(len(positions)):
        total = 0.0, 0.0, 0.0
        for place in range(len(atoms)):
            total = _minus(
                total, _times(-weights[place], _position(positions, angstroms, frame, atoms[place]))
            )
        out[frame, 0], out[frame, 1], out[frame, 2] = total


@entry
def least_distances(
    positions: NDArray[Any], angstroms: float, boxes: Floats, a: Indices, b: Indices, least: Floats
) -> None:
    """Try every pair of each frame whose least distance is still infinite."""
    for frame in range(len(positions)):
        if not math.isinf(least[frame]):
            continue
        lattice, best = _lattice(boxes, frame), np.inf
        for first in range(len(a)):
            start = _position(positions, angstroms, frame, a[first])
            for second in range(len(b)):
                step = _shortest(
                    lattice, _minus(_position(positions, angstroms, frame, b[second]), start), best
                )
                best = min(best, _dot(step, step))
        least[frame] = math.sqrt(best)


@inlined
def _bucket_along(coordinate: float, cells_per_unit: float, buckets: int) -> int:
    cell = np.floor(coordinate * cells_per_unit)
    return int(min(max(cell - buckets * np.floor((cell + 0.5) / buckets), 0.0), buckets - 1.0))


@inlined
def _cells_per_unit(inverse_width_squared: float, cutoff: float, buckets: int) -> float:
    side = cutoff * (1 + 1e-9)
    if not inverse_width_squared:
        return 1 / side
    return buckets * max(float(np.floor(1 / (math.sqrt(inverse_width_squared) * side * buckets))), 1.0)


@inlined
def _spot(position: Vector, lattice: Lattice, scales: Vector, buckets: Buckets) -> tuple[Vector, Buckets]:
    """An atom's fractional coordinates (without a box, its position), and its bucket along each axis."""
    p = position
    if _dot(lattice[1][0], lattice[1][0]):
        p = _fractional(lattice, position)
        p = _minus(p, (np.floor(p[0]), np.floor(p[1]), np.floor(p[2])))
    x, y = _bucket_along(p[0], scales[0], buckets[0]), _bucket_along(p[1], scales[1], buckets[1])
    return p, (x, y, _bucket_along(p[2], scales[2], buckets[2]))


@inner
def _list_atoms(
    positions: NDArray[Any],
    angstroms: float,
    frame: int,
    atoms: Indices,
    grid: tuple[Lattice, Vector, Buckets],
    starts: NDArray[np.int64],
    listed: Floats,
    places: Indices,
) -> None:
    """A counting sort by bucket: one pass counts, and the next fills in."""
    lattice, scales, buckets = grid
    for bucket in range(len(starts)):
        starts[bucket] = 0
    for fills in (False, True):
        for place in range(len(atoms)):
            position = _position(positions, angstroms, frame, atoms[place])
            if not math.isfinite(_dot(position, position)):
                continue
            coordinates, (x, y, z) = _spot(position, lattice, scales, buckets)
            bucket = (z * buckets[1] + y) * buckets[0] + x
            starts[bucket] += -1 if fills else 1
            if fills:
                at = starts[bucket]
                listed[0, at], listed[1, at], listed[2, at] = coordinates
                places[at] = place
        for bucket in range(1, 0 if fills else len(starts)):
            starts[bucket] += starts[bucket - 1]


@inlined
def _squares_of_run(listed: Floats, begin: int, end: int, centre: Vector, box: Box, out: Floats) -> None:
    """On its own, this loop is vectorised. Its indices are unsigned, so that none is tested for a sign."""
    wraps = 1.0 if _dot(box[0], box[0]) else 0.0
    basis = box if wraps else ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
    for at in range(np.uint64(begin), np.uint64(end)):
        u, v, w = listed[0, at] - centre[0], listed[1, at] - centre[1], listed[2, at] - centre[2]
        step = _cartesian(basis, u - wraps * np.rint(u), v - wraps * np.rint(v), w - wraps * np.rint(w))
        out[at - np.uint64(begin)] = _dot(step, step)


@entry
def find_pairs(
    positions: NDArray[Any],
    angstroms: float,
    boxes: Floats,
    cutoff: float,
    buckets: Buckets,
    a: Indices,
    b: Indices,
    one_group: bool,
    ranks: Indices,
    apart: int,
    most: int,
    starts: NDArray[np.int64],
    listed: Floats,
    places: Indices,
    squares: Floats,
    found: Indices,
) -> int:
    """Fill `found` with frames, firsts and seconds as far as it has room. Return their number, or one over `most`."""
    total, (count_x, count_y, count_z) = 0, buckets
    surely_near, surely_far = (cutoff * (1 - 1e-7)) ** 2, (cutoff * (1 + 1e-7)) ** 2
    for frame in range(len(positions)):
        lattice = _lattice(boxes, frame)
        inverse = _inverse_widths_squared(lattice)
        scale_x, scale_y = (
            _cells_per_unit(inverse[0], cutoff, count_x),
            _cells_per_unit(inverse[1], cutoff, count_y),
        )
        scales = scale_x, scale_y, _cells_per_unit(inverse[2], cutoff, count_z)
        _list_atoms(positions, angstroms, frame, b, (lattice, scales, buckets), starts, listed, places)
        for first in range(len(a)):
            atom = a[first]
            centre = _position(positions, angstroms, frame, atom)
            if not math.isfinite(_dot(centre, centre)):
                continue
            coordinates, (x, y, z) = _spot(centre, lattice, scales, buckets)
            rank, low = ranks[atom] if len(ranks) else atom, (x - 1) % count_x
            for row_number in range(min(count_z, 3) * min(count_y, 3)):
                dz, dy = divmod(row_number, min(count_y, 3))
                row = ((z - 1 + dz) % count_z * count_y + (y - 1 + dy) % count_y) * count_x
                left, right = low, low + min(count_x, 3)
                while right > 0:  # A second turn takes the buckets beyond the row's end.
                    begin, end = starts[row + left], starts[row + min(right, count_x)]
                    left, right = 0, right - count_x
                    _squares_of_run(listed, begin, end, coordinates, lattice[0], squares)
                    for at in range(begin, end):
                        square = squares[at - begin]
                        if not square < surely_far or (one_group and places[at] <= first):
                            continue
                        other = b[places[at]]
                        if other == atom or abs((ranks[other] if len(ranks) else other) - rank) < apart:
                            continue
                        if square > surely_near:  # It is measured as a GPU measures it.
                            step = _rounded(
                                lattice, _minus(_position(positions, angstroms, frame, other), centre)
                            )
                            if not math.sqrt(_dot(step, step)) < cutoff:
                                continue
                        if total < found.shape[1]:
                            found[0, total], found[1, total], found[2, total] = frame, first, places[at]
                        total += 1
            if total > most:
                return total
    return total
