"""Turning a plain function into a workload.

Each parameter without a default is an input: the store's array of that name, CF-decoded. `-p NAME=other`
points it at another array. Parameters with defaults, and keyword-only ones, are the workload's parameters;
one named `xp` gets `numpy` or `cupy` instead, and with a `setup`, one named `state` gets its result. The
function returns an array, or a dict of arrays.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from headrace.errors import InputError
from headrace.workload import Boundary, Tolerance, Workload
from headrace.workloads.function_plans import (
    Function,
    FunctionWorkload,
    Loader,
    OverRows,
    OverTiles,
    Tiling,
    WithSetup,
    Wrapped,
)

Decorator = Callable[[Function], type[Workload]]
Parameters = dict[str, inspect.Parameter]
_NAMED_KINDS = {inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}


@overload
def over_rows(
    function: Function, *, setup: Function | None = None, tolerance: Tolerance | None = None
) -> type[Workload]: ...
@overload
def over_rows(*, setup: Function | None = None, tolerance: Tolerance | None = None) -> Decorator: ...
def over_rows(
    function: Function | None = None, *, setup: Function | None = None, tolerance: Tolerance | None = None
) -> type[Workload] | Decorator:
    """Make a workload of a function that maps any number of rows to as many results, which become a table.

    Args:
        function: Its first input's axis 0 holds the rows. Other inputs are lined up with it by dimension name.
        setup: Loads a model, once for each process and device. It gets the `Device`, and any further parameters of
            its own become the workload's. The function gets the result as `state`.
        tolerance: How far a GPU's result may lie from the CPU's.

    Returns:
        A workload class that is named after the function; without a function, a decorator that makes one.

    Raises:
        InputError: The function takes no array, or has a parameter that cannot be a field of a workload.

    Example:
        >>> @over_rows
        ... def height(positions):
        ...     return positions[:, :, 2].max(axis=1)
    """

    def decorate(function: Function) -> type[Workload]:
        return _workload(function, OverRows, setup, tolerance)

    return decorate if function is None else decorate(function)


@overload
def over_tiles(
    function: Function,
    /,
    *,
    halo: int | Mapping[str, int] = 0,
    split: Sequence[str | int] | None = None,
    boundary: Boundary = "nan",
    setup: Function | None = None,
    tolerance: Tolerance | None = None,
) -> type[Workload]: ...
@overload
def over_tiles(
    *,
    halo: int | Mapping[str, int] = 0,
    split: Sequence[str | int] | None = None,
    boundary: Boundary = "nan",
    setup: Function | None = None,
    tolerance: Tolerance | None = None,
) -> Decorator: ...
def over_tiles(
    function: Function | None = None,
    /,
    *,
    halo: int | Mapping[str, int] = 0,
    split: Sequence[str | int] | None = None,
    boundary: Boundary = "nan",
    setup: Function | None = None,
    tolerance: Tolerance | None = None,
) -> type[Workload] | Decorator:
    """Make a workload of a function that maps a tile of floats to a tile, with the first input's coordinates.

    Args:
        function: Its other inputs are lined up with the first by dimension name.
        halo: Extra positions on each side of a tile, which the result may keep or leave out: one number for the
            split dimensions, or a number by dimension.
        split: The dimensions along which tiles are cut; by default y and x, or else the last two. A tile holds
            all of the others.
        boundary: What the halo holds beyond the array's edge.
        setup: Loads a model, once for each process and device. It gets the `Device`, and any further parameters of
            its own become the workload's. The function gets the result as `state`.
        tolerance: How far a GPU's result may lie from the CPU's.

    Returns:
        A workload class that is named after the function; without a function, a decorator that makes one.

    Raises:
        InputError: The halo is negative, the boundary is `valid`, or the function's parameters cannot be used.

    Example:
        >>> @over_tiles
        ... def weighted(tas, lat, xp):
        ...     return tas * xp.cos(xp.deg2rad(lat))
    """
    widths = [halo] if isinstance(halo, int) else halo.values()
    if boundary == "valid" or min(widths, default=0) < 0:
        raise InputError(
            "over_tiles keeps the array's shape: give a halo from 0, and a boundary other than 'valid'."
        )

    def decorate(function: Function) -> type[Workload]:
        return _workload(function, OverTiles, setup, tolerance, tiling=Tiling(halo, split, boundary))

    return decorate(function) if function else decorate


def _workload(
    function: Function,
    base: type[FunctionWorkload],
    setup: Function | None,
    tolerance: Tolerance | None,
    **class_keywords: Any,
) -> type[Workload]:
    function, parameters, bound = _opened(function)
    takes_xp = parameters.pop("xp", None) is not None
    name, bases = function.__name__.strip("<>"), [base]
    if setup is not None:
        if parameters.pop("state", None) is None:
            raise InputError(
                f"{name} has a setup, so it needs a parameter named state, which gets its result."
            )
        class_keywords["loader"], parameters = _loader(setup, parameters)
        bases.insert(0, WithSetup)  # type: ignore[type-abstract]
    for each in bases:
        _check_parameters(name, parameters, each)
    fields: dict[str, Any] = {key: _field(parameter) for key, parameter in parameters.items()}
    input_names = tuple(key for key, parameter in parameters.items() if _is_input(parameter))
    return create_model(
        name,
        __base__=tuple(bases),
        __module__=function.__module__,
        __doc__=function.__doc__,
        __cls_kwargs__={
            "wraps": Wrapped(function, name, input_names, takes_xp, bound, tolerance),
            **class_keywords,
        },
        **fields,
    )


def _opened(function: Function) -> tuple[Function, Parameters, dict[str, Any]]:
    """The function inside any `functools.partial`, its parameters, and bound arguments that cannot be parameters.

    A number, text or path that is bound becomes its parameter's default.
    """
    given: dict[str, Any] = {}
    positional: tuple[Any, ...] = ()
    while isinstance(function, functools.partial):
        positional, given = function.args + positional, function.keywords | given
        function = function.func
    if not callable(function) or not hasattr(function, "__qualname__"):
        raise InputError(f"{function!r:.100} is not a function. Write one with def, and call this from it.")
    signature = inspect.signature(function, eval_str=True)
    try:
        given = signature.bind_partial(*positional, **given).arguments
    except TypeError as error:
        raise InputError(
            f"functools.partial cannot give {function.__name__} those arguments: {error}."
        ) from None
    parameters, bound = dict(signature.parameters), {}
    for key, value in given.items():
        if parameters[key].kind not in _NAMED_KINDS:
            continue  # Such a function is refused.
        if value is None or isinstance(value, str | int | float | Path | FieldInfo):
            parameters[key] = parameters[key].replace(default=value)
        else:
            bound[key] = value
            del parameters[key]
    return function, parameters, bound


def _loader(setup: Function, of_function: Parameters) -> tuple[Loader, Parameters]:
    """The loader, and the workload's parameters: the function's, and those of `setup` after the device."""
    function, parameters, bound = _opened(setup)
    first = next(iter(inspect.signature(function).parameters), None)
    if first not in parameters or parameters[first].kind == inspect.Parameter.KEYWORD_ONLY:
        raise InputError(f"The setup {function.__name__} must take the device as its first argument.")
    del parameters[first]
    exclusive = {
        key: each.replace(kind=each.KEYWORD_ONLY) if each.kind in _NAMED_KINDS else each
        for key, each in parameters.items()
        if key not in of_function
    }
    return Loader(function, tuple(parameters), tuple(exclusive), bound), of_function | exclusive


def _is_input(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind != parameter.KEYWORD_ONLY


def _check_parameters(
    name: str, parameters: Mapping[str, inspect.Parameter], base: type[FunctionWorkload]
) -> None:
    kinds = {parameter.kind for parameter in parameters.values()}
    if not kinds <= _NAMED_KINDS or not any(map(_is_input, parameters.values())):
        raise InputError(
            f"{name} must take at least one array, and name each parameter: no *args, **kwargs or /."
        )
    for key in parameters:
        if hasattr(base, key) or key in base.__class_vars__ or key.startswith("_"):
            raise InputError(f"{name} cannot have a parameter named {key!r}. Give it another name.")


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """The type and the default of the workload's field."""
    if _is_input(parameter):
        return str, Field(parameter.name, description="The array to read.")
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    return annotation, ... if parameter.default is parameter.empty else parameter.default
