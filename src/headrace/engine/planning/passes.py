"""Planning workloads, and grouping those that can share one read of the store into a pass."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from headrace.engine.planning.inputs import Indexes, PlannedInput, plan_input
from headrace.engine.sinks.base import Sides, Sink
from headrace.engine.sinks.registry import sink_class
from headrace.errors import InputError, users_code
from headrace.outputs import Partial, Tiles
from headrace.source import Source, Variable
from headrace.workload import Array, Finished, Plan, Workload
from headrace.workloads.models.setup import Setup, new_setup


class Fused(Protocol):
    """The workloads of a chain that give a member's outputs. `engine.chain.fusion.Fusion` describes each method."""

    @property
    def steps(self) -> tuple["Member", ...]: ...

    def sides(self, step: "Member", region: Sides) -> dict[str, slice]: ...

    def compute(
        self,
        member: "Member",
        device: Any,
        inputs: Mapping[str, Array],
        constants: Mapping[str, Array],
        region: Sides,
        computed: dict[str, Any],
    ) -> dict[str, tuple[Array, ...]]: ...

    def derived_reads(self, region: Sides) -> Iterator[tuple[str, str, list[Any]]]: ...

    def finish(self, member: "Member", merged: Mapping[str, Partial], source: Source) -> Finished: ...


@dataclass(frozen=True, eq=False)
class Member:
    """A planned workload."""

    name: str
    """The workload's name; for a pass that only serves a later one, a name that no workload can have."""
    workload: Workload
    plan: Plan
    inputs: Mapping[str, PlannedInput]
    sink_classes: Mapping[str, type[Sink[Any]]]
    """By output. They travel with the member, so a worker needs no registry."""
    final: bool = True
    """Whether its outputs are results."""
    setup: Setup | None = None
    """Gives `batch.state`, where the workload has a `setup`."""
    state_bytes: int = 0
    """What that state takes, on the host and again on a GPU."""
    state_digest: str | None = None
    """Stands for the state in the job's identity, where no parameter names its file."""
    fusion: Fused | None = None
    """In a chain. The plan then joins those of several workloads."""

    @property
    def steps(self) -> tuple["Member", ...]:
        """The workloads that compute for the member, each with its own plan."""
        return self.fusion.steps if self.fusion else (self,)

    @property
    def is_built_in(self) -> bool:
        return type(self.workload).__module__.startswith("headrace.workloads.")

    @property
    def stages_an_output(self) -> bool:
        """Whether it writes what later workloads of its chain read."""
        return self.name == staged_name(self.workload.name)

    @property
    def main(self) -> PlannedInput:
        return next(iter(self.inputs.values()))

    @functools.cached_property
    def sinks(self) -> list[Sink[Any]]:
        """One for each kind of output that the plan has."""
        outputs: dict[type[Sink[Any]], dict[str, Any]] = {}
        for name, output in self.plan.outputs.items():
            outputs.setdefault(self.sink_classes[name], {})[name] = output
        return [make_sink(self.name, self.plan, its_outputs) for make_sink, its_outputs in outputs.items()]

    @property
    def table(self) -> str | None:
        """The file for the table from `finish`, unless a sink takes that name or the default gives no table."""
        name, of_sinks = f"{self.name}.parquet", [self.result(sink) for sink in self.sinks if sink.suffix]
        finishes = type(self.workload).finish is not Workload.finish
        return name if name not in of_sinks and (finishes or not of_sinks) else None

    @property
    def further_tables(self) -> dict[str, str]:
        """The file for each of the plan's `tables`."""
        return {name: f"{self.name}.{name}.parquet" for name in self.plan.tables}

    def result(self, sink: Sink[Any]) -> str:
        return self.name + sink.suffix

    @property
    def results(self) -> list[str]:
        """The names in the output folder that the member may write."""
        names = [self.result(sink) for sink in self.sinks if sink.suffix] + [self.table]
        own = sorted(filter(None, names), reverse=True)
        return [*own, *self.further_tables.values()] if self.final else []


@dataclass(frozen=True, eq=False)
class Pass:
    """One read of the store, for every member."""

    members: tuple[Member, ...]

    @property
    def name(self) -> str:
        return ",".join(member.name for member in self.members)

    @property
    def split(self) -> tuple[str, ...]:
        return self.members[0].plan.split

    @property
    def steps(self) -> list[Member]:
        """Every workload that computes in the pass, with its own plan. In a chain some write nothing."""
        return list({step.name: step for member in self.members for step in member.steps}.values())

    @functools.cached_property
    def extent(self) -> tuple[int, ...]:
        axes = {axis.split: axis for axis in self.members[0].main.axes}
        return tuple(axes[place].extent for place in range(len(self.split)))

    @functools.cached_property
    def sinks(self) -> list[Sink[Any]]:
        return [sink for member in self.members for sink in member.sinks]

    def named(self, lengths: Sequence[int]) -> dict[str, int]:
        """Lengths along the split dimensions, by name."""
        return dict(zip(self.split, lengths, strict=True))

    @functools.cached_property
    def inputs(self) -> list[PlannedInput]:
        """Each array that is assembled for a batch, once."""
        return _distinct(
            [batch_input for member in self.members for batch_input in member.inputs.values()],
            lambda f: f.key,
        )

    @functools.cached_property
    def fetches(self) -> list[PlannedInput]:
        """An input for each set of chunks that is read for a batch."""
        return _distinct(self.inputs, lambda batch_input: batch_input.chunks_key)

    @functools.cached_property
    def variables(self) -> list[Variable]:
        return [
            batch_input.variable
            for batch_input in _distinct(self.inputs, lambda batch_input: batch_input.variable.location)
        ]

    @functools.cached_property
    def once_bytes(self) -> int:
        """Decoded bytes if no chunk were decoded twice."""
        return sum(
            batch_input.chunk_bytes * math.prod(axis.chunk_count for axis in batch_input.axes)
            for batch_input in self.fetches
        )

    def needed(self, variable: Variable) -> tuple[Indexes | None, ...]:
        """For each axis of a variable, the positions that any input looks at. None stands for all of them."""
        inputs = [each for member in self.members for each in member.inputs.values()]
        inputs = [each for each in inputs if each.variable.location == variable.location]
        needed: list[Indexes | None] = []
        for number, size in enumerate(variable.shape):
            axes = [each.axes[number] for each in inputs if number not in each.used]
            if any(axis.split is not None or axis.selected_all(size) for axis in axes):
                needed.append(None)
                continue
            positions = [np.asarray(axis.selected) for axis in axes]
            positions += [each.used[number] for each in inputs if number in each.used]
            ordered = np.sort(np.concatenate(positions))  # `numpy.unique` takes ten times as long.
            needed.append(ordered[np.diff(ordered, prepend=-1) > 0])
        return tuple(needed)

    def copies_inputs(self, member: Member) -> bool:
        """A user's code may work in place, as NumPy invites, and must not spoil what others still need."""
        shared = len(self.members) > 1 or len(self.fetches) < len(member.inputs)
        return shared and not member.is_built_in and not member.fusion

    @property
    def core_bytes_per_second(self) -> float:
        return 1 / sum(1 / member.plan.core_bytes_per_second for member in self.members)


def _distinct(inputs: list[PlannedInput], key: Callable[[PlannedInput], Hashable]) -> list[PlannedInput]:
    first: dict[Hashable, PlannedInput] = {}
    for batch_input in inputs:
        first.setdefault(key(batch_input), batch_input)
    return list(first.values())


def earlier_name(member: Member) -> str:
    return f"{member.name} (earlier pass)"


def staged_name(workload: str) -> str:
    return f"{workload} (staged)"


def plan_passes(workloads: Sequence[Workload], source: Source) -> list[Pass]:
    """The passes of a job, in the order in which they must run."""
    passes: list[Pass] = []
    groups: dict[Hashable, list[Member]] = {}
    for workload in workloads:
        try:
            *earlier, member = plan_members(workload.name, workload, source, final=True)
        except InputError as error:
            outputs = [
                each for group in groups.values() for one in group for each in one.plan.outputs.values()
            ]
            if "-p variable=" not in str(error) or not any(isinstance(each, Tiles) for each in outputs):
                raise
            raise InputError(
                f"{error} To let {workload.name} read the result before it, add --chain."
            ) from None
        passes += [Pass((each,)) for each in earlier]
        axes = tuple(axis.key for axis in member.main.axes if axis.split is not None)
        groups.setdefault((member.main.variable.location, member.plan.split, axes), []).append(member)
    return passes + [Pass(tuple(members)) for members in groups.values()]


def plan_members(name: str, workload: Workload, source: Source, *, final: bool) -> list[Member]:
    """The planned workload, after the passes that it needs first."""
    setup = new_setup(workload)
    with users_code(f"Planning {name}", InputError):
        member = make_member(name, workload, workload.plan(source), final=final)
    if setup:
        size_bytes, digest = setup.describe(member.plan.state_bytes)
        member = replace(member, setup=setup, state_bytes=size_bytes, state_digest=digest)
    earlier = member.plan.earlier
    return [*(plan_members(earlier_name(member), earlier, source, final=False) if earlier else ()), member]


def make_member(name: str, workload: Workload, plan: Plan, *, final: bool) -> Member:
    inputs = {key: plan_input(wanted, plan.split) for key, wanted in plan.inputs.items()}
    sink_classes = {}
    for key, output in plan.outputs.items():
        found = sink_class(output)
        if found is None:
            raise _unworkable(
                name, f"the output {key!r} is {output!r}, not Rows(), Tiles(...) or a reduction"
            )
        sink_classes[key] = found
    member = Member(name, workload, plan, inputs, sink_classes, final)
    for fault in _faults(member):
        raise _unworkable(name, fault)
    return member


def _unworkable(name: str, fault: str) -> InputError:
    return InputError(f"The plan of {name} cannot work: {fault}.")


def _faults(member: Member) -> Iterator[str]:
    plan = member.plan
    if not plan.inputs or not plan.outputs:
        yield "it needs an input and an output"
    extents = {axis.split: axis.extent for axis in member.main.axes if axis.split is not None}
    if len(extents) != len(plan.split):
        yield f"it splits {plan.split}, but its first input has the dimensions {member.main.variable.dims}"
    for batch_input in member.inputs.values():
        for axis in batch_input.axes:
            if axis.split is not None and axis.extent != extents[axis.split]:
                yield (
                    f"{member.main.variable.name!r} has {extents[axis.split]} positions along "
                    f"{plan.split[axis.split]!r}, but {batch_input.variable.name!r} has {axis.extent}; "
                    "bring them onto one grid"
                )
    for name in plan.outputs.keys() & plan.labels.keys():
        yield f"an output cannot be named {name!r}; choose another name"
    if isinstance(plan.tables, str) or not all(str(name).isidentifier() for name in plan.tables):
        yield f"its tables are {plan.tables!r}; give a list of names made of letters, digits and underscores"
    for sink in member.sinks:
        yield from sink.faults()
    for name, labels in plan.labels.items():
        if len(labels) != extents.get(0):
            yield f"the label {name!r} has {len(labels)} values for {extents.get(0)} rows"
