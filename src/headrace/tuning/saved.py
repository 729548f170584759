"""Tunings that outlast their sweep. One holds only for the job, layout, storage, hardware and version it timed."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import headrace
from headrace.devices.host import processor_name
from headrace.devices.machine import Machine
from headrace.engine.ledger import FORMAT
from headrace.engine.preparation import Planned
from headrace.engine.steps import format_of
from headrace.errors import InputError
from headrace.settings import TUNED, Settings, validated
from headrace.source import Variable
from headrace.storage.durable import write_text, writing

_OF_THE_WORKLOADS = ("the workloads", "the parameter ", "the code of ")


def home() -> Path:
    """Where headrace keeps what outlasts a job."""
    if own := os.environ.get("HEADRACE_HOME"):
        return Path(own).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "headrace"


def tuning_key(planned: Planned, machine: Machine) -> dict[str, Any]:
    """The store's path is left out, so that one tuning serves stores of one layout on one file system."""
    return {
        "workloads": {k: v for k, v in planned.identity.items() if k.startswith(_OF_THE_WORKLOADS)},
        "layout": [_layout(variable) for work in planned.passes for variable in work.variables],
        "storage": _storage(planned.source.location),
        "hardware": [machine.kind, machine.name, len(machine.devices), machine.cores, processor_name()],
        "version": headrace.__version__,
    }


def digest(key: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


def saved_settings(planned: Planned, machine: Machine) -> Settings | None:
    """The best settings of the last sweep of this job, if there was one. A damaged file counts as none."""
    try:
        if not (home() / "tunings").is_dir():
            return None
        saved = json.loads(_path(tuning_key(planned, machine)).read_bytes())
        best = {name: saved["best"][name] for name in TUNED}
        return validated(Settings, best, "setting") if saved["format"] == FORMAT else None
    except (OSError, RuntimeError, ValueError, KeyError, TypeError, InputError):
        return None


def save_settings(planned: Planned, machine: Machine, best: Mapping[str, Any]) -> Path:
    key = tuning_key(planned, machine)
    path = _path(key)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps({"format": FORMAT, "key": key, "best": best}, indent=1))
    return path


def _path(key: Mapping[str, Any]) -> Path:
    return home() / "tunings" / f"{digest(key)}.json"


def _layout(variable: Variable) -> list[Any]:
    form = format_of(variable)
    return [variable.name, variable.shape, variable.chunks, form.shards, str(variable.dtype), form.codecs]


def _storage(location: str) -> str:
    """A remote store's service and bucket, or the mount point of a local one."""
    if "://" in location:
        url = urlsplit(location)
        return f"{url.scheme}://{url.hostname}"
    path = Path(location).resolve()
    return str(next(folder for folder in (path, *path.parents) if os.path.ismount(folder)))
