"""RMSD over time. Its kernels, which RMSF shares, are moments.cu and superposition.cu."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.outputs import Rows, Sum
from headrace.source import Source
from headrace.workload import Batch, Plan
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAnalysis, series_chart, with_split_frames
from headrace.workloads.molecular.toolkit.moments import scratch
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Selection
from headrace.workloads.molecular.toolkit.weights import Weights


class Rmsd(TrajectoryAnalysis):
    """Root-mean-square deviation of each frame from a reference, after superposition.

    rmsd = sqrt(Σ w |R (x - c) - (y - c')|² / Σ w) over the `measure` atoms, where the rotation R and the
    centres c and c' minimise the same sum over the `fit` atoms.

    Result:
        A table with a row for each frame, in Å.

    Raises:
        InputError: A selection is empty, or the reference does not match the trajectory.

    Example:
        >>> result = headrace.run(Rmsd(reference=0), "md.zarr", "out")
        >>> result.table().column_names
        ['frame', 'rmsd']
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
        system = System(self, source)
        trajectory, topology = system.trajectory, system.topology
        chosen = [topology.choose(self.fit, "fit")]
        if self.measure is not None:
            chosen.append(topology.choose(self.measure, "measure"))
        fit, labels = system.fit_of(chosen, self.reference, self.weights), trajectory.labels()
        fitted, measured, splits = fit.fitted.atoms, fit.measured.atoms, fit.splits
        return Plan(
            inputs=self._inputs(trajectory, fitted, measured, splits=splits),
            split=("frame",),
            outputs={"rmsd": Rows(), "nan_frames": Sum()},
            constants={**fit.constants, **splits.constants},
            context=(fit.superposition, splits),
            labels=labels,
            attrs={
                "units": {"time": "ps", "rmsd": "angstrom"},
                "superposition": "least squares; translation and rotation, no reflection",
                "fit_atoms": len(fitted),
                "measure_atoms": len(measured),
                **fit.attrs,
            },
            chart=series_chart(labels, "rmsd", "RMSD (Å)"),
            core_bytes_per_second=1e9,
            revision=fit.revision,
            **scratch(trajectory, splits, fitted, measured),
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        superposition, splits = batch.context
        poses = superposition.compute(splits.mended(batch))
        return {"rmsd": poses.rmsd, "nan_frames": with_split_frames(poses.nan_frames, splits, batch)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        superposition, splits = batch.context
        poses = superposition.kernel(splits.mended(batch))
        return {"rmsd": poses.rmsd, "nan_frames": with_split_frames(poses.nan_frames, splits, batch)}
