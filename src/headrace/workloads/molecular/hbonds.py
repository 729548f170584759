"""Hydrogen bonds in each frame, and how often each one is there."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from headrace.errors import InputError
from headrace.formats.trajectories.structures import Indices
from headrace.kernels import CudaSource
from headrace.outputs import Partial
from headrace.source import Source
from headrace.workload import Array, Batch, Columns, Finished, Plan
from headrace.workloads.molecular.results.occupancy import Load, PairAnalysis
from headrace.workloads.molecular.toolkit.cells import most_neighbours
from headrace.workloads.molecular.toolkit.chemistry import BETTER_TOPOLOGY, NONE, VIRTUAL, Chemistry
from headrace.workloads.molecular.toolkit.frames import BLOCK_THREADS, Frames
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Selection

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

_PRESETS = {"mdanalysis": (3.0, 150.0), "gromacs": (3.5, 30.0)}
_POLAR = ("N", "O")
_POLAR_SHARE = 0.3  # of the atoms in water, which has most
_POLYMER_PARTNERS = 50  # the acceptors of a polymer that one of its hydrogens meets in a long run


class Hbonds(PairAnalysis):
    """Hydrogen bonds in each frame, and the occupancy of each.

    A bond is a donor, one of its hydrogens and an acceptor that meet the distance and the angle. The distance
    is from the donor to the acceptor.

    Result:
        A table with the `count` of each frame, and `hbonds.pairs` with a row for each bond that ever forms.

    Raises:
        InputError: The topology lacks hydrogens, bonds or elements, or no donor faces an acceptor.

    Example:
        >>> result = headrace.run(Hbonds(), "peptide.zarr", "out")
        >>> result.table().column_names, result.table("hbonds.pairs").column_names[:3]
        (['frame', 'count'], ['donor', 'hydrogen', 'acceptor'])
    """

    preset: Literal["mdanalysis", "gromacs"] = "mdanalysis"
    """`mdanalysis`: 3.0 Å, and donor-H-acceptor over 150°. `gromacs`: 3.5 Å, and H-donor-acceptor at most 30°."""
    distance: Annotated[float, Field(gt=0, le=100)] | None = None
    """The longest distance from donor to acceptor, in Å, in place of the preset's."""
    angle: Annotated[float, Field(ge=0, le=180)] | None = None
    """The limit of the preset's angle, in degrees, in place of its own."""
    donors: Selection = None
    """The heavy atoms that may give a bonded hydrogen. By default N and O."""
    acceptors: Selection = None
    """The atoms that may accept one. By default N and O."""
    guess_bonds: bool = False
    """Give a hydrogen without bonds, as in a GRO or PDB file, to the nearest heavy atom in the first frame."""

    @property
    def _limits(self) -> tuple[float, float]:
        distance, angle = _PRESETS[self.preset]
        return self.distance or distance, angle if self.angle is None else self.angle

    def plan(self, source: Source) -> Plan:
        system, (distance, angle) = System(self, source, self.periodic), self._limits
        groups = [system.select(self.select)]
        if self.select_b is not None:
            groups.append(system.select(self.select_b, "select_b"))
        chosen = np.unique(np.concatenate(groups))
        chemistry = system.chemistry(chosen)
        elements = chemistry.elements(chosen)
        polar = chosen[np.isin(elements, _POLAR)]
        donors = (
            polar if self.donors is None else np.intersect1d(system.select(self.donors, "donors"), chosen)
        )
        acceptors = polar if self.acceptors is None else system.select(self.acceptors, "acceptors")
        donor_of = _donor_of_each_hydrogen(system, chemistry, chosen, donors, self.guess_bonds)
        system.check_cutoff(distance, "distance")
        if angle > 90 if self.preset == "gromacs" else 0 < angle < 90:
            source.warn(
                f"hbonds: angle={angle:g} lets nearly any angle through under preset={self.preset}. The preset "
                "mdanalysis asks for donor-H-acceptor over the limit, and gromacs for H-donor-acceptor under it."
            )

        constants, load = {"donor_of": donor_of}, np.zeros(4, np.int64)
        for way, (giving, taking) in enumerate(zip(groups, groups[::-1], strict=True)):
            hydrogens = np.flatnonzero(np.isin(donor_of, giving)).astype(np.int32)
            facing = np.intersect1d(acceptors, taking).astype(np.int32)
            if len(hydrogens) and len(facing):
                roles = {"donors": donor_of[hydrogens], "hydrogens": hydrogens, "acceptors": facing}
                constants |= {f"{role} {way}": atoms for role, atoms in roles.items()}
                load += _load(chemistry, donor_of[hydrogens], facing, distance)
        if len(constants) == 1:
            raise InputError(
                f"hbonds finds {(donor_of != NONE).sum():,} hydrogens on donors and "
                f"{np.isin(acceptors, chosen).sum():,} acceptors among the selected atoms, and no donor faces an "
                "acceptor. Check select, select_b, donors and acceptors."
            )
        listed = [atoms for name, atoms in constants.items() if name != "donor_of"]
        atoms = np.unique(np.concatenate(listed))
        rule = "H-donor-acceptor at most" if self.preset == "gromacs" else "donor-H-acceptor over"
        return system.plan(
            self._outputs(),
            constants=constants | {"atoms": atoms},
            atoms=atoms,
            y_title="Hydrogen bonds",
            attrs={
                "units": {"time": "ps"},
                "criterion": f"donor to acceptor at most {distance:g} angstrom; {rule} {angle:g} degrees",
                "occupancy": "the share of the frames that have the bond",
                "hydrogens": int((donor_of != NONE).sum()),
                "acceptors": int(np.isin(acceptors, chosen).sum()),
            },
            **self._plan_fields(system, Load(*load.tolist())),
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        return self._count(batch, Frames.of(batch))[0]

    def _events(self, frames: Frames, constants: Mapping[str, Array], most: int) -> Iterator[Array]:
        (distance, limit), is_at_donor = self._limits, self.preset == "gromacs"
        for way in (way for way in (0, 1) if f"donors {way}" in constants):
            donors, hydrogens, acceptors = (
                constants[f"{role} {way}"] for role in ("donors", "hydrogens", "acceptors")
            )
            near = frames.neighbours(float(np.nextafter(distance, np.inf)), donors, acceptors, most=most)
            if frames.xp is not np:
                events = frames.xp.empty(len(near.frames), np.int64)
                arguments = (
                    *near,
                    len(events),
                    donors,
                    hydrogens,
                    acceptors,
                    int(is_at_donor),
                    float(limit),
                    events,
                )
                frames.launch(CUDA, "mark_bonds", -(-len(events) // BLOCK_THREADS), *arguments)
                yield events
                continue
            donor, hydrogen, acceptor = donors[near.first], hydrogens[near.first], acceptors[near.second]
            if is_at_donor:
                is_bond = frames.angles(hydrogen, donor, acceptor, near.frames) <= limit
            else:
                is_bond = frames.angles(donor, hydrogen, acceptor, near.frames) > limit
            keys = hydrogen.astype(np.int64) * len(constants["donor_of"]) + acceptor
            yield (keys * len(frames) + near.frames)[is_bond & (acceptor != hydrogen)]

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        system, donor_of = System(self, source), plan.constants["donor_of"]

        def describe(keys: NDArray[np.int64]) -> Columns:
            hydrogens, acceptors = np.divmod(keys, len(donor_of))
            roles = {
                "donor": donor_of[hydrogens].astype(np.int64),
                "hydrogen": hydrogens,
                "acceptor": acceptors,
            }
            columns = dict(roles)
            for role, atoms in roles.items():
                columns |= system.names.of_atoms(atoms, role + "_{}")
            return columns

        tables = self._pair_tables(merged, len(system.frames), "occupancy", describe)
        return replace(self.finished({}, merged, self._nan_effect("occupancy")), tables=tables)


def _donor_of_each_hydrogen(
    system: System, chemistry: Chemistry, chosen: Indices, donors: Indices, guess_bonds: bool
) -> Indices:
    """An entry for every atom. A donor's hydrogens count even where the selection leaves them out."""
    bonds, residues = chemistry.bonds, system.topology.per_atom("resindices")
    around = np.union1d(chosen, bonds[np.isin(bonds, chosen).any(axis=1)])
    if residues is not None:
        around = np.union1d(around, np.flatnonzero(np.isin(residues, residues[donors])))
    nearby = system.chemistry(around)
    elements = nearby.elements(around)
    hydrogens = around[elements == "H"]
    if not len(hydrogens) or (nearby.in_polymer(donors).any() and not nearby.in_polymer(hydrogens).any()):
        lacking = "protein or nucleic acid has" if len(hydrogens) else "molecules have"
        raise InputError(
            f"hbonds needs hydrogens, and the selected {lacking} none. Give a trajectory and a --topology "
            "that include them."
        )
    loose = hydrogens[~np.isin(hydrogens, bonds)]
    if len(loose) and guess_bonds:
        bonds = np.concatenate([bonds, system.guess_bonds(loose, around[~np.isin(elements, ["H", VIRTUAL])])])
        loose = loose[~np.isin(loose, bonds)]
        _warn_of_bare_residues(system, donors[~nearby.in_polymer(donors)], hydrogens)
    if len(loose):
        remedy = ". It lies near no heavy atom" if guess_bonds else ""
        other_remedy = "" if guess_bonds else ", or tell them by distance with guess_bonds=true"
        raise InputError(
            f"hbonds needs bonds to tell each hydrogen's donor, and the input has none for {len(loose):,} of the "
            f"{len(hydrogens):,} hydrogens, such as atom {loose[0]}{remedy}. {BETTER_TOPOLOGY}{other_remedy}."
        )
    both_ways = np.concatenate([bonds, bonds[:, ::-1]])
    polar_bonds = both_ways[np.isin(both_ways[:, 0], donors) & np.isin(both_ways[:, 1], hydrogens)]
    polar_bonds = polar_bonds[~np.isin(polar_bonds[:, 0], hydrogens)]  # Rigid water has a bond from H to H.
    donor_of = np.full(system.trajectory.atom_count, NONE, np.int32)
    donor_of[polar_bonds[:, 1]] = polar_bonds[:, 0]
    return donor_of


def _warn_of_bare_residues(system: System, donors: Indices, hydrogens: Indices) -> None:
    """A PDB file often has hydrogens on its protein alone."""
    residues = system.topology.per_atom("resindices")
    bare = donors[:0] if residues is None else donors[~np.isin(residues[donors], residues[hydrogens])]
    if len(bare):
        names = ", ".join(np.unique(system.topology.labels.resnames[bare])[:6])
        system.trajectory.source.warn(
            f"hbonds: residues named {names} have no hydrogens, so they can only accept."
        )


def _load(chemistry: Chemistry, donors: Indices, acceptors: Indices, distance: float) -> Load:
    """`donors` has an entry for each hydrogen."""
    candidates = len(donors) * most_neighbours(distance, len(acceptors), _POLAR_SHARE)
    held_donors, held_acceptors = (int(chemistry.in_polymer(atoms).sum()) for atoms in (donors, acceptors))
    mobile_pairs = len(donors) * len(acceptors) - held_donors * held_acceptors
    most_pairs = mobile_pairs + held_donors * min(held_acceptors, _POLYMER_PARTNERS)
    return Load(len(donors) + len(acceptors), candidates, min(len(donors), 2 * len(acceptors)), most_pairs)
