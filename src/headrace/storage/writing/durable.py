"""Writing so that a crash leaves the old file or the whole new one."""

import ctypes
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from headrace.errors import StorageError

TEMPORARY_SUFFIX = ".headrace-tmp"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_WAITING_THREADS = 16
_CANNOT_FLUSH = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_PERMISSION_ADVICE = "Mend the permissions, or choose another --out."
_NETWORK_ADVICE = "The file system did not answer. When it is back, run the same command again."
_ADVICE = {
    errno.ENOSPC: "Free some space, then run the same command again.",
    errno.EDQUOT: "Remove files to get under your quota of bytes and of files, then run the same command again.",
    errno.EACCES: _PERMISSION_ADVICE,
    errno.EPERM: _PERMISSION_ADVICE,
    errno.EROFS: "Choose an --out on a file system that is mounted for writing.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or choose an --out on another file system.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n), then run the same command again.",
    errno.ENAMETOOLONG: "Choose a shorter --out.",
    errno.ENOENT: "A folder on that path is missing, or was removed meanwhile. Check the path.",
    errno.ENOTDIR: "A part of that path is a file. Choose another --out.",
    errno.EEXIST: "A file is in the way. Choose another --out.",
    errno.EISDIR: "A folder is in the way. Choose another --out.",
    errno.ELOOP: "The links on that path form a loop. Mend them, or choose another --out.",
    errno.EBUSY: "It may be a mount point. Choose an --out inside it.",
    errno.EIO: "The disk or its server failed. Run the same command again, or choose an --out elsewhere.",
    errno.ESTALE: _NETWORK_ADVICE,
    errno.ETIMEDOUT: _NETWORK_ADVICE,
    errno.ENOTCONN: _NETWORK_ADVICE,
}
_OTHER_ADVICE = "Choose an --out on another file system, such as a local disk."


def flush(descriptor: int) -> None:
    """Flush an open file or folder, unless its file system has no such operation, as some cluster mounts lack."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise


def sync(path: Path) -> None:
    """Flush a file, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)


def sync_folders(root: Path) -> None:
    """Flush the names in a folder and in all below it, but no file."""
    _at_once(sync, (Path(folder) for folder, _, _ in os.walk(root)))


def _at_once(action: Callable[[Path], None], folders: Iterable[Path]) -> None:
    """Flushing or removing a folder is mostly a wait for the disk, and an array has a folder for each row of chunks."""
    with ThreadPoolExecutor(_WAITING_THREADS, "headrace folders") as threads:
        list(threads.map(action, folders))


def sync_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        sync(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write at `path` as something that the user can mend."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        advice = _ADVICE.get(error.errno or 0, _OTHER_ADVICE)
        raise StorageError(f"Cannot write {path}: {cause}. {advice}") from error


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


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file a second name; or copy it with its time, where the file system has no hard links."""
    try:
        os.link(source, target)
    except OSError:
        sync(Path(shutil.copy2(source, target)))


def put_in_place(new: Path, path: Path) -> None:
    """Rename a file or a folder over another. An old folder is left beside `new`, or under its name.

    Where the system cannot swap two names, as on NFS and macOS, a folder is absent between two renames.
    """
    if path.exists() and (path.is_dir() or new.is_dir()):
        swap = getattr(ctypes.CDLL(None), "renameat2", None)
        if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE) == 0:
            return
        path.rename(new.with_name(f"{new.name} (old)"))
    new.replace(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        for folder, names, _ in os.walk(path):
            if len(names) > _WAITING_THREADS:
                # What cannot be removed here is left to the last call, which reports it.
                _at_once(partial(shutil.rmtree, ignore_errors=True), (Path(folder, name) for name in names))
                names.clear()
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
