"""The base of workloads that reduce each pixel's series of dates, under a mask."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.dates import time_dims
from headrace.kernels import c_type
from headrace.outputs import Partial
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, Finished, Input, Plan
from headrace.workloads.ecology.emptiness import empty_inputs
from headrace.workloads.ecology.masks import Mask, MaskedWorkload
from headrace.workloads.ecology.rasters import Scaling, blocks, pick, unscaled


class SeriesWorkload(MaskedWorkload):
    """Plans the inputs `values` and `mask`, with time first and in order."""

    variable: str | None = None
    """The array to analyse. It may be left out where only one has a time dimension."""
    dim: str | int | None = None
    """The time dimension, where neither dates nor its name show which that is."""

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        return Finished(warnings=empty_inputs(source, plan.inputs["values"]) + self._empty_mask(source, plan))

    def _series(self, source: Source) -> tuple[Variable, str]:
        """The variable and its time dimension."""
        try:
            variable = pick(source, self.variable, lambda v: bool(time_dims(source, v)), besides=self.mask)
        except InputError as error:
            if self.variable or any(time_dims(source, source.variable(name)) for name in source.names()):
                raise
            raise InputError(
                f"{error} None has dates. If files' names hold them, say how, as with -s date_format=%d%b%y."
            ) from None
        found = time_dims(source, variable) if self.dim is None else [variable.dim(self.dim)]
        if len(found) != 1:
            raise InputError(
                f"{variable.name!r} has {'more than one' if found else 'no'} time dimension with dates among "
                f"{variable.dims}. Name it with -p dim=..., or choose another variable with -p variable=..."
            )
        if variable.sizes[found[0]] == 0:
            raise InputError(f"{variable.name!r} has no dates: {found[0]!r} is empty. Choose another store.")
        return variable, found[0]

    def _inputs(
        self, source: Source, variable: Variable, time: str, order: NDArray[Any]
    ) -> tuple[dict[str, Input], Mapping[str, NDArray[Any]], "Series"]:
        """The inputs, with the dates taken in `order`; the constants that masking needs; and their `Series`."""
        dims = (time, *(dim for dim in variable.dims if dim != time))
        values = unscaled(variable, order=dims, select={time: order} if (np.diff(order) < 0).any() else {})
        masking = self._masking(source, values)
        series = Series(Scaling.of(variable), masking.mask.lacks if masking.mask else ())
        return {"values": values, **masking.inputs}, masking.constants, series

    def _pixel_blocks(self, batch: Batch, series: "Series") -> Iterator[tuple[slice, NDArray[Any]]]:
        """Blocks of pixels, each with its own (pixels, dates) copy in which masked values are NaN."""
        values, mask = _flat(batch["values"]), Mask(series.mask_lacks, self._dropped_bits())
        flags = None if self.mask is None else _flat(mask.spread(batch, batch["values"].shape))
        for block in blocks(values.shape[1], len(values)):
            part = values[:, block]
            if flags is not None:
                part = np.where(mask.kept(flags[:, block], batch.constants), part, np.nan)
            yield block, np.array(part.T, order="C")

    def _kernel_input(self, batch: Batch, series: "Series") -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that `SERIES_PARAMETERS` in series.cuh names, and its macros."""
        values, mask = batch["values"], Mask(series.mask_lacks, self._dropped_bits())
        masking, macros = (
            ((values, values), {}) if self.mask is None else mask.kernel_input(batch, values.shape)
        )
        args = (values, *masking, prod(values.shape[1:]), series.scaling.scale, series.scaling.offset)
        return args, macros | {"VALUE": c_type(values.dtype)}


@dataclass(frozen=True)
class Series:
    """What every batch needs to know of its `values` and `mask`."""

    scaling: Scaling
    mask_lacks: tuple[int, ...]
    """The axes of `values` along which the mask is repeated."""


def _flat(array: Array) -> Array:
    """As (dates, pixels)."""
    return array.reshape(len(array), prod(array.shape[1:]))
