"""Links that stand in for bonds where a topology has none, as a GRO file and most PDB files do.

A link need not be a bond. To make a molecule whole, it is enough that its two atoms stay well within half a box
of each other. Atoms that follow one another in a residue, or along a chain, do.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.sharing import key_of, shared
from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.labels import Labels, Mask
from headrace.formats.trajectories.periodic import Floats

_LONGEST_LINK_ANGSTROMS = 12.0  # from the tip of a side chain or a base back to the backbone
_LONGEST_LINK_WIDTHS = 0.4
_LARGEST_RESIDUE_ATOMS = 500
_LARGEST_RESIDUE_WIDTHS = 0.75
_TERMINAL_ATOMS = ("OXT", "OC2", "OT2", "H3T", "HO3'")


def bonds_of(universe: Any) -> NDArray[np.intp]:
    """Those of an MDAnalysis universe, as pairs of atom indices."""
    return np.reshape(universe.bonds.indices if hasattr(universe, "bonds") else [], (-1, 2)).astype(np.intp)


def unbonded(atom_count: int, bonds: NDArray[Any]) -> Mask:
    return np.asarray(np.bincount(bonds.ravel(), minlength=atom_count) == 0)


def guess_links(
    labels: Labels, bonds: NDArray[Any], positions: NDArray[Any], box: Floats
) -> NDArray[np.intp]:
    """Pairs of successive atoms that belong to one molecule, though no bonds join them.

    `positions` is one frame in Å, wrapped or not.
    """
    possible = shared(
        "possible links", lambda: (labels, key_of(bonds)), lambda: _possible_links(labels, bonds)
    )
    if not possible.any():
        return np.empty((0, 2), np.intp)
    width = periodic.widths(box).min()
    steps = np.nan_to_num(periodic.shortest(np.diff(positions, axis=0), box), nan=width)
    short = np.linalg.norm(steps, axis=1) < min(_LONGEST_LINK_ANGSTROMS, _LONGEST_LINK_WIDTHS * width)
    same_residue = labels.residues[:-1] == labels.residues[1:]
    one_molecule = labels.in_polymer | _in_compact_residue(labels, steps, short, width)
    first = np.flatnonzero(possible & short & (~same_residue | one_molecule[1:]))
    return np.column_stack([first, first + 1])


def _possible_links(labels: Labels, bonds: NDArray[Any]) -> Mask:
    """Whether each atom and the next may be of one molecule, whatever their positions."""
    molecule = periodic.molecules(labels.atom_count, bonds)
    apart = molecule[:-1] != molecule[1:]
    if not apart.any() or not labels.has_residues:
        return np.zeros(len(apart), bool)
    # Some of a polymer's atoms, as a selection leaves them, may have bonds and still fall into pieces.
    unsettled = unbonded(labels.atom_count, bonds) | labels.in_polymer
    goes_on = (labels.residues[:-1] == labels.residues[1:]) | chain_goes_on(labels)
    return np.asarray(apart & (unsettled[:-1] | unsettled[1:]) & goes_on)


def missing_bonds_warning(
    labels: Labels, bonds: NDArray[Any], links: NDArray[Any], atoms: NDArray[Any]
) -> str | None:
    """About those of `atoms` that have no bonds. `links` are the bonds and the guesses."""
    in_molecule = (labels.residue_sizes > 1) | labels.in_polymer  # an ion needs no bonds
    count = (unbonded(labels.atom_count, bonds) & in_molecule)[atoms].sum()
    unlinked = (unbonded(labels.atom_count, links) & in_molecule)[atoms].sum()
    if not count:
        return None
    if unlinked:
        outcome = f"The molecules of {unlinked} of them stay split where they cross the periodic boundary."
    else:
        outcome = (
            "Their molecules were made whole across the periodic boundary by a guess: that each residue, and "
            "each chain of amino acids or nucleotides, is one molecule."
        )
    return (
        f"No bonds are known for {count} of the {len(atoms)} atoms. {outcome} "
        "To be sure of whole molecules, give a --topology that has bonds (TPR, PSF or PRMTOP)."
    )


def _in_compact_residue(labels: Labels, steps: Floats, short: Mask, width: float) -> Mask:
    """Whether each atom's residue looks like one molecule. Some files put a whole liquid or crystal in one."""
    residues = labels.residues
    starts = np.concatenate([[True], residues[:-1] != residues[1:]])
    start_of = np.flatnonzero(starts)[starts.cumsum() - 1]
    path = np.concatenate([np.zeros((1, 3)), steps.cumsum(axis=0)])
    far = np.linalg.norm(path - path[start_of], axis=1) > _LARGEST_RESIDUE_WIDTHS * width
    far[1:] |= ~short & ~starts[1:]
    return np.asarray(~np.isin(residues, residues[far]) & (labels.residue_sizes <= _LARGEST_RESIDUE_ATOMS))


def chain_goes_on(labels: Labels) -> Mask:
    """Whether a polymer chain could run from each atom's residue to that of the next atom."""
    goes_on = labels.in_polymer[:-1] & labels.in_polymer[1:] & (labels.resids[:-1] <= labels.resids[1:])
    goes_on &= ~labels.in_residue_with(*_TERMINAL_ATOMS)[:-1]
    for chains in (labels.texts("chainIDs"), labels.texts("segids")):
        goes_on &= chains[:-1] == chains[1:]
    return np.asarray(goes_on)
