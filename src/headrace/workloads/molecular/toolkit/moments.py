"""Weighted sums over each frame's selected atoms, from which RMSD, Rg and the best rotation follow.

A *table* has a row for each selected atom. Its first column is the atom's weight w, and any others are w
times its reference position. Positions x count from one atom of the frame, the *pivot*, so that a molecule
far from the origin loses no digits. No frame's sums depend on the frames beside it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.kernels import CudaSource, c_type
from headrace.units import KiB
from headrace.workload import Array, Batch
from headrace.workloads.molecular.toolkit.splits import Splits
from headrace.workloads.molecular.toolkit.trajectory import Trajectory

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS = 128
SEGMENT_ATOMS = 2048

_WARP = 32
_BLOCK_BYTES = 512 * KiB  # stays in a core's cache between NumPy calls
_BLOCK_COPIES = 8  # the most that are alive at once, RMSF's sums among them
_SEGMENT_BYTES = 13 * 8
_FRAME_BYTES = 1 * KiB  # a frame's sums, rotation and the steps between them


class Moments(NamedTuple):
    first: Floats
    """(frames, 3, columns): the sum of x times each column of the table."""
    second: Floats
    """(frames,): the sum of w |x|²."""


def blocks(positions: Array, atoms: Indices, origins: Floats) -> Iterator[tuple[slice, Floats]]:
    """A few frames at a time, as (frames, 3, atoms) less each frame's origin. The next overwrites each."""
    every_atom = len(atoms) == positions.shape[1] and bool((atoms[:-1] < atoms[1:]).all())
    length = min(len(positions), max(1, _BLOCK_BYTES // (24 * len(atoms))))
    buffer = np.empty((length, 3, len(atoms)))
    for start in range(0, len(positions), length):
        frames = slice(start, start + length)
        chosen = positions[frames] if every_atom else positions[frames].take(atoms, axis=1)
        block = buffer[: len(chosen)]
        block[...] = chosen.transpose(0, 2, 1)
        block -= origins[frames, :, None]
        yield frames, block


def moments(positions: Array, atoms: Indices, table: Floats, pivot: int) -> Moments:
    weights = np.ascontiguousarray(table[:, 0])
    uniform = weights.min() == weights.max()
    first, second = np.empty((len(positions), 3, table.shape[1])), np.empty((len(positions), 3))
    for frames, block in blocks(positions, atoms, positions[:, pivot].astype(np.float64)):
        np.matmul(block, table, out=first[frames])
        np.vecdot(block, block if uniform else block * weights, out=second[frames])
    return Moments(first, second.sum(axis=1) * (weights[0] if uniform else 1))


def root_or_nan(mean_squares: Floats) -> Floats:
    """The roots of mean squares that rounding may have taken below zero."""
    return np.sqrt(np.where(np.isfinite(mean_squares), np.maximum(mean_squares, 0), np.nan))


def scratch(trajectory: Trajectory, splits: Splits, *groups: Indices) -> dict[str, Any]:
    """A plan's memory fields, for sums over these atoms."""
    selected = max(map(len, groups))
    partials = len(groups) * selected * _SEGMENT_BYTES / SEGMENT_ATOMS
    copies = 1 if splits.mender else 0
    return {
        "compute_scratch": copies + _FRAME_BYTES / trajectory.frame_bytes,
        "kernel_scratch": copies + (_FRAME_BYTES + partials) / trajectory.frame_bytes,
        "fixed_scratch_bytes": max(_BLOCK_COPIES * max(_BLOCK_BYTES, 24 * selected), splits.scratch_bytes),
    }


def launch_moments(batch: Batch, atoms: Array, table: Array, pivot: int) -> Array:
    """The same sums on a GPU, as (frames, segments, terms), for `add_segments` of moments.cuh."""
    positions, columns = batch["positions"], table.shape[1]
    frames, segments = len(positions), -(-len(atoms) // SEGMENT_ATOMS)
    partials = batch.xp.empty((frames, segments, 3 * columns + 1), np.float64)
    CUDA.launch(
        "sum_moments",
        -(-frames * segments * _WARP // THREADS),
        THREADS,
        (positions, frames, positions.shape[1], atoms, len(atoms), table, pivot, segments, partials),
        REAL=c_type(positions.dtype),
        COLUMNS=columns,
        SEGMENT_ATOMS=SEGMENT_ATOMS,
    )
    return partials
