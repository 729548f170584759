"""Threads that read or write, each with a channel of its own to the device."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from typing import Any, TypeVar

from headrace.engine.pipeline.transfer import Channel

Item = TypeVar("Item")
Result = TypeVar("Result")


class _MapCall:
    def __init__(self, work: Callable[[Channel, Any], Any], count: int) -> None:
        self.work, self.results, self.left = work, [None] * count, count
        self.error: BaseException | None = None
        self.lock, self.done = threading.Lock(), threading.Event()


class ThreadPool:
    """Serves its callers first come, first served, so the oldest batch is the first to be whole."""

    def __init__(self, role: str, channels: Sequence[Channel]) -> None:
        self._queue: queue.SimpleQueue[tuple[_MapCall, int, Any] | None] = queue.SimpleQueue()
        self._stopping = False
        self._threads = [
            start_thread(f"{role} {channel.number}", self._serve, channel) for channel in channels
        ]

    def map(self, work: Callable[[Channel, Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns, or raises the first error, only when no thread is still at any of the items."""
        call = _MapCall(work, len(items))
        for place, item in enumerate(items):
            self._queue.put((call, place, item))
        if items:
            call.done.wait()
        if call.error:
            raise call.error
        return call.results  # type: ignore[return-value]

    def stop(self) -> None:
        """Skip whatever has not begun."""
        self._stopping = True

    def close(self) -> None:
        """End the threads. Call it only when no call to `map` is under way."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, channel: Channel) -> None:
        # Bound once: Python per item is what limits the rate. The caller of `map` translates device faults.
        with ExitStack() as binding:
            bind = functools.cache(lambda: binding.enter_context(channel.device.bound()))
            while task := self._queue.get():
                self._do(channel, bind, *task)
                del task  # An idle thread must not keep a batch's buffers alive.

    def _do(self, channel: Channel, bind: Callable[[], Any], call: _MapCall, place: int, item: Any) -> None:
        try:
            if self._stopping:
                raise CancelledError
            if not call.error:
                bind()
                call.results[place] = call.work(channel, item)
        except BaseException as error:
            call.error = call.error or error
        with call.lock:
            call.left -= 1
            if not call.left:
                call.done.set()


class CallingThread:
    """In place of a pool, for work too small to share: whoever calls `map` does it, with its own channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._stopping = channel, False

    def map(self, work: Callable[[Channel, Item], Result], items: Sequence[Item]) -> list[Result]:
        results = []
        for item in items:
            if self._stopping:
                raise CancelledError
            results.append(work(self._channel, item))
        return results

    def stop(self) -> None:
        self._stopping = True


def start_thread(name: str, work: Callable[..., None], *args: Any) -> threading.Thread:
    # A daemon, so that a thread stuck on a stalled device cannot keep the process alive.
    thread = threading.Thread(target=work, args=args, name=f"headrace {name}", daemon=True)
    thread.start()
    return thread
