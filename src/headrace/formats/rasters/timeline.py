"""The time axis that all variables share, and the periods that its steps cover."""

from collections.abc import Collection, Sequence
from typing import Any

import cftime
import numpy as np

from headrace.errors import InputError
from headrace.formats.rasters.layers import Layer, Period
from headrace.source import Coordinate

TIME_BOUNDS = "time_bnds"

Moment = tuple[int, ...]


def moment(when: Any) -> Moment:
    """A date, a month or None as numbers that sort, in whichever calendar the date is."""
    if when is None or isinstance(when, int):
        return (when or 0,)
    return when.year, when.month, when.day, when.hour, when.minute, when.second, when.microsecond


def middle(layer: Layer) -> Any:
    """The date by which a layer is chosen. A month's mean may be stamped with the first day of the next."""
    period = layer.period
    if not period or period.climatological or not period.start <= layer.when <= period.end:
        return layer.when
    return period.start + (period.end - period.start) / 2


def check_calendars(layers: Sequence[Layer]) -> None:
    first_paths = {}
    for layer in layers:
        if layer.dim == "time":
            first_paths[layer.when.calendar.replace("proleptic_gregorian", "standard")] = layer.file.path
    if len(first_paths) > 1:
        (one, first), (another, second), *_ = first_paths.items()
        raise InputError(f"{first} and {second} use the calendars {one} and {another}. Read them separately.")


def check_same_period(first: Layer, other: Layer) -> None:
    """Two layers of one date, such as a day's mean and a month's, cannot share a step of the axis."""
    if first.period and other.period and _edges(first.period) != _edges(other.period):
        spans = [f"{period.start} to {period.end}" for period in (first.period, other.period)]
        raise InputError(
            f"{first.name!r} in {first.file.path} and {other.name!r} in {other.file.path} have the date "
            f"{first.when} but different time bounds: {' and '.join(spans)}. Read them separately."
        )


def _edges(period: Period) -> tuple[Moment, Moment]:
    return moment(period.start), moment(period.end)


def time_axis(
    steps: Sequence[Layer], taken_dims: Collection[str]
) -> tuple[Coordinate, dict[str, Coordinate]]:
    """The dates of these layers, and their bounds if any has some. A step without bounds is an instant."""
    calendar = steps[0].when.calendar
    dates = [_in_calendar(layer.when, calendar) for layer in steps]
    periods = [layer.period or Period(layer.when, layer.when) for layer in steps]
    has_bounds = any(layer.period for layer in steps)
    edges = []
    for period in periods if has_bounds else ():
        edges += [_in_calendar(period.start, calendar), _in_calendar(period.end, calendar)]

    unit = "microseconds" if any(date.microsecond for date in dates + edges) else "seconds"
    units = f"{unit} since {dates[0].replace(microsecond=0).isoformat(' ')}"
    numbers = np.asarray(cftime.date2num(dates + edges, units, calendar), np.int64)
    attrs = {"standard_name": "time", "axis": "T", "units": units, "calendar": calendar}
    if not has_bounds:
        return Coordinate(("time",), numbers, attrs), {}
    attrs[_bounds_attribute(steps)] = TIME_BOUNDS
    ends_dim = "time_ends" if "bnds" in taken_dims else "bnds"
    bounds = Coordinate(
        ("time", ends_dim), numbers[len(dates) :].reshape(-1, 2), {"units": units, "calendar": calendar}
    )
    return Coordinate(("time",), numbers[: len(dates)], attrs), {TIME_BOUNDS: bounds}


def _in_calendar(date: Any, calendar: str) -> Any:
    if date.calendar == calendar:
        return date
    return cftime.datetime(*moment(date), calendar=calendar)


def _bounds_attribute(steps: Sequence[Layer]) -> str:
    paths = {layer.period.climatological: layer.file.path for layer in steps if layer.period}
    if len(paths) > 1:
        raise InputError(
            f"{paths[True]} holds a climatology and {paths[False]} a series of dates. Read them separately."
        )
    return "climatology" if True in paths else "bounds"
