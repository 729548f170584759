"""Count, sum, mean, spread and range of an array."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, InputError
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Extremes, Moments, Partial, Sum
from headrace.source import Source
from headrace.workload import Batch, Finished, Input, Plan, Tolerance, Workload
from headrace.workloads.ecology.places.areas import warn_if_not_weighted_by_area

SOURCE = CudaSource(Path(__file__).with_suffix(".cu"))
_BLOCK = 256
_BYTES_PER_BLOCK = 64 << 10
_SLICE_VALUES = 1 << 16  # A slice in float64 stays in a core's cache.
_LONGEST_GRID_SIDE = 1 << 21  # A longer axis holds frames or compounds, whose labels are not worth reading.


class Stats(Workload):
    """Count, sum, mean, standard deviation, minimum and maximum of an array, NaN left out.

    Result:
        A table of one row.

    Raises:
        InputError: The variable is absent, or does not hold real numbers.

    Example:
        >>> result = headrace.run(Stats(), "dem.zarr", "out")
        >>> result.table().column_names
        ['count', 'nan_count', 'sum', 'mean', 'std', 'min', 'max']
    """

    tolerance = Tolerance(absolute=1e-9, relative=1e-9)

    variable: str | None = None
    """The array; it may be left out where the store has only one."""

    def plan(self, source: Source) -> Plan:
        variable = source.variable(self.variable)
        dtype = variable.decoded_dtype
        if dtype.kind not in "biuf":
            raise InputError(
                f"stats needs real numbers, but {variable.name!r} holds {dtype}. Choose another variable."
            )
        return Plan(
            inputs={"values": Input(variable, np.float32 if dtype == np.float16 else dtype)},
            split=variable.dims,
            outputs={"moments": Moments(), "sum": Sum(), "range": Extremes()},
            context=math.prod(variable.shape),
            attrs={"variable": variable.name, "units": variable.attrs.get("units"), "std": "divisor n"},
            compute_scratch=0,
            fixed_scratch_bytes=min(math.prod(variable.chunks), _SLICE_VALUES) * 17,
            core_bytes_per_second=1e9,
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        flat = batch["values"].reshape(-1)
        with np.errstate(invalid="ignore", over="ignore"):
            rows = np.array(
                [_summary(flat[i : i + _SLICE_VALUES]) for i in range(0, flat.size, _SLICE_VALUES)]
            )
            counts, sums, m2s, lows, highs = rows.T
            mean = sums.sum() / counts.sum()
            m2 = m2s.sum() + (counts * (sums / np.maximum(counts, 1) - mean) ** 2).sum()
        return _outputs([counts.sum(), sums.sum(), m2, np.fmin.reduce(lows), np.fmax.reduce(highs), mean])

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        values, xp = batch["values"], batch.xp
        blocks = math.ceil(values.nbytes / _BYTES_PER_BLOCK)
        rows, total = xp.empty((blocks, 5)), xp.empty(6)
        SOURCE.launch("summarise", blocks, _BLOCK, (values, values.size, rows), VALUE=c_type(values.dtype))
        SOURCE.launch("combine", 1, _BLOCK, (rows, blocks, total), VALUE=c_type(values.dtype))
        return _outputs(total)

    def rests_on(self, plan: Plan, region: Mapping[str, slice]) -> Mapping[str, Any]:
        return {}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        (count, _, m2), (total,), (low, high) = merged["moments"], merged["sum"], merged["range"]
        with np.errstate(invalid="ignore"):
            row = {
                "count": int(count),
                "nan_count": plan.context - int(count),
                "sum": total,
                "mean": total / count,
            }
            row |= {"std": np.sqrt(m2 / count), "min": low, "max": high}
        variable = plan.inputs["values"].variable
        if max(variable.shape, default=0) <= _LONGEST_GRID_SIDE:
            with suppress(
                HeadraceError
            ):  # The result does not rest on the coordinates, which may be damaged.
                warn_if_not_weighted_by_area(source, variable)
        warnings = (
            [] if count else [f"{variable.name!r} has no valid value, so it has no mean, std or range."]
        )
        return Finished({name: np.atleast_1d(value) for name, value in row.items()}, warnings=warnings)


def _summary(values: Any) -> tuple[float, ...]:
    wide = values.astype(np.float64)
    total = wide.sum()
    if np.isnan(total):
        values = wide = wide[~np.isnan(wide)]
        total = wide.sum()
    if not wide.size:
        return 0, 0, 0, np.nan, np.nan
    low, high = values.min(), values.max()
    wide -= total / wide.size
    return wide.size, total, wide @ wide, low, high


def _outputs(total: Any) -> dict[str, Any]:
    count, sum_, m2, low, high, mean = (total[i] for i in range(6))
    return {"moments": (count, mean, m2), "sum": sum_, "range": (low, high)}
