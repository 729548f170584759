"""Getting a batch's chunks onto the device, decoded.

A *lane* carries one batch at a time, on its own thread, stream and buffers. It waits on the host for each
stage before it starts the next, so stages overlap across lanes and no lane's stream waits for another's.
"""

import itertools
import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import pieces
from headrace.devices.cuda.nvtx import ranged
from headrace.devices.gather import Gather
from headrace.devices.interface import Device, Encoded, Mark
from headrace.engine.metrics.record import Record
from headrace.engine.pipeline.threads import CallingThread, ThreadPool
from headrace.engine.pipeline.transfer import Channel, SlabRing, SlabSource, open_channel
from headrace.engine.planning.inputs import Indexes, Region, chunk_table
from headrace.engine.planning.passes import Pass
from headrace.engine.planning.schedule import ASKED_FOR, Schedule, download_slab_bytes
from headrace.errors import DamagedChunkError
from headrace.settings import Settings
from headrace.storage.opening import open_reader
from headrace.storage.reader import ChunkReader, Decoded, Fetched, Reading
from headrace.workload import Array


class Lane:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.stream, self.track = channel, channel.stream, f"lane {channel.number}"
        self.decoding_since: float | None = None
        """Set while the lane waits for the device's decoder, which damaged input can stall."""
        self._buffers: dict[str, Array] = {}

    def buffer(self, name: str, size: int) -> Array:
        """At least `size` bytes, the same ones for every batch."""
        if name in self._buffers and len(self._buffers[name]) < size:
            del self._buffers[name]
            size += size // 8
        if name not in self._buffers:
            self._buffers[name] = self.channel.device.empty(size, self.stream)
        return self._buffers[name]

    @contextmanager
    def waiting_for_decoder(self) -> Iterator[None]:
        self.decoding_since = time.perf_counter()
        try:
            yield
        finally:
            self.decoding_since = None

    def release(self) -> None:
        """The batch is over, and the next will overwrite its buffers."""
        for buffer in self._buffers.values():
            self.channel.device.release(buffer)

    def give_away(self) -> None:
        """Leave the buffers to whoever holds views of them."""
        self._buffers.clear()


@dataclass(frozen=True)
class _Fetch:
    """One array's chunks for one batch."""

    location: str
    reader: ChunkReader
    chunks: Indexes
    decoded: Array
    packed: Array | None
    """Where compressed chunks go, on the device route."""


class _Group(NamedTuple):
    """The chunks that one reader took at once."""

    fetch: _Fetch
    first: int
    fetched: Fetched
    reader: int
    start: float
    end: float
    pinning_seconds: float
    slab_wait_seconds: float
    upload: tuple[Mark, Mark] | None


@dataclass(frozen=True)
class Loaded:
    gathers: dict[Hashable, tuple[Array, Gather]]
    """By input key: the decoded chunks, and how to assemble them."""
    stamps: list[tuple[str, Indexes, NDArray[np.uint64]]]
    """A variable's location, chunks of it, and their stamps."""
    encoded: list[tuple[_Fetch, list[_Group]]]
    """The chunks that the device has yet to decode."""
    unfinished: list[_Fetch]
    """The chunks that their reader has yet to finish."""


class Loader:
    """The readers and lanes of one pass. They close with `resources`.

    A `borrowed` lane is the only one, and reads for itself. The loader then starts no thread and takes no stream.
    """

    def __init__(
        self,
        work: Pass,
        schedule: Schedule,
        device: Device,
        slabs: SlabSource,
        settings: Settings,
        resources: ExitStack,
        borrowed: Lane | None = None,
    ) -> None:
        self._work, self._schedule, self._device = work, schedule, device
        self._readers: dict[str, ChunkReader] = {}
        for variable in work.variables:
            reading = Reading(settings.cache, settings.strict, work.needed(variable))
            self._readers[variable.location] = resources.enter_context(
                closing(open_reader(variable, reading))
            )
        for variable in work.variables:
            self._load_code(self._readers[variable.location], len(variable.shape))
        slab_bytes = max(
            schedule.group_chunks(r.format) * self._slot_bytes(r) for r in self._readers.values()
        )
        if borrowed:  # Then the slabs that the device has kept from like steps fit, and none is pinned anew.
            slab_bytes = 1 << (slab_bytes - 1).bit_length()
        self.lanes = [borrowed] if borrowed else self._open_lanes(slabs, resources)
        self._slabs = resources.enter_context(closing(SlabRing(slabs, schedule.slabs, slab_bytes)))
        self._slabs_taken = itertools.count()
        self._reader_pool: ThreadPool | CallingThread
        if borrowed:
            self._channels, self._reader_pool = [borrowed.channel], CallingThread(borrowed.channel)
            return
        self._channels = [
            resources.enter_context(open_channel(device, slabs, "reader", n, 0))
            for n in range(schedule.readers)
        ]
        self._reader_pool = resources.enter_context(closing(ThreadPool("reader", self._channels)))

    def _open_lanes(self, slabs: SlabSource, resources: ExitStack) -> list[Lane]:
        device, schedule, lanes = self._device, self._schedule, []
        device.expect((self._work.name, schedule))
        for number in range(schedule.lanes):
            channel = open_channel(device, slabs, f"lane {number}", number, download_slab_bytes(schedule))
            lanes.append(Lane(resources.enter_context(channel)))
        for lane in lanes:
            resources.callback(lane.give_away)  # Runs after the readers' streams have drained.
        return lanes

    def stop(self) -> None:
        """End the reads that wait, for a reader or for a server, in `CancelledError`."""
        self._reader_pool.stop()
        for reader in self._readers.values():
            reader.cancel()

    def read(self, lane: Lane, region: Region, record: Record) -> Loaded:
        chunks_along, gather_by_input = {}, {}
        for batch_input in self._work.inputs:
            form = self._readers[batch_input.variable.location].format
            chunks_along[batch_input.key], gather_by_input[batch_input.key] = batch_input.cover(region, form)
        fetches = {}
        for number, batch_input in enumerate(self._work.fetches):
            chunks = chunk_table(chunks_along[batch_input.key])
            fetches[batch_input.chunks_key] = self._make_fetch(
                lane, number, batch_input.variable.location, chunks
            )
        groups = self._read(list(fetches.values()), record)
        stamps, encoded = [], []
        for batch_input, fetch in zip(self._work.fetches, fetches.values(), strict=True):
            fetch_groups = [group for group in groups if group.fetch is fetch]
            if fetch.packed is not None:
                encoded.append((fetch, fetch_groups))
            fetch_stamps = np.concatenate([group.fetched.stamps for group in fetch_groups])
            stamps.append((batch_input.variable.location, fetch.chunks, fetch_stamps))
            record.counts["chunks"] += len(fetch.chunks)
            record.counts["decoded_bytes"] += len(fetch.chunks) * fetch.reader.format.chunk_bytes
        gathers = {
            each.key: (fetches[each.chunks_key].decoded, gather_by_input[each.key])
            for each in self._work.inputs
        }
        unfinished = [fetch for fetch in fetches.values() if fetch.reader.format.finishes]
        return Loaded(gathers, stamps, encoded, unfinished)

    def decode(self, lane: Lane, loaded: Loaded, record: Record) -> None:
        for fetch, groups in loaded.encoded:
            self._decode(lane, fetch, groups, record)
        for fetch in loaded.unfinished:
            self._finish(lane, fetch, record)

    def _make_fetch(self, lane: Lane, number: int, location: str, chunks: Indexes) -> _Fetch:
        """The buffers have room for the largest batch, so that the lane allocates them only once."""
        reader = self._readers[location]
        count = max(self._schedule.most_chunks[number], len(chunks))
        packed = None
        if self._on_device(reader) and not self._host_serves_meanwhile(reader):
            packed = lane.buffer(f"packed {number}", count * reader.format.encoded_bytes)
        decoded = lane.buffer(f"decoded {number}", count * reader.format.chunk_bytes)
        return _Fetch(location, reader, chunks, decoded, packed)

    def _load_code(self, reader: ChunkReader, rank: int) -> None:
        """In the first batch, loading it would be timed as reading."""
        no_chunks, no_bytes = np.empty((0, rank), np.int64), np.empty(0, np.uint8)
        if self._on_device(reader) and not self._host_serves_meanwhile(reader):
            reader.read_encoded(no_chunks, no_bytes)
        else:
            reader.read_decoded(no_chunks, no_bytes)

    def _on_device(self, reader: ChunkReader) -> bool:
        return self._schedule.decode == "device" and bool(reader.format.device_kinds)

    def _host_serves_meanwhile(self, reader: ChunkReader) -> bool:
        """Until the device's route is compiled, the host decodes, if the user lets it and the slabs have room."""
        form = reader.format
        if self._schedule.decode_reason == ASKED_FOR or form.encoded_bytes < form.chunk_bytes:
            return False
        has_decoders = self._device.has_decoders(form.device_kinds)
        return not (reader.is_compiled() and has_decoders)

    def _slot_bytes(self, reader: ChunkReader) -> int:
        return reader.format.encoded_bytes if self._on_device(reader) else reader.format.chunk_bytes

    def _read(self, fetches: list[_Fetch], record: Record) -> list[_Group]:
        start, items = time.perf_counter(), []
        for fetch in fetches:
            count = self._schedule.group_chunks(fetch.reader.format)
            items += [(fetch, slice(first, first + count)) for first in range(0, len(fetch.chunks), count)]
        try:
            groups = self._reader_pool.map(self._read_group, items)
        except BaseException:
            for channel in self._channels:  # Uploads still under way must not land in the lane's next batch.
                channel.stream.mark().wait()
            raise
        read = time.perf_counter()
        last_upload_by_reader = {group.reader: group.upload[1] for group in groups if group.upload}
        for uploaded in last_upload_by_reader.values():
            uploaded.wait()
        _record_groups(groups, record, read - start, time.perf_counter() - read)
        return groups

    @ranged("read")
    def _read_group(self, channel: Channel, item: tuple[_Fetch, slice]) -> _Group:
        fetch, rows = item
        chunks, form = fetch.chunks[rows], fetch.reader.format
        slot_bytes = form.chunk_bytes if fetch.packed is None else form.encoded_bytes
        offset, size = rows.start * slot_bytes, len(chunks) * slot_bytes
        begun = time.perf_counter()
        if self._device.shares_host_memory:
            fetched = fetch.reader.read_decoded(chunks, fetch.decoded[offset : offset + size])
            return _Group(
                fetch, rows.start, fetched, channel.number, begun, time.perf_counter(), 0.0, 0.0, None
            )
        is_first_use = next(self._slabs_taken) < self._schedule.slabs
        slab, upload = self._slabs.take(), None
        try:
            start = time.perf_counter()
            if fetch.packed is None:
                fetched, target = fetch.reader.read_decoded(chunks, slab[:size], is_slab=True), fetch.decoded
            else:
                fetched, target = fetch.reader.read_encoded(chunks, slab[:size]), fetch.packed
                size = fetched.used_bytes
            end = time.perf_counter()
            upload = channel.upload(target, offset, slab, size)
        finally:
            self._slabs.put(slab, upload[1] if upload else None)
        pinning, waiting = (start - begun, 0.0) if is_first_use else (0.0, start - begun)
        return _Group(fetch, rows.start, fetched, channel.number, start, end, pinning, waiting, upload)

    @ranged("decode")
    def _decode(self, lane: Lane, fetch: _Fetch, groups: list[_Group], record: Record) -> None:
        begun, form, count = time.perf_counter(), fetch.reader.format, len(fetch.chunks)
        chunk_bytes, encoded = form.chunk_bytes, _joined(fetch, groups)
        most_chunks = len(fetch.decoded) // chunk_bytes
        target = lane.buffer("blocks", most_chunks * form.block_bytes) if form.block_bytes else fetch.decoded

        def decode() -> Array:
            verdict = self._device.decode(encoded, target, lane.buffer)
            if form.block_bytes:
                data = fetch.decoded[: count * chunk_bytes]
                fetch.reader.assemble(target, Decoded(fetch.chunks, data, self._device.xp, lane.buffer))
            return verdict

        start = lane.stream.mark()
        with lane.waiting_for_decoder():
            first_failure = lane.stream.launch(decode)
            end = lane.stream.mark()
            end.wait()
        failed = int(lane.channel.download([first_failure()])[0][0])
        if failed >= 0:
            chunk = fetch.chunks[failed // encoded.chunk_bytes, None]
            fetch.reader.read_decoded(chunk, np.empty(chunk_bytes, np.uint8))  # The host's error is precise.
            raise DamagedChunkError(
                f"The GPU could not decode chunk {fetch.reader.key(chunk[0])}. Run again with --decode host."
            )
        record.span("decode", lane.track, start.seconds(), end.seconds(), len(fetch.chunks) * chunk_bytes)
        record.held_seconds["decode"] += time.perf_counter() - begun

    @ranged("finish")
    def _finish(self, lane: Lane, fetch: _Fetch, record: Record) -> None:
        begun, size_bytes = time.perf_counter(), len(fetch.chunks) * fetch.reader.format.chunk_bytes
        decoded = Decoded(fetch.chunks, fetch.decoded[:size_bytes], self._device.xp, lane.buffer)
        start = lane.stream.mark()
        findings = lane.stream.launch(lambda: fetch.reader.finish(decoded))
        end = lane.stream.mark()
        end.wait()
        for name, count in findings().items():
            record.findings[fetch.location, name] += count
        record.span("decode", lane.track, start.seconds(), end.seconds())
        record.held_seconds["decode"] += time.perf_counter() - begun


def _joined(fetch: _Fetch, groups: list[_Group]) -> Encoded:
    """The groups' tables as one, counted from the start of the batch's buffers."""
    form = fetch.reader.format
    tables = [group.fetched.pieces for group in groups if group.fetched.pieces is not None]
    table = np.concatenate(tables)
    first = np.repeat([group.first for group in groups], [len(each) for each in tables])
    table[:, pieces.SOURCE] += first * form.encoded_bytes
    target_bytes = form.block_bytes or form.chunk_bytes
    table[:, pieces.TARGET] += first * target_bytes
    shuffles = np.zeros((len(fetch.chunks), pieces.SHUFFLE_COLUMNS), np.int64) if form.shuffled else None
    for group in groups:
        rows = group.fetched.shuffles
        if shuffles is not None and rows is not None:
            shuffles[group.first : group.first + len(rows)] = rows
    return Encoded(fetch.packed, table, shuffles, target_bytes)


def _record_groups(groups: list[_Group], record: Record, read_seconds: float, upload_seconds: float) -> None:
    slab_wait = 0.0
    for group in groups:
        fetched, track = group.fetched, f"reader {group.reader}"
        decoded_size = len(fetched.stamps) * group.fetch.reader.format.chunk_bytes
        # A reader alternates between reading and decoding; the spans show the two totals.
        middle = max(group.end - fetched.decode_seconds, group.start)
        record.span("read", track, group.start, middle, fetched.stored_bytes)
        if fetched.decode_seconds:
            record.span("decode", track, middle, group.end, decoded_size)
        if group.upload:
            size = fetched.used_bytes or decoded_size
            start, end = (mark.seconds() for mark in group.upload)
            record.span("upload", f"upload {group.reader}", start, end, size)
            record.counts["uploaded_bytes"] += size
        record.counts["stored_bytes"] += fetched.stored_bytes
        record.counts["filled_chunks"] += fetched.filled
        record.counts["gated_chunks"] += fetched.host_decoded
        slab_wait += group.slab_wait_seconds
    # The lane waited for the readers, and they were reading, decoding, or waiting for an upload to free a slab.
    shares = {"read": record.seconds["read"], "decode": record.seconds["decode"], "upload": slab_wait}
    # Or they were pinning a slab, which is start-up and so is charged to no stage.
    whole = sum(shares.values()) + sum(group.pinning_seconds for group in groups)
    for stage, share in shares.items():
        record.held_seconds[stage] += read_seconds * share / (whole or 1)
    record.held_seconds["upload"] += upload_seconds
    record.seconds["slab_wait"] += slab_wait
