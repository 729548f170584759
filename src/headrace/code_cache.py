"""Compiled code on the disk, for the host's loops and the GPU's kernels. Each file begins with its checksum."""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class CodeCache:
    folder: Path
    variable: str
    """The environment variable that chooses the folder."""

    def find(self, name: str) -> bytes | None:
        """A read-only folder, as in a container's image, still serves what it holds."""
        code = _read(self.folder / name)
        if code is None and (folder := self.writable_folder()):
            return _read(folder / name)
        return code

    def keep(self, name: str, code: bytes) -> None:
        folder = self.writable_folder()
        if folder is None:
            return
        temporary = folder / f"headrace-{uuid.uuid4().hex}.tmp"
        try:
            temporary.write_bytes(with_checksum(code))
            temporary.replace(folder / name)
        except OSError:
            _warn_once(self)
            with contextlib.suppress(OSError):
                temporary.unlink()

    def writable_folder(self) -> Path | None:
        """The folder; or, where a home is read-only or full, the user's own among the temporary files."""
        with contextlib.suppress(OSError):
            return _probed(self.folder)
        with contextlib.suppress(OSError):
            return _probed(_private_temporary_folder())
        _warn_once(self)
        return None


def with_checksum(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code


def checked(saved: bytes) -> bytes | None:
    """What `with_checksum` was given, or None if it is cut short or damaged."""
    code = saved[_CHECKSUM_BYTES:]
    return code if saved[:_CHECKSUM_BYTES] == hashlib.sha256(code).digest() else None


def _read(path: Path) -> bytes | None:
    try:
        return checked(path.read_bytes())
    except OSError:
        return None


def _probed(folder: Path) -> Path:
    """Only a write shows a full disk or quota."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"0")
    return folder


def _private_temporary_folder() -> Path:
    """Whoever can write there can run code as this user."""
    folder = Path(tempfile.gettempdir(), f"headrace-compiled-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder


@functools.cache
def _warn_once(cache: CodeCache) -> None:
    logging.getLogger("headrace").warning(
        "Compiled code cannot be kept in %s, so every command compiles it again. Set %s to a writable folder.",
        cache.folder,
        cache.variable,
    )
