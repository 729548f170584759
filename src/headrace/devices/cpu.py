"""The CPU as a device: work is done by the time the call that queues it returns."""

import time
from collections.abc import Callable

import numpy as np

from headrace.devices.gather import Gather, gather_on_host
from headrace.devices.interface import Device, Mark, Slab, Stream, T
from headrace.workload import Array


class _Now:
    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def wait(self) -> None:
        return

    def seconds(self) -> float:
        return self._seconds


class HostStream:
    def mark(self) -> Mark:
        return _Now()

    def upload(self, target: Array, offset: int, slab: Slab, count: int) -> None:
        target[offset : offset + count] = slab[:count]

    def download(self, slab: Slab, source: Array, offset: int) -> None:
        slab[:] = source.ravel().view(np.uint8)[offset : offset + len(slab)]

    def launch(self, work: Callable[[], T]) -> Callable[[], T]:
        result = work()
        return lambda: result


class CpuDevice(Device):
    kind = label = "cpu"
    xp = np
    shares_host_memory = True

    def new_stream(self, role: str) -> Stream:
        return HostStream()

    def callers_stream(self) -> Stream:
        return HostStream()

    def gather(self, decoded: Array, gather: Gather) -> Array:
        return gather_on_host(decoded, gather)
