"""The operating systems that headrace runs on, and the process that it runs in."""

import os
import platform
from contextvars import ContextVar

from headrace.errors import InputError

command_start: ContextVar[float | None] = ContextVar("command_start", default=None)
"""When the process began, on `time.perf_counter`, if it exists to make this one run."""


def require_supported_system() -> None:
    """Refuse Windows, where a run would fail later with errors about files and signals."""
    if platform.system() == "Windows":
        raise InputError(
            "headrace does not run on Windows: it needs POSIX files, locks and signals. "
            "Install it under WSL 2 (`wsl --install`), or on a Linux machine."
        )


def allowed_cores() -> frozenset[int]:
    return frozenset(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
