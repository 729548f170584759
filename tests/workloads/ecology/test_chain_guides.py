"""The commands of the guides on greening, bioclimatic variables and chains run as they are written."""

import contextlib
import itertools

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import headrace
from support import manual, reference_data
from support.rasters import after, close, cube, noise, write_raster

rasterio = pytest.importorskip("rasterio")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def follow(guide, folder):
    (script,) = [text for language, text in manual.blocks(f"docs/{guide}") if language == "sh"]
    with contextlib.chdir(folder):
        manual.run_script(script)


def bands_of(path):
    with rasterio.open(path) as file:
        return dict(zip(file.descriptions, file.read(), strict=True)), file.crs.to_epsg(), file.transform


def test_landsat_scenes_on_shifted_grids_become_a_map_of_greening(tmp_path):
    random, ndvi = np.random.default_rng(0), np.full((4, 3, 6, 10), np.nan)
    for year, month in np.ndindex(4, 3):
        red, nir = random.integers([[[8000]], [[15000]]], [[[9999]], [[25000]]], (2, 6, 8), np.uint16)
        qa = random.choice(np.uint16([21824, 21824, 21824, 22280, 23888, 21762]), (6, 8))
        red[0, :2] = 0
        grid = {"transform": rasterio.Affine(30, 0, 500_000 + 30 * month, 0, -30, 5_000_000)}
        for band, values in {"SR_B4": red, "SR_B5": nir, "QA_PIXEL": qa}.items():
            name = f"LC08_L2SP_013032_{2018 + year}0{6 + month}10_20230831_02_T1_{band}.TIF"
            write_raster(tmp_path / "scenes" / name, values, **grid)
        low, high = red * 0.0000275 - 0.2, nir * 0.0000275 - 0.2
        ndvi[year, month, :, month : month + 8] = np.where(
            (qa == 21824) & (red > 0), (high - low) / (high + low), np.nan
        )
    follow("greening.md", tmp_path)
    (bands, epsg, transform), medians = bands_of(tmp_path / "greening.tif"), np.nanmedian(ndvi, axis=1)
    years = np.array([0, 365, 730, 1096]) / 365.25
    assert (list(bands), epsg, transform.c) == (["slope", "p", "n"], 32633, 500_000)
    close(bands["n"], np.isfinite(medians).sum(axis=0))
    for row, column in np.argwhere(bands["n"] > 1):
        series = medians[:, row, column]
        expected = scipy.stats.theilslopes(series[np.isfinite(series)], years[np.isfinite(series)]).slope
        close(bands["slope"][row, column], expected)


def test_real_scenes_give_what_rioxarray_and_xarray_give(tmp_path):
    rioxarray, folder = pytest.importorskip("rioxarray"), reference_data("rasters/landsat_2018")
    params = {"red": "B4", "nir": "B5", "mask": "BQA", "drop_bits": 4, "statistics": "median"}
    source = {"align": "nearest", "nodata": 0}
    result = headrace.run(
        "ndvi,composite", folder, tmp_path / "out", params=params, source=source, chain=True, device="cpu"
    )
    found = result.dataset()["median"].load()

    def band(name):
        scenes = [rioxarray.open_rasterio(path)[0] for path in sorted(folder.glob(f"*_{name}.TIF"))]
        return np.float64([each.rio.write_nodata(0).rio.reproject_match(found).values for each in scenes])

    red, nir, is_clear = band("B4"), band("B5"), band("BQA").astype(int) & 16 == 0
    close(
        found,
        np.nanmedian(np.where(is_clear & (red > 0) & (nir > 0), (nir - red) / (nir + red), np.nan), axis=0),
    )


def test_daily_model_output_becomes_a_map_of_each_bioclimatic_variable(tmp_path):
    (tmp_path / "daily").mkdir()
    days = [("pr", "kg m-2 s-1", None), ("tasmin", "K", 275.15), ("tasmax", "K", 283.15)]
    for year, (name, units, kelvin) in itertools.product((2070, 2071, 2072), days):
        value = kelvin or (year - 2070) / 86400
        times = xr.date_range(f"{year}-01-01T12", periods=365, calendar="noleap", use_cftime=True)
        places = {
            "lat": ("lat", [40.0, 41], {"units": "degrees_north"}),
            "lon": ("lon", [5.0, 6], {"units": "degrees_east"}),
        }
        variable = ("time", "lat", "lon"), np.full((365, 2, 2), value, "f4"), {"units": units}
        file = tmp_path / "daily" / f"{name}_day_CanESM2_rcp85_r1i1p1_{year}.nc"
        xr.Dataset({name: variable}, {"time": times, **places}).to_netcdf(file)
    follow("bioclim.md", tmp_path)
    bands, epsg, _ = bands_of(tmp_path / "bioclim.tif")
    assert (len(bands), epsg) == (19, 4326)
    close([bands[f"bio_{number}"][0, 0] for number in (1, 2, 12, 13)], [6, 8, 1.5 * 365, 1.5 * 31])


def test_the_command_of_the_page_on_chains_saves_the_composite(tmp_path):
    data = cube(noise((3, 2, 2)), after([0, 400, 800]), nir=noise((3, 2, 2), seed=1)).rename(v="red")
    data.to_zarr(tmp_path / "scenes", consolidated=False)
    follow("chains.md", tmp_path)
    close(
        headrace.Result.open(tmp_path / "greening").dataset("composite")["median"],
        (data.nir - data.red) / (data.nir + data.red),
    )
