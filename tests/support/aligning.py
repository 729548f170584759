"""Scenes on unlike grids, and what GDAL makes of them."""

import numpy as np

from headrace.sources.opening import open_source
from support.rasters import write_raster

TILES = {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate", "predictor": 2}


def write_scene(path, left=0.0, top=0.0, pixel=10.0, shape=(50, 60), seed=0, origin=(5e5, 5e6), **options):
    """Integers with some zeros. `left` and `top` count from `origin`; `pixel` may be a pair, across and down."""
    from rasterio import Affine

    random = np.random.default_rng(seed)
    values = options.pop("values", random.integers(-200, 3000, shape).clip(0).astype("u2"))
    across, down = np.broadcast_to(pixel, 2) * (1, -1)
    transform = Affine(across, 0, origin[0] + left, 0, down, origin[1] + top)
    return write_raster(path, values, transform=transform, **TILES | {"nodata": 0} | options)


def as_dataarray(store, name=None, **options):
    """A variable's physical values with its coordinates, as a workload sees them."""
    import xarray as xr

    source = open_source(store, options)
    variable = source.variable(name)
    coordinates = {key: (c.dims, c.values, dict(c.attrs)) for key, c in source.coordinates(variable).items()}
    values = variable.packing.decode(source.read(variable), np.float64)
    return xr.DataArray(values, coordinates, variable.dims)


def by_gdal(files, like, method, **options):
    """Each file warped onto the grid of a `DataArray`. The first that has a value counts."""
    import rasterio
    from rasterio.vrt import WarpedVRT

    mapping, (height, width) = like.spatial_ref.attrs, like.shape[-2:]
    transform = rasterio.Affine.from_gdal(*map(float, mapping["GeoTransform"].split()))
    grid = {"crs": mapping["crs_wkt"], "transform": transform, "height": height, "width": width}
    how = {"resampling": rasterio.enums.Resampling[method], "tolerance": 1e-9, "dtype": "float64"}
    result = np.full((height, width), np.nan)
    for path in files:
        with rasterio.open(path) as file, WarpedVRT(file, nodata=np.nan, **grid, **how, **options) as warped:
            result = np.where(np.isnan(result), warped.read(1), result)
    return result
