"""The first second of a command, which goes to imports: what can happen beside them, and what must not."""

import gc
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from headrace.system import command_start

_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def starting_job(arguments: Sequence[str]) -> Iterator[None]:
    """For the first imports of a process. If it is to run or tune, the GPU and the server start meanwhile."""
    is_a_job = bool({"run", "tune"} & set(arguments[:1])) and not {"-h", "--help"} & set(arguments)
    if not is_a_job:
        yield
        return
    command_start.set(time.perf_counter() - time.thread_time())  # So far, this thread has never been idle.
    if _takes_the_first_gpu(arguments):
        from headrace.devices.cuda import cards

        threading.Thread(target=cards.open_first_card, name="headrace GPU start").start()
    if "--direct" not in arguments:
        from headrace.flows import server

        server.preload()
    shows = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    if shows:
        print("Loading headrace", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if shows:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


def _takes_the_first_gpu(arguments: Sequence[str]) -> bool:
    """As far as the words alone show. A context takes memory on its card, so in doubt none is opened."""
    words = [word for argument in arguments for word in argument.lower().split("=", 1)]
    devices = {value for flag, value in pairwise(words) if flag == "--device"}
    has_job_file = any(word.endswith(".toml") for word in words)
    return devices <= {"auto", "cuda", "cuda:0"} and "--scheduler" not in words and not has_job_file


@contextmanager
def importing() -> Iterator[None]:
    """For a block of imports. What they make lives as long as the process, so it is never searched for garbage.

    Those searches would take a third of a small command.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
