"""Trajectory files as the arrays of a trajectory store."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.codecs import xtc
from headrace.errors import InputError
from headrace.formats.sharing import shared
from headrace.formats.trajectories import periodic
from headrace.formats.trajectories.files import (
    Clock,
    begins_with_topology,
    stretched_bonds_warning,
    structure_warning,
)
from headrace.formats.trajectories.layout import CHECKED, MISSING_BONDS, WATER_ATOMS, WHOLE
from headrace.formats.trajectories.links import missing_bonds_warning
from headrace.formats.trajectories.mending import Mender, Tables
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.readers.base import System
from headrace.formats.trajectories.readers.text import EndsInsideFrameError
from headrace.formats.trajectories.structures import Indices, place, protein_warnings, select_atoms
from headrace.sources.arrays import Contents, FileArray, held_array
from headrace.sources.options import TrajectoryOptions
from headrace.sources.trajectories import mending
from headrace.sources.trajectories.atoms import Atoms, DescribedAtoms
from headrace.sources.trajectories.frame_file import FrameReader
from headrace.sources.trajectories.indexing import Indexed, indexed
from headrace.sources.trajectories.keeping import Arrays, Facts, Keep, kept
from headrace.sources.trajectories.named_file import NamedFile
from headrace.sources.trajectories.positions import ATOM_BYTES, Positions
from headrace.storage.kept import kept_folder
from headrace.storage.zarr.notes import ATTRIBUTE as WARNINGS
from headrace.units import MiB

CHUNK_BYTES = 1 * MiB
"""Small enough that a batch gives a GPU's decoder hundreds of chunks, large enough that each is worth a read."""


def describe(
    locations: Sequence[str | Path], options: TrajectoryOptions, cache: Path | None, keep: Keep = kept_folder
) -> Contents:
    """What some trajectory files hold. Only headers are read, and only once, where the format allows that.

    Args:
        locations: The files, in their order in time. A topology may come first among them.
        options: How to read them.
        cache: A folder that keeps what is read from a server.
        keep: Keeps indexes, parsed topologies and tables; by default under `HEADRACE_HOME`.

    Raises:
        InputError: A file is missing, of no known format, damaged, cut short, or of other atoms.
    """
    # No slower route can stand in for these loops, so a first run compiles them while it parses and indexes.
    if any(str(location).lower().endswith(".xtc") for location in locations):
        shared("compiling", lambda: xtc, xtc.start_compiling)
    if options.unwrap and options.topology:
        shared("compiling", lambda: mending, mending.start_compiling)
    trajectory = _Trajectory(locations, options, cache, keep)
    (selected, selection_warnings), boxes = trajectory.selected(), trajectory.boxes
    clock = Clock()
    times = np.concatenate([clock.read(part.times, part.frames.location) for part in trajectory.parts])
    warnings = [*trajectory.atoms.warnings, *(each for part in trajectory.parts for each in part.warnings)]
    if trajectory.left_out:
        warnings.append(f"The last file, {trajectory.left_out}, was left out: it holds no whole frame yet.")
    warnings += clock.warnings + trajectory.structure_warnings() + trajectory.topology_warnings()
    warnings += selection_warnings

    chunk_frames = max(1, min(len(times), CHUNK_BYTES // (len(selected) * ATOM_BYTES)))
    files = tuple(part.frames for part in trajectory.parts)
    opener = Positions(files, trajectory.atoms.count, selected, chunk_frames)
    attrs: dict[str, Any] = {"units": "angstrom", WHOLE: False, CHECKED: False}
    if options.unwrap:
        tables, mending_attrs, mending_warnings = trajectory.mending(selected)
        attrs, warnings = {"units": "angstrom", **mending_attrs}, warnings + mending_warnings
        opener = replace(opener, tables=tables, boxes=boxes) if tables else opener
    water_count = trajectory.atoms.count_water(selected)
    if 0 < water_count < len(selected):
        attrs[WATER_ATOMS] = water_count
    if warnings:
        attrs[WARNINGS] = list(dict.fromkeys(warnings))

    arrays = trajectory.atoms.arrays(selected)
    shape, chunks = (len(times), len(selected), 3), (chunk_frames, len(selected), 3)
    arrays["positions"] = FileArray(("frame", "atom", "xyz"), shape, chunks, np.dtype("f4"), attrs, opener)
    if not np.isnan(boxes[:, 0, 0]).all():
        arrays["box"] = held_array(
            boxes.astype(np.float32), ("frame", "vector", "xyz"), {"units": "angstrom"}
        )
    if not np.isnan(times).all():
        arrays["time"] = held_array(times, ("frame",), {"units": "ps"})
    names = {"files": [file.name for file in trajectory.files], "topology": trajectory.topology.name}
    record = {"kind": "trajectory", **names, "select": options.select}
    return Contents(arrays, {"headrace": record}, (attrs[MISSING_BONDS],) if MISSING_BONDS in attrs else ())


class _Trajectory:
    """The files' atoms and frames, and what follows from the two."""

    def __init__(
        self, locations: Sequence[str | Path], options: TrajectoryOptions, cache: Path | None, keep: Keep
    ) -> None:
        if not locations:
            raise InputError("No trajectory file was given. Name one, such as run.xtc.")
        self._select, self._cache, self._keep = options.select, cache, keep
        self.left_out: str | Path | None = None
        """The last file of a series, if the simulation has only just opened it."""
        is_series = len(locations) > 1 and Path(locations[-1]).suffix == Path(locations[-2]).suffix
        if is_series and _is_empty(locations[-1]):
            *locations, self.left_out = locations
        self.files = files = [NamedFile(location, "trajectory", cache, keep) for location in locations]
        self.topology, self.parts = files[0], list[Indexed]()
        self._frames: dict[tuple[int, int], NDArray[np.float32]] = {}
        self.atoms: Atoms
        if options.topology is not None:
            self.topology = NamedFile(options.topology, "topology", cache, keep)
            self.atoms = DescribedAtoms(self.topology, "topology", False, keep)
        elif begins_with_topology([file.reader for file in files]):
            self.atoms = DescribedAtoms(files.pop(0), "topology", True, keep)
        elif all(file.reader.has_index for file in files):  # These formats hold nothing but frames.
            self.parts.append(indexed(files[0], None, files[0], keep))
            self.atoms = Atoms(System(self.parts[0].atom_count))
        else:
            self.atoms = DescribedAtoms(files[0], "trajectory", False, keep)
        for file in files[len(self.parts) :]:
            try:
                self.parts.append(indexed(file, self.atoms.system, self.topology, keep))
            except InputError as error:
                ends_the_series = is_series and self.parts and file is files[-1] and not self.left_out
                if not (ends_the_series and isinstance(error.__cause__, EndsInsideFrameError)):
                    raise
                self.left_out = files.pop().location
        self._first_frames = np.cumsum([0] + [len(part.times) for part in self.parts])
        self.boxes = np.concatenate([part.boxes for part in self.parts])
        self.boxes[~periodic.is_periodic(self.boxes)] = np.nan

    def selected(self) -> tuple[Indices, list[str]]:
        """The atoms, and the warnings about their selection."""
        select = self._select
        if select is None:
            return np.arange(self.atoms.count, dtype=np.int32), []

        def apply(folder: Path) -> tuple[Arrays, Facts]:
            place(self.atoms.universe, self._frame(0, 0), self.boxes[0])
            atoms = select_atoms(self.atoms.universe, select, "select")
            return {"atoms": atoms}, {"warnings": protein_warnings(self.atoms.universe, select)}

        found = kept(self._keep, "selections", self._key(0), apply)
        return found.arrays["atoms"], found.facts.get("warnings", [])

    def structure_warnings(self) -> list[str]:
        """About single structures among the trajectory's files. A series of snapshots alone is no slip."""
        if all(file.reader.describes_atoms for file in self.files):
            return []
        return [
            structure_warning(file.location, frame)
            for file, part, frame in zip(self.files, self.parts, self._first_frames, strict=False)
            if file.reader.describes_atoms and len(part.times) == 1
        ]

    def topology_warnings(self) -> list[str]:
        """About a topology whose bonds do not suit the first frame."""

        def check(folder: Path) -> tuple[Arrays, Facts]:
            bonds = self.atoms.bonds_to_hydrogen
            box = None if np.isnan(self.boxes[0, 0, 0]) else self.boxes[0]
            warning = stretched_bonds_warning(bonds, self._frame(0, 0), box) if len(bonds) else None
            return {}, {"warning": warning}

        if not len(self.atoms.bonds):
            return []
        warning = kept(self._keep, "bonds", self._key(0), check).facts["warning"]
        return [warning] if warning else []

    def mending(self, selected: Indices) -> tuple[Tables | None, Facts, list[str]]:
        """The tables, if anything can be mended, the attributes that say so, and the warnings."""
        boxed = np.flatnonzero(~np.isnan(self.boxes[:, 0, 0]))
        if not len(boxed):
            return None, _wholeness(len(self.atoms.bonds) > 0), []
        part = int(np.searchsorted(self._first_frames, boxed[0], side="right")) - 1

        def work_out(folder: Path) -> tuple[Arrays, Facts]:
            frame = self._frame(part, int(boxed[0] - self._first_frames[part]))
            return self._work_out_mending(selected, frame, self.boxes[boxed[0]])

        arrays, facts, _ = kept(self._keep, "mending", self._key(part), work_out)
        return Tables(**arrays) if arrays else None, facts["attrs"], facts["warnings"]

    def _work_out_mending(self, selected: Indices, frame: NDArray[Any], box: Floats) -> tuple[Arrays, Facts]:
        labels, bonds = self.atoms.labels, self.atoms.bonds_with_virtual_sites()
        mender = Mender(labels, bonds, selected, frame, box)
        attrs: dict[str, Any] = _wholeness(len(mender.links) > 0)
        warning = missing_bonds_warning(labels, bonds, mender.links, selected)
        if warning:
            attrs[MISSING_BONDS] = warning
        if not len(mender.links):
            return {}, {"attrs": attrs, "warnings": []}
        warnings = mender.bond_warnings() + mender.complex_warnings()
        return mender.tables()._asdict(), {"attrs": attrs, "warnings": warnings}

    def _key(self, part: int) -> list[Any]:
        """For what rests on the atoms, the selection and one frame of this part."""
        return [self.atoms.key, self._select, self.files[0].key, self.files[part].key]

    def _frame(self, part: int, row: int) -> NDArray[np.float32]:
        """Every atom of one frame, as it is stored. Several checks ask for the same one."""
        if (part, row) not in self._frames:
            self._frames[part, row] = self._read_frame(part, row)
        return self._frames[part, row].copy()

    def _read_frame(self, part: int, row: int) -> NDArray[np.float32]:
        reader, rows = FrameReader(self.parts[part].frames, self.atoms.count, self._cache), np.array([row])
        ranges, frames = reader.ranges(rows), np.empty((1, self.atoms.count, 3), np.float32)
        packed = np.empty(ranges.total_bytes, np.uint8)
        reader.read(ranges, packed)
        reader.decode(rows, ranges, packed, frames)
        return np.asarray(frames[0])


def _is_empty(location: str | Path) -> bool:
    return os.path.isfile(location) and not Path(location).stat().st_size  # noqa: PTH113 (It may be a URL.)


def _wholeness(has_links: bool) -> dict[str, Any]:
    return {WHOLE: True, CHECKED: True} if has_links else {WHOLE: False}
