"""One sweep on a device at a time, since two would time each other. A lock ends with its process."""

import logging
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from headrace.devices.machine import Machine
from headrace.devices.nvml import bus_of
from headrace.tuning.saved import home

log = logging.getLogger("headrace")


def lock_paths(label: str) -> list[Path]:
    """In order of preference. A GPU's lock is shared by all users of the machine, where they may share it."""
    own = home() / "locks" / f"{socket.gethostname()}-{label.replace(':', '-')}.lock"
    if not label.startswith("cuda"):
        return [own]
    name = f"headrace-gpu-{bus_of(label).replace(':', '-')}.lock"
    return [Path(tempfile.gettempdir()) / name, own]


@contextmanager
def sole_use(machine: Machine) -> Iterator[float]:
    """Hold the machine's devices. Gives the seconds spent waiting for them."""
    with ExitStack() as held:
        # In one order everywhere, so that two sweeps never hold a device each and wait for the other.
        locks = sorted((lock_paths(label), label) for label in machine.devices)
        yield sum(_hold(paths, label, held) for paths, label in locks)


def _hold(paths: list[Path], label: str, held: ExitStack) -> float:
    for path in paths:
        with suppress(OSError):  # Where no lock can be made, the sweep goes on without one.
            path.parent.mkdir(parents=True, exist_ok=True)
            lock, begun = filelock.FileLock(path, mode=0o666, thread_local=False), time.perf_counter()
            try:
                held.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                log.warning(f"Another sweep is using {label}. Waiting for it to end.")
                held.enter_context(lock.acquire())
                return time.perf_counter() - begun
            break
    return 0.0
