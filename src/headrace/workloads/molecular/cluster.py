"""Clusters of similar frames, by the GROMOS method (Daura et al., 1999)."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from headrace.outputs import Partial
from headrace.source import Source
from headrace.workload import Batch, Finished, Plan, Room
from headrace.workloads.molecular.pairwise.rmsd import PairwiseAnalysis, compare_on_cpu, compare_on_gpu
from headrace.workloads.molecular.pairwise.rmsd_cpu import NO_CLUSTER, gromos_clusters
from headrace.workloads.molecular.results.kept import frame_by_frame, kept_bytes, keyed_by_frame
from headrace.workloads.molecular.results.room import DISK_COPIES
from headrace.workloads.molecular.toolkit.analysis import series_chart
from headrace.workloads.molecular.toolkit.system import System

_FINISH_FRAME_BYTES = 64


class Cluster(PairwiseAnalysis):
    """GROMOS clusters of the frames, by their RMSD after superposing each pair.

    The frame with most neighbours under the cutoff, the earliest on a tie, takes them as a cluster. That repeats
    among the frames that are left. Only one bit is kept of each pair.

    Result:
        A table with each frame's `cluster`, from 0 as they were formed, and `is_center`. `cluster.sizes` has each
        cluster's `center` frame, `size` and `share` of the frames.

    Raises:
        InputError: Fewer than three atoms are selected, or the bits would not fit the budget.

    Example:
        >>> result = headrace.run(Cluster(select="all", cutoff=5), "md.zarr", "out")
        >>> result.table().column_names, result.table("cluster.sizes")["size"].to_pylist()
        (['frame', 'cluster', 'is_center'], [9])
    """

    cutoff: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0
    """Frames whose RMSD is lower, in Å, are neighbours."""

    def plan(self, source: Source) -> Plan:
        system = System(self, source, periodic=False)
        return self._plan(
            system,
            {"near": frame_by_frame()},
            _room,
            chart=series_chart(system.trajectory.labels(), "cluster", "Cluster"),
            attrs={
                "units": {"time": "ps", "cutoff": "angstrom"},
                "method": "GROMOS; the earliest frame wins a tie",
                "superposition": "of each pair; least squares, unweighted; no reflection",
            },
            tables=("sizes",),
            partial_bytes=functools.partial(kept_bytes, 8 * _words(len(system.frames))),
            finish_in_slices=True,
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        near = np.zeros((len(batch["positions"]), _words(len(batch.constants["squares"]))), np.uint64)
        for rows, columns, block in compare_on_cpu(batch):
            packed = np.packbits(block < self.cutoff, axis=1, bitorder="little")
            near.view(np.uint8)[rows, columns.start // 8 : columns.start // 8 + packed.shape[1]] = packed
        return {"near": keyed_by_frame(batch, near), "nan_frames": self._nan_frames(batch)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        near = batch.xp.zeros((len(batch["positions"]), _words(len(batch.constants["squares"]))), np.uint64)
        compare_on_gpu(batch, near.view(np.uint32), self.cutoff)
        return {"near": keyed_by_frame(batch, near), "nan_frames": self._nan_frames(batch)}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        labels = {name: np.asarray(values) for name, values in self.open(source)[0].labels().items()}
        if len(merged["near"][0]) != len(labels["frame"]):  # A sweep rehearses this on a sample.
            raise ValueError("clustering needs the neighbours of all frames")
        clusters, is_center = gromos_clusters(np.asarray(merged["near"][1])[:, 0])
        centers = np.flatnonzero(is_center)[np.argsort(clusters[is_center])]
        sizes = np.bincount(clusters[clusters != NO_CLUSTER])
        table = {"cluster": clusters[centers], "center": labels["frame"][centers], "size": sizes}
        table["share"] = sizes / max(sizes.sum(), 1)
        columns = labels | {"cluster": clusters, "is_center": is_center}
        finished = self.finished(columns, merged, f"Their cluster is {NO_CLUSTER}.")
        warnings, facts = list(finished.warnings), {**finished.facts, "clusters": len(sizes)}
        if len(sizes) > 1 and sizes.max() == 1:
            warnings.append(
                f"cluster: no two frames are within cutoff={self.cutoff:g} Å, so each is a cluster of its own. "
                "Raise the cutoff. It is in Å, not nm."
            )
        return replace(finished, facts=facts, warnings=warnings, tables={"sizes": table})


def _words(frames: int) -> int:
    return -(-frames // 64)


def _room(frames: int) -> Room:
    bit_bytes = kept_bytes(8 * _words(frames), frames)
    return Room(bit_bytes * 9 // 8 + _FINISH_FRAME_BYTES * frames, 0, DISK_COPIES * bit_bytes)
