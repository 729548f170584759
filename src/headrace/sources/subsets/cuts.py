"""The positions that `bbox` and `dates` keep along each dimension."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from headrace.formats.date_range import DateRange
from headrace.formats.dates import Dates, date_coordinate, has_dates, read_dates
from headrace.formats.places.axes import Floats, Plane, curved_degrees, find_plane, geotransform, unpacked
from headrace.source import Coordinate, Variable
from headrace.sources.subsets.box import Box, Positions, touched, touched_on_curved_grid, without_jump
from headrace.storage.zarr import cf


@dataclass
class Cuts:
    positions: dict[tuple[str, int], Positions] = field(default_factory=dict)
    """By a dimension's name and stored length."""
    turns: dict[str, Floats] = field(default_factory=dict)
    """By the name of an array of longitudes or of their bounds: what to add so that they do not jump."""
    corner: tuple[float, float] | None = None
    """The x and y of the first pixel's centre, where a map was cut."""

    def moved(self, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Attributes whose `GeoTransform`, if they have one, places the map that is left."""
        numbers = geotransform(attrs)
        if numbers is None or self.corner is None:
            return attrs
        left, across, _, top, _, down = numbers
        if across and down:
            left += round((self.corner[0] - left) / across - 0.5) * across
            top += round((self.corner[1] - top) / down - 0.5) * down
        return {**attrs, "GeoTransform": " ".join(map(str, (left, *numbers[1:3], top, *numbers[4:])))}


def cuts_in_space(cuts: Cuts, variable: Variable, coordinates: Mapping[str, Coordinate], box: Box) -> bool:
    """Add what the box keeps of the variable's map. False if it has none."""
    where = variable.location
    plane, curved = find_plane(variable.dims, coordinates, where), curved_degrees(coordinates)
    if curved and (plane is None or plane.crs is None):
        dims: tuple[str, ...] = curved[0].dims
        kept: tuple[Positions, ...] = touched_on_curved_grid(
            unpacked(curved[0]), unpacked(curved[1]), box, where
        )
    elif plane:
        dims, kept = plane.dims, touched(plane, box, where)
        _note_place(cuts, plane, kept, coordinates[plane.dims[1]])
    else:
        return False
    cuts.positions |= {(dim, variable.sizes[dim]): along for dim, along in zip(dims, kept, strict=True)}
    return True


def _note_place(cuts: Cuts, plane: Plane, kept: tuple[Positions, ...], x_axis: Coordinate) -> None:
    rows, columns = kept
    x = plane.x[columns]
    if not isinstance(columns, range):
        turns, name = without_jump(x), plane.dims[1]
        x = x + turns
        for each in (name, f"{name}_bnds", f"{name}_bounds", cf.bounds_name(x_axis.attrs) or name):
            cuts.turns[each] = turns / x_axis.attrs.get("scale_factor", 1)
    cuts.corner = float(x[0]), float(plane.y[rows[0]])


def cuts_in_time(cuts: Cuts, variable: Variable, coordinates: Mapping[str, Coordinate], dates: str) -> bool:
    """Add the steps that lie in the range. False if the variable has no dates."""
    wanted = DateRange.parse(dates)
    names = {dim: date_coordinate(dict(coordinates), dim) for dim in variable.dims}
    for dim, name in names.items():
        if name is None:
            continue
        middles = _middles(name, coordinates[name]).decoded()
        kept = np.flatnonzero([wanted.holds(date) for date in middles])
        if not len(kept):
            raise wanted.missed(variable.location, sorted(middles))
        is_run = kept[-1] - kept[0] < len(kept)
        cuts.positions[dim, variable.sizes[dim]] = range(kept[0], kept[-1] + 1) if is_run else kept
    return any(names.values())


def _middles(name: str, time: Coordinate) -> Dates:
    """A month's mean may be stamped with the first day of the next, so bounds count where they hold the stamps."""
    stamps, bounds = read_dates(name, time), time.bounds
    if bounds is None or "climatology" in time.attrs or bounds.values.shape != (len(time.values), 2):
        return stamps
    attrs = {**time.attrs, **(bounds.attrs if has_dates(bounds) else {})}
    edges = read_dates(f"the bounds of {name}", Coordinate(time.dims, bounds.values.reshape(-1), attrs))
    starts, ends = np.sort(edges.microseconds_since(stamps).reshape(-1, 2)).T
    holds = (starts <= stamps.microseconds) & (stamps.microseconds <= ends)
    return replace(stamps, microseconds=np.where(holds, starts + (ends - starts) // 2, stamps.microseconds))
