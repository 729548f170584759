import numpy as np
import pytest
import xarray as xr

import headrace
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import after, close, cube, noise

STATISTICS = ("median", "mean", "min", "max", "count")
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN", "ignore:Mean of empty")


def check(found, grouped, **how):
    for name in STATISTICS:
        expected = getattr(grouped, name)(**how)
        close(found[name].transpose(*expected.dims), expected.fillna(0) if name == "count" else expected)


@pytest.mark.parametrize(("dates", "dtype"), [(1, "f4"), (2, "f4"), (37, "f4"), (37, "f8"), (300, "f4")])
def test_all_dates_reduce_as_in_xarray(maps, write, dates, dtype):
    values = noise((dates, 9, 11), 0.3, dtype)
    values[:, 0, 0], values[:, 1] = np.nan, np.rint(values[:, 1])
    dataset = cube(values, after(range(dates)))
    found = maps("composite", write(dataset, time=20, y=4))
    check(found, dataset.v, dim="time")
    assert (found["median"].dtype, found["count"].dtype) == (dtype, np.uint8 if dates < 256 else np.uint16)


@pytest.mark.parametrize(("period", "frequency"), [("month", "MS"), ("year", "YS")])
def test_every_period_from_first_to_last_is_kept_in_place(maps, write, period, frequency):
    days = np.random.default_rng(0).permutation([*range(20, 200, 9), 20, 31, 31, *range(800, 900, 7)])
    dataset = cube(noise((len(days), 4, 5), 0.2), after(days)).transpose("y", "time", "x")
    found = maps("composite", write(dataset, time=5, x=3), period=period)
    grouped = dataset.v.sortby("time").resample(time=frequency)
    check(found, grouped)
    assert found["median"].dims == ("y", "time", "x")
    assert (found.time.values == grouped.count().time.values).all()


def test_a_360_day_calendar_has_its_own_months(maps, write):
    times = ("time", [0, 29, 30, 59.5, 60], {"units": "days since 2001-01-01", "calendar": "360_day"})
    found = maps("composite", write(cube([1.0, 2, 3, 5, 7], times)), period="month")
    close(found["median"].squeeze(), [1.5, 4, 7])
    assert [(t.calendar, t.month, t.day) for t in found.time.values] == [("360_day", m, 1) for m in (1, 2, 3)]


@pytest.mark.parametrize("mask_dims", [("time", "y", "x"), ("x", "y"), ("time",)])
def test_a_mask_applies_along_the_dimensions_that_it_lacks(maps, write, mask_dims):
    values = xr.DataArray(
        noise((6, 2, 4, 5)), {"time": after([3, 1, 2, 50, 40, 4])}, ("time", "band", "y", "x")
    )
    cloud = xr.DataArray(noise([values.sizes[dim] for dim in mask_dims]) > 0, dims=mask_dims)
    store = write(xr.Dataset({"v": values, "cloud": cloud}), time=2, y=3)
    found = maps("composite", store, mask="cloud", period="month")
    check(found, values.where(~cloud).sortby("time").resample(time="MS"))


def test_a_negative_scale_swaps_the_extremes(maps, write):
    dataset = cube(np.int16([1, 4, -9, 2]), after(range(4)))
    dataset.v.attrs = {"scale_factor": -0.5, "add_offset": 10.0, "_FillValue": -9}
    found = maps("composite", write(dataset))
    close([found[name].item() for name in STATISTICS], [9, 10 - 7 / 6, 8, 9.5, 3])


def test_only_the_statistics_asked_for_are_written(maps, write):
    found = maps("composite", write(cube([1.0, 5, 2], after(range(3)))), statistics=["count", "max"])
    assert {name: array.item() for name, array in found.items()} == {"count": 3, "max": 5}


def test_dates_are_needed_only_for_calendar_periods(maps, refusal, write):
    store = write(cube([1.0, 5, 2], [0, 1, 2]))
    assert maps("composite", store)["median"].item() == 2
    assert "has no dates" in refusal("composite", store, period="year")


@pytest.mark.parametrize("dates_in_a_chunk", [1, 4])
@pytest.mark.parametrize("settings", [{"part_size": 1}, {"batch_size": 5}], ids=str)
def test_periods_may_be_cut_apart_empty_ones_and_a_mask_without_time_too(
    write, device, tmp_path, dates_in_a_chunk, settings
):
    days = [*range(20, 200, 9), *range(500, 600, 7)]
    cloud = np.random.default_rng(1).integers(0, 2, (4, 5), np.uint8)
    dataset = cube(noise((len(days), 4, 5), 0.2), after(days)).assign(cloud=(("y", "x"), cloud))
    store, params = write(dataset, time=dates_in_a_chunk, x=3), {"period": "month", "mask": "cloud"}
    result = headrace.run("composite", store, tmp_path / "cut", params=params, device=device, **settings)
    assert result.card["passes"][0]["batch_shape"]["time"] < result.dataset().sizes["time"]
    check(result.dataset(), dataset.v.where(dataset.cloud == 0).resample(time="MS"))
    assert headrace.verify(result.out, sample="all").ok
