"""The commands of the guides to districts and species run as they are written, and so does their benchmark."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import headrace
from support import manual
from support.places import LEFT, TOP, on_globe, write_features
from support.rasters import close, noise, write_raster

rasterio, shapely = pytest.importorskip("rasterio"), pytest.importorskip("shapely")
pytest.importorskip("pyogrio")
pytestmark = pytest.mark.slow


def follow(guide):
    for language, text in manual.blocks(f"docs/{guide}"):
        if language == "python":
            exec(text, {})
        elif language == "sh":
            manual.run_script(text)


def test_the_guide_to_districts_ends_in_their_cloudless_means(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values, flags = noise((2, 8, 8)), np.random.default_rng(0).choice([64, 64, 8, 16], (2, 8, 8)).astype("u2")
    for day in (0, 1):
        write_raster(tmp_path / f"scenes/2020060{day + 1}_ndvi.tif", values[day])
        write_raster(tmp_path / f"scenes/2020060{day + 1}_QA_PIXEL.tif", flags[day])
    halves = [shapely.box(LEFT + x, TOP - 80, LEFT + x + 40, TOP) for x in (0, 40)]
    write_features(tmp_path / "districts.gpkg", halves, name=["=West", "Öst"])
    follow("districts.md")
    table = pd.read_csv("districts.csv")
    assert (table.time.tolist()[1:3], table.zone.tolist()[:2]) == (
        ["2020-06-01", "2020-06-02"],
        ["'=West", "Öst"],
    )
    close(
        table["mean"],
        np.nanmean(np.where(flags == 64, values, np.nan).reshape(2, 8, 2, 4), axis=(1, 3)).ravel(),
    )


def test_the_guide_to_species_ends_in_the_forests_own_probabilities(tmp_path, monkeypatch):
    joblib = pytest.importorskip("joblib")
    monkeypatch.chdir(tmp_path)
    climate = {
        "bio1": np.arange(20, dtype="f4")[:, None] + noise((20, 30)) / 9,
        "bio12": noise((20, 30), seed=1),
    }
    for name, values in climate.items():
        grid = {"crs": "EPSG:4326", "transform": rasterio.Affine(1, 0, 0, 0, -1, 60)}
        write_raster(tmp_path / f"climate/{name}.tif", values, **grid)
    places = np.random.default_rng(0).uniform([50, 5], [52, 25], (200, 2))
    rows = "".join(f'{n}\t"a\t{lat}\t{lon}\n' for n, (lat, lon) in enumerate(places))
    (tmp_path / "occurrences.csv").write_text(
        f"gbifID\tlocality\tdecimalLatitude\tdecimalLongitude\n{rows}200\t\t\t\n"
    )
    follow("species.md")
    expected = joblib.load("forest.joblib").predict_proba(
        pd.DataFrame({k: v.ravel() for k, v in climate.items()})
    )
    with rasterio.open("range.tif") as file:
        found = file.read(file.descriptions.index("probability_1") + 1)
    close(found.ravel(), expected[:, 1])
    assert found[8:10].mean() > 0.6 > 0.1 > found[12:].mean()


def test_a_model_of_some_sampled_bands_finds_them_again(write, tmp_path):
    linear_model = pytest.importorskip("sklearn.linear_model")
    bands = xr.concat(
        [on_globe(noise((6, 12), seed=n)).v for n in range(3)], xr.DataArray([1, 2, 12], dims="bioclim")
    )
    store = write(bands.to_dataset(name="bio"))
    (tmp_path / "a.csv").write_text("lon,lat\n10,10\n50,-40\n100,70\n200,10\n")
    rows = (
        headrace.run("sample", store, tmp_path / "a", params={"points": tmp_path / "a.csv"})
        .table()
        .to_pandas()
    )
    model = linear_model.LinearRegression().fit(rows[["bio_12", "bio_1"]], rows.bio_12 - 2 * rows.bio_1)
    found = headrace.run("predict", store, tmp_path / "b", params={"model": model}).dataset()["prediction"]
    close(found, bands[2] - 2 * bands[0], 1e-4, 1e-4)


def test_the_benchmark_compares_answers_at_a_tiny_size():
    pytest.importorskip("exactextract")
    from benchmarks import places

    tiny = "zonal --device cpu --polygons 9 --dates 3 --side 40 --processes 1"
    assert places.main(tiny.split())["zonal"]["exactextract"]["processor"] > 0
    peaks = places.main(["memory", *tiny.split()[1:]])["memory"]
    assert [name for name, (small, large) in peaks.items() if large > 1.2 * small] == []
