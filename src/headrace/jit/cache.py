"""Machine code on the disk, named for all that it depends on."""

import contextlib
import functools
import hashlib
import marshal
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from headrace.jit.calling import MachineCode, Signature, llvm, processor

_IMPORT = re.compile(r"^from (headrace[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_TURN_SECONDS = 120
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    caches = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(caches), "headrace", "compiled")  # noqa: PTH111 (There may be no home.)


def path_of(function: Callable[..., Any], signature: Signature) -> Path:
    settings = llvm().llvm_version_info, processor(), os.environ.get("NUMBA_BOUNDSCHECK")
    key = function.__qualname__, signature, _sources_digest(function.__module__), settings
    name = f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
    return folder() / name


def find(function: Callable[..., Any], signature: Signature) -> MachineCode | None:
    try:
        return from_bytes(path_of(function, signature).read_bytes())
    except OSError:
        return None


def keep(function: Callable[..., Any], signature: Signature, code: MachineCode) -> None:
    path = path_of(function, signature)
    with contextlib.suppress(OSError):  # Without the file, the next process compiles again.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
        temporary.write_bytes(to_bytes(code))
        temporary.replace(path)


@contextlib.contextmanager
def turn_to_compile(function: Callable[..., Any], signature: Signature) -> Iterator[None]:
    """Of workers that start together, one compiles, and the others then find its code."""
    import filelock

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # Without a lock, each compiles.
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(f"{path_of(function, signature)}.lock", _TURN_SECONDS))
        yield


def to_bytes(code: MachineCode) -> bytes:
    content = marshal.dumps(tuple(code))
    return hashlib.sha256(content).digest() + content


def from_bytes(saved: bytes) -> MachineCode | None:
    """None if they are cut short or damaged."""
    checksum, content = saved[:_CHECKSUM_BYTES], saved[_CHECKSUM_BYTES:]
    return MachineCode(*marshal.loads(content)) if checksum == hashlib.sha256(content).digest() else None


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
