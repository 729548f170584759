"""The options `bbox`, `dates` and `variables` on Zarr stores, held to xarray."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import headrace
from headrace.errors import InputError
from headrace.sources.opening import open_source
from support.aligning import as_dataarray
from support.commands import python
from support.quick_runs import quick_runs  # noqa: F401
from support.updates import assert_as_fresh, redone

pyproj = pytest.importorskip("pyproj")

LATITUDES, LONGITUDES = np.arange(-85.0, 90, 10), np.arange(5.0, 360, 10)


def write_globe(path, lat=LATITUDES, lon=LONGITUDES, months=24, **options):
    values = np.random.default_rng(0).random((months, len(lat), len(lon)), "f4")
    time = pd.date_range("2018-01-01", periods=months, freq="MS")
    dataset = xr.Dataset(
        {"tas": (("time", "lat", "lon"), values), "pr": (("time", "lat", "lon"), 2 * values)},
        {"time": time, "lat": lat, "lon": ("lon", lon, {"bounds": "lon_bnds"})},
    )
    dataset["lon_bnds"] = ("lon", "bnds"), lon[:, None] + [-5, 5]
    encoding = {name: {"chunks": (4, 5, 6)} for name in ("tas", "pr")}
    dataset.to_zarr(path, encoding=encoding, consolidated=False, **options)
    return dataset


@pytest.fixture(scope="module")
def globe(tmp_path_factory):
    """A store that tests only read, and its dataset. Each is written once."""

    @functools.cache
    def globe(first_longitude, falls):
        lon = np.arange(first_longitude, first_longitude + 360 + (first_longitude == 0), 10.0)
        path = tmp_path_factory.mktemp("globe") / "a.zarr"
        return path, write_globe(path, LATITUDES[6:13][:: -1 if falls else 1], lon, months=2)

    return globe


@pytest.fixture(scope="module")
def region(tmp_path_factory):
    path = tmp_path_factory.mktemp("region") / "a.zarr"
    write_globe(path, LATITUDES[12:15], LONGITUDES[:3], months=2)
    return path


@pytest.mark.parametrize("falls", [False, True])
@pytest.mark.parametrize(
    ("first", "west", "east", "expected"),
    [
        (5, 20, 50, [25, 35, 45]),
        (5, -80, -61, [285, 295]),
        (5, -12, 9, [-15, -5, 5]),
        (5, 170, -170, [175, 185]),
        (-175, 170, -161, [175, 185, 195]),
        (-175, 350, 360, [-5]),
        (-175, 12, 12, [15]),
        (-175, -180, 180, range(-175, 180, 10)),
        (0, -6, 6, [-10, 0, 10]),
    ],
)
def test_a_box_keeps_the_cells_that_it_touches_however_the_axes_run(
    globe, falls, first, west, east, expected
):
    store, dataset = globe(first, falls)
    found = as_dataarray(store, "tas", bbox=[west, -10, east, 21])
    assert list(found.lon) == list(expected)
    assert sorted(found.lat) == [-5, 5, 15, 25]
    stored = (np.array(expected) - first) % 360 + first
    np.testing.assert_array_equal(found, dataset.tas.sel(lat=found.lat, lon=stored))


@pytest.mark.parametrize("zarr_format", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_every_command_sees_the_same_part_as_xarray(tmp_path, device, zarr_format):
    store = tmp_path / "a.zarr"
    dataset = write_globe(store, LATITUDES[4:15], months=8, zarr_format=zarr_format)
    source = {"bbox": "-42,-33,71,48", "dates": "2018-04/2018-06-15", "variables": "tas"}
    expected = dataset.assign_coords(lon=(dataset.lon + 180) % 360 - 180).sortby("lon")
    expected = expected.sel(lon=slice(-45, 75), lat=slice(-35, 45), time=slice("2018-04", "2018-06"))
    expected[["tas"]].drop_encoding().to_zarr(tmp_path / "cut.zarr", consolidated=False)
    for name in ("focal", "composite"):
        job = {"params": {"statistics": "mean"}, "device": device}
        found = headrace.run(name, store, tmp_path / name, source=source, **job).dataset()
        cut = headrace.run(name, tmp_path / "cut.zarr", tmp_path / f"cut {name}", **job).dataset()
        xr.testing.assert_equal(found, cut)
    assert headrace.verify(tmp_path / "focal").ok
    values = np.empty(expected.tas.shape, "f4")
    for batch in headrace.batches(store, source=source, batch_size=4, device="cpu"):
        values[batch.region] = batch.data
    np.testing.assert_array_equal(values, expected.tas)
    headrace.rechunk(store, tmp_path / "copy.zarr", source=source)
    copy = xr.open_zarr(tmp_path / "copy.zarr")
    xr.testing.assert_equal(copy.tas, expected.tas)
    np.testing.assert_array_equal(copy.lon_bnds.mean("bnds"), expected.lon)
    assert "pr" not in copy


def test_only_the_chunks_that_are_touched_are_read(tmp_path):
    dataset = write_globe(tmp_path / "a.zarr", LATITUDES[:12], months=13)
    touched = {f"{t}/1/{x}" for t in (1, 2) for x in (0, 5)}
    folder = tmp_path / "a.zarr/tas/c"
    for path in folder.glob("*/*/*"):
        if str(path.relative_to(folder)) not in touched:
            path.write_bytes(b"damaged")
    source = {"bbox": [-20, -30, 30, 0], "dates": "2018-06/2018-10", "variables": ["tas"]}
    result = headrace.run("composite", tmp_path / "a.zarr", tmp_path / "out", source=source)
    expected = dataset.tas[5:10, 6:9, [34, 35, 0, 1, 2]].median("time")
    np.testing.assert_array_equal(result.dataset()["median"].squeeze(), expected)


@pytest.mark.slow
def test_a_staged_copy_holds_only_the_part(tmp_path):
    values = np.random.default_rng(0).random((40, 300, 300), "f4")
    axes = {
        "time": pd.date_range("2020-01-01", periods=40),
        "lat": np.arange(300) / 10,
        "lon": np.arange(300) / 10,
    }
    xr.Dataset({"v": (tuple(axes), values)}, axes).to_zarr(
        tmp_path / "a.zarr", encoding={"v": {"chunks": (1, 300, 300)}}, consolidated=False
    )
    (tmp_path / "a.zarr/v/c/0/0/0").write_bytes(b"damaged")
    job = {"source": {"dates": "2020-01-02/", "bbox": "1,2,29,28"}, "host_memory": "12MiB", "device": "cpu"}
    result = headrace.run("composite", tmp_path / "a.zarr", tmp_path / "out", **job)
    assert len(result.card["passes"]) == 2
    np.testing.assert_array_equal(
        result.dataset()["median"].squeeze(), np.median(values[1:, 20:281, 10:291], 0)
    )


@pytest.mark.parametrize(
    ("crs", "corner", "pixel", "box"),
    [
        ("EPSG:32633", (400_000, 5_100_000), 2000, (14.2, 45.1, 15.3, 45.6)),
        ("EPSG:32633", (400_000, 5_100_000), 2000, (-170, -80, 14.5, 45.5)),
        ("EPSG:32660", (700_000, 5_100_000), 2000, (179.9, 45, -179.5, 45.5)),
        ("EPSG:3413", (-2e6, 2e6), 40_000, (-180, 80, 180, 90)),
        ("EPSG:3413", (-2e6, 2e6), 40_000, (-60, 60, 20, 78)),
    ],
)
def test_on_a_projected_map_a_box_keeps_the_smallest_rectangle_round_it(tmp_path, crs, corner, pixel, box):
    x, y = (
        start + sign * pixel * (np.arange(100) + 0.5) for start, sign in zip(corner, (1, -1), strict=True)
    )
    mapping = {
        "crs_wkt": pyproj.CRS(crs).to_wkt(),
        "GeoTransform": f"{corner[0]} {pixel} 0 {corner[1]} 0 {-pixel}",
    }
    dataset = xr.Dataset(
        {"v": (("y", "x"), np.ones((100, 100)), {"grid_mapping": "crs"})},
        {"x": x, "y": y, "crs": ((), 0, mapping)},
    )
    dataset.to_zarr(tmp_path / "a.zarr", consolidated=False)
    found = as_dataarray(tmp_path / "a.zarr", bbox=box)
    lon, lat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(*np.meshgrid(x, y))
    rows, columns = np.nonzero(
        ((lon - box[0]) % 360 <= ((box[2] - box[0]) % 360 or 360)) & (lat >= box[1]) & (lat <= box[3])
    )
    for kept, inside in ((found.x.values, x[columns]), (found.y.values, y[rows])):
        assert 0 <= inside.min() - kept.min() <= 2 * pixel
        assert 0 <= kept.max() - inside.max() <= 2 * pixel
    left, _, _, top, _, _ = map(float, found.crs.attrs["GeoTransform"].split())
    assert (left, top) == (found.x[0] - pixel / 2, found.y[0] + pixel / 2)
    if box[0] == 14.2:
        with pytest.raises(InputError, match="touches both ends"):
            open_source(tmp_path / "a.zarr", {"bbox": (box[2], box[1], box[0], box[3])})


@pytest.mark.parametrize("dims", [("j", "i"), ("y", "x")])
def test_a_curved_grid_is_cut_by_its_latitudes_and_longitudes_and_never_by_its_cells_numbers(tmp_path, dims):
    rows, columns = np.indices((20, 30))
    places = {"lat": (dims, 40 + rows + columns / 10), "lon": (dims, 350.0 + columns)}
    places |= {dims[0]: rows[:, 0], dims[1]: columns[0], "crs": ((), 0, {"crs_wkt": "EPSG:4326"})}
    dataset = xr.Dataset({"v": (dims, 100.0 * rows + columns, {"grid_mapping": "crs"})}, places)
    dataset.to_zarr(tmp_path / "a.zarr", consolidated=False)
    found = as_dataarray(tmp_path / "a.zarr", bbox="-5,45,5,50")
    assert (found[0, 0], found[-1, -1], found.lat.shape) == (405, 915, found.shape)
    with pytest.raises(InputError, match=r"is not a map|only 2-D latitudes"):
        headrace.export(tmp_path / "a.zarr", tmp_path / "a.tif")


def test_a_box_finds_the_axes_under_each_name_that_zonal_knows(tmp_path):
    dataset = xr.Dataset({"v": (("lats", "long"), [[1, 2], [3, 4]])}, {"lats": [50.0, 49], "long": [6.0, 7]})
    dataset.to_zarr(tmp_path / "a.zarr", consolidated=False)
    assert as_dataarray(tmp_path / "a.zarr", bbox="6.9,49.9,7.1,50.1").values.tolist() == [[2]]


def test_a_step_with_bounds_goes_by_their_middle_in_any_calendar(tmp_path):
    attrs = {"units": "days since 2000-01-01", "calendar": "360_day", "bounds": "time_bnds"}
    ends = 30 * np.arange(1, 13)
    bounds = ("time", "bnds"), np.column_stack([ends - 30, ends])
    dataset = xr.Dataset(
        {"v": ("time", np.arange(1, 13)), "time_bnds": bounds}, {"time": ("time", ends, attrs)}
    )
    dataset.to_zarr(tmp_path / "a.zarr", consolidated=False)
    for dates, months in {"2000-02/2000-02-30": [2], "/2000-02": [1, 2], "2000-11-16/": [11, 12]}.items():
        assert list(as_dataarray(tmp_path / "a.zarr", "v", dates=dates)) == months


def test_a_store_that_a_workload_opens_is_cut_too(tmp_path):
    dataset = write_globe(tmp_path / "a.zarr", LATITUDES[:10], months=14)
    dataset[["pr"]].isel(lat=slice(None, None, -1)).to_zarr(tmp_path / "b.zarr", consolidated=False)
    source = open_source(tmp_path / "a.zarr", {"bbox": "-20,-30,30,0", "dates": 2019})
    for other, name in [
        (source.open(str(tmp_path / "b.zarr")), "pr"),
        (source.open(str(tmp_path / "b.zarr/pr")), None),
    ]:
        variable = other.variable(name)
        np.testing.assert_array_equal(source.read(variable), dataset.pr[12:, 8:5:-1, [34, 35, 0, 1, 2]])
        assert list(source.coordinates(variable)["lon"].values) == [-15, -5, 5, 15, 25]


def test_the_options_belong_to_the_job_and_an_update_keeps_what_is_unchanged(tmp_path):
    store, out = tmp_path / "a.zarr", tmp_path / "out"
    dataset = write_globe(store, LATITUDES[8:11], months=16)
    job = {"params": {"red": "tas", "nir": "pr"}, "source": {"bbox": "-42,-33,31,8", "dates": "2018-05/"}}
    headrace.run("ndvi", store, out, part_size="1B", **job)
    with pytest.raises(headrace.errors.HeadraceError, match="source option dates"):
        headrace.run("ndvi", store, out, update=True, **job | {"source": job["source"] | {"dates": 2018}})
    later = dataset[["tas", "pr"]].isel(time=[0]).assign_coords(time=pd.to_datetime(["2020-01-01"]))
    later.drop_vars(["lat", "lon"]).to_zarr(store, append_dim="time", consolidated=False)
    result = headrace.run("ndvi", store, out, part_size="1B", update=True, **job)
    assert_as_fresh(result, "ndvi", store, **job)
    assert redone(result) < 0.5


@pytest.mark.slow
def test_the_command_line_takes_them(tmp_path):
    write_globe(tmp_path / "a.zarr")
    flags = ["-s", "bbox=-20,-30,30,0", "-s", "dates=2019", "-s", "variables=tas"]
    shown = json.loads(python("-m", "headrace", "inspect", tmp_path / "a.zarr", *flags, "--json").stdout)
    shapes = {array["name"]: array["shape"] for array in shown["arrays"]}
    assert shapes == {"tas": [12, 3, 5], "time": [12], "lat": [3], "lon": [5], "lon_bnds": [5, 2]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bbox": "1,2,3"}, "four numbers"),
        ({"bbox": [5e5, 4e6, 6e5, 5e6]}, "degrees of longitude and latitude"),
        ({"bbox": "10,100,20,110"}, "latitude lies beyond 90"),
        ({"bbox": "10,50,20,40"}, "south lies north"),
        ({"bbox": "nan,1,2,3"}, "degrees"),
        ({"bbox": "40,10,50,20"}, "misses .* covers 0,30,30,60. Longitude and latitude seem to be swapped"),
        ({"bbox": "25,40,5,50"}, "touches both ends"),
        ({"dates": "2019/2018"}, "first date lies after the last"),
        ({"dates": "01/04/2018"}, "is no date"),
        ({"dates": "2018-13"}, "is no date"),
        ({"dates": "2030/"}, "run from 2018-01-01 to 2018-02-01"),
        ({"variables": "tass"}, "no array 'tass'"),
        ({"variables": "lon_bnds", "dates": 2018}, "no coordinate with dates"),
        ({"variables": "lon_bnds", "bbox": "1,40,2,50"}, "no coordinates of longitude and latitude"),
        ({"align": "nearest"}, "takes no source option 'align'"),
    ],
)
def test_a_refusal_names_its_cause(region, options, words):
    with pytest.raises(InputError, match=words):
        open_source(region, options)
