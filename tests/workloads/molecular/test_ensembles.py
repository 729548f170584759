"""pca, rmsd_matrix and cluster, against SciPy's superposition and NumPy."""

import numpy as np
import pytest

import headrace
from support.molecules import columns, gromos, run
from support.trajectories import superposed, tumbling, write_store

SMALL_BATCHES = {"batch_size": 12, "part_size": "8KiB"}


def plain_matrix(positions):
    centred = positions - positions.mean(axis=1, keepdims=True, dtype=float)
    products = np.einsum("iax,jay->ijxy", centred, centred)
    singular = np.linalg.svd(products, compute_uv=False)
    singular[..., 2] *= np.sign(np.linalg.det(products))
    squares = (centred**2).sum(axis=(1, 2))
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * singular.sum(axis=2), 0) / positions.shape[1])


@pytest.mark.parametrize("frames", [9, 70], ids=["fewer frames than coordinates", "more"])
def test_pca_gives_the_eigenvectors_of_the_fitted_frames(frames, tmp_path, device):
    positions, atoms = tumbling(frames + 1, 20), np.arange(5, 17)
    store = write_store(tmp_path / "md.zarr", positions / 10, units="nm")
    result = run(
        "pca", store, tmp_path, device, SMALL_BATCHES, select=atoms, fit=list(range(8)), components=3, start=1
    )
    laid = superposed(positions[1:], positions[1], slice(8))[:, atoms].reshape(frames, -1)
    values, vectors = np.linalg.eigh(np.cov(laid.T))
    top = vectors[:, :-4:-1].T
    top *= np.sign(top[range(3), abs(top).argmax(axis=1)])[:, None]
    modes, table = columns(result, "pca.modes"), columns(result)
    np.testing.assert_allclose(
        [modes["variance"], modes["share"] * values.sum()], [values[:-4:-1]] * 2, rtol=1e-4
    )
    np.testing.assert_allclose(modes["vector"], top, atol=1e-3)
    np.testing.assert_allclose(
        [table[f"pc{n}"] for n in (1, 2, 3)], top @ (laid - laid.mean(axis=0)).T, atol=1e-2
    )


@pytest.mark.parametrize("shape", ["cloud", "flat", "mirrored", "line"])
def test_the_rmsd_matrix_is_that_of_each_pair_superposed(shape, tmp_path, device):
    positions = tumbling(75, 19)
    positions[:, :, {"flat": 2, "line": 1}.get(shape, 3) :] = 0
    positions[::2] *= -1 if shape == "mirrored" else 1
    positions[7] = positions[3]
    result = run(
        "rmsd_matrix",
        write_store(tmp_path / "md.zarr", positions),
        tmp_path,
        device,
        SMALL_BATCHES,
        select="all",
    )
    matrix = result.dataset()["rmsd"].values
    np.testing.assert_allclose(matrix, plain_matrix(positions), atol=5e-3 if shape == "line" else 2e-5)
    assert (matrix == matrix.T).all()
    assert not matrix.diagonal().any()


@pytest.mark.parametrize("cutoff", [0.1, 2.15, 2.3, 50])
def test_clusters_are_those_of_gromos_on_the_whole_matrix(cutoff, tmp_path, device):
    positions = tumbling(601, 19)
    store = write_store(tmp_path / "md.zarr", positions, chunk_frames=50)
    result = run(
        "cluster", store, tmp_path, device, {"part_size": "40KiB"}, select="all", cutoff=cutoff, step=2
    )
    clusters, centres = gromos(plain_matrix(positions[::2]), cutoff)
    table, sizes = columns(result), columns(result, "cluster.sizes")
    assert table["cluster"].tolist() == clusters.tolist()
    assert np.flatnonzero(table["is_center"]).tolist() == sorted(centres)
    assert (sizes["center"] // 2).tolist() == centres
    assert sizes["size"].tolist() == np.bincount(clusters).tolist()


def test_a_frame_with_nan_is_in_no_cluster_and_has_no_projection(tmp_path, device):
    positions = tumbling(8, 10)
    positions[5, 2] = np.inf
    store, names = write_store(tmp_path / "md.zarr", positions), ["pca", "rmsd_matrix", "cluster"]
    result = run(names, store, tmp_path, device, select="all", cutoff=50, skip_nan=True, components=2)
    is_broken = np.arange(8) == 5
    assert columns(result, "cluster")["cluster"].tolist() == (-1 * is_broken).tolist()
    assert (np.isnan(result.dataset()["rmsd"].values) == is_broken | is_broken[:, None]).all()
    assert (np.isfinite(columns(result, "pca")["pc1"]) != is_broken).all()
    assert [each["facts"]["nan_frames"] for each in result.card["workloads"]] == [1, 1, 1]
    assert np.isnan(columns(run("pca", store, tmp_path, device, select="all"), "pca.modes")["variance"]).all()


@pytest.mark.slow
def test_a_sweep_times_workloads_that_need_all_frames(tmp_path):
    store = write_store(tmp_path / "md.zarr", tumbling(3000, 8), chunk_frames=100)
    options = {"params": {"select": "all"}, "budget": "2s", "device": "cpu", "part_size": "20KiB"}
    assert headrace.tune(["pca", "cluster"], store, tmp_path / "sweep", **options).best["batch_size"]
