"""Joining the plans of a chain's workloads into that of one member, whose inputs all lie in storage."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from headrace.engine.chain.fusion import Cut, Cuts, Fusion, key_in_pass
from headrace.engine.chain.links import extent_of
from headrace.engine.planning.inputs import PlannedInput
from headrace.engine.planning.passes import Member, make_member
from headrace.outputs import Output, Tiles
from headrace.workload import Input, Plan, Workload
from headrace.workloads.grouped_plan import GroupedPlan


def givers_of(step: Member, among: Sequence[Member]) -> dict[str, Member]:
    """For each input that one of these workloads gives, that workload."""
    by_name = {each.name: each for each in among}
    origins = {name: wanted.variable.derived_from for name, wanted in step.inputs.items()}
    return {name: by_name[origin[0]] for name, origin in origins.items() if origin and origin[0] in by_name}


def cuts_along(dim: str, steps: Sequence[Member]) -> dict[str, Cut] | None:
    """How each step follows batches that cut the last one along `dim`. None if some step cannot."""
    cuts = {steps[-1].name: Cut(dim, 0)}
    for step in reversed(steps):
        cut, givers = cuts[step.name], givers_of(step, steps)
        for name, wanted in step.inputs.items():
            number = _axis_number(wanted, cut.dim)
            if name not in givers:
                is_valid = number is not None and wanted.axes[number].boundary == "valid"
                if cut.margin and is_valid and any(any(axis.halo) for axis in wanted.axes):
                    return None
                continue
            if number is None:  # Every batch would compute all of it again.
                return None
            axis, giver = wanted.axes[number], givers[name]
            tiles: Any = giver.plan.outputs[wanted.variable.name]
            theirs = Cut(tiles.dims[number], cut.margin + max(axis.halo))
            known = cuts.get(giver.name, theirs)
            stays_near = not any(axis.halo) or axis.boundary not in ("wrap", "valid")
            is_in_order = axis.selected_all(wanted.variable.shape[number])
            if not (
                stays_near and is_in_order and known.dim == theirs.dim and theirs.dim in giver.plan.split
            ):
                return None
            cuts[giver.name] = max(known, theirs)
    return cuts


def _axis_number(wanted: PlannedInput, dim: str) -> int | None:
    dims = wanted.variable.dims
    return dims.index(dim) if dim in dims and dims.index(dim) in wanted.order else None


def group_cuts(steps: Sequence[Member]) -> dict[str, dict[str, Cut]]:
    """The cuts between the last step's groups, such as its years, by dimension; empty if there can be none."""
    plan = steps[-1].plan
    cuts = cuts_along(plan.dim, steps) if isinstance(plan, GroupedPlan) else None
    if cuts is None or not isinstance(plan, GroupedPlan):
        return {}
    inputs = [(cuts[step.name].dim, wanted) for step in steps for wanted in step.plan.inputs.values()]
    return {} if any(any(wanted.halo.get(dim, ())) for dim, wanted in inputs) else {plan.dim: cuts}


def joined(
    name: str, fusion: Fusion, split: tuple[str, ...], outputs: Mapping[str, Output], *, final: bool
) -> Member:
    """The member that writes these outputs of the fusion's last step, in batches along `split`."""
    steps, own = fusion.steps, fusion.steps[-1]
    whole = {dim: length for dim, length in extent_of(own).items() if dim not in split}
    inputs = {key_in_pass(step, key): wanted for step, key, wanted in _stored_inputs(own, fusion)}
    constants = {
        key_in_pass(step, key): each for step in steps[:-1] for key, each in step.plan.constants.items()
    }
    stored_bytes = sum(_whole_bytes(step.inputs[key], step) for step, key, _ in _stored_inputs(own, fusion))
    on_host, on_gpu = (_scratch_bytes(steps, kernel=kernel) / stored_bytes for kernel in (False, True))
    seconds = sum(_input_bytes(step) / step.plan.core_bytes_per_second for step in steps)
    plan, partial_bytes = own.plan, own.plan.partial_bytes
    if isinstance(plan, GroupedPlan) and plan.dim not in fusion.cuts[own.name]:
        plan = Plan(**{field.name: getattr(plan, field.name) for field in fields(Plan)})
    if callable(partial_bytes):
        partial_bytes = functools.partial(_of_more_positions, partial_bytes, math.prod(whole.values()))
    plan = replace(
        plan,
        inputs=inputs,
        split=split,
        outputs={
            key: replace(each, sizes={**each.sizes, **whole}) if isinstance(each, Tiles) else each
            for key, each in outputs.items()
        },
        constants={**own.plan.constants, **constants},
        compute_scratch=max(on_host, on_gpu),
        kernel_scratch=on_gpu,
        fixed_scratch_bytes=max(step.plan.fixed_scratch_bytes for step in steps),
        core_bytes_per_second=stored_bytes / seconds,
        partial_bytes=partial_bytes,
    )
    member = make_member(name, own.workload, plan, final=final)
    return replace(member, fusion=fusion, state_bytes=sum(step.state_bytes for step in steps))


def _of_more_positions(size_bytes: Callable[[int], int], factor: int, positions: int) -> int:
    return size_bytes(positions * factor)


def _stored_inputs(step: Member, fusion: Fusion) -> list[tuple[Member, str, Input]]:
    """What a step and those before it read from storage. The main input's comes first."""
    found, givers = {}, givers_of(step, fusion.steps)
    for key in step.inputs:
        own = [] if key in givers else [(step, key, _for_the_pass(step, key, fusion.cuts[step.name]))]
        for entry in own or _stored_inputs(givers[key], fusion):
            found[entry[0].name, entry[1]] = entry
    return list(found.values())


def _for_the_pass(step: Member, key: str, cuts: Cuts) -> Input:
    """A step's input under the pass's names for its dimensions, and wider by the step's margins."""
    wanted, planned = step.plan.inputs[key], step.inputs[key]
    followed = {cut.dim: dim for dim, cut in cuts.items() if _axis_number(planned, cut.dim) is not None}
    names = {
        dim: followed.get(dim, f"{dim} of {step.name}" if dim in cuts else dim)
        for dim in wanted.variable.dims
    }
    halo = {dim: steps for dim, steps in wanted.halo.items() if any(steps)}
    boundary = wanted.boundary if halo else "constant"  # The margin beyond the edge is dropped again.
    for own, dim in followed.items():
        before, after = halo.get(own, (0, 0))
        halo[own] = before + cuts[dim].margin, after + cuts[dim].margin

    def renamed(by_dim: Mapping[str, Any]) -> dict[str, Any]:
        return {names[dim]: value for dim, value in by_dim.items()}

    return Input(
        wanted.variable.named(*names.values()),
        wanted.dtype,
        wanted.order and tuple(names[dim] for dim in wanted.order),
        renamed(wanted.select),
        renamed(halo),
        boundary,
        renamed(wanted.used),
    )


def _whole_bytes(wanted: PlannedInput, step: Member) -> int:
    return wanted.array_bytes(list(extent_of(step).values()))


def _input_bytes(step: Member) -> int:
    return sum(_whole_bytes(wanted, step) for wanted in step.inputs.values())


def _scratch_bytes(steps: Sequence[Member], *, kernel: bool) -> float:
    """For the whole job as one batch: what the steps hand on, and the most that one needs while it computes."""
    handed_on = sum(sink.batch_bytes(extent_of(step)) for step in steps[:-1] for sink in step.sinks)
    has_halos = any(any(axis.halo) for step in steps for each in step.inputs.values() for axis in each.axes)
    peaks = []
    for step in steps:
        plan, has_kernel = step.plan, type(step.workload).kernel is not Workload.kernel
        factor = plan.kernel_scratch if kernel and has_kernel else None
        factor = plan.compute_scratch if factor is None else factor
        givers = givers_of(step, steps)
        copied = [
            each for key, each in step.inputs.items() if has_halos or (key in givers and _is_copied(each))
        ]
        copies_bytes = sum(_whole_bytes(each, step) for each in copied)
        peaks.append(copies_bytes + (factor + (not step.is_built_in)) * _input_bytes(step))
    return handed_on + max(peaks)


def _is_copied(wanted: PlannedInput) -> bool:
    """Whether a step takes an earlier one's output in another form than it is given."""
    variable, packing = wanted.variable, wanted.packing
    is_all = all(axis.selected_all(size) for axis, size in zip(wanted.axes, variable.shape, strict=True))
    is_decoded = wanted.dtype != variable.dtype or packing != type(packing)()
    return is_decoded or not is_all or wanted.order != tuple(range(len(variable.dims)))
