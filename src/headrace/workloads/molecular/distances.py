"""Distances between groups of atoms over time."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from headrace.errors import InputError
from headrace.formats.trajectories.structures import Indices
from headrace.outputs import Rows, Sum
from headrace.source import Source
from headrace.workload import Array, Batch, Plan
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAnalysis, with_split_frames
from headrace.workloads.molecular.toolkit.cells import LISTED_ATOM_BYTES
from headrace.workloads.molecular.toolkit.finite import finite_rows
from headrace.workloads.molecular.toolkit.frames import Frames
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.weights import Weighting, Weights

_Group = tuple[int, ...] | str
_TAKEN_NAMES = ("frame", "time", "store", "nan_frames", "")
_SEARCH_ATOM_BYTES = 4 * LISTED_ATOM_BYTES  # with the pairs where two groups touch
_FRAME_BYTES = 256
_CENTRES = {"mass": "centres of mass", "none": "geometric centres"}


class Distances(TrajectoryAnalysis):
    """The distance between each of some pairs of groups, in each frame.

    Result:
        A table with a row for each frame and a column for each pair, in Å.

    Raises:
        InputError: A selection is empty, a centre needs masses that are unknown, or two groups overlap in `min`.

    Example:
        >>> result = headrace.run(Distances(pairs={"ends": [[0], [29]]}), "md.zarr", "out")
        >>> result.table().column_names
        ['frame', 'ends']
    """

    pairs: Annotated[dict[str, tuple[_Group, _Group]], Field(min_length=1)]
    """For each column's name, two selections or lists of indices, as in `{"lid": ["resid 1-29", [4, 9]]}`."""
    mode: Literal["center", "min"] = "center"
    """`center`: between the centres of mass. `min`: between the nearest atoms."""
    weights: Weights = "mass"
    """`mass`, or `none` for geometric centres."""
    periodic: bool = True
    """Whether distances are minimum-image where there is a box."""

    @field_validator("pairs", mode="before")
    @classmethod
    def _named_pairs(cls, pairs: Any) -> Any:
        """A single atom needs no list of its own."""
        if not isinstance(pairs, dict) or not all(isinstance(pair, list | tuple) for pair in pairs.values()):
            raise ValueError(
                'give each pair a name and two groups, as in {"lid": ["resid 1-29", "resid 122-159"]}'
            )
        return {
            name: [[group] if type(group) is int else group for group in pair] for name, pair in pairs.items()
        }

    def plan(self, source: Source) -> Plan:
        system = System(self, source, self.periodic)
        constants: dict[str, Array] = {}
        groups: list[Indices] = []
        for name, selections in self.pairs.items():
            if name in _TAKEN_NAMES:
                raise InputError(f"A pair cannot be named {name!r}. Choose another name.")
            a, b = (system.select(selection, f"pairs.{name}") for selection in selections)
            shared = np.intersect1d(a, b)
            if self.mode == "min" and len(shared):
                raise InputError(
                    f"Both groups of the pair {name!r} hold atom {shared[0]}, so their least distance is 0. "
                    "Select groups that share no atom."
                )
            for atoms in (a, b):
                constants[f"atoms {len(groups)}"] = atoms
                if self.mode == "center":
                    constants[f"masses {len(groups)}"] = Weighting(
                        system.topology, atoms, self.weights if len(atoms) > 1 else "none"
                    ).of(atoms)
                groups.append(atoms)
        atoms, largest = np.concatenate(groups), 2 * max(map(len, groups))
        scratch_bytes = _FRAME_BYTES + (_SEARCH_ATOM_BYTES * largest if self.mode == "min" else 0)
        return system.plan(
            {**{name: Rows() for name in self.pairs}, "nan_frames": Sum()},
            constants=constants,
            atoms=atoms,
            whole=atoms if self.mode == "center" and largest > 2 else None,
            y_title=f"{next(iter(self.pairs))} (Å)",
            attrs={
                "units": {"time": "ps", **dict.fromkeys(self.pairs, "angstrom")},
                "between": _CENTRES[self.weights] if self.mode == "center" else "nearest atoms",
            },
            frame_scratch_bytes=scratch_bytes,
            core_bytes_per_second=1e9 if self.mode == "center" else 2e7,
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        frames, xp = Frames.of(batch), batch.xp
        columns = {name: self._distances(frames, batch, 2 * place) for place, name in enumerate(self.pairs)}
        nan_count = finite_rows(sum(columns.values()), xp)[1]
        return columns | {"nan_frames": with_split_frames(nan_count, batch.context.splits, batch)}

    def _distances(self, frames: Frames, batch: Batch, first: int) -> Array:
        constants, groups = batch.constants, (first, first + 1)
        if self.mode == "min":
            return frames.least_distances(*(constants[f"atoms {group}"] for group in groups))
        centres = [
            frames.centres(constants[f"atoms {group}"], constants[f"masses {group}"]) for group in groups
        ]
        ends = batch.xp.arange(2)
        return frames.of_points(batch.xp.stack(centres, axis=1)).distances(ends[:1], ends[1:])[:, 0]
