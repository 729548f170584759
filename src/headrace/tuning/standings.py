"""Which points lead, and which cannot be told apart. Noise multiplies rates, so the sums are of logarithms."""

import math
import statistics

from headrace.tuning.trials import Point, Trial

SMALLEST_GAP = 0.02
"""Points closer than this tie, however steady the machine."""
_PRIOR_NOISE, _PRIOR_WEIGHT = 0.04, 2
"""Stands for two repeats, so that a few lucky ones do not make the machine look silent."""
_STANDARD_ERRORS = 2.6  # The leader is the luckiest of several, so two would part equal points too often.


class Standings:
    def __init__(self) -> None:
        self._logs: dict[Point, list[float]] = {}
        self._barred: set[Point] = set()
        self.bottlenecks: dict[Point, str] = {}

    def add(self, trial: Trial) -> None:
        if trial.status == "ok" and trial.bytes_per_second:
            self._logs.setdefault(trial.point, []).append(math.log(trial.bytes_per_second))
            self.bottlenecks[trial.point] = trial.bottleneck or "overhead"
        elif trial.status != "dropped":
            self._barred.add(trial.point)

    def ranked(self) -> list[Point]:
        """Fastest first. A point that has failed once is left out."""
        return sorted(
            (point for point in self._logs if point not in self._barred), key=self.rate, reverse=True
        )

    def rate(self, point: Point) -> float:
        return math.exp(statistics.fmean(self._logs[point]))

    def count(self, point: Point) -> int:
        return len(self._logs.get(point, ()))

    def spread(self, point: Point) -> float | None:
        return statistics.stdev(self._logs[point]) if self.count(point) > 1 else None

    def noise(self) -> float:
        """The standard deviation of a repeat, pooled over all points."""
        repeated = [logs for logs in self._logs.values() if len(logs) > 1]
        squares = sum(statistics.variance(logs) * (len(logs) - 1) for logs in repeated)
        weight = sum(len(logs) - 1 for logs in repeated)
        return math.sqrt((squares + _PRIOR_WEIGHT * _PRIOR_NOISE**2) / (weight + _PRIOR_WEIGHT))

    def margin(self, a: Point, b: Point) -> float:
        """The gap between two points that noise can explain."""
        error = self.noise() * math.sqrt(1 / self.count(a) + 1 / self.count(b))
        return max(_STANDARD_ERRORS * error, SMALLEST_GAP)

    def contenders(self) -> list[Point]:
        """The leader, and those that are not shown to be slower."""
        ranked = self.ranked()
        return [
            p for p in ranked if math.log(self.rate(ranked[0]) / self.rate(p)) <= self.margin(ranked[0], p)
        ]
