"""Running a job, at once or step by step."""

import logging
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.api.result import Result
from headrace.devices.allocator import release_freed_memory
from headrace.each.attempt import EachAttempt
from headrace.each.folders import refuse_folder_of_each
from headrace.each.plan import EachPlan, plan_each, results_of
from headrace.engine.attempt import Attempt, Progress
from headrace.engine.card import Card, describe_job
from headrace.engine.executors.choose import Dispatch, Workers
from headrace.engine.metrics.record import Span
from headrace.engine.prepare import Planned, Prepared, plan_job, prepare
from headrace.errors import HeadraceError
from headrace.history import records
from headrace.history.slowdown import find_slowdown
from headrace.job import Job, Store, Workloads, make_job
from headrace.jobfile import Spec, job_of, options_of
from headrace.report import write_report, write_trace
from headrace.tuning.parameters import open_tunables
from headrace.tuning.restrictions import find_tuning
from headrace.tuning.saved_values import tuned_plan, with_likely_values, with_saved_values

if TYPE_CHECKING:
    from headrace.buckets.working_copy import WorkingCopy

AnyPlan = Planned | EachPlan


def run(
    workload: Workloads,
    store: Store,
    out: str | Path | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    source: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Result:
    """Run workloads over a Zarr store or over files. The same job into the same folder resumes.

    Args:
        workload: A workload, its name, or several of them.
        store: A Zarr store, a file, a list of files, a folder or a glob, as paths or URLs; or an xarray or
            zarr object. With `each=True`, a list, a glob or a folder of stores, which are analysed apart.
        out: The folder for the results, the run card and the report, or a URL in a bucket. By default it is
            named after the job, such as `results/md-rmsd`.
        params: The workloads' parameters. A key such as `rmsd.fit` addresses one workload.
        source: How to read the files, such as `{"topology": "md.tpr"}`.
        progress: Called with the input bytes that are done, and their total.
        **settings: The fields of `headrace.Settings`.

    Returns:
        The results, with the run card.

    Raises:
        InputError: The job is refused before work begins, as when `out` holds another job's results.
        HeadraceError: The run failed. Its finished parts are kept, and the same call goes on from them.

    Example:
        result = headrace.run("rmsd", ["part1.xtc", "part2.xtc"], "results", source={"topology": "md.tpr"})
        print(result.table().to_pandas())
    """
    return run_job(make_job(workload, store, out, params, settings, source), progress)


def run_job(
    job: Job | AnyPlan, progress: Progress | None = None, price_per_hour: float | None = None
) -> Result:
    """Take a job through every step of a run."""
    with open_run(job) as running:
        running.stream(progress)
        result = running.gather()
        running.report(price_per_hour)
        return result


def plan_run(job: Job | AnyPlan) -> AnyPlan:
    """Plan the job, unless that has been done."""
    if not isinstance(job, Job):
        return job
    job = with_likely_values(job)
    return plan_each(job) if job.settings.each else plan_job(job)


def with_tuned_values(planned: AnyPlan, workers: Workers) -> AnyPlan:
    """The plan, with each open `Tunable` at its saved value, or else at its default."""
    if not open_tunables(planned.job):
        return planned
    if isinstance(planned, Planned):
        return tuned_plan(planned, workers.machine())
    job = with_saved_values(planned.first, workers.machine())
    return planned if job is planned.first.job else plan_each(replace(planned.job, workloads=job.workloads))


def check_job(job: Job | AnyPlan) -> Card:
    """Refuse what a run would refuse, or give the card as planned. Nothing is written or started."""
    planned = plan_run(job)
    if planned.job.bucket:
        from headrace.buckets.working_copy import check_bucket

        check_bucket(planned.job.bucket, _results(planned))
        # The working copy may be behind the bucket, so only the run can tell whose results lie there.
        planned = replace(planned, job=replace(planned.job, out=planned.job.out.with_suffix(".absent")))
    with closing(_workers(planned)) as workers:
        planned = with_tuned_values(planned, workers)
        if isinstance(planned, EachPlan):
            return EachAttempt(planned, workers, time.perf_counter()).planned_card()
        with planned.warnings_set_aside(silent=True):
            prepared = _prepared(planned, workers)
            return describe_job(prepared, prepared.schedules, {}) | {"status": "planned"}


class RunRequest:
    """A run as the command line, a job file or a flow asked for it. It is planned once, when first needed."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.job, self.options = spec, job_of(spec), options_of(spec)

    @cached_property
    def planned(self) -> AnyPlan:
        return plan_run(self.job)

    def check(self) -> None:
        """Refuse what the run would refuse. Nothing is written or started."""
        check_job(self.planned)


class Run:
    """A job that holds its output folder. Call `stream`, `gather` and `report`, in that order."""

    def __init__(
        self, job: Job, attempt: Attempt | EachAttempt, workers: Workers, copy: "WorkingCopy | None"
    ) -> None:
        self._job, self._attempt, self._workers, self._copy = job, attempt, workers, copy

    @property
    def card(self) -> Card:
        """The content of `run.json` at this moment."""
        return self._attempt.card

    @property
    def result(self) -> Result:
        """The output and the card at this moment."""
        return Result(self._job.destination, self.card)

    def stream(self, progress: Progress | None = None) -> None:
        """Run every part that is not yet committed."""
        attempt, copy = self._attempt, self._copy
        if copy is None:
            attempt.stream(self._workers, progress)
            return

        def check_and_tell(done_bytes: int, total_bytes: int) -> None:
            copy.check()
            if progress:
                progress(done_bytes, total_bytes)

        if isinstance(attempt, EachAttempt):
            attempt.call_when_a_store_ends(copy.note_settled)
        with copy.saving(everything=isinstance(attempt, Attempt)):
            attempt.stream(self._workers, check_and_tell)

    def gather(self) -> Result:
        """Turn the parts into results, and mark the run complete."""
        release_freed_memory()  # What the lanes left behind would add to the peak of merging.
        was_complete = self.card.get("status") == "complete"
        self._attempt.gather()
        if not was_complete:
            self.remember()
        if self._copy:
            self._copy.show()
        return self.result

    def remember(self) -> None:
        """Add the run to this machine's history. If it was much slower than the earlier ones, its card says so."""
        card, attempt = self.card, self._attempt
        entry = records.entry_of_run(card, self._job.destination)
        if card["status"] == "complete":
            if not card["input_bytes"]:
                return
            entry["slowdown"] = slowdown = find_slowdown(entry, records.entries(entry["job"]))
            if slowdown:
                logging.getLogger("headrace").warning("%s", slowdown["text"])
                attempt.card = card | {
                    "slowdown": slowdown,
                    "warnings": [*card["warnings"], slowdown["text"]],
                }
                attempt.output.write_card(attempt.card)
        records.remember(entry)

    def report(self, price_per_hour: float | None = None) -> None:
        """Write `trace.json` and `report.html`. A run that found nothing to do keeps the earlier trace."""
        out = self._attempt.output.out
        spans: dict[str, list[Span]] = defaultdict(list)
        for metrics in self._attempt.metrics.values():
            for name, worker in metrics.workers.items():
                spans[f"{worker.device} {name}"] += worker.record.spans
        if spans:
            write_trace(out, dict(sorted(spans.items())))
        write_report(out, price_per_hour)
        if self._copy:
            self._copy.show()


@contextmanager
def open_run(job: Job | AnyPlan, dispatch: Dispatch | None = None) -> Iterator[Run]:
    """Lay a job out and claim its folder. However the block ends, the run can be resumed and no worker is left."""
    planned = plan_run(job)
    started = time.perf_counter() - planned.seconds  # The card's time includes planning.
    with (
        unwinding_on_sigterm(),
        closing(_workers(planned, dispatch)) as workers,
        _working_copy(planned) as copy,
    ):
        attempt: Attempt | EachAttempt
        planned = with_tuned_values(planned, workers)
        if isinstance(planned, EachPlan):
            attempt = EachAttempt(planned, workers, started)
        else:
            attempt = Attempt(_prepared(planned, workers), started)
        with attempt.output.claim():
            running = Run(planned.job, attempt, workers, copy)
            try:
                attempt.begin()
                if copy:
                    copy.show_unless_complete()
                yield running
            except BaseException as error:
                workers.close()
                with suppress(HeadraceError):  # The disk may be full; the card then still says `running`.
                    if attempt.abandon(error):
                        running.remember()
                        running.report()
                    elif copy and attempt.card:
                        copy.save()
                raise


@contextmanager
def _working_copy(planned: AnyPlan) -> Iterator["WorkingCopy | None"]:
    job = planned.job
    if job.bucket is None:
        yield None
        return
    from headrace.buckets.working_copy import holding

    with holding(job.bucket, _results(planned), keep=job.settings.update) as copy:
        first = planned.first if isinstance(planned, EachPlan) else planned
        copy.refuse_losses(first.input_files(), will_replace=job.settings.overwrite or job.settings.update)
        yield copy


def _results(planned: AnyPlan) -> list[str]:
    return planned.results if isinstance(planned, EachPlan) else results_of(planned)


def _workers(planned: AnyPlan, dispatch: Dispatch | None = None) -> Workers:
    return Workers(planned.job.settings, dispatch, planned.paths_for_workers())


def _prepared(planned: Planned, workers: Workers) -> Prepared:
    refuse_folder_of_each(planned.job)
    machine = workers.machine()
    prepared = prepare(planned, machine, find_tuning(planned, machine), workers.machine)
    workers.check(prepared)
    return prepared


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Where SIGTERM would end the process on the spot, it first lets the run stop and say so in its card."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait.
        raise SystemExit(128 + number)

    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
