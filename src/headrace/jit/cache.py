"""Machine code on the disk, named for all that it depends on."""

import contextlib
import functools
import hashlib
import marshal
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from headrace.code_cache import CodeCache, checked, with_checksum
from headrace.jit.calling import MachineCode, Signature, llvm, processor

_IMPORT = re.compile(r"^from (headrace[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_TURN_SECONDS = 120


def loops() -> CodeCache:
    caches = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.path.expanduser(caches), "headrace", "compiled")  # noqa: PTH111 (There may be no home.)
    return CodeCache(folder, "NUMBA_CACHE_DIR")


def name_of(function: Callable[..., Any], signature: Signature) -> str:
    settings = llvm().llvm_version_info, processor(), os.environ.get("NUMBA_BOUNDSCHECK")
    key = function.__qualname__, signature, _sources_digest(function.__module__), settings
    return f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


def find(function: Callable[..., Any], signature: Signature) -> MachineCode | None:
    return _loaded(loops().find(name_of(function, signature)))


def keep(function: Callable[..., Any], signature: Signature, code: MachineCode) -> None:
    loops().keep(name_of(function, signature), marshal.dumps(tuple(code)))


@contextlib.contextmanager
def turn_to_compile(function: Callable[..., Any], signature: Signature) -> Iterator[None]:
    """Of workers that start together, one compiles, and the others then find its code."""
    import filelock

    folder = loops().writable_folder()
    with contextlib.ExitStack() as held:
        if folder:
            lock = filelock.FileLock(folder / f"{name_of(function, signature)}.lock", _TURN_SECONDS)
            with contextlib.suppress(OSError, NotImplementedError):  # Without a lock, each compiles.
                held.enter_context(lock)
        yield


def to_bytes(code: MachineCode) -> bytes:
    return with_checksum(marshal.dumps(tuple(code)))


def from_bytes(sent: bytes) -> MachineCode | None:
    """None if they are cut short or damaged."""
    return _loaded(checked(sent))


def _loaded(marshalled: bytes | None) -> MachineCode | None:
    return MachineCode(*marshal.loads(marshalled)) if marshalled else None


@functools.cache
def _sources_digest(module: str) -> str:
    """Of a module and of those that it imports from. Those that hold compiled code are followed further."""
    texts: dict[str, str] = {}
    waiting = [module, "headrace.jit.calling"]
    while waiting:
        name = waiting.pop()
        file = getattr(sys.modules.get(name), "__file__", None)
        if name in texts or not file:
            continue
        texts[name] = Path(file).read_text("utf-8")
        if name == module or "from headrace.jit import" in texts[name]:
            for origin, names in _IMPORT.findall(texts[name]):
                waiting += [origin, *(f"{origin}.{each}" for each in re.findall(r"\w+", names))]
    texts.pop("headrace", None)
    texts["compiler"] = Path(__file__).with_name("compiling.py").read_text("utf-8")
    return hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()
