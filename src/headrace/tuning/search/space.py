"""The settings that a sweep may try for one step on one machine."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from headrace.devices.machine import Machine
from headrace.engine.planning.grid import evened
from headrace.engine.planning.memory import budget_of
from headrace.engine.planning.schedule import Schedule, Scheduler
from headrace.engine.planning.step import Step
from headrace.errors import BudgetError
from headrace.settings import TUNED, Settings
from headrace.tuning.search.strategy import Move
from headrace.tuning.search.trials import Params, Point
from headrace.units import KiB, MiB, exact_bytes

if TYPE_CHECKING:
    from headrace.tuning.variants import Variants

Lists = Mapping[str, Sequence[Any]]
"""The values that the user gave for some of the tuned settings."""

_LANES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_READERS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128)
_SMALLEST_BATCH_BYTES = 256 * KiB
_SHORTEST_SECONDS = 0.002
"""Smaller batches are tried only where parts are small or the workload is slow."""


def nearest_step(ladder: Mapping[Any, float], now: float, factor: float) -> Any:
    """The value whose size is nearest to `now * factor`, of those on that side of `now`; else None."""
    beyond = [value for value, size in ladder.items() if (size - now) * (factor - 1) > 0]
    return min(beyond, key=lambda value: abs(math.log(ladder[value] / (now * factor))), default=None)


def other_values(candidates: Sequence[Any], now: Any, *, far: bool) -> list[Any]:
    """The next larger and smaller number, or with `far` all others. Words have no order, so all of them are near."""
    if far or any(isinstance(value, str) for value in candidates):
        return [value for value in candidates if value != now]
    larger, smaller = [value for value in candidates if value > now], [v for v in candidates if v < now]
    return sorted(larger)[:1] + sorted(smaller)[-1:]


class StepSpace:
    """`settings` holds what is not tuned. `most_in_flight_bytes`, by route, shrinks the starting points.

    `variants` has the step under other values of its parameters.
    """

    def __init__(
        self,
        step: Step,
        machine: Machine,
        settings: Settings,
        lists: Lists,
        most_in_flight_bytes: Mapping[str, float] | None = None,
        variants: "Variants | None" = None,
    ) -> None:
        self.step, self.machine, self.settings, self.lists = step, machine, settings, lists
        self._most_in_flight_bytes = most_in_flight_bytes or {}
        self._variants = variants
        self._default_params = variants.default if variants else ()
        self._schedulers: dict[tuple[int, Params], Scheduler] = {}
        self._schedules: dict[Point, Schedule] = {}
        self.usual_workers = machine.workers or len(machine.devices)

    def step_of(self, params: Params) -> Step:
        return self._variants.step(params) if self._variants and params else self.step

    def unload_others(self, point: Point) -> None:
        """Make room for this point's model."""
        if self._variants:
            self._variants.unload_others(point.params)

    def scheduler(self, workers: int, params: Params = ()) -> Scheduler:
        if (workers, params) not in self._schedulers:
            budget = budget_of(self.machine, self.settings, workers)
            self._schedulers[workers, params] = self.step_of(params).scheduler(self.machine, budget)
        return self._schedulers[workers, params]

    def schedule(self, point: Point) -> Schedule:
        """Raises `BudgetError` for a point that does not fit."""
        if point not in self._schedules:
            self._schedules[point] = self.scheduler(point.workers, point.params).fit(
                Settings(**point.settings())
            )
        return self._schedules[point]

    def unbounded(self, point: Point) -> Schedule:
        """What a point would need, whether or not it fits."""
        return self._unbounded_scheduler(point.workers, point.params).fit(Settings(**point.settings()))

    def fits(self, point: Point) -> bool:
        try:
            return bool(self.schedule(point))
        except BudgetError:
            return False

    @functools.cached_property
    def listed(self) -> list[Point]:
        combinations = itertools.product(*self.lists.values())
        return list(
            dict.fromkeys(
                self.starting_point(dict(zip(self.lists, values, strict=True))) for values in combinations
            )
        )

    @functools.cached_property
    def untuned(self) -> Point:
        """What a run does without a tuning, if it is given the sweep's single values and none of its lists."""
        fixed = {name: values[0] for name, values in self.lists.items() if len(values) == 1}
        # The sweep's cluster has no more workers than were listed.
        return self.rule_of_thumb({"workers": min(self.usual_workers, max(self.worker_counts()))} | fixed)

    @property
    def default(self) -> Point | None:
        return self.untuned if all(len(values) == 1 for values in self.lists.values()) else None

    def rule_of_thumb(self, given: Mapping[str, Any], params: Params = ()) -> Point:
        """What `run` does with these settings and no saved tuning. The point may not fit."""
        workers, params = given.get("workers", self.usual_workers), params or self._default_params
        try:
            schedule = self.scheduler(workers, params).fit(Settings(**given))
        except BudgetError:
            schedule = self._unbounded_scheduler(workers, params).fit(Settings(**given))
        size = given.get("batch_size") or self._named(schedule.batch_bytes)
        return Point(
            size, given.get("prefetch", schedule.prefetch), schedule.readers, workers, schedule.decode, params
        )

    def starting_point(self, given: Mapping[str, Any], params: Params = ()) -> Point:
        point = self.rule_of_thumb(given, params)
        most_bytes = self._most_in_flight_bytes.get(point.decode, math.inf)
        while self.fits(point) and self.in_flight_bytes(point) > most_bytes:
            smaller = None
            if "batch_size" not in given:
                smaller = self.moved(point, Move(batch=0.5))
            if not smaller and "prefetch" not in given and point.prefetch > 2:
                smaller = self.moved(point, Move(lanes=0.5))
            if not smaller:
                break
            point = smaller
        return point

    def alternatives(self, point: Point) -> list[Point]:
        given = {name: getattr(point, name) for name in TUNED if name in self.lists}
        routes = [] if "decode" in given else [{"decode": route} for route in ("host", "device")]
        counts = [] if "workers" in given else [{"workers": count} for count in self.worker_counts()]
        starts = (self.starting_point(given | change, point.params) for change in routes + counts)
        others = [other for other in starts if (other.decode, other.workers) != (point.decode, point.workers)]
        return [other for other in (self.rule_of_thumb(given), *others) if self.fits(other)]

    def retuned(self, point: Point, *, far: bool) -> list[tuple[Point, str]]:
        """Where a value needs more memory than the point leaves, the other settings start afresh."""
        variants, found = self._variants, []
        for key, now in point.params if variants else ():
            assert variants
            for value in other_values(variants.candidates[key], now, far=far):
                params = tuple((dict(point.params) | {key: value}).items())
                if not variants.is_usable(params):
                    continue
                other = replace(point, params=params)
                if not self.fits(other):
                    other = self.starting_point({name: getattr(point, name) for name in self.lists}, params)
                if self.fits(other):
                    found.append((other, f"{key}={value}"))
        return found

    def worker_counts(self) -> list[int]:
        doubling = {2**power for power in range(self.usual_workers.bit_length())}
        return sorted(self.lists.get("workers") or doubling | {self.usual_workers})

    def moved(self, point: Point, move: Move) -> Point | None:
        schedule = self.schedule(point)
        axes = (
            ("batch_size", self._batch_ladder, schedule.batch_bytes, move.batch),
            ("prefetch", self._prefetch_ladder, schedule.lanes, move.lanes),
            ("readers", self._reader_ladder(point.workers), point.readers, move.readers),
        )
        changes = {
            name: nearest_step(ladder, now, factor) for name, ladder, now, factor in axes if factor != 1
        }
        if None in changes.values():
            return None
        moved = replace(point, **changes)
        return moved if self.fits(moved) else None

    def effect(self, point: Point) -> Hashable:
        if not self.fits(point):
            return point
        schedule = self.schedule(point)
        return schedule.batch, schedule.lanes, schedule.readers, schedule.decode, point.workers, point.params

    def memory_bytes(self, point: Point) -> int:
        schedule = self.schedule(point)
        return (schedule.host_bytes + schedule.device_bytes) * point.workers

    def in_flight_bytes(self, point: Point) -> int:
        schedule = self.schedule(point)
        return schedule.batch_bytes * schedule.lanes * point.workers

    @functools.cached_property
    def _batch_ladder(self) -> dict[int | str, float]:
        """Unless they are listed, sizes that cut a part into equal batches."""
        if "batch_size" in self.lists:
            unbounded = self._unbounded_scheduler(1)
            return {
                size: unbounded.fit(Settings(batch_size=size)).batch_bytes
                for size in self.lists["batch_size"]
            }
        coverage, part = self.scheduler(1).coverage, self.step.layout.grid.part
        whole = coverage.bytes(part)
        smallest = min(
            _SMALLEST_BATCH_BYTES, whole / 16, self.step.work.core_bytes_per_second * _SHORTEST_SECONDS
        )
        halvings = range(int(whole / smallest).bit_length())
        sizes = {coverage.bytes(evened(coverage.box_of(whole / 2**n, part), part)) for n in halvings}
        return {self._named(size): size for size in sorted(sizes)}

    @functools.cached_property
    def _prefetch_ladder(self) -> dict[int, float]:
        cores = self.machine.cores
        lanes = {n for n in _LANES if n <= max(2 * cores, 16)}
        if self.machine.kind == "cpu":
            lanes.add(cores + 1)
        return {depth: depth + 1 for depth in self.lists.get("prefetch") or sorted(n - 1 for n in lanes)}

    def _reader_ladder(self, workers: int) -> dict[int, float]:
        cores = self.scheduler(workers).budget.cores
        remote = any("://" in variable.location for variable in self.step.work.variables)
        counts = {n for n in _READERS if remote or n <= max(2 * cores, 8)} | {cores}
        return {count: count for count in self.lists.get("readers") or sorted(counts)}

    def _named(self, size_bytes: int) -> str:
        """The shortest way to write a size that gives the same batch."""
        coverage, part = self.scheduler(1).coverage, self.step.layout.grid.part
        rounded = (max(round(size_bytes / unit), 1) * unit for unit in (MiB, KiB, 1))
        return exact_bytes(
            next(n for n in rounded if coverage.box_of(n, part) == coverage.box_of(size_bytes, part))
        )

    def _unbounded_scheduler(self, workers: int, params: Params = ()) -> Scheduler:
        budget = self.scheduler(workers, params).budget
        unbounded = replace(budget, host_bytes=1 << 62, device_bytes=budget.device_bytes and 1 << 62)
        return self.step_of(params).scheduler(self.machine, unbounded)
