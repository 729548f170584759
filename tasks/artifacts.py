"""What Prefect's user interface shows of a run and of a sweep."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from headrace.report import summary
from headrace.report.limits import PHASES

_TRIAL_COLUMNS = (
    "trial",
    "batch_bytes",
    "prefetch",
    "readers",
    "workers",
    "decode",
    "status",
    "bytes_per_second",
)
_MEANING = (
    "Seconds in "
    + ", ".join(f"{phase} ({', '.join(stages)})" for phase, stages in PHASES.items())
    + ". They are summed over threads and streams, which overlap, so they may exceed the wall time."
)


def publish_run(out: str, card: Mapping[str, Any], price_per_hour: float | None) -> None:
    times = _phases(lambda stage: card["stages"][stage]["seconds"])
    create_table_artifact(
        [times | {"wall_seconds": round(card["seconds"], 6)}], "headrace-run-times", _MEANING
    )
    create_markdown_artifact(summary(out, price_per_hour), "headrace-run-summary")


def publish_sweep(out: str, trials: Sequence[Mapping[str, Any]]) -> None:
    create_table_artifact([_trial(trial) for trial in trials], "headrace-sweep-trials", _MEANING)
    create_markdown_artifact(summary(out), "headrace-sweep-summary")


def _trial(trial: Mapping[str, Any]) -> dict[str, Any]:
    params = [name for name in trial if name.startswith("param.")]
    shown = {name: trial[name] for name in (*_TRIAL_COLUMNS, *params)}
    if trial.get("max_error") is not None:  # As text, since JSON has no infinity.
        shown["max_error"] = f"{trial['max_error']:.3g}"
    return shown | _phases(lambda stage: trial[f"{stage}_seconds"])


def _phases(seconds: Callable[[str], float | None]) -> dict[str, float]:
    return {
        f"{phase}_seconds": round(sum(seconds(stage) or 0 for stage in stages), 6)
        for phase, stages in PHASES.items()
    }
