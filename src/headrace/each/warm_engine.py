"""The one engine of a process for all its small stores: shared lanes, and what is done for many stores at once."""

import math
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path

from headrace.devices.cuda.nvml import read_gpu
from headrace.devices.interface import Device
from headrace.engine.metrics.record import Record, resident_bytes
from headrace.engine.metrics.summary import WorkerMetrics
from headrace.engine.pipeline.shared_lanes import HeldPart, SharedLanes
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.settings import Settings
from headrace.storage.writing.durable import sync, writing
from headrace.urls import is_url

_FLUSH_SECONDS = 0.25
"""The records' names are flushed together, and the memory in use is looked at, once in this time."""
_FEWEST_LANES = 2
_PYTHON_SECONDS = 0.003
"""About how long a step holds the GIL. Lanes beyond those that fill the rest of its time only fight for that."""
_PLANNING_SECONDS = 0.007
"""About how long a store takes outside the lanes. On the CPU they leave that work its share of the cores."""
_LOADING_BYTES_PER_SECOND = {"host": 1e9, "device": 8e9}
"""Of decoded bytes, for one lane, by where they are decoded."""


class WarmEngine:
    """`records` is the folder in which the stores' records appear. Threads may share it."""

    def __init__(self, device: Device, settings: Settings, lane_count: int, records: Path) -> None:
        self._device, self._settings, self._records = device, settings, records
        self._lanes = SharedLanes(device, settings, lane_count)
        self._lock = threading.Lock()
        self._is_flushed, self._next_flush = True, 0.0

    def carry(self, number: int, step: Step, schedule: Schedule) -> list[HeldPart]:
        return self._lanes.run(step, schedule, number, self._useful_lanes(step, schedule))

    def note_commit(self, work: Record, parts: int) -> WorkerMetrics:
        """A store's record has been written. Gives that store's share of the run's metrics."""
        metrics, device = WorkerMetrics(self._device.label, work, parts), self._device
        with self._lock:
            self._is_flushed = is_due = time.perf_counter() >= self._next_flush
            if not is_due:
                return metrics
            self._next_flush = time.perf_counter() + _FLUSH_SECONDS
        self._flush()
        with device.bound():
            metrics.peak_device_bytes, reading = device.used_bytes(), read_gpu(device.label)
        metrics.peak_host_bytes, metrics.readings = resident_bytes(), [reading] if reading else []
        return metrics

    def vacated(self) -> AbstractContextManager[None]:
        """For a large store, which needs the whole budget."""
        return self._lanes.vacated()

    def stop(self) -> None:
        self._lanes.stop()

    def close(self) -> None:
        """Call it once no store is under way."""
        self._lanes.close()
        if not self._is_flushed:
            self._flush()

    def _useful_lanes(self, step: Step, schedule: Schedule) -> float:
        """All there are, where the user has set their number or a server may keep them waiting."""
        work = step.work
        if self._settings.prefetch is not None or any(is_url(each.location) for each in work.variables):
            return math.inf
        seconds = work.once_bytes / _LOADING_BYTES_PER_SECOND[schedule.decode]
        if self._device.kind == "cuda":
            return _FEWEST_LANES + seconds // _PYTHON_SECONDS
        seconds += work.once_bytes / work.core_bytes_per_second
        cores = max(round(step.budget.cores * seconds / (seconds + _PLANNING_SECONDS)), 1)
        return min(_FEWEST_LANES + seconds // _PYTHON_SECONDS, cores)

    def _flush(self) -> None:
        with writing(self._records):
            sync(self._records)
