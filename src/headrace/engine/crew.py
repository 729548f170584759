"""Threads that read or write, each with a stream and slabs of its own."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.devices.interface import Device, Mark, Slab, Stream
from headrace.devices.nvtx import ranged
from headrace.workload import Array

Item = TypeVar("Item")
Result = TypeVar("Result")


class Port:
    """One thread's way to and from the device. Slabs are pinned at first use, by that thread."""

    def __init__(self, device: Device, stream: Stream, number: int, slab_bytes: int) -> None:
        self.device, self.stream, self.number = device, stream, number
        self._slab_bytes = slab_bytes
        self._slabs: list[tuple[Slab, Mark | None]] = []

    def next_slab(self) -> tuple[Slab, float]:
        """The less recently uploaded of two slabs, once that upload is over, and the seconds this took."""
        if len(self._slabs) < 2:
            self._slabs.append((self.device.take_slab(self._slab_bytes), None))
            return self._slabs[-1][0], 0.0
        self._slabs.reverse()
        slab, uploaded = self._slabs[-1]
        start = time.perf_counter()
        if uploaded:
            uploaded.wait()
        return slab, time.perf_counter() - start

    @ranged("upload")
    def upload(self, target: Array, offset: int, count: int) -> tuple[Mark, Mark]:
        """Send the start of the slab that `next_slab` last gave."""
        slab, start = self._slabs[-1][0], self.stream.mark()
        self.stream.upload(target, offset, slab, count)
        end = self.stream.mark()
        self._slabs[-1] = slab, end
        return start, end

    @ranged("download")
    def download(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        """Host copies of contiguous arrays. Small ones share a slab and one wait."""
        if self.device.shares_host_memory:
            return [np.array(array) for array in arrays]
        slab = self._slabs[0][0] if self._slabs else self.next_slab()[0]
        copies = [np.empty(array.shape, array.dtype) for array in arrays]
        queued: list[tuple[Slab, Slab]] = []
        used = 0
        for array, copy in zip(arrays, copies, strict=True):
            target, done = copy.reshape(-1).view(np.uint8), 0
            while done < len(target):
                count = min(len(target) - done, len(slab) - used)
                self.stream.download(slab[used : used + count], array, done)
                queued.append((target[done : done + count], slab[used : used + count]))
                done, used = done + count, used + count
                if used == len(slab):
                    self._collect(queued)
                    used = 0
        self._collect(queued)
        return copies

    def _collect(self, queued: list[tuple[Slab, Slab]]) -> None:
        if queued:
            self.stream.mark().wait()
        for target, landed in queued:
            target[:] = landed
        queued.clear()

    def return_slabs(self) -> None:
        while self._slabs:
            self.device.return_slab(self._slabs.pop()[0])


@contextmanager
def open_port(device: Device, role: str, number: int, slab_bytes: int) -> Iterator[Port]:
    port = None
    try:
        with device.stream(role) as stream:
            yield (port := Port(device, stream, number, slab_bytes))
    finally:
        if port:  # The stream is idle by now.
            port.return_slabs()


class _Errand:
    def __init__(self, work: Callable[[Port, Any], Any], count: int) -> None:
        self.work, self.results, self.left = work, [None] * count, count
        self.error: BaseException | None = None
        self.lock, self.done = threading.Lock(), threading.Event()


class Crew:
    """Serves its callers first come, first served, so the oldest batch is the first to be whole."""

    def __init__(self, role: str, ports: Sequence[Port]) -> None:
        self._queue: queue.SimpleQueue[tuple[_Errand, int, Any] | None] = queue.SimpleQueue()
        self._stopping = False
        self._threads = [start_thread(f"{role} {port.number}", self._serve, port) for port in ports]

    def map(self, work: Callable[[Port, Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns, or raises the first error, only when no thread is still at any of the items."""
        errand = _Errand(work, len(items))
        for place, item in enumerate(items):
            self._queue.put((errand, place, item))
        if items:
            errand.done.wait()
        if errand.error:
            raise errand.error
        return errand.results  # type: ignore[return-value]

    def stop(self) -> None:
        """Skip whatever has not begun."""
        self._stopping = True

    def close(self) -> None:
        """Only when no call to `map` is under way."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, port: Port) -> None:
        while task := self._queue.get():
            self._do(port, *task)
            del task  # An idle thread must not keep a batch's buffers alive.

    def _do(self, port: Port, errand: _Errand, place: int, item: Any) -> None:
        try:
            if self._stopping:
                raise CancelledError
            if not errand.error:
                with port.device.bound():
                    errand.results[place] = errand.work(port, item)
        except BaseException as error:
            errand.error = errand.error or error
        with errand.lock:
            errand.left -= 1
            if not errand.left:
                errand.done.set()


def start_thread(name: str, work: Callable[..., None], *args: Any) -> threading.Thread:
    # A daemon, so that a thread stuck on a stalled device cannot keep the process alive.
    thread = threading.Thread(target=work, args=args, name=f"headrace {name}", daemon=True)
    thread.start()
    return thread
