"""Where each value lies in time: by the CF bounds of its step where the store has them, else by its date."""

import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.dates import DAY_MICROSECONDS, Dates, date_coordinate, has_dates, read_dates
from headrace.source import Coordinate, Source, Variable

Microseconds = NDArray[np.int64]

_LONGEST_YEAR_MICROSECONDS = 366 * DAY_MICROSECONDS
_BY_DATE_ALONE = (
    "Each step is placed by its date alone, which is wrong for means stamped at their period's end."
)


@dataclass(frozen=True)
class TimeSteps:
    """The steps along a time dimension, in the store's order."""

    stamps: Dates
    """The dates of the time coordinate."""
    middles: Dates
    """The middle of each step's bounds; its stamp where it has none, or is a mean over many years."""
    lengths_microseconds: Microseconds | None = None
    """From one bound to the other, where the middles come from bounds."""
    climatology_starts: Dates | None = None
    """For means over many years, such as over all Januaries: where the first year's share begins."""

    def warn_of_local_time(self, source: Source, months_each: int = 1, lead: int = 0) -> None:
        """Warn where the store's clock and UTC put a step in different periods of `months_each` months.

        A year's first period begins `lead` months before January.
        """
        dates = self.middles
        if dates.zone_minutes == 0:
            return
        local = replace(dates, microseconds=dates.microseconds + dates.zone_minutes * 60_000_000)
        count = int(((local.months() + lead) // months_each != (dates.months() + lead) // months_each).sum())
        if count:
            source.warn(
                f"The dates count from {dates.origin}. They are taken in UTC, as xarray takes them, which moves "
                f"{count} of them into another period. For local time, drop the time zone from their units."
            )


def time_steps(source: Source, variable: Variable, dim: str) -> TimeSteps | None:
    """The steps along `dim`, or None where it has no dates. Bounds that cannot be used give a warning."""
    coordinates = source.coordinates(variable)
    name = date_coordinate(coordinates, dim)
    if name is None:
        return None
    time = coordinates[name]
    stamps = read_dates(name, time)
    by_date = TimeSteps(stamps, stamps)
    if _holds_instants(variable, name):
        return by_date
    if time.lost_bounds and _all_start_a_month(stamps):
        source.warn(f"The bounds {time.lost_bounds!r} of {name!r} are not in the store. {_BY_DATE_ALONE}")
    if time.bounds is None:
        return by_date
    try:
        starts, ends = _edges(time, time.bounds, stamps)
        return _by_bounds(stamps, starts, ends, "climatology" in time.attrs)
    except ValueError as error:
        source.warn(f"The bounds of {name!r} are not used, since {error}. {_BY_DATE_ALONE}")
        return by_date


def required_steps(source: Source, variable: Variable, dim: str) -> TimeSteps:
    """As `time_steps`, but a dimension without dates is an `InputError`."""
    steps = time_steps(source, variable, dim)
    if steps is not None:
        return steps
    coordinate = source.coordinates(variable).get(dim)
    lengths = source.variable(dim).shape if coordinate is None and dim in source else ()
    if len(lengths) == 1 and lengths[0] != variable.sizes[dim]:
        raise InputError(
            f"{dim!r} has {lengths[0]} values, and {variable.name!r} has {variable.sizes[dim]} along it. "
            "If the store is being appended to, run again when that is done."
        )
    found = "no coordinate" if coordinate is None else f"units {coordinate.attrs.get('units')!r}"
    raise InputError(
        f"The time axis {dim!r} of {variable.name!r} has no dates: it has {found}. Give it a coordinate with units "
        f"such as 'days since 2020-01-01'; in xarray, assign_coords({dim}=dates) does so."
    )


def _holds_instants(variable: Variable, time_name: str) -> bool:
    """Whether the last thing that `cell_methods` says of time is `point`. The stamps are then exact."""
    cell_methods = re.sub(r"\(.*?\)", "", str(variable.attrs.get("cell_methods", "")))
    methods = re.findall(rf"\b(?:time|{re.escape(time_name)}):\s*(?:\w+:\s*)*(\w+)", cell_methods)
    return methods[-1:] == ["point"]


def _all_start_a_month(stamps: Dates) -> bool:
    return all((date.day, date.hour, date.minute) == (1, 0, 0) for date in stamps.decoded())


def _edges(time: Coordinate, bounds: Coordinate, stamps: Dates) -> tuple[Microseconds, Microseconds]:
    """The start and the end of each step, counted as `stamps` are. ValueError says why there are none."""
    values = bounds.values.T if bounds.dims[1:] == time.dims else bounds.values
    if values.shape != (len(time.values), 2) or values.dtype.kind not in "iuf":
        raise ValueError("they do not give two dates for each step")
    attrs = {key: time.attrs[key] for key in ("units", "calendar") if key in time.attrs} | dict(bounds.attrs)
    if not has_dates(bounds):
        attrs["units"] = time.attrs["units"]
    try:
        edges = read_dates("bounds", Coordinate(time.dims, values.reshape(-1), attrs))
    except InputError:
        raise ValueError("some of them are missing or are no dates") from None
    try:
        pairs = edges.microseconds_since(stamps).reshape(-1, 2)
    except TypeError:
        raise ValueError("they are in another calendar") from None
    return pairs.min(axis=1), pairs.max(axis=1)


def _by_bounds(stamps: Dates, starts: Microseconds, ends: Microseconds, is_climatology: bool) -> TimeSteps:
    lengths = ends - starts
    # CDO and others call the bounds of means over many years `bounds` too. Such steps overlap.
    overlap = len(starts) > 1 and starts.max() < ends.min()
    if is_climatology or (overlap and lengths.min() > _LONGEST_YEAR_MICROSECONDS):
        return TimeSteps(stamps, stamps, climatology_starts=replace(stamps, microseconds=starts))
    if not lengths.any():
        return TimeSteps(stamps, stamps)
    distances = np.maximum(starts - stamps.microseconds, stamps.microseconds - ends)
    if (distances > lengths).any():
        raise ValueError("they lie far from the dates of their steps")
    return TimeSteps(stamps, replace(stamps, microseconds=starts + lengths // 2), lengths)
