"""What a reader needs first: the verdict, the command, a few figures and the advice."""

import math
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from headrace.engine.resume.folder import ENDINGS
from headrace.engine.verdict import on_cpu
from headrace.errors import InputError
from headrace.report.blocks import STAGE_NAMES, counted, factor, percent
from headrace.report.folder import Folder, Json
from headrace.units import format_bytes, format_rate, format_seconds

_PREDICTIONS: dict[str | None, tuple[str, str]] = {
    "direct": ("Whole command", "with --direct"),
    "prefect": ("Whole command", "through Prefect"),
    "call": ("Whole call", "in a warm process"),
}


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    note: str


@dataclass(frozen=True)
class Advice:
    text: str
    gain: str
    command: str


@dataclass(frozen=True)
class Headline:
    title: str
    kind: str
    """`run` or `sweep`."""
    status: str
    context: list[str]
    verdict: str
    error: str
    command_purpose: str
    command: str
    figures: list[Figure]
    footnote: str
    advice: list[Advice]
    warnings: list[str]
    leads_with_results: bool
    """Whether there are results, so that all about speed comes after them."""


def headline(folder: Folder, price_per_hour: float | None = None) -> Headline:
    if price_per_hour is not None and not 0 <= price_per_hour < math.inf:
        raise InputError(
            f"The price per hour cannot be {price_per_hour}. Give a number from 0, such as 2.50."
        )
    card = folder.latest
    kind = "run" if card is folder.run else "sweep"
    purpose, command = _command(folder)
    return Headline(
        title=job_title(card),
        kind=kind,
        status=card["status"],
        context=[machine_name(card), f"{datetime.fromisoformat(card['written']):%Y-%m-%d %H:%M} UTC"],
        verdict=_verdict(card, kind),
        error=card.get("error") or "",
        command_purpose=purpose,
        command=command,
        figures=_figures(folder, price_per_hour) if card["status"] == "complete" else [],
        footnote=_footnote(folder),
        advice=[_advice(entry) for entry in _ranked_advice(folder)],
        warnings=_warnings(folder),
        leads_with_results=kind == "run" and card["status"] == "complete",
    )


def job_title(card: Json) -> str:
    names = ", ".join(workload["name"] for workload in card["workloads"])
    if "stores" in card:
        return f"{names} on {'each of ' * (len(card['stores']) > 1)}{counted(len(card['stores']), 'store')}"
    title = f"{names} on {card['store'].rstrip('/').rpartition('/')[2]}"
    others = len(card["source"]["names"]) - 1 if card.get("source") else 0
    return f"{title} and {others:,} more" if others else title


def machine_name(card: Json) -> str:
    hardware = card["hardware"]
    count, cores = len(hardware["devices"]), counted(hardware["cores"], "core")
    if on_cpu(card):
        return f"CPU: {hardware['device']}, {cores}"
    return f"{f'{count} × ' if count > 1 else ''}{hardware['device']}, {cores}"


def _verdict(card: Json, kind: str) -> str:
    if card.get("joined"):
        done = sum(store["status"] == "complete" for store in card["stores"])
        return f"These are the results of {done:,} of {counted(len(card['stores']), 'store')}."
    if card["status"] != "complete":
        kept = "parts" if kind == "run" else "trials"
        return (
            f"The {kind} {ENDINGS.get(card['status'], 'did not finish')}. "
            f"Finished {kept} are kept, and the same command goes on from them."
        )
    return card.get("verdict") or ""


def _command(folder: Folder) -> tuple[str, str]:
    if folder.latest["status"] != "complete":
        return "To go on", folder.latest.get("command") or ""
    if folder.tuned:
        return "To run the job with the best settings", folder.tuned["command"]
    return "The command of this run", folder.run.get("command") or ""


def _figures(folder: Folder, price_per_hour: float | None) -> list[Figure]:
    sweep, ran = folder.tuned, folder.latest is folder.run
    prediction = sweep.get("prediction") or {}
    figures = _run_figures(folder.run, prediction) if ran else _sweep_figures(sweep)
    if ran and sweep.get("speedup"):
        figures.append(replace(_speedup(sweep), label="Speed-up when tuned"))
    price = prediction.get("price_per_hour") if price_per_hour is None else price_per_hour
    if price is not None:
        cost = _money((folder.run["seconds"] if ran else _predicted_seconds(sweep)) / 3600 * price)
        figures.append(Figure("Cost" if ran else "Predicted cost", cost, f"at {_money(price)} an hour"))
    if folder.measured:
        figures.append(_limit(folder))
    return figures


def _footnote(folder: Folder) -> str:
    predicts = folder.latest is folder.tuned
    return f"About the prediction: {folder.tuned['prediction']['basis']}" if predicts else ""


def _run_figures(run: Json, prediction: Json) -> list[Figure]:
    notes = [f"{format_seconds(prediction['seconds'])} predicted when tuned"] if prediction else []
    if run["parts_resumed"]:
        notes = [f"{run['parts_resumed']:,} of {counted(run['parts_total'], 'part')} were done earlier"]
    return [
        *_store_figures(run),
        Figure(
            "Throughput", format_rate(run["bytes_per_second"]), f"{format_bytes(run['input_bytes'])} of input"
        ),
        Figure("Time", format_seconds(run["seconds"]), notes[0] if notes else "from start to finish"),
        *([_start_up(run)] if "startup_seconds" in run else []),
    ]


def _start_up(run: Json) -> Figure:
    return Figure(
        "Start-up",
        format_seconds(run["startup_seconds"]),
        "until the first read",
    )


def _store_figures(run: Json) -> list[Figure]:
    if "stores" not in run:
        return []
    earlier = sum(store["parts_resumed"] == store["parts_total"] for store in run["stores"])
    return [
        Figure(
            "Stores",
            f"{len(run['stores']):,}",
            f"{earlier:,} done earlier" if earlier else "each analysed apart",
        )
    ]


def _sweep_figures(sweep: Json) -> list[Figure]:
    prediction, spread = sweep["prediction"], sweep.get("spread")
    repeats = "timed once" if spread is None else f"± {percent(spread)} between repeats"
    whole = f"for all {format_bytes(prediction['input_bytes'])}"
    kind = sweep["command_kind"] if sweep.get("command_seconds") else None
    label, how = _PREDICTIONS.get(kind, ("Predicted time", "once it has started"))
    return [
        *([_speedup(sweep)] if sweep.get("speedup") else []),
        Figure(label, format_seconds(_predicted_seconds(sweep)), f"predicted {whole}, {how}"),
        *([_payback(sweep)] if sweep.get("speedup_uncertainty") is not None else []),
        Figure("Best throughput", format_rate(sweep["bytes_per_second"]), repeats),
    ]


def _predicted_seconds(sweep: Json) -> float:
    return float(sweep.get("command_seconds") or sweep["prediction"]["seconds"])


def _speedup(sweep: Json) -> Figure:
    uncertainty = sweep.get("speedup_uncertainty")
    value = f"{sweep['speedup']:.2f}×" + ("" if uncertainty is None else f" ± {uncertainty:.2f}")
    return Figure("Speed-up", value, f"over the defaults, {format_rate(sweep['default_bytes_per_second'])}")


def _payback(sweep: Json) -> Figure:
    spent = f"the sweep took {format_seconds(sweep['seconds'] + sweep['startup_seconds'])} in all"
    if sweep["payback_runs"] is None:
        return Figure("Pays after", "never" if sweep["defaults_are_fine"] else "unsure", spent)
    return Figure("Pays after", counted(sweep["payback_runs"], "run"), spent)


def _limit(folder: Folder) -> Figure:
    stage = folder.latest["bottleneck"]
    return Figure("Limited by", stage, STAGE_NAMES[stage][0].lower() + STAGE_NAMES[stage][1:])


def _money(amount: float) -> str:
    """In no currency, as the price was given. Small amounts keep two figures."""
    if 0 < amount < 0.1:
        return np.format_float_positional(amount, 2, fractional=False)
    return f"{amount:,.2f}"


def _ranked_advice(folder: Folder) -> list[Json]:
    """A sweep has measured what a run can only estimate, so on the same subject its advice stands."""
    if folder.latest["status"] != "complete":
        return []
    measured: list[Json] = folder.tuned.get("advice") or []
    covered = {entry["kind"] for entry in measured}
    return measured + [entry for entry in folder.latest.get("advice") or [] if entry["kind"] not in covered]


def _advice(entry: Json) -> Advice:
    hedge = "up to" if entry.get("basis") == "bound" else "about"
    gain = f"{hedge} {factor(entry['gain'])}" if entry.get("gain") else ""
    return Advice(entry["text"], gain, entry.get("command") or "")


def _warnings(folder: Folder) -> list[str]:
    told = [text for card in (folder.run, folder.sweep) for text in card.get("warnings") or []]
    for work in folder.latest.get("passes") or []:
        told += [f"{own['name']}: {own['caution']}." for own in work["inputs"] if "caution" in own]
    return list(dict.fromkeys(told))
