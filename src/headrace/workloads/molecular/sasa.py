"""Solvent-accessible surface area, by Shrake and Rupley's method.

Each atom is a sphere of its radius plus the probe's, with evenly spread points. A neighbour buries a *cap* of it:
the points whose direction lies within some angle of the neighbour's. The points are grouped into compact
*patches* of 32, so that one comparison settles a patch that a cap covers whole, or does not reach.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from headrace.errors import InputError
from headrace.formats.trajectories.structures import Indices
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Moments, Partial, Rows, Sum
from headrace.source import Source
from headrace.workload import Array, Batch, Finished, Plan
from headrace.workloads.molecular.cpu.sasa import CAP_ROWS, count_exposed
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAverage
from headrace.workloads.molecular.toolkit.cells import (
    LISTED_ATOM_BYTES,
    THREADS,
    list_on_gpu,
    most_neighbours,
)
from headrace.workloads.molecular.toolkit.chemistry import VIRTUAL
from headrace.workloads.molecular.toolkit.finite import finite_rows
from headrace.workloads.molecular.toolkit.frames import Frames
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Selection

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

# In Å. The values are those of mdtraj, so that results agree: van der Waals radii, and ionic ones for common ions.
_RADII_TABLE = """
    H 1.2, He 1.4, Li 0.76, Be 0.59, B 1.92, C 1.7, N 1.55, O 1.52, F 1.47, Ne 1.54, Na 1.02, Mg 0.86, Al 1.84,
    Si 2.1, P 1.8, S 1.8, Cl 1.81, Ar 1.88, K 1.38, Ca 1.14, Sc 2.11, Ni 1.63, Cu 1.4, Zn 1.39, Ga 1.87, Ge 2.11,
    As 1.85, Se 1.9, Br 1.85, Kr 2.02, Rb 3.03, Sr 2.49, Pd 1.63, Ag 1.72, Cd 1.58, In 1.93, Sn 2.17, Sb 2.06,
    Te 2.06, I 1.98, Xe 2.16, Cs 1.67, Ba 1.49, Pt 1.75, Au 1.66, Hg 1.55, Tl 1.96, Pb 2.02, Bi 2.07, Po 1.97,
    At 2.02, Rn 2.2, Fr 3.48, Ra 2.83, U 1.86
"""
_RADII = {symbol: float(radius) for symbol, radius in map(str.split, _RADII_TABLE.split(","))}
_OTHER_RADIUS = 2.0

_PATCH_POINTS = 32
_GPU_ATOM_BYTES = 40  # the cell list, and the count of exposed points
_CPU_PAIR_BYTES = 64
_CPU_PAIRS = 1 << 19  # A core takes the atoms of a frame in turns, with about so many neighbours.
_LAUNCH_ATOMS = 1 << 26
_CORE_ATOM_SECONDS = 6e-6


class _Patch(NamedTuple):
    """Of the angle between a patch's axis and its farthest point, for the widest patch."""

    cosine: float
    sine: float


class Sasa(TrajectoryAverage):
    """Solvent-accessible surface area of each frame, and its mean for each residue.

    Only the selected atoms bury one another. The radii and the points are those of mdtraj.

    Result:
        A table with the `sasa` of each frame, and `sasa.residues` with each residue's `mean` and `std`, in Å².

    Raises:
        InputError: The topology lacks residues or elements, or the selection is empty, or `measure` is not within it.

    Example:
        >>> result = headrace.run(Sasa(), "peptide.zarr", "out")
        >>> result.table().column_names, result.table("sasa.residues").column_names
        (['frame', 'sasa'], ['residue', 'segid', 'resid', 'resname', 'mean', 'std'])
    """

    select: Selection = "protein"
    """The atoms: indices or an MDAnalysis selection."""
    measure: Selection = None
    """Those of them whose surface counts, such as a ligand's. The others only bury it. By default all."""
    probe: Annotated[float, Field(ge=0, le=20)] = 1.4
    """The solvent's radius, in Å."""
    points: Annotated[int, Field(ge=1, le=100_000)] = 960
    """The number of points on each atom's sphere."""
    periodic: bool = True
    """Whether atoms also bury one another across the periodic boundary, where there is a box."""

    def plan(self, source: Source) -> Plan:
        system = System(self, source, self.periodic)
        atoms = system.select(self.select)
        chemistry = system.chemistry(atoms)
        elements = chemistry.elements(atoms)
        order = np.lexsort((atoms, chemistry.residues[atoms]))
        order = order[elements[order] != VIRTUAL]
        if not len(order):
            raise InputError(
                "The selection of sasa holds only virtual sites, which have no surface. Select atoms."
            )
        atoms, (symbols, kinds) = atoms[order], np.unique(elements[order], return_inverse=True)
        radii = (
            np.array([_RADII.get(symbol, _OTHER_RADIUS) for symbol in symbols.tolist()])[kinds] + self.probe
        )
        cutoff = 2 * float(radii.max())
        system.space.check_cutoff(cutoff, "The diameter of the largest atom with the probe")
        system.warn_of_nanometres(self.probe, "probe", least_usual=0.5)
        residues, starts = np.unique(chemistry.residues[atoms], return_index=True)
        sphere, patch = _patches(sphere_points(self.points))
        frame_bytes, area_bytes = system.trajectory.frame_bytes, 40 * len(residues)
        pairs = min(len(atoms) * most_neighbours(cutoff, len(atoms)), _CPU_PAIRS + len(atoms))
        return system.plan(
            {"sasa": Rows(), "residues": Moments(), "nan_frames": Sum()},
            constants={
                **sphere,
                "atoms": atoms,
                "radii": radii,
                "point_areas": 4 * math.pi * radii**2 / self.points * self._counts(system, atoms),
                "residues": residues,
                "starts": starts.astype(np.int64),
            },
            context=(cutoff, patch),
            atoms=atoms,
            y_title="Solvent-accessible surface (Å²)",
            attrs={
                "units": {"time": "ps", **dict.fromkeys(("sasa", "mean", "std"), "angstrom^2")},
                "method": "Shrake-Rupley, with mdtraj's radii and golden-section spiral",
                "std": "over frames, with divisor n",
                "atoms": len(atoms),
            },
            tables=("residues",),
            frame_scratch_bytes=area_bytes,
            kernel_scratch=(_GPU_ATOM_BYTES * len(atoms) + area_bytes) / frame_bytes,
            fixed_scratch_bytes=_CPU_PAIR_BYTES * pairs + LISTED_ATOM_BYTES * len(atoms),
            partial_bytes=16 * len(residues),
            core_bytes_per_second=frame_bytes / (_CORE_ATOM_SECONDS * len(atoms) * max(self.points / 960, 1)),
        )

    def _counts(self, system: System, atoms: Indices) -> NDArray[np.bool_]:
        """Whether each atom's surface counts."""
        if self.measure is None:
            return np.ones(len(atoms), bool)
        measured = system.select(self.measure, "measure")
        outside = np.setdiff1d(measured, system.select(self.select))
        if len(outside):
            raise InputError(
                f"measure holds {len(outside):,} atoms that select lacks, such as atom {outside[0]}. Select all "
                "that makes up the surface, as in 'protein or resname LIG', and measure a part of it."
            )
        return np.isin(atoms, measured)

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        frames, constants = Frames.of(batch), batch.constants
        finite, nan_count = finite_rows(frames.centres(constants["atoms"]), np)
        areas = np.full((len(frames), len(constants["starts"])), np.nan)
        for number, frame in enumerate(frames.split(1)):
            if finite[number]:
                exposed = _exposed_points(frame, constants)
                areas[number] = np.add.reduceat(exposed * constants["point_areas"], constants["starts"])
        count = finite.sum(keepdims=True)
        means = areas[finite].sum(axis=0) / np.maximum(count, 1)
        moments = (count, means, np.square(areas[finite] - means).sum(axis=0))
        return {"sasa": areas.sum(axis=1), "residues": moments, "nan_frames": nan_count}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        frames, xp, atoms = Frames.of(batch), batch.xp, batch.constants["atoms"]
        finite, nan_count = finite_rows(frames.centres(atoms), xp)
        residues, length = len(batch.constants["starts"]), max(1, _LAUNCH_ATOMS // len(atoms))
        areas, totals = xp.empty((len(frames), residues)), xp.empty(len(frames))
        for turn, some in enumerate(frames.split(length)):
            _launch(some, batch.constants, areas[turn * length : (turn + 1) * length])
        moments, arguments = (
            (xp.empty(1, np.int64), xp.empty(residues), xp.empty(residues)),
            (areas, *areas.shape, finite),
        )
        real = c_type(frames.arguments[0].dtype)
        CUDA.launch("add_residues", -(-32 * len(frames) // THREADS), THREADS, (*arguments, totals), REAL=real)
        CUDA.launch("residue_moments", residues, THREADS, (*arguments, *moments), REAL=real)
        return {"sasa": totals, "residues": moments, "nan_frames": nan_count}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        system, residues = System(self, source), plan.constants["residues"].astype(np.int64)
        used, (_, mean, squares) = self.frames_used(merged, len(system.frames)), merged["residues"]
        table = {"residue": residues, **system.names.of_residues(residues)}
        table |= {"mean": np.where(np.isnan(used), np.nan, mean), "std": np.sqrt(squares / used)}
        is_measured = np.add.reduceat(plan.constants["point_areas"], plan.constants["starts"]) > 0
        table = {name: values[is_measured] for name, values in table.items()}
        means = "leave them out" if self.skip_nan else "are NaN; -p skip_nan=true leaves them out"
        finished = self.finished({}, merged, f"Their sasa is NaN. The residues' means {means}.")
        return replace(finished, tables={"residues": table})


def _exposed_points(frame: Frames, constants: Mapping[str, Array]) -> Indices:
    (cutoff, patch), atoms, radii = frame.context, constants["atoms"], constants["radii"]
    points = np.ascontiguousarray(constants["points"][:, :, :3].transpose(0, 2, 1))
    sphere = (
        points,
        constants["axes"],
        constants["axes"].view(np.uint32)[:, 3].astype(np.int64),
        tuple(patch),
    )
    exposed = np.empty(len(atoms), np.int32)
    # Each turn lists all atoms again, so there are at most a few dozen turns.
    length = max(_CPU_PAIRS // most_neighbours(cutoff, len(atoms)), math.ceil(len(atoms) / 64))
    for start in range(0, len(atoms), length):
        turn = slice(start, start + length)
        near = frame.neighbours(cutoff, atoms[turn], atoms)
        steps = frame.steps(atoms[turn][near.first], atoms[near.second], near.frames)
        starts = np.searchsorted(near.first, np.arange(len(atoms[turn]) + 1, dtype=np.int32))
        caps = np.empty((CAP_ROWS, np.diff(starts).max()), np.float32)
        count_exposed(starts, near.second, steps, radii[turn], radii, *sphere, caps, exposed[turn])
    return exposed


def _launch(frames: Frames, constants: Mapping[str, Array], areas: Array) -> None:
    (cutoff, patch), atoms, starts, xp = frames.context, constants["atoms"], constants["starts"], frames.xp
    cells, real = (
        list_on_gpu(frames.arguments, frames.space, cutoff, atoms),
        c_type(frames.arguments[0].dtype),
    )
    exposed = xp.empty((len(frames), len(atoms)), np.int32)
    sphere = (constants["points"], constants["axes"], len(constants["axes"]), *patch)
    arguments = (*frames.arguments, *cells, atoms, constants["radii"], len(atoms), *sphere, exposed)
    CUDA.launch("count_exposed", -(-32 * exposed.size // THREADS), THREADS, arguments, REAL=real)
    arguments = (exposed, *exposed.shape, constants["point_areas"], starts, len(starts), areas)
    CUDA.launch("add_areas", -(-areas.size // THREADS), THREADS, arguments, REAL=real)


def sphere_points(count: int) -> NDArray[np.float32]:
    """A golden-section spiral about the y axis. It is rounded to float32 where mdtraj's is."""
    numbers, spacing = np.arange(count, dtype=np.float32), np.float32(2 / count)
    y = ((numbers * spacing).astype(np.float64) - 1 + spacing / 2).astype(np.float32)
    turns = (numbers * np.float32(math.pi * (3 - math.sqrt(5)))).astype(np.float64)
    across = np.sqrt(1 - y.astype(np.float64) ** 2)
    return np.column_stack([np.cos(turns) * across, y, np.sin(turns) * across]).astype(np.float32)


def _patches(points: NDArray[np.float32]) -> tuple[dict[str, NDArray[Any]], _Patch]:
    """Cut the sphere into bands about as wide as a patch, and each band into sectors. Points are in order of y."""
    count = math.ceil(len(points) / _PATCH_POINTS)
    pole = math.acos(1 - 2 / count)
    edges = np.linspace(
        pole, math.pi - pole, max(round((math.pi - 2 * pole) / math.sqrt(4 * math.pi / count)), 1) + 1
    )
    band_starts = np.sort(np.rint(count * (1 - np.cos(edges)) / 2)) * _PATCH_POINTS
    bands = np.searchsorted(band_starts, np.arange(len(points)), side="right")
    ordered = points[np.lexsort((np.arctan2(points[:, 2], points[:, 0]), bands))]
    spare = count * _PATCH_POINTS - len(points)
    grouped = np.pad(ordered, ((0, spare), (0, 0)), "edge").reshape(count, _PATCH_POINTS, 3)
    axes = grouped.mean(axis=1, dtype=np.float64)
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    # The margin is far above float32's error, so that no shortcut changes a count.
    radius = min(math.acos(np.clip(np.vecdot(grouped, axes[:, None]).min(), -1, 1)) + 0.005, math.pi)
    with_masks = np.pad(axes.astype(np.float32), ((0, 0), (0, 1)))
    with_masks.view(np.uint32)[:, 3] = [0xFFFFFFFF] * (count - 1) + [0xFFFFFFFF >> spare]
    sphere = {"points": np.pad(grouped, ((0, 0), (0, 0), (0, 1))), "axes": with_masks}
    return sphere, _Patch(math.cos(radius), math.sin(radius))
