"""Comparing every frame with every other.

An earlier pass keeps the selected atoms of all frames, which then lie on the device as a constant. Each batch of
the main pass compares its own frames with them all, so the work is shared, resumed and budgeted as any other is.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import InputError
from headrace.formats.trajectories.periodic import Floats
from headrace.kernels import CudaSource
from headrace.outputs import Output, Partial, Sum
from headrace.source import Source
from headrace.units import MiB
from headrace.workload import Array, Batch, Finished, Plan, Room
from headrace.workloads.molecular.pairwise.rmsd_cpu import deviations
from headrace.workloads.molecular.results.kept import (
    BLOCK_BYTES,
    FrameLimit,
    blocks_of_frames,
    frame_by_frame,
    kept_bytes,
    keyed_by_frame,
)
from headrace.workloads.molecular.results.room import DISK_COPIES
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAnalysis, with_split_frames
from headrace.workloads.molecular.toolkit.finite import finite_rows
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Selection

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

_SIDE, _THREADS = 32, 256
_LAUNCH_PAIRS = 1 << 34  # keeps the number of blocks inside int32
_CPU_ROWS, _CPU_COLUMNS = 64, 256  # their sums stay in a core's cache; the columns are whole words of bits


class PairwiseAnalysis(TrajectoryAnalysis):
    """A workload that compares every frame with every other, after superposing each pair."""

    select: Selection = "name CA"
    """The atoms to superpose and compare: indices or an MDAnalysis selection."""

    def _plan(
        self, system: System, outputs: Mapping[str, Output], result_room: Callable[[int], Room], **fields: Any
    ) -> Plan:
        """`result_room` is what the result of so many frames needs."""
        atoms, frames = system.select(self.select), len(system.frames)
        if len(atoms) < 3:
            raise InputError(
                f"select gives {len(atoms)} of the 3 or more atoms that {self.name} needs. Select more."
            )
        system.warn_of_ions(self.select, atoms)
        shared = {name: getattr(self, name) for name in KeptFrames.model_fields}
        return system.plan(
            {**outputs, "nan_frames": Sum()},
            constants={
                "centred": np.broadcast_to(0.0, (3, len(atoms), frames)),
                "squares": np.broadcast_to(0.0, frames),
            },
            atoms=atoms[:1],  # This pass has its frames already, and reads as little as it can.
            earlier=KeptFrames(**shared),
            check_room=FrameLimit(
                self.name, system.frames, functools.partial(_room, len(atoms), result_room)
            ),
            compute_scratch=0.0,
            fixed_scratch_bytes=2 * MiB + 24 * len(atoms) * (_CPU_ROWS + _CPU_COLUMNS),
            core_bytes_per_second=system.trajectory.frame_bytes / (frames * (3e-10 * len(atoms) + 3e-8)),
            **fields,
        )

    def rests_on(self, plan: Plan, region: Mapping[str, slice]) -> Mapping[str, Any]:
        """Its constants are stand-ins. An update does every part again, as after any earlier pass."""
        return {}

    def _nan_frames(self, batch: Batch) -> Array:
        return finite_rows(batch.constants["squares"][batch.region["frame"]], batch.xp)[1]


class KeptFrames(TrajectoryAnalysis):
    """The selected atoms of all frames, each about its centre, as the constants of a later pass."""

    select: Selection = None

    def plan(self, source: Source) -> Plan:
        system = System(self, source, periodic=False)
        atoms, trajectory = system.select(self.select), system.trajectory
        return system.plan(
            {"positions": frame_by_frame(), "nan_frames": Sum()},
            constants={"atoms": atoms},
            atoms=atoms,
            whole=atoms,
            compute_scratch=0.0,
            partial_bytes=functools.partial(
                kept_bytes, trajectory.frame_bytes * len(atoms) // trajectory.atom_count
            ),
            finish_in_slices=True,
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        splits = batch.context.splits
        positions = splits.mended(batch)["positions"].take(batch.constants["atoms"], axis=1)
        split_frames = with_split_frames(batch.xp.zeros(1, np.int64), splits, batch)
        return {"positions": keyed_by_frame(batch, positions), "nan_frames": split_frames}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        frame_count = len(merged["positions"][0])
        centred, squares = np.empty((3, len(plan.constants["atoms"]), frame_count)), np.empty(frame_count)
        for frames, stored in blocks_of_frames(merged["positions"], MiB):
            block = stored.reshape(len(stored), -1, 3).transpose(0, 2, 1).astype(np.float64, order="C")
            with np.errstate(invalid="ignore", over="ignore"):
                block -= block.mean(axis=2, keepdims=True)
                block *= plan.context.angstroms
                squares[frames] = np.vecdot(block, block).sum(axis=1)
            centred[:, :, frames] = block.transpose(1, 2, 0)
        is_broken = ~np.isfinite(squares)
        centred[:, :, is_broken], squares[is_broken] = 0, np.nan
        for warning in self.finished({}, merged, "").warnings:
            source.warn(warning.removeprefix(f"{self.name}: ").capitalize())
        return Finished({"centred": centred, "squares": squares})


def compare_on_cpu(batch: Batch) -> Iterator[tuple[slice, slice, Floats]]:
    """Blocks of the batch's rows of the matrix: their rows within the batch, their columns, and the RMSDs."""
    centred, squares, frames = batch.constants["centred"], batch.constants["squares"], batch.region["frame"]
    atoms, quartics = centred.shape[1], np.empty((3, _CPU_COLUMNS))
    for left in range(0, len(squares), _CPU_COLUMNS):
        columns = slice(left, min(left + _CPU_COLUMNS, len(squares)))
        others = centred[:, :, columns].transpose(1, 0, 2).reshape(atoms, -1)
        for top in range(frames.start, frames.stop, _CPU_ROWS):
            rows = min(_CPU_ROWS, frames.stop - top)
            own = centred[:, :, top : top + rows].transpose(1, 0, 2).reshape(atoms, -1)
            sums, block = (own.T @ others).reshape(3, rows, 3, -1), np.empty((rows, columns.stop - left))
            deviations(sums, squares, atoms, top, left, quartics, block)
            yield slice(top - frames.start, top - frames.start + rows), columns, block


def compare_on_gpu(batch: Batch, out: Array, cutoff: float | None = None) -> None:
    """Fill a row of `out` for each frame of the batch: with float32 RMSDs, or with a `cutoff`, with uint32 of bits."""
    centred, first = batch.constants["centred"], batch.region["frame"].start
    _, atoms, frames = centred.shape
    length = max(_LAUNCH_PAIRS // frames, _SIDE)
    for start in range(0, len(out), length):
        rows = out[start : start + length]
        blocks = -(-len(rows) // _SIDE) * -(-frames // _SIDE)
        place = (first + start, len(rows), float(cutoff or 0), out.shape[1], rows)
        arguments = (centred, batch.constants["squares"], atoms, frames, *place)
        CUDA.launch("compare_frames", blocks, _THREADS, arguments, BITS=int(cutoff is not None))


def _room(atoms: int, result_room: Callable[[int], Room], frames: int) -> Room:
    """The frames lie on the host and on the device, where they must leave room for batches."""
    held_bytes, result = 24 * atoms * frames, result_room(frames)
    host_bytes = max(2 * held_bytes, held_bytes + result.host_bytes) + min(BLOCK_BYTES, held_bytes)
    return Room(host_bytes, 2 * held_bytes, DISK_COPIES * held_bytes // 2 + result.disk_bytes)
