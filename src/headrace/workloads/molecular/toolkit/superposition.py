"""The rigid motion that best lays each frame on a reference, and the RMSD that remains.

One group of atoms, `fit`, decides the motion; another, `measure`, may be the one that is compared.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.kernels import CudaSource, c_type
from headrace.workload import Array, Batch
from headrace.workloads.molecular.toolkit.moments import THREADS, launch_moments, moments, root_or_nan

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))


class Group(NamedTuple):
    atoms: Indices
    weights: Floats
    reference: Floats
    """(atoms, 3), in the store's unit."""

    @property
    def centre(self) -> Floats:
        return self.weights @ self.reference

    def table(self, centre: Floats) -> Floats:
        return np.column_stack([self.weights, self.weights[:, None] * (self.reference - centre)])


class Poses(NamedTuple):
    """`(x - centre) @ rotation` lies on the reference, whose own centre is at the origin."""

    centres: Array
    rotations: Array
    rmsd: Array
    """In Å; NaN where the frame has no pose."""
    nan_frames: Array


@dataclass(frozen=True)
class Superposition:
    """The host's share of a plan. The arrays that go with it are the plan's constants."""

    pivot: int
    angstroms: float
    measures_fit: bool

    @classmethod
    def prepare(
        cls, fit: Group, measure: Group, angstroms: float
    ) -> tuple["Superposition", dict[str, NDArray[Any]]]:
        same = np.array_equal(fit.atoms, measure.atoms)
        if len(fit.atoms) < 3 and not np.isin(measure.atoms, fit.atoms).all():
            raise InputError(
                f"fit selects {len(fit.atoms)} of the 3 or more atoms that it takes to orient others. Select more."
            )
        centred = measure.reference - fit.centre
        constants: dict[str, NDArray[Any]] = {
            "fit_atoms": fit.atoms,
            "fit_table": fit.table(fit.centre),
            "reference_sums": np.append(
                measure.weights @ centred, measure.weights @ np.vecdot(centred, centred)
            ),
        }
        if not same:
            constants |= {"measure_atoms": measure.atoms, "measure_table": measure.table(fit.centre)}
        return cls(int(fit.atoms[0]), angstroms, same), constants

    def compute(self, batch: Batch) -> Poses:
        """Kabsch's method, with the mean square expanded so that the atoms are summed over only once."""
        positions, sums = batch["positions"], batch.constants["reference_sums"]
        with np.errstate(invalid="ignore", over="ignore"):
            groups = [moments(positions, atoms, table, self.pivot) for atoms, table in self._groups(batch)]
            fit, measure = groups[0], groups[-1]
            centres, rotations = fit.first[:, :, 0], _best_rotations(fit.first[:, :, 1:])
            spread = measure.second + np.vecdot(centres, centres - 2 * measure.first[:, :, 0])
            covariance = measure.first[:, :, 1:] - centres[:, :, None] * sums[:3]
            overlap = np.vecdot(rotations, covariance).sum(axis=1)
            rmsd = root_or_nan(spread + sums[3] - 2 * overlap) * self.angstroms
            return Poses(
                centres + positions[:, self.pivot], rotations, rmsd, np.isnan(rmsd).sum(keepdims=True)
            )

    def kernel(self, batch: Batch) -> Poses:
        positions, xp, frames = batch["positions"], batch.xp, len(batch["positions"])
        groups = [launch_moments(batch, atoms, table, self.pivot) for atoms, table in self._groups(batch)]
        fit, measure = groups[0], groups[-1]
        poses = Poses(
            xp.empty((frames, 3)), xp.empty((frames, 3, 3)), xp.empty(frames), xp.zeros(1, np.int64)
        )
        sums = (fit, fit.shape[1], measure, measure.shape[1], batch.constants["reference_sums"])
        CUDA.launch(
            "superpose",
            -(-frames // THREADS),
            THREADS,
            (positions, frames, positions.shape[1], self.pivot, *sums, self.angstroms, *poses),
            REAL=c_type(positions.dtype),
        )
        return poses

    def _groups(self, batch: Batch) -> list[tuple[Array, Array]]:
        names = ("fit",) if self.measures_fit else ("fit", "measure")
        return [(batch.constants[f"{name}_atoms"], batch.constants[f"{name}_table"]) for name in names]


def _best_rotations(covariances: Floats) -> Floats:
    # LAPACK refuses NaN. Such a frame's centre is NaN too, which carries through to its RMSD.
    left, _, right = np.linalg.svd(np.where(np.isfinite(covariances), covariances, 0))
    left[:, :, 2] *= np.sign(np.linalg.det(left @ right))[:, None]  # never a reflection
    return np.asarray(left @ right)
