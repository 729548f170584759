"""A formula of variables, computed for each pixel."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import InputError
from headrace.formats.places.labels import find_layer
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Partial, Tiles
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, Finished, Input, Plan
from headrace.workloads.ecology.emptiness import empty_inputs
from headrace.workloads.ecology.formulas.parsing import Formula, parse
from headrace.workloads.ecology.grids import match_grid
from headrace.workloads.ecology.masks import Mask, MaskedWorkload
from headrace.workloads.ecology.rasters import (
    VariableName,
    blocks,
    coordinates_without,
    find_variable,
    float_type,
)

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS = 256
MOST_VARIABLES = 256
"""A kernel takes 4 KiB of arguments."""


@dataclass(frozen=True)
class Calculation:
    formula: Formula
    lacks: tuple[tuple[int, ...], ...]
    """For each of the formula's variables, the axes of the result along which it is repeated."""
    dtype: np.dtype[Any]
    mask: Mask | None

    def operands(self, batch: Batch) -> list[Array]:
        """The formula's variables, each contiguous and in the shape of the result."""
        xp = batch.xp
        arrays = [xp.expand_dims(batch[f"v{place}"], lacks) for place, lacks in enumerate(self.lacks)]
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        return [a if a.shape == shape else xp.ascontiguousarray(xp.broadcast_to(a, shape)) for a in arrays]


class Calc(MaskedWorkload):
    """A formula of variables for each pixel, such as an index, a threshold or a change of units.

    Result:
        A store with the variable that `output` names.

    Raises:
        InputError: The formula holds something that is not allowed, or its variables are absent or lie on
            different grids.

    Example:
        >>> result = headrace.run(Calc(formula="where(nir > red, nir - red, 0)"), "scenes.zarr", "out")
        >>> sorted(result.dataset().data_vars)
        ['value']
    """

    formula: str
    """Variables, numbers, arithmetic, comparisons, bit operations and functions, as in `(nir - red) / (nir + red)`."""
    output: str = "value"
    """The name of the result."""
    units: str | None = None
    """The `units` attribute of the result."""
    variables: dict[str, VariableName] = {}  # noqa: RUF012 (pydantic copies it.)
    """Names for the formula to use for other variables: those whose own names it cannot hold, and those of other
    stores and files, as in `{"dem": "elevation.tif"}`."""

    def plan(self, source: Source) -> Plan:
        formula = self._formula(source)
        operands = [self._operand(source, name) for name in formula.variables]
        variables = [variable for variable, _ in operands]
        own_dims = [tuple(dim for dim in variable.dims if dim not in layer) for variable, layer in operands]
        dtype = float_type(*variables)
        main_place = max(range(len(variables)), key=lambda at: (len(own_dims[at]), len(variables[at].dims)))
        (main, main_layer), dims, inputs = operands[main_place], own_dims[main_place], {}
        for place in sorted(range(len(variables)), key=lambda place: place != main_place):
            variable, layer = operands[place]
            matched = {} if variable is main else match_grid(source, main, variable, broadcast=True)
            if not set(own_dims[place]) <= set(dims):
                raise InputError(
                    f"{formula.variables[place]!r} has the dimensions {own_dims[place]}, and "
                    f"{formula.variables[main_place]!r} has {dims}. One variable of a formula must have them all."
                )
            order = tuple(dim for dim in dims if dim in own_dims[place])
            inputs[f"v{place}"] = Input(
                variable, np.promote_types(variable.decoded_dtype, np.float32), order, {**matched, **layer}
            )
        masking = self._masking(source, inputs[f"v{main_place}"])
        coordinates = coordinates_without(source, main, main_layer)
        if self.output in (*main.dims, *coordinates):
            raise InputError(
                f"{self.output!r} is a coordinate of {main.name!r}. Choose another -p output=..."
            )
        lacks = tuple(tuple(i for i, dim in enumerate(dims) if dim not in own) for own in own_dims)
        attrs = {"long_name": self.formula} | ({"units": self.units} if self.units else {})
        scratch = 2 * sum(map(bool, lacks)) + masking.scratch
        return Plan(
            inputs={**inputs, **masking.inputs},
            split=dims,
            outputs={self.output: Tiles(dims, dtype, attrs=attrs)},
            constants=masking.constants,
            context=Calculation(formula, lacks, dtype, masking.mask),
            coordinates=coordinates,
            attrs={"arithmetic": "float64; NaN passes through, and division by zero is NaN"},
            compute_scratch=scratch + 0.25,
            kernel_scratch=scratch,
            core_bytes_per_second=4e9 * len(variables) / (len(formula.instructions) + 4),
        )

    def compute(self, batch: Batch) -> dict[str, Any]:
        calculation, operands = batch.context, batch.context.operands(batch)
        result = np.empty(operands[0].shape, calculation.dtype)
        flat = [operand.reshape(-1) for operand in operands]
        with np.errstate(all="ignore"):
            for block in blocks(result.size, 8):
                values = [each[block].astype(np.float64, copy=False) for each in flat]
                result.reshape(-1)[block] = calculation.formula.on_host(values)
        return self._masked(batch, result)

    def kernel(self, batch: Batch) -> dict[str, Any]:
        calculation, operands = batch.context, batch.context.operands(batch)
        result = batch.xp.empty(operands[0].shape, calculation.dtype)
        macros = kernel_macros(calculation.formula, [operand.dtype for operand in operands], result.dtype)
        CUDA.launch(
            "calc", -(-result.size // THREADS), THREADS, (*operands, result, result.size), 0, **macros
        )
        return self._masked(batch, result)

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        operands = [wanted for name, wanted in plan.inputs.items() if name != "mask"]
        return Finished(warnings=empty_inputs(source, *operands) + self._empty_mask(source, plan))

    def _masked(self, batch: Batch, result: Array) -> dict[str, Array]:
        mask = batch.context.mask
        return {self.output: mask.applied(batch, result, in_place=True) if mask else result}

    def _formula(self, source: Source) -> Formula:
        def is_variable(name: str) -> bool:
            return name in self.variables or name in source or find_layer(source, name) is not None

        def is_float32(name: str) -> bool:
            variable = self._operand(source, name)[0] if is_variable(name) else None
            return variable is not None and variable.dtype == variable.decoded_dtype == np.float32

        formula = parse(self.formula, is_variable, is_float32)
        if len(formula.variables) > MOST_VARIABLES:
            raise InputError(
                f"The formula names {len(formula.variables)} variables, and the limit is {MOST_VARIABLES}. "
                "Compute it in two steps."
            )
        for warning in formula.warnings:
            source.warn(warning)
        return formula

    def _operand(self, source: Source, name: str) -> tuple[Variable, dict[str, int]]:
        """The variable, and for a name such as `bio_12` the position of that layer in it."""
        name = self.variables.get(name, name)
        layer = None if "/" in name or name in source else find_layer(source, name)
        return layer or (find_variable(source, name), {})


def kernel_macros(formula: Formula, operands: list[np.dtype[Any]], result: np.dtype[Any]) -> dict[str, str]:
    """The macros of calc.cu, for variables and a result of these types."""
    arrays = [f"const {c_type(dtype)}* __restrict__ v{place}" for place, dtype in enumerate(operands)]
    return {"VARIABLES": ", ".join(arrays), "STATEMENTS": formula.in_cuda(), "RESULT": c_type(result)}
