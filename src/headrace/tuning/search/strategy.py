"""Choosing trials: climb where the bottleneck points, race the close ones, and confirm the winner.

It knows nothing of engines or clocks, so a recorded sweep can stand in for a machine.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from headrace.tuning.search.ranking import SMALLEST_GAP, Ranking
from headrace.tuning.search.trials import Phase, Point, Trial

_REPEAT_LISTED_UNTIL, _CLIMB_UNTIL, _RACE_UNTIL = 0.4, 0.6, 0.88
"""Shares of the search's time."""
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


def search(space: Space, evaluator: Evaluator) -> Decision | None:
    """Find the best point of a space; None if no trial succeeds."""
    return _Search(space, evaluator).decide()


class _Search:
    def __init__(self, space: Space, evaluator: Evaluator) -> None:
        self.space, self.evaluator, self.ranking = space, evaluator, Ranking()
        self._tried: set[Hashable] = set()

    def decide(self) -> Decision | None:
        untimed = self._time_listed()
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
        return Decision(best, ties, self.ranking, untimed)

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

    def _climb(self) -> None:
        last: Move | None = None
        while self.evaluator.spent_share() < _CLIMB_UNTIL:
            leader = self.ranking.ranked()[0]
            candidate = self._next_candidate(last)
            if not candidate:
                return
            point, move, reason = candidate
            self._measure(point, "search", reason, _DROP_BELOW * self.ranking.rate(leader))
            last = move if self.ranking.ranked()[0] == point else None

    def _next_candidate(self, last: Move | None) -> tuple[Point, Move | None, str] | None:
        for point, move, reason in self._candidates(last):
            if self.space.effect(point) not in self._tried:
                return point, move, reason
        return None

    def _candidates(self, last: Move | None) -> Iterator[tuple[Point, Move | None, str]]:
        """Points to try, each with its move and its reason, the most promising first."""
        leader, *others = self.ranking.ranked()
        for point in self.space.alternatives(leader):
            yield point, None, "another starting point"
        if last:
            yield from self._around(leader, [last], "that helped")
        yield from self._remedies(leader)
        yield from self._around(leader, _COARSE_MOVES, "near the leader")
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
        moves = _REMEDIES["device decode" if (stage, point.decode) == ("decode", "device") else stage]
        return self._around(point, moves, f"{stage} was the limit")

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
