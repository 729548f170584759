"""The base of workloads that reduce each pixel's series of dates, under a mask."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from headrace.errors import InputError
from headrace.formats.dates import time_dims
from headrace.kernels import c_type
from headrace.outputs import Partial
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, Finished, Input, Plan, Workload
from headrace.workloads.ecology.emptiness import empty_inputs, search
from headrace.workloads.ecology.grids import match_grid
from headrace.workloads.ecology.rasters import Scaling, as_list, blocks, pick, unscaled

SHOWN_MASK_VALUES = 12


class SeriesWorkload(Workload):
    """Plans the inputs `values` and `mask`, with time first and in order, and the constant `keep`."""

    variable: str | None = None
    """The array to analyse. It may be left out where only one has a time dimension."""
    mask: str | None = None
    """A variable that says which values count, such as a cloud mask. It may lack some dimensions."""
    keep: Annotated[tuple[int | float, ...], BeforeValidator(as_list), Field(min_length=1)] = (0,)
    """The mask values under which a value is kept."""
    dim: str | int | None = None
    """The time dimension, where neither dates nor its name show which that is."""

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        return Finished(warnings=empty_inputs(source, plan.inputs["values"]) + self._empty_mask(source, plan))

    def _empty_mask(self, source: Source, plan: Plan) -> list[str]:
        """A warning if the mask keeps nothing."""
        if "mask" not in plan.inputs:
            return []
        mask = plan.inputs["mask"]
        seen: set[float] = set()

        def keeps_some(stored: NDArray[Any]) -> bool:
            values = stored if mask.dtype is None else mask.variable.packing.decode(stored, mask.dtype)
            if np.isin(values, plan.constants["keep"]).any():
                return True
            if len(seen) < SHOWN_MASK_VALUES:
                seen.update(np.unique(values[values == values])[:SHOWN_MASK_VALUES].tolist())
            return False

        absence = search(source, mask, keeps_some)
        if absence is None:
            return []
        shown = ", ".join(f"{value:g}" for value in sorted(seen)[:SHOWN_MASK_VALUES]) or "NaN"
        return [
            f"The mask {mask.variable.name!r} has none of the values in keep, {list(self.keep)}, {absence.where}. "
            f"Among its values are {shown}: list those to keep with -p keep=..."
        ]

    def _series(self, source: Source) -> tuple[Variable, str]:
        """The variable and its time dimension."""
        variable = pick(source, self.variable, lambda v: bool(time_dims(source, v)), besides=self.mask)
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
    ) -> tuple[dict[str, Input], dict[str, NDArray[Any]]]:
        """The inputs, with the dates taken in `order`, and the constants that masking needs."""
        dims = (time, *(dim for dim in variable.dims if dim != time))
        select = {time: order} if (np.diff(order) < 0).any() else {}
        inputs = {"values": unscaled(variable, order=dims, select=select)}
        if self.mask is None:
            if self.keep != (0,):
                raise InputError(
                    f"keep is {list(self.keep)}, but there is no mask. Name one with -p mask=..."
                )
            return inputs, {}
        mask = source.variable(self.mask)
        select_of_mask = match_grid(source, variable, mask, broadcast=True)
        if time in select and time in mask.dims:
            select_of_mask[time] = select_of_mask[time][order] if time in select_of_mask else order
        order_of_mask = tuple(dim for dim in dims if dim in mask.dims)
        decoded = _mask_type(mask)
        inputs["mask"] = Input(mask, decoded, order_of_mask, select_of_mask)
        return inputs, {"keep": self._keep(source, mask, decoded)}

    def _keep(self, source: Source, mask: Variable, decoded: np.dtype[Any] | None) -> NDArray[Any]:
        dtype = mask.dtype if decoded is None else decoded
        if dtype.kind != "f" and not all(_holds(dtype, value) for value in self.keep):
            raise InputError(
                f"keep is {list(self.keep)}, but {mask.name!r} holds {dtype}. List values that the mask can hold."
            )
        if decoded is None and (marked := set(self.keep) & set(mask.packing.missing)):
            source.warn(
                f"{mask.name!r} declares {sorted(marked)} as missing, but keep lists it, so it is kept."
            )
        return np.array(self.keep, dtype)


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def _mask_type(mask: Variable) -> np.dtype[Any] | None:
    """None where the stored values are the classes, which saves turning a byte into a float."""
    if mask.dtype.kind not in "biuf":
        raise InputError(f"The mask {mask.name!r} holds {mask.dtype}. Choose a variable of numbers.")
    if mask.packing.rescales or mask.packing.view is not None or mask.dtype == np.float16:
        return np.promote_types(mask.decoded_dtype, np.float32)
    return None


@dataclass(frozen=True)
class Series:
    """What every batch needs to know of its `values` and `mask`."""

    scaling: Scaling
    mask_lacks: tuple[int, ...]
    """The axes of `values` along which the mask is repeated."""

    @classmethod
    def of(cls, variable: Variable, inputs: dict[str, Input]) -> "Series":
        dims, present = inputs["values"].order or (), inputs.get("mask", inputs["values"]).order or ()
        return cls(Scaling.of(variable), tuple(i for i, dim in enumerate(dims) if dim not in present))

    def flat(self, batch: Batch) -> tuple[Array, Array | None]:
        """The values and the mask, each a contiguous (dates, pixels)."""
        xp, values = batch.xp, batch["values"]
        shape = len(values), prod(values.shape[1:])
        if "mask" not in batch.inputs:
            return values.reshape(shape), None
        mask = xp.broadcast_to(xp.expand_dims(batch["mask"], self.mask_lacks), values.shape)
        return values.reshape(shape), xp.ascontiguousarray(mask).reshape(shape)

    def pixel_blocks(self, batch: Batch) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Blocks of pixels, each with its own (pixels, dates) copy in which masked values are NaN."""
        values, mask = self.flat(batch)
        for block in blocks(values.shape[1], len(values)):
            part = values[:, block]
            if mask is not None:
                kept = reduce(np.logical_or, (mask[:, block] == value for value in batch.constants["keep"]))
                part = np.where(kept, part, np.nan)
            yield block, np.array(part.T, order="C")

    def kernel_input(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that `SERIES_PARAMETERS` in series.cuh names, and its macros."""
        values, mask = self.flat(batch)
        macros: dict[str, Any] = {"VALUE": c_type(values.dtype)}
        if mask is not None:
            macros |= {"MASK": c_type(mask.dtype), "KEPT": len(batch.constants["keep"])}
        masking = (values, values) if mask is None else (mask, batch.constants["keep"])
        return (values, *masking, values.shape[1], self.scaling.scale, self.scaling.offset), macros
