"""Finding the atoms of one structure in another, by residue and atom name."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories.labels import Labels

Integers = NDArray[np.intp]
MISSING = -1

# What other programs call the atoms that the PDB names as on the right.
_USUAL_NAMES = {"HN": "H", "HT1": "H1", "HT2": "H2", "HT3": "H3", "O1P": "OP1", "O2P": "OP2"}
_USUAL_NAMES |= {"OT1": "O", "OC1": "O", "O1": "O", "OT2": "OXT", "OC2": "OXT", "O2": "OXT", "CD": "CD1"}


class Match(NamedTuple):
    """Each array has an entry for each atom that was looked for."""

    atoms: Integers
    """Its index in the other structure, or MISSING."""
    other_residue: NDArray[np.bool_]
    """Whether it was found in a residue of another name, as in a mutant."""
    by_order: NDArray[np.bool_]
    """Whether its name was not found, and it was paired in order with one of several of its element."""


def same_atoms(ours: Labels, theirs: Labels) -> bool:
    """Whether both list the same names in the same order, and no chains or residues have changed places."""
    if ours.atom_count != theirs.atom_count or (ours.names != theirs.names).any():
        return False
    if not (ours.has_residues and theirs.has_residues):
        return True
    if (ours.resnames != theirs.resnames).any():
        return False
    for first, second in ((ours.texts("chainIDs"), theirs.texts("chainIDs")), (ours.resids, theirs.resids)):
        if (first != second).any() and (np.sort(first) == np.sort(second)).all():
            return False
    return True


def match_atoms(ours: Labels, theirs: Labels, wanted: NDArray[Any], selected: NDArray[Any] | None) -> Match:
    """Find the `wanted` atoms among `theirs`. `selected` is what the same selection picks there, if known."""
    our_residues, their_residues = _Residues(ours), _Residues(theirs)
    residues = np.unique(ours.residues[wanted])
    partners = _match_residues(our_residues, their_residues, residues, selected)
    found = np.full(ours.atom_count, MISSING)
    other_residue, by_order = np.zeros((2, ours.atom_count), bool)
    is_alternate = theirs.texts("altLocs") != ""
    known: dict[Hashable, tuple[list[int], list[bool]]] = {}
    for residue, partner in zip(residues.tolist(), partners.tolist(), strict=True):
        if partner == MISSING:
            continue
        our_atoms, their_atoms = our_residues.atoms(residue), their_residues.atoms(partner)
        if is_alternate[their_atoms].any() and len(set(ours.names[our_atoms])) == len(our_atoms):
            # A crystal structure lists some atoms in several places, and a simulation starts from the first.
            their_atoms = their_atoms[np.sort(np.unique(theirs.names[their_atoms], return_index=True)[1])]
        names = (tuple(ours.names[our_atoms].tolist()), tuple(theirs.names[their_atoms].tolist()))
        if names not in known:
            known[names] = _match_names(*names)
        places, by_order[our_atoms] = known[names]
        found[our_atoms] = np.append(their_atoms, MISSING)[places]
        other_residue[our_atoms] = our_residues.names[residue] != their_residues.names[partner]
    return Match(found[wanted], other_residue[wanted], by_order[wanted])


def initial(name: str) -> str:
    """The first letter of an atom's name, which as a rule is its element."""
    return name.lstrip("0123456789")[:1].upper()


class _Residues:
    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self._order = np.argsort(labels.residues, kind="stable")
        self._starts = np.concatenate([[0], np.bincount(labels.residues).cumsum()])
        heads = self._order[self._starts[:-1]]
        self.names = labels.resnames[heads]
        numbers = list(
            zip(labels.resids[heads].tolist(), labels.texts("icodes")[heads].tolist(), strict=True)
        )
        self.keys = [
            _counted(zip(labels.texts("chainIDs")[heads].tolist(), numbers, strict=True)),
            _counted(zip(labels.texts("segids")[heads].tolist(), numbers, strict=True)),
            _counted(numbers),
        ]

    def atoms(self, residue: int) -> Integers:
        return self._order[self._starts[residue] : self._starts[residue + 1]]


def _match_residues(
    ours: _Residues, theirs: _Residues, wanted: Integers, selected: NDArray[Any] | None
) -> Integers:
    """Files number their residues in many ways. The way under which most residue names agree is taken."""
    candidates = [
        _find([our_keys[residue] for residue in wanted.tolist()], their_keys)
        for our_keys, their_keys in zip(ours.keys, theirs.keys, strict=True)
    ]
    if selected is not None:
        selected_residues = np.unique(theirs.labels.residues[selected])
        if len(selected_residues) == len(wanted):
            candidates.append(selected_residues)
    candidates.append(np.where(wanted < len(theirs.names), wanted, MISSING))
    if len(wanted) == len(theirs.names):
        candidates.append(np.arange(len(wanted)))

    def agreement(partners: Integers) -> tuple[int, int]:
        found = partners != MISSING
        return int((found & (theirs.names[partners] == ours.names[wanted])).sum()), int(found.sum())

    return max(candidates, key=agreement)


def _match_names(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[list[int], list[bool]]:
    """For each name of a residue, its place in the other, and whether order alone chose that among several."""
    if _only_renamed(ours, theirs):
        return list(range(len(ours))), [False] * len(ours)
    places = _find(_counted(ours), _counted(theirs)).tolist()
    by_order = [False] * len(ours)
    for key in (_usual_name, initial):
        left = [i for i, place in enumerate(places) if place == MISSING]
        free = sorted(set(range(len(theirs))) - set(places))
        our_keys, their_keys = [key(ours[i]) for i in left], [key(theirs[i]) for i in free]
        our_counts, their_counts = Counter(our_keys), Counter(their_keys)
        partners = _find(_counted(our_keys), _counted(their_keys))
        for i, shared, partner in zip(left, our_keys, partners, strict=True):
            if our_counts[shared] == their_counts[shared]:
                places[i] = free[partner]
                # Hydrogens go by many names. Any other atom under a new name may be another atom.
                by_order[i] = our_counts[shared] > 1 or (key is initial and shared != "H")
    return places, by_order


def _only_renamed(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    """Whether the atoms stand in the same order under another convention, as HB1, HB2 for HB2, HB3."""
    if set(ours) == set(theirs) or list(map(initial, ours)) != list(map(initial, theirs)):
        return False
    shared = set(ours) & set(theirs)
    renamed = [(first, second) for first, second in zip(ours, theirs, strict=True) if first != second]
    return all(
        initial(first) == "H" or (len(ours) > 1 and not shared & {first, second}) for first, second in renamed
    )


def _usual_name(name: str) -> str:
    name = re.sub(r"^(\d)(.+)", r"\2\1", name.upper().replace("*", "'"))  # 1HB is HB1
    return _USUAL_NAMES.get(name, name)


def _counted(keys: Iterable[Hashable]) -> list[Hashable]:
    """Each key with the number of times that it came before, so that repeated keys pair up in order."""
    seen: Counter[Hashable] = Counter()
    counted: list[Hashable] = []
    for key in keys:
        counted.append((key, seen[key]))
        seen[key] += 1
    return counted


def _find(keys: list[Hashable], among: list[Hashable]) -> Integers:
    places = {key: place for place, key in enumerate(among)}
    return np.array([places.get(key, MISSING) for key in keys], np.intp)
