import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import headrace
from benchmarks import recording, search, verdicts
from headrace.engine.metrics.record import PartReport, Record
from headrace.engine.metrics.summary import Metrics
from headrace.engine.verdict import remedies
from headrace.tuning.diagnosis import advice
from headrace.tuning.diagnosis.probes import Diagnosis
from headrace.tuning.timing import page_cache
from headrace.tuning.timing.timer import Timing
from headrace.units import MiB
from support import ROOT
from support.workloads import write_array


@pytest.mark.parametrize("stage", verdicts.JOBS)
@pytest.mark.slow
def test_a_job_built_to_have_one_limit_gets_that_verdict(
    stage, device, tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr("headrace.tuning.tuner.trial_seconds", lambda budget, listed: 0.1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # A busy disk can outlast a job this small.
    job, smaller = verdicts.JOBS[stage]
    size = 1024 * MiB // smaller if device == "cuda" else {"read": 256, "decode": 64}.get(stage, 16) * MiB
    store = job.store(tmp_path_factory.getbasetemp(), size)
    workload = job.workload.model_copy(
        update={"rounds": 10 if device == "cpu" else 400} if stage == "compute" else {}
    )
    batch_size = "64MiB" if device == "cuda" else "8MiB"
    settings = {"batch_size": batch_size, "prefetch": 2, "readers": 2, "decode": "host", "device": device}
    card = headrace.tune(workload, store, tmp_path, budget="10min", **settings).card
    ceilings = card["diagnosis"]["ceilings"]
    assert min(ceilings, key=ceilings.get) == stage
    assert card["bottleneck"] == stage


def test_the_steady_rate_leaves_out_filling_the_pipeline():
    """Four lanes queue for a stage that takes a second, and what follows it takes three."""
    record = Record(0)
    for record.batch in range(16):
        record.span("compute", f"lane {record.batch % 4}", record.batch + 1, record.batch + 4)
    record.counts.update(batches=16, input_bytes=1600)
    metrics = Metrics(seconds=19, lanes=4)
    metrics.add(PartReport(0, "w", "cpu", record, 0))
    sample, whole = (Timing(size, metrics, [0], 1600, 16) for size in (101_600, 1600))
    assert sample.steady_bytes_per_second == pytest.approx(100)
    assert sample.bytes_per_second == pytest.approx(101_600 / 1019)
    assert whole.bytes_per_second == pytest.approx(1600 / 19)


def advised(diagnosis, bottleneck, device="cuda:0", cache="cached", codecs=("bytes", "gzip"), **changes):
    main = {"chunks": [1 << 20], "shape": [1 << 30], "dtype": "float32", "codecs": codecs}
    main |= {"decodable_on_device": False, "route_reason": "gzip is not decoded on the device"}
    card = {
        "store": "/data",
        "command": "headrace run",
        "bottleneck": bottleneck,
        "bytes_per_second": 10,
        "default": {"bytes_per_second": 8},
        "beats_default": False,
        "hardware": {"devices": [device]},
        "passes": [{"name": "main", "inputs": [main], "amplification": 1}],
        "measured": {"workers": [], "imbalance": 1},
        "diagnosis": {"cache": {"expected": cache}},
    }
    return [(item["kind"], item.get("gain")) for item in advice.rank_advice(card | changes, diagnosis)]


def test_advice_is_ranked_by_its_gain_and_bounded_by_the_next_ceiling():
    diagnosis = Diagnosis({"decode": 11, "read": 40, "compute": 30}, on_cpu=9.5)
    assert advised(diagnosis, "decode", beats_default=True) == [
        ("codec", 3),
        ("settings", 1.25),
        ("device", 0.95),
    ]


def test_stages_that_share_the_cores_share_the_gain():
    assert advised(Diagnosis({"decode": 20, "read": 40, "compute": 40}), "decode", "cpu") == [("codec", 2)]


def test_faster_storage_gains_no_more_than_the_page_cache_would():
    diagnosis = Diagnosis({"read": 10, "compute": 900}, reading={"cached": 70, "uncached": 10})
    assert advised(diagnosis, "read", cache="uncached") == [("storage", 7)]


def test_the_link_does_not_bound_the_gain_from_compressing_a_store():
    diagnosis = Diagnosis({"read": 10, "upload": 10.2, "compute": 900})
    assert advised(diagnosis, "read", codecs=["bytes"]) == [("codec", None)]


@pytest.mark.parametrize(("cache", "words"), [("cached", "more cores"), ("uncached", "faster storage")])
def test_faster_storage_is_not_advised_for_a_store_in_memory(cache, words):
    main = {"chunks": [1 << 20], "shape": [1 << 30], "dtype": "float32", "codecs": ["bytes", "zstd"]}
    card = {"store": "/data", "passes": [{"name": "main", "inputs": [main], "amplification": 1}]}
    (remedy,) = remedies("read", card | {"diagnosis": {"cache": {"expected": cache}}})
    assert words in remedy["text"]
    assert ("faster storage" in remedy["text"]) == (cache == "uncached")


def test_a_remedy_that_would_gain_nothing_is_not_offered():
    assert advised(Diagnosis({"decode": 10, "compute": 10.2}), "decode") == []


@pytest.fixture
def cold_store(tmp_path, flushing):
    store = write_array(tmp_path / "in", np.ones((32, 16384), np.float32), (1, 16384), compressors=None)
    files = [str(path) for path in (store / "c").glob("*/0")]
    for path in files:
        with open(path, "rb") as file:  # noqa: PTH123
            os.fsync(file.fileno())
    warm = page_cache.cached_share(files)
    page_cache.evict(files)
    if (warm, page_cache.cached_share(files)) != (1, 0):
        pytest.skip("this file system does not drop pages from the cache, or does not say so")
    return SimpleNamespace(path=store, files=files)


@pytest.mark.parametrize(("read_ahead_bytes", "state"), [(0, "uncached"), (256 * MiB, "cached")])
@pytest.mark.slow
def test_trials_meet_the_cache_as_the_run_will(cold_store, tmp_path, monkeypatch, read_ahead_bytes, state):
    monkeypatch.setattr("headrace.tuning.timing.warm_up._READ_AHEAD_BYTES", read_ahead_bytes)
    evicted, evict = [], page_cache.evict
    monkeypatch.setattr(page_cache, "evict", lambda files: evicted.append(1) or evict(files))
    settings = {"batch_size": 4, "prefetch": 0, "readers": 1, "device": "cpu", "budget": "10min"}
    tuning = headrace.tune("stats", cold_store.path, tmp_path / "out", **settings)
    diagnosis = tuning.card["diagnosis"]
    assert diagnosis["cache"]["measured"] == diagnosis["cache"]["expected"] == state
    assert (len(evicted) > len(tuning.trials())) == (state == "uncached")
    assert "cache" in [comparison["name"] for comparison in diagnosis["comparisons"]]


SWEEP_IN_A_FRESH_PROCESS = """
import json, resource, sys, headrace
def sweep(size, budget):
    card = headrace.tune("stats", sys.argv[1], sys.argv[2], device="cpu", host_memory="48MiB", budget=budget,
                         batch_size=size, prefetch=[0, 1] if len(size) > 1 else 0, readers=2).card
    return {"peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, "seconds": card["seconds"]}
print(json.dumps([sweep(["4MiB"], 3), sweep(["4MiB", "16MiB", "8MiB", "12MiB"], 4)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux gives it")
@pytest.mark.slow
def test_a_sweep_keeps_to_its_memory_and_its_time(tmp_path, tmp_path_factory):
    store = verdicts.JOBS["read"][0].store(tmp_path_factory.getbasetemp(), 256 * MiB)
    command = [sys.executable, "-c", SWEEP_IN_A_FRESH_PROCESS, store, tmp_path]
    least, sweep = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout)
    assert sweep["peak_bytes"] - least["peak_bytes"] < 48 * MiB
    assert sweep["seconds"] < 1.2 * 4


@pytest.mark.slow
def test_the_benchmarks_run_at_a_tiny_size(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("headrace.tuning.tuner.trial_seconds", lambda budget, listed: 0.01)
    monkeypatch.setattr("headrace.tuning.search.strategy._MOST_REPEATS", 1)
    monkeypatch.setattr(search, "SHARE_OF_A_SMALL_GRID", 100)
    tiny = ["--device", "cpu", "--size", "4MiB"]
    search.main(["record+live", str(tmp_path), *tiny, "--jobs", "read", "--points", "2", "--rounds", "1"])
    verdicts.main([*tiny, "--jobs", "read", "--runs", "1", "--budget", "60s"])
    recording.main([*tiny, "--pairs", "2"])
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("of the grid's best", "predicted", "standard error"))
