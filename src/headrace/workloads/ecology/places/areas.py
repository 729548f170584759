"""Whether the cells of a grid differ in area, as they do from one latitude to the next."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.source import Coordinate, Source, Variable

LATITUDE_NAMES = ("lat", "lats", "latitude", "rlat", "nav_lat", "xlat")
LATITUDE_UNITS = ("degrees_north", "degree_north", "degrees_n", "degree_n", "degreesn", "degreen")
AREA_TOLERANCE = 0.01
"""Cells whose areas differ by less than this share count as equal."""


def warn_if_not_weighted_by_area(source: Source, variable: Variable) -> None:
    """Warn that a plain mean of `variable` counts small cells as much as large ones, if its grid has both."""
    latitudes = _latitudes(source.coordinates(variable))
    if latitudes is None or latitudes.size == 0:
        return
    areas = np.cos(np.deg2rad(latitudes))
    if areas.min() < (1 - AREA_TOLERANCE) * areas.max():
        source.warn(
            f"The mean and std of {variable.name!r} are not weighted by area: every cell counts the "
            f"same, although cells differ in size between latitudes {latitudes.min():g} and {latitudes.max():g}."
        )


def _latitudes(coordinates: dict[str, Coordinate]) -> NDArray[Any] | None:
    """The latitudes of the grid in degrees; None for a projected grid, or for a list of stations."""
    mappings = [coordinate.attrs for coordinate in coordinates.values() if not coordinate.dims]
    wkts = [str(attrs.get("crs_wkt") or attrs.get("spatial_ref") or "") for attrs in mappings]
    kinds = {attrs["grid_mapping_name"] for attrs in mappings if "grid_mapping_name" in attrs}
    geographic = "latitude_longitude" in kinds or any(wkt.startswith(("GEOGCS", "GEOGCRS")) for wkt in wkts)
    projected = not geographic and (bool(kinds) or any(wkts))
    for name, coordinate in coordinates.items():
        is_axis = coordinate.dims == (name,)
        is_curved_grid = len(coordinate.dims) == 2 and not projected
        if coordinate.values.dtype.kind not in "iuf" or not (is_axis or is_curved_grid):
            continue
        if _is_latitude(name, coordinate) or (geographic and name.lower() == "y"):
            scale, offset = coordinate.attrs.get("scale_factor", 1), coordinate.attrs.get("add_offset", 0)
            degrees = coordinate.values.astype(np.float64) * scale + offset
            return np.asarray(degrees[np.abs(degrees) <= 90])
    return None


def _is_latitude(name: str, coordinate: Coordinate) -> bool:
    return (
        name.lower() in LATITUDE_NAMES
        or str(coordinate.attrs.get("units")).lower() in LATITUDE_UNITS
        or coordinate.attrs.get("standard_name") in ("latitude", "grid_latitude")
    )
