"""Laying passes out as steps, after a staged copy where their batches need one.

A store with one date per chunk can need more than the budget for a single cell, because a cell holds every
date. The staged copy has the same dates in smaller tiles.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace import pieces
from headrace.devices.machine import Machine
from headrace.engine.planning.bands import with_joined_bands
from headrace.engine.planning.grid import Coverage, growing_dimension
from headrace.engine.planning.groups import by_groups, is_grouped
from headrace.engine.planning.growth import with_short_tail
from headrace.engine.planning.memory import Budget, lane_bytes, partial_bytes
from headrace.engine.planning.part_layout import SMALL_INPUT_BYTES, Layout, choose_layout, largest_divisor
from headrace.engine.planning.passes import Member, Pass, make_member, staged_name
from headrace.engine.planning.room import check_room
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step, unfinished_store
from headrace.engine.sinks.reductions import PARTIAL_COPIES
from headrace.errors import BudgetError
from headrace.settings import Settings
from headrace.source import DERIVED, Variable
from headrace.storage.opening import format_of
from headrace.storage.reader import ChunkFormat
from headrace.units import KiB, MiB, format_bytes
from headrace.workloads.general.copy import Copy

_STAGED_ARRAY = "data"


def layout_key(work: Pass) -> str:
    """The name of a pass's layout among the decisions."""
    return f"{work.name} by groups" if is_grouped(work) else work.name


class StepMaker:
    """Makes a job's steps. `decisions` records each choice, and one that is already there stands."""

    def __init__(
        self, folder: Path, machine: Machine, budget: Budget, settings: Settings, decisions: Mapping[str, Any]
    ) -> None:
        self.folder, self.machine, self.budget, self.settings = folder, machine, budget, settings
        self.decisions = dict(decisions)
        self._formats: dict[str, ChunkFormat] = {}
        self._chosen: dict[Pass, Step] = {}
        """The step of each pass whose layout was chosen here."""

    def steps(self, work: Pass) -> list[Step]:
        work = self._reading_staged_outputs(work)
        if work.name not in self.decisions:  # A run that is under way has taken some of its room already.
            check_room(work, self.budget, self.folder)
        self._check_finish_fits(work)
        staging = f"{work.name} staging"
        if staging not in self.decisions:
            grouped = self._grouped_step(work)
            if grouped:
                self.decisions[layout_key(grouped.work)] = asdict(grouped.layout)
                return [self._decoding_once(grouped)]
            self.decisions[staging] = self._staged_chunks(work)
        copies, staged = self._staged(work, self.decisions[staging])
        steps = [self._step(each, self.decisions.get(each.name)) for each in (*copies, staged)]
        self.decisions |= {step.name: asdict(step.layout) for step in steps}
        return [*steps[:-1], self._decoding_once(steps[-1])]

    def _decoding_once(self, step: Step) -> Step:
        work = with_joined_bands(step.work)
        return replace(
            step, work=work, formats={each.location: self._format(each) for each in work.variables}
        )

    def _reading_staged_outputs(self, work: Pass) -> Pass:
        """The pass with the place of each output that an earlier pass of its chain has staged."""
        if not any(variable.derived_from for variable in work.variables):
            return work
        return Pass(tuple(_with_variables(member, self._where_staged) for member in work.members))

    def _where_staged(self, variable: Variable) -> Variable:
        if not variable.derived_from:
            return variable
        workload, _, path = variable.location.removeprefix(DERIVED).partition("/")
        location = str(unfinished_store(self.folder, staged_name(workload)) / path)
        self._formats[location] = _staged_format(variable.dtype, list(variable.chunks))
        view = variable.opener and replace(
            variable.opener, variable=self._where_staged(variable.opener.variable)
        )
        return replace(variable, location=location, opener=view)

    def _step(self, work: Pass, saved: dict[str, Any] | None = None) -> Step:
        if saved:
            return self._new_step(work, saved)
        if work not in self._chosen:
            self._chosen[work] = self._new_step(work, None)
        return self._chosen[work]

    def _new_step(self, work: Pass, saved: dict[str, Any] | None) -> Step:
        layout = (
            Layout.from_json(saved) if saved else choose_layout(work, self.budget, self.settings.part_size)
        )
        formats = {variable.location: self._format(variable) for variable in work.variables}
        step, growing = Step(work, layout, formats, self.folder, budget=self.budget), growing_dimension(work)
        if saved or growing is None or self.settings.part_size:
            return step
        is_small = Coverage(work, layout.grid).once_bytes < SMALL_INPUT_BYTES
        return step if is_small and not self.settings.update else with_short_tail(step, growing)

    def _grouped_step(self, work: Pass) -> Step | None:
        """None if the pass has no groups, a chunk holds them all, or it would need a staged copy even so."""
        grouped = by_groups(work)
        if grouped is None:
            return None
        saved = self.decisions.get(layout_key(grouped))
        step = self._step(grouped, saved)
        return (
            step
            if saved or (step.layout.grid.cells[0] > 1 and self._share_of_budget(step) <= 1 / 2)
            else None
        )

    def _check_finish_fits(self, work: Pass) -> None:
        needed = sum(member.plan.finish_scratch_bytes for member in work.members)
        if needed > self.budget.host_bytes:
            raise BudgetError(
                f"{work.name} needs {format_bytes(needed)} of host memory to make its table, but the budget is "
                f"{format_bytes(self.budget.host_bytes)}. Raise --host-memory, or ask for a smaller result."
            )

    def _format(self, variable: Variable) -> ChunkFormat:
        if variable.location not in self._formats:
            self._formats[variable.location] = format_of(variable)
        return self._formats[variable.location]

    def _fitted_schedule(self, step: Step) -> Schedule:
        return step.scheduler(self.machine, self.budget).fit(Settings())

    def _share_of_budget(self, step: Step) -> float:
        """What a batch of one cell takes of the host's budget or of the device's, whichever is more."""
        grid, one = step.layout.grid, (1,) * len(step.work.split)
        lane = lane_bytes(Coverage(step.work, grid), one, step.formats, self.machine.kind, "host")
        partials = PARTIAL_COPIES * partial_bytes(step.work, grid.lengths(one))
        return max(lane / self.budget.batch_room_bytes, partials / self.budget.host_bytes)

    def _staged_chunks(self, work: Pass) -> list[list[int]]:
        """The chunks that each variable should be read in; none if the store's own will do."""
        step = self._step(work)
        coverage, one = Coverage(work, step.layout.grid), (1,) * len(work.split)
        if self._share_of_budget(step) <= 1 / 2:
            return []
        try:
            self._fitted_schedule(step)
        except BudgetError as refusal:
            # Smaller tiles do not help with one large chunk, unless it is the chunk's partials that are large.
            is_one_chunk = all(coverage.most_chunks(batch_input, one) == 1 for batch_input in work.fetches)
            if is_one_chunk and partial_bytes(work, coverage.grid.lengths(one)) <= coverage.cell_bytes:
                return []
            try:
                return self._small_enough(work)
            except BudgetError:
                raise refusal from None
        return []

    def _small_enough(self, work: Pass) -> list[list[int]]:
        """Halve the longest side of the tile until several batches fit."""
        main = work.members[0].main
        tile = {
            a.split: min(a.chunk, n)
            for a, n in zip(main.axes, main.variable.shape, strict=True)
            if a.split is not None
        }
        goal_share, last_share = min(1 / 8, 256 * MiB / self.budget.batch_room_bytes), math.inf
        while True:
            chunks = [_chunks_within_tile(work, variable, tile) for variable in _as_planned(work)]
            copies, staged = self._staged(work, chunks)
            step = self._step(staged)
            share = self._share_of_budget(step)
            longest = max(tile, key=lambda dim: tile[dim], default=None)
            # Cells grow again to fill a shard, so below some size smaller tiles hardly help.
            levelled = 0.9 * last_share <= share <= 1 / 2
            if share <= goal_share or levelled or longest is None or tile[longest] == 1:
                for each in (step, *map(self._step, copies)):
                    self._fitted_schedule(each)
                return chunks
            tile[longest], last_share = math.ceil(tile[longest] / 2), share

    def _staged(self, work: Pass, chunks: list[list[int]]) -> tuple[list[Pass], Pass]:
        """The passes that copy variables into these chunks, and `work` reading the copies."""
        copies = []
        moved = {variable.location: (variable.location, variable.chunks) for variable in work.variables}
        for number, (variable, lengths) in enumerate(zip(_as_planned(work), chunks, strict=False)):
            if tuple(lengths) != variable.chunks:
                name = f"{work.name} (staged copy {number + 1})"
                copy = Copy(
                    variable=variable.name, chunks=dict(zip(variable.dims, lengths, strict=True)), codec="lz4"
                )
                copies.append(
                    Pass((make_member(name, copy, copy.plan_for(variable, _STAGED_ARRAY), final=False),))
                )
                location = str(unfinished_store(self.folder, name) / _STAGED_ARRAY)
                moved[variable.location] = location, tuple(lengths)
                self._formats[location] = _staged_format(variable.dtype, lengths)
        return copies, Pass(
            tuple(_with_moved_inputs(member, moved) for member in work.members)
        ) if copies else work


def _as_planned(work: Pass) -> list[Variable]:
    """Its variables as the workloads saw them, so that a copy holds only what `bbox` and `dates` leave."""
    planned = {
        x.variable.location: x.variable for member in work.members for x in member.plan.inputs.values()
    }
    return [planned[each.location] if planned[each.location].window else each for each in work.variables]


def _with_moved_inputs(member: Member, moved: Mapping[str, tuple[str, tuple[int, ...]]]) -> Member:
    """The member with each input at another location, in other chunks."""

    def move(variable: Variable) -> Variable:
        location, chunks = moved[variable.location]
        if location == variable.location:
            return variable
        return replace(variable, location=location, chunks=chunks, opener=None, window=None)

    return _with_variables(member, move)


def _with_variables(member: Member, change: Callable[[Variable], Variable]) -> Member:
    inputs = {key: replace(each, variable=change(each.variable)) for key, each in member.plan.inputs.items()}
    changed = make_member(
        member.name, member.workload, replace(member.plan, inputs=inputs), final=member.final
    )
    return replace(member, plan=changed.plan, inputs=changed.inputs)


def _chunks_within_tile(work: Pass, variable: Variable, tile: Mapping[int, int]) -> list[int]:
    """Chunks no longer than the tile. Where they can divide the stored ones, copying decodes each once."""
    batch_input = next(each for each in work.inputs if each.variable.location == variable.location)
    chunks = []
    for axis, size in zip(batch_input.axes, variable.shape, strict=True):
        limit = min(size, size if axis.split is None else tile[axis.split])
        divisor = largest_divisor(axis.chunk, limit)
        chunks.append(limit if axis.chunk >= size or 2 * divisor < min(limit, axis.chunk) else divisor)
    same = all(
        min(old, size) == new for old, new, size in zip(variable.chunks, chunks, variable.shape, strict=True)
    )
    return list(variable.chunks) if same else chunks


def _staged_format(dtype: np.dtype[Any], chunks: list[int]) -> ChunkFormat:
    """What a reader will say of a staged copy, which does not exist yet when it is budgeted."""
    size = math.prod(chunks) * dtype.itemsize
    return ChunkFormat(
        dtype=dtype,
        order=tuple(range(len(chunks))),
        chunk_bytes=size,
        encoded_bytes=size + size // 64 + 1024,
        scratch_bytes=2 * size,
        codecs=("bytes", "blosc", "crc32c"),
        shards=None,
        direct=True,
        compressed=True,
        checksummed=True,
        device_kinds=frozenset({pieces.LZ4}),
        shuffled=True,
        reason="",
        piece_bytes=min(size, 256 * KiB),
    )
