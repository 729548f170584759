"""What compiled code may call, noted without importing Numba. `compiling` makes it known to Numba."""

from collections.abc import Callable
from typing import Any

inner_functions: list[tuple[Callable[..., Any], bool]] = []
"""Each with whether it is to be inlined."""
c_addresses: dict[str, int] = {}
"""The C functions that the process's own symbols lack, by name."""


class CFunction:
    """A C function that takes so many 64-bit integers. `result` names one of Numba's types, such as `int32`.

    It is bound by name when the code is loaded: to `address`, or else to the process's symbol of that name.
    """

    def __init__(self, name: str, result: str, argument_count: int, address: int | None = None) -> None:
        self.name, self.result, self.argument_count = name, result, argument_count
        if address:
            c_addresses[name] = address

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"only compiled code can call {self.name}")


class Intrinsic:
    """A function in LLVM's own terms. `define` is what `numba.extending.intrinsic` takes."""

    def __init__(self, define: Callable[..., Any]) -> None:
        self.define = define

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"only compiled code can call {self.define.__name__}")
