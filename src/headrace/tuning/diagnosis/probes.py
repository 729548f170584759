"""Why the winner is no faster: each stage timed alone, and the job timed with one thing changed."""

import functools
import math
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from headrace.devices.allocator import release_freed_memory
from headrace.devices.interface import Device
from headrace.devices.machine import find_machine, open_device
from headrace.engine import publish
from headrace.engine.pipeline.engine import Engine
from headrace.engine.pipeline.transfer import SlabSource
from headrace.engine.planning.memory import budget_of
from headrace.engine.planning.schedule import Schedule
from headrace.errors import BudgetError, DeviceMemoryError, WorkloadError
from headrace.settings import Settings
from headrace.tuning.diagnosis.single_stage import PageableSlabs, repeating_only
from headrace.tuning.search.trials import Point
from headrace.tuning.timing import page_cache
from headrace.tuning.timing.evaluator import LiveEvaluator
from headrace.tuning.timing.readers_alone import ReadRate, time_reading
from headrace.tuning.timing.sample import Loop, Sample
from headrace.tuning.timing.timer import WAVES, Timer, Timing
from headrace.units import MiB

_LONGEST_PROBE_SECONDS = 0.5
_COLD_BYTES = 512 * MiB
"""At most about this much of a cached store is dropped from the cache, and then read back."""
_LINK_COPIES = 16
_NEGLIGIBLE = 0.01


@dataclass
class Diagnosis:
    """All rates are of the job's input. What the budget did not reach is absent."""

    ceilings: dict[str, float] = field(default_factory=dict)
    resident: float | None = None
    serial: float | None = None
    pageable: float | None = None
    on_cpu: float | None = None
    reading: dict[str, float] = field(default_factory=dict)
    """The rates of the readers alone, `cached` and `uncached`."""
    link: dict[str, float] | None = None


class Probes:
    """Fills in `diagnosis`, by timing engines in this process on the first device.

    For several workers, the rate of a stage that each has to itself is multiplied by their number.
    """

    def __init__(self, evaluator: LiveEvaluator, best: Point, timing: Timing) -> None:
        self._evaluator, self._best, self._timing = evaluator, best, timing
        self._time_budget, self._trial_runner = evaluator.time_budget, evaluator.trial_runner
        self._step, self._schedule = evaluator.space.step_of(best.params), evaluator.space.schedule(best)
        self._machine, self._settings = evaluator.space.machine, evaluator.space.settings.replace(cache=None)
        self._counts = timing.metrics.total().counts
        self._seconds = min(evaluator.seconds, _LONGEST_PROBE_SECONDS)
        self._devices = (
            best.workers if self._machine.kind == "cpu" else min(best.workers, len(self._machine.devices))
        )
        self.diagnosis = Diagnosis()

    @property
    def _device(self) -> Device:
        return open_device(self._machine.devices[0])

    def ceilings(self) -> None:
        self._probe(self._reading, self._computing, self._writing, self._decoding, self._link)

    def comparisons(self) -> None:
        self._probe(self._serial, self._resident, self._other_cache, self._pageable, self._on_cpu)

    def _probe(self, *probes: Callable[[], None]) -> None:
        if self._machine.workers:  # A cluster's devices are not here.
            return
        for probe in probes:
            if self._time_budget.left_seconds > 2 * self._seconds:
                with suppress(BudgetError, DeviceMemoryError, _OutOfTimeError):
                    probe()
                release_freed_memory()

    def _reading(self) -> None:
        uncached = self._trial_runner.uncached
        chunks = self._chunks(2 * self._seconds * self._timing.steady_bytes_per_second)
        if uncached:
            page_cache.evict(page_cache.files_of(chunks))
        reading = self._read(chunks, repeat=not uncached)
        rate = self.diagnosis.reading["uncached" if uncached else "cached"] = self._input_rate(reading)
        shares = {"read": 1 - reading.decode_share, "decode": reading.decode_share}
        self.diagnosis.ceilings |= {
            stage: rate / share for stage, share in shares.items() if share > _NEGLIGIBLE
        }

    def _other_cache(self) -> None:
        chunks = self._chunks(min(self._seconds * self._timing.steady_bytes_per_second, _COLD_BYTES))
        files = page_cache.files_of(chunks)
        if not files or not self.diagnosis.reading:
            return
        if self._trial_runner.uncached:
            self._read(chunks, seconds=min(4 * self._seconds, self._time_budget.left_seconds / 2))
            if page_cache.cached_share(files) != 0:
                self.diagnosis.reading["cached"] = self._input_rate(self._read(chunks, repeat=True))
        elif page_cache.size_bytes(files) <= 4 * _COLD_BYTES:
            page_cache.evict(files)
            if page_cache.cached_share(files) == 0:  # Pages that are not yet on the disk stay.
                self.diagnosis.reading["uncached"] = self._input_rate(self._read(chunks))
            page_cache.restore(files)

    def _computing(self) -> None:
        self.diagnosis.ceilings["compute"] = self._rate_on_all_devices({"compute"})

    def _decoding(self) -> None:
        if self._schedule.decode == "device":
            self.diagnosis.ceilings["decode"] = self._rate_on_all_devices({"decode"})

    def _writing(self) -> None:
        if self._step.layout.arrays:
            timing = self._time_stages({"write"})
            seconds = {stage: timing.metrics.total().seconds[stage] for stage in ("download", "write")}
            rate = timing.steady_bytes_per_second * self._best.workers * sum(seconds.values())
            self.diagnosis.ceilings |= {stage: rate / spent for stage, spent in seconds.items() if spent}

    def _resident(self) -> None:
        if self._step.layout.arrays:
            self.diagnosis.resident = self._rate_on_all_devices({"compute", "write"})

    def _link(self) -> None:
        device, size = self._device, self._schedule.slab_bytes
        if device.shares_host_memory or not self._counts["uploaded_bytes"]:
            return
        with device.bound(), device.stream("reader") as stream:
            slab, target = device.take_slab(size), device.empty(size, stream)
            start = stream.mark()
            for _ in range(_LINK_COPIES):
                stream.upload(target, 0, slab, size)
            end = stream.mark()
            end.wait()
            device.return_slab(slab)
            limit = _LINK_COPIES * size / (end.seconds() - start.seconds()) * self._devices
        ratio = self._counts["uploaded_bytes"] / self._counts["input_bytes"]
        self.diagnosis.ceilings["upload"] = limit / ratio
        self.diagnosis.link = {
            "limit_bytes_per_second": limit,
            "used_bytes_per_second": self._timing.steady_bytes_per_second * ratio,
        }

    def _serial(self) -> None:
        if self._schedule.lanes > 1 and self._best.workers == 1:
            self.diagnosis.serial = self._pipeline_rate(
                self._evaluator.space.schedule(replace(self._best, prefetch=0)), self._device
            )

    def _pageable(self) -> None:
        """Time the job with pageable slabs. The pinned ones stay in their cache meanwhile, so both must fit."""
        fits = 2 * self._schedule.host_bytes <= self._evaluator.space.scheduler(1).budget.host_bytes
        if not self._device.shares_host_memory and self._best.workers == 1 and fits:
            self.diagnosis.pageable = self._pipeline_rate(self._schedule, self._device, PageableSlabs())

    def _on_cpu(self) -> None:
        """Time the job on the CPU, if the plan's estimate gives the CPU a chance."""
        likely_rate = self._step.work.core_bytes_per_second * self._machine.cores
        if self._machine.kind == "cpu" or 2 * likely_rate < self._timing.bytes_per_second:
            return
        machine = find_machine("cpu")
        scheduler = self._step.scheduler(machine, budget_of(machine, self._settings))
        with suppress(WorkloadError):  # A workload may be written for the GPU alone.
            with self._time_budget.paused():  # The CPU code has yet to be compiled.
                least = scheduler.fit(Settings(batch_size="1B", prefetch=0))
                sample = Sample(self._step)
                self._time_engine(
                    Engine(sample.step, least, open_device("cpu"), self._settings), sample, Timer.warm_up
                )
            self.diagnosis.on_cpu = self._pipeline_rate(scheduler.fit(Settings()), open_device("cpu"))

    def _rate_on_all_devices(self, stages: Collection[str]) -> float:
        return self._time_stages(stages).steady_bytes_per_second * self._devices

    def _time_stages(self, stages: Collection[str]) -> Timing:
        """Time an engine that repeats only these stages, on one batch."""
        loop = Loop(self._step)
        publish.create_outputs(loop.step)
        only = functools.partial(repeating_only, stages)
        engine = Engine(loop.step, self._schedule, self._device, self._settings, change_stages=only)
        return self._time_engine(engine, loop, lambda timer: timer.time(self._seconds))

    def _pipeline_rate(self, schedule: Schedule, device: Device, slabs: SlabSource | None = None) -> float:
        least_bytes = min((WAVES + 1) * schedule.lanes * schedule.batch_bytes, 2 * self._timing.job_bytes)
        if 3 * least_bytes / self._timing.steady_bytes_per_second > self._time_budget.left_seconds:
            raise _OutOfTimeError
        rate = self._timing.steady_bytes_per_second
        sample = Sample(self._step)
        engine = Engine(sample.step, schedule, device, self._settings, slabs=slabs)
        timing = self._time_engine(engine, sample, lambda timer: timer.time(self._seconds, rate))
        return timing.bytes_per_second

    def _time_engine(self, engine: Engine, sample: Sample, measure: Callable[[Timer], Timing]) -> Timing:
        with closing(engine):
            before = functools.partial(self._trial_runner.prepare_page_cache, sample, engine.schedule)
            timer = Timer(engine, sample, engine.schedule, deadline=self._time_budget.deadline, before=before)
            timing = measure(timer)
            if timing.stopped:
                raise _OutOfTimeError
        return timing

    def _chunks(self, size_bytes: float) -> page_cache.Chunks:
        sample, batch = self._evaluator.sample(self._best), self._schedule.batch
        excerpts = sample.choose_excerpts(batch, math.ceil(size_bytes / self._schedule.batch_bytes), WAVES)
        return page_cache.chunks_under(
            self._step, (r for p in excerpts for r in sample.grid.batches(p, batch))
        )

    def _read(
        self, chunks: page_cache.Chunks, seconds: float | None = None, repeat: bool = False
    ) -> ReadRate:
        workers = self._best.workers
        schedule = replace(
            self._schedule,
            readers=self._schedule.readers * workers,
            host_bytes=self._schedule.host_bytes * workers,
        )
        return time_reading(self._step, schedule, chunks, seconds or self._seconds, repeat=repeat)

    def _input_rate(self, reading: ReadRate) -> float:
        return reading.decoded_bytes_per_second * self._counts["input_bytes"] / self._counts["decoded_bytes"]


class _OutOfTimeError(Exception):
    """The budget has no room for a probe."""
