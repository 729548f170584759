"""What an `each` job knows before it starts: its stores, and the plan of one that stands for them all."""

import contextvars
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from headrace.each.helpers import Helpers, count_helpers
from headrace.each.listing import NamedStore, list_stores
from headrace.each.small import may_be_small
from headrace.engine.prepare import Planned, plan_job
from headrace.engine.resume.folder import CARD
from headrace.errors import HeadraceError, InputError
from headrace.formats.sharing import sharing
from headrace.job import Job
from headrace.workloads.models.setup import sharing_states

TABLE_SUFFIX = ".parquet"

_thread = threading.local()


class Planner:
    """Plans one store at a time, as the libraries that parse files require. The stores share topologies and models."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        with sharing(), sharing_states(uuid.uuid4().hex):
            self._context = contextvars.copy_context()

    def plan(self, job: Job) -> Planned:
        with self._lock, holding_warnings():
            return self._context.run(plan_job, job)


@dataclass(frozen=True, eq=False)
class EachPlan:
    job: Job
    stores: list[NamedStore]
    first: Planned
    """Of the first store that can be planned. It shows the job's own faults early, and finds its tuning."""
    seconds: float
    planner: Planner
    helpers: Helpers
    """For the first run of this plan."""

    @property
    def tables(self) -> list[str]:
        """The names of the joined tables."""
        return [name for name in results_of(self.first) if name.endswith(TABLE_SUFFIX)]

    @property
    def gives_arrays(self) -> bool:
        """Whether there are results that cannot be joined, so that each store needs a folder for its own."""
        return len(self.tables) < len(results_of(self.first))

    @property
    def results(self) -> list[str]:
        """The paths in the output folder that the job writes."""
        names = [*results_of(self.first), CARD] if self.gives_arrays else []
        return [*self.tables, *(f"{store.name}/{name}" for store in self.stores for name in names)]

    def paths_for_workers(self) -> list[str]:
        return self.first.paths_for_workers()


def plan_each(job: Job) -> EachPlan:
    """A store that cannot be planned fails on its own later. Where none can, the job is refused."""
    started, stores, planner = time.perf_counter(), list_stores(job), Planner()
    helpers = Helpers(count_helpers(job, stores), [type(workload).__module__ for workload in job.workloads])
    first_error: HeadraceError | None = None
    for store in stores:
        try:
            first = planner.plan(job_of_store(job, store))
        except HeadraceError as error:
            first_error = first_error or error
        else:
            if not may_be_small(first, len(stores)):
                helpers.stop()
            return EachPlan(job, stores, first, time.perf_counter() - started, planner, helpers)
    helpers.stop()
    assert first_error is not None
    if len(stores) == 1:
        raise first_error
    raise InputError(
        f"None of the {len(stores):,} stores can be analysed. The first is {stores[0].name}: {first_error}"
    ) from first_error


def results_of(planned: Planned) -> list[str]:
    return [name for work in planned.passes for member in work.members for name in member.results]


def job_of_store(job: Job, store: NamedStore) -> Job:
    return replace(
        job, store=store.places, bucket=None, settings=job.settings.model_copy(update={"each": False})
    )


@contextmanager
def holding_warnings() -> Iterator[None]:
    """Keep this thread's warnings out of the log. The run gives each once, with the stores that it is about."""
    logging.getLogger("headrace").addFilter(_is_logged)
    before, _thread.holds_warnings = getattr(_thread, "holds_warnings", False), True
    try:
        yield
    finally:
        _thread.holds_warnings = before


def _is_logged(record: logging.LogRecord) -> bool:
    return not getattr(_thread, "holds_warnings", False)
