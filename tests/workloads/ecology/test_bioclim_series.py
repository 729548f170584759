"""Daily and many-year input, held to the 12 normals that xarray makes of it."""

import numpy as np
import pytest
import xarray as xr

from headrace.workloads.ecology.bioclim import Bioclim
from support import reference_data
from support.kernels_on_host import run_kernels_on_host
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import close, noise


def climate(times):
    """In °C and mm a day."""
    shape, dims = (len(times), 2, 3), ("time", "lat", "lon")
    low = 5 * noise(shape, 0.0, np.float64)
    arrays = {
        "pr": noise(shape, 0, np.float64, 1) ** 2,
        "tasmin": low,
        "tasmax": low + 8 + noise(shape, seed=2),
    }
    return xr.Dataset({name: (dims, values) for name, values in arrays.items()}, {"time": times})


def in_units(data, prec_units, prec_factor):
    data = data.assign(pr=data.pr * prec_factor, tasmin=data.tasmin + 273.15, tasmax=data.tasmax + 273.15)
    data["pr"].attrs["units"], data["tasmin"].attrs["units"], data["tasmax"].attrs["units"] = (
        prec_units,
        "K",
        "K",
    )
    return data


def normals_of(data, monthly_totals):
    return data.groupby("time.month").mean().assign(pr=monthly_totals.groupby("time.month").mean())


@pytest.mark.parametrize(
    ("calendar", "units", "factor"),
    [("standard", "kg m-2 s-1", 1 / 86400), ("360_day", "mm", 1), ("noleap", "m", 1e-3)],
)
def test_days_of_several_years_give_the_variables_of_their_normals(calendar, units, factor, maps, write):
    data = climate(xr.date_range("2003-03-01", "2005-06-30", calendar=calendar, use_cftime=True))
    data["tasmin"][5, 0, 0] = np.nan
    expected = maps("bioclim", write(normals_of(data, data.pr.resample(time="MS").sum())))
    found = maps(
        "bioclim", write(in_units(data, units, factor).isel(time=slice(None, None, -1)), time=500, lat=1)
    )
    close(found["bio"], expected["bio"], rtol=1e-9)


@pytest.mark.parametrize("units", ["mm/day", "mm"])
def test_months_of_several_years_give_the_variables_of_their_normals(units, maps, write):
    data = climate(xr.date_range("2003-03-01", periods=30, freq="MS"))
    days = data.time.dt.days_in_month
    expected = maps("bioclim", write(normals_of(data, data.pr * days)))
    close(
        maps("bioclim", write(in_units(data, units, days if units == "mm" else 1)))["bio"],
        expected["bio"],
        1e-9,
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
def test_the_kernels_are_right_on_the_host(maps, write, monkeypatch, tmp_path):
    data = in_units(climate(xr.date_range("2003-03-01", periods=500)), "mm", 1).astype(np.float32)
    data["pr"][:31, 0, 0] = data["pr"][:, 0, 1] = np.nan
    expected, launched = maps("bioclim", write(data)), run_kernels_on_host(Bioclim, monkeypatch, tmp_path)
    close(maps("bioclim", write(data))["bio"], expected["bio"])
    assert set(launched) == {"normals", "bioclim"}


@pytest.mark.parametrize(
    ("step", "count", "cause"),
    [("D", 300, "leave out the months [11, 12]"), ("12h", 800, "less than a day"), ("8D", 50, "no bounds")],
)
def test_a_series_without_clear_normals_is_refused(step, count, cause, write, refusal):
    assert cause in refusal("bioclim", write(climate(xr.date_range("2003-01-01", periods=count, freq=step))))


def test_a_real_year_of_daily_model_output(maps):
    pytest.importorskip("netCDF4")
    bio = maps("bioclim", reference_data("climate/daily"))["bio"].isel(lat=10, lon=10)
    assert (round(float(bio.sel(bioclim=12))), round(float(bio.sel(bioclim=15)), 1)) == (1220, 26.1)


@pytest.mark.parametrize("count", [12, 24])
def test_kelvin_that_is_taken_for_celsius_is_pointed_out(count, run, write):
    data = in_units(climate(xr.date_range("2003-01-01", periods=count, freq="MS")), "mm", 1)
    store = write(data.rename(pr="pre"))
    (warning,) = run("bioclim", store, temperature_units="degC")[1].card["warnings"]
    assert "'tasmin' has temperatures such as 27" in warning
    (warning,) = run("bioclim", store, prec_units="kg m-2 s-1")[1].card["warnings"]
    assert "'pre' has amounts such as" in warning


@pytest.mark.parametrize("count", [12, 24])
def test_exchanged_temperatures_are_pointed_out(count, run, write):
    store = write(in_units(climate(xr.date_range("2003-01-01", periods=count, freq="MS")), "mm", 1))
    (warning,) = run("bioclim", store, tmin="tasmax", tmax="tasmin")[1].card["warnings"]
    assert "-p tmin=tasmin -p tmax=tasmax" in warning
