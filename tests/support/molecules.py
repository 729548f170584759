"""A generated peptide in water, with all that a topology says, and analyses of it worked out the plain way.

It has the names, bonds and crowding of a protein, but not its shape. Nothing here needs MDAnalysis.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import zarr

import headrace

SKEWED_BOX = np.array([[24.0, 0, 0], [7, 22, 0], [-9, 8, 20]])
_SERINE = ("N", "H", "CA", "HA", "CB", "OG", "HG", "C", "O")
_SERINE_BONDS = ((0, 1), (0, 2), (2, 3), (2, 4), (4, 5), (5, 6), (2, 7), (7, 8))
_WATER, _WATER_BONDS = ("OW", "HW1", "HW2"), ((0, 1), (0, 2))
_MASSES = {"H": 1.008, "C": 12.011, "N": 14.007, "O": 15.999}


class Peptide:
    """`chains` of serines that curl up, and `waters`. Molecules are whole, and lie anywhere about the box."""

    def __init__(self, frames=11, chains=(12, 8), waters=150, box=SKEWED_BOX, seed=0):
        random = np.random.default_rng(seed)
        self.atoms, self.bonds, places = [], [], []
        for chain, length in enumerate(chains):
            for number in range(length):
                start = places[-2] if number else random.normal(0, 2, 3)
                if number:
                    self.bonds.append((len(places) - 2, len(places)))
                self._add(places, start, _SERINE, _SERINE_BONDS, ("SER", number + 1, "AB"[chain]), random)
        self.protein = np.arange(len(places))
        for number in range(waters):
            start = random.uniform(size=3) @ (SKEWED_BOX if box is None else box)
            self._add(places, start, _WATER, _WATER_BONDS, ("SOL", number + 1, "W"), random)
        self.names, self.resnames, self.resids, self.segids, self.residues = map(
            np.array, zip(*self.atoms, strict=True)
        )
        self.bonds, self.elements = np.array(self.bonds), self.names.astype("U1")
        self.masses = np.array([_MASSES[element] for element in self.elements])
        self.alphas, self.water = np.flatnonzero(self.names == "CA"), np.flatnonzero(self.resnames == "SOL")
        wander = random.normal(0, 0.15, (frames, len(places), 3)).cumsum(axis=0) / 2
        self.positions = (np.array(places) + wander).astype(np.float32)
        self.boxes = None if box is None else box * random.uniform(0.98, 1.02, (frames, 1, 1))

    def _add(self, places, start, names, bonds, residue, random):
        first, index = len(places), self.atoms[-1][-1] + 1 if self.atoms else 0
        parents = {child: parent for parent, child in bonds}
        for number, name in enumerate(names):
            direction = random.normal(size=3)
            step = direction / np.linalg.norm(direction) * (1.0 if name.startswith("H") else 1.5)
            places.append((places[first + parents[number]] if number else start) + step)
            self.atoms.append((name, *residue, index))
        self.bonds += [(first + a, first + b) for a, b in bonds]

    def write(self, path, without=(), chunk_frames=2, **changes):
        arrays = {
            name: getattr(self, name) for name in ("names", "resnames", "resids", "segids", "masses", "bonds")
        }
        arrays |= {"resindices": self.residues, "box": self.boxes, "positions": self.positions} | changes
        group = zarr.open_group(path, mode="w")
        for name, values in arrays.items():
            if values is not None and name not in without:
                values = values.astype(np.dtypes.StringDType()) if values.dtype.kind == "U" else values
                chunks = (chunk_frames, *values.shape[1:]) if name == "positions" else values.shape
                group.create_array(name, data=values, chunks=chunks)
        return path

    def steps(self, frame, a, b):
        """(a, b, 3), by trying every image nearby."""
        positions = self.positions[frame].astype(float)
        return shortest_images(
            positions[b] - positions[a][:, None], None if self.boxes is None else self.boxes[frame]
        )

    def distances(self, frame, a, b):
        return np.linalg.norm(self.steps(frame, a, b), axis=-1)


def shortest_images(steps, box, reach=1):
    if box is None:
        return steps
    near = steps - np.rint(steps @ np.linalg.inv(box)) @ box
    best = near
    for shift in itertools.product(range(-reach, reach + 1), repeat=3):
        image = near + np.array(shift) @ box
        best = np.where((np.vecdot(image, image) < np.vecdot(best, best))[..., None], image, best)
    return best


def degrees_between(u, v):
    return np.degrees(np.arccos(np.vecdot(u, v) / np.linalg.norm(u, axis=-1) / np.linalg.norm(v, axis=-1)))


def run(workloads, store, folder, device="cpu", settings=None, **params):
    """Run into a new folder inside `folder`. Arrays of atoms become lists."""
    params = {
        name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in params.items()
    }
    out = Path(tempfile.mkdtemp(dir=folder)) / "out"
    return headrace.run(workloads, store, out, params=params, device=device, **(settings or {}))


def columns(result, name=None):
    return {key: np.array(values) for key, values in result.table(name).to_pydict().items()}


def gromos(matrix, cutoff):
    """Each frame's cluster, and the centres in order."""
    near, clusters, centres = matrix < cutoff, np.full(len(matrix), -1), []
    while (clusters < 0).any():
        free = clusters < 0
        centres.append(int(np.where(free, (near & free).sum(axis=1), -1).argmax()))
        clusters[near[centres[-1]] & free] = len(centres) - 1
    return clusters, centres
