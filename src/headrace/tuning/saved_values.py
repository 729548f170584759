"""Giving a run's `Tunable` parameters the values that a sweep saved.

Which tuning holds is known only from the job's plan, and the plan may depend on those values. Planning loads any
model, so a job is planned with the values that are likeliest, and again only if they prove wrong.
"""

from collections.abc import Mapping
from typing import Any

from headrace.devices.machine import Machine
from headrace.engine.prepare import Planned
from headrace.engine.resume.folder import CARD, OutputFolder, read_json
from headrace.job import Job
from headrace.tuning.parameters import default_tunables, open_tunables, replanned, tunable_values, with_values
from headrace.tuning.restrictions import find_tuning
from headrace.tuning.saved import latest_params


def with_likely_values(job: Job) -> Job:
    """With those of the latest sweep of these workloads."""
    if not open_tunables(job):
        return job
    return _with(job, latest_params([workload.name for workload in job.workloads]))


def with_saved_values(planned: Planned, machine: Machine) -> Job:
    """With those of the tuning that holds, or else the defaults. It is the planned job if that has them already."""
    if not open_tunables(planned.job):
        return planned.job
    tuning = find_tuning(planned, machine, warn=False)
    return _with(planned.job, tuning.params if tuning else {})


def tuned_plan(planned: Planned, machine: Machine) -> Planned:
    """A value may show in the plan's constants. A run that is resumed then keeps those that it began with."""
    job = with_saved_values(planned, machine)
    tuned = planned if job is planned.job else replanned(planned, job)
    manifest = OutputFolder(job.out).manifest() if open_tunables(job) and not job.settings.overwrite else None
    if manifest is None or not tuned.differences(manifest):
        return tuned
    as_begun = with_recorded_values(job, read_json(job.out / CARD) or {})
    return tuned if as_begun is job else replanned(tuned, as_begun)


def with_recorded_values(job: Job, card: Mapping[str, Any]) -> Job:
    """With those that the run of this card had."""
    recorded = {
        key: value
        for workload in card.get("workloads", [])
        for name, value in workload["params"].items()
        for key in (name, f"{workload['name']}.{name}")
    }
    return _with(job, recorded)


def _with(job: Job, saved: Mapping[str, Any]) -> Job:
    """A saved value that is no longer a candidate counts as none."""
    candidates, now = open_tunables(job), tunable_values(job)
    values = default_tunables(job) | {
        key: saved[key] for key in saved if saved[key] in candidates.get(key, ())
    }
    return job if all(now[key] == value for key, value in values.items()) else with_values(job, values)
