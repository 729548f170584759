"""Theil-Sen slope and Mann-Kendall test for each pixel."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from headrace.formats.dates import YEAR_MICROSECONDS
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Tiles
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, Plan, Tolerance
from headrace.workloads.ecology.rasters import coordinates_without, described, float_type
from headrace.workloads.ecology.temporal.series import SeriesWorkload
from headrace.workloads.ecology.temporal.short_trends import MOST_DATES, fit_short_rows
from headrace.workloads.ecology.temporal.time_steps import required_steps

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
WARPS = 8
POINT_BYTES = 16
PIXELS_PER_WARP = 2
"""A warp's scratch row serves this many pixels. More would save memory, but idle the GPU on long series."""
PAIRS_PER_CORE_SECOND = 4e8

CONVENTIONS = {
    "slope": "median of pairwise slopes, per year of 365.25 days; pairs at equal times are left out",
    "intercept": "median(values) - slope * median(times), with times counted from first_date",
    "mann_kendall": "tie-corrected variance, continuity correction, tau-a, two-sided normal p",
    "missing": "NaN, infinite and masked values are dropped; NaN where fewer than 2 remain",
}


class Trend(SeriesWorkload):
    """Theil-Sen slope per year and Mann-Kendall test of each pixel's series.

    Result:
        A store with a map for each figure of the fit and the test.

    Raises:
        InputError: The variable has no dates, or the mask cannot be used.

    Example:
        >>> result = headrace.run(Trend(variable="nir"), "scenes.zarr", "out")
        >>> sorted(result.dataset().data_vars)
        ['intercept', 'n', 'p', 's', 'slope', 'tau', 'z']
    """

    tolerance: ClassVar[Tolerance] = Tolerance(absolute=1e-5, relative=1e-5)

    def plan(self, source: Source) -> Plan:
        variable, time = self._series(source)
        steps = required_steps(source, variable, time)
        dates = steps.middles
        order = np.argsort(dates.microseconds, kind="stable")
        elapsed = dates.microseconds[order] - dates.microseconds.min()
        repeats = int((np.diff(elapsed) == 0).sum())
        if elapsed.max() == 0:
            source.warn(f"{time!r} holds only one date, so every slope is NaN. A trend needs two or more.")
        elif repeats:
            source.warn(
                f"{repeats} of the dates in {time!r} repeat an earlier one. Slopes leave out pairs at equal times; "
                "Mann-Kendall takes them in the store's order."
            )
        inputs, constants, series = self._inputs(source, variable, time, order)
        split, dtype = tuple(dim for dim in variable.dims if dim != time), float_type(variable)
        attrs = _attrs(variable)
        moved = not np.array_equal(dates.microseconds, steps.stamps.microseconds)
        return Plan(
            inputs=inputs,
            split=split,
            outputs={
                name: Tiles(split, t, attrs=attrs[name]) for name, t in _types(dtype, len(order)).items()
            },
            constants={"years": elapsed / YEAR_MICROSECONDS, **constants},
            context=series,
            coordinates=coordinates_without(source, variable, [time]),
            attrs={**CONVENTIONS, "first_date": dates.decoded()[order[0]].isoformat()},
            compute_scratch=0.75,
            kernel_scratch=POINT_BYTES / PIXELS_PER_WARP / dtype.itemsize + 0.25,
            core_bytes_per_second=variable.dtype.itemsize * PAIRS_PER_CORE_SECOND / (len(order) / 2 + 50),
            revision=2 if moved or dates.corrected else 1,
        )

    def compute(self, batch: Batch) -> dict[str, Any]:
        fit_rows: Callable[..., Array] = fit_short_rows
        if len(batch["values"]) > MOST_DATES:
            from headrace.workloads.ecology.temporal import theil_sen  # Numba takes a second to import

            fit_rows = theil_sen.fit_rows
        results, scaling = _empty(batch), batch.context.scaling
        for block, values in self._pixel_blocks(batch, batch.context):
            found = fit_rows(values, batch.constants["years"], scaling.scale, scaling.offset)
            for result, column in zip(results.values(), found.T, strict=True):
                result.reshape(-1)[block] = column
        return results

    def kernel(self, batch: Batch) -> dict[str, Any]:
        results, dates = _empty(batch), len(batch["values"])
        args, macros = self._kernel_input(batch, batch.context)
        grid = -(-results["n"].size // (WARPS * PIXELS_PER_WARP))
        scratch = batch.xp.empty((grid * WARPS, dates, POINT_BYTES), np.uint8)
        CUDA.launch(
            "trend",
            grid,
            32 * WARPS,
            (*args, batch.constants["years"], dates, scratch, *results.values()),
            WARPS=WARPS,
            PAIRS=c_type(np.uint32 if _pairs(dates) < 2**32 else np.uint64),
            SCORE=c_type(results["s"].dtype),
            COUNT=c_type(results["n"].dtype),
            **macros,
        )
        return results


def _pairs(dates: int) -> int:
    return dates * (dates - 1) // 2


def _types(dtype: np.dtype[Any], dates: int) -> dict[str, np.dtype[Any]]:
    """The results, in the order that both paths write them. S is a float because it can be NaN."""
    score = np.dtype(np.float32 if _pairs(dates) <= 2**24 else np.float64)
    floats = dict.fromkeys(("slope", "intercept", "tau", "z", "p"), dtype)
    return floats | {"s": score, "n": np.min_scalar_type(dates)}


def _empty(batch: Batch) -> dict[str, Array]:
    values = batch["values"]
    return {
        name: batch.xp.empty(values.shape[1:], t) for name, t in _types(values.dtype, len(values)).items()
    }


def _attrs(variable: Variable) -> dict[str, dict[str, Any]]:
    units = str(variable.attrs.get("units", "1"))
    return {
        "slope": described(variable, "Theil-Sen slope") | {"units": f"{units} year-1".removeprefix("1 ")},
        "intercept": described(variable, "Theil-Sen intercept"),
        "tau": {"long_name": "Kendall's tau-a"},
        "z": {"long_name": "Mann-Kendall z"},
        "p": {"long_name": "Mann-Kendall two-sided p"},
        "s": {"long_name": "Mann-Kendall S"},
        "n": {"long_name": "number of valid values"},
    }
