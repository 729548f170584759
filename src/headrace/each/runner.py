"""Running whole stores in one process, which stays warm: its device, its kernels and what it knows of the atoms.

Small stores share warm lanes, many at a time (see `small`). Any other is an ordinary run in a folder of its own, and
a few of those are under way at once: one is planned while another streams and a third is gathered.
"""

import functools
import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.devices.machine import Machine
from headrace.each.listing import NamedStore
from headrace.each.plan import Planner, holding_warnings, job_of_store
from headrace.each.records import read_record, record_path
from headrace.each.small import SmallStores, changes_since
from headrace.engine.attempt import Attempt
from headrace.engine.card import Card, describe_briefly
from headrace.engine.executors.choose import Workers
from headrace.engine.executors.runner import Runner
from headrace.engine.metrics.record import PartReport, Record
from headrace.engine.metrics.summary import WorkerMetrics
from headrace.engine.pipeline.engine import process_name
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Planned, Prepared, first_few, prepare
from headrace.engine.resume.basis import Basis
from headrace.engine.resume.folder import CARD
from headrace.errors import DeviceFaultError, HeadraceError, InputError, blame
from headrace.job import Job
from headrace.settings import Settings
from headrace.storage.writing.durable import remove, write_text, writing
from headrace.urls import redact

_LARGE_STORES_AT_ONCE = 3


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
    schedules: Sequence[Schedule] = ()
    """Where it went through a shared lane: its batches, with the lanes of all stores as readers and in flight."""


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
    workers: int
    """How many processes share the stores."""

    def start(self, device_label: str) -> "StoreRunner":
        """On a Dask worker."""
        return StoreRunner(replace(self, machine=replace(self.machine, devices=(device_label,))), Planner())


@dataclass
class _Outcome:
    """What is known of a store so far."""

    card: Card = field(default_factory=dict)
    metrics: dict[str, WorkerMetrics] = field(default_factory=dict)
    """By worker."""
    has_begun: bool = False
    """Whether it got past all that can refuse it."""
    schedules: Sequence[Schedule] = ()


class StoreRunner:
    """A `Runner` whose parts are stores. Only a fault of the device ends a store's future in an error."""

    def __init__(self, work: Stores, planner: Planner, planned: Planned | None = None) -> None:
        self.progress: dict[int, tuple[int, int]] = {}
        """For each store that has begun to stream, its input bytes that are done, and all of them."""
        self._work, self._planner, self._planned = work, planner, planned
        settings, self._small = work.job.settings, None
        if not work.are_shown and settings.workers == 1 and not settings.scheduler:
            count = math.ceil(len(work.stores) / work.workers)
            self._small = SmallStores(work.machine, settings, work.preferred, count, work.temporaries)
        self.stores_at_once = _LARGE_STORES_AT_ONCE + (self._small.lane_count if self._small else 0)
        self._places = threading.Semaphore(_LARGE_STORES_AT_ONCE)
        """A store holds one from when it is planned, unless it turns out to be small."""
        self._streaming = threading.Lock()
        """One large store at a time has the memory budget."""
        self._closing = threading.Event()
        self._threads = ThreadPoolExecutor(self.stores_at_once, "headrace store")

    def submit(self, part: int) -> Future[PartReport]:
        if self._closing.is_set():
            raise CancelledError
        return self._threads.submit(self._run, part)

    def check(self) -> None:
        """Each store watches its own engine or lane."""

    def close(self) -> None:
        self._closing.set()
        if self._small:
            self._small.stop()
        self._threads.shutdown(cancel_futures=True)
        if self._small:
            self._small.close()

    def _run(self, number: int) -> PartReport:
        outcome, error = _Outcome(), None
        folder = self._work.job.out / self._work.folders[number]
        with holding_warnings(), ExitStack() as place:
            place.enter_context(self._places)
            started = time.perf_counter()
            try:
                planned = self._plan(number)
                needs_folder = self._work.are_shown or folder.is_dir()
                is_done = not needs_folder and (
                    self._is_recorded(number, planned, folder, outcome)
                    or self._run_as_small(number, planned, folder, outcome, place)
                )
                if not is_done:
                    self._run_in_folder(number, planned, folder, started, outcome)
            except (DeviceFaultError, CancelledError):
                raise
            except Exception as failure:
                error = failure
        return self._report(number, outcome, error, time.perf_counter() - started)

    def _plan(self, number: int) -> Planned:
        work, planned = self._work, self._planned
        self._stop_if_closing()
        job = job_of_store(work.job, work.stores[number])
        if planned is None or planned.job.store != job.store:
            planned = self._planner.plan(job)
        self._stop_if_closing()
        return replace(planned, job=replace(planned.job, settings=job.settings))

    def _is_recorded(self, number: int, planned: Planned, folder: Path, outcome: _Outcome) -> bool:
        """Whether the store has a record that still holds. It is refused where a run in a folder would be."""
        record, settings, machine = read_record(folder), planned.job.settings, self._work.machine
        if record is None:
            return False
        changes = changes_since(record, folder, planned, machine)
        if changes and not settings.overwrite:
            planned.refuse_another_job(record.manifest)
            if not settings.update:
                raise _changed_error(first_few(changes))
        if changes or (settings.strict and not record.card["strict"]):
            return False
        warnings, kind = record.card["warnings"], record.manifest.device_kind
        if kind != machine.kind:
            warnings = [*warnings, f"The results were computed on {kind}, and stay as they are."]
        outcome.card = record.card | {"parts_resumed": record.card["parts_total"], "warnings": warnings}
        self.progress[number] = (record.card["input_bytes"],) * 2
        return True

    def _run_as_small(
        self, number: int, planned: Planned, folder: Path, outcome: _Outcome, place: ExitStack
    ) -> bool:
        """Whether the store is small, and now done."""
        small = self._small and self._small.fit(planned)
        if not (self._small and small):
            return False
        place.close()
        outcome.has_begun, self.progress[number] = True, (0, small.input_bytes)
        outcome.card = {"warnings": planned.source.warnings}
        done = self._small.run(small, number, folder)
        if done is None:
            place.enter_context(self._places)
            return False
        outcome.card, outcome.metrics = done.card, {process_name(): done.metrics}
        lanes = self._small.lane_count
        outcome.schedules = [
            replace(each, prefetch=lanes - 1, lanes=lanes, readers=lanes) for each in small.schedules
        ]
        return True

    def _run_in_folder(
        self, number: int, planned: Planned, folder: Path, started: float, outcome: _Outcome
    ) -> None:
        attempt = (Attempt if self._work.are_shown else _BriefAttempt)(
            self._prepare(planned, folder), started
        )
        outcome.has_begun = True
        try:
            with attempt.output.claim():
                self._carry_out(number, attempt)
        finally:
            outcome.card = attempt.card
            for step in attempt.metrics.values():
                for name, worker in step.workers.items():
                    outcome.metrics.setdefault(name, WorkerMetrics(worker.device)).add(worker)
        if not self._work.are_shown:  # It may have been small before it grew.
            with writing(folder):
                remove(record_path(folder))

    def _prepare(self, planned: Planned, folder: Path) -> Prepared:
        work, settings = self._work, planned.job.settings

        def prepare_with(**changes: bool) -> Prepared:
            its_job = replace(planned.job, out=folder, settings=settings.model_copy(update=changes))
            return prepare(replace(planned, job=its_job), work.machine, work.preferred)

        # A store that is done may be the work of this very command, which was then killed.
        try:
            return prepare_with(overwrite=False)
        except InputError as refusal:
            if settings.overwrite:
                return prepare_with(overwrite=True)
            update = None if settings.update else prepare_with(update=True).update
            if update:
                raise _changed_error(update.changes) from refusal
            raise

    def _carry_out(self, number: int, attempt: Attempt) -> None:
        def note(done_bytes: int, total_bytes: int) -> None:
            self.progress[number] = done_bytes, total_bytes

        try:
            attempt.begin()
            with ExitStack() as turn:
                take_turn = functools.cache(lambda: turn.enter_context(self._whole_budget()))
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

    @contextmanager
    def _whole_budget(self) -> Iterator[None]:
        with self._streaming, self._small.vacated() if self._small else nullcontext():
            yield

    def _stop_if_closing(self) -> None:
        if self._closing.is_set():
            raise CancelledError

    def _report(self, number: int, outcome: _Outcome, error: Exception | None, seconds: float) -> PartReport:
        card = outcome.card
        entry: Card = {
            "status": "complete",
            "seconds": seconds,
            "input_bytes": self.progress.get(number, (0, 0))[1],
        }
        if error:
            text = str(error) if isinstance(error, HeadraceError) else blame(error)
            entry |= {"status": "failed", "error": redact(text)}
        else:
            entry |= {
                "parts_total": card["parts_total"],
                "parts_resumed": card["parts_resumed"],
                "results": [name for workload in card["workloads"] for name in workload["results"]],
                "facts": {workload["name"]: workload["facts"] for workload in card["workloads"]},
            }
        total = Record(number)
        for worker in outcome.metrics.values():
            total.counts["input_bytes"] += worker.record.counts["input_bytes"]
        return StoreReport(
            number,
            process_name(),
            self._work.machine.devices[0],
            total,
            0,
            host_bytes=0,
            entry=entry,
            warnings=tuple(card.get("warnings", ())),
            metrics=outcome.metrics,
            was_refused=not outcome.has_begun and isinstance(error, InputError),
            needs_update=isinstance(error, _ChangedError),
            schedules=outcome.schedules,
        )


def _changed_error(changes: Sequence[str]) -> _ChangedError:
    return _ChangedError(f"It has changed since it was analysed: {'; '.join(changes)}. Give --update.")


class _BriefAttempt(Attempt):
    """In a hidden folder, where the card only tells a later run that the store is done, and `verify` its job."""

    def write_card(self, status: str, **more: Any) -> Card:
        if status != "complete":
            self.card = {"status": status, "warnings": self.prepared.source.warnings}
            return self.card
        prepared = self.prepared
        card = describe_briefly(
            prepared.job, prepared.source, self._steps, prepared.manifest.results, self._facts
        )
        return self._save(card | {"status": status, "parts_resumed": self._resumed})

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
