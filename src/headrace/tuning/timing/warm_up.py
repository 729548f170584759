"""A sweep's start-up: workers start, code compiles, and a few small batches tell roughly how fast the job is."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from headrace.engine.planning.step import Step
from headrace.errors import DeviceMemoryError, WorkloadError
from headrace.jit.background import wait_for_compilers
from headrace.tuning.search.space import StepSpace
from headrace.tuning.search.trials import Point
from headrace.tuning.sweep import input_bytes
from headrace.tuning.timing import page_cache
from headrace.tuning.timing.readers_alone import time_reading
from headrace.tuning.timing.runner import TrialRunner
from headrace.tuning.timing.sample import Sample
from headrace.tuning.timing.timer import WAVES, Timing
from headrace.units import MiB, exact_bytes

_MEASURABLE_SECONDS = 0.05
_GROWTH = 8
_DEVICE_DECODING_GAIN = 6
_MOSTLY = 0.8
_READ_AHEAD_BYTES = 256 * MiB


@dataclass(frozen=True)
class WarmUp:
    bytes_per_second: float
    least_trial_seconds: float
    cache: str
    """What the real run will meet: `cached`, `uncached`, `remote` or `unknown`."""
    staging_seconds: float
    held_by_decoding: bool

    @property
    def uncached(self) -> bool:
        return self.cache == "uncached"

    def likely_rates(self) -> dict[str, float]:
        """The job's likely rate on each route. The warm-up decodes on the host where it may."""
        gain = _DEVICE_DECODING_GAIN if self.held_by_decoding else 1
        return {"host": self.bytes_per_second, "device": gain * self.bytes_per_second}


def run_warm_up(trial_runner: TrialRunner, space: StepSpace, budget_seconds: float = math.inf) -> WarmUp:
    """Stage any copy, start every kind of engine that the sweep may use, and time a few small batches."""
    staging_seconds = sum(
        _stage_copy(trial_runner, step) for step in trial_runner.prepared.steps if step.stages_a_copy
    )
    cached_share = page_cache.cached_share(page_cache.scattered_files(space.step))
    fitting = [point for point in space.listed if space.fits(point)]
    size = space.scheduler(1).coverage.cell_bytes
    by_route_and_workers = {
        (p.decode, p.workers): p for p in (*space.alternatives(fitting[0]), *reversed(fitting))
    }
    timings = {
        point: _time_wave(trial_runner, space, point, size, 1) for point in by_route_and_workers.values()
    }
    wait_for_compilers()
    # The device's decoder takes as long over a small batch as over a large one, so the host's tells more.
    point = min(timings, key=lambda point: (point.decode != "host", -point.workers))
    cache = _expected_cache_state(trial_runner, space, point, cached_share, timings[point])
    trial_runner = replace(trial_runner, uncached=cache == "uncached")
    timing = _time_wave(trial_runner, space, point, size, 1)
    if (
        timing.active_seconds < budget_seconds < _least_seconds(timing)
    ):  # One slow wave must not refuse a sweep.
        timing = min(timing, _time_wave(trial_runner, space, point, size, 1), key=_least_seconds)
    least_seconds = _least_seconds(timing)
    with suppress(DeviceMemoryError, MemoryError, WorkloadError):  # A trial will meet it, and record it.
        while timing.active_seconds < _MEASURABLE_SECONDS and size < space.schedule(point).batch_bytes:
            size *= _GROWTH
            timing = _time_wave(trial_runner, space, point, size, 2)
    return WarmUp(
        timing.input_bytes / timing.active_seconds,
        least_seconds,
        cache,
        staging_seconds,
        _slowest_stage(timing) == "decode",
    )


def _slowest_stage(wave: Timing) -> str:
    held = wave.metrics.total().held_seconds
    return max(held, key=held.__getitem__)


def _least_seconds(wave: Timing) -> float:
    return wave.active_seconds * (1 + min(WAVES, wave.job_bytes / wave.input_bytes))


def _time_wave(
    trial_runner: TrialRunner, space: StepSpace, point: Point, size_bytes: float, times: int
) -> Timing:
    """The last of some waves of batches of at most this size."""
    smaller = replace(point, batch_size=exact_bytes(max(round(size_bytes), 1)))
    if size_bytes < space.schedule(point).batch_bytes and space.fits(smaller):
        point = smaller
    sample = Sample(space.step_of(point.params))
    with trial_runner.open_timer(sample, space.schedule(point), point.workers) as timer:
        return [timer.warm_up() for _ in range(times)][-1]


def _stage_copy(trial_runner: TrialRunner, step: Step) -> float:
    sample, schedule = Sample(step), trial_runner.prepared.schedules[trial_runner.prepared.steps.index(step)]
    with trial_runner.open_timer(sample, schedule, trial_runner.prepared.workers) as timer:
        return timer.time_excerpts(range(step.layout.grid.parts_total)).metrics.seconds


def _expected_cache_state(
    trial_runner: TrialRunner, space: StepSpace, point: Point, cached_share: float | None, timing: Timing
) -> str:
    """Gives `WarmUp.cache`. A small store that is not cached is read now, as the first trial would."""
    step, counts = space.step, timing.metrics.total().counts
    stored_bytes = input_bytes(step) * counts["stored_bytes"] / counts["decoded_bytes"]
    if any("://" in variable.location for variable in step.work.variables):
        return "remote"
    if stored_bytes > trial_runner.prepared.machine.free_host_bytes:
        return "uncached"
    if cached_share is None or cached_share >= _MOSTLY:
        return "unknown" if cached_share is None else "cached"
    if stored_bytes > _READ_AHEAD_BYTES:
        return "uncached"
    regions = map(step.layout.grid.part_region, range(step.layout.grid.parts_total))
    time_reading(
        step, space.schedule(point), page_cache.chunks_under(step, regions), _MEASURABLE_SECONDS * 100
    )
    return "cached"
