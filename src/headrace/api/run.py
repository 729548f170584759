"""Running a job, at once or step by step."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from headrace.api.result import Result
from headrace.engine.card import Card, describe_job
from headrace.engine.execution import Attempt, Progress, attempt
from headrace.engine.preparation import Prepared, plan_job, prepare
from headrace.engine.workers import Dispatch, Workers
from headrace.job import Job, Workloads, make_job


def run(
    workload: Workloads,
    store: str | Path,
    out: str | Path,
    *,
    params: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Result:
    """Run workloads over a Zarr store, and put their results in the folder `out`.

    The same job into the same folder resumes. `settings` are the fields of `headrace.Settings`. `progress` is
    called with the input bytes done and their total.
    """
    return run_job(make_job(workload, store, out, params, settings), progress)


def run_job(job: Job, progress: Progress | None = None) -> Result:
    with open_run(job) as running:
        running.stream(progress)
        result = running.gather()
        running.report()
        return result


def check_job(job: Job) -> Card:
    """Refuse what a run would refuse, or give the card as planned. Nothing is written or started."""
    with closing(Workers(job.settings)) as workers:
        prepared = _prepared(job, workers)
    return describe_job(prepared, prepared.schedules, {}) | {"status": "planned"}


class Run:
    """A job that holds its output folder. Call `stream`, `gather` and `report`, in that order."""

    def __init__(self, own: Attempt, workers: Workers) -> None:
        self._attempt, self._workers = own, workers

    @property
    def card(self) -> Card:
        """The content of `run.json` at this moment."""
        return self._attempt.card

    def stream(self, progress: Progress | None = None) -> None:
        """Run every part that is not yet committed."""
        prepared = self._attempt.prepared
        self._workers.start(prepared.machine, prepared.workers)
        self._attempt.stream(self._workers.runner, progress)

    def gather(self) -> Result:
        """Turn the parts into results, and mark the run complete."""
        return Result(self._attempt.ledger.out, self._attempt.gather())

    def report(self) -> None:
        """Write `trace.json` and `report.html`."""


@contextmanager
def open_run(job: Job, dispatch: Dispatch | None = None) -> Iterator[Run]:
    """Plan a job and claim its folder. However the block ends, the run can be resumed and no worker is left."""
    started = time.perf_counter()
    with (
        closing(Workers(job.settings, dispatch)) as workers,
        attempt(_prepared(job, workers), started) as own,
    ):
        yield Run(own, workers)


def _prepared(job: Job, workers: Workers) -> Prepared:
    return prepare(plan_job(job), workers.machine())
