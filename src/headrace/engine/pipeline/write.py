"""Getting a batch's outputs off the device: into Zarr chunks, or onto the host for its part's marker."""

import functools
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from headrace.devices.cuda.nvtx import ranged
from headrace.devices.interface import Device
from headrace.engine.metrics.record import Record
from headrace.engine.pipeline.compute import Outputs
from headrace.engine.pipeline.flushing import Flushed, Flushers
from headrace.engine.pipeline.load import Lane
from headrace.engine.pipeline.threads import ThreadPool
from headrace.engine.pipeline.transfer import Channel, SlabSource, open_channel
from headrace.engine.planning.inputs import Region
from headrace.engine.planning.schedule import Schedule, writer_slab_bytes
from headrace.engine.planning.step import Step
from headrace.engine.sinks.base import Key
from headrace.outputs import Partial
from headrace.storage.writing.object_writer import Draft, ObjectWriter
from headrace.workload import Array


class _Object(NamedTuple):
    """A chunk or a shard, still on the device."""

    writer: ObjectWriter
    place: tuple[int, ...]
    values: Array


class _Written(NamedTuple):
    track: str
    draft: Draft
    start: float
    downloaded: float
    end: float


class Writer:
    """The write stage of one step. Its threads close with `resources`."""

    def __init__(
        self, step: Step, schedule: Schedule, device: Device, slabs: SlabSource, resources: ExitStack
    ) -> None:
        self._split, self._device = step.work.split, device
        # Writers that waited for their own flushes would all compress, and all wait, at the same times.
        self._flushers = resources.enter_context(closing(Flushers(2 * schedule.writers)))
        slab_bytes = writer_slab_bytes(step.layout)
        channels = [
            resources.enter_context(open_channel(device, slabs, "writer", number, slab_bytes))
            for number in range(schedule.writers)
        ]
        self._threads = resources.enter_context(closing(ThreadPool("writer", channels)))
        self._writers: dict[Key, ObjectWriter] = {}
        for member in step.work.members:
            for sink in member.sinks:
                for name in sink.outputs:
                    writer = sink.writer(name, step.destination(member))
                    if writer:
                        self._writers[member.name, name] = writer

    def stop(self) -> None:
        self._threads.stop()

    def download_for_marker(self, lane: Lane, outputs: Outputs, record: Record) -> dict[Key, Partial]:
        """Host copies of the outputs that `write` leaves alone."""
        start = time.perf_counter()
        rest = {key: arrays for key, arrays in outputs.items() if key not in self._writers}
        copies = lane.channel.download([array for arrays in rest.values() for array in arrays])
        if copies:
            size_bytes, end = sum(copy.nbytes for copy in copies), time.perf_counter()
            record.span("download", lane.track, start, end, size_bytes)
            record.held_seconds["download"] += end - start
            record.counts["downloaded_bytes"] += size_bytes
        in_order = iter(copies)
        return {key: tuple(next(in_order) for _ in arrays) for key, arrays in rest.items()}

    def write(self, outputs: Outputs, region: Region, record: Record) -> set[Path]:
        """The lane waits for its writers, so a tile may be a view of the lane's own buffers."""
        begun = time.perf_counter()
        objects = self._objects(outputs, dict(zip(self._split, region, strict=True)))
        if not objects:
            return set()
        flushes: list[Future[Flushed]] = []
        try:
            written = self._threads.map(functools.partial(self._write_object, flushes=flushes), objects)
            writing_seconds = time.perf_counter() - begun
        finally:
            wait(flushes)
        for flushed in flushes:
            record.span("write", *flushed.result())
        record.held_seconds["write"] += time.perf_counter() - begun - writing_seconds
        seconds = {"download": 0.0, "write": 0.0}
        for item, done in zip(objects, written, strict=True):
            if not self._device.shares_host_memory:
                record.span("download", done.track, done.start, done.downloaded, item.values.nbytes)
                record.counts["downloaded_bytes"] += item.values.nbytes
                seconds["download"] += done.downloaded - done.start
            record.span("write", done.track, done.downloaded, done.end, done.draft.stored_bytes)
            record.counts["written_bytes"] += done.draft.stored_bytes
            seconds["write"] += done.end - done.downloaded
        for stage, share in seconds.items():
            record.held_seconds[stage] += writing_seconds * share / sum(seconds.values())
        return {done.draft.path.parent for done in written}

    def _objects(self, outputs: Outputs, sides: Mapping[str, slice]) -> list[_Object]:
        objects = []
        for key, writer in self._writers.items():
            (tile,) = outputs[key]
            for place, cuts in writer.array.objects(sides):
                objects.append(_Object(writer, place, tile[(*cuts, ...)]))
        return objects

    @ranged("write")
    def _write_object(self, channel: Channel, item: _Object, flushes: list[Future[Flushed]]) -> _Written:
        start = time.perf_counter()
        values = item.values if self._device.shares_host_memory else channel.borrow(item.values)
        downloaded = time.perf_counter()
        draft = item.writer.write(item.place, values)
        flushes.append(self._flushers.submit(draft))
        return _Written(f"writer {channel.number}", draft, start, downloaded, time.perf_counter())
