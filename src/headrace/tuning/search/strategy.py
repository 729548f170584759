"""Choosing trials: climb where the bottleneck points, race the close ones, and confirm the winner.

It knows nothing of engines or clocks, so a recorded sweep can stand in for a machine.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from headrace.tuning.search.ranking import SMALLEST_GAP, Ranking
from headrace.tuning.search.trials import Phase, Point, Trial

WORTH_TUNING = 1.05
"""Where nothing is faster than the defaults by more than this factor, they are fine."""
_CLEAR_GAIN = 1.25
_CHALLENGES = 7
"""How often a point must beat the defaults by a small gain before that is believed."""
_FURTHER_STEPS = 2
_CHALLENGE_UNTIL, _REPEAT_LISTED_UNTIL, _CLIMB_UNTIL, _RACE_UNTIL = 0.3, 0.4, 0.6, 0.88
"""Shares of the search's time."""
_STEEP_GAIN, _STEEP_TRIALS = 1.1, 4
_DROP_BELOW = 0.75
_WORTH_A_CLIMB = 0.75
"""The share of the leader's rate that the best point of another route or worker count must reach."""
_LEAST_REPEATS, _MOST_REPEATS = 3, 8
_SETTLED_MARGIN = 0.035


class Move(NamedTuple):
    """Factors on the batch size, the batches in flight and the readers."""

    batch: float = 1
    lanes: float = 1
    readers: float = 1

    def __str__(self) -> str:
        words = ("smaller", "larger", "batches"), ("less", "more", "prefetch"), ("fewer", "more", "readers")
        changes = [
            f"{up if factor > 1 else down} {noun}"
            for factor, (down, up, noun) in zip(self, words, strict=True)
            if factor != 1
        ]
        return " and ".join(changes)


_LARGER, _SMALLER = Move(batch=2), Move(batch=0.5)
_DEEPER, _SHALLOWER = Move(lanes=2), Move(lanes=0.5)
_MORE, _FEWER = Move(readers=2), Move(readers=0.7)
_FINER, _COARSER = Move(batch=0.5, lanes=2), Move(batch=2, lanes=0.5)
_COARSE_MOVES = (_LARGER, _DEEPER, _FEWER, _MORE, _SMALLER, _FINER, _COARSER, _SHALLOWER)
_FINE_MOVES = (Move(readers=0.85), Move(readers=1.2), Move(lanes=1.3), Move(lanes=0.75))
_LANE_FACTORS = (4, 3, 2, 1.5, 1.3, 1, 0.75, 0.5)
_REMEDIES = {
    # Readers that contend for memory or the GIL look like slow storage.
    "read": (Move(2, 2, 2), _MORE, _LARGER, _COARSER, _FEWER, _DEEPER),
    "decode": (_MORE, _DEEPER),
    "device decode": (Move(batch=2, lanes=2), _LARGER, _DEEPER, _COARSER),
    "upload": (_DEEPER, _FEWER),
    "compute": (_DEEPER, _SMALLER, _LARGER),
    "download": (_LARGER, _DEEPER),
    "write": (_MORE, _DEEPER),  # The writers follow the readers in number.
    "overhead": (_LARGER, _SMALLER),
}


class Space(Protocol):
    @property
    def listed(self) -> Sequence[Point]:
        """Each combination of the user's lists, with the rule of thumb for the other settings."""

    @property
    def default(self) -> Point | None:
        """What a run does without a tuning; None where the user listed values to choose from."""

    def retuned(self, point: Point, *, far: bool) -> Sequence[tuple[Point, str]]:
        """Points with the next value of one `Tunable`, or with `far` any other value. Each has it in words."""

    def moved(self, point: Point, move: Move) -> Point | None:
        """The nearest point in that direction, if there is one that fits the budgets."""

    def alternatives(self, point: Point) -> Sequence[Point]:
        """The rule of thumb, and starting points on the other decode route and worker counts."""

    def effect(self, point: Point) -> Hashable:
        """Equal for points that run alike."""

    def memory_bytes(self, point: Point) -> int: ...


class Evaluator(Protocol):
    def measure(self, point: Point, phase: Phase, reason: str, floor: float = 0.0) -> Trial | None:
        """A trial of the point, or None if there is no time. One below the rate `floor` may be dropped."""

    def spent_share(self) -> float:
        """The share that is spent of the time that the search may take."""


@dataclass(frozen=True)
class Decision:
    best: Point
    ties: list[Point]
    ranking: Ranking
    untimed: int
    """Listed points that the budget did not reach."""
    ended_early: bool = False
    """Whether a first look found that the defaults are fine."""
    cut_short: bool = False
    """Whether the time ran out with steps from the leader still untried."""

    def timed(self, space: Space, point: Point) -> Point:
        return _timed(self.ranking, space, point)


def _timed(ranking: Ranking, space: Space, point: Point) -> Point:
    """The ranked point that runs as this one does, or else this one."""
    return next((other for other in ranking.ranked() if space.effect(other) == space.effect(point)), point)


def search(space: Space, evaluator: Evaluator) -> Decision | None:
    """Find the best point of a space; None if no trial succeeds."""
    return _Search(space, evaluator).decide()


class _Search:
    def __init__(self, space: Space, evaluator: Evaluator) -> None:
        self.space, self.evaluator, self.ranking = space, evaluator, Ranking()
        self._tried: set[Hashable] = set()
        self._last_move: Move | None = None
        """The move that gave the leader, if it was the latest."""

    def decide(self) -> Decision | None:
        untimed = self._time_listed()
        if self._defaults_are_fine():
            return self._early_decision()
        return self._full_search(untimed)

    def _full_search(self, untimed: int) -> Decision | None:
        climbed = None
        while self.ranking.ranked() and self.ranking.ranked()[0] != climbed:
            self._climb()
            climbed = self.ranking.ranked()[0]
            self._race()
        confirmed: set[Point] = set()
        while self.ranking.ranked():
            best = self._ties()[0]
            if best in confirmed:
                break
            confirmed.add(best)
            self._measure(best, "confirm", "the winner, afresh")
        if not self.ranking.ranked():
            return None
        best, *ties = self._ties()
        cut_short = self.evaluator.spent_share() >= _CLIMB_UNTIL and any(
            self._is_untried(point) for point, _, _ in self._steps_from(self.ranking.ranked()[0])
        )
        return Decision(best, ties, self.ranking, untimed, cut_short=cut_short)

    def _measure(self, point: Point, phase: Phase, reason: str, floor: float = 0.0) -> Trial | None:
        self._tried.add(self.space.effect(point))
        if trial := self.evaluator.measure(point, phase, reason, floor):
            self.ranking.add(trial)
        return trial

    def _time_listed(self) -> int:
        """Time the listed points to the end, since the user asked for them. Returns how many were not reached."""
        listed = self.space.listed
        reason = "listed" if len(listed) > 1 else "the starting point"
        trials = [self._measure(point, "search", reason) for point in listed]
        if len(listed) == 1 and trials[0] and trials[0].status == "out_of_memory":
            self._shrink(listed[0])
        for point in self.ranking.ranked() if len(listed) > 1 else ():
            if self.evaluator.spent_share() < _REPEAT_LISTED_UNTIL:
                self._measure(point, "repeat", reason)
        return trials.count(None)

    def _shrink(self, point: Point) -> None:
        while smaller := self.space.moved(point, _SMALLER) or self.space.moved(point, _SHALLOWER):
            point = smaller
            trial = self._measure(point, "search", "the last trial ran out of memory")
            if not trial or trial.status != "out_of_memory":
                return

    def _defaults_are_fine(self) -> bool:
        """A first look: one step from the defaults in every direction. It ends as soon as one is worth taking."""
        default = self._timed_default()
        if default is None:
            return False
        if not self._none_beats(default, self._steps_from(default)):
            return False
        for _ in range(_FURTHER_STEPS):  # Small gains may add up.
            leader = self.ranking.ranked()[0]
            untried = (step for step in self._steps_from(leader) if self._is_untried(step[0]))
            if self.ranking.gap(default) > SMALLEST_GAP and not self._none_beats(
                default, itertools.islice(untried, 1)
            ):
                return False
        if self.ranking.count(default) < _LEAST_REPEATS - 1:
            self._measure(default, "repeat", "the defaults")
        return not self._is_beaten(default)

    def _timed_default(self) -> Point | None:
        """A short budget starts from smaller batches than the defaults, and then there is no first look."""
        default = self.space.default and _timed(self.ranking, self.space, self.space.default)
        return default if default in self.ranking.ranked() else None

    def _none_beats(self, default: Point, steps: Iterator[tuple[Point, Move | None, str]]) -> bool:
        for point, move, reason in steps:
            if not self._is_untried(point):
                continue
            if self.evaluator.spent_share() >= _CLIMB_UNTIL:
                return False
            self._measure(point, "search", reason, _DROP_BELOW * self.ranking.rate(default))
            if self._is_beaten(default):
                self._last_move = move if self.ranking.ranked()[:1] == [point] else None
                return False
        return True

    def _is_beaten(self, default: Point) -> bool:
        """Repeat the leader and the defaults in turns, until its gain is believed or has gone."""
        ranking = self.ranking
        while not ranking.is_barred(default) and ranking.gap(default) > math.log(WORTH_TUNING):
            leader = ranking.ranked()[0]
            is_clear = ranking.gap(default) > min(ranking.margin(default), math.log(_CLEAR_GAIN))
            point = min(default, leader, key=ranking.count)
            count = ranking.count(point)
            if is_clear or count >= _CHALLENGES or self.evaluator.spent_share() >= _CHALLENGE_UNTIL:
                return True
            self._measure(point, "repeat", "the leader against the defaults")
            if ranking.count(point) == count:
                return True
        return ranking.is_barred(default)

    def _early_decision(self) -> Decision | None:
        """The defaults win, unless the leader is shown to be faster."""
        default, close = self._timed_default(), self.ranking.contenders()
        best = default if default and default in close else close[0]
        self._measure(best, "confirm", "the winner, afresh")
        if self.ranking.is_barred(best):
            return self._full_search(0)
        return Decision(best, [], self.ranking, 0, ended_early=True)

    def _is_untried(self, point: Point) -> bool:
        return self.space.effect(point) not in self._tried

    def _climb(self) -> None:
        """While it still gains much, the climb also takes the time of the race."""
        rates: list[float] = []
        while True:
            leader = self.ranking.ranked()[0]
            rates.append(self.ranking.rate(leader))
            is_steep = rates[-1] > _STEEP_GAIN * rates[-_STEEP_TRIALS - 1 :][0]
            if self.evaluator.spent_share() >= (_RACE_UNTIL if is_steep else _CLIMB_UNTIL):
                return
            candidate = next((step for step in self._candidates() if self._is_untried(step[0])), None)
            if not candidate:
                return
            point, move, reason = candidate
            self._measure(point, "search", reason, _DROP_BELOW * self.ranking.rate(leader))
            self._last_move = move if self.ranking.ranked()[0] == point else None

    def _steps_from(self, point: Point, last: Move | None = None) -> Iterator[tuple[Point, Move | None, str]]:
        """Points one step away, each with its move and its reason, the most promising first."""
        for other in self.space.alternatives(point):
            yield other, None, "another starting point"
        if last:
            yield from self._around(point, [last], "that helped")
        for other, words in self.space.retuned(point, far=False):
            yield other, None, f"another value: {words}"
        yield from self._remedies(point)
        yield from self._around(point, _COARSE_MOVES, "near the leader")
        for other, words in self.space.retuned(point, far=True):
            yield other, None, f"another value: {words}"

    def _candidates(self) -> Iterator[tuple[Point, Move | None, str]]:
        leader, *others = self.ranking.ranked()
        yield from self._steps_from(leader, self._last_move)
        best_by_route_and_workers = {
            (point.decode, point.workers): point for point in reversed([leader, *others])
        }
        for point in best_by_route_and_workers.values():
            if self.ranking.rate(point) > _WORTH_A_CLIMB * self.ranking.rate(leader):
                yield from self._remedies(point)
        yield from self._around(leader, _FINE_MOVES, "near the leader")
        leanest = min(self.ranking.contenders(), key=self.space.memory_bytes)
        yield from self._around(leanest, (_SMALLER, _SHALLOWER), "to save memory")

    def _remedies(self, point: Point) -> Iterator[tuple[Point, Move, str]]:
        stage = self.ranking.bottlenecks[point]
        yield from self._at_the_memory_limit(point, stage)
        moves = _REMEDIES["device decode" if (stage, point.decode) == ("decode", "device") else stage]
        yield from self._around(point, moves, f"{stage} was the limit")

    def _at_the_memory_limit(self, point: Point, stage: str) -> Iterator[tuple[Point, Move, str]]:
        """Where more prefetch does not fit, other batch sizes, each with as much of it as does."""
        if self.space.moved(point, _DEEPER) or not self.space.moved(point, Move(batch=0.25, lanes=2)):
            return
        for batch in (0.5, 0.25, 1, 2) if stage == "compute" else (2, 1, 0.5):
            moves = [
                Move(batch, lanes) for lanes in _LANE_FACTORS if 1 <= batch * lanes <= 2 or lanes > 1 > batch
            ]
            yield from itertools.islice(self._around(point, moves, "memory was the limit"), 1)

    def _around(self, point: Point, moves: Sequence[Move], why: str) -> Iterator[tuple[Point, Move, str]]:
        for move in moves:
            if moved := self.space.moved(point, move):
                yield moved, move, f"{why}: {move}"

    def _race(self) -> None:
        """Repeats in rounds, so that a drift of the machine meets all contenders alike."""
        for number in range(_MOST_REPEATS + _LEAST_REPEATS):
            points = self._worth_repeating(with_leanest=number >= _LEAST_REPEATS - 1)
            for point in reversed(points) if number % 2 else points:
                if self.evaluator.spent_share() < _RACE_UNTIL:
                    self._measure(point, "repeat", "close to the leader")

    def _worth_repeating(self, with_leanest: bool) -> list[Point]:
        """The fastest contenders, and later the leanest too, while another repeat could tell something."""
        ranking = self.ranking
        close = ranking.contenders()
        if len(close) < 2:
            return [point for point in ranking.ranked()[:2] if ranking.count(point) < _LEAST_REPEATS]
        undecided = [
            p for p in close if ranking.count(p) < _MOST_REPEATS and ranking.margin(p) > _SETTLED_MARGIN
        ]
        leanest = sorted(undecided, key=self.space.memory_bytes)[:2] if with_leanest else []
        return list(dict.fromkeys(undecided[:3] + leanest))

    def _ties(self) -> list[Point]:
        """Leanest first. The winner may lie clearly behind the leader only once the race has failed to part them."""
        ranking, close = self.ranking, self.ranking.contenders()
        close.sort(key=lambda point: (self.space.memory_bytes(point), point.readers))
        winner, *heavier = itertools.dropwhile(
            lambda point: ranking.gap(point) > SMALLEST_GAP and ranking.count(point) < _MOST_REPEATS,
            close,
        )
        return [
            winner,
            *(point for point in heavier if ranking.count(point) > 1 or point == ranking.ranked()[0]),
        ]
