"""What a topology says of the atoms, parsed once, and the arrays that a source makes of it."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.sharing import Value, key_of, shared
from headrace.formats.trajectories.files import warn_of_unused_frames
from headrace.formats.trajectories.labels import Labels
from headrace.formats.trajectories.layout import GUESSED, ORIGINS, STORED_ATTRIBUTES
from headrace.formats.trajectories.library import mdanalysis, mdanalysis_version, quiet
from headrace.formats.trajectories.links import bonds_of, unbonded
from headrace.formats.trajectories.masses import Origin, describe, masses_of
from headrace.formats.trajectories.readers.base import System
from headrace.formats.trajectories.structures import Indices, Universe, read_universe
from headrace.sources.arrays import FileArray, held_array
from headrace.sources.trajectories.keeping import Arrays, Facts, Keep, digest_of, kept
from headrace.sources.trajectories.named_file import NamedFile
from headrace.storage.zarr.notes import ATTRIBUTE as WARNINGS

_HEAVIEST_HYDROGEN = 5
"""In u. Force fields move mass onto hydrogen to allow longer time steps."""


class Atoms:
    """Atoms of which nothing is known but their number."""

    def __init__(self, system: System) -> None:
        self.system, self.count = system, system.atom_count
        self.key: Any = self.count
        """Changes when anything that is known of the atoms does."""
        self.warnings: list[str] = []
        self._known: Arrays = {}

    @cached_property
    def universe(self) -> Universe:
        library = mdanalysis()
        with quiet():
            return library.Universe(mdanalysis("core.topology").Topology(self.count, 1, 1))

    @cached_property
    def labels(self) -> Labels:
        return self._shared("labels", lambda: Labels(self.count, self._known.get))

    @property
    def bonds(self) -> NDArray[np.intp]:
        return self._known.get("bonds", np.empty((0, 2), np.intp))

    def bonds_with_virtual_sites(self) -> NDArray[np.intp]:
        """With one from each virtual site (massless and unbonded, as in TIP4P) to its residue's first atom."""
        return self._shared("bonds with virtual sites", self._add_virtual_sites)

    def _add_virtual_sites(self) -> NDArray[np.intp]:
        bonds, residues = self.bonds, self.labels.residues
        if not len(bonds) or "masses" not in self._known:
            return bonds
        loose = unbonded(self.count, bonds)
        heads = np.unique(residues, return_index=True)[1][residues]
        sites = np.flatnonzero(loose & (self._known["masses"] == 0) & ~loose[heads])
        return np.concatenate([bonds, np.column_stack([heads[sites], sites])])

    @cached_property
    def bonds_to_hydrogen(self) -> NDArray[np.intp]:
        """A coarse-grained model has none."""
        return self._shared("bonds to hydrogen", self._find_bonds_to_hydrogen)

    def _shared(self, topic: str, make: Callable[[], Value], *arrays: NDArray[Any]) -> Value:
        """For what rests only on the atoms and on these arrays."""
        return shared(topic, lambda: (json.dumps(self.key), key_of(*arrays)), make)

    def _find_bonds_to_hydrogen(self) -> NDArray[np.intp]:
        masses = self._known.get("masses")
        if masses is None or "names" not in self._known:
            return self.bonds[:0]
        is_hydrogen = np.char.startswith(self._known["names"], "H") & (masses < _HEAVIEST_HYDROGEN)
        return np.asarray(self.bonds[is_hydrogen[self.bonds].any(axis=1)])

    def count_water(self, selected: Indices) -> int:
        """Every command asks, so this looks up each stretch of equal residue names once, and not each atom."""
        return self._shared("water", lambda: self._count_water(selected), selected)

    def _count_water(self, selected: Indices) -> int:
        if "resnames" not in self._known:
            return 0
        names = self._known["resnames"][selected]
        starts = np.flatnonzero(np.append(True, names[1:] != names[:-1]))
        stretches = Labels(len(starts), {"resnames": names[starts]}.get)
        return int(np.diff(starts, append=len(names))[stretches.in_water].sum())

    def arrays(self, selected: Indices) -> dict[str, FileArray]:
        """Those that describe the selected atoms."""
        return dict(self._shared("atom arrays", lambda: self._arrays(selected), selected))

    def _arrays(self, selected: Indices) -> dict[str, FileArray]:
        arrays = self._mass_arrays(selected) if "masses" in self._known else {}
        if "names" not in self._known and "types" not in self._known:
            return arrays  # a bare trajectory, for which MDAnalysis makes up one residue
        for name in STORED_ATTRIBUTES:
            if name != "masses" and name in self._known:
                arrays[name] = held_array(self._known[name][selected], ("atom",))
        renumbered = np.full(self.count, -1, np.int32)
        renumbered[selected] = np.arange(len(selected))
        bonds = renumbered[self.bonds]
        bonds = bonds[(bonds >= 0).all(axis=1)]
        if len(bonds):
            arrays["bonds"] = held_array(bonds, ("bond", "end"))
        return arrays

    def _mass_arrays(self, selected: Indices) -> dict[str, FileArray]:
        """A warning goes with the origins, which only a run that weights by mass opens."""
        origins = self._known[ORIGINS][selected]
        guessed = bool((origins >= Origin.GUESSED_FROM_NAME).any())
        arrays = {"masses": held_array(self._known["masses"][selected], ("atom",), {GUESSED: guessed})}
        if (origins == Origin.TOPOLOGY).all():
            return arrays
        attrs: dict[str, Any] = {
            "flag_values": list(map(int, Origin)),
            "flag_meanings": " ".join(Origin.__members__).lower(),
        }
        unknown = selected[origins == Origin.UNKNOWN]
        if len(unknown):
            attrs[WARNINGS] = [
                f"The topology gives no masses for {len(unknown)} of the {len(selected)} atoms "
                f"({describe(self.labels, unknown)}), and none can be guessed. They are stored as NaN."
            ]
        return arrays | {ORIGINS: held_array(origins, ("atom",), attrs)}


class DescribedAtoms(Atoms):
    """The atoms of a file. `came_first` says that it was taken from among the trajectory's files."""

    def __init__(self, file: NamedFile, role: str, came_first: bool, keep: Keep) -> None:
        self._file, self._role, self._came_first = file, role, came_first
        key: Any = [file.key, came_first, mdanalysis_version()]
        if file.reader.format_name == "ITP":  # It includes other files, whose changes show only in its atoms.
            key.append(digest_of(self._parse(Path())[0].values()))
        parsed = kept(keep, "topologies", key, self._parse)
        super().__init__(System(*parsed.facts["system"]))
        self.key, self.warnings, self._known = key, parsed.facts["warnings"], parsed.arrays

    @cached_property
    def universe(self) -> Universe:
        return shared(
            "topology files",
            lambda: tuple(self._file.key),
            lambda: read_universe(self._file.local_reader, self._role),
        )

    def _parse(self, folder: Path) -> tuple[Arrays, Facts]:
        reader = self._file.local_reader
        if self._came_first:
            warn_of_unused_frames(reader)
        universe, system = self.universe, System(len(self.universe.atoms))
        with quiet():
            known = {"bonds": bonds_of(universe)}
            for name in STORED_ATTRIBUTES:
                if name != "masses" and hasattr(universe.atoms, name):
                    values = np.asarray(getattr(universe.atoms, name))
                    known[name] = values.astype(str) if values.dtype.hasobject else values
            masses = masses_of(universe)
            if masses is not None:
                known |= {"masses": masses.values, ORIGINS: masses.origins}
            if hasattr(universe, "trajectory") and universe.dimensions is not None:
                system = system._replace(box_angles=universe.dimensions[3:].tolist())
        return known, {"system": reader.complete(system), "warnings": reader.warnings}
