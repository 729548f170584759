"""What a card blames for the time, from made-up records."""

import json
import subprocess
import sys

import pytest

import headrace
from headrace.engine.metrics.record import PartReport, Record
from headrace.engine.metrics.summary import Metrics, describe_metrics
from headrace.engine.verdict import judge
from headrace.report import summary
from headrace.tuning.diagnosis.advice import find_bottleneck
from headrace.tuning.diagnosis.probes import Diagnosis
from headrace.tuning.timing.timer import Timing
from support.trajectories import tumbling, write_store


def one_lane(batches, pass_name="main", overhead_seconds=0.0):
    """The metrics of batches that ran one after another. Each is a dict of seconds by stage."""
    record, now = Record(0, pass_name=pass_name), 0.0
    for record.batch, stages in enumerate(batches):
        for stage, seconds in ({"compute": 0.001} | stages).items():
            record.span(
                stage, {"read": "reader 0", "write": "writer 0"}.get(stage, "lane 0"), now, now + seconds
            )
            record.held_seconds[stage] += seconds
            now += seconds
    record.counts.update(batches=len(batches), input_bytes=100 * len(batches))
    metrics = Metrics(seconds=now + overhead_seconds)
    metrics.add(PartReport(0, "worker", "cpu", record, 0))
    return metrics


def planned_pass(name, codec="zstd", route="host"):
    array = {"chunks": [1 << 20], "shape": [1 << 30], "dtype": "float32", "codecs": ["bytes", codec]}
    array |= {"route": route, "decodable_on_device": True}
    return {"name": name, "inputs": [array], "amplification": 1, "batches_in_flight": 1}


def judged(steps, passes=None, device="cpu"):
    card = describe_metrics(steps, sum(step.seconds for step in steps))
    card |= {
        "status": "complete",
        "store": "/data",
        "command": "headrace run",
        "hardware": {"devices": [device]},
    }
    card |= {"passes": passes or [planned_pass("main")], "settings_sources": {"readers": "rule of thumb"}}
    return card | judge(card)


def advice_of(card):
    return " ".join(advice["text"] for advice in card["advice"])


@pytest.mark.parametrize("stage", ["compute", "decode"])
def test_compiling_in_the_first_batch_is_overhead(stage):
    card = judged([one_lane([{stage: 3.1}, *[{stage: 0.1}] * 9])])
    assert card["bottleneck"] == "overhead"
    assert card["limiting_seconds"]["overhead"] == pytest.approx(3, abs=1e-4)


def test_a_slow_batch_later_on_is_not_taken_for_start_up():
    card = judged([one_lane([{"compute": 3}, *[{"compute": 0.1}] * 8, {"compute": 3}])])
    assert card["limiting_seconds"]["overhead"] == pytest.approx(0, abs=1e-4)
    assert "compiling" not in card["verdict"]


def test_a_job_of_one_batch_says_that_it_may_have_been_compiling():
    assert "too few batches to tell that from compiling" in judged([one_lane([{"compute": 3}])])["verdict"]


def test_a_sweep_is_advised_for_slow_streaming_and_not_for_a_slow_start():
    assert "A sweep" in advice_of(judged([one_lane([{"read": 1}] * 10)]))
    assert "A sweep" not in advice_of(judged([one_lane([{"read": 0.1}] * 10, overhead_seconds=9)]))


def test_many_stores_are_advised_a_command_that_takes_them():
    card = judged([one_lane([{"read": 1}] * 10)]) | {"command": "headrace run rg reps --each", "stores": []}
    assert judge(card)["advice"][0]["command"] == "headrace run rg reps --each --tune"


LOADING_AFTER_THE_ENGINE_IS_BUILT = """
import json, sys, headrace
from headrace.engine.pipeline.load import Loader
from headrace import jit

late, loads, load, load_code = [], [], Loader.read, jit.load
jit.load = lambda *arguments: late.extend(["code"] * bool(loads)) or load_code(*arguments)
import headrace.storage.native.workspace
Loader.read = lambda *arguments: loads.append(1) or load(*arguments)
headrace.run("stats", sys.argv[1], sys.argv[2], device="cpu")
print(json.dumps([bool(loads), late]))
"""


def test_the_readers_code_is_loaded_before_any_read_is_timed(store, tmp_path):
    command = [sys.executable, "-c", LOADING_AFTER_THE_ENGINE_IS_BUILT, store, tmp_path]
    assert json.loads(subprocess.check_output(command)) == [True, []]


@pytest.mark.parametrize("slow", ["first", "second"])
def test_advice_is_for_the_pass_that_took_the_time(slow):
    passes = [planned_pass("first", "lz4", "device"), planned_pass("second", "zstd", "host")]
    steps = [one_lane([{"decode": 1 if name == slow else 0.1}] * 4, name) for name in ("first", "second")]
    card = judged(steps, passes, "cuda:0")
    decoder, remedy = {"first": ("GPU", "An uncompressed store"), "second": ("CPU", "LZ4 decodes faster")}[
        slow
    ]
    assert f"decompressing chunks on the {decoder}, in the pass {slow!r}" in card["verdict"]
    assert remedy in advice_of(card)


def test_a_slow_staged_copy_is_not_blamed_on_the_results():
    names = "main (staged copy 1)", "main"
    steps = [one_lane([{"write": 1}] * 4, names[0]), one_lane([{"read": 0.1}] * 4, names[1])]
    (advice,) = judged(steps, [planned_pass(name) for name in names])["advice"]
    assert "makes that copy once" in advice["text"]


def test_a_run_names_one_of_its_own_passes(tmp_path):
    store = write_store(tmp_path / "atoms", tumbling(8, 10))
    card = headrace.run("rmsf", store, tmp_path / "out", params={"reference": "mean"}, device="cpu").card
    assert card["limiting_pass"] in [each["name"] for each in card["passes"]]


@pytest.mark.parametrize(
    ("device", "kind"), [("cpu", "CPU"), ("node1/cpu", "CPU"), ("node1/8932f937", "GPU")]
)
def test_a_clusters_run_is_reported_on_the_device_that_it_used(device, kind, store, tmp_path):
    card = judged([one_lane([{"compute": 1}] * 4)], device=device)
    assert f"on the {kind}" in card["verdict"]
    assert ("Add GPUs" in advice_of(card)) == (kind == "GPU")
    real = headrace.run("stats", store, tmp_path, device="cpu").card
    real["hardware"]["devices"] = [device]
    (tmp_path / "run.json").write_text(json.dumps(real))
    assert ("CPU: " in summary(tmp_path)) == (kind == "CPU")


@pytest.mark.parametrize("limit", ["read", "decode", "compute", "write", "overhead"])
def test_a_sweep_names_the_stage_that_held_its_batches_and_overhead_only_if_none_did(limit):
    stages = {stage: 1 if stage == limit else 0.1 for stage in ("read", "decode", "compute", "write")}
    metrics = one_lane([stages] * 8, overhead_seconds=30 if limit == "overhead" else 0.5)
    timing = Timing(800, metrics, [0], 800, 8)
    far_above = Diagnosis(dict.fromkeys(stages, 1000000.0))
    assert find_bottleneck(far_above, timing.bottleneck, timing.steady_bytes_per_second) == limit


def test_a_ceiling_that_the_job_nearly_reaches_outweighs_the_queues():
    diagnosis = Diagnosis({"read": 100, "compute": 900})
    assert [find_bottleneck(diagnosis, "compute", rate) for rate in (50, 90)] == ["compute", "read"]
