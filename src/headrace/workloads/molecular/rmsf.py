"""Fluctuation of each atom about its mean position."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from headrace.kernels import CudaSource, c_type
from headrace.outputs import Partial, Sum
from headrace.source import Source
from headrace.workload import Batch, Chart, Finished, Plan
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAverage, nan_frames, with_split_frames
from headrace.workloads.molecular.toolkit.moments import THREADS, blocks, root_or_nan, scratch
from headrace.workloads.molecular.toolkit.naming import ATOM_COLUMNS, Names
from headrace.workloads.molecular.toolkit.splits import Splits
from headrace.workloads.molecular.toolkit.superposition import Group, Superposition
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Selection

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
_THREAD_FRAMES = 64
_STEPS_ATOM_BYTES = 4 * 8
_FINISH_COPIES = 4


class _Context(NamedTuple):
    superposition: Superposition
    frame_count: int
    splits: Splits


class Rmsf(TrajectoryAverage):
    """Root-mean-square fluctuation of each atom about its mean position, after superposition.

    rmsf = sqrt(<|d|²> - |<d>|²) over frames, where d is the superposed atom's step from its place in the
    reference. Steps are short, so the difference loses no digits that matter.

    Result:
        A table with a row for each selected atom, in Å, with its names where the topology has them.

    Raises:
        InputError: A selection is empty, or the reference does not match the trajectory.

    Example:
        >>> result = headrace.run(Rmsf(), "md.zarr", "out")
        >>> result.table().column_names
        ['atom', 'rmsf']
    """

    later_columns: ClassVar[tuple[str, ...]] = ATOM_COLUMNS

    select: Selection = None
    """The atoms to report: indices or an MDAnalysis selection. By default all."""
    fit: Selection = None
    """The atoms to superpose. By default those of `select`."""
    reference: int | Literal["mean"] | Path = 0
    """A frame of the store, a structure file, or `mean`: the average after a fit to frame 0, in a pass of its own."""

    def plan(self, source: Source) -> Plan:
        system = System(self, source)
        trajectory, topology = system.trajectory, system.topology
        groups = [topology.choose(self.select, "select")]
        if self.fit is not None:
            groups.insert(0, topology.choose(self.fit, "fit"))
        fit = system.fit_of(groups, 0 if self.reference == "mean" else self.reference)
        fitted, chosen, splits = fit.fitted, fit.measured, fit.splits
        return Plan(
            inputs=self._inputs(trajectory, fitted.atoms, chosen.atoms, splits=splits),
            split=("frame",),
            outputs={"steps": Sum(), "nan_frames": Sum()},
            constants={
                **fit.constants,
                **splits.constants,
                "atoms": chosen.atoms,
                "places": chosen.reference - fitted.centre,
            },
            context=_Context(fit.superposition, len(trajectory.frames), splits),
            attrs={
                "units": {"rmsf": "angstrom"},
                "superposition": "least squares, unweighted; translation and rotation, no reflection",
                "about": "the mean position, with divisor n",
                "fit_atoms": len(fitted.atoms),
            },
            chart=Chart("atom", "rmsf", "Atom", "RMSF (Å)"),
            earlier=self._mean_structure() if self.reference == "mean" else None,
            partial_bytes=_STEPS_ATOM_BYTES * len(chosen.atoms),
            finish_scratch_bytes=_FINISH_COPIES * _STEPS_ATOM_BYTES * len(chosen.atoms),
            core_bytes_per_second=4e8,
            revision=fit.revision,
            **scratch(trajectory, splits, fitted.atoms, chosen.atoms),
        )

    def rests_on(self, plan: Plan, region: Mapping[str, slice]) -> Mapping[str, Any]:
        """Only `finish` uses the number of frames."""
        return super().rests_on(replace(plan, context=plan.context._replace(frame_count=0)), region)

    def _mean_structure(self) -> "MeanStructure":
        fit = self.select if self.fit is None else self.fit
        return MeanStructure(**{**dict(self), "select": fit, "fit": None, "reference": 0})

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        """`steps` has a row for each atom: the sums of d, then the sum of |d|²."""
        batch = batch.context.splits.mended(batch)
        poses = batch.context.superposition.compute(batch)
        atoms, places = batch.constants["atoms"], np.ascontiguousarray(batch.constants["places"].T)
        sums, squares = np.zeros(places.shape), np.zeros(places.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            for frames, block in blocks(batch["positions"], atoms, poses.centres):
                steps = poses.rotations[frames].transpose(0, 2, 1) @ block
                steps -= places
                steps[np.isnan(poses.rmsd[frames])] = 0
                sums += steps.sum(axis=0)
                squares += np.einsum("fxa,fxa->xa", steps, steps)
        counts = with_split_frames(poses.nan_frames, batch.context.splits, batch)
        return {"steps": np.column_stack([*sums, squares.sum(axis=0)]), "nan_frames": counts}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        batch = batch.context.splits.mended(batch)
        poses = batch.context.superposition.kernel(batch)
        positions, atoms = batch["positions"], batch.constants["atoms"]
        steps = batch.xp.zeros((len(atoms), 4))
        threads = len(atoms) * -(-len(positions) // _THREAD_FRAMES)
        selection = (atoms, len(atoms), batch.constants["places"])
        CUDA.launch(
            "sum_steps",
            -(-threads // THREADS),
            THREADS,
            (positions, *positions.shape[:2], *selection, poses.centres, poses.rotations, poses.rmsd, steps),
            REAL=c_type(positions.dtype),
            THREAD_FRAMES=_THREAD_FRAMES,
        )
        return {
            "steps": steps,
            "nan_frames": with_split_frames(poses.nan_frames, batch.context.splits, batch),
        }

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        means = merged["steps"][0] / self.frames_used(merged, plan.context.frame_count)
        rmsf = root_or_nan(means[:, 3] - np.vecdot(means[:, :3], means[:, :3]))
        atoms = plan.constants["atoms"].astype(np.int64)
        columns = {"atom": atoms, "rmsf": rmsf * plan.context.superposition.angstroms}
        return self.averaged(columns | Names(self.open(source)[1]).of_atoms(atoms), merged)


class MeanStructure(Rmsf):
    """The average of the superposed frames, as the table that a later pass fits to."""

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        used = max(1, plan.context.frame_count - nan_frames(merged))
        places = plan.constants["places"] + merged["steps"][0][:, :3] / used
        mean = Group(plan.constants["atoms"], plan.constants["fit_table"][:, 0], places)
        return Finished({"fit_table": mean.table(mean.centre)})
