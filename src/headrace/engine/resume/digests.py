"""Short hashes that stand for values too large to store or to show."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from headrace.formats.sharing import shared
from headrace.storage.writing.tiles import strict_json

_PREFIX = "digest "


def digest(value: Any) -> str:
    """Of a NumPy array, or of anything that JSON can hold. Stored manifests depend on how this is computed."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
        content = np.ascontiguousarray(value).tobytes() + repr(value.shape).encode()
    elif isinstance(value, np.ndarray) and value.dtype.kind == "T":  # Text is strict JSON as it is.
        content = json.dumps(value.tolist()).encode()
    else:
        content = json.dumps(strict_json(value), sort_keys=True).encode()
    return _PREFIX + hashlib.sha256(content).hexdigest()[:16]


def file_digest(path: Path) -> str:
    status = path.stat()
    return shared(
        "file digests", lambda: (path, status.st_size, status.st_mtime_ns), lambda: _file_digest(path)
    )


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return _PREFIX + hashlib.file_digest(file, "sha256").hexdigest()[:16]


def is_digest(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_PREFIX)
