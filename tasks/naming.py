"""What a job, its input and its results are called in Prefect's records. No name holds the secret of a URL."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from headrace.job import store_names
from headrace.sources.objects import ObjectName
from headrace.urls import HIDDEN, Location, is_url

_NAME_CHARACTERS = 60
_KEY_CHARACTERS = 500
"""Prefect drops an event whose resource has a longer label."""


def run_name(workload: Any, store: Any) -> str:
    """Such as `rmsd, rg on md.xtc`, from the workload and the store as a user gives them."""
    return f"{workload_names(workload)} on {short_name(store_names(store))}"


def workload_names(workload: Any) -> str:
    """The names with commas between. A user's workload goes by its class, without the file or the module."""
    names = []
    for item in workload if isinstance(workload, list | tuple) else [workload]:
        if isinstance(item, str):
            names += [name.rpartition(":")[2].strip() for name in item.split(",") if name.strip()]
        else:
            names.append(str(getattr(item, "name", type(item).__name__)))
    return _cut(", ".join(names))


def short_name(places: Sequence[str | Path]) -> str:
    """The last step of the first path or URL, and how many follow it. A pattern keeps its folder."""
    first = places[0]
    steps = [str(first)] if isinstance(first, ObjectName) else _public(first).rstrip("/").split("/")
    name = "/".join(steps[-2:]) if set(steps[-1]) & set("*?[") else steps[-1]
    name = _cut(_printable(name))
    return name if len(places) == 1 else f"{name} and {len(places) - 1} more"


def asset_key(place: str | Path) -> str:
    """The URL of a path, or the URL itself. Prefect forbids `%` in a key, so `~` is the escape character."""
    public = _public(place)
    url = public if is_url(public) else f"file://{public}"
    scheme, _, rest = url.rstrip("/").partition("://")
    escaped = quote(os.fsencode(rest), safe="/:*=,+").replace("~", "%7E").replace("%", "~")
    key = f"{''.join(filter(str.isalnum, scheme.lower()))}://{escaped}"
    if len(key) <= _KEY_CHARACTERS:
        return key
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return f"{key[: _KEY_CHARACTERS - len(digest) - 1]}-{digest}"


def common_folder(places: Sequence[str]) -> str:
    """The deepest folder that holds them all; the first one's, if they share none."""
    first, *others = (_public(place).split("/")[:-1] for place in places)
    shared = first
    for steps in others:
        while shared != steps[: len(shared)]:
            shared = shared[:-1]
    return "/".join(shared if any(shared[1:]) else first) or "/"


def _public(place: str | Path) -> str:
    shown = str(Location(place))
    return shown.replace(f"{HIDDEN}@", "", 1).partition("?")[0] if is_url(shown) else shown


def _printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which JSON cannot carry."""
    return os.fsencode(name).decode(errors="replace")


def _cut(name: str) -> str:
    return name if len(name) <= _NAME_CHARACTERS else f"{name[: _NAME_CHARACTERS - 1]}…"
