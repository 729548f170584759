"""Each benchmark checks its results before it times them, so running one small is a test."""

import pytest

from benchmarks import ecology_jobs, ecology_kernels, greening, raster_files


def test_the_kernel_benchmark_agrees_with_its_baselines(device, capsys):
    if device == "cuda":
        pytest.importorskip("torch")
    ecology_kernels.main(["--device", device, "--shrink", "100"])
    assert "trend, 275 dates" in capsys.readouterr().out


def test_the_job_benchmark_agrees_with_xarray_and_scipy(device, tmp_path):
    cards = ecology_jobs.main(["--device", device, "--tiny", "--folder", str(tmp_path)])
    assert [card["status"] for card in cards.values()] == ["complete"] * 3


@pytest.mark.slow
def test_the_file_benchmark_agrees_with_xarray(tmp_path):
    pytest.importorskip("rioxarray")
    figures = raster_files.main(
        ["--device", "cpu", "--size", "64KiB", "--dates", "8", "--folder", str(tmp_path)]
    )
    assert all(found["headrace"] and found["xarray"] for found in figures.values())


@pytest.mark.slow
def test_the_greening_benchmark_agrees_with_xarray(tmp_path):
    pytest.importorskip("rioxarray")
    tiny = "--device cpu --side 64 --dates 30 --repeats 1 --folder"
    assert set(greening.main([*tiny.split(), str(tmp_path)])) == {"headrace --direct", "xarray, threads"}
