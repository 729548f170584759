"""What `hbonds` and `contacts` share: counting pairs in each frame, and the frames in which each pair occurs."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.kernels import CudaSource
from headrace.outputs import ByKey, Output, Partial, Rows, Sum
from headrace.units import MiB
from headrace.workload import Array, Batch, BlockTable, Columns, Room
from headrace.workloads.molecular.results.kept import FrameLimit
from headrace.workloads.molecular.results.room import DISK_COPIES
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAverage
from headrace.workloads.molecular.toolkit.cells import LISTED_ATOM_BYTES, PAIR_BYTES
from headrace.workloads.molecular.toolkit.finite import finite_rows
from headrace.workloads.molecular.toolkit.frames import BLOCK_THREADS, Frames
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Selection

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

NO_COUNT = -1
"""The count of a frame with a NaN position."""

_CANDIDATE_BYTES = PAIR_BYTES + 52  # with its atoms, its key, and the copies that sorting makes
_TALLY_BYTES = 16
_MOST_SCRATCH = 6
_CORE_BYTES = 4 * MiB  # about what a core's cache holds
_CROWDING = 50  # so many times the pairs of dense matter are a fault of the input
_BLOCK_ROWS = 1 << 16


class Load(NamedTuple):
    """Generous estimates for one frame."""

    searched_atoms: int
    candidates: int
    """Pairs of atoms that the neighbour search gives."""
    pairs: int
    """Pairs that count."""
    most_pairs: int
    """Distinct pairs in any number of frames."""

    @property
    def scratch_bytes(self) -> int:
        return self.searched_atoms * LISTED_ATOM_BYTES + self.candidates * _CANDIDATE_BYTES

    def tally_bytes(self, frames: int) -> int:
        return _TALLY_BYTES * min(frames * self.pairs, self.most_pairs)

    def room(self, frames: int) -> Room:
        return Room(0, 0, (DISK_COPIES + 2) * self.tally_bytes(frames))


class PairAnalysis(TrajectoryAverage):
    """Its plan has the constant `atoms`, with all that it looks at, and a `Load` as its context."""

    select: Selection = "protein"
    """The atoms: indices or an MDAnalysis selection."""
    select_b: Selection = None
    """A second group. Only pairs between the two then count."""
    pair_table: bool = True
    """Whether to write the table of pairs. Among water, nearly every frame has new ones."""
    periodic: bool = True
    """Whether distances are minimum-image where there is a box."""

    @abstractmethod
    def _events(self, frames: Frames, constants: Mapping[str, Array], most: int) -> Iterator[Array]:
        """For each pair that counts: its key times the number of frames, plus its frame.

        An event may come several times, and on a GPU -1 stands for none. `most` is for `Frames.neighbours`.
        """

    def _outputs(self) -> dict[str, Output]:
        tally = {"pairs": ByKey(Sum())} if self.pair_table else {}
        return {"count": Rows(np.int64), **tally, "nan_frames": Sum()}

    def _plan_fields(self, system: System, load: Load) -> dict[str, Any]:
        frame_bytes = system.trajectory.frame_bytes
        fields = {
            "context": load,
            "compute_scratch": (min(load.scratch_bytes, _MOST_SCRATCH * frame_bytes) + 32 * load.pairs)
            / frame_bytes,
            "fixed_scratch_bytes": load.scratch_bytes,
            "core_bytes_per_second": frame_bytes / (4e-7 * load.searched_atoms + 2e-8 * load.candidates),
        }
        if not self.pair_table:
            return fields
        return fields | {
            "tables": ("pairs",),
            "partial_bytes": load.tally_bytes,
            "finish_in_slices": True,
            "check_room": FrameLimit(
                self.name, system.frames, load.room, "leave out the table with pair_table=false"
            ),
        }

    def _slices(self, batch: Batch, frames: Frames) -> Iterator[Frames]:
        room_bytes = _MOST_SCRATCH * batch["positions"].nbytes
        room_bytes = min(room_bytes, _CORE_BYTES) if batch.xp is np else room_bytes
        return frames.split(max(1, room_bytes // frames.context.scratch_bytes))

    def _count(self, batch: Batch, frames: Frames) -> tuple[dict[str, Any], Array]:
        """The outputs, and whether each frame is finite."""
        xp, load = batch.xp, frames.context
        finite, nan_count = finite_rows(frames.centres(batch.constants["atoms"]), xp)
        counter, first = (_CpuCounter if xp is np else _GpuCounter)(finite), 0
        seen: list[Array] = []
        for some in self._slices(batch, frames):
            most = _CROWDING * len(some) * load.candidates + (1 << 20)
            events = _sorted(list(self._events(some, batch.constants, most)), xp)
            keys = counter.count(events, slice(first, first + len(some)))
            seen += [keys] if self.pair_table else []
            first += len(some)
        outputs = {"count": counter.counts, "nan_frames": nan_count}
        if self.pair_table:
            outputs["pairs"] = counter.tally(_sorted(seen, xp))
        return outputs, finite

    def _pair_tables(
        self,
        merged: Mapping[str, Partial],
        frame_count: int,
        share_column: str,
        describe: Callable[[NDArray[np.int64]], Columns],
    ) -> dict[str, Columns]:
        """`describe` gives the columns that say which pairs some keys stand for."""
        if not self.pair_table:
            return {}
        used = self.frames_used(merged, frame_count)
        blocks = functools.partial(_pair_blocks, merged["pairs"], used, share_column, describe)
        return {"pairs": BlockTable(len(merged["pairs"][0]), blocks)}

    def _nan_effect(self, share_column: str) -> str:
        shares = "leaves them out" if self.skip_nan else "is NaN; -p skip_nan=true leaves them out"
        return f"Their count is {NO_COUNT}. Each pair's {share_column} {shares}."


class _CpuCounter:
    def __init__(self, finite: Array) -> None:
        self._finite, self.counts = finite, np.where(finite, 0, NO_COUNT)

    def count(self, events: Array, frames: slice) -> Array:
        """Count the sorted events of these frames, and return the key of each distinct one in a finite frame."""
        keys, numbers = np.divmod(events[_run_starts(events)], frames.stop - frames.start)
        kept = self._finite[frames][numbers]
        np.add.at(self.counts[frames], numbers[kept], 1)
        return keys[kept]

    def tally(self, keys: Array) -> tuple[Array, Array]:
        """Each distinct one of the sorted keys, and how often it comes."""
        starts = _run_starts(keys)
        return keys[starts], np.diff(starts, append=len(keys))


class _GpuCounter:
    """The same through occupancy.cu."""

    def __init__(self, finite: Array) -> None:
        import cupy

        self._xp, self._finite = cupy, finite
        self.counts = cupy.empty(len(finite), np.int64)
        launch_over(CUDA, "start_counts", len(finite), finite, len(finite), NO_COUNT, self.counts)

    def count(self, events: Array, frames: slice) -> Array:
        keys, total = self._xp.empty_like(events), self._xp.zeros(1, np.uint64)
        of_frames = (frames.stop - frames.start, self._finite[frames], self.counts[frames])
        launch_over(CUDA, "count_events", len(events), events, len(events), *of_frames, keys, total)
        return keys[: int(total[0])].copy()

    def tally(self, keys: Array) -> tuple[Array, Array]:
        distinct, lengths, total = (
            self._xp.empty_like(keys),
            self._xp.empty_like(keys),
            self._xp.zeros(1, np.uint64),
        )
        launch_over(CUDA, "tally_keys", len(keys), keys, len(keys), distinct, lengths, total)
        size = int(total[0])
        return distinct[:size], lengths[:size]


def launch_over(source: CudaSource, name: str, threads: int, *arguments: Any) -> None:
    source.launch(name, -(-threads // BLOCK_THREADS), BLOCK_THREADS, arguments)


def _run_starts(ordered: NDArray[np.int64]) -> NDArray[np.intp]:
    return np.flatnonzero(np.diff(ordered, prepend=-1))


def _sorted(arrays: list[Array], xp: Any) -> Array:
    """They are joined by plain copies, for which CuPy compiles nothing. A single one is sorted in place."""
    joined, start = arrays[0], 0
    if len(arrays) > 1:
        joined = xp.empty(sum(map(len, arrays)), np.int64)
        for array in arrays:
            joined[start : start + len(array)] = array
            start += len(array)
    if len(joined) > 1:
        joined.sort()
    return joined


def _pair_blocks(
    tally: Partial, used: float, share_column: str, describe: Callable[[NDArray[np.int64]], Columns]
) -> Iterator[Columns]:
    keys, counts = tally
    for start in range(0, max(len(keys), 1), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        yield {**describe(keys[rows]), share_column: counts[rows] / used}
