import numpy as np
import pytest
import xarray as xr

from headrace.sources.opening import open_source
from headrace.workloads.ecology.bioclim import Bioclim
from headrace.workloads.ecology.temporal.climate_units import Conversion, to_celsius, to_millimetres
from support.quick_runs import quick_runs  # noqa: F401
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


def in_units(dataset, **units):
    return dataset.assign({name: dataset[name].assign_attrs(units=text) for name, text in units.items()})


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", None])
def test_a_flux_and_kelvin_give_the_same_as_millimetres_and_celsius(maps, write, calendar):
    dates = xr.DataArray(xr.date_range("2004-01", periods=12, freq="MS", calendar=calendar or "standard"))
    days = dates.dt.days_in_month.values - (0 if calendar else 0.75 * (np.arange(12) == 1))
    prec = PREC[::-1]
    plain = climate(prec, dim="time")
    dataset = climate(prec / days / 86400, TMIN + 273.15, "time")
    dataset = dataset.assign(tmax=plain.tmax * 1.8 + 32).assign_coords(
        time=dates.values if calendar else np.arange(1, 13)
    )
    dataset = in_units(dataset.roll(time=5, roll_coords=True), prec="kg m-2 s-1", tmin="K", tmax="degF")
    close(maps("bioclim", write(dataset)).bio, maps("bioclim", write(plain)).bio, 1e-9, 1e-9)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        ("mm,kg m-2,mm/month,mm month-1,kg m-2 month-1,millimeters,mm per month,kg/m²", Conversion()),
        ("mm/day,mm d-1,mm day^-1,mm.day-1,kg m-2 d-1", Conversion(per_day=True)),
        ("kg m-2 s-1,kg/m2/s,kg m**-2 s**-1,Kg/m^2/s,mm s-1,mm/sec", Conversion(86400, per_day=True)),
        ("m,m of water equivalent", Conversion(1000)),
        ("inches,in", Conversion(25.4)),
        ("mm/hr,mm h-1", Conversion(24, per_day=True)),
        ("K,mm/year,kg m-2 month-1/100,0.1 mm,kg m-3,m3 s-1,%,1", None),
    ],
)
def test_units_of_precipitation_are_read_in_their_usual_spellings(spellings, expected):
    assert {to_millimetres(units) for units in spellings.split(",")} == {expected}


def test_units_of_temperature_are_read_in_their_usual_spellings():
    celsius = ["degC", "°C", "degrees_C", "degree_Celsius", "Celsius", "deg C", "C", "degrees Celsius"]
    assert set(map(to_celsius, celsius)) == {Conversion()}
    assert set(map(to_celsius, ["K", "kelvin", "degK"])) == {Conversion(1, -273.15)}
    assert set(map(to_celsius, ["degC*10", "K/10", "mm"])) == {None}


def test_units_that_cannot_be_converted_are_refused_until_they_are_stated(refusal, write):
    store = write(in_units(climate(), prec="furlongs", tmin="K"))
    assert "'furlongs'" in refusal("bioclim", store)
    assert "temperature_units" in refusal("bioclim", store, prec_units="mm")
    assert "which month is which" in refusal("bioclim", store, prec_units="mm/day")
    for units, revision in [("degC", 1), ("K", 2)]:
        assert Bioclim(prec_units="mm", temperature_units=units).plan(open_source(store)).revision == revision


def test_doubtful_precipitation_is_pointed_out(run, write):
    in_metres = in_units(climate(PREC / 1000), prec="m")
    for dataset, cause in [(climate(PREC / 2.6e6), "has no units"), (in_metres, "ERA5")]:
        (warning,) = run("bioclim", write(dataset))[1].card["warnings"]
        assert cause in warning


def test_months_whose_labels_are_sorted_as_text_are_put_in_order(maps, write):
    dataset = (
        climate().assign_coords(month=np.array([f"prec_{n}" for n in range(1, 13)], object)).sortby("month")
    )
    close(maps("bioclim", write(dataset)).bio[:, 0], BIO, 0, 5e-4)


@pytest.mark.parametrize(("attribute", "years"), [("bounds", 0), ("bounds", 29), ("climatology", 29)])
def test_bounds_say_which_month_a_mean_is_of(write, attribute, years):
    ends = (MONTHS.astype("M8[M]") + 12 * years + 1).astype("M8[ns]")
    dataset = climate(dim="time").assign_coords(time=("time", ends, {attribute: "edges"}))
    dataset.time.encoding = {"units": "days since 2001-01-01"}
    dataset["edges"] = ("time", "side"), np.column_stack([MONTHS, ends])
    plan = Bioclim(prec_units="mm/day").plan(open_source(write(dataset)))
    assert plan.inputs["prec"].select == {}
    close(plan.constants["days"][:3], [31, 28.25 if years else 28, 31])
