"""The rehearsal of a command, in a real process."""

import os
import shlex
import time

import numpy as np
import pytest
import zarr

import headrace
from benchmarks import predictions
from support.workloads import RowSums

FIXED = {"batch_size": "256KiB", "prefetch": 0, "readers": 1, "device": "cpu", "budget": "5min"}


@pytest.fixture(autouse=True)
def _brief(monkeypatch, rehearsing):
    monkeypatch.setattr("headrace.tuning.tuner.trial_seconds", lambda budget, listed: 0.01)
    monkeypatch.setattr("headrace.tuning.diagnosis.probes.Probes._probe", lambda self, *probes: None)


class SlowToStart(RowSums):
    """In any process but the sweep's."""

    sweeping: int
    fails: bool = False

    def plan(self, source):
        if os.getpid() != self.sweeping:
            print("A workload may print.")
            if self.fails:
                raise headrace.InputError("No licence for a second process.")
            time.sleep(1.5)
        return super().plan(source)


def test_the_commands_time_holds_what_only_a_new_process_pays(store, tmp_path):
    card = headrace.tune(SlowToStart(sweeping=os.getpid()), store, tmp_path / "out", **FIXED).card
    assert card["command_seconds"] > 1.5
    assert (card["command_kind"], shlex.split(card["command"])[-1], card["warnings"]) == (
        "direct",
        "--direct",
        [],
    )
    assert "The whole command, with `--direct`, should take" in card["verdict"]
    assert not (tmp_path / "out/.headrace/sweep").exists()


def test_a_rehearsal_that_fails_costs_only_that_figure(store, tmp_path):
    card = headrace.tune(SlowToStart(sweeping=os.getpid(), fails=True), store, tmp_path / "out", **FIXED).card
    assert (card["command_seconds"], card["saving"]["saved"]) == (None, True)
    assert "No licence for a second process." in card["warnings"][0]
    assert "once it has started" in card["verdict"]


def test_a_job_on_an_object_has_no_command_and_predicts_the_call(tmp_path):
    array = zarr.create_array(zarr.storage.MemoryStore(), data=np.ones((8, 4)), chunks=(2, 4))
    card = headrace.tune("stats", array, tmp_path, **FIXED).card
    assert (card["command"], card["command_kind"]) == ("", "call")
    assert card["command_seconds"] == card["prediction"]["seconds"]


@pytest.mark.slow
def test_the_benchmark_runs_the_command_that_a_sweep_prints():
    errors = predictions.main(["--device", "cpu", "--jobs", "stats:4MiB", "--budget", "2s", "--runs", "1"])
    assert list(errors) == ["stats:4MiB"]
