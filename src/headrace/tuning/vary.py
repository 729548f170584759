"""Timing values of parameters that change the answer, and measuring by how much they change it.

Every value runs with the winner's settings on the same batches. None of them is chosen or saved.
"""

import itertools
import math
import statistics
from dataclasses import dataclass, field, replace

from headrace.engine.card import Card
from headrace.errors import DeviceMemoryError, InputError, WorkloadError
from headrace.tuning.search.trials import Point, Trial
from headrace.tuning.sweep import Sweep
from headrace.tuning.timing.consistency import FirstOutputs
from headrace.tuning.timing.evaluator import LiveEvaluator
from headrace.tuning.timing.timer import WAVES

_ROUNDS = 3
_PATIENCE = 5
"""A value is given up after this many times as long as the job's own would take, and judged by what it did."""
_INCOMPARABLE = "its outputs have other names, shapes or parts than the first value's"


@dataclass
class _Value:
    point: Point
    trials: list[Trial] = field(default_factory=list)
    max_error: float | None = None
    detail: str = ""

    @property
    def rate(self) -> float | None:
        rates = [trial.bytes_per_second for trial in self.trials if trial.bytes_per_second]
        return statistics.median(rates) if rates else None


def time_varied(sweep: Sweep, evaluator: LiveEvaluator, best: Point, rate: float) -> list[Card]:
    """An entry for each combination of the values. The first is the one that the others are held against."""
    if not sweep.vary:
        return []
    combinations = itertools.product(*sweep.vary.values())
    values = [
        _Value(replace(best, params=(*best.params, *zip(sweep.vary, labels, strict=True))))
        for labels in combinations
    ]
    comparison = _Comparison(evaluator, best, rate)
    for number in range(_ROUNDS):
        for value in values:
            if not number or (not value.detail and value.trials[-1].status == "ok"):
                comparison.time(value, is_first_value=value is values[0])
    return [_describe(value, values[0], len(best.params)) for value in values]


class _Comparison:
    def __init__(self, evaluator: LiveEvaluator, best: Point, rate: float) -> None:
        self._evaluator, self._schedule = evaluator, evaluator.space.schedule(best)
        lanes, batch_bytes = self._schedule.lanes * best.workers, self._schedule.batch_bytes
        self._batches = max(math.ceil(rate * evaluator.seconds / batch_bytes), WAVES * lanes)
        sample_bytes = min((self._batches + lanes) * batch_bytes, 2 * evaluator.sample(best).input_bytes)
        self._patience_seconds = 1 + _PATIENCE * sample_bytes / rate
        self._first: FirstOutputs | None = None

    def time(self, value: _Value, *, is_first_value: bool) -> None:
        evaluator = self._evaluator
        trial = Trial(
            value.point, "vary", "ok", reason="a value of --vary", batch_bytes=self._schedule.batch_bytes
        )
        try:
            trial = self._timed(value, evaluator.new_trial(value.point, "vary", trial.reason), is_first_value)
        except (DeviceMemoryError, MemoryError, InputError, WorkloadError) as error:
            value.detail = str(error)
            trial = replace(trial, status="failed", detail=value.detail)
        value.trials.append(trial)
        evaluator.add(replace(trial, max_error=value.max_error))

    def _timed(self, value: _Value, trial: Trial, is_first_value: bool) -> Trial:
        point, evaluator = value.point, self._evaluator
        sample, schedule = evaluator.sample(point), evaluator.space.schedule(point)
        evaluator.space.unload_others(point)
        errors: list[float | None] = []

        def compare(excerpts: list[int]) -> None:
            if value.trials:
                return
            if is_first_value:
                self._first = self._first or FirstOutputs(sample, schedule.batch)
                self._first.keep(excerpts)
            errors.append(
                self._first.largest_error(sample, schedule.batch, excerpts) if self._first else None
            )

        with evaluator.trial_runner.open_timer(sample, schedule, point.workers) as timer:
            # The witness has no deadline, so that even a very slow value gets an error and a rate.
            timing = timer.time_excerpts(sample.witnesses)
            compare(timing.excerpts)
            timer = timer.within(self._patience_seconds)
            longer = timer.warm_up()
            if not longer.stopped:
                longer = timer.time_excerpts(timer.choose_excerpts(self._batches))
                compare(longer.excerpts)
        if errors:
            known = [error for error in errors if error is not None]
            value.max_error = max(known) if len(known) == len(errors) else None
            value.detail = _INCOMPARABLE if value.max_error is None and self._first else ""
        timing = longer if longer.excerpts else replace(timing, stopped=longer.stopped)
        trial = evaluator.with_timing(trial, timing)
        return (
            replace(trial, detail="it was far slower than the job's own value") if timing.stopped else trial
        )


def _describe(value: _Value, first: _Value, tunables: int) -> Card:
    """JSON has no infinity, so `finite` says whether every number of the first value stayed a number."""
    finite = value.max_error != math.inf
    return {
        "params": dict(value.point.params[tunables:]),
        "bytes_per_second": value.rate,
        "speedup": value.rate / first.rate if value.rate and first.rate else None,
        "max_error": value.max_error if finite else None,
        "finite": finite,
        "detail": value.detail,
    }
