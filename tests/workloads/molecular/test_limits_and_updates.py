"""What the molecular workloads refuse, and that they keep their promises as inputs grow."""

import re
import shutil
from collections import namedtuple

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

import headrace
from headrace import InputError
from support import fingerprints, trajectories
from support.molecules import Peptide, columns, run


@pytest.fixture(scope="module")
def peptide():
    return Peptide(frames=8, waters=5)


@pytest.mark.parametrize(
    ("workload", "without", "params", "message"),
    [
        ("hbonds", ["bonds"], {}, "needs bonds .* none for 70 of the 70 hydrogens"),
        ("hbonds", ["names", "masses"], {}, "needs elements"),
        ("hbonds", [], {"acceptors": [180], "select": list(range(9))}, "no donor faces an acceptor"),
        ("hbonds", [], {"distance": 15}, "half the narrowest width"),
        ("contacts", ["resindices"], {}, "needs residues"),
        ("contacts", ["names", "masses"], {}, "needs elements.*heavy_only=false"),
        ("contacts", [], {"select": list(range(27))}, "min_separation=3 apart"),
        ("contacts", [], {"select": [1, 3]}, "no heavy atoms"),
        ("sasa", ["names", "masses"], {}, "needs elements"),
        ("dihedrals", ["names"], {}, "atoms named N, CA and C"),
        ("distances", ["masses"], {"pairs": {"d": [[0, 1], [5]]}}, "needs masses"),
        ("distances", [], {"pairs": {"d": [[0, 1], [1]]}, "mode": "min"}, "Both groups .* hold atom 1"),
        ("distances", [], {"pairs": {"time": [[0], [1]]}}, "cannot be named 'time'"),
        ("pca", [], {"stop": 1}, "at least two frames"),
        ("cluster", [], {"select": [0, 1]}, "3 or more atoms"),
    ],
)
def test_a_job_that_cannot_work_is_refused_by_its_cause(
    workload, without, params, message, peptide, tmp_path
):
    store = peptide.write(tmp_path / "md.zarr", without)
    with pytest.raises(InputError, match=message):
        run(workload, store, tmp_path, **({} if workload == "distances" else {"select": "all"}) | params)


def test_a_box_that_only_stands_for_none_is_refused_until_it_is_ignored(peptide, tmp_path):
    store, pairs = peptide.write(tmp_path / "md.zarr", box=np.eye(3)), {"d": [[0], [50]]}
    with pytest.raises(InputError, match=r"only 1 Å wide.*periodic=false"):
        run("distances", store, tmp_path, pairs=pairs)
    found = columns(run("distances", store, tmp_path, pairs=pairs, periodic=False))["d"]
    np.testing.assert_allclose(
        found, np.linalg.norm(np.subtract(*peptide.positions[:, [0, 50]].swapaxes(0, 1)), axis=1), rtol=1e-6
    )


def test_a_model_without_hydrogens_or_of_beads_is_told_so(peptide, tmp_path):
    as_carbon = {"names": np.char.replace(peptide.names, "H", "C"), "masses": None}
    with pytest.raises(InputError, match="needs hydrogens"):
        run("hbonds", peptide.write(tmp_path / "heavy.zarr", **as_carbon), tmp_path, select="all")
    store = peptide.write(tmp_path / "beads.zarr", names=np.full(len(peptide.names), "BB"))
    with pytest.raises(InputError, match=r"needs elements.*\(BB\)"):
        run("sasa", store, tmp_path, select="all")
    assert columns(run("contacts", store, tmp_path, select="all", heavy_only=False))["count"].all()


def test_elements_come_from_masses_without_names_and_from_names_despite_heavy_hydrogens(peptide, tmp_path):
    repartitioned = np.where(peptide.elements == "H", 3.024, peptide.masses - 2.016)
    stores = [
        peptide.write(tmp_path / "plain.zarr"),
        peptide.write(tmp_path / "nameless.zarr", ["names"]),
        peptide.write(tmp_path / "repartitioned.zarr", masses=repartitioned),
    ]
    assert (
        len({columns(run("sasa", store, tmp_path, select="all", stop=1))["sasa"][0] for store in stores}) == 1
    )


def test_a_reference_file_gives_the_native_contacts_of_that_frame(peptide, tmp_path):
    pytest.importorskip("MDAnalysis")
    store = peptide.write(tmp_path / "md.zarr", ["box"])
    native = trajectories.write_pdb(
        tmp_path / "native.pdb", peptide.positions[3:4], [atom[:4] for atom in peptide.atoms]
    )
    by_file, by_frame = (
        columns(run("contacts", store, tmp_path, reference=each))["q"] for each in (native, 3)
    )
    np.testing.assert_allclose(by_file, by_frame, atol=1e-3)


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(300_000))


@pytest.mark.parametrize("workload", ["rmsd_matrix", "cluster", "pca"])
def test_too_many_frames_are_refused_with_the_step_that_fits(workload, tmp_path, small_disk):
    store = trajectories.write_store(tmp_path / "md.zarr", trajectories.tumbling(2000, 6), chunk_frames=1000)
    with pytest.raises(InputError, match=r"2,000 frames needs about .* of disk") as refusal:
        run(workload, store, tmp_path, select="all")
    step = int(re.search(r"step=(\d+)", str(refusal.value))[1])
    assert run(workload, store, tmp_path, select="all", step=step).card["status"] == "complete"
    with pytest.raises(InputError, match="of disk"):
        run(workload, store, tmp_path, select="all", step=step - 1)


def test_a_million_frames_are_refused_before_any_is_read(tmp_path):
    zarr.open_group(tmp_path / "md.zarr").create_array(
        "positions", shape=(10**6, 9, 3), chunks=(1000, 9, 3), dtype="f4"
    )
    with pytest.raises(InputError, match=r"1,000,000 frames needs about .* Use step=\d+"):
        run("cluster", tmp_path / "md.zarr", tmp_path, settings={"host_memory": "1GiB"}, select="all")
    assert not list(tmp_path.glob("*/out"))


@pytest.mark.parametrize(
    ("workload", "key", "value"), [("tanimoto", "threshold", 0.0), ("butina", "cutoff", 1.0)]
)
def test_too_many_hits_are_refused_with_the_threshold_that_fits(workload, key, value, tmp_path, small_disk):
    store = fingerprints.write_store(tmp_path / "library.zarr", fingerprints.random_fingerprints(400, 256))
    params = {"queries": store, "k": "all"} if workload == "tanimoto" else {}
    with pytest.raises(InputError, match="similar pairs") as refusal:
        run(workload, store, tmp_path, **params, **{key: value})
    fitting = float(re.search(rf"{key}=([\d.]+),", str(refusal.value))[1])
    assert run(workload, store, tmp_path, **params, **{key: fitting}).card["status"] == "complete"


def assert_same_tables(updated, fresh):
    for workload in fresh.card["workloads"]:
        for name in (
            name.removesuffix(".parquet") for name in workload["results"] if name.endswith(".parquet")
        ):
            for (key, found), expected in zip(
                columns(updated, name).items(), columns(fresh, name).values(), strict=True
            ):
                check = (
                    np.testing.assert_allclose if found.dtype.kind == "f" else np.testing.assert_array_equal
                )
                check(found, expected, err_msg=f"{name}: {key}")


@pytest.mark.parametrize(
    ("names", "kept_parts"),
    [(["hbonds", "contacts", "dihedrals", "sasa", "pca"], 3), (["cluster", "rmsd_matrix"], 6)],
)
def test_an_update_keeps_the_parts_of_the_old_frames_and_ends_as_a_fresh_run(
    names, kept_parts, peptide, tmp_path
):
    store = peptide.write(tmp_path / "md.zarr", positions=peptide.positions[:6], box=peptide.boxes[:6])
    params = {"select": peptide.protein.tolist()} | ({"components": 2} if "pca" in names else {})
    job = {"params": params, "device": "cpu", "part_size": peptide.positions[:2].nbytes}
    headrace.run(names, store, tmp_path / "out", **job)
    group = zarr.open_group(store)
    group["positions"].append(peptide.positions[6:])
    group["box"].append(peptide.boxes[6:])
    updated = headrace.run(names, store, tmp_path / "out", update=True, **job)
    assert updated.card["parts_resumed"] == kept_parts
    assert_same_tables(updated, headrace.run(names, store, tmp_path / "fresh", **job))


def test_a_changed_frame_changes_every_row_of_an_updated_matrix(tmp_path):
    store = trajectories.write_store(tmp_path / "md.zarr", trajectories.tumbling(12, 5))
    job = {"params": {"select": "all"}, "device": "cpu", "part_size": 4 * 5 * 12}
    headrace.run("rmsd_matrix", store, tmp_path / "out", **job)
    zarr.open_group(store)["positions"][11] *= 2
    updated = headrace.run("rmsd_matrix", store, tmp_path / "out", update=True, **job).dataset()
    assert updated.equals(headrace.run("rmsd_matrix", store, tmp_path / "fresh", **job).dataset())


def test_new_compounds_leave_the_old_parts_of_a_search_and_of_butina(tmp_path):
    library, names = fingerprints.random_fingerprints(900, 64), ["tanimoto", "butina"]
    store = fingerprints.write_store(tmp_path / "library.zarr", library[:600], chunk_rows=300)
    np.save(tmp_path / "queries.npy", library[:5])
    params = {"queries": tmp_path / "queries.npy", "k": "all", "threshold": 0.3, "cutoff": 0.55}
    job = {"params": params, "device": "cpu", "part_size": 300 * 8}
    headrace.run(names, store, tmp_path / "out", **job)
    zarr.open_group(store)["fingerprints"].append(library[600:])
    updated = headrace.run(names, store, tmp_path / "out", update=True, **job)
    assert updated.card["parts_resumed"] == 2
    assert_same_tables(updated, headrace.run(names, store, tmp_path / "fresh", **job))


def test_an_rmsf_table_from_before_it_had_names_still_verifies(peptide, tmp_path):
    result = run("rmsf", peptide.write(tmp_path / "md.zarr"), tmp_path)
    table, path = result.table(), result.out / "rmsf.parquet"
    pq.write_table(table.select(["atom", "rmsf"]), path)
    assert headrace.verify(result.out).ok
    pq.write_table(table.drop_columns("rmsf"), path)
    assert not headrace.verify(result.out).ok
