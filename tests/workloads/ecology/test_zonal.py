import numpy as np
import pandas as pd
import pytest
import xarray as xr

from headrace.sources.opening import open_source
from headrace.workloads.ecology.places import zone_table
from headrace.workloads.ecology.places.zonal_counts import count_zones
from support.rasters import after, close, cube, noise, scene


@pytest.fixture
def table(run):
    return lambda store, **settings: run("zonal", store, settings, zones="zones")[1].table().to_pandas()


def check(found, values, zones):
    grouped = pd.Series(values.ravel(), dtype=np.float64).groupby(zones.ravel())
    expected = grouped.agg(["count", "mean", "min", "max"]).assign(
        sum=grouped.sum(min_count=1), std=grouped.std(0)
    )
    assert found.zone.tolist() == expected.index.tolist()
    for name in expected:
        close(found[name], expected[name], 1e-10, 1e-12)


def test_a_small_spread_among_large_values_is_exact(table, write):
    found = table(write(scene(v=1e8 + np.arange(3), zones=[1, 1, 1]), x=2), batch_size=1)
    close(found["std"], [np.sqrt(2 / 3)], 1e-12)


@pytest.mark.parametrize("count", [1, 7, 900])
def test_zones_may_be_few_or_many_sparse_and_large(table, write, count):
    ids = np.array([0, -5, 2**62 + 1, 2**62 + 2, *range(10, 10**6, 997)])[:count]
    values, zones = noise((70, 90), 0.2), np.random.default_rng(0).choice(ids, (70, 45)).repeat(2, axis=1)
    values[zones == -5] = np.nan
    dataset = xr.Dataset({"v": (("y", "x"), values), "zones": (("x", "y"), zones.T)})
    check(table(write(dataset, y=50, x=64), batch_size="8KiB"), values, zones)


def test_pixels_of_a_missing_zone_are_left_out(table, write):
    values, zones = noise((6, 6)), np.rint(noise((6, 6), 0.3, seed=1))
    zones[:3] = np.nan
    found = table(write(scene(v=values, zones=zones), y=3), batch_size=3)
    check(found, values, zones)
    assert found.zone.dtype == np.int64
    packed = scene(v=values, zones=np.nan_to_num(zones, nan=-99).astype(np.int8))
    packed.zones.attrs["_FillValue"] = -99
    check(table(write(packed)), values, zones)


def test_unsigned_zones_are_decoded(table, write):
    dataset = scene(v=[1.0, 2.0, 3.0], zones=np.int8([-56, 3, -1]))
    dataset.zones.attrs = {"_Unsigned": "true", "_FillValue": -1}
    assert table(write(dataset))[["zone", "sum"]].values.tolist() == [[3, 2], [200, 1]]


def test_each_date_gets_its_own_rows(table, write):
    values, zones = noise((3, 5, 6), 0.2), np.arange(30).reshape(5, 6) // 8
    dataset = cube(values, after([0, 10, 20])).assign(zones=(("y", "x"), zones))
    found = table(write(dataset, time=1, y=2), batch_size=2)
    assert found.time.tolist() == after([0, 10, 20]).repeat(4).tolist()
    for date, (_, rows) in enumerate(found.groupby("time")):
        check(rows, values[date], zones)


def test_zones_on_another_grid_are_refused(refusal, write):
    dataset = scene(v=noise((4, 4))).assign(zones=(("row", "column"), np.ones((2, 2), int)))
    assert "'v' and 'zones' are on different grids" in refusal("zonal", write(dataset), zones="zones")


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"batch_size": 9}, {"part_size": "1B"}])
def test_a_zone_with_an_infinity_has_numpys_mean_however_it_is_cut(table, write, settings):
    values = np.array([[np.inf, 1, np.inf, 1], [2, -np.inf, -np.inf, 2], [3, 3, 3, 3]])
    found = table(write(scene(v=values, zones=np.tile(np.arange(4), (3, 1))), y=1), **settings)
    np.testing.assert_array_equal(found["mean"], [np.inf, -np.inf, np.nan, 2])
    np.testing.assert_allclose(found["std"], [np.nan, np.nan, np.nan, np.sqrt(2 / 3)])
    np.testing.assert_array_equal(found[["min", "max"]].T, [values.min(axis=0), values.max(axis=0)])


@pytest.mark.parametrize("block_rows", [2, 11])
def test_the_table_is_the_same_in_small_blocks(table, write, monkeypatch, block_rows):
    zones = ("y", "x"), np.arange(30).reshape(5, 6) // 7, {"scale_factor": -2.0}
    store = write(xr.Dataset({"v": (("band", "depth", "y", "x"), noise((3, 2, 5, 6), 0.2)), "zones": zones}))
    expected = table(store)
    assert expected.zone.tolist() == [-8, -6, -4, -2, 0] * 6
    assert expected.depth.tolist() == ([0] * 5 + [1] * 5) * 3
    monkeypatch.setattr(zone_table, "_BLOCK_ROWS", block_rows)
    pd.testing.assert_frame_equal(table(store), expected, rtol=1e-12)


def test_no_zone_at_all_gives_an_empty_table_with_its_columns(table, write):
    found = table(write(scene(v=noise((2, 2)), zones=np.full((2, 2), np.nan))))
    assert (len(found), tuple(found.columns)) == (0, zone_table.COLUMNS)


@pytest.mark.parametrize("pattern", ["patches", "scattered"])
def test_the_zones_of_a_large_array_are_estimated_within_a_factor_of_two(write, pattern):
    y, x = np.indices((300, 300))
    zones = (
        y // 5 * 60 + x // 5 if pattern == "patches" else np.random.default_rng(0).integers(0, 900, y.shape)
    )
    source = open_source(write(scene(zones=zones), y=40, x=40))
    estimate = count_zones(source, source.variable("zones"), 1000)
    for region in (zones[:40, :40], zones[:80, :160], zones):
        assert 1 / 2 <= estimate.partial_bytes(region.size) / 1000 / len(np.unique(region)) <= 2


def test_a_mean_over_latitudes_says_that_it_is_not_weighted(run, write):
    grid = {"v": (("lat", "lon"), np.ones((3, 2))), "zones": (("lat", "lon"), np.ones((3, 2), int))}
    store = write(xr.Dataset(grid, {"lat": ("lat", [0.0, 40, 80], {"units": "degrees_north"})}))
    assert "not weighted by area" in str(run("zonal", store, zones="zones")[1].card["warnings"])
