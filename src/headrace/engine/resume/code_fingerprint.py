"""A fingerprint of a user's workload, so that an edited one is not taken for the same job.

It covers the class's methods, the user's functions and classes that they reach, and the values that all of those
read from modules, classes, closures and defaults. It is taken from the loaded objects, because a class in a
notebook has no source file. Comments and line numbers do not count.
"""

import contextlib
import functools
import hashlib
import inspect
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

from headrace.engine.resume import bytecode
from headrace.engine.resume.digests import digest
from headrace.kernels import CudaSource

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PLAIN_PACKAGES = frozenset(
    {
        *("argparse", "array", "builtins", "collections", "datetime", "decimal", "fractions", "functools"),
        *("headrace", "numpy", "operator", "pandas", "pathlib", "re", "scipy", "sklearn", "types"),
    }
)
"""Their objects pickle as the same plain values in every process. Other libraries' may hold handles or tokens."""
_HOOKS = ("plan", "compute", "kernel", "finish", "__call__", "__getitem__")
_PYDANTIC_MEMBERS = ("model_config", "model_fields", "model_computed_fields", "model_post_init", "_abc_impl")


def is_users(module: str | None) -> bool:
    """Whether a module is neither Python's own, nor headrace's, nor installed."""
    package = _package(module)
    file = getattr(sys.modules.get(package), "__file__", None)
    if package == "headrace" or package in sys.builtin_module_names:
        return False
    if not file or package == "__main__":
        return True
    return not file.startswith(_STANDARD_LIBRARY) and not _is_installed(file)


def is_built_in(workload: type) -> bool:
    return _package(workload.__module__) == "headrace"


def counts_for(workload: type, module: str | None) -> bool:
    """Whether a module's code is part of the workload: the user's own, or of an installed workload's package."""
    return is_users(module) or _package(module) == _package(workload.__module__) != "headrace"


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@functools.cache
def _is_installed(file: str) -> bool:
    folder = Path(file).parents[Path(file).stem == "__init__"]
    return any(folder.glob("*.dist-info"))


@dataclass(frozen=True)
class Fingerprint:
    code: str
    """A digest of the bytecode, which only the same version of Python can compare."""
    values: dict[str, str]
    """Digests of the data that the code reads, by the name under which it does."""


class Fingerprinter:
    """Walks from a workload class to all that it reaches. Each instance serves one call."""

    def __init__(self, workload: type) -> None:
        self._workload = workload
        self._code: list[str] = []
        self._unread: deque[tuple[str, Any]] = deque()
        self._names = set(_HOOKS)
        """Every name that the code uses."""
        self._writers: list[tuple[str | None, frozenset[str]]] = []
        """For each function: its name if it is a method, and the names that it writes to."""
        self._visited: dict[int, Any] = {}
        """Functions and classes. Holding them keeps their ids from being used again."""
        self._enclosing: list[int] = []

    def of_workload(self, workload: BaseModel) -> Fingerprint:
        self._visit_class(self._workload)
        for name, value in workload:
            if not _is_json(value):  # Such as a function or a large array, which the parameters only name.
                self._note(name, value)
        values = self._read_values()
        return Fingerprint(digest(self._code), values)

    def of_value(self, value: Any) -> str:
        return digest([self._describe(value), self._read_values()])

    def _note(self, name: str, value: Any) -> None:
        if isinstance(_unwrapped(value), FunctionType | type | ModuleType):
            self._code.append(f"{name} is {self._describe(value)}")
        else:
            self._unread.append((name, value))

    def _read_values(self) -> dict[str, str]:
        """Data is read after the code, which shows what is merely a counter or a cache."""
        descriptions = defaultdict(list)
        while self._unread:
            name, value = self._unread.popleft()
            if not self._is_state(name):
                descriptions[name].append(self._describe(value))
        return {name: digest(found) for name, found in descriptions.items()}

    def _is_state(self, name: str) -> bool:
        """Whether running the workload may write to it. A method that nothing calls, such as `fit`, does not."""
        return any(
            name in written and (method is None or method in self._names) for method, written in self._writers
        )

    def _is_new(self, thing: Any) -> bool:
        if id(thing) in self._visited or not counts_for(self._workload, thing.__module__):
            return False
        self._visited[id(thing)] = thing
        return True

    def _visit_class(self, cls: type) -> None:
        for base in filter(self._is_new, cls.__mro__):
            for name, member in sorted(vars(base).items()):
                is_special = name.startswith("__") or name in _PYDANTIC_MEMBERS
                if not is_special or isinstance(_unwrapped(member), FunctionType):
                    self._note(name, member)
            for name, private in vars(base).get("__private_attributes__", {}).items():
                self._note(name, private.default_factory or private.default)

    def _visit_function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        codes = list(bytecode.nested(function.__code__))
        self._code += map(bytecode.text, codes)
        names = sorted({name for code in codes for name in code.co_names})
        self._names.update(set(names) - {"__init__"})
        owner = function.__qualname__.rpartition(".")[0]
        method = function.__name__ if owner and not owner.endswith("<locals>") else None
        self._writers += [(method, bytecode.written_names(code)) for code in codes]
        assignments = bytecode.assignments(function.__code__.co_filename)
        for name, value in _reads(function, names):
            if name in assignments:  # It tells apart objects that cannot be looked into, such as open files.
                self._code.append(f"{name} = {assignments[name]}")
            self._note(name, value)
            if isinstance(value, ModuleType):
                self._visit_module(value, names, set())

    def _visit_module(self, module: ModuleType, names: list[str], passed: set[str]) -> None:
        """Whatever a function with these names can reach as `module.name`."""
        if module.__name__ in passed or not counts_for(self._workload, module.__name__):
            return
        passed.add(module.__name__)
        for name in (name for name in names if name in vars(module)):
            member = vars(module)[name]
            self._note(name, member)
            if isinstance(member, ModuleType):
                self._visit_module(member, names, passed)

    def _describe(self, value: Any) -> str:
        """Text that is equal for equal values, in any process."""
        if value is None or isinstance(value, bool | int | float | complex | str | range):
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) in self._enclosing:
            return "itself"
        self._enclosing.append(id(value))
        try:
            return self._describe_object(_unwrapped(value))
        except Exception:  # Objects fail in all ways when they are looked into; a lock refuses to be pickled.
            return self._describe_opaque(value)
        finally:
            self._enclosing.pop()

    def _describe_object(self, value: Any) -> str:
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        if isinstance(value, FunctionType | type | np.ufunc):
            return str(value.__name__)
        if isinstance(value, ModuleType):
            return "a module" if counts_for(self._workload, value.__name__) else value.__name__
        if isinstance(value, np.ndarray | np.generic):
            return self._describe_array(value)
        if isinstance(value, Mapping) and _package(type(value).__module__) in ("builtins", "collections"):
            items = [f"{self._describe(key)}: {self._describe(item)}" for key, item in value.items()]
            return digest(sorted(items))
        if isinstance(value, set | frozenset):
            return digest(sorted(map(self._describe, value)))
        if isinstance(value, list | tuple):
            return digest([self._describe(item) for item in value])
        contents = self._contents(value)
        if contents is None:
            return self._describe_opaque(value) + "None"
        return type(value).__name__ + self._describe(contents)

    def _describe_opaque(self, value: Any) -> str:
        return type(value).__name__

    def _describe_array(self, array: Any) -> str:
        if isinstance(array, np.memmap) and array.filename:
            status = Path(array.filename).stat()
            return repr((str(array.filename), array.shape, status.st_size, status.st_mtime_ns))
        if array.dtype.names:  # The bytes between fields hold anything.
            return self._describe([array[name] for name in array.dtype.names])
        if array.dtype.hasobject or np.ma.isMaskedArray(array):
            return self._describe(array.tolist())
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return f"{array.dtype.str}{array.shape}{hashlib.sha256(flat.data).hexdigest()}"

    def _contents(self, value: Any) -> Any:
        """What an object holds, or None if that cannot be told."""
        module = type(value).__module__
        if isinstance(value, CudaSource):
            return value.text()
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, BaseModel):
            return [type(value), dict(value)]
        if _package(module) == "cupy" and hasattr(value, "__cuda_array_interface__"):
            return value.get()
        if _package(module) == "torch" and hasattr(value, "detach"):
            return value.detach().cpu().double().numpy()
        if hasattr(value, "state_dict") and hasattr(value, "forward"):  # A PyTorch model.
            return [type(value), value.state_dict()]
        if counts_for(self._workload, module) and hasattr(value, "__dict__"):
            for name, member in vars(value).items():
                self._note(name, member)
            return type(value)
        is_plain = _package(module) in _PLAIN_PACKAGES and not module.startswith("numpy.random")
        if is_plain or counts_for(self._workload, module):
            parts = value.__reduce_ex__(4)
            return [list(part) if isinstance(part, Iterator) else part for part in parts]
        return None


class ValueDigests:
    """Digests of the values in one workload's plan. An array that several of them hold is hashed once."""

    def __init__(self, workload: type) -> None:
        self._workload = workload
        self.arrays: dict[int, tuple[Any, str]] = {}
        """By their ids. Holding the arrays keeps those from being used again."""
        self.opaque = ""
        """The type of an object that could not be looked into, if there was one."""

    def of(self, value: Any) -> str:
        return _PlanFingerprinter(self._workload, self).of_value(value)


class _PlanFingerprinter(Fingerprinter):
    def __init__(self, workload: type, shared: ValueDigests) -> None:
        super().__init__(workload)
        self._shared = shared

    def _is_state(self, name: str) -> bool:
        """Nothing has been computed yet, so whatever an object holds, planning has put there."""
        return False

    def _describe_array(self, array: Any) -> str:
        if id(array) not in self._shared.arrays:
            self._shared.arrays[id(array)] = array, super()._describe_array(array)
        return self._shared.arrays[id(array)][1]

    def _describe_opaque(self, value: Any) -> str:
        self._shared.opaque = type(value).__name__
        return self._shared.opaque


def _reads(function: FunctionType, names: list[str]) -> Iterator[tuple[str, Any]]:
    """The globals, closure cells and defaults of a function."""
    for name in names:
        if name in function.__globals__ and not name.startswith("__"):
            yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            yield name, cell.cell_contents
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        if parameter.default is not parameter.empty:
            yield name, parameter.default


def _unwrapped(thing: Any) -> Any:
    """The function inside a property, a static method, or a library's decorator such as Numba's."""
    if isinstance(thing, property):
        return thing.fget
    if isinstance(thing, functools.cached_property):
        return thing.func
    if isinstance(thing, staticmethod | classmethod):
        return _unwrapped(thing.__func__)
    is_users_wrapper = isinstance(thing, FunctionType) and is_users(thing.__globals__.get("__name__"))
    if isinstance(thing, type) or is_users_wrapper:
        return thing
    inner = inspect.getattr_static(thing, "__wrapped__", None)
    return _unwrapped(inner) if callable(inner) else thing


def _is_json(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float | Path)
