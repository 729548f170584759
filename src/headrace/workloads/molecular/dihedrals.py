"""The backbone and side-chain torsions of each amino acid over time."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import field_validator

from headrace.errors import InputError
from headrace.formats.trajectories.structures import Indices
from headrace.outputs import Partial, Sum
from headrace.source import Source
from headrace.units import MiB
from headrace.workload import Batch, BlockTable, Columns, Finished, Plan, Room
from headrace.workloads.molecular.results.kept import (
    FrameLimit,
    blocks_of_frames,
    frame_by_frame,
    kept_bytes,
    keyed_by_frame,
)
from headrace.workloads.molecular.results.room import DISK_COPIES
from headrace.workloads.molecular.toolkit.analysis import TrajectoryAnalysis
from headrace.workloads.molecular.toolkit.chemistry import NONE, Chemistry
from headrace.workloads.molecular.toolkit.finite import finite_rows
from headrace.workloads.molecular.toolkit.frames import Frames
from headrace.workloads.molecular.toolkit.system import System
from headrace.workloads.molecular.toolkit.topology import Selection

Kind = Literal["phi", "psi", "omega", "chi1"]

_GAMMA_NAMES = ("CG", "CG1", "OG", "OG1", "SG", "SEG")
_ANGLE_BYTES = 4
_LABEL_BYTES = 12  # a row's frame, time and names, as Parquet stores them
_BLOCK_BYTES = MiB // 4  # of angles; with their names the rows take twenty times as much


class Dihedrals(TrajectoryAnalysis):
    """The torsions φ, ψ, ω and χ1 of each amino acid in each frame.

    φ is C(-1)-N-CA-C, ψ is N-CA-C-N(+1), ω is CA-C-N(+1)-CA(+1), and χ1 is N-CA-CB and the γ atom. An angle is
    NaN where an atom is not there, as at the end of a chain.

    Result:
        A table with a row for each frame and residue, in degrees from -180 to 180.

    Raises:
        InputError: The selection holds no amino acid, or the table would not fit on the disk.

    Example:
        >>> headrace.run(Dihedrals(), "peptide.zarr", "out").table().column_names
        ['frame', 'residue', 'segid', 'resid', 'resname', 'phi', 'psi']
    """  # noqa: RUF002

    select: Selection = "protein"
    """Any atoms of the residues to report: indices or an MDAnalysis selection."""
    kinds: tuple[Kind, ...] = ("phi", "psi")
    """Some of `phi`, `psi`, `omega` and `chi1`."""
    periodic: bool = True
    """Whether bonds are minimum-image where there is a box."""

    @field_validator("kinds", mode="before")
    @classmethod
    def _each_once(cls, kinds: Any) -> Any:
        names = [name.strip() for name in kinds.split(",")] if isinstance(kinds, str) else kinds
        if names in ([], ()):
            raise ValueError("name at least one of phi, psi, omega and chi1")
        return tuple(dict.fromkeys(map(str, names))) if isinstance(names, list | tuple) else names

    def plan(self, source: Source) -> Plan:
        system = System(self, source, self.periodic)
        atoms = system.select(self.select)
        residues, quartets = _quartets(system.chemistry(atoms), atoms, self.kinds)
        is_whole = (quartets != NONE).all(axis=0)
        if not is_whole.any():
            raise InputError(
                f"dihedrals finds no {' or '.join(self.kinds)} among the {len(atoms):,} selected atoms. It needs "
                "amino acids with atoms named N, CA and C: give a trajectory and a --topology that include them."
            )
        angles, frame_bytes = len(is_whole), system.trajectory.frame_bytes
        measured = np.ascontiguousarray(quartets[:, is_whole])
        return system.plan(
            {"angles": frame_by_frame(), "nan_frames": Sum()},
            constants={"quartets": measured, "places": np.flatnonzero(is_whole), "residues": residues},
            atoms=np.unique(measured),
            attrs={"units": {"time": "ps", **dict.fromkeys(self.kinds, "degree")}, "sign": "IUPAC"},
            frame_scratch_bytes=24 * angles,
            core_bytes_per_second=frame_bytes / (6e-8 * angles),
            partial_bytes=functools.partial(kept_bytes, _ANGLE_BYTES * angles),
            finish_in_slices=True,
            check_room=FrameLimit(self.name, system.frames, functools.partial(_room, angles, len(residues))),
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        frames, xp = Frames.of(batch), batch.xp
        measured = frames.dihedrals(*batch.constants["quartets"])
        angles = xp.full(
            (len(frames), len(batch.constants["residues"]) * len(self.kinds)), np.nan, np.float32
        )
        angles[:, batch.constants["places"]] = measured.astype(np.float32)
        return {"angles": keyed_by_frame(batch, angles), "nan_frames": finite_rows(measured, xp)[1]}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        system, residues = System(self, source), plan.constants["residues"].astype(np.int64)
        labels = system.trajectory.labels()
        names = {"residue": residues, **system.names.of_residues(residues)}

        def blocks() -> Iterator[Columns]:
            for frames, angles in blocks_of_frames(merged["angles"], _BLOCK_BYTES):
                columns = {name: np.repeat(values[frames], len(residues)) for name, values in labels.items()}
                columns |= {name: np.tile(values, len(angles)) for name, values in names.items()}
                yield columns | dict(zip(self.kinds, angles.reshape(-1, len(self.kinds)).T, strict=True))

        table = BlockTable(len(merged["angles"][0]) * len(residues), blocks)
        return self.finished(table, merged, "The angles that have such an atom are NaN.")


def _quartets(chemistry: Chemistry, atoms: Indices, kinds: tuple[Kind, ...]) -> tuple[Indices, Indices]:
    """The amino acids among these atoms, and the four atoms of each one's angles as (4, residues × kinds)."""
    residues = np.unique(chemistry.residues[atoms])
    n, ca, c, cb = (chemistry.atoms_named(name) for name in ("N", "CA", "C", "CB"))
    own = residues[(n[residues] != NONE) & (ca[residues] != NONE) & (c[residues] != NONE)]
    before, after = (links[own] for links in chemistry.peptide_links())
    by_kind = {
        "phi": (c[before], n[own], ca[own], c[own]),
        "psi": (n[own], ca[own], c[own], n[after]),
        "omega": (ca[own], c[own], n[after], ca[after]),
        "chi1": (n[own], ca[own], cb[own], chemistry.atoms_named(*_GAMMA_NAMES)[own]),
    }
    return own, np.stack([by_kind[kind] for kind in kinds], axis=2).reshape(4, -1)


def _room(angles: int, residues: int, frames: int) -> Room:
    return Room(
        0, 0, (DISK_COPIES + 1) * kept_bytes(_ANGLE_BYTES * angles, frames) + frames * residues * _LABEL_BYTES
    )
