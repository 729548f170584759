"""Two output folders side by side: their jobs, settings, times, machines and results."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from headrace.history.differences import compare_results
from headrace.report.blocks import STAGE_NAMES, UNKNOWN, as_text, factor
from headrace.report.folder import Folder, Json
from headrace.report.headline import machine_name
from headrace.units import format_bytes, format_rate, format_seconds

_LONGEST_CELL = 100
_TIMES: dict[str, Callable[[float], str]] = {
    "seconds": format_seconds,
    "startup_seconds": format_seconds,
    "command_seconds": format_seconds,
    "input_bytes": format_bytes,
    "bytes_per_second": format_rate,
    "speedup": factor,
}
_LABELS = {
    "seconds": "time",
    "startup_seconds": "start-up",
    "command_seconds": "predicted command",
    "input_bytes": "input",
    "bytes_per_second": "rate",
    "speedup": "over the defaults",
}


def compare(first: str | Path, second: str | Path) -> Json:
    """Under each heading but `results`, every name has a pair of values. A folder with a run counts as that run."""
    folders = Folder.open(first), Folder.open(second)
    cards = [folder.run or folder.sweep for folder in folders]
    sides = [
        {"job": _job(card), "settings": _settings(card), "times": _times(card), "machine": _machine(card)}
        for card in cards
    ]
    pairs = {
        heading: {name: [side[heading].get(name) for side in sides] for name in facts | sides[1][heading]}
        for heading, facts in sides[0].items()
    }
    places = [str(folder.url or folder.path) for folder in folders]
    return {"folders": places, **pairs, "results": compare_results(*folders)}


def _job(card: Json) -> Json:
    source = card.get("source") or {}
    facts = {
        "kind": "sweep" if "trials_total" in card else "run",
        "status": card["status"],
        "written": card["written"],
        "workloads": ",".join(workload["name"] for workload in card["workloads"]),
        "input": card["store"],
        "files": len(source.get("files", ())) or None,
    }
    facts |= {f"source.{name}": value for name, value in source.get("options", {}).items()}
    for workload in card["workloads"]:
        facts |= {f"{workload['name']}.{name}": value for name, value in workload["params"].items()}
    return facts


def _settings(card: Json) -> Json:
    settings = card.get("settings") or card.get("best") or {}
    return {name: value for name, value in settings.items() if name != "params" and value is not False}


def _times(card: Json) -> Json:
    stages = card.get("limiting_seconds") or {}
    times = {name: card.get(name) for name in (*_TIMES, "bottleneck")}
    return times | {f"{stage}_seconds": seconds for stage, seconds in stages.items()}


def _machine(card: Json) -> Json:
    return {"machine": machine_name(card), **card["versions"]}


def comparison_rows(comparison: Json) -> Iterator[list[str]]:
    """Rows of four cells. The last marks a difference, or gives the second's time as a multiple of the first's."""
    yield ["", *map(_shortened, comparison["folders"]), ""]
    for heading in ("job", "settings", "times", "machine"):
        yield from ([""] * 4, [heading.capitalize(), "", "", ""])
        for name, (first, second) in comparison[heading].items():
            if first is None and second is None:
                continue
            if heading == "times" and name != "bottleneck":
                if first or second:
                    yield _time_row(name, first, second)
            else:
                cells = (
                    _cell(name, value) if heading == "settings" else _cell("", value)
                    for value in (first, second)
                )
                yield [f"  {name}", *cells, "differs" if first != second and name != "written" else ""]


def _time_row(name: str, first: float | None, second: float | None) -> list[str]:
    form, stage = _TIMES.get(name, format_seconds), name.removesuffix("_seconds")
    label = _LABELS.get(name) or f"  {STAGE_NAMES[stage][0].lower()}{STAGE_NAMES[stage][1:]}"
    cells = (UNKNOWN if value is None else form(value) for value in (first, second))
    return [f"  {label}", *cells, f"{second / first:.2f}×" if first and second else ""]


def _cell(setting: str, value: Any) -> str:
    if value is None:
        return UNKNOWN
    return format_bytes(value) if setting.endswith(("_memory", "part_size")) else _shortened(as_text(value))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"…{text[1 - _LONGEST_CELL :]}"
