"""Reducing a daily or monthly series of any number of years to its 12 monthly normals."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import jit
from headrace.errors import InputError
from headrace.formats.dates import DAY_MICROSECONDS, time_dims
from headrace.kernels import CudaSource, c_type
from headrace.source import Source, Variable
from headrace.workload import Array, Batch
from headrace.workloads.ecology.rasters import Scaling
from headrace.workloads.ecology.temporal.climate_units import Conversion
from headrace.workloads.ecology.temporal.months import MONTHS
from headrace.workloads.ecology.temporal.time_steps import time_steps

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS = 128
_SHORTEST_DAY = 0.9
"""In days. A change to summer time shortens one by an hour."""
_SCANT_SHARE = 0.5

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Calendar:
    """Where each step of a series lies in the year."""

    dim: str
    month: NDArray[np.int64]
    """From 0 for January."""
    month_days: Floats
    """The length of each step's month. Where steps are shorter than months, its mean over the series' years."""
    step_days: Floats | None
    """The length of each step; None where it is not known."""
    is_monthly: bool
    period: str

    def constants(self, prec: Variable, conversion: Conversion) -> dict[str, NDArray[Any]]:
        """What `normals` needs. A normal is the sum of value × factor over the sum of the weights."""
        weights = np.ones(len(self.month)) if self.is_monthly or self.step_days is None else self.step_days
        steps = np.argsort(self.month, kind="stable").astype(np.int64)
        return {
            "steps": steps,
            "starts": np.searchsorted(self.month[steps], np.arange(MONTHS + 1)).astype(np.int64),
            "weights": weights,
            "prec_factors": weights * self._to_a_month(prec, conversion),
        }

    def _to_a_month(self, prec: Variable, conversion: Conversion) -> Any:
        """What turns a step's precipitation into that of a whole month like it."""
        if conversion.per_day:
            return self.month_days
        if self.is_monthly or conversion.per_month:
            return 1.0
        if self.step_days is None:
            raise InputError(
                f"{prec.name!r} holds a total for each step, but the steps along {self.dim!r} are neither days nor "
                "months, and have no bounds that give their lengths. Add bounds, or give a rate such as mm/day."
            )
        return self.month_days / self.step_days


def find_calendar(source: Source, variable: Variable) -> Calendar | None:
    """None unless the variable is a dated series of more than 12 steps, with no dimension of 12 months beside."""
    dims = time_dims(source, variable)
    has_months = any(dim.lower() == "month" and size == MONTHS for dim, size in variable.sizes.items())
    if has_months or len(dims) != 1 or variable.sizes[dims[0]] <= MONTHS:
        return None
    steps = time_steps(source, variable, dims[0])
    if steps is None:
        return None
    dates, months = steps.middles.decoded(), steps.middles.months()
    steps.warn_of_local_time(source)
    absent = sorted(set(range(1, MONTHS + 1)) - set((months % MONTHS + 1).tolist()))
    if absent:
        raise InputError(
            f"The dates along {dims[0]!r} leave out the months {absent}, and bioclim needs each of the 12 months. "
            "Give it at least one whole year."
        )
    gap_days = np.diff(np.sort(steps.middles.microseconds)) / DAY_MICROSECONDS
    if gap_days.min() < _SHORTEST_DAY:
        raise InputError(
            f"Some dates along {dims[0]!r} repeat or lie less than a day apart. bioclim needs each day's or each "
            "month's minimum, maximum and precipitation once, so reduce the steps to days first."
        )
    month_days = np.array([date.daysinmonth for date in dates], np.float64)
    distinct, firsts = np.unique(months, return_index=True)
    is_monthly, step_days = len(distinct) == len(months), None
    if steps.lengths_microseconds is not None and steps.lengths_microseconds.all():
        step_days = steps.lengths_microseconds / DAY_MICROSECONDS
    elif np.rint(np.median(gap_days)) == 1:
        step_days = np.ones(len(months))
    if not is_monthly:
        of_year = distinct % MONTHS
        month_days = (np.bincount(of_year, month_days[firsts]) / np.bincount(of_year))[months % MONTHS]
    period = f"{min(dates).isoformat()[:10]}/{max(dates).isoformat()[:10]}"
    calendar = Calendar(dims[0], months % MONTHS, month_days, step_days, is_monthly, period)
    _warn_of_scant_months(source, calendar)
    return calendar


def _warn_of_scant_months(source: Source, calendar: Calendar) -> None:
    counts = np.bincount(calendar.month)
    scant = np.flatnonzero(counts < _SCANT_SHARE * np.median(counts)) + 1
    if len(scant):
        source.warn(
            f"The months {scant.tolist()} have under half as many steps along {calendar.dim!r} as the others, so "
            "their normals rest on few values."
        )


def normals(batch: Batch, name: str, scaling: Scaling) -> Array:
    """An input of (steps, ...) as (12, ...) float64 normals of its finite values; NaN for a month without any."""
    values, constants = batch[name], batch.constants
    out, pixels = batch.xp.empty((MONTHS, *values.shape[1:]), np.float64), math.prod(values.shape[1:])
    weights = constants["weights"]
    calendar = constants["steps"], constants["starts"], weights, constants.get(f"{name}_factors", weights)
    if batch.xp is np:
        flat, counted = values.reshape(len(values), pixels), np.empty(pixels)
        _normals(flat, scaling.scale, scaling.offset, *calendar, counted, out.reshape(MONTHS, pixels))
    else:
        args = (values, pixels, scaling.scale, scaling.offset, *calendar, out)
        CUDA.launch("normals", (-(-pixels // THREADS), MONTHS), THREADS, args, VALUE=c_type(values.dtype))
    return out


@jit.entry
def _normals(
    values: NDArray[Any],
    scale: float,
    offset: float,
    steps: NDArray[np.int64],
    starts: NDArray[np.int64],
    weights: Floats,
    factors: Floats,
    counted: Floats,
    out: Floats,
) -> None:
    """`counted` is room for each pixel's sum of weights."""
    for month in range(len(out)):
        for pixel in range(len(counted)):
            out[month, pixel], counted[pixel] = 0.0, 0.0
        for i in range(starts[month], starts[month + 1]):
            step = steps[i]
            factor, weight = factors[step], weights[step]
            for pixel in range(len(counted)):
                value = values[step, pixel]
                counts = math.isfinite(value)
                out[month, pixel] += (value * scale + offset) * factor if counts else 0.0
                counted[pixel] += weight if counts else 0.0
        for pixel in range(len(counted)):
            out[month, pixel] = out[month, pixel] / counted[pixel] if counted[pixel] else math.nan
