"""Dates in names, however people spell them, give the dates or a message that says how to get them."""

import re
from datetime import date, datetime

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.errors import InputError
from headrace.formats.rasters.names import Clues, place
from headrace.importers.raster import import_raster
from support import manual

rasterio = pytest.importorskip("rasterio")
pytest.importorskip("netCDF4")

DAYS = [datetime(2018, 6, 15), datetime(2019, 8, 1), datetime(2020, 11, 3)]
MONTHS = range(1, 13)


def places(names, date_format=None):
    return place([Clues("", name, "") for name in names], date_format=date_format)


def offered(warning):
    return re.findall(r"'date_format=(.*?)'", warning)


def write(path, value, west=15):
    path.parent.mkdir(parents=True, exist_ok=True)
    grid = rasterio.Affine(0.1, 0, west, 0, -0.1, 45)
    with rasterio.open(path, "w", "GTiff", 3, 2, 1, "EPSG:4326", grid, "float32") as file:
        file.write(np.full((1, 2, 3), value, np.float32))


@pytest.mark.parametrize(
    "spelling", ["%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%-d%b%Y", "%d-%^B-%Y", "%d-%m-%YT%H%M", "%B %-d, %Y"]
)
def test_days_that_can_mean_one_thing_are_read(spelling):
    found = places([*(f"ndvi_{day:{spelling}}" for day in DAYS), "dem", "ndvi_2022-01-02"])
    assert [(p.name, p.when) for p in found] == [
        *(("ndvi", day) for day in DAYS),
        ("dem", None),
        ("ndvi", datetime(2022, 1, 2)),
    ]
    assert not found[0].warning


@pytest.mark.parametrize(
    ("names", "first"),
    [
        ("a_2018_14-06-2023 a_2019_15-06-2023", "2018-01-01"),
        ("chirps-v2.0.1981.02.2 chirps-v2.0.1981.02.3", "1981-02-01"),
        ("plot_2_Jun_2020 plot_1_Jul_2020", "2020-01-01"),
        ("Landsat_8_June_2020 Landsat_9_July_2022", "2020-01-01"),
        ("a_13-4-2019 a_14-4-2020", "2019-01-01"),
        ("a_2018 a_2019 dem_15-06-2018 slope_15-06-2018 aspect_15-06-2018", "2018-01-01"),
        ("a_15Jun2020 a_16Jul2021 a_3Okt2022", "2020-01-01"),
    ],
)
def test_numbers_that_may_be_no_day_are_not_read_as_one(names, first):
    found = places(names.split())[0]
    assert (found.when, bool(offered(found.warning))) == (datetime.fromisoformat(first), True)


@pytest.mark.parametrize(
    ("names", "date_format"),
    [
        ("a_20200601 a_20200931", None),
        ("a_2020-06-01 a_2020-07-01 a_01.07.23", None),
        ("a_05.06.2020 a_03-09-2020", "%d.%m.%Y"),
    ],
)
def test_a_scene_that_falls_out_of_its_series_is_named(names, date_format):
    found = places(["dem_30m", "landcover_2018", *names.split()], date_format)
    assert found[2].warning.startswith(f"{names.split()[-1]!r} is named like the dated files")


def test_earth_engines_tiles_keep_their_year():
    names = [f"ndvi_{year}-0000000000-0000002048" for year in (2019, 2020)]
    assert [p.when for p in places(names)] == [datetime(2019, 1, 1), datetime(2020, 1, 1)]


SPELLINGS = [
    mark.join(order.split())
    for order in ("%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %b %Y", "%B %d %Y", "%Y %j")
    for mark in ("-", ".", "_", "")
]


@given(
    st.sampled_from(SPELLINGS),
    st.lists(
        st.dates(date(1970, 1, 1), date(2099, 12, 31)),
        min_size=2,
        max_size=5,
        unique_by=lambda day: (day.month, day.day),
    ),
)
def test_days_are_right_or_a_warning_offers_the_format_that_makes_them_so(spelling, days):
    names, right = (
        [f"ndvi_{day:{spelling}}" for day in days],
        [datetime(*day.timetuple()[:3]) for day in days],
    )
    formats = offered(places(names)[0].warning) or [None]
    assert right in [[p.when for p in places(names, each)] for each in formats]
    assert [(p.name, p.when) for p in places(names, spelling)] == [("ndvi", day) for day in right]


@pytest.mark.parametrize(
    ("names", "formats"),
    [
        ("a_05.06.2018 a_01.08.2019", ["%d.%m.%Y", "%m.%d.%Y"]),
        ("a_15-06-2018 a_06-15-2019", ["%d-%m-%Y", "%m-%d-%Y"]),
        ("a_06_2018 a_08_2019", ["%m_%Y"]),
        ("a_2018_6 a_2018_8 a_2018_10", ["%Y_%m"]),
        ("a_2018_6 a_2018_10", ["%Y_%m"]),
        ("a_June_2018 a_August_2019", ["%b_%Y"]),
        ("a_20180601 a_20180701 a_15-08-2018", ["%d-%m-%Y"]),
        ("a_2018 a_2019 dem_15-06-2018", ["%d-%m-%Y"]),
        ("tile_01_2018 tile_01_2019", []),
        ("pop_MAR_2018 pop_ESP_2018", []),
        ("bio_01_2050 bio_12_2050 bio_15_2050", []),
        ("B04_2018 B08_2018", []),
        ("a_v1.2.2018 a_v1.2.2019", []),
        ("a_2018_250m a_2018_500m", []),
        ("a_01_1981-2010 a_02_1981-2010", ["%m_1981-2010"]),
        ("bio1_1981-2010 bio2_1981-2010", []),
        ("a_15-06-2020-10-30 a_16-07-2020-11-15", ["%Y-%m-%d", "%d-%m-%Y"]),
        ("a_June15_2019 a_July3_2020", ["%b%d_%Y"]),
        ("a_200501 a_200601 a_210301", ["%y%m%d", "%d%m%y"]),
        ("a_200501 a_200515", ["%y%m%d", "%d%m%y"]),
        ("a_201212 a_201301", []),
        ("a_2005-01 a_2006-01", []),
        ("a_2020010100 a_2020010106", ["%Y%m%d%H"]),
    ],
)
def test_a_warning_comes_only_where_the_numbers_may_be_a_date(names, formats):
    assert offered(places(names.split())[0].warning) == formats


@pytest.mark.parametrize(
    ("name", "date_format", "when"),
    [
        ("ndvi15061850", "%d%m%Y", datetime(1850, 6, 15)),
        ("ndvi_990615", "%y%m%d", datetime(1999, 6, 15)),
        ("ndvi_15.6.18_10h30", "%d.%m.%y_%Hh%M", datetime(2018, 6, 15, 10, 30)),
        ("marsh_SEPT", "%b", 9),
        ("ndvi_2020_17", "%Y_%j", datetime(2020, 1, 17)),
        ("t_2020-06-01_6", "%Y-%m-%d_%H", datetime(2020, 6, 1, 6)),
        ("ndvi_15-06-2020-10-30", "%d-%m-%Y", datetime(2020, 6, 15)),
    ],
)
def test_a_format_reads_what_no_guess_would(name, date_format, when):
    assert places([name], date_format)[0].when == when


def test_a_format_is_not_applied_to_some_names_only_or_to_a_span_of_years():
    with pytest.raises(InputError, match="'2020-07-13' in 'a_2020-07-13' is no date"):
        places(["a_2020-06-01", "a_2020-07-13"], "%Y-%d-%m")
    assert places(["pr_01_1981-2010"], "%m_%Y")[0].when is None


def test_a_trend_has_the_slope_of_its_real_dates_with_masks_from_a_folder(tmp_path):
    days = [*DAYS, datetime(2021, 2, 2)]
    for day in days:
        is_cloud = day == days[1]
        write(tmp_path / f"scenes/ndvi_{day:%Y_%j}.tif", 99 if is_cloud else (day - days[0]).days / 365.25)
        write(tmp_path / f"clouds/cloud_{day:%Y_%j}.tif", is_cloud)
    assert offered(headrace.run("trend", tmp_path / "scenes", tmp_path / "a").card["warnings"][0]) == [
        "%Y_%j"
    ]
    folders, source = [tmp_path / "scenes", tmp_path / "clouds"], {"date_format": "%Y_%j"}
    with pytest.raises(InputError, match="clouds, give it as a further input"):
        headrace.run("trend", folders[0], tmp_path / "b", params={"mask": folders[1]}, source=source)
    params = {"variable": "ndvi", "mask": "cloud"}
    result = headrace.run("trend", folders, tmp_path / "b", params=params, source=source)
    np.testing.assert_allclose(result.dataset()["slope"], 1, rtol=1e-5)
    assert not offered(" ".join(result.card["warnings"]))


@pytest.mark.parametrize(
    ("periods", "date_format"), [(["1980", "1981"], "%m_%Y"), (["1981-2010"], "%m_1981-2010")]
)
def test_chelsas_months_give_bioclim(tmp_path, periods, date_format):
    for period in periods:
        for month in MONTHS:
            for name, value in (("pr", 10 * month), ("tasmin", month), ("tasmax", month + 8)):
                write(tmp_path / f"files/CHELSA_{name}_{month:02}_{period}_V.2.1.tif", value)
    maps = headrace.run(
        "bioclim", tmp_path / "files", tmp_path / "out", source={"date_format": date_format}
    ).dataset()
    np.testing.assert_allclose(maps["bio"][[0, 4, 11, 12], 0, 0], [10.5, 20, 780, 120], rtol=1e-6)


def test_numbers_that_count_tiles_stay_tiles(tmp_path):
    for year in (2019, 2020):
        for tile in (1, 2):
            write(tmp_path / f"files/ndvi_{tile}_{year}.tif", year, west=15 + 0.3 * tile)
    for number, options in enumerate([{}, {"date_format": "%Y"}]):
        summary = import_raster(tmp_path / "files", tmp_path / f"{number}.zarr", align="nearest", **options)
        assert summary["variables"] == {"ndvi": {"time": 2, "y": 2, "x": 6}}
        assert bool(summary["warnings"]) == (not options)


@pytest.mark.parametrize("has_time", [False, True])
def test_netcdf_files_take_dates_from_their_names_only_if_they_have_none(tmp_path, monkeypatch, has_time):
    monkeypatch.chdir(tmp_path)
    for day in DAYS:
        data = xr.Dataset({"sst": (("lat", "lon"), np.ones((2, 3)))}, {"lat": [1.0, 2], "lon": [1.0, 2, 3]})
        (data.expand_dims(time=[day]) if has_time else data).to_netcdf(f"sst_{day:%d_%m_%Y}.nc")
    warnings = " ".join(import_raster("*.nc", "plain.zarr")["warnings"])
    assert offered(warnings) == ([] if has_time else ["%d_%m_%Y"])
    manual.run_script("headrace import raster *.nc --out dated.zarr --date-format %d_%m_%Y")
    np.testing.assert_array_equal(xr.open_zarr("dated.zarr").time, np.array(DAYS, "M8[ns]"))


@pytest.mark.parametrize(
    ("date_format", "message"),
    [
        ("%m_%d_%Y", "'15_06_2018' in 'ndvi_15_06_2018' is no date"),
        ("%d-%m-%Y", "names such as 'ndvi_01_08_2019.tif' hold no date"),
        ("DD_MM_YYYY", "spell the date with %Y"),
        ("%d_%m_%", "spell the date with %Y"),
        ("%d_%M_%Y", "The month is %m"),
        ("%m_%b_%Y", "each part once"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(tmp_path, date_format, message):
    for day in DAYS:
        write(tmp_path / f"files/ndvi_{day:%d_%m_%Y}.tif", 1)
    with pytest.raises(InputError, match=message):
        headrace.run("stats", tmp_path / "files", tmp_path / "out", source={"date_format": date_format})


@pytest.mark.parametrize(("name", "date_format"), [("%Y/%m/%d/ndvi", "%Y/%m/%d"), ("ndvi_%d%b%y", "%d%b%y")])
def test_dates_that_are_not_found_get_an_error_whose_option_reads_them(tmp_path, name, date_format):
    for day in DAYS:
        write(tmp_path / f"scenes/{day:{name}}.tif", (day - DAYS[0]).days / 365.25)
    with pytest.raises(InputError, match="date_format"):
        headrace.run("trend", tmp_path / "scenes", tmp_path / "out")
    result = headrace.run("trend", tmp_path / "scenes", tmp_path / "out", source={"date_format": date_format})
    np.testing.assert_allclose(result.dataset()["slope"], 1, rtol=1e-5)
