"""Periodic boxes, and the bonds that cross them. A box is (3, 3), and its rows are the vectors."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.sharing import key_of, shared

Floats = NDArray[np.float64]


def volumes(boxes: Floats) -> Floats:
    return np.asarray(np.abs(np.vecdot(boxes[..., 0, :], np.cross(boxes[..., 1, :], boxes[..., 2, :]))))


def is_periodic(boxes: Floats) -> NDArray[np.bool_]:
    """Programs write zeros or NaN where a frame has no box."""
    with np.errstate(invalid="ignore"):
        sizes = volumes(boxes)
    return np.asarray(np.isfinite(sizes) & (sizes > 0))


def widths(boxes: Floats) -> Floats:
    """The perpendicular distance between each pair of opposite faces."""
    faces = np.cross(np.roll(boxes, -1, axis=-2), np.roll(boxes, -2, axis=-2))
    return np.asarray(volumes(boxes)[..., None] / np.linalg.norm(faces, axis=-1))


def steps_between(positions: NDArray[Any], pairs: NDArray[Any]) -> NDArray[Any]:
    """From the first atom of each pair to the second, in one frame or in several."""
    return np.asarray(positions.take(pairs[:, 1], -2) - positions.take(pairs[:, 0], -2))


def shortest(steps: NDArray[Any], box: Floats) -> Floats:
    """The steps less whole box vectors. This is their shortest image if that is under half the narrowest width."""
    with np.errstate(invalid="ignore"):
        return np.asarray(steps - np.rint(steps @ np.linalg.inv(box)) @ box)


class Crossings(NamedTuple):
    rows: NDArray[np.intp]
    """The steps that cross the boundary."""
    vectors: Floats
    """How many of each box vector too long each of those is."""
    doubtful: bool
    """Whether a step is longer than half the narrowest width in every image, so that none is clearly right."""


def crossings(steps: NDArray[Any], box: Floats) -> Crossings:
    """Which steps are not their own shortest image. Steps with a NaN are passed over."""
    inverse = np.linalg.inv(box)
    half_width_squared = float(0.25 / np.vecdot(inverse.T, inverse.T).max())
    squares = np.einsum("ij,ij->i", steps, steps)
    rows = np.flatnonzero(squares > half_width_squared)
    rows = rows[np.isfinite(squares[rows])]
    vectors = np.rint(steps[rows] @ inverse)
    rest = steps[rows] - vectors @ box
    crossing = vectors.any(axis=1)
    doubtful = bool((np.vecdot(rest, rest) > half_width_squared).any())
    return Crossings(rows[crossing], vectors[crossing], doubtful)


def molecules(atom_count: int, bonds: NDArray[Any]) -> NDArray[np.intp]:
    """For each atom, the lowest atom that it is bonded to, directly or through others."""
    return shared("molecules", lambda: (atom_count, key_of(bonds)), lambda: _molecules(atom_count, bonds))


def _molecules(atom_count: int, bonds: NDArray[Any]) -> NDArray[np.intp]:
    lowest = np.arange(atom_count)
    while True:
        ends = lowest[bonds]
        ends = ends[ends[:, 0] != ends[:, 1]]
        if not len(ends):
            return lowest
        np.minimum.at(lowest, ends.max(axis=1), ends.min(axis=1))
        while (lowest != lowest[lowest]).any():
            lowest = lowest[lowest]
