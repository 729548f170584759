"""A fingerprint of a user's workload class, so that an edited one is not taken for the same job.

It is read from the loaded code, because a class in a notebook has no source file. Comments and line numbers
do not count.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from headrace.kernels import CudaSource

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")),
)


def is_users(module: str) -> bool:
    """Whether a module is neither built in nor installed."""
    if module in sys.builtin_module_names or module.partition(".")[0] == "headrace":
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not file.startswith(_LIBRARIES) and "site-packages" not in file


def fingerprint(workload: type) -> list[str]:
    """The class's methods, and the user's functions, kernels and literal constants that those name."""
    return list(_walk(workload, set()))


def _walk(thing: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(thing, property):
        thing = thing.fget
    thing = inspect.getattr_static(thing, "__wrapped__", thing)  # Numba's and functools' decorators.
    thing = thing.__func__ if isinstance(thing, staticmethod | classmethod) else thing
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, CudaSource):
        with contextlib.suppress(OSError):
            yield thing.text()
    elif isinstance(thing, type):
        for cls in (cls for cls in thing.__mro__ if is_users(cls.__module__)):
            for _, member in sorted(vars(cls).items()):
                yield from _walk(member, seen)
    elif isinstance(thing, FunctionType) and is_users(thing.__module__):
        yield from _function(thing, seen)


def _function(function: FunctionType, seen: set[int]) -> Iterator[str]:
    codes = list(_nested(function.__code__))
    for code in codes:
        constants = [_constant(value) for value in code.co_consts if not isinstance(value, CodeType)]
        yield repr((code.co_code, code.co_names, constants))
    yield repr([value for value in function.__defaults__ or () if isinstance(value, int | float | str)])
    names = sorted({name for code in codes for name in code.co_names} & function.__globals__.keys())
    literals = _literals(function.__code__.co_filename) if names else {}
    for name in names:
        if name in literals:
            yield f"{name} = {literals[name]}"
        yield from _walk(function.__globals__[name], seen)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            yield from _walk(cell.cell_contents, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _nested(value)


def _constant(value: Any) -> str:
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _literals(file: str) -> dict[str, str]:
    """Each `NAME = ...` at the top of a file or cell, as written: its value may be a counter or a cache."""
    linecache.checkcache(file)
    return _assignments("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=8)
def _assignments(text: str) -> dict[str, str]:
    try:
        statements = ast.parse(text).body
    except SyntaxError:
        return {}
    return {
        target.id: ast.unparse(node.value)
        for node in statements
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if isinstance(target, ast.Name)
    }
