"""Whether a run was much slower than the earlier runs of its job, and in which stage."""

import statistics
from collections.abc import Sequence
from typing import Any

from headrace.history.records import Entry
from headrace.report.blocks import STAGE_NAMES, factor
from headrace.units import format_seconds

_LEAST_EARLIER, _MOST_EARLIER = 2, 5
_MUCH_SLOWER = 1.5
_LEAST_LOSS_SECONDS = 2.0
_LIKE_SIZES = 2
"""A small run spends more of its time on starting, so only runs within this factor in size are compared."""


def find_slowdown(run: Entry, history: Sequence[Entry]) -> dict[str, Any] | None:
    """It must be slower than each of the last few, since one of those may have been lucky, or found a warm cache."""
    earlier = [entry for entry in history if _is_comparable(entry, run)][-_MOST_EARLIER:]
    if len(earlier) < _LEAST_EARLIER:
        return None

    def at_this_size(entry: Entry, seconds: float) -> float:
        return float(seconds * run["input_bytes"] / entry["input_bytes"])

    times = [at_this_size(entry, entry["seconds"]) for entry in earlier]
    usual_seconds = statistics.median(times)
    if run["seconds"] < max(_MUCH_SLOWER * usual_seconds, usual_seconds + _LEAST_LOSS_SECONDS, *times):
        return None
    usual = {
        stage: statistics.median(at_this_size(entry, entry["limiting_seconds"][stage]) for entry in earlier)
        for stage in run["limiting_seconds"]
    }
    stage = max(usual, key=lambda stage: run["limiting_seconds"][stage] - usual[stage])
    before = earlier[-1]["settings"]
    changes = [
        f"{name} from {before[name]} to {now}" for name, now in run["settings"].items() if before[name] != now
    ]
    text = (
        f"This run was {factor(run['seconds'] / usual_seconds)} slower than the last {len(earlier)} runs of this job: "
        f"{format_seconds(run['seconds'])} against {format_seconds(usual_seconds)}. Most of the loss is in the stage "
        f"`{stage}` ({STAGE_NAMES[stage][0].lower()}{STAGE_NAMES[stage][1:]}), which took "
        f"{format_seconds(run['limiting_seconds'][stage])} against {format_seconds(usual[stage])}. "
        + (f"The settings changed: {', '.join(changes)}. " if changes else "")
        + "`headrace history` lists the runs."
    )
    return {
        "factor": run["seconds"] / usual_seconds,
        "usual_seconds": usual_seconds,
        "stage": stage,
        "text": text,
    }


def _is_comparable(entry: Entry, run: Entry) -> bool:
    if (entry["kind"], entry["status"], entry["job"]) != ("run", "complete", run["job"]):
        return False
    size_bytes = entry["input_bytes"]
    return bool(size_bytes and 1 / _LIKE_SIZES <= run["input_bytes"] / size_bytes <= _LIKE_SIZES)
