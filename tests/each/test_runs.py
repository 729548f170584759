"""A run with `each` gives what a run of every store gives, whatever fails, stops or is added meanwhile."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import headrace
from benchmarks.scaling import started_apart
from headrace.engine.executors import choose
from headrace.errors import HeadraceError, InputError
from headrace.formats.trajectories import structures
from headrace.outputs import Rows
from headrace.sources.trajectories import atoms
from support.clusters import Troubled, processes_at
from support.commands import python
from support.runs import KINDS, PARTS, ROWS, SETTINGS, Table, make_store, run, status, stop_after
from support.trajectory_files import solvated

ALL = list(KINDS)


def make_stores(folder, names="a b c"):
    return {
        name: make_store(folder / f"{name}.zarr", seed=sum(name.encode())) for name in sorted(names.split())
    }


def assert_joined(out, kinds, stores, factor=2):
    """`stores` has each store's path by the name in the results."""
    values = {name: zarr.open_array(path)[:] for name, path in stores.items()}
    for kind in kinds:
        if kind == "array":
            for name, x in values.items():
                total = zarr.open_group(out / name / "array.zarr")["total"][:]
                np.testing.assert_array_equal(total, x * factor - x.sum(axis=0))
            continue
        table = pq.read_table(out / f"{kind}.parquet")
        totals = {name: x.sum(axis=int(kind == "table")) * factor for name, x in values.items()}
        assert table.column_names[0] == "store"
        assert table["store"].to_pylist() == [name for name, total in totals.items() for _ in total]
        np.testing.assert_array_equal(table["total"], np.concatenate(list(totals.values())))


def by_name(folder):
    return {path.name: path for path in sorted(folder.glob("*.zarr"))}


def done_again(card):
    return [each["name"] for each in card["stores"] if each["parts_resumed"] < each["parts_total"]]


@pytest.fixture
def data(tmp_path):
    make_stores(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_replicas_give_what_each_gives_alone_and_their_topology_is_parsed_once(
    tmp_path, out, device, monkeypatch
):
    pytest.importorskip("MDAnalysis")
    for seed in range(3):
        (tmp_path / f"md/rep{seed}").mkdir(parents=True)
        _, topology = solvated(tmp_path / f"md/rep{seed}", frame_count=5 + seed, seed=seed)
    parsed = []
    monkeypatch.setattr(atoms, "read_universe", lambda *a: parsed.append(1) or structures.read_universe(*a))
    # The second selection depends on each replica's first frame.
    params = {"rmsd.fit": "name CA", "rg.select": "name CA or around 12 name CA"}
    job = {"params": params, "source": {"topology": topology, "select": "not name H2"}, "device": device}
    result = headrace.run("rmsd,rg,rmsf", tmp_path / "md", out, each=True, **job)
    assert len(parsed) == 1
    assert sorted(path.name for path in out.iterdir() if path.name != ".headrace") == [
        *("report.html", "rg.parquet", "rmsd.parquet", "rmsf.parquet", "run.json", "trace.json")
    ]
    assert len(result.card["warnings"]) == 1  # About the water, which all have.
    monkeypatch.setenv("HEADRACE_HOME", str(tmp_path / "other home"))
    for name in ("rep0/md.xtc", "rep1/md.xtc", "rep2/md.xtc"):
        alone = headrace.run("rmsd,rg,rmsf", tmp_path / "md" / name, tmp_path / "alone" / name, **job)
        for workload in ("rmsd", "rg", "rmsf"):
            rows = [row for row in result.table(workload).to_pylist() if row.pop("store") == name]
            assert rows == alone.table(workload).to_pylist()
    # Planned alone, a store is the job that it was among the others.
    assert headrace.verify(out / result.card["stores"][2]["folder"]).ok
    again = headrace.run("rmsd,rg,rmsf", tmp_path / "md", out, each=True, **job)
    assert done_again(again.card) == []
    solvated(tmp_path / "md/rep1", frame_count=9, seed=1)
    updated = headrace.run("rmsd,rg,rmsf", tmp_path / "md", out, each=True, update=True, **job)
    assert done_again(updated.card) == ["rep1/md.xtc"]
    assert len(updated.table("rg")) == 5 + 9 + 7


def test_stores_stream_one_at_a_time_though_they_make_their_folders_meanwhile(data, out, monkeypatch):
    open_engines, most = set(), []

    class Counted(choose.Engine):
        def __init__(self, *arguments):
            open_engines.add(self)
            time.sleep(0.1)
            most.append(len(open_engines))
            super().__init__(*arguments)

        def close(self):
            super().close()
            open_engines.remove(self)

    monkeypatch.setattr(choose, "Engine", Counted)
    run(["table"], data, out, each=True)
    assert most == [1, 1, 1]


def test_arrays_go_to_a_folder_for_each_store(data, out):
    result = run(ALL, data, out, each=True)
    assert_joined(out, ALL, by_name(data))
    np.testing.assert_array_equal(
        headrace.Result.open(out).dataset(store="b.zarr")["total"],
        zarr.open_array(out / "b.zarr/array.zarr/total"),
    )
    with pytest.raises(InputError, match=r"store=NAME.*a\.zarr"):
        result.dataset()
    assert list(out.rglob("report.html")) == [out / "report.html"]


def test_a_store_that_fails_stops_no_other_and_is_all_that_the_next_run_does(data, out, tmp_path):
    chunk = data / "a.zarr/c/7/0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:20])
    (data / "b.zarr/zarr.json").rename(tmp_path / "zarr.json")
    (data / "b.zarr/zarr.json").write_text("{")
    with pytest.raises(HeadraceError, match=r"2 of 3 stores failed: a\.zarr, b\.zarr") as caught:
        run(["table"], data, out, each=True)
    assert (caught.value.exit_status, status(out)) == (1, "failed")
    assert_joined(out, ["table"], {"c.zarr": data / "c.zarr"})
    assert len(headrace.Result.open(out).table()) == ROWS
    assert "2 of 3 stores failed" in (out / "report.html").read_text()
    chunk.write_bytes(whole)
    (tmp_path / "zarr.json").replace(data / "b.zarr/zarr.json")
    card = run(["table"], data, out, each=True).card
    assert done_again(card) == ["a.zarr", "b.zarr"]
    assert card["stores"][0]["parts_resumed"] > 0
    assert_joined(out, ["table"], by_name(data))


@pytest.mark.parametrize("kinds", [["table"], ["table", "array"]])
def test_a_store_that_is_added_is_all_that_is_done_though_names_grow(tmp_path, out, kinds):
    data = tmp_path / "data"
    make_stores(data, "x/a x/b")
    run(kinds, data, out, each=True)
    make_stores(data, "y/a")
    assert done_again(run(kinds, data, out, each=True).card) == ["y/a.zarr"]
    assert_joined(out, kinds, {name: data / name for name in ("x/a.zarr", "x/b.zarr", "y/a.zarr")})
    shutil.rmtree(data / "x/a.zarr")
    with pytest.raises(InputError, match=r"x/a\.zarr, which this job does not name"):
        run(kinds, data, out, each=True)
    assert done_again(run(kinds, data, out, each=True, update=True).card) == []
    assert_joined(out, kinds, {"b.zarr": data / "x/b.zarr", "a.zarr": data / "y/a.zarr"})
    assert not (out / "x").exists()


def test_a_changed_store_is_refused_and_loses_nothing_until_it_is_updated(data, out):
    run(ALL, data, out, each=True)
    before = {name: (out / name).read_bytes() for name in ("run.json", "table.parquet")}
    make_store(data / "b.zarr", seed=99)
    with pytest.raises(InputError, match=r"b\.zarr: .*changed"):
        run(ALL, data, out, each=True)
    assert {name: (out / name).read_bytes() for name in before} == before
    assert done_again(run(ALL, data, out, each=True, update=True).card) == ["b.zarr"]
    assert_joined(out, ALL, by_name(data))


def test_a_changed_store_beside_a_new_one_is_left_out_until_it_is_updated(data, out):
    run(["table"], data, out, each=True)
    make_store(data / "b.zarr", seed=99)
    make_stores(data, "d")
    with pytest.raises(HeadraceError, match=r"(?s)b\.zarr: It has changed.*with --update the same") as caught:
        run(["table"], data, out, each=True)
    assert ".headrace" not in str(caught.value)
    assert_joined(out, ["table"], {name: data / name for name in ("a.zarr", "c.zarr", "d.zarr")})
    assert done_again(run(["table"], data, out, each=True, update=True).card) == ["b.zarr"]
    assert_joined(out, ["table"], by_name(data))


def test_results_say_that_their_update_failed_until_one_succeeds(data, out):
    run(["table"], data, out, each=True)
    whole = (data / "b.zarr/zarr.json").read_text()
    (data / "b.zarr/zarr.json").write_text("{")
    with pytest.raises(InputError, match="earlier results are as they were"):
        run(["table"], data, out, each=True, update=True)
    card = headrace.Result.open(out).card
    assert (card["status"], card["unfinished_update"]["status"]) == ("complete", "failed")
    assert "b.zarr" in card["warnings"][0]
    (data / "b.zarr/zarr.json").write_text(whole)
    run(["table"], data, out, each=True, update=True)
    assert "unfinished_update" not in headrace.Result.open(out).card


def test_another_job_is_refused_until_it_overwrites(data, out):
    run(["table"], data / "a.zarr", out)
    with pytest.raises(InputError, match="without --each"):
        run(["array"], data, out, each=True)
    run(["array"], data, out, each=True, overwrite=True)
    assert not (out / "table.parquet").exists()
    with pytest.raises(InputError, match=r"array\.factor was 2"):
        run(["array"], data, out, factor=3, each=True)
    with pytest.raises(InputError, match="another job"):
        run(["array"], data / "a.zarr", out)
    (out / "a.zarr/notes.txt").write_text("mine")
    run(["table"], data, out, factor=3, each=True, overwrite=True)
    assert_joined(out, ["table"], by_name(data), factor=3)
    assert [path.name for path in out.glob("*.zarr/*")] == ["notes.txt"]


def test_results_never_go_into_the_stores(data):
    with pytest.raises(InputError, match=r"a\.zarr exists, and the arrays of that store would go there"):
        run(["array"], f"{data}/*.zarr", data, each=True)
    assert not (data / ".headrace").exists()


def test_a_fault_of_the_job_is_refused_before_anything_is_written(data, out):
    with pytest.raises(InputError, match=r"None of the 3 stores.*a\.zarr"):
        headrace.run("rmsd", data, out, each=True)
    assert not out.exists()


def test_an_interrupted_run_goes_on(tmp_path, out):
    make_stores(tmp_path / "data", "a b c d e f g h i")
    with pytest.raises(KeyboardInterrupt):
        run(["table"], tmp_path / "data", out, each=True, progress=stop_after(1))
    assert status(out) == "interrupted"
    assert not (out / "table.parquet").exists()
    assert 0 < len(done_again(run(["table"], tmp_path / "data", out, each=True).card)) < 9
    assert_joined(out, ["table"], by_name(tmp_path / "data"))


class Unlike(headrace.Workload):
    """The width of its column, and whether there is a second, follow the store."""

    def plan(self, source):
        variable = source.variable()
        source.warn("All say this.")
        labels = {}
        if variable.shape[1] == 3:
            source.warn("It is wide.")
            labels = {"time": np.arange(2.0)}
        return headrace.Plan({"x": headrace.Input(variable)}, ("row",), {"x": Rows()}, labels=labels)

    def compute(self, batch):
        return {"x": batch["x"]}


def test_unlike_tables_are_joined_and_a_warning_names_its_stores(tmp_path, out):
    for width in (2, 3):
        values = np.full((2, width), np.nan)
        zarr.create_array(tmp_path / f"in/{width}.zarr", data=values, dimension_names=("row", "column"))
    result = headrace.run(Unlike, tmp_path / "in", out, each=True, device="cpu")
    assert [(len(row["x"]), row["time"]) for row in result.table().to_pylist()] == [
        *((2, None), (2, None), (3, 0), (3, 1))
    ]
    assert sorted(result.card["warnings"]) == ["3.zarr: It is wide.", "All say this."]
    assert headrace.verify(out, workload=Unlike).ok


class Loaded(Table):
    name = "table"
    notes: str

    def setup(self, device):
        with Path(self.notes).open("a") as file:
            file.write("loaded\n")


def test_a_model_is_loaded_once_for_all_stores(data, out, tmp_path):
    headrace.run(Loaded(notes=str(tmp_path / "notes")), data, out, each=True, **SETTINGS)
    assert (tmp_path / "notes").read_text() == "loaded\n"


def test_verify_finds_a_wrong_array_and_a_wrong_joined_row(data, out):
    run(["table", "array"], data, out, each=True)
    assert headrace.verify(out).ok
    zarr.open_array(out / "b.zarr/array.zarr/total", mode="r+")[3, 3] = 0
    table = pq.read_table(out / "table.parquet")
    pq.write_table(table.set_column(2, "total", pa.array(np.roll(table["total"], 1))), out / "table.parquet")
    found = headrace.verify(out, sample="all")
    assert not found.ok
    assert "array of b.zarr DIFFERS" in found.summary()
    assert "table.parquet DIFFERS" in found.summary()
    assert "a.zarr" not in found.summary()


@pytest.mark.slow
def test_workers_take_whole_stores_and_outlive_one_that_is_killed(tmp_path, out):
    make_stores(tmp_path / "data", "a b c d e f")
    (tmp_path / "notes").mkdir()
    workload = Troubled(notes=str(tmp_path / "notes"), trouble="death", times=2)
    card = headrace.run(workload, tmp_path / "data", out, each=True, workers=2, **SETTINGS).card
    assert_joined(out, ["table"], by_name(tmp_path / "data"))
    assert len(set(processes_at(tmp_path / "notes"))) >= 2
    assert any("was lost" in warning for warning in card["warnings"])


@pytest.mark.slow
def test_fewer_stores_than_workers_are_each_spread_over_them(tmp_path, out):
    make_stores(tmp_path / "data", "a")
    (tmp_path / "notes").mkdir()
    workload = Troubled(notes=str(tmp_path / "notes"), seconds=0.2)
    card = headrace.run(workload, tmp_path / "data", out, each=True, workers=2, **SETTINGS).card
    assert_joined(out, ["table"], by_name(tmp_path / "data"))
    assert (len(card["workers"]), card["parts_total"]) == (2, PARTS)


@pytest.mark.slow
def test_a_running_cluster_takes_whole_stores_or_shares_a_single_one(data, out, tmp_path):
    chunk = data / "b.zarr/c/7/0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:20])
    (tmp_path / "md").mkdir()
    for seed in range(3):
        (tmp_path / f"md/rep{seed}").mkdir()
        _, topology = solvated(tmp_path / f"md/rep{seed}", frame_count=5 + seed, seed=seed)
    replicas = {"each": True, "device": "cpu", "source": {"topology": topology}}
    with started_apart(2, "--no-nanny") as apart:
        on_cluster = {"scheduler": apart.address, "workers": 2}
        with pytest.raises(HeadraceError, match=r"1 of 3 stores failed: b\.zarr"):
            run(ALL, data, out, each=True, **on_cluster)
        chunk.write_bytes(whole)
        mended = run(ALL, data, out, each=True, **on_cluster).card
        single = run(["table"], [data / "a.zarr"], tmp_path / "single", each=True, **on_cluster).card
        there = headrace.run("rmsd,rg", tmp_path / "md", tmp_path / "there", **replicas, **on_cluster)
    assert done_again(mended) == ["b.zarr"]
    assert_joined(out, ALL, by_name(data))
    assert_joined(tmp_path / "single", ["table"], {"a.zarr": data / "a.zarr"})
    for card in (mended, single, there.card):
        pids = {int(own["name"].rpartition(":")[2]) for own in card["workers"]}
        assert pids
        assert pids <= {process.pid for process in apart.workers}
    here = headrace.run("rmsd,rg", tmp_path / "md", tmp_path / "here", **replicas)
    assert all(there.table(name).equals(here.table(name)) for name in ("rmsd", "rg"))


@pytest.mark.slow
def test_the_command_names_a_failed_store_and_exits_with_1(data, out):
    (data / "b.zarr/c/0/0").write_bytes(b"damaged")
    done = python("-m", "headrace", "run", "stats", data, "--each", "--out", out, "--direct")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "1 of 3 stores failed: b.zarr" in done.stderr
    assert json.loads((out / "run.json").read_text())["command"].endswith("--each")


@pytest.mark.slow
def test_the_benchmark_runs_at_a_tiny_size(capsys):
    from benchmarks import many_stores

    many_stores.main(["--stores", "2", "--lengths", "1", "--ways", "direct", "--repeats", "1"])
    assert "2 x 98 frames, direct: each" in capsys.readouterr().out
