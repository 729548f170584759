"""What an output folder holds: a run, a sweep, or both."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.engine.resume.folder import CARD, read_json
from headrace.engine.verdict import on_cpu
from headrace.errors import InputError
from headrace.job import bucket_output
from headrace.storage.home import working_folder
from headrace.storage.writing.durable import TEMPORARY_SUFFIX, writing
from headrace.urls import Location

Json = dict[str, Any]

TUNING = "tuning.json"
_REQUIRED = ("status", "store", "workloads", "hardware", "versions", "written")


@dataclass(frozen=True)
class Folder:
    path: Path
    run: Json
    """The content of `run.json`; empty without one."""
    sweep: Json
    """The content of `tuning.json`; empty without one."""
    url: Location | None = None
    """Where a run lies that is in a bucket. Only its card is at hand then."""

    @classmethod
    def open(cls, out: str | Path) -> "Folder":
        url = bucket_output(out)
        if url:
            from headrace.buckets.working_copy import read_card

            card = read_card(url)
            if card is None:
                raise InputError(f"{url} has no {CARD}. Give the URL that a run had as --out.")
            return cls(working_folder(url), card, {}, url)
        path = Path(out).expanduser().absolute()
        folder = cls(path, _card(path / CARD), _with_todays_keys(_card(path / TUNING)))
        if not folder.run and not folder.sweep:
            raise InputError(
                f"{path} has neither {CARD} nor {TUNING}. Give the folder that a run or a sweep had as --out."
            )
        return folder

    @property
    def latest(self) -> Json:
        """The card that the verdict speaks of."""
        return self.run if self.run.get("written", "") >= self.sweep.get("written", "") else self.sweep

    @property
    def tuned(self) -> Json:
        """The sweep, if it finished and is of the same job as the latest card."""
        same = all(self.sweep.get(key) == self.latest.get(key) for key in ("store", "source", "hardware"))
        if not same or self.sweep["status"] != "complete":
            return {}
        swept = self.sweep["best"].get("params", {})
        return self.sweep if _job(self.sweep, swept) == _job(self.latest, swept) else {}

    @property
    def measured(self) -> Json:
        """The stage times and workers of the run, or of the trial that confirmed a later sweep's choice."""
        found = self.run if self.latest is self.run else self.sweep.get("measured") or {}
        return found if found.get("input_bytes") else {}

    @property
    def on_cpu(self) -> bool:
        return on_cpu(self.latest)


def _job(card: Json, swept: Json) -> list[tuple[str, Json]]:
    """The tunables that were swept are no part of it."""
    return [
        (
            own["name"],
            {k: v for k, v in own["params"].items() if k not in swept and f"{own['name']}.{k}" not in swept},
        )
        for own in card["workloads"]
    ]


def _with_todays_keys(sweep: Json) -> Json:
    """A sweep without `default_bytes_per_second` is an older one, whose `speedup` is over the serial baseline."""
    if sweep.get("status") != "complete" or "default_bytes_per_second" in sweep:
        return sweep
    default_rate = (sweep.get("default") or {}).get("bytes_per_second")
    return sweep | {
        "default_bytes_per_second": default_rate,
        "serial_speedup": sweep.get("speedup"),
        "speedup": default_rate and sweep["bytes_per_second"] / default_rate,
    }


def _card(path: Path) -> Json:
    card = read_json(path) or {}
    if card and (absent := [key for key in _REQUIRED if key not in card]):
        raise InputError(f"{path} lacks {absent[0]!r}, so it is not as headrace wrote it. Run the job again.")
    return card


def replace_file(path: Path, pieces: Iterable[bytes]) -> Path:
    """Put a whole file in place. It is not flushed to the disk: no result depends on it."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    with writing(path):
        try:
            with temporary.open("wb") as file:
                file.writelines(pieces)
            return temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
