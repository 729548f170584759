"""What Prefect's log says of a run: the library's warnings, the device and the rate."""

import contextvars
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging import get_run_logger
from prefect.logging.handlers import APILogHandler

from headrace.units import format_rate
from headrace.urls import redact

_MOST_CHANGES = 5

_library_log = logging.getLogger("headrace")
_server_log = APILogHandler()


class _Forwarder(logging.Handler):
    """Sends each of the library's warnings once to the server, as a line of the flow or task that made this."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._context = contextvars.copy_context()
        self._sent: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # The pipeline's threads have no context. One that has speaks for its own flow or task.
        if _forwarder.get(self) is self:
            self.send(record.getMessage(), record.levelno)

    def send(self, message: str, level: int) -> None:
        if message not in self._sent:
            self._sent.add(message)
            record = logging.LogRecord("headrace", level, "", 0, redact(message), None, None)
            self._context.copy().run(_server_log.emit, record)


_forwarder: contextvars.ContextVar[_Forwarder] = contextvars.ContextVar("forwarder")


@contextmanager
def forwarding_warnings() -> Iterator[None]:
    """During the block, the library's warnings also reach the log of the current task or flow."""
    if not (TaskRunContext.get() or FlowRunContext.get()):
        yield
        return
    forwarder = _Forwarder()
    token = _forwarder.set(forwarder)
    _library_log.addHandler(forwarder)
    try:
        yield
    finally:
        _library_log.removeHandler(forwarder)
        _forwarder.reset(token)


def log_earlier_warnings(warnings: Iterable[str]) -> None:
    """A job may have been planned before its flow began. The console has shown those warnings already."""
    forwarder = _forwarder.get(None)
    if forwarder:
        for warning in warnings:
            forwarder.send(warning, logging.WARNING)


def log_plan(card: Mapping[str, Any]) -> None:
    log_earlier_warnings(card["warnings"])
    hardware, settings = card["hardware"], card["settings"]
    _say(
        f"Device: {', '.join(hardware['devices'])} ({hardware['device']}): {card['device_reason']}. "
        f"Workers: {settings['workers']}. "
        f"Parts: {card['parts_total']:,}, of which {card['parts_resumed']:,} are already done."
    )
    update = card.get("update")
    if update and card["status"] != "complete":
        changes = "; ".join(update["changes"][:_MOST_CHANGES])
        _say(f"The update computes {update['recomputed_share']:.1%} of the job. What changed: {changes}.")


def log_outcome(card: Mapping[str, Any]) -> None:
    """The verdict gives the rate and what limited it. A run with nothing to do keeps the earlier run's."""
    _say("Every part was already done." if card["parts_resumed"] == card["parts_total"] else card["verdict"])


def log_sweep(card: Mapping[str, Any]) -> None:
    log_earlier_warnings(card["warnings"])
    best = ", ".join(f"{name}={value}" for name, value in card["best"].items())
    _say(
        f"Device: {card['hardware']['device']}. Fastest: {best}, at {format_rate(card['bytes_per_second'])}."
    )


def _say(message: str) -> None:
    if TaskRunContext.get():
        get_run_logger().info("%s", redact(message))
