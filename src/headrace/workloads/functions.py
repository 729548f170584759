"""Turning a plain function into a workload.

Each parameter without a default is an input: the store's array of that name, CF-decoded. `-p NAME=other`
points it at another array. Parameters with defaults, and keyword-only ones, are the workload's parameters;
one named `xp` gets `numpy` or `cupy` instead. The function returns an array, or a dict of arrays.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, create_model

from headrace.errors import InputError, WorkloadError
from headrace.outputs import Output, Rows, Tiles
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, Boundary, Chart, Input, Plan, Workload

Function = Callable[..., Any]
Decorator = Callable[[Function], type[Workload]]
_PROBE_LENGTH = 2


class _FunctionWorkload(Workload):
    __wrapped__: ClassVar[Function]
    input_names: ClassVar[tuple[str, ...]]
    takes_xp: ClassVar[bool]

    def _variables(self, source: Source) -> dict[str, Variable]:
        """A lone input that the store does not know by name is the store's only array."""
        lone = len(self.input_names) == 1 and self.input_names[0] not in self.model_fields_set
        named = {key: getattr(self, key) for key in self.input_names}
        return {
            key: source.variable(None if lone and name not in source else name) for key, name in named.items()
        }

    def _call(self, inputs: Mapping[str, Array], xp: Any) -> Mapping[str, Any]:
        arguments = {**dict(self), **inputs, **({"xp": xp} if self.takes_xp else {})}
        answer = type(self).__wrapped__(**arguments)
        return answer if isinstance(answer, Mapping) else {self.name: answer}

    def _answer(self, batch: Batch, outputs: Mapping[str, Rows | Tiles]) -> dict[str, Array]:
        answer = {name: batch.xp.asarray(value) for name, value in self._call(batch.inputs, batch.xp).items()}
        for name in answer.keys() & outputs.keys():
            if not np.can_cast(
                found := answer[name].dtype, probed := np.dtype(outputs[name].dtype), "same_kind"
            ):
                raise WorkloadError(
                    f"{self.name} returned {name!r} as {found}, but as {probed} for other values. "
                    "Give it one type, with .astype()."
                )
        return answer

    def _probe(self, shapes: Mapping[str, tuple[Sequence[int], Any]]) -> dict[str, NDArray[Any]]:
        """What the function makes of a few made-up values shows its outputs' names, types and ranks."""
        random = np.random.default_rng(0)
        inputs = {key: random.uniform(1, 2, shape).astype(dtype) for key, (shape, dtype) in shapes.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                return {name: np.asarray(value) for name, value in self._call(inputs, np).items()}
        except Exception:  # It may work on real values. If not, the run shows the error with its batch.
            return {}


class _OverRows(_FunctionWorkload):
    def plan(self, source: Source) -> Plan:
        variables = self._variables(source)
        first = next(iter(variables.values()))
        if not all(variable.dims for variable in variables.values()):
            raise InputError(
                f"{self.name} needs arrays with rows, but one of {list(variables)} is a single value."
            )
        inputs = {
            key: Input(v.named(first.dims[0], *v.dims[1:]), v.decoded_dtype) for key, v in variables.items()
        }
        probed = self._probe(
            {key: ((_PROBE_LENGTH, *v.shape[1:]), v.decoded_dtype) for key, v in variables.items()}
        )
        outputs = {name: Rows(value.dtype, value.shape[1:]) for name, value in probed.items()} or {
            self.name: Rows()
        }
        drawn = next((name for name, value in probed.items() if value.ndim == 1), None)
        chart = Chart("row", drawn, first.dims[0], drawn) if drawn else None
        return Plan(
            inputs,
            first.dims[:1],
            outputs,
            context=outputs,
            labels={"row": range(first.shape[0])},
            chart=chart,
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        return self._answer(batch, batch.context)


@dataclass(frozen=True)
class _Tiling:
    halo: int | Mapping[str, int]
    split: Sequence[str | int] | None
    boundary: Boundary


class _OverTiles(_FunctionWorkload):
    tiling: ClassVar[_Tiling]

    def plan(self, source: Source) -> Plan:
        variables = self._variables(source)
        first = next(iter(variables.values()))
        split, widths = self._cut(first)
        inputs, shapes = {}, {}
        for key, given in variables.items():
            variable = _aligned(given, first)
            order = [dim for dim in variable.dims if dim not in first.dims] + [
                d for d in first.dims if d in variable.dims
            ]
            halo = {dim: (width, width) for dim, width in widths.items() if dim in order}
            dtype = np.promote_types(variable.decoded_dtype, np.float32)
            inputs[key] = Input(variable, dtype, tuple(order), halo=halo, boundary=self.tiling.boundary)
            lengths = variable.sizes | dict.fromkeys(split, _PROBE_LENGTH)
            shapes[key] = [lengths[dim] + 2 * widths.get(dim, 0) for dim in order], dtype
        probed = self._probe(shapes) or {self.name: np.empty(shapes[self.input_names[0]][0], np.float32)}
        outputs = {name: self._output(name, value, first, split) for name, value in probed.items()}
        return Plan(inputs, split, outputs, context=(widths, outputs), coordinates=source.coordinates(first))

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        widths, outputs = batch.context
        answer = self._answer(batch, outputs)
        lengths = {dim: side.stop - side.start for dim, side in batch.region.items()}
        for name in answer.keys() & outputs.keys():
            sizes, value = outputs[name].sizes | lengths, answer[name]
            cuts = [
                slice(widths[dim], -widths[dim])
                if widths.get(dim) and size == sizes[dim] + 2 * widths[dim]
                else slice(None)
                for dim, size in zip(outputs[name].dims, value.shape, strict=False)
            ]
            answer[name] = value[(*cuts, ...)]
        return answer

    def _cut(self, first: Variable) -> tuple[tuple[str, ...], dict[str, int]]:
        usual = ("y", "x") if {"y", "x"} <= set(first.dims) else first.dims[-2:]
        chosen = {first.dim(axis) for axis in (usual if self.tiling.split is None else self.tiling.split)}
        split, halo = tuple(dim for dim in first.dims if dim in chosen), self.tiling.halo
        widths = (
            dict.fromkeys(split, halo)
            if isinstance(halo, int)
            else {first.dim(d): n for d, n in halo.items()}
        )
        return split, widths

    def _output(self, name: str, value: NDArray[Any], first: Variable, split: tuple[str, ...]) -> Output:
        if value.ndim == len(first.dims):
            return Tiles(first.dims, value.dtype, {d: n for d, n in first.sizes.items() if d not in split})
        if value.ndim != len(split):
            raise InputError(
                f"{self.name} returns {name!r} with {value.ndim} dimensions. Return an array with those of its first "
                f"input, {first.dims}, or with {split} alone."
            )
        return Tiles(split, value.dtype)


def _aligned(variable: Variable, first: Variable) -> Variable:
    """An array without dimension names lines up with the first one's last axes, as in NumPy."""
    rank = len(variable.shape)
    unnamed = variable.dims == tuple(f"dim_{axis}" for axis in range(rank))
    return (
        variable.named(*first.dims[-rank:]) if unnamed and variable.shape == first.shape[-rank:] else variable
    )


def over_rows(function: Function) -> type[Workload]:
    """A workload from a function that maps any number of rows (axis 0) to as many results: a table."""
    return _workload(function, _OverRows)


@overload
def over_tiles(function: Function, /) -> type[Workload]: ...
@overload
def over_tiles(
    *, halo: int | Mapping[str, int] = 0, split: Sequence[str | int] | None = None, boundary: Boundary = "nan"
) -> Decorator: ...
def over_tiles(
    function: Function | None = None,
    /,
    *,
    halo: int | Mapping[str, int] = 0,
    split: Sequence[str | int] | None = None,
    boundary: Boundary = "nan",
) -> type[Workload] | Decorator:
    """A workload from a function that maps a tile of floats to a tile: arrays with the input's coordinates.

    Tiles are cut along `split`, by default y and x or else the last two dimensions, and hold all of the others.
    They come with `halo` extra positions on each side, which the result may keep or leave out.
    """
    if boundary == "valid" or min([halo] if isinstance(halo, int) else halo.values(), default=0) < 0:
        raise InputError(
            "over_tiles keeps the array's shape: give a halo from 0, and a boundary other than 'valid'."
        )

    def decorate(function: Function) -> type[Workload]:
        return _workload(function, _OverTiles, tiling=_Tiling(halo, split, boundary))

    return decorate(function) if function else decorate


def _workload(function: Function, base: type[_FunctionWorkload], **more: Any) -> type[Workload]:
    parameters = dict(inspect.signature(function, eval_str=True).parameters)
    takes_xp = parameters.pop("xp", None) is not None
    inputs = [
        key for key, own in parameters.items() if own.default is own.empty and own.kind != own.KEYWORD_ONLY
    ]
    name = function.__name__.strip("<>")
    if not inputs or any(
        own.kind not in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY) for own in parameters.values()
    ):
        raise InputError(
            f"{name} must take at least one array, and name each parameter: no *args, **kwargs or /."
        )
    if taken := [
        key for key in parameters if hasattr(base, key) or key in base.__class_vars__ or key[0] == "_"
    ]:
        raise InputError(f"{name} cannot have a parameter named {taken[0]!r}. Give it another name.")
    fields: dict[str, Any] = {
        key: (str, Field(key, description="The array to read."))
        if key in inputs
        else (
            Any if own.annotation is own.empty else own.annotation,
            ... if own.default is own.empty else own.default,
        )
        for key, own in parameters.items()
    }
    workload = create_model(
        name, __base__=base, __module__=function.__module__, __doc__=function.__doc__, **fields
    )
    own = {
        "name": name,
        "input_names": tuple(inputs),
        "takes_xp": takes_xp,
        "__wrapped__": staticmethod(function),
    }
    for key, value in (own | more | {"__qualname__": function.__qualname__}).items():
        setattr(workload, key, value)
    return workload
