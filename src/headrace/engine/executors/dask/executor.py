"""The engines of one step on a cluster's workers, as one `Runner`.

A worker has a few *task slots*, enough to keep its lanes busy while parts are committed and reported. A task
goes to the worker that has a slot free, and to no other, so Dask neither moves nor reruns it.
"""

import asyncio
import contextlib
import itertools
import math
import time
import uuid
from collections import deque
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import KilledWorker

from headrace.engine.executors.dask import cluster as clusters
from headrace.engine.executors.dask.cluster import Cluster
from headrace.engine.executors.dask.pickling import PickledStep
from headrace.engine.executors.dask.worker import run_parts, start_engine, stop_engine
from headrace.engine.executors.runner import ATTEMPTS, ClusterError, WorkerLostError
from headrace.engine.metrics.record import PartReport
from headrace.engine.planning.schedule import Schedule
from headrace.errors import TransientError
from headrace.storage.objects.credentials import given_credentials

_TASK_SECONDS = 1.0
"""Short parts travel together, so that the scheduler's cost stays small beside the work."""
_SPARE_SLOTS = 2
_STOP_SECONDS = 2
LOAD_SECONDS = 180
"""How long a worker may take to build its engine before the run does without it."""


@dataclass(frozen=True)
class Placement:
    """How many workers run a step, and on which devices."""

    count: int
    device: str
    """The `device` setting, as a worker reads it."""
    labels: Sequence[str] = ()
    """By rank, the caller's names for the devices of workers that see only their own."""
    elastic: bool = False
    """Whether workers beyond `count` join in."""


@dataclass(eq=False)
class _Worker:
    address: str
    rank: int
    ready: bool = False
    tasks: set[asyncio.Task[None]] = field(default_factory=set)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class DaskExecutor:
    """Apart from the three methods of a `Runner`, everything here happens on the cluster's thread."""

    def __init__(self, cluster: Cluster, placement: Placement, step: PickledStep, slots: int) -> None:
        self._cluster, self._placement, self._step, self._slots = cluster, placement, step, slots
        self._name = f"headrace-{uuid.uuid4().hex[:12]}"
        self._workers: dict[str, _Worker] = {}
        self._backlog: deque[tuple[int, Future[PartReport]]] = deque()
        self._task_numbers = itertools.count()
        self._background: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._part_seconds, self._failed_loads = math.inf, 0
        self._engines_started = asyncio.Event()
        try:
            cluster.spawn(self._start_engines()).result()
            self.check()
        except BaseException:
            self.close()
            raise

    def submit(self, part: int) -> Future[PartReport]:
        future: Future[PartReport] = Future()
        future.set_running_or_notify_cancel()
        self._backlog.append((part, future))
        if len(self._backlog) == 1:  # Otherwise the next free slot finds it.
            self._cluster.spawn(self._wake())
        return future

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        has_tasks = any(worker.tasks for worker in list(self._workers.values()))
        idle = not (self._failure or self._backlog or has_tasks)
        self._failure = self._failure or CancelledError()
        stopping = self._cluster.spawn(self._stop_engines())
        if idle:  # Nothing is being written, so results can be gathered meanwhile.
            self._cluster.pending_shutdowns.append(stopping)
        else:  # A slow batch is not waited for; its engine closes after it.
            wait([stopping], _STOP_SECONDS)

    def _start_in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._background.discard(task)
        # Dask's own cancellations can surface here too, and must not pass for an orderly end.
        failure = self._cluster.connection_error() if task.cancelled() else task.exception()
        if failure:
            self._failure = self._failure or failure
            self._engines_started.set()

    async def _start_engines(self) -> None:
        """Wait for every engine, so that the first parts are spread evenly; but not long for a straggler."""
        self._start_in_background(self._follow_workers())
        while not self._engines_started.is_set() and not self._ready():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._engines_started.wait(), clusters.WAIT_SECONDS)

    def _ready(self) -> list[_Worker]:
        return [worker for worker in self._workers.values() if worker.ready]

    async def _wake(self) -> None:
        self._dispatch()

    async def _follow_workers(self) -> None:
        """Follow the workers as they come and go."""
        ranks = await self._cluster.wait_for_workers(self._placement.count if self._cluster.local else 1)
        last_seen = time.monotonic()
        while True:
            for worker in [worker for worker in self._workers.values() if worker.address not in ranks]:
                self._drop(worker)
            for address, rank in ranks.items():
                has_room = self._placement.elastic or len(self._workers) < self._placement.count
                if has_room and address not in self._workers:
                    worker = self._workers[address] = _Worker(address, rank)
                    self._start_in_background(self._start_engine(worker))
            if self._workers:
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > clusters.WAIT_SECONDS:
                raise self._cluster.no_workers_error(clusters.WAIT_SECONDS)
            await asyncio.sleep(clusters.POLL_SECONDS)
            ranks = await self._cluster.usable_workers()
            self._dispatch()

    async def _start_engine(self, worker: _Worker) -> None:
        arguments = self._name, self._placement.device, worker.rank, given_credentials(), *self._step
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                await _unless_gone(worker, self._cluster.ask(worker.address, start_engine, *arguments))
            worker.ready = True
        except (WorkerLostError, OSError):  # The worker has died, hangs, or is out of the scheduler's reach.
            self._cluster.excluded.add(worker.address)
            self._drop(worker)
            self._failed_loads += 1
            if self._failed_loads >= ATTEMPTS * self._placement.count and not self._ready():
                raise ClusterError(
                    f"The workers of {self._cluster.name} die as they load the job, perhaps for lack of memory. "
                    "Lower --workers or --host-memory, and run the same command again."
                ) from None
        if self._workers and all(each.ready for each in self._workers.values()):
            self._engines_started.set()
        self._dispatch()

    def _drop(self, worker: _Worker) -> None:
        worker.gone.set()
        if self._workers.get(worker.address) is worker:
            del self._workers[worker.address]

    def _dispatch(self) -> None:
        ready = self._ready()
        while self._backlog and ready and not self._failure:
            worker = min(ready, key=lambda worker: len(worker.tasks))
            # Spare parts hide a slow commit, but near the end they would keep work from idle workers.
            is_near_the_end = len(self._backlog) <= _SPARE_SLOTS * self._slots * (len(ready) - 1)
            spare = 0 if is_near_the_end else _SPARE_SLOTS
            if len(worker.tasks) >= self._slots + spare:
                return
            # Tasks shrink towards the end, so that workers finish together.
            fair_share = len(self._backlog) // (2 * self._slots * len(ready))
            size = max(min(int(_TASK_SECONDS / self._part_seconds), fair_share), 1)
            parts = [self._backlog.popleft() for _ in range(size)]
            worker.tasks.add(self._start_in_background(self._run_task(worker, parts)))

    async def _run_task(self, worker: _Worker, parts: list[tuple[int, Future[PartReport]]]) -> None:
        begun, outcomes = time.perf_counter(), []
        try:
            outcomes = await self._submit_task(worker, [part for part, _ in parts])
            # The worker's other slots shared its time meanwhile.
            self._part_seconds = (time.perf_counter() - begun) / (len(parts) * len(worker.tasks))
        except WorkerLostError as error:
            self._drop(worker)
            outcomes = [error] * len(parts)
        worker.tasks.discard(asyncio.current_task())
        self._dispatch()
        for (_, future), outcome in zip(parts, outcomes, strict=True):
            if isinstance(outcome, TransientError):
                future.set_exception(outcome)
            elif labels := self._placement.labels:
                future.set_result(replace(outcome, device=labels[worker.rank % len(labels)]))
            else:
                future.set_result(outcome)

    async def _submit_task(self, worker: _Worker, parts: list[int]) -> list[PartReport | TransientError]:
        client, key = self._cluster.client, f"{self._name}-{next(self._task_numbers)}"
        if client.status != "running":
            raise self._cluster.connection_error()
        task = client.submit(run_parts, self._name, parts, key=key, workers=[worker.address], pure=False)
        try:
            outcomes: list[PartReport | TransientError] = await _unless_gone(worker, task)
            return outcomes
        except (KilledWorker, CancelledError, OSError):
            raise _lost_error(worker) from None
        finally:
            task.release()

    async def _stop_engines(self) -> None:
        async def stop(address: str) -> None:
            with contextlib.suppress(Exception):  # The worker may have died.
                if await self._cluster.ask(address, stop_engine, self._name):
                    self._cluster.excluded.add(address)

        for task in self._background:
            task.cancel()
        self._engines_started.set()
        await asyncio.gather(*map(stop, self._workers))
        while self._backlog:
            self._backlog.popleft()[1].set_exception(CancelledError())


def task_slots(schedule: Schedule, batches_per_part: float) -> int:
    """Enough parts to fill every lane, and one more for the time that a commit and a round trip take."""
    return math.ceil(schedule.lanes / batches_per_part) + 1


async def _unless_gone(worker: _Worker, work: Any) -> Any:
    """Dask waits for ever for the only worker that a task may run on."""

    async def answer() -> Any:
        return await work

    waits = asyncio.create_task(answer()), asyncio.create_task(worker.gone.wait())
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if waits[0].done() and not waits[0].cancelled():
            return waits[0].result()
        raise _lost_error(worker)
    finally:
        for task in waits:
            task.cancel()


def _lost_error(worker: _Worker) -> WorkerLostError:
    return WorkerLostError(f"The Dask worker at {worker.address} was lost.")
