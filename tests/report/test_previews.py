import base64
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from headrace.report import write_report
from headrace.report.maps import Allowance, map_preview
from headrace.report.tables import extremes, table_preview
from headrace.storage.zarr import source as zarr_source
from headrace.units import KiB, MiB

CHART = {"x": "frame", "y": "rmsd", "x_title": "Frame", "y_title": "RMSD"}
AMPLE = Allowance(16 * MiB, 64, 8)


def unpacked(text, dtype="<f8"):
    return np.frombuffer(base64.b64decode(text), dtype)


def picture(layer):
    return unpacked(layer["values"], "<f4").reshape(len(unpacked(layer["y"]["values"])), -1)


def saved(path, dataset, **chunks):
    encoding = {
        name: {"chunks": tuple(chunks.get(d, n) for d, n in dataset[name].sizes.items())} for name in dataset
    }
    dataset.to_zarr(path / "map.zarr", encoding=encoding, consolidated=False)
    return path / "map.zarr"


@given(st.lists(st.floats(), min_size=1, max_size=60), st.integers(1, 20))
def test_thinning_keeps_the_ends_and_the_extremes_of_every_bucket(values, bucket):
    values = np.array(values)
    kept = extremes(values, bucket)
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert (np.diff(kept) > 0).all()
    assert len(kept) <= 2 * -(-len(values) // bucket) + 2
    for start in range(0, len(values), bucket):
        own, shown = values[start : start + bucket], values[kept[kept // bucket == start // bucket]]
        assert len(shown)
        if len(finite := own[np.isfinite(own)]):
            assert {finite.min(), finite.max()} <= set(shown)


@pytest.mark.parametrize("files", [1, 2])
def test_a_long_line_keeps_its_spikes_whether_or_not_all_is_read(tmp_path, files):
    values, path = np.sin(np.arange(100_000) / 999), tmp_path / "rmsd.parquet"
    values[[12_345, 91_234]] = 7, -9
    table = pa.table({"frame": np.arange(len(values)), "rmsd": values})
    if files == 1:
        pq.write_table(table, path, row_group_size=25_000)
    else:
        path.mkdir()
        for number in range(2):
            pq.write_table(
                table.slice(number * 50_000, 50_000), path / f"{number}.parquet", row_group_size=25_000
            )
    whole, part = (table_preview(path, CHART, limit_rows) for limit_rows in (10**6, 50_000))
    x, y = unpacked(whole.chart["x"]), unpacked(whole.chart["y"])
    assert len(x) < 2100
    assert (x[y.argmax()], y.max(), x[y.argmin()], y.min()) == (12_345, 7, 91_234, -9)
    assert unpacked(part.chart["x"])[-1] == 49_999
    assert part.chart["bands"][-1] == [75_000, 99_999, -9, values[75_000:].max()]
    assert "After row 50,000 a band" in part.caption


@pytest.mark.parametrize("chart", [None, CHART, CHART | {"y": "id"}])
def test_a_table_without_a_drawable_chart_shows_its_first_rows(tmp_path, chart):
    columns = {"frame": range(50), "id": ["x" * 999, None] * 25, "score": [np.nan, 1 / 3] * 25}
    pq.write_table(pa.table(columns | {"many": [list(range(9))] * 50}), tmp_path / "hits.parquet")
    panel = table_preview(tmp_path / "hits.parquet", chart, 1000)
    assert panel.caption == "The first 20 of 50 rows."
    assert panel.table.rows[:2] == [
        ("0", "x" * 200 + "…", "NaN", "[0, 1, 2, 3, …]"),
        ("1", "", "0.333333", "[0, 1, 2, 3, …]"),
    ]


def test_an_empty_table_keeps_its_headers(tmp_path):
    pq.write_table(pa.table({"frame": np.arange(0), "rmsd": np.arange(0.0)}), tmp_path / "rmsd.parquet")
    panel = table_preview(tmp_path / "rmsd.parquet", CHART, 1000)
    assert (panel.caption, panel.table.headers, panel.table.rows) == ("0 rows.", ["frame", "rmsd"], [])


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "lat", "time"), ("lat", "time", "lon")])
def test_a_map_has_rows_along_y_and_dated_layers_in_any_dimension_order(tmp_path, order):
    values = np.arange(2 * 5 * 7, dtype="f4").reshape(2, 5, 7)
    coordinates = {"time": np.array(["2020-01-01", "2021-06-30"], "M8[s]"), "lat": -np.arange(5.0)}
    dataset = xr.Dataset({"v": (("time", "lat", "lon"), values, {"units": "K"})}, coordinates)
    layers = map_preview(saved(tmp_path, dataset.transpose(*order), lat=2, lon=3), ["v"], AMPLE).chart[
        "layers"
    ]
    assert [layer["name"] for layer in layers] == ["v, time 2020-01-01", "v, time 2021-06-30"]
    np.testing.assert_array_equal([picture(layer) for layer in layers], values)
    np.testing.assert_array_equal(unpacked(layers[0]["y"]["values"]), coordinates["lat"])
    assert layers[0]["title"] == "v (K)"


def test_a_large_map_reads_only_its_central_chunks_and_says_so(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((1800, 1790), "f4")
    path = saved(tmp_path, xr.Dataset(dict.fromkeys(["slope", "p"], (("y", "x"), values))), y=300, x=300)
    decoded, decode = [], zarr_source.decode_values
    monkeypatch.setattr(zarr_source, "decode_values", lambda *own: decoded.append(1) or decode(*own))
    panel = map_preview(path, ["slope", "p"], Allowance(1500 * KiB, 64, 8))
    assert len(decoded) == 4
    np.testing.assert_array_equal(picture(panel.chart["layers"][0]), values[600:1200:2, 600:1200:2])
    assert "Only the central 600 × 600 are shown. One value in 4 is drawn. It also holds p." in panel.caption
    whole = map_preview(path, ["slope"], AMPLE)
    np.testing.assert_array_equal(picture(whole.chart["layers"][0]), values[::5, ::5])
    assert "central" not in whole.caption
    assert "too large for a quick look" in map_preview(path, ["slope"], Allowance(100 * KiB, 64, 8)).caption
    assert len(decoded) == 4 + 36


@pytest.mark.parametrize(
    ("damage", "note"), [(b"junk", "It cannot be read"), (None, "no longer in this folder")]
)
def test_a_moved_folder_with_a_damaged_result_still_gets_its_page(ran, tmp_path, damage, note):
    moved = shutil.move(ran, tmp_path / "moved")
    (moved / "stats.parquet").unlink()
    if damage:
        (moved / "stats.parquet").write_bytes(damage)
    assert note in write_report(moved).read_text()


def test_a_matrix_of_frames_has_no_crs_and_no_pixels(tmp_path):
    path = saved(tmp_path, xr.Dataset({"rmsd": (("frame", "other_frame"), np.eye(3))}), frame=3)
    (layer,) = map_preview(path, ["rmsd"], AMPLE).chart["layers"]
    assert layer["facts"] == {"Valid values": "100.0% (9 of 9)", "Range": "0 to 1"}


def test_a_maps_facts_count_the_pixels_that_thinning_skips(tmp_path):
    values = np.random.default_rng(0).random((900, 410), "f4")
    values[:300], values[301, 1], values[302, 1], values[304, 3] = np.nan, -5, 7, np.inf
    wkt = 'PROJCRS["WGS 84 / UTM zone 33N",BASEGEOGCRS["WGS 84",ID["EPSG",4326]],ID["EPSG",32633]]'
    arrays = {"v": (("y", "x"), values, {"grid_mapping": "crs"}), "n": (("y", "x"), 2 * np.isnan(values))}
    path = saved(tmp_path, xr.Dataset(arrays, {"crs": ((), 0, {"crs_wkt": wkt})}), y=250, x=101)
    layer, classes = map_preview(path, ["v", "n"], AMPLE).chart["layers"]
    assert layer["facts"] == {
        "CRS": "WGS 84 / UTM zone 33N (EPSG:32633)",
        "Valid pixels": "66.7% (245,999 of 369,000)",
        "Range": "-5 to 7",
    }
    np.testing.assert_array_equal(picture(layer), values[::3, ::2])
    assert (
        layer["histogram"]["counts"]
        == np.histogram(values[300::3, ::2].astype(float), 40, (-5, 7))[0].tolist()
    )
    assert (classes["facts"]["CRS"], classes["histogram"]["counts"]) == ("none", [41_000, 0, 20_500])
    (central,) = map_preview(path, ["v"], Allowance(200 * KiB, 64, 8)).chart["layers"]
    assert central["facts"]["Range"].endswith("in the part shown")
