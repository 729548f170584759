"""The run card: what ran, where, with which settings, and how it went."""

import functools
import importlib.metadata
import platform
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import headrace
from headrace.engine.command import reference, run_command, shown_source_options
from headrace.engine.metrics.summary import Metrics, describe_metrics
from headrace.engine.planning.grid import Coverage
from headrace.engine.planning.passes import Member
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Prepared
from headrace.engine.publish import about
from headrace.job import Job
from headrace.settings import TUNED
from headrace.source import Variable
from headrace.storage import versions
from headrace.storage.group import Group
from headrace.storage.writing.tiles import strict_json
from headrace.system import command_start
from headrace.units import exact_bytes

Card = dict[str, Any]

_LIBRARIES = ("numpy", "zarr", "numba", "pyarrow", "prefect", "distributed")
_GPU_LIBRARIES = ("cupy-cuda13x", "cupy-cuda12x", "nvidia-libnvcomp-cu13", "nvidia-libnvcomp-cu12")
_UNCHECKED = "no checksum guards these chunks, so damage inside one can go unnoticed; --decode host is safer"


def describe_job(prepared: Prepared, schedules: list[Schedule], facts: Mapping[str, Any]) -> Card:
    """The part of the card that is known before anything runs."""
    job, machine, steps = prepared.job, prepared.machine, prepared.steps
    return {
        **describe_briefly(job, prepared.source, steps, prepared.manifest.results, facts),
        "command": run_command(job),
        "settings": settings_used(prepared, steps[-1], schedules[-1]),
        "settings_sources": _settings_sources(prepared),
        "device_reason": machine.reason,
        "passes": [_pass(step, schedule) for step, schedule in zip(steps, schedules, strict=True)],
        "hardware": {"device": machine.name, "devices": list(machine.devices), "cores": machine.cores},
        "versions": _versions(machine.kind),
    }


def describe_briefly(
    job: Job, source: Group, steps: list[Step], results: list[str], facts: Mapping[str, Any]
) -> Card:
    """As much of a card as tells `verify` the job."""
    return {
        "format": versions.RUN_CARD,
        "status": "running",
        "store": str(job.locations[0]),
        "source": _source(job, source),
        "workloads": _workloads(job, steps, results, facts),
        "parts_total": sum(step.layout.grid.parts_total for step in steps),
        "warnings": list(source.warnings),
    }


def describe_progress(metrics: Mapping[str, Metrics], seconds: float) -> Card:
    """`metrics` has the steps that ran; `seconds` is the whole run's wall time."""
    now = time.perf_counter()
    first_read = min((each.first_read for each in metrics.values()), default=now)
    startup_seconds = min(first_read, now) - (command_start.get() or now - seconds)
    return describe_metrics(list(metrics.values()), seconds) | {"startup_seconds": max(startup_seconds, 0.0)}


def settings_used(prepared: Prepared, step: Step, schedule: Schedule) -> dict[str, Any]:
    """As keywords that `run` accepts."""
    settings, machine, budget = prepared.job.settings, prepared.machine, prepared.budget
    grid = step.layout.grid
    chosen = {
        "device": machine.kind
        if settings.device == "auto" or machine.kind not in settings.device
        else settings.device,
        "batch_size": exact_bytes(schedule.batch_bytes),
        "prefetch": schedule.prefetch,
        "readers": schedule.readers,
        "workers": prepared.workers,
        "decode": schedule.decode,
        "host_memory": settings.host_memory or budget.host_bytes * prepared.workers,
        "device_memory": settings.device_memory or budget.device_bytes or None,
        "part_size": Coverage(step.work, grid).bytes(grid.part),
    }
    return settings.model_dump(mode="json") | chosen


def _source(job: Job, source: Group) -> Card | None:
    """What `verify` needs to open the source again. None for a Zarr store that is read without options."""
    files = source.files
    if not files and not job.source_options and not job.reads_an_object:
        return None
    return {
        "names": [str(location) for location in job.locations],
        "options": shown_source_options(job),
        "files": [str(file) for file in files],
        "is_object": job.reads_an_object,
    }


def _settings_sources(prepared: Prepared) -> dict[str, str]:
    other = "saved tuning" if prepared.preferred else "rule of thumb"
    return {name: other if getattr(prepared.job.settings, name) is None else "given" for name in TUNED}


def _workloads(job: Job, steps: list[Step], results: list[str], facts: Mapping[str, Any]) -> list[Card]:
    """Of a chain, all workloads in its order. `chain` then says how each hands its arrays to the next."""
    members = [(step, member) for step in steps for member in step.work.members]
    entries = {m.name: _workload(step, m, facts.get(m.name, {}), results) for step, m in members if m.final}
    if not any(member.fusion for _, member in members):
        return list(entries.values())
    for step in steps:
        for member in step.work.steps:
            entries.setdefault(member.name, _workload(step, member, {}, []))
    names = [workload.name for workload in job.workloads]
    staged = {member.workload.name for _, member in members if member.stages_an_output}
    ways = {name: "staged" if name in staged else "fused" for name in names[:-1]} | {names[-1]: "last"}
    return [entries[name] | {"chain": way} for name, way in ways.items()]


def _workload(step: Step, member: Member, facts: Mapping[str, Any], results: list[str]) -> Card:
    chart = asdict(member.plan.chart) if member.plan.chart else None
    note = about(member)
    return {
        "name": member.name,
        "reference": reference(member.workload),
        "params": note["params"],
        "given": sorted(member.workload.model_fields_set),
        "attrs": strict_json(member.plan.attrs),
        "results": [name for name in member.results if name in results],
        "arrays": list(step.layout.arrays.get(member.name, ())),
        "facts": strict_json(facts),
        "chart": chart,
    }


def _pass(step: Step, schedule: Schedule) -> Card:
    grid = step.layout.grid
    return {
        "name": step.name,
        "input_bytes": Coverage(step.work, grid).input_bytes,
        "parts": grid.parts_total,
        "batch_bytes": schedule.batch_bytes,
        "batch_shape": dict(zip(step.work.split, grid.lengths(schedule.batch), strict=True)),
        "batches_in_flight": schedule.lanes,
        "amplification": schedule.amplification,
        "planned_host_bytes": schedule.host_bytes,
        "planned_device_bytes": schedule.device_bytes,
        "inputs": [_input(step, variable, schedule) for variable in step.work.variables],
    }


def _input(step: Step, variable: Variable, schedule: Schedule) -> Card:
    form = step.formats[variable.location]
    on_device = schedule.decode == "device" and bool(form.device_kinds)
    return {
        "name": variable.name,
        "shape": list(variable.shape),
        "chunks": list(variable.chunks),
        "shards": form.shards and list(form.shards),
        "dtype": str(variable.dtype),
        "codecs": list(form.codecs),
        "route": form.route(on_device),
        "route_reason": form.reason or schedule.decode_reason,
        "decodable_on_device": bool(form.device_kinds),
        "checksummed": form.checksummed,
        **({"finishing": form.finishes} if form.finishes else {}),
        **({"caution": _UNCHECKED} if on_device and not form.checksummed else {}),
    }


@functools.cache
def _versions(kind: str) -> dict[str, str]:
    found_versions = {"headrace": headrace.__version__, "python": platform.python_version()}
    for name in _LIBRARIES + (_GPU_LIBRARIES if kind == "cuda" else ()):
        if found := next(iter(importlib.metadata.distributions(name=name)), None):
            found_versions[name] = found.version
    return found_versions
