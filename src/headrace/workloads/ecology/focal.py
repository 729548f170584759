"""Statistics in a moving window."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from headrace.errors import InputError
from headrace.formats.dates import TIME_NAMES, date_coordinate
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Partial, Tiles
from headrace.source import Coordinate, Source, Variable
from headrace.workload import Array, Batch, Finished, Plan
from headrace.workloads.ecology.emptiness import empty_inputs
from headrace.workloads.ecology.masks import Mask, MaskedWorkload
from headrace.workloads.ecology.rasters import (
    BAND_NAMES,
    Scaling,
    as_list,
    blocks,
    described,
    float_type,
    pick,
    unscaled,
    wanted_bits,
)

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
BLOCK = (64, 2)
RUN = 8
AXIS_NAMES = {
    "Y": ("y", "lat", "latitude", "northing", "rlat", "row", "rows"),
    "X": ("x", "lon", "long", "longitude", "easting", "rlon", "col", "column", "columns"),
}

Statistic = Literal["mean", "std", "min", "max"]
STATISTICS: tuple[Statistic, ...] = get_args(Statistic)


@dataclass(frozen=True)
class Window:
    rows: int
    columns: int
    scaling: Scaling
    axes: tuple[int, ...]
    """The transposition from (..., y, x) back to the variable's own order."""
    mask: Mask | None = None


class Focal(MaskedWorkload):
    """Mean, standard deviation and extremes in a moving window that skips missing values.

    Result:
        A store with a variable for each statistic.

    Raises:
        InputError: The variable has no y and x, a side of the window is even, or `min_valid` exceeds the
            window.

    Example:
        >>> result = headrace.run(Focal(window=(5, 5), statistics=("mean", "std")), "dem.zarr", "out")
        >>> sorted(result.dataset().data_vars)
        ['mean', 'std']
    """

    variable: str | None = None
    """The array to analyse. It may be left out where there is only one."""
    window: tuple[PositiveInt, PositiveInt] = (3, 3)
    """Rows and columns, both odd. One number gives a square."""
    statistics: Annotated[tuple[Statistic, ...], BeforeValidator(as_list), Field(min_length=1)] = STATISTICS
    """The variables to write."""
    min_valid: PositiveInt = 1
    """A window with fewer valid values than this gives NaN."""
    keep_nan: bool = False
    """Leave a missing pixel missing, instead of filling it from its neighbours."""

    @field_validator("window", mode="before")
    @classmethod
    def _square(cls, window: Any) -> Any:
        sides = as_list(window)
        return [*sides, *sides] if isinstance(sides, list | tuple) and len(sides) == 1 else sides

    def plan(self, source: Source) -> Plan:
        self._check_window()
        variable = pick(source, self.variable, lambda _: True, besides=self.mask)
        coordinates = source.coordinates(variable)
        if len(variable.dims) < 2:
            raise InputError(
                f"{variable.name!r} has dimensions {variable.dims}. Choose a variable with y and x."
            )
        named_plane = _named_plane(variable, coordinates)
        plane = named_plane or _last_spatial_dims(variable, coordinates)
        self._warn_if_never_filled(source, variable, plane)
        order = (*(dim for dim in variable.dims if dim not in plane), *plane)
        # Reaching further than across the whole raster adds nothing.
        reach = [
            min(side // 2, max(variable.sizes[d] - 1, 0)) for d, side in zip(plane, self.window, strict=True)
        ]
        halo = {dim: (steps, steps) for dim, steps in zip(plane, reach, strict=True) if steps}
        axes = tuple(order.index(dim) for dim in variable.dims)
        copies = 0 if order == variable.dims else len(self.statistics)
        values = unscaled(variable, order=order, halo=halo, boundary="nan")
        masking = self._masking(source, values)
        return Plan(
            inputs={"values": values, **masking.inputs},
            split=variable.dims,
            outputs={
                name: Tiles(variable.dims, float_type(variable), attrs=described(variable, f"focal {name}"))
                for name in self.statistics
            },
            constants=masking.constants,
            context=Window(2 * reach[0] + 1, 2 * reach[1] + 1, Scaling.of(variable), axes, masking.mask),
            coordinates=coordinates,
            attrs={
                "window_dims": list(plane),
                "edges": "the window shrinks at the raster's edge and skips NaN",
                "std": "divisor n",
            },
            compute_scratch=copies + 1 + masking.scratch,
            kernel_scratch=copies + masking.scratch,
            core_bytes_per_second=2e9 / (len(self.statistics) * (2 + sum(reach) * 2)),
            revision=1 if named_plane or plane == variable.dims[-2:] else 2,
        )

    def compute(self, batch: Batch) -> dict[str, Any]:
        window, (padded, results) = batch.context, self._layers(batch)
        layers, rows, columns = results[self.statistics[0]].shape
        # A strip is several windows high, so that few rows are summarised twice.
        height = min(rows, max(64, 4 * window.rows))
        for top in range(0, rows, height):
            for across in blocks(columns, 8 * height):
                for some in blocks(layers, 8 * height * columns):
                    down = slice(top, top + height + window.rows - 1)
                    tile = padded[some, down, across.start : across.stop + window.columns - 1]
                    for name, values in self._tile(tile, window).items():
                        results[name][some, top : top + height, across] = values
        return _shaped(results, batch)

    def kernel(self, batch: Batch) -> dict[str, Any]:
        window, (padded, results) = batch.context, self._layers(batch)
        unused = results[self.statistics[0]]
        layers, rows, columns = unused.shape
        rules = (self.min_valid, int(self.keep_nan), window.scaling.scale, window.scaling.offset)
        CUDA.launch(
            "focal",
            layers * -(-rows // (BLOCK[1] * RUN)) * -(-columns // BLOCK[0]),
            BLOCK,
            (padded, rows, columns, *rules, *(results.get(name, unused) for name in STATISTICS)),
            VALUE=c_type(padded.dtype),
            WANTED=wanted_bits(self.statistics, STATISTICS),
            ROWS=window.rows,
            COLUMNS=window.columns,
            RUN=RUN,
        )
        return _shaped(results, batch)

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        return Finished(warnings=empty_inputs(source, plan.inputs["values"]) + self._empty_mask(source, plan))

    def _warn_if_never_filled(self, source: Source, variable: Variable, plane: tuple[str, str]) -> None:
        rows, columns = (min(side, variable.sizes[dim]) for dim, side in zip(plane, self.window, strict=True))
        if self.min_valid > rows * columns:
            source.warn(
                f"min_valid is {self.min_valid}, but a window holds at most {rows * columns} values of "
                f"{variable.name!r}, so the results are empty. Lower it."
            )

    def _check_window(self) -> None:
        rows, columns = self.window
        if rows % 2 == 0 or columns % 2 == 0:
            raise InputError(
                f"window is [{rows}, {columns}], and an even side has no centre pixel. "
                f"Use odd sides, such as [{rows | 1}, {columns | 1}]."
            )
        if self.min_valid > rows * columns:
            raise InputError(
                f"min_valid is {self.min_valid}, but a {rows} by {columns} window holds {rows * columns} values. "
                "Lower it, or widen the window."
            )

    def _layers(self, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """The input as (layers, y, x), and empty results of that form without the halo."""
        padded, window = batch["values"], batch.context
        if window.mask:
            padded = window.mask.applied(batch, padded)
        padded = padded.reshape(-1, *padded.shape[-2:])
        shape = len(padded), padded.shape[1] - window.rows + 1, padded.shape[2] - window.columns + 1
        return padded, {name: batch.xp.empty(shape, padded.dtype) for name in self.statistics}

    def _tile(self, tile: NDArray[Any], window: Window) -> dict[str, NDArray[Any]]:
        valid, found = ~np.isnan(tile), {}
        row_count = _total(_across(valid.astype(np.float64), window))
        count = _total(_down(row_count, window))
        with np.errstate(all="ignore"):
            if {"mean", "std"} & set(self.statistics):
                values = np.where(valid, tile, 0).astype(np.float64)
                row_sum = _total(_across(values, window))
                mean = _total(_down(row_sum, window)) / count
                found["mean"] = window.scaling.apply(mean)
            if "std" in self.statistics:
                # Squares about each row's mean, plus those of the row means about the window's.
                row_mean = row_sum / np.maximum(row_count, 1)
                within = _squares(_across(values, window), _across(valid, window), row_mean)
                between = _squares(_down(row_mean, window), _down(row_count, window), mean)
                spread = _total(_down(within, window)) + between
                found["std"] = np.sqrt(spread / count) * abs(window.scaling.scale)
            if {"min", "max"} & set(self.statistics):
                ends = (
                    reduce(f, _down(reduce(f, _across(tile, window)), window)) for f in (np.fmin, np.fmax)
                )
                found["min"], found["max"] = window.scaling.extremes(*ends)
        wanted = count >= self.min_valid
        if self.keep_nan:
            wanted &= _down(_across(valid, window)[window.columns // 2], window)[window.rows // 2]
        return {name: np.where(wanted, found[name], np.nan) for name in self.statistics}


def _named_plane(variable: Variable, coordinates: dict[str, Coordinate]) -> tuple[str, str] | None:
    """The dimensions of the window's rows and columns, where CF's `axis` or their names show them."""
    marks = {dim: coordinates[dim].attrs.get("axis") for dim in variable.dims if dim in coordinates}
    found = []
    for axis, names in AXIS_NAMES.items():
        marked = [dim for dim in variable.dims if marks.get(dim) == axis]
        named = [dim for dim in variable.dims if dim.lower() in names]
        found += (marked or named)[-1:]
    return (found[0], found[1]) if len(set(found)) == 2 else None


def _last_spatial_dims(variable: Variable, coordinates: dict[str, Coordinate]) -> tuple[str, str]:
    """The last two dimensions that are neither time nor bands, or else the last two."""
    spatial = [
        dim
        for dim in variable.dims
        if dim.lower() not in (*TIME_NAMES, *BAND_NAMES) and not date_coordinate(coordinates, dim)
    ]
    dims = spatial if len(spatial) >= 2 else variable.dims
    return dims[-2], dims[-1]


def _shaped(results: dict[str, Array], batch: Batch) -> dict[str, Array]:
    leading, axes = batch["values"].shape[:-2], batch.context.axes
    return {
        name: batch.xp.ascontiguousarray(result.reshape(*leading, *result.shape[1:]).transpose(axes))
        for name, result in results.items()
    }


def _across(values: NDArray[Any], window: Window) -> list[NDArray[Any]]:
    """A view for each of the window's columns."""
    return [values[..., x : values.shape[2] - window.columns + 1 + x] for x in range(window.columns)]


def _down(values: NDArray[Any], window: Window) -> list[NDArray[Any]]:
    return [values[:, y : values.shape[1] - window.rows + 1 + y] for y in range(window.rows)]


def _total(terms: list[NDArray[Any]]) -> NDArray[Any]:
    total = terms[0].copy()
    for term in terms[1:]:
        total += term
    return total


def _squares(terms: Iterable[NDArray[Any]], weights: Iterable[NDArray[Any]], mean: NDArray[Any]) -> Any:
    total, deviation = np.zeros_like(mean), np.empty_like(mean)
    for term, weight in zip(terms, weights, strict=True):
        np.subtract(term, mean, out=deviation)
        deviation *= deviation
        deviation *= weight
        total += deviation
    return total
