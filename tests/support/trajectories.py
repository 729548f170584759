"""Small trajectory stores, and answers for them from SciPy."""

import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import headrace


def write_store(path, positions, *, units=None, chunk_frames=4, dtype=np.float32, **arrays):
    group = zarr.open_group(path, mode="w")
    positions = np.asarray(positions, dtype)
    attributes = {"units": units} if units else {}
    group.create_array(
        "positions", data=positions, chunks=(chunk_frames, *positions.shape[1:]), attributes=attributes
    )
    for name, values in arrays.items():
        group.create_array(name, data=np.asarray(values))
    return path


class Analysed(dict):
    """A result's columns, with its warnings and facts."""


def analyse(workload, store, out, device="cpu", settings=None, **params):
    """Run into a new folder inside `out`."""
    folder = Path(tempfile.mkdtemp(dir=out)) / "out"
    result = headrace.run(workload, store, out=folder, params=params, device=device, **(settings or {}))
    table = result.table()
    columns = Analysed({name: table[name].to_numpy() for name in table.column_names})
    columns.warnings = " ".join(result.card["warnings"])
    columns.facts = result.card["workloads"][0]["facts"]
    return columns


def tumbling(frames, atoms, seed=0):
    """A cloud of atoms that shakes, turns and drifts."""
    random = np.random.default_rng(seed)
    shaken = random.normal(0, 10, (atoms, 3)) + random.normal(0, 1, (frames, atoms, 3))
    turns = Rotation.from_quat(random.normal(size=(frames, 4))).as_matrix()
    return (shaken @ turns + random.normal(0, 50, (frames, 1, 3))).astype(np.float32)


def superposed(positions, reference, fit=slice(None), weights=None):
    """Each frame laid on the reference by its `fit` atoms."""
    target, frames = np.asarray(reference, float)[fit], []
    weights = None if weights is None else weights[fit]
    centre = np.average(target, axis=0, weights=weights)
    for frame in np.asarray(positions, float):
        centred = frame - np.average(frame[fit], axis=0, weights=weights)
        frames.append(
            Rotation.align_vectors(target - centre, centred[fit], weights)[0].apply(centred) + centre
        )
    return np.array(frames)


def pair_counts(positions, boxes, r_max, bins, a=None, b=None, tags=None):
    """Every ordered pair against all 27 neighbouring images."""
    everything = np.arange(np.shape(positions)[1])
    a = everything if a is None else a
    b, tags = a if b is None else b, everything if tags is None else tags
    counts = np.zeros(bins, np.int64)
    for frame, box in zip(np.asarray(positions, float), np.asarray(boxes, float), strict=True):
        inside = frame - np.floor(frame @ np.linalg.inv(box)) @ box
        shifts = np.array(list(itertools.product((-1, 0, 1), repeat=3))) @ box
        nearest = np.min([cdist(inside[a], inside[b] + shift) for shift in shifts], axis=0)
        counts += np.histogram(nearest[tags[a][:, None] != tags[b]], bins, (0, r_max))[0]
    return counts


def mdanalysis_files():
    """The real trajectories that the MDAnalysisTests package ships."""
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("MDAnalysisTests.datafiles")
