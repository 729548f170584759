"""Schedules for a GPU with little memory."""

import numpy as np
import pytest
import zarr

import headrace
from headrace.devices.machine import Machine
from headrace.engine.prepare import plan_job, prepare
from headrace.job import make_job
from headrace.units import GiB
from support.workloads import write_array

CARD = Machine("cuda", ("cuda:0",), "a card", "asked for", 16, 64 * GiB, 80 * GiB)


@pytest.mark.parametrize("gibibytes", [1, 3, 6, 12])
def test_a_small_budget_is_filled_and_every_reader_has_work(tmp_path, gibibytes):
    zarr.create_array(tmp_path / "in", shape=(65536, 65536), chunks=(16, 65536), dtype="f4")
    job = make_job("stats", tmp_path / "in", tmp_path / "out", settings={"device_memory": gibibytes * GiB})
    (schedule,) = prepare(plan_job(job), CARD).schedules
    assert schedule.decode == "device"
    assert 0.75 < schedule.device_bytes / (gibibytes * GiB) <= 1
    assert schedule.lanes * schedule.batch_bytes >= schedule.readers * schedule.slab_bytes


@pytest.mark.gpu
def test_a_short_first_batch_does_not_make_a_lane_hold_its_scratch_twice(tmp_path):
    values = np.random.default_rng(0).integers(9, size=(47, 1 << 18), dtype=np.int32)
    store, settings = write_array(tmp_path / "in", values, (1, 1 << 18)), {"decode": "device", "prefetch": 1}
    card = headrace.run("stats", store, tmp_path / "out", batch_size=10, part_size="16MiB", **settings).card
    assert card["peak_device_bytes"] <= 1.01 * card["passes"][0]["planned_device_bytes"]
