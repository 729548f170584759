"""What is known of a trajectory's atoms, from the store or from `topology=`."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.sharing import key_of, shared
from headrace.formats.trajectories.labels import Labels
from headrace.formats.trajectories.layout import (
    ATOM_ATTRIBUTES,
    MISSING_BONDS,
    RESIDUE_ATTRIBUTES,
    STORED_ATTRIBUTES,
    WATER_ATOMS,
)
from headrace.formats.trajectories.links import bonds_of
from headrace.formats.trajectories.structures import (
    Indices,
    Universe,
    mdanalysis,
    open_universe,
    place,
    protein_warnings,
    quiet,
    select_atoms,
)
from headrace.source import Source
from headrace.workloads.molecular.toolkit.trajectory import Trajectory

Selection = tuple[int, ...] | str | None
"""Atom indices from 0, an MDAnalysis selection, or None for every atom."""

# MDAnalysis makes a Python object of each text and each bond, so it gets the rest only if a selection asks.
_ALWAYS_NEEDED = ("names", "resnames", "resids", "icodes", "resindices", "segids")
_NEEDS_BONDS = re.compile(r"bonded|fragment|smarts")

_selections: "WeakKeyDictionary[Source, dict[Hashable, Indices]]" = WeakKeyDictionary()
"""The workloads of a job plan on one source, and most select the same atoms. Each would build its own universe."""


class Chosen(NamedTuple):
    """The atoms that a parameter selects."""

    atoms: Indices
    selection: Selection
    parameter: str


@dataclass(frozen=True, eq=False)
class Topology:
    """A file, where one is given, takes the place of what the store says of its atoms."""

    trajectory: Trajectory
    path: Path | None

    def __post_init__(self) -> None:
        if self.path and len(self.file.atoms) != self.trajectory.atom_count:
            raise InputError(
                f"The topology {self.path} has {len(self.file.atoms)} atoms, but the trajectory has "
                f"{self.trajectory.atom_count}. Give the topology of exactly the stored atoms."
            )
        warning = self.trajectory.positions.attrs.get(MISSING_BONDS)
        if warning and not (self.path and len(bonds_of(self.file))):
            self.trajectory.source.warn(str(warning))

    def select(self, selection: Selection, parameter: str) -> Indices:
        count = self.trajectory.atom_count
        if selection is None or selection == "all":
            return np.arange(count, dtype=np.int32)
        if isinstance(selection, str):
            if not self.path and not self.trajectory.beside("names"):
                raise InputError(
                    f"{parameter}={selection!r} needs a topology, and the input has no atom names. "
                    f"Add --topology FILE, or give atom indices as in -p {parameter}=[0,4,9]."
                )
            trajectory = self.trajectory
            known = _selections.setdefault(trajectory.source, {})
            key = (trajectory.positions.name, trajectory.frames[0], self.path, selection)
            if key not in known:
                self._add_what_is_named(selection)
                known[key] = select_atoms(self._universe, selection, parameter)
                for warning in protein_warnings(self._universe, selection):
                    trajectory.source.warn(warning)
            return known[key].copy()
        if not selection:
            raise InputError(f"{parameter}=[] selects no atoms. Give some indices, or leave it out for all.")
        if not 0 <= min(selection) <= max(selection) < count:
            outside = next(atom for atom in selection if not 0 <= atom < count)
            raise InputError(f"{parameter} holds atom {outside}. Give indices from 0 to {count - 1}.")
        atoms = np.array(selection, np.int32)
        repeats = np.bincount(atoms)
        if repeats.max() > 1:
            raise InputError(
                f"{parameter} holds atom {repeats.argmax()} more than once. List each atom once."
            )
        return atoms

    def choose(self, selection: Selection, parameter: str) -> Chosen:
        """As `select`, for RMSD, Rg and RMSF. It warns if water counts by default, since it swamps those."""
        water_count = self.trajectory.positions.attrs.get(WATER_ATOMS)
        if selection is None and water_count:
            self.trajectory.source.warn(
                f"No atoms were selected, so all {self.trajectory.atom_count:,} count, and {water_count:,} of them "
                "are in water. To analyse a protein alone, run on its files with -s select=protein, or give each "
                "workload a selection. The selection `all` keeps the water without this warning."
            )
        return Chosen(self.select(selection, parameter), selection, parameter)

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.trajectory.atom_count, self.per_atom)

    def per_atom(self, name: str) -> NDArray[Any] | None:
        if self.path and hasattr(self.file.atoms, name):
            return np.asarray(getattr(self.file.atoms, name))
        variable = self.trajectory.beside(name)
        if variable is None:
            return None
        if variable.shape != (self.trajectory.atom_count,):
            raise InputError(
                f"{variable.name!r} has shape {variable.shape}, but the trajectory has "
                f"{self.trajectory.atom_count} atoms. Write it again with an entry for each atom, or remove it."
            )
        return self.trajectory.source.read(variable)

    @cached_property
    def file(self) -> Universe:
        assert self.path
        path = self.path
        return shared("topology parameters", lambda: path, lambda: open_universe(path, "topology"))

    @cached_property
    def bonds(self) -> NDArray[np.intp]:
        """Pairs of atom indices; none where they are not known."""
        if self.path:
            in_file = bonds_of(self.file)
            if len(in_file):
                return in_file
        variable = self.trajectory.beside("bonds")
        if variable is None or 0 in variable.shape:
            return np.empty((0, 2), np.intp)
        bonds, count = self.trajectory.source.read(variable), self.trajectory.atom_count
        if bonds.shape[1:] != (2,) or bonds.dtype.kind not in "iu" or bonds.min() < 0 or bonds.max() >= count:
            raise InputError(
                f"{variable.name!r} ({bonds.dtype}, shape {bonds.shape}) is not pairs of atom indices from 0 to "
                f"{count - 1}. Write it again, or remove it."
            )
        return bonds.astype(np.intp)

    @cached_property
    def _universe(self) -> Universe:
        """The atoms as they stand in the first frame analysed, for selections by distance."""
        universe = self.file if self.path else self._stored_universe()
        first = self.trajectory.frames[:1]
        boxes = self.trajectory.boxes(first)
        place(universe, self.trajectory.read(first)[0], None if boxes is None else boxes[0])
        return universe

    def _stored_universe(self) -> Universe:
        """Stores with the same atoms share it. Each array is read, so that it is checked and is in the identity."""
        count = self.trajectory.atom_count
        found = {name: self.per_atom(name) for name in STORED_ATTRIBUTES}
        stored = {name: values for name, values in found.items() if values is not None}

        def key() -> Hashable:
            """Stores that were opened with one topology have the very same openers, which are quicker to compare."""
            variables = [self.trajectory.beside(name) for name in (*stored, "bonds")]
            openers = tuple(variable.opener for variable in variables if variable)
            return count, *stored, openers if all(openers) else key_of(*stored.values(), self.bonds)

        return shared(
            "stored atoms",
            key,
            lambda: _new_universe(count, {name: stored[name] for name in _ALWAYS_NEEDED if name in stored}),
        )

    def _add_what_is_named(self, selection: str) -> None:
        """Give the universe the stored attributes that a selection may need."""
        universe, bonds = self._universe, self.bonds
        if len(bonds) and _NEEDS_BONDS.search(selection) and not hasattr(universe, "bonds"):
            universe.add_TopologyAttr("bonds", list(map(tuple, bonds.tolist())))
        if self.path:
            return
        for name in (*ATOM_ATTRIBUTES, *RESIDUE_ATTRIBUTES):
            keyword = "mass" if name == "masses" else name.removesuffix("s")
            named = re.search(rf"\b({keyword}|{name}|smarts)\b", selection, re.IGNORECASE)
            values = self.per_atom(name) if named and not hasattr(universe.atoms, name) else None
            if values is not None:
                _add_attribute(universe, name, values)


def _new_universe(count: int, stored: dict[str, NDArray[Any]]) -> Universe:
    residues = stored.pop("resindices", np.zeros(count))
    _, heads, residue_of = np.unique(residues, return_index=True, return_inverse=True)
    segids = stored.pop("segids")[heads] if "segids" in stored else np.full(len(heads), "SYSTEM")
    segments, segment_of = np.unique(segids, return_inverse=True)
    with quiet():
        universe = mdanalysis().Universe.empty(
            count, len(heads), len(segments), atom_resindex=residue_of, residue_segindex=segment_of
        )
    universe.add_TopologyAttr("segids", segments.tolist())
    for name, values in stored.items():
        _add_attribute(universe, name, values)
    return universe


def _add_attribute(universe: Universe, name: str, per_atom: NDArray[Any]) -> None:
    values = per_atom
    if name in RESIDUE_ATTRIBUTES:
        values = per_atom[np.unique(universe.atoms.resindices, return_index=True)[1]]
    with quiet():
        universe.add_TopologyAttr(name, values.tolist())
