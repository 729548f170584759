"""A trajectory and its topology, as a workload sees them while it plans."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.trajectories.labels import Texts
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.outputs import Output, Rows
from headrace.source import Source
from headrace.workload import Plan
from headrace.workloads.molecular.toolkit.analysis import TrajectoryWorkload, series_chart
from headrace.workloads.molecular.toolkit.cells import Space
from headrace.workloads.molecular.toolkit.chemistry import Chemistry
from headrace.workloads.molecular.toolkit.frames import (
    BOXES,
    Frames,
    Setting,
    space_around,
    space_of,
    usable_boxes,
)
from headrace.workloads.molecular.toolkit.naming import Names
from headrace.workloads.molecular.toolkit.reference import find_reference, frame_number
from headrace.workloads.molecular.toolkit.splits import Splits, find_splits
from headrace.workloads.molecular.toolkit.superposition import Group, Superposition
from headrace.workloads.molecular.toolkit.topology import Chosen, Selection
from headrace.workloads.molecular.toolkit.weights import Weighting, Weights

_USUAL_SCRATCH = 12.0  # float64 positions are twice the stored ones, and array code makes a few copies
_FLATTEST_BOX = 1000
_LONGEST_BOND_TO_HYDROGEN_ANGSTROMS = 1.6  # S-H is 1.34
_NARROWEST_BOX_ANGSTROMS = 2.0  # Some programs write a cube of 1 Å where there is no box.


@dataclass(frozen=True, eq=False)
class Fit:
    """How frames are laid on a reference. `System.fit` makes one, for `System.plan`."""

    fitted: Group
    measured: Group
    superposition: Superposition
    constants: Mapping[str, NDArray[Any]]
    splits: Splits
    attrs: Mapping[str, Any]
    """What a result must say of its weights."""
    revision: int
    """2 where version 0.1.0 would have fitted otherwise. See `Plan.revision`."""

    @property
    def reference(self) -> Floats:
        """The reference's positions of the measured atoms, in Å, with the centre of the fitted atoms at the origin."""
        return (self.measured.reference - self.fitted.centre) * self.superposition.angstroms


class System:
    """The frames and atoms that a workload was asked for. Make one in `plan`, or in `finish` for names.

    Args:
        workload: Its `start`, `stop`, `step`, `topology` and `variable` say what is meant.
        source: The job's input.
        periodic: Whether distances are minimum-image where there is a box.

    Raises:
        InputError: The input is no trajectory, or the topology is of other atoms.

    Example:
        >>> from headrace.molecular import Frames, TrajectoryWorkload
        >>> class EndToEnd(TrajectoryWorkload):
        ...     def plan(self, source):
        ...         system = System(self, source)
        ...         return system.plan({"length": Rows()}, constants={"atoms": system.select(None)})
        ...
        ...     def compute(self, batch):
        ...         atoms = batch.constants["atoms"]
        ...         return {"length": Frames.of(batch).distances(atoms[:1], atoms[-1:])[:, 0]}
        >>> headrace.run(EndToEnd(step=2), "md.zarr", "out").table()["frame"].to_pylist()
        [0, 2, 4, 6, 8]
    """

    def __init__(self, workload: TrajectoryWorkload, source: Source, periodic: bool = True) -> None:
        self._name, self._periodic = workload.name, periodic
        self.trajectory, self.topology = workload.open(source)
        self.names = Names(self.topology)
        """`names.of_atoms(atoms)` and `names.of_residues(residues)` give the columns that name them."""

    @property
    def frames(self) -> range:
        """The numbers of the frames that are analysed."""
        return self.trajectory.frames

    def select(self, selection: Selection, parameter: str = "select") -> Indices:
        """The atoms of an MDAnalysis selection or a list of indices, or all for None. Errors name `parameter`."""
        return self.topology.select(selection, parameter)

    def masses(self, atoms: Indices) -> Floats:
        """Each atom's share of these atoms' mass."""
        return Weighting(self.topology, atoms, "mass").of(atoms)

    def elements(self, atoms: Indices) -> Texts:
        """Symbols such as `C` and `Cl`, and an empty text for a virtual site."""
        return self.chemistry(atoms).elements(atoms)

    def residues(self, atoms: Indices) -> Indices:
        """The index of each atom's residue, from 0."""
        return self.chemistry(atoms).residues[atoms]

    def chemistry(self, atoms: Indices) -> Chemistry:
        return Chemistry(self.topology, atoms, self._name)

    def warn_of_ions(self, selection: Selection, atoms: Indices) -> None:
        """`name CA` also selects calcium, which drifts and would swamp the protein's motion."""
        if selection != "name CA" or self.topology.per_atom("resindices") is None:
            return
        in_polymer = self.chemistry(atoms).in_polymer(atoms)
        if in_polymer.any() and not in_polymer.all():
            self.trajectory.source.warn(
                f"{self._name}: {(~in_polymer).sum():,} of the atoms named CA are in no amino acid, such as atom "
                f"{atoms[~in_polymer][0]}. If they are calcium, select 'protein and name CA'."
            )

    def check_cutoff(self, angstroms: float, parameter: str) -> None:
        """Refuse a distance that the box is too narrow for, and warn of one that looks like nanometres."""
        self.space.check_cutoff(angstroms, parameter)
        self.warn_of_nanometres(angstroms, parameter)

    def warn_of_nanometres(self, angstroms: float, parameter: str, least_usual: float = 1.0) -> None:
        """GROMACS and mdtraj take nanometres, and such a number would quietly find nothing here."""
        if 0 < angstroms < least_usual:
            self.trajectory.source.warn(
                f"{self._name}: {parameter}={angstroms:g} is in Å, like every length. If you meant {angstroms:g} nm, "
                f"give {10 * angstroms:g}."
            )

    def guess_bonds(self, hydrogens: Indices, heavy_atoms: Indices) -> Indices:
        """Rows of a hydrogen and the nearest heavy atom in the first frame, where that is as near as a bond."""
        frame = self.frame(self.frames[0])
        near = frame.neighbours(_LONGEST_BOND_TO_HYDROGEN_ANGSTROMS, hydrogens, heavy_atoms)
        pairs = np.column_stack([hydrogens[near.first], heavy_atoms[near.second]])
        pairs = pairs[np.argsort(frame.distances(pairs[:, 0], pairs[:, 1], near.frames), kind="stable")]
        return np.asarray(pairs[np.unique(pairs[:, 0], return_index=True)[1]])

    def frame(self, number: int = 0) -> Frames:
        """One frame of the trajectory, whatever `start` is, on the host."""
        first = frame_number(self.trajectory, number)
        one = range(first, first + 1)
        return Frames.of_positions(
            self.trajectory.read(one), self.trajectory.boxes(one) if self._periodic else None
        )

    def fit(
        self,
        selection: Selection,
        reference: int | Path = 0,
        *,
        measure: Selection = None,
        weights: Weights = "none",
    ) -> Fit:
        """Prepare to lay each frame on a reference, by least squares and without reflection.

        Args:
            selection: The atoms to superpose.
            reference: A frame of the trajectory, or a structure file.
            measure: The atoms that `Frames.rmsd` compares. By default those of `selection`.
            weights: `none` or `mass`.

        Returns:
            What `plan` takes as `fit`. The molecules of both groups are then kept whole.

        Raises:
            InputError: A selection is empty, or the reference does not match the trajectory.
        """
        chosen = [Chosen(self.select(selection, "fit"), selection, "fit")]
        if measure is not None:
            chosen.append(Chosen(self.select(measure, "measure"), measure, "measure"))
        return self.fit_of(chosen, reference, weights)

    def fit_of(self, chosen: list[Chosen], reference: int | Path, weights: Weights = "none") -> Fit:
        """As `fit`, for the atoms to superpose and then perhaps those to measure."""
        weighting = Weighting(self.topology, np.concatenate([each.atoms for each in chosen]), weights)
        places, splits, corrected = find_reference(self.topology, reference, chosen)
        fitted, measured = (Group(chosen[i].atoms, weighting.of(chosen[i].atoms), places[i]) for i in (0, -1))
        superposition, constants = Superposition.prepare(fitted, measured, self.trajectory.angstroms)
        revision = 2 if splits.mender or corrected or weighting.corrected else 1
        return Fit(fitted, measured, superposition, constants, splits, weighting.attrs, revision)

    def plan(
        self,
        outputs: Mapping[str, Output],
        *,
        constants: Mapping[str, NDArray[Any]] | None = None,
        context: Any = None,
        atoms: Indices | None = None,
        whole: Indices | None = None,
        fit: Fit | None = None,
        frame_scratch_bytes: float | None = None,
        y_title: str | None = None,
        **fields: Any,
    ) -> Plan:
        """Make a plan over the frames, whose batches `Frames.of` takes.

        Its table begins with `frame` and `time`, and the report draws its first `Rows` output.

        Args:
            outputs: As for `Plan`.
            constants: As for `Plan`.
            context: Reaches `compute` as `Frames.of(batch).context`, and `finish` as `plan.context.context`.
            atoms: The only atoms that are looked at, so that files need not be decoded further. By default all.
            whole: Atoms whose molecules must not be split across the boundary, as for a centre.
            fit: From `System.fit`, for `Frames.superposed` and `Frames.rmsd`.
            frame_scratch_bytes: The temporaries of `compute` for one frame, for the memory budget. By default
                12 times the frame.
            y_title: Of the report's chart.
            **fields: Any other fields of `Plan`.

        Returns:
            The plan.

        Raises:
            InputError: The trajectory's boxes or times do not fit its frames.
        """
        trajectory, splits = self.trajectory, fit.splits if fit else Splits()
        if whole is not None:
            if fit:
                raise InputError(
                    "A plan takes `fit` or `whole`. Give the further atoms to the fit as `measure`."
                )
            splits = find_splits(self.topology, whole)
        positions = trajectory.input
        if atoms is not None and not splits.looks_at_other_atoms:
            positions = replace(positions, used={"atom": atoms})
        given: dict[str, Any] = {"compute_scratch": _USUAL_SCRATCH}
        if frame_scratch_bytes is not None:
            given["compute_scratch"] = frame_scratch_bytes / trajectory.frame_bytes
        columns = [name for name, output in outputs.items() if isinstance(output, Rows) and not output.shape]
        if any(isinstance(output, Rows) for output in outputs.values()):
            given["labels"] = trajectory.labels()
        if columns:
            given["chart"] = series_chart(given["labels"], columns[0], y_title or columns[0])
        given |= fields
        given["compute_scratch"] += 1 if splits.mender else 0
        given["fixed_scratch_bytes"] = given.get("fixed_scratch_bytes", 0) + splits.scratch_bytes
        if BOXES in (constants or {}):
            raise InputError(f"The constant {BOXES!r} holds the frames' own boxes. Give yours another name.")
        boxes = {} if self._boxes is None else {BOXES: self._boxes}
        return Plan(
            inputs={"positions": positions},
            split=("frame",),
            outputs=outputs,
            constants={**boxes, **splits.constants, **(fit.constants if fit else {}), **(constants or {})},
            context=Setting(
                trajectory.angstroms, self.space, splits, fit.superposition if fit else None, context
            ),
            **given,
        )

    @cached_property
    def _boxes(self) -> Floats | None:
        boxes = self.trajectory.boxes(self.frames) if self._periodic else None
        return None if boxes is None else usable_boxes(boxes)

    @cached_property
    def space(self) -> Space:
        space = None if self._boxes is None else space_of(self._boxes)
        if space is None or self._boxes is None:
            return space_around(self.trajectory.read(self.frames[:1])[0])
        longest = float(np.abs(self._boxes).max())
        if space.widths.min() < max(longest / _FLATTEST_BOX, _NARROWEST_BOX_ANGSTROMS):
            raise InputError(
                f"The box is {longest:g} Å long but only {space.widths.min():g} Å wide, which is too narrow for "
                "periodic distances. Ignore it with periodic=false."
            )
        return space
