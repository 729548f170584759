"""Stores that are too small to be worth an engine and a folder of their own.

Such a store goes through one of the shared lanes, and is summed in the order that it would be alone. Its parts stay
in memory, and its tables are committed at once as its record. So it is done wholly or not at all.
"""

import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.devices.cuda.nvml import read_gpu
from headrace.devices.machine import Machine, open_device
from headrace.each.records import StoreRecord, read_stamps, write_record
from headrace.engine import publish
from headrace.engine.attempt import emptiness_notice
from headrace.engine.card import Card, describe_briefly
from headrace.engine.metrics.record import Record, resident_bytes
from headrace.engine.metrics.summary import WorkerMetrics
from headrace.engine.pipeline.shared_lanes import HeldPart, SharedLanes
from headrace.engine.planning.grid import Coverage
from headrace.engine.planning.memory import Budget, budget_of, kept_bytes, partial_bytes
from headrace.engine.planning.passes import Member
from headrace.engine.planning.room import check_room
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Planned, lay_out
from headrace.engine.resume.checks import first_change
from headrace.engine.resume.digests import digest
from headrace.engine.resume.folder import Manifest
from headrace.engine.resume.markers import Stamps
from headrace.engine.sinks.base import Parts, Sink
from headrace.engine.sinks.reductions import ReductionSink
from headrace.engine.sinks.rows import RowsSink
from headrace.engine.sinks.spill import SavedArray
from headrace.errors import DeviceMemoryError, InputError, TransientError
from headrace.settings import Settings
from headrace.source import Source
from headrace.storage.writing.durable import sync, writing
from headrace.storage.writing.tables import arrow_tables
from headrace.units import MiB
from headrace.workload import Columns, Finished

_MOST_INPUT_BYTES, _MOST_TABLE_BYTES = 256 * MiB, 16 * MiB
_MOST_FINISHING_BYTES = 128 * MiB
"""A `finish` that needs more, as for a large eigenproblem, should have all the cores too."""
_SAVED_SECONDS = 0.02
"""What each store saves. The run may end with one store on one core, and that must not take longer than all save."""
_CORE_SECONDS = (0.1, 2.0)
"""A store that is quicker than the first on one core is always small, and one slower than the second never."""
_MOST_LANES = 32
_FULL_BATCHES = Settings(batch_size="8MiB")
_FLUSH_SECONDS = 0.25
"""The records' names are flushed together, and the process's memory is looked at, once in this time."""


class Outcome(NamedTuple):
    card: Card
    metrics: WorkerMetrics


class SmallRun(NamedTuple):
    planned: Planned
    steps: list[Step]
    schedules: list[Schedule]
    decisions: dict[str, Any]
    input_bytes: int


class _LargeTablesError(Exception):
    """A small input has given more rows than a record should hold."""


class SmallStores:
    """Runs the small ones among `store_count` stores. Many threads may use it at once."""

    def __init__(
        self,
        machine: Machine,
        settings: Settings,
        preferred: Settings | None,
        store_count: int,
        temporaries: Path,
    ) -> None:
        self._machine, self._settings, self._preferred = machine, settings, preferred
        self._budget, self._temporaries = budget_of(machine, settings), temporaries
        self._most_core_seconds = min(max(store_count * _SAVED_SECONDS, _CORE_SECONDS[0]), _CORE_SECONDS[1])
        lanes = min(self._budget.cores, _MOST_LANES) if settings.prefetch is None else settings.prefetch + 1
        self.lane_count = min(lanes, settings.readers or lanes, store_count)
        self._lanes = SharedLanes(open_device(machine.devices[0]), settings, self.lane_count)
        self._lock = threading.Lock()
        self._unflushed: set[Path] = set()
        self._next_flush = 0.0

    def fit(self, planned: Planned) -> SmallRun | None:
        """None unless the store is small, and every lane could carry one like it within the budget."""
        passes, budget = planned.passes, self._budget
        core_seconds = sum(work.once_bytes / work.core_bytes_per_second for work in passes)
        if core_seconds > self._most_core_seconds or any(
            work.once_bytes > _MOST_INPUT_BYTES for work in passes
        ):
            return None
        if any(type(sink) not in (RowsSink, ReductionSink) for work in passes for sink in work.sinks):
            return None
        steps, decisions = lay_out(planned, self._machine, budget, {})
        # Whoever sets the size of parts wants them committed one by one.
        is_cut = self._settings.part_size and any(step.layout.grid.parts_total > 1 for step in steps)
        if is_cut or any(step.layout.arrays for step in steps):
            return None
        schedules = [self._schedule(step) for step in steps]
        if not all(map(self._fits_every_lane, steps, schedules)):
            return None
        input_bytes = sum(Coverage(step.work, step.layout.grid).input_bytes for step in steps)
        return SmallRun(planned, steps, schedules, decisions, input_bytes)

    def run(self, small: SmallRun, number: int, folder: Path) -> Outcome | None:
        """Commit the store's record. None if the store must run as a large one does, which retries and spills."""
        planned, source = small.planned, small.planned.source
        try:
            held = self._stream(small, number)
            tables, facts = _finish(small.steps, held, source)
        except (TransientError, DeviceMemoryError, _LargeTablesError):
            return None
        begun, results = time.perf_counter(), list(tables)
        card = describe_briefly(planned.job, source, small.steps, results, facts)
        card |= {"status": "complete", "parts_resumed": 0, "input_bytes": small.input_bytes}
        card["strict"] = self._settings.strict
        manifest = Manifest(planned.identity.to_json(), self._machine.kind, small.decisions, results)
        record = StoreRecord(manifest, card, _frame_digests(small.steps))
        write_record(folder, record, tables, _stamps(small.steps, held), self._temporaries)
        metrics = WorkerMetrics(self._lanes.device.label, Record(number), card["parts_total"])
        for part in itertools.chain(*held.values()):
            metrics.record.add(part.record)
        self._now_and_then(folder.parent, metrics)
        track = f"commit {threading.current_thread().name.rpartition('_')[2]}"
        metrics.record.span("commit", track, begun, time.perf_counter())
        return Outcome(card, metrics)

    def vacated(self) -> AbstractContextManager[None]:
        """For a large store, which needs the whole budget."""
        return self._lanes.vacated()

    def stop(self) -> None:
        self._lanes.stop()

    def close(self) -> None:
        """Call it once every `run` has ended."""
        self._lanes.close()
        self._flush()

    def _schedule(self, step: Step) -> Schedule:
        """A run alone cuts small batches to keep its cores busy. Here that is only needed to get the same sums."""
        gives_only_rows = all(
            member.final
            and member.is_built_in
            and not (member.table or member.further_tables or member.setup)
            for member in step.work.members
        )
        is_free = gives_only_rows and self._machine.kind == "cpu"
        preferred = self._preferred or (_FULL_BATCHES if is_free else None)
        return step.scheduler(self._machine, self._budget).for_one_lane(self._settings, preferred)

    def _fits_every_lane(self, step: Step, schedule: Schedule) -> bool:
        work, grid, budget = step.work, step.layout.grid, self._budget
        room_bytes = min(budget.host_bytes // self.lane_count, _MOST_FINISHING_BYTES)
        try:
            check_room(work, Budget(room_bytes, budget.batch_room_bytes // self.lane_count, 1), step.folder)
        except InputError:
            return False
        held_bytes = kept_bytes(work, work.extent) + grid.parts_total * partial_bytes(
            work, grid.lengths(grid.part)
        )
        finishing_bytes = sum(member.plan.finish_scratch_bytes for member in work.members)
        shared_bytes = (self.lane_count - 1) * sum(member.state_bytes for member in work.members)  # Models.
        host_bytes = self.lane_count * (schedule.host_bytes + held_bytes + finishing_bytes) - shared_bytes
        device_bytes = self.lane_count * schedule.device_bytes - shared_bytes
        return host_bytes <= budget.host_bytes and device_bytes <= budget.device_bytes

    def _stream(self, small: SmallRun, number: int) -> dict[str, list[HeldPart]]:
        """Each step's parts, by its name."""
        source, held = small.planned.source, dict[str, list[HeldPart]]()
        for step, schedule in zip(small.steps, small.schedules, strict=True):
            for notice in schedule.notices:
                source.warn(notice)
            step = publish.with_earlier_results(step, small.steps, source, _readers(small.steps, held))
            held[step.name] = self._lanes.run(step, schedule, number)
            counts = [part.record.counts for part in held[step.name]]
            if all(0 < each["chunks"] == each["filled_chunks"] for each in counts):
                source.warn(emptiness_notice(step))
        return held

    def _now_and_then(self, records: Path, metrics: WorkerMetrics) -> None:
        with self._lock:
            self._unflushed.add(records)
            if time.perf_counter() < self._next_flush:
                return
            self._next_flush = time.perf_counter() + _FLUSH_SECONDS
        self._flush()
        device = self._lanes.device
        with device.bound():
            metrics.peak_device_bytes, reading = device.used_bytes(), read_gpu(device.label)
        metrics.peak_host_bytes, metrics.readings = resident_bytes(), [reading] if reading else []

    def _flush(self) -> None:
        with self._lock:
            folders, self._unflushed = self._unflushed, set()
        for folder in folders:
            with writing(folder):
                sync(folder)


def changes_since(record: StoreRecord, folder: Path, planned: Planned, machine: Machine) -> list[str]:
    """A sentence for each way in which the store is not the one that its record is of."""
    changes = planned.differences(record.manifest)
    if changes:
        return changes
    steps, _ = lay_out(planned, machine, budget_of(machine, planned.job.settings), record.manifest.decisions)
    for step in steps:
        for number, variable in enumerate(step.work.variables):
            changes += first_change(variable, [read_stamps(folder, f"{step.name}/{number}")])
    other_frames = [name for name, now in _frame_digests(steps).items() if record.frames.get(name) != now]
    return list(dict.fromkeys(changes)) or [f"the values of {name} changed" for name in other_frames]


def _frame_digests(steps: Sequence[Step]) -> dict[str, str]:
    """They show other frames in a file whose size and time are the same."""
    openers = {each.name: each.opener for step in steps for each in step.work.variables if each.opener}
    indexes = {name: opener.by_row() for name, opener in openers.items() if opener.growing_files()}
    return {name: digest(index.rows) for name, index in indexes.items() if index}


def _stamps(steps: Sequence[Step], held: Mapping[str, list[HeldPart]]) -> dict[str, Stamps]:
    stamps = {}
    for step in steps:
        for number in range(len(step.work.variables)):
            chunks, values = zip(*(part.stamps[number] for part in held[step.name]), strict=True)
            stamps[f"{step.name}/{number}"] = np.concatenate(chunks), np.concatenate(values)
    return stamps


def _finish(
    steps: list[Step], held: Mapping[str, list[HeldPart]], source: Source
) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """Each table in Arrow's form by its file's name, and each workload's facts."""
    readers, tables, facts = _readers(steps, held), dict[str, list[Any]](), {}
    for step in steps:
        _warn_of_findings(step, held[step.name], source)
        step = publish.with_earlier_results(step, steps, source, readers)
        for member in (member for member in step.work.members if member.final):
            finished = publish.finish(step, member, source, readers[step.name])
            tables |= _tables(member, finished, readers[step.name], source)
            facts[member.name] = finished.facts
            for warning in finished.warnings:
                source.warn(warning)
    return tables, facts


def _warn_of_findings(step: Step, parts: Sequence[HeldPart], source: Source) -> None:
    findings = Counter[tuple[str, str]]()
    for part in parts:
        findings.update(part.record.findings)
    for variable in step.work.variables:
        if step.formats[variable.location].finishes:
            own = {name: count for (where, name), count in findings.items() if where == variable.location}
            for warning in variable.opener.warnings(Counter(own)):
                source.warn(warning)


def _tables(
    member: Member, finished: Finished, parts: publish.PartsOfSink, source: Source
) -> dict[str, list[Any]]:
    blocks: dict[str, Iterable[Columns]] = {
        member.result(sink): sink.blocks(parts(sink)) for sink in member.sinks if isinstance(sink, RowsSink)
    }
    blocks |= {
        name: [columns] for name, columns in publish.tables_from_finish(member, finished, source).items()
    }
    tables, note, size_bytes = {name: list[Any]() for name in blocks}, publish.about(member), 0
    for name in blocks:
        for table in arrow_tables(blocks[name], note):
            size_bytes += table.get_total_buffer_size()
            if size_bytes > _MOST_TABLE_BYTES:
                raise _LargeTablesError
            tables[name].append(table)
    return tables


def _readers(steps: Sequence[Step], held: Mapping[str, list[HeldPart]]) -> dict[str, publish.PartsOfSink]:
    return {
        step.name: functools.partial(_parts, step, held[step.name]) for step in steps if step.name in held
    }


def _parts(step: Step, parts: Sequence[HeldPart], sink: Sink[Any]) -> Parts:
    """Copies, as markers would give, since a workload's `finish` may work in place and be called again."""
    for number, part in enumerate(parts):
        yield (
            step.sides(number),
            {name: tuple(_copies(part.arrays[sink.member, name])) for name in sink.outputs},
        )


def _copies(arrays: Iterable[Any]) -> Iterator[Any]:
    return (array if isinstance(array, SavedArray) else np.array(array, order="C") for array in arrays)
