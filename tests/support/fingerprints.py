"""Generated fingerprints, stores of them, and Tanimoto scores worked out the plain way."""

from pathlib import Path

import numpy as np
import pytest
import zarr


def random_fingerprints(rows, bits=2048, density=0.3, seed=0):
    chosen = np.random.default_rng(seed).random((rows, bits), np.float32) < density
    return np.packbits(chosen, axis=1, bitorder="little")


def all_scores(library, queries):
    rows, asked = (np.unpackbits(packed, axis=1).astype(np.float64) for packed in (library, queries))
    both = asked @ rows.T
    return both / np.maximum(asked.sum(1)[:, None] + rows.sum(1) - both, 1)


def write_store(path, fingerprints, ids=None, kind=None, chunk_rows=256):
    group = zarr.create_group(path)
    attributes = {"fingerprint": kind} if kind else {}
    chunks = (chunk_rows, *fingerprints.shape[1:])
    group.create_array("fingerprints", data=fingerprints, chunks=chunks, attributes=attributes)
    if ids is not None:
        group.create_array("ids", shape=(len(ids),), dtype=str, chunks=(chunk_rows,))[:] = ids
    return path


def nci_smiles():
    """The 4,999 compounds of the National Cancer Institute that RDKit ships."""
    return Path(pytest.importorskip("rdkit.RDConfig").RDDataDir, "NCI", "first_5K.smi")
