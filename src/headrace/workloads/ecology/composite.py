"""Composites: statistics of each pixel's valid values, over all dates or by calendar period."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from headrace.errors import InputError
from headrace.formats.dates import DAY_MICROSECONDS
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Tiles
from headrace.source import Coordinate, Source, Variable
from headrace.units import KiB
from headrace.workload import Array, Batch, Plan
from headrace.workloads.ecology.rasters import (
    MOST_GRID_ROWS,
    as_list,
    coordinates_without,
    described,
    float_type,
    wanted_bits,
)
from headrace.workloads.ecology.temporal.series import Series, SeriesWorkload
from headrace.workloads.ecology.temporal.statistics import (
    NAMED,
    checked_name,
    statistics_of,
    stored_quantiles,
)
from headrace.workloads.ecology.temporal.time_steps import TimeSteps, required_steps
from headrace.workloads.grouped_plan import GroupedPlan

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS = 64
SHARED_BYTES = 48 * KiB

Statistic = Annotated[str, AfterValidator(checked_name)]
STATISTICS = NAMED[:5]
"""Those that are written by default."""
MONTH_DIM = "month"
_MONTHS_EACH = {"year": 12, "season": 3, "month": 1, "month_of_year": 1}


@dataclass(frozen=True)
class Grouping:
    """Which time steps make up each period."""

    order: NDArray[Any]
    """Brings the steps of each period together."""
    starts: NDArray[Any]
    """Where each period starts in that order, and where the last one ends."""
    labels: dict[str, Coordinate] = field(default_factory=dict)
    """The coordinate that the results have in place of time, if they have one."""
    revision: int = 1


@dataclass(frozen=True)
class Periods:
    series: Series
    longest: int
    """The most dates in one period."""
    time: str
    time_axis: int | None
    """Where the results keep time, if they do."""

    @property
    def count_type(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.longest)

    def starts(self, constants: Mapping[str, Array], region: Mapping[str, slice]) -> Array:
        """Where each of a region's periods starts among its dates, and where the last one ends."""
        starts, side = constants["starts"], region.get(self.time)
        return starts if side is None else starts[side.start : side.stop + 1] - starts[side.start]


class Composite(SeriesWorkload):
    """Median, mean, percentiles and other statistics of each pixel's valid values, over all dates or by period.

    Result:
        A store with a variable for each statistic.

    Raises:
        InputError: The variable has no dates, or the mask cannot be used.

    Example:
        >>> result = headrace.run(Composite(variable="nir", statistics=("median", "count")), "scenes.zarr", "out")
        >>> sorted(result.dataset().data_vars)
        ['count', 'median']
    """

    period: Literal["all", "year", "season", "month", "month_of_year"] = "all"
    """`year`, `season` and `month` give every calendar period from the first date to the last, empty ones included.
    `month_of_year` gives the 12 months, each over all years."""
    statistics: Annotated[tuple[Statistic, ...], BeforeValidator(as_list), Field(min_length=1)] = STATISTICS
    """The variables to write: median, mean, min, max, count, sum, std, and percentiles such as p10."""

    def plan(self, source: Source) -> Plan:
        variable, time = self._series(source)
        grouping = self._group(source, variable, time)
        order, starts, labels = grouping.order, grouping.starts, grouping.labels
        inputs, constants, series = self._inputs(source, variable, time, order)
        time_axis = variable.dims.index(time) if labels else None
        periods = Periods(series, int(np.diff(starts).max()), time, time_axis)
        split = tuple(dim for dim in variable.dims if dim != time)
        dims = tuple(dim for own in variable.dims for dim in (labels if own == time else [own]))
        tiles = Tiles(dims, sizes=dict.fromkeys(labels, len(starts) - 1))
        quantiles = list(stored_quantiles(self.statistics, series.scaling).values())
        # A repeated mask, and results that are copied to put time back in place.
        scratch = 0.25 + bool(time_axis) * len(self.statistics) * (len(starts) - 1) / len(order)
        make_plan = (
            partial(GroupedPlan, dim=time, starts=starts)
            if self.period in ("year", "season", "month")
            else Plan
        )
        return make_plan(
            inputs=inputs,
            split=split,
            outputs={
                name: replace(tiles, dtype=periods.count_type, attrs={"long_name": "number of valid values"})
                if name == "count"
                else replace(tiles, dtype=float_type(variable), attrs=described(variable, name))
                for name in self.statistics
            },
            constants={"starts": starts.astype(np.int32), **constants}
            | ({"quantiles": np.array(quantiles)} if quantiles else {}),
            context=periods,
            coordinates=coordinates_without(source, variable, [time]) | labels,
            attrs={
                "median": "the middle two of an even count are averaged",
                "periods": "calendar periods, labelled by their first day; NaN and count 0 where no value is valid",
            },
            compute_scratch=scratch + 0.5,
            kernel_scratch=scratch,
            core_bytes_per_second=1.5e8,
            revision=grouping.revision,
        )

    def compute(self, batch: Batch) -> dict[str, Any]:
        series, starts = batch.context.series, batch.context.starts(batch.constants, batch.region)
        results = self._empty(batch, len(starts) - 1)
        for block, values in self._pixel_blocks(batch, series):
            for period, (first, last) in enumerate(pairwise(starts)):
                found = statistics_of(values[:, first:last], series.scaling, results)
                for name, result in results.items():
                    result[period, block] = found[name]
        return _shaped(results, batch)

    def kernel(self, batch: Batch) -> dict[str, Any]:
        periods, starts = batch.context, batch.context.starts(batch.constants, batch.region)
        results = self._empty(batch, len(starts) - 1)
        args, macros = self._kernel_input(batch, periods.series)
        unused = results[self.statistics[0]]
        count, pixels = unused.shape
        percentiles = [name for name in results if name not in NAMED]
        stacked = batch.xp.empty((len(percentiles), count, pixels), batch["values"].dtype)
        results |= {name: stacked[place] for place, name in enumerate(percentiles)}
        ranking = (batch.constants["quantiles"], stacked) if percentiles else (unused, unused)
        shared_bytes = periods.longest * THREADS * batch["values"].itemsize
        staged = ("median" in results or bool(percentiles)) and shared_bytes <= SHARED_BYTES
        CUDA.launch(
            "composite",
            (-(-pixels // THREADS), min(count, MOST_GRID_ROWS)),
            THREADS,
            (*args, starts, count, *(results.get(name, unused) for name in NAMED), *ranking),
            shared_bytes if staged else 0,
            WANTED=wanted_bits(self.statistics, NAMED),
            PERCENTILES=len(percentiles),
            STAGED=int(staged),
            COUNT=c_type(periods.count_type),
            **macros,
        )
        return _shaped(results, batch)

    def rests_on(self, plan: Plan, region: Mapping[str, slice]) -> Mapping[str, Any]:
        periods = plan.context
        return {**plan.constants, "starts": periods.starts(plan.constants, region), "series": periods.series}

    def _group(self, source: Source, variable: Variable, time: str) -> Grouping:
        length = variable.sizes[time]
        if self.period == "all":
            return Grouping(np.arange(length), np.array([0, length]))
        steps, months_each = required_steps(source, variable, time), _MONTHS_EACH[self.period]
        lead = int(self.period == "season")  # December goes with the next year's January and February.
        self._warn_of_unclear_periods(source, steps, months_each, lead)
        if self.period == "month_of_year":
            return _by_month_of_year(variable, time, steps)
        periods = (steps.middles.months() + lead) // months_each
        order, edges = np.argsort(periods, kind="stable"), np.arange(periods.min(), periods.max() + 2)
        labels = steps.middles.first_days(time, edges[:-1] * months_each - lead)
        moved = (
            steps.lengths_microseconds is not None
            and (periods != (steps.stamps.months() + lead) // months_each).any()
        )
        revision = 2 if moved or steps.stamps.corrected else 1
        return Grouping(order, np.searchsorted(periods[order], edges), {time: labels}, revision)

    def _warn_of_unclear_periods(self, source: Source, steps: TimeSteps, months_each: int, lead: int) -> None:
        period = self.period.removesuffix("_of_year")
        if steps.lengths_microseconds is not None:
            longest_days = steps.lengths_microseconds.max() / DAY_MICROSECONDS
            if longest_days > 31 * months_each + 1:
                source.warn(
                    f"By their bounds, time steps are up to {longest_days:g} days long, which is more than a "
                    f"{period}. Each counts only in the {period} that holds its middle."
                )
        steps.warn_of_local_time(source, months_each, lead)

    def _empty(self, batch: Batch, period_count: int) -> dict[str, Array]:
        values = batch["values"]
        shape = period_count, values.size // len(values)
        return {
            name: batch.xp.empty(shape, batch.context.count_type if name == "count" else values.dtype)
            for name in self.statistics
        }


def _by_month_of_year(variable: Variable, time: str, steps: TimeSteps) -> Grouping:
    if time != MONTH_DIM and MONTH_DIM in variable.dims:
        raise InputError(f"{variable.name!r} already has a dimension {MONTH_DIM!r}. Choose another period.")
    months = steps.middles.months() % 12
    order, labels = np.argsort(months, kind="stable"), Coordinate((MONTH_DIM,), np.arange(1, 13))
    return Grouping(order, np.searchsorted(months[order], np.arange(13)), {MONTH_DIM: labels})


def _shaped(results: dict[str, Array], batch: Batch) -> dict[str, Array]:
    xp, pixels, axis = batch.xp, batch["values"].shape[1:], batch.context.time_axis
    if axis is None:
        return {name: result.reshape(pixels) for name, result in results.items()}
    return {
        name: xp.ascontiguousarray(xp.moveaxis(result.reshape(len(result), *pixels), 0, axis))
        for name, result in results.items()
    }
