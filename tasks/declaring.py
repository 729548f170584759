"""What every task shares: its options, its progress, its errors and its records."""

import functools
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

import httpx
from prefect import Task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import StateDetails
from prefect.context import TaskRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.states import Completed
from prefect.utilities.engine import link_state_to_task_run_result

from headrace.errors import HeadraceError
from headrace.tasks.logs import forwarding_warnings
from headrace.urls import redact

P = ParamSpec("P")
R = TypeVar("R")
Progress = Callable[[Any, Any], None]

_ARTIFACT_INTERVAL_SECONDS = 15

_watchers: ContextVar[Mapping[str, Progress]] = ContextVar("watchers")


def task(fn: Callable[P, R]) -> Task[P, R]:
    """The output folder is the only cache, and the library retries what may pass, so Prefect does neither."""
    name = fn.__name__.replace("_", "-")

    @functools.wraps(fn)
    def logged(*args: P.args, **kwargs: P.kwargs) -> R:
        with forwarding_warnings():
            return fn(*args, **kwargs)

    return Task(hiding_secrets(logged), name=name, cache_policy=NO_CACHE, persist_result=False, retries=0)


def pass_on(value: object) -> None:
    """Have the graph show the next task that is given `value` as following the current one.

    Prefect draws an edge from the task that returned an argument. The steps of a run all take the same folder,
    and would otherwise fan out from `plan`.
    """
    context = TaskRunContext.get()
    if context:  # Given the result of a task that is still running, the next would be drawn inside it.
        details = StateDetails(task_run_id=context.task_run.id, flow_run_id=context.task_run.flow_run_id)
        link_state_to_task_run_result(Completed(state_details=details), value)


def hiding_secrets(fn: Callable[P, R]) -> Callable[P, R]:
    """Prefect records the message of each error that leaves a task or a flow, and a message may quote a URL."""

    @functools.wraps(fn)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            message = redact(str(error))
            if message == str(error):
                raise
            if isinstance(error, HeadraceError):
                error.args = (message,)
                raise
            raise HeadraceError(f"{type(error).__name__}: {message}") from error

    return guarded


@contextmanager
def watching(**callbacks: Progress) -> Iterator[None]:
    """Follow the progress of the tasks that run inside the block.

    Args:
        **callbacks: For any of `stream`, `tune` and `import_files`, a function of what is done and the total.

    Example:
        with tasks.watching(stream=lambda done, total: print(f"{done / total:.0%}")):
            my_flow()
    """
    token = _watchers.set({**_watchers.get({}), **callbacks})
    try:
        yield
    finally:
        _watchers.reset(token)


@contextmanager
def progress_of(name: str) -> Iterator[Progress]:
    """Tells whoever is watching the task and, once it has run for a while, Prefect's user interface."""
    watcher, told = _watchers.get({}).get(name), time.monotonic()
    artifact: UUID | None = None

    def publish(percent: float) -> None:
        nonlocal artifact
        with suppress(httpx.HTTPError):  # A server that is away for a moment must not end the work.
            if artifact:
                update_progress_artifact(artifact, percent)
            else:
                artifact = create_progress_artifact(percent, description=name)  # type: ignore[assignment]

    def tell(done: float, total: float | None) -> None:
        nonlocal told
        if watcher:
            watcher(done, total)
        if total and time.monotonic() - told > _ARTIFACT_INTERVAL_SECONDS:
            publish(min(100 * done / total, 100))
            told = time.monotonic()

    yield tell
    if artifact:
        publish(100)


def send_records(seconds: float) -> None:
    """Wait until this process has sent its task states and logs to the server. Later ones take a new connection."""

    def drain() -> None:
        for worker in (EventsWorker, APILogWorker):
            worker.drain_all(timeout=seconds)

    # Under a running event loop, as in a notebook or on a Dask worker, draining would not wait.
    thread = threading.Thread(target=drain, daemon=True)
    thread.start()
    thread.join()


def _tidy_error(record: logging.LogRecord) -> bool:
    """A HeadraceError's message says all that there is to say. Another error keeps its traceback, without secrets."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HeadraceError):
        record.msg, record.args, record.exc_info, record.exc_text = redact(str(error)), (), None, None
    elif error is not None:
        record.exc_text = redact("".join(traceback.format_exception(error))).rstrip()
    return True


for _name in ("flow_runs", "task_runs", "engine", "flow_engine"):
    logging.getLogger(f"prefect.{_name}").addFilter(_tidy_error)
