"""Lanes that stay warm for many small steps. A lane carries a whole step, and the others carry other steps.

An `Engine` makes threads, streams and buffers for its step, and shares each batch among its readers. For a step of
a few batches that takes longer than the work, and the device waits while the next engine is made.
"""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from headrace.devices.interface import Device
from headrace.engine.metrics.record import Record
from headrace.engine.pipeline.carrier import Carrier
from headrace.engine.pipeline.engine import any_is_stalled, one_blas_thread, stall_error
from headrace.engine.pipeline.load import Lane
from headrace.engine.pipeline.merge import PartMerger
from headrace.engine.pipeline.threads import start_thread
from headrace.engine.pipeline.transfer import open_channel
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.engine.resume.markers import Stamps
from headrace.engine.sinks.base import Key
from headrace.engine.sinks.spill import SavedPartial
from headrace.errors import DeviceFaultError
from headrace.settings import Settings
from headrace.units import MiB
from headrace.workloads.models import pytorch

_DOWNLOAD_SLAB_BYTES = MiB
_POLL_SECONDS = 0.5


class HeldPart(NamedTuple):
    """What a marker would hold."""

    arrays: dict[Key, SavedPartial]
    stamps: list[Stamps]
    record: Record


class _Order(NamedTuple):
    step: Step
    schedule: Schedule
    number: int
    parts: Future[list[HeldPart]]


class SharedLanes:
    """Up to `count` lanes, each made when it is first needed. Many threads may call `run` at once."""

    def __init__(self, device: Device, settings: Settings, count: int) -> None:
        self.device, self._settings, self._count = device, settings, count
        self._changed = threading.Condition()
        self._all: list[_LaneThread] = []
        self._idle: list[_LaneThread] = []
        self._resources = ExitStack()
        self._is_warm = self._is_vacated = self._is_closing = False

    def run(self, step: Step, schedule: Schedule, number: int, useful_lanes: float) -> list[HeldPart]:
        """All parts of a step that writes no arrays, under a schedule for one lane. Their spans carry `number`.

        Where there are `useful_lanes` already, the step waits for one of them.
        """
        lane, order = (
            self._take_lane(min(useful_lanes, self._count)),
            _Order(step, schedule, number, Future()),
        )
        try:
            lane.orders.put(order)
            while wait([order.parts], _POLL_SECONDS).not_done:
                self._check()
        finally:
            with self._changed:
                # Waking all who wait for one lane would have each take the GIL in vain.
                if self._is_warm and not self._is_vacated:
                    self._changed.notify()
                else:
                    self._changed.notify_all()
                if order.parts.done():
                    self._idle.append(lane)
                    self._is_warm = True
        return order.parts.result()

    @contextmanager
    def vacated(self) -> Iterator[None]:
        """Wait for the lanes and give back their memory, for an engine that needs all of it. One caller at a time."""
        try:
            with self._changed:
                self._is_vacated = True
                while len(self._idle) < len(self._all):
                    self._wait()
                self._end_lanes()
            yield
        finally:
            with self._changed:
                self._is_vacated = False
                self._changed.notify_all()

    def stop(self) -> None:
        """End the steps that wait or are under way in `CancelledError`."""
        with self._changed:
            self._is_closing = True
            for lane in self._all:
                lane.stop()
            self._changed.notify_all()

    def close(self) -> None:
        """Call it only when no call to `run` is under way. A stalled lane's buffers are in use for ever."""
        if len(self._idle) == len(self._all):
            self._end_lanes()
        for lane in self._all:
            lane.orders.put(None)  # Its thread ends if the device ever answers.

    def _take_lane(self, most_lanes: float) -> "_LaneThread":
        """The lane that was used last, since it is the warmest. The first step runs alone, as it compiles."""
        with self._changed:
            while not self._is_closing:
                if not self._is_vacated and self._idle:
                    return self._idle.pop()
                if not self._is_vacated and len(self._all) < (most_lanes if self._is_warm else 1):
                    return self._new_lane()
                self._wait()
        raise CancelledError

    def _new_lane(self) -> "_LaneThread":
        device, number = self.device, len(self._all)
        with device.bound():
            if not number:
                device.expect(SharedLanes)
                self._resources.enter_context(one_blas_thread(device))
            channel = open_channel(device, device, f"lane {number}", number, _DOWNLOAD_SLAB_BYTES)
            lane = Lane(self._resources.enter_context(channel))
        self._all.append(_LaneThread(lane, self._settings, None if number else self._resources))
        return self._all[-1]

    def _end_lanes(self) -> None:
        for lane in self._all:
            lane.close()
        self._all, self._idle, self._is_warm = [], [], False
        with suppress(DeviceFaultError), self.device.bound():  # The step that met the fault has reported it.
            self._resources.close()

    def _wait(self) -> None:
        self._changed.wait(_POLL_SECONDS)
        self._check()

    def _check(self) -> None:
        if any_is_stalled([each.lane for each in self._all]):
            raise stall_error(self.device)


class _LaneThread:
    """The first has the `shared` resources, to which it adds what its first model calls for."""

    def __init__(self, lane: Lane, settings: Settings, shared: ExitStack | None) -> None:
        self.lane, self._settings, self._shared = lane, settings, shared
        self.orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._carrier: Carrier | None = None
        self._is_stopping = False
        self._thread = start_thread(lane.track, self._serve)

    def stop(self) -> None:
        self._is_stopping, carrier = True, self._carrier
        if carrier:
            carrier.stop()

    def close(self) -> None:
        self.orders.put(None)
        self._thread.join()
        self.lane.give_away()

    def _serve(self) -> None:
        while order := self.orders.get():
            try:
                order.parts.set_result(self._carry_step(order))
            except BaseException as error:
                order.parts.set_exception(error)
            del order  # An idle lane must not keep a step's plan alive.

    def _carry_step(self, order: _Order) -> list[HeldPart]:
        step, lane, device = order.step, self.lane, self.lane.channel.device
        with device.bound(), ExitStack() as resources:
            try:
                carrier = Carrier(step, order.schedule, device, self._settings, resources, borrowed=lane)
                self._carrier = carrier
                if self._shared and device.kind != "cuda" and any(each.setup for each in step.work.steps):
                    self._shared.enter_context(pytorch.one_thread())
                    self._shared = None
                return [
                    self._carry_part(carrier, order, part) for part in range(step.layout.grid.parts_total)
                ]
            except BaseException:
                with suppress(DeviceFaultError), device.bound():
                    lane.stream.mark().wait()  # Nothing of this step may land in the next one's buffers.
                raise
            finally:
                self._carrier = None

    def _carry_part(self, carrier: Carrier, order: _Order, part: int) -> HeldPart:
        step = order.step
        merger = PartMerger(step, Record(order.number))
        for batch, region in enumerate(step.layout.grid.batches(part, order.schedule.batch)):
            if self._is_stopping:
                raise CancelledError
            record = Record(order.number, batch, pass_name=step.name)
            merger.add(batch, carrier.carry(self.lane, region, record))
            self.lane.release()
        return HeldPart(*merger.take(), merger.record)
