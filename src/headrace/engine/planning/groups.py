"""Cutting a pass between the groups of a `GroupedPlan`, so that a new month's scenes touch only that month's parts."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from headrace.engine.planning.inputs import Axis, Indexes, PlannedInput
from headrace.engine.planning.passes import Pass
from headrace.workloads.grouped_plan import GroupedPlan


@dataclass(frozen=True, eq=False)
class GroupedAxis(Axis):
    """Regions count groups along it, and not positions."""

    starts: Indexes

    @property
    def extent(self) -> int:
        return len(self.starts) - 1

    @property
    def key(self) -> Hashable:
        return super().key, self.starts.tobytes()

    def widened(self, start: Any, stop: Any) -> tuple[Any, Any]:
        return self.starts[start], np.maximum(self.starts[stop], self.starts[start] + 1)


class _GroupedInput(PlannedInput):
    def array_bytes(self, lengths: Sequence[int]) -> int:
        starts = next(axis.starts for axis in self.axes if isinstance(axis, GroupedAxis))
        most_positions = (starts[lengths[0] :] - starts[: -lengths[0]]).max()
        return super().array_bytes([int(most_positions), *lengths[1:]])


def is_grouped(work: Pass) -> bool:
    return any(isinstance(axis, GroupedAxis) for axis in work.members[0].main.axes)


def by_groups(work: Pass) -> Pass | None:
    """The pass with the groups as its first split dimension, if it can be cut so."""
    member, plan = work.members[0], work.members[0].plan
    # A user's subclass inherits the plan, but its `compute` may expect every group.
    if len(work.members) > 1 or not isinstance(plan, GroupedPlan) or not member.is_built_in:
        return None
    inputs = {name: _grouped_input(each, plan) for name, each in member.inputs.items()}
    return Pass((replace(member, plan=replace(plan, split=(plan.dim, *plan.split)), inputs=inputs),))


def _grouped_input(batch_input: PlannedInput, plan: GroupedPlan) -> PlannedInput:
    axes: list[Axis] = []
    for dim, axis in zip(batch_input.variable.dims, batch_input.axes, strict=True):
        if dim == plan.dim:
            axes.append(GroupedAxis(axis.chunk, axis.selected, axis.halo, axis.boundary, 0, plan.starts))
        else:
            axes.append(axis if axis.split is None else replace(axis, split=axis.split + 1))
    values = {field.name: getattr(batch_input, field.name) for field in fields(batch_input)}
    values["axes"] = tuple(axes)
    return (_GroupedInput if plan.dim in batch_input.variable.dims else PlannedInput)(**values)
