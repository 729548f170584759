"""Where a store keeps its trajectory, and in what units: headrace's own layout, ZarrMD, or a bare array."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.trajectories.periodic import Floats
from headrace.source import Source, Variable
from headrace.workload import Input

ANGSTROMS = {"angstrom": 1.0, "ångström": 1.0, "ångstrom": 1.0, "å": 1.0, "a": 1.0}
ANGSTROMS |= {"nm": 10.0, "nanometer": 10.0, "nanometre": 10.0, "pm": 0.01, "picometer": 0.01}
PICOSECONDS = {"ps": 1.0, "picosecond": 1.0, "fs": 1e-3, "femtosecond": 1e-3, "ns": 1e3, "nanosecond": 1e3}
PICOSECONDS |= {"akma": 0.04888821}

_ZARRMD = re.compile(r"(.*/|)position/value")


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The frames of a store that a workload was asked for."""

    source: Source
    positions: Variable
    frames: range

    @classmethod
    def open(cls, source: Source, name: str | None, frames: slice) -> "Trajectory":
        positions = source.variable(name or _find_positions(source)).named("frame", "atom", "xyz")
        if positions.shape[2] != 3 or 0 in positions.shape or positions.dtype.kind not in "fiu":
            raise InputError(
                f"{positions.name!r} is {positions.dtype} of shape {positions.shape}, but a trajectory is "
                "numbers of shape (frames, atoms, 3). Give a trajectory file, such as md.xtc."
            )
        chosen = range(positions.shape[0])[frames]
        if not chosen:
            raise InputError(
                f"start={frames.start} and stop={frames.stop} leave none of the {positions.shape[0]} frames. "
                "Frames count from 0, and stop is left out."
            )
        return cls(source, positions, chosen)

    @property
    def atom_count(self) -> int:
        return self.positions.shape[1]

    @property
    def angstroms(self) -> float:
        """The length of one stored unit."""
        return _unit(self.positions, ANGSTROMS, 1.0)

    @property
    def input(self) -> Input:
        """Every atom, as stored where possible: equal for all workloads, so they share it without a gather."""
        positions = self.positions
        # A Zarr v2 fill value of 0 reads as a mask, but a coordinate of 0 is real.
        packed = positions.packing.rescales or any(positions.packing.missing)
        plain = positions.dtype in (np.float32, np.float64) and not packed
        every_frame = len(self.frames) == positions.shape[0]
        return Input(
            positions, None if plain else np.float64, select={} if every_frame else {"frame": self.frames}
        )

    @property
    def frame_bytes(self) -> int:
        """The size of one frame as `compute` gets it."""
        return self.atom_count * 3 * np.dtype(self.input.dtype or self.positions.dtype).itemsize

    def beside(self, name: str) -> Variable | None:
        """An array of the group that holds the positions."""
        zarrmd = _ZARRMD.fullmatch(self.positions.name)
        path = (zarrmd[1] if zarrmd else "".join(self.positions.name.rpartition("/")[:2])) + name
        return self.source.variable(path) if path in self.source else None

    def read(self, frames: range) -> Floats:
        """The positions of a few frames, in Å."""
        stored = self.source.read(self.positions, _slice(frames))
        values = self.positions.packing.decode(stored, np.float64) if self.input.dtype else stored
        return np.asarray(np.multiply(values, self.angstroms, dtype=np.float64))

    def labels(self) -> dict[str, range | NDArray[Any]]:
        """The `frame` column, and `time` in ps where it is stored."""
        time = self.beside("time") or self.beside("position/time")
        if time is None:
            return {"frame": self.frames}
        if time.shape == ():  # H5MD's fixed interval
            times = float(self.source.read(time)) * np.array(self.frames) + time.attrs.get("offset", 0)
        else:
            self._check_shape(time, [()])
            times = time.packing.decode(self.source.read(time, _slice(self.frames)), np.float64)
        return {"frame": self.frames, "time": times * _unit(time, PICOSECONDS, 1.0)}

    @cached_property
    def box(self) -> Variable | None:
        return self.beside("box") or self.beside("box/edges/value") or self.beside("box/edges")

    def boxes(self, frames: range) -> Floats | None:
        """(frames, 3, 3) in Å, rows being the vectors. A store may hold one box for all, or only the lengths."""
        box = self.box
        if box is None:
            return None
        if box.shape in ((3,), (3, 3)) and not box.name.endswith("/value"):
            stored = self.source.read(box)[None]
        else:
            self._check_shape(box, [(3, 3), (3,)])
            stored = self.source.read(box, _slice(frames))
        vectors = stored if stored.ndim == 3 else stored[:, None] * np.eye(3)
        scale = _unit(box, ANGSTROMS, self.angstroms) * box.packing.scale
        return np.broadcast_to(vectors, (len(frames), 3, 3)).astype(np.float64, order="C") * scale

    def _check_shape(self, variable: Variable, per_frame: list[tuple[int, ...]]) -> None:
        shapes = [(self.positions.shape[0], *shape) for shape in per_frame]
        if variable.shape not in shapes:
            raise InputError(
                f"{variable.name!r} has shape {variable.shape}, but the positions call for {shapes[0]}. "
                "Write it again with an entry for each frame, or remove it."
            )


def _slice(frames: range) -> slice:
    return slice(frames.start, frames.stop, frames.step)


def _find_positions(source: Source) -> str:
    if "positions" in source:
        return "positions"
    names = source.names()
    found = [name for name in names if _ZARRMD.fullmatch(name)] or names
    if len(found) != 1:
        raise InputError(
            f"{source.location} has no array 'positions', and could mean any of: {', '.join(found[:12])}. "
            "Name one with -p variable=NAME, or give a trajectory file, such as md.xtc."
        )
    return found[0]


def _unit(variable: Variable, factors: dict[str, float], default: float) -> float:
    unit = variable.attrs.get("units") or variable.attrs.get("unit")
    if not unit:
        return default
    word = str(unit).strip().lower()
    factor = factors.get(word) or factors.get(word.removesuffix("s"))
    if factor is None:
        raise InputError(
            f"{variable.name!r} is in {unit!r}, a unit that headrace does not know. "
            f"Set its `units` attribute to one of: {', '.join(factors)}."
        )
    return factor
