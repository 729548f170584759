"""Small stores share warm lanes and leave one record each, and all that holds for other stores holds for them."""

import contextlib
import shutil
import threading
import time

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import zarr

import headrace
from headrace.devices.machine import open_device
from headrace.each import helpers, plan, small
from headrace.each.listing import NamedStore
from headrace.engine.executors import choose
from headrace.engine.pipeline import engine, shared_lanes
from headrace.errors import DeviceFaultError, HeadraceError, InputError, TransientError
from headrace.job import make_job
from headrace.outputs import Rows, Sum
from headrace.workload import Finished, Input, Plan
from support import runs
from support.clusters import eventually
from support.rasters import noise, write_raster
from support.runs import COLUMNS, ROWS, Forks, Reduced, Table, make_store, status, stop_after
from support.trajectory_files import solvated

TABLES = ["table", "reduced"]


def run(store, out, **settings):
    return runs.run(TABLES, store, out, **{"each": True, "part_size": None} | settings)


def make_stores(folder, count):
    return [make_store(folder / f"{number}.zarr", seed=number) for number in range(count)]


def assert_joined(out, stores):
    values = [zarr.open_array(store)[:] for store in stores]
    for name, axis in (("table", 1), ("reduced", 0)):
        table, totals = pq.read_table(out / f"{name}.parquet"), [2 * x.sum(axis=axis) for x in values]
        assert table["store"].to_pylist() == [
            store.name for store, total in zip(stores, totals, strict=True) for _ in total
        ]
        np.testing.assert_array_equal(table["total"], np.concatenate(totals))


def done_again(result):
    return [each["name"] for each in result.card["stores"] if each["parts_resumed"] < each["parts_total"]]


def kept(out):
    """How many stores have a record, and how many a folder."""
    paths = list((out / ".headrace/stores").iterdir())
    return sum(path.is_file() for path in paths), sum(path.is_dir() for path in paths)


def rows_of(result, table, store):
    return [row for row in result.table(table).to_pylist() if row.pop("store") == store]


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def stores(data):
    return make_stores(data, 3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["cpu", "test", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


class Centred(headrace.Workload):
    """It has an earlier pass, rows, a sum of floats that `finish` changes in place, a further table and a fact."""

    def plan(self, source):
        outputs, constants = (
            {"far": Rows(), "squares": Sum()},
            {"total": np.zeros(source.variable().shape[1])},
        )
        inputs, earlier = {"x": Input(source.variable())}, Reduced(factor=0.1)
        return Plan(inputs, ("row",), outputs, constants, earlier=earlier, tables=["columns"])

    def compute(self, batch):
        squares = (batch["x"] - batch.constants["total"]) ** 2
        return {"far": squares.max(axis=1), "squares": squares.sum(axis=0)}

    def finish(self, merged, *_):
        (squares,) = merged["squares"]
        squares /= 3
        return Finished({}, {"most": float(squares.max())}, tables={"columns": {"squares": squares}})


def test_stores_of_many_sizes_give_the_bits_that_each_gives_alone(data, out, tmp_path, device):
    lengths = [40, 3, 90, 17, 64, 5]
    for number, length in enumerate(lengths):
        values = noise((length, 8 + number), dtype=np.float64, seed=number)
        zarr.create_array(
            data / f"{number}.zarr", data=values, chunks=(7, 5), dimension_names=("row", "column")
        )
    job = {"device": device, "decode": "device", "batch_size": 21}
    result = headrace.run(Centred, data, out, each=True, prefetch=3, **job)
    assert kept(out) == (len(lengths), 0)
    for entry in result.card["stores"][2:3]:
        alone = headrace.run(Centred, data / entry["name"], tmp_path / entry["name"], **job)
        for table in ("centred", "centred.columns"):
            assert rows_of(result, table, entry["name"]) == alone.table(table).to_pylist()
        assert entry["facts"]["centred"] == alone.card["workloads"][0]["facts"]
    assert headrace.verify(out, workload=Centred, sample="all").ok


def test_replicas_that_the_device_decodes_and_mends_give_what_the_host_does(data, tmp_path, device):
    pytest.importorskip("MDAnalysis")
    for seed in range(4):
        (data / f"rep{seed}").mkdir(parents=True)
        _, topology = solvated(data / f"rep{seed}", frame_count=9 - seed, seed=seed)
    job = {"each": True, "source": {"topology": topology}, "device": device}
    host, other = (
        headrace.run("rmsd,rg", data, tmp_path / decode, decode=decode, **job)
        for decode in ("host", "device")
    )
    assert kept(tmp_path / "device") == (4, 0)
    assert all(host.table(name).equals(other.table(name)) for name in ("rmsd", "rg"))
    assert headrace.verify(other.out, sample="all").ok


class Meeting(Table):
    """After the first store, a batch goes on only beside two others."""

    name = "table"

    def compute(self, batch):
        _threads.append(threading.current_thread())
        if len(_threads) > 1:
            _barrier.wait(30)
        return super().compute(batch)


_threads, _barrier = [], threading.Barrier(3)


def test_stores_are_in_flight_together_on_lanes_that_stay(data, out, monkeypatch):
    make_stores(data, 7)
    _threads.clear()
    monkeypatch.delattr(choose, "Engine")
    card = headrace.run(Meeting, data, out, each=True, device="cpu", prefetch=2).card
    assert (card["passes"][0]["batches_in_flight"], card["settings"]["readers"]) == (3, 3)
    assert (len(_threads), len(set(_threads))) == (7, 3)
    assert not any(thread.is_alive() for thread in _threads)


def test_a_rerun_does_the_store_that_failed_and_one_whose_record_is_damaged(data, stores, out):
    chunk = stores[0] / "c/7/0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:20])
    with pytest.raises(HeadraceError, match=r"(?s)1 of 3 stores failed: 0\.zarr.*c/7/0"):
        run(data, out, device="test", prefetch=0)
    assert_joined(out, stores[1:])
    chunk.write_bytes(whole)
    record = out / f"{headrace.Result.open(out).card['stores'][2]['folder']}.record"
    record.write_bytes(record.read_bytes()[:-1])
    assert done_again(run(data, out, device="test")) == ["0.zarr", "2.zarr"]
    assert_joined(out, stores)
    again = run(data, out)
    assert (done_again(again), again.card["warnings"]) == (
        [],
        ["The results were computed on test, and stay as they are."],
    )


def test_a_changed_store_is_refused_until_it_is_updated_and_a_dropped_one_leaves_nothing(data, stores, out):
    run(data, out)
    before = {name: (out / name).read_bytes() for name in ("run.json", "table.parquet")}
    zarr.open_array(stores[1], mode="r+")[5] = 1
    with pytest.raises(InputError, match=r"1\.zarr: It has changed.*c/2/0"):
        run(data, out)
    assert "table of 1.zarr DIFFERS" in headrace.verify(out, sample="all").summary()
    assert {name: (out / name).read_bytes() for name in before} == before
    shutil.rmtree(stores.pop())
    with pytest.raises(InputError, match=r"2\.zarr, which this job does not name"):
        run(data, out)
    assert done_again(run(data, out, update=True)) == ["1.zarr"]
    assert_joined(out, stores)
    assert kept(out) == (2, 0)
    with pytest.raises(InputError, match="another job"):
        run(data, out, factor=3)
    assert len(done_again(run(data, out, overwrite=True))) == 2


def test_a_strict_rerun_refuses_a_chunk_that_was_absent(data, stores, out):
    (stores[1] / "c/3/0").unlink()
    run(data, out)
    with pytest.raises(HeadraceError, match=r"(?s)1\.zarr.*c/3/0.*absent"):
        run(data, out, strict=True)


def test_a_store_that_grows_large_moves_to_a_folder_and_streams_alone(data, out, monkeypatch):
    stores, lanes_beside_engines = make_stores(data, 6), []

    class Watched(choose.Engine):
        def __init__(self, *arguments):
            time.sleep(0.05)
            lanes_beside_engines.extend(
                t for t in threading.enumerate() if t.name.startswith("headrace lane")
            )
            super().__init__(*arguments)

    monkeypatch.setattr(choose, "Engine", Watched)
    monkeypatch.setattr(small, "_MOST_INPUT_BYTES", ROWS * COLUMNS * 8)
    run(stores[1:2], out)
    zarr.open_array(stores[1], mode="r+").append(np.ones((2, COLUMNS)))
    run(data, out, update=True)
    assert (kept(out), lanes_beside_engines) == ((5, 1), [])
    assert_joined(out, stores)
    assert done_again(run(data, out)) == []
    assert headrace.verify(out, sample="all").ok


def test_small_stores_that_have_folders_resume_there(data, stores, out):
    run(stores[:2], out, part_size=runs.SETTINGS["part_size"])
    assert done_again(run(data, out)) == ["2.zarr"]
    assert kept(out) == (1, 2)
    assert_joined(out, stores)


@pytest.mark.parametrize("obstacle", ["a passing fault", "long tables", "little memory"])
def test_a_store_that_a_lane_cannot_do_runs_in_a_folder(data, stores, out, monkeypatch, obstacle):
    def time_out(*arguments):
        raise TransientError("The server did not answer.")

    settings = {}
    if obstacle == "a passing fault":
        monkeypatch.setattr(shared_lanes._LaneThread, "_carry_part", time_out)
    elif obstacle == "long tables":
        monkeypatch.setattr(small, "_MOST_TABLE_BYTES", 100)
    else:
        needed_bytes = run(data, out, prefetch=0, readers=1).card["passes"][0]["planned_host_bytes"]
        settings = {"host_memory": 2 * needed_bytes, "prefetch": 2, "overwrite": True}
    run(data, out, **settings)
    assert kept(out) == (0, 3)
    assert_joined(out, stores)


def test_an_interrupted_run_keeps_the_stores_that_were_done(data, out):
    stores = make_stores(data, 12)
    with pytest.raises(KeyboardInterrupt):
        run(data, out, prefetch=0, progress=stop_after(1))
    assert (status(out), (out / "table.parquet").exists()) == ("interrupted", False)
    recorded, _ = kept(out)
    assert len(done_again(run(data, out))) == len(stores) - recorded < len(stores)
    assert_joined(out, stores)


def test_a_lane_whose_decoder_stalls_ends_the_run(data, stores, out, monkeypatch):
    device, unstuck = open_device("test:0"), threading.Event()
    decode = device.decode
    monkeypatch.setattr(device, "decode", lambda *arguments: unstuck.wait() and decode(*arguments))
    monkeypatch.setattr(engine, "STALL_SECONDS", 0.01)
    monkeypatch.setattr(shared_lanes, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(shared_lanes, "one_blas_thread", lambda device: contextlib.nullcontext())

    def renew(workers):
        raise DeviceFaultError("A fresh process would go on.")

    monkeypatch.setattr(choose.Workers, "renew", renew)
    try:
        with pytest.raises(DeviceFaultError, match="fresh process"):
            run(data, out, device="test", decode="device")
    finally:
        unstuck.set()
    eventually(lambda: not any(thread.name.startswith("headrace lane") for thread in threading.enumerate()))


def test_every_store_is_cut_aligned_and_taken_through_the_chain(data, out, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    for seed, site in enumerate(("north", "south")):
        (data / site).mkdir(parents=True)
        for month, step in ((1, 0.1), (2, 0.05), (3, 0.1)):
            values = noise((round(2 / step),) * 2, seed=10 * seed + month)
            grid = {"crs": "EPSG:4326", "transform": rasterio.Affine(step, 0, 10, 0, -step, 52)}
            write_raster(data / site / f"scene_2020-0{month}-01.tif", values, **grid)
    source = {"align": "average", "bbox": [10.5, 50.5, 11.5, 51.5], "dates": "2020-01/2020-02"}
    job = {"source": source, "chain": True, "params": {"stats.variable": "median"}, "device": "cpu"}
    result = headrace.run("composite,stats", data, out, each=True, **job)
    assert result.table()["count"].to_pylist() == [100, 100]
    for site in ("north", "south"):
        alone = headrace.run("composite,stats", data / site, tmp_path / site, **job)
        assert rows_of(result, "stats", site) == alone.table().to_pylist()
    assert done_again(headrace.run("composite,stats", data, out, each=True, **job)) == []
    assert headrace.verify(out, sample="all").ok


@pytest.mark.slow
def test_a_kill_before_any_change_loses_no_store_and_leaves_nothing_that_looks_complete(data, stores, out):
    options = {"each": True, "part_size": None}
    with contextlib.closing(Forks()) as forks:
        for change in range(1, forks.run(TABLES, data, out, **options)["changes"] + 1):
            shutil.rmtree(out, ignore_errors=True)
            forks.run(TABLES, data, out, {"kill_at": change}, **options)
            if status(out) == "complete":
                assert_joined(out, stores)
            recorded = len(list(out.glob(".headrace/stores/*.record")))
            assert len(done_again(run(data, out))) == len(stores) - recorded
            assert_joined(out, stores)


@pytest.mark.slow
def test_workers_each_keep_lanes_for_their_small_stores(data, out):
    stores = make_stores(data, 6)
    run(data, out, workers=2)
    assert kept(out) == (6, 0)
    assert_joined(out, stores)
    assert done_again(run(data, out)) == []


@pytest.mark.slow
def test_helpers_give_the_same_results_and_leave_what_they_cannot_do(
    data, out, tmp_path, monkeypatch, device
):
    pytest.importorskip("MDAnalysis")
    for seed in range(6):
        (data / f"rep{seed}").mkdir(parents=True)
        _, topology = solvated(data / f"rep{seed}", frame_count=9 - seed, seed=seed)
    job = {"each": True, "source": {"topology": topology}, "device": device, "prefetch": 0}
    alone = headrace.run("rmsd,rg,rmsf", data, tmp_path / "alone", **job)
    helped, children = {}, set(psutil.Process().children())

    class Awaited(helpers.Helpers):
        """The run waits for it to be ready. It is killed while its third store is on the device."""

        def give(self, work):
            super().give(work)
            eventually(lambda: self._free.qsize() == helpers._CONNECTIONS_EACH)

        def do(self, number, carry):
            def carry_and_kill(*step):
                if number == 2 and is_doomed:
                    self.stop()
                return carry(*step)

            helped[number] = super().do(number, carry_and_kill)
            return helped[number]

    def run_helped(**settings):
        result = headrace.run("rmsd,rg,rmsf", data, out, **job | settings)
        assert set(psutil.Process().children()) <= children
        return result

    monkeypatch.setattr(plan, "Helpers", Awaited)
    monkeypatch.setattr(plan, "count_helpers", lambda *_: 1)
    for is_doomed in (True, False):
        result = run_helped(overwrite=True)
        assert all(result.table(name).equals(alone.table(name)) for name in ("rmsd", "rg", "rmsf"))
        assert result.card["warnings"] == alone.card["warnings"]
        assert bool(helped[2]) != is_doomed
    assert all(helped.values())
    assert len(helped) == 6
    solvated(data / "rep1", frame_count=12, seed=1)
    with pytest.raises(InputError, match=r"1 of 6 stores failed(?s:.*)rep1/md\.xtc: It has changed"):
        run_helped()
    assert [number for number in range(6) if not helped[number]] == [1]


@pytest.mark.parametrize(
    ("workload", "count", "cores", "settings", "expected"),
    [
        ("rg", 200, 16, {}, 4),
        ("rg", 200, 2, {}, 1),
        ("rg", 200, 1, {}, 0),
        ("rg", 10, 16, {}, 0),
        ("rg", 200, 16, {"host_memory": "512MiB"}, 0),
        ("rg", 200, 16, {"workers": 2}, 0),
        (Table, 200, 16, {}, 0),
    ],
)
def test_helpers_start_only_where_they_pay_and_are_safe(
    monkeypatch, workload, count, cores, settings, expected
):
    monkeypatch.setattr(helpers, "usable_cores", lambda: cores)
    job = make_job(workload, "a.xtc", "out", settings={"host_memory": "8GiB"} | settings)
    assert helpers.count_helpers(job, [NamedStore("a.xtc", job.store)] * count) == expected
