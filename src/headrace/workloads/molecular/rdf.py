"""The radial distribution function, by a cell list in any periodic box.

The box is cut into cells along its own vectors. Each atom of the `outer` group meets the `inner` atoms of
the cells within reach, in whichever periodic image those cells lie. Since r_max is at most half the box's
narrowest width, no pair is within it in two images.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from headrace.errors import InputError
from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Partial, Sum
from headrace.source import Source
from headrace.units import KiB
from headrace.workload import Array, Batch, Chart, Finished, Plan
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAverage
from headrace.workloads.molecular.toolkit.topology import Selection, Topology
from headrace.workloads.molecular.toolkit.trajectory import Trajectory

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

DEFAULT_R_MAX = 15.0
_BOX_ROUNDING = 1e-6  # a float32 box of 0.7 nm is a little under 7 Å
_FEWEST_CELL_ATOMS = 2  # on average; with fewer, visiting cells costs more than it saves
_THREADS = 128
_LAUNCH_ATOMS = 1 << 24  # keeps the cell lists' indices far inside int32
_SHARED_BYTES = 48 * KiB
_LISTED_ATOM_BYTES = 60
_BOX_BYTES = 256  # a frame's box, its inverse and its volume
_FINISH_BIN_BYTES = 10 * 8
_CORE_PAIRS_PER_SECOND = 1e8


@dataclass(frozen=True)
class _Search:
    r_max: float
    cells: tuple[int, ...]
    """The number of cells along each box vector, the same in every frame."""
    reach: tuple[int, ...]
    """How many cells away a neighbour can lie."""
    angstroms: float
    pairs: int
    """Ordered pairs in a frame that are not excluded."""
    centres: int
    """The atoms of `select`."""


class _CellList(NamedTuple):
    starts: Array
    coarse: Array
    order: Array
    placed: Array


class Rdf(TrajectoryAverage):
    """Radial distribution function g(r) between two groups of atoms, or within one.

    g = count × mean volume / (frames × pairs × shell volume), where `count` is the ordered pairs in the
    bin over all frames, and `pairs` is those of one frame at any distance.

    Result:
        A table with a row for each bin.

    Raises:
        InputError: There is no periodic box, `r_max` is more than half its width, or the groups leave no
            pair.

    Example:
        >>> result = headrace.run(Rdf(r_max=10, bins=50), "md.zarr", "out")
        >>> result.table().column_names
        ['r', 'g', 'count', 'coordination']
    """

    r_max: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The longest distance, in Å. By default 15, or as much as the box allows."""
    bins: Annotated[int, Field(gt=0, le=1_000_000)] = 75
    """The number of equal bins from 0 to `r_max`."""
    select: Selection = None
    """The central atoms: indices or an MDAnalysis selection. By default all."""
    select_b: Selection = None
    """The atoms around them. By default those of `select`."""
    exclude: Literal["self", "residue"] = "self"
    """Which pairs to leave out: an atom with itself, or any two of one residue."""

    def plan(self, source: Source) -> Plan:
        trajectory, topology = self.open(source)
        boxes = _boxes(trajectory)
        widths = periodic.widths(boxes)
        r_max = self._fitting_r_max(widths.min(axis=1), trajectory.frames)
        a = np.sort(topology.select(self.select, "select"))
        b = a if self.select_b is None else np.sort(topology.select(self.select_b, "select_b"))
        tags = self._tags(topology)
        # The larger group goes outside, where a GPU has a thread for each atom.
        smaller, larger = sorted((a, b), key=len)
        groups = {"inner": a} if np.array_equal(a, b) else {"inner": smaller, "outer": larger}
        cells, reach = _grid(widths.min(axis=0), r_max, len(groups["inner"]))
        search = _Search(r_max, cells, reach, trajectory.angstroms, self._pairs(tags[a], tags[b]), len(a))
        listed = sum(map(len, groups.values()))
        near = len(a) * len(b) * min(1.0, 4 * r_max**3 / float(periodic.volumes(boxes[0])))
        return Plan(
            inputs=self._inputs(trajectory, a, b),
            split=("frame",),
            outputs={"count": Sum(), "volume": Sum(), "nan_frames": Sum()},
            constants={"boxes": boxes, "tags": tags, **groups},
            context=search,
            attrs={
                "units": {"r": "angstrom"},
                "r_max": r_max,
                "pairs_per_frame": search.pairs,
                "count": "ordered minimum-image pairs over all frames; a bin holds its lower edge",
                "coordination": "mean number of select_b atoms around a select atom, up to the bin's upper edge",
            },
            chart=Chart("r", "g", "r (Å)", "g(r)"),
            compute_scratch=_BOX_BYTES / trajectory.frame_bytes,
            kernel_scratch=listed * _LISTED_ATOM_BYTES / trajectory.frame_bytes,
            fixed_scratch_bytes=2 * listed * _LISTED_ATOM_BYTES,  # a core lists one frame at a time
            partial_bytes=8 * self.bins,
            finish_scratch_bytes=_FINISH_BIN_BYTES * self.bins,
            core_bytes_per_second=trajectory.frame_bytes * _CORE_PAIRS_PER_SECOND / (near + 50 * listed),
        )

    def rests_on(self, plan: Plan, region: Mapping[str, slice]) -> Mapping[str, Any]:
        """The cells follow the smallest box of all frames, but change no count."""
        return super().rests_on(replace(plan, context=replace(plan.context, cells=(), reach=())), region)

    def _fitting_r_max(self, narrowest: Floats, frames: range) -> float:
        limit = float(narrowest.min()) / 2
        r_max = self.r_max or min(DEFAULT_R_MAX, limit)
        if r_max > limit * (1 + _BOX_ROUNDING):
            raise InputError(
                f"r_max={r_max:g} Å is more than half the narrowest width of the box in frame "
                f"{frames[int(narrowest.argmin())]}, which is {2 * limit:g} Å. "
                f"Use r_max={np.floor(limit * 1000) / 1000:g} or less."
            )
        return r_max

    def _tags(self, topology: Topology) -> Indices:
        """A number for each atom. Atoms with equal tags make no pair."""
        if self.exclude == "self":
            return np.arange(topology.trajectory.atom_count, dtype=np.int32)
        residues = topology.per_atom("resindices")
        if residues is None:
            raise InputError("exclude='residue' needs residues, and the input has none. Add --topology FILE.")
        return np.unique(residues, return_inverse=True)[1].astype(np.int32)

    def _pairs(self, tags_a: Indices, tags_b: Indices) -> int:
        excluded = int(np.bincount(tags_a, minlength=tags_b.max() + 1)[tags_b].sum())
        if excluded == len(tags_a) * len(tags_b):
            raise InputError(
                f"With exclude={self.exclude!r}, groups of {len(tags_a)} and {len(tags_b)} atoms leave no pair "
                "to measure. Select more atoms."
            )
        return len(tags_a) * len(tags_b) - excluded

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        from headrace.workloads.molecular.cpu.rdf import count_frames  # Numba is slow to import

        search, constants = batch.context, batch.constants
        boxes = constants["boxes"][batch.region["frame"]]
        count, finite = np.zeros(self.bins, np.int64), np.empty(len(boxes), bool)
        groups = (constants.get("outer", constants["inner"]), constants["inner"], "outer" not in constants)
        grid = (search.cells, search.reach, search.r_max)
        count_frames(
            batch["positions"],
            search.angstroms,
            boxes,
            np.linalg.inv(boxes),
            *groups,
            constants["tags"],
            *grid,
            count,
            finite,
        )
        volume = periodic.volumes(boxes[finite]).sum(keepdims=True)
        return {"count": count, "volume": volume, "nan_frames": (~finite).sum(keepdims=True)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        xp, positions, boxes = batch.xp, batch["positions"], batch.constants["boxes"][batch.region["frame"]]
        sums = {
            "count": xp.zeros(self.bins, np.int64),
            "volume": xp.zeros(1),
            "nan_frames": xp.zeros(1, np.int64),
        }
        length = max(1, _LAUNCH_ATOMS // len(batch.constants.get("outer", batch.constants["inner"])))
        for start in range(0, len(positions), length):
            self._launch(batch, positions[start : start + length], boxes[start : start + length], sums)
        return sums

    def _launch(self, batch: Batch, positions: Array, boxes: Array, sums: Mapping[str, Array]) -> None:
        search, frames, one_group = batch.context, len(positions), "outer" not in batch.constants
        has_nan = batch.xp.zeros(frames, np.int32)
        inner = _cell_list(batch, positions, boxes, batch.constants["inner"], has_nan)
        outer = inner if one_group else _cell_list(batch, positions, boxes, batch.constants["outer"], has_nan)
        atoms, in_shared = len(outer.order) // frames, 4 * self.bins <= _SHARED_BYTES
        grid = (*search.cells, *search.reach, search.r_max, self.bins)
        CUDA.launch(
            "count_pairs",
            frames * -(-atoms // _THREADS),
            _THREADS,
            (boxes, has_nan, atoms, outer.order, outer.placed, *inner, *grid, *sums.values()),
            shared_bytes=4 * self.bins * in_shared,
            ONE_GROUP=int(one_group),
            SHARED_COUNTS=int(in_shared),
        )

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        search, count = plan.context, merged["count"][0]
        frames = self.frames_used(merged, len(plan.constants["boxes"]))
        edges = np.linspace(0, search.r_max, self.bins + 1)
        shells, mean_volume = 4 / 3 * np.pi * np.diff(edges**3), merged["volume"][0].sum() / frames
        columns = {
            "r": (edges[:-1] + edges[1:]) / 2,
            "g": count * mean_volume / (frames * shells * search.pairs),
            "count": count,
            "coordination": count.cumsum() / (frames * search.centres),
        }
        return self.averaged(columns, merged)


def _boxes(trajectory: Trajectory) -> Floats:
    boxes = trajectory.boxes(trajectory.frames)
    if boxes is None:
        raise InputError(
            f"rdf needs a periodic box, and {trajectory.source.location} has none. "
            "Give a trajectory that records one, or add an array `box` of shape (frames, 3, 3)."
        )
    boxed = periodic.is_periodic(boxes)
    if not boxed.all():
        first = int(boxed.argmin())
        raise InputError(
            f"rdf needs a periodic box, and that of frame {trajectory.frames[first]} has no volume: "
            f"{boxes[first].tolist()}. Leave such frames out with start and stop."
        )
    return boxes


def _grid(widths: Floats, r_max: float, atoms: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Cells half of r_max wide hold 15.6 r³ within reach, where cells of r_max would hold 27 r³."""
    cells = np.maximum(1, np.floor(widths / (r_max / 2)))
    most = max(1, atoms / _FEWEST_CELL_ATOMS)
    while cells.prod() > most:
        cells[cells.argmax()] = np.floor(cells.max() * 0.9)
    return tuple(map(int, cells)), tuple(map(int, np.ceil(r_max * cells / widths)))


def _cell_list(batch: Batch, positions: Array, boxes: Array, atoms: Array, has_nan: Array) -> _CellList:
    """A counting sort of all the frames' atoms at once, by frame and then by cell."""
    xp, search, total = batch.xp, batch.context, len(positions) * len(atoms)
    blocks, sizes = -(-total // _THREADS), xp.zeros(len(positions) * prod(search.cells) + 1, np.int32)
    placed = xp.empty((total, 32), np.uint8)  # rdf.cu's Placed
    selection = (atoms, len(atoms), batch.constants["tags"])
    CUDA.launch(
        "place_atoms",
        blocks,
        _THREADS,
        (
            positions,
            *positions.shape[:2],
            search.angstroms,
            boxes,
            *selection,
            *search.cells,
            placed,
            sizes,
            has_nan,
        ),
        REAL=c_type(positions.dtype),
    )
    ends = xp.cumsum(sizes, dtype=np.int32)
    listed = _CellList(ends, xp.empty((total, 4), np.float32), xp.empty(total, np.int32), placed)
    CUDA.launch("sort_atoms", blocks, _THREADS, (total, *listed), REAL=c_type(positions.dtype))
    return listed
