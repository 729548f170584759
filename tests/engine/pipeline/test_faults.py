"""Faults that other loaders have had."""

import gc
import json
import os
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest

import headrace
from headrace.devices.machine import open_device
from headrace.engine.metrics import record
from headrace.engine.pipeline import engine as pipeline
from headrace.engine.pipeline import load as loader
from headrace.engine.pipeline import threads
from headrace.errors import DeviceFaultError, StorageError
from headrace.storage.writing.object_writer import ObjectWriter
from headrace.units import MiB
from support.workloads import RowSums, Views, dawdle, write_array

ROWS, COLUMNS = 24, 4096


@pytest.fixture
def numbered(tmp_path):
    """Row i, which is one chunk, is filled with i + 1."""
    return write_array(
        tmp_path / "in.zarr", np.repeat(np.arange(1.0, ROWS + 1), COLUMNS).reshape(ROWS, -1), (1, COLUMNS)
    )


def assert_sums_are_exact(result):
    assert result.table()["total"].to_pylist() == [(row + 1) * COLUMNS for row in range(ROWS)]


@pytest.mark.parametrize("decode", ["host", "device"])
def test_a_slow_kernel_never_sees_a_later_batch(numbered, tmp_path, late_device, decode):
    settings = {"device": late_device, "batch_size": 1, "prefetch": 3, "decode": decode}
    assert_sums_are_exact(headrace.run(RowSums(seconds=0.01), numbered, tmp_path / "out", **settings))


def test_views_of_the_input_survive_a_slow_writer(numbered, tmp_path, device, monkeypatch):
    write = ObjectWriter.write
    monkeypatch.setattr(ObjectWriter, "write", lambda *args: time.sleep(0.01) or write(*args))
    result = headrace.run(Views(), numbered, tmp_path / "out", device=device, batch_size=2, prefetch=3)
    expected = np.repeat(np.arange(1.0, ROWS + 1), COLUMNS).reshape(ROWS, -1)
    np.testing.assert_array_equal(result.dataset()["tile"], expected)
    np.testing.assert_array_equal(result.table()["row"].to_pylist(), expected)


def test_readers_that_race_ahead_of_a_stalled_upload_mix_no_batches(
    numbered, tmp_path, late_device, monkeypatch
):
    upload, on_device = threads.Channel.upload, open_device(f"{late_device}:0")

    def stalled(port, *args):
        port.stream.launch(lambda: dawdle(on_device, 0.01))
        return upload(port, *args)

    monkeypatch.setattr(threads.Channel, "upload", stalled)
    settings = {"device": late_device, "batch_size": 1, "prefetch": 7, "readers": 1, "decode": "host"}
    assert_sums_are_exact(headrace.run(RowSums(), numbered, tmp_path / "out", **settings))


@pytest.mark.slow
def test_peak_memory_is_flat_and_within_budget_for_ten_times_the_store(tmp_path, device, monkeypatch):
    monkeypatch.setattr(record, "_SPAN_LIMIT", 100)  # The limits that a long run reaches.
    monkeypatch.setattr(record, "_SAMPLE_LIMIT", 16)
    budget, peaks = 8 * MiB, []
    for rows in (32, 32, 320):
        store = write_array(tmp_path / f"{len(peaks)}.zarr", np.ones((rows, 1 << 15)), (1, 1 << 15))
        gc.collect()
        tracemalloc.start()
        settings = {
            "host_memory": budget,
            "device_memory": budget,
            "batch_size": 1,
            "prefetch": 2,
            "readers": 1,
        }
        card = headrace.run(
            "stats", store, store.with_suffix(""), device=device, part_size="2MiB", **settings
        ).card
        peaks.append((tracemalloc.get_traced_memory()[1], card["peak_device_bytes"]))
        tracemalloc.stop()
    assert card["input_bytes"] == 10 * budget
    assert peaks[2][0] < min(peaks[1][0] + 1.5 * MiB, budget)
    assert peaks[2][1] <= min(peaks[1][1] + MiB, budget)


@pytest.mark.slow
def test_memory_returns_over_fifty_runs_of_alternating_size(tmp_path, late_device):
    store = write_array(tmp_path / "in.zarr", np.ones((24, 1 << 16)), (1, 1 << 16))
    budget, on_device = 32 * MiB, open_device(f"{late_device}:0")
    pool = on_device.xp.get_default_memory_pool() if late_device == "cuda" else None
    held = []
    try:
        if pool:
            pool.free_all_blocks()
            pool.set_limit(pool.total_bytes() + budget)
        for trial in range(50):
            settings = {
                "batch_size": (12, 3, 7)[trial % 3],
                "prefetch": 1,
                "readers": 2,
                "device_memory": budget,
            }
            result = headrace.run(
                "stats",
                store,
                tmp_path / "out",
                device=late_device,
                decode="host",
                overwrite=True,
                **settings,
            )
            assert result.card["passes"][0]["batch_shape"]["t"] == settings["batch_size"]
            held.append(sum(map(len, on_device._slabs)) + (pool.used_bytes() if pool else 0))
    finally:
        if pool:
            pool.set_limit(0)
    assert max(held[25:]) <= max(held[:25])


def test_a_reader_that_raises_at_the_third_batch_ends_the_run(numbered, tmp_path, device, monkeypatch):
    read, seen = loader.Loader._read_group, []

    def failing(self, port, item):
        seen.append(int(item[0].chunks[0, 0]))
        if seen[-1] == 3:
            raise StorageError("The disk is gone.")
        return read(self, port, item)

    monkeypatch.setattr(loader.Loader, "_read_group", failing)
    with pytest.raises(StorageError, match="disk is gone"):
        headrace.run(
            RowSums(seconds=0.02), numbered, tmp_path / "out", device=device, batch_size=1, prefetch=2
        )
    assert len(seen) < ROWS
    assert json.loads((tmp_path / "out" / "run.json").read_text())["status"] == "failed"
    with pytest.raises(StorageError, match="disk is gone"):
        list(headrace.batches(numbered, device=device, batch_size=1))


def test_ctrl_c_with_every_lane_busy_stops_the_run_and_it_resumes(numbered, tmp_path, device):
    def interrupt(done, total):
        if done:
            os.kill(os.getpid(), signal.SIGINT)

    settings = {"device": device, "batch_size": 1, "prefetch": 3, "part_size": "64KiB"}
    with pytest.raises(KeyboardInterrupt):
        headrace.run(RowSums(seconds=0.02), numbered, tmp_path / "out", progress=interrupt, **settings)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("headrace")]
    assert json.loads((tmp_path / "out" / "run.json").read_text())["status"] == "interrupted"
    result = headrace.run(RowSums(seconds=0.02), numbered, tmp_path / "out", **settings)
    assert 0 < result.card["parts_resumed"] < result.card["parts_total"]
    assert_sums_are_exact(result)


def test_leaving_batches_early_leaves_no_thread(numbered, device):
    for batch in headrace.batches(numbered, device=device, batch_size=1, prefetch=3):
        first = batch
        break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("headrace")]
    assert float(first.data.sum()) == COLUMNS


@pytest.mark.gpu
@pytest.mark.parametrize("reuse", [False, True])
def test_a_slow_consumer_on_its_own_stream_sees_each_batch_whole(numbered, reuse):
    on_device, sums = open_device("cuda:0"), []
    with on_device.xp.cuda.Stream(non_blocking=True) as stream:
        for batch in headrace.batches(numbered, device="cuda", batch_size=1, prefetch=3, reuse=reuse):
            dawdle(on_device, 0.005)
            sums.append(batch.data.sum())
        stream.synchronize()
    assert [float(total) for total in sums] == [(row + 1) * COLUMNS for row in range(ROWS)]


def test_the_watchdog_reports_a_decoder_that_stalls(numbered, tmp_path, monkeypatch):
    from headrace.engine.prepare import plan_job, prepare
    from headrace.job import make_job

    on_device, unstuck = open_device("test:0"), threading.Event()
    decode = on_device.decode
    monkeypatch.setattr(on_device, "decode", lambda *args: unstuck.wait() and decode(*args))
    monkeypatch.setattr(pipeline, "STALL_SECONDS", 0.05)
    job = make_job("stats", numbered, tmp_path / "out", settings={"device": "test", "decode": "device"})
    prepared = prepare(plan_job(job))
    engine = pipeline.Engine(prepared.steps[0], prepared.schedules[0], on_device, job.settings)
    future = engine.submit(0)
    try:
        while not engine._stalled():
            time.sleep(0.01)
        with pytest.raises(DeviceFaultError, match="--decode host"):
            engine.check()
    finally:
        unstuck.set()
        future.exception()
        engine.close()


class SlowFirstRow(RowSums):
    """With batches of equal length, lanes can fall into step and upload all at once."""

    def compute(self, batch):
        (rows,) = batch.region.values()
        dawdle(batch, 0.3 if rows.start == 0 else 0)
        return super().compute(batch)


@pytest.mark.parametrize("prefetch", [0, 3])
def test_the_spans_show_uploads_during_computing_unless_prefetch_is_zero(
    numbered, tmp_path, late_device, prefetch
):
    settings = {"device": late_device, "batch_size": 1, "prefetch": prefetch, "decode": "host"}
    headrace.run(SlowFirstRow(seconds=0.02), numbered, tmp_path / "out", **settings)
    events = json.loads((tmp_path / "out" / "trace.json").read_text())["traceEvents"]
    uploads, computes = ([e for e in events if e["name"] == name] for name in ("upload", "compute"))
    assert len(uploads) == len(computes) == ROWS
    inside = [u for u in uploads for c in computes if c["ts"] + 100 < u["ts"] < c["ts"] + c["dur"] - 100]
    assert bool(inside) == bool(prefetch)


def test_a_loader_that_dies_in_a_reference_cycle_leaves_the_device_usable(numbered, tmp_path, device):
    cycle = [headrace.batches(numbered, device=device, batch_size=1, prefetch=3)]
    cycle.append(cycle)
    next(cycle[0]), next(cycle[0])
    time.sleep(0.2)  # A lane that is still loading would keep the loader alive.
    del cycle
    gc.collect()
    assert_sums_are_exact(headrace.run(RowSums(), numbered, tmp_path / "out", device=device, batch_size=1))
