"""Writing so that a crash leaves the old file or the whole new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.errors import StorageError

TEMPORARY_SUFFIX = ".headrace-tmp"


def sync(path: Path) -> None:
    """Flush a file, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        sync(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write at `path` as something that the user can mend."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}. "
            "Free some space or mend the permissions, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path, *, sync_folder: bool = True) -> Iterator[Path]:
    """Yield a temporary file's path; on success the file is flushed and takes the place of `path`."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    with writing(path):
        try:
            yield temporary
            sync(temporary)
            temporary.replace(path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        if sync_folder:
            sync(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, "utf-8")
