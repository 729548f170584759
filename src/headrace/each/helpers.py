"""Processes that plan and finish small stores, so that this one only carries them through the device.

Three quarters of a small store's time is Python that threads cannot share. A helper does that, and sends each step
here for the warm engine. Helpers are only a way to be faster: whatever one does not bring to a good end, this
process does itself, and so gives its own errors. The other end of the connections is in `helping`.
"""

import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection

from headrace.devices.host import free_host_bytes, usable_cores
from headrace.each.listing import NamedStore
from headrace.each.small import Carry, Done
from headrace.errors import DeviceFaultError
from headrace.job import Job, is_catalogued
from headrace.units import GiB
from headrace.urls import is_url
from headrace.workload.contract import has_setup

_MOST_HELPERS, _CONNECTIONS_EACH = 4, 5
_FEWEST_STORES = 50
"""Fewer are done by the time that a helper has loaded."""
_BUDGET_BYTES_EACH = GiB
"""A helper takes a sixth of this, and what it knows of the atoms."""
_MOST_DECLINED = 20
"""After so many stores in a row, the helpers are only planning them a second time."""


def count_helpers(job: Job, stores: Sequence[NamedStore]) -> int:
    """A user's code may rest on this process's state, a model should be loaded once, and keys stay here."""
    settings = job.settings
    if len(stores) < _FEWEST_STORES or (settings.workers or 1) > 1 or settings.scheduler:
        return 0
    if not all(is_catalogued(workload) and not has_setup(type(workload)) for workload in job.workloads):
        return 0
    if any(is_url(store.location) for store in stores):
        return 0
    budget_bytes = settings.host_memory or free_host_bytes() // 2
    return min(_MOST_HELPERS, usable_cores() // 2, budget_bytes // _BUDGET_BYTES_EACH)


class Helpers:
    """They start at once, to load `modules` while this process plans. They end with it, however it ends."""

    def __init__(self, count: int = 0, modules: Sequence[str] = ()) -> None:
        self._connections: list[list[Connection]] = []
        self._free: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._declined = 0
        processes: list[subprocess.Popen[bytes]] = []
        self.stop: Callable[[], object] = weakref.finalize(self, _kill, processes)
        """Ends the processes. Stores that they had go back to this one."""
        with suppress(OSError):  # The system may allow no more processes or files.
            for _ in range(count):
                processes.append(self._start(modules))

    @property
    def connection_count(self) -> int:
        """How many stores they can have at once."""
        return sum(map(len, self._connections))

    def give(self, work: object) -> None:
        """Tell them the job's `Stores`. Each takes stores from when it has planned one."""
        for number, connections in enumerate(self._connections):
            arguments = connections, pickle.dumps((work, number * _CONNECTIONS_EACH))
            threading.Thread(target=self._await, args=arguments, name="headrace helper", daemon=True).start()
        self._connections = []

    @property
    def are_free(self) -> bool:
        return not self._free.empty()

    def do(self, number: int, carry: Carry) -> Done | None:
        """None if no helper is free, or if it did not do the store."""
        try:
            connection = self._free.get_nowait()
        except queue.Empty:
            return None
        try:
            done = _converse(connection, number, carry)
        except (EOFError, OSError):  # The helper is gone.
            return None
        self._free.put(connection)
        self._declined = 0 if done else self._declined + 1
        if self._declined > _MOST_DECLINED:
            self.stop()
        return done

    def _start(self, modules: Sequence[str]) -> subprocess.Popen[bytes]:
        pairs = [socket.socketpair() for _ in range(_CONNECTIONS_EACH)]
        ours, theirs = ([Connection(end.detach()) for end in ends] for ends in zip(*pairs, strict=True))
        descriptors = [each.fileno() for each in theirs]
        code = f"import {', '.join(['headrace.each.helping as helping', *modules])}; helping.serve({descriptors})"
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            # BLAS keeps its number of threads, on which last bits may rest, but idle ones do not spin.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_THREAD_TIMEOUT": "4"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
        )
        for each in theirs:
            each.close()
        self._connections.append(ours)
        return process

    def _await(self, connections: list[Connection], work: bytes) -> None:
        with suppress(EOFError, OSError):
            connections[0].send_bytes(work)
            connections[0].recv_bytes()
            for connection in connections:
                self._free.put(connection)


def _converse(connection: Connection, number: int, carry: Carry) -> Done | None:
    """The helper sends steps, and gets their parts back. Then it sends the outcome."""
    connection.send(number)
    while True:
        message = connection.recv()
        if message is None or isinstance(message, Done):
            return message
        try:
            answer = pickle.dumps(carry(*message), pickle.HIGHEST_PROTOCOL)
        except (DeviceFaultError, CancelledError):
            raise
        except Exception:
            answer = pickle.dumps(None)
        connection.send_bytes(answer)


def _kill(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()
