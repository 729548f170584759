"""Remembering what is slow to work out, while a run opens many stores that have it in common.

Outside such a run nothing is remembered, so no topology stays in memory after a job.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from numpy.typing import NDArray

Value = TypeVar("Value")

_MOST_OF_A_TOPIC = 8


class _Memory:
    """The latest values of each topic. One thread at a time uses it."""

    def __init__(self) -> None:
        self._topics: dict[str, OrderedDict[Hashable, Any]] = defaultdict(OrderedDict)

    def recall(self, topic: str, key: Hashable, make: Callable[[], Value]) -> Value:
        values = self._topics[topic]
        if key not in values:
            values[key] = make()
            if len(values) > _MOST_OF_A_TOPIC:
                values.popitem(last=False)
        values.move_to_end(key)
        value: Value = values[key]
        return value


_memory: ContextVar[_Memory | None] = ContextVar("memory", default=None)


@contextmanager
def sharing() -> Iterator[None]:
    token = _memory.set(_Memory())
    try:
        yield
    finally:
        _memory.reset(token)


def is_sharing() -> bool:
    return _memory.get() is not None


def shared(topic: str, key: Callable[[], Hashable], make: Callable[[], Value]) -> Value:
    """What `make` gives, or gave for an equal key. The key must hold all that the value depends on."""
    memory = _memory.get()
    return make() if memory is None else memory.recall(topic, key(), make)


def key_of(*arrays: NDArray[Any]) -> Hashable:
    """Equal for arrays of equal type and values."""
    return tuple(
        (array.dtype, array.shape, tuple(array.flat) if array.dtype.kind in "OT" else array.tobytes())
        for array in arrays
    )
