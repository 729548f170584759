"""What the commands print. Results go to standard output; warnings and progress go to standard error.

Nothing here reads text as markup, because paths and names are the user's.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from headrace.units import format_bytes, format_rate, format_seconds

_LOG_INTERVAL_SECONDS = 30
_FENCED = re.compile(r"^(?P<fence> *`{3,})\w*\n(?P<code>.*?)\n(?P=fence)$", re.MULTILINE | re.DOTALL)
_PREFECT_LOGS = ("prefect.flow_runs", "prefect.task_runs", "EventsWorker", "APILogWorker")
"""These repeat the command's own error, or say that records are still on their way."""

Describe = Callable[[float, float, float], str]
"""From the amount done, the total and the amount a second to a few words."""


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, default=str))


def print_markdown(text: str) -> None:
    """Laid out on a terminal; as it is in a file or a pipe."""
    if not sys.stdout.isatty():
        print(text.rstrip())
        return
    from rich.markdown import Markdown

    start = 0
    for block in _FENCED.finditer(text):
        console().print(Markdown(text[start : block.start()], hyperlinks=False))
        # The terminal wraps it; a line break inside a command would spoil pasting.
        print(f"\n{block['code']}\n")
        start = block.end()
    console().print(Markdown(text[start:], hyperlinks=False))


def print_columns(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    """Aligned, and never wrapped, so that a command in the last column can be pasted."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print((indent + "  ".join(map(str.ljust, row, widths))).rstrip())


@contextmanager
def keeping_stdout_clear(asked: bool = True) -> Iterator[None]:
    """Send whatever a workload, a library or a worker process prints to standard error instead."""
    if not asked:
        yield
        return
    sys.stdout.flush()
    real, kept = sys.stdout, os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        real.flush()
        os.dup2(kept, 1)
        os.close(kept)


class ConsoleHandler(logging.Handler):
    """Shows each warning once. Prefect leaves the root logger alone when it finds a handler with a formatter."""

    def __init__(self, verbose: bool) -> None:
        super().__init__(logging.INFO if verbose else logging.WARNING)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%X"))
        self._verbose, self._shown = verbose, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.partition(".")[0] == "headrace":
            if (message := record.getMessage()) not in self._shown:
                self._shown.add(message)
                note(f"Warning: {message}" if record.levelno >= logging.WARNING else message)
        elif self._verbose or record.name not in _PREFECT_LOGS:
            note(self.format(record))


@contextmanager
def showing_warnings(*, verbose: bool) -> Iterator[None]:
    root = logging.getLogger()
    if not verbose:  # For Dask workers and served flow runs, which share this terminal.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    earlier, root.handlers = root.handlers, [ConsoleHandler(verbose)]
    try:
        yield
    finally:
        root.handlers = earlier


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        logging.getLogger("headrace").warning("%s", message)


def in_bytes(done: float, total: float, rate: float) -> str:
    amount = f"{format_bytes(done)} of {format_bytes(total)}"
    return f"{amount}, {format_rate(rate)}{_time_left(total - done, rate)}" if rate > 0 else amount


def counting(unit: str) -> Describe:
    def describe(done: float, total: float, rate: float) -> str:
        amount = f"{done:,.0f} of {total:,.0f} {unit}"
        return f"{amount}, {rate:,.0f}/s{_time_left(total - done, rate)}" if rate > 0 else amount

    return describe


def of_the_budget(done: float, total: float, rate: float) -> str:
    return f"{done:.0f} s of at most {total:.0f} s"


def _time_left(left: float, rate: float) -> str:
    return f", {format_seconds(max(round(left / rate), 1))} left" if left > 0 else ""


def _begin(display: Progress, title: str) -> TaskID:
    """A new line of progress, in place of the last."""
    for other in display.task_ids:
        display.update(other, visible=False)
    return display.add_task(title, total=None, words="")


class Bar:
    """A progress callback. Without a terminal it writes a line now and then, for a job's log."""

    def __init__(self, display: Progress, title: str, describe: Describe) -> None:
        self._display, self._title, self._describe = display, title, describe
        self._task: TaskID | None = None
        self._first_done = self._begun = self._logged = 0.0

    def __call__(self, done: float, total: float | None) -> None:
        now = monotonic()
        if self._task is None:  # What an earlier run did counts as done, but not towards the rate.
            self._first_done, self._begun, self._logged = done, now, now
            self._task = _begin(self._display, self._title)
        rate = (done - self._first_done) / (now - self._begun) if now > self._begun else 0
        words = self._describe(done, total or done, rate)
        self._display.update(self._task, completed=done, total=total, words=words)
        if self._display.disable and now - self._logged > _LOG_INTERVAL_SECONDS:
            note(f"{self._title}: {words}")
            self._logged = now


class Bars:
    """One line of progress at a time, which vanishes at the end."""

    def __init__(self, display: Progress) -> None:
        self._display = display

    def bar(self, title: str, describe: Describe = in_bytes) -> Bar:
        return Bar(self._display, title, describe)

    def begin(self, title: str) -> None:
        """Say what is being waited for, until the next line takes its place."""
        _begin(self._display, title)

    @contextmanager
    def waiting(self, title: str) -> Iterator[None]:
        task = _begin(self._display, title)
        try:
            yield
        finally:
            self._display.remove_task(task)


@contextmanager
def progress_bars() -> Iterator[Bars]:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[words]}", markup=False),
    )
    errors = console(stderr=True)
    display = Progress(
        *columns,
        console=errors,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
        disable=not (errors.is_interactive and sys.stderr.isatty()),
    )
    if display.disable:
        yield Bars(display)
    else:
        with display:
            yield Bars(display)
