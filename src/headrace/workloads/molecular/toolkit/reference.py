"""The structure that frames are superposed on: a frame of the store, or a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.errors import InputError
from headrace.formats.sharing import shared
from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.labels import Labels
from headrace.formats.trajectories.links import bonds_of
from headrace.formats.trajectories.matching import MISSING, initial, match_atoms, same_atoms
from headrace.formats.trajectories.mending import Mender
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.recognition import file_format
from headrace.formats.trajectories.structures import Indices, open_universe, select_atoms
from headrace.workloads.molecular.toolkit.splits import Splits, find_splits
from headrace.workloads.molecular.toolkit.topology import Chosen, Topology
from headrace.workloads.molecular.toolkit.trajectory import Trajectory

_MISREAD_BY_REVISION_1 = ("LAMMPSDUMP", "DATA", "HISTORY", "GSD")
"""Formats whose units or image flags revision 1 of the workloads ignored. See `Plan.revision`."""


class Reference(NamedTuple):
    positions: list[Floats]
    """Of each group of atoms, in the store's unit."""
    splits: Splits
    """What is known of split molecules among those atoms in the store."""
    corrected: bool
    """Whether the positions differ from those that the file lists, taken in order."""


def find_reference(topology: Topology, reference: int | Path, groups: Sequence[Chosen]) -> Reference:
    """Where the reference has these groups of the store's atoms, whole and together as the frames have them."""
    trajectory, corrected = topology.trajectory, False
    atoms = np.concatenate([group.atoms for group in groups])
    if isinstance(reference, Path):
        splits = find_splits(topology, atoms)
        positions, corrected = _ReferenceFile(reference, topology, splits).positions(groups)
    else:
        index = frame_number(trajectory, reference)
        frame = trajectory.read(range(index, index + 1))[0]
        splits = find_splits(topology, atoms)
        splits.mend_frame(trajectory, index, frame)
        positions = [frame[group.atoms] for group in groups]
    missing = ~np.isfinite(np.concatenate(positions)).all(axis=1)
    if missing.any():
        raise InputError(
            f"reference={reference} has no finite position for atom {atoms[missing][0]}. Choose another reference."
        )
    return Reference([each / trajectory.angstroms for each in positions], splits, corrected)


def frame_number(trajectory: Trajectory, reference: int) -> int:
    """From 0, for a reference that may count from the end."""
    count = trajectory.positions.shape[0]
    if not -count <= reference < count:
        raise InputError(
            f"reference={reference} is not a frame of the store. Give one from 0 to {count - 1}."
        )
    return reference % count


class _ReferenceFile:
    def __init__(self, path: Path, topology: Topology, splits: Splits) -> None:
        self._path, self._topology, self._splits = path, topology, splits
        self._warn = topology.trajectory.source.warn
        self._universe = shared("reference files", lambda: path, lambda: open_universe(path, "reference"))
        if not hasattr(self._universe, "trajectory"):
            raise InputError(f"The reference {path} holds no positions. Give a PDB or GRO file, say.")
        self._ours, self._theirs = topology.labels, Labels.of_universe(self._universe)
        self._listed = np.asarray(self._universe.atoms.positions, np.float64)

    def positions(self, groups: Sequence[Chosen]) -> tuple[list[Floats], bool]:
        """Those of each group in Å, and whether they differ from the file's own, taken in order."""
        in_order = [self._in_order(group) for group in groups]
        matched = [self._match(group, listed) for group, listed in zip(groups, in_order, strict=True)]
        whole = self._whole(np.concatenate([group.atoms for group in groups]), np.concatenate(matched))
        positions = [whole[atoms] for atoms in matched]
        unchanged = all(
            np.array_equal(found, self._listed[listed])
            for found, listed in zip(positions, in_order, strict=True)
        )
        return positions, not unchanged or file_format(self._path) in _MISREAD_BY_REVISION_1

    def _in_order(self, group: Chosen) -> Indices:
        """A file with the store's number of atoms goes by index. In another, a selection string picks its own."""
        if self._theirs.atom_count == self._ours.atom_count:
            return group.atoms
        if isinstance(group.selection, str):
            return select_atoms(self._universe, group.selection, f"the reference's {group.parameter}")
        return np.arange(self._theirs.atom_count, dtype=np.int32)

    def _match(self, group: Chosen, in_order: Indices) -> Indices:
        """The file's index of each atom of the group: by residue and name where both sides have them."""
        ours, theirs, atoms = self._ours, self._theirs, group.atoms
        if not (ours.has_names and theirs.has_names):
            return self._checked_count(group, in_order)
        if same_atoms(ours, theirs):
            return atoms
        found, other_residue, by_order = match_atoms(ours, theirs, atoms, in_order)
        if (found == MISSING).any():
            return self._without_names(group, in_order, atoms[found == MISSING])
        if other_residue.any() and ours.has_residues and theirs.has_residues:
            self._warn(
                f"In the reference {self._path}, {other_residue.sum()} atoms of {group.parameter} lie in a residue "
                f"of another name: {_named(ours, atoms[other_residue][0])} was matched with "
                f"{_named(theirs, found[other_residue][0])}. Check that it is the same molecule."
            )
        if by_order.any():
            self._warn(
                f"The reference {self._path} has other names for {by_order.sum()} atoms of {group.parameter}, "
                f"such as {_named(ours, atoms[by_order][0])}. They were matched by element and order."
            )
        return found.astype(np.int32)

    def _without_names(self, group: Chosen, in_order: Indices, missing: Indices) -> Indices:
        """Take the atoms in order where their names cannot be matched, but their elements agree."""
        lacking = f" It lacks {_named(self._ours, missing[0])}."
        self._checked_count(group, in_order, lacking)
        our_names, their_names = self._ours.names[group.atoms].tolist(), self._theirs.names[in_order].tolist()
        if list(map(initial, our_names)) != list(map(initial, their_names)):
            raise InputError(
                f"The reference {self._path} has other atom names than the store, in another order, for "
                f"{len(missing)} atoms of {group.parameter}.{lacking} Select atoms that both have, as with 'name CA'."
            )
        if self._ours.has_residues and self._theirs.has_residues:
            self._warn(
                f"The atoms of {group.parameter} cannot be found by residue and name in the reference "
                f"{self._path}, so they were taken in order.{lacking}"
            )
        return in_order

    def _checked_count(self, group: Chosen, in_order: Indices, detail: str = "") -> Indices:
        if len(in_order) != len(group.atoms):
            raise InputError(
                f"The reference {self._path} gives {len(in_order)} atoms for {group.parameter}, but the store gives "
                f"{len(group.atoms)}.{detail} Use a file of the same atoms, or a selection that matches in both."
            )
        return in_order

    def _whole(self, our_atoms: Indices, their_atoms: Indices) -> Floats:
        """The file's positions, mended as a frame is."""
        trajectory, step = self._topology.trajectory, self._universe.trajectory.ts
        first = trajectory.frames[:1]
        has_box = step.dimensions is not None and periodic.is_periodic(step.triclinic_dimensions)
        boxes = np.asarray([step.triclinic_dimensions], np.float64) if has_box else trajectory.boxes(first)
        if boxes is None or not periodic.is_periodic(boxes[0]):
            return self._listed
        box = boxes[0]
        mender = Mender(self._theirs, self._bonds(our_atoms, their_atoms), their_atoms, self._listed, box)
        mended = self._listed.copy()
        doubtful = mender.mend(mended, box).doubtful_bonds
        if not np.ptp((mended - self._listed)[their_atoms], axis=0).round(3).any():
            return self._listed

        # A crystal structure's cell is no simulation box, so the store's first frame has the last word.
        frame = trajectory.read(first)[0]
        self._splits.mend_frame(trajectory, first[0], frame)
        whole = mender.make_whole(self._listed, box)
        choices = [whole, mended] if has_box and not doubtful else [self._listed, whole, mended]
        target = _radii(frame[our_atoms])
        best = min(choices, key=lambda choice: np.nansum(abs(_radii(choice[their_atoms]) - target)))
        if not has_box and best is not self._listed:
            self._warn(
                f"The reference {self._path} is split across a periodic boundary, but gives no box. It was made "
                "whole with the box of the store's first frame; if its own differed, give a file that holds it."
            )
        elif has_box and doubtful:
            self._warn(
                f"The reference {self._path} could not be made whole across the periodic boundary: a bond stays "
                "longer than half its box. Check its box, or give a reference that is whole."
            )
        return best

    def _bonds(self, our_atoms: Indices, their_atoms: Indices) -> Indices:
        """The file's own bonds, and those of the store's between atoms that the file has."""
        ours, theirs, bonds = self._ours, self._theirs, self._topology.bonds
        if ours.has_names and theirs.has_names and not same_atoms(ours, theirs):
            molecule = periodic.molecules(ours.atom_count, bonds)
            related = np.flatnonzero(np.isin(molecule, molecule[our_atoms]))
            match = match_atoms(ours, theirs, related, None)
            index = np.full(ours.atom_count, MISSING)
            index[related] = np.where(match.other_residue | match.by_order, MISSING, match.atoms)
        elif ours.atom_count == theirs.atom_count:
            index = np.arange(ours.atom_count)
        else:
            index = np.full(ours.atom_count, MISSING)
        index[our_atoms] = their_atoms
        bonds = index[bonds]
        return np.concatenate([bonds_of(self._universe), bonds[(bonds != MISSING).all(axis=1)]])


def _radii(positions: Floats) -> Floats:
    """Each atom's distance from the centre: a measure of shape that no rotation changes."""
    return np.asarray(np.linalg.norm(positions - positions.mean(axis=0), axis=1))


def _named(labels: Labels, atom: int) -> str:
    return f"{labels.names[atom]} of {labels.resnames[atom] or 'residue'} {labels.resids[atom]}"
