"""The passes of a chain. Workloads that can share their batches are fused, and the output of any other is staged."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from headrace.engine.chain.fusion import Cut, Fusion
from headrace.engine.chain.joining import cuts_along, givers_of, group_cuts, joined
from headrace.engine.chain.links import Link
from headrace.engine.chain.source import ChainSource
from headrace.engine.planning.passes import Member, Pass, plan_members, staged_name
from headrace.errors import InputError
from headrace.outputs import Output, Reduction, Tiles
from headrace.source import Source
from headrace.units import format_bytes
from headrace.workload import Workload

_HARMLESS_VALUES = 1 << 26
"""Fusing may make the smallest batch hold this many values of an input, or a few times what a step alone needs."""
_HARMLESS_FACTOR = 4

Cutting = dict[str, dict[str, Cut]]
"""For each dimension of a pass, how each step follows it."""


def plan_chain(workloads: Sequence[Workload], source: Source, saved: Sequence[str]) -> list[Pass]:
    """The passes in the order in which they must run. The last workload is written, and those in `saved`."""
    return _Planner(workloads, source, {*saved, workloads[-1].name}).passes()


class _Planner:
    def __init__(self, workloads: Sequence[Workload], source: Source, written: set[str]) -> None:
        self._source, self._written = source, written
        self._links: list[Link] = []
        self._earlier: dict[str, list[Member]] = {}
        """For each workload, the passes that must run before it, in order."""
        self._staged: dict[str, str] = {}
        """Why each of these workloads is not fused with those that read it."""
        for workload in workloads:
            seen = ChainSource(source, self._links)
            *earlier, member = plan_members(workload.name, workload, seen, final=True)
            self._earlier[member.name] = earlier
            for step in (*earlier, member):
                self._stage_what_cannot_be_fused(step)
            self._links.append(Link.of(member))
        self._refuse_unread()

    def passes(self) -> list[Pass]:
        last = self._links[-1].member
        beside_last = self._written_in_the_pass_of(last)
        passes: list[Pass] = []
        for link in self._links:
            step = link.member
            if step.name in self._staged:
                passes += self._passes_of(step, staged_name(step.name), self._staged_outputs(link))
                self._tell_of_staging(link)
            if step.name in self._written and step not in beside_last:
                passes += self._passes_of(
                    step, step.name, step.plan.outputs, beside_last if step is last else ()
                )
        return passes

    def _steps(self, last: Member) -> list[Member]:
        """A workload, after those whose outputs reach it on the device."""
        fusable = [link.member for link in self._links if link.member.name not in self._staged]
        steps = [last]
        for each in reversed(fusable):
            if any(givers_of(step, [each]) for step in steps):
                steps.insert(0, each)
        return steps

    def _cutting(self, steps: Sequence[Member]) -> Cutting:
        along = {dim: cuts_along(dim, steps) for dim in steps[-1].plan.split}
        return {dim: cuts for dim, cuts in along.items() if cuts}

    def _stage_what_cannot_be_fused(self, step: Member) -> None:
        for key, giver in givers_of(step, [link.member for link in self._links]).items():
            if step.inputs[key].variable.opener is not None:
                self._staged[giver.name] = f"{step.name} picks single chunks of it"
            elif giver.plan.earlier:
                self._staged[giver.name] = f"{giver.name} needs an earlier pass over its whole input"
        steps = self._steps(step)
        if len(steps) > 1 and not self._can_be_fused(steps):
            for giver in givers_of(step, steps).values():
                self._staged[giver.name] = _why_apart(giver, step)

    def _can_be_fused(self, steps: Sequence[Member]) -> bool:
        last, cutting = steps[-1], self._cutting(steps)
        can_narrow = all(isinstance(output, Tiles | Reduction) for output in last.plan.outputs.values())
        if len(cutting) < len(last.plan.split) and not (cutting and can_narrow):
            return False
        fused = joined(last.name, self._fusion(steps, cutting), tuple(cutting), last.plan.outputs, final=True)
        alone = max(map(_smallest_batch_values, steps))
        return _smallest_batch_values(fused) <= max(_HARMLESS_FACTOR * alone, _HARMLESS_VALUES)

    def _fusion(self, steps: Sequence[Member], cutting: Cutting) -> Fusion:
        cuts = {step.name: {dim: along[step.name] for dim, along in cutting.items()} for step in steps}
        names, owner = [link.member.name for link in self._links], steps[-1].name.partition(" (")[0]
        return Fusion(
            tuple(steps), cuts, tuple(self._links[: names.index(owner) if owner in names else None])
        )

    def _written_in_the_pass_of(self, last: Member) -> list[Member]:
        """The saved workloads whose outputs the last one's batches hold anyway."""
        steps = self._steps(last)
        cutting = self._cutting(steps)
        found = []
        for step in steps[:-1]:
            cuts = {dim: along[step.name] for dim, along in cutting.items()}
            gives_only_maps = all(isinstance(output, Tiles) for output in step.plan.outputs.values())
            # Results are written under their own dimensions.
            if (
                step.name in self._written
                and gives_only_maps
                and all(d == cut.dim for d, cut in cuts.items())
            ):
                found.append(step)
        return found

    def _passes_of(
        self, step: Member, name: str, outputs: Mapping[str, Output], beside: Sequence[Member] = ()
    ) -> Iterator[Pass]:
        """The pass that writes a workload's outputs under `name`, after the passes that it needs first."""
        for earlier in self._earlier[step.name]:
            renamed = name + earlier.name.removeprefix(step.name)
            yield Pass((self._member(earlier, renamed, earlier.plan.outputs, None),))
        steps = self._steps(step)
        cutting = self._cutting(steps) if beside else None
        saved = [self._member(each, each.name, each.plan.outputs, cutting) for each in beside]
        yield Pass((*saved, self._member(step, name, outputs, cutting)))

    def _member(
        self, step: Member, name: str, outputs: Mapping[str, Output], shared: Cutting | None
    ) -> Member:
        steps = self._steps(step)
        cutting = self._cutting(steps) if shared is None else shared
        fusion = self._fusion(steps, cutting | (group_cuts(steps) if shared is None else {}))
        if name == self._links[-1].member.name:
            unwritten = [link.member for link in self._links if link.member.name not in self._written]
            maps_only = [
                each for each in unwritten if all(isinstance(o, Tiles) for o in each.plan.outputs.values())
            ]
            fusion = replace(fusion, unwritten=tuple(maps_only))
        return joined(name, fusion, tuple(cutting), outputs, final=name in self._written)

    def _read_outputs(self, link: Link) -> list[str]:
        steps = [step for each in self._links for step in (*self._earlier[each.member.name], each.member)]
        read = {wanted.variable.derived_from for step in steps for wanted in step.inputs.values()}
        return [name for name, variable in link.arrays.items() if variable.derived_from in read]

    def _staged_outputs(self, link: Link) -> dict[str, Output]:
        """In the chunks that their readers have planned for."""
        outputs: dict[str, Output] = {}
        for name in self._read_outputs(link):
            tiles, variable = link.member.plan.outputs[name], link.arrays[name]
            assert isinstance(tiles, Tiles)
            outputs[name] = replace(
                tiles, chunks=dict(zip(variable.dims, variable.chunks, strict=True)), codec="lz4"
            )
        return outputs

    def _tell_of_staging(self, link: Link) -> None:
        arrays = [link.arrays[name] for name in self._read_outputs(link)]
        size = format_bytes(sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays))
        self._source.warn(
            f"The chain cannot keep the output of {link.member.name} on the device: {self._staged[link.member.name]}. "
            f"So it is staged, which takes one more pass and up to {size} in the output folder until the run ends."
        )

    def _refuse_unread(self) -> None:
        for link in self._links:
            name = link.member.name
            if name not in self._written and not self._read_outputs(link):
                remedy = (
                    f"Name one of its arrays, as with -p WORKLOAD.variable={next(iter(link.arrays))}"
                    if link.arrays
                    else "It gives no arrays, so put it last"
                )
                raise InputError(
                    f"No later workload of the chain reads what {name} gives. {remedy}, or keep its result with "
                    f"--save {name}."
                )


def _why_apart(giver: Member, reader: Member) -> str:
    theirs, ours = (", ".join(step.plan.split) or "no dimension" for step in (giver, reader))
    if set(reader.plan.split) <= set(giver.plan.split):
        return f"{reader.name} needs values of it that lie far from each batch"
    return f"{giver.name} cuts the work along {theirs}, and {reader.name} along {ours}"


def _smallest_batch_values(member: Member) -> int:
    """The most values of one input that a batch of one chunk holds."""
    return max(
        math.prod(axis.extent if axis.split is None else min(axis.chunk, axis.extent) for axis in wanted.axes)
        for wanted in member.inputs.values()
    )
