"""Finding a workload by name: built in, an entry point, `module:Name` or `file.py:Name`."""

import hashlib
import importlib
import importlib.metadata
import inspect
import sys
from pathlib import Path
from types import ModuleType

from headrace.errors import InputError, blame, choices
from headrace.workload import Workload
from headrace.workloads import BUILT_IN

ENTRY_POINTS = "headrace.workloads"


def catalogue() -> dict[str, str]:
    """The `module:Name` of every workload that has a short name."""
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {point.name: point.value for point in installed} | BUILT_IN


def load_workload(name: str, base: Path = Path()) -> type[Workload]:
    """The class that `name` stands for. A relative file counts from `base`."""
    home, _, attribute = _reference(name).rpartition(":")
    try:
        module = _from_file(base / Path(home).expanduser()) if home.endswith(".py") else _from_module(home)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load the workload {name!r}. {blame(error)}") from error
    found = {key: value for key, value in vars(module).items() if _is_workload(value)}
    # A run card has the name of the function, which `a = over_rows(b)` binds to no workload.
    made_from = {value for value in found.values() if value.__name__ == attribute}
    if attribute not in found and len(made_from) == 1:
        found[attribute] = made_from.pop()
    if attribute not in found:
        raise InputError(f"{home} has no workload {attribute!r}. {choices(attribute, found)}")
    workload: type[Workload] = found[attribute]
    return workload


def _reference(name: str) -> str:
    if name in BUILT_IN or ":" in name:
        return BUILT_IN.get(name, name)
    if name.endswith(".py"):
        raise InputError(f"Say which workload of {name} to run, as {name}:Name.")
    known = catalogue()
    if name not in known:
        raise InputError(f"There is no workload {name!r}. {choices(name, known)}")
    return known[name]


def _is_workload(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Workload) and not inspect.isabstract(value)


def _from_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"There is no module {name!r}. Install it, or name its file, as {name}.py:Name."
        ) from error


def _from_file(path: Path) -> ModuleType:
    import cloudpickle

    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the workload's path.")
    path, text = path.resolve(), path.read_bytes()
    # Named by content, so that an edited file is loaded afresh and an unchanged one only once.
    name = f"headrace_user_{hashlib.sha256(bytes(path) + text).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # As a script may, the file imports its neighbours.
        try:
            exec(compile(text, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)  # Dask workers cannot import it.
    return sys.modules[name]
