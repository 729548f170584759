"""Putting a part together from its batches, and committing it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine.metrics.record import Record
from headrace.engine.planning.inputs import Indexes
from headrace.engine.planning.step import Step
from headrace.engine.resume.markers import Markers, Stamps
from headrace.engine.sinks.base import Collector, Key, Sink
from headrace.engine.sinks.spill import SavedPartial, SpillFile, memory_bytes
from headrace.storage.writing.tiles import sync_names


@dataclass(frozen=True)
class Outcome:
    """What one batch leaves on the host."""

    arrays: dict[Key, SavedPartial]
    """Rows, and the partials of reductions."""
    stamps: list[tuple[str, Indexes, NDArray[np.uint64]]]
    folders: set[Path]
    """Where it wrote objects."""
    record: Record


class PartMerger:
    """Hands a part's batches to the sinks' collectors in index order, whatever order they finish in."""

    def __init__(self, step: Step, record: Record) -> None:
        self.step, self.record = step, record
        self._sinks: dict[Key, Sink[Any]] = {}
        self._collectors: dict[Key, Collector] = {}
        share_bytes = step.budget.held_bytes // len(step.work.members)
        for member in step.work.members:
            destination = step.destination(member)
            for sink in member.sinks:
                for name in filter(sink.array_count, sink.outputs):
                    self._sinks[member.name, name] = sink
                    self._collectors[member.name, name] = sink.collector(name, destination, share_bytes)
        self._next = 0
        self._early: dict[int, Outcome] = {}
        """Batches that finished before an earlier one."""
        self._early_bytes = 0
        self._early_file: SpillFile | None = None
        self._stamps: dict[str, list[Stamps]] = defaultdict(list)
        self._folders: set[Path] = set()

    def add(self, number: int, outcome: Outcome) -> None:
        """Takes the arrays out of `outcome`, so that they are freed as soon as they are merged."""
        arrays = outcome.arrays
        for key, sink in self._sinks.items():
            arrays[key] = sink.normalised(key[1], arrays[key])
        has_room = self._early_bytes + _memory_bytes(outcome) <= self.step.budget.held_bytes
        if number != self._next and not has_room:
            self._early_file = self._early_file or SpillFile(self.step.folder)
            for key in arrays:
                arrays[key] = self._early_file.save_all(arrays[key])
        self._early[number] = outcome
        self._early_bytes += _memory_bytes(outcome)
        while self._next in self._early:
            self._merge(self._early.pop(self._next))
            self._next += 1
        if not self._early:
            self._early_file = None

    def _merge(self, outcome: Outcome) -> None:
        self._early_bytes -= _memory_bytes(outcome)
        for key, collector in self._collectors.items():
            collector.add(outcome.arrays.pop(key))
        for location, chunks, stamps in outcome.stamps:
            self._stamps[location].append((chunks, stamps))
        self._folders |= outcome.folders
        self.record.add(outcome.record)

    def commit(self, markers: Markers, part: int) -> None:
        """The part's objects are durable before its marker is. The merger is empty afterwards."""
        sync_names(self._folders, self.step.folder)
        markers.publish(part, *self.take(), self.record.findings)

    def take(self) -> tuple[dict[Key, SavedPartial], list[Stamps]]:
        """The part's outputs, and each variable's stamps. The merger is empty afterwards."""
        arrays = {key: self._collectors.pop(key).for_marker() for key in self._sinks}
        stamps = []
        for variable in self.step.work.variables:
            chunks, values = zip(*self._stamps.pop(variable.location), strict=True)
            stamps.append((np.concatenate(chunks), np.concatenate(values)))
        return arrays, stamps


def _memory_bytes(outcome: Outcome) -> int:
    return sum(map(memory_bytes, outcome.arrays.values()))
