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
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from headrace.kernels import CudaSource

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_users(module: str | None) -> bool:
    """Whether a module is neither Python's own, nor headrace's, nor installed."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if package == "headrace" or package in sys.builtin_module_names:
        return False
    if not file or package == "__main__":
        return True
    return not file.startswith(_STANDARD_LIBRARY) and not _is_installed(file)


@functools.cache
def _is_installed(file: str) -> bool:
    folder = Path(file).parents[Path(file).stem == "__init__"]
    return any(folder.glob("*.dist-info"))


def fingerprint(workload: type) -> list[str]:
    """The class's methods, and the user's functions, kernels and constants that those name."""
    return list(_Walk(workload).visit(workload))


class _Walk:
    def __init__(self, workload: type) -> None:
        self._seen: set[int] = set()
        self._package = workload.__module__.partition(".")[0]

    def _counts(self, module: str | None) -> bool:
        """The package of an installed workload counts too."""
        return is_users(module) or (module or "").partition(".")[0] == self._package != "headrace"

    def visit(self, thing: Any) -> Iterator[str]:
        if isinstance(thing, property):
            thing = thing.fget
        thing = inspect.getattr_static(thing, "__wrapped__", thing)  # Numba's and functools' decorators.
        thing = thing.__func__ if isinstance(thing, staticmethod | classmethod) else thing
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if isinstance(thing, CudaSource):
            with contextlib.suppress(OSError):
                yield thing.text()
        elif isinstance(thing, type):
            for cls in (cls for cls in thing.__mro__ if self._counts(cls.__module__)):
                for _, member in sorted(vars(cls).items()):
                    yield from self.visit(member)
        elif isinstance(thing, FunctionType) and self._counts(thing.__module__):
            yield from _function(thing, self.visit)


def _function(function: FunctionType, visit: Callable[[Any], Iterator[str]]) -> Iterator[str]:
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
        yield from visit(function.__globals__[name])
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            yield from visit(cell.cell_contents)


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
