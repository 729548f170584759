"""What a pass needs in memory, worked out before anything is allocated."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.codecs.registry import device_decoder
from headrace.devices.machine import Machine
from headrace.engine.planning.grid import Box, Coverage
from headrace.engine.planning.inputs import PlannedInput
from headrace.engine.planning.passes import Member, Pass
from headrace.settings import Settings
from headrace.storage.reader import ChunkFormat
from headrace.units import KiB
from headrace.workload import Workload

Formats = Mapping[str, ChunkFormat]
"""Each variable's chunk format, by its location."""

_SHARE_OF_FREE = 0.5
_LEAST_HELD_BYTES = 256 * KiB


@dataclass(frozen=True)
class Budget:
    """One worker's share of the run's memory and cores."""

    host_bytes: int
    device_bytes: int
    """0 where batches live in host memory."""
    cores: int

    @property
    def batch_room_bytes(self) -> int:
        return self.device_bytes or self.host_bytes

    @property
    def held_bytes(self) -> int:
        """Partials that one part keeps in memory; more wait on disk. A part may be open on every core."""
        return max(self.host_bytes // (16 * (self.cores + 3)), _LEAST_HELD_BYTES)


def budget_of(machine: Machine, settings: Settings, workers: int = 1) -> Budget:
    """`workers` share this machine, spread evenly over its devices."""
    host = settings.host_memory or int(machine.free_host_bytes * _SHARE_OF_FREE)
    device = settings.device_memory or int(machine.free_device_bytes * _SHARE_OF_FREE)
    per_device = math.ceil(workers / len(machine.devices))
    return Budget(
        host // workers,
        0 if machine.kind == "cpu" else max(device // per_device, 1),
        max(machine.cores // workers, 1),
    )


def lane_bytes(coverage: Coverage, batch: Box, formats: Formats, kind: str, decode: str) -> int:
    """The peak of one batch in flight, on a device of this kind."""
    work, lengths = coverage.work, coverage.grid.lengths(batch)
    total = 0.0
    for batch_input in work.fetches:
        form, chunks = formats[batch_input.variable.location], coverage.most_chunks(batch_input, batch)
        total += chunks * form.chunk_bytes * (1 + form.finish_scratch)
        if decode == "device" and form.device_kinds:
            scratch = sum(device_decoder(kind).scratch for kind in form.device_kinds) + form.shuffled
            target_bytes = form.block_bytes or form.chunk_bytes
            total += chunks * (form.encoded_bytes + form.block_bytes + scratch * target_bytes)
    temporaries = [_scratch_bytes(work, member, lengths, kind) for member in work.members]
    for batch_input in work.inputs:
        if _lies_in_place(batch_input, lengths, formats[batch_input.variable.location]):
            continue
        total += batch_input.array_bytes(lengths)
        if kind != "cuda":  # NumPy joins the chunks, and scales in float64.
            widening = 8 / batch_input.dtype.itemsize if batch_input.packing.rescales else 1
            wide = batch_input.array_bytes(lengths) * widening
            temporaries.append(coverage.most_chunks(batch_input, batch) * batch_input.chunk_bytes + wide)
    outputs = sum(sink.batch_bytes(work.named(lengths)) for sink in work.sinks)
    return math.ceil(total + max(temporaries) + outputs)


def partial_bytes(work: Pass, lengths: Sequence[int]) -> int:
    """The reductions' arrays for a region with these lengths, as far as the plans declare them."""
    return sum(sink.partial_bytes(work.named(lengths)) for sink in work.sinks)


def kept_bytes(work: Pass, lengths: Sequence[int]) -> int:
    """What a part with these lengths has collected by its commit, such as its rows."""
    return sum(sink.kept_bytes(work.named(lengths)) for sink in work.sinks)


def merging_bytes(work: Pass, lengths: Sequence[int], held_bytes: int) -> int:
    """The peak of merging the batches of one part, which has these lengths."""
    share_bytes = held_bytes // len(work.members)
    return sum(sink.merging_bytes(work.named(lengths), share_bytes) for sink in work.sinks)


def stamp_bytes(coverage: Coverage, box: Box) -> int:
    """A marker notes the place and the stamp of every chunk that its part read."""
    return sum(
        coverage.most_chunks(batch_input, box) * 8 * (len(batch_input.axes) + 1)
        for batch_input in coverage.work.fetches
    )


def constant_bytes(work: Pass) -> int:
    """What the pass holds from its first batch to its last: the plans' constants, and loaded models."""
    constants = [value for member in work.members for value in member.plan.constants.values()]
    return sum(np.asarray(value).nbytes for value in constants) + sum(
        each.state_bytes for each in work.members
    )


def _lies_in_place(batch_input: PlannedInput, lengths: Sequence[int], form: ChunkFormat) -> bool:
    """Whether no batch needs gathering. The first speaks for all if they differ only in their rows."""
    alike = all(
        isinstance(axis.selected, range)
        and not any(axis.halo)
        and (axis.split is None or axis.split == 0 or lengths[axis.split] == axis.extent)
        for axis in batch_input.axes
    )
    return alike and bool(
        batch_input.cover(tuple(slice(0, length) for length in lengths), form)[1].in_place()
    )


def _scratch_bytes(work: Pass, member: Member, lengths: Sequence[int], kind: str) -> float:
    plan = member.plan
    factor = plan.compute_scratch
    if (
        kind == "cuda"
        and type(member.workload).kernel is not Workload.kernel
        and plan.kernel_scratch is not None
    ):
        factor = plan.kernel_scratch
    factor += work.copies_inputs(member)
    return (
        factor * sum(batch_input.array_bytes(lengths) for batch_input in member.inputs.values())
        + plan.fixed_scratch_bytes
    )
