"""Copies between the host and the device, and the slabs that they pass through."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.devices.cuda.nvtx import ranged
from headrace.devices.interface import Device, Mark, Slab, Stream
from headrace.workload import Array


class SlabSource(Protocol):
    """Lends slabs. A device lends pinned ones."""

    def take_slab(self, size: int) -> Slab: ...

    def return_slab(self, slab: Slab) -> None: ...


class SlabRing:
    """The readers' slabs. The one uploaded longest ago is filled next; each is pinned at its first use.

    It has more slabs than there are readers, so one is always there to take.
    """

    def __init__(self, source: SlabSource, count: int, slab_bytes: int) -> None:
        self._source, self._slab_bytes = source, slab_bytes
        self._idle: deque[tuple[Slab | None, Mark | None]] = deque([(None, None)] * count)

    def take(self) -> Slab:
        slab, uploaded = self._idle.popleft()
        try:
            if uploaded:
                uploaded.wait()
            return self._source.take_slab(self._slab_bytes) if slab is None else slab
        except BaseException:
            self._idle.append((slab, uploaded))
            raise

    def put(self, slab: Slab, uploaded: Mark | None) -> None:
        self._idle.append((slab, uploaded))

    def close(self) -> None:
        """Return the slabs. Call it only once the readers' streams are idle."""
        while self._idle:
            slab, _ = self._idle.pop()
            if slab is not None:
                self._source.return_slab(slab)


class Channel:
    """One thread's way to and from the device: a stream, and a small slab for downloads."""

    def __init__(
        self, device: Device, slabs: SlabSource, stream: Stream, number: int, slab_bytes: int
    ) -> None:
        self.device, self.stream, self.number = device, stream, number
        self._slabs, self._slab_bytes = slabs, slab_bytes
        self._slab: Slab | None = None

    @ranged("upload")
    def upload(self, target: Array, offset: int, slab: Slab, count: int) -> tuple[Mark, Mark]:
        start = self.stream.mark()
        self.stream.upload(target, offset, slab, count)
        return start, self.stream.mark()

    @ranged("download")
    def download(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        """Host copies of contiguous arrays. Small ones share a slab and one wait."""
        if self.device.shares_host_memory:
            return [np.array(array) for array in arrays]
        slab = self._own_slab()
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

    @ranged("download")
    def borrow(self, array: Array) -> NDArray[Any]:
        """An array on the host, until the next download. One that fits is left in the slab."""
        if array.nbytes > self._slab_bytes:
            packed = self.stream.launch(lambda: self.device.xp.asarray(array, order="C"))
            self.stream.mark().wait()
            return self.download([packed()])[0]
        landed = self._own_slab()[: array.nbytes]
        self.stream.download(landed, array, 0)
        self.stream.mark().wait()
        return np.ndarray(array.shape, array.dtype, landed)

    def _own_slab(self) -> Slab:
        if self._slab is None:
            self._slab = self._slabs.take_slab(self._slab_bytes)
        return self._slab

    def _collect(self, queued: list[tuple[Slab, Slab]]) -> None:
        if queued:
            self.stream.mark().wait()
        for target, landed in queued:
            target[:] = landed
        queued.clear()

    def return_slab(self) -> None:
        if self._slab is not None:
            self._slabs.return_slab(self._slab)
            self._slab = None


@contextmanager
def open_channel(
    device: Device, slabs: SlabSource, role: str, number: int, slab_bytes: int
) -> Iterator[Channel]:
    channel = None
    try:
        with device.stream(role) as stream:
            channel = Channel(device, slabs, stream, number, slab_bytes)
            yield channel
    finally:
        if channel:  # The stream is idle by now.
            channel.return_slab()
