"""The engine: it accepts parts, and carries their batches through every stage without draining in between."""

import functools
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field

from threadpoolctl import ThreadpoolController

from headrace.devices.cuda.nvml import read_gpu
from headrace.devices.cuda.nvtx import ranged
from headrace.devices.interface import Device
from headrace.engine.metrics.record import PartReport, Record
from headrace.engine.pipeline.carrier import Carrier
from headrace.engine.pipeline.load import Lane
from headrace.engine.pipeline.merge import PartMerger
from headrace.engine.pipeline.stages import Stages
from headrace.engine.pipeline.threads import start_thread
from headrace.engine.pipeline.transfer import SlabSource
from headrace.engine.planning.inputs import Region
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.engine.resume.markers import Markers
from headrace.errors import DeviceFaultError
from headrace.settings import Settings
from headrace.workloads.models import pytorch

STALL_SECONDS = 300
"""How long the device may take to decode one batch before the run is ended."""
_COMMITTERS = 4


@dataclass
class _Part:
    index: int
    batches: Iterator[tuple[int, Region]]
    merger: PartMerger
    future: Future[PartReport] = field(default_factory=Future)
    lock: threading.Lock = field(default_factory=threading.Lock)
    references: int = 1
    """The lanes that carry its batches, and one more while it is in the queue."""
    error: BaseException | None = None


class Engine:
    """Runs one step on one device. A part's future is done when its marker is durable.

    `change_stages` is given the usual stages, and returns those to run. `slabs` stands in for the device's own.
    """

    def __init__(
        self,
        step: Step,
        schedule: Schedule,
        device: Device,
        settings: Settings,
        *,
        change_stages: Callable[[Stages], Stages] | None = None,
        slabs: SlabSource | None = None,
    ) -> None:
        self.step, self.schedule, self.device = step, schedule, device
        self._markers = Markers(step)
        self._queue: deque[_Part] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self._lane_error: BaseException | None = None
        with device.bound(), ExitStack() as resources:
            resources.enter_context(one_blas_thread(device))
            self._carrier = Carrier(step, schedule, device, settings, resources, slabs=slabs)
            self._committers = resources.enter_context(ThreadPoolExecutor(_COMMITTERS, "headrace commit"))
            if device.kind != "cuda" and any(member.setup for member in step.work.steps):
                resources.enter_context(pytorch.one_thread())  # Only now, since `setup` may have imported it.
            if change_stages:
                self._carrier.stages = change_stages(self._carrier.stages)
            self._resources = resources.pop_all()
        self._threads = [start_thread(lane.track, self._serve, lane) for lane in self._carrier.lanes]

    def submit(self, part: int) -> Future[PartReport]:
        batches = enumerate(self.step.layout.grid.batches(part, self.schedule.batch))
        state = _Part(part, batches, PartMerger(self.step, Record(part)))
        state.future.set_running_or_notify_cancel()
        with self._changed:
            if self._closing:
                raise CancelledError
            self._queue.append(state)
            self._changed.notify_all()
        return state.future

    def check(self) -> None:
        """The watchdog: call it now and then while waiting for parts."""
        if self._lane_error:
            raise self._lane_error
        if self._stalled():
            raise stall_error(self.device)

    def close(self) -> None:
        """Stop promptly. Parts that are whole are still committed; the others end in `CancelledError`."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._carrier.stop()
        for thread in self._threads:
            while thread.is_alive():
                if self._stalled():
                    return  # The stalled lane's buffers are in use for ever, so nothing may be given back.
                thread.join(0.5)
        while self._queue:
            part = self._queue.popleft()
            unfinished = self._lane_error or next(part.batches, None)
            part.error = part.error or (CancelledError() if unfinished else None)
            self._release_part(part)
        with suppress(DeviceFaultError), self.device.bound():  # The part that met the fault has reported it.
            self._resources.close()

    def _stalled(self) -> bool:
        return any_is_stalled(self._carrier.lanes)

    def _serve(self, lane: Lane) -> None:
        try:
            while batch := self._next_batch():
                self._serve_batch(lane, *batch)
        except BaseException as error:  # Without this, the run would wait for the lane's parts for ever.
            self._lane_error = self._lane_error or error

    def _serve_batch(self, lane: Lane, part: _Part, number: int, region: Region) -> None:
        try:
            with self.device.bound():
                outcome = self._carrier.carry(
                    lane, region, Record(part.index, number, pass_name=self.step.name)
                )
            with part.lock:
                part.merger.add(number, outcome)
        except BaseException as error:
            part.error = part.error or error
            with suppress(DeviceFaultError), self.device.bound():
                lane.stream.mark().wait()
        self._carrier.stages.release(lane)
        self._release_part(part)

    def _next_batch(self) -> tuple[_Part, int, Region] | None:
        with self._changed:
            while not self._closing:
                if not self._queue:
                    self._changed.wait()
                    continue
                part = self._queue[0]
                batch = None if part.error else next(part.batches, None)
                if batch is None:
                    self._release_part(self._queue.popleft())
                    continue
                with part.lock:
                    part.references += 1
                return part, *batch
        return None

    def _release_part(self, part: _Part) -> None:
        """Drop one reference to a part. The last one commits the part, or reports its error."""
        with part.lock:
            part.references -= 1
            if part.references:
                return
        if part.error:
            part.future.set_exception(part.error)
        else:
            self._committers.submit(self._commit, part)

    @ranged("commit")
    def _commit(self, part: _Part) -> None:
        try:
            start, record = time.perf_counter(), part.merger.record
            part.merger.commit(self._markers, part.index)
            record.span("commit", f"commit {threading.current_thread().name[-1]}", start, time.perf_counter())
            with self.device.bound():
                used = self.device.used_bytes(), read_gpu(self.device.label)
            report = PartReport(part.index, process_name(), self.device.label, record, *used)
        except BaseException as error:
            part.future.set_exception(error)
        else:
            part.future.set_result(report)


def any_is_stalled(lanes: Iterable[Lane]) -> bool:
    since = list(filter(None, (lane.decoding_since for lane in lanes)))
    return bool(since) and time.perf_counter() - min(since) > STALL_SECONDS


def stall_error(device: Device) -> DeviceFaultError:
    return DeviceFaultError(
        f"{device.label} has been decoding one batch for {STALL_SECONDS} s; a damaged chunk can "
        "cause that. Run the same command again with --decode host, which names it."
    )


def one_blas_thread(device: Device) -> AbstractContextManager[object]:
    """On the host, lanes are the parallelism. BLAS threads would only compete with them."""
    return nullcontext() if device.kind == "cuda" else _blas().limit(limits=1)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
