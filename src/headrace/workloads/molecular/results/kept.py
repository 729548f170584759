"""Results that grow with the frames: keeping them until `finish`, and refusing those that would not fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import BudgetError
from headrace.outputs import ByKey, Partial, Sum
from headrace.units import MiB
from headrace.workload import Array, Batch, Room
from headrace.workloads.molecular.results.room import lacking

BLOCK_BYTES = 8 * MiB
"""`finish` reads so much at once."""


def frame_by_frame() -> ByKey:
    """The output that takes `keyed_by_frame`. Unlike `Rows`, it reaches `finish`, on disk if it is large."""
    return ByKey(Sum())


def keyed_by_frame(batch: Batch, values: Array) -> tuple[Array, Array]:
    """The second axis is of length 1, since merging stores it first."""
    frames = batch.region["frame"]
    return np.arange(frames.start, frames.stop), values.reshape(len(values), 1, -1)


def kept_bytes(frame_bytes: int, frames: int) -> int:
    """Of so many frames from `keyed_by_frame`, with their keys."""
    return frames * (frame_bytes + 8)


def blocks_of_frames(kept: Partial, block_bytes: int = BLOCK_BYTES) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Stretches of frames in order, each with its values as (frames, values)."""
    values = kept[1]
    length = max(1, block_bytes * len(values) // max(values.nbytes, 1))
    for start in range(0, len(values), length):
        block = values[start : start + length][:, 0]
        yield slice(start, start + len(block)), block


@dataclass(frozen=True)
class FrameLimit:
    """A plan's `check_room`. `needs` gives the room for a number of frames."""

    workload: str
    frames: range
    needs: Callable[[int], Room]
    other_remedy: str = "select fewer atoms"

    def __call__(self, room: Room) -> None:
        shortage = lacking(self.needs(len(self.frames)), room)
        if not shortage:
            return
        fitting, too_many = 0, len(self.frames)
        while too_many - fitting > 1:
            middle = (fitting + too_many) // 2
            fitting, too_many = (fitting, middle) if lacking(self.needs(middle), room) else (middle, too_many)
        remedy = self.other_remedy.capitalize()
        if fitting > 1:
            step = math.ceil((self.frames[-1] - self.frames[0] + 1) / fitting)
            remedy = f"Use step={step}, or {self.other_remedy}"
        raise BudgetError(f"{self.workload} of {len(self.frames):,} frames {shortage}. {remedy}.")
