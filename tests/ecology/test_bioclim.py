import numpy as np
import pytest
import xarray as xr

from support.rasters import after, close

PREC = np.array([90.0, 0, 0, 0, 0, 10, 10, 10, 0, 0, 60, 80])
TMIN = np.array([0.0, 2, 4, 6, 8, 10, 12, 10, 8, 6, 4, 2])
BIO = [11, 10, 45.4545, 371.728, 22, 0, 22, 7, 9, 15.6667, 6.3333, 260, 90, 0, 150.2985, 230, 0, 30, 170]
MONTHS = np.arange("2001-01", "2002-01", dtype="datetime64[M]").astype("datetime64[ns]")


def climate(prec=PREC, tmin=TMIN, dim="month"):
    """Two pixels with the same climate."""
    monthly = {"prec": prec, "tmin": tmin, "tmax": tmin + 10}
    return xr.Dataset({name: (("x", dim), np.stack([values] * 2)) for name, values in monthly.items()})


def test_a_worked_example_gives_all_nineteen(maps, write):
    found = maps("bioclim", write(climate(dim="step"))).bio
    close(found[:, 0], BIO, 0, 5e-4)
    assert found.bioclim.values.tolist() == list(range(1, 20))


def test_one_missing_input_makes_all_nineteen_nan(maps, write):
    dataset = climate().astype(np.float32)
    dataset.tmax[1, 4] = np.nan
    close(maps("bioclim", write(dataset)).bio.T, [BIO, [np.nan] * 19], 0, 5e-4)


@pytest.mark.parametrize(
    "labels", [np.arange(1, 13), MONTHS, [f"{m:%B}" for m in MONTHS.astype("M8[D]").tolist()]]
)
def test_the_year_starts_in_january_however_the_months_are_stored(maps, write, labels):
    dataset = climate(dim="time").assign_coords(time=labels).roll(time=4 + 5, roll_coords=True)
    close(maps("bioclim", write(dataset, 2, time=5)).bio[:, 0], BIO, 0, 5e-4)


def test_rounding_never_breaks_a_tie_between_quarters(maps, write):
    prec = np.array([0.3, 0.2, 0.1, 0, 0, 0, 0.1, 0.2, 0.3, 0, 0, 0])
    assert prec[:3].sum() < prec[6:9].sum()
    assert maps("bioclim", write(climate(prec))).bio.sel(bioclim=8)[0] == 7


def test_anything_but_twelve_months_is_refused(refusal, write):
    assert "12 months" in refusal("bioclim", write(climate().isel(month=slice(11))))
    assert "each month once" in refusal(
        "bioclim", write(climate(dim="time").assign_coords(time=after(range(12))))
    )
    assert "'tmax'" in refusal("bioclim", write(climate().drop_vars("tmax")))
