"""Making each molecule whole across the periodic boundary."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.periodic import Floats


class Unwrapped(NamedTuple):
    moved: bool
    doubtful: bool
    """Whether a bond is still too long: a ring did not close, or a bond spans half the box in every image."""


class Unwrapper:
    """Moves atoms by whole box vectors until no bond crosses the boundary. A molecule's first atom stays put.

    Each molecule is a tree of bonds. A bond that crosses the boundary moves everything below it, and in
    depth-first order that is one stretch of atoms, so a running sum over the stretches' ends mends a frame.
    The bonds that the tree leaves out close rings, and serve to check the outcome.
    """

    def __init__(self, atom_count: int, bonds: NDArray[Any], wanted: NDArray[Any]) -> None:
        """Only the molecules that hold a `wanted` atom are mended."""
        self._molecule = molecule = periodic.molecules(atom_count, bonds)
        bonds = bonds[np.isin(molecule[bonds[:, 0]], molecule[wanted])]
        self._atoms, self._parents = _depth_first(atom_count, bonds, np.unique(molecule[bonds[:, 0]]))
        below = [1] * atom_count
        for atom, parent in zip(self._atoms[::-1].tolist(), self._parents[::-1].tolist(), strict=True):
            if parent != atom:
                below[parent] += below[atom]
        self._ends = np.arange(len(self._atoms)) + np.array(below)[self._atoms]
        parent_of = np.arange(atom_count)
        parent_of[self._atoms] = self._parents
        # A bond is in the tree if either of its atoms is the other's parent.
        in_tree = (parent_of[bonds] == bonds[:, ::-1]).any(axis=1)
        self._ring_bonds = bonds[~in_tree]
        self._cut_rows = np.empty(0, np.intp)
        self._cut_vectors = np.empty((0, 3))

    def cut_endless_molecules(self, positions: NDArray[Any], box: Floats) -> NDArray[np.intp]:
        """Find the molecules that are bonded to their own image, and return their atoms.

        Such a molecule, a sheet or a crystal, has no whole form. From now on `mend` cuts it at the bonds where
        this frame has it cut, so that no atom leaps between frames.
        """
        rows, vectors, _ = periodic.crossings(self._tree_steps(positions), box)
        trial = positions
        if len(rows):
            trial = positions.copy()
            self._move_stretches(trial, box, rows, vectors)
        open_rings = periodic.crossings(periodic.steps_between(trial, self._ring_bonds), box).rows
        if not len(open_rings):
            return np.empty(0, np.intp)
        endless = np.isin(self._molecule, self._molecule[self._ring_bonds[open_rings, 0]])
        cut = endless[self._atoms[rows]]
        self._cut_rows, self._cut_vectors = rows[cut], vectors[cut]
        self._ring_bonds = self._ring_bonds[~endless[self._ring_bonds[:, 0]]]
        return np.flatnonzero(endless)

    def mend(self, positions: NDArray[Any], box: Floats) -> Unwrapped:
        """Change a frame in place."""
        steps = self._tree_steps(positions)
        steps[self._cut_rows] -= self._cut_vectors @ box
        rows, vectors, doubtful = periodic.crossings(steps, box)
        if len(rows):
            self._move_stretches(positions, box, rows, vectors)
        rings = periodic.crossings(periodic.steps_between(positions, self._ring_bonds), box)
        return Unwrapped(len(rows) > 0, doubtful or rings.doubtful or len(rings.rows) > 0)

    def tables(self) -> dict[str, NDArray[Any]]:
        """The trees and rings, as the fields of `mending.Tables` that the compiled menders read."""
        rows = np.arange(len(self._atoms))
        cuts = np.zeros(len(rows) if len(self._cut_rows) else 0, np.int64)
        # A cut's three counts of box vectors share one integer, with 21 bits for each.
        cuts[self._cut_rows] = self._cut_vectors.astype(np.int64) @ [1, 1 << 21, 1 << 42]
        indices = {
            "atoms": self._atoms,
            "parents": self._parents,
            "sizes": self._ends - rows,
            "rings": self._ring_bonds,
        }
        return {name: values.astype(np.int32) for name, values in indices.items()} | {"cuts": cuts}

    def _tree_steps(self, positions: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(positions.take(self._atoms, 0) - positions.take(self._parents, 0))

    def _move_stretches(
        self, positions: NDArray[Any], box: Floats, rows: NDArray[np.intp], vectors: Floats
    ) -> None:
        bounds = np.concatenate([rows, self._ends[rows]])
        order = bounds.argsort()
        bounds = bounds[order]
        moves = np.concatenate([vectors, -vectors])[order].cumsum(axis=0)[:-1]
        moving = moves.any(axis=1)
        starts, lengths = bounds[:-1][moving], np.diff(bounds)[moving]
        # Every place in every stretch that moves: start, start + 1, and so on for each.
        places = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        positions[self._atoms[places]] -= np.repeat(moves[moving] @ box, lengths, axis=0)


def _depth_first(
    atom_count: int, bonds: NDArray[Any], roots: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The bonded atoms in depth-first order, and the parent of each. A root is its own parent."""
    neighbours: list[list[int]] = [[] for _ in range(atom_count)]
    for first, second in bonds.tolist():
        neighbours[first].append(second)
        neighbours[second].append(first)
    parents: dict[int, int] = {}
    stack = [(root, root) for root in roots.tolist()]
    while stack:
        atom, parent = stack.pop()
        if atom not in parents:
            parents[atom] = parent
            stack += ((other, atom) for other in neighbours[atom] if other != parent)
    return np.fromiter(parents, np.intp), np.fromiter(parents.values(), np.intp)
