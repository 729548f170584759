"""A sweep's trials, and the exhibits made of them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import InputError
from headrace.report.blocks import (
    Bar,
    Column,
    Panel,
    Table,
    as_text,
    counted,
    known,
    settings_in_words,
    tabulate,
)
from headrace.report.folder import Folder, Json
from headrace.report.headline import job_title, machine_name
from headrace.settings import TUNED
from headrace.units import format_bytes, format_rate, format_seconds

TRIALS = "trials.parquet"

_SEARCH_PHASES = ("search", "repeat", "confirm", "default")
_PARAM = "param."
VARY_CAPTION = (
    "Speed and error are against the first value, on the same sample. None of these is chosen or saved: "
    "give the one that you accept with `-p`."
)
_OUTCOMES = {
    "dropped": "stopped early",
    "out_of_memory": "out of memory",
    "over_budget": "over the memory budget",
    "mismatch": "different results",
}


class Point(NamedTuple):
    """One combination of the tuned settings and the parameters."""

    batch_bytes: int
    prefetch: int
    readers: int
    workers: int
    decode: str
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, trial: Json) -> "Point":
        params = tuple((name.removeprefix(_PARAM), trial[name]) for name in trial if name.startswith(_PARAM))
        return cls._make([*(trial[name] for name in cls._fields[:-1]), params])

    @property
    def words(self) -> str:
        return settings_in_words(
            self._asdict() | {"batch_size": f"{self.batch_bytes}B", "params": dict(self.params)}
        )


@dataclass(frozen=True)
class Repeats:
    """The trials of one point that have a rate."""

    point: Point
    trials: list[Json]

    @property
    def rates(self) -> list[float]:
        return [trial["bytes_per_second"] for trial in self.trials]

    @property
    def median(self) -> float:
        return statistics.median(self.rates)


def read_trials(folder: Folder) -> list[Json]:
    path = folder.path / TRIALS
    if not folder.sweep or not path.exists():
        return []
    try:
        with path.open("rb") as file:
            return list(pq.ParquetFile(file).read(use_threads=False).to_pylist())
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} ({error}). Remove it, or tune again.") from error


def ranked(trials: list[Json]) -> list[Repeats]:
    """The points that the search timed, fastest first."""
    grouped = defaultdict(list)
    for trial in trials:
        timed = trial["status"] in ("ok", "dropped") and trial["bytes_per_second"]
        if timed and trial["phase"] in _SEARCH_PHASES:
            grouped[Point.of(trial)].append(trial)
    return sorted((Repeats(*item) for item in grouped.items()), key=lambda own: -own.median)


def _setting_columns(point: Callable[[Any], Point], trials: list[Json]) -> list[Column]:
    def param(key: str) -> Column:
        return f"-p {key}", lambda item: f"{as_text(dict(point(item).params)[key]):.60}"

    return [
        ("Batch", lambda item: format_bytes(point(item).batch_bytes)),
        ("Prefetch", lambda item: str(point(item).prefetch)),
        ("Readers", lambda item: str(point(item).readers)),
        ("Workers", lambda item: str(point(item).workers)),
        ("Decode", lambda item: point(item).decode),
        *(param(key) for trial in trials[:1] for key, _ in Point.of(trial).params),
    ]


def best_table(trials: list[Json], count: int) -> Table:
    columns: list[Column] = [
        *_setting_columns(lambda own: own.point, trials),
        ("Throughput", lambda own: format_rate(own.median)),
        ("Trials", lambda own: str(len(own.trials))),
    ]
    return tabulate(ranked(trials)[:count], columns, ["Decode"])


def trials_panel(trials: list[Json]) -> Panel:
    columns: list[Column] = [
        ("Trial", lambda trial: str(trial["trial"])),
        ("Phase", lambda trial: trial["phase"]),
        *_setting_columns(Point.of, trials),
        ("Throughput", lambda trial: known(format_rate, trial["bytes_per_second"])),
        ("Host memory", lambda trial: known(format_bytes, trial["peak_host_bytes"] or None)),
        ("GPU memory", lambda trial: known(format_bytes, trial["peak_device_bytes"] or None)),
        ("Limit", lambda trial: known(str, trial["bottleneck"])),
        ("Outcome", lambda trial: _OUTCOMES.get(trial["status"], trial["status"])),
        ("Why", lambda trial: "; ".join(filter(None, (trial["reason"], trial["detail"])))),
    ]
    table = tabulate(trials, columns, ["Phase", "Decode", "Limit", "Outcome", "Why"])
    caption = f"Memory is the measured peak. `{TRIALS}` also has each trial's stage times."
    return Panel(f"{counted(len(trials), 'trial')}, in the order run", caption, table=table, wide=True)


def sweep_note(folder: Folder) -> str:
    """What the sweep did, in a few sentences."""
    sweep, sentences = folder.sweep, []
    if sweep is not folder.latest and not folder.tuned:
        sentences.append(
            f"This earlier sweep ({sweep['status']}) was of {job_title(sweep)}; {machine_name(sweep)}."
        )
    spent, budget = (format_seconds(sweep[key]) for key in ("seconds", "budget_seconds"))
    sentences.append(f"{counted(sweep['trials_total'], 'trial')} took {spent} of the {budget} allowed.")
    if sweep.get("ended_early"):
        sentences.append("It ended early, since no step away from the defaults gained 5%.")
    if sweep.get("best"):
        sentences.append(f"The choice: {settings_in_words(sweep['best'])}.")
    if ties := sweep.get("ties"):
        sentences.append(f"It tied with {counted(len(ties), 'other')}, and needs the least memory.")
    if largest_bytes := sweep.get("largest_batch_bytes"):
        sentences.append(f"The largest batch that fitted in memory was {format_bytes(largest_bytes)}.")
    if untimed := sweep.get("untimed"):
        sentences.append(f"The budget left {counted(untimed, 'listed combination')} untimed.")
    return " ".join(sentences)


def sweep_panels(folder: Folder, trials: list[Json]) -> Iterator[Panel]:
    if folder.sweep.get("vary"):
        yield Panel("Values that change the answer", VARY_CAPTION, table=vary_table(folder.sweep), wide=True)
    if folder.sweep.get("best"):
        yield _gains(folder.sweep)
    if points := ranked(trials):
        yield from _tunables(points, folder.sweep)
        yield _throughput(points, _chosen(folder.sweep, trials))
        yield _memory(points, trials)
        yield _heat_map(points)
    for kind, meaning in (("strong", "The same input, shared out"), ("weak", "More input for more workers")):
        if steps := (folder.sweep.get("scaling") or {}).get(kind):
            caption = f"{meaning}. Efficiency is the speed-up divided by the number of workers."
            yield Panel(f"{kind.capitalize()} scaling", caption, {"kind": "scaling", "steps": steps})


def _chosen(sweep: Json, trials: list[Json]) -> Point | None:
    best = sweep.get("best") or {}
    wanted = {name: best.get(name) for name in TUNED} | {
        _PARAM + k: v for k, v in best.get("params", {}).items()
    }
    own = (trial for trial in trials if all(_is_same(trial[name], value) for name, value in wanted.items()))
    return next(map(Point.of, own), None)


def _is_same(stored: Any, value: Any) -> bool:
    """A column of several types holds text."""
    return bool(stored == value or stored == str(value))


def vary_table(sweep: Json) -> Table:
    def error(entry: Json) -> str:
        return known("{:.3g}".format, entry["max_error"]) if entry["finite"] else "unbounded"

    def note(entry: Json) -> str:
        return entry["detail"] if entry["finite"] else "some values became NaN or infinite, or text changed"

    def param(key: str) -> Column:
        return f"-p {key}", lambda entry: f"{as_text(entry['params'][key]):.200}"

    columns: list[Column] = [
        *map(param, sweep["vary"][0]["params"]),
        ("Speed", lambda entry: known("{:.3g}×".format, entry["speedup"])),
        ("Largest error", error),
        ("Throughput", lambda entry: known(format_rate, entry["bytes_per_second"])),
        ("Note", note),
    ]
    return tabulate(sweep["vary"], columns, ["Note"])


def _tunables(points: list[Repeats], sweep: Json) -> Iterator[Panel]:
    for key, chosen in (sweep.get("best") or {}).get("params", {}).items():
        values = _fastest(points, lambda point, key=key: dict(point.params)[key])  # type: ignore[misc]
        labelled = [(dict(own.point.params)[key], own.median) for own in values]
        bars = [
            Bar(f"{as_text(value):.60}", rate, format_rate(rate), marked=_is_same(value, chosen))
            for value, rate in labelled
        ]
        yield Panel(
            f"Throughput by {key}", "The best that each value reached, of those that were tried.", bars=bars
        )


def _fastest(points: Iterable[Repeats], key: Callable[[Point], Any]) -> list[Repeats]:
    """Of ranked points, the first for each key, in the order of the keys."""
    first: dict[Any, Repeats] = {}
    for own in points:
        first.setdefault(key(own.point), own)
    return [first[each] for each in sorted(first)]


def _mark(own: Repeats) -> Json:
    rates = {"rate": own.median, "low": min(own.rates), "high": max(own.rates)}
    return (
        own.point._replace(params=())._asdict()
        | rates
        | {"trials": len(own.trials), "words": own.point.words}
    )


def _throughput(points: list[Repeats], chosen: Point | None) -> Panel:
    chart = {
        "kind": "throughput",
        "all": [_mark(own) for own in points],
        "best": [_mark(own) for own in _fastest(points, lambda point: (point.decode, point.batch_bytes))],
        "chosen": [_mark(own) for own in points if own.point == chosen],
    }
    caption = "Lines join the best settings for each batch size; whiskers span their repeats. Pale dots are the rest."
    return Panel("Throughput by batch size", caption, chart)


def _memory(points: list[Repeats], trials: list[Json]) -> Panel:
    def mark(trial: Json) -> Json:
        sizes = {side: trial[f"planned_{side}_bytes"] for side in ("host", "device")}
        return sizes | {"batch_bytes": trial["batch_bytes"], "words": Point.of(trial).words}

    chart = {
        "kind": "memory",
        "all": [mark(own.trials[0]) for own in points],
        "best": [mark(own.trials[0]) for own in _fastest(points, lambda point: point.batch_bytes)],
        "too_large": [mark(trial) for trial in trials if trial["status"] in ("out_of_memory", "over_budget")],
    }
    return Panel("Memory by batch size", "What the fastest settings for each batch size set aside.", chart)


def _heat_map(points: list[Repeats]) -> Panel:
    cells = [_mark(own) for own in _fastest(points, lambda point: (point.prefetch, point.readers))]
    caption = "Prefetch is how many batches load ahead; readers are the loading threads. Empty cells were not tried."
    return Panel("Best throughput by prefetch and readers", caption, {"kind": "heat", "cells": cells})


def _gains(sweep: Json) -> Panel:
    chosen = {"settings": sweep["best"], "bytes_per_second": sweep["bytes_per_second"]}
    sides = {"Serial": sweep.get("baseline"), "Defaults": sweep.get("default"), "Tuned": chosen}
    timed = {label: side for label, side in sides.items() if side}
    bars = [
        Bar(label, side["bytes_per_second"], format_rate(side["bytes_per_second"]), marked=side is chosen)
        for label, side in timed.items()
    ]
    facts = {label: settings_in_words(side["settings"]) for label, side in timed.items()}
    caption = "Serial loads and computes in turn, as a plain loop would."
    if sweep.get("default") and not sweep["beats_default"]:
        caption += " The tuned settings are not shown to be faster than the defaults."
    return Panel("What tuning gains", caption, bars=bars, facts=facts)
