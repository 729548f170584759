"""Telling what headrace wrote in an output folder from what a user put there under the same name."""

import math
from pathlib import Path

import pyarrow
import pyarrow.parquet

from headrace.storage.writing.ownership import foreign_paths

_SIGNATURES = {
    "run.json": b'"format"',
    "trace.json": b'{"displayTimeUnit":"ms","otherData":{"unix_seconds"',
    "report.html": "· headrace</title>".encode(),
}
_HEAD_BYTES = 4096


def users_files(path: Path, written_seconds: float = math.inf) -> list[Path]:
    """What would be lost of the user's if the result, card or page at `path` were removed.

    `written_seconds` is the Unix time at which headrace had written the last chunk.
    """
    if path.is_symlink():
        return [path]
    if not path.exists():
        return []
    if path.suffix == ".zarr":
        return foreign_paths(path, written_seconds)
    if path.suffix == ".parquet":
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        return [file for file in files if not _is_result_table(file)]
    if path.name not in _SIGNATURES:
        return []  # Only the manifest can tell whose a result of another kind is.
    return [] if _is_page(path) else [path]


def _is_result_table(path: Path) -> bool:
    try:
        return b"headrace" in (pyarrow.parquet.read_schema(path).metadata or {})
    except (OSError, pyarrow.ArrowException):
        return False


def _is_page(path: Path) -> bool:
    """Pages are not flushed, so a power cut may leave one empty or cut short."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    return _SIGNATURES[path.name] in head or b'{\n "format"'.startswith(head.rstrip(b"\0"))
