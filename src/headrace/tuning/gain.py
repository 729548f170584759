"""What the winner gains over the defaults, how sure that is, and when the sweep has paid for itself."""

import math
from dataclasses import replace

from headrace.engine.card import Card
from headrace.tuning.search.ranking import SMALLEST_GAP
from headrace.tuning.search.strategy import WORTH_TUNING, Decision
from headrace.tuning.timing.evaluator import LiveEvaluator

_PAIRS = 3
_PAIRS_UNTIL = 1.1
"""A share of the search's time, so that most of what is left goes to the diagnosis."""


def against_the_defaults(evaluator: LiveEvaluator, decision: Decision) -> Decision:
    """Time the defaults and the winner in turns, afresh, since the winner's earlier trials may have been lucky.

    The defaults take the place of a winner that turns out slower, unless the user listed values to choose from.
    """
    space, ranking, best = evaluator.space, decision.ranking, decision.best
    default = decision.timed(space, space.untuned)
    if default == best or not space.fits(default):
        return decision
    for _ in range(_PAIRS):
        if decision.ended_early or evaluator.spent_share() > _PAIRS_UNTIL:
            break
        trial = evaluator.measure(default, "default", "the defaults against the winner")
        if trial is None:
            break
        ranking.add(trial)
        if trial := evaluator.measure(best, "confirm", "the winner against the defaults"):
            ranking.add(trial)
    if not ranking.count(default) and not ranking.is_barred(default):
        with evaluator.time_budget.overtime():
            ranking.add(evaluator.run(default, "default", "the defaults", evaluator.seconds))
    if space.default and default in ranking.ranked():
        is_slower = ranking.typical_rate(best) < (1 - SMALLEST_GAP) * ranking.typical_rate(default)
        if is_slower or ranking.is_barred(best):
            return replace(decision, best=default, ties=[])
    return decision


def describe_gain(evaluator: LiveEvaluator, decision: Decision) -> Card:
    """`speedup_uncertainty` is half the width of an interval that holds the speed-up 19 times in 20."""
    ranking, best = decision.ranking, decision.best
    default = decision.timed(evaluator.space, evaluator.space.untuned)
    if not ranking.count(default):
        unknown = ("default", "default_bytes_per_second", "speedup", "speedup_uncertainty")
        return dict.fromkeys(unknown) | {"beats_default": False, "defaults_are_fine": False}
    default_rate = ranking.typical_rate(default)
    speedup = ranking.typical_rate(best) / default_rate
    uncertainty = speedup * math.sinh(ranking.uncertainty(best, default))
    return {
        "default": {"settings": default.keywords(), "bytes_per_second": default_rate},
        "default_bytes_per_second": default_rate,
        "speedup": speedup,
        "speedup_uncertainty": uncertainty,
        "beats_default": math.log(speedup) > max(ranking.uncertainty(best, default), SMALLEST_GAP),
        "defaults_are_fine": speedup <= WORTH_TUNING,
    }


def describe_payback(card: Card, timed_bytes: float) -> Card:
    """What a run saves, and after how many that equals all that the sweep took. None where no gain is shown."""
    if card["defaults_are_fine"] or not card["beats_default"]:
        return {"saved_seconds": None, "payback_runs": None}
    saved_seconds = timed_bytes / card["default_bytes_per_second"] - timed_bytes / card["bytes_per_second"]
    runs = math.ceil((card["seconds"] + card["startup_seconds"]) / saved_seconds)
    return {"saved_seconds": saved_seconds, "payback_runs": runs}
