"""The rows and columns of a map that a box of longitudes and latitudes touches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.places.axes import Floats, Plane
from headrace.formats.places.crs import WGS84, transformer

Positions = range | NDArray[np.int64]
Box = Sequence[float]
"""West, south, east and north. A west beyond the east crosses the antimeridian."""

_SLACK = 0.001
"""A pixel that reaches into the box by less than this share of its width only borders on it."""
_MESH_POINTS, _HALVINGS = 101, 24


def touched(plane: Plane, box: Box, where: str) -> tuple[Positions, Positions]:
    """Rows and columns. The columns run over the end of the array and on from its start, if the box does.

    Raises:
        InputError: The map has no CRS, or the box misses it.
    """
    if plane.crs is None:
        raise InputError(f"{where} has no CRS, so a bbox in degrees cannot be placed on it. Give it one.")
    rows, columns = _touched(plane, box, where)
    if len(rows) and len(columns):
        if box[0] > box[2] and not plane.is_in_degrees:
            west, _, east, _ = _extent_in_degrees(plane)
            if west < box[2] and box[0] < east and east - west < 180:
                raise _at_both_ends(where)
        return rows, columns
    swapped = box[1], box[0], box[3], box[2]
    is_swapped = -90 <= box[0] <= box[2] <= 90 and all(map(len, _touched(plane, swapped, where)))
    raise missed(box, where, _extent_in_degrees(plane), is_swapped)


def _extent_in_degrees(plane: Plane) -> Box:
    (south, north), (west, east) = _span(plane.y), _span(plane.x)
    if plane.is_in_degrees:
        return west, south, east, north
    return tuple(transformer(plane.crs.to_wkt(), WGS84).transform_bounds(west, south, east, north))


def _at_both_ends(where: str) -> InputError:
    return InputError(
        f"The bbox touches both ends of {where}, which does not go round the globe. Take each end apart. "
        "If the box should not cross the antimeridian, note that the order is west, south, east, north."
    )


def touched_on_curved_grid(latitudes: Floats, longitudes: Floats, box: Box, where: str) -> tuple[range, ...]:
    """Along each axis of the two arrays, the shortest stretch with all the points that lie in the box."""
    is_inside = _holds(box, longitudes, latitudes)
    if not is_inside.any():
        ends = [float(end(values)) for end in (np.nanmin, np.nanmax) for values in (longitudes, latitudes)]
        raise missed(box, where, ends, is_swapped=False)
    return tuple(range(along.min(), along.max() + 1) for along in np.nonzero(is_inside))


def missed(box: Box, where: str, extent: Box, is_swapped: bool) -> InputError:
    asked, found = (",".join(f"{number:.6g}" for number in numbers) for numbers in (box, extent))
    hint = "Longitude and latitude seem to be swapped: the" if is_swapped else "The"
    return InputError(
        f"The bbox {asked} misses {where}, which covers {found}. {hint} order is west, south, east, north."
    )


def without_jump(longitudes: Floats) -> Floats:
    """What to add to longitudes that jump by 360 degrees, so that they run on, and through 0 rather than 360."""
    turns = np.round((np.unwrap(longitudes, period=360) - longitudes) / 360)
    if turns.any() and (longitudes + 360 * turns).min() > 180:
        turns -= 1
    return np.asarray(360 * turns)


def _touched(plane: Plane, box: Box, where: str) -> tuple[Positions, Positions]:
    west, south, east, north = box
    steps = (plane.transform[5], plane.transform[1]) if plane.transform else (0, 0)
    rows, columns = _cells(plane.y, steps[0], where), _cells(plane.x, steps[1], where)
    if plane.is_in_degrees:
        return _between(*rows, south, north), _around_the_globe(*columns, west, _width(west, east), where)
    xs, ys = _projected(plane, box, (rows[0].min(), rows[1].max()), (columns[0].min(), columns[1].max()))
    if not len(xs):
        return range(0), range(0)
    return _between(*rows, ys.min(), ys.max()), _between(*columns, xs.min(), xs.max())


def _projected(plane: Plane, box: Box, y_span: Box, x_span: Box) -> tuple[Floats, Floats]:
    """Points that outline what the box and the map share, in the map's CRS.

    They are taken from both, since a projection fails far from its home, where a large box may have its edges.
    """
    west, south, east, north = box
    wkt = plane.crs.to_wkt()
    forward, back = transformer(WGS84, wkt), transformer(wkt, WGS84)

    def is_in_box(points: Floats) -> NDArray[np.bool_]:
        return _holds(box, *back.transform(*points))

    xs, ys = forward.transform(*_mesh((west, west + _width(west, east)), (south, north)))
    is_on_map = (x_span[0] <= xs) & (xs <= x_span[1]) & (y_span[0] <= ys) & (ys <= y_span[1])
    mesh = np.array(_mesh(x_span, y_span))
    inside = is_in_box(mesh)
    found = [np.array([xs[is_on_map], ys[is_on_map]]), mesh[:, inside]]
    # Where a line of the map's mesh leaves the box, halving its step finds the box's edge.
    for before, after in ((np.s_[:-1, :], np.s_[1:, :]), (np.s_[:, :-1], np.s_[:, 1:])):
        for here, there in ((before, after), (after, before)):
            leaves = inside[here] & ~inside[there]
            inner, outer = mesh[:, *here][:, leaves], mesh[:, *there][:, leaves]
            for _ in range(_HALVINGS if leaves.any() else 0):
                middle = (inner + outer) / 2
                holds = is_in_box(middle)
                inner, outer = np.where(holds, middle, inner), np.where(holds, outer, middle)
            found.append(inner)
    xs, ys = np.concatenate(found, axis=1)
    return xs, ys


def _holds(box: Box, longitudes: Any, latitudes: Any) -> NDArray[np.bool_]:
    west, south, east, north = box
    with np.errstate(invalid="ignore"):  # A point that cannot be projected is infinite.
        has_longitude = (np.asarray(longitudes) - west) % 360 <= _width(west, east)
    return np.asarray(has_longitude & (south <= latitudes) & (latitudes <= north))


def _mesh(x_span: Box, y_span: Box) -> list[Floats]:
    return list(np.meshgrid(*(np.linspace(low, high, _MESH_POINTS) for low, high in (x_span, y_span))))


def _width(west: float, east: float) -> float:
    return east - west if east >= west else (east - west) % 360


def _span(centres: Floats) -> tuple[float, float]:
    half = np.ptp(centres) / max(len(centres) - 1, 1) / 2
    return centres.min() - half, centres.max() + half


def _cells(centres: Floats, step: float, where: str) -> tuple[Floats, Floats]:
    """The lower and the upper edge of each pixel. `step` serves where there is only one."""
    if len(centres) == 1:
        return centres - abs(step) / 2, centres + abs(step) / 2
    gaps = np.diff(centres)
    if not ((gaps > 0).all() or (gaps < 0).all()):
        raise InputError(f"A coordinate of {where} neither rises nor falls, so bbox cannot cut it. Sort it.")
    before, after = centres - np.r_[gaps[0], gaps] / 2, centres + np.r_[gaps, gaps[-1]] / 2
    return np.minimum(before, after), np.maximum(before, after)


def _touches(lower: Floats, upper: Floats, low: float, high: float) -> NDArray[np.bool_]:
    """A box too thin to reach into any pixel, such as a point, takes the one that it begins in."""
    slack = _SLACK * (upper - lower)
    reaches = (lower + slack < high) & (upper - slack > low)
    is_thin = high - low <= 2 * slack
    return np.asarray(np.where(is_thin, (lower <= low) & (low < upper) | (lower == upper) & reaches, reaches))


def _between(lower: Floats, upper: Floats, low: float, high: float) -> range:
    found = np.flatnonzero(_touches(lower, upper, low, high))
    return range(found[0], found[-1] + 1) if len(found) else range(0)


def _around_the_globe(lower: Floats, upper: Floats, west: float, width: float, where: str) -> Positions:
    turns = [_touches(lower, upper, west + turn, west + turn + width) for turn in range(-720, 721, 360)]
    is_touched = np.logical_or.reduce(turns)
    found = np.flatnonzero(is_touched)
    breaks = np.flatnonzero(np.diff(found) > 1)
    if not len(breaks):
        return range(found[0], found[-1] + 1) if len(found) else range(0)
    start, end = found[: breaks[0] + 1], found[breaks[-1] + 1 :]
    cell = float(np.median(upper - lower))
    excess = (upper.max() - lower.min() - 360) / cell
    if excess < -0.5:
        raise _at_both_ends(where)
    # Some global grids repeat their first columns at the end.
    repeated = round(excess)
    joined = np.concatenate([end[end < len(lower) - repeated], start])
    return range(joined[0], joined[-1] + 1) if (np.diff(joined) == 1).all() else joined
