"""The weights of atoms, and what a result must say of the masses that they rest on."""

from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.trajectories.layout import GUESSED, ORIGINS
from headrace.formats.trajectories.masses import Masses, Origin, describe, masses_of, replace_guesses
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.workloads.molecular.toolkit.topology import Topology

Weights = Literal["none", "mass"]

# Version 0.1.0 stored MDAnalysis's guesses as facts, unless the topology was one of these.
_FORMATS_WITH_MASSES = {".tpr", ".psf", ".prmtop", ".parm7", ".top", ".itp", ".data", ".dms", ".gsd", ".xml"}
_NEXT_STEP = "Add --topology FILE with masses (TPR, PSF or PRMTOP)"


class Weighting:
    """Weights for some atoms of a trajectory. `kind` None takes masses where all of theirs are known."""

    def __init__(self, topology: Topology, atoms: Indices, kind: Weights | None) -> None:
        self._topology, self._atoms = topology, np.flatnonzero(np.bincount(atoms)).astype(np.int32)
        self._listed = None if kind == "none" else topology.per_atom("masses")
        self._masses = None if self._listed is None else find_masses(topology, self._listed)
        self.kind: Weights = "none" if kind == "none" else self._kind_that_masses_allow(kind)

    def of(self, atoms: Indices) -> Floats:
        """The weights of some of the atoms, which sum to 1."""
        if self.kind == "none":
            return np.full(len(atoms), 1 / len(atoms))
        assert self._masses is not None
        masses = self._masses.values[atoms].astype(np.float64)
        bad = ~np.isfinite(masses) | (masses < 0)
        if bad.any() or not masses.any():
            found = (
                f"Atom {atoms[bad][0]} has mass {masses[bad][0]}" if bad.any() else "Every selected mass is 0"
            )
            raise InputError(f"{found}. Give a topology with real masses, or use weights=none.")
        return np.asarray(masses / masses.sum())

    @property
    def attrs(self) -> dict[str, Any]:
        """For the result: how many of the masses come from each origin."""
        if self.kind == "none" or self._masses is None:
            return {}
        counts = np.bincount(self._masses.origins[self._atoms]).tolist()
        return {
            "masses": {Origin(origin).name.lower(): count for origin, count in enumerate(counts) if count}
        }

    @property
    def corrected(self) -> bool:
        """Whether the weights differ from those by the masses that the store or MDAnalysis lists."""
        if self._listed is None:
            return False
        listed = self._listed[self._atoms].astype(np.float64)
        return not np.allclose(self.of(self._atoms) * listed.sum(), listed, rtol=1e-9, atol=0)

    def _kind_that_masses_allow(self, asked: Weights | None) -> Weights:
        masses, atoms, warn = self._masses, self._atoms, self._topology.trajectory.source.warn
        if masses is None:
            if asked:
                raise InputError(
                    "weights='mass' needs masses, and the input has none. "
                    "Add --topology FILE, or use weights=none."
                )
            return "none"
        unknown = atoms[masses.origins[atoms] == Origin.UNKNOWN]
        if len(unknown):
            found = (
                f"The masses of {len(unknown)} of the {len(atoms)} selected atoms are unknown "
                f"({describe(self._topology.labels, unknown)})"
            )
            if asked:
                raise InputError(f"{found}. {_NEXT_STEP}, or use weights=none.")
            warn(f"{found}, so all atoms are weighted equally. {_NEXT_STEP} to weight them by mass.")
            return "none"
        guessed_count = (masses.origins[atoms] == Origin.GUESSED_FROM_NAME).sum()
        if guessed_count:
            warn(
                f"The masses of {guessed_count} of the {len(atoms)} selected atoms are guessed from their names. "
                f"{_NEXT_STEP} to use those of the simulation."
            )
        return "mass"


def find_masses(topology: Topology, listed: NDArray[Any]) -> Masses | None:
    """The masses that the topology lists, each with its origin."""
    if topology.path and hasattr(topology.file.atoms, "masses"):
        return masses_of(topology.file)
    stored = topology.trajectory.beside("masses")
    if stored and GUESSED not in stored.attrs and _imported_with_guesses(topology):
        return replace_guesses(topology.labels, listed)
    origins = topology.per_atom(ORIGINS)
    if origins is None:
        return Masses.given(listed)
    if not np.isin(origins, list(Origin)).all():
        raise InputError(f"{ORIGINS!r} holds numbers other than 0 to 3. Import again, or remove it.")
    return Masses(listed, origins.astype(np.uint8))


def _imported_with_guesses(topology: Topology) -> bool:
    record = topology.trajectory.source.attrs.get("headrace")
    topology_name = record.get("topology") if isinstance(record, dict) else None
    if not isinstance(topology_name, str):
        return False
    return not _FORMATS_WITH_MASSES & set(PurePath(topology_name.lower()).suffixes[-2:])
