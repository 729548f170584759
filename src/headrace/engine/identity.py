"""What makes a job the same job: its workloads, their parameters, and all that planning saw of the store."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine.code import fingerprint
from headrace.engine.parts import Markers
from headrace.engine.passes import Pass
from headrace.engine.steps import Step
from headrace.outputs import Rows
from headrace.source import Coordinate, Source, Variable
from headrace.storage.locations import redact
from headrace.storage.opening import open_reader
from headrace.storage.tiles import strict_json
from headrace.workload import Workload

Identity = dict[str, Any]
"""Keys are phrases that a message can show; values are JSON."""


class WatchedSource:
    """A source that notes in `seen` what planning reads, so that a resumed run can tell if that changed."""

    def __init__(self, source: Source, seen: Identity, prefix: str = "") -> None:
        self._source, self._seen, self._prefix = source, seen, prefix

    @property
    def location(self) -> str:
        """Workloads put it in messages, so it holds no secret."""
        return redact(self._source.location)

    @property
    def attrs(self) -> Mapping[str, Any]:
        self._seen[f"the attributes of {self._prefix or 'the store'}"] = _digest(self._source.attrs)
        return self._source.attrs

    def names(self) -> list[str]:
        return self._source.names()

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def variable(self, name: str | None = None) -> Variable:
        found = self._source.variable(name)
        own = {"shape": list(found.shape), "chunks": list(found.chunks), "type": str(found.dtype)}
        own |= {"attributes": _digest([found.attrs, found.dims, repr(found.packing)])}
        self._seen |= {f"the {key} of {self._prefix}{found.name}": value for key, value in own.items()}
        return found

    def read(self, variable: Variable, index: Any = ...) -> NDArray[Any]:
        values = self._source.read(variable, index)
        key = f"the values of {self._prefix}{variable.name}"
        self._seen[key] = _digest([self._seen.get(key), _digest(values)])
        return values

    def coordinates(self, variable: Variable) -> dict[str, Coordinate]:
        found = self._source.coordinates(variable)
        for name, coordinate in found.items():
            self._seen[f"the coordinate {self._prefix}{name}"] = _digest(
                [_digest(coordinate.values), coordinate.attrs]
            )
        return found

    def open(self, location: str) -> Source:
        other = self._source.open(location)
        return WatchedSource(other, self._seen, f"{redact(other.location)}/")

    def warn(self, message: str) -> None:
        self._source.warn(message)


def parameters(workload: Workload) -> dict[str, Any]:
    """As JSON values; a large array stands as its digest."""
    return {
        name: _digest(value) if isinstance(value, np.ndarray) and value.size > 64 else _shown(value)
        for name, value in workload.model_dump().items()
    }


def _shown(value: Any) -> Any:
    return redact(value) if isinstance(value, str) else strict_json(value)


def job_identity(workloads: Sequence[Workload], store: str) -> Identity:
    identity: Identity = {
        "the workloads": [workload.name for workload in workloads],
        "the store": redact(store),
    }
    for workload in workloads:
        identity |= {
            f"the parameter {workload.name}.{name}": value for name, value in parameters(workload).items()
        }
        for _, value in workload:
            if isinstance(value, Path) and value.is_file():
                with value.open("rb") as file:
                    identity[f"the content of {value}"] = (
                        "digest " + hashlib.file_digest(file, "sha256").hexdigest()[:16]
                    )
        if code := fingerprint(type(workload)):
            # Bytecode differs between Pythons, and `differences` compares only what both sides have.
            identity[f"the code of {workload.name} (Python 3.{sys.version_info.minor})"] = _digest(code)
    return identity


def plan_identity(passes: Sequence[Pass]) -> Identity:
    """What decides the shape of batches and results, for a plan that follows more than its parameters."""
    identity = {}
    for member in (member for work in passes for member in work.members):
        inputs = [
            (feed.variable.name, feed.dtype, feed.order, [(a.extent, a.halo, a.boundary) for a in feed.axes])
            for feed in member.feeds.values()
        ]
        outputs = {
            name: out if isinstance(out, Rows) else type(out).__name__
            for name, out in member.plan.outputs.items()
        }
        identity[f"the plan of {member.name}"] = _digest([member.plan.split, inputs, outputs])
    return identity


def differences(before: Identity, now: Identity) -> list[str]:
    """Each changed entry, with both sides. One that only one side has follows from another's change."""
    return [
        f"{key} changed"
        if str(now[key]).startswith("digest ")
        else f"{key} was {old!r:.200} and is now {now[key]!r:.200}"
        for key, old in before.items()
        if key in now and now[key] != old
    ]


def changed_chunks(steps: Sequence[Step]) -> Iterator[str]:
    """For each variable, the first chunk that is no longer what a finished part read."""
    for step in steps:
        markers = Markers(step)
        finished = sorted(markers.finished())
        for number, variable in enumerate(step.work.variables):
            if step.is_staged(variable) or not finished:
                continue
            with closing(open_reader(variable)) as reader:
                for part in finished:
                    chunks, stamps = markers.stamps(part, number)
                    if len(changed := chunks[reader.stamps(chunks) != stamps]):
                        yield f"chunk {reader.key(changed[0])} of {variable.name} changed (in size or time)"
                        break


def _digest(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
        content = np.ascontiguousarray(value).tobytes() + repr(value.shape).encode()
    else:
        content = json.dumps(strict_json(value), sort_keys=True).encode()
    return "digest " + hashlib.sha256(content).hexdigest()[:16]
