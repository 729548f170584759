"""Molecules that a store holds split across the periodic boundary, or apart in different images.

A store that the importer has not checked is looked at in evenly spaced frames while a run is planned. If one of
them is split, every frame is mended as it is read. If none is, the frames between them are watched, and the run
warns if it meets a split.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.complexes import near_angstroms
from headrace.formats.trajectories.layout import CHECKED, WHOLE
from headrace.formats.trajectories.mending import Mender, Tally
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.kernels import CudaSource, c_type
from headrace.units import KiB, MiB
from headrace.workload import Array, Batch
from headrace.workloads.molecular.toolkit.topology import Topology
from headrace.workloads.molecular.toolkit.trajectory import Trajectory

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

# In a large trajectory, each frame that planning looks at costs a chunk's decoding.
_SMALL_BYTES = 16 * MiB
_SMALL_SAMPLE_FRAMES = 100
_LARGE_SAMPLE_FRAMES = 8

_NEIGHBOUR_ANGSTROMS = 10.0
_THREADS = 256
_BLOCK_BYTES = 512 * KiB
_PAIR_BYTES = 4 * 24  # both ends of a pair, the step between them, and that in box vectors
_MENDING_ATOM_BYTES = 200
_MENDING_BYTES = 64 * MiB  # the distances between the landmarks of the largest complex, at most
_NO_PAIRS = np.empty((0, 2), np.intp)

Pairs = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Splits:
    """What a run does about split molecules: mend every frame, watch some pairs of atoms, or nothing."""

    mender: Mender | None = None
    boxes: Floats | None = None
    """Of the frames analysed, in Å, where they are mended."""
    angstroms: float = 1.0
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The pairs to watch, and the inverse of each frame's box."""

    @property
    def looks_at_other_atoms(self) -> bool:
        """Mending and watching both do, so the frames must be decoded to their ends."""
        return bool(self.mender or self.constants)

    @property
    def scratch_bytes(self) -> int:
        """The temporaries of a batch that do not grow with it. Mending also takes a copy of the batch."""
        if self.mender:
            pairing_bytes = _MENDING_BYTES if self.mender.complex else 0
            return _MENDING_ATOM_BYTES * len(self.mender.molecule) + pairing_bytes
        if self.constants:
            return max(_BLOCK_BYTES, _PAIR_BYTES * len(self.constants["watched_pairs"]))
        return 0

    def mend_frame(self, trajectory: Trajectory, index: int, positions: Floats) -> None:
        """Change one frame of the store, in Å, as the run changes those that it analyses."""
        boxes = trajectory.boxes(range(index, index + 1)) if self.mender else None
        if self.mender and boxes is not None and periodic.is_periodic(boxes[0]):
            self.mender.mend(positions, boxes[0])

    def mended(self, batch: Batch) -> Batch:
        """The batch with whole molecules. Frames are mended on the host, one at a time."""
        if self.mender is None or self.boxes is None:
            return batch
        positions, boxes = batch["positions"].copy(), self.boxes[batch.region["frame"]]
        for index in np.flatnonzero(periodic.is_periodic(boxes)).tolist():
            frame = positions[index] if batch.xp is np else batch.xp.asnumpy(positions[index])
            in_angstroms = frame.astype(np.float64) * self.angstroms
            if self.mender.mend(in_angstroms, boxes[index]).moved:
                positions[index] = batch.xp.asarray((in_angstroms / self.angstroms).astype(frame.dtype))
        return replace(batch, inputs={"positions": positions})

    def count_frames(self, batch: Batch) -> Array:
        """The number of frames in which a watched pair is split."""
        positions, pairs = batch["positions"], batch.constants["watched_pairs"]
        inverses = batch.constants["inverse_boxes"][batch.region["frame"]]
        split = batch.xp.zeros(len(positions), np.int32)
        if batch.xp is np:
            length = max(1, _BLOCK_BYTES // (_PAIR_BYTES * len(pairs)))
            for start in range(0, len(positions), length):
                frames = slice(start, start + length)
                split[frames] = _any_split(positions[frames], pairs, inverses[frames])
        else:
            arguments = (positions, *positions.shape[:2], pairs, len(pairs), inverses, split)
            blocks = -(-len(positions) * len(pairs) // _THREADS)
            CUDA.launch("mark_splits", blocks, _THREADS, arguments, REAL=c_type(positions.dtype))
        return split.sum(dtype=np.int64)


def find_splits(topology: Topology, atoms: Indices) -> Splits:
    """Look for splits in the molecules that hold these atoms, warn of any, and decide what the run does."""
    trajectory = topology.trajectory
    attrs, warn = trajectory.positions.attrs, trajectory.source.warn
    if (attrs.get(CHECKED) and not topology.path) or not trajectory.box:  # a file may know more bonds
        return Splits()
    bonds, sample = topology.bonds, _Sample(trajectory)
    if not sample.frames:
        return Splits()
    if not len(bonds) and not topology.labels.has_residues:
        _warn_if_neighbours_are_split(trajectory, sample, atoms)
        return Splits()

    mender = Mender(topology.labels, bonds, atoms, sample.positions[0], sample.boxes[0])
    selected = np.isin(mender.molecule, mender.molecule[atoms])
    links = mender.links[selected[mender.links[:, 0]]]
    contacts = _contacts(mender, sample, selected)
    split_frame = sample.first_split([np.concatenate([links, each]) for each in contacts])
    for warning in mender.complex_warnings():
        warn(warning)

    if split_frame is None:
        if len(sample.all_frames) == len(trajectory.frames):
            return Splits()
        if attrs.get(WHOLE) and not topology.path:
            links = mender.guessed_links[selected[mender.guessed_links[:, 0]]]
        lasting = contacts[0][sample.stay_within(contacts[0], near_angstroms(sample.boxes[0]))]
        return _watching(trajectory, np.concatenate([links, lasting]))

    found = f"Molecules are split across the periodic boundary (as in frame {split_frame})"
    if attrs.get(CHECKED) is False or (attrs.get(WHOLE) is False and trajectory.beside("bonds")):
        warn(
            f"{found}, which inflates RMSD, Rg and RMSF. To have them made whole, leave out --no-unwrap when "
            "importing, and -s unwrap=false when running on files."
        )
        return Splits()
    tally, changed = Tally(), False
    for frame, positions, box in zip(sample.frames, sample.positions, sample.boxes, strict=True):
        stored = positions[atoms]
        tally.add(frame, mender.mend(positions, box))
        changed |= not np.array_equal(stored, positions[atoms], equal_nan=True)
    problems = mender.bond_warnings() + tally.warnings()
    for warning in problems:
        warn(warning)
    if problems and not changed and len(sample.all_frames) == len(trajectory.frames):
        return Splits()
    warn(
        f"{found}, so each frame is mended as it is read, which is slow. "
        "`headrace import trajectory` does that once and for all."
    )
    return Splits(mender, trajectory.boxes(trajectory.frames), trajectory.angstroms)


class _Sample:
    """Evenly spaced frames among those analysed. Frames without a box are left out."""

    def __init__(self, trajectory: Trajectory) -> None:
        frames = trajectory.frames
        large = len(frames) * trajectory.frame_bytes > _SMALL_BYTES
        affordable = max(2, _SMALL_BYTES // trajectory.frame_bytes)
        most = min(_LARGE_SAMPLE_FRAMES, affordable) if large else _SMALL_SAMPLE_FRAMES
        self.all_frames = frames[:: max(1, (len(frames) - 1) // (most - 1))]
        boxes = trajectory.boxes(self.all_frames)
        assert boxes is not None
        boxed = np.flatnonzero(periodic.is_periodic(boxes))
        positions = trajectory.read(self.all_frames)
        self.frames = [self.all_frames[index] for index in boxed]
        self.positions, self.boxes = [positions[index] for index in boxed], boxes[boxed]

    def first_split(self, pairs_of_frames: list[Pairs]) -> int | None:
        for index, pairs in enumerate(pairs_of_frames):
            steps = periodic.steps_between(self.positions[index], pairs)
            if len(periodic.crossings(steps, self.boxes[index]).rows):
                return self.frames[index]
        return None

    def stay_within(self, pairs: Pairs, angstroms: float) -> NDArray[np.bool_]:
        """Whether each pair is that near in every frame, in its nearest image."""
        near = np.ones(len(pairs), bool)
        for positions, box in zip(self.positions, self.boxes, strict=True):
            steps = periodic.shortest(periodic.steps_between(positions, pairs), box)
            near &= ~(np.linalg.norm(steps, axis=1) > angstroms)
        return near


def _contacts(mender: Mender, sample: _Sample, selected: NDArray[np.bool_]) -> list[Pairs]:
    """For each frame, pairs of atoms by which the selected solute molecules are bound to one another."""
    if len(mender.wanted_solutes) < 2 or mender.complex is None:
        return [_NO_PAIRS] * len(sample.frames)
    if mender.complex.is_fixed:
        # No contact is the right one, but a molecule that leaps shows in any contact of the first frame.
        first = mender.complex.arrange(sample.positions[0], sample.boxes[0]).contacts
        steps = periodic.steps_between(sample.positions[0], first)
        uncut = np.delete(first, periodic.crossings(steps, sample.boxes[0]).rows, axis=0)
        return [uncut[selected[uncut].all(axis=1)]] * len(sample.frames)
    contacts = []
    for positions, box in zip(sample.positions, sample.boxes, strict=True):
        arrangement = mender.complex.arrange(positions, box)
        bound = arrangement.contacts[arrangement.distances < near_angstroms(box)]
        contacts.append(_between_selected(bound, mender.molecule, selected))
    return contacts


def _between_selected(contacts: Pairs, molecule: NDArray[np.intp], selected: NDArray[np.bool_]) -> Pairs:
    """Prune a tree of contacts to those on the way from one selected molecule to another."""
    while len(contacts):
        _, index, degrees = np.unique(molecule[contacts], return_inverse=True, return_counts=True)
        dead_end = (degrees[index].reshape(-1, 2) == 1) & ~selected[contacts]
        if not dead_end.any():
            break
        contacts = contacts[~dead_end.any(axis=1)]
    return contacts


def _warn_if_neighbours_are_split(trajectory: Trajectory, sample: _Sample, atoms: Indices) -> None:
    """With neither bonds nor residues, atoms that follow one another and stay near are taken to belong together."""
    ordered = np.unique(atoms).astype(np.intp)
    pairs = np.column_stack([ordered[:-1], ordered[1:]])
    pairs = pairs[sample.stay_within(pairs, min(_NEIGHBOUR_ANGSTROMS, near_angstroms(sample.boxes[0])))]
    if len(pairs) < len(ordered) / 2:
        return  # a liquid of single atoms, some of which are near by chance
    frame = sample.first_split([pairs] * len(sample.frames))
    if frame is not None:
        trajectory.source.warn(
            f"Molecules seem to be split across the periodic boundary (as in frame {frame}), which inflates RMSD, "
            "Rg and RMSF. The input has no bonds to make them whole by: add --topology FILE."
        )


def _watching(trajectory: Trajectory, pairs: Pairs) -> Splits:
    boxes = trajectory.boxes(trajectory.frames) if len(pairs) else None
    if boxes is None:
        return Splits()
    boxed = periodic.is_periodic(boxes)
    inverses = np.zeros(boxes.shape, np.float32)
    inverses[boxed] = np.linalg.inv(boxes[boxed]) * trajectory.angstroms
    return Splits(constants={"watched_pairs": pairs.astype(np.int32), "inverse_boxes": inverses})


def _any_split(positions: NDArray[Any], pairs: Indices, inverses: NDArray[np.float32]) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore", over="ignore"):
        fractions = periodic.steps_between(positions, pairs) @ inverses
        np.abs(fractions, out=fractions)
        return np.asarray(((fractions > 0.5) & (fractions < np.inf)).any(axis=(1, 2)))
