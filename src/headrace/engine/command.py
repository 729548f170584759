"""A job as the command that a user would paste."""

import json
import shlex
import sys
from typing import Any

from headrace.engine.resume.identity import parameters
from headrace.job import Job, is_catalogued
from headrace.storage.writing.tiles import strict_json
from headrace.units import exact_bytes
from headrace.urls import hide_secrets
from headrace.workload import Workload

_SIZES = ("host_memory", "device_memory", "part_size")


def reference(workload: Workload) -> str:
    """The name by which another process loads this workload's class."""
    if is_catalogued(workload):
        return workload.name
    cls = type(workload)
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_a_script = cls.__module__ == "__main__" or cls.__module__.startswith("headrace_user_")
    return f"{file if file and is_a_script else cls.__module__}:{cls.__name__}"


def shown_source_options(job: Job) -> dict[str, Any]:
    """As JSON values without secrets."""
    shown: dict[str, Any] = hide_secrets(strict_json(dict(job.source_options)))
    return shown


def run_command(job: Job) -> str:
    """The `headrace run` of this job, quoted for a POSIX shell. It leaves out `--overwrite`.

    It is empty for a job on a Python object.
    """
    if job.reads_an_object:
        return ""
    names = ",".join(map(reference, job.workloads))
    words = ["headrace", "run", names, *job.locations, "--out", str(job.destination)]
    for name, value in shown_source_options(job).items():
        words += ["-s", f"{name}={_typed(value)}"]
    for workload in job.workloads:
        prefix = f"{workload.name}." if len(job.workloads) > 1 else ""
        for name, value in parameters(workload).items():
            if name in workload.model_fields_set:
                words += ["-p", f"{prefix}{name}={_typed(value)}"]
    settings = job.settings.model_dump(mode="json", exclude_defaults=True, exclude={"overwrite"})
    for name, value in settings.items():
        words.append(f"--{name.replace('_', '-')}")
        if name == "save":
            words.append(",".join(value))
        elif value is not True:
            words.append(exact_bytes(value) if name in _SIZES else str(value))
    return shlex.join(words)


def _typed(value: Any) -> str:
    """A value as one types it after `KEY=`. Text stands bare, unless it would be read as JSON."""
    if isinstance(value, str):
        try:
            json.loads(value)
        except ValueError:
            return value
    return json.dumps(value, separators=(",", ":"))
