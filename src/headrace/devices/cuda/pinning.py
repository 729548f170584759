"""Pinned host memory. CuPy's pool of it rounds up to a power of two, and never gives any back."""

import mmap
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from headrace.devices.interface import Slab
from headrace.errors import DeviceFaultError
from headrace.units import MiB

_CAN_REGISTER = 99  # cudaDevAttrHostRegisterSupported
_HUGE_PAGE_BYTES = 2 * MiB

Binding = Callable[[], AbstractContextManager[Any]]


class _Pages(mmap.mmap):
    """They are unpinned when their last view dies, just before they are unmapped."""

    _pinned: tuple[int, Binding] | None = None

    def pin(self, slab: Slab, bound: Binding) -> None:
        runtime.hostRegister(slab.ctypes.data, len(slab), 0)
        self._pinned = slab.ctypes.data, bound

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._pinned and not is_finalizing():
            address, bound = self._pinned
            with suppress(DeviceFaultError), bound():
                runtime.hostUnregister(address)


def pinned_slab(size: int, bound: Binding) -> Slab:
    """For the current device, which `bound` selects.

    The driver pins for one thread at a time. Huge pages that each thread has touched take it a seventh as long.
    """
    if size < _HUGE_PAGE_BYTES or not runtime.deviceGetAttribute(_CAN_REGISTER, runtime.getDevice()):
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), np.uint8, size)
    pages = _Pages(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may have no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(pages, np.uint8)
    slab = whole[-whole.ctypes.data % _HUGE_PAGE_BYTES :][:size]
    slab[:: mmap.PAGESIZE] = 0
    pages.pin(slab, bound)
    return slab
