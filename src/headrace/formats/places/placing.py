"""The slips that put points or polygons in the wrong place: a missing CRS, a wrong one, and swapped axes."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.places.crs import crs_name, transform
from headrace.formats.places.map_grid import MapGrid

Floats = NDArray[np.float64]
TURN_DEGREES = 360.0
_SLACK_DEGREES = 1e-3
"""Files of the whole world overshoot a pole by a rounding error."""


def are_degrees(x: Floats, y: Floats) -> NDArray[np.bool_]:
    """Which pairs can be a longitude and a latitude."""
    return (np.abs(x) <= TURN_DEGREES + _SLACK_DEGREES) & (np.abs(y) <= 90 + _SLACK_DEGREES)


def check_degrees(path: Path, x: Floats, y: Floats, advice_if_swapped: str) -> None:
    """Refuse finite coordinates that are mostly no longitudes and latitudes."""
    is_wrong = ~are_degrees(x, y)
    if not is_wrong.any():
        return
    first = int(is_wrong.argmax())
    example = f"{path} has the longitude {x[first]:g} and the latitude {y[first]:g}"
    if are_degrees(y, x).all() and 10 * is_wrong.sum() > len(x):
        raise InputError(f"{example}, so the two seem to be swapped. {advice_if_swapped}")
    if 2 * is_wrong.sum() > len(x):
        raise InputError(
            f"{example}, which are not degrees. If they are projected, name their CRS, as with -p crs=EPSG:32633."
        )


def pixels_at(grid: MapGrid, crs: Any, x: Floats, y: Floats) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The row and column under each point, or -1 in both. A `crs` of None is the grid's own."""
    if crs is not None:
        x, y = transform(crs, grid.crs, x, y)
    rows, columns = grid.y.pixels(y), grid.x.pixels(x)
    if grid.is_geographic:
        for turn in (TURN_DEGREES, -TURN_DEGREES):
            columns = np.where(columns < 0, grid.x.pixels(x + turn), columns)
    is_inside = (rows >= 0) & (columns >= 0)
    return np.where(is_inside, rows, -1), np.where(is_inside, columns, -1)


def both_extents(grid: MapGrid, crs: Any, x: Floats, y: Floats) -> str:
    """A sentence by which a user can see why nothing overlaps."""

    def extent(xs: Any, ys: Any, own_crs: Any) -> str:
        where = f" in {crs_name(own_crs)}" if own_crs else ""
        return f"x {np.min(xs):.8g} to {np.max(xs):.8g} and y {np.min(ys):.8g} to {np.max(ys):.8g}{where}"

    return f"They span {extent(x, y, crs)}, and the map spans {extent(grid.x.span, grid.y.span, grid.crs)}."
