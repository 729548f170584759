import numpy as np
import pandas as pd
import pytest
import xarray as xr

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
