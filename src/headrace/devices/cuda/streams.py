"""CUDA streams and events, with the quick calls made while holding the GIL.

CuPy lets go of the GIL in every call. With a thread on each core, getting it back takes ten times as long as
queueing a copy, and that halved the rate. So calls that cannot block go straight to the driver.
"""

import ctypes
import functools
import time
from collections.abc import Callable
from ctypes import POINTER, c_float, c_size_t, c_void_p
from typing import Any

import cupy

from headrace.devices.interface import Mark, Slab, T
from headrace.workload import Array

_NOT_READY = 600
_CLOCK_LIFE_SECONDS = 30  # Event times are float32 milliseconds, so an old origin blurs them.
_CLOCK_TRIES = 3
_NARROWEST_ROW_BYTES = 256  # The copy engine is slow with short rows.


@functools.cache
def _driver() -> Any:
    driver = ctypes.PyDLL("libcuda.so.1")
    driver.cuEventRecord.argtypes = c_void_p, c_void_p
    driver.cuEventQuery.argtypes = (c_void_p,)
    driver.cuEventElapsedTime.argtypes = POINTER(c_float), c_void_p, c_void_p
    driver.cuMemcpyAsync.argtypes = c_void_p, c_void_p, c_size_t, c_void_p
    return driver


def _check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)


class Clock:
    """One device's events. It keeps them for reuse, and ties their times to the host's clock."""

    def __init__(self) -> None:
        self.spare: list[Any] = []
        # A mark may die in a reference cycle. If it held the last reference, the collector would destroy its
        # event, which `spare` would then hand out again.
        self._made: list[Any] = []
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._origin = self._new_origin()

    def event(self) -> Any:
        try:
            return self.spare.pop()
        except IndexError:
            event = cupy.cuda.Event(block=True)
            self._made.append(event)
            return event

    def seconds(self, event: Any) -> float:
        if time.perf_counter() - self._origin[1] > _CLOCK_LIFE_SECONDS:
            self._origin = self._new_origin()
        (origin, seconds), elapsed = self._origin, c_float()
        _check(_driver().cuEventElapsedTime(elapsed, origin.ptr, event.ptr))
        return seconds + elapsed.value / 1e3

    def _new_origin(self) -> tuple[Any, float]:
        """The quickest of a few, since a thread that wakes late would shift every span after it."""
        tries = []
        for _ in range(_CLOCK_TRIES):
            begun = time.perf_counter()
            event = self._stream.record(cupy.cuda.Event())
            event.synchronize()
            ended = time.perf_counter()
            tries.append((ended - begun, (event, ended)))
        return min(tries, key=lambda attempt: attempt[0])[1]


class _Event:
    def __init__(self, event: Any, clock: Clock) -> None:
        self._event, self._clock = event, clock

    def __del__(self) -> None:
        self._clock.spare.append(self._event)

    def wait(self) -> None:
        status = _driver().cuEventQuery(self._event.ptr)
        if status == _NOT_READY:
            self._event.synchronize()
        else:
            _check(status)

    def seconds(self) -> float:
        return self._clock.seconds(self._event)


def _as_rows(array: Array) -> tuple[int, int] | None:
    """The number of its rows and the bytes from one to the next, if the copy engine can take it as it lies.

    A chunk of a map usually does. That spares a kernel, which a process's first write would have to load or compile.
    """
    axes = [(length, stride) for length, stride in zip(array.shape, array.strides, strict=True) if length > 1]
    if len(axes) != 2 or axes[1][1] != array.itemsize:
        return None
    (count, pitch_bytes), width_bytes = axes[0], axes[1][0] * array.itemsize
    return (count, pitch_bytes) if _NARROWEST_ROW_BYTES <= width_bytes <= pitch_bytes < 2**31 else None


class CudaStream:
    """Use it only in a thread that is bound to its device."""

    def __init__(self, native: Any, clock: Clock) -> None:
        self._native, self._clock = native, clock

    def mark(self) -> Mark:
        event = self._clock.event()
        _check(_driver().cuEventRecord(event.ptr, self._native.ptr))
        return _Event(event, self._clock)

    def upload(self, target: Array, offset: int, slab: Slab, count: int) -> None:
        _check(_driver().cuMemcpyAsync(target.data.ptr + offset, slab.ctypes.data, count, self._native.ptr))

    def download(self, slab: Slab, source: Array, offset: int) -> None:
        if not source.flags.c_contiguous:
            if len(slab) == source.nbytes and (rows := _as_rows(source)):
                (count, pitch_bytes), runtime = rows, cupy.cuda.runtime
                width_bytes, way = len(slab) // count, runtime.memcpyDeviceToHost
                places = slab.ctypes.data, width_bytes, source.data.ptr, pitch_bytes
                runtime.memcpy2DAsync(*places, width_bytes, count, way, self._native.ptr)
                return
            with self._native:  # The pool lends the copy's memory again only to later work on this stream.
                source = source.copy()
        _check(
            _driver().cuMemcpyAsync(slab.ctypes.data, source.data.ptr + offset, len(slab), self._native.ptr)
        )

    def launch(self, work: Callable[[], T]) -> Callable[[], T]:
        with self._native:
            result = work()
        return lambda: result
