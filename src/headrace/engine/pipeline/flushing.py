"""Threads that wait for the disk, so that the writers need not."""

import queue
import time
from concurrent.futures import Future
from typing import NamedTuple

from headrace.engine.pipeline.threads import start_thread
from headrace.storage.writing.object_writer import Draft


class Flushed(NamedTuple):
    track: str
    start: float
    end: float


class Flushers:
    """They put drafts in place. A file system ends many flushes at once.

    This is no `ThreadPoolExecutor`, whose `submit` takes a lock. Each writer would wait for the GIL while it held
    that lock, and they would pass one at a time.
    """

    def __init__(self, count: int) -> None:
        self._queue: queue.SimpleQueue[tuple[Draft, Future[Flushed]] | None] = queue.SimpleQueue()
        tracks = [f"flusher {number}" for number in range(count)]
        self._threads = [start_thread(track, self._serve, track) for track in tracks]

    def submit(self, draft: Draft) -> Future[Flushed]:
        future: Future[Flushed] = Future()
        self._queue.put((draft, future))
        return future

    def close(self) -> None:
        """End the threads, once all drafts are in place."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, track: str) -> None:
        for draft, future in iter(self._queue.get, None):
            start = time.perf_counter()
            try:
                draft.put_in_place()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(Flushed(track, start, time.perf_counter()))
