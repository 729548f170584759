"""The loops that run on the host without the GIL.

Numba compiles them, but importing it and opening its cache takes longer than most jobs. So the machine code is
kept (`cache`), and later processes call it without Numba (`calling`). The decorators here only take note.

Compiled code allocates nothing, and can raise only `CompiledCodeError`.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from headrace.jit import background, cache
from headrace.jit.calling import Signature, flatten, load
from headrace.jit.declared import CFunction, Intrinsic, inner_functions

__all__ = ["CFunction", "Intrinsic", "entry", "inlined", "inner"]

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def inner(function: Function) -> Function:
    """A function that compiled code calls."""
    inner_functions.append((function, False))
    return function


def inlined(function: Function) -> Function:
    """A small function that compiled code calls in its innermost loops."""
    inner_functions.append((function, True))
    return function


class entry(Generic[Arguments, Result]):
    """A function that Python calls. It is compiled for each combination of argument types, at its first call.

    It takes arrays, numbers and tuples of those. It gives None, a number or a tuple of numbers.
    """

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, function)
        self.in_python = function
        self._loaded: dict[Signature, Callable[[list[Any]], Any]] = {}
        self._compiling: dict[Signature, background.Compilation] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        signature, words = flatten(arguments)
        if signature not in self._loaded:
            with self._lock:
                self._load(signature)
        result: Result = self._loaded[signature](words)
        return result

    def is_ready(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> bool:
        """Whether a call with such arguments would wait for no compiler. If it would, another process compiles."""
        signature, _ = flatten(arguments)
        if signature in self._loaded:
            return True
        with self._lock:
            if signature in self._compiling:
                code = self._compiling[signature].code
            else:
                code = cache.find(self.in_python, signature)
                if code is None:
                    self._compiling[signature] = background.Compilation(self.in_python, signature)
            if code and signature not in self._loaded:
                self._loaded[signature] = load(code, signature)
        return code is not None

    def _load(self, signature: Signature) -> None:
        if signature in self._loaded:
            return
        code = self._compiling[signature].wait() if signature in self._compiling else None
        code = code or cache.find(self.in_python, signature)
        if code is None:
            from headrace.jit.compiling import compile_and_keep

            code = compile_and_keep(self.in_python, signature)
        self._loaded[signature] = load(code, signature)
