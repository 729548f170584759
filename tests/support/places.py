"""Generated maps with a CRS, and files of polygons and points."""

import warnings

import numpy as np
import xarray as xr

from support.rasters import after

UTM, LEFT, TOP, STEP = "EPSG:32633", 500_000, 5_000_000, 10


def on_utm(crs=UTM, step=STEP, left=LEFT, top=TOP, **variables):
    """A north-up dataset of (y, x) and (time, y, x) arrays. `crs=None` needs none of the `geo` extra."""
    dims, attrs = ("time", "y", "x"), {"grid_mapping": "crs"} if crs else {}
    dataset = xr.Dataset({name: (dims[-values.ndim :], values, attrs) for name, values in variables.items()})
    dataset["x"] = left + step * (np.arange(dataset.sizes["x"]) + 0.5)
    dataset["y"] = top - step * (np.arange(dataset.sizes["y"]) + 0.5)
    if "time" in dataset.dims:
        dataset["time"] = after(np.arange(dataset.sizes["time"]))
    return dataset.assign(crs=((), 0, {"crs_wkt": crs})) if crs else dataset


def on_globe(values, first_longitude=0):
    """The whole Earth, from south to north, as climate models write it."""
    rows, columns = values.shape
    latitudes, longitudes = (
        (np.arange(rows) + 0.5) * 180 / rows - 90,
        (np.arange(columns) + 0.5) * 360 / columns,
    )
    return xr.Dataset(
        {"v": (("lat", "lon"), values)}, {"lat": latitudes, "lon": first_longitude + longitudes}
    )


def write_features(path, shapes, crs=UTM, layer=None, **columns):
    import pyogrio.raw
    import shapely

    kinds = {shape.geom_type for shape in shapes if shape is not None}
    values = [np.array(cells, object if isinstance(cells[0], str) else None) for cells in columns.values()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some files are meant to lack a CRS.
        kind = kinds.pop() if len(kinds) == 1 else "Unknown"
        wkb = shapely.to_wkb(np.array(shapes, object))
        pyogrio.raw.write(path, wkb, values, list(columns), layer=layer, crs=crs, geometry_type=kind)
    return path
