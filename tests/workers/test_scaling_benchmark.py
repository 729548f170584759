from contextlib import nullcontext

import pytest

from benchmarks import scaling
from headrace.units import MiB


@pytest.fixture
def _one_cluster(apart, monkeypatch):
    monkeypatch.setattr(scaling, "started_apart", lambda *_: nullcontext(apart))


def test_efficiency_is_measured_for_each_count(tmp_path):
    assert scaling.efficiency(tmp_path, [], 0.1) == {1: (1, 1)}


@pytest.mark.usefixtures("_one_cluster")
def test_overhead_is_measured_with_and_without_grouping(tmp_path):
    assert len(scaling.overhead(tmp_path, 2, 64)) == 2


@pytest.mark.usefixtures("_one_cluster")
def test_each_way_to_use_a_device_gives_the_right_result(tmp_path):
    assert min(scaling.gpu(tmp_path, "test", 8 * MiB, 1).values()) > 0
