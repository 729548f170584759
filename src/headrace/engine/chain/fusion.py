"""Computing several workloads of a chain on one batch, with all that passes between them left on the device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from headrace.devices.interface import Device
from headrace.engine.chain.links import Link, cropped, extent_of, positions_of, taken
from headrace.engine.chain.source import ChainSource
from headrace.engine.pipeline.compute import call_workload
from headrace.engine.planning.passes import Member
from headrace.engine.sinks.base import Sides
from headrace.errors import users_code
from headrace.outputs import Partial
from headrace.source import Source
from headrace.workload import Array, Finished
from headrace.workloads.grouped_plan import GroupedPlan

Results = dict[str, tuple[Array, ...]]


class Cut(NamedTuple):
    """How one workload follows a dimension along which its pass is cut."""

    dim: str
    """The workload's own name for the dimension."""
    margin: int
    """How far beyond a batch it computes on each side, for the halos of later workloads."""


Cuts = Mapping[str, Cut]
"""By the pass's name for the dimension."""


def key_in_pass(step: Member, name: str) -> str:
    """The name that a step's input or constant has in the plan of a member that holds the step."""
    return f"{step.name}/{name}"


@dataclass(frozen=True, eq=False)
class Fusion:
    """The workloads that give one member's outputs. The member's inputs are what those read from storage."""

    steps: tuple[Member, ...]
    """Each as it is planned alone, in order. The last is the member's own."""
    cuts: Mapping[str, Cuts]
    """By step."""
    links: tuple[Link, ...]
    """The chain up to the member's own workload."""
    unwritten: tuple[Member, ...] = ()
    """Workloads that write no result, and whose warnings this member gives."""

    def sides(self, step: Member, region: Sides) -> dict[str, slice]:
        """Where a step computes for a region of the pass, as its `Batch.region`."""
        sides = {dim: slice(0, length) for dim, length in extent_of(step).items()}
        spans = region if step is self.steps[-1] else self._in_positions(region)
        for dim, span in spans.items():
            own, margin = self.cuts[step.name][dim]
            end = sides[own].stop if own in sides else span.stop
            sides[own] = slice(max(span.start - margin, 0), min(span.stop + margin, end))
        return sides

    def _in_positions(self, region: Sides) -> Sides:
        """A region that counts the groups of the last step, such as months, as one that counts their members."""
        plan = self.steps[-1].plan
        if not isinstance(plan, GroupedPlan) or plan.dim not in region:
            return region
        first, end = int(plan.starts[region[plan.dim].start]), int(plan.starts[region[plan.dim].stop])
        return {**region, plan.dim: slice(first, max(end, first + 1))}

    def _input_sides(self, step: Member, region: Sides) -> Sides:
        sides = self.sides(step, region)
        return self._in_positions(sides) if step is self.steps[-1] else sides

    def compute(
        self,
        member: Member,
        device: Device,
        inputs: Mapping[str, Array],
        constants: Mapping[str, Array],
        region: Sides,
        computed: dict[str, Results],
    ) -> Results:
        """`computed` has the steps that the pass's other members have done for this batch, and gains ours."""
        own = self.steps[-1]
        for step in self.steps:
            if step.name in computed:
                continue
            given = {name: self._input(step, name, device, inputs, region, computed) for name in step.inputs}
            if not step.is_built_in:  # It may work in place, on what others still need.
                given = {name: array.copy() for name, array in given.items()}
            its = {
                name: constants[name if step is own else key_in_pass(step, name)]
                for name in step.plan.constants
            }
            computed[step.name] = call_workload(step, device, given, its, self.sides(step, region))
        return {name: self._without_margins(name, computed, device, region) for name in member.plan.outputs}

    def _input(
        self,
        step: Member,
        name: str,
        device: Device,
        inputs: Mapping[str, Array],
        region: Sides,
        computed: dict[str, Results],
    ) -> Array:
        wanted, sides = step.inputs[name], self._input_sides(step, region)
        if key_in_pass(step, name) in inputs:
            loaded = inputs[key_in_pass(step, name)]
            dims = [wanted.variable.dims[axis] for axis in wanted.order]
            return self._inside(step, loaded, dims, region, device)
        assert wanted.variable.derived_from
        owner, output = wanted.variable.derived_from
        giver = next(each for each in self.steps if each.name == owner)
        held, dims = self.sides(giver, region), list(_dims_of(giver, output))
        origin = [held[dim].start if dim in held else 0 for dim in dims]
        return taken(device, computed[owner][output][0], origin, wanted, sides)

    def _inside(self, step: Member, loaded: Array, dims: list[str], region: Sides, device: Device) -> Array:
        """A stored input without the share of the step's margins that lies beyond the array's edge."""
        box, sides = [range(length) for length in loaded.shape], self.sides(step, region)
        for dim, span in region.items():
            own, margin = self.cuts[step.name][dim]
            if margin and own in dims:
                before, after = sides[own].start - (span.start - margin), span.stop + margin - sides[own].stop
                box[dims.index(own)] = range(before, loaded.shape[dims.index(own)] - after)
        return loaded if tuple(map(len, box)) == loaded.shape else cropped(device, loaded, box)

    def _without_margins(
        self, name: str, computed: dict[str, Results], device: Device, region: Sides
    ) -> tuple[Array, ...]:
        own = self.steps[-1]
        if not any(cut.margin for cut in self.cuts[own.name].values()):
            return computed[own.name][name]
        (array,), sides, dims = computed[own.name][name], self.sides(own, region), _dims_of(own, name)
        box = [range(length) for length in array.shape]
        for dim, span in region.items():
            box[dims.index(dim)] = range(span.start - sides[dim].start, span.stop - sides[dim].start)
        return (cropped(device, array, box),)

    def derived_reads(self, region: Sides) -> Iterator[tuple[str, str, list[Any]]]:
        """For each input that passes between steps: its variable, its name, and all that decides what it takes."""
        names = {step.name for step in self.steps}
        for step in self.steps:
            for name, wanted in step.inputs.items():
                variable = wanted.variable
                if variable.derived_from and variable.derived_from[0] in names:
                    form = [
                        variable.location,
                        variable.dtype,
                        wanted.dtype,
                        wanted.order,
                        wanted.outside,
                        wanted.packing,
                    ]
                    positions = positions_of(wanted, self._input_sides(step, region))
                    yield variable.name, f"{step.name}.{name}", [str(form), *positions]

    def finish(self, member: Member, merged: Mapping[str, Partial], source: Source) -> Finished:
        own = self.steps[-1]
        warnings: list[str] = []
        for step in self.unwritten:
            before = self.links[: [link.member.name for link in self.links].index(step.name)]
            with users_code(f"Finishing {step.name}"):
                warnings += step.workload.finish({}, step.plan, ChainSource(source, before)).warnings
        plan = replace(own.plan, constants={name: member.plan.constants[name] for name in own.plan.constants})
        finished = own.workload.finish(merged, plan, ChainSource(source, self.links))
        return replace(finished, warnings=[*warnings, *finished.warnings])


def _dims_of(step: Member, output: str) -> tuple[str, ...]:
    tiles: Any = step.plan.outputs[output]
    return tuple(tiles.dims)
