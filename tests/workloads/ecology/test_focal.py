import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import close, noise, scene

FUNCTIONS = {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN", "ignore:Mean of empty", "ignore:Degrees of freedom")


def by_numpy(values, window, name):
    padded = np.pad(values.astype(np.float64), [(side // 2,) * 2 for side in window], constant_values=np.nan)
    return FUNCTIONS[name](np.lib.stride_tricks.sliding_window_view(padded, window), axis=(2, 3))


def test_the_window_skips_nan_and_shrinks_at_the_edge(maps, write):
    mean = maps("focal", write(scene(v=[[1, np.nan, 3], [4, 5, 6], [7, 8, 9]])), window=[3, 3])["mean"]
    close([mean[1, 1], mean[0, 0], mean[0, 1]], [5.375, 10 / 3, 3.8])


@pytest.mark.parametrize("window", [(1, 1), (5, 5), (3, 7), (19, 1), (21, 23), (101, 3)])
def test_windows_of_any_size_match_numpy(maps, write, window):
    values = noise((37, 70), 0.3)
    values[10:22, 10:22] = np.nan
    found = maps("focal", write(scene(v=values), y=8, x=32), window=window)
    for name in FUNCTIONS:
        close(found[name], by_numpy(values, window, name))


def test_a_small_spread_among_large_values_is_exact(maps, write):
    values = 1e9 + noise((9, 9), 0.1, np.float64)
    values[:4, :4] = 1e9
    close(maps("focal", write(scene(v=values)))["std"], by_numpy(values - 1e9, (3, 3), "std"), 1e-6, 0)


def test_min_valid_and_keep_nan_leave_gaps(maps, write):
    values = noise((12, 13), 0.4)
    found = maps("focal", write(scene(v=values), y=5), window=3, statistics="max", min_valid=5, keep_nan=True)
    enough = ndimage.convolve(np.isfinite(values) * 1, np.ones((3, 3), int), mode="constant") >= 5
    close(found["max"], np.where(enough & np.isfinite(values), by_numpy(values, (3, 3), "max"), np.nan))
    assert list(found) == ["max"]


def test_packed_values_give_physical_results(maps, write):
    packed = np.int16(100 * noise((6, 7)))
    dataset = xr.Dataset({"v": (("y", "x"), packed, {"scale_factor": -0.01, "add_offset": 290.0})})
    found = maps("focal", write(dataset))
    for name in FUNCTIONS:
        close(found[name], by_numpy(packed * -0.01 + 290, (3, 3), name))


@pytest.mark.parametrize("dims", [("lon", "time", "lat"), ("east", "time", "north")])
def test_rows_and_columns_are_found_by_name_or_axis(maps, write, dims):
    values = noise((6, 2, 7))
    axes = {"east": ("east", range(6), {"axis": "X"}), "north": ("north", range(7), {"axis": "Y"})}
    found = maps(
        "focal", write(xr.Dataset({"v": (dims, values)}, axes if "east" in dims else {})), window=[5, 3]
    )
    assert found["mean"].dims == dims
    close(found["mean"][:, 1].T, by_numpy(values[:, 1].T, (5, 3), "mean"))


def test_a_window_that_cannot_work_is_refused(refusal, write):
    store = write(scene(v=noise((4, 4))))
    assert "[4, 3], and an even side has no centre" in refusal("focal", store, window=[4, 3])
    assert "min_valid is 10" in refusal("focal", store, min_valid=10)
    assert "window" in refusal("focal", store, window=[-3, 3])
