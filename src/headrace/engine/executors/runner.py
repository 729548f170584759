"""Submitting a step's parts to a runner, and retrying those that fail for a reason that may pass."""

import contextlib
import logging
import queue
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from headrace.engine.metrics.record import PartReport
from headrace.errors import HeadraceError, StorageError, TransientError

ATTEMPTS = 3
POLL_SECONDS = 0.2

log = logging.getLogger("headrace")


class ClusterError(HeadraceError):
    """Workers could not be started, or were lost for good."""


class WorkerLostError(TransientError):
    """A worker went away with a part unfinished."""


class Runner(Protocol):
    """An `Engine`, or several behind workers."""

    def submit(self, part: int) -> Future[PartReport]: ...

    def check(self) -> None:
        """Raise if parts can no longer finish."""

    def close(self) -> None: ...


class WholeStores(Protocol):
    """Work whose parts are whole stores. Like a step, it is pickled for the workers."""

    @property
    def folder(self) -> Path:
        """The run's working folder."""

    @property
    def temporaries(self) -> Path:
        """A folder that is new with each attempt."""

    def start(self, device_label: str) -> Runner: ...


def submit_parts(
    runner: Runner,
    parts: Iterable[int],
    on_part_done: Callable[[PartReport], None],
    window: int,
    warn: Callable[[str], None] = log.warning,
    is_committed: Callable[[int], bool] = lambda part: False,
) -> None:
    """Keep `window` parts submitted, so that no lane runs dry and no list grows with the store.

    `is_committed` is asked about a lost worker's parts, since it may have finished some without reporting them.
    """
    waiting, failures = deque(parts), Counter[int]()
    for part, future in as_parts_end(runner, waiting, window):
        error = future.exception()
        if not isinstance(error, TransientError):
            on_part_done(future.result())
        elif not (isinstance(error, WorkerLostError) and is_committed(part)):
            failures[part] += 1
            _before_retry(part, error, failures[part], warn)
            waiting.appendleft(part)


def as_parts_end(
    runner: Runner, waiting: deque[int], window: int, on_poll: Callable[[], None] = lambda: None
) -> Iterator[tuple[int, Future[PartReport]]]:
    """Submit the waiting parts, `window` at a time, and give each as it ends. The caller may put parts back.

    `on_poll` is called after each part, and several times a second while none ends.
    """
    running: dict[Future[PartReport], int] = {}
    finished: queue.SimpleQueue[Future[PartReport]] = queue.SimpleQueue()
    while waiting or running:
        while waiting and len(running) < window:
            future = runner.submit(waiting[0])
            running[future] = waiting.popleft()
            future.add_done_callback(finished.put)
        runner.check()
        with contextlib.suppress(queue.Empty):
            future = finished.get(timeout=POLL_SECONDS)
            yield running.pop(future), future
        on_poll()


def _before_retry(part: int, error: TransientError, failures: int, warn: Callable[[str], None]) -> None:
    if isinstance(error, WorkerLostError):
        if failures == ATTEMPTS:
            raise ClusterError(
                f"{ATTEMPTS} workers were lost while they held part {part}. The workload may crash on it, or the "
                "system may have killed them for lack of memory: try --workers 1, or a lower --host-memory. "
                "The same command resumes."
            ) from error
        warn(f"{error} Its unfinished parts are done again.")
    elif failures == ATTEMPTS:
        raise StorageError(
            f"{error} Part {part} failed {ATTEMPTS} times; run the same command to resume."
        ) from error
    else:
        warn(f"{error} Trying part {part} again.")
        time.sleep(POLL_SECONDS * failures)
