"""A step's results: creating its arrays, and gathering its parts into tables."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.engine.planning.passes import Member, Pass, earlier_name
from headrace.engine.planning.step import Step
from headrace.engine.resume.identity import parameters
from headrace.engine.resume.markers import Markers
from headrace.engine.sinks.base import Parts, Sink
from headrace.engine.sinks.spill import SavedPartial, loaded
from headrace.errors import WorkloadError, users_code
from headrace.source import Source
from headrace.storage import versions
from headrace.storage.writing import tiles
from headrace.storage.writing.durable import writing
from headrace.storage.writing.tables import write_table
from headrace.units import format_bytes
from headrace.workload import Columns, Finished

_GATHERING_SHARES = 16
"""The last merge keeps one such share of the budget in memory, and needs a few more while it works."""

PartsOfSink = Callable[[Sink[Any]], Parts]


def about(member: Member) -> dict[str, Any]:
    """The note that each result file carries."""
    note = {
        "format": versions.RESULT_NOTE,
        "workload": member.workload.name,
        "params": parameters(member.workload),
    }
    return note | dict(tiles.strict_json(member.plan.attrs))


def create_outputs(step: Step) -> None:
    """Create the folders and the empty stores that an engine writes into."""
    with writing(step.folder):
        for folder in (Markers(step).folder, step.temporaries):
            folder.mkdir(parents=True, exist_ok=True)
        for member in step.work.members:
            create_member_outputs(step, member)
        tiles.sync_names([Markers(step).folder.parent], step.folder.parent)


def create_member_outputs(step: Step, member: Member) -> None:
    for sink in member.sinks:
        sink.create(step.destination(member), about(member))


def finish(step: Step, member: Member, source: Source, parts: PartsOfSink | None = None) -> Finished:
    """Merge a member's outputs over all parts, by default from their markers, and let the workload finish."""
    parts = parts or Markers(step).all_parts
    held_bytes = step.budget.host_bytes // _GATHERING_SHARES // len(step.work.members)
    merged: dict[str, SavedPartial] = {}
    for sink in member.sinks:
        merged |= sink.merge(parts(sink), step.destination(member), held_bytes)
    if not member.plan.finish_in_slices:
        size_bytes = sum(array.nbytes for partial in merged.values() for array in partial)
        if size_bytes > step.budget.host_bytes:
            source.warn(
                f"The merged reductions of {member.name} take {format_bytes(size_bytes)}, which is more than the "
                f"budget of {format_bytes(step.budget.host_bytes)}, and its `finish` gets them whole. "
                "Raise --host-memory, or let its plan set finish_in_slices."
            )
        merged = {name: loaded(partial) for name, partial in merged.items()}
    with users_code(f"Finishing {member.name}"):
        if member.fusion:
            return member.fusion.finish(member, merged, source)
        return member.workload.finish(merged, member.plan, source)


def with_earlier_results(
    step: Step, steps: list[Step], source: Source, held: Mapping[str, PartsOfSink] | None = None
) -> Step:
    """The step with its constants filled in from the passes that ran for that purpose.

    `held` has the parts of those steps, by name, that left no markers.
    """
    if not any(member.plan.earlier for member in step.work.members):
        return step
    members = []
    for member in step.work.members:
        if member.plan.earlier:
            earlier = next(each for each in steps if each.name == earlier_name(member))
            earlier = with_earlier_results(earlier, steps, source, held)
            columns = finish(earlier, earlier.work.members[0], source, (held or {}).get(earlier.name)).columns
            member = with_constants(member, columns, source)
        members.append(member)
    return replace(step, work=Pass(tuple(members)))


def with_constants(member: Member, columns: Mapping[str, Any], source: Source) -> Member:
    """The member with its stand-ins replaced by the columns of its earlier pass."""
    stand_ins = member.plan.constants
    unused = [name for name in columns if name not in stand_ins]
    unreplaced = [name for name in stand_ins if name not in columns]
    if len(unused) == len(columns):
        raise WorkloadError(
            f"The earlier pass of {member.name} gives the columns {unused}, but its plan has the constants "
            f"{unreplaced}. Give a constant the name of the column that is to replace it."
        )
    if unused and unreplaced:
        source.warn(
            f"The columns {unused} of the earlier pass of {member.name} match no constant, and the constants "
            f"{unreplaced} keep the values that they were planned with. Check the names."
        )
    constants = {name: columns.get(name, value) for name, value in stand_ins.items()}
    return replace(member, plan=replace(member.plan, constants=constants))


def publish_all(step: Step, source: Source, out: Path) -> dict[str, Finished]:
    """Finish each member whose outputs are results. Writing one overlaps with finishing the next."""
    finished, writes = {}, []
    members = [member for member in step.work.members if member.final]
    with ThreadPoolExecutor(thread_name_prefix="headrace publish") as threads:
        for member in members:
            finished[member.name] = finish(step, member, source)
            tables = tables_from_finish(member, finished[member.name], source)
            if member is members[-1]:  # Only this thread can use again the memory that merging has freed.
                _publish(step, member, tables, out)
            else:
                writes.append(threads.submit(_publish, step, member, tables, out))
    for write in writes:
        write.result()
    return finished


def tables_from_finish(member: Member, finished: Finished, source: Source) -> dict[str, Columns]:
    """The checked columns of each table that no sink writes, by its file's name."""
    if not member.table and finished.columns:
        source.warn(
            f"The table of {member.name} holds its rows, so the columns "
            f"{list(finished.columns)} from its `finish` are not written. Return them as facts."
        )
    if finished.tables.keys() != member.further_tables.keys():
        raise WorkloadError(
            f"The `finish` of {member.name} gives the further tables {list(finished.tables)}, but its plan has "
            f"tables={list(member.plan.tables)}. Name the same ones in both."
        )
    tables = {}
    if member.table and (finished.columns or not any(sink.suffix for sink in member.sinks)):
        tables[member.table] = finished.columns
    tables |= {file: finished.tables[name] for name, file in member.further_tables.items()}
    for file, columns in tables.items():
        shapes = {name: np.shape(column) for name, column in columns.items()}
        if len({shape[:1] for shape in shapes.values()} - {()}) != 1 or () in shapes.values():
            raise WorkloadError(
                f"The columns of {Path(file).stem} have the shapes {shapes}. Make `finish` give them one length."
            )
    return tables


def _publish(step: Step, member: Member, tables: Mapping[str, Columns], out: Path) -> None:
    """Put a member's results in the output folder."""
    for file, columns in tables.items():
        write_table(out / file, [columns], 0, about(member), step.temporaries)
    for sink in (sink for sink in member.sinks if sink.suffix):
        parts = Markers(step).all_parts(sink)
        sink.publish(parts, step.destination(member), out / member.result(sink), about(member))
