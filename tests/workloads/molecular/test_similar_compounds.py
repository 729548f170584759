"""tanimoto with k=all, and butina."""

import numpy as np
import pytest

from headrace.workloads.molecular.fingerprints import hit_table, similar
from support.fingerprints import all_scores, random_fingerprints, write_store
from support.molecules import columns, run


def families(rows, bits):
    """Variants of a few parents, with copies and empty fingerprints among them."""
    parents = random_fingerprints(20, bits, 0.1)[np.random.default_rng(0).integers(20, size=rows)]
    library = parents ^ random_fingerprints(rows, bits, 0.025, seed=1)
    library[5:8], library[[9, 30]] = library[100], 0
    return library


@pytest.mark.parametrize(("bits", "threshold"), [(2048, 0.62), (166, 0.5), (64, 0.0), (2048, 1.0)])
def test_k_all_gives_every_hit_in_order(bits, threshold, tmp_path, device, monkeypatch):
    monkeypatch.setattr(hit_table, "_BLOCK_HITS", 100)
    monkeypatch.setattr(similar, "_FIRST_ROOM_PAIRS", 50)
    library = families(700, bits)
    store = write_store(tmp_path / "library.zarr", library, [f"c{row}" for row in range(700)], chunk_rows=300)
    np.save(tmp_path / "queries.npy", library[:70])
    result = run(
        "tanimoto",
        store,
        tmp_path,
        device,
        {"part_size": 300 * bits // 8},
        queries=tmp_path / "queries.npy",
        k="all",
        threshold=threshold,
    )
    expected = [
        (query, rank, row, f"c{row}", scores[row])
        for query, scores in enumerate(all_scores(library, library[:70]))
        for rank, row in enumerate(np.argsort(-scores, kind="stable")[: (scores >= threshold).sum()], 1)
    ]
    assert list(zip(*result.table().to_pydict().values(), strict=True)) == expected


def test_k_all_without_a_hit_gives_an_empty_table(tmp_path, device):
    store = write_store(tmp_path / "library.zarr", random_fingerprints(50), list("ab" * 25))
    np.save(tmp_path / "queries.npy", random_fingerprints(2, seed=1))
    table = run(
        "tanimoto", store, tmp_path, device, queries=tmp_path / "queries.npy", k="all", threshold=0.9
    ).table()
    assert (table.num_rows, table.column_names) == (0, ["query", "rank", "row", "id", "score"])


@pytest.mark.parametrize(("bits", "cutoff"), [(2048, 0.35), (166, 0.3), (64, 0.4), (64, 0.0), (64, 1.0)])
def test_butina_takes_the_compounds_in_the_order_of_their_neighbours(bits, cutoff, tmp_path, device):
    library = families(700, bits)
    store = write_store(tmp_path / "library.zarr", library, chunk_rows=300)
    result = run("butina", store, tmp_path, device, {"part_size": 300 * bits // 8}, cutoff=cutoff)
    near = (1 - all_scores(library, library) <= cutoff) | np.eye(700, dtype=bool)
    clusters, centres = np.full(700, -1), []
    for _, row in sorted(zip(near.sum(axis=1), range(700), strict=True), reverse=True):
        if clusters[row] < 0:
            clusters[near[row] & (clusters < 0)] = len(centres)
            centres.append(row)
    assert columns(result)["cluster"].tolist() == clusters.tolist()
    assert np.flatnonzero(columns(result)["is_center"]).tolist() == sorted(centres)
    assert columns(result, "butina.sizes")["center"].tolist() == centres
