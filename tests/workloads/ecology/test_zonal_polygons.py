import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace.errors import InputError
from headrace.formats.places.map_grid import MapAxis, MapGrid
from headrace.formats.places.polygons import Zones, rings_on
from headrace.workloads.ecology.places import outlines
from support import reference_data
from support.places import LEFT, STEP, TOP, UTM, on_globe, on_utm, write_features
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import close, noise, write_raster

shapely, pyproj = pytest.importorskip("shapely"), pytest.importorskip("pyproj")
pytest.importorskip("pyogrio")

STATISTICS = ["count", "sum", "mean", "std", "min", "max"]
SQUARE = shapely.box(LEFT + 10, TOP - 30, LEFT + 30, TOP - 10)
BOW_TIE = shapely.Polygon([(LEFT, TOP), (LEFT + 20, TOP - 20), (LEFT + 20, TOP), (LEFT, TOP - 20)])


def projected(shape, crs, from_crs=UTM):
    project = pyproj.Transformer.from_crs(from_crs, crs, always_xy=True).transform
    return shapely.transform(shape, project, interleaved=False)


@pytest.fixture
def table(run):
    def table(store, zones, settings=None, **params):
        result = run("zonal", store, settings, zones=zones, **params)[1]
        frame = result.table().to_pandas()
        frame.attrs["warnings"] = " ".join(result.card["warnings"])
        return frame

    return table


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "in.zarr"
    on_utm(v=np.arange(16.0).reshape(4, 4)).to_zarr(
        path, encoding={"v": {"chunks": (2, 2)}}, consolidated=False
    )
    return path


CORNERS = st.tuples(
    *[st.integers(-4, 28).map(lambda n: n / 4) | st.floats(-1, 7).map(lambda x: round(x, 5))] * 2
)


@settings(max_examples=60)
@given(st.lists(CORNERS, min_size=3, max_size=9), st.booleans(), st.integers(0, 3), st.integers(0, 3))
def test_shares_are_the_areas_that_geos_finds_on_even_and_uneven_grids(corners, is_even, top, left):
    shape = shapely.make_valid(shapely.Polygon(corners), method="structure", keep_collapsed=False)
    ys, xs = (np.arange(6.0, -1, -1), np.arange(7.0)) if is_even else ([0, 1, 3, 3.5, 6], [6, 5.5, 3, 2, 0])
    ys, xs = np.array(ys, float), np.array(xs, float)
    grid = MapGrid("v", MapAxis("y", ys), MapAxis("x", xs), None)
    found = outlines.make_outlines(rings_on(Zones("", [0], np.array([shape]), None), grid, str), 1, grid)
    rows, columns = (side[start:] for side, start in zip(found.extent, (top, left), strict=True))
    region = slice(top, top + len(rows)), slice(left, left + len(columns))
    shares = np.zeros(len(rows) * len(columns))
    for spans, own in found.spans(found.zones_in(*region), *region) if shares.size else ():
        for (_, first, length), share in zip(spans, own, strict=True):
            shares[first : first + length] += share
    cells = shapely.box(xs[:-1], ys[:-1, None], xs[1:], ys[1:, None])
    expected = shapely.area(shapely.intersection(cells, shape)) / shapely.area(cells)
    assert expected[np.ix_(*found.extent)].sum() == pytest.approx(expected.sum())
    expected = expected[np.ix_(rows, columns)].ravel()
    close(shares, expected, 0, 1e-8)
    assert not shares[expected == 0].any()


def test_overlapping_polygons_with_holes_and_parts_give_what_exactextract_gives(table, tmp_path, monkeypatch):
    exactextract = pytest.importorskip("exactextract")
    monkeypatch.setattr(outlines, "GROUP_SPANS", 50)
    random = np.random.default_rng(0)
    centres = shapely.points(np.array([LEFT, TOP]) + random.uniform(-5, 70, (30, 2)) * [STEP, -STEP])
    discs = shapely.buffer(centres, random.uniform(2, 200, 30), quad_segs=3)
    shapes = [
        *discs,
        *shapely.symmetric_difference(discs[:10], shapely.buffer(centres[:10], 20)),
        discs[0] | discs[1],
    ]
    raster = write_raster(
        tmp_path / "v.tif", noise((64, 64), 0.1), nodata=np.nan, tiled=True, blockxsize=16, blockysize=16
    )
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {}} for shape in shapes
    ]
    names = [name.replace("std", "stdev") for name in STATISTICS]
    expected = [each["properties"] for each in exactextract.exact_extract(str(raster), features, names)]
    expected = pd.DataFrame(expected, dtype=float)[names]
    expected.loc[expected["count"] == 0, "sum"] = np.nan
    zones = write_features(
        tmp_path / "zones.gpkg", list(projected(np.array(shapes), "EPSG:3035")), "EPSG:3035"
    )
    found = table(raster, zones, {"batch_size": 1})
    assert found.zone.tolist() == list(range(len(shapes)))
    close(
        found[STATISTICS], expected, 1e-4, 1e-3
    )  # Projecting there and back moves a vertex by a fraction of a mm.
    close(table(raster, write_features(tmp_path / "zones.shp", shapes))[STATISTICS], expected, 1e-6, 1e-6)


def test_a_polygon_on_pixel_edges_touches_no_neighbour_and_a_tiny_one_counts(table, write, tmp_path):
    store = write(on_utm("EPSG:4326", 0.1, 5.7, 50.3, v=np.arange(16.0).reshape(4, 4)))
    shapes = [shapely.box(5.8, 50.0, 6.0, 50.2), shapely.box(5.75, 50.25, 5.7500001, 50.2500001)]
    found = table(store, write_features(tmp_path / "zones.geojson", shapes, "EPSG:4326"))
    assert found[["min", "max"]].values.tolist() == [[5, 10], [0, 0]]
    close(found["count"], [4, 1e-12], 1e-5, 0)


def test_an_infinity_gives_what_it_gives_in_numpy_and_packed_values_are_scaled(table, write, tmp_path):
    zones, values = write_features(tmp_path / "zones.gpkg", [SQUARE]), np.ones((2, 4, 4))
    values[0, 1, 1], values[1, 1, 1], values[1, 2, 2] = np.inf, np.nan, 4
    dataset = on_utm(v=values)
    dataset["v"].attrs |= {"scale_factor": -2.0, "add_offset": 1.0}
    expected = [[4, -np.inf, -np.inf, np.nan, -np.inf, -1], [3, -9, -3, 8**0.5, -7, -1]]
    for chunk in (2, 4):
        close(table(write(dataset, x=chunk), zones, {"batch_size": 1})[STATISTICS], expected)


def test_ids_are_sorted_joined_and_kept_without_pixels(table, small, tmp_path):
    far, beside = shapely.box(0, 0, 1, 1), shapely.box(LEFT + 20, TOP - 30, LEFT + 40, TOP - 10)
    shapes, names = [SQUARE, far, None, beside], ["Öst", "far", "none", "Öst"]
    found = table(small, write_features(tmp_path / "zones.gpkg", shapes, name=names), zone_id="name")
    assert found[["zone", "count"]].values.tolist() == [["far", 0], ["none", 0], ["Öst", 6]]
    close(found["mean"], [np.nan, np.nan, 8])
    assert "count as one zone" in found.attrs["warnings"]
    assert "no polygon" in found.attrs["warnings"]
    nowhere = table(small, write_features(tmp_path / "far.gpkg", [far]), zone_id="fid")
    assert nowhere[["zone", "count"]].values.tolist() == [[1, 0]]
    assert "They span x 0 to 1" in nowhere.attrs["warnings"]


@pytest.mark.parametrize("first_longitude", [0, -180])
def test_polygons_cross_either_seam_of_a_global_map(table, write, tmp_path, first_longitude):
    dataset = on_globe(np.zeros((18, 36)), first_longitude)
    dataset["v"] += (dataset.lon + 180) % 360 - 180
    shapes = [shapely.box(-25, 0, 10, 10), shapely.box(170, 0, 200, 10), shapely.box(-180, -90, 180, 90)]
    store = write(dataset, lon=10)
    found = table(store, write_features(tmp_path / "a.gpkg", shapes, "EPSG:4326"))
    close(found[["count", "min", "max"]], [[3.5, -25, 5], [3, -175, 175], [648, -175, 175]])
    assert "beyond the edge" not in found.attrs["warnings"]
    pacific = projected(shapely.box(171, 1, 199, 9), "EPSG:3832", "EPSG:4326")
    close(table(store, write_features(tmp_path / "b.gpkg", [pacific], "EPSG:3832"))["count"], [2.8 * 0.8])


def test_a_continent_covers_a_utm_map_and_the_far_side_of_the_earth_does_not(table, small, tmp_path):
    shapes = [shapely.box(-180, -90, 180, 90), shapely.box(-170, -60, -160, 60), shapely.box(100, -5, 110, 5)]
    assert table(small, write_features(tmp_path / "a.gpkg", shapes, "EPSG:4326"))["count"].tolist() == [
        16,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("crs", "step", "side"),
    [
        ("ESRI:54009", 1e6, 37),
        ("EPSG:3413", 1e5, 60),
        ("+proj=ob_tran +o_proj=longlat +o_lat_p=39 +lon_0=18", 1, 60),
    ],
)
def test_polygons_land_on_global_polar_and_rotated_maps(table, write, tmp_path, crs, step, side):
    corner = step * side / 2
    store = write(on_utm(pyproj.CRS(crs).to_wkt(), step, -corner, corner, v=np.ones((side, side))))
    north = shapely.box(10, 70, 20, 75)
    for name, own in (("a.gpkg", "EPSG:4326"), ("b.gpkg", "EPSG:3857")):
        found = table(store, write_features(tmp_path / name, [projected(north, own, "EPSG:4326")], own))
        close(found["count"], [projected(north, crs, "EPSG:4326").area / step**2])


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_by_area_the_mean_sine_of_the_latitude_north_of_the_equator_is_the_integrals(table, write, crs):
    step = 0.1 if crs == "EPSG:4326" else 14_000
    dataset = on_utm(crs, step, 0, 600 * step, v=np.zeros((600, 3)), zones=np.zeros((600, 3), int))
    to_degrees = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform
    dataset["v"].values += np.sin(np.deg2rad(to_degrees(0 * dataset.y.values, dataset.y.values)[1]))[:, None]
    top = np.sin(np.deg2rad(to_degrees(0, 600 * step)[1]))
    found = table(write(dataset.transpose("x", "y"), y=250), "zones", {"batch_size": 1}, weights="area")
    close(found[["count", "mean", "std"]], [[1800, top / 2, top / 12**0.5]], 1e-4)
    assert "area" not in found.attrs["warnings"]


@pytest.mark.parametrize(
    ("name", "shapes", "crs", "params", "message"),
    [
        (
            "a.gpkg",
            [SQUARE, BOW_TIE],
            UTM,
            {},
            r"Zone 1 .* invalid polygon: Self-intersection\[500010.*repair=true",
        ),
        ("a.shp", [SQUARE], None, {}, "has no CRS. Copy its .prj"),
        ("a.gpkg", [SQUARE], None, {}, "has no CRS. Name"),
        ("a.geojson", [SQUARE], None, {}, "not degrees.*-p crs="),
        ("a.gpkg", [shapely.box(45.1, 14.9, 45.2, 15.1)], "EPSG:4326", {}, "with x and y swapped"),
        ("a.gpkg", [shapely.box(30, 120, 31, 121)], "EPSG:4326", {}, "seem to be swapped"),
        ("a.gpkg", [SQUARE.centroid], UTM, {}, "is a Point, which has no area"),
        ("a.gpkg", [SQUARE], UTM, {"zone_id": "nmae"}, "no column 'nmae'. Did you mean 'name'"),
        ("a.gpkg", [SQUARE], UTM, {"zone_id": "name"}, "is empty for 1 features"),
        ("a.gpkg", [SQUARE], UTM, {"layer": "b"}, "no layer 'b'"),
        ("a.gpkg", [SQUARE], UTM, {"crs": "utm"}, "cannot be read"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(small, tmp_path, name, shapes, crs, params, message):
    zones = write_features(tmp_path / name, shapes, crs, name=[""] * len(shapes))
    with pytest.raises(InputError, match=message):
        headrace.run("zonal", small, tmp_path / "out", params={"zones": zones, **params}, device="cpu")


def test_each_remedy_that_a_message_offers_works(table, small, write, refusal, tmp_path):
    zones = write_features(tmp_path / "a.gpkg", [BOW_TIE], None, "ties")
    write_features(zones, [SQUARE], layer="squares")
    assert "2 layers. Name one" in refusal("zonal", small, zones=zones)
    assert table(small, zones, layer="ties", crs=32633, repair=True)["count"].tolist() == [2]
    assert "'v' has no CRS" in refusal(
        "zonal", write(on_utm(None, v=noise((4, 4)))), zones=zones, layer="squares"
    )
    zones.write_text("junk")
    assert "Cannot read" in refusal("zonal", small, zones=zones)
    assert "There is no file" in refusal("zonal", small, zones="absent.shp")


def test_a_zipped_folder_is_read_and_a_polygon_over_the_maps_edge_is_named(table, small, tmp_path):
    (tmp_path / "districts").mkdir()
    write_features(tmp_path / "districts/a.shp", [SQUARE, SQUARE.buffer(15), SQUARE.buffer(30)])
    found = table(small, shutil.make_archive(tmp_path / "a", "zip", tmp_path, "districts"))
    assert found["count"].tolist()[::2] == [4, 16]
    assert f"Zone 2 of {tmp_path / 'a.zip'} has a part beyond the edge" in found.attrs["warnings"]


def test_polygons_that_lie_only_at_sea_are_pointed_out(table, write, tmp_path):
    land = write(on_globe(np.where(np.arange(36) < 2, np.ones((18, 1)), np.nan)))
    found = table(land, write_features(tmp_path / "a.gpkg", [shapely.box(49, -6, 50, 7)], "EPSG:4326"))
    assert "not swapped" in found.attrs["warnings"]


def test_a_border_that_crosses_itself_by_a_hair_is_repaired_with_a_warning(table, small, tmp_path):
    corners = np.array([(0, 0), (20, 0), (20, -20.1), (20.1, -20), (0, -20)]) + np.array([LEFT, TOP])
    found = table(small, write_features(tmp_path / "a.gpkg", [shapely.Polygon(corners)]))
    close(found["count"], [4], 1e-4)
    assert "invalid polygon: Self-intersection" in found.attrs["warnings"]


def test_a_run_verifies_and_notices_a_change_in_a_shapefiles_columns(small, tmp_path):
    job = {
        "params": {"zones": str(write_features(tmp_path / "a.shp", [SQUARE], name=["x"])), "zone_id": "name"}
    }
    headrace.run("zonal", small, tmp_path / "out", **job, device="cpu")
    assert headrace.verify(tmp_path / "out").ok
    write_features(tmp_path / "a.shp", [SQUARE], name=["y"])
    with pytest.raises(InputError, match=r"a\.dbf"):
        headrace.run("zonal", small, tmp_path / "out", **job, device="cpu")
    write_features(tmp_path / "a.shp", [SQUARE.buffer(-5)], name=["y"])
    updated = headrace.run("zonal", small, tmp_path / "out", **job, device="cpu", update=True).table()
    assert (updated["zone"].to_pylist(), updated["count"].to_pylist()) == (["y"], [1])


def test_luxembourgs_cantons_have_exactextracts_elevations(table):
    folder = reference_data("rasters/polygons")
    expected = pd.read_csv(folder / "lux_elev.csv").sort_values("NAME_2")
    found = table(folder / "elev.tif", folder / "lux.shp", zone_id="NAME_2")
    assert found.zone.tolist() == expected.NAME_2.tolist()
    close(found[STATISTICS], expected[STATISTICS], 1e-7)
    by_area = table(folder / "elev.tif", folder / "lux.shp", zone_id="NAME_2", weights="area")
    close(by_area[["count", "sum", "mean"]], expected[["count", "sum", "area_mean"]], 1e-7)


def test_the_global_mean_temperature_is_nine_kelvin_higher_by_area(table, tmp_path):
    (file,) = reference_data("climate").glob("tas_Amon_CanESM2*")
    world = write_features(tmp_path / "world.gpkg", [shapely.box(-180, -90, 180, 90)], "EPSG:4326")
    plain, by_area = (table(file, world, weights=weights) for weights in ("none", "area"))
    assert (round(plain["mean"].mean(), 2), round(by_area["mean"].mean(), 2)) == (279.03, 288.13)
    assert len(plain) == xr.open_dataset(file, decode_times=False).sizes["time"]
    assert "-p weights=area" in plain.attrs["warnings"]


def test_new_yorks_districts_are_smaller_than_a_pixel_and_keep_their_areas(table):
    import pyogrio.raw
    import rasterio

    scene = min(reference_data("rasters/landsat_2018").rglob("*B5*"))
    zones = reference_data("rasters/polygons/nycd.gpkg")
    meta, _, shapes, _ = pyogrio.raw.read(zones)
    with rasterio.open(scene) as file:
        shapes, pixel_area = (
            projected(shapely.from_wkb(shapes), file.crs.to_wkt(), meta["crs"]),
            np.prod(file.res),
        )
        is_inside = shapely.within(shapely.envelope(shapes), shapely.box(*file.bounds))
    assert is_inside.sum() > 50
    close(table(scene, zones)["count"][is_inside], shapely.area(shapes[is_inside]) / pixel_area, 1e-3)
