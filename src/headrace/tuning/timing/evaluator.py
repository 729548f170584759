"""Running the trials that a search asks for, within the time budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from headrace.engine.metrics.summary import describe_metrics
from headrace.errors import BudgetError, DeviceMemoryError, WorkloadError
from headrace.tuning.search.space import StepSpace
from headrace.tuning.search.trials import Params, Phase, Point, Trial
from headrace.tuning.timing.consistency import MismatchError, Reference
from headrace.tuning.timing.runner import TrialRunner
from headrace.tuning.timing.sample import Sample
from headrace.tuning.timing.time_budget import TimeBudget
from headrace.tuning.timing.timer import WAVES, Timing

LONGEST_TRIAL_SHARE = 0.2
"""The most that one trial may take of the budget, for a point that the user did not list."""
_LATER_TRIALS, _LATER_SHARES = 12, (0.25, 0.45)
"""What follows the search costs about this many trials, and is left that much within these shares."""
_CONFIRMING_LENGTHS = 3
FIRST_LOOK_SHARE = 0.25
"""Of the budget. Trials are short at first, so that a sweep which finds nothing to gain can end within this."""
_SHORT_LENGTH, _SHORTEST_SECONDS = 1 / 3, 0.02
_PATIENCE, _LEAST_PATIENCE_SECONDS = 3, 0.25
"""A point that may be dropped gets this many times as long as the leader would need, even for its first batches."""
_KEPT_TIMINGS = 6
FAR_BEHIND = "it was far behind the leader"
_DETAILS = {"slow": FAR_BEHIND, "late": "the budget ran out"}


def trial_seconds(budget_seconds: float, listed: int) -> float:
    """The length of a trial: short enough for some sixty trials, and for every listed point."""
    return min(max(budget_seconds / 80, _SHORTEST_SECONDS), budget_seconds / (3 * listed), 3.0)


class LiveEvaluator:
    """Measures points for the search by running the engine.

    `earlier` are the trials of an interrupted sweep. Each answers once in place of a new one. `later_shares` are
    the least and the most of the budget that the search leaves for what follows it.
    """

    def __init__(
        self,
        trial_runner: TrialRunner,
        space: StepSpace,
        time_budget: TimeBudget,
        seconds: float,
        likely_rate: float,
        earlier: Sequence[Trial] = (),
        on_trial: Callable[[], None] = lambda: None,
        later_shares: tuple[float, float] = _LATER_SHARES,
    ) -> None:
        self.trial_runner, self.space, self.time_budget, self.seconds = (
            trial_runner,
            space,
            time_budget,
            seconds,
        )
        self._witness_bytes = likely_rate * seconds / 16
        self._samples: dict[Params, Sample] = {}
        self._warm = {space.untuned.params}
        self.trials = list(earlier)
        self.timings: dict[Point, Timing] = {}
        """The latest timing of each of the fastest points."""
        self._later_shares = later_shares
        self._unused = [trial for trial in earlier if trial.phase in ("search", "repeat")]
        self._likely_rate, self._on_trial = likely_rate, on_trial
        self._reference = Reference(self.sample(space.untuned))

    def sample(self, point: Point) -> Sample:
        if point.params not in self._samples:
            self._samples[point.params] = Sample(self.space.step_of(point.params), self._witness_bytes)
        return self._samples[point.params]

    @property
    def short_seconds(self) -> float:
        return max(_SHORT_LENGTH * self.seconds, min(self.seconds, _SHORTEST_SECONDS))

    def spent_share(self) -> float:
        budget_seconds = self.time_budget.budget_seconds
        costs = [trial.cost_seconds for trial in self.trials if trial.status == "ok"]
        later_share = np.clip(_LATER_TRIALS * np.median(costs or 0) / budget_seconds, *self._later_shares)
        return float(self.time_budget.spent_seconds / (budget_seconds * (1 - later_share)))

    def measure(self, point: Point, phase: Phase, reason: str, floor: float = 0.0) -> Trial | None:
        matching = (trial for trial in self._unused if (trial.point, trial.phase) == (point, phase))
        known = next(matching, None)
        if known:
            self._unused.remove(known)
            self.time_budget.charge(known.cost_seconds)
            return known
        is_early = self.time_budget.spent_seconds < FIRST_LOOK_SHARE * self.time_budget.budget_seconds
        seconds = self.short_seconds if is_early and self.space.default else self.seconds
        if phase == "confirm" and not any(trial.phase == "default" for trial in self.trials[-1:]):
            seconds = max(min(_CONFIRMING_LENGTHS * seconds, self.time_budget.left_seconds / 4), seconds)
        allowed = self.time_budget.left_seconds
        if phase == "search" and point not in self.space.listed:
            allowed = min(allowed, LONGEST_TRIAL_SHARE * self.time_budget.budget_seconds)
        if self.timings and self.space.fits(point) and self._likely_cost(point, seconds) > allowed:
            return None
        return self.run(point, phase, reason, seconds, floor) if allowed > 0 else None

    def run(
        self, point: Point, phase: Phase, reason: str, seconds: float, floor: float = 0.0, batches: int = 0
    ) -> Trial:
        """A trial of about this long, or else of this many batches."""
        trial = self.new_trial(point, phase, reason)
        try:
            timing = self._time(point, seconds, floor, batches)
            trial = self.with_timing(trial, timing)
            if trial.status == "ok" and phase != "scaling":
                self._keep_timing(point, timing)
        except BudgetError as error:
            trial = replace(trial, status="over_budget", detail=str(error))
        except MismatchError as error:
            trial = replace(trial, status="mismatch", detail=str(error))
        except (DeviceMemoryError, MemoryError, WorkloadError) as error:
            failed = isinstance(error, WorkloadError) and not isinstance(error.__cause__, MemoryError)
            if failed and not self.timings:
                raise
            trial = replace(trial, status="failed" if failed else "out_of_memory", detail=str(error))
        return self.add(trial)

    def new_trial(self, point: Point, phase: Phase, reason: str) -> Trial:
        needs = self.space.unbounded(point)
        return Trial(
            point,
            phase,
            "ok",
            reason=reason,
            batch_bytes=needs.batch_bytes,
            started_seconds=self.time_budget.spent_seconds,
            planned_host_bytes=needs.host_bytes * point.workers,
            planned_device_bytes=needs.device_bytes,
        )

    def add(self, trial: Trial) -> Trial:
        """Record a trial that has just ended."""
        self.trials.append(
            replace(trial, cost_seconds=self.time_budget.spent_seconds - trial.started_seconds)
        )
        self._on_trial()
        return self.trials[-1]

    def _time(self, point: Point, seconds: float, floor: float, batches: int) -> Timing:
        schedule, sample, deadline = self.space.schedule(point), self.sample(point), self.time_budget.deadline
        self.space.unload_others(point)
        with self.trial_runner.open_timer(
            sample, schedule, point.workers, deadline, self._check_output
        ) as timer:
            if batches:
                timing = timer.warm_up()
                return timing if timing.stopped else timer.time_excerpts(timer.choose_excerpts(batches))
            if (
                point.params not in self._warm
            ):  # New values may compile code, which is no sign of a slow point.
                self._warm.add(point.params)
                timing = timer.time_excerpts(sample.witnesses)
                if timing.stopped:
                    return timing
            if floor:
                timer = timer.within(_PATIENCE * self._likely_cost(point, seconds) + _LEAST_PATIENCE_SECONDS)
            timing = timer.time(seconds, 1.5 * self._likely_rate if self.timings else math.inf, floor)
        if timing.stopped and timer.deadline < deadline:
            timing.stopped = "slow"
        return timing

    def _check_output(self, timing: Timing) -> None:
        self._reference.check(timing.excerpts)

    def with_timing(self, trial: Trial, timing: Timing) -> Trial:
        if timing.stopped:
            trial = replace(trial, status="dropped", detail=_DETAILS[timing.stopped])
        if not timing.excerpts:
            return trial
        measured = describe_metrics([timing.metrics], timing.metrics.seconds)
        return replace(
            trial,
            bytes_per_second=timing.bytes_per_second,
            bottleneck=timing.bottleneck,
            input_bytes=round(timing.input_bytes),
            seconds=timing.metrics.seconds,
            peak_host_bytes=measured["peak_host_bytes"],
            peak_device_bytes=measured["peak_device_bytes"],
            stage_seconds={stage: times["seconds"] for stage, times in measured["stages"].items()},
        )

    def _keep_timing(self, point: Point, timing: Timing) -> None:
        self.timings.pop(point, None)
        fastest = sorted(self.timings, key=lambda point: -self.timings[point].bytes_per_second)
        self.timings = {other: self.timings[other] for other in fastest[:_KEPT_TIMINGS]} | {point: timing}
        self._likely_rate = max(kept.steady_bytes_per_second for kept in self.timings.values())

    def _likely_cost(self, point: Point, seconds: float) -> float:
        wave_bytes, job_bytes = self.space.in_flight_bytes(point), self.sample(point).input_bytes
        timed_bytes = min(max(WAVES * wave_bytes, seconds * self._likely_rate), job_bytes)
        return (min(wave_bytes, job_bytes) + timed_bytes) / self._likely_rate
