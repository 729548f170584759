"""The options `align` and `like`, held to GDAL."""

import re
import shlex
import shutil
import tracemalloc

import netCDF4
import numpy as np
import pytest
import rasterio.merge
import rioxarray
import xarray as xr

import headrace
from benchmarks import aligning
from headrace.errors import DamagedChunkError, InputError
from headrace.importers.raster import import_raster
from headrace.sources.opening import open_source
from headrace.sources.rasters.aligned import variables
from headrace.storage.opening import format_of
from support import ROOT, reference_data
from support.aligning import as_dataarray, by_gdal, write_scene
from support.commands import python
from support.quick_runs import quick_runs  # noqa: F401
from support.raster_routes import read_variable
from support.runs import stop_after
from support.updates import assert_as_fresh, redone

METHODS = ["nearest", "bilinear", "average"]
DEGREES = {"crs": "EPSG:4326", "origin": (0, 0)}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(variables, "_FEWEST_VALUES", 0)


@pytest.fixture
def scenes(tmp_path):
    for month, (left, top) in enumerate([(0, 0), (-130, 40), (73, -26), (20, 20)], start=1):
        for band in (4, 5):
            write_scene(tmp_path / f"scenes/20200{month}01_B{band}.tif", left, top, seed=month + 10 * band)
        classes = np.random.default_rng(month).choice([2, 4, 9], (25, 30)).astype("u1")
        write_scene(tmp_path / f"scenes/20200{month}01_SCL.tif", left, top, 20, values=classes, nodata=None)
    return tmp_path / "scenes"


def assert_like_gdal(found, expected, method):
    """At a scene's rim, GDAL's average gives the rim's pixels the weight of what lies beyond them."""
    inner = np.s_[1:-1, 1:-1] if method == "average" else np.s_[:]
    np.testing.assert_allclose(np.asarray(found)[inner], expected[inner], rtol=1e-6)
    assert np.isfinite(expected[inner]).any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(6))
def test_any_grid_is_resampled_as_gdal_does_it_and_alike_on_every_route(tmp_path, method, seed):
    random = np.random.default_rng(seed)
    pixel = [10, 3.3, 20, 37, (13, 7), (10, -10)][seed]
    layout = [{}, {"tiled": False, "blockysize": 7}, {"compress": "zstd"}][seed % 3]
    scene = write_scene(tmp_path / "a.tif", shape=(70, 90), **layout)
    rows, columns = (np.array([600, 800]) // np.abs(np.broadcast_to(pixel, 2)[::-1])).astype(int) - 1
    left, top = random.uniform(20, 60), -random.uniform(20, 60) - 600 * (seed == 5)
    like = write_scene(tmp_path / "like.tif", left, top, pixel, (rows, columns))
    options = {"align": method, "like": like}
    found = as_dataarray(scene, **options)
    x_scale, y_scale = 10 / np.abs(np.broadcast_to(pixel, 2))
    assert_like_gdal(found, by_gdal([scene], found, method, XSCALE=x_scale, YSCALE=y_scale), method)
    xr.testing.assert_allclose(
        found.x.drop_vars("spatial_ref"), as_dataarray(like).x.drop_vars("spatial_ref")
    )

    variable = open_source(scene, options).variable()
    assert format_of(variable).route(on_device=True) == "device"
    assert variable.dtype == ("u2" if method == "nearest" else "f4")
    on_host, on_device = read_variable(variable, "host"), read_variable(variable, "device")
    assert on_host.tobytes() == on_device.tobytes()


def test_the_default_grid_is_the_first_scenes_finest_widened_to_cover_all(scenes):
    write_scene(scenes / "dem.tif", -9000, 9000, 300, (70, 70))
    found = as_dataarray(scenes, "B4", align="bilinear")
    assert found.spatial_ref.attrs["GeoTransform"] == "499870.0 10.0 0.0 5000040.0 0.0 -10.0"
    assert found.shape == (4, 57, 81)
    np.testing.assert_array_equal(found[0], by_gdal([scenes / "20200101_B4.tif"], found, "nearest"))
    classes = as_dataarray(scenes, "SCL", align="bilinear")
    for step, path in zip(classes, sorted(scenes.glob("*SCL.tif")), strict=True):
        np.testing.assert_array_equal(step, by_gdal([path], found, "nearest"))
    assert as_dataarray(scenes, "dem", align="bilinear").shape == (57, 81)


def test_unlike_grids_are_refused_in_words_that_name_align_unless_they_are_left_out(scenes):
    with pytest.raises(InputError, match=r"different grids.*-s align=nearest"):
        open_source(scenes)
    assert as_dataarray(scenes, "B4", variables="B4,B5", dates="2020-02").shape == (1, 50, 60)


@pytest.mark.parametrize(
    ("method", "names", "name"),
    [
        ("nearest", "T33TV{}_20200601_ndvi.tif", "ndvi"),
        ("bilinear", "dem_N45E00{}.tif", "dem"),
        ("average", "{}/20200601_B4.tif", "B4"),
    ],
)
def test_tiles_are_resampled_as_the_one_image_that_they_make(tmp_path, method, names, name):
    corners = [(0, 0), (600, 0), (0, -450), (550, -480)]
    tiles = [
        write_scene(tmp_path / "tiles" / names.format(n), left, top, seed=n)
        for n, (left, top) in enumerate(corners)
    ]
    rasterio.merge.merge(tiles, dst_path=tmp_path / "merged.tif")
    merged = as_dataarray(tmp_path / "merged.tif")
    np.testing.assert_array_equal(as_dataarray(tmp_path / "tiles", name, align=method).squeeze(), merged)
    options = {"align": method, "like": write_scene(tmp_path / "like.tif", 13, -7, 23, (40, 49))}
    found = as_dataarray(tmp_path / "tiles", name, **options).squeeze()
    np.testing.assert_array_equal(found, as_dataarray(tmp_path / "merged.tif", **options))


def test_maps_of_one_place_stay_apart_and_two_versions_of_a_scene_are_refused(tmp_path):
    write_scene(tmp_path / "maps/bio_1.tif")
    write_scene(tmp_path / "maps/bio_12.tif", pixel=20, shape=(25, 30))
    assert {"1", "12"} <= set(open_source(tmp_path / "maps", {"align": "nearest"}).names())
    for name, left in [("a/20200601_B4.tif", 0), ("b/20200601_B4.tif", 0), ("a/20200701_B4.tif", 50)]:
        write_scene(tmp_path / "scenes" / name, left)
    with pytest.raises(InputError, match="both hold 'B4'"):
        open_source(tmp_path / "scenes", {"align": "nearest"})


@pytest.mark.parametrize("method", METHODS)
def test_scenes_in_another_crs_are_warped_and_joined(tmp_path, method):
    ramp = (1 + np.add.outer(np.arange(60), 3 * np.arange(70))).astype("u2")
    place = {"pixel": 100, "values": ramp}
    tiles = [
        write_scene(tmp_path / "T33_20200601_B4.tif", origin=(730_000, 5e6), **place),
        write_scene(tmp_path / "T34_20200601_B4.tif", origin=(262_000, 5e6), crs="EPSG:32634", **place),
    ]
    found = as_dataarray(tmp_path, "B4", align=method)
    own = by_gdal(tiles[:1], found, "nearest")
    expected = np.where(np.isnan(own), by_gdal(tiles[1:], found, method, XSCALE=1, YSCALE=1), own)
    assert np.isfinite(expected).sum() > 1.5 * ramp.size
    assert np.isclose(found[0], expected, rtol=0, atol=0.01, equal_nan=True).mean() > 0.97
    assert np.nanmax(np.abs(found[0] - expected)) <= 4
    source = open_source(tmp_path, {"align": method})
    assert format_of(source.variable("B4")).reason == "GDAL changes the CRS"


@pytest.mark.slow
def test_a_scene_is_found_on_a_grid_of_the_world_and_the_world_on_a_polar_grid(tmp_path):
    scene = write_scene(tmp_path / "scene.tif", pixel=8000, origin=(3e5, 5e6), shape=(50, 50))
    world = write_scene(tmp_path / "world.tif", -180, 90, 1, (180, 360), **DEGREES)
    pole = write_scene(tmp_path / "pole.tif", pixel=50_000, origin=(-1_510_000, 1_270_000), crs="EPSG:3413")
    for path, like in [(scene, world), (world, pole), (world, scene)]:
        found = as_dataarray(path, like=like)
        expected = by_gdal([path], found, "nearest")
        assert np.isfinite(expected).sum() > 10
        assert np.isclose(found, expected, equal_nan=True)[np.isfinite(expected)].mean() > 0.995


@pytest.mark.slow
def test_workers_a_sweep_and_the_flags_of_import_take_the_options(scenes, tmp_path):
    flags = [
        "--align",
        "nearest",
        "--bbox",
        "-10,45.150,15.006,46",
        "--dates",
        "2020-02/",
        "--variables",
        "B4",
    ]
    done = python(
        "-m", "headrace", "import", "raster", scenes, "--out", tmp_path / "a.zarr", *flags, "--nodata=-1"
    )
    assert done.stderr.count("cannot occur") == 1
    source = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    result = headrace.run("focal", scenes, tmp_path / "out", source=source, workers=2, device="cpu")
    expected = headrace.run("focal", tmp_path / "a.zarr", tmp_path / "imported", device="cpu")
    xr.testing.assert_equal(result.dataset(), expected.dataset())
    headrace.tune("focal", scenes, tmp_path / "sweep", source=source, budget="2s", device="cpu")
    assert (tmp_path / "sweep/tuning.json").exists()


@pytest.mark.slow
def test_the_manuals_commands_for_a_part_and_for_aligning_run(tmp_path):
    text = (ROOT / "docs/rasters.md").read_text("utf-8")
    commands = re.findall(r"^headrace run .* -s (?:bbox|align)=.*", text, re.MULTILINE)
    for shift, command, shape in zip((0, 30), commands, [(50, 60), (50, 72)], strict=True):
        for step in range(5):
            name = f"{shift}/scenes/T33TVM_202006{step + 1:02}"
            write_scene(tmp_path / f"{name}_ndvi.tif", shift * step, seed=step)
            write_scene(tmp_path / f"{name}_SCL.tif", shift * step, values=np.full((50, 60), 4, "u1"))
        words = shlex.split(command)
        python("-m", *words, "--direct", cwd=tmp_path / str(shift))
        slope = headrace.Result.open(tmp_path / str(shift) / words[words.index("--out") + 1]).dataset().slope
        assert slope.shape == shape
        assert np.isfinite(slope).any()


@pytest.mark.parametrize("align", [pytest.param(None, marks=pytest.mark.slow), "bilinear"])
def test_a_chain_sees_the_same_part_as_its_steps_one_by_one(scenes, tmp_path, align):
    source = {
        "align": align,
        "bbox": "15.001,45.150,15.006,45.153",
        "dates": "2020-02/" if align else "2020-02",
    }
    source["variables"] = "B4,B5"
    first, second = {"red": "B4", "nir": "B5"}, {"variable": "ndvi", "statistics": "mean"}
    headrace.run("ndvi", scenes, tmp_path / "ndvi", params=first, source=source)
    expected = headrace.run("focal", tmp_path / "ndvi/ndvi.zarr", tmp_path / "focal", params=second)
    params = {f"ndvi.{k}": v for k, v in first.items()} | {f"focal.{k}": v for k, v in second.items()}
    found = headrace.run(
        ["ndvi", "focal"], scenes, tmp_path / "chain", params=params, source=source, chain=True
    )
    xr.testing.assert_equal(found.dataset("focal"), expected.dataset())


def test_longitudes_from_0_to_360_go_onto_a_grid_across_greenwich(tmp_path):
    values = np.random.default_rng(0).random((5, 2, 18, 36)).astype("f4")
    with netCDF4.Dataset(tmp_path / "model.nc", "w") as file:
        axes = {
            "time": np.arange(5),
            "level": [1, 2],
            "lon": np.arange(5, 360, 10),
            "lat": np.arange(-85, 90, 10),
        }
        units = ["days since 2020-01-01", "m", "degrees_east", "degrees_north"]
        for (name, labels), unit in zip(axes.items(), units, strict=True):
            file.createDimension(name, len(labels))
            file.createVariable(name, "f8", name)[:] = labels
            file[name].units = unit
        file.createVariable("tas", "f4", tuple(axes), zlib=True, chunksizes=(2, 1, 8, 5))[:] = (
            values.swapaxes(2, 3)
        )
    like = write_scene(tmp_path / "like.tif", -31, 42, 4, (20, 17), **DEGREES)
    options = {"align": "bilinear", "like": like, "dates": "2020-01-02/"}
    found = as_dataarray(tmp_path / "model.nc", "tas", **options)
    rolled = np.roll(values[3, 1, ::-1], 18, axis=1)
    plain = write_scene(tmp_path / "plain.tif", -180, 90, values=rolled, predictor=1, **DEGREES)
    assert found.dims == ("time", "level", "y", "x")
    assert_like_gdal(found[2, 1], by_gdal([plain], found, "bilinear"), "bilinear")
    variable = open_source(tmp_path / "model.nc", options).variable("tas")
    np.testing.assert_array_equal(read_variable(variable, "device"), found)


@pytest.mark.parametrize(("method", "theirs"), [("nearest", "nearest"), ("bilinear", "linear")])
def test_uneven_latitudes_are_interpolated_as_xarray_does_it(tmp_path, method, theirs):
    random = np.random.default_rng(0)
    lat = "lat", 80 - random.uniform(2, 9, 20).cumsum(), {"units": "degrees_north"}
    lon = "lon", np.arange(5.0, 360, 10), {"units": "degrees_east"}
    model = xr.Dataset({"tas": (("lat", "lon"), random.random((20, 36)))}, {"lat": lat, "lon": lon})
    model.to_netcdf(tmp_path / "model.nc", encoding={"tas": {"zlib": True, "chunksizes": (3, 4)}})
    options = {"align": method, "like": write_scene(tmp_path / "like.tif", 11.3, 66, 1.3, **DEGREES)}
    found = as_dataarray(tmp_path / "model.nc", "tas", **options)
    np.testing.assert_allclose(found, model.tas.interp(lat=found.y, lon=found.x, method=theirs))
    variable = open_source(tmp_path / "model.nc", options).variable("tas")
    np.testing.assert_array_equal(read_variable(variable, "device"), found)
    with pytest.raises(InputError, match="not evenly spaced"):
        open_source(tmp_path / "like.tif", {"like": tmp_path / "model.nc"})


def test_scenes_on_both_sides_of_the_antimeridian_are_neighbours(tmp_path):
    west = write_scene(tmp_path / "20200601_B4.tif", 177, 10, 0.05, **DEGREES)
    east = write_scene(tmp_path / "20200701_B4.tif", -180, 10, 0.05, seed=1, **DEGREES)
    found = as_dataarray(tmp_path, "B4", align="nearest")
    assert found.shape == (2, 50, 120)
    np.testing.assert_array_equal(found[0, :, :60], as_dataarray(west)[0])
    np.testing.assert_array_equal(found[1, :, 60:], as_dataarray(east)[0])


@pytest.mark.slow
def test_runs_equal_those_on_an_import_and_a_store_can_give_the_grid(scenes, tmp_path):
    options = {"align": "average", "bbox": "15.0003,45.150,15.006,45.153", "dates": "2020-02/"}
    import_raster(scenes, tmp_path / "cube.zarr", **options)
    params = {"variable": "B5", "mask": "SCL", "keep": [4, 9]}
    expected = headrace.run(
        "composite", tmp_path / "cube.zarr", tmp_path / "imported", params=params
    ).dataset()
    assert expected["median"].shape[-2:] == (34, 46)
    like = {"align": "average", "dates": "2020-02/", "like": tmp_path / "cube.zarr"}
    for name, source, how in [("a", options, {"device": "test", "decode": "device"}), ("b", like, {})]:
        result = headrace.run("composite", scenes, tmp_path / name, params=params, source=source, **how)
        np.testing.assert_allclose(result.dataset()["median"], expected["median"], rtol=1e-6)
        np.testing.assert_array_equal(result.dataset().x, expected.x)
        assert result.dataset().rio.transform() == expected.rio.transform()
    assert headrace.verify(tmp_path / "a").ok


def test_a_file_that_a_workload_opens_is_put_on_the_same_grid(scenes, tmp_path):
    classes = np.random.default_rng(0).integers(1, 5, (40, 40), "u1")
    zones = write_scene(tmp_path / "zones.tif", -200, 100, 30, values=classes)
    options = {"align": "bilinear", "bbox": "15.0003,45.150,15.006,45.153"}
    other = open_source(scenes, options).open(str(zones))
    expected = by_gdal([zones], as_dataarray(scenes, "B4", **options), "nearest")
    np.testing.assert_array_equal(other.read(other.variable()), expected)


@pytest.mark.parametrize(
    ("month", "left", "keeps"),
    [(5, 10, True), (5, 200, False), pytest.param(0, 3, False, marks=pytest.mark.slow)],
)
def test_an_update_equals_a_fresh_run_whether_or_not_a_scene_changes_the_grid(tmp_path, month, left, keeps):
    scenes, size = tmp_path / "scenes", {"shape": (20, 24)}
    for earlier, (shift, top) in enumerate([(0, 0), (-33, 40), (73, -26)], start=1):
        for band in (4, 5):
            write_scene(
                scenes / f"20200{earlier}01_B{band}.tif", shift, top, seed=earlier + 10 * band, **size
            )
    job = {"params": {"red": "B4", "nir": "B5"}, "source": {"align": "bilinear", "variables": "B4,B5"}}
    headrace.run("ndvi", scenes, tmp_path / "out", part_size="4KiB", **job)
    for band in (4, 5):
        write_scene(scenes / f"{20200501 if month else 20191201}_B{band}.tif", left, seed=band, **size)
    result = headrace.run("ndvi", scenes, tmp_path / "out", part_size="4KiB", update=True, **job)
    assert_as_fresh(result, "ndvi", scenes, **job)
    assert (redone(result) < 0.5) == keeps


@pytest.mark.slow
def test_an_update_sees_a_scene_that_only_moved_and_a_tile_that_arrived(scenes, tmp_path):
    job = {"params": {"red": "B4", "nir": "B5"}, "source": {"align": "nearest"}}
    headrace.run("ndvi", scenes, tmp_path / "out", part_size="20KiB", **job)
    moved = "<PAMDataset><GeoTransform>500010, 10, 0, 5000000, 0, -10</GeoTransform></PAMDataset>"
    (scenes / "20200401_B4.tif.aux.xml").write_text(moved)
    write_scene(scenes / "east/20200201_B5.tif", 400, 0, shape=(20, 20))
    result = headrace.run("ndvi", scenes, tmp_path / "out", part_size="20KiB", update=True, **job)
    assert_as_fresh(result, "ndvi", scenes, **job)
    assert 0 < redone(result) < 1


@pytest.mark.slow
def test_a_stopped_run_resumes_only_under_the_same_options(scenes, tmp_path):
    job = {"params": {"red": "B4", "nir": "B5"}, "part_size": "20KiB", "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        headrace.run(
            "ndvi", scenes, tmp_path / "out", source={"align": "nearest"}, progress=stop_after(1), **job
        )
    with pytest.raises(headrace.errors.HeadraceError, match="source option align was 'nearest'"):
        headrace.run("ndvi", scenes, tmp_path / "out", source={"align": "average"}, **job)
    assert headrace.run("ndvi", scenes, tmp_path / "out", source={"align": "nearest"}, **job).card[
        "parts_resumed"
    ]


def test_a_box_reads_only_the_blocks_that_it_touches(scenes):
    options = {"align": "nearest", "variables": "B4", "dates": "2020-01/2020-02"}
    whole = as_dataarray(scenes, **options)
    with rasterio.open(scenes / "20200101_B4.tif") as file:
        offset = int(file.get_tag_item("BLOCK_OFFSET_1_0", "TIFF", 1))
    with (scenes / "20200101_B4.tif").open("r+b") as file:
        file.seek(offset + 20)
        file.write(bytes(20))
    with pytest.raises(DamagedChunkError, match="20200101_B4"):
        as_dataarray(scenes, **options)
    found = as_dataarray(scenes, bbox=[14.9, 45, 15.002, 46], **options)
    assert found.sizes["x"] == 13 + 16
    np.testing.assert_array_equal(found, whole.sel(x=found.x, y=found.y))


@pytest.mark.parametrize(
    ("scene", "options", "words"),
    [
        ({"crs": None}, {"align": "nearest"}, "no CRS in .*20200901_B4"),
        ({"left": 4e6, "top": -4e6}, {"align": "nearest"}, "so far apart"),
        ({}, {"align": "cubic"}, "'nearest', 'bilinear' or 'average'"),
        ({"left": 9000}, {"dates": "/2020-08", "like": "20200901_B4.tif"}, "None of the files"),
        ({}, {"like": "absent.tif"}, "absent.tif"),
        ({}, {"align": "nearest", "variables": "B6"}, "no variable 'B6'"),
        ({}, {"align": "nearest", "dates": 2021}, "run from 2020-01-01 to 2020-09-01"),
        ({}, {"align": "nearest", "bbox": "45,14,46,16"}, "seem to be swapped"),
    ],
)
def test_a_refusal_names_its_cause(scenes, monkeypatch, scene, options, words):
    write_scene(scenes / "20200901_B4.tif", **scene)
    monkeypatch.chdir(scenes)
    with pytest.raises(InputError, match=words):
        open_source(scenes, options)


@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_area(tmp_path):
    peaks = []
    for rows in (512, 512, 5120):
        shutil.rmtree(tmp_path / "scenes", ignore_errors=True)
        for month in (1, 2):
            path = tmp_path / f"scenes/20200{month}01_B4.tif"
            write_scene(path, 3 * month, shape=(rows, 1024), blockxsize=128, blockysize=128, zlevel=1)
        job = {
            "source": {"align": "bilinear", "bbox": "15.01,0,20,60"},
            "batch_size": "256KiB",
            "prefetch": 0,
            "readers": 1,  # Whether several have their scratch at one moment is a matter of chance.
        }
        tracemalloc.start()
        headrace.run("stats", tmp_path / "scenes", tmp_path / "out", overwrite=True, device="cpu", **job)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.parametrize("method", METHODS)
def test_real_landsat_scenes_are_as_reproject_match_makes_them(method):
    folder = reference_data("rasters/landsat_2018")
    for band, how in (("B5", method), ("BQA", "nearest")):
        found = as_dataarray(folder, band, align=method, nodata=0)
        for step, path in zip(found, sorted(folder.glob(f"*_{band}.TIF")), strict=True):
            scene = rioxarray.open_rasterio(path)[0].astype("f4")
            scene = (scene.where(scene != 0) if band == "B5" else scene).rio.write_nodata(np.nan)
            expected = scene.rio.reproject_match(step, resampling=rasterio.enums.Resampling[how]).values
            is_compared = np.isfinite(step.values) if how == "average" else ...
            np.testing.assert_allclose(
                step.values[is_compared], expected[is_compared], rtol=1e-6 * (how != "nearest")
            )
            assert np.isfinite(step).sum() >= 0.999 * np.isfinite(expected).sum()


def test_real_model_output_is_one_series_with_each_month_once():
    folder = reference_data("climate/monthly")
    found = xr.decode_cf(as_dataarray(folder, "tas", dates="2099/2100").to_dataset(name="tas")).tas
    assert [(date.year, date.month) for date in found.time.values] == [
        (year, month) for year in (2099, 2100) for month in range(1, 13)
    ]
    assert len(as_dataarray(folder, "tas", align="nearest")) == 12 * (2124 - 2005)


@pytest.mark.slow
def test_the_benchmark_checks_and_times_everything_at_a_tiny_size(tmp_path):
    figures = aligning.main(["--device", "cpu", "--side", "256", "--dates", "2", "--folder", str(tmp_path)])
    assert (
        figures["a box of 100 by 100 pixels in ten times"]["read_bytes"]
        < figures["bytes of the files"][1] / 2
    )
