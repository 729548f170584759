"""Comparing a job with an identity of format 1, which has English phrases as keys and lacks some facts.

Everything here must go on computing what commit 8a3eb6a did.
"""

import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from headrace.engine.planning.passes import Member, Pass
from headrace.engine.planning.step import Step
from headrace.engine.resume import bytecode
from headrace.engine.resume.code_fingerprint import counts_for
from headrace.engine.resume.digests import digest
from headrace.engine.resume.identity import PYTHON, STORE, WORKLOADS, Identity, Key, describe_change
from headrace.engine.resume.markers import Markers
from headrace.engine.resume.watched_source import Observations
from headrace.kernels import CudaSource
from headrace.outputs import ByKey, Moments, Output, Rows
from headrace.source import Variable
from headrace.urls import hide_secrets
from headrace.workload import Workload

Phrases = dict[str, tuple[Key, Any]]
"""By its phrase in format 1: a fact's key today, and its value as format 1 holds it."""


def differences(
    before: Mapping[str, Any], written: Path, now: Identity, seen: Observations, passes: Sequence[Pass]
) -> list[str]:
    """A sentence for each change since the manifest `written`, whose identity is `before`."""
    members = [member for work in passes for member in work.members]
    workloads = [member.workload for member in members if member.final]
    phrases = _workload_phrases(now, workloads) | _store_phrases(now, seen) | _plan_phrases(members)
    changes = []
    for member in members:
        if member.plan.revision != 1:
            changes.append(describe_change(Key("plan", member.name, "revision"), 1, member.plan.revision))
    changes += _phrase_changes(before, phrases, now)
    return changes or list(_array_changes(before, written, seen))


def job_differences(before: Mapping[str, Any], now: Identity, workloads: Sequence[Workload]) -> list[str]:
    """Those differences that make it another job, and not the same job on an input that has changed."""
    phrases = _workload_phrases(now, workloads) | {"the store": (STORE, now.facts[STORE])}
    return list(_phrase_changes(before, phrases, now))


def parts_with_infinite_means(step: Step) -> set[int]:
    """Format 1 merged an infinite mean into NaN, so parts that hold either must be done again."""
    markers, spoilt = Markers(step), set()
    for sink in step.work.sinks:
        places = [(name, i) for name, output in sink.outputs.items() for i in _places_of_moments(output, 0)]
        for part in markers.finished() if places else ():
            partials = markers.arrays(part, sink)
            for name, i in places:
                count, mean = partials[name][i : i + 2]
                if np.any((count > 0) & ~np.isfinite(mean)):
                    spoilt.add(part)
    return spoilt


def _places_of_moments(output: Output, first: int) -> Iterator[int]:
    """Where each count lies among the arrays of a partial. Its mean follows it."""
    if isinstance(output, Moments):
        yield first
    elif isinstance(output, ByKey):
        first += 1
        for reduction in output.reductions:
            yield from _places_of_moments(reduction, first)
            first += len(reduction.identity)


def same_workloads(before: Mapping[str, Any], now: Identity, workloads: Sequence[Workload]) -> bool:
    """Whether the key of a saved tuning of format 1 has these workloads, parameters and code."""
    return not any(_phrase_changes(before, _workload_phrases(now, workloads), now))


def _phrase_changes(before: Mapping[str, Any], phrases: Phrases, now: Identity) -> Iterator[str]:
    before = {text: hide_secrets(value) for text, value in before.items()}  # Format 1 let some through.
    before["the workloads"] = sorted(before.get("the workloads", []))
    for text, (key, value) in phrases.items():
        if text in before and before[text] != value:
            yield describe_change(key, before[text], value)
        elif text not in before and key.kind == "parameter" and key not in now.defaults:
            yield f"{text} is new"


def _array_changes(before: Mapping[str, Any], written: Path, seen: Observations) -> Iterator[str]:
    """Planning may read more today than it did then. So where the digests cannot tell, the files' times do."""
    since_ns = written.stat().st_mtime_ns
    for label, variable in seen.variables.items():
        values_then = before.get(f"the values of {label}")
        reads = seen.reads.get(label, [])
        values_now = list(accumulate(reads, lambda chain, read: digest([chain, read]), initial=None))
        if f"the shape of {label}" not in before:
            if _modified(variable, since_ns, with_chunks=True):
                yield f"the array {label} is new"
        elif values_then not in values_now and _modified(variable, since_ns, with_chunks=True) is not False:
            yield f"the values of {label} changed"
        elif _modified(variable, since_ns, with_chunks=False):
            yield f"the metadata of {label} changed"
    for text in before:
        label = text.removeprefix("the shape of ")
        if label != text and label not in seen.variables:
            yield f"the array {label} is gone"


def _modified(variable: Variable, since_ns: int, *, with_chunks: bool) -> bool | None:
    """Whether a file of the array is newer than that; None if the array is not a local folder."""
    if not Path(variable.location).is_dir():
        return None
    paths = [Path(variable.location, name) for name in ("zarr.json", ".zarray")]
    if with_chunks:
        paths = [Path(folder, name) for folder, _, names in os.walk(variable.location) for name in names]
    return any(path.exists() and path.stat().st_mtime_ns > since_ns for path in paths)


def _workload_phrases(now: Identity, workloads: Sequence[Workload]) -> Phrases:
    phrases = {"the workloads": (WORKLOADS, now.facts[WORKLOADS])}
    for key, value in now.facts.items():
        if key.kind == "parameter":
            phrases[f"the parameter {key.subject}.{key.detail}"] = key, value
    for workload in workloads:
        code = list(_code(type(workload), type(workload), set()))
        if code:
            key = Key("code", workload.name, PYTHON)
            phrases[f"the code of {workload.name} (Python {PYTHON})"] = key, digest(code)
    return phrases


def _store_phrases(now: Identity, seen: Observations) -> Phrases:
    phrases = {"the store": (STORE, now.facts[STORE])}
    for key, value in now.facts.items():
        if key.kind == "file":
            phrases[f"the content of {key.subject}"] = key, value
        elif key.kind == "coordinate":
            phrases[f"the coordinate {key.subject}"] = key, value
        elif key.kind == "array" and key.detail in ("shape", "chunks", "type"):
            phrases[f"the {key.detail} of {key.subject}"] = key, value
    for prefix, attributes in seen.store_attributes.items():
        name = prefix or "the store"
        phrases[f"the attributes of {name}"] = Key("store", name, "attributes"), attributes
    for label, variable in seen.variables.items():
        packing = variable.packing
        fields = f"view={packing.view!r}, missing={packing.missing!r}, scale={packing.scale!r}"
        attributes = digest([variable.attrs, variable.dims, f"Packing({fields}, offset={packing.offset!r})"])
        phrases[f"the attributes of {label}"] = Key("array", label, "attributes"), attributes
    return phrases


def _plan_phrases(members: Sequence[Member]) -> Phrases:
    phrases: Phrases = {}
    for member in members:
        inputs = [
            (
                batch_input.variable.name,
                batch_input.dtype,
                batch_input.order,
                [(a.extent, a.halo, a.boundary) for a in batch_input.axes],
            )
            for batch_input in member.inputs.values()
        ]
        outputs = {
            name: f"Rows(dtype={output.dtype!r}, shape={output.shape!r})"
            if isinstance(output, Rows)
            else type(output).__name__
            for name, output in member.plan.outputs.items()
        }
        key = Key("plan", member.name, "layout")
        phrases[f"the plan of {member.name}"] = key, digest([member.plan.split, inputs, outputs])
    return phrases


def _code(thing: Any, workload: type, seen: set[int]) -> Iterator[str]:
    """The class's methods, and the user's functions, kernels and assignments that those name."""
    if isinstance(thing, property):
        thing = thing.fget
    thing = inspect.getattr_static(thing, "__wrapped__", thing)
    thing = thing.__func__ if isinstance(thing, staticmethod | classmethod) else thing
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, CudaSource):
        with contextlib.suppress(OSError):
            yield thing.text()
    elif isinstance(thing, type):
        for cls in (cls for cls in thing.__mro__ if counts_for(workload, cls.__module__)):
            for _, member in sorted(vars(cls).items()):
                yield from _code(member, workload, seen)
    elif isinstance(thing, FunctionType) and counts_for(workload, thing.__module__):
        yield from _function_code(thing, workload, seen)


def _function_code(function: FunctionType, workload: type, seen: set[int]) -> Iterator[str]:
    codes = list(bytecode.nested(function.__code__))
    yield from map(bytecode.text, codes)
    yield repr([value for value in function.__defaults__ or () if isinstance(value, int | float | str)])
    assignments = bytecode.assignments(function.__code__.co_filename)
    for name in sorted({name for code in codes for name in code.co_names} & function.__globals__.keys()):
        if name in assignments:
            yield f"{name} = {assignments[name]}"
        yield from _code(function.__globals__[name], workload, seen)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            yield from _code(cell.cell_contents, workload, seen)
