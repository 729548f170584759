"""The rows and columns of a map that a box of longitudes and latitudes touches."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.sources.subsets.plane import Floats, Plane, transformer

Positions = range | NDArray[np.int64]
Box = Sequence[float]
"""West, south, east and north. A west beyond the east crosses the antimeridian."""

_SLACK = 0.001
"""A pixel that reaches into the box by less than this share of its width only borders on it."""
_EDGE_POINTS = 201


def touched(plane: Plane, box: Box, where: str) -> tuple[Positions, Positions]:
    """Rows and columns. The columns run over the end of the array and on from its start, if the box does.

    Raises:
        InputError: The map has no CRS, or the box misses it.
    """
    if plane.crs is None:
        raise InputError(f"{where} has no CRS, so a bbox in degrees cannot be placed on it. Give it one.")
    rows, columns = _touched(plane, box, where)
    if len(rows) and len(columns):
        return rows, columns
    (south, north), (west, east) = _span(plane.y), _span(plane.x)
    if not plane.is_in_degrees:
        to_degrees = transformer(plane.crs.to_wkt(), "EPSG:4326")
        west, south, east, north = to_degrees.transform_bounds(west, south, east, north)
    swapped = box[1], box[0], box[3], box[2]
    is_swapped = -90 <= box[0] <= box[2] <= 90 and all(map(len, _touched(plane, swapped, where)))
    raise missed(box, where, (west, south, east, north), is_swapped)


def touched_on_curved_grid(latitudes: Floats, longitudes: Floats, box: Box, where: str) -> tuple[range, ...]:
    """Along each axis of the two arrays, the shortest stretch with all the points that lie in the box."""
    west, south, east, north = box
    is_inside = (
        (south <= latitudes) & (latitudes <= north) & ((longitudes - west) % 360 <= _width(west, east))
    )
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
    wkt, width = plane.crs.to_wkt(), _width(west, east)
    forward, back = transformer("EPSG:4326", wkt), transformer(wkt, "EPSG:4326")
    map_x, map_y = _mesh(x_span, y_span)
    longitudes, latitudes = back.transform(map_x, map_y)
    box_longitudes, box_latitudes = _mesh((west, west + width), (south, north))
    box_x, box_y = forward.transform(box_longitudes, box_latitudes)
    with np.errstate(invalid="ignore"):  # A point that cannot be projected is infinite.
        in_box = (south <= latitudes) & (latitudes <= north) & ((longitudes - west) % 360 <= width)
    on_map = (x_span[0] <= box_x) & (box_x <= x_span[1]) & (y_span[0] <= box_y) & (box_y <= y_span[1])
    xs, ys = [map_x[in_box], box_x[on_map]], [map_y[in_box], box_y[on_map]]
    # Where an edge of the box leaves the map, neither mesh has a point. The last step of each line is halved to it.
    for axis in (0, 1):
        ends = [np.moveaxis(each, axis, 0) for each in (in_box, map_x, map_y)]
        crosses = ends[0][:-1] != ends[0][1:]
        starts_inside = ends[0][:-1][crosses]
        before, after = (
            np.array([ends[1][at][crosses], ends[2][at][crosses]]) for at in (np.s_[:-1], np.s_[1:])
        )
        inner, outer = np.where(starts_inside, before, after), np.where(starts_inside, after, before)
        for _ in range(24 if inner.size else 0):
            middle = (inner + outer) / 2
            longitudes, latitudes = back.transform(*middle)
            with np.errstate(invalid="ignore"):
                holds = (south <= latitudes) & (latitudes <= north) & ((longitudes - west) % 360 <= width)
            inner, outer = np.where(holds, middle, inner), np.where(holds, outer, middle)
        xs.append(inner[0])
        ys.append(inner[1])
    return np.concatenate(xs), np.concatenate(ys)


def _mesh(x_span: Box, y_span: Box) -> list[Floats]:
    return list(np.meshgrid(*(np.linspace(low, high, _EDGE_POINTS) for low, high in (x_span, y_span))))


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
        raise InputError(
            f"The bbox touches both ends of {where}, which does not go round the globe. Take each end apart. "
            "If the box should not cross the antimeridian, note that the order is west, south, east, north."
        )
    # Some global grids repeat their first columns at the end.
    repeated = round(excess)
    joined = np.concatenate([end[end < len(lower) - repeated], start])
    return range(joined[0], joined[-1] + 1) if (np.diff(joined) == 1).all() else joined
