import importlib.util

import numpy as np
import pytest
import zarr

from benchmarks import loading, writing
from benchmarks.stores import KINDS, write_repeated


@pytest.mark.slow
def test_the_benchmark_checks_and_times_everything_at_a_tiny_size(tmp_path, device, flushing):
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


@pytest.mark.parametrize("shards", [None, (4, 8)])
def test_a_store_of_linked_files_repeats_its_block(tmp_path, shards):
    block = np.arange(64, dtype="f4").reshape(8, 8)
    write_repeated(tmp_path, block, 5 * block.nbytes, (2, 4), shards=shards, distinct_bytes=2 * block.nbytes)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[:], np.tile(block, (5, 1)))
    inodes = [path.stat().st_ino for path in (tmp_path / "c").glob("*/*")]
    assert 5 * len(set(inodes)) == 2 * len(inodes)


@pytest.mark.slow
def test_the_writing_benchmark_checks_and_times_its_jobs_at_a_tiny_size(tmp_path, device):
    quick = ["--size", "128KiB", "--chunk", "32", "--repeats", "1", "--seconds", "0.01"]
    figures = writing.main(["--device", device, "--folders", str(tmp_path), *quick])
    assert [name for name, _ in figures] == ["ndvi", "focal"]
    assert all(rate > 0 for found in figures.values() for rate in found.values())
