"""The benchmark checks its results, so running it small is a test."""

import pytest

from benchmarks import updates


@pytest.mark.slow
def test_the_benchmarks_updates_equal_fresh_runs(device, tmp_path):
    sizes = ["--dates", "50", "--side", "8", "--nights", "2"]
    figures = updates.main(["--device", device, *sizes, "--folder", str(tmp_path)])
    assert all(rows[-1][0] < 1 for rows in figures.values())
