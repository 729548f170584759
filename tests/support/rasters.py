"""Generated rasters."""

import numpy as np
import xarray as xr


def noise(shape, missing=0.0, dtype=np.float32, seed=0):
    """Normal values, of which a share is NaN."""
    random = np.random.default_rng(seed)
    return np.where(random.random(shape) < missing, np.nan, random.normal(size=shape)).astype(dtype)


def after(days, start="2020-01-01"):
    """The dates that lie these numbers of days after the start."""
    return np.datetime64(start, "s") + np.rint(np.asarray(days) * 86400).astype("timedelta64[s]")


def cube(values, times, **others):
    """A (time, y, x) dataset with the variable `v`. A bare series becomes one pixel."""
    arrays = {name: np.asarray(array) for name, array in {"v": values, **others}.items()}
    variables = {n: (("time", "y", "x"), a if a.ndim == 3 else a[:, None, None]) for n, a in arrays.items()}
    return xr.Dataset(variables, {"time": times})


def scene(**variables):
    """A (y, x) dataset."""
    return xr.Dataset({name: (("y", "x"), np.atleast_2d(values)) for name, values in variables.items()})


def close(found, expected, rtol=1e-5, atol=1e-6):
    """Equal in shape, NaN for NaN, and within the tolerance."""
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(found, np.float64), expected, rtol=rtol, atol=atol)
