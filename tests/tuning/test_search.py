"""The search alone, on recorded and on made-up machines."""

import itertools
import json
import math
import random
import statistics
from pathlib import Path

import pytest

from benchmarks import replay
from benchmarks.search import share_for
from headrace.tuning.search.ranking import Ranking
from headrace.tuning.search.strategy import search
from headrace.tuning.search.trials import Point, Trial

RECORDINGS = sorted((Path(__file__).parent / "recordings").glob("*.json"))


class Listed:
    """Listed points alone, each larger in memory than the one before, and an evaluator with uniform noise."""

    def __init__(self, rates, noise, seed=0, drift=0.0):
        self.rates = {Point("1MiB", depth, 1, 1, "host"): rate for depth, rate in enumerate(rates)}
        self.listed, self.noise, self.drift = list(self.rates), noise, drift
        self.random, self.trials = random.Random(seed), []

    default = None

    def retuned(self, point, *, far):
        return []

    def moved(self, point, move):
        return None

    def alternatives(self, point):
        return []

    def effect(self, point):
        return point

    def memory_bytes(self, point):
        return point.prefetch

    def spent_share(self):
        return len(self.trials) / 60

    def measure(self, point, phase, reason, floor=0.0):
        luck = self.random.gauss(1, self.noise) * (1 + self.drift) ** len(self.trials)
        self.trials.append(Trial(point, phase, "ok", self.rates[point] * max(luck, 0.1), "read"))
        return self.trials[-1]


def decided(*arguments, **keywords):
    machine = Listed(*arguments, **keywords)
    return search(machine, machine), machine


@pytest.mark.parametrize("count", [2, 4])
def test_equal_settings_under_twenty_percent_noise_are_a_tie(count):
    decisions = [decided([100] * count, 0.2, seed)[0] for seed in range(200)]
    assert statistics.fmean(len(decision.ties) == count - 1 for decision in decisions) > 0.9
    assert statistics.fmean(decision.best.prefetch == 0 for decision in decisions) > 0.95


def test_a_real_gap_is_no_tie():
    for seed in range(50):
        decision, _ = decided([90, 100, 50], 0.02, seed)
        assert (decision.best.prefetch, decision.ties) == (1, [])


def test_a_gain_of_one_percent_is_not_worth_memory():
    decision, _ = decided([100, 101], 0)
    assert (decision.best.prefetch, [tie.prefetch for tie in decision.ties]) == (0, [1])


def test_one_disturbed_trial_does_not_set_the_reported_rate():
    ranking, point = Ranking(), Point("1MiB", 1, 1, 1, "host")
    for phase, rate in (("search", 102), ("repeat", 100), ("confirm", 60)):
        ranking.add(Trial(point, phase, "ok", rate, "read"))
    assert ranking.typical_rate(point) == pytest.approx(100)


def test_a_machine_that_warms_up_does_not_favour_what_is_timed_last():
    decision, machine = decided([100, 100, 100], 0, drift=0.01)
    assert (decision.best.prefetch, len(decision.ties)) == (0, 2)
    assert (machine.trials[-1].point, machine.trials[-1].phase) == (decision.best, "confirm")


def test_a_winner_that_fails_its_confirmation_gives_way():
    class Unreliable(Listed):
        def measure(self, point, phase, reason, floor=0.0):
            if (point.prefetch, phase) == (1, "confirm"):
                return Trial(point, phase, "out_of_memory")
            return super().measure(point, phase, reason, floor)

    machine = Unreliable([50, 100], 0)
    assert search(machine, machine).best.prefetch == 0


def modelled(batch_mib, prefetch, readers):
    """A made-up machine, in GB/s: a decoder with 50 ms of latency, and readers that contend beyond twelve."""
    limits = {"decode": batch_mib * (prefetch + 1) / 50, "read": 3 * min(readers, 24 - readers)}
    rate, point = min(limits.values()), Point(f"{batch_mib}MiB", prefetch, readers, 1, "device")
    return point.settings() | {
        "status": "ok",
        "bottleneck": min(limits, key=limits.get),
        "rates": [rate * 0.99, rate * 1.01],
        "cost_seconds": 1,
        "memory_bytes": batch_mib * (prefetch + 1),
    }


def test_at_the_memory_limit_fewer_and_larger_batches_are_soon_tried(tmp_path):
    grid = itertools.product((256, 512, 1024), (2, 5, 11), (8, 12, 16))
    points = [modelled(*own) | {"bottleneck": "read"} for own in grid if own[0] * (own[1] + 1) <= 6144]
    saved = {"points": points, "rule_of_thumb": modelled(512, 11, 12)}
    (tmp_path / "model.json").write_text(json.dumps(saved))
    recording = replay.Recording(tmp_path / "model.json")
    replay.by_headrace(recording, evaluator := replay.ReplayEvaluator(recording, 5, 0))
    assert ("1024MiB", 5) in {(trial.point.batch_size, trial.point.prefetch) for trial in evaluator.trials}


def test_the_bottleneck_leads_from_a_poor_start_to_the_top(tmp_path):
    pytest.importorskip("optuna")
    grid = itertools.product((32, 64, 128, 256, 512), (0, 1, 3, 7), (2, 4, 8, 12, 16, 20))
    points = [modelled(*own) for own in grid]
    saved = {"points": points, "rule_of_thumb": modelled(64, 1, 4), "grid_seconds": len(points)}
    (tmp_path / "model.json").write_text(json.dumps(saved))
    recording = replay.Recording(tmp_path / "model.json")
    means = {
        name: statistics.fmean(replay.outcomes(recording, method, 0.2, 8))
        for name, method in replay.METHODS.items()
    }
    assert means["headrace"] == max(means.values()) >= 0.95


class NeverRefusing(replay.ReplayEvaluator):
    """It runs every trial that it is asked for, so that only the search can keep to the time."""

    def __init__(self, recording, allowed_seconds, seed):
        super().__init__(recording, math.inf, seed)
        self.allowed_seconds, self.shares_at_start = allowed_seconds, []

    def spent_share(self):
        return self.spent_seconds / self.allowed_seconds

    def measure(self, point, phase="search", reason="", floor=0.0):
        self.shares_at_start.append((phase, self.spent_share()))
        return super().measure(point, phase, reason, floor)


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_a_replayed_search_stops_by_itself_in_time_to_confirm_its_winner(path):
    recording = replay.Recording(path)
    for seed in range(20):
        evaluator = NeverRefusing(recording, share_for(recording) * recording.saved["grid_seconds"], seed)
        best = replay.by_headrace(recording, evaluator)
        assert max(share for phase, share in evaluator.shares_at_start if phase != "confirm") < 0.9
        confirmed = [trial.point for trial in evaluator.trials if trial.phase == "confirm"]
        assert best in confirmed
        assert len(confirmed) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
@pytest.mark.parametrize("from_anywhere", [False, True])
def test_a_replayed_search_comes_within_five_percent_of_the_best(path, from_anywhere):
    recording = replay.Recording(path)
    seeds = 128 if from_anywhere else 500  # Fewer cannot tell nine times in ten from the remote grid's 92%.
    shares = replay.outcomes(recording, replay.by_headrace, share_for(recording), seeds, from_anywhere)
    assert sum(map(bool, recording.rates.values())) >= 60
    assert statistics.fmean(shares) >= 0.95
    assert statistics.fmean(share >= 0.95 for share in shares) >= (0.75 if from_anywhere else 0.9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["h100-decode", "h100-read-fast-host", "remote", "tight", "tunable"])
def test_a_replayed_search_ends_in_a_quarter_of_a_minute_just_where_the_defaults_are_best(name):
    recording = replay.Recording(RECORDINGS[0].with_stem(name))
    evaluators = [replay.ReplayEvaluator(recording, 60, seed) for seed in range(40)]
    early = [search(recording, own).ended_early and own.spent_share() < 0.25 for own in evaluators]
    assert (
        statistics.fmean(early) >= 0.9
        if recording.share_of_the_best(recording.default) > 0.95
        else not any(early)
    )


def hill(tmp_path, top):
    """A flat machine with 4% of noise, on which twice the default's prefetch is `top` times as fast."""
    grid = itertools.product((64, 128, 256, 512, 1024), (0, 1, 3, 7, 15), (2, 4, 8, 12, 16))
    rates = {own: top if own[1] > 3 else 1 for own in grid}
    points = [modelled(*own) | {"rates": [rate * 0.972, rate * 1.028]} for own, rate in rates.items()]
    (tmp_path / "flat.json").write_text(json.dumps({"points": points, "rule_of_thumb": modelled(256, 3, 8)}))
    return replay.Recording(tmp_path / "flat.json")


@pytest.mark.slow
@pytest.mark.parametrize(("top", "least", "most"), [(1, 0.9, 1), (1.02, 0.8, 1), (1.15, 0, 0.05)])
def test_the_search_ends_early_only_where_the_defaults_are_fine(tmp_path, top, least, most):
    recording = hill(tmp_path, top)
    evaluators = [replay.ReplayEvaluator(recording, 160, seed) for seed in range(100)]
    early = [search(recording, own).ended_early and own.spent_share() < 0.2 for own in evaluators]
    assert least <= statistics.fmean(early) <= most


def test_the_uncertainty_holds_the_true_ratio_nineteen_times_in_twenty():
    first, second, held = Point("1MiB", 1, 1, 1, "host"), Point("1MiB", 2, 1, 1, "host"), []
    luck = random.Random(0)
    for _ in range(400):
        ranking = Ranking()
        for point, rate in [(first, 150), (second, 100)] * 4:
            ranking.add(Trial(point, "repeat", "ok", rate * luck.lognormvariate(0, 0.06), "read"))
        ratio = ranking.typical_rate(first) / ranking.typical_rate(second)
        held.append(abs(math.log(ratio / 1.5)) <= ranking.uncertainty(first, second))
    assert 0.92 <= statistics.fmean(held) <= 0.99


def test_a_search_that_has_no_time_for_a_first_look_says_so(tmp_path):
    recording = hill(tmp_path, 1)
    decision = search(recording, replay.ReplayEvaluator(recording, 5, 0))
    assert (decision.ended_early, decision.cut_short) == (False, True)
