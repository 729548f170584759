"""One sweep or flow run on a device at a time. A lock ends with its process."""

import logging
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import filelock

from headrace.devices.machine import Machine, device_id
from headrace.storage.home import home

log = logging.getLogger("headrace")

_held_labels: ContextVar[frozenset[str]] = ContextVar("held_labels", default=frozenset())
"""A sweep or a run inside the block of another must not wait for it."""


def lock_paths(label: str) -> list[Path]:
    """A GPU has one lock for all users of the machine, and one for this user.

    The second is for jobs that each have a temporary folder of their own, as they often do under Slurm.
    """
    locks = home() / "locks"
    if not label.startswith("cuda"):
        return [locks / f"{socket.gethostname()}-{label.replace(':', '-')}.lock"]
    name = f"headrace-gpu-{device_id(label).replace('/', '-')}.lock"
    return [Path(tempfile.gettempdir()) / name, locks / name]


@contextmanager
def sole_use(machine: Machine) -> Iterator[float]:
    """Hold the machine's devices. Gives the seconds spent waiting for them."""
    waited_seconds, held_before = 0.0, _held_labels.get()
    with ExitStack() as held:
        held.callback(_held_labels.reset, _held_labels.set(held_before.union(machine.devices)))
        # In one order everywhere, so that two holders never hold a device each and wait for the other.
        for label in sorted(set(machine.devices) - held_before, key=device_id):
            for path in lock_paths(label):
                # The work does without a lock that cannot be made.
                with suppress(OSError, NotImplementedError):
                    waited_seconds += _hold(path, label, held)
        yield waited_seconds


def _hold(path: Path, label: str, held: ExitStack) -> float:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, begun = filelock.FileLock(path, mode=0o666, thread_local=False), time.perf_counter()
    try:
        held.enter_context(lock.acquire(blocking=False))
    except filelock.Timeout:
        log.warning(f"Another run or sweep is using {label}. Waiting for it to end.")
        held.enter_context(lock.acquire())
        return time.perf_counter() - begun
    return 0.0
