"""Inputs whose coordinates disagree, and grids that are not plain."""

import numpy as np
import pytest
import xarray as xr

from headrace.errors import InputError
from headrace.sources.opening import open_source
from headrace.workloads.ecology.composite import Composite
from headrace.workloads.ecology.focal import Focal
from headrace.workloads.ecology.places.areas import warn_if_not_weighted_by_area
from support.rasters import after, close, cube, noise

pyproj = pytest.importorskip("pyproj")
UTM = pyproj.CRS.from_epsg(32633)
VALUES = cube(noise((5, 7, 4)), after([40, 0, 10, 70, 35])).assign_coords(y=50 - np.arange(7) / 10)
CLOUD = (VALUES > 0.3).astype("u1").rename(v="cloud")


@pytest.fixture
def write_groups(tmp_path):
    def write_groups(**datasets):
        for group, dataset in datasets.items():
            dataset.chunk(y=3).to_zarr(tmp_path / "in.zarr", group=group, consolidated=False)
        return tmp_path / "in.zarr"

    return write_groups


def with_mapping(dataset, **attrs):
    mapped = {name: array.assign_attrs(grid_mapping="crs") for name, array in dataset.items()}
    return dataset.assign(mapped).assign_coords(crs=((), 0, attrs))


def test_a_mask_in_another_order_is_matched_by_its_coordinates(maps, write_groups):
    cloud = CLOUD.isel(y=slice(None, None, -1), time=[4, 2, 0, 1, 3])
    cloud = cloud.assign_coords(y=cloud.y.astype("f4"))
    cloud.time.encoding = {"units": "hours since 1990-01-01"}
    store = write_groups(a=VALUES, b=cloud)
    found = maps("composite", store, {"batch_size": "1B"}, variable="a/v", mask="b/cloud", period="month")
    close(found["mean"], VALUES.v.where(CLOUD.cloud == 0).sortby("time").resample(time="MS").mean())


def test_bands_with_flipped_rows_give_the_ndvi_of_each_place(maps, write_groups):
    red, nir = VALUES + 5, VALUES * 2 + 9
    store = write_groups(a=red, b=nir.isel(y=slice(None, None, -1)))
    close(maps("ndvi", store, {"batch_size": "1B"}, red="a/v", nir="b/v").ndvi, ((nir - red) / (nir + red)).v)


@pytest.mark.parametrize(
    ("values", "cloud", "cause"),
    [
        (VALUES, CLOUD.assign_coords(time=CLOUD.time + np.timedelta64(365, "D")), "'time' coordinates"),
        (VALUES, CLOUD.isel(time=[0]), "take the date out of its file's name"),
        (VALUES, CLOUD.isel(time=[0, 1]), "the same dates"),
        (VALUES, CLOUD.assign_coords(y=CLOUD.y + 0.05), "'y' coordinates differ.*align"),
        (
            VALUES.assign_coords(lon=(("y", "x"), noise((7, 4)))),
            CLOUD.assign_coords(lon=(("y", "x"), noise((7, 4)) + 1)),
            "coordinates differ",
        ),
        (with_mapping(VALUES, crs_wkt=UTM.to_wkt()), with_mapping(CLOUD, spatial_ref="EPSG:32634"), "CRSs"),
        (
            with_mapping(VALUES, GeoTransform="0 30 0 0 0 -30"),
            with_mapping(CLOUD, GeoTransform="900 30 0 0 0 -30"),
            "GeoTransform",
        ),
    ],
)
def test_inputs_from_other_places_or_dates_are_refused(write_groups, values, cloud, cause):
    with pytest.raises(InputError, match=cause):
        Composite(variable="a/v", mask="b/cloud").plan(open_source(write_groups(a=values, b=cloud)))


def test_one_crs_in_two_spellings_is_one_grid(write_groups):
    values, cloud = (
        with_mapping(VALUES, crs_wkt=UTM.to_wkt()),
        with_mapping(CLOUD, crs_wkt=UTM.to_wkt("WKT1_GDAL")),
    )
    plan = Composite(variable="a/v", mask="b/cloud").plan(open_source(write_groups(a=values, b=cloud)))
    assert plan.inputs["mask"].select == {}


def test_a_focal_window_does_not_lie_along_time(write):
    dataset = VALUES.rename(y="nj", x="ni")
    for dims, revision in [(("nj", "ni", "time"), 2), (("time", "nj", "ni"), 1)]:
        plan = Focal().plan(open_source(write(dataset.transpose(*dims))))
        assert (plan.attrs["window_dims"], plan.revision) == (["nj", "ni"], revision)


PLAIN = xr.Dataset({"v": (("y", "x"), np.ones((3, 2)))})
LATITUDES = np.array([0.0, 30, 60])
CURVED = PLAIN.assign_coords(lat=(("y", "x"), np.column_stack([LATITUDES] * 2)))


@pytest.mark.parametrize(
    ("dataset", "warns"),
    [
        (PLAIN.rename(y="lat").assign_coords(lat=LATITUDES), True),
        (PLAIN.assign_coords(y=("y", LATITUDES, {"units": "degrees_north"})), True),
        (with_mapping(PLAIN.assign_coords(y=LATITUDES), crs_wkt=pyproj.CRS(4326).to_wkt()), True),
        (CURVED, True),
        (with_mapping(CURVED, crs_wkt=UTM.to_wkt()), False),
        (PLAIN.assign_coords(y=LATITUDES), False),
        (PLAIN.rename(y="lat").assign_coords(lat=50 + LATITUDES / 1000), False),
        (PLAIN.rename(y="station").assign_coords(lat=("station", LATITUDES)), False),
    ],
)
def test_only_cells_of_unequal_area_give_a_warning(write, dataset, warns):
    source = open_source(write(dataset))
    warn_if_not_weighted_by_area(source, source.variable("v"))
    assert len(source.warnings) == warns


def test_stats_says_that_its_mean_is_not_weighted_by_area(run, write):
    _, result = run("stats", write(CURVED))
    assert "not weighted by area" in result.card["warnings"][0]
