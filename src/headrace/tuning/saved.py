"""Tunings that outlast their sweep. One holds only for the job, layout, storage and hardware that it timed."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field

from headrace.devices.host import processor_name
from headrace.devices.machine import Machine
from headrace.engine.prepare import Planned
from headrace.engine.resume import format_1
from headrace.engine.resume.identity import STORE, WORKLOADS
from headrace.errors import InputError
from headrace.job import option_files
from headrace.settings import TUNED, Settings, validated
from headrace.source import Variable
from headrace.storage import versions
from headrace.storage.home import home
from headrace.storage.opening import format_of
from headrace.storage.writing.durable import write_text, writing
from headrace.urls import hide_secrets

_MOST_GROWTH, _MOST_SHRINKING = 8, 2
"""A sweep tries no batch larger than a part, and parts follow the size of the input."""
_KEY_PHRASES = {
    "workloads": "parameters or code",
    "layout": "the input's size, chunks or codecs",
    "source": "source options",
    "storage": "file system",
    "hardware": "hardware",
}


class SavedTuning(Settings):
    """A sweep's winner."""

    params: dict[str, Any] = Field(default_factory=dict)
    """The values of the `Tunable` parameters that were swept."""

    @classmethod
    def of(cls, best: Mapping[str, Any]) -> "SavedTuning":
        values = {name: best[name] for name in TUNED} | {"params": best.get("params", {})}
        return validated(cls, values, "setting")


def tuning_key(planned: Planned, machine: Machine) -> dict[str, Any]:
    """The store's path is left out, so that one tuning serves stores of one layout on one file system."""
    identity = planned.identity
    workloads = [
        [*key, value]
        for key, value in identity.facts.items()
        if key == WORKLOADS or (key.kind in ("parameter", "code") and key not in identity.defaults)
    ]
    source = planned.source
    variables = [each for work in planned.passes for each in work.variables if not each.derived_from]
    key = {
        "workloads": sorted(workloads, key=lambda fact: fact[:3]),
        "layout": [_layout(variable, of_files=bool(source.files)) for variable in variables],
        "storage": "object"
        if planned.job.reads_an_object
        else _storage(str((*source.files, source.location)[0])),
        "hardware": [machine.kind, machine.name, len(machine.devices), machine.cores, processor_name()],
    }
    # What a topology changes, such as making molecules whole, shows in the layout. Its path does not matter.
    paths = option_files(source.options)
    options = {name: value for name, value in source.options.items() if value not in paths}
    return key | {"source": hide_secrets(options)} if options else key


def digest(key: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


def saved_settings(planned: Planned, machine: Machine) -> SavedTuning | None:
    """The best settings of the last sweep of this job, if there was one. A damaged file counts as none."""
    try:
        if not (home() / "tunings").is_dir():
            return None
        key = tuning_key(planned, machine)
        path = _path(key)
        if path.exists():
            saved = json.loads(path.read_bytes())
        else:
            saved = before_growth(key, path.parent) or _of_format_1(key, planned)
        if not saved or saved["format"] > versions.SAVED_TUNING:
            return None
        return SavedTuning.of(saved["best"])
    except (OSError, RuntimeError, ValueError, KeyError, TypeError, InputError):
        return None


def latest_params(names: list[str]) -> dict[str, Any]:
    """The tunables' values in the newest tuning of these workloads, on whatever input and machine."""
    with suppress(RuntimeError):  # There may be no home folder.
        for saved in _saved_in(home() / "tunings", "**/*.json"):
            with suppress(ValueError, LookupError, TypeError):
                if saved["owner"][1] == sorted(names):
                    return dict(saved["best"]["params"])
    return {}


def before_growth(key: Mapping[str, Any], folder: Path) -> dict[str, Any] | None:
    """The tuning in a folder that has this key but for the length of its inputs; of several, the nearest in size."""
    key = json.loads(json.dumps(key))
    near = []
    for saved in _saved_in(folder, "*.json"):
        with suppress(ValueError, KeyError, TypeError):
            growth = _growth(saved["key"]["layout"], key["layout"])
            if growth and saved["key"] | {"layout": key["layout"]} == key:
                near.append((abs(math.log(growth)), saved))
    return min(near, key=lambda pair: pair[0])[1] if near else None


def _growth(before: list[Any], now: list[Any]) -> float | None:
    """By what factor the first input has grown, if the layouts are otherwise equal and a tuning outlasts that."""
    if len(before) != len(now):
        return None
    factors = []
    for (old_name, old_shape, *old_rest), (name, shape, *rest) in zip(before, now, strict=True):
        if (old_name, len(old_shape), old_rest) != (name, len(shape), rest):
            return None
        changed = [new / old for old, new in zip(old_shape, shape, strict=True) if new != old]
        if len(changed) > 1 or not 1 / _MOST_SHRINKING <= math.prod(changed) <= _MOST_GROWTH:
            return None
        factors.append(math.prod(changed))
    return float(factors[0])


def void_notice(planned: Planned, key: Mapping[str, Any], folder: Path) -> str | None:
    """Why the last tuning of these workloads on this store no longer holds, if there is one."""
    key, owner = json.loads(json.dumps(key)), owner_of(planned)
    for saved in _saved_in(folder, "*.json"):
        with suppress(ValueError, KeyError, TypeError):
            if saved["owner"] != owner or saved["key"].get("restrictions") != key.get("restrictions"):
                continue
            changed = [name for name in _KEY_PHRASES if saved["key"].get(name) != key.get(name)]
            if "layout" in changed and _growth(saved["key"]["layout"], key["layout"]):
                changed.remove("layout")
            if changed:
                return (
                    "The tuning that was saved for this input no longer holds, after a change of "
                    f"{' and '.join(_KEY_PHRASES[name] for name in changed)}. The run goes by rules of thumb; "
                    "--tune makes a new one."
                )
    return None


def owner_of(planned: Planned) -> list[Any]:
    """The store and the workloads that a tuning was made for. They only say whom to tell when it is void."""
    return [planned.identity.facts[STORE], planned.identity.facts[WORKLOADS]]


def _saved_in(folder: Path, pattern: str) -> Iterator[dict[str, Any]]:
    """The newest first. Damaged files are left out."""
    with suppress(OSError):
        for path in sorted(folder.glob(pattern), key=lambda path: -path.stat().st_mtime_ns):
            with suppress(OSError, ValueError, TypeError):
                yield dict(json.loads(path.read_bytes()))


def _of_format_1(key: Mapping[str, Any], planned: Planned) -> dict[str, Any] | None:
    """Their keys list every parameter that there was then, so they are searched, and not looked up by name."""
    key = json.loads(json.dumps(key))
    for saved in _saved_in(home() / "tunings", "?" * 32 + ".json"):
        with suppress(ValueError, KeyError, TypeError):
            same_place = all(saved["key"][name] == key[name] for name in ("storage", "hardware"))
            if (
                same_place
                and _growth(saved["key"]["layout"], key["layout"])
                and format_1.same_workloads(
                    saved["key"]["workloads"], planned.identity, planned.job.workloads
                )
            ):
                return saved
    return None


def save_settings(planned: Planned, machine: Machine, best: Mapping[str, Any]) -> Path:
    key = tuning_key(planned, machine)
    return write_tuning(_path(key), key, planned, best)


def write_tuning(path: Path, key: Mapping[str, Any], planned: Planned, best: Mapping[str, Any]) -> Path:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    saved = {"format": versions.SAVED_TUNING, "key": key, "owner": owner_of(planned), "best": best}
    write_text(path, json.dumps(saved, indent=1))
    return path


def _path(key: Mapping[str, Any]) -> Path:
    return home() / "tunings" / f"{versions.SAVED_TUNING}-{digest(key)}.json"


def _layout(variable: Variable, *, of_files: bool) -> list[Any]:
    form = format_of(variable)
    stored = [form.shards, str(variable.dtype), form.codecs]
    if not of_files or not variable.shape:
        return [variable.name, variable.shape, variable.chunks, *stored]
    # Replicas differ in their frames, and a folder gains scenes. Those of about one length share a file.
    shape, chunks = (
        [1 << first.bit_length(), *others] for first, *others in (variable.shape, variable.chunks)
    )
    return [variable.name, shape, chunks, *stored, form.route(on_device=True), form.finishes]


def _storage(location: str) -> str:
    """A remote store's service and bucket, or the mount point of a local one."""
    if "://" in location:
        url = urlsplit(location)
        return f"{url.scheme}://{url.hostname}"
    path = Path(location).resolve()
    return str(next(folder for folder in (path, *path.parents) if os.path.ismount(folder)))
