"""Sums, deviations and percentiles, and the periods that are not years or months."""

import numpy as np
import pytest
import xarray as xr
import zarr

from headrace.workloads.ecology.composite import Composite
from support.kernels_on_host import run_kernels_on_host
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import after, close, cube, noise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAMES = ["p0", "p2.5", "median", "p90", "p100", "sum", "std", "count"]


def check_against_numpy(maps, write, dates, scale):
    random = np.random.default_rng(dates)
    stored, qa = (
        random.integers(0, 40, (dates, 3, 5), np.int16),
        random.integers(0, 8, (dates, 3, 5), np.uint8),
    )
    stored[:, 0, 0], stored[1:, 0, 1], qa[0] = 0, 0, 0
    data = cube(stored, after(np.arange(dates)), qa=qa)
    data["v"].attrs = {"scale_factor": scale, "add_offset": 300.0, "_FillValue": 0}
    found = maps("composite", write(data), statistics=NAMES, mask="qa", drop_bits=2)
    values = np.where((stored == 0) | (qa & 4 > 0), np.nan, stored * scale + 300)
    for name in NAMES[:5]:
        close(
            found[name], np.nanpercentile(values, 50 if name == "median" else float(name[1:]), axis=0), 2e-7
        )
    close(found["sum"], np.where(found["count"], np.nansum(values, axis=0), np.nan), 2e-7)
    close(found["std"], np.nanstd(values, axis=0))


@pytest.mark.parametrize(("dates", "scale"), [(9, 0.5), (300, -0.01)])
def test_the_statistics_equal_numpys(dates, scale, maps, write):
    check_against_numpy(maps, write, dates, scale)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
def test_the_kernel_is_right_on_the_host(maps, write, monkeypatch, tmp_path):
    launched = run_kernels_on_host(Composite, monkeypatch, tmp_path)
    check_against_numpy(maps, write, 9, 0.5)
    check_against_numpy(maps, write, 300, -0.01)
    test_december_goes_with_the_next_years_winter(maps, write)
    assert launched


def test_december_goes_with_the_next_years_winter(maps, write):
    data = cube(noise((40, 2, 3), 0.2), after(np.r_[0:20, 40:60] * 17 + 9))
    found = maps("composite", write(data, time=3), period="season", statistics="p10,p75")
    for name, quantile in {"p10": 0.1, "p75": 0.75}.items():
        expected = data.v.resample(time="QS-DEC").quantile(quantile)
        close(found[name], expected)
    assert found.time.values.tolist() == expected.time.astype(found.time.dtype).values.tolist()


def test_the_months_of_the_year_are_each_taken_over_all_years(maps, write):
    data = cube(noise((60, 2, 3), 0.2), after(np.arange(60)[::-1] * 17)).transpose("y", "time", "x")
    data = data.sel(time=data.time.dt.month != 12)
    found = maps("composite", write(data), period="month_of_year", statistics="mean")
    xr.testing.assert_allclose(
        found["mean"], data.v.groupby("time.month").mean().reindex(month=range(1, 13)), atol=1e-6
    )


@pytest.mark.parametrize("name", ["p101", "p-1", "mode"])
def test_an_unknown_statistic_is_refused(name, write, refusal):
    assert "p0 to p100" in refusal("composite", write(cube([1.0], after([0]))), statistics=name)


def test_a_store_that_is_half_appended_to_is_named_as_such(write, refusal):
    store = write(cube([1.0, 2.0], after([0, 1])))
    zarr.open_array(store / "v").append(np.ones((1, 1, 1)))
    assert "'time' has 2 values, and 'v' has 3" in refusal("composite", store, period="year")
