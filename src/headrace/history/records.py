"""A line of JSON for each run and sweep, under `HEADRACE_HOME`. No result depends on it, so its faults stop nothing."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.settings import TUNED
from headrace.storage import versions
from headrace.storage.home import home
from headrace.tuning.saved import digest
from headrace.units import MiB

Entry = dict[str, Any]

_MOST_FILE_BYTES = 2 * MiB
"""About 3,000 entries. A full file replaces the one before it, so the record has at most twice that."""
_LONGEST_PATH = 500
_FIELDS = {"kind", "status", "written", "workloads", "store", "out", "device", "job", "seconds", "settings"}


def entry_of_run(card: Mapping[str, Any], out: object) -> Entry:
    measured = ("input_bytes", "bytes_per_second", "bottleneck", "limiting_seconds")
    settings = {name: card["settings"][name] for name in TUNED}
    return _entry("run", card, out, settings) | {name: card.get(name) for name in measured}


def entry_of_sweep(card: Mapping[str, Any], out: object) -> Entry:
    measured = ("bytes_per_second", "bottleneck", "speedup")
    return _entry("sweep", card, out, card["best"]) | {name: card[name] for name in measured}


def _entry(kind: str, card: Mapping[str, Any], out: object, settings: Mapping[str, Any]) -> Entry:
    """A card has no secrets, and so neither has an entry."""
    return {
        "format": versions.HISTORY,
        "kind": kind,
        "status": card["status"],
        "written": card["written"],
        "workloads": [workload["name"] for workload in card["workloads"]],
        "store": card["store"][-_LONGEST_PATH:],
        "out": str(out),
        "device": card["hardware"]["device"],
        "job": _job_key(card),
        "seconds": card["seconds"],
        "settings": dict(settings),
    }


def _job_key(card: Mapping[str, Any]) -> str:
    """Equal for runs that should take about as long for each byte. The input may have grown between them."""
    workloads = {
        workload["name"]: {name: workload["params"].get(name) for name in workload["given"]}
        for workload in card["workloads"]
    }
    options = (card.get("source") or {}).get("options")
    return digest({"workloads": workloads, "input": [card["store"], options], "hardware": card["hardware"]})


def _files() -> tuple[Path, Path]:
    return home() / "history.older.jsonl", home() / "history.jsonl"


def remember(entry: Entry) -> None:
    with suppress(OSError, RuntimeError):  # There may be no home folder, or it may be full.
        older, latest = _files()
        latest.parent.mkdir(parents=True, exist_ok=True)
        # One write, so that processes do not mix their lines. A line that a crash cut short spoils no other.
        with latest.open("ab", buffering=0) as file:
            file.write(b"\n" + json.dumps(entry).encode())
            if os.fstat(file.fileno()).st_size > _MOST_FILE_BYTES:
                latest.replace(older)


def entries(job: str = "") -> list[Entry]:
    """Oldest first; with `job`, only that job's. Damaged lines are left out."""
    found = []
    with suppress(RuntimeError):
        for path in _files():
            with suppress(OSError):
                found += [_parsed(line) for line in path.read_bytes().splitlines() if job.encode() in line]
    return [entry for entry in found if entry]


def _parsed(line: bytes) -> Entry | None:
    with suppress(ValueError, TypeError, KeyError):
        entry = dict(json.loads(line))
        if entry["format"] == versions.HISTORY and entry.keys() >= _FIELDS:
            return entry
    return None
