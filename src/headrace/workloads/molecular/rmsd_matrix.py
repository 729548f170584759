"""The RMSD of every frame from every other."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from headrace.outputs import Partial, Tiles
from headrace.source import Coordinate, Source
from headrace.workload import Batch, Finished, Plan, Room
from headrace.workloads.molecular.pairwise.rmsd import PairwiseAnalysis, compare_on_cpu, compare_on_gpu
from headrace.workloads.molecular.toolkit.system import System

_DIMS = ("frame", "other_frame")


class RmsdMatrix(PairwiseAnalysis):
    """RMSD between every two frames, after superposing each pair.

    Result:
        The float32 array `rmsd`, frames by frames, in Å.

    Raises:
        InputError: Fewer than three atoms are selected, or the matrix would not fit on the disk.

    Example:
        >>> dict(headrace.run(RmsdMatrix(select="all"), "md.zarr", "out").dataset()["rmsd"].sizes)
        {'frame': 9, 'other_frame': 9}
    """

    name: ClassVar[str] = "rmsd_matrix"

    def plan(self, source: Source) -> Plan:
        system = System(self, source, periodic=False)
        frames, labels = system.frames, system.trajectory.labels()
        coordinates = {
            dim: Coordinate((dim,), np.arange(frames.start, frames.stop, frames.step)) for dim in _DIMS
        }
        if "time" in labels:
            coordinates["time"] = Coordinate(_DIMS[:1], np.asarray(labels["time"]), {"units": "ps"})
        matrix = Tiles(_DIMS, np.float32, {_DIMS[1]: len(frames)}, {"units": "angstrom"}, codec="lz4")
        attrs = {"superposition": "of each pair; least squares, unweighted; no reflection"}
        return self._plan(system, {"rmsd": matrix}, _room, coordinates=coordinates, attrs=attrs)

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        rmsd = np.empty((len(batch["positions"]), len(batch.constants["squares"])), np.float32)
        for rows, columns, block in compare_on_cpu(batch):
            rmsd[rows, columns] = block
        return {"rmsd": rmsd, "nan_frames": self._nan_frames(batch)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        rmsd = batch.xp.empty((len(batch["positions"]), len(batch.constants["squares"])), np.float32)
        compare_on_gpu(batch, rmsd)
        return {"rmsd": rmsd, "nan_frames": self._nan_frames(batch)}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        return self.finished({}, merged, "Their rows and columns are NaN.")


def _room(frames: int) -> Room:
    return Room(0, 0, 4 * frames**2)
