"""From a diagnosis to the bottleneck, the verdict, and advice ranked by what it would gain."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.engine.verdict import Advice, limit_in_words, on_cpu, remedies, troubles
from headrace.tuning.diagnosis.probes import Diagnosis
from headrace.units import format_rate, format_seconds

_WORTH_SAYING = 1.05
_NEARLY = 0.7
_AS_GOOD = 0.85
_COMMANDS = {
    "direct": "The whole command, with `--direct`,",
    "prefect": "The whole command, through Prefect,",
    "call": "A call of `headrace.run`",
}
_CACHE_TEXTS = {
    "cached": "The store is in the page cache. The trials read it from there, and so will a run that starts soon.",
    "uncached": "The store is not in the page cache, or does not fit. So each trial read from the disk, as a run will.",
    "remote": "The store is remote. Each trial fetched its chunks afresh, as a run without a filled --cache will.",
    "unknown": "This system does not say what is in its page cache. The trials reread their sample, so a run "
    "that reads from the disk may be slower.",
}


def find_bottleneck(diagnosis: Diagnosis, queued_at: str, rate: float) -> str:
    """The stage whose ceiling the job nearly reaches; failing that, the one where the winner's batches queued.

    Stages slow each other through the cores and memory that they share, so a job may be far below every ceiling.
    """
    ceilings = diagnosis.ceilings
    if queued_at not in ceilings or rate < _NEARLY * min(ceilings.values()):
        return queued_at
    return min(ceilings, key=ceilings.__getitem__)


def describe_diagnosis(diagnosis: Diagnosis, rate: float, cache: str) -> dict[str, Any]:
    pairs = (
        ("pinned", "Pinned against pageable memory", {"pinned": rate, "pageable": diagnosis.pageable}),
        ("overlap", "Overlapped against serial", {"overlapped": rate, "serial": diagnosis.serial}),
        (
            "cache",
            "The readers alone, cached against uncached",
            {state: diagnosis.reading.get(state) for state in ("cached", "uncached")},
        ),
    )
    return {
        "ceilings": diagnosis.ceilings,
        "resident_bytes_per_second": _resident(diagnosis),
        "cpu_bytes_per_second": diagnosis.on_cpu,
        "link": diagnosis.link,
        "comparisons": [
            {
                "name": name,
                "title": title,
                "sides": [{"label": k, "bytes_per_second": v} for k, v in sides.items()],
            }
            for name, title, sides in pairs
            if all(sides.values())
        ],
        "cache": {"measured": cache, "expected": cache, "text": _CACHE_TEXTS[cache]},
    }


def write_verdict(card: Mapping[str, Any]) -> str:
    sentences = [_gain_in_words(card), _time_in_words(card), _payback_in_words(card), card["saving"]["text"]]
    return " ".join(filter(None, [*sentences, limit_in_words(card["bottleneck"], card)]))


def _gain_in_words(card: Mapping[str, Any]) -> str:
    rate, speedup = format_rate(card["bytes_per_second"]), card["speedup"]
    if speedup is None:
        return f"The best settings reach {rate}. The defaults could not be timed."
    gain = f"{speedup:.2f} ± {card['speedup_uncertainty']:.2f} times as fast"
    if card["defaults_are_fine"]:
        extent = ", as far as this --budget reached" if card["cut_short"] else ""
        return f"The defaults are fine{extent}: the best settings found are {gain}, at {rate}."
    doubt = "" if card["beats_default"] else " The trials were too noisy to be sure of a gain."
    return f"The best settings are {gain} as the defaults, at {rate}.{doubt}"


def _time_in_words(card: Mapping[str, Any]) -> str:
    if card["command_seconds"] is None:
        return f"The job should take {format_seconds(card['prediction']['seconds'])} once it has started."
    return f"{_COMMANDS[card['command_kind']]} should take {format_seconds(card['command_seconds'])}."


def _payback_in_words(card: Mapping[str, Any]) -> str:
    runs = card["payback_runs"]
    if runs is None:
        return ""
    after = "one run" if runs == 1 else f"{runs:,} runs"
    return f"That is {format_seconds(card['saved_seconds'])} less, so the sweep has paid for itself after {after}."


def rank_advice(card: Mapping[str, Any], diagnosis: Diagnosis) -> list[Advice]:
    """Measured gains and bounds together, largest first; then what has no figure."""
    advice = [*_measured(card, diagnosis), *_bounded(card, diagnosis), *troubles(card["measured"])]
    return sorted(advice, key=lambda item: -item.get("gain", 0))


def _measured(card: Mapping[str, Any], diagnosis: Diagnosis) -> Iterator[Advice]:
    rate, default = card["bytes_per_second"], card["default"]
    gain = rate / default["bytes_per_second"] if card["beats_default"] else 1
    if gain > _WORTH_SAYING:
        text = "Use these settings rather than the rule of thumb."
        yield {
            "kind": "settings",
            "text": text,
            "gain": gain,
            "basis": "measured",
            "command": card["command"],
        }
    if diagnosis.on_cpu and diagnosis.on_cpu > _AS_GOOD * rate:
        text = f"This job needs no GPU: with --device cpu it runs at {format_rate(diagnosis.on_cpu)}."
        yield {"kind": "device", "text": text, "gain": diagnosis.on_cpu / rate, "basis": "measured"}


def _bounded(card: Mapping[str, Any], diagnosis: Diagnosis) -> Iterator[Advice]:
    stage, rate = card["bottleneck"], card["bytes_per_second"]
    gain = _rate_without(stage, diagnosis, on_cpu(card)) / rate
    for remedy in remedies(stage, card):
        bound = gain
        if remedy["kind"] == "storage" and card["diagnosis"]["cache"]["expected"] == "uncached":
            bound = min(gain, diagnosis.reading.get("cached", math.inf) / rate)
        # Compressing eases both the readers and the link, by a ratio that no trial has measured.
        if math.isinf(bound) or (remedy["kind"] == "codec" and stage != "decode"):
            yield remedy
        elif bound > _WORTH_SAYING:
            yield remedy | {"gain": bound, "basis": "bound"}


def _rate_without(stage: str, diagnosis: Diagnosis, shared_cores: bool) -> float:
    """The most that the job could reach if this stage cost nothing; infinite if nothing is known."""
    others = [ceiling for name, ceiling in diagnosis.ceilings.items() if name != stage]
    if stage not in diagnosis.ceilings or not others:
        return math.inf
    # Stages that share the cores add their times, and those with hardware of their own overlap.
    bound = 1 / sum(1 / ceiling for ceiling in others) if shared_cores else min(others)
    return min(bound, _resident(diagnosis) or math.inf) if stage in ("read", "decode", "upload") else bound


def _resident(diagnosis: Diagnosis) -> float | None:
    """With nothing to write, computing is all that is left."""
    return diagnosis.resident if "write" in diagnosis.ceilings else diagnosis.ceilings.get("compute")
