"""Contacts between residues in each frame, and the fraction of native contacts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from headrace.errors import InputError
from headrace.formats.trajectories.structures import Indices
from headrace.kernels import CudaSource
from headrace.outputs import Partial, Rows
from headrace.source import Source
from headrace.workload import Array, Batch, Columns, Finished, Plan
from headrace.workloads.molecular.results.occupancy import Load, PairAnalysis, launch_over
from headrace.workloads.molecular.toolkit.cells import most_neighbours
from headrace.workloads.molecular.toolkit.chemistry import VIRTUAL, Chemistry
from headrace.workloads.molecular.toolkit.frames import Frames
from headrace.workloads.molecular.toolkit.reference import find_reference
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Chosen

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

# Best, Hummer and Eaton (2013).
_NATIVE_SEPARATION = 4
_STEEPNESS_PER_ANGSTROM = 5.0
_STRETCH = 1.8

_HEAVY_SHARE = 0.3  # of the atoms around one, without those of its own and the next residues
_ATOM_PAIRS_PER_CONTACT = 4
_POLYMER_PARTNERS = 200  # the residues of a polymer that one of its residues meets in a long run


class Contacts(PairAnalysis):
    """Residue pairs in contact in each frame, the fraction of native contacts, and each pair's frequency.

    Two residues are in contact if any of their heavy atoms are closer than `cutoff`. q is the mean of
    1 / (1 + exp(5 (r - 1.8 r0))) over the heavy-atom pairs that are that close in the reference and more than 3
    residues apart (Best, Hummer and Eaton, 2013).

    Result:
        A table with the `count` and `q` of each frame, and `contacts.pairs` with a row for each pair that meets.

    Raises:
        InputError: The topology lacks residues or elements, or the selection leaves no pair of residues.

    Example:
        >>> result = headrace.run(Contacts(), "peptide.zarr", "out")
        >>> result.table().column_names, result.table("contacts.pairs").column_names[:2]
        (['frame', 'count', 'q'], ['residue_a', 'residue_b'])
    """

    cutoff: Annotated[float, Field(gt=0, le=100)] = 4.5
    """Atoms that are closer, in Å, are in contact."""
    min_separation: Annotated[int, Field(ge=1, le=10_000)] = 3
    """Residues of one chain count only if their places in it differ by at least this."""
    reference: int | Path = 0
    """The native structure: a frame of the trajectory, or a structure file."""
    heavy_only: bool = True
    """Whether to leave out hydrogens and virtual sites. A coarse-grained model needs false."""

    def plan(self, source: Source) -> Plan:
        system = System(self, source, self.periodic)
        groups = {"a": system.select(self.select)}
        if self.select_b is not None:
            groups["b"] = system.select(self.select_b, "select_b")
        chemistry = system.chemistry(np.concatenate(list(groups.values())))
        residues = chemistry.residues
        groups = {name: self._counted(chemistry, atoms) for name, atoms in groups.items()}
        a, b = groups["a"], groups.get("b", groups["a"])
        ranks = chemistry.ranks(max(self.min_separation, _NATIVE_SEPARATION))
        if max(ranks[a].max() - ranks[b].min(), ranks[b].max() - ranks[a].min()) < self.min_separation:
            raise InputError(
                f"No two of the selected residues are min_separation={self.min_separation} apart, so there can be "
                "no contact. Select more, or lower it."
            )
        system.check_cutoff(self.cutoff, "cutoff")
        atoms = np.union1d(a, b)
        native = self._native_contacts(system, groups, ranks)
        numbers = np.arange(residues.max() + 1)
        in_both = np.isin(numbers, residues[a]) & np.isin(numbers, residues[b])
        return system.plan(
            {**self._outputs(), "q": Rows()},
            constants=groups
            | native
            | {"atoms": atoms, "ranks": ranks, "residues": residues, "in_both": in_both},
            atoms=atoms,
            y_title="Residue pairs in contact",
            attrs={
                "units": {"time": "ps"},
                "q": "mean of 1 / (1 + exp(5 (r - 1.8 r0))) in angstrom, over the native pairs",
                "native_pairs": len(native["native_a"]),
                "frequency": "the share of the frames in which the residues are in contact",
            },
            **self._plan_fields(system, self._load(chemistry, a, b)),
        )

    def _counted(self, chemistry: Chemistry, atoms: Indices) -> Indices:
        if self.heavy_only:
            elements = chemistry.elements(atoms, ", or count every atom with heavy_only=false")
            atoms = atoms[~np.isin(elements, ["H", VIRTUAL])]
        if not len(atoms):
            raise InputError(
                "A selection of contacts holds no heavy atoms. Select some, or set heavy_only=false."
            )
        return np.sort(atoms)

    def _native_contacts(
        self, system: System, groups: Mapping[str, Indices], ranks: Indices
    ) -> dict[str, NDArray[Any]]:
        a, b = groups["a"], groups.get("b", groups["a"])
        atoms = np.union1d(a, b)
        if isinstance(self.reference, Path):
            found = find_reference(system.topology, self.reference, [Chosen(atoms, None, "select")])
            positions = np.zeros((1, len(ranks), 3))
            positions[0, atoms] = found.positions[0] * system.trajectory.angstroms
            native = Frames.of_positions(positions)
        else:
            native = system.frame(self.reference)
        if not native.finite(atoms).all():
            raise InputError(
                f"reference={self.reference} has a position that is NaN. Choose another reference."
            )
        near = native.neighbours(self.cutoff, a, groups.get("b"), apart=_NATIVE_SEPARATION, ranks=ranks)
        first, second = np.unique(np.sort([a[near.first], b[near.second]], axis=0), axis=1)
        if not len(first):
            system.trajectory.source.warn(
                f"contacts: reference={self.reference} has no contacts between residues that are more than 3 apart, "
                "so q is NaN."
            )
        return {"native_a": first, "native_b": second, "native_lengths": native.distances(first, second)[0]}

    def _load(self, chemistry: Chemistry, a: Indices, b: Indices) -> Load:
        smaller, larger = sorted((len(a), len(b)))
        candidates = smaller * most_neighbours(self.cutoff, larger, _HEAVY_SHARE) // (2 if a is b else 1) + 1
        count_a, count_b = (len(np.unique(chemistry.residues[atoms])) for atoms in (a, b))
        held_a, held_b = (
            len(np.unique(chemistry.residues[atoms[chemistry.in_polymer(atoms)]])) for atoms in (a, b)
        )
        most_pairs = count_a * count_b - held_a * held_b + held_a * min(held_b, _POLYMER_PARTNERS)
        pairs = candidates // (_ATOM_PAIRS_PER_CONTACT if (held_a, held_b) == (count_a, count_b) else 1)
        return Load(len(a) + (0 if a is b else len(b)), candidates, pairs + 1, most_pairs)

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        frames = Frames.of(batch)
        outputs, finite = self._count(batch, frames)
        q = np.concatenate([_native_fraction(some, batch.constants) for some in self._slices(batch, frames)])
        return outputs | {"q": np.where(finite, q, np.nan)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        frames = Frames.of(batch)
        (outputs, finite), q = self._count(batch, frames), batch.xp.empty(len(frames))
        native = [batch.constants[f"native_{name}"] for name in ("a", "b", "lengths")]
        shape = (_STEEPNESS_PER_ANGSTROM, _STRETCH)
        frames.launch(CUDA, "native_fraction", len(frames), finite, *native, len(native[0]), *shape, q)
        return outputs | {"q": q}

    def _events(self, frames: Frames, constants: Mapping[str, Array], most: int) -> Iterator[Array]:
        """Two residues that are both in both groups are one pair, whichever way round they are found."""
        a, b = constants["a"], constants.get("b", constants["a"])
        residues, in_both, ranks = constants["residues"], constants["in_both"], constants["ranks"]
        near = frames.neighbours(
            self.cutoff, a, constants.get("b"), apart=self.min_separation, ranks=ranks, most=most
        )
        if frames.xp is np:
            first, second = (
                residues[a[near.first]].astype(np.int64),
                residues[b[near.second]].astype(np.int64),
            )
            swaps = (first > second) & in_both[first] & in_both[second]
            keys = np.where(swaps, second * len(in_both) + first, first * len(in_both) + second)
            yield keys * len(frames) + near.frames
        else:
            events = frames.xp.empty(len(near.frames), np.int64)
            arguments = (*near, len(events), len(frames), a, b, residues, in_both, len(in_both), events)
            launch_over(CUDA, "mark_contacts", len(events), *arguments)
            yield events

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        system = System(self, source)

        def describe(keys: NDArray[np.int64]) -> Columns:
            a, b = np.divmod(keys, len(plan.constants["in_both"]))
            names = system.names.of_residues(a, "{}_a") | system.names.of_residues(b, "{}_b")
            return {"residue_a": a, "residue_b": b, **names}

        tables = self._pair_tables(merged, len(system.frames), "frequency", describe)
        return replace(self.finished({}, merged, self._nan_effect("frequency")), tables=tables)


def _native_fraction(frames: Frames, constants: Mapping[str, Array]) -> Array:
    lengths = constants["native_lengths"]
    if not len(lengths):
        return np.full(len(frames), np.nan)
    excess = frames.distances(constants["native_a"], constants["native_b"]) - _STRETCH * lengths
    # This is the logistic function, in a form that cannot overflow.
    return 0.5 - 0.5 * np.tanh(0.5 * _STEEPNESS_PER_ANGSTROM * excess).mean(axis=1)
