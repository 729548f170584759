"""Every operation that a formula can hold, on float64 arrays. calc.cu has each under the same name.

A truth is 1 or 0. NaN in an operand gives NaN, except in `isnan`, `isfinite` and the branch that `where` leaves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_EXACT_INTEGERS = 2.0**53


class Operation(NamedTuple):
    operands: int
    on_host: Callable[..., Any]
    in_cuda: str
    """The name of the function in calc.cu, or in CUDA itself."""


def _passing_nan(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, function(a, b))


def _divide(a: Any, b: Any) -> Any:
    return np.divide(a, np.where(b == 0, np.nan, b))


def _power(a: Any, b: Any) -> Any:
    return np.where((a == 0) & (b < 0), np.nan, np.power(a, b))


def _is_whole(a: Any) -> Any:
    return (np.abs(a) < _EXACT_INTEGERS) & (a == np.trunc(a))


def _on_bits(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def on_bits(a: Any, b: Any) -> Any:
        are_whole = _is_whole(a) & _is_whole(b)
        integers = (np.where(are_whole, each, 0).astype(np.int64) for each in (a, b))
        return np.where(are_whole, function(*integers), np.nan)

    return on_bits


def _shift_left(a: Any, b: Any) -> Any:
    return np.where((b >= 0) & (b < 64), np.ldexp(a.astype(np.float64), b.clip(0, 63)), np.nan)


def _shift_right(a: Any, b: Any) -> Any:
    return np.where((b >= 0) & (b < 64), a >> b.clip(0, 63), np.nan)


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(np.isnan(condition), np.nan, np.where(condition != 0, a, b))


_OWN: dict[str, tuple[int, Callable[..., Any]]] = {
    "add": (2, np.add),
    "subtract": (2, np.subtract),
    "multiply": (2, np.multiply),
    "divide": (2, _divide),
    "floor_divide": (2, lambda a, b: np.floor_divide(a, np.where(b == 0, np.nan, b))),
    "remainder": (2, np.remainder),
    "power": (2, _passing_nan(_power)),
    "negative": (1, np.negative),
    "less": (2, _passing_nan(np.less)),
    "less_equal": (2, _passing_nan(np.less_equal)),
    "greater": (2, _passing_nan(np.greater)),
    "greater_equal": (2, _passing_nan(np.greater_equal)),
    "equal": (2, _passing_nan(np.equal)),
    "not_equal": (2, _passing_nan(np.not_equal)),
    "logical_and": (2, _passing_nan(np.logical_and)),
    "logical_or": (2, _passing_nan(np.logical_or)),
    "logical_not": (1, lambda a: np.where(np.isnan(a), np.nan, a == 0)),
    "bitwise_and": (2, _on_bits(np.bitwise_and)),
    "bitwise_or": (2, _on_bits(np.bitwise_or)),
    "bitwise_xor": (2, _on_bits(np.bitwise_xor)),
    "invert": (1, lambda a: np.where(_is_whole(a), -1 - a, np.nan)),
    "left_shift": (2, _on_bits(_shift_left)),
    "right_shift": (2, _on_bits(_shift_right)),
    "where": (3, _where),
    "minimum": (2, np.minimum),
    "maximum": (2, np.maximum),
    "clip": (3, lambda a, low, high: np.minimum(np.maximum(a, low), high)),
    "hypot": (2, _passing_nan(np.hypot)),
    "sign": (1, np.sign),
    "deg2rad": (1, np.deg2rad),
    "rad2deg": (1, np.rad2deg),
    "isnan": (1, lambda a: np.where(np.isnan(a), 1.0, 0.0)),
    "isfinite": (1, lambda a: np.where(np.isfinite(a), 1.0, 0.0)),
}
_AS_IN_CUDA = "sqrt cbrt exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc"

OPERATIONS = {
    **{name: Operation(count, function, f"formula::{name}_of") for name, (count, function) in _OWN.items()},
    **{name: Operation(1, getattr(np, name), name) for name in _AS_IN_CUDA.split()},
    **{f"arc{name}": Operation(1, getattr(np, f"arc{name}"), f"a{name}") for name in ("sin", "cos", "tan")},
    "arctan2": Operation(2, np.arctan2, "atan2"),
    "abs": Operation(1, np.abs, "fabs"),
    "round": Operation(1, np.rint, "rint"),
}

FUNCTIONS = {
    **{name: name for name in _AS_IN_CUDA.split()},
    **{name: name for name in ("where", "minimum", "maximum", "clip", "hypot", "sign", "deg2rad", "rad2deg")},
    **{name: name for name in ("isnan", "isfinite", "abs", "round", "power")},
    **{f"{start}{name}": f"arc{name}" for start in ("a", "arc") for name in ("sin", "cos", "tan", "tan2")},
    "min": "minimum",
    "max": "maximum",
    "pow": "power",
}
"""The operation for each name that a formula may call."""
