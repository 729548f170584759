"""Which runs a tuning is for.

The winner of a sweep that was free to try anything serves every run of the job. The winner of a sweep under
restrictions, such as `--prefetch 0` or `--host-memory 1GiB`, would slow those runs. So it is filed under its
restrictions, and serves only runs that have exactly the same ones.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.devices.machine import Machine
from headrace.engine.prepare import Planned
from headrace.errors import InputError
from headrace.job import Job
from headrace.settings import TUNED, Settings
from headrace.storage import versions
from headrace.storage.home import home
from headrace.tuning.parameters import given_tunables
from headrace.tuning.saved import (
    SavedTuning,
    before_growth,
    digest,
    save_settings,
    saved_settings,
    tuning_key,
    void_notice,
    write_tuning,
)

_RESTRICTING = {*TUNED, "host_memory", "device_memory", "part_size"}
_PARAM = "param."


def restrictions_of(job: Job) -> dict[str, Any]:
    """The settings and tunables that were given, of those that narrow what a sweep may try."""
    tunables = {_PARAM + key: value for key, value in given_tunables(job).items()}
    return job.settings.model_dump(mode="json", include=_RESTRICTING, exclude_none=True) | tunables


def flag_of(restriction: str) -> str:
    if restriction.startswith(_PARAM):
        return f"-p {restriction.removeprefix(_PARAM)}"
    return f"--{restriction.replace('_', '-')}"


def save_tuning(
    planned: Planned, machine: Machine, restrictions: Mapping[str, Any], best: Mapping[str, Any]
) -> None:
    if not restrictions:
        save_settings(planned, machine, best)
        return
    key = _key(planned, machine, restrictions)
    write_tuning(_path(key), key, planned, best)


def find_tuning(planned: Planned, machine: Machine, *, warn: bool = True) -> SavedTuning | None:
    """The tuning for this job's own restrictions, or else the free one. A damaged file counts as none.

    With `warn`, the user is told of one that has become void.
    """
    restricted = _restricted_tuning(planned, machine)
    if restricted:
        return restricted
    free = saved_settings(planned, machine)
    if free is None and warn:
        _warn_if_void(planned, machine)
    return None if free is None or _was_fixed(free, machine) else free


def _warn_if_void(planned: Planned, machine: Machine) -> None:
    restrictions = restrictions_of(planned.job)
    with suppress(OSError, RuntimeError):  # There may be no home folder.
        if not _folder().parent.is_dir():
            return
        notice = (
            void_notice(planned, _key(planned, machine, restrictions), _folder()) if restrictions else None
        )
        notice = notice or void_notice(planned, tuning_key(planned, machine), _folder().parent)
        if notice:
            planned.source.warn(notice)


def _restricted_tuning(planned: Planned, machine: Machine) -> SavedTuning | None:
    restrictions = restrictions_of(planned.job)
    try:
        if not restrictions or not _folder().is_dir():
            return None
        key = _key(planned, machine, restrictions)
        saved = json.loads(_path(key).read_bytes()) if _path(key).exists() else before_growth(key, _folder())
        if not saved:
            return None
        return SavedTuning.of(saved["best"]) if saved["format"] == versions.SAVED_TUNING else None
    except (OSError, RuntimeError, ValueError, KeyError, TypeError, InputError):
        return None


def _was_fixed(tuning: Settings, machine: Machine) -> bool:
    """Version 0.1.0 filed every winner as a free one, and did not record what had been given.

    But no search chooses a batch size in rows, or more workers than there are devices.
    """
    usual_workers = machine.workers or len(machine.devices)
    return isinstance(tuning.batch_size, int) or (tuning.workers or 1) > usual_workers


def _folder() -> Path:
    return home() / "tunings" / "restricted"


def _key(planned: Planned, machine: Machine, restrictions: Mapping[str, Any]) -> dict[str, Any]:
    return tuning_key(planned, machine) | {"restrictions": restrictions}


def _path(key: Mapping[str, Any]) -> Path:
    return _folder() / f"{digest(key)}.json"
