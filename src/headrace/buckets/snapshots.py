"""The files of a working copy at one moment, from which a run could resume. Parts may be committed meanwhile."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from headrace.buckets.index import File
from headrace.engine.resume.folder import FOLDER, MARKER_SUFFIX
from headrace.storage.writing.durable import TEMPORARY_SUFFIX

_PASSING = {"temporary", "discarded", "sweep", "lock", "lock.held"}
"""What a working folder holds that no later attempt needs."""

_Stamp = tuple[int, int]


class ChangedError(Exception):
    """A file changed or went while the snapshot was taken or sent, so the snapshot is of no one moment."""


def take_snapshot(root: Path, folder: Path, known: Mapping[str, File]) -> dict[str, File]:
    """The files in `folder`, by their paths from `root`. Those in `known` are read again only if they changed.

    `folder` may be a single file.

    A marker vouches for files that were written before it. So the markers are listed first, and must still stand
    when all else has been listed.
    """
    markers = {name: stamp for name, stamp in _stamps(root, folder) if name.endswith(MARKER_SUFFIX)}
    stamps = {name: stamp for name, stamp in _stamps(root, folder) if not name.endswith(MARKER_SUFFIX)}
    files = {}
    for name, stamp in stamps.items():
        files[name] = known[name] if name in known and known[name][1:] == stamp else _read(root / name, stamp)
    for name, stamp in markers.items():
        with opened(root / name, stamp):
            files[name] = (
                known[name] if name in known and known[name][1:] == stamp else _read(root / name, stamp)
            )
    return files


@contextmanager
def opened(path: Path, stamp: _Stamp) -> Iterator[BufferedReader]:
    """Files are replaced and never edited, so what is open stays as it is."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise ChangedError(path) from None
    with file:
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != stamp:
            raise ChangedError(path)
        yield file


def _read(path: Path, stamp: _Stamp) -> File:
    with opened(path, stamp) as file:
        return File(hashlib.file_digest(file, "sha256").hexdigest(), *stamp)


def _stamps(root: Path, folder: Path) -> Iterator[tuple[str, _Stamp]]:
    walk = [(str(folder.parent), [], [folder.name])] if folder.is_file() else os.walk(folder)
    for parent, folders, names in walk:
        if Path(parent).name == FOLDER:
            folders[:] = set(folders) - _PASSING
            names[:] = set(names) - _PASSING
        prefix = "" if Path(parent) == root else f"{Path(parent).relative_to(root)}/"
        for name in names:
            if not name.endswith(TEMPORARY_SUFFIX):
                try:
                    status = os.stat(f"{parent}/{name}")  # noqa: PTH116
                except FileNotFoundError:
                    raise ChangedError(name) from None
                yield prefix + name, (status.st_size, status.st_mtime_ns)
