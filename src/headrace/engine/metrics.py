"""From what the stages recorded to the figures of a run card."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.engine.record import STAGES, PartReport, Record

BOTTLENECKS = ("read", "decode", "upload", "compute", "download", "write", "overhead")


@dataclass
class WorkerMetrics:
    device: str
    record: Record = field(default_factory=Record)
    parts: int = 0
    peak_device_bytes: int = 0


@dataclass
class Metrics:
    """Of one step, or of one trial."""

    workers: dict[str, WorkerMetrics] = field(default_factory=dict)
    seconds: float = 0.0
    """Wall time, from starting the engine to the last commit."""
    lanes: int = 1
    """Batches in flight, over all workers."""

    def add(self, report: PartReport) -> None:
        worker = self.workers.setdefault(report.worker, WorkerMetrics(report.device))
        worker.record.add(report.record)
        worker.parts += 1
        worker.peak_device_bytes = max(worker.peak_device_bytes, report.peak_device_bytes)

    def total(self) -> Record:
        total = Record()
        for worker in self.workers.values():
            total.add(worker.record)
        return total

    def limiting_seconds(self) -> dict[str, float]:
        """The wall time, shared out by where batches were held up. What no stage held is overhead."""
        held = self.total().held_seconds
        shares = {stage: held[stage] / self.lanes for stage in BOTTLENECKS[:-1]}
        return shares | {"overhead": max(self.seconds - sum(shares.values()), 0.0)}


def stage_times(record: Record) -> dict[str, dict[str, Any]]:
    """Each stage's summed seconds, and the median and 95th percentile of one batch."""
    times = {}
    for stage in STAGES:
        median, p95 = np.percentile([sample.get(stage, 0.0) for sample in record.samples] or [0.0], [50, 95])
        times[stage] = {
            "seconds": record.seconds[stage],
            "median_seconds": float(median),
            "p95_seconds": float(p95),
        }
    return times
