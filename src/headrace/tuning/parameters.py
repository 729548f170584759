"""The workloads' parameters that a sweep changes, under the keys that `-p` takes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from headrace.engine.prepare import Planned, plan_job
from headrace.job import Job, make_workloads
from headrace.workload import Workload, tunables


def _declared(job: Job) -> Iterator[tuple[str, Workload, str]]:
    """Each `Tunable`'s key, its workload and its name there."""
    for workload in job.workloads:
        prefix = f"{workload.name}." if len(job.workloads) > 1 else ""
        yield from ((prefix + name, workload, name) for name in tunables(workload))


def tunable_values(job: Job) -> dict[str, Any]:
    return {key: getattr(workload, name) for key, workload, name in _declared(job)}


def given_tunables(job: Job) -> dict[str, Any]:
    """Those that the user set. No sweep or saved tuning changes them."""
    return {key: getattr(own, name) for key, own, name in _declared(job) if name in own.model_fields_set}


def open_tunables(job: Job) -> dict[str, tuple[Any, ...]]:
    """The candidates of the others."""
    return {key: tunables(own)[name] for key, own, name in _declared(job) if name not in own.model_fields_set}


def default_tunables(job: Job) -> dict[str, Any]:
    """The defaults of the open ones."""
    defaults = {key: type(own).model_fields[name].default for key, own, name in _declared(job)}
    return {key: defaults[key] for key in open_tunables(job)}


def with_values(job: Job, values: Mapping[str, Any]) -> Job:
    """The job with these parameters. Its open tunables stay open, since the user did not choose their values."""
    still_open = {key: value for key, value in tunable_values(job).items() if key in open_tunables(job)}
    changed = replace(job, workloads=make_workloads(job.workloads, still_open | dict(values)))
    for key, workload, name in _declared(changed):
        if key in still_open:
            workload.model_fields_set.discard(name)
    return changed


def replanned(planned: Planned, job: Job) -> Planned:
    """The plan of a job that differs from the planned one only in its parameters. The source stays open."""
    with planned.warnings_set_aside(silent=True):
        return plan_job(job, planned.source)
