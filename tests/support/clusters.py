"""Workloads that tell on their workers or harm them, and a watch on processes."""

import os
import signal
import time
from pathlib import Path

import psutil

from headrace.errors import DeviceFaultError, DeviceMemoryError
from support.runs import Table


class Troubled(Table):
    """The table, with trouble at row 8. Each batch leaves a file in `notes`, named by its row and its process."""

    name = "table"
    notes: str
    trouble: str = ""
    times: int = 1
    seconds: float = 0

    def compute(self, batch):
        rows = batch.region["row"]
        Path(self.notes, f"{rows.start} {os.getpid()} {time.time_ns()}").touch()
        time.sleep(self.seconds)
        if self.trouble == "memory" and rows.stop - rows.start > 2:
            raise DeviceMemoryError("test:0 ran out of memory.")
        if rows.start == 8 and len(processes_at(self.notes, 8)) <= self.times:
            if self.trouble == "death":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.trouble == "fault":
                raise DeviceFaultError("test:0 faulted: simulated.")
            if self.trouble == "bug":
                return {"total": batch["y"]}
        return super().compute(batch)


def processes_at(notes, row="*"):
    """The process of each attempt at a batch, in order."""
    attempts = [path.name.split() for path in Path(notes).glob(f"{row} *")]
    return [int(pid) for _, pid, _ in sorted(attempts, key=lambda words: int(words[2]))]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
