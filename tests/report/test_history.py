"""This machine's record of runs, slowdowns, and two folders side by side."""

import json
import os
import time

import numpy as np
import pytest

import headrace
from headrace import Input, Plan, Rows, Tiles, Workload
from headrace.cli import main
from headrace.errors import WorkloadError
from headrace.history import differences, records
from headrace.history.comparison import compare
from headrace.history.slowdown import find_slowdown
from headrace.storage.home import home
from support.workloads import write_array


class Shifted(Workload):
    shift: float = 0

    def plan(self, source):
        values = source.variable()
        outputs = {"first": Rows(), "all": Tiles(values.dims, sizes={values.dims[1]: values.shape[1]})}
        return Plan({"x": Input(values)}, values.dims[:1], outputs)

    def compute(self, batch):
        time.sleep(float(os.environ.get("SHIFTED_SECONDS", "0")))
        return {"first": batch["x"][:, 0] + self.shift, "all": batch["x"] - 2 * self.shift}


@pytest.fixture
def command(capsys):
    def command(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, words)))
        return ended.value.code, "".join(capsys.readouterr())

    return command


def test_a_much_slower_run_says_so_and_names_the_stage(store, tmp_path, monkeypatch, command):
    monkeypatch.setattr("headrace.history.slowdown._LEAST_LOSS_SECONDS", 0.5)
    settings = {"device": "cpu", "overwrite": True, "batch_size": 10, "prefetch": 0}
    usual = [headrace.run(Shifted, store, tmp_path / "out", **settings).card for _ in range(2)]
    monkeypatch.setenv("SHIFTED_SECONDS", str(0.1 + max(card["seconds"] for card in usual) / 2))
    card = headrace.run(Shifted, store, tmp_path / "out", **settings | {"readers": 7}).card
    assert card == json.loads((tmp_path / "out/run.json").read_text())
    assert card["slowdown"]["stage"] == "compute"
    (warning,) = card["warnings"]
    assert all(words in warning for words in ("slower than the last 2 runs", "`compute`", "to 7"))
    assert "slower than the last 2 runs" in (tmp_path / "out/report.html").read_text()
    assert "slower, in compute" in command("history")[1].splitlines()[-1]


def made_up(seconds, input_bytes=100, **changes):
    stages = {"read": seconds - 0.1, "compute": 0.1}
    entry = {"kind": "run", "status": "complete", "job": "a", "settings": {}, "limiting_seconds": stages}
    return entry | {"seconds": seconds, "input_bytes": input_bytes} | changes


@pytest.mark.parametrize(
    ("run", "earlier", "is_slower"),
    [
        (made_up(20), [made_up(10), made_up(11)], True),
        (made_up(20), [made_up(10)], False),
        (made_up(14), [made_up(10), made_up(10)], False),
        (made_up(0.6), [made_up(0.2), made_up(0.2)], False),
        (made_up(20), [made_up(21), made_up(10), made_up(10)], False),
        (made_up(20), [made_up(21), *[made_up(10)] * 5], True),
        (made_up(20, 190), [made_up(10), made_up(10)], False),
        (made_up(3, 5), [made_up(10), made_up(10)], False),
        (made_up(20), [made_up(10), made_up(10, job="b"), made_up(1, status="failed")], False),
    ],
)
def test_only_a_clear_loss_against_like_runs_is_a_slowdown(run, earlier, is_slower):
    assert (find_slowdown(run, earlier) or {}).get("stage") == ("read" if is_slower else None)


def test_history_lists_runs_sweeps_and_failures_but_no_run_that_had_nothing_to_do(
    ran, store, tmp_path, command
):
    class Broken(Shifted):
        def compute(self, batch):
            raise ValueError

    headrace.run("stats", store, ran, device="cpu", batch_size=10)
    with (home() / "history.jsonl").open("a") as file:
        file.write('\n{"format": 1, "kind": "ru')
    with pytest.raises(WorkloadError):
        headrace.run(Broken, store, tmp_path / "a\x1b[2J", device="cpu")
    headrace.tune(
        "stats", store, tmp_path / "sweep", device="cpu", budget=2, batch_size=60, prefetch=0, readers=1
    )
    entries = json.loads(command("history", "--json")[1])
    assert [(entry["kind"], entry["status"]) for entry in entries] == [
        *[("run", "complete"), ("run", "failed"), ("sweep", "complete")]
    ]
    assert all(line.isprintable() for line in command("history")[1].splitlines())
    _, run, sweep = command("history", "stats")[1].splitlines()
    assert run.endswith(str(ran))
    assert "× the defaults" in sweep
    assert len(command("history", "--last", "1")[1].splitlines()) == 2
    assert command("history", "rmsd") == (0, "No run or sweep of rmsd is recorded on this machine.\n")


def test_the_record_is_bounded_and_keeps_the_latest(ran, monkeypatch):
    monkeypatch.setattr(records, "_MOST_FILE_BYTES", 5000)
    (entry,) = records.entries()
    for number in range(100):
        records.remember(entry | {"seconds": number})
    kept = [entry["seconds"] for entry in records.entries()]
    assert 5 <= len(kept) < 30
    assert kept == list(range(100 - len(kept), 100))


def test_a_home_that_cannot_be_written_stops_no_run(store, tmp_path):
    (home() / "history.jsonl").mkdir()
    assert headrace.run("stats", store, tmp_path / "out", device="cpu").card["status"] == "complete"


def test_compare_shows_settings_times_and_how_far_results_differ(store, tmp_path, command, monkeypatch):
    monkeypatch.setattr(differences, "_BLOCK_VALUES", 7)
    a, b, c = (
        headrace.run(Shifted(shift=shift), store, tmp_path / name, device="cpu", **settings).out
        for name, shift, settings in (
            ("a", 0, {"prefetch": 0}),
            ("b", 0, {"prefetch": 3, "part_size": "320B"}),
            ("c", 0.5, {}),
        )
    )
    same, other = compare(a, b), compare(a, c)
    assert same["settings"]["prefetch"] == [0, 3]
    assert [result["equal"] for result in same["results"].values()] == [True, True]
    assert other["results"]["shifted.parquet"]["max_error"]["first"] == 0.5
    assert other["results"]["shifted.zarr"]["max_error"]["all"] == 1
    status, text = command("compare", a, c)
    rows = [line.split() for line in text.splitlines()]
    assert status == 0
    assert ["shifted.shift", "0.0", "0.5", "differs"] in rows
    assert all(
        words in text for words in ("Settings", "Times", "start-up", "Machine", "first differs by up to 0.5")
    )
    monkeypatch.setattr(differences, "MOST_BYTES", 8)
    assert compare(a, b)["results"]["shifted.parquet"]["equal"] is None


def test_compare_says_where_results_do_not_correspond(ran, swept, store, tmp_path, command):
    shorter = tmp_path / "shorter.zarr"
    a = headrace.run(Shifted, store, tmp_path / "a", device="cpu").out
    b = headrace.run(Shifted, write_array(shorter, np.ones((5, 4)), (5, 4)), tmp_path / "b", device="cpu").out
    assert [result["text"] for result in compare(a, b)["results"].values()] == [
        "all has the shape (60, 4) against (5, 4)",
        "60 rows against 5",
    ]
    assert compare(ran, swept())["results"]["stats.parquet"]["text"] == "only in the first"
    assert "predicted command" in command("compare", ran, swept())[1]
    status, text = command("compare", ran, tmp_path / "absent")
    assert (status, "neither run.json nor tuning.json" in text) == (2, True)
