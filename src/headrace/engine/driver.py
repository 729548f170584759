"""Seeing a step's parts through: keeping the engine fed, and trying again what may pass."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from typing import Protocol

from headrace.engine.record import PartReport
from headrace.engine.schedule import Schedule, Scheduler
from headrace.errors import DeviceMemoryError, StorageError, TransientError
from headrace.units import format_bytes

ATTEMPTS = 3
_POLL_SECONDS = 0.2

log = logging.getLogger("headrace")


class Runner(Protocol):
    """An `Engine`, or several behind workers."""

    def submit(self, part: int) -> Future[PartReport]: ...

    def check(self) -> None:
        """Raise if parts can no longer finish."""

    def close(self) -> None: ...


def drive(
    start: Callable[[Schedule], Runner],
    scheduler: Scheduler,
    schedule: Schedule,
    pending: Callable[[], Iterable[int]],
    done: Callable[[PartReport], None],
    workers: int = 1,
) -> Schedule:
    """Run until `pending` gives no part. Returns the schedule that did it, smaller if memory ran out."""
    while True:
        try:
            with closing(start(schedule)) as runner:
                feed(runner, pending(), done, workers * (schedule.lanes + 2))
            return schedule
        except DeviceMemoryError as error:
            smaller = scheduler.halved(schedule)
            if smaller is None:
                raise
            schedule = smaller
            log.warning(f"{error} Trying {schedule.lanes} batches of {format_bytes(schedule.batch_bytes)}.")


def feed(runner: Runner, parts: Iterable[int], done: Callable[[PartReport], None], window: int) -> None:
    """Keep `window` parts submitted, so that no lane runs dry and no list grows with the store."""
    waiting, failures = deque(parts), Counter[int]()
    running: dict[Future[PartReport], int] = {}
    while waiting or running:
        while waiting and len(running) < window:
            part = waiting.popleft()
            running[runner.submit(part)] = part
        finished, _ = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
        runner.check()
        for future in sorted(finished, key=running.__getitem__):
            part = running.pop(future)
            try:
                done(future.result())
            except TransientError as error:
                failures[part] += 1
                if failures[part] == ATTEMPTS:
                    raise StorageError(
                        f"{error} Part {part} failed {ATTEMPTS} times; run the same command to resume."
                    ) from error
                log.warning(f"{error} Trying part {part} again.")
                time.sleep(_POLL_SECONDS * failures[part])
                waiting.appendleft(part)
