"""Parameters that change a workload's speed, but not its answer."""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

import numpy as np
from pydantic import BaseModel, Field

from headrace.errors import InputError

Value = TypeVar("Value", bool, int, float, str)


def Tunable(default: Value, candidates: Iterable[Value]) -> Value:
    """Declare a parameter that changes a workload's speed, but not its answer.

    It is no part of the job's identity, so a run may resume under another value.

    Args:
        default: Its value where none is given.
        candidates: The numbers or words that are worth trying. The default is always among them.

    Returns:
        A pydantic field, to stand as the default of a workload's field or of a function's parameter.

    Raises:
        InputError: A value is neither a number nor text.

    Example:
        >>> class Score(Workload):
        ...     block: int = Tunable(256, [64, 256, 1024])
        >>> tunables(Score)
        {'block': (64, 256, 1024)}
    """
    is_list = isinstance(candidates, Iterable) and not isinstance(candidates, str)
    given = [default, *candidates] if is_list else []
    plain: list[Any] = [value.item() if isinstance(value, np.generic) else value for value in given]
    if not plain or not all(isinstance(value, int | float | str) for value in plain):
        raise InputError(
            f"Tunable({default!r}, {candidates!r}) needs a default and a list of numbers or words, "
            "as in Tunable(256, [64, 256, 1024])."
        )
    values = list(dict.fromkeys(plain[1:] + plain[:1]))
    return cast(Value, Field(plain[0], json_schema_extra={"candidates": values}))


def tunables(workload: BaseModel | type[BaseModel]) -> dict[str, tuple[Any, ...]]:
    """The candidates of each of a workload's `Tunable` parameters."""
    cls = workload if isinstance(workload, type) else type(workload)
    extras: dict[str, Any] = {name: field.json_schema_extra for name, field in cls.model_fields.items()}
    return {
        name: tuple(extra["candidates"])
        for name, extra in extras.items()
        if isinstance(extra, dict) and "candidates" in extra
    }
