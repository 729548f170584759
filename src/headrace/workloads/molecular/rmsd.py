"""RMSD over time. Its kernels, which RMSF shares, are moments.cu and superposition.cu."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.outputs import Rows, Sum
from headrace.source import Source
from headrace.workload import Batch, Plan
from headrace.workloads.molecular.analysis import TrajectoryAnalysis, series_chart
from headrace.workloads.molecular.moments import scratch
from headrace.workloads.molecular.reference import Reference
from headrace.workloads.molecular.superposition import Group, Superposition
from headrace.workloads.molecular.topology import Selection, Weights


class Rmsd(TrajectoryAnalysis):
    """Root-mean-square deviation of each frame from a reference, after superposition.

    rmsd = sqrt(Σ w |R (x - c) - (y - c')|² / Σ w) over the `measure` atoms, where the rotation R and the
    centres c and c' minimise the same sum over the `fit` atoms.
    """

    reference: int | Path = 0
    """A frame of the store, or a structure file."""
    fit: Selection = None
    """The atoms to superpose: indices or an MDAnalysis selection. By default all."""
    measure: Selection = None
    """The atoms to compare. By default those of `fit`."""
    weights: Weights = "none"
    """`none` or `mass`, for both the fit and the measure."""

    def plan(self, source: Source) -> Plan:
        trajectory, topology = self.open(source)
        reference = Reference(trajectory, self.reference)

        def group(selection: Selection, parameter: str) -> Group:
            atoms = topology.select(selection, parameter)
            return Group(
                atoms, topology.weights(atoms, self.weights), reference.positions(atoms, selection, parameter)
            )

        fit = group(self.fit, "fit")
        measure = fit if self.measure is None else group(self.measure, "measure")
        topology.warn_if_split(fit.atoms, measure.atoms)
        superposition, constants = Superposition.prepare(fit, measure, trajectory.angstroms)
        labels = trajectory.labels()
        return Plan(
            inputs={"positions": trajectory.input},
            split=("frame",),
            outputs={"rmsd": Rows(), "nan_frames": Sum()},
            constants=constants,
            context=superposition,
            labels=labels,
            attrs={
                "units": {"time": "ps", "rmsd": "angstrom"},
                "superposition": "least squares; translation and rotation, no reflection",
                "fit_atoms": len(fit.atoms),
                "measure_atoms": len(measure.atoms),
            },
            chart=series_chart(labels, "rmsd", "RMSD (Å)"),
            core_bytes_per_second=1e9,
            **scratch(trajectory, fit.atoms, measure.atoms),
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        poses = batch.context.compute(batch)
        return {"rmsd": poses.rmsd, "nan_frames": poses.nan_frames}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        poses = batch.context.kernel(batch)
        return {"rmsd": poses.rmsd, "nan_frames": poses.nan_frames}
