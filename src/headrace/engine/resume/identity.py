"""What makes a job the same job: its workloads, their parameters and code, and all that planning saw.

An identity is a table of facts. Their keys are stored in manifests and never change; the sentences that a user
reads are made from them.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.engine.planning.passes import Member, Pass
from headrace.engine.resume.code_fingerprint import Fingerprinter, is_built_in
from headrace.engine.resume.digests import digest, file_digest, is_digest
from headrace.engine.resume.watched_source import Observations
from headrace.job import option_files
from headrace.source import Variable
from headrace.storage.group import Group
from headrace.storage.objects.locations import open_objects
from headrace.storage.writing.tiles import strict_json
from headrace.storage.zarr.metadata import read_node
from headrace.urls import hide_secrets
from headrace.workload import Workload, tunables

PYTHON = f"3.{sys.version_info.minor}"


class Key(NamedTuple):
    """Such as `("array", "positions", "shape")` or `("parameter", "rmsd", "fit")`."""

    kind: str
    subject: str
    detail: str


WORKLOADS = Key("job", "", "workloads")
STORE = Key("job", "", "store")

_PHRASES = {
    "job": "the {detail}",
    "source": "the source option {detail}",
    "input": "the file {subject}",
    "parameter": "the parameter {subject}.{detail}",
    "file": "the content of {subject}",
    "code": "the code of {subject} (Python {detail})",
    "value": "the value `{detail}` in the code of {subject}",
    "plan": "the plan of {subject}",
    "model": "the model of {subject}",
    "store": "the attributes of {subject}",
    "array": "the {detail} of {subject}",
    "coordinate": "the coordinate {subject}",
}
_KINDS_OF_THE_JOB = ("source", "parameter", "code", "value", "model")
_LONGEST_SHOWN_ARRAY = 64

Facts = dict[Key, Any]
"""The values are JSON."""


@dataclass(frozen=True)
class Identity:
    facts: Facts
    defaults: frozenset[Key]
    """Parameters that have their default, and models' settings. A manifest that lacks one is older than it."""

    def to_json(self) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for key, value in self.facts.items():
            nested.setdefault(key.kind, {}).setdefault(key.subject, {})[key.detail] = value
        return nested


def facts_from_json(nested: Mapping[str, Any]) -> Facts:
    return {
        Key(kind, subject, detail): value
        for kind, subjects in nested.items()
        for subject, details in subjects.items()
        for detail, value in details.items()
    }


def parameters(workload: Workload) -> dict[str, Any]:
    """As JSON values without secrets. A large array stands as its digest."""
    return {name: _shown(value) for name, value in workload.model_dump().items()}


def _shown(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size > _LONGEST_SHOWN_ARRAY:
        return digest(value)
    return hide_secrets(strict_json(value))


def parameter_files(workload: Workload) -> list[Path]:
    """The paths that the parameters name, in lists and tables too."""
    return [path for _, value in workload for path in _paths_in(value)]


def _paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
        if value.suffix.lower() == ".shp":  # A Shapefile's columns, CRS and encoding lie beside it.
            sides = (
                value.with_suffix(case(end)) for end in (".dbf", ".prj", ".cpg") for case in (str, str.upper)
            )
            yield from filter(Path.is_file, sides)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)


def workload_facts(workloads: Sequence[Workload]) -> Facts:
    """Call it before the workloads plan, since planning runs their code."""
    facts: Facts = {WORKLOADS: sorted(workload.name for workload in workloads)}
    for workload in workloads:
        for name, value in parameters(workload).items():
            if name not in tunables(workload):
                facts[Key("parameter", workload.name, name)] = value
        for path in parameter_files(workload):
            if path.is_file():
                facts[Key("file", str(path), "content")] = file_digest(path)
        if not is_built_in(type(workload)):
            fingerprint = Fingerprinter(type(workload)).of_workload(workload)
            facts[Key("code", workload.name, PYTHON)] = fingerprint.code
            for name, value in fingerprint.values.items():
                facts[Key("value", workload.name, name)] = value
    return facts


def chain_facts(workloads: Sequence[Workload], saved: Sequence[str]) -> Facts:
    """In a chain the order counts, and which results are written."""
    *first, last = (workload.name for workload in workloads)
    return {
        WORKLOADS: [" then ".join([*(f"{name} (saved)" if name in saved else name for name in first), last])]
    }


def source_facts(source: Group) -> Facts:
    """How the source is read, and from which files. A Zarr store that is read whole has none of these facts."""
    facts: Facts = {Key("source", "", name): hide_secrets(value) for name, value in source.options.items()}
    for path in map(Path, option_files(source.options)):
        if path.is_file():
            facts[Key("file", str(path), "content")] = file_digest(path)
    files = [str(file) for file in source.files]
    if files:
        facts[Key("job", "", "list of files")] = digest(files)  # Their order matters too.
    return facts | {Key("input", file, "presence"): True for file in files}


def make_identity(of_workloads: Facts, store: str, seen: Observations, passes: Sequence[Pass]) -> Identity:
    facts = {STORE: str(store)} | of_workloads | dict(_store_facts(seen))
    defaults: set[Key] = set()
    labels = {variable.location: label for label, variable in seen.variables.items()}
    for work in passes:
        for variable in work.variables:
            if not variable.derived_from:
                facts |= _encoding_facts(labels.get(variable.location, variable.name), variable)
        for member in work.steps:
            facts |= _plan_facts(member)
            defaults |= {Key("parameter", member.name, name) for name in _at_default(member.workload)}
            defaults.add(Key("model", member.name, "settings"))
    return Identity(facts, frozenset(defaults))


def _at_default(workload: Workload) -> Iterator[str]:
    for name, field in type(workload).model_fields.items():
        if name not in workload.model_fields_set or _shown(getattr(workload, name)) == _shown(field.default):
            yield name


def _store_facts(seen: Observations) -> Iterator[tuple[Key, Any]]:
    for prefix, attributes in seen.store_attributes.items():
        yield Key("store", prefix.removesuffix("/") or "the store", "attributes"), attributes
    for label in sorted(seen.present | seen.variables.keys()):
        yield Key("array", label, "presence"), True
    for label, variable in seen.variables.items():
        packing = variable.packing
        details = {
            "shape": list(variable.shape),
            "chunks": list(variable.chunks),
            "type": str(variable.dtype),
            "dimensions": list(variable.dims),
            "attributes": digest(variable.attrs),
            "decoding": digest([str(packing.view), packing.missing, packing.scale, packing.offset]),
        }
        for detail, value in details.items():
            yield Key("array", label, detail), value
    for label, reads in seen.reads.items():
        yield Key("array", label, "values"), digest(sorted(set(reads)))
    for label, coordinate in seen.coordinates.items():
        yield Key("coordinate", label, "values"), coordinate


def _encoding_facts(label: str, variable: Variable) -> Facts:
    """The rest of an input's metadata, which decides what its chunks mean, and what an absent one does."""
    if variable.opener is not None:
        return {Key("array", label, "encoding"): digest(variable.opener.identity())}
    node = read_node(open_objects(variable.location))
    document = dict(node.document) if node else {}
    for known in ("shape", "chunks", "chunk_grid", "dtype", "data_type", "attributes", "dimension_names"):
        document.pop(known, None)
    fill = strict_json(document.pop("fill_value", None))
    return {Key("array", label, "fill value"): fill, Key("array", label, "encoding"): digest(document)}


def _plan_facts(member: Member) -> Facts:
    """What decides batches and results, for a plan that follows more than its parameters and the store."""
    plan = member.plan
    inputs = [
        [
            batch_input.variable.name,
            batch_input.dtype.name,
            batch_input.order,
            [[_selection(axis.selected), axis.halo, axis.boundary] for axis in batch_input.axes],
        ]
        for batch_input in member.inputs.values()
    ]
    outputs = {name: sink.identity(name) for sink in member.sinks for name in sink.outputs}
    facts = {
        Key("plan", member.name, "revision"): plan.revision,
        Key("plan", member.name, "layout"): digest([plan.split, inputs, outputs]),
    }
    if member.state_digest:
        facts[Key("model", member.name, "content")] = digest(member.state_digest)
        if member.setup and (settings := member.setup.settings()):
            facts[Key("model", member.name, "settings")] = digest(settings)
    # A built-in plan's floats follow from the other facts, but their last bits may differ between machines.
    if not is_built_in(type(member.workload)):
        constants = {} if plan.earlier else plan.constants  # Stand-ins may hold anything.
        contents = Fingerprinter(type(member.workload)).of_value([constants, plan.context])
        facts[Key("plan", member.name, "constants")] = contents
    return facts


def _selection(selected: Any) -> Any:
    return [selected.start, selected.stop, selected.step] if isinstance(selected, range) else digest(selected)


def differences(before: Facts, now: Identity) -> list[str]:
    """A sentence for each fact that changed, appeared or vanished."""
    shared = [key for key in before if key in now.facts]
    changed = list(_changes([key for key in shared if before[key] != now.facts[key]], before, now.facts))
    # Bytecode differs between Pythons, so the code of one cannot be held against another's.
    appeared = [
        key for key in now.facts if key not in before and key not in now.defaults and key.kind != "code"
    ]
    vanished = [key for key in before if key not in now.facts and key.kind != "code"]
    one_sided = [f"{_subject(key)} is new" for key in appeared]
    one_sided += [f"{_subject(key)} is gone" for key in vanished]
    if before.get(WORKLOADS) != now.facts[WORKLOADS]:
        one_sided = []  # They follow from that.
    return list(dict.fromkeys(changed + one_sided))


def _changes(keys: Sequence[Key], before: Facts, now: Facts) -> Iterator[str]:
    """A new shape is told in the words of its dimensions, and without all that follows from it."""
    resized = {key.subject for key in keys if key.kind == "array" and key.detail == "shape"}
    for key in sorted(keys, key=lambda key: key.detail != "shape"):
        sentence = describe_change(key, before[key], now[key])
        of_resized = key.kind in ("array", "coordinate") and key.subject in resized
        if of_resized and key.detail == "shape":
            yield sentence + _growth(now[key._replace(detail="dimensions")], before[key], now[key])
        elif of_resized and key.detail in ("chunks", "values", "encoding"):
            continue
        elif not (resized and key.kind == "plan" and key.detail == "layout"):
            yield sentence


def _growth(dims: Sequence[str], before: Sequence[int], now: Sequence[int]) -> str:
    if len(before) != len(now):
        return ""
    sides = [(dim, new - old) for dim, old, new in zip(dims, before, now, strict=True) if new != old]
    return "".join(f", {abs(more):,} {'more' if more > 0 else 'fewer'} along {dim!r}" for dim, more in sides)


def job_differences(before: Facts, now: Identity) -> list[str]:
    """Those differences that make it another job, and not the same job on an input that has changed."""
    shares_a_file = any(key.kind == "input" and key in now.facts for key in before)

    def of_the_job(facts: Facts) -> Facts:
        # A list of files goes by its first, and another may have come before that.
        keys = {WORKLOADS} if shares_a_file else {WORKLOADS, STORE}
        return {key: value for key, value in facts.items() if key in keys or key.kind in _KINDS_OF_THE_JOB}

    return differences(of_the_job(before), Identity(of_the_job(now.facts), now.defaults))


def facts_beside_the_input(facts: Facts) -> Facts:
    """What may change between two runs of one job, and then reaches every part: a topology, say, or a revision."""
    return {
        key: value
        for key, value in facts.items()
        if key.kind == "file" or (key.kind == "plan" and key.detail not in ("layout", "constants"))
    }


def describe_change(key: Key, before: Any, now: Any) -> str:
    if key.detail == "revision" and key.kind == "plan":
        return f"{key.subject} has been corrected since, and the results there are wrong for this input"
    if is_digest(now):
        return f"{phrase(key)} changed"
    return f"{phrase(key)} was {before!r:.200} and is now {now!r:.200}"


def phrase(key: Key) -> str:
    return _PHRASES.get(key.kind, "the {detail} of {subject}").format(**key._asdict())


def _subject(key: Key) -> str:
    return f"the array {key.subject}" if key.kind == "array" else phrase(key)


def uncompared_code(before: Facts, now: Identity) -> list[str]:
    """The workloads whose code was fingerprinted by another Python."""
    missing = [key.subject for key in before if key.kind == "code" and key not in now.facts]
    return [name for name in missing if Key("code", name, PYTHON) in now.facts]
