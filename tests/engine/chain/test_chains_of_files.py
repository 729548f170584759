"""Chains on scenes in files, under source options, and into the workloads on places."""

import numpy as np
import pytest
import xarray as xr

import headrace
from headrace.api.run import run_job
from headrace.jobfile import job_of, job_spec
from support.places import write_features
from support.rasters import close, write_raster
from support.updates import assert_as_fresh

pytest.importorskip("rasterio")
BANDS = ("blue", "red", "nir", "qa")
PARAMS = {"mask": "qa", "drop_bits": 1, "period": "year", "statistics": "median"}
TILES = {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate", "predictor": 2}


def write_scenes(folder, numbers, **layout):
    for number in numbers:
        values = np.random.default_rng(number).integers(0, 9, (4, 20, 24), np.uint16)
        path = folder / f"scene_{2001 + number // 2}-0{1 + number % 2}-01.tif"
        write_raster(path, values, nodata=0, properties={"descriptions": BANDS}, **layout)
    return folder


def one_by_one(scenes, folder, device, **options):
    headrace.run(
        "ndvi", scenes, folder / "a", params={"mask": "qa", "drop_bits": 1}, device=device, **options
    )
    params = {"period": "year", "statistics": "median"}
    return headrace.run(
        "composite", folder / "a" / "ndvi.zarr", folder / "b", params=params, device=device
    ).dataset()


@pytest.mark.parametrize(
    ("layout", "decode"),
    [pytest.param(TILES, "host", marks=pytest.mark.slow), (TILES, "device"), ({"blockysize": 3}, "host")],
)
def test_interleaved_bands_are_decoded_once(layout, decode, tmp_path, device):
    scenes, source = write_scenes(tmp_path / "scenes", range(4), **layout), {"dates": "2001-02/"}
    on = "test" if (device, decode) == ("cpu", "device") else device
    options = {"params": PARAMS, "source": source, "decode": decode, "device": on}
    result = headrace.run("ndvi,composite", scenes, tmp_path / "out", chain=True, **options)
    assert [each["name"] for each in result.card["passes"][0]["inputs"]] == ["red+nir+qa"]
    xr.testing.assert_identical(result.dataset(), one_by_one(scenes, tmp_path, device, source=source))


def test_a_new_year_of_scenes_is_all_that_an_update_reads(tmp_path):
    scenes, options = write_scenes(tmp_path / "scenes", range(4), **TILES), {"params": PARAMS, "chain": True}
    first = headrace.run("ndvi,composite", scenes, tmp_path / "out", device="cpu", part_size="1B", **options)
    write_scenes(scenes, [4, 5], **TILES)
    result = headrace.run(
        "ndvi,composite", scenes, first.out, device="cpu", part_size="1B", update=True, **options
    )
    assert result.card["parts_resumed"] == first.card["parts_total"] > 1
    assert_as_fresh(result, "ndvi,composite", scenes, **options)
    assert headrace.verify(result.out, sample="all").ok


def test_a_chain_ends_in_points_or_zones(tmp_path):
    scenes = write_scenes(tmp_path / "scenes", range(4), **TILES)
    medians = one_by_one(scenes, tmp_path, "cpu")["median"]
    (tmp_path / "sites.csv").write_text("site,x,y\na,500015,4999995\nb,500225,4999815\n")
    params = PARAMS | {"points": tmp_path / "sites.csv", "crs": "EPSG:32633"}
    result = headrace.run(
        "ndvi,composite,sample", scenes, tmp_path / "points", params=params, chain=True, device="cpu"
    )
    close(result.table()["median"].to_numpy(), medians.values[:, [0, 18], [1, 22]].T.ravel())
    assert result.table().column_names == ["site", "x", "y", "time", "median"]
    assert result.card["workloads"][1]["chain"] == "staged"
    assert headrace.verify(result.out, sample="all").ok

    zones = write_raster(tmp_path / "zones.tif", np.arange(480, dtype="u2").reshape(20, 24) // 240)
    job = 'workload = "ndvi,composite,zonal"\nstore = "scenes"\nout = "zones"\n'
    job += 'chain = true\nsave = ["ndvi"]\n[params]\n'
    job += 'period = "year"\nstatistics = "median"\nmask = "qa"\ndrop_bits = 1\n'
    (tmp_path / "job.toml").write_text(f'{job}zones = "{zones}"')
    result = run_job(job_of(job_spec(tmp_path / "job.toml")))
    close(result.table()["mean"].to_numpy(), np.nanmean(medians.values.reshape(4, -1), axis=1))
    assert len(result.card["passes"]) == 1


def test_polygons_on_a_part_of_the_map_share_the_read_of_the_index(tmp_path, device):
    shapely = pytest.importorskip("shapely")
    scenes = write_scenes(tmp_path / "scenes", range(2), **TILES)
    zones = write_features(tmp_path / "a.gpkg", [shapely.box(500_170, 4_999_810, 500_230, 4_999_900)])
    params = {"zones": zones, "mask": "qa", "drop_bits": 1}
    options = {"params": params, "chain": True, "save": "ndvi", "batch_size": 1, "device": device}
    result = headrace.run("ndvi,zonal", scenes, tmp_path / "out", **options)
    close(result.table()["mean"], result.dataset("ndvi")["ndvi"][:, 10:19, 17:23].mean(["y", "x"]))
    assert len(result.card["passes"]) == 1
