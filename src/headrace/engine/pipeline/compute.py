"""Calling a pass's workloads on one batch, and holding their answers to the contract."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from headrace.devices.cuda.nvtx import ranged
from headrace.devices.interface import Device, Stream
from headrace.engine.metrics.record import Record
from headrace.engine.pipeline.load import Lane, Loaded
from headrace.engine.pipeline.strips import joined, narrowed, strips_of
from headrace.engine.planning.inputs import Region
from headrace.engine.planning.passes import Member, Pass
from headrace.engine.sinks.base import Key
from headrace.errors import WorkloadError, users_code
from headrace.workload import Array, Batch
from headrace.workloads.models import pytorch
from headrace.workloads.models.setup import as_workloads_see

Outputs = dict[Key, tuple[Array, ...]]
"""Each output's arrays, on the device and of the declared type."""


class Computer:
    """The compute stage of one pass. It puts the plans' constants and models on the device through `stream`."""

    def __init__(self, work: Pass, device: Device, stream: Stream) -> None:
        self._work, self._device = work, device
        constants = stream.launch(lambda: {member.name: self._uploaded(member) for member in work.members})
        stream.mark().wait()
        self._constants = constants()
        self._first_batch = threading.Lock()
        self._is_compiled = device.kind != "cuda"

    def _uploaded(self, member: Member) -> dict[str, Array]:
        xp = self._device.xp
        for step in member.steps:
            if step.setup:  # Here, so that no batch's time includes the loading.
                step.setup.state(as_workloads_see(self._device))
        return {name: xp.asarray(value, order="C") for name, value in member.plan.constants.items()}

    def _outputs(self, arrays: Mapping[object, Array], region: Region) -> Outputs:
        outputs: Outputs = {}
        computed: dict[str, Any] = {}
        for member in self._work.members:
            inputs = {name: arrays[wanted.key] for name, wanted in member.inputs.items()}
            if self._work.copies_inputs(member):
                inputs = {name: array.copy() for name, array in inputs.items()}
            outputs |= compute_member(
                member, self._device, inputs, self._constants[member.name], region, computed
            )
        return outputs

    def _of_strip(self, loaded: Loaded, region: Region, strip: Region) -> Outputs:
        arrays: dict[object, Array] = {}
        for wanted in self._work.inputs:
            decoded, gather = loaded.gathers[wanted.key]
            arrays[wanted.key] = self._device.gather(decoded, narrowed(gather, wanted, region, strip))
        return self._outputs(arrays, strip)

    @ranged("compute")
    def compute(self, lane: Lane, loaded: Loaded, region: Region, record: Record) -> Outputs:
        strips = strips_of(self._work, region) if self._device.kind != "cuda" else [region]

        def assemble() -> dict[object, Array]:
            gathers = loaded.gathers if len(strips) == 1 else {}
            return {key: self._device.gather(*chunks) for key, chunks in gathers.items()}

        def call_workloads() -> Outputs:
            if len(strips) == 1:
                return self._outputs(assembled(), region)
            return joined(self._work, strips, [self._of_strip(loaded, region, strip) for strip in strips])

        stream, begun = lane.stream, time.perf_counter()
        start = stream.mark()
        with self._alone_until_compiled():
            assembled = stream.launch(assemble)
            middle = stream.mark()
            outputs = stream.launch(call_workloads)
        end = stream.mark()
        end.wait()
        times = [mark.seconds() for mark in (start, middle, end)]
        record.span("assemble", lane.track, times[0], times[1])
        record.span("compute", lane.track, times[1], times[2])
        record.held_seconds["compute"] += time.perf_counter() - begun
        assembled()  # A failure to assemble comes before whatever it caused.
        return outputs()

    @contextmanager
    def _alone_until_compiled(self) -> Iterator[None]:
        """Lanes that met a new CuPy operation together would each compile it, and slow one another down."""
        if not self._is_compiled:
            with self._first_batch:
                if not self._is_compiled:
                    yield
                    self._is_compiled = True
                    return
        yield


def describe(region: Mapping[str, slice]) -> str:
    return ", ".join(f"{dim} {side.start}:{side.stop}" for dim, side in region.items()) or "the whole array"


def compute_member(
    member: Member,
    device: Device,
    inputs: Mapping[str, Array],
    constants: Mapping[str, Array],
    region: Region,
    computed: dict[str, Any] | None = None,
) -> Outputs:
    """Members of one chain share in `computed` the workloads that they have done for this batch."""
    sides = dict(zip(member.plan.split, region, strict=True))
    if member.fusion:
        shared = {} if computed is None else computed
        outputs = member.fusion.compute(member, device, inputs, constants, sides, shared)
    else:
        outputs = call_workload(member, device, inputs, constants, sides)
    return {(member.name, name): arrays for name, arrays in outputs.items()}


def call_workload(
    member: Member,
    device: Device,
    inputs: Mapping[str, Array],
    constants: Mapping[str, Array],
    sides: Mapping[str, slice],
) -> dict[str, tuple[Array, ...]]:
    lengths = {dim: side.stop - side.start for dim, side in sides.items()}
    seen = as_workloads_see(device)
    state = member.setup.state(seen) if member.setup else None
    batch = Batch(inputs, sides, constants, member.plan.context, device.xp, state)
    where = f"{member.name}, on the batch {describe(sides)},"
    # The device's faults become headrace's errors first, so that they are not blamed on the workload.
    with users_code(where), device.bound(), pytorch.computing(seen, has_model=member.setup is not None):
        answer = (member.workload.kernel if device.kind == "cuda" else member.workload.compute)(batch)
        if not isinstance(answer, Mapping) or answer.keys() != member.plan.outputs.keys():
            found = list(answer) if isinstance(answer, Mapping) else f"a {type(answer).__name__}"
            raise WorkloadError(
                f"{where} returned {found}. Return a dict with the keys {list(member.plan.outputs)}."
            )
        return {
            name: sink.checked(
                name,
                pytorch.as_arrays(answer[name], device.xp),
                lengths,
                device.xp,
                f"{where} returned {name!r}",
            )
            for sink in member.sinks
            for name in sink.outputs
        }
