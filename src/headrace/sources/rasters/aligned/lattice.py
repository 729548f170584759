"""Regular grids, and the one onto which a job's scenes are put."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import InputError
from headrace.formats.places.axes import Floats, Plane, find_plane
from headrace.formats.places.crs import has_degrees, parse_crs, transformer
from headrace.formats.rasters.grids import GRID_MAPPING, GRID_TOLERANCE_PIXELS
from headrace.formats.rasters.layers import RasterFile
from headrace.source import Coordinate
from headrace.sources.subsets.box import Box, touched
from headrace.storage.group import Group

_MOST_EMPTINESS, _LARGE_PIXELS = 1000, 10**9
"""A default grid of more pixels than the second may cover at most the first times the scenes' area."""


class Line(NamedTuple):
    """Pixels `first` to `first + length` of an endless row, whose pixel 0 begins at `corner`."""

    corner: float
    step: float
    first: int
    length: int
    uneven: tuple[float, ...] = ()
    """For a scene with unequal pixels, as on a Gaussian grid: each centre less `corner`. `step` is their mean."""

    @property
    def ends(self) -> tuple[float, float]:
        return self.corner + self.first * self.step, self.corner + (self.first + self.length) * self.step

    @property
    def centres(self) -> Floats:
        return self.corner + (np.arange(self.first, self.first + self.length) + 0.5) * self.step

    def cut(self, start: int, stop: int) -> "Line":
        return self._replace(first=self.first + start, length=min(stop, self.length) - start)

    def places(self, ends: Sequence[float]) -> list[float]:
        """Two coordinates as rising positions on the endless row."""
        return sorted(self.positions(np.array(ends)).tolist())

    def positions(self, coordinates: Floats) -> Floats:
        """On the endless row, where pixel i runs from i to i + 1."""
        even = (coordinates - self.corner) / self.step
        if not self.uneven:
            return even
        centres = np.array(self.uneven) / self.step
        return np.asarray(even + np.interp(even, centres, np.arange(len(centres)) + 0.5 - centres))

    def place_of(self, other: "Line") -> int | None:
        """Where another line begins on this endless row, if its pixels are pixels of the row."""
        if self.uneven or other.uneven:
            return 0 if self == other else None
        start, stop = ((end - self.corner) / self.step for end in other.ends)
        first = round(start)
        is_on_row = max(abs(start - first), abs(stop - first - other.length)) <= GRID_TOLERANCE_PIXELS
        return first if is_on_row else None


@dataclass(frozen=True)
class Grid:
    y: Line
    x: Line
    crs: str | None
    """As WKT."""
    dims: tuple[str, str]

    @property
    def is_in_degrees(self) -> bool:
        return self.crs is not None and has_degrees(parse_crs(self.crs))

    @property
    def is_even(self) -> bool:
        return not (self.y.uneven or self.x.uneven)

    @property
    def transform(self) -> tuple[float, ...]:
        return self.x.ends[0], self.x.step, 0.0, self.y.ends[0], 0.0, self.y.step

    @property
    def plane(self) -> Plane:
        crs = parse_crs(self.crs) if self.crs else None
        return Plane(self.dims, self.y.centres, self.x.centres, crs, self.transform)

    def shares_crs(self, other: "Grid") -> bool:
        if self.crs == other.crs or not (self.crs and other.crs):
            return self.crs == other.crs
        return bool(parse_crs(self.crs).equals(parse_crs(other.crs), ignore_axis_order=True))

    def extent_in(self, other: "Grid") -> tuple[Sequence[float], Sequence[float]] | None:
        """Its ends along y and x in the other's CRS; None if that can show no part of it."""
        if self.shares_crs(other):
            return self.y.ends, self.x.ends
        (south, north), (west, east) = sorted(self.y.ends), sorted(self.x.ends)
        change = transformer(self.crs, other.crs)
        # The outline knows of poles and the antimeridian. But a projection may fail on it, and hold only inside.
        outline = np.array(change.transform_bounds(west, south, east, north, densify_pts=64))
        xs, ys = change.transform(*np.meshgrid(np.linspace(west, east, 33), np.linspace(south, north, 33)))
        is_shown = np.isfinite(xs) & np.isfinite(ys)
        xs, ys = xs[is_shown], ys[is_shown]
        if np.isfinite(outline).all():
            if other.is_in_degrees:
                outline[2] += 360 * (outline[2] < outline[0])
                xs -= 360 * np.round((xs - outline[::2].mean()) / 360)
            xs, ys = np.r_[xs, outline[::2]], np.r_[ys, outline[1::2]]
        return ((float(ys.min()), float(ys.max())), (float(xs.min()), float(xs.max()))) if len(xs) else None

    def within(self, box: Box) -> "Grid":
        """Columns that run over the grid's end are all kept, and cut later."""
        rows, columns = touched(self.plane, box, "the scenes' grid")
        y = self.y.cut(int(rows[0]), int(rows[-1]) + 1)
        x = self.x.cut(int(columns.start), int(columns.stop)) if isinstance(columns, range) else self.x
        return replace(self, y=y, x=x)

    def coordinates(self) -> dict[str, Coordinate]:
        attrs = {each.get("axis"): each for each in parse_crs(self.crs).cs_to_cf()} if self.crs else {}
        axes = zip(self.dims, (self.y, self.x), "YX", strict=True)
        return {
            dim: Coordinate((dim,), line.centres, attrs.get(axis, {"axis": axis})) for dim, line, axis in axes
        }


def grid_of_file(file: RasterFile) -> Grid:
    placing = {"GeoTransform": file.grid_attrs.get("GeoTransform", "")}
    mapping = {GRID_MAPPING: Coordinate((), np.zeros(()), placing)}
    where = str(file.path)
    return _regular(find_plane(list(file.plane), {**file.coordinates, **mapping}, where, file.crs), where)


def grid_of_source(source: Group) -> Grid:
    """That of the first variable that is a map."""
    variables = (source.variable(name) for name in source.names())
    planes = (
        find_plane(each.dims, source.coordinates(each), source.location)
        for each in variables
        if len(each.dims) > 1
    )
    return _regular(next(filter(None, planes), None), source.location)


def covering_grid(first: Grid, scenes: Mapping[Grid, Any]) -> Grid:
    """The first grid, widened by whole pixels until it covers all scenes. Each comes with its file's name."""
    rows, columns, area = [], [], 0.0
    for scene, name in scenes.items():
        extent = scene.extent_in(first)
        if extent is None:
            raise InputError(
                f"{name} cannot be shown in the first scene's CRS. Give a grid with -s like=FILE."
            )
        y_ends, x_ends = extent
        if first.is_in_degrees:
            # The nearest turn of the globe, so that scenes at 179 and -179 are neighbours.
            turn = 360 * round((sum(first.x.ends) - sum(x_ends)) / 720)
            x_ends = [end + turn for end in x_ends]
        rows += first.y.places(y_ends)
        columns += first.x.places(x_ends)
        area += (rows[-1] - rows[-2]) * (columns[-1] - columns[-2])
    y, x = _spanning(first.y, rows), _spanning(first.x, columns)
    if first.is_in_degrees and x.length * abs(x.step) > 360 + abs(x.step):
        x = first.x._replace(length=max(round(360 / abs(x.step)), first.x.length))
    if y.length * x.length > max(_LARGE_PIXELS, _MOST_EMPTINESS * area):
        raise InputError(
            f"The scenes lie so far apart that one grid over them has {y.length:,} by {x.length:,} pixels, nearly "
            "all empty. Read each site separately, or give a grid with -s like=FILE."
        )
    return replace(first, y=y, x=x)


def _spanning(line: Line, places: Sequence[float]) -> Line:
    first = math.floor(min(places) + GRID_TOLERANCE_PIXELS)
    return line._replace(first=first, length=math.ceil(max(places) - GRID_TOLERANCE_PIXELS) - first)


def _regular(plane: Plane | None, where: str) -> Grid:
    if plane is None:
        raise InputError(
            f"{where} has no coordinates along x and y, so it cannot be aligned or give a grid. Put it on a "
            "regular grid first, for example with gdalwarp or cdo remap."
        )
    stated = plane.transform or (0, 0, 0, 0, 0, 0)
    y, x = _line(plane.y, stated[3], stated[5]), _line(plane.x, stated[0], stated[1])
    if y is None or x is None:
        raise InputError(
            f"The coordinate {plane.dims[y is not None]!r} of {where} neither rises nor falls, so it cannot be "
            "aligned or give a grid. Sort it, or put the file on a regular grid with cdo remap."
        )
    return Grid(y, x, plane.crs.to_wkt() if plane.crs else None, plane.dims)


def _line(centres: Floats, stated_corner: float, stated_step: float) -> Line | None:
    """The stated numbers are exact, so they count wherever they agree with the centres."""
    step = float(centres[-1] - centres[0]) / max(len(centres) - 1, 1)
    for corner, width in ((stated_corner, stated_step), (float(centres[0]) - step / 2, step)):
        line = Line(corner, width, 0, len(centres))
        rounding = np.abs(centres).max() * 2.0**-23 if (centres.astype(np.float32) == centres).all() else 0
        tolerance = max(GRID_TOLERANCE_PIXELS * abs(width), min(rounding, abs(width) / 4))
        if width and np.abs(line.centres - centres).max() <= tolerance:
            return line
    is_ordered = step and (np.diff(centres) / step > 0).all()
    return line._replace(uneven=tuple((centres - line.corner).tolist())) if is_ordered else None
