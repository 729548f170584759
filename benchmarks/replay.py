"""A recorded grid in place of a machine, and three ways to search it in the same time."""

import copy
import itertools
import json
import math
import random
import statistics
from dataclasses import replace

from headrace.settings import TUNED
from headrace.tuning.search.space import nearest_step, other_values
from headrace.tuning.search.strategy import search
from headrace.tuning.search.trials import Point, Trial
from headrace.units import parse_bytes

_SIZES = {"batch_size": parse_bytes, "prefetch": lambda depth: depth + 1, "readers": int}


def _point(entry):
    return Point(*(entry[name] for name in TUNED), tuple(entry.get("params", {}).items()))


class Recording:
    """A space for the search. A point's true rate is the median of what was recorded for it.

    The highest of many noisy rates is too high. So `best_rate` is the highest once each has lost a standard error.
    """

    def __init__(self, path):
        self.saved = json.loads(path.read_text())
        columns = self.saved.get("columns")
        entries = [dict(zip(columns, row, strict=True)) if columns else row for row in self.saved["points"]]
        self.points = {_point(entry): entry for entry in entries}
        self.rates = {point: statistics.median(entry["rates"]) for point, entry in self.points.items()}
        self.ladders = {
            name: {
                value: size(value)
                for value in sorted({getattr(point, name) for point in self.points}, key=size)
            }
            for name, size in _SIZES.items()
        }
        repeats = [
            list(map(math.log, entry["rates"]))
            for entry in self.points.values()
            if all(entry["rates"]) and entry["rates"][1:]
        ]
        self.noise = math.sqrt(statistics.fmean(map(statistics.variance, repeats)))
        self.best_rate = max(
            rate * math.exp(-self.noise / math.sqrt(len(self.points[point]["rates"])))
            for point, rate in self.rates.items()
        )
        usual = self.saved["rule_of_thumb"]
        if "rates" in usual and _point(usual) not in self.points:
            self.points[_point(usual)], self.rates[_point(usual)] = usual, statistics.median(usual["rates"])
        self.listed = [min(self.points, key=self._distance_from_the_rule_of_thumb)]
        self.candidates = {
            key: sorted({dict(point.params)[key] for point in self.points})
            for key, _ in self.listed[0].params
        }

    @property
    def default(self):
        return self.listed[0]

    def _distance_from_the_rule_of_thumb(self, point):
        usual = self.saved["rule_of_thumb"]
        return (point.params != _point(usual).params) + sum(
            abs(math.log(size(getattr(point, name)) / size(usual[name]))) for name, size in _SIZES.items()
        )

    def moved(self, point, move):
        changes = {
            name: nearest_step(ladder, _SIZES[name](getattr(point, name)), factor)
            for (name, ladder), factor in zip(self.ladders.items(), move, strict=True)
            if factor != 1
        }
        return self._on_the_grid(replace(point, **changes)) if None not in changes.values() else None

    def retuned(self, point, *, far):
        changes = [
            (key, value)
            for key, now in point.params
            for value in other_values(self.candidates[key], now, far=far)
        ]
        others = [
            replace(point, params=tuple((dict(point.params) | {key: value}).items()))
            for key, value in changes
        ]
        return [(other, str(other.params)) for other in filter(None, map(self._on_the_grid, others))]

    def _on_the_grid(self, point):
        """The rule of thumb may lie between the grid's values."""
        nearest = {
            name: min(
                ladder, key=lambda value: abs(math.log(ladder[value] / _SIZES[name](getattr(point, name))))
            )
            for name, ladder in self.ladders.items()
        }
        point = replace(point, **nearest)
        return point if self.points.get(point, {}).get("status") == "ok" else None

    def alternatives(self, point):
        return []

    def effect(self, point):
        return point

    def memory_bytes(self, point):
        return self.points[point]["memory_bytes"]

    def share_of_the_best(self, point):
        return min(self.rates[point] / self.best_rate, 1)


class ReplayEvaluator:
    """Each trial costs what it did on the machine, dropped or not, and has the noise of the recorded repeats."""

    def __init__(self, recording, budget_seconds, seed):
        self.recording, self.budget_seconds, self.random = recording, budget_seconds, random.Random(seed)
        self.spent_seconds, self.trials = 0.0, []

    def spent_share(self):
        return self.spent_seconds / self.budget_seconds

    def measure(self, point, phase="search", reason="", floor=0.0):
        entry = self.recording.points[point]
        if self.spent_seconds + entry["cost_seconds"] > self.budget_seconds:
            return None
        self.spent_seconds += entry["cost_seconds"]
        rate = self.recording.rates[point] * self.random.lognormvariate(0, self.recording.noise)
        status = "dropped" if entry["status"] == "ok" and rate < floor else entry["status"]
        self.trials.append(Trial(point, phase, status, rate, entry["bottleneck"], reason))
        return self.trials[-1]

    def fastest(self):
        rates = {}
        for trial in self.trials:
            rates.setdefault(trial.point, []).append(trial.bytes_per_second)
        return max(rates, key=lambda point: statistics.fmean(rates[point]))


def by_headrace(recording, evaluator):
    return search(recording, evaluator).best


def by_chance(recording, evaluator):
    """It starts where the others do."""
    others = [point for point in recording.points if point not in recording.listed]
    for point in recording.listed + evaluator.random.sample(others, len(others)):
        evaluator.measure(point)
    return evaluator.fastest()


def by_optuna(recording, evaluator):
    """TPE over each setting's rank, after a trial of the same start. Few trials are random, as there are few."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=evaluator.random.getrandbits(31))
    study, (start,) = optuna.create_study(direction="maximize", sampler=sampler), recording.listed
    evaluator.measure(start)
    values = {name: list(ladder) for name, ladder in recording.ladders.items()} | recording.candidates
    for _ in recording.points:
        asked = study.ask()
        chosen = {name: entry[asked.suggest_int(name, 0, len(entry) - 1)] for name, entry in values.items()}
        params = tuple((key, chosen.pop(key)) for key in recording.candidates)
        point = replace(start, **chosen, params=params)
        if point not in recording.points:  # It does not fit the memory, which takes no time to learn.
            study.tell(asked, 0)
            continue
        if not (trial := evaluator.measure(point)):
            break
        study.tell(asked, trial.bytes_per_second)
    return evaluator.fastest()


METHODS = {"headrace": by_headrace, "Optuna TPE": by_optuna, "random": by_chance}


def outcomes(recording, method, share_of_the_grid, seeds, from_anywhere=False):
    """For each seed, the chosen point's true rate over the best one's.

    It starts at the rule of thumb or, `from_anywhere`, at each point that ran in turn.
    """
    budget_seconds, shares = share_of_the_grid * recording.saved["grid_seconds"], []
    starts = [point for point, rate in recording.rates.items() if rate] if from_anywhere else recording.listed
    for seed, start in zip(range(seeds), itertools.cycle(starts)):
        space = copy.copy(recording)
        space.listed = [start]
        shares.append(space.share_of_the_best(method(space, ReplayEvaluator(space, budget_seconds, seed))))
    return shares
