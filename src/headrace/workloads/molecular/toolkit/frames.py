"""A batch of frames, and what can be measured in it on either device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from headrace.errors import InputError
from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.periodic import Floats
from headrace.kernels import CudaSource, c_type
from headrace.workload import Array, Batch
from headrace.workloads.molecular.cpu import frames as loops
from headrace.workloads.molecular.toolkit.cells import MOST_PAIRS, NO_ARRAY, Pairs, Search, Space
from headrace.workloads.molecular.toolkit.finite import finite_rows
from headrace.workloads.molecular.toolkit.splits import Splits
from headrace.workloads.molecular.toolkit.superposition import Poses, Superposition

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
BOXES = "boxes"
"""The constant that holds each frame's box."""

BLOCK_THREADS = 256
_FEW_PAIRS = 100_000
_TOUCHING_ANGSTROMS = 4.5


@dataclass(frozen=True, eq=False)
class Setting:
    """What `System.plan` leaves as a plan's context, for `Frames.of`."""

    angstroms: float
    space: Space
    splits: Splits
    superposition: Superposition | None
    context: Any


class Frames:
    """Some frames on a device, with their boxes. `Frames.of(batch)` gives those of a batch.

    Atoms are given as arrays of indices from 0. Results are float64 arrays on the frames' device, in Å and
    degrees. Every step between two atoms is its shortest periodic image, in a box of any shape. A position that
    is NaN gives NaN, and so on a GPU does an index that is out of range.

    Args:
        batch: A batch of a plan that `System.plan` made. Molecules are taken as they lie in it.
        boxes: Each frame's vectors in Å, (frames, 3, 3), and zeros where it has none.

    Example:
        >>> frames = Frames.of_positions([[[1, 0, 0], [9, 0, 0]]], boxes=[10 * np.eye(3)])
        >>> frames.distances([0], [1]).tolist()
        [[2.0]]
    """

    def __init__(self, batch: Batch, boxes: Array) -> None:
        self._batch, self._boxes = batch, boxes
        self._setting: Setting = batch.context
        self._stored = batch["positions"]

    @classmethod
    def of(cls, batch: Batch) -> "Frames":
        """The frames of a batch whose plan `System.plan` made."""
        batch = batch.context.splits.mended(batch)
        if BOXES in batch.constants:
            return cls(batch, batch.constants[BOXES][batch.region["frame"]])
        return cls(batch, batch.xp.zeros((len(batch["positions"]), 3, 3)))

    @classmethod
    def of_positions(
        cls, positions: ArrayLike, boxes: ArrayLike | None = None, xp: ModuleType = np
    ) -> "Frames":
        """Frames from host arrays in Å, (frames, atoms, 3) and (frames, 3, 3). `xp` is `numpy` or `cupy`."""
        values = np.ascontiguousarray(positions, np.float64)
        vectors = (
            np.zeros((len(values), 3, 3)) if boxes is None else usable_boxes(np.asarray(boxes, np.float64))
        )
        if (
            values.ndim != 3
            or values.shape[2] != 3
            or not values.size
            or vectors.shape != (len(values), 3, 3)
        ):
            raise InputError(
                f"The positions have shape {values.shape} and the boxes {vectors.shape}. "
                "Give (frames, atoms, 3) and (frames, 3, 3)."
            )
        setting = Setting(1.0, space_of(vectors) or space_around(values[0]), Splits(), None, None)
        batch = Batch({"positions": xp.asarray(values)}, {"frame": slice(0, len(values))}, {}, setting, xp)
        return cls(batch, xp.asarray(vectors))

    def __len__(self) -> int:
        return len(self._stored)

    @property
    def xp(self) -> ModuleType:
        """`numpy` or `cupy`."""
        return self._batch.xp

    @property
    def context(self) -> Any:
        """What was given to `System.plan` as `context`."""
        return self._setting.context

    @property
    def space(self) -> Space:
        return self._setting.space

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What a CUDA kernel takes for FRAMES_PARAMETERS of frames.cuh."""
        return self._stored, *self._stored.shape[:2], float(self._setting.angstroms), self._boxes

    def split(self, length: int) -> Iterator["Frames"]:
        """The same frames, `length` at a time, for work whose temporaries are much larger than the frames."""
        for start in range(0, len(self), length):
            some = slice(start, start + length)
            yield Frames(replace(self._batch, inputs={"positions": self._stored[some]}), self._boxes[some])

    def of_points(self, points: Array) -> "Frames":
        """Other points, such as centres, in the same boxes. They are (frames, points, 3) in Å, on this device."""
        values = self.xp.ascontiguousarray(points, np.float64)
        if values.shape[::2] != (len(self), 3) or values.ndim != 3:
            raise ValueError(f"the points have shape {values.shape}, not ({len(self)}, points, 3)")
        setting = replace(self._setting, angstroms=1.0, superposition=None)
        return Frames(replace(self._batch, inputs={"positions": values}, context=setting), self._boxes)

    def positions(self, atoms: ArrayLike) -> Array:
        """The atoms' positions, (frames, atoms, 3)."""
        return self._stored.take(self._atoms(atoms), axis=1).astype(np.float64) * self._setting.angstroms

    def centres(self, atoms: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """The atoms' weighted mean, (frames, 3). They are taken as they lie, so plan with them `whole`."""
        chosen, xp = self._atoms(atoms), self.xp
        shares = None if weights is None else self._array(weights, np.float64)
        if shares is not None and len(shares) != len(chosen):
            raise ValueError(f"there are {len(shares)} weights for {len(chosen)} atoms")
        centres = xp.empty((len(self), 3))
        if xp is np:
            shares = np.ones(len(chosen)) if shares is None else shares
            loops.weighted_sums(self._stored, self._setting.angstroms, chosen, shares, centres)
            return centres / shares.sum()
        self.launch(
            CUDA,
            "find_centres",
            len(self),
            chosen,
            NO_ARRAY if shares is None else shares,
            len(chosen),
            centres,
        )
        return centres

    def finite(self, atoms: ArrayLike) -> Array:
        """For each frame, whether none of these atoms is NaN or infinite."""
        return finite_rows(self.centres(atoms), self.xp)[0]

    def steps(self, a: ArrayLike, b: ArrayLike, frames: ArrayLike | None = None) -> Array:
        """The vector from each atom of `a` to its partner in `b`: (frames, pairs, 3).

        With `frames`, each pair is measured only in its own frame, and the result lacks the first axis.
        """
        return self._measure(loops.STEPS, (a, b), frames)

    def distances(self, a: ArrayLike, b: ArrayLike, frames: ArrayLike | None = None) -> Array:
        """The lengths of `steps`: (frames, pairs), or with `frames`, (pairs,)."""
        return self._measure(loops.DISTANCES, (a, b), frames)

    def angles(self, a: ArrayLike, b: ArrayLike, c: ArrayLike, frames: ArrayLike | None = None) -> Array:
        """The angles at `b`, from 0 to 180, in the shape of `distances`."""
        return self._measure(loops.ANGLES, (a, b, c), frames)

    def dihedrals(
        self, a: ArrayLike, b: ArrayLike, c: ArrayLike, d: ArrayLike, frames: ArrayLike | None = None
    ) -> Array:
        """The torsions about `b` and `c`, from -180 to 180 with IUPAC's sign, in the shape of `distances`."""
        return self._measure(loops.DIHEDRALS, (a, b, c, d), frames)

    def neighbours(
        self,
        cutoff: float,
        a: ArrayLike,
        b: ArrayLike | None = None,
        *,
        apart: int = 0,
        ranks: ArrayLike | None = None,
        most: int = MOST_PAIRS,
    ) -> Pairs:
        """Find the pairs that are closer than `cutoff`, in time that grows as the atoms do.

        No atom is its own neighbour, and one whose position is NaN has none.

        Args:
            cutoff: In Å, and at most half the narrowest width of the box.
            a: The first group of atoms.
            b: The second. Without it, each pair within `a` is given once, with `first` below `second`.
            apart: Leaves out the pairs whose ranks differ by less.
            ranks: A number for every atom of the frames, such as its residue. By default its index.
            most: The most pairs that all the frames together may have.

        Returns:
            Each pair's frame, and its atoms' places in `a` and `b`.

        Raises:
            InputError: The cutoff does not fit the box, or there are too many pairs.
        """
        self.space.check_cutoff(cutoff, "The cutoff")
        first = self._atoms(a)
        second = first if b is None else self._atoms(b)
        numbers = None if ranks is None else self._array(ranks, np.int32)
        if numbers is not None and len(numbers) != self._stored.shape[1]:
            raise ValueError(f"there are {len(numbers)} ranks for {self._stored.shape[1]} atoms")
        if not len(first) or not len(second):
            return Pairs(first[:0], first[:0], first[:0])
        search = Search(self.space, cutoff, first, second, b is None, numbers, int(apart), most)
        if self.xp is np:
            return search.on_cpu(self._stored, self._setting.angstroms, self._boxes)
        return search.on_gpu(self.arguments)

    def least_distances(self, a: ArrayLike, b: ArrayLike) -> Array:
        """For each frame, the distance between the nearest atoms of two groups that share none."""
        first, second, xp = self._atoms(a), self._atoms(b), self.xp
        least = xp.where(self.finite(first) & self.finite(second), np.inf, np.nan)
        fits = not self.space.is_periodic or self.space.widths.min() > 2 * _TOUCHING_ANGSTROMS
        if fits and len(first) * len(second) > _FEW_PAIRS:  # Groups that touch need not try every pair.
            pairs = self.neighbours(_TOUCHING_ANGSTROMS, first, second)
            if len(pairs.frames):
                found = xp.full(len(self), np.inf)
                near = self.distances(first[pairs.first], second[pairs.second], pairs.frames)
                xp.minimum.at(found, pairs.frames, near)
                least = xp.where(xp.isnan(least), least, found)
        if xp is np:
            loops.least_distances(self._stored, self._setting.angstroms, self._boxes, first, second, least)
        else:
            self.launch(CUDA, "least_distances", len(self), first, len(first), second, len(second), least)
        return least

    def rmsd(self) -> Array:
        """Each frame's RMSD from the reference of the plan's `fit`, after superposition."""
        return self._poses().rmsd

    def superposed(self, atoms: ArrayLike) -> Array:
        """The atoms' positions, (frames, atoms, 3), once each frame is laid on the reference of the plan's `fit`.

        The centre of the fitted atoms is at the origin.
        """
        poses, chosen = self._poses(), self._atoms(atoms)
        if self.xp is np:
            with np.errstate(invalid="ignore", over="ignore"):
                centred = self.positions(chosen) - self._setting.angstroms * poses.centres[:, None]
                return centred @ poses.rotations
        moved = self.xp.empty((len(self), len(chosen), 3))
        blocks = -(-len(self) * len(chosen) // BLOCK_THREADS)
        self.launch(CUDA, "move_atoms", blocks, chosen, len(chosen), poses.centres, poses.rotations, moved)
        return moved

    def _poses(self) -> Poses:
        superposition = self._setting.superposition
        if superposition is None:
            raise ValueError("the plan has no fit: give System.plan a fit=system.fit(...)")
        return superposition.compute(self._batch) if self.xp is np else superposition.kernel(self._batch)

    def _measure(self, kind: int, groups: tuple[ArrayLike, ...], frames: ArrayLike | None) -> Array:
        atoms, xp = [self._atoms(group) for group in groups], self.xp
        chosen = None if frames is None else self._indices(frames, len(self))
        count = len(atoms[0])
        if any(len(each) != count for each in (*atoms, atoms[0] if chosen is None else chosen)):
            raise ValueError("the arrays of atoms and of frames must have one length")
        shape = (len(self), count) if chosen is None else (count,)
        out = xp.empty((*shape, 3) if kind == loops.STEPS else shape)
        if xp is np:
            on_host = (self._stored, self._setting.angstroms, self._boxes)
            frame_list = np.empty(0, np.int32) if chosen is None else chosen
            loops.measure(*on_host, frame_list, np.stack(atoms), kind, out.reshape(-1))
            return out
        total, unused = out.size // (3 if kind == loops.STEPS else 1), [NO_ARRAY] * (4 - len(atoms))
        arguments = (NO_ARRAY if chosen is None else chosen, *atoms, *unused, count, total, out)
        self.launch(CUDA, "measure", -(-total // BLOCK_THREADS), *arguments, MEASURE=kind)
        return out

    def launch(self, source: CudaSource, name: str, blocks: int, *arguments: Any, **macros: int) -> None:
        """Queue a kernel that begins with FRAMES_PARAMETERS, in blocks of `BLOCK_THREADS`."""
        real = c_type(self._stored.dtype)
        source.launch(name, blocks, BLOCK_THREADS, (*self.arguments, *arguments), 0, REAL=real, **macros)

    def _array(self, values: ArrayLike, dtype: DTypeLike) -> Array:
        array = self.xp.asarray(values, dtype, order="C")
        if array.ndim != 1:
            raise ValueError(f"an array of shape {array.shape} was given where a list is needed")
        return array

    def _atoms(self, atoms: ArrayLike) -> Array:
        return self._indices(atoms, self._stored.shape[1])

    def _indices(self, values: ArrayLike, size: int) -> Array:
        """Compiled loops do not check their indices, and checking those on a GPU would wait for it."""
        indices = self._array(values, np.int32)
        if self.xp is np and len(indices) and not 0 <= indices.min() <= indices.max() < size:
            raise IndexError(f"the indices go from {indices.min()} to {indices.max()}, but there are {size}")
        return indices


def usable_boxes(boxes: Floats) -> Floats:
    """With zeros wherever a frame has no box."""
    return np.where(periodic.is_periodic(boxes)[..., None, None], boxes, 0.0)


def space_of(boxes: Floats) -> Space | None:
    """That of `usable_boxes`, or None if no frame has one."""
    boxed = boxes[boxes.any(axis=(1, 2))]
    return Space(periodic.widths(boxed).min(axis=0), True) if len(boxed) else None


def space_around(positions: Floats) -> Space:
    finite = positions[np.isfinite(positions).all(axis=1)]
    extent = np.ptp(finite, axis=0) if len(finite) else np.zeros(3)
    # A molecule may turn, so no side counts as much thinner than the others.
    return Space(np.maximum(extent, min(extent.max(), 100.0)), False)
