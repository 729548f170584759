"""Errors that a user can cause. Each message names the thing, the value found and the next step."""

import difflib
import importlib
import json
import shlex
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlparse


class HeadraceError(Exception):
    """The base of every error that headrace reports without a traceback.

    Its message gives the cause and the next step, and `exit_status` is what the command line exits with.

    Example:
        >>> try:
        ...     headrace.run("stats", "absent.zarr", "out")
        ... except HeadraceError as error:
        ...     print(type(error).__name__, error.exit_status)
        InputError 2
    """

    exit_status = 1


class InputError(HeadraceError):
    """Bad usage or input, refused before work began. A workload's `plan` raises it too.

    Example:
        >>> def plan(self, source):
        ...     if "box" not in source:
        ...         raise InputError("The store has no box. Import a trajectory that records one.")
    """

    exit_status = 2


class BudgetError(InputError):
    """The job does not fit its memory budget."""


class DamagedChunkError(HeadraceError):
    """Stored bytes are not what the metadata promises. Trying again will not help."""


class StorageError(HeadraceError):
    """A store or an output could not be read or written."""


class TransientError(HeadraceError):
    """A fault that may pass, such as a storage time-out. The part is tried again."""


class DeviceMemoryError(HeadraceError):
    """The device ran out of memory while running."""


class DeviceFaultError(HeadraceError):
    """The device faulted or stalled. This process cannot use it again."""


class WorkloadError(HeadraceError):
    """A workload's own code raised, or broke the contract."""


def choices(found: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(found, names, n=1):
        return f"Did you mean {close[0]!r}?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def blame(error: BaseException) -> str:
    """An exception from a user's code, with the deepest line of it that is the user's own."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (str(Path(__file__).parent), "<", *(sysconfig.get_path(key) for key in ("stdlib", "purelib")))
    own = [frame for frame in frames if not frame.filename.startswith(libraries) and frame.line]
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) or not frames:
        return text
    frame = (own or frames)[-1]
    return f"{text}\n  at {frame.filename}, line {frame.lineno}, in {frame.name}\n    {frame.line}"


@contextmanager
def users_code(what: str, refusal: type[HeadraceError] = WorkloadError) -> Iterator[None]:
    """Show an exception from a workload by the author's own line."""
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:
        raise refusal(f"{what} failed. {blame(error)}") from error


def install_command(extra: str) -> str:
    """The command that adds an extra to this environment, from wherever this copy of headrace was installed."""
    return shlex.join([*_installer(), *_with_extra(extra)])


def _installer() -> list[str]:
    """A bare `pip` may belong to another environment, and one that uv made has none."""
    import importlib.metadata
    import shutil

    pip = shutil.which("pip")
    if pip and Path(pip).parent == Path(sys.executable).parent:
        return ["pip", "install"]
    if list(importlib.metadata.distributions(name="pip")):
        return [sys.executable, "-m", "pip", "install"]
    return ["uv", "pip", "install", "--python", sys.executable]


def _with_extra(extra: str) -> list[str]:
    """Never headrace's bare name, under which a package index may have a stranger's package."""
    import importlib.metadata  # It is slow to import, and `--help` does not need it.

    found = list(importlib.metadata.distributions(name="headrace"))
    if not found:
        return [f"path/to/headrace[{extra}]"]
    # In a clone, the leftovers of building come first, and they do not say where they are from.
    installed = next((each for each in found if each.read_text("direct_url.json")), found[0])
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url = urlparse(origin.get("url", ""))
    path = unquote(url.path)
    is_here = url.scheme == "file" and Path(path).exists()
    if "vcs_info" in origin and (is_here or url.scheme != "file"):
        repository = origin["url"].replace("file:///", "file://localhost/")  # pip 23 insists on a host.
        return [f"headrace[{extra}] @ git+{repository}@{origin['vcs_info']['commit_id']}"]
    if is_here:
        is_editable = origin.get("dir_info", {}).get("editable")
        return ["-e", f"{path}[{extra}]"] if is_editable else [f"{path}[{extra}]"]
    requirements = (each.partition(";") for each in installed.requires or ())
    return [name.strip() for name, _, marker in requirements if f'extra == "{extra}"' in marker]


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module.partition('.')[0]}, which the {extra!r} extra provides. "
            f"Install it with: {install_command(extra)}"
        ) from error
