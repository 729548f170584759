"""From what the stages recorded to the figures of a run card. Nothing here runs while batches do."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from headrace.devices.cuda.nvml import Reading
from headrace.engine.metrics.record import STAGES, PartReport, Record, Span

BOTTLENECKS = ("read", "decode", "upload", "compute", "download", "write", "overhead")

_BUSY, _SATURATED = 0.6, 0.85
"""Between these shares of its time at work, a resource goes from never to always making batches queue."""
_READING_LIMIT = 1024


@dataclass
class WorkerMetrics:
    device: str
    record: Record = field(default_factory=Record)
    parts: int = 0
    peak_device_bytes: int = 0
    peak_host_bytes: int = 0
    readings: list[Reading] = field(default_factory=list)
    """Thinned out in a long run."""
    active_seconds: float = 0.0
    """From its first span to its last, in each step."""

    def add(self, other: "WorkerMetrics") -> None:
        self.record.add(other.record)
        self.parts += other.parts
        self.peak_device_bytes = max(self.peak_device_bytes, other.peak_device_bytes)
        self.peak_host_bytes = max(self.peak_host_bytes, other.peak_host_bytes)
        self.active_seconds += other.active_seconds
        self.readings += other.readings
        if len(self.readings) > _READING_LIMIT:
            del self.readings[1::2]


@dataclass
class Metrics:
    """What the workers recorded in one step, or in one trial."""

    workers: dict[str, WorkerMetrics] = field(default_factory=dict)
    seconds: float = 0.0
    """Wall time, from starting the engine to the last commit."""
    lanes: int = 1
    """Batches in flight, over all workers."""
    first_read: float = math.inf
    """When reading began, on this process's `time.perf_counter`."""

    def add(self, report: PartReport) -> None:
        worker = self.workers.setdefault(report.worker, WorkerMetrics(report.device))
        readings = [report.gpu] if report.gpu else []
        worker.add(
            WorkerMetrics(
                report.device, report.record, 1, report.peak_device_bytes, report.host_bytes, readings
            )
        )
        worker.active_seconds = max(worker.record.last - worker.record.first, 0.0)
        self.note_start(report.record)

    def note_start(self, record: Record) -> None:
        """Of work that has just ended. It is counted back from now, since a worker's clock may not be this one."""
        self.first_read = min(self.first_read, time.perf_counter() - max(record.last - record.first, 0.0))

    @property
    def pass_name(self) -> str:
        return next((worker.record.pass_name for worker in self.workers.values()), "")

    def total(self) -> Record:
        total = Record()
        for worker in self.workers.values():
            total.add(worker.record)
        return total

    def limiting_seconds(self) -> dict[str, float]:
        """The wall time, shared out by where batches queued. What no stage held is overhead."""
        held = Counter[str]()
        for worker in self.workers.values():
            held.update(_queued_seconds(worker))
        shares = {stage: held[stage] / self.lanes for stage in BOTTLENECKS[:-1]}
        return shares | {"overhead": max(self.seconds - sum(shares.values()), 0.0)}


def _queued_seconds(worker: WorkerMetrics) -> dict[str, float]:
    """Where lanes were held, less start-up, and with the device decoder's latency charged to what is saturated.

    That decoder takes tens of milliseconds over a batch however idle it is, and works on many batches at once.
    So lanes wait in it even while the readers, the link, the kernel or the writers set the pace.
    """
    record, held = worker.record, {stage: worker.record.held_seconds[stage] for stage in BOTTLENECKS[:-1]}
    for stage, timed_as in (("compute", ("assemble", "compute")), ("decode", ("decode",))):
        held[stage] = max(held[stage] - _start_up_seconds(record.spans, timed_as), 0.0)
    if not any(span.stage == "decode" and span.track.startswith("lane") for span in record.spans):
        return held
    usage = utilisation(worker)
    busiest = max(usage, key=usage.__getitem__)
    moved = held["decode"] * float(np.interp(usage[busiest], [_BUSY, _SATURATED], [0, 1]))
    return held | {"decode": held["decode"] - moved, busiest: held[busiest] + moved}


def _start_up_seconds(spans: Sequence[Span], stages: Sequence[str]) -> float:
    """By how much each lane's first batch outlasted every later batch in these stages, summed over the lanes.

    A first batch waits while Numba, NVRTC or CuPy compiles, and for whatever the workload imports or loads.
    """
    lanes: dict[str, dict[tuple[int, int], float]] = defaultdict(lambda: defaultdict(float))
    on_lanes = [span for span in spans if span.stage in stages and span.track.startswith("lane")]
    for span in sorted(on_lanes, key=lambda span: span.start):
        lanes[span.track][span.part, span.batch] += span.end - span.start
    first_seconds, later_seconds = [], []
    for batches in lanes.values():
        first, *later = batches.values()
        first_seconds.append(first)
        later_seconds += later
    if not later_seconds:
        return 0.0
    longest_later = max(later_seconds)
    return sum(max(first - longest_later, 0.0) for first in first_seconds)


def utilisation(worker: WorkerMetrics) -> dict[str, float]:
    """The share of the worker's time for which the resource behind each stage was at work."""
    record = worker.record

    def pool(role: str) -> float:
        busy = [seconds for track, seconds in record.track_seconds.items() if track.startswith(role)]
        return statistics.fmean(busy) / worker.active_seconds if busy and worker.active_seconds else 0.0

    return {
        "read": pool("reader"),
        "upload": busy_share(record.spans, ("upload",)),
        "compute": busy_share(record.spans, ("assemble", "compute")),
        "write": pool("writer"),
    }


def busy_share(spans: Sequence[Span], stages: Iterable[str], track: str = "") -> float:
    """The share of the time that `spans` cover in which one of these stages was running."""
    if not spans:
        return 0.0
    whole = max(span.end for span in spans) - min(span.start for span in spans)
    chosen = [span for span in spans if span.stage in stages and span.track.startswith(track)]
    return min(_union_seconds(chosen) / whole, 1.0) if whole else 0.0


def _union_seconds(spans: Sequence[Span]) -> float:
    if not spans:
        return 0.0
    starts, ends = np.sort([span.start for span in spans]), np.sort([span.end for span in spans])
    return float(ends[-1] - starts[0] - np.maximum(starts[1:] - ends[:-1], 0).sum())


def _copy_rate(spans: Sequence[Span], stage: str) -> float | None:
    """Bytes over the time in which at least one copy was under way."""
    copies = [span for span in spans if span.stage == stage]
    seconds = _union_seconds(copies)
    return sum(span.size_bytes for span in copies) / seconds if seconds > 0 else None


def stage_times(record: Record) -> dict[str, dict[str, Any]]:
    """Each stage's summed seconds, one batch's median and 95th percentile, and its share of the variation.

    That share is the stage's covariance with a batch's whole time, over the variance of that time.
    """
    table = np.array([[sample.get(stage, 0.0) for stage in STAGES] for sample in record.samples or [{}]])
    medians, p95s = np.percentile(table, [50, 95], axis=0)
    centred = table - table.mean(axis=0)
    covariances = np.maximum((centred * centred.sum(axis=1, keepdims=True)).sum(axis=0), 0)
    return {
        stage: {
            "seconds": record.seconds[stage],
            "median_seconds": float(median),
            "p95_seconds": float(p95),
            "variation_share": float(share),
        }
        for stage, median, p95, share in zip(
            STAGES, medians, p95s, covariances / (covariances.sum() or 1), strict=True
        )
    }


def describe_metrics(steps: Sequence[Metrics], seconds: float) -> dict[str, Any]:
    """The measured part of a card. `seconds` is the whole wall time, of which the steps took some."""
    limiting, workers, total = Counter[str](), dict[str, WorkerMetrics](), Record()
    by_pass: dict[str, dict[str, float]] = {}
    for step in steps:
        by_pass[step.pass_name] = step.limiting_seconds()
        limiting.update(by_pass[step.pass_name])
        for name, worker in step.workers.items():
            workers.setdefault(name, WorkerMetrics(worker.device)).add(worker)
            total.add(worker.record)
    streaming_seconds = sum(step.seconds for step in steps)
    shares = {stage: float(limiting[stage]) for stage in BOTTLENECKS}
    shares["overhead"] += max(seconds - streaming_seconds, 0)
    bottleneck = max(shares, key=shares.__getitem__)
    stages = stage_times(total)
    varying = max(stages, key=lambda stage: stages[stage]["variation_share"])
    with_input = [worker for worker in workers.values() if worker.record.counts["input_bytes"]]
    seconds_per_byte = [worker.active_seconds / worker.record.counts["input_bytes"] for worker in with_input]
    active = [worker.active_seconds for worker in workers.values()]
    return {
        "seconds": seconds,
        "input_bytes": round(total.counts["input_bytes"]),
        "bytes_per_second": total.counts["input_bytes"] / seconds,
        "bottleneck": bottleneck,
        "limiting_pass": max(by_pass, key=lambda name: by_pass[name][bottleneck], default=None),
        "limiting_seconds": shares,
        "stages": stages,
        "varying_stage": varying if stages[varying]["variation_share"] else None,
        "counts": {name: round(count) for name, count in sorted(total.counts.items())},
        "peak_device_bytes": max((worker.peak_device_bytes for worker in workers.values()), default=0),
        "peak_host_bytes": sum(worker.peak_host_bytes for worker in workers.values()),
        "imbalance": max(seconds_per_byte) / statistics.fmean(seconds_per_byte)
        if any(seconds_per_byte)
        else 1.0,
        "parallel_efficiency": min(statistics.fmean(active) / streaming_seconds, 1.0) if any(active) else 0.0,
        "workers": [
            _describe_worker(name, worker, stages if len(workers) == 1 else stage_times(worker.record))
            for name, worker in sorted(workers.items(), key=lambda item: (item[1].device, item[0]))
        ],
    }


def _describe_worker(name: str, worker: WorkerMetrics, stages: dict[str, Any]) -> dict[str, Any]:
    record, copies = worker.record, worker.device != "cpu"
    size = record.counts["input_bytes"]
    return {
        "name": name,
        "device": worker.device,
        "parts": worker.parts,
        "input_bytes": round(size),
        "active_seconds": worker.active_seconds,
        "bytes_per_second": size / worker.active_seconds if worker.active_seconds else 0.0,
        "stages": stages,
        "waits": {stage: float(record.held_seconds[stage]) for stage in BOTTLENECKS[:-1]},
        "busy_share": busy_share(record.spans, ("decode", "assemble", "compute"), "lane"),
        "upload_bytes_per_second": _copy_rate(record.spans, "upload") if copies else None,
        "download_bytes_per_second": _copy_rate(record.spans, "download") if copies else None,
        "peak_device_bytes": worker.peak_device_bytes,
        "peak_host_bytes": worker.peak_host_bytes,
        "nvml": _mean_reading(worker.readings) if worker.readings else None,
    }


def _mean_reading(readings: Sequence[Reading]) -> dict[str, Any]:
    mean = asdict(readings[-1])
    for name in mean.keys() - {"link", "throttling", "uuid"}:
        values = [getattr(reading, name) for reading in readings]
        known = [value for value in values if value is not None]
        mean[name] = statistics.fmean(known) if known else None
    reasons = sorted({reason for reading in readings for reason in reading.throttling})
    return {"samples": len(readings), **mean, "throttling": reasons}
