"""Compiling in a child process, while this one works on. The child never outlives it."""

import atexit
import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from headrace.jit import cache
from headrace.jit.calling import MachineCode, Signature

_started: list["Compilation"] = []


class Compilation:
    """`function` must be that of an entry at the top of its module."""

    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        self.code: MachineCode | None = None
        """Set once the child has succeeded."""
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        self._child = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # If it fails, a call compiles in this process and shows why.
        )
        request = pickle.dumps((function.__module__, function.__name__, signature))
        self._thread = threading.Thread(
            target=self._ask, args=(request,), name="headrace compiler", daemon=True
        )
        self._thread.start()
        _started.append(self)
        atexit.register(self._end)

    def wait(self) -> MachineCode | None:
        self._thread.join()
        return self.code

    def _ask(self, request: bytes) -> None:
        with contextlib.suppress(OSError), self._child as child:
            assert child.stdin is not None
            assert child.stdout is not None
            child.stdin.write(request)
            child.stdin.flush()
            self.code = cache.from_bytes(child.stdout.read())

    def _end(self) -> None:
        self._child.kill()
        self._thread.join()


def wait_for_compilers() -> None:
    """For those who time things: slower routes serve until the compilers are done."""
    for compilation in _started.copy():
        compilation.wait()


def serve() -> None:
    """The child. Its input closes however the parent ends."""
    module, name, signature = pickle.load(sys.stdin.buffer)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    function = getattr(importlib.import_module(module), name).in_python
    with cache.turn_to_compile(function, signature):
        code = cache.find(function, signature)
        if code is None:
            from headrace.jit.compiling import compile_and_keep

            code = compile_and_keep(function, signature)
    sys.stdout.buffer.write(b"" if code.needs_numba else cache.to_bytes(code))
    sys.stdout.flush()
    os._exit(0)
