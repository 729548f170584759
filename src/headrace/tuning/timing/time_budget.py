"""A sweep's time, which leaves out start-up and counts what an earlier attempt spent."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class TimeBudget:
    """A clock that starts when it is made, and stands still inside `paused`."""

    def __init__(self, budget_seconds: float) -> None:
        self.budget_seconds, self.paused_seconds = budget_seconds, 0.0
        self._origin, self._paused_at = time.perf_counter(), 0.0

    @property
    def spent_seconds(self) -> float:
        return (self._paused_at or time.perf_counter()) - self._origin

    @property
    def left_seconds(self) -> float:
        return self.budget_seconds - self.spent_seconds

    @property
    def deadline(self) -> float:
        """On the `time.perf_counter` clock."""
        return time.perf_counter() + self.left_seconds

    def charge(self, seconds: float) -> None:
        self._origin -= seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused_at = time.perf_counter()
        try:
            yield
        finally:
            seconds, self._paused_at = time.perf_counter() - self._paused_at, 0.0
            self._origin += seconds
            self.paused_seconds += seconds

    @contextmanager
    def overtime(self) -> Iterator[None]:
        """For a trial that must be made. The clock stands still, with one whole budget left on it."""
        budget_seconds = self.budget_seconds
        with self.paused():
            self.budget_seconds += self.spent_seconds
            try:
                yield
            finally:
                self.budget_seconds = budget_seconds
