"""Running a job, at once or step by step."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.api.result import Result
from headrace.engine.attempt import Attempt, Progress
from headrace.engine.card import Card, describe_job
from headrace.engine.executors.choose import Dispatch, Workers
from headrace.engine.metrics.record import Span
from headrace.engine.prepare import Planned, Prepared, as_planned, plan_job, prepare
from headrace.errors import HeadraceError
from headrace.job import Job, Store, Workloads, make_job
from headrace.jobfile import Spec, job_of, options_of
from headrace.report import write_report, write_trace
from headrace.tuning.restrictions import find_tuning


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
            zarr object.
        out: The folder for the results, the run card and the report. By default it is named after the job,
            such as `results/md-rmsd`.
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
    job: Job | Planned, progress: Progress | None = None, price_per_hour: float | None = None
) -> Result:
    """Take a job through every step of a run."""
    with open_run(job) as running:
        running.stream(progress)
        result = running.gather()
        running.report(price_per_hour)
        return result


def check_job(job: Job | Planned) -> Card:
    """Refuse what a run would refuse, or give the card as planned. Nothing is written or started."""
    planned = as_planned(job)
    with planned.warnings_set_aside(silent=True), closing(_workers(planned)) as workers:
        prepared = _prepared(planned, workers)
        return describe_job(prepared, prepared.schedules, {}) | {"status": "planned"}


class RunRequest:
    """A run as the command line, a job file or a flow asked for it. It is planned once, when first needed."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.job, self.options = spec, job_of(spec), options_of(spec)

    @cached_property
    def planned(self) -> Planned:
        return plan_job(self.job)

    def check(self) -> None:
        """Refuse what the run would refuse. Nothing is written or started."""
        check_job(self.planned)


class Run:
    """A job that holds its output folder. Call `stream`, `gather` and `report`, in that order."""

    def __init__(self, attempt: Attempt, workers: Workers) -> None:
        self._attempt, self._workers = attempt, workers

    @property
    def card(self) -> Card:
        """The content of `run.json` at this moment."""
        return self._attempt.card

    @property
    def result(self) -> Result:
        """The output and the card at this moment."""
        return Result(self._attempt.output.out, self.card)

    def stream(self, progress: Progress | None = None) -> None:
        """Run every part that is not yet committed."""
        self._attempt.stream(self._workers, progress)

    def gather(self) -> Result:
        """Turn the parts into results, and mark the run complete."""
        self._attempt.gather()
        return self.result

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


@contextmanager
def open_run(job: Job | Planned, dispatch: Dispatch | None = None) -> Iterator[Run]:
    """Lay a job out and claim its folder. However the block ends, the run can be resumed and no worker is left."""
    planned = as_planned(job)
    started = time.perf_counter() - planned.seconds  # The card's time includes planning.
    with unwinding_on_sigterm(), closing(_workers(planned, dispatch)) as workers:
        attempt = Attempt(_prepared(planned, workers), started)
        with attempt.output.claim():
            running = Run(attempt, workers)
            try:
                attempt.begin()
                yield running
            except BaseException as error:
                workers.close()
                with suppress(HeadraceError):  # The disk may be full; the card then still says `running`.
                    if attempt.abandon(error):
                        running.report()
                raise


def _workers(planned: Planned, dispatch: Dispatch | None = None) -> Workers:
    return Workers(planned.job.settings, dispatch, planned.paths_for_workers())


def _prepared(planned: Planned, workers: Workers) -> Prepared:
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
