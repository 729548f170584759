"""What runs on a Dask worker: a warm engine for each run that uses it, and the task that feeds one.

The scheduler imports this module too, when it unpacks a task. So the pipeline is imported only where it is used.
"""

import asyncio
import functools
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import headrace
from headrace.devices import allocator
from headrace.engine.executors.runner import Runner, WorkerLostError
from headrace.engine.metrics.record import PartReport
from headrace.errors import DeviceFaultError, InputError, TransientError, blame
from headrace.storage.objects.credentials import Variables, using_credentials
from headrace.system import allowed_cores

if TYPE_CHECKING:
    from headrace.devices.interface import Device
    from headrace.devices.machine import Machine

_POLL_SECONDS = 0.5
_IDLE_SECONDS = 60
"""After this long without a part an engine is closed, since a run that was killed cannot ask for that."""
_APPEAR_SECONDS = 5  # A network file system shows a new folder late.


@dataclass(frozen=True)
class WorkerDescription:
    """What a worker tells the planner."""

    machine: "Machine"
    """With the one device that this worker will use."""
    host: str
    card: str
    """Equal for workers of one host that share a device: a GPU's UUID, or else the label."""
    cores: frozenset[int]
    memory_limit_bytes: int
    """Dask's own; 0 if there is none."""
    version: str


@dataclass
class _WarmEngine:
    engine: Runner
    folder: Path
    """The working folder of its run."""
    resources: ExitStack
    last_used: float
    tasks: int = 0


_lock = threading.RLock()
_engines: dict[str, _WarmEngine] = {}
_faulted = threading.Event()


async def describe(device: str, rank: int, paths: Sequence[str], dask_worker: Any) -> WorkerDescription:
    """Workers of one host that see several devices take them by `rank`."""
    from headrace.devices.machine import device_id, find_machine

    for path in paths:
        if not Path(path).exists():
            raise _unseen_path_error(path)
    machine = await asyncio.to_thread(find_machine, device, rank)
    limit = dask_worker.memory_manager.memory_limit or 0
    card = device_id(machine.devices[0])
    return WorkerDescription(
        machine, socket.gethostname(), card, allowed_cores(), limit, headrace.__version__
    )


async def start_engine(
    name: str,
    device: str,
    rank: int,
    credentials: dict[str, Variables],
    folders: Sequence[str],
    work: bytes,
    dask_worker: Any,
) -> None:
    """`work` is a pickled step with its schedule and settings, or `WholeStores`.

    `folders` hold the user's modules that it may import.
    """
    await asyncio.to_thread(_start, name, device, rank, credentials, folders, work)
    # Dask's profiler would take the GIL a hundred times a second, to sample threads that only wait.
    if profiler := dask_worker.periodic_callbacks.get("profile"):
        profiler.stop()


async def stop_engine(name: str, dask_worker: Any) -> bool:
    """Returns whether the device has faulted. A nanny then replaces this process, for which it is lost."""
    if not _faulted.is_set():
        await asyncio.to_thread(_stop, name)
        profiler = dask_worker.periodic_callbacks.get("profile")
        if profiler and not profiler.is_running() and not _engines:
            profiler.start()
    elif dask_worker.nanny:
        asyncio.get_running_loop().call_later(0.1, os._exit, 1)
    return _faulted.is_set()


def run_parts(engine: str, parts: Sequence[int]) -> list[PartReport | TransientError]:
    """Hand parts to the warm engine of that name, and wait for their commits."""
    from distributed import secede

    secede()  # This thread only waits, so the worker may take more tasks whatever its `nthreads`.
    with _lock:
        warm = _engines.get(engine)
        if warm is None:
            raise _closed_error()
        warm.tasks += 1
    try:
        futures = [warm.engine.submit(part) for part in parts]
        while wait(futures, _POLL_SECONDS).not_done:
            warm.engine.check()
        return [_outcome(future) for future in futures]
    except CancelledError:
        raise _closed_error() from None
    except DeviceFaultError:
        _faulted.set()
        raise
    finally:
        with _lock:
            warm.last_used = time.monotonic()
            warm.tasks -= 1


def _outcome(future: Future[PartReport]) -> PartReport | TransientError:
    """A fault that may pass is returned, so that the task's other parts still count."""
    error = future.exception()
    return error if isinstance(error, TransientError) else future.result()


def _start(
    name: str, device: str, rank: int, credentials: dict[str, Variables], folders: Sequence[str], work: bytes
) -> None:
    from headrace.engine.pipeline.engine import Engine
    from headrace.kernels import reread_sources

    reread_sources()  # This process may have served a run from before an edit.
    sys.path += [folder for folder in folders if folder not in sys.path]
    try:
        step, *rest = pickle.loads(work)
    except Exception as error:
        raise InputError(
            f"The Dask worker on {socket.gethostname()} cannot load the workload. {blame(error)}\n"
            "Give the workers the same Python and packages as this process has."
        ) from error
    _await_folder(step.temporaries, step.folder.parent)
    with _lock, ExitStack() as resources:
        for other in [key for key, warm in _engines.items() if warm.folder == step.folder]:
            _stop(other)  # One run at a time holds a folder, so this one has ended.
        resources.enter_context(using_credentials(credentials))
        try:
            opened = _worker_device(device, rank)
            engine = Engine(step, rest[0], opened, rest[1]) if rest else step.start(opened.label)
        except DeviceFaultError:
            _faulted.set()
            raise
        resources.enter_context(closing(engine))
        _engines[name] = _WarmEngine(engine, step.folder, resources.pop_all(), time.monotonic())
        allocator.pause_eager_trimming()
    threading.Thread(target=_stop_when_idle, args=(name,), name="headrace lease", daemon=True).start()


@functools.cache
def _worker_device(device: str, rank: int) -> "Device":
    from headrace.devices.machine import find_machine, open_device

    return open_device(find_machine(device, rank).devices[0])


def _stop(name: str) -> None:
    with _lock:
        if warm := _engines.pop(name, None):
            warm.resources.close()
            if not _engines:
                allocator.resume_eager_trimming()


def _stop_when_idle(name: str) -> None:
    while name in _engines:
        time.sleep(_POLL_SECONDS)
        with _lock:
            warm = _engines.get(name)
            if warm and not warm.tasks and time.monotonic() - warm.last_used > _IDLE_SECONDS:
                _stop(name)
            del warm  # This reference would keep the engine's buffers alive.


def _await_folder(folder: Path, out: Path) -> None:
    """The folder is new with each attempt, so a local one of the same name as `out` does not pass for it."""
    deadline = time.monotonic() + _APPEAR_SECONDS
    while not folder.is_dir():
        if time.monotonic() > deadline:
            raise _unseen_path_error(str(out))
        time.sleep(0.1)


def _unseen_path_error(path: str) -> InputError:
    return InputError(
        f"The Dask worker on {socket.gethostname()} cannot see {path}. Put the store and --out on a file "
        "system that every worker has under the same path. For an --out in a bucket, put HEADRACE_HOME there."
    )


def _closed_error() -> WorkerLostError:
    return WorkerLostError(f"The engine on {socket.gethostname()} was closed.")
