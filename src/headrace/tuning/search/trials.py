"""A point of the search, a trial of it, and the table that keeps trials."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.engine.metrics.record import STAGES
from headrace.settings import TUNED, Route
from headrace.storage.writing.durable import replacing

TRIALS = "trials.parquet"

Phase = Literal["search", "repeat", "confirm", "default", "vary", "baseline", "scaling"]
Status = Literal["ok", "dropped", "out_of_memory", "over_budget", "mismatch", "failed"]
Params = tuple[tuple[str, Any], ...]
"""Values of the workloads' parameters, under the keys that `-p` takes."""


@dataclass(frozen=True)
class Point:
    """A value for each tuned setting and each swept `Tunable`, as `run` accepts it."""

    batch_size: int | str
    prefetch: int
    readers: int
    workers: int
    decode: Route
    params: Params = ()

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TUNED}

    def keywords(self) -> dict[str, Any]:
        return self.settings() | ({"params": dict(self.params)} if self.params else {})


@dataclass(frozen=True)
class Trial:
    point: Point
    phase: Phase
    status: Status
    bytes_per_second: float | None = None
    """The rate that the whole job would have, going by the sample."""
    bottleneck: str | None = None
    reason: str = ""
    """Why the search chose it."""
    detail: str = ""
    """Why it is not `ok`."""
    batch_bytes: int = 0
    input_bytes: int = 0
    seconds: float = 0.0
    """What it took to stream `input_bytes`."""
    started_seconds: float = 0.0
    cost_seconds: float = 0.0
    """What it took of the budget, with its warm-up and its check."""
    peak_host_bytes: int = 0
    peak_device_bytes: int = 0
    planned_host_bytes: int = 0
    planned_device_bytes: int = 0
    max_error: float | None = None
    """For a value of `vary`: the largest absolute difference from the first value's output."""
    stage_seconds: dict[str, float] = field(default_factory=dict)


_SCALAR_FIELDS = [each.name for each in fields(Trial) if each.name not in ("point", "stage_seconds")]
_COLUMNS = [
    "trial",
    *TUNED,
    *_SCALAR_FIELDS,
    *(f"{stage}_seconds" for stage in STAGES),
]


def _type(column: str) -> Any:
    if column.endswith("_bytes") or column in ("trial", "prefetch", "readers", "workers"):
        return pa.int64()
    return pa.float64() if "second" in column or column == "max_error" else pa.string()


def write_trials(path: Path, trials: Sequence[Trial], params: Mapping[str, Any]) -> None:
    """Each key of `params` gets a column. Its value stands where a trial has none of its own."""
    rows = [
        {
            "trial": number,
            **trial.point.settings(),
            "batch_size": str(trial.point.batch_size),
            **{name: getattr(trial, name) for name in _SCALAR_FIELDS},
            **{f"{stage}_seconds": trial.stage_seconds.get(stage, 0.0) for stage in STAGES},
        }
        for number, trial in enumerate(trials)
    ]
    table = pa.Table.from_pylist(rows, pa.schema({c: _type(c) for c in _COLUMNS}))
    for key, usual in params.items():
        values = [dict(trial.point.params).get(key, usual) for trial in trials]
        table = table.append_column(f"param.{key}", _column(values))
    with replacing(path) as temporary:
        pq.write_table(table, temporary)


def _column(values: list[Any]) -> Any:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # Such as numbers among words.
        return pa.array(map(str, values), pa.string())


def read_trials(path: Path, swept: Collection[str] = ()) -> list[Trial]:
    """The search's trials in a file; none if it is absent or damaged. `swept` has the keys of their tunables."""
    try:
        rows = pq.ParquetFile(path).read().to_pylist()
        return [_trial({"max_error": None} | row, swept) for row in rows if row["phase"] != "vary"]
    except (OSError, KeyError, pa.ArrowException):
        return []


def _trial(row: dict[str, Any], swept: Collection[str]) -> Trial:
    size = row["batch_size"]
    settings = {name: row[name] for name in TUNED}
    settings["batch_size"] = int(size) if size.isdecimal() else size
    return Trial(
        Point(**settings, params=tuple((key, row[f"param.{key}"]) for key in swept)),
        stage_seconds={stage: row[f"{stage}_seconds"] for stage in STAGES},
        **{name: row[name] for name in _SCALAR_FIELDS},
    )
