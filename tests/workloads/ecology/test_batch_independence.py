import numpy as np
import pytest
import xarray as xr

from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import after, cube, noise

JOBS = {
    "ndvi": {"red": "v", "nir": "w"},
    "composite": {"variable": "v"},
    "trend": {"variable": "v"},
    "bioclim": {"prec": "v", "tmin": "w", "tmax": "w"},
    "focal": {"variable": "v", "window": [5, 3]},
    "convolve": {"variable": "w", "weights": {"y": [0.1, 0.7, 0.3], "x": [0.9, 0.2]}},
}


@pytest.mark.parametrize("workload", JOBS)
def test_every_bit_is_the_same_under_any_batch_size(maps, write, workload):
    values, others = noise((12, 19, 11), 0.02, np.float64), noise((12, 19, 11), 0, np.float64, seed=1)
    store = write(cube(values, after(np.arange(12) * 31), w=others), y=9, x=10)
    small, large = (
        maps(workload, store, {"batch_size": size}, **JOBS[workload]) for size in ("1KiB", "1GiB")
    )
    xr.testing.assert_equal(small, large)
    assert all(array.notnull().any() for array in small.values())
