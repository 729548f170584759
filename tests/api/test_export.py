import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import headrace
from headrace.cli import main
from headrace.errors import InputError
from headrace.exporters import blocks
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import after, noise, write_raster

rasterio = pytest.importorskip("rasterio")
pytest.importorskip("rioxarray")


def saved(path, dataset, **chunks):
    for variable in dataset.data_vars.values():
        variable.encoding["chunks"] = tuple(chunks.get(dim, size) for dim, size in variable.sizes.items())
    dataset.to_zarr(path, consolidated=False)
    return path


def degrees(values, lat=(10.5, 11.5, 12.5), **attrs):
    coordinates = {"lat": list(lat), "lon": np.arange(values.shape[1]) + 0.5}
    return xr.Dataset({"v": (("lat", "lon"), values, attrs)}, coordinates)


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_a_trend_becomes_a_cog_on_the_scenes_grid_and_a_netcdf_file(tmp_path, capsys):
    for year in (2018, 2019, 2020):
        write_raster(tmp_path / f"scenes/ndvi_{year}0601.tif", noise((530, 20), 0.3, seed=year))
    job = {"params": {"formula": "ndvi"}, "chain": True, "save": "calc", "device": "cpu"}
    trend = headrace.run("calc,trend", tmp_path / "scenes", tmp_path / "out", **job).dataset().load()
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "out"), str(tmp_path / "maps/trend.tif"), "--json"])
    summary = json.loads(capsys.readouterr().out)
    with rasterio.open(tmp_path / "maps/trend.tif") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (file.crs.to_epsg(), file.transform[:6]) == (32633, (10, 0, 500_000, 0, -10, 5_000_000))
        assert (file.descriptions[0], file.overviews(1), np.isnan(file.nodata)) == ("slope", [2], True)
        assert sorted(file.descriptions) == sorted(summary["bands"]) == sorted(trend.data_vars)
        np.testing.assert_array_equal(file.read(), [trend[name] for name in file.descriptions])
    assert [path.name for path in (tmp_path / "maps").iterdir()] == ["trend.tif"]

    headrace.export(tmp_path / "out/trend.zarr", tmp_path / "trend.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "trend.nc", decode_coords="all"), trend)
    with rasterio.open(f"netcdf:{tmp_path / 'trend.nc'}:slope") as file:
        assert file.crs.to_epsg() == 32633


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "time", "lat")])
def test_bands_are_dated_and_north_is_up_in_any_order_and_chunks(tmp_path, order, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)
    values = noise((3, 5, 7), 0.2)
    coordinates = {"time": after([0, 31, 60]), "lat": np.arange(5) + 40.5, "lon": 9.5 - np.arange(7)}
    dataset = xr.Dataset({"t": (("time", "lat", "lon"), values, {"units": "K"})}, coordinates)
    store = saved(tmp_path / "in.zarr", dataset.transpose(*order), time=2, lat=2, lon=3)
    headrace.export(store, tmp_path / "t.tif")
    with rasterio.open(tmp_path / "t.tif") as file:
        assert file.descriptions == ("t_2020-01-01", "t_2020-02-01", "t_2020-03-01")
        assert (file.crs.to_epsg(), tuple(file.bounds), file.units[0]) == (4326, (3, 40, 10, 45), "K")
        np.testing.assert_array_equal(file.read(), values[:, ::-1, ::-1])
    headrace.export(store, tmp_path / "two.tif", variables=["t_2020-03-01", "t_2020-01-01"])
    with rasterio.open(tmp_path / "two.tif") as file:
        assert file.descriptions == ("t_2020-03-01", "t_2020-01-01")
        np.testing.assert_array_equal(file.read(), values[[2, 0], ::-1, ::-1])
    headrace.export(store, tmp_path / "t.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "t.nc"), dataset.transpose(*order))


@pytest.mark.parametrize(
    ("dtype", "attrs", "written", "nodata"),
    [
        ("u1", {}, "uint8", None),
        ("?", {}, "uint8", None),
        ("i2", {"missing_value": 1}, "int16", 1),
        ("i2", {"missing_value": 1, "scale_factor": 0.1}, "float64", np.nan),
        ("f2", {}, "float32", np.nan),
    ],
)
def test_every_type_reads_back_with_the_same_values_and_gaps(tmp_path, dtype, attrs, written, nodata):
    store = saved(tmp_path / "in.zarr", degrees(np.array([[0, 1], [255, 3], [4, 5]], dtype), **attrs))
    expected = xr.open_zarr(store, consolidated=False)["v"].values.astype(float)
    headrace.export(store, tmp_path / "v.tif")
    headrace.export(store, tmp_path / "v.nc")
    with rasterio.open(tmp_path / "v.tif") as file:
        np.testing.assert_equal((file.dtypes[0], file.nodata), (written, nodata))
        np.testing.assert_allclose(file.read(1, masked=True).astype(float).filled(np.nan), expected[::-1])
    np.testing.assert_allclose(xr.load_dataset(tmp_path / "v.nc")["v"], expected)


def test_a_map_that_was_cut_after_its_geotransform_was_written_lies_where_its_coordinates_say(tmp_path):
    whole = (
        degrees(noise((3, 4))).rio.set_spatial_dims("lon", "lat").rio.write_crs(4326).rio.write_transform()
    )
    whole["v"].attrs["grid_mapping"] = whole["v"].encoding.pop("grid_mapping")
    headrace.export(saved(tmp_path / "in.zarr", whole.isel(lon=[2])), tmp_path / "v.tif")
    with rasterio.open(tmp_path / "v.tif") as file:
        assert tuple(file.bounds) == (2, 10, 3, 13)


def test_text_stays_text_and_numbers_stay_numbers_in_a_csv(tmp_path):
    risky = ["=1+1", "+49", "-", "@home", " =A1", "\t1", "007", "1E5", "1234567890123456"]
    harmless = ["Öland", 'a "b", c\nd', "12", "a=b", ""]
    count = len(risky + harmless)
    columns = {"=name": risky + harmless, "mean": np.float32([-0.1, np.nan] * (count // 2))}
    columns |= {
        "time": after(np.arange(count)),
        "p": pa.array([[0.25, 0.75]] * count, pa.list_(pa.float64(), 2)),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=3)
    summary = headrace.export(tmp_path / "t.parquet", tmp_path / "t.csv")
    header, *rows = rows_of(tmp_path / "t.csv")
    assert header == ["'=name", "mean", "time", "p_0", "p_1"]
    assert [row[0] for row in rows] == [f"'{text}" for text in risky] + harmless
    assert [row[1:] for row in rows[:2]] == [
        ["-0.1", "2020-01-01", "0.25", "0.75"],
        ["", "2020-01-02", "0.25", "0.75"],
    ]
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert "'=name' got a leading apostrophe" in summary["warnings"][0]
    headrace.export(
        tmp_path / "t.parquet", tmp_path / "t.csv", variables=["mean", "=name"], plain=True, overwrite=True
    )
    assert [row[1] for row in rows_of(tmp_path / "t.csv")] == ["=name", *risky, *harmless]


def test_one_time_of_day_late_in_a_table_keeps_all_of_them(tmp_path):
    pq.write_table(pa.table({"time": after([0] * 20_000 + [0.5]).astype("M8[us]")}), tmp_path / "t.parquet")
    headrace.export(tmp_path / "t.parquet", tmp_path / "t.csv")
    assert rows_of(tmp_path / "t.csv")[-2:] == [["2020-01-01 00:00:00"], ["2020-01-01 12:00:00"]]


@pytest.mark.parametrize(
    ("result", "out", "options", "message"),
    [
        ("in.zarr", "old.tif", {}, "exists. Give --overwrite"),
        ("in.zarr", "v.png", {}, "End it in .tif, .nc or .csv"),
        ("in.zarr", "v.csv", {}, "is not a table"),
        ("bad.parquet", "v.tif", {}, "is a table"),
        ("bad.parquet", "v.csv", {}, "Cannot read the table"),
        ("absent.parquet", "v.csv", {}, "There is no result"),
        ("in.zarr", "v.tif", {"variables": "w"}, "has no array 'w'"),
        ("in.zarr", "v.tif", {"variables": "v_1"}, "no band 'v_1'"),
        ("uneven.zarr", "old.tif", {"overwrite": True}, "are uneven.*Export to .nc"),
        ("bare.zarr", "v.tif", {}, "nothing says where its pixels lie"),
    ],
)
def test_a_refusal_names_the_cause_and_loses_nothing(tmp_path, result, out, options, message):
    stores = {"in.zarr": degrees(noise((3, 2))), "uneven.zarr": degrees(noise((3, 2)), lat=(0, 1, 9))}
    stores["bare.zarr"] = xr.Dataset({"v": (("y", "x"), noise((3, 2)))})
    if result in stores:
        saved(tmp_path / result, stores[result])
    for name in ("old.tif", "bad.parquet"):
        (tmp_path / name).write_text("mine")
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        headrace.export(tmp_path / result, tmp_path / out, **options)
    assert (set(tmp_path.iterdir()), (tmp_path / "old.tif").read_text()) == (before, "mine")
