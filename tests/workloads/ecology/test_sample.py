import gzip
import zipfile

import numpy as np
import pytest
import xarray as xr

import headrace
from headrace.errors import InputError
from headrace.formats.places.points import read_points
from support.places import LEFT, STEP, TOP, on_globe, on_utm, write_features
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import close, noise, write_raster

shapely, pyproj = pytest.importorskip("shapely"), pytest.importorskip("pyproj")
pytest.importorskip("pyogrio")

CLEAN = "site,lon,lat\nMühle,6.5,49.25\n007,-3.75,-12.5\n"
GBIF = (
    "gbifID\tsite\tdecimalLatitude\tdecimalLongitude\tnote\n"
    '1\tMühle\t49.25\t6.5\t"near\n2\t007\t-12.5\t-3.75\t2" long\n'
)


def points_in(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    options = dict.fromkeys(["x_column", "y_column", "crs", "layer", "encoding"]) | options
    return read_points(path, **options, warn=str)


def saved(tmp_path, text):
    (tmp_path / "points.csv").write_text(text)
    return tmp_path / "points.csv"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\nsite;Longitude;Latitude;;\nMühle;6,5;49,25;;\n007;-3,75;-12,5;;\n;;;;\n\n",
        '"","site","long","lat"\n"1","Mühle",6.5,49.25\n"2","007",-3.75,-12.5',
        '# From the field\n\nsite, Lat (°N), Lon_DD,note\nMühle, 49.25, 6.5,"a,\n""b"""\n007,"−12,5",-3.75,\n',
        'site\tlng\tlat\tnote\n"Mühle"\t6°30\'E\t49° 15\' 0" N\t\n007\t3.75 W\tS12.5°\t\n',
        "site,X,Y\nMühle,6.5,49.25\n007,-3.75,-1.25e+01\n",
        GBIF,
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_files_points(tmp_path, content):
    points = points_in(tmp_path / "a.csv", content)
    assert (points.x.tolist(), points.y.tolist()) == ([6.5, -3.75], [49.25, -12.5])
    assert points.columns["site"].tolist() == ["Mühle", "007"]


def test_archives_workbooks_and_vector_files_give_the_same_points(tmp_path):
    import pyogrio.raw

    for name, member in (("simple.zip", "0012345.csv"), ("archive.zip", "occurrence.txt")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, GBIF)
            archive.writestr("rights.txt", "")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    x, y, sites = np.array([6.5, -3.75]), np.array([49.25, -12.5]), np.array(["Mühle", "007"], object)
    pyogrio.raw.write(tmp_path / "a.xlsx", None, [sites, x, y], ["site", "lon", "lat"])
    # A sheet of nothing but text, whose header GDAL would not find by itself, with an empty row.
    texts = [np.insert(cells.astype(str), 1, "").astype(object) for cells in (sites, x, y)]
    for name in ("text.xlsx", "text.ods"):
        pyogrio.raw.write(tmp_path / name, None, texts, ["site", "lon", "lat"])
    write_features(tmp_path / "a.gpkg", list(shapely.points(x, y)), "EPSG:4326", site=list(sites))
    for path in tmp_path.iterdir():
        points = points_in(path)
        assert [points.x.tolist(), points.y.tolist(), points.columns["site"].tolist()] == [
            [*x],
            [*y],
            [*sites],
        ]


def test_own_columns_keep_their_digits(tmp_path):
    text = "lon,lat,id,n,code,long_id\n1,2,123456789012345678,NA,01,123456789012345678\n1,2,5,3,2,\n"
    columns = points_in(tmp_path / "a.csv", text).columns
    assert (columns["id"].tolist(), columns["code"].tolist()) == ([123456789012345678, 5], ["01", "2"])
    assert columns["long_id"].tolist() == ["123456789012345678", ""]
    close(columns["n"], [np.nan, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no points"),
        ("lon,lat\n", "holds no points"),
        ("lon,lat\n,\n", "no point with both coordinates"),
        ("a,b\n1,2\n", "no columns named longitude and latitude.*x_column"),
        ("Survey 2020,,\nsite,lon,lat\na,1,2\n", "not in its first row"),
        ('"lon" "lat"\n1 2\n', "only one column"),
        ("lon,long,lat\n1,2,3\n", "several columns of coordinates"),
        ("lon,lat\n6,5,49,25\n", "has 4 cells, not 2"),
        ('lon,lat,note\n1,2,"a\n3,4,b\n', "never closed"),
        ("lon,lat\n1,2\nabout 3,4\n", "Point 2 .* 'about 3' as its lon"),
        ("lon,lat\n49N,6E\n", "no position to the E or W"),
        ("lon,lat\n35,139\n", "seem to be swapped.*x_column='lat'"),
        ("x,y\n500010,4999990\n", "not degrees.*-p crs="),
    ],
)
def test_a_bad_table_gets_a_message_that_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        points_in(tmp_path / "a.csv", content)


def test_values_are_rasterios_by_date_and_only_chunks_with_points_are_read(run, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    tiles = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "deflate", "nodata": -9}
    for day in (1, 2):
        values = (np.arange(2100)[:, None] * day - np.arange(2100) % 50).astype(np.int16)
        write_raster(tmp_path / f"scenes/v_2020010{day}.tif", values, properties={"scales": [0.5]}, **tiles)
    columns, rows = np.array(
        [[2099.5, 9.5, 1100.2, 0.5, 2500, 1100.9], [2099.5, 0.5, 1100.2, 3.5, 5, 1101.1]]
    )
    x, y = LEFT + STEP * columns, TOP - STEP * rows
    lon, lat = pyproj.Transformer.from_crs(32633, 4326, always_xy=True).transform(x, y)
    lines = [f"{n},{a},{b}\n" for n, (a, b) in enumerate(zip(lon, lat, strict=True))]
    out, result = run(
        "sample", tmp_path / "scenes", points=saved(tmp_path, "n,lon,lat\n" + "".join(lines) + "6,,\n")
    )
    table, expected = result.table().to_pandas(), np.full((7, 2), np.nan)
    for day in (1, 2):
        with rasterio.open(tmp_path / f"scenes/v_2020010{day}.tif") as file:
            found = np.ma.concatenate(list(file.sample(zip(x, y, strict=True), masked=True)))
            expected[:6, day - 1] = (found * 0.5).filled(np.nan)
    assert list(table.columns[:4]) == ["n", "lon", "lat", "time"]
    assert (table.n.tolist(), table.time.dt.day.tolist()) == ([*np.arange(7).repeat(2)], [1, 2] * 7)
    close(table.iloc[:, 4], expected.ravel())
    assert np.isnan(expected[:, 0]).tolist() == [False, True, False, False, True, False, True]
    assert "Point 5 of" in str(result.card["warnings"])
    assert "Point 7 of" in str(result.card["warnings"])
    assert headrace.verify(out).ok


def test_chunks_without_points_are_never_opened(run, write, tmp_path):
    values = noise((40, 40))
    store = write(on_utm(v=values), y=10, x=10)
    for chunk in store.glob("v/c/*/*"):
        if chunk.name != chunk.parent.name:
            chunk.write_bytes(b"damaged")
    diagonal = np.arange(39, -1, -3)
    text = "x,y\n" + "".join(f"{LEFT + STEP * n},{TOP - STEP * n}\n" for n in diagonal)
    job = {"params": {"points": saved(tmp_path, text), "crs": "EPSG:32633"}, "device": "cpu"}
    result = headrace.run("sample", store, tmp_path / "out", **job)
    np.testing.assert_array_equal(result.table()["v"], values[diagonal, diagonal])
    assert headrace.run("sample", store, tmp_path / "out", **job).card["status"] == "complete"
    xr.open_zarr(store, consolidated=False).v[:10, :10].copy(data=np.ones((10, 10), "f4")).drop_vars(
        ["x", "y"]
    ).to_zarr(store, region={"y": slice(0, 10), "x": slice(0, 10)}, mode="r+", consolidated=False)
    updated = headrace.run("sample", store, tmp_path / "out", **job, update=True)
    np.testing.assert_array_equal(
        updated.table()["v"], np.where(diagonal < 10, 1, values[diagonal, diagonal])
    )


def test_bands_become_columns_and_another_grid_may_be_read_beside_them(run, write, tmp_path):
    globe = on_globe(np.arange(18 * 36.0).reshape(18, 36))
    globe["bio"] = xr.concat([globe.v, -globe.v], xr.DataArray([1, 12], dims="bioclim"))
    other = write(on_utm("EPSG:4326", 1, -20, 50, height=np.arange(100, dtype=np.uint8).reshape(10, 10)))
    points = saved(tmp_path, "lon,lat,height\n-15.5,45.5,a\n175,-85,b\n")
    table = run("sample", write(globe, lon=5), points=points, variables=f"bio,{other}/height")[1].table()
    assert table.column_names == ["lon", "lat", "height_of_point", "bio_1", "bio_12", "height"]
    close(table.to_pandas().iloc[:, 3:], [[13 * 36 + 34, -13 * 36 - 34, 44], [17, -17, np.nan]])


def test_points_off_the_map_are_explained(run, write, refusal, tmp_path):
    store = write(on_utm("EPSG:4326", 1, 5, 50, v=noise((2, 2))))
    swapped = saved(tmp_path, "lon,lat\n49.5,6.5\n")
    assert "1 would with longitude and latitude swapped" in refusal("sample", store, points=swapped)
    assert np.isfinite(
        run("sample", store, points=swapped, x_column="lat", y_column="lon")[1].table()["v"]
    ).all()
    result = run("sample", store, points=saved(tmp_path, "lon,lat\n0,0\n1,1\n"))[1]
    assert np.isnan(result.table()["v"]).tolist() == [True, True]
    assert "the map spans x 5 to 7" in result.card["warnings"][0]
    assert "'v' has no CRS" in refusal("sample", write(on_utm(None, v=noise((2, 2)))), points=swapped)
    land = on_globe(np.where(np.arange(36) < 2, np.ones((18, 1)), np.nan))
    (warning,) = run("sample", write(land), points=saved(tmp_path, "lon,lat\n49,6\n48,7\n5,47\n"))[1].card[
        "warnings"
    ]
    assert warning.startswith("2 of 3 points on the map lie where it has no value")
    bare = write_features(tmp_path / "a.shp", [shapely.Point(6, 49)], None)
    assert "a.shp has no CRS" in refusal("sample", store, points=bare)


def test_a_box_and_dates_move_no_value_of_sample_or_zonal(write, tmp_path):
    values = noise((5, 20, 20))
    store = write(on_utm("EPSG:4326", 1, 0, 50, v=values), time=2, y=4, x=4)
    zones = write_features(tmp_path / "a.gpkg", [shapely.box(8, 38, 10, 41)], "EPSG:4326")
    params = {"points": saved(tmp_path, "lon,lat\n12.5,36.5\n7.5,42.5\n1,49\n"), "zones": zones}
    source = {"bbox": [7, 35, 14, 43], "dates": "2020-01-02/2020-01-04"}
    result = headrace.run(
        ["sample", "zonal"], store, tmp_path / "out", params=params, source=source, device="cpu"
    )
    close(result.table("sample")["v"], [*values[1:4, 13, 12], *values[1:4, 7, 7], *[np.nan] * 3])
    close(result.table("zonal")["mean"], values[1:4, 9:12, 8:10].mean(axis=(1, 2)))
    assert headrace.verify(tmp_path / "out").ok


def test_plots_that_differ_only_as_text_stay_apart(tmp_path):
    points = points_in(tmp_path / "a.csv", "plot,height,lon,lat\n1.1,2.50,6.5,49\n1.10,3.25,6.50,48\n")
    assert points.columns["plot"].tolist() == ["1.1", "1.10"]
    assert (points.columns["height"].tolist(), points.x.tolist()) == ([2.5, 3.25], [6.5, 6.5])


def test_a_title_that_holds_the_separator_is_named_as_the_cause(tmp_path):
    with pytest.raises(InputError, match="'Maples,2024': if that is a title, delete it"):
        points_in(tmp_path / "a.csv", "Maples, 2024\n\n" + CLEAN)
