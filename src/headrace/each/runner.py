"""Running whole stores in one process, which stays warm: its device, its kernels and what it knows of the atoms.

A small store spends longer in planning and in writing its files than on the device. So a few stores are under way
at once: one is planned while another streams and a third is gathered.
"""

import functools
import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.devices.machine import Machine
from headrace.each.listing import NamedStore
from headrace.each.plan import Planner, holding_warnings, job_of_store
from headrace.engine.attempt import Attempt
from headrace.engine.card import Card, describe_job
from headrace.engine.executors.choose import Workers
from headrace.engine.executors.runner import Runner
from headrace.engine.metrics.record import PartReport, Record
from headrace.engine.metrics.summary import WorkerMetrics
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Planned, Prepared, prepare
from headrace.engine.resume.basis import Basis
from headrace.engine.resume.folder import CARD
from headrace.errors import DeviceFaultError, HeadraceError, InputError, blame
from headrace.job import Job
from headrace.settings import Settings
from headrace.storage.writing.durable import write_text
from headrace.units import MiB
from headrace.urls import redact

STORES_AT_ONCE = 3
_CPU_BATCH_BYTES = 8 * MiB
_SHORT_CARD = ("format", "store", "source", "workloads", "parts_total", "warnings")


@dataclass(frozen=True)
class StoreReport(PartReport):
    """How one store went. Its `part` is the store's number."""

    entry: Card = field(default_factory=dict)
    """What the run's card says of the store."""
    warnings: tuple[str, ...] = ()
    metrics: dict[str, WorkerMetrics] = field(default_factory=dict)
    """By worker."""
    was_refused: bool = False
    """Whether it failed before anything in its folder changed."""
    needs_update: bool = False


class _ChangedError(InputError):
    """A store is no longer the one that its results are of."""


@dataclass(frozen=True, eq=False)
class Stores:
    """All that a process needs to run any of a job's stores. It can be pickled."""

    job: Job
    """With the settings of one store."""
    stores: list[NamedStore]
    folders: list[str]
    are_shown: bool
    machine: Machine
    preferred: Settings | None
    folder: Path
    temporaries: Path

    def start(self, device_label: str) -> "StoreRunner":
        """On a Dask worker."""
        return StoreRunner(replace(self, machine=replace(self.machine, devices=(device_label,))), Planner())


class StoreRunner:
    """A `Runner` whose parts are stores. Only a fault of the device ends a store's future in an error."""

    def __init__(self, work: Stores, planner: Planner, planned: Planned | None = None) -> None:
        self.progress: dict[int, tuple[int, int]] = {}
        """For each store that has begun to stream, its input bytes that are done, and all of them."""
        self._work, self._planner, self._planned = work, planner, planned
        self._streaming = threading.Lock()
        """One store at a time has the memory budget."""
        self._closing = threading.Event()
        self._threads = ThreadPoolExecutor(STORES_AT_ONCE, "headrace store")

    def submit(self, part: int) -> Future[PartReport]:
        if self._closing.is_set():
            raise CancelledError
        return self._threads.submit(self._run, part)

    def check(self) -> None:
        """Each store watches its own engine."""

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, number: int) -> PartReport:
        started, attempt, error = time.perf_counter(), None, None
        try:
            with holding_warnings(), ExitStack() as held:
                prepared = self._prepare(number)
                attempt = (Attempt if self._work.are_shown else _BriefAttempt)(prepared, started)
                held.enter_context(attempt.output.claim())
                self._carry_out(number, attempt)
        except (DeviceFaultError, CancelledError):
            raise
        except Exception as failure:
            error = failure
        return self._report(number, attempt, error, time.perf_counter() - started)

    def _prepare(self, number: int) -> Prepared:
        work, planned = self._work, self._planned
        job = job_of_store(work.job, work.stores[number])
        if planned is None or planned.job.store != job.store:
            planned = self._planner.plan(job)
        self._stop_if_closing()
        out, settings = job.out / work.folders[number], job.settings
        preferred = work.preferred or (None if work.are_shown else _few_batches(planned, work.machine))

        def prepare_with(**changes: bool) -> Prepared:
            its_job = replace(planned.job, out=out, settings=settings.model_copy(update=changes))
            return prepare(replace(planned, job=its_job), work.machine, preferred)

        # A store that is done may be the work of this very command, which was then killed.
        try:
            return prepare_with(overwrite=False)
        except InputError as refusal:
            if settings.overwrite:
                return prepare_with(overwrite=True)
            update = None if settings.update else prepare_with(update=True).update
            if update:
                raise _ChangedError(
                    f"It has changed since it was analysed: {'; '.join(update.changes)}. Give --update."
                ) from refusal
            raise

    def _carry_out(self, number: int, attempt: Attempt) -> None:
        def note(done_bytes: int, total_bytes: int) -> None:
            self.progress[number] = done_bytes, total_bytes

        try:
            attempt.begin()
            with ExitStack() as turn:
                take_turn = functools.cache(lambda: turn.enter_context(self._streaming))
                if self._work.are_shown:  # Its card has times, which must not count the wait.
                    take_turn()
                workers = _StoreWorkers(self._work.job.settings, take_turn, self._stop_if_closing)
                with closing(workers):
                    attempt.stream(workers, note)
            attempt.gather()
        except BaseException as error:
            with suppress(HeadraceError):
                attempt.abandon(KeyboardInterrupt() if isinstance(error, CancelledError) else error)
            raise

    def _stop_if_closing(self) -> None:
        if self._closing.is_set():
            raise CancelledError

    def _report(
        self, number: int, attempt: Attempt | None, error: Exception | None, seconds: float
    ) -> PartReport:
        entry: Card = {
            "status": "complete",
            "seconds": seconds,
            "input_bytes": self.progress.get(number, (0, 0))[1],
        }
        if error:
            text = str(error) if isinstance(error, HeadraceError) else blame(error)
            entry |= {"status": "failed", "error": redact(text)}
        elif attempt:
            card = attempt.card
            entry |= {
                "parts_total": card["parts_total"],
                "parts_resumed": card["parts_resumed"],
                "results": [name for workload in card["workloads"] for name in workload["results"]],
                "facts": {workload["name"]: workload["facts"] for workload in card["workloads"]},
            }
        metrics: dict[str, WorkerMetrics] = {}
        total = Record(number)
        for step in attempt.metrics.values() if attempt else ():
            for name, worker in step.workers.items():
                metrics.setdefault(name, WorkerMetrics(worker.device)).add(worker)
                total.counts["input_bytes"] += worker.record.counts["input_bytes"]
        return StoreReport(
            number,
            f"{socket.gethostname()}:{os.getpid()}",
            self._work.machine.devices[0],
            total,
            0,
            host_bytes=0,
            entry=entry,
            warnings=tuple(attempt.card.get("warnings", ())) if attempt else (),
            metrics=metrics,
            was_refused=attempt is None and isinstance(error, InputError),
            needs_update=isinstance(error, _ChangedError),
        )


def _few_batches(planned: Planned, machine: Machine) -> Settings | None:
    """On the CPU, one batch for each lane of a small store, where a run alone takes four to keep its cores busy.

    Here the next store's planning fills the gaps, and every batch has a fixed cost.
    """
    if machine.kind != "cpu" or len(planned.passes) > 1:
        return None
    (work,), lanes = planned.passes, machine.cores + 1
    input_bytes = sum(math.prod(variable.shape) * variable.dtype.itemsize for variable in work.variables)
    is_small = input_bytes < 4 * lanes * _CPU_BATCH_BYTES and input_bytes / lanes < work.core_bytes_per_second
    size_bytes = min(max(input_bytes / lanes, work.core_bytes_per_second / 200), _CPU_BATCH_BYTES)
    return Settings(batch_size=f"{math.ceil(size_bytes)}B") if is_small else None


class _BriefAttempt(Attempt):
    """In a hidden folder, where the card only tells a later run that the store is done, and `verify` its job."""

    def write_card(self, status: str, **more: Any) -> Card:
        if status != "complete":
            self.card = {"status": status, "warnings": self.prepared.source.warnings}
            return self.card
        card = describe_job(self.prepared, self._schedules, self._facts)
        brief = {key: card[key] for key in _SHORT_CARD}
        return self._save(brief | {"status": status, "parts_resumed": self._resumed})

    def _save(self, card: Card) -> Card:
        write_text(
            self.output.out / CARD, json.dumps(card)
        )  # Without the slow indenting of a card for people.
        self.card = card
        return card

    def _bases(self) -> dict[str, Basis]:
        """They tell an update which parts to keep, and of a single part it can keep none."""
        is_small = all(step.layout.grid.parts_total == 1 for step in self._steps)
        return {} if is_small else super()._bases()


class _StoreWorkers(Workers):
    """Where one store's parts run. Another thread can stop them, by making `stop_if_asked` raise.

    `take_turn` is called only when an engine is needed. So a store makes and flushes its folders while another streams.
    """

    def __init__(
        self, settings: Settings, take_turn: Callable[[], object], stop_if_asked: Callable[[], None]
    ) -> None:
        super().__init__(settings)
        self._take_turn, self._stop_if_asked = take_turn, stop_if_asked

    def runner(self, step: Step, schedule: Schedule, count: int | None = None) -> Runner:
        self._take_turn()
        self._stop_if_asked()
        return _StoppableRunner(super().runner(step, schedule, count), self._stop_if_asked)

    def renew(self) -> None:
        """After a fault, this process can run no other store either."""
        if self._settings.workers == 1 and not self._settings.scheduler:
            raise DeviceFaultError(
                "The device faulted while it decoded. Run the same command with --decode host."
            )
        super().renew()


class _StoppableRunner:
    def __init__(self, runner: Runner, stop_if_asked: Callable[[], None]) -> None:
        self.submit, self.close = runner.submit, runner.close
        self._runner, self._stop_if_asked = runner, stop_if_asked

    def check(self) -> None:
        self._stop_if_asked()
        self._runner.check()
