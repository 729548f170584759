"""Sets of files: their dates, bounds, units and sensors, and the options that apply to some of their bands."""

import numpy as np
import pytest
import xarray as xr

import headrace
from headrace.storage.zarr.notes import stored_warnings
from support import reference_data
from support.rasters import add_variable, close, netcdf_grid, write_raster

MONTH_EDGES = np.arange(25) * 30
ONES = np.ones((2, 2), "u2")


@pytest.fixture
def series(tmp_path):
    """Write a file in which a variable has one value throughout."""

    def series(name, days, value=1.0, variable="v", attrs=None, **grid):
        with netcdf_grid(tmp_path / name, days, "360_day", **grid) as file:
            add_variable(file, variable, value, **attrs or {})
        return tmp_path / name

    return series


def months(first, last):
    """Means that are stamped at the end of their month."""
    edges = MONTH_EDGES[first : last + 1]
    return {"days": edges[1:], "bounds": np.column_stack([edges[:-1], edges[1:]])}


def days_since_2001(dates):
    return np.vectorize(lambda date: 360 * (date.year - 2001) + date.dayofyr - 1)(dates.values).tolist()


def test_time_bounds_are_joined_and_place_each_mean_in_its_year(series, imported, tmp_path):
    store, warned = imported(
        [series("b.nc", value=22.0, **months(12, 24)), series("a.nc", value=10.0, **months(0, 12))]
    )
    assert days_since_2001(store[store.time.attrs["bounds"]]) == months(0, 24)["bounds"].tolist()
    assert not warned
    params = {"period": "year", "statistics": "mean"}
    result = headrace.run("composite", tmp_path / "out.zarr", out=tmp_path / "r", params=params, device="cpu")
    assert result.dataset()["mean"].values[:, 0, 0].tolist() == [10, 22]


def test_the_bounds_of_a_climatology_are_kept_as_such(series, imported, refusal):
    bounds = [[0, 29 * 360 + 30], [30, 29 * 360 + 60]]
    normals = series("normals.nc", [15, 45], bounds=bounds, bounds_key="climatology")
    store, _ = imported(normals)
    assert days_since_2001(store[store.time.attrs["climatology"]]) == bounds
    assert "a climatology and" in refusal([normals, series("a.nc", **months(5, 7))])


@pytest.mark.parametrize("bounds", [[[0, np.nan]], [[9000, 9030]]], ids=["missing", "elsewhere"])
def test_bounds_that_cannot_be_right_are_left_out_with_a_warning(series, imported, bounds):
    store, warned = imported(series("a.nc", [30], bounds=bounds))
    assert "bounds" not in store.time.attrs
    assert "time bounds 'edges' are left out" in warned


def test_one_date_cannot_stand_for_two_periods(series, imported, refusal):
    monthly = series("monthly.nc", **months(0, 1))
    daily = series("daily.nc", [30], variable="w", bounds=[[29, 30]])
    assert "different time bounds" in refusal([monthly, daily])
    store, warned = imported([series("later.nc", [75]), monthly])
    assert days_since_2001(store.time_bnds) == [[0, 30], [75, 75]]
    assert "later.nc gives no time bounds" in warned


def test_a_date_that_two_files_share_is_taken_once_from_the_earlier(series, imported):
    files = [series(f"{name}.nc", [day, day + 1], float(day)) for day, name in enumerate("cab")]
    store, warned = imported(sorted(files))
    assert store.v[:, 0, 0].values.tolist() == [0, 0, 1, 2]
    assert "2 repeated dates" in warned
    assert "c.nc ends and a.nc begins on 2001-01-02 00:00:00, with different values" in warned


def test_dates_that_files_share_must_hold_the_same_values(series, imported, refusal):
    first = series("a.nc", [0, 1, 2], np.int16(28), attrs={"scale_factor": 0.1})
    store, warned = imported([first, series("b.nc", [1, 2, 3], np.int16(11), attrs={"scale_factor": 0.25})])
    close(store.v[:, 0, 0], [2.8, 2.8, 2.8, 2.75])
    assert "different values" not in warned
    other = series("c.nc", [1, 2, 3], np.reshape([2.8, 5, 5], (3, 1, 1)))
    assert "2001-01-03 00:00:00 of 'v' repeats with different values, in /a.nc and /c.nc" in refusal(
        [first, other]
    )


def test_a_step_that_one_file_repeats_with_other_values_is_refused(series, refusal):
    path = series("a.nc", [15, 15], np.reshape([1.0, 2.0], (2, 1, 1)), bounds=[[0, 30], [0, 30]])
    assert "repeats with different values, in /a.nc." in refusal(path)


def test_a_step_that_one_file_repeats_is_taken_once(series, imported):
    store, warned = imported(series("a.nc", [15, 15, 45], bounds=[[0, 30], [0, 30], [30, 60]]))
    assert days_since_2001(store.time) == [15, 45]
    assert "1 repeated date" in warned


def test_two_scenarios_are_not_merged_into_one_series(series, refusal):
    files = [series("past.nc", [0, 1, 2, 3]), series("low.nc", [4, 5, 6]), series("high.nc", [4, 5])]
    assert "/low.nc and /high.nc both hold 'v'" in refusal(files)


def test_a_variable_that_comes_with_every_other_is_left_out(imported, tmp_path):
    for name, height in (("tas", 2.0), ("wind", 10.0)):
        with netcdf_grid(tmp_path / f"{name}.nc", [0, 1]) as file:
            add_variable(file, "height", height, (), positive="up")
            add_variable(file, name, 1.0, coordinates="height")
            add_variable(file, "stations", height)
    store, warned = imported([tmp_path / "tas.nc", tmp_path / "wind.nc"])
    assert set(store.data_vars) == {"tas", "wind"}
    assert "'stations' is left out" in warned
    assert (store.height_tas, store.height_wind) == (2, 10)


def test_one_variable_at_two_levels_is_not_one_series(refusal, tmp_path):
    for day, level in enumerate((850.0, 500.0)):
        with netcdf_grid(tmp_path / f"{day}.nc", [day]) as file:
            add_variable(file, "level", level, (), units="hPa")
            add_variable(file, "t", 1.0, coordinates="level")
    assert "level is 850 hPa and 500 hPa" in refusal(tmp_path)


def test_units_must_agree_in_all_files_but_not_in_spelling(series, imported, refusal):
    def files(*units):
        return [series(f"{i}.nc", [i], attrs={"units": text} if text else {}) for i, text in enumerate(units)]

    assert "'K' and 'degC'" in refusal(files(None, "K", "degC"))
    assert "different units" in refusal(files("mm s-1", "Mm s-1"))
    assert not imported(files("K", "Kelvin"))[1]
    assert not imported(files("kg/m2/s", "kg m**-2 s**-1"))[1]
    store, warned = imported(files(None, "K"))
    assert store.v.attrs["units"] == "K"
    assert "0.nc gives no units" in warned


def test_the_units_of_geotiffs_must_agree_wherever_they_are_written(refusal, tmp_path):
    write_raster(tmp_path / "t_2020.tif", ONES, properties={"units": ["K"]})
    write_raster(tmp_path / "t_2021.tif", ONES, tags={"units": "degC"})
    assert "'K' and 'degC'" in refusal(tmp_path)


def test_options_apply_to_the_scenes_reflectances_and_the_summary_says_so(imported, tmp_path):
    values = np.uint16([[0, 10]])
    for band in ("SR_B4", "ST_B10", "BQA", "QA_PIXEL"):
        write_raster(tmp_path / f"in/LC08_L2SP_013032_20200601_{band}.tif", values)
    write_raster(tmp_path / "in/dem.tif", values)
    store, _ = imported(tmp_path / "in", nodata=0, scale=0.5, offset=1)
    assert store.attrs["summary"]["options"] == {"nodata": ["B10", "B4"], "scale": ["B4"], "offset": ["B4"]}
    close(store.B4[0], [[np.nan, 6]])
    close(store.B10[0], [[np.nan, 10]])
    close([store.BQA[0], store.QA_PIXEL[0], store.dem], [values] * 3)
    close(imported(tmp_path / "in/dem.tif", scale=2)[0].dem, 2 * values)


def test_a_palette_marks_classes(imported, tmp_path):
    import rasterio

    with rasterio.open(write_raster(tmp_path / "in/habitat.tif", ONES), "r+") as file:
        file.write_colormap(1, {1: (0, 128, 0)})
    write_raster(tmp_path / "in/height.tif", ONES)
    assert imported(tmp_path / "in", scale=2)[0].attrs["summary"]["options"] == {"scale": ["height"]}


def scenes(folder, products, dtypes=("u2", "u2")):
    """A file for each band of each product, whose value tells the colour."""
    colours = {"green": 1, "red": 2, "nir": 3, "swir1": 4, "swir2": 5, "other": 6}
    return [
        write_raster(folder / f"{product}{band}.tif", np.full((2, 2), colours[colour], dtype))
        for (product, bands), dtype in zip(products.items(), dtypes, strict=True)
        for band, colour in bands.items()
    ]


LANDSAT_7_AND_8 = {
    "LE07_L2SP_019006_20120907_20210501_02_T1_SR_": {"B3": "red", "B4": "nir"},
    "LC08_L2SP_019006_20130907_20210501_02_T1_SR_": {"B4": "red", "B5": "nir"},
}


@pytest.mark.parametrize(
    "products",
    [
        LANDSAT_7_AND_8,
        {
            "LT50190062010250KIS00/20100907_sr_": {"band3": "red", "band4": "nir"},
            "LC80190062013250LGN00/20130907_sr_": {"band4": "red", "band5": "nir"},
        },
        {
            "HLS.L30.T33TVM.2020060T100031.v2.0.": {"B04": "red", "B05": "nir"},
            "HLS.S30.T33TVM.2020062T100031.v2.0.": {"B04": "red", "B05": "other", "B8A": "nir"},
        },
    ],
    ids=["Landsat", "older names", "HLS"],
)
def test_bands_of_unlike_sensors_are_joined_by_colour(imported, tmp_path, products):
    store, _ = imported(scenes(tmp_path, products))
    assert [store[name][:, 0, 0].values.tolist() for name in ("red", "nir")] == [[2, 2], [3, 3]]
    assert "number their bands differently" in stored_warnings(store.red.attrs)[0]


def test_sensors_on_unlike_scales_are_refused(refusal, tmp_path):
    assert "scales both differ" in refusal(scenes(tmp_path, LANDSAT_7_AND_8, ("u1", "u2")))


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ("LC08_L2SP_019006_20210907_", "LC09_L2SP_019006_20220907_", ""),
        ("LC08_L2SP_019006_20210907_SR_", "LC09_L2SP_019006_20220907_SR_", "-s offset=-0.2"),
        ("S2A_MSIL2A_20220807T100031_N0400_", "S2B_MSIL2A_20220907T100031_N0400_", "-s offset=-0.1"),
        ("LC08_L1TP_019006_20210907_", "LC08_L2SP_019006_20220907_", "Level-1 and Level-2"),
        (
            "S2A_MSIL2A_20210907T100031_N0301_R122/T33TVM_20210907T100031_",
            "S2B_MSIL2A_20220907T100031_N0400_R122/T33TVM_20220907T100031_",
            "baseline 04.00",
        ),
    ],
)
def test_like_sensors_keep_their_band_numbers(imported, tmp_path, first, second, warning):
    store, warned = imported(scenes(tmp_path, {first: {"B4": "red"}, second: {"B4": "red"}}))
    assert store.B4.sizes["time"] == 2
    assert warning in warned if warning else not warned


def test_a_warning_is_repeated_by_the_runs_that_read_its_variable(imported, tmp_path):
    write_raster(tmp_path / "in/collared.tif", np.uint16([[0, 7]]))
    write_raster(tmp_path / "in/whole.tif", np.uint16([[6, 7]]))
    imported(tmp_path / "in")
    for name, count in (("collared", 1), ("whole", 0)):
        result = headrace.run(
            "stats", tmp_path / "out.zarr", out=tmp_path / name, params={"variable": name}, device="cpu"
        )
        assert sum("--nodata 0" in warning for warning in result.card["warnings"]) == count


def test_real_daily_climate_files_import_without_their_auxiliary_variable(imported):
    store, warned = imported(reference_data("climate/daily"))
    assert "'time_vectors' is left out" in warned
    assert set(store.variables) == {"pr", "tasmax", "tasmin", "time", "lat", "lon", "spatial_ref"}
    for path in reference_data("climate/daily").iterdir():
        name = path.name.partition("_")[0]
        close(store[name], xr.open_dataset(path)[name].values, 0, 0)


@pytest.mark.parametrize("pattern", ["monthly/*.nc", "*.nc"])
def test_real_monthly_climate_files_match_xarray(imported, pattern):
    files = sorted(reference_data("climate").glob(pattern))
    store, warned = imported(files)
    times = xr.coders.CFDatetimeCoder(use_cftime=True)
    parts = [xr.open_dataset(path, decode_times=times) for path in files]
    expected = xr.concat(parts, "time", "minimal", coords="minimal", compat="override").drop_duplicates(
        "time"
    )
    for name in ("tas", "time", "time_bnds", "lat_bnds", "height"):
        assert np.array_equal(store[name], expected[name])
    assert ("1 repeated date" in warned) == (len(files) > 1)
