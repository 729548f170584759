"""NDVI = (nir - red) / (nir + red)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import FiniteFloat

from headrace.errors import InputError, choices
from headrace.kernels import CudaSource, c_type
from headrace.outputs import Partial, Tiles
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, Finished, Plan
from headrace.workloads.ecology.emptiness import empty_inputs
from headrace.workloads.ecology.grids import match_grid
from headrace.workloads.ecology.masks import MaskedWorkload
from headrace.workloads.ecology.rasters import (
    BAND_NAMES,
    blocks,
    coordinates_without,
    float_type,
    pick,
    unscaled,
)

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS, VALUES_PER_THREAD = 256, 4

Band = tuple[Variable, dict[str, int]]
"""A variable, and the position to take on its band dimension if it has one."""


class Ndvi(MaskedWorkload):
    """Normalised difference vegetation index, from a red and a near-infrared band.

    Result:
        A store with the index as float32.

    Raises:
        InputError: A band is absent, or both names mean the same band.

    Example:
        >>> result = headrace.run(Ndvi(red="red", nir="nir"), "scenes.zarr", "out")
        >>> sorted(result.dataset().data_vars)
        ['ndvi']
    """

    red: str | int = "red"
    """A variable's name, or a label on the band dimension of `variable`."""
    nir: str | int = "nir"
    """The same for the near-infrared band."""
    variable: str | None = None
    """The array that holds both bands, where they are not variables of their own."""
    dim: str | int | None = None
    """Its band dimension, where neither its name nor its labels show which that is."""
    offset: FiniteFloat = 0.0
    """Added to both bands after CF decoding: -1000 for Sentinel-2 digital numbers since baseline 04.00."""

    def plan(self, source: Source) -> Plan:
        (red, red_at), (nir, nir_at) = self._bands(source)
        if (red.name, red_at) == (nir.name, nir_at):
            raise InputError(f"red and nir are both {self.red!r}. Name two different bands.")
        onto_red = match_grid(source, red, nir)
        _warn_of_unlike_units(source, red, nir)
        dims, dtype = tuple(dim for dim in red.dims if dim not in red_at), float_type(red, nir)
        main = unscaled(red, dtype=dtype, order=dims, select=red_at)
        masking, steps = self._masking(source, main), self._in_steps_of_nir(red, nir, dtype)
        return Plan(
            inputs={
                "red": main,
                "nir": unscaled(nir, dtype=dtype, order=dims, select={**onto_red, **nir_at}),
                **masking.inputs,
            },
            split=dims,
            outputs={"ndvi": Tiles(dims, np.float32, attrs={"long_name": "NDVI", "units": "1"})},
            constants=masking.constants,
            context=(*steps, masking.mask) if masking.mask else steps,
            coordinates=coordinates_without(source, red, red_at),
            attrs={"formula": "(nir - red) / (nir + red), after adding offset to both; a zero sum is NaN"},
            compute_scratch=0.25 + masking.scratch / 4,
            kernel_scratch=masking.scratch / 2,
            core_bytes_per_second=1.5e9,
        )

    def compute(self, batch: Batch) -> dict[str, Any]:
        red_gain, red_shift, nir_shift = batch.context[:3]
        reds, nirs = batch["red"].reshape(-1), batch["nir"].reshape(-1)
        ndvi = np.empty(reds.shape, np.float32)
        with np.errstate(all="ignore"):
            for block in blocks(len(ndvi), 4):
                red, nir = reds[block] * red_gain + red_shift, nirs[block] + nir_shift
                total = nir + red
                total[total == 0] = np.nan
                np.divide(nir - red, total, out=ndvi[block])
        return self._masked(batch, ndvi.reshape(batch["red"].shape))

    def kernel(self, batch: Batch) -> dict[str, Any]:
        red = batch["red"]
        ndvi = batch.xp.empty(red.shape, np.float32)
        grid = -(-red.size // (THREADS * VALUES_PER_THREAD))
        args = (red, batch["nir"], ndvi, red.size, *batch.context[:3])
        CUDA.launch("ndvi", grid, THREADS, args, VALUE=c_type(red.dtype), EACH=VALUES_PER_THREAD)
        return self._masked(batch, ndvi)

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        bands = plan.inputs["red"], plan.inputs["nir"]
        return Finished(warnings=empty_inputs(source, *bands) + self._empty_mask(source, plan))

    def _masked(self, batch: Batch, ndvi: Array) -> dict[str, Array]:
        return {"ndvi": ndvi if self.mask is None else batch.context[3].applied(batch, ndvi, in_place=True)}

    def _in_steps_of_nir(self, red: Variable, nir: Variable, dtype: np.dtype[Any]) -> tuple[Any, ...]:
        """The gain of red and the shift of each band, with nir's scale as the unit, which a ratio ignores.

        Packed values then stay whole numbers, so a sum that is zero on paper is zero here.
        """
        step = nir.packing.scale
        if step == 0:
            raise InputError(f"{nir.name!r} has a scale_factor of 0. Correct that attribute.")
        terms = (red.packing.scale, red.packing.offset + self.offset, nir.packing.offset + self.offset)
        return tuple(dtype.type(f"{term / step:.12g}") for term in terms)

    def _bands(self, source: Source) -> tuple[Band, Band]:
        names = str(self.red), str(self.nir)
        if self.variable is None and any(name in source for name in names):
            return (source.variable(names[0]), {}), (source.variable(names[1]), {})
        try:
            stack = pick(
                source, self.variable, lambda v: any(d.lower() in BAND_NAMES for d in v.dims), self.mask
            )
        except InputError:
            if self.variable is not None:
                raise
            raise InputError(
                f"There is no variable {names[0]!r} or {names[1]!r}. Name the bands with -p red=... -p nir=..., "
                f"and the array that holds both, if one does, with -p variable=... {choices('', source.names())}"
            ) from None
        dim, labels = self._band_labels(source, stack)
        for name in names:
            if name not in labels:
                raise InputError(
                    f"{stack.name!r} has no band {name!r} along {dim!r}. {choices(name, labels)}"
                )
        return (stack, {dim: labels.index(names[0])}), (stack, {dim: labels.index(names[1])})

    def _band_labels(self, source: Source, stack: Variable) -> tuple[str, list[str]]:
        """The band dimension and its labels: those that hold most of the two bands, else its positions."""
        named = (
            [d for d in stack.dims if d.lower() in BAND_NAMES] if self.dim is None else [stack.dim(self.dim)]
        )
        labelled = [
            (c.dims[0], [_label(value) for value in c.values.tolist()])
            for name, c in sorted(source.coordinates(stack).items(), key=lambda item: item[0] not in named)
            if len(c.dims) == 1 and (c.dims[0] in named if named else c.values.dtype.kind in "OSTU")
        ]
        if labelled:
            return max(labelled, key=lambda found: len({str(self.red), str(self.nir)} & set(found[1])))
        if named:
            return named[0], [str(position) for position in range(stack.sizes[named[0]])]
        raise InputError(
            f"There is no band {self.red!r}: it is not a variable, and {stack.name!r} has no band dimension "
            f"among {stack.dims}. Name two variables with -p red=... -p nir=..., or the dimension with -p dim=..."
        )


def _warn_of_unlike_units(source: Source, red: Variable, nir: Variable) -> None:
    red_units, nir_units = red.attrs.get("units"), nir.attrs.get("units")
    if red_units and nir_units and str(red_units).lower() != str(nir_units).lower():
        source.warn(
            f"{red.name!r} is in {red_units!r} and {nir.name!r} in {nir_units!r}. They are not converted, "
            "and NDVI is right only if both are on one scale."
        )


def _label(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:g}" if isinstance(value, float) else str(value)
