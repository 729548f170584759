"""The neighbour search: a cell list whose time and memory grow as the atoms do, in any box or in none.

Space is cut into cells at least one cutoff wide, along the box's own vectors. A protein fills few cells of its
box, so the grid is folded: cells whose numbers differ by the number of *buckets* along each axis share a bucket.
An atom meets those of its own bucket and the 26 around it. Those from a distant cell just fail the test.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import InputError
from headrace.formats.trajectories.periodic import Floats
from headrace.kernels import CudaSource, c_type
from headrace.workload import Array
from headrace.workloads.molecular.cpu.frames import find_pairs

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS = 128
NO_ARRAY = np.uintp(0)

LISTED_ATOM_BYTES = 96
"""What a search takes for each atom of each frame, beside its pairs."""
PAIR_BYTES = 12
MOST_PAIRS = 1 << 28

_BUCKETS_PER_ATOM = 2
_USUAL_NEIGHBOURS, _FEW_PAIRS = 4, 1 << 19  # A search that finds more than both runs again, with more room.
_MOST_LISTED = 1 << 29  # keeps the buckets' numbers inside int32
_DENSEST_ATOMS_PER_CUBIC_ANGSTROM = 0.12  # a protein's core, with its hydrogens


class Pairs(NamedTuple):
    """Pairs of atoms, as three int32 arrays of one length.

    On a GPU they come in no order; on the CPU, by frame and `first`.

    Example:
        >>> from headrace.molecular import Frames
        >>> pairs = Frames.of_positions([[[0, 0, 0], [9, 0, 0], [0, 1, 0]]]).neighbours(2.0, [0, 1, 2])
        >>> pairs.frames.tolist(), pairs.first.tolist(), pairs.second.tolist()
        ([0], [0], [2])
    """

    frames: Array
    """The frame of each pair, counted within the frames that were searched."""
    first: Array
    """The place of one atom in the first group."""
    second: Array
    """The place of the other in the second group."""


class Space(NamedTuple):
    """The shape that a grid is fitted to."""

    widths: Floats
    """In Å: the narrowest that any frame's box has along each vector, or without a box, the atoms' extent."""
    is_periodic: bool

    def check_cutoff(self, cutoff: float, what: str) -> None:
        """`what` names the distance, for the message."""
        if not 0 < cutoff < math.inf:
            raise InputError(f"{what} is {cutoff:g} Å. Give a distance above 0.")
        if self.is_periodic and cutoff > self.widths.min() / 2:
            raise InputError(
                f"{what} is {cutoff:g} Å, which is more than half the narrowest width of the box, "
                f"{self.widths.min():g} Å. Use a shorter one, or ignore the box with periodic=false."
            )

    def buckets(self, cutoff: float, atom_count: int) -> tuple[int, int, int]:
        cells = np.clip(np.floor(self.widths / (cutoff * (1 + 1e-6))), 1, 1 << 20)
        buckets = cells.copy()
        while buckets.prod() > max(_BUCKETS_PER_ATOM * atom_count, 1):
            buckets[buckets.argmax()] = np.floor(buckets.max() * 0.9)
        # A periodic grid has a whole number of folds, and its cells widen to take up what is left over.
        x, y, z = (cells // np.ceil(cells / buckets)).astype(int).tolist()
        return x, y, z


def most_neighbours(cutoff: float, atom_count: int, share: float = 1.0) -> int:
    """How many of a group lie around one atom in dense matter, if its kind of atom makes up `share` of that."""
    volume = 4 / 3 * math.pi * cutoff**3
    return min(math.ceil(volume * share * _DENSEST_ATOMS_PER_CUBIC_ANGSTROM), atom_count)


def list_on_gpu(frames: tuple[Any, ...], space: Space, cutoff: float, atoms: Array) -> tuple[Any, ...]:
    """List the atoms of all frames by bucket. `frames` and the result are arguments for cells.cuh."""
    import cupy

    positions, total = frames[0], len(frames[0]) * len(atoms)
    if total > _MOST_LISTED:
        raise InputError(f"A search of {total:,} positions at once is too large. Lower --batch-size.")
    buckets = space.buckets(cutoff, len(atoms))
    grid, listed = (float(cutoff), *buckets), cupy.empty((total, 4), np.float32)

    def launch(starts: Array, fills: int) -> None:
        arguments = (*frames, *grid, starts, listed, atoms, len(atoms))
        blocks = -(-total // THREADS)
        CUDA.launch("list_atoms", blocks, THREADS, arguments, REAL=c_type(positions.dtype), FILLS=fills)

    sizes = cupy.zeros(len(positions) * math.prod(buckets) + 1, np.int32)
    launch(sizes, 0)
    starts = cupy.cumsum(sizes, dtype=np.int32)
    launch(starts, 1)
    return *grid, starts, listed


class Search(NamedTuple):
    """The arguments of `Frames.neighbours`, with the arrays on the frames' device."""

    space: Space
    cutoff: float
    a: Array
    b: Array
    one_group: bool
    ranks: Array | None
    apart: int
    most: int

    def on_gpu(self, frames: tuple[Any, ...]) -> Pairs:
        import cupy

        positions, cells = frames[0], list_on_gpu(frames, self.space, self.cutoff, self.b)
        ranks = NO_ARRAY if self.ranks is None else self.ranks
        groups = (self.a, len(self.a), self.b, int(self.one_group), ranks, self.apart)

        def fill(found: Array) -> int:
            total, blocks = cupy.zeros(1, np.uint64), -(-len(positions) * len(self.a) // THREADS)
            arguments = (*frames, *cells, *groups, found.shape[1], total, *found)
            CUDA.launch("find_pairs", blocks, THREADS, arguments, REAL=c_type(positions.dtype))
            return int(total[0])

        return self._pairs(fill, len(positions), cupy)

    def on_cpu(self, positions: Array, angstroms: float, boxes: Floats) -> Pairs:
        buckets, count = self.space.buckets(self.cutoff, len(self.b)), len(self.b)
        starts, listed = np.empty(math.prod(buckets) + 1, np.int64), np.empty((3, count))
        scratch = (starts, listed, np.empty(count, np.int32), np.empty(count))
        ranks = np.empty(0, np.int32) if self.ranks is None else self.ranks
        asked = (float(self.cutoff), buckets, self.a, self.b, self.one_group, ranks, self.apart, self.most)
        fill = functools.partial(find_pairs, positions, angstroms, boxes, *asked, *scratch)
        return self._pairs(fill, len(positions), np)

    def _pairs(self, fill: Callable[[Array], int], frame_count: int, xp: ModuleType) -> Pairs:
        """`fill` writes as many pairs as it has room for, and returns how many there are."""
        centres = frame_count * len(self.a)
        dense = centres * most_neighbours(self.cutoff, len(self.b))
        room = min(dense, max(_USUAL_NEIGHBOURS * centres, _FEW_PAIRS), self.most)
        while True:
            found = xp.empty((3, room), np.int32)
            total = fill(found)
            if total > self.most:
                raise InputError(
                    f"More than {self.most:,} pairs of atoms lie within {self.cutoff:g} Å in a few frames. Check "
                    "the unit of the positions, and that no frame has all atoms in one place."
                )
            if total <= room:
                return Pairs(*found[:, :total])
            room = total
