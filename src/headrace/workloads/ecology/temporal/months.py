"""The twelve months of a climate: which dimension holds them, their order, and their lengths."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.dates import DAY_MICROSECONDS, Dates
from headrace.formats.reference_dates import MONTH_NAMES
from headrace.source import Source, Variable
from headrace.workloads.ecology.temporal.time_steps import TimeSteps, time_steps

MONTHS = 12
MEAN_MONTH_DAYS = np.array([31, 28.25, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_HALF_A_MONTH_MICROSECONDS = 15 * DAY_MICROSECONDS


@dataclass(frozen=True)
class Months:
    dim: str
    order: NDArray[Any]
    """The positions of January to December."""
    days: NDArray[Any] | None
    """The lengths of January to December; None where nothing says which month is which."""
    revision: int = 1
    """2 where revision 1 of `bioclim` took the months in another order."""


def find_months(source: Source, variable: Variable) -> Months:
    """The months by their dates, numbers or names; as stored where they have none."""
    dim = _month_dim(variable)
    steps = time_steps(source, variable, dim)
    if steps is not None:
        return _by_dates(source, dim, steps)
    stored = np.arange(MONTHS)
    coordinate = source.coordinates(variable).get(dim)
    if coordinate is None:
        return Months(dim, stored, None)
    labels = coordinate.values.tolist()
    numbers = [_number(label) for label in labels]
    if len(set(numbers) - {None}) < MONTHS:
        source.warn(
            f"The labels along {dim!r} are not twelve months, so the first is taken as January: {labels}."
        )
        return Months(dim, stored, None)
    order = np.argsort(np.array(numbers))
    from_one = set(numbers) == set(range(1, MONTHS + 1))
    short_labels = {label[:3].lower() if isinstance(label, str) else label for label in labels}
    ordered_before = short_labels in (set(MONTH_NAMES), set(range(1, MONTHS + 1)))
    revision = 1 if ordered_before or np.array_equal(order, stored) else 2
    return Months(dim, order, MEAN_MONTH_DAYS if from_one else None, revision)


def _month_dim(variable: Variable) -> str:
    named = [dim for name in ("month", "time") for dim in variable.dims if dim.lower() == name]
    found = named[:1] or [dim for dim, size in variable.sizes.items() if size == MONTHS]
    if len(found) != 1 or variable.sizes[found[0]] != MONTHS:
        raise InputError(
            f"{variable.name!r} has sizes {variable.sizes}, and bioclim needs one dimension of 12 months, "
            "or the dates of a year or more. Name that dimension 'month', or give it dates."
        )
    return found[0]


def _number(label: Any) -> float | None:
    """The number in a label such as 3, `March`, `03` or `prec_3`."""
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if not isinstance(label, str):
        return float(label)
    if label[:3].lower() in MONTH_NAMES:
        return MONTH_NAMES.index(label[:3].lower()) + 1
    last_number = re.search(r"(\d+)\D*$", label)
    return int(last_number[1]) if last_number else None


def _by_dates(source: Source, dim: str, steps: TimeSteps) -> Months:
    dates = steps.middles
    if steps.climatology_starts is not None:
        starts = steps.climatology_starts
        dates = Dates(starts.microseconds + _HALF_A_MONTH_MICROSECONDS, starts.origin, starts.calendar)
    months = dates.months() % MONTHS
    if len(set(months.tolist())) < MONTHS:
        raise InputError(
            f"The dates along {dim!r} fall in months {(months + 1).tolist()}, and bioclim needs each month once. "
            "Give it monthly values."
        )
    steps.warn_of_local_time(source)
    days = np.array([date.daysinmonth for date in dates.decoded()], np.float64)
    if steps.climatology_starts is not None and dates.is_real:
        days = MEAN_MONTH_DAYS[months]
    order = np.argsort(months)
    moved = not np.array_equal(months, steps.stamps.months() % MONTHS)
    return Months(dim, order, days[order], 2 if moved or steps.stamps.corrected else 1)
