"""Radius of gyration over time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headrace.kernels import CudaSource
from headrace.outputs import Rows, Sum
from headrace.source import Source
from headrace.workload import Batch, Plan
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAnalysis, series_chart, with_split_frames
from headrace.workloads.molecular.toolkit.moments import (
    THREADS,
    launch_moments,
    moments,
    root_or_nan,
    scratch,
)
from headrace.workloads.molecular.toolkit.splits import find_splits
from headrace.workloads.molecular.toolkit.topology import Selection
from headrace.workloads.molecular.toolkit.weights import Weighting, Weights

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))


class Rg(TrajectoryAnalysis):
    """Radius of gyration of each frame.

    rg = sqrt(Σ w |x - c|² / Σ w), where c = Σ w x / Σ w.

    Result:
        A table with a row for each frame, in Å.

    Raises:
        InputError: The selection is empty, or the weights cannot be had.

    Example:
        >>> result = headrace.run(Rg(weights="mass"), "md.zarr", "out")
        >>> result.table().column_names
        ['frame', 'rg']
    """

    select: Selection = None
    """The atoms: indices or an MDAnalysis selection. By default all."""
    weights: Weights | None = None
    """`none` or `mass`. By default `mass` where those of all the selected atoms are known."""

    def plan(self, source: Source) -> Plan:
        trajectory, topology = self.open(source)
        atoms = topology.choose(self.select, "select").atoms
        weighting = Weighting(topology, atoms, self.weights)
        table = weighting.of(atoms)[:, None]
        splits = find_splits(topology, atoms)
        labels = trajectory.labels()
        return Plan(
            inputs=self._inputs(trajectory, atoms, splits=splits),
            split=("frame",),
            outputs={"rg": Rows(), "nan_frames": Sum()},
            constants={"atoms": atoms, "table": table, **splits.constants},
            context=(int(atoms[0]), trajectory.angstroms, splits),
            labels=labels,
            attrs={
                "units": {"time": "ps", "rg": "angstrom"},
                "weights": weighting.kind,
                **weighting.attrs,
                "centre": "weighted",
                "atoms": len(atoms),
            },
            chart=series_chart(labels, "rg", "Radius of gyration (Å)"),
            core_bytes_per_second=1e9,
            revision=2 if splits.mender or weighting.corrected else 1,
            **scratch(trajectory, splits, atoms),
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        pivot, angstroms, splits = batch.context
        batch = splits.mended(batch)
        with np.errstate(invalid="ignore", over="ignore"):
            first, second = moments(
                batch["positions"], batch.constants["atoms"], batch.constants["table"], pivot
            )
            rg = root_or_nan(second - np.vecdot(first[:, :, 0], first[:, :, 0])) * angstroms
        return {"rg": rg, "nan_frames": with_split_frames(np.isnan(rg).sum(keepdims=True), splits, batch)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        pivot, angstroms, splits = batch.context
        batch = splits.mended(batch)
        partials = launch_moments(batch, batch.constants["atoms"], batch.constants["table"], pivot)
        frames, segments, _ = partials.shape
        rg, nan_frames = batch.xp.empty(frames), batch.xp.zeros(1, np.int64)
        CUDA.launch(
            "gyration",
            -(-frames // THREADS),
            THREADS,
            (partials, frames, segments, angstroms, rg, nan_frames),
        )
        return {"rg": rg, "nan_frames": with_split_frames(nan_frames, splits, batch)}
