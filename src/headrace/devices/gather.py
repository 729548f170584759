"""How a batch is picked out of the whole chunks that cover it, and the NumPy way to do so."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.source import Packing
from headrace.workload import Array

OUTSIDE = -1
"""A position beyond the array's edge."""
_VIEW_ALIGNMENT = 16


def _none() -> NDArray[np.int64]:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Positions:
    """Positions along one axis: a list, a rising run, and another list. A long axis so needs no long table."""

    head: NDArray[np.int64] = field(default_factory=_none)
    run: range = range(0)
    tail: NDArray[np.int64] = field(default_factory=_none)

    def __len__(self) -> int:
        return len(self.head) + len(self.run) + len(self.tail)

    def listed(self) -> NDArray[np.int64]:
        return np.concatenate([self.head, np.arange(self.run.start, self.run.stop, self.run.step), self.tail])


@dataclass(frozen=True, eq=False)
class Gather:
    """The covering chunks lie back to back in C order. Positions count through them as if they were joined."""

    grid: tuple[int, ...]
    """Covering chunks along each stored axis."""
    chunks: tuple[int, ...]
    chunk_order: tuple[int, ...]
    """The order of the axes inside a chunk."""
    stored: np.dtype[Any]
    """With the byte order that the chunks have."""
    positions: tuple[Positions, ...]
    order: tuple[int, ...]
    """The stored axes that the result has. The others hold one position."""
    dtype: np.dtype[Any]
    packing: Packing
    outside: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.positions[axis]) for axis in self.order)

    @property
    def converts(self) -> bool:
        return self.packing != Packing() or self.dtype != self.stored.newbyteorder("=")

    def strides(self, axis: int) -> tuple[int, int]:
        """Elements from one chunk to the next along an axis, and from one position to the next inside one."""
        inner = self.chunk_order[self.chunk_order.index(axis) + 1 :]
        return math.prod(self.grid[axis + 1 :]) * math.prod(self.chunks), math.prod(
            self.chunks[i] for i in inner
        )

    def in_place(self) -> slice | None:
        """The bytes that already are the batch, where nothing needs to move."""
        if self.converts or not self.stored.isnative:
            return None
        dropped = [axis for axis in range(len(self.grid)) if axis not in self.order]
        first, size = 0, 1
        for axis in (*reversed(self.order), *dropped):
            run, (across, within) = self.positions[axis].run, self.strides(axis)
            if len(run) != len(self.positions[axis]):
                return None
            chunk = self.chunks[axis]
            even = self.grid[axis] == 1 or chunk == 1 or across == chunk * within
            if len(run) > 1 and not (even and run.step * (across if chunk == 1 else within) == size):
                return None
            first += run.start // chunk * across + run.start % chunk * within
            size *= len(run)
        start = first * self.stored.itemsize
        return None if start % _VIEW_ALIGNMENT else slice(start, start + size * self.stored.itemsize)

    def view(self, decoded: Array) -> Array | None:
        place = self.in_place()
        return None if place is None else decoded[place].view(self.dtype).reshape(self.shape)


def gather_on_host(decoded: NDArray[np.uint8], gather: Gather) -> NDArray[Any]:
    view: NDArray[Any] | None = gather.view(decoded)
    if view is not None:
        return view
    values, gather = _joined(decoded, gather)
    # Shrink first, so that the axes that must be copied copy less.
    for axis in sorted(range(values.ndim), key=lambda i: len(gather.positions[i]) / values.shape[i]):
        values = _taken(values, axis, gather.positions[axis])
    dropped = [axis for axis in range(values.ndim) if axis not in gather.order]
    values = values.transpose(*dropped, *gather.order)[(0,) * len(dropped) + (...,)]
    if gather.packing != Packing():
        native = values.astype(gather.stored.newbyteorder("="), order="C", copy=False)
        values = gather.packing.decode(native, gather.dtype)
    values = values.astype(gather.dtype, order="C", copy=False)
    for place, axis in enumerate(gather.order):
        positions = gather.positions[axis]
        beyond = np.flatnonzero(positions.tail == OUTSIDE) + len(positions.head) + len(positions.run)
        beyond = np.concatenate([np.flatnonzero(positions.head == OUTSIDE), beyond])
        if len(beyond):
            values[(slice(None),) * place + (beyond,)] = gather.outside
    return values


def _joined(decoded: NDArray[np.uint8], gather: Gather) -> tuple[NDArray[Any], Gather]:
    """The chunks as one array, and the gather with its positions in that. Joining copies, so runs are cut out first."""
    rank = len(gather.grid)
    shape = (*gather.grid, *(gather.chunks[axis] for axis in gather.chunk_order))
    blocks = decoded[: math.prod(shape) * gather.stored.itemsize].view(gather.stored).reshape(shape)
    paired = [i for axis in range(rank) for i in (axis, rank + gather.chunk_order.index(axis))]
    index, positions = [slice(None)] * 2 * rank, list(gather.positions)
    for axis, (along, chunk) in enumerate(zip(gather.positions, gather.chunks, strict=True)):
        run = along.run
        if run and len(run) == len(along):
            first, last = run[0] // chunk, run[-1] // chunk
            origin = run[0] if first == last else first * chunk
            index[2 * axis] = slice(first, last + 1)
            if first == last:
                index[2 * axis + 1] = slice(run[0] % chunk, run[-1] % chunk + 1)
            positions[axis] = Positions(run=range(run.start - origin, run.stop - origin, run.step))
    cut: tuple[Any, ...] = (*index, ...)
    blocks = blocks.transpose(paired)[cut]
    lengths = [blocks.shape[2 * axis] * blocks.shape[2 * axis + 1] for axis in range(rank)]
    return blocks.reshape(lengths), replace(gather, positions=tuple(positions))


def _taken(values: NDArray[Any], axis: int, positions: Positions) -> NDArray[Any]:
    before: tuple[Any, ...] = (slice(None),) * axis
    run = positions.run
    middle = values[(*before, slice(run.start, run.stop, run.step))]
    if len(run) == len(positions):
        return middle
    head, tail = (values[(*before, listed)] for listed in (positions.head, positions.tail))
    return np.concatenate([head, middle, tail], axis) if len(positions) > len(positions.head) else head
