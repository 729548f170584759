"""Whole runs on raster files: against their import, stopped and resumed, and on files that change or are damaged."""

import os
import sys
import tracemalloc

import numpy as np
import pytest
import rasterio.shutil
import tifffile
import xarray as xr

import headrace
from headrace.errors import DamagedChunkError, InputError, StorageError
from headrace.importers.raster import import_raster
from headrace.sources.opening import open_source
from headrace.storage.home import home
from support.commands import python
from support.raster_routes import read_variable
from support.rasters import add_variable, netcdf_grid, write_raster
from support.runs import stop_after

TILES = {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate", "predictor": 2}
ROUTES = [
    ("cpu", "host"),
    ("test", "device"),
    *(pytest.param("cuda", decode, marks=pytest.mark.gpu) for decode in ("host", "device")),
]


def write_scene(path, seed=0, shape=(70, 90), **options):
    values = np.random.default_rng(seed).integers(-300, 3000, shape).clip(0).astype("u2")
    return write_raster(path, values, **TILES | options)


@pytest.fixture
def scenes(tmp_path):
    for month in range(1, 7):
        for band in (4, 5):
            write_scene(tmp_path / f"scenes/T33_20200{month}01_B{band}.tif", 10 * month + band)
        classes = np.random.default_rng(month).integers(3, 7, (70, 90), "u1")
        write_raster(tmp_path / f"scenes/T33_20200{month}01_SCL.tif", classes, compress="lzw")
    return tmp_path / "scenes"


@pytest.mark.parametrize(("device", "decode"), ROUTES)
def test_results_equal_those_of_an_import_and_nothing_is_left_beside_the_files(
    scenes, tmp_path, device, decode
):
    options, before = {"nodata": 0, "scale": 1e-4, "offset": -0.1}, sorted(scenes.iterdir())
    import_raster(scenes, tmp_path / "cube.zarr", **options)
    series = {"variable": "B5", "mask": "SCL", "keep": [4, 5]}
    for name, params in {"trend": series, "composite": series, "ndvi": {"red": "B4", "nir": "B5"}}.items():
        how = {"params": params, "device": device}
        ours = headrace.run(name, scenes, tmp_path / name, source=options, decode=decode, **how)
        theirs = headrace.run(name, tmp_path / "cube.zarr", tmp_path / f"imported {name}", **how)
        xr.testing.assert_identical(ours.dataset(), theirs.dataset())
        assert ours.card["warnings"] == theirs.card["warnings"]
        routes = {
            each["name"]: (each["route"], each["route_reason"]) for each in ours.card["passes"][0]["inputs"]
        }
        assert routes["B5"][0] == decode
        assert "SCL" not in routes or routes["SCL"] == ("host", "lzw is not decoded on the device")
    assert sorted(scenes.iterdir()) == before


@pytest.mark.parametrize(("device", "decode"), ROUTES)
def test_a_run_warns_of_undeclared_zeros_and_of_a_range_that_hides_all(tmp_path, device, decode):
    values = np.ones((40, 50), "u2")
    values[:10] = 0  # The padding of the tiles is 0 too.
    write_raster(tmp_path / "v.tif", values, **TILES)
    with netcdf_grid(tmp_path / "v.nc", [0, 1, 2]) as file:
        add_variable(
            file, "v", np.float32(290), storage={"zlib": True, "chunksizes": (2, 2, 3)}, valid_max=50.0
        )
        add_variable(file, "w", np.float32([1, 290, 290, 290]), valid_max=50.0)

    def warnings(file, name):
        how = {"params": {"variable": name}, "device": device, "decode": decode}
        return " ".join(
            headrace.run("stats", tmp_path / file, tmp_path / f"{file} {name}", **how).card["warnings"]
        )

    assert "25% of 'v' is 0" in warnings("v.tif", "v")
    assert "Every value of 'v' is missing or outside its valid range" in warnings("v.nc", "v")
    assert "valid range" not in warnings("v.nc", "w")


def test_a_stopped_run_resumes_and_a_changed_file_is_refused(scenes, tmp_path):
    def run(out, **more):
        how = {"params": {"variable": "B5"}, "device": "cpu", "part_size": "12KiB"}
        return headrace.run("composite", scenes, tmp_path / out, **how, **more)

    with pytest.raises(KeyboardInterrupt):
        run("out", progress=stop_after(3), prefetch=0)
    resumed = run("out")
    assert 0 < resumed.card["parts_resumed"] < resumed.card["parts_total"]
    xr.testing.assert_identical(resumed.dataset(), run("fresh").dataset())
    write_scene(scenes / "T33_20200301_B4.tif", 1)
    assert run("out").card["parts_resumed"] == resumed.card["parts_total"]
    write_scene(scenes / "T33_20200301_B5.tif", 1)
    with pytest.raises(InputError, match=r"T33_20200301_B5\.tif"):
        run("out")


@pytest.mark.parametrize("route", ["small", "host", "device", "python", "library"])
def test_a_file_that_changes_after_it_was_indexed_is_not_read(tmp_path, route):
    variable = open_source(write_scene(tmp_path / "v.tif")).variable()
    write_scene(tmp_path / "v.tif", 1, compress="none", predictor=1)
    with pytest.raises(StorageError, match=r"v\.tif changed after the job began"):
        read_variable(variable, route)


def test_a_description_is_kept_until_a_file_or_what_lies_beside_it_changes(tmp_path):
    def found(path):
        source = open_source(path)
        return source.variable().packing.missing, int(source.read(source.variable()).sum())

    path = write_raster(tmp_path / "v.tif", np.ones((2, 2), "u1"), nodata=7)
    assert found(path) == ((7,), 4)
    script = f"import sys, headrace; list(headrace.batches({str(path)!r}, device='cpu')); print(*sys.modules)"
    loaded = python("-c", script).stdout.split()
    assert ("zarr" in loaded, {"rasterio", "pyproj", "tifffile", "numba"} & set(loaded)) == (True, set())

    status = path.stat()
    write_raster(path, np.ones((2, 2), "u1"), nodata=8)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert found(path) == ((8,), 4)
    band = '<PAMRasterBand band="1"><NoDataValue>9</NoDataValue></PAMRasterBand>'
    (tmp_path / "v.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert found(path) == ((9,), 4)
    for kept in home().rglob("*.pickle"):
        os.truncate(kept, 50)
    assert found(path) == ((9,), 4)


def test_a_changed_source_of_a_virtual_raster_is_noticed(tmp_path):
    source = write_raster(tmp_path / "tiles/a.tif", np.ones((2, 2), "u1"))
    rasterio.shutil.copy(source, tmp_path / "v.vrt", "VRT")

    def total(out):
        return (
            headrace.run("stats", tmp_path / "v.vrt", tmp_path / out, device="cpu").table()["sum"][0].as_py()
        )

    assert total("out") == 4
    write_raster(source, np.full((2, 2), 2, "u1"))
    assert total("new") == 8
    with pytest.raises(InputError, match=r"v\.vrt"):
        total("out")


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def third_tile(path):
    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.dataoffsets[2], tiff.pages.first.databytecounts[2]


@pytest.mark.parametrize(("device", "decode"), ROUTES)
def test_a_tile_that_fails_its_checksum_is_named(tmp_path, device, decode):
    """The stream itself is sound, so it passes the gate."""
    offset, size = third_tile(path := write_scene(tmp_path / "v.tif"))
    overwrite(path, offset + size - 4, b"\1\2\3\4")
    with pytest.raises(
        DamagedChunkError, match=rf"v\.tif: the block of 'v' at byte {offset:,} is no sound deflate"
    ):
        headrace.run("stats", path, tmp_path / "out", device=device, decode=decode)


@pytest.mark.parametrize("compress", ["deflate", "lzw", "zstd"])
def test_damage_never_gets_past_the_buffers_and_in_deflate_never_gives_a_wrong_value(tmp_path, compress):
    """On the host only. NUMBA_BOUNDSCHECK=1 and HEADRACE_TEST_SEEDS make it a longer search."""
    path = write_scene(tmp_path / "v.tif", shape=(32, 96), compress=compress)
    (offset, size), whole, random = third_tile(path), path.read_bytes(), np.random.default_rng(0)
    status, variable = path.stat(), open_source(path).variable()
    expected, refused = read_variable(variable, "host"), 0
    for _ in range(int(os.environ.get("HEADRACE_TEST_SEEDS", 40))):
        path.write_bytes(whole)
        at = random.integers(random.choice([8, size]))
        overwrite(path, offset + at, random.bytes(min(random.choice([1, 1, 40]), size - at)))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        for route in ("small", "host", "device") if compress == "deflate" else ("small", "host"):
            try:
                found = read_variable(variable, route)
            except DamagedChunkError:
                refused += 1
            else:
                assert compress != "deflate" or np.array_equal(found, expected)
    assert refused


@pytest.mark.skipif(sys.platform != "linux", reason="counts the open files in /proc")
def test_memory_and_open_files_are_flat_at_ten_times_the_scenes(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.sources.rasters.block_reader._SMALL_BYTES", 0)

    def peaks(count):
        folder, open_files = tmp_path / f"{count} scenes", []
        first = write_scene(
            folder / "v_1900.tif", shape=(1024, 1024), blockxsize=256, blockysize=256, nodata=0
        )
        for year in range(1901, 1900 + count):
            os.link(first, folder / f"v_{year}.tif")
        tracemalloc.start()
        for _ in headrace.batches(folder, device="cpu", batch_size="2MiB", prefetch=1, readers=1):
            open_files.append(len(os.listdir("/proc/self/fd")))  # noqa: PTH208
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes, max(open_files)

    _, few, many = peaks(2), peaks(4), peaks(40)
    assert many[0] < few[0] + 3 * 2**20  # One more batch may be ready; the further scenes hold 72 MiB.
    assert many[1] <= few[1] + 1


def test_scenes_with_the_same_tags_keep_their_own_values_and_others_their_own_rules(tmp_path):
    """Each but the second and the last differs from the first in one tag, or in a side file."""
    values = np.random.default_rng(0).integers(0, 4, (7, 20, 30), "u2")
    changes = [{}, {}, {"nodata": 1}, {"properties": {"scales": (2.0,)}}, {"mask": values[4] != 3}, {}, {}]
    paths = [tmp_path / f"red_2020-01-0{day}.tif" for day in range(1, 8)]
    for path, scene, change in zip(paths, values, changes, strict=True):
        write_raster(path, scene, **{"nodata": 0, "compress": "deflate"} | change)
    notes = '<PAMDataset><PAMRasterBand band="1"><NoDataValue>2</NoDataValue></PAMRasterBand></PAMDataset>'
    paths[5].with_suffix(".tif.aux.xml").write_text(notes)
    found = np.concatenate([batch.data for batch in headrace.batches(tmp_path, device="cpu")])
    for path, scene in zip(paths, found, strict=True):
        with rasterio.open(path) as file:
            expected = file.read(1, masked=True) * file.scales[0]
            expected = np.ma.masked_where(expected.data == 0, expected) if path == paths[4] else expected
        np.testing.assert_array_equal(scene, expected.filled(np.nan), err_msg=path.name)
