"""A made-up trajectory: two lobes on a hinge that opens and closes, while the whole tumbles and its atoms shake."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from headrace.devices.host import usable_cores
from headrace.storage.writing.creation import compressors, new_store

ATOMS = 2048
CHUNK_FRAMES = 40
"""Just under 1 MiB, as the trajectory importer writes."""
FRAME_BYTES = ATOMS * 3 * 4
FRAME_PS = 10.0
SHAKE_ANGSTROMS = 0.4
OPENINGS = 3
_STEPS_PER_ANGSTROM = 128  # About the precision of an XTC file, so that it compresses as real coordinates do.
_WRITE_FRAMES = 8 * CHUNK_FRAMES


def generate_trajectory(store: Path, size_bytes: int, progress: Callable[[int, int], None]) -> None:
    """Write about `size_bytes` of positions, unless an earlier call has left just that."""
    frames = max(size_bytes // FRAME_BYTES, 2)
    label = {"kind": "trajectory", "generated": "by headrace demo; not a real molecule", "frames": frames}
    if label.items() <= _label_of(store).items():
        return
    with new_store(store, overwrite="generated" in _label_of(store)) as folder:
        group = zarr.create_group(folder, attributes={"headrace": label})
        times = np.arange(frames) * FRAME_PS
        group.create_array("time", data=times, dimension_names=["frame"], attributes={"units": "ps"})
        positions = group.create_array(
            "positions",
            shape=(frames, ATOMS, 3),
            chunks=(CHUNK_FRAMES, ATOMS, 3),
            dtype=np.float32,
            compressors=compressors(),
            dimension_names=["frame", "atom", "xyz"],
            attributes={"units": "angstrom"},
        )

        def write(start: int) -> int:
            stop = min(start + _WRITE_FRAMES, frames)
            positions[start:stop] = hinged_positions(start, stop, frames)
            return stop

        pool = ThreadPoolExecutor(min(usable_cores(), 16))
        try:
            for done in pool.map(write, range(0, frames, _WRITE_FRAMES)):
                progress(done * FRAME_BYTES, frames * FRAME_BYTES)
        finally:
            pool.shutdown(cancel_futures=True)


def _label_of(store: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((store / "zarr.json").read_bytes())["attributes"]["headrace"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def hinged_positions(start: int, stop: int, frames: int) -> NDArray[np.float32]:
    lobes = np.random.default_rng(0).normal((0, 18, 0), (5, 8, 5), (2, ATOMS // 2, 3)).astype(np.float32)
    phase = np.arange(start, stop) / frames * 2 * np.pi
    hinge = 0.5 + 0.25 * (1 + np.tanh(-3 * np.cos(OPENINGS * phase)))
    tumble = _turns(7 * phase, 0) @ _turns(11 * phase, 1)
    positions = np.random.default_rng([1, start]).standard_normal(
        (stop - start, 2, ATOMS // 2, 3), np.float32
    )
    positions *= SHAKE_ANGSTROMS
    for lobe, side in enumerate((1, -1)):
        positions[:, lobe] += lobes[lobe] @ (_turns(side * hinge, 2) @ tumble)
    positions *= _STEPS_PER_ANGSTROM
    np.rint(positions, out=positions)
    positions /= _STEPS_PER_ANGSTROM
    return positions.reshape(-1, ATOMS, 3)


def _turns(angles: NDArray[Any], axis: int) -> NDArray[np.float32]:
    """A rotation matrix about `axis` for each angle."""
    turns, (i, j) = np.zeros((len(angles), 3, 3), np.float32), ((axis + 1) % 3, (axis + 2) % 3)
    turns[:, axis, axis] = 1
    turns[:, i, i] = turns[:, j, j] = np.cos(angles)
    turns[:, i, j], turns[:, j, i] = np.sin(angles), -np.sin(angles)
    return turns
