import importlib.util

import pytest

from benchmarks import loading
from benchmarks.stores import KINDS


def test_the_benchmark_checks_and_times_everything_at_a_tiny_size(tmp_path, device):
    pytest.importorskip("tensorstore")
    pytest.importorskip("zarrs")
    quick = ["--size", "4MiB", "--repeats", "1", "--peer-repeats", "1", "--folder", str(tmp_path)]
    figures = loading.main(["--device", device, *quick])
    assert list(figures["stores"]) == list(KINDS)
    for found in figures["stores"].values():
        for name in ("headrace", "headrace.batches", "zarr-python", "zarrs", "Dask", "tensorstore"):
            assert found[name]["median"] > 0
    assert figures["limits"]["headrace, uncached"]["median"] > 0
    if importlib.util.find_spec("matplotlib"):
        from benchmarks.chart import draw

        draw(figures, tmp_path / "chart.svg")
        assert "cube-blosc" in (tmp_path / "chart.svg").read_text()
