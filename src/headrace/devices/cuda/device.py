"""An NVIDIA GPU, through CuPy."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

import cupy
import numpy as np
from cupy.cuda import runtime

from headrace.codecs.registry import device_decoder
from headrace.devices.cuda.decode import decode_on_device
from headrace.devices.cuda.gather import gather_on_device
from headrace.devices.cuda.pinning import pinned_slab
from headrace.devices.cuda.streams import Clock, CudaStream
from headrace.devices.gather import Gather
from headrace.devices.interface import Device, Encoded, Slab, Stream
from headrace.errors import DeviceFaultError, DeviceMemoryError
from headrace.workload import Array

_OUT_OF_MEMORY = 2  # The same number in the runtime and in the driver.
_BACKGROUND = "background"
"""The role of the streams of lowest priority, for kernels that fill the GPU for tens of milliseconds.

At one priority each short kernel would queue behind all of those, and its lane would stand still meanwhile.
"""


@contextmanager
def _selected(index: int) -> Iterator[None]:
    """Selecting a GPU opens a context on it, so a thread goes back only to one that it was really using.

    `cupy.cuda.Device` would go back to GPU 0, which the run may not have been given.
    """
    previous = runtime.getDevice()
    goes_back = previous != index and cupy.cuda.driver.ctxGetCurrent()
    runtime.setDevice(index)  # In a new thread, only this gives driver calls their context.
    try:
        yield
    finally:
        if goes_back:
            runtime.setDevice(previous)


class CudaDevice(Device):
    kind = "cuda"
    xp = cupy

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, self.label = index, f"cuda:{index}"
        self._footprint: Hashable = None
        self._made: list[Stream] = []  # A borrower that dies in a reference cycle must not take one with it.
        with self.bound():
            self._clock = Clock()

    def new_stream(self, role: str) -> Stream:
        priority = 0 if role == _BACKGROUND else -1
        stream = CudaStream(cupy.cuda.Stream(non_blocking=True, priority=priority), self._clock)
        self._made.append(stream)
        return stream

    def callers_stream(self) -> Stream:
        return CudaStream(cupy.cuda.get_current_stream(), self._clock)

    def follow(self, stream: Stream, other: int) -> None:
        if other >= 0:  # -1 asks for no ordering.
            event = cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(event.ptr, other)
            stream.launch(lambda: cupy.cuda.get_current_stream().wait_event(event))

    def new_slab(self, size: int) -> Slab:
        return pinned_slab(size, self.bound)

    def empty(self, size: int, stream: Stream) -> Array:
        return stream.launch(lambda: cupy.empty(size, np.uint8))()

    def gather(self, decoded: Array, gather: Gather) -> Array:
        view = gather.view(decoded)
        return gather_on_device(decoded, gather) if view is None else view

    def decode(self, encoded: Encoded, decoded: Array, scratch: Callable[[str, int], Array]) -> Array:
        return decode_on_device(encoded, decoded, scratch, self._in_background)

    def has_decoders(self, kinds: Iterable[int]) -> bool:
        return all(device_decoder(kind).is_compiled() for kind in kinds)

    def _in_background(self, queue: Callable[[int], None]) -> None:
        with self.stream(_BACKGROUND) as stream:
            self.follow(stream, cupy.cuda.get_current_stream().ptr)
            stream.launch(lambda: queue(cupy.cuda.get_current_stream().ptr))

    @contextmanager
    def bound(self) -> Iterator[None]:
        try:
            with _selected(self.index):
                yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise self._out_of_memory(error) from error
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            if error.status == _OUT_OF_MEMORY:
                raise self._out_of_memory(error) from error
            raise DeviceFaultError(
                f"{self.label} faulted: {error}. Run the same command again; if the fault returns, add "
                "--decode host, which names a damaged chunk."
            ) from error

    def _out_of_memory(self, error: Exception) -> DeviceMemoryError:
        return DeviceMemoryError(
            f"{self.label} ran out of memory: {error} Free the GPU, or lower --batch-size or --prefetch."
        )

    def expect(self, footprint: Hashable) -> None:
        # The pool keeps an arena for each stream, so blocks cut for other sizes would only pile up.
        if footprint != self._footprint:
            with self.bound():
                cupy.get_default_memory_pool().free_all_blocks()
        self._footprint = footprint

    def used_bytes(self) -> int:
        return int(cupy.get_default_memory_pool().total_bytes())

    def free_bytes(self) -> int:
        """What a run could have: free on the card or cached in the pool, within any limit set on the pool."""
        with self.bound():
            pool = cupy.get_default_memory_pool()
            free = int(runtime.memGetInfo()[0] + pool.free_bytes())
            return min(free, int(pool.get_limit() - pool.used_bytes())) if pool.get_limit() else free
