"""One attempt at an `each` job: run the stores that are missing, and join the tables of all."""

import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from headrace.each.folders import StoreFolders
from headrace.each.joining import join_tables
from headrace.each.plan import TABLE_SUFFIX, EachPlan, holding_warnings
from headrace.each.records import has_record, record_path
from headrace.each.runner import StoreReport, StoreRunner, Stores
from headrace.engine.attempt import Progress
from headrace.engine.card import Card, describe_job, describe_progress
from headrace.engine.command import run_command, shown_source_options
from headrace.engine.executors.choose import Workers
from headrace.engine.executors.runner import ATTEMPTS, Runner, WorkerLostError, as_parts_end
from headrace.engine.metrics.record import PartReport, Record
from headrace.engine.metrics.summary import Metrics, WorkerMetrics
from headrace.engine.planning.schedule import Schedule
from headrace.engine.prepare import prepare
from headrace.engine.verdict import judge
from headrace.errors import DeviceFaultError, HeadraceError, InputError
from headrace.storage.writing.durable import writing
from headrace.tuning.restrictions import find_tuning
from headrace.urls import redact

_NAMED_STORES = 5
_MOST_SPANS = 8000
"""Of all workers together, so that the timeline leaves room in the report for the stores."""
_CRASH = (
    f"{ATTEMPTS} workers were lost while they ran it. The workload may crash on it, or the system may have killed "
    "them for lack of memory: try a lower --host-memory."
)

log = logging.getLogger("headrace")


class StoresFailedError(HeadraceError):
    """Some stores of an `each` job failed. The results of the others are written."""


class EachAttempt:
    """As `Attempt`, for many stores. Making it refuses what the run would refuse, and writes nothing."""

    def __init__(self, plan: EachPlan, workers: Workers, started: float) -> None:
        self._plan, self._started = plan, started
        job, machine = plan.job, workers.machine()
        self._folders = StoreFolders(plan, machine.kind)
        self.output = self._folders.output
        self._temporaries = self.output.working / "temporary" / uuid.uuid4().hex[:12]
        # The first store, as if it ran alone into a new folder, gives the settings and the budget of all.
        first = replace(plan.first, job=replace(plan.first.job, out=self._temporaries))
        with first.warnings_set_aside(silent=True), holding_warnings():
            self._model = prepare(first, machine, find_tuning(first, machine))
        self.metrics: dict[str, Metrics] = {}
        self.card: Card = {}
        self._listeners: list[Callable[[Path], None]] = []
        self._reports: dict[int, StoreReport] = {}
        self._warnings: dict[str, list[str]] = {}
        """The stores that each warning is about."""
        self._done_bytes = 0
        self._keeps_earlier_card = False
        if self._model.workers > 1 or job.settings.scheduler:
            workers.pack_stores(job.workloads, self._stores(job.settings.decode))

    def planned_card(self) -> Card:
        return self._describe("planned")

    def call_when_a_store_ends(self, listener: Callable[[Path], None]) -> None:
        """It gets the store's folder or record, in which nothing will change any more."""
        self._listeners.append(listener)

    def begin(self) -> None:
        output, folders = self.output, self._folders
        folders.settle()
        with writing(output.out):
            self._temporaries.mkdir(parents=True)
        # A complete card stays for as long as it is true: the joined tables change only at the end.
        stays_true = self._plan.job.settings.update or not folders.has_new_stores
        self._keeps_earlier_card = stays_true and output.is_complete()
        self.write_card("running")

    def stream(self, workers: Workers, progress: Progress | None = None) -> None:
        """Run every store that has not been tried."""
        metrics = self.metrics.setdefault("stores", Metrics())
        begun = time.perf_counter()
        try:
            try:
                self._run_stores(workers, self._plan.job.settings.decode, progress)
            except DeviceFaultError as error:
                if all(schedule.decode != "device" for schedule in self._model.schedules):
                    raise
                cause = str(error).partition(". Run the same")[0]
                self._warn(f"{cause}. The remaining stores run in a fresh process, with host decoding.")
                workers.renew()
                self._run_stores(workers, "host", progress)
        finally:
            metrics.seconds += time.perf_counter() - begun
            for worker in metrics.workers.values():
                del worker.record.spans[_MOST_SPANS // len(metrics.workers) :]
                worker.active_seconds = max(worker.record.last - worker.record.first, 0.0)
            tracks = [track for worker in metrics.workers.values() for track in worker.record.track_seconds]
            metrics.lanes = max(sum(track.startswith("lane") for track in tracks), 1)

    def gather(self) -> Card:
        """Join the tables of the stores that are done. If any store failed, say so in the card, and raise."""
        stores, output = self._plan.stores, self.output
        if len(self._reports) < len(stores):
            raise InputError(
                f"{len(stores) - len(self._reports)} stores of the run in {output.out} are missing. Stream them first."
            )
        failed = [report for _, report in sorted(self._reports.items()) if report.entry["status"] == "failed"]
        has_worked = bool(self.metrics["stores"].workers) or self._folders.has_new_stores
        if (
            failed
            and self._keeps_earlier_card
            and not has_worked
            and all(report.was_refused for report in failed)
        ):
            raise InputError(f"{self._describe_failures(failed)}\nThe earlier results are as they were.")
        if failed:
            self._keeps_earlier_card = False
            self.write_card("running")
        self._join()
        output.clear_temporaries()
        for text, names in self._warnings.items():
            log.warning("%s", self._attributed(text, names))
        if failed:
            raise StoresFailedError(self._describe_failures(failed) + self._describe_the_rest(failed))
        return self.write_card("complete")

    def abandon(self, error: BaseException) -> bool:
        """Say in the card why the run stops, and return whether the card on the disk now says so."""
        if self.card.get("status") != "running":
            return False
        self.output.clear_temporaries()
        if isinstance(error, Exception):
            self.write_card("failed", error=redact(str(error)), joined=isinstance(error, StoresFailedError))
        else:
            self.write_card("interrupted", error="")
        return not self._keeps_earlier_card

    def write_card(self, status: str, **more: Any) -> Card:
        seconds = time.perf_counter() - self._started
        card = self._describe(status) | describe_progress(self.metrics, seconds) | more
        self.card = card | judge(card)
        if status == "complete" or not self._keeps_earlier_card:
            self.output.write_card(self.card)
        elif self._plan.job.settings.update:
            self.output.note_unfinished_update(self.card)
        return self.card

    def _stores(self, decode: str | None) -> Stores:
        """With a store for every worker, each takes whole stores. Fewer are run in turn, by all workers."""
        model, job = self._model, self._plan.job
        machine, settings = model.machine, job.settings.replace(decode=decode, workers=model.workers)
        if self._workers_take_whole_stores:
            budget = model.budget
            machine = replace(machine, devices=machine.devices[:1], cores=budget.cores, workers=0)
            memory = {"host_memory": budget.host_bytes, "device_memory": budget.device_bytes or None}
            settings = settings.replace(workers=1, scheduler=None, **memory)
        return Stores(
            replace(job, settings=settings, store=self._plan.stores[0].location),
            self._plan.stores,
            list(self._folders.by_store.values()),
            self._folders.are_shown,
            machine,
            model.preferred,
            self.output.working,
            self._temporaries,
            model.workers,
        )

    @property
    def _workers_take_whole_stores(self) -> bool:
        return len(self._plan.stores) >= self._model.workers

    def _run_stores(self, workers: Workers, decode: str | None, progress: Progress | None) -> None:
        plan, work = self._plan, self._stores(decode)
        waiting = [number for number in range(len(plan.stores)) if number not in self._reports]
        workers.start(self._model.machine, self._model.workers)
        runner: Runner
        if workers.is_in_process() or not self._workers_take_whole_stores:
            runner = local = StoreRunner(work, plan.planner, plan.first)
            under_way, window = local.progress, 2 * local.stores_at_once
        else:
            runner = workers.store_runner(plan.job.workloads, work)
            under_way, window = {}, len(waiting)

        def tell() -> None:
            if progress:
                progress(*self._estimate_progress(under_way))

        with closing(runner):
            # Several stores share a worker that dies, so those are tried again one at a time.
            for attempt in range(ATTEMPTS):
                waiting = self._submit(runner, waiting, 1 if attempt else window, under_way, tell)
        for number in waiting:
            entry = {"status": "failed", "error": _CRASH, "seconds": 0.0, "input_bytes": 0}
            self._add(StoreReport(number, "", "", Record(), 0, entry=entry))

    def _submit(
        self,
        runner: Runner,
        numbers: list[int],
        window: int,
        under_way: dict[int, Any],
        tell: Callable[[], None],
    ) -> list[int]:
        """Keep `window` stores submitted until all have ended. Returns those whose worker was lost."""
        lost = []
        for number, future in as_parts_end(runner, deque(numbers), window, tell):
            if isinstance(future.exception(), WorkerLostError):
                self._warn(f"{future.exception()} Its unfinished stores are done again.")
                lost.append(number)
            else:
                under_way.pop(number, None)
                self._add(future.result())
        return lost

    def _add(self, report: PartReport) -> None:
        assert isinstance(report, StoreReport)
        store = self._plan.stores[report.part]
        self._reports[report.part] = replace(report, metrics={})
        self._done_bytes += report.entry["input_bytes"]
        metrics = self.metrics["stores"]
        for name, worker in report.metrics.items():
            device = report.device if name == report.worker else worker.device
            metrics.workers.setdefault(name, WorkerMetrics(device)).add(worker)
            metrics.note_start(worker.record)
        for text in report.warnings:
            self._warnings.setdefault(text, []).append(store.name)
        if report.entry["status"] == "failed" and not report.was_refused:
            log.warning("%s failed, and the run goes on. %s", store.name, report.entry["error"])
        for listener in self._listeners:
            folder = self.output.out / self._folders.by_store[str(store.location)]
            listener(record_path(folder) if has_record(folder) else folder)

    def _estimate_progress(self, under_way: dict[int, tuple[int, int]]) -> tuple[int, int]:
        """A store's size is known once it is planned. The others are taken to be of the mean size."""
        begun = list(under_way.values())
        done_bytes = self._done_bytes + sum(done for done, _ in begun)
        known_bytes, known = (
            self._done_bytes + sum(total for _, total in begun),
            len(self._reports) + len(begun),
        )
        return done_bytes, math.ceil(known_bytes * len(self._plan.stores) / max(known, 1))

    def _warn(self, text: str) -> None:
        self._warnings.setdefault(text, [])

    def _attributed(self, text: str, names: Sequence[str]) -> str:
        return f"{_some(names)}: {text}" if 0 < len(names) < len(self._plan.stores) else text

    def _tables(self) -> dict[str, dict[str, Path]]:
        """For each joined table, the folder of every store that gave one."""
        tables: dict[str, dict[str, Path]] = {}
        for number, folder in enumerate(self._folders.by_store.values()):
            for name in self._reports[number].entry.get("results", ()) if number in self._reports else ():
                if name.endswith(TABLE_SUFFIX):
                    tables.setdefault(name, {})[self._plan.stores[number].name] = self.output.out / folder
        return tables

    def _join(self) -> None:
        output, manifest, tables = self.output, self._folders.manifest, self._tables()
        further = [name for name in tables if name not in manifest.results]
        if further:
            output.refuse_users_files(further)
            output.write_manifest(replace(manifest, results=[*manifest.results, *further]))
        for name, by_store in tables.items():
            rows = join_tables(output.out / name, by_store, self._temporaries)
            for number, store in enumerate(self._plan.stores):
                if store.name in by_store:
                    self._reports[number].entry.setdefault("rows", {})[name] = rows[store.name]
        with writing(output.out):
            for name in manifest.results:
                if name not in tables:
                    output.discard(output.out / name)

    def _schedules(self) -> list[Schedule]:
        """Those that the first store ran with."""
        plan = self._plan
        first = next(
            number for number, store in enumerate(plan.stores) if store.places == plan.first.job.store
        )
        return list(self._reports[first].schedules if first in self._reports else ()) or self._model.schedules

    def _describe(self, status: str) -> Card:
        job, model = self._plan.job, self._model
        card, entries = describe_job(model, self._schedules(), {}), []
        for number, (store, folder) in enumerate(
            zip(self._plan.stores, self._folders.by_store.values(), strict=True)
        ):
            outcome = self._reports[number].entry if number in self._reports else {"status": "waiting"}
            entries.append({"name": store.name, "store": str(store.location), "folder": folder, **outcome})
        written = {name for entry in entries for name in entry.get("results", ())}
        for workload in card["workloads"]:
            workload["results"] = [name for name in workload["results"] if name in written or not written]
            workload["attrs"] = {}  # They are the first store's.
        names = [str(location) for location in job.locations]
        return card | {
            "status": status,
            "written": datetime.now(UTC).isoformat(timespec="seconds"),
            "store": names[0],
            "source": {"names": names, "options": shown_source_options(job), "files": [], "is_object": False},
            "command": run_command(
                replace(job, workloads=model.job.workloads, source_options=model.job.source_options)
            ),
            "settings": card["settings"] | {"each": True},
            "parts_total": sum(entry.get("parts_total", 0) for entry in entries),
            "parts_resumed": sum(entry.get("parts_resumed", 0) for entry in entries),
            "warnings": [self._attributed(text, names) for text, names in self._warnings.items()],
            "stores": entries,
        }

    def _describe_failures(self, failed: Sequence[StoreReport]) -> str:
        stores = self._plan.stores
        names = [stores[report.part].name for report in failed]
        lines = [f"{len(failed):,} of {len(stores):,} stores failed: {_some(names)}."]
        lines += [
            f"  {name}: {report.entry['error']}"
            for name, report in zip(names, failed[:_NAMED_STORES], strict=False)
        ]
        return "\n".join(lines)

    def _describe_the_rest(self, failed: Sequence[StoreReport]) -> str:
        if len(failed) == len(self._plan.stores):
            return ""
        next_step = "the same command does only what is missing"
        if any(report.needs_update for report in failed):
            next_step = "with --update the same command does only what is missing or has changed"
        return f"\nThe results of the others are written, and {next_step}."


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED_STORES:,} more" if len(names) > _NAMED_STORES else ""
    return ", ".join(names[:_NAMED_STORES]) + more
