"""What each part rests on: all that reaches `compute` for its region, apart from the stamps in its marker.

The identity says whether anything has changed since a run. The basis says which parts that change reaches.
"""

import inspect
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.devices.gather import OUTSIDE, Positions
from headrace.engine.planning.inputs import PlannedInput, Region
from headrace.engine.planning.passes import Member
from headrace.engine.planning.step import Step
from headrace.engine.resume.code_fingerprint import ValueDigests, is_built_in
from headrace.engine.resume.digests import digest
from headrace.engine.resume.identity import Identity, Key, facts_beside_the_input
from headrace.engine.resume.watched_source import Observations
from headrace.errors import InputError, users_code
from headrace.storage import versions
from headrace.storage.writing.durable import write_text, writing
from headrace.workload import Workload

FILE = "basis.json"
"""It lies among the folders of markers, and goes when they do."""

Columns = dict[Key, list[Any]]
"""For each thing that parts rest on: a JSON value for each part, or one for all of them."""


@dataclass(frozen=True)
class Basis:
    """Of one step."""

    columns: Columns
    files: dict[str, list[int]]
    """The size and the stamp of each file that may be appended to."""

    def differences(self, part: int, before: "Basis", part_before: int) -> list[Key]:
        keys = self.columns | before.columns
        return [key for key in keys if self.value(key, part) != before.value(key, part_before)]

    def value(self, key: Key, part: int) -> Any:
        values = self.columns.get(key, [None])
        return values[part if len(values) > 1 else 0]

    def rewritten_files(self, now: Mapping[str, list[int]]) -> set[str]:
        """Those that have changed since in another way than by growing."""
        return {
            file
            for file, (size_bytes, stamp) in self.files.items()
            if file in now and now[file][1] != stamp and now[file][0] <= size_bytes
        }


def read_bases(parts: Path) -> dict[str, Basis]:
    """By step. A file that is absent, damaged or of another format has none."""
    try:
        saved = json.loads((parts / FILE).read_bytes())
        if saved["format"] != versions.BASIS:
            return {}
        return {
            name: Basis({Key(*key): values for key, values in step["columns"]}, step["files"])
            for name, step in saved["steps"].items()
        }
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def write_bases(parts: Path, bases: Mapping[str, Basis], *, durably: bool = True) -> None:
    steps = {
        name: {"columns": list(basis.columns.items()), "files": basis.files} for name, basis in bases.items()
    }
    text = json.dumps({"format": versions.BASIS, "steps": steps})
    with writing(parts / FILE):
        parts.mkdir(exist_ok=True)
        if durably:
            write_text(parts / FILE, text)
        else:
            (parts / FILE).write_text(text, "utf-8")


def make_basis(step: Step, identity: Identity, seen: Observations) -> Basis:
    grid, work = step.layout.grid, step.work
    regions = [grid.part_region(part) for part in range(grid.parts_total)]
    columns: Columns = {}
    for batch_input in work.inputs:
        for dim, axis in zip(batch_input.variable.dims, batch_input.axes, strict=True):
            if axis.split is None:
                columns[Key("whole", batch_input.variable.name, dim)] = [axis.extent]
    for key, value in facts_beside_the_input(identity.facts).items():
        if key.kind != "plan" or any(key.subject == member.name for member in work.steps):
            columns[key] = [value]
    labels = {variable.location: label for label, variable in seen.variables.items()}
    for member in work.members:
        columns |= _plan_columns(step, member, regions, identity)
        for name, batch_input in member.inputs.items():
            label = labels.get(batch_input.variable.location, batch_input.variable.name)
            encoding = [identity.facts.get(Key("array", label, each)) for each in ("encoding", "fill value")]
            key = Key("reads", batch_input.variable.name, f"{member.name}.{name}")
            columns[key] = list(_input_digests(step, batch_input, encoding, regions))
    columns = {
        key: values[:1] if values.count(values[0]) == len(values) else values
        for key, values in columns.items()
    }
    return Basis(columns, growing_files(step))


def growing_files(step: Step) -> dict[str, list[int]]:
    openers = [variable.opener for variable in step.work.variables if variable.opener]
    return {file: state for opener in openers for file, state in opener.growing_files().items()}


def _plan_columns(step: Step, member: Member, regions: Sequence[Region], identity: Identity) -> Columns:
    outputs = [[name, _output_form(step, member, name)] for name in member.plan.outputs]
    columns: Columns = {Key("outputs", member.name, ""): [digest([member.plan.split, outputs])]}
    if member.plan.earlier:  # Its constants are only stand-ins.
        return columns | {Key("earlier", member.name, ""): [digest(identity.to_json())]}
    places = [dict(zip(member.plan.split, region, strict=True)) for region in regions]
    if member.fusion is None:
        return columns | _use_columns(member, places, identity)
    for each in member.steps:
        columns |= _use_columns(each, [member.fusion.sides(each, sides) for sides in places], identity)
    for sides in places:
        for variable, name, (form, *positions) in member.fusion.derived_reads(sides):
            taken = digest([form, [_positions_digest(along, None) for along in positions]])
            columns.setdefault(Key("reads", variable, name), []).append(taken)
    return columns


def _use_columns(member: Member, places: Sequence[Mapping[str, slice]], identity: Identity) -> Columns:
    """What a workload uses of its plan, for each part."""
    plan, workload, digests = member.plan, member.workload, ValueDigests(type(member.workload))
    rests_on, columns = _trusted_rests_on(type(workload)), Columns()
    asked = places[:1] if rests_on is Workload.rests_on else places
    for part, sides in enumerate(asked):
        with users_code(f"The rests_on of {member.name}", InputError):
            used = dict(rests_on(workload, plan, sides))
        for name, value in (used | (workload.__pydantic_private__ or {})).items():
            key = Key("uses", member.name, str(name))
            if key not in columns:
                columns[key] = [None] * len(asked)
            columns[key][part] = digests.of(value)
    if digests.opaque:
        columns[Key("opaque", member.name, digests.opaque)] = [digest(identity.to_json())]
    return columns


def _trusted_rests_on(cls: type[Workload]) -> Callable[..., Mapping[str, Any]]:
    """A user's subclass of a built-in workload may use more of the plan than its parent says."""
    has_built_in_parent = any(
        is_built_in(base) and issubclass(base, Workload) and not inspect.isabstract(base)
        for base in cls.__mro__[1:]
    )
    is_inherited = cls.rests_on.__module__.startswith("headrace.")
    return (
        Workload.rests_on if has_built_in_parent and is_inherited and not is_built_in(cls) else cls.rests_on
    )


def _output_form(step: Step, member: Member, name: str) -> list[Any]:
    """What a part's share of the output looks like, whatever the lengths of the split dimensions."""
    array = step.layout.arrays.get(member.name, {}).get(name)
    if array is None:
        return next(sink for sink in member.sinks if name in sink.outputs).identity(name)
    sizes = [None if dim in step.work.split else n for dim, n in zip(array.dims, array.shape, strict=True)]
    return [array.dims, sizes, array.dtype, array.codec, getattr(member.plan.outputs[name], "fill", None)]


def _input_digests(
    step: Step, batch_input: PlannedInput, encoding: Any, regions: Sequence[Region]
) -> Iterator[str]:
    """For each region: which stored values it reads, and how they are decoded."""
    variable, packing = batch_input.variable, batch_input.packing
    by_row = variable.opener.by_row() if variable.opener else None
    place = None if variable.opener or step.is_staged(variable) else str(variable.location)
    common = digest(
        [
            by_row.common if by_row else [place, variable.chunks, encoding],
            [str(variable.dtype), str(batch_input.dtype), batch_input.order, batch_input.outside],
            [str(packing.view), packing.missing, packing.scale, packing.offset],
            bool(step.formats[variable.location].finishes),
        ]
    )
    known: dict[Hashable, str] = {}
    for region in regions:
        sides = [common]
        for number, axis in enumerate(batch_input.axes):
            side = slice(0, axis.extent) if axis.split is None else region[axis.split]
            key = number, side.start, side.stop
            if key not in known:
                positions = axis.stored(side.start, side.stop)
                rows = by_row.rows if by_row and number == 0 else None
                known[key] = _positions_digest(positions, rows)
            sides.append(known[key])
        yield digest(sides)


def _positions_digest(positions: Positions, rows: Any) -> str:
    """With `rows`, what lies at the positions counts, and not their numbers."""
    if rows is None:
        run = positions.run
        return digest([digest(positions.head), [run.start, len(run), run.step], digest(positions.tail)])
    listed = positions.listed()
    return digest([digest(np.flatnonzero(listed == OUTSIDE)), digest(rows[listed[listed != OUTSIDE]])])
