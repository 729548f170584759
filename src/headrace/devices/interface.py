"""What the engine asks of a device. The CPU, a GPU and the test device run the same pipeline through it."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.devices.gather import Gather
from headrace.workload import Array

T = TypeVar("T")
Slab = NDArray[np.uint8]


class Mark(Protocol):
    """A point in a stream's work."""

    def wait(self) -> None:
        """Block until the stream has passed it."""

    def seconds(self) -> float:
        """When the stream passed it, on the `time.perf_counter` clock. Only after `wait`."""


class Stream(Protocol):
    """Work that runs in order, and may finish long after the call that queued it has returned."""

    def mark(self) -> Mark: ...

    def upload(self, target: Array, offset: int, slab: Slab, count: int) -> None:
        """Copy `slab[:count]` to `target[offset:]`. The caller keeps both intact until a later mark."""

    def download(self, slab: Slab, source: Array, offset: int) -> None:
        """Fill `slab` from byte `offset` of an array, in C order. It need not be contiguous."""

    def launch(self, work: Callable[[], T]) -> Callable[[], T]:
        """Queue what `work` does on the device. Ask for its result only after waiting for a later mark."""


@dataclass(frozen=True)
class Encoded:
    """Compressed chunks on the device, and the tables of `headrace.pieces` that describe them."""

    packed: Array
    pieces: NDArray[np.int64]
    shuffles: NDArray[np.int64] | None
    chunk_bytes: int


class Device(ABC):
    """A process has one for each card. It keeps streams and slabs between runs, because both are slow to make."""

    kind: str
    label: str
    """Such as `cpu` or `cuda:1`."""
    xp: ModuleType
    shares_host_memory = False
    """Whether readers may write straight into its buffers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._streams: dict[str, list[Stream]] = defaultdict(list)
        self._slabs: list[Slab] = []

    @abstractmethod
    def new_stream(self, role: str) -> Stream: ...

    @abstractmethod
    def callers_stream(self) -> Stream:
        """The stream that is current in this thread."""

    @abstractmethod
    def gather(self, decoded: Array, gather: Gather) -> Array:
        """Assemble a batch from whole chunks. The result may be a view of `decoded`."""

    def decode(self, encoded: Encoded, decoded: Array, scratch: Callable[[str, int], Array]) -> Array:
        """Decompress, perhaps waiting for it. Gives one int64: a failed piece's target, or -1.

        `scratch(name, bytes)` lends a buffer.
        """
        raise NotImplementedError(f"{self.label} does not decode")

    def has_decoders(self, kinds: Iterable[int]) -> bool:
        """Whether its decoders for these kinds of piece are compiled. If not, that is under way."""
        return True

    def follow(self, stream: Stream, other: int) -> None:
        """Hold `stream` back until another library's stream, given as DLPack gives it, has done its work."""
        return

    def new_slab(self, size: int) -> Slab:
        return np.empty(size, np.uint8)

    def empty(self, size: int, stream: Stream) -> Array:
        """A byte buffer that belongs to `stream`, which is idle."""
        return np.empty(size, np.uint8)

    def release(self, buffer: Array) -> None:
        """Called when a buffer's contents are no longer needed."""
        return

    def bound(self) -> AbstractContextManager[Any]:
        """Make this the thread's device, and turn its faults into headrace's errors."""
        return nullcontext()

    def expect(self, footprint: Hashable) -> None:
        """Give back cached memory unless the last run had the same footprint."""
        return

    def used_bytes(self) -> int:
        """Device memory that this process's buffers occupy."""
        return 0

    @contextmanager
    def stream(self, role: str) -> Iterator[Stream]:
        """Borrow a stream. Each role gets its own streams back, and with them their cached memory."""
        with self._lock:
            idle = self._streams[role]
            stream = idle.pop() if idle else None
        stream = stream or self.new_stream(role)
        try:
            yield stream
        finally:
            with self.bound():
                stream.mark().wait()
            with self._lock:
                idle.append(stream)

    def take_slab(self, size: int) -> Slab:
        with self._lock:
            self._slabs.sort(key=len)
            fitting = next((i for i, slab in enumerate(self._slabs) if size <= len(slab) <= 16 * size), None)
            if fitting is not None:
                return self._slabs.pop(fitting)
            del self._slabs[:1]  # One out for one in: the cache never holds more slabs than a run has used.
        return self.new_slab(size)

    def return_slab(self, slab: Slab) -> None:
        """Keep a slab for later runs. Call it only once no stream uses the slab."""
        self.release(slab)
        with self._lock:
            self._slabs.append(slab)
