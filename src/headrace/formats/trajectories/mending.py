"""Undoing the periodic boundary in a frame: each molecule is made whole, then the solutes are brought together."""

import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.sharing import key_of, shared
from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.complexes import MOST_MOLECULES, Complex, find_solutes, form_a_cluster
from headrace.formats.trajectories.labels import Labels
from headrace.formats.trajectories.links import guess_links
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.unwrapping import Unwrapper

_AFFECTED = "RMSD, Rg and RMSF"
_NONE, _ZERO, _NO_OFFSETS = np.zeros(0, np.int32), np.zeros(1, np.int32), np.zeros((0, 3))


class Mended(NamedTuple):
    """What happened to a frame."""

    moved: bool
    doubtful_bonds: bool
    ambiguous_images: bool


class Tables(NamedTuple):
    """All that mending a frame takes, as plain arrays for compiled code. Indices are int32."""

    molecule: NDArray[Any]
    """For each atom, the first atom of its molecule."""
    atoms: NDArray[Any]
    """The bonded atoms, depth first. The next three have an entry for each of these rows."""
    parents: NDArray[Any]
    sizes: NDArray[Any]
    """The rows from this one on that hang from its bond."""
    cuts: NDArray[Any]
    """The box vectors by which the bond is meant to cross, as three fields of 21 bits. Empty if none is."""
    rings: NDArray[Any]
    """The pairs of atoms whose bonds the trees leave out."""
    members: NDArray[Any] = _NONE
    """The atoms of the complex, by molecule, the largest first. Empty if there is no complex."""
    member_starts: NDArray[Any] = _ZERO
    landmarks: NDArray[Any] = _NONE
    landmark_starts: NDArray[Any] = _ZERO
    owners: NDArray[Any] = _NONE
    """The molecule of the complex that each landmark belongs to."""
    large_count: NDArray[Any] = _ZERO
    fixed_offsets: NDArray[Any] = _NO_OFFSETS
    """Where the arrangement is fixed: from the first molecule's centre to that of each, in box vectors."""

    @property
    def reach(self) -> int:
        """How many of a frame's first atoms mending looks at."""
        return int(max(self.atoms.max(initial=-1), self.members.max(initial=-1))) + 1

    def restricted(self, wanted: NDArray[Any]) -> "Tables":
        """Those that give these atoms the same positions, and leave alone whatever else they can."""
        if len(wanted) == len(self.molecule):
            return self
        is_wanted = np.zeros(len(self.molecule), bool)
        is_wanted[self.molecule[wanted]] = True
        tables = Tables(self.molecule, self.atoms, self.parents, self.sizes, self.cuts, self.rings)
        if is_wanted[self.molecule[self.members]].any():
            is_wanted[self.molecule[self.members]], tables = True, self
        rows = is_wanted[self.molecule[self.atoms]]
        return tables._replace(
            atoms=self.atoms[rows],
            parents=self.parents[rows],
            sizes=self.sizes[rows],
            cuts=self.cuts[rows] if len(self.cuts) else self.cuts,
            rings=self.rings[is_wanted[self.molecule[self.rings[:, 0]]]],
        )


class Mender:
    """Mends any frame of one system, each on its own.

    One frame with a box, `first`, in Å, settles what the topology leaves open: the links that stand in for
    missing bonds, whether many small molecules form a cluster, and the shape of what has no whole form.
    Only the solutes, and the molecules that hold a `wanted` atom, are mended.
    """

    def __init__(
        self, labels: Labels, bonds: NDArray[Any], wanted: NDArray[Any], first: NDArray[Any], box: Floats
    ) -> None:
        self._wanted, self._first, self._box = wanted, first.copy(), box
        self.guessed_links = guess_links(labels, bonds, first, box)
        self.links = np.concatenate([bonds, self.guessed_links])
        self.molecule = periodic.molecules(labels.atom_count, self.links)
        molecule = self.molecule
        self._solutes = shared(
            "solutes", lambda: (labels, key_of(molecule)), lambda: find_solutes(labels, molecule)
        )

    def mend(self, positions: NDArray[Any], box: Floats) -> Mended:
        """Change a frame in place."""
        unwrapped = self._molecules.unwrapper.mend(positions, box)
        gathered, ambiguous = self.complex.gather(positions, box) if self.complex else (False, False)
        return Mended(unwrapped.moved or gathered, unwrapped.doubtful, ambiguous)

    def tables(self) -> Tables:
        """For mending many frames in compiled code, which does to the wanted atoms what `mend` does."""
        parts = self._molecules.unwrapper.tables() | (self.complex.tables() if self.complex else {})
        return Tables(self.molecule.astype(np.int32), **parts).restricted(self._wanted)

    def make_whole(self, positions: NDArray[Any], box: Floats) -> NDArray[Any]:
        """A copy of a frame in which each molecule is whole, but none has been brought to another."""
        whole = positions.copy()
        if len(periodic.crossings(periodic.steps_between(whole, self.links), box).rows):
            self._molecules.unwrapper.mend(whole, box)  # its tables take long to make, so only where needed
        return whole

    @cached_property
    def wanted_solutes(self) -> NDArray[np.intp]:
        """The molecules that hold a wanted atom and may belong to the complex."""
        return np.intersect1d(np.concatenate(self._solutes), self.molecule[self._wanted])

    @property
    def complex(self) -> Complex | None:
        return self._gathering.complex

    def bond_warnings(self) -> list[str]:
        """About wanted atoms whose molecule has no whole form."""
        endless = self._molecules.endless_atoms
        endless = np.intersect1d(endless, self._wanted) if len(endless) else endless
        if not len(endless):
            return []
        return [
            f"{len(endless)} atoms belong to molecules that are bonded to their own periodic image, as a sheet or "
            "a crystal is, and cannot be made whole. They are cut where the first frame has the boundary, so "
            f"their {_AFFECTED} depend on that cut."
        ]

    def complex_warnings(self) -> list[str]:
        """About wanted molecules that have no one right place beside the others."""
        if self._gathering.warning is None or len(self.wanted_solutes) < 2:
            return []
        return [self._gathering.warning]

    @cached_property
    def _molecules(self) -> "_Molecules":
        wanted = np.concatenate([self._wanted, *self._solutes])
        count, links = len(self.molecule), self.links
        trees = shared(
            "trees", lambda: (count, key_of(links, wanted)), lambda: Unwrapper(count, links, wanted)
        )
        unwrapper = copy.copy(trees)  # Where molecules are cut is this trajectory's own.
        return _Molecules(unwrapper, unwrapper.cut_endless_molecules(self._first, self._box))

    @cached_property
    def _gathering(self) -> "_Gathering":
        members, many = self._solutes
        if len(members) > MOST_MOLECULES:
            return _Gathering(
                None,
                f"The system has {len(members)} solute molecules, and at most {MOST_MOLECULES} are kept together. "
                f"They may lie in different periodic images, which inflates {_AFFECTED} over several of them.",
            )
        if len(members) + len(many) < 2:
            return _Gathering(None, None)
        whole = self.make_whole(self._first, self._box)
        if len(members) + len(many) <= MOST_MOLECULES and form_a_cluster(
            self.molecule, many, whole, self._box
        ):
            members = np.concatenate([members, many])
        if len(members) < 2 or np.isin(self.molecule, members).sum() == len(members):
            return _Gathering(None, None)
        solutes = Complex(self.molecule, members)
        if solutes.has_one_best_arrangement(whole, self._box):
            return _Gathering(solutes, None)
        solutes.fix_arrangement(whole, self._box)
        return _Gathering(
            solutes,
            "The solute molecules touch in more than one periodic image, as in a crystal or a tight box, so it "
            f"is not clear which images belong together. {_AFFECTED} over several of them rest on the first "
            "frame's choice: check that it shows the complex that you mean.",
        )


class _Molecules(NamedTuple):
    unwrapper: Unwrapper
    endless_atoms: NDArray[np.intp]


class _Gathering(NamedTuple):
    complex: Complex | None
    warning: str | None


class _Frames:
    """How many frames have one problem, and which is the first."""

    def __init__(self) -> None:
        self.count = self._first = 0

    def add(self, first: int, count: int = 1) -> None:
        self._first = min(first, self._first) if self.count else first
        self.count += count

    def __str__(self) -> str:
        return f"frame {self._first}" + (f" and {self.count - 1} more" if self.count > 1 else "")


class Tally:
    """Counts what happened to the frames of a trajectory, and says what went wrong."""

    def __init__(self) -> None:
        self.doubtful, self.ambiguous = _Frames(), _Frames()

    def add(self, frame: int, mended: Mended) -> None:
        if mended.doubtful_bonds:
            self.doubtful.add(frame)
        if mended.ambiguous_images:
            self.ambiguous.add(frame)

    def warnings(self) -> list[str]:
        warnings = []
        if self.doubtful.count:
            warnings.append(
                f"Molecules could not be made whole across the periodic boundary in {self.doubtful}: "
                f"a bond stays longer than half the box, so {_AFFECTED} may be wrong there. Check that the "
                "topology has the trajectory's atoms in the same order, and that the box is right."
            )
        if self.ambiguous.count:
            warnings.append(
                f"The solute molecules touch in more than one periodic image in {self.ambiguous}. The "
                f"nearest was taken, so {_AFFECTED} over several of them may leap there. The box may be too small."
            )
        return warnings
