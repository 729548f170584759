"""Whole searches: stores, query files, refusals, and real compounds against RDKit."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
import zarr

import headrace
from headrace.api.run import check_job
from headrace.errors import InputError
from headrace.importers.molecules import import_molecules
from headrace.job import make_job
from headrace.testing import check_workload
from headrace.workloads.molecular.fingerprints import hit_table
from headrace.workloads.molecular.tanimoto import Tanimoto
from support.fingerprints import all_scores, nci_smiles, random_fingerprints, write_store

MORGAN = {"name": "morgan", "bits": 2048, "radius": 2}
FPS_HEADER = (
    "#FPS1\n#num_bits=2048\n#type=RDKit-Morgan/1 radius={} fpSize=2048 useFeatures=0 useChirality=0\n"
)


@pytest.fixture
def search(tmp_path_factory):
    def search(store, queries, device="cpu", settings=None, **params):
        out = tmp_path_factory.mktemp("out")
        params["queries"] = str(queries)
        return headrace.run("tanimoto", str(store), out=out, params=params, device=device, **(settings or {}))

    return search


@pytest.fixture(scope="module")
def library():
    return random_fingerprints(1100, density=0.02)


@pytest.fixture(scope="module")
def store(library, tmp_path_factory):
    ids = [f"é {row}" for row in range(len(library))]
    return write_store(tmp_path_factory.mktemp("library") / "library.zarr", library, ids, MORGAN)


def saved(path, content):
    if isinstance(content, np.ndarray):
        np.save(path, content)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def fps_lines(fingerprints):
    return "".join(f"{row.tobytes().hex()}\tq {i}\n" for i, row in enumerate(fingerprints))


def expected_hits(scores, k=10, threshold=0.0):
    return [
        {"query": query, "rank": rank, "row": row, "score": own[row]}
        for query, own in enumerate(scores)
        for rank, row in enumerate(np.argsort(-np.asarray(own), kind="stable")[:k], 1)
        if own[row] >= threshold
    ]


def hits(result):
    return result.table().select(["query", "rank", "row", "score"]).to_pylist()


@pytest.mark.parametrize("bits", [166, 881, 2048])
@pytest.mark.parametrize("settings", [{}, {"batch_size": 256, "part_size": "16KiB"}], ids=["whole", "cut"])
def test_hits_are_exact_however_the_library_is_cut(search, tmp_path, device, bits, settings):
    library = random_fingerprints(400, bits)[np.random.default_rng(0).integers(0, 400, 1500)]
    store, queries = write_store(tmp_path / "s.zarr", library), saved(tmp_path / "q.npy", library[:20])
    result = search(store, queries, device, settings, k=300)
    assert hits(result) == expected_hits(all_scores(library, library[:20]), 300)
    assert result.table().column_names == ["query", "rank", "row", "score"]


def test_two_empty_fingerprints_score_zero(search, tmp_path, device):
    empty = np.zeros((1, 256), np.uint8)
    result = search(write_store(tmp_path / "s.zarr", empty), saved(tmp_path / "q.npy", empty[0]), device)
    assert hits(result) == [{"query": 0, "rank": 1, "row": 0, "score": 0.0}]


def test_a_threshold_keeps_only_the_hits_that_reach_it(search, tmp_path, device, store, library):
    queries = np.concatenate([library[[700, 3]], random_fingerprints(1, seed=5)])
    table = search(store, saved(tmp_path / "q.npy", queries), device, k=10**9, threshold=1).table()
    assert table.select(["query", "row", "id"]).to_pydict() == {
        "query": [0, 1],
        "row": [700, 3],
        "id": ["é 700", "é 3"],
    }


def test_no_hits_give_an_empty_table_with_its_columns(search, tmp_path, store):
    table = search(store, saved(tmp_path / "q.npy", random_fingerprints(2, seed=5)), threshold=0.9).table()
    assert (table.num_rows, table.column_names) == (0, ["query", "rank", "row", "id", "score"])
    assert "string" in str(table.schema.field("id").type)


@pytest.mark.parametrize("form", ["store", "fps", "bare fps", "windows fps"])
def test_every_form_of_queries_gives_the_same_hits(search, tmp_path, store, library, form):
    queries, text = library[5:8], FPS_HEADER.format(2) + fps_lines(library[5:8])
    if form == "store":
        path = write_store(tmp_path / "q.zarr", queries, ["q 0", "q 1", "q 2"], MORGAN)
    elif form == "windows fps":
        path = saved(tmp_path / "Q.FPS.gz", gzip.compress(text.replace("\n", "\r\n\r\n").encode("utf-8-sig")))
    else:
        path = saved(tmp_path / "q.fps", text if form == "fps" else fps_lines(queries))
    result = search(store, path, k=1)
    assert hits(result) == expected_hits(all_scores(library, queries), 1)
    assert result.table()["query_id"].to_pylist() == ["q 0", "q 1", "q 2"]


def test_a_bare_array_is_a_library(search, tmp_path, store, library):
    result = search(store / "fingerprints", saved(tmp_path / "q.npy", library[9]), k=1)
    assert result.table()["row"].to_pylist() == [9]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.fps", FPS_HEADER.format(3) + "00" * 256, "radius 3.* but .*radius 2"),
        ("q.fps", "#type=OpenBabel-FP2/1\n" + "00" * 256, "OpenBabel-FP2/1.* but .*morgan"),
        ("q.fps", "00" * 128, "128 bytes wide .* are 256"),
        ("q.fps", "00" * 256 + "\n\n" + "0x" * 256, "line 3: .* hexadecimal"),
        ("q.fps", "#FPS1\n", "no queries"),
        ("q.npy", np.ones((2, 2048), np.uint8), "packbits"),
        ("q.npy", np.ones((2, 2048), bool), "bool .*packbits"),
        ("q.npy", np.ones((0, 256), np.uint8), "no queries"),
        ("q.npy", np.array([{}]), "Cannot read"),
        ("q.npy", "CCO", "Cannot read"),
        ("q.xlsx", b"PK\3\4\0\0", "not a text file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_queries_that_cannot_be_compared_are_refused(search, tmp_path, store, name, content, message):
    with pytest.raises(InputError, match=message):
        search(store, saved(tmp_path / name, content))


def test_a_query_store_of_another_kind_is_refused(search, tmp_path, store, library):
    other = write_store(tmp_path / "q.zarr", library[:2], kind={"name": "rdkit", "bits": 2048})
    with pytest.raises(InputError, match=r"are rdkit, 2048 bits, but .* are morgan"):
        search(store, other)


@pytest.mark.parametrize("params", [{"k": 0}, {"threshold": 70}, {"threshold": float("nan")}, {"radius": 3}])
def test_impossible_parameters_are_refused(search, tmp_path, store, library, params):
    with pytest.raises(InputError, match=next(iter(params))):
        search(store, saved(tmp_path / "q.npy", library[0]), **params)


def test_missing_queries_are_refused(search, tmp_path, store):
    with pytest.raises(InputError, match=r"absent\.smi"):
        search(store, tmp_path / "absent.smi")


@pytest.mark.parametrize(
    ("fingerprints", "ids", "message"),
    [
        (np.ones((4, 256), np.float32), None, "float32"),
        (np.ones((0, 256), np.uint8), None, "no fingerprints"),
        (np.ones((4, 256), np.uint8), ["a"], "4 fingerprints, but its ids"),
    ],
)
def test_a_store_that_is_no_library_is_refused(search, tmp_path, library, fingerprints, ids, message):
    with pytest.raises(InputError, match=message):
        search(write_store(tmp_path / "s.zarr", fingerprints, ids), saved(tmp_path / "q.npy", library[0]))


def test_more_hits_than_memory_holds_are_refused_with_a_k_that_fits(search, tmp_path):
    zarr.create_array(tmp_path / "s.zarr", shape=(10**8, 8), dtype="u1")
    with pytest.raises(InputError, match="Lower k to 500,000"):
        search(tmp_path / "s.zarr", saved(tmp_path / "q.npy", np.ones((100, 8), np.uint8)), k=10**7)


def test_local_queries_are_a_path_and_a_url_stays_whole():
    assert pickle.loads(pickle.dumps(Tanimoto(queries="q.smi"))).queries == Path("q.smi")
    assert Tanimoto(queries="s3://bucket/q.zarr").queries == "s3://bucket/q.zarr"


def rdkit_fingerprint(name):
    from rdkit.Chem import AllChem, MACCSkeys

    return {
        "morgan": lambda mol: AllChem.GetMorganFingerprintAsBitVect(mol, 2, 2048),
        "maccs": MACCSkeys.GenMACCSKeys,
        "maccs166": MACCSkeys.GenMACCSKeys,
    }[name]


@pytest.mark.parametrize(("name", "count"), [("morgan", 4999), ("maccs", 200), ("maccs166", 200)])
def test_nci_compounds_match_rdkit(search, tmp_path, device, name, count):
    lines = nci_smiles().read_text().splitlines()[:count]
    from rdkit import Chem, DataStructs, rdBase

    import_molecules([saved(tmp_path / "nci.smi", "\n".join(lines))], tmp_path / "nci.zarr", fingerprint=name)
    with rdBase.BlockLogs():
        molecules = [mol for mol in map(Chem.MolFromSmiles, lines) if mol]
        vectors = list(map(rdkit_fingerprint(name), molecules))
    result = search(tmp_path / "nci.zarr", saved(tmp_path / "q.smi", "\n".join(lines[:40])), device)
    assert hits(result) == expected_hits(
        [DataStructs.BulkTanimotoSimilarity(query, vectors) for query in vectors[:40]]
    )
    assert result.table()["id"].to_pylist() == [
        molecules[hit["row"]].GetProp("_Name") for hit in hits(result)
    ]


def test_a_bad_smiles_query_is_refused_by_its_line(search, tmp_path, store):
    pytest.importorskip("rdkit")
    with pytest.raises(InputError, match=r"line 3: .*valence"):
        search(store, saved(tmp_path / "q.smi", "CCO a\n\nC(C)(C)(C)(C)C b\n"))


def test_smiles_against_a_store_of_no_recorded_kind_warn_of_the_guess(search, tmp_path):
    pytest.importorskip("rdkit")
    queries = saved(tmp_path / "q.smi", "CCCCCCO\nCCCCCCN\n")
    import_molecules([queries], tmp_path / "known.zarr", bits=512, radius=3)
    store = write_store(tmp_path / "s.zarr", zarr.open_array(tmp_path / "known.zarr/fingerprints")[:])
    assert "taken as morgan, radius 2, 512 bits" in str(search(store, queries).card["warnings"])
    told = search(store, queries, radius=3, k=1)
    assert (told.card["warnings"], told.table()["score"].to_pylist()) == ([], [1, 1])


@pytest.mark.parametrize(
    ("kind", "message"), [({"name": "CDK-Pubchem/2"}, "cannot compute"), (None, "does not record")]
)
def test_smiles_are_refused_where_they_cannot_be_fingerprinted_to_match(search, tmp_path, kind, message):
    store = write_store(tmp_path / "s.zarr", random_fingerprints(5, 881), kind=kind)
    with pytest.raises(InputError, match=message):
        search(store, saved(tmp_path / "q.smi", "CCO\n"))


def test_changed_queries_do_not_resume_an_old_search(tmp_path, store, library):
    queries = write_store(tmp_path / "q.zarr", library[:2])
    job = {"out": tmp_path / "out", "params": {"queries": queries}, "device": "cpu"}
    headrace.run("tanimoto", store, **job)
    zarr.open_array(queries / "fingerprints")[:] = library[2:4]
    with pytest.raises(InputError, match="changed"):
        headrace.run("tanimoto", store, **job)


def test_the_workload_keeps_the_contract(tmp_path, device):
    library = random_fingerprints(60, 166)
    params = {"queries": saved(tmp_path / "q.npy", library[:3]), "k": 25, "threshold": 0.15}
    store = write_store(tmp_path / "s.zarr", library, [str(row) for row in range(60)])
    assert check_workload("tanimoto", store, params, device=device)


@pytest.mark.parametrize("settings", [{}, {"part_size": "1B"}], ids=["whole", "cut"])
def test_a_threshold_search_warns_of_exactly_the_queries_that_k_cut(search, tmp_path, device, settings):
    queries = random_fingerprints(3, 64)
    store = write_store(tmp_path / "s.zarr", queries.repeat([3, 4, 5], axis=0), chunk_rows=5)
    path = saved(tmp_path / "q.npy", queries)
    cut = search(store, path, device, settings, k=4, threshold=1)
    assert cut.table()["row"].to_pylist() == list(range(11))
    assert cut.card["workloads"][0]["facts"] == {
        "hits": 11,
        "queries_without_hits": 0,
        "queries_with_k_hits": 2,
    }
    (warning,) = cut.card["warnings"]
    assert "1 of 3 queries" in warning
    assert "Raise k" in warning
    assert search(store, path, device, settings, k=5, threshold=1).card["warnings"] == []
    assert search(store, path, device, settings, k=4).card["warnings"] == []


def test_a_table_of_several_blocks_is_whole_and_verifies(search, tmp_path, store, library, monkeypatch):
    monkeypatch.setattr(hit_table, "_BLOCK_HITS", 7)
    result = search(store, saved(tmp_path / "q.npy", library[:9]), k=3, threshold=0.05)
    assert hits(result) == expected_hits(all_scores(library, library[:9]), 3, 0.05)
    assert result.table()["id"].to_pylist() == [f"é {hit['row']}" for hit in hits(result)]
    assert headrace.verify(result.out).ok


def test_a_large_k_gets_fewer_parts_since_each_marker_holds_k_hits(tmp_path):
    zarr.create_array(tmp_path / "s.zarr", shape=(10**7, 256), chunks=(4096, 256), dtype="u1")
    queries, parts = saved(tmp_path / "q.npy", np.ones((1000, 256), np.uint8)), {}
    for k in (10, 1000):
        job = make_job(
            "tanimoto", tmp_path / "s.zarr", tmp_path / "out", {"queries": queries, "k": k}, {"device": "cpu"}
        )
        parts[k] = check_job(job)["parts_total"]
    assert 1 < parts[1000] <= 16 < parts[10]
