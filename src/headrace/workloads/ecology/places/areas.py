"""The areas of a grid's cells, which differ from one latitude to the next."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, require
from headrace.formats.places.axes import is_in_degrees, unpacked
from headrace.formats.places.map_grid import MapAxis, MapGrid
from headrace.source import Coordinate, Source, Variable

_OTHER_LATITUDE_NAMES = ("rlat", "nav_lat", "xlat")
AREA_TOLERANCE = 0.01
"""Cells whose areas differ by less than this share count as equal."""
_KNOT_METRES, _MOST_KNOTS = 25_000, 513

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class CellAreas:
    """Areas on the sphere, in a unit of their own: a row's height, times a column's width, times a scale."""

    heights: Floats
    widths: Floats
    scales: Floats | None = None
    """On a projected grid: true area over projected area, at even steps from the first pixel to the last."""

    def of(self, rows: slice, columns: slice) -> Floats:
        areas = np.outer(self.heights[rows], self.widths[columns])
        if self.scales is not None:
            scales = _interpolated(self.scales, rows, len(self.heights))
            areas *= _interpolated(scales.T, columns, len(self.widths)).T
        return areas


def cell_areas(grid: MapGrid) -> CellAreas:
    crs = grid.needed_crs("the areas of its cells are unknown")
    widths = np.abs(np.diff(grid.x.edges) / grid.x.step)
    if crs.is_geographic:
        return CellAreas(np.abs(np.diff(np.sin(np.deg2rad(grid.y.edges.clip(-90, 90))))), widths)
    heights = np.abs(np.diff(grid.y.edges) / grid.y.step)
    if not crs.is_projected:
        return CellAreas(heights, widths)
    projection, metres = require("pyproj", "geo").Proj(crs), crs.axis_info[0].unit_conversion_factor
    places = projection(*np.meshgrid(_knots(grid.x, metres), _knots(grid.y, metres)), inverse=True)
    with np.errstate(divide="ignore"):
        scales = 1 / np.abs(projection.get_factors(*places).areal_scale)
    is_on_earth = np.isfinite(scales) & (scales > 0)
    if not is_on_earth.any():
        raise InputError(
            f"{grid.name!r} does not lie on the Earth, so its cells have no area. Check its CRS."
        )
    return CellAreas(heights, widths, np.where(is_on_earth, scales, np.median(scales[is_on_earth])))


def _knots(axis: MapAxis, unit_metres: float) -> Floats:
    wanted = math.ceil(abs(axis.step) * axis.size * unit_metres / _KNOT_METRES) + 1
    count = max(min(wanted, axis.size, _MOST_KNOTS), 2)
    return np.interp(np.linspace(0, axis.size - 1, count), np.arange(axis.size), axis.centres)


def _interpolated(knots: Floats, pixels: slice, size: int) -> Floats:
    """Linearly, along the first axis."""
    places = np.arange(pixels.start, pixels.stop) * ((len(knots) - 1) / max(size - 1, 1))
    before = np.minimum(places.astype(np.int64), len(knots) - 2)
    shares = (places - before)[:, None]
    return np.asarray(knots[before] * (1 - shares) + knots[before + 1] * shares)


def warn_if_not_weighted_by_area(
    source: Source, variable: Variable, advice: str = "", rows: range | None = None
) -> None:
    """Warn that a plain mean of `variable` counts small cells as much as large ones, if its grid has both.

    With `rows`, only those count.
    """
    latitudes = _latitudes(source.coordinates(variable))
    if latitudes is not None and rows is not None:
        latitudes = latitudes[rows.start : rows.stop]
    if latitudes is None or latitudes.size == 0:
        return
    areas = np.cos(np.deg2rad(latitudes))
    if areas.min() < (1 - AREA_TOLERANCE) * areas.max():
        source.warn(
            f"The mean and std of {variable.name!r} are not weighted by area: every cell counts the "
            f"same, although cells differ in size between latitudes {latitudes.min():g} and {latitudes.max():g}."
            + advice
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
            degrees = unpacked(coordinate)
            return np.asarray(degrees[np.abs(degrees) <= 90])
    return None


def _is_latitude(name: str, coordinate: Coordinate) -> bool:
    """Also about a rotated pole, where cells shrink in the same way."""
    is_rotated = coordinate.attrs.get("standard_name") == "grid_latitude"
    return is_rotated or name.lower() in _OTHER_LATITUDE_NAMES or is_in_degrees("Y", name, coordinate)
