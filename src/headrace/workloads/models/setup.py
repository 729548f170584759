"""Calling a workload's `setup` once for each process and device, and keeping its result for as long as the job.

A state does not outlive its job: `setup` may read a file that headrace knows nothing of, and the next job must
see that file as it is then.
"""

import threading
import uuid
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import InputError, WorkloadError, users_code
from headrace.workload import Device, Workload, has_setup
from headrace.workloads.models import pytorch
from headrace.workloads.models.contents import Contents

CPU = Device("cpu", "cpu", np)

_by_token: "weakref.WeakValueDictionary[str, Setup]" = weakref.WeakValueDictionary()
_by_workload: "weakref.WeakValueDictionary[int, Setup]" = weakref.WeakValueDictionary()
"""By the `id` of a workload, which its `Setup` keeps alive."""
_last_received: "deque[Setup]" = deque(maxlen=1)
"""A worker is sent the same job again for each pass and each trial, and holds nothing of it in between."""
_sharing = ContextVar("sharing states", default=False)
_shared: "dict[str, list[Setup]]" = {}
"""The latest scope of `sharing_states`, with its setups."""
_lock = threading.Lock()


def as_workloads_see(device: Any) -> Device:
    """One of the engine's devices. To a workload the test device is the CPU."""
    return Device("cuda", device.label, device.xp) if device.kind == "cuda" else CPU


class Setup:
    """One workload's states in one job. It is pickled without them, so each process makes its own."""

    def __init__(self, workload: Workload, token: str) -> None:
        self.workload, self._token = workload, token
        self._states: dict[str, Any] = {}
        self.warnings: list[str] = []
        """What `describe` found."""
        self._lock = threading.RLock()  # The state for a GPU may be made from the CPU's.
        _by_token[token] = _by_workload[id(workload)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.workload, self._token)

    def state(self, device: Device) -> Any:
        """For a GPU, call it in a thread that is bound to that GPU."""
        with self._lock:
            if device.label not in self._states:
                self._states[device.label] = self._load(device)
                pytorch.take_arrays(self._states[device.label], self)
            return self._states[device.label]

    def unload(self) -> None:
        """Let go of the states. They are loaded again if they are needed."""
        with self._lock:
            self._states.clear()

    def _load(self, device: Device) -> Any:
        what = f"The setup of {self.workload.name} on {device.label}"
        with users_code(what, InputError if device.kind == "cpu" else WorkloadError), pytorch.loading(device):
            return type(self.workload).setup(self.workload, device)

    def describe(self, declared_bytes: int | None) -> tuple[int, str | None]:
        """The state's size, and a digest of it unless a parameter names a file, which then stands for it."""
        files = [value for _, value in self.workload if isinstance(value, Path) and value.is_file()]
        if declared_bytes is not None and CPU.label not in self._states:
            return declared_bytes, None
        contents = Contents(self.state(CPU), with_digest=not files)
        self.warnings = [
            f"The setup of {self.workload.name} returns a network whose {kind} is in training mode, so the "
            "results are random or depend on the batch size. Unless that is meant, call its .eval() there."
            for kind in contents.training_layers[:1]
        ]
        size_bytes = contents.size_bytes
        if contents.is_partial:  # What cannot be looked into takes about as much as its file.
            size_bytes = max(size_bytes, sum(file.stat().st_size for file in files))
        return size_bytes if declared_bytes is None else declared_bytes, contents.digest

    def settings(self) -> list[str]:
        """What tells apart two models whose arrays are equal."""
        return Contents(self.state(CPU), with_digest=False).settings


def _received(workload: Workload, token: str) -> Setup:
    with _lock:
        setup = _by_token.get(token) or Setup(workload, token)
        _last_received.append(setup)
        return setup


def new_setup(workload: Workload) -> Setup | None:
    """The `Setup` for a job that is about to plan this workload; None if the workload has no `setup`."""
    if not has_setup(type(workload)):
        return None
    with _lock:
        if not _sharing.get():
            _shared.clear()
        shared = next(iter(_shared.values()), [])
        for setup in shared:
            if _are_alike(setup.workload, workload):
                return setup
        shared.append(Setup(workload, uuid.uuid4().hex))
        return shared[-1]


def state_of(workload: Workload, device: Device = CPU) -> Any:
    """The state that batches will get, for a workload that needs it already in `plan`."""
    setup = _by_workload.get(id(workload)) or new_setup(workload)
    return setup.state(device) if setup else None


@contextmanager
def sharing_states(scope: str) -> Iterator[None]:
    """Jobs that this process plans in blocks of one scope, on any thread, share the models of equal workloads."""
    with _lock:
        if scope not in _shared:
            _shared.clear()
            _shared[scope] = []
    token = _sharing.set(True)
    try:
        yield
    finally:
        _sharing.reset(token)


def _are_alike(a: Workload, b: Workload) -> bool:
    def is_same(ours: Any, theirs: Any) -> bool:
        is_plain = isinstance(ours, str | int | float | Path | list | tuple) and type(ours) is type(theirs)
        return ours is theirs or (is_plain and repr(ours) == repr(theirs))

    return type(a) is type(b) and all(is_same(value, getattr(b, name)) for name, value in a)
