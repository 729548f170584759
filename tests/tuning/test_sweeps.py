"""Sweeps on the real engine. Nothing here depends on how fast the machine is."""

import itertools
import json
import shlex
import threading
from dataclasses import replace

import filelock
import numpy as np
import pytest

import headrace
from headrace.api.tune import SweepRequest, Tuning, tune_if_needed
from headrace.devices.machine import find_machine
from headrace.engine.prepare import plan_job
from headrace.errors import BudgetError, DeviceMemoryError, InputError, WorkloadError
from headrace.job import make_job
from headrace.jobfile import job_spec
from headrace.outputs import Sum, Tiles
from headrace.storage.home import home
from headrace.tuning.lock import lock_paths
from headrace.tuning.saved import save_settings, saved_settings
from headrace.tuning.search import strategy as search
from headrace.workload import Input, Plan, Workload
from support.rasters import noise
from support.trajectories import tumbling, write_store
from support.workloads import RowSums, Views, write_array

FIXED = {
    "batch_size": "256KiB",
    "prefetch": 1,
    "readers": 1,
    "decode": "host",
    "device": "cpu",
    "budget": "5min",
}


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    """A long budget lets a busy machine reach every trial; this keeps an idle one from using it up."""
    monkeypatch.setattr("headrace.tuning.tuner.trial_seconds", lambda budget, listed: 0.01)
    monkeypatch.setattr(search, "_MOST_REPEATS", 2)


def rows(tuning, *phases):
    return [row for row in tuning.trials().to_pylist() if not phases or row["phase"] in phases]


def test_every_listed_combination_is_timed_and_the_best_runs(store, tmp_path, device):
    lists = {"batch_size": ["64KiB", 64], "prefetch": "0, 2", "device": device}
    tuning = headrace.tune("stats", store, tmp_path, price_per_hour=3.6, **FIXED | lists)
    timed = rows(tuning, "search")
    assert [(row["batch_bytes"], row["prefetch"]) for row in timed] == [
        *itertools.product((1 << 16, 1 << 18), (0, 2))
    ]
    for row in timed:
        assert row["status"] == "ok"
        assert (
            min(row["bytes_per_second"], row["read_seconds"], row["compute_seconds"], row["peak_host_bytes"])
            > 0
        )
        assert row["input_bytes"] >= min(4 * row["batch_bytes"] * (row["prefetch"] + 1), 1 << 20)
    assert [row["phase"] for row in rows(tuning)][-2:] == ["confirm", "baseline"]
    card = tuning.card
    assert card == json.loads((tmp_path / "tuning.json").read_text()) == Tuning.open(tmp_path).card
    assert card["prediction"]["cost"] == pytest.approx(card["prediction"]["seconds"] / 1000)
    assert {"read", "decode", "compute"} <= card["diagnosis"]["ceilings"].keys()
    assert {path.name for path in tmp_path.iterdir()} == {
        *(".headrace", "tuning.json", "trials.parquet", "report.html", "trace.json")
    }
    result = headrace.run("stats", store, tmp_path, device=device, **tuning.best)
    assert result.table()["count"].to_pylist() == [256 * 1024]


def test_settings_that_are_not_given_are_searched(store, tmp_path):
    tuning = headrace.tune("stats", store, tmp_path, device="cpu", budget="5min", prefetch=1)
    searched = rows(tuning, "search")
    assert {row["prefetch"] for row in searched} == {1}
    assert len({row["readers"] for row in searched}) > 1
    assert len({row["batch_bytes"] for row in searched}) > 1


@pytest.mark.parametrize("kind", ["test", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_stage_of_a_device_has_a_ceiling_and_real_results_stay(tmp_path, kind):
    store = write_array(tmp_path / "in", np.arange(1 << 14, dtype=np.float32).reshape(16, -1), (2, 1024))
    out = headrace.run(Views(), store, tmp_path / "out", device=kind).out
    files = [path for path in out.rglob("*") if path.is_file() and path.name not in ("report.html", "lock")]
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in files]
    settings = FIXED | {"device": kind, "decode": "device", "batch_size": 4}
    diagnosis = headrace.tune(Views(), store, out, **settings).card["diagnosis"]
    assert diagnosis["ceilings"].keys() == {"read", "decode", "upload", "compute", "download", "write"}
    assert {"pinned", "overlap"} <= {comparison["name"] for comparison in diagnosis["comparisons"]}
    assert min(diagnosis["resident_bytes_per_second"], *diagnosis["link"].values()) > 0
    assert before == [(path.read_bytes(), path.stat().st_mtime_ns) for path in files]
    assert not (out / ".headrace/sweep").exists()


class WholeSeries(Workload):
    def plan(self, source):
        return Plan({"x": Input(source.variable())}, ("y", "x"), {"total": Sum()}, compute_scratch=0)

    def compute(self, batch):
        return {"total": batch["x"].max(axis=0).sum(dtype=np.float64)}


def test_jobs_of_several_passes_are_tuned_run_and_verified(tmp_path):
    atoms = write_store(tmp_path / "atoms", tumbling(8, 10))
    dates = write_array(tmp_path / "dates", noise((20, 512, 256)), (1, 512, 256), compressors=None)
    for name, workload, store, keywords in (
        ("earlier pass", "rmsf", atoms, {"params": {"reference": "mean"}}),
        ("staged copy", WholeSeries(), dates, {"host_memory": "8MiB"}),
    ):
        tuning = headrace.tune(workload, store, tmp_path / name, **FIXED | {"batch_size": "1KiB"} | keywords)
        assert name in tuning.card["passes"][0]["name"]
        assert tuning.card["prediction"]["input_bytes"] == sum(
            own["input_bytes"] for own in tuning.card["passes"]
        )
        headrace.run(workload, store, tmp_path / name, device="cpu", **keywords)
        assert headrace.verify(tmp_path / name, workload=None if workload == "rmsf" else workload).ok


class Greedy(RowSums):
    def compute(self, batch):
        if len(batch["x"]) > 32:
            raise DeviceMemoryError("The device ran out of memory.")
        return super().compute(batch)


def test_running_out_of_memory_is_a_result_that_gives_the_largest_batch(store, tmp_path):
    tuning = headrace.tune(Greedy(), store, tmp_path, **FIXED | {"batch_size": [64, 16, 32]})
    assert [row["status"] for row in rows(tuning, "search")] == ["out_of_memory", "ok", "ok"]
    assert tuning.card["largest_batch_bytes"] == 32 * 4096


def test_a_search_that_starts_out_of_memory_shrinks(store, tmp_path):
    tuning = headrace.tune(Greedy(), store, tmp_path, **FIXED | {"batch_size": None})
    assert rows(tuning)[0]["status"] == "out_of_memory"
    assert headrace.run(Greedy(), store, tmp_path, device="cpu", **tuning.best).card["status"] == "complete"


def test_a_combination_beyond_the_budget_is_recorded_and_not_run(store, tmp_path):
    tuning = headrace.tune(
        RowSums(), store, tmp_path, **FIXED | {"batch_size": [4, 256], "host_memory": "3MiB"}
    )
    small, large = rows(tuning, "search")
    assert (small["status"], large["status"], large["bytes_per_second"]) == ("ok", "over_budget", None)
    assert small["planned_host_bytes"] <= 3 << 20 < large["planned_host_bytes"]


class FickleRows(RowSums):
    def compute(self, batch):
        return {"total": np.full(len(batch["x"]), len(batch["x"]))}


class FickleTiles(Workload):
    def plan(self, source):
        variable = source.variable()
        return Plan({"x": Input(variable)}, variable.dims, {"tile": Tiles(variable.dims)})

    def compute(self, batch):
        return {"tile": batch["x"] + len(batch["x"])}


@pytest.mark.parametrize("workload", [FickleRows(), FickleTiles()])
def test_settings_that_change_the_output_are_ruled_out(tmp_path, workload):
    store = write_array(tmp_path / "in", np.ones((8, 4), np.float32), (2, 4))
    tuning = headrace.tune(workload, store, tmp_path / "out", **FIXED | {"batch_size": [2, 8]})
    assert [row["status"] for row in rows(tuning, "search")] == ["ok", "mismatch"]
    assert tuning.best["batch_size"] == 2
    assert "Settings change this job's results" in tuning.card["warnings"][0]


class Broken(RowSums):
    def compute(self, batch):
        raise ZeroDivisionError


def test_a_workload_that_never_works_fails_the_sweep(store, tmp_path):
    with pytest.raises(WorkloadError, match="ZeroDivisionError"):
        headrace.tune(Broken(), store, tmp_path, **FIXED)


def test_an_interrupted_sweep_keeps_its_trials_and_goes_on(store, tmp_path):
    calls, settings = itertools.count(), FIXED | {"readers": [1, 2, 3]}

    def interrupt(spent, budget):
        if next(calls) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        headrace.tune("stats", store, tmp_path, progress=interrupt, **settings)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("headrace")]
    with pytest.raises(InputError, match="was interrupted"):
        _ = Tuning.open(tmp_path).best
    kept = rows(Tuning.open(tmp_path))
    tuning = headrace.tune("stats", store, tmp_path, **settings)
    assert rows(tuning)[:2] == kept
    assert [row["readers"] for row in rows(tuning, "search")] == [1, 2, 3]
    assert tuning.card["trials_resumed"] == 2
    assert headrace.tune("stats", store, tmp_path, **FIXED).card["trials_resumed"] == 0


def test_a_sweep_waits_for_the_device_and_records_it(store, tmp_path, device, caplog):
    path = lock_paths(find_machine(device).devices[0])[0]
    path.parent.mkdir(exist_ok=True)
    outcome = []
    sweep = threading.Thread(
        target=lambda: outcome.append(headrace.tune("stats", store, tmp_path, **FIXED | {"device": device}))
    )
    with filelock.FileLock(path):
        sweep.start()
        while sweep.is_alive() and "Waiting for it to end" not in caplog.text:
            sweep.join(0.05)
        sweep.join(0.2)
        assert not (tmp_path / "tuning.json").exists()
    sweep.join()
    assert outcome[0].card["lock_wait_seconds"] >= 0.2


@pytest.mark.slow
def test_worker_counts_are_swept_on_one_cluster(store, tmp_path, monkeypatch):
    from headrace.engine.executors.choose import Workers

    started, start = [], Workers._start_local
    monkeypatch.setattr(Workers, "_start_local", lambda self: started.append(1) or start(self))
    settings = FIXED | {"device": "test:0,3", "batch_size": 16, "part_size": "128KiB", "workers": [1, 2]}
    tuning = headrace.tune(RowSums(seconds=0.005), store, tmp_path, **settings)
    assert [(row["workers"], row["status"]) for row in rows(tuning, "search")] == [(1, "ok"), (2, "ok")]
    assert len(started) == 1
    for curve in tuning.card["scaling"].values():
        assert [point["workers"] for point in curve] == [1, 2]
        assert curve[1]["efficiency"] == pytest.approx(curve[1]["speedup"] / 2)


def test_a_saved_tuning_is_picked_up_until_the_machine_store_or_workload_changes(
    store, tmp_path, monkeypatch
):
    def saved(workload=None, path=store, **machine):
        job = make_job(workload or RowSums(), path, tmp_path)
        return saved_settings(plan_job(job), replace(find_machine("cpu"), **machine))

    assert saved() is None
    best = {"batch_size": "256KiB", "prefetch": 5, "readers": 1, "workers": 1, "decode": "host"}
    save_settings(plan_job(make_job(RowSums(), store, tmp_path)), find_machine("cpu"), best)
    assert saved().model_dump(include=set(best)) == best
    card = headrace.run(RowSums(), store, tmp_path / "run", device="cpu", readers=2).card
    assert (card["settings"]["prefetch"], card["settings"]["readers"]) == (5, 2)
    assert (card["settings_sources"]["prefetch"], card["settings_sources"]["readers"]) == (
        "saved tuning",
        "given",
    )
    assert tune_if_needed(make_job(RowSums(), store, tmp_path / "run", {}, {"device": "cpu"})) is None

    values = np.zeros((256, 1024), np.float32)
    assert saved(path=write_array(tmp_path / "alike", values, (4, 1024)))
    assert not saved(path=write_array(tmp_path / "chunks", values, (8, 1024)))
    assert not saved(path=write_array(tmp_path / "codec", values, (4, 1024), compressors=None))
    assert not saved(RowSums(seconds=1))
    assert not saved("stats")
    assert not saved(name="another card")
    assert not saved(cores=999)
    with monkeypatch.context() as patch:
        patch.setattr(headrace, "__version__", "99")
        assert saved()  # An upgrade keeps it.
    next((home() / "tunings").iterdir()).write_text("[")
    assert not saved()


def test_a_job_with_no_saved_tuning_is_tuned_around_its_own_settings(store, tmp_path):
    settings = {name: value for name, value in FIXED.items() if name != "budget"}
    job = make_job("stats", store, tmp_path, {}, settings)
    assert tune_if_needed(job, "1ms") is None
    assert tune_if_needed(job, "5min").best["batch_size"] == "256KiB"


def test_the_command_quotes_what_the_user_gave(tmp_path):
    store = write_array(tmp_path / "a b; c", np.ones((4, 4)), (2, 4))
    card = headrace.tune(RowSums(seconds=0), store, tmp_path / "$out", **FIXED | {"strict": True}).card
    words = shlex.split(card["command"])
    assert words[:6] == [
        "headrace",
        "run",
        "support.workloads:RowSums",
        str(store),
        "--out",
        f"{tmp_path}/$out",
    ]
    assert {"seconds=0.0", "--strict", "--batch-size", "256KiB"} <= set(words)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"budget": 0.01}, InputError, "too short for any trial"),
        ({"budget": "soon"}, InputError, "'budget' cannot be 'soon'"),
        ({"budget": -1}, InputError, "'budget' cannot be -1"),
        ({"prefetch": []}, InputError, "'prefetch' cannot be"),
        ({"readers": [1, 0]}, InputError, "'readers' cannot be 0"),
        ({"prefech": [1]}, InputError, "Did you mean 'prefetch'"),
        ({"price_per_hour": float("nan")}, InputError, "'price_per_hour' cannot be nan"),
        ({"batch_size": ["1MiB"], "host_memory": "1MiB"}, BudgetError, "Raise --host-memory"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(store, tmp_path, keywords, error, words):
    def check_sweep(*arguments, **keywords):
        SweepRequest(job_spec(*arguments, **keywords)).check()

    for function in (check_sweep, headrace.tune):
        with pytest.raises(error, match=words):
            function("stats", store, tmp_path / "out", device="cpu", **keywords)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["tuning.json", "trials.parquet", "report.html"])
def test_a_users_own_file_is_not_replaced(store, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="headrace did not write it"):
        headrace.tune("stats", store, tmp_path, **FIXED)
    assert (tmp_path / name).read_text() == "mine"


def test_a_budget_shorter_than_the_smallest_trial_says_so(store, tmp_path):
    with pytest.raises(InputError, match=r"100 ms is too short for any trial\. Give --budget \d+s"):
        headrace.tune(RowSums(seconds=0.15), store, tmp_path, device="cpu", budget=0.1)


def test_counters_without_a_gpu_become_a_note(store, tmp_path):
    card = headrace.tune("stats", store, tmp_path, counters=True, **FIXED).card
    assert "need a GPU" in card["counters"]["note"]
