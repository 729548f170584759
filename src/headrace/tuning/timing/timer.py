"""Timing an engine on a sample, and telling from that how long the whole job would take."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from headrace.engine.executors.runner import Runner, submit_parts
from headrace.engine.metrics.record import PartReport, Record
from headrace.engine.metrics.summary import Metrics
from headrace.engine.planning.schedule import Schedule
from headrace.tuning.timing.sample import Sample

WAVES = 4
"""A trial covers this many times its batches in flight, where the job has as many."""
_EXCERPTS = 8
_WARM_UP_PENALTY = 3  # A first wave allocates, and overlaps nothing.
_SMALL_JOB_SECONDS, _SMALL_JOB_REPEATS = 0.2, 5


@dataclass
class Timing:
    """One run through some excerpts."""

    job_bytes: float
    metrics: Metrics
    excerpts: list[int] = field(default_factory=list)
    """The excerpts that were committed."""
    input_bytes: float = 0.0
    batches: int = 0
    stopped: str = ""
    """`slow` or `late`, if it was given up."""

    def add(self, report: PartReport) -> None:
        self.metrics.add(report)
        self.excerpts.append(report.part)
        self.input_bytes += report.record.counts["input_bytes"]
        self.batches += round(report.record.counts["batches"])

    @property
    def is_whole(self) -> bool:
        return self.input_bytes >= 0.999999 * self.job_bytes

    @property
    def active_seconds(self) -> float:
        """From the first batch's start to the last one's end."""
        spans = [
            span for w in self.metrics.workers.values() for span in w.record.spans if span.stage != "commit"
        ]
        return max(span.end for span in spans) - min(span.start for span in spans)

    @property
    def steady_bytes_per_second(self) -> float:
        """The rate once the pipeline is full."""
        steady = sum(_steady_rate(worker.record) for worker in self.metrics.workers.values())
        return max(steady, self.input_bytes / self.metrics.seconds)

    @property
    def bytes_per_second(self) -> float:
        """The whole job's rate: it fills the pipeline as this timing did, and goes on at the steady rate."""
        if math.isinf(self.job_bytes):
            return self.steady_bytes_per_second
        rest_seconds = max(self.job_bytes - self.input_bytes, 0) / self.steady_bytes_per_second
        return self.job_bytes / (self.metrics.seconds + rest_seconds)

    @property
    def bottleneck(self) -> str:
        """The stage that limits the whole job, which fills and drains its pipeline only once."""
        shares = self.metrics.limiting_seconds()
        steady_seconds = self.input_bytes / self.steady_bytes_per_second
        once_seconds = min(self.metrics.seconds - steady_seconds, shares["overhead"])
        shares["overhead"] -= once_seconds * (1 - self.input_bytes / self.job_bytes)
        return max(shares, key=shares.__getitem__)


def _steady_rate(record: Record) -> float:
    """Each lane's pace from the end of its first batch until some lane runs dry, summed."""
    if not record.has_every_span:
        return record.counts["input_bytes"] / (record.last - record.first)
    ends: dict[tuple[int, int], float] = defaultdict(float)
    for span in record.spans:
        ends[span.part, span.batch] = max(ends[span.part, span.batch], span.end)
    lanes = defaultdict(list)
    for span in record.spans:
        if span.stage == "compute":
            lanes[span.track].append(ends[span.part, span.batch])
    first_dry = min(map(max, lanes.values()))
    batches_per_second = 0.0
    for lane_ends in map(sorted, lanes.values()):
        last = max(sum(end <= first_dry for end in lane_ends) - 1, 1)
        if last < len(lane_ends):
            batches_per_second += last / (lane_ends[last] - lane_ends[0])
    return batches_per_second * record.counts["input_bytes"] / record.counts["batches"]


class _Stop(Exception):
    """Ends a timing early. Its argument, if any, becomes `Timing.stopped`."""


@dataclass
class _RunnerWithDeadline:
    """A runner that gives up at a deadline."""

    runner: Runner
    deadline: float

    def submit(self, part: int) -> Future[PartReport]:
        return self.runner.submit(part)

    def check(self) -> None:
        self.runner.check()
        if time.perf_counter() > self.deadline:
            raise _Stop("late")

    def close(self) -> None:
        self.runner.close()


@dataclass(frozen=True)
class Timer:
    """Times a runner on excerpts of a sample. After a timing that was cut short, the runner can only be closed."""

    runner: Runner
    sample: Sample
    schedule: Schedule
    workers: int = 1
    deadline: float = math.inf
    """On the `time.perf_counter` clock."""
    before: Callable[[Sequence[int]], None] = lambda excerpts: None
    after: Callable[[Timing], None] = lambda timing: None
    """Called around each timing, off the clock."""

    @property
    def lanes(self) -> int:
        return self.schedule.lanes * self.workers

    def within(self, seconds: float) -> "Timer":
        """The same timer, but it gives up this long from now at the latest."""
        return replace(self, deadline=min(self.deadline, time.perf_counter() + seconds))

    def warm_up(self) -> Timing:
        """A batch for every lane, so that buffers and slabs exist."""
        return self.time_excerpts(
            [
                *self.sample.witnesses,
                *self.sample.choose_excerpts(self.schedule.batch, self.lanes, self.workers),
            ]
        )

    def choose_excerpts(self, batches: int) -> list[int]:
        return self.sample.choose_excerpts(self.schedule.batch, batches, _EXCERPTS * self.workers)

    def time(self, seconds: float, likely_rate: float = math.inf, floor: float = 0.0) -> Timing:
        """Warm up, then stream for about this long. A timing that stays below the rate `floor` is given up."""
        timing = self.warm_up()
        if timing.stopped:
            return timing
        rate = min(likely_rate, _WARM_UP_PENALTY * timing.input_bytes / timing.active_seconds)
        while True:
            count = max(math.ceil(rate * seconds / self.schedule.batch_bytes), WAVES * self.lanes)
            excerpts = self.choose_excerpts(count)
            timing = self.time_excerpts(excerpts, seconds, floor)
            if timing.is_whole:
                return self._typical(timing, excerpts, min(seconds, _SMALL_JOB_SECONDS))
            if timing.stopped or timing.metrics.seconds > seconds / 2:
                return timing
            rate = max(timing.steady_bytes_per_second, 2 * rate)

    def time_excerpts(self, excerpts: Sequence[int], seconds: float = math.inf, floor: float = 0.0) -> Timing:
        self.sample.clear()
        self.before(excerpts)
        timing, begun = Timing(self.sample.input_bytes, Metrics(lanes=self.lanes)), time.perf_counter()

        def done(report: PartReport) -> None:
            timing.metrics.seconds = elapsed = time.perf_counter() - begun
            timing.add(report)
            if len(timing.excerpts) == len(excerpts):
                return
            if elapsed > seconds and timing.batches >= WAVES * self.lanes:
                raise _Stop
            can_judge = floor and elapsed > seconds / 4 and timing.batches >= 2 * self.lanes
            if can_judge and timing.steady_bytes_per_second < floor:
                raise _Stop("slow")

        try:  # Excerpts are shorter than parts, so more of them must be at hand to hide their commits.
            window = self.workers * (self.schedule.lanes + 2 + _EXCERPTS)
            submit_parts(_RunnerWithDeadline(self.runner, self.deadline), excerpts, done, window)
        except _Stop as stop:
            timing.stopped = str(stop)
        self.after(timing)
        return timing

    def _typical(self, first: Timing, excerpts: Sequence[int], seconds: float) -> Timing:
        """The median of a few timings of a job that ends at once."""
        timings = [first]
        while (
            len(timings) < _SMALL_JOB_REPEATS and sum(timing.metrics.seconds for timing in timings) < seconds
        ):
            timing = self.time_excerpts(excerpts)
            if timing.stopped:
                break
            timings.append(timing)
        return sorted(timings, key=lambda timing: timing.metrics.seconds)[(len(timings) - 1) // 2]
