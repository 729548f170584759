"""Masks: a second variable whose classes or bits say which values count."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator

from headrace.errors import InputError
from headrace.kernels import CudaSource, c_type
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, Input, Plan, Workload
from headrace.workloads.ecology.emptiness import search
from headrace.workloads.ecology.grids import match_grid
from headrace.workloads.ecology.rasters import VariableName, as_list, blocks, find_variable

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS = 256
SHOWN_MASK_VALUES = 12
_USUAL_BITS = 16
"""Quality bands of up to so many bits become float32 where aligning leaves gaps in them."""
_BITS_ADVICE = "Give the bits' numbers, not their values: 4 for the bit that is worth 16."

Keep = Annotated[tuple[int | float, ...], BeforeValidator(as_list), Field(min_length=1)]
Bits = Annotated[tuple[Annotated[int, Field(ge=0, le=63)], ...], BeforeValidator(as_list)]


@dataclass(frozen=True)
class Mask:
    """How to apply a batch's input `mask` and its constant `keep` or `unknown`. It belongs in the plan's context."""

    lacks: tuple[int, ...]
    """The axes of the values along which the mask is repeated."""
    dropped_bits: int

    def applied(self, batch: Batch, values: Array, *, in_place: bool = False) -> Array:
        """Float values, with NaN where the mask drops them. Only values of your own may be changed `in_place`."""
        if batch.xp is not np:
            (mask, keep), macros = self.kernel_input(batch, values.shape)
            out = batch.xp.empty(values.shape, values.dtype)
            args = (values, mask, keep, out, values.size)
            CUDA.launch("masked", -(-out.size // THREADS), THREADS, args, VALUE=c_type(out.dtype), **macros)
            return out
        out = values if in_place else np.empty(values.shape, values.dtype)
        given, flags, result = (each.reshape(-1) for each in (values, self.spread(batch, values.shape), out))
        for block in blocks(len(result), 4):
            result[block] = np.where(self.kept(flags[block], batch.constants), given[block], np.nan)
        return out

    def spread(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        """The batch's mask in the shape of its values, contiguous."""
        xp = batch.xp
        return xp.ascontiguousarray(xp.broadcast_to(xp.expand_dims(batch["mask"], self.lacks), shape))

    def kept(self, flags: NDArray[Any], constants: Mapping[str, Any]) -> NDArray[np.bool_]:
        """Which of the mask's values let their pixel count, on the host."""
        tests = (
            [reduce(np.logical_or, (flags == v for v in constants["keep"]))] if "keep" in constants else []
        )
        tests += [flags != value for value in constants.get("unknown", ())]
        if self.dropped_bits:
            if flags.dtype.kind == "f":
                tests.append(np.abs(flags) < 2.0**63)
                flags = np.where(tests[-1], flags, 0).astype(np.int64)
            unsigned = flags.view(f"u{flags.itemsize}")
            tests.append(unsigned & unsigned.dtype.type(self.dropped_bits) == 0)
        return np.asarray(reduce(np.logical_and, tests))

    def kernel_input(
        self, batch: Batch, shape: tuple[int, ...]
    ) -> tuple[tuple[Array, Array], dict[str, Any]]:
        """The mask and the values that are listed for it, and the macros of masks.cuh."""
        mask, constants = self.spread(batch, shape), batch.constants
        macros = {
            "MASK": c_type(mask.dtype),
            "KEPT": len(constants.get("keep", ())),
            "UNKNOWN": len(constants.get("unknown", ())),
            "DROP_BITS": f"{self.dropped_bits}ull",
        }
        return (mask, constants.get("keep", constants.get("unknown", mask))), macros


@dataclass(frozen=True)
class Masking:
    """What a mask adds to a plan. Without a mask it adds nothing."""

    inputs: Mapping[str, Input]
    constants: Mapping[str, NDArray[Any]]
    mask: Mask | None

    @property
    def scratch(self) -> float:
        """What `Mask.applied` allocates, as a multiple of the values."""
        return 0.0 if self.mask is None else 2.0 if self.mask.lacks else 1.0


class MaskedWorkload(Workload):
    """The base of workloads that take a mask."""

    mask: VariableName | None = None
    """A variable that says which values count, such as a cloud mask. It may lack some dimensions, and may lie in
    another store or file, as `other.zarr/cloud` or `land.tif`."""
    keep: Keep | None = (0,)
    """The mask values under which a value is kept. With `drop_bits`, by default all but its missing value."""
    drop_bits: Bits = ()
    """A value is dropped where any of these bits of the mask is set. The lowest bit is 0."""

    @model_validator(mode="before")
    @classmethod
    def _keep_all_beside_bits(cls, given: Any) -> Any:
        has_bits = isinstance(given, dict) and np.size(given.get("drop_bits", ())) > 0
        return {"keep": None, **given} if has_bits else given

    def _masking(self, source: Source, values: Input) -> Masking:
        """The mask, taken so that it lies as `values` does: in its order, selection and halo."""
        if self.mask is None:
            for name, given in (("drop_bits", self.drop_bits), ("keep", self.keep != (0,) and self.keep)):
                if given:
                    raise InputError(
                        f"{name} is {list(given)}, but there is no mask. Name one with -p mask=..."
                    )
            return Masking({}, {}, None)
        if self.keep is None and not self.drop_bits:
            raise InputError("The mask would keep every value. Give -p keep=... or -p drop_bits=...")
        mask, main = find_variable(source, self.mask), values.variable
        select: dict[str, Any] = dict(match_grid(source, main, mask, broadcast=True))
        for dim, chosen in values.select.items():
            if dim in mask.dims:
                matched = select[dim][chosen] if dim in select else chosen
                select[dim] = int(matched) if isinstance(matched, np.integer) else matched
        dims = values.order or tuple(d for d in main.dims if not isinstance(values.select.get(d), int))
        decoded = self._mask_type(mask)
        if mask.dtype == np.float32 and max(self.drop_bits, default=0) >= _USUAL_BITS:
            source.warn(
                f"drop_bits is {list(self.drop_bits)}, but a mask of float32, such as {mask.name!r}, seldom has bits "
                f"beyond {_USUAL_BITS - 1}. {_BITS_ADVICE}"
            )
        wanted = Input(
            mask,
            decoded,
            tuple(dim for dim in dims if dim in mask.dims),
            select,
            {dim: steps for dim, steps in values.halo.items() if dim in mask.dims},
            "constant" if values.boundary == "nan" else values.boundary,
        )
        lacks = tuple(axis for axis, dim in enumerate(dims) if dim not in mask.dims)
        constants = {}
        if self.keep:
            constants["keep"] = _keep(source, self.keep, mask, decoded)
        elif decoded is None and len(unknown := _unknown(source, mask)):
            constants["unknown"] = unknown
        return Masking({"mask": wanted}, constants, Mask(lacks, self._dropped_bits()))

    def _dropped_bits(self) -> int:
        return sum(1 << bit for bit in set(self.drop_bits))

    def _mask_type(self, mask: Variable) -> np.dtype[Any] | None:
        """None where the stored values are the classes or the bits, which saves turning a byte into a float."""
        if mask.dtype.kind not in "biuf":
            raise InputError(f"The mask {mask.name!r} holds {mask.dtype}. Choose a variable of numbers.")
        if self.drop_bits and mask.dtype.kind != "f":
            width = 1 if mask.dtype.kind == "b" else 8 * mask.dtype.itemsize
            if max(self.drop_bits) >= width:
                raise InputError(
                    f"drop_bits is {list(self.drop_bits)}, but {mask.name!r} holds {mask.dtype}, whose bits are 0 to "
                    f"{width - 1}. {_BITS_ADVICE}"
                )
            return None
        if mask.packing.rescales or mask.packing.view is not None or mask.dtype == np.float16:
            return np.promote_types(mask.decoded_dtype, np.float32)
        return None

    def _empty_mask(self, source: Source, plan: Plan) -> list[str]:
        """A warning if the mask keeps nothing."""
        if "mask" not in plan.inputs:
            return []
        wanted, rule = plan.inputs["mask"], Mask((), self._dropped_bits())
        seen: set[float] = set()

        def keeps_some(stored: NDArray[Any]) -> bool:
            values = stored if wanted.dtype is None else wanted.variable.packing.decode(stored, wanted.dtype)
            if rule.kept(values, plan.constants).any():
                return True
            if len(seen) < SHOWN_MASK_VALUES:
                seen.update(np.unique(values[values == values])[:SHOWN_MASK_VALUES].tolist())
            return False

        absence = search(source, wanted, keeps_some)
        if absence is None:
            return []
        name = wanted.variable.name
        shown = ", ".join(f"{value:g}" for value in sorted(seen)[:SHOWN_MASK_VALUES]) or "NaN"
        if self.drop_bits:
            return [
                f"With drop_bits {list(self.drop_bits)}, the mask {name!r} keeps no value {absence.where}. "
                f"Among its values are {shown}: check the bits, of which the lowest is 0."
            ]
        return [
            f"The mask {name!r} has none of the values in keep, {list(self.keep or ())}, {absence.where}. "
            f"Among its values are {shown}: list those to keep with -p keep=... If it holds bits, as Landsat's "
            "quality band does, list those to drop with -p drop_bits=..."
        ]


def _keep(source: Source, keep: Keep, mask: Variable, decoded: np.dtype[Any] | None) -> NDArray[Any]:
    dtype = mask.dtype if decoded is None else decoded
    if dtype.kind != "f" and not all(_holds(dtype, value) for value in keep):
        raise InputError(
            f"keep is {list(keep)}, but {mask.name!r} holds {dtype}. List values that the mask can hold."
        )
    if decoded is None and (marked := set(keep) & set(mask.packing.missing)):
        source.warn(f"{mask.name!r} declares {sorted(marked)} as missing, but keep lists it, so it is kept.")
    return np.array(keep, dtype)


def _unknown(source: Source, mask: Variable) -> NDArray[Any]:
    """The missing values of a mask of bits, which also fill a date that has no file. They say nothing of a pixel."""
    if 0 in mask.packing.missing:
        source.warn(
            f"{mask.name!r} declares 0 as missing, but 0 has no bit set, so it is kept. If a date or a place has "
            "no mask, its clouds count too."
        )
    dtype, view = mask.dtype.newbyteorder("="), mask.packing.view
    return np.array([value for value in mask.packing.missing if value], view or dtype).view(dtype)


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
