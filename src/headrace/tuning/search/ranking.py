"""Which points lead, and which cannot be told apart. Noise multiplies rates, so the sums are of logarithms."""

import math
import statistics

from headrace.tuning.search.trials import Point, Trial

SMALLEST_GAP = 0.02
"""Points closer than this tie, however steady the machine."""
_PRIOR_NOISE, _PRIOR_WEIGHT = 0.04, 2
"""Stands for two repeats, so that a few lucky ones do not make the machine look silent."""
_STANDARD_ERRORS = 3.2  # The leader is the luckiest of several, so two would part equal points too often.
_USUAL_STANDARD_ERRORS = 1.96
_MEDIAN_PENALTY = 1.2  # The median of a few trials varies this much more than their mean.


class Ranking:
    def __init__(self) -> None:
        self._logs: dict[Point, list[float]] = {}
        self._barred: set[Point] = set()
        self._ranked: list[Point] = []
        self.bottlenecks: dict[Point, str] = {}

    def add(self, trial: Trial) -> None:
        if trial.status == "ok" and trial.bytes_per_second:
            self._logs.setdefault(trial.point, []).append(math.log(trial.bytes_per_second))
            self.bottlenecks[trial.point] = trial.bottleneck or "overhead"
        elif trial.status != "dropped":
            self._barred.add(trial.point)
        self._ranked = sorted((p for p in self._logs if p not in self._barred), key=self.rate, reverse=True)

    def ranked(self) -> list[Point]:
        """Fastest first. A point that has failed once is left out."""
        return self._ranked

    def is_barred(self, point: Point) -> bool:
        return point in self._barred

    def rate(self, point: Point) -> float:
        return math.exp(statistics.fmean(self._logs[point]))

    def typical_rate(self, point: Point) -> float:
        """The median, which neither the lucky trial that made a point lead nor one disturbed trial decides."""
        return math.exp(statistics.median(self._logs[point]))

    def count(self, point: Point) -> int:
        return len(self._logs.get(point, ()))

    def spread(self, point: Point) -> float | None:
        return statistics.stdev(self._logs[point]) if self.count(point) > 1 else None

    def gap(self, point: Point) -> float:
        """How far a point is behind the leader."""
        return math.log(self.rate(self.ranked()[0]) / self.rate(point))

    def margin(self, point: Point) -> float:
        """The gap that noise can explain."""
        return max(self._noise_between(self.ranked()[0], point, _STANDARD_ERRORS), SMALLEST_GAP)

    def uncertainty(self, first: Point, second: Point) -> float:
        """How far the logarithm of the ratio of their typical rates may be off, 19 times in 20."""
        return _MEDIAN_PENALTY * self._noise_between(first, second, _USUAL_STANDARD_ERRORS)

    def _noise_between(self, first: Point, second: Point, standard_errors: float) -> float:
        """The noise is pooled over all points, and widened as in Student's distribution where repeats are few."""
        squares = (
            sum(_squared_deviations(logs) for logs in self._logs.values()) + _PRIOR_WEIGHT * _PRIOR_NOISE**2
        )
        freedom = sum(len(logs) - 1 for logs in self._logs.values()) + _PRIOR_WEIGHT
        error = math.sqrt(squares / freedom * (1 / self.count(first) + 1 / self.count(second)))
        return error * standard_errors * (1 + (standard_errors**2 + 1) / (4 * freedom))

    def contenders(self) -> list[Point]:
        """The leader, and those that are not shown to be slower."""
        return [point for point in self.ranked() if self.gap(point) <= self.margin(point)]


def _squared_deviations(values: list[float]) -> float:
    mean = statistics.fmean(values)
    return sum((value - mean) ** 2 for value in values)
