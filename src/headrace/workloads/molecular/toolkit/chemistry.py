"""What a topology says, or lets one tell, of some atoms: their elements, residues and chains."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.labels import Labels, Mask, Texts
from headrace.formats.trajectories.links import chain_goes_on, unbonded
from headrace.formats.trajectories.masses import ELEMENT_MASSES, Origin, describe, infer_masses
from headrace.formats.trajectories.matching import initial
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import LONGEST_PEPTIDE_BOND_ANGSTROMS, Indices
from headrace.workloads.molecular.toolkit.topology import Topology
from headrace.workloads.molecular.toolkit.weights import find_masses

NONE = -1
"""Stands for an atom or a residue that is not there."""
VIRTUAL = ""
"""The element of a site without mass, such as the fourth of TIP4P water."""
BETTER_TOPOLOGY = "Give the simulation's own --topology (TPR, PSF or PRMTOP)"

_MASS_TOLERANCE = 0.015  # in u: force fields round differently, but a united CH2 is only 0.02 above N


class Chemistry:
    """Looks at the residues from the first that holds one of `atoms` to the last, and one more on each side.

    A protein in a million atoms of water so costs what it would alone. `user` names the workload in messages.
    """

    def __init__(self, topology: Topology, atoms: Indices, user: str) -> None:
        self._topology, self._user, self._count = topology, user, topology.trajectory.atom_count
        self._stored_residues = topology.per_atom("resindices")
        self._span: NDArray[Any] = np.unique(atoms)
        if self._stored_residues is not None:
            held = self.residues[atoms]
            self._span = np.flatnonzero((self.residues >= held.min() - 1) & (self.residues <= held.max() + 1))
        self._labels = Labels(len(self._span), self._in_span)

    def _in_span(self, name: str) -> NDArray[Any] | None:
        values = self._stored_residues if name == "resindices" else self._topology.per_atom(name)
        return None if values is None else values[self._span]

    @cached_property
    def residues(self) -> Indices:
        """The residue of every atom, from 0."""
        if self._stored_residues is None:
            raise InputError(f"{self._user} needs residues, and the input has none. {BETTER_TOPOLOGY}.")
        return residue_numbers(self._stored_residues)

    def names(self, atoms: Indices) -> Texts:
        return self._labels.names[np.searchsorted(self._span, atoms)]

    def in_polymer(self, atoms: Indices) -> Mask:
        return self._labels.in_polymer[np.searchsorted(self._span, atoms)]

    def elements(self, atoms: Indices, other_remedy: str = "") -> Texts:
        """Symbols such as `C` and `Cl`: the topology's own, or else told from the names, or from the masses."""
        labels, places = self._labels, np.searchsorted(self._span, atoms)
        typical, origins = infer_masses(labels)
        given = self._in_span("masses")
        if given is not None:
            typical = np.where(given == 0, 0, typical) if given.any() else typical
            typical = typical if labels.has_names else np.where(np.isnan(typical), given, typical)
        elements = _symbols(typical[places])
        unknown = places[elements == "?"]
        if len(unknown):
            examples = f" ({describe(labels, unknown)})" if labels.has_names else ""
            raise InputError(
                f"{self._user} needs elements, and the input gives none for {len(unknown):,} of the "
                f"{len(atoms):,} selected atoms{examples}. {BETTER_TOPOLOGY} of an all-atom model{other_remedy}."
            )
        is_plain = labels.in_polymer | labels.in_water | labels.is_salt
        is_guess = (origins[places] == Origin.GUESSED_FROM_NAME) & ~is_plain[places]
        if is_guess.any():
            # A mass settles only between the readings of a name: beside heavy hydrogens, an N weighs as a C does.
            by_mass = self._elements_by_mass(atoms)
            names, name_of = np.unique(labels.names[places], return_inverse=True)
            initials = np.array([initial(name) for name in names.tolist()])[name_of]
            is_settled = is_guess & ((by_mass == elements) | (by_mass == initials))
            elements, is_guess = np.where(is_settled, by_mass, elements), is_guess & ~is_settled
        guessed = places[is_guess]
        if len(guessed):
            self._topology.trajectory.source.warn(
                f"The topology gives no elements for {len(guessed):,} atoms outside the polymer and the water "
                f"({describe(labels, guessed)}), so they are guessed from their names."
            )
        return elements

    def _elements_by_mass(self, atoms: Indices) -> Texts:
        """`?` unless the simulation's own mass is that of an element."""
        listed = self._topology.per_atom("masses")
        masses = None if listed is None else find_masses(self._topology, listed)
        if masses is None:
            return np.full(len(atoms), "?")
        return _symbols(np.where(masses.origins[atoms] == Origin.TOPOLOGY, masses.values[atoms], np.nan))

    @cached_property
    def bonds(self) -> NDArray[np.intp]:
        return self._topology.bonds

    def ranks(self, chain_gap: int) -> Indices:
        """For every atom, a number that rises by 1 from each residue to the next, and by `chain_gap` between chains."""
        ranks = np.zeros(self._count, np.int32)
        along = np.cumsum([0, *np.where(self._continues, 1, chain_gap)])
        if along[-1] > np.iinfo(np.int32).max:
            raise InputError(f"A separation of {chain_gap:,} residues is too large. Give a smaller one.")
        ranks[self._span] = along[self._labels.residues]
        return ranks

    @cached_property
    def _in_view(self) -> Indices:
        return np.unique(self.residues[self._span])

    @cached_property
    def _link_is_known(self) -> Mask:
        """For each residue in view but the last, whether its bonds and the next one's are known.

        A PDB file lists only some.
        """
        loose = unbonded(self._count, self.bonds)[self._span]
        masses = self._in_span("masses")
        loose &= True if masses is None else masses != 0
        is_bonded = np.bincount(self._labels.residues, loose) == 0
        return np.asarray(is_bonded[:-1] & is_bonded[1:])

    @cached_property
    def _continues(self) -> Mask:
        """For each residue in view but the last, whether the next is of the same chain."""
        labels, lengths = self._labels, self._peptide_lengths
        heads = np.unique(labels.residues, return_index=True)[1]
        ends = np.sort(self.residues[self.bonds], axis=1) - self._in_view[0]
        by_bonds = np.isin(np.arange(len(heads) - 1), ends[ends[:, 1] - ends[:, 0] == 1, 0])
        by_labels = chain_goes_on(labels)[np.maximum(heads[1:] - 1, 0)]
        # A gap in the numbers is a loop that the structure lacks. Any other break is the end of a chain.
        by_labels &= np.isnan(lengths) | (np.diff(labels.resids[heads]) > 1)
        return np.where(self._link_is_known, by_bonds, by_labels | (lengths < LONGEST_PEPTIDE_BOND_ANGSTROMS))

    @cached_property
    def _peptide_lengths(self) -> Floats:
        """From each residue's C to the next one's N in the first frame, where bonds are unknown. Otherwise NaN."""
        pairs = np.column_stack(
            [self.atoms_named("C")[self._in_view[:-1]], self.atoms_named("N")[self._in_view[1:]]]
        )
        lengths, wanted = np.full(len(pairs), np.nan), (pairs != NONE).all(axis=1) & ~self._link_is_known
        if wanted.any():
            lengths[wanted] = self._first_lengths(pairs[wanted])
        return lengths

    def _first_lengths(self, pairs: NDArray[Any]) -> Floats:
        trajectory = self._topology.trajectory
        first = trajectory.frames[:1]
        steps, boxes = periodic.steps_between(trajectory.read(first)[0], pairs), trajectory.boxes(first)
        if boxes is not None and periodic.is_periodic(boxes[0]):
            steps = periodic.shortest(steps, boxes[0])
        return np.asarray(np.linalg.norm(steps, axis=1))

    def atoms_named(self, *names: str) -> Indices:
        """For every residue, its first atom with one of these names. A further entry, at `NONE`, is `NONE`."""
        found = np.full(self.residues.max() + 2, NONE, np.int32)
        atoms = self._span[np.isin(self._labels.names, names)][::-1]
        found[self.residues[atoms]] = atoms
        return found

    def peptide_links(self) -> tuple[Indices, Indices]:
        """For every residue, the one before it and the one after it in its chain or ring."""
        before, after = np.full((2, self.residues.max() + 1), NONE, np.int32)
        is_broken = self._peptide_lengths >= LONGEST_PEPTIDE_BOND_ANGSTROMS
        guessed = self._in_view[:-1][self._continues & ~self._link_is_known & ~is_broken]
        before[guessed + 1], after[guessed] = guessed, guessed + 1
        both_ways = np.concatenate([self.bonds, self.bonds[:, ::-1]])
        carbons, nitrogens = self.residues[both_ways].T
        is_link = self.atoms_named("C")[carbons] == both_ways[:, 0]
        is_link &= (self.atoms_named("N")[nitrogens] == both_ways[:, 1]) & (carbons != nitrogens)
        before[nitrogens[is_link]], after[carbons[is_link]] = carbons[is_link], nitrogens[is_link]
        return before, after


def residue_numbers(stored: NDArray[Any]) -> Indices:
    return np.unique(stored, return_inverse=True)[1].astype(np.int32)


def _symbols(masses: NDArray[Any]) -> Texts:
    table = {0.0: VIRTUAL} | {mass: symbol.title() for symbol, mass in ELEMENT_MASSES.items()}
    table[ELEMENT_MASSES["D"]] = "H"
    known, symbols = np.array(list(table)), np.array(list(table.values()))
    distinct, index = np.unique(np.nan_to_num(masses, nan=-1), return_inverse=True)
    gaps = np.abs(distinct[:, None] - known)
    return np.where(gaps.min(axis=1) < _MASS_TOLERANCE, symbols[gaps.argmin(axis=1)], "?")[index]
