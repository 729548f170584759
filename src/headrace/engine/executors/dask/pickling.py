"""Packing a step for workers, which may be unable to import the workload."""

import contextlib
import functools
import io
import linecache
import marshal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from headrace.engine.planning.passes import Pass
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.engine.resume.code_fingerprint import is_users
from headrace.errors import InputError, blame
from headrace.settings import Settings
from headrace.workload import Workload

_CACHED_FUNCTION = type(functools.cache(int))
_PER_PROCESS: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
"""These guard or hold one process's state, so each worker gets new ones."""


class PickledStep(NamedTuple):
    folders: list[str]
    """Where the user's own modules lie, so that a worker finds their neighbours."""
    work: bytes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the name and the text of each function's file or cell, so that an error can show the user's line."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):
            lines = linecache.getlines(thing.co_filename)  # One list for each file, so it is pickled once.
            return _code_with_text, (marshal.dumps(thing), lines, sys.version_info[:2])
        if isinstance(thing, _CACHED_FUNCTION) and is_users(thing.__module__):
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        for kind, make in _PER_PROCESS.items():
            if type(thing) is kind:
                return make, ()
        return super().reducer_override(thing)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    """Each worker fills a cache of its own."""
    cached: Callable[..., Any] = functools.lru_cache(**parameters)(function)
    return cached


def _code_with_text(marshalled: bytes, lines: list[str], python: tuple[int, int]) -> CodeType:
    if python != sys.version_info[:2]:
        raise ValueError(
            f"It was compiled by Python {python[0]}.{python[1]}, and this is {sys.version.split()[0]}"
        )
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code


def _pickled(work: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(work)
    return buffer.getvalue()


def pack(step: Step, schedule: Schedule, settings: Settings) -> PickledStep:
    """A user's module travels whole if it can, so that a long-lived worker never runs an old copy of it."""
    # Labels and coordinates can be as long as the store, and only gathering needs them.
    members = (replace(m, plan=replace(m.plan, labels={}, coordinates={})) for m in step.work.members)
    work = replace(step, work=Pass(tuple(members))), schedule, settings
    try:
        return pack_with([member.workload for member in step.work.steps], work, step.name)
    except InputError:
        _check_inputs(step)
        raise


def pack_with(workloads: Sequence[Workload], work: object, name: str) -> PickledStep:
    """Pickle anything that holds these workloads. An error calls it by `name`."""
    names = {cls.__module__ for workload in workloads for cls in type(workload).__mro__}
    modules = [sys.modules[name] for name in sorted(names) if name in sys.modules and is_users(name)]
    files = [getattr(module, "__file__", None) for module in modules]
    folders = [str(Path(file).parent) for file in files if file]
    with contextlib.suppress(Exception), _by_value(modules):
        return PickledStep(folders, _pickled(work))
    try:
        return PickledStep(folders, _pickled(work))
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to workers. {blame(error)}\n"
            "Keep open files and connections out of the workload and its plan, or run with --workers 1."
        ) from error


def _check_inputs(step: Step) -> None:
    """An xarray or zarr object travels with the step, and may hold an open file."""
    for variable in step.work.variables:
        try:
            _pickled(variable)
        except Exception as error:
            raise InputError(
                f"The input {variable.name!r} cannot be sent to workers: {error}. Save it with to_zarr and give "
                "that path, load it into memory, or run with workers=1."
            ) from error


@contextlib.contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    added = [
        module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
