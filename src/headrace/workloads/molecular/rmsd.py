"""RMSD over time. Its kernels, which RMSF shares, are moments.cu and superposition.cu."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headrace.outputs import Rows, Sum
from headrace.source import Source
from headrace.workload import Batch, Plan
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAnalysis, series_chart, with_split_frames
from headrace.workloads.molecular.toolkit.moments import scratch
from headrace.workloads.molecular.toolkit.reference import find_reference
from headrace.workloads.molecular.toolkit.superposition import Group, Superposition
from headrace.workloads.molecular.toolkit.topology import Selection
from headrace.workloads.molecular.toolkit.weights import Weighting, Weights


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
        trajectory, topology = self.open(source)
        chosen = [topology.choose(self.fit, "fit")]
        if self.measure is not None:
            chosen.append(topology.choose(self.measure, "measure"))
        weighting = Weighting(topology, np.concatenate([each.atoms for each in chosen]), self.weights)
        places, splits, corrected = find_reference(topology, self.reference, chosen)
        fit = Group(chosen[0].atoms, weighting.of(chosen[0].atoms), places[0])
        measure = Group(chosen[-1].atoms, weighting.of(chosen[-1].atoms), places[-1])
        superposition, constants = Superposition.prepare(fit, measure, trajectory.angstroms)
        labels = trajectory.labels()
        return Plan(
            inputs=self._inputs(trajectory, fit.atoms, measure.atoms, splits=splits),
            split=("frame",),
            outputs={"rmsd": Rows(), "nan_frames": Sum()},
            constants=constants | splits.constants,
            context=(superposition, splits),
            labels=labels,
            attrs={
                "units": {"time": "ps", "rmsd": "angstrom"},
                "superposition": "least squares; translation and rotation, no reflection",
                "fit_atoms": len(fit.atoms),
                "measure_atoms": len(measure.atoms),
                **weighting.attrs,
            },
            chart=series_chart(labels, "rmsd", "RMSD (Å)"),
            core_bytes_per_second=1e9,
            revision=2 if splits.mender or corrected or weighting.corrected else 1,
            **scratch(trajectory, splits, fit.atoms, measure.atoms),
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        superposition, splits = batch.context
        poses = superposition.compute(splits.mended(batch))
        return {"rmsd": poses.rmsd, "nan_frames": with_split_frames(poses.nan_frames, splits, batch)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        superposition, splits = batch.context
        poses = superposition.kernel(splits.mended(batch))
        return {"rmsd": poses.rmsd, "nan_frames": with_split_frames(poses.nan_frames, splits, batch)}
