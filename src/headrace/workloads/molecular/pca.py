"""The principal components of a molecule's motion.

The trajectory is read once. Each frame is superposed on the device, and its step from the reference is kept.
`finish` goes through those steps for their covariance, and again to project them.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt

from headrace.errors import InputError
from headrace.formats.trajectories.periodic import Floats
from headrace.outputs import Partial, Sum
from headrace.source import Source
from headrace.workload import Batch, BlockTable, Columns, Finished, Plan, Room
from headrace.workloads.molecular.results.kept import (
    BLOCK_BYTES,
    FrameLimit,
    blocks_of_frames,
    frame_by_frame,
    kept_bytes,
    keyed_by_frame,
)
from headrace.workloads.molecular.results.room import DISK_COPIES
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAverage, nan_frames, with_split_frames
from headrace.workloads.molecular.toolkit.finite import finite_rows
from headrace.workloads.molecular.toolkit.frames import Frames
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Chosen, Selection

_MATRIX_COPIES = 5  # the covariance, and what LAPACK takes to diagonalise it
_BLOCK_COPIES = 6


class Pca(TrajectoryAverage):
    """Principal components of the superposed positions, and each frame's projection on them.

    The covariance has divisor n - 1, and is not weighted. Each mode's largest element is positive.

    Result:
        A table with `pc1`, `pc2` and so on for each frame, in Å. `pca.modes` has each mode's `variance`, its
        `share` of all variance and its `vector`, and `pca.atoms` has the atoms and their mean positions.

    Raises:
        InputError: A selection is empty, there is only one frame, or the covariance would not fit the budget.

    Example:
        >>> result = headrace.run(Pca(select="all", components=2), "md.zarr", "out")
        >>> result.table().column_names, result.table("pca.modes").column_names
        (['frame', 'pc1', 'pc2'], ['component', 'variance', 'share', 'vector'])
    """

    select: Selection = "name CA"
    """The atoms: indices or an MDAnalysis selection."""
    fit: Selection = None
    """The atoms to superpose. By default those of `select`."""
    components: PositiveInt = 10
    """How many modes to keep. n frames have at most n - 1."""
    reference: int | Path | None = None
    """What frames are fitted to: a frame of the trajectory or a structure file. By default the first analysed."""

    def plan(self, source: Source) -> Plan:
        system = System(self, source, periodic=False)
        groups = [Chosen(system.select(self.select), self.select, "select")]
        if self.fit is not None:
            groups.insert(0, Chosen(system.select(self.fit, "fit"), self.fit, "fit"))
        atoms, frame_count = groups[-1].atoms, len(system.frames)
        if frame_count < 2:
            raise InputError("pca needs at least two frames, and has one. Check start, stop and step.")
        system.warn_of_ions(self.select, atoms)
        fit = system.fit_of(groups, system.frames[0] if self.reference is None else self.reference)
        width, frame_bytes = 3 * len(atoms), system.trajectory.frame_bytes
        count = min(self.components, frame_count - 1, width)
        if count < self.components and "components" in self.model_fields_set:
            source.warn(f"pca: {frame_count:,} frames of {len(atoms):,} atoms have only {count} components.")
        return system.plan(
            {"steps": frame_by_frame(), "nan_frames": Sum()},
            constants={"atoms": atoms, "reference": fit.reference},
            context=count,
            atoms=np.concatenate([group.atoms for group in groups]),
            fit=fit,
            attrs={
                "units": {"time": "ps", "pc": "angstrom", "variance": "angstrom^2"},
                "superposition": "least squares, unweighted; translation and rotation, no reflection",
                "covariance": "unweighted, with divisor n - 1",
                "vector": "of length 1: x, y and z of each atom in turn; its largest element is positive",
            },
            tables=("modes", "atoms"),
            frame_scratch_bytes=32 * width + 1024,
            fixed_scratch_bytes=BLOCK_BYTES // 2,
            core_bytes_per_second=frame_bytes / (1e-8 * width + 5e-6),
            partial_bytes=functools.partial(kept_bytes, 4 * width),
            finish_in_slices=True,
            check_room=FrameLimit(self.name, system.frames, functools.partial(_room, width)),
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        steps = Frames.of(batch).superposed(batch.constants["atoms"]) - batch.constants["reference"]
        # The steps are short, so they lose no digits that matter.
        steps = steps.astype(np.float32).reshape(len(steps), -1)
        nan_count = with_split_frames(finite_rows(steps, batch.xp)[1], batch.context.splits, batch)
        return {"steps": keyed_by_frame(batch, steps), "nan_frames": nan_count}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        system, kept, count = System(self, source), merged["steps"], plan.context.context
        atoms, frame_count = plan.constants["atoms"].astype(np.int64), len(kept[0])
        used = frame_count - nan_frames(merged)
        mean, total = np.full(3 * len(atoms), np.nan), np.nan
        variances, vectors = np.full(count, np.nan), np.full((count, len(mean)), np.nan)
        if used > 1 and (used == frame_count or self.skip_nan):
            mean = np.sum([block.sum(axis=0) for block in _finite_blocks(kept)], axis=0) / used
            count = min(count, used - 1)
            variances[:count], vectors[:count], total = _modes(kept, mean, used, count)
        labels = system.trajectory.labels()

        def blocks() -> Iterator[Columns]:
            for frames, steps in blocks_of_frames(kept):
                with np.errstate(invalid="ignore"):
                    projections = vectors @ (steps - mean).T
                columns = {name: np.asarray(values[frames]) for name, values in labels.items()}
                yield columns | {f"pc{number}": row for number, row in enumerate(projections, 1)}

        modes = {
            "component": np.arange(1, len(variances) + 1),
            "variance": variances,
            "share": variances / (total or np.nan),
            "vector": vectors,
        }
        places = plan.constants["reference"] + mean.reshape(-1, 3)
        tables = {"modes": modes, "atoms": {"atom": atoms, **system.names.of_atoms(atoms), "mean": places}}
        return replace(self.averaged(BlockTable(frame_count, blocks), merged), tables=tables)


def _finite_blocks(kept: Partial) -> Iterator[Floats]:
    for _, steps in blocks_of_frames(kept):
        yield steps[np.isfinite(steps).all(axis=1)].astype(np.float64)


def _modes(kept: Partial, mean: Floats, used: int, count: int) -> tuple[Floats, Floats, float]:
    """The largest variances, their vectors as rows, and the sum of all variances."""
    if used < len(mean):  # The products of the frames with one another are the smaller matrix.
        centred = np.concatenate([block - mean for block in _finite_blocks(kept)])
        products = centred @ centred.T
    else:
        products = np.zeros((len(mean), len(mean)))
        for block in _finite_blocks(kept):
            block -= mean
            products += block.T @ block
    values, vectors = np.linalg.eigh(products)
    values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
    if used < len(mean):
        vectors = np.linalg.qr(centred.T @ vectors)[0]
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
    return np.maximum(values, 0) / (used - 1), (vectors * signs).T, float(products.trace()) / (used - 1)


def _room(width: int, frames: int) -> Room:
    matrix_bytes = 8 * _MATRIX_COPIES * min(width, frames) ** 2 + (
        16 * width * frames if frames < width else 0
    )
    step_bytes = kept_bytes(4 * width, frames)
    return Room(matrix_bytes + _BLOCK_COPIES * min(BLOCK_BYTES, step_bytes), 0, DISK_COPIES * step_bytes)
