"""What `hbonds` and `contacts` share: counting pairs in each frame, and the frames in which each pair occurs."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.outputs import ByKey, Output, Partial, Rows, Sum
from headrace.units import MiB
from headrace.workload import Array, Batch, BlockTable, Columns, Room
from headrace.workloads.molecular.room import DISK_COPIES
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAverage
from headrace.workloads.molecular.toolkit.cells import LISTED_ATOM_BYTES, PAIR_BYTES
from headrace.workloads.molecular.toolkit.frames import Frames
from headrace.workloads.molecular.toolkit.results import FrameLimit, run_starts
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Selection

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
    def _find(
        self, frames: Frames, constants: Mapping[str, Array], most: int
    ) -> Iterator[tuple[Array, Array]]:
        """The frame and the int64 key of each pair that counts. A pair may be given several times."""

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

    def _count(self, batch: Batch, frames: Frames) -> dict[str, Any]:
        xp, load = batch.xp, frames.context
        finite = frames.finite(batch.constants["atoms"])
        counts, seen, first = xp.zeros(len(frames), np.int32), [xp.empty(0, np.int64)], 0
        for some in self._slices(batch, frames):
            length = len(some)
            found = self._find(some, batch.constants, _CROWDING * length * load.candidates + (1 << 20))
            events = xp.concatenate([keys * length + numbers for numbers, keys in found])
            if len(events):
                events.sort()
                events = events[run_starts(events, xp)]
                keys, numbers = events // length, events % length + first
                xp.add.at(counts, numbers, np.int32(1))
                seen += [keys[finite[numbers]]] if self.pair_table else []
            first += length
        outputs = {"count": xp.where(finite, counts, NO_COUNT), "nan_frames": (~finite).sum(keepdims=True)}
        return outputs | {"pairs": _tally(xp.concatenate(seen), xp)} if self.pair_table else outputs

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


def _tally(keys: Array, xp: Any) -> tuple[Array, Array]:
    if not len(keys):
        return keys, keys
    keys.sort()
    starts = run_starts(keys, xp)
    ends = xp.concatenate([starts[1:], xp.full(1, len(keys), starts.dtype)])
    return keys[starts], ends - starts


def _pair_blocks(
    tally: Partial, used: float, share_column: str, describe: Callable[[NDArray[np.int64]], Columns]
) -> Iterator[Columns]:
    keys, counts = tally
    for start in range(0, max(len(keys), 1), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        yield {**describe(keys[rows]), share_column: counts[rows] / used}
