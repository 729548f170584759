"""How the workloads that `over_rows` and `over_tiles` make plan their work and call their function."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, WorkloadError
from headrace.outputs import Rows, Tiles
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, Boundary, Chart, Device, Input, Plan, Tolerance, Workload
from headrace.workloads.broadcasting import (
    Arrangement,
    Arrays,
    Dims,
    choose,
    distinct_lengths,
    in_order_of,
    lined_up,
)
from headrace.workloads.ecology.grids import RESAMPLE, check_projection, compare_coordinates
from headrace.workloads.models import pytorch
from headrace.workloads.models.setup import CPU, state_of

Function = Callable[..., Any]
_PROBE_LENGTH = 2


@dataclass(frozen=True)
class _Context:
    arrangement: Arrangement
    outputs: Mapping[str, Rows | Tiles]
    halo: Mapping[str, int]


@dataclass(frozen=True)
class Wrapped:
    """A user's function, and what its signature says."""

    function: Function
    name: str
    input_names: tuple[str, ...]
    takes_xp: bool
    bound: Mapping[str, Any]
    """Arguments from `functools.partial` that cannot be parameters, such as arrays."""
    tolerance: Tolerance | None


class FunctionWorkload(Workload):
    """A workload whose fields are the parameters of a function."""

    __wrapped__: ClassVar[Function]
    input_names: ClassVar[tuple[str, ...]]
    takes_xp: ClassVar[bool]
    bound_arguments: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls, wraps: Wrapped | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if wraps:
            cls.name, cls.input_names, cls.takes_xp = wraps.name, wraps.input_names, wraps.takes_xp
            cls.__wrapped__ = staticmethod(wraps.function)
            cls.__qualname__ = wraps.function.__qualname__
            if wraps.bound:  # Whatever a class holds is part of its jobs' identity.
                cls.bound_arguments = wraps.bound
            if wraps.tolerance:
                cls.tolerance = wraps.tolerance

    def _variables(self, source: Source) -> dict[str, Variable]:
        """A lone input that the store does not know by name is the store's only array."""
        lone = len(self.input_names) == 1 and self.input_names[0] not in self.model_fields_set
        named = {key: getattr(self, key) for key in self.input_names}
        variables = {
            key: source.variable(None if lone and name not in source else name) for key, name in named.items()
        }
        key = self.input_names[0] if lone else ""
        if lone and key in source and variables[key].dims == (key,):
            source.warn(
                f"{self.name} gets the coordinate {key!r}, because its parameter has that name. For the data, "
                f"rename the parameter or give -p {key}=ARRAY. If the coordinate is meant, give -p {key}={key}."
            )
        return variables

    def _other_arguments(self, state: Any) -> dict[str, Any]:
        """The function's arguments beside its arrays and `xp`."""
        return {**dict(self), **self.bound_arguments}

    def _call(self, inputs: Mapping[str, Array], xp: Any, state: Any) -> Mapping[str, Any]:
        arguments = {**self._other_arguments(state), **inputs, **({"xp": xp} if self.takes_xp else {})}
        answer = type(self).__wrapped__(**arguments)
        named = answer if isinstance(answer, Mapping) else {self.name: answer}
        return {name: pytorch.as_arrays(value, xp) for name, value in named.items()}

    def _answer(self, batch: Batch) -> dict[str, Array]:
        returned = self._call(batch.context.arrangement.expand(batch.inputs, batch.xp), batch.xp, batch.state)
        answer = {name: batch.xp.asarray(value) for name, value in returned.items()}
        for name in answer.keys() & batch.context.outputs.keys():
            found, probed = answer[name].dtype, np.dtype(batch.context.outputs[name].dtype)
            if not np.can_cast(found, probed, "same_kind"):
                raise WorkloadError(
                    f"{self.name} returned {name!r} as {found}, but as {probed} for other values. "
                    "Give it one type, with .astype()."
                )
        return answer

    def _probe(
        self, inputs: Mapping[str, Input], arrangement: Arrangement, lengths: Mapping[str, int]
    ) -> Arrays:
        """What the function makes of made-up values shows its outputs' names, types and ranks.

        `lengths` are those of the split dimensions, without the halo.
        """
        random, arrays = np.random.default_rng(0), {}
        for key, wanted in inputs.items():
            dims, sizes = wanted.variable.dims, wanted.variable.sizes | dict(lengths)
            shape = [sizes[dim] + sum(wanted.halo.get(dim, ())) for dim in dims]
            values = random.uniform(1, 2, shape).astype(wanted.dtype)
            arrays[key] = values.transpose([dims.index(dim) for dim in arrangement.orders[key]]).copy()
        state = state_of(self)
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                pytorch.computing(CPU, has_model=state is not None),
            ):
                returned = self._call(arrangement.expand(arrays, np), np, state)
                return {name: np.asarray(value) for name, value in returned.items()}
        except Exception:  # It may work on real values. If not, the run shows the error with its batch.
            return {}

    def _matched(self, source: Source, inputs: Mapping[str, Input], refused: Dims) -> dict[str, Input]:
        """The inputs, each with its labels in the first one's order. Other labels along `refused` are an error."""
        first, matched = next(iter(inputs.values())).variable, {}
        for key, wanted in inputs.items():
            select, differing = compare_coordinates(source, first, wanted.variable)
            for dim in differing:
                fault = f"{first.name!r} and {wanted.variable.name!r} have different {dim!r} coordinates"
                if dim in refused:
                    raise InputError(f"{fault}. {RESAMPLE}")
                source.warn(f"{fault}, and {self.name} gets them paired by position.")
            if set(refused) & set(wanted.variable.dims):
                check_projection(source, first, wanted.variable)
            matched[key] = replace(wanted, select=select)
        return matched


@dataclass(frozen=True)
class Loader:
    """The function that a user gave as `setup`, and what its signature says."""

    function: Function
    """Its first argument is the device."""
    parameters: tuple[str, ...]
    """The workload's parameters that it takes."""
    exclusive: tuple[str, ...]
    """Those among them that the workload's function does not take."""
    bound: Mapping[str, Any]


class WithSetup(FunctionWorkload):
    """Hands what the loader returns to the function's parameter `state`."""

    state_loader: ClassVar[Loader]

    def __init_subclass__(cls, loader: Loader | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if loader:
            cls.state_loader = loader

    def setup(self, device: Device) -> Any:
        loader = self.state_loader
        return loader.function(
            device, **{key: getattr(self, key) for key in loader.parameters}, **loader.bound
        )

    def _other_arguments(self, state: Any) -> dict[str, Any]:
        arguments = super()._other_arguments(state).items()
        return {key: value for key, value in arguments if key not in self.state_loader.exclusive} | {
            "state": state
        }


class OverRows(FunctionWorkload):
    """Calls the function on some rows at a time."""

    def plan(self, source: Source) -> Plan:
        variables = self._variables(source)
        if not all(variable.dims for variable in variables.values()):
            raise InputError(
                f"{self.name} needs arrays with rows, but one of {list(variables)} is a single value."
            )
        first = next(iter(variables.values()))
        row = first.dims[0]
        inputs = {
            key: Input(_with_rows(given, first), given.decoded_dtype) for key, given in variables.items()
        }
        inputs = self._matched(source, inputs, refused=())
        dims = {key: wanted.variable.dims for key, wanted in inputs.items()}
        offered = {key: tuple(sorted(names, key=lambda dim: dim != row)) for key, names in dims.items()}
        by_name = {
            key: in_order_of(first.dims, names) if set(names) <= set(first.dims) else names
            for key, names in offered.items()
        }
        sizes = [
            size for wanted in inputs.values() for dim, size in wanted.variable.sizes.items() if dim != row
        ]
        lengths = distinct_lengths([row], sizes, {})

        def answer_for(arrangement: Arrangement) -> Arrays:
            answer = self._probe(inputs, arrangement, lengths)
            return answer if all(value.shape[:1] == (lengths[row],) for value in answer.values()) else {}

        choice = choose(Arrangement(offered), lined_up(by_name, first.dims), answer_for)
        if choice.warning:
            source.warn(f"{self.name}: {choice.warning}")
        probed = self._probe(inputs, choice.arrangement, {row: _PROBE_LENGTH})
        outputs = {name: Rows(value.dtype, value.shape[1:]) for name, value in probed.items()}
        outputs = outputs or {self.name: Rows()}
        drawn = next((name for name, value in probed.items() if value.ndim == 1), None)
        moved = any(wanted.select or wanted.variable.dims[0] != row for wanted in inputs.values())
        return Plan(
            {key: replace(wanted, order=choice.arrangement.orders[key]) for key, wanted in inputs.items()},
            (row,),
            outputs,
            context=_Context(choice.arrangement, outputs, {}),
            labels={"row": range(first.shape[0])},
            chart=Chart("row", drawn, row, drawn) if drawn else None,
            revision=2 if moved or choice.changes_answer else 1,
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        return self._answer(batch)


def _with_rows(variable: Variable, first: Variable) -> Variable:
    """Axis 0 holds the rows, unless the names of the dimensions say otherwise."""
    if first.dims[0] in variable.dims or variable.dims[0] in first.dims:
        return variable
    return variable.named(first.dims[0], *variable.dims[1:])


@dataclass(frozen=True)
class Tiling:
    """The arguments of `over_tiles`."""

    halo: int | Mapping[str, int]
    split: Sequence[str | int] | None
    boundary: Boundary


class OverTiles(FunctionWorkload):
    """Calls the function on one tile at a time."""

    tiling: ClassVar[Tiling]

    def __init_subclass__(cls, tiling: Tiling | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if tiling:
            cls.tiling = tiling

    def plan(self, source: Source) -> Plan:
        variables = self._variables(source)
        first = next(iter(variables.values()))
        split, halo = self._cut(first)
        inputs = {key: self._input(_aligned(given, first), first, halo) for key, given in variables.items()}
        inputs = self._matched(source, inputs, refused=split)
        orders = {key: wanted.order or () for key, wanted in inputs.items()}
        margins = {dim: 2 * width for dim, width in halo.items()}
        sizes = [
            size + margins.get(dim, 0)
            for wanted in inputs.values()
            for dim, size in wanted.variable.sizes.items()
            if dim not in split
        ]
        padded = distinct_lengths(split, sizes, margins)
        lengths = {dim: length - margins.get(dim, 0) for dim, length in padded.items()}

        def answer_for(arrangement: Arrangement) -> Arrays:
            answer = self._probe(inputs, arrangement, lengths)
            fits = all(_is_tile(value, first.sizes | lengths, split, margins) for value in answer.values())
            return answer if fits else {}

        choice = choose(Arrangement(orders), lined_up(orders, first.dims), answer_for)
        if choice.warning:
            source.warn(f"{self.name}: {choice.warning}")
        probed = self._probe(inputs, choice.arrangement, dict.fromkeys(split, _PROBE_LENGTH))
        probed = probed or {self.name: np.empty((0,) * len(first.dims), np.float32)}
        outputs = {name: self._output(name, value, first, split) for name, value in probed.items()}
        moved = any(wanted.select for wanted in inputs.values())
        return Plan(
            inputs,
            split,
            outputs,
            context=_Context(choice.arrangement, outputs, halo),
            coordinates=source.coordinates(first),
            revision=2 if moved or choice.changes_answer else 1,
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        halo, outputs = batch.context.halo, batch.context.outputs
        answer = self._answer(batch)
        lengths = {dim: side.stop - side.start for dim, side in batch.region.items()}
        for name in answer.keys() & outputs.keys():
            sizes, cuts = outputs[name].sizes | lengths, []
            for dim, size in zip(outputs[name].dims, answer[name].shape, strict=False):
                width = halo.get(dim, 0)
                holds_halo = width > 0 and size == sizes[dim] + 2 * width
                cuts.append(slice(width, -width) if holds_halo else slice(None))
            answer[name] = answer[name][(*cuts, ...)]
        return answer

    def _cut(self, first: Variable) -> tuple[Dims, dict[str, int]]:
        """The split dimensions, and the width of the halo by dimension."""
        usual = ("y", "x") if {"y", "x"} <= set(first.dims) else first.dims[-2:]
        chosen = {first.dim(axis) for axis in (usual if self.tiling.split is None else self.tiling.split)}
        split, halo = tuple(dim for dim in first.dims if dim in chosen), self.tiling.halo
        if isinstance(halo, int):
            return split, dict.fromkeys(split, halo)
        return split, {first.dim(dim): width for dim, width in halo.items()}

    def _input(self, variable: Variable, first: Variable, halo: Mapping[str, int]) -> Input:
        return Input(
            variable,
            np.promote_types(variable.decoded_dtype, np.float32),
            in_order_of(first.dims, variable.dims),
            halo={dim: (width, width) for dim, width in halo.items() if dim in variable.dims},
            boundary=self.tiling.boundary,
        )

    def _output(self, name: str, value: NDArray[Any], first: Variable, split: Dims) -> Tiles:
        if value.ndim == len(first.dims):
            return Tiles(first.dims, value.dtype, {d: n for d, n in first.sizes.items() if d not in split})
        if value.ndim != len(split):
            raise InputError(
                f"{self.name} returns {name!r} with {value.ndim} dimensions. Return an array with those of its first "
                f"input, {first.dims}, or with {split} alone."
            )
        return Tiles(split, value.dtype)


def _is_tile(value: NDArray[Any], sizes: Mapping[str, int], split: Dims, margins: Mapping[str, int]) -> bool:
    """Whether a result has the first input's dimensions or the split ones, with or without the halo."""
    dims = split if value.ndim == len(split) else tuple(sizes)
    return value.ndim == len(dims) and all(
        length - sizes[dim] in (0, margins.get(dim, 0)) for dim, length in zip(dims, value.shape, strict=True)
    )


def _aligned(variable: Variable, first: Variable) -> Variable:
    """An array without dimension names lines up with the first one's last axes, as in NumPy."""
    rank = len(variable.shape)
    unnamed = variable.dims == tuple(f"dim_{axis}" for axis in range(rank))
    if unnamed and rank > 0 and variable.shape == first.shape[-rank:]:
        return variable.named(*first.dims[-rank:])
    return variable
