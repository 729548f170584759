"""Keeping what is slow to work out, as arrays and facts in a folder."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.sharing import is_sharing, shared

_VERSION = 1
"""Raised whenever the same files would give other contents, so that nothing that was kept is used."""
_QUICK_WHEN_SHARING = ("bonds", "mending")
"""These are slow only for what rests on the atoms. Where stores share that, the rest costs less than keeping it."""
_FILE, _FACTS = "kept.npz", "facts"

Keep = Callable[[str, Any, Callable[[Path], None]], Path]
"""`storage.kept.kept_folder`, or something that keeps its folders for less long."""
Arrays = Mapping[str, NDArray[Any]]
Facts = Mapping[str, Any]
"""As JSON."""


class Kept(NamedTuple):
    arrays: Arrays
    facts: Facts
    folder: Path


def kept(keep: Keep, topic: str, key: Any, make: Callable[[Path], tuple[Arrays, Facts]]) -> Kept:
    """What `make` gave for this key, in this or an earlier command. It may put more files in its folder."""

    if topic in _QUICK_WHEN_SHARING and is_sharing():
        arrays, facts = make(Path())
        return Kept(arrays, facts, Path())
    return shared(topic, lambda: (keep, json.dumps(key)), lambda: _load_or_make(keep, topic, key, make))


def _load_or_make(keep: Keep, topic: str, key: Any, make: Callable[[Path], tuple[Arrays, Facts]]) -> Kept:
    arrays: dict[str, Any] = {}

    def fill(folder: Path) -> None:
        made, facts = make(folder)
        arrays.update({name: np.asarray(values) for name, values in made.items()})
        arrays[_FACTS] = np.array(json.dumps(facts))
        np.savez(folder / _FILE, **arrays)

    folder = keep(topic, [_VERSION, key], fill)
    try:
        if not arrays:
            with (folder / _FILE).open("rb") as file, np.load(file) as saved:
                arrays = dict(saved)
        facts = json.loads(arrays.pop(_FACTS).item())
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"What headrace kept in {folder} is damaged. Remove that folder.") from error
    return Kept(arrays, facts, folder)


def digest_of(arrays: Iterable[NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode() + array.tobytes())
    return digest.hexdigest()
