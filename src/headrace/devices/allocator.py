"""How long glibc's allocator keeps freed memory. With another C library these do nothing."""

import ctypes
import os
from contextlib import suppress

from headrace.units import KiB, MiB

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_TRIM_VARIABLE = "MALLOC_TRIM_THRESHOLD_"


def release_freed_memory() -> None:
    """glibc keeps freed buffers in an arena for each thread, and batches of many sizes would pile them up."""
    _call("malloc_trim", 0)


def pause_eager_trimming() -> None:
    """A Dask nanny has every large array mapped afresh, and the page faults cost NumPy more than its sums do.

    These are the thresholds that glibc reaches by itself where nothing is set.
    """
    if _TRIM_VARIABLE in os.environ:
        _call("mallopt", _TRIM_THRESHOLD, 64 * MiB)
        _call("mallopt", _MMAP_THRESHOLD, 32 * MiB)


def resume_eager_trimming() -> None:
    if _TRIM_VARIABLE in os.environ:
        _call("mallopt", _TRIM_THRESHOLD, _asked(_TRIM_VARIABLE))
        _call("mallopt", _MMAP_THRESHOLD, _asked("MALLOC_MMAP_THRESHOLD_"))
        release_freed_memory()


def _asked(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 128 * KiB


def _call(name: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError, TypeError):
        getattr(ctypes.CDLL(None), name)(*arguments)
