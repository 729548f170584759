import numpy as np
import pytest
import xarray as xr

import headrace
from headrace.jobfile import job_of, job_spec
from headrace.workloads.ecology import composite, masks, trend
from support.nvrtc import compile_cuda
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import after, cube, noise, write_raster

SHAPE = (5, 6, 7)
FLAGS = np.random.default_rng(1).integers(0, 32, SHAPE)
JOBS = {
    "ndvi": {"red": "v", "nir": "w"},
    "calc": {"formula": "v - w"},
    "composite": {"variable": "v", "statistics": "median,count"},
    "trend": {"variable": "v"},
    "focal": {"variable": "v", "statistics": "mean"},
}


def scenes(kept=True, **more):
    values = np.where(kept, noise(SHAPE, 0.1), np.nan)
    dataset = cube(values, after(np.arange(5)[::-1] * 200), w=noise(SHAPE, seed=2), **more)
    return dataset.assign_coords(y=np.arange(6.0), x=np.arange(7.0))


@pytest.mark.parametrize("workload", JOBS)
def test_masking_by_bit_equals_blanking_the_input(workload, maps, write):
    store = write(scenes(qa=FLAGS.astype("u2")), y=4, x=3)
    found = maps(workload, store, mask="qa", drop_bits="1,4", **JOBS[workload])
    xr.testing.assert_equal(found, maps(workload, write(scenes(FLAGS & 18 == 0)), **JOBS[workload]))


@pytest.mark.parametrize("workload", ["focal", "composite"])
def test_a_mask_of_another_store_is_matched_by_its_coordinates(workload, maps, write):
    land = scenes(land=FLAGS % 3)[["land"]].isel(time=0, drop=True)
    other = write(land.isel(y=slice(None, None, -1)).transpose("x", "y"))
    found = maps(workload, write(scenes(), y=4), mask=f"{other}/land", keep=[1, 2], **JOBS[workload])
    xr.testing.assert_equal(found, maps(workload, write(scenes(FLAGS[0] % 3 > 0)), **JOBS[workload]))


@pytest.mark.parametrize(
    ("flags", "params", "counted"),
    [
        (np.int8([-128, 127, 0]), {"drop_bits": 7}, [0, 1, 1]),
        (np.uint64([2**63, 1, 0]), {"drop_bits": 63}, [0, 1, 1]),
        (np.float32([np.nan, 3, 2]), {"drop_bits": 0}, [0, 0, 1]),
        (np.uint8([1, 2, 0]), {"drop_bits": 0, "keep": [0]}, [0, 0, 1]),
    ],
)
def test_bits_of_every_type(flags, params, counted, maps, write):
    store = write(cube(np.ones((1, 1, 3)), after([0]), qa=flags[None, None]))
    assert maps("composite", store, mask="qa", statistics="count", **params)["count"].values.tolist() == [
        counted
    ]


def test_a_mask_in_a_geotiff_is_found_from_any_folder(tmp_path, monkeypatch):
    write_raster(tmp_path / "dem.tif", np.float32([[1, 2, 3]]))
    write_raster(tmp_path / "water.tif", np.uint8([[0, 1, 0]]))
    monkeypatch.chdir(tmp_path)
    result = headrace.run("focal", "dem.tif", "out", params={"mask": "water.tif"}, device="cpu")
    assert result.dataset()["max"].values.ravel().tolist() == [1, 3, 3]
    monkeypatch.chdir("out")
    assert headrace.verify(".").ok


def test_masks_that_cannot_work_are_refused(write, refusal):
    store = write(scenes(qa=FLAGS.astype("u1")))
    shifted = write(scenes(qa=FLAGS).assign_coords(x=np.arange(7) + 0.5))
    assert "coordinates differ" in refusal("focal", store, variable="v", mask=f"{shifted}/qa")
    assert f"as {shifted}/NAME" in refusal("focal", store, variable="v", mask=str(shifted))
    assert "No store or file" in refusal("focal", store, variable="v", mask="absent.zarr/qa")
    assert "not their values" in refusal("focal", store, variable="v", mask="qa", drop_bits=16)
    assert "no mask" in refusal("focal", store, variable="v", drop_bits=0)


def test_bits_that_drop_everything_are_reported(run, write):
    store = write(scenes(qa=np.float32(FLAGS | 8)))
    _, result = run("focal", store, mask="qa", drop_bits=[3, 16], **JOBS["focal"])
    assert any("not their values" in warning for warning in result.card["warnings"])
    assert any("keeps no value anywhere" in warning for warning in result.card["warnings"])


def test_a_mask_in_a_job_file_counts_from_that_file(tmp_path):
    (folder := tmp_path / "jobs.d").mkdir()
    (folder / "land.zarr").mkdir()
    text = 'workload = "focal,trend"\nstore = "in"\nout = "out"\n[params]\n'
    text += 'focal.mask = "land.zarr/land"\ntrend.mask = "qa"'
    (folder / "job.toml").write_text(text)
    found = [workload.mask for workload in job_of(job_spec(folder / "job.toml")).workloads]
    assert found == [str(folder / "land.zarr" / "land"), "qa"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "macros"),
    [
        (masks, {"MASK": "float", "VALUE": "double", "DROP_BITS": "16ull", "KEPT": 2}),
        (composite, {"MASK": "short", "UNKNOWN": 1, "DROP_BITS": "16ull", "PERCENTILES": 0, "WANTED": 1}),
        (composite, {"VALUE": "double", "STAGED": 0, "PERCENTILES": 2}),
        (trend, {"MASK": "unsigned long long", "DROP_BITS": f"{2**63}ull"}),
    ],
)
def test_the_kernels_compile_under_each_kind_of_mask(module, macros):
    assert "error" not in compile_cuda(module.CUDA, **macros)


@pytest.mark.parametrize("nodata", [None, 1, 0])
@pytest.mark.parametrize(
    ("workload", "params"),
    [("composite", {"statistics": "sum"}), ("calc", {"formula": "ndvi", "output": "sum"})],
)
def test_a_date_without_its_quality_file_does_not_count_as_clear(tmp_path, device, workload, params, nodata):
    for day in ("20200601", "20200617"):
        write_raster(tmp_path / f"scenes/{day}_ndvi.tif", np.float32([[1, 1]]))
    write_raster(tmp_path / "scenes/20200601_QA_PIXEL.tif", np.uint16([[64, 72]]), nodata=nodata)
    params = {"mask": "QA_PIXEL", "drop_bits": 3, **params}
    result = headrace.run(workload, tmp_path / "scenes", tmp_path / "out", params=params, device=device)
    total = np.nansum(result.dataset()["sum"])
    is_warned = any("its clouds count too" in warning for warning in result.card["warnings"])
    assert (total, is_warned) == ((3, True) if nodata == 0 else (1, False))
