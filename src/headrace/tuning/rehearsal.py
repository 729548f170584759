"""What a command takes beside its streaming, from a rehearsal in a new process.

This process has long since imported its libraries, opened its device and loaded its model, so only another can
show what that costs. `headrace.cli.rehearsed_run` is that process.
"""

import json
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.engine.attempt import Attempt
from headrace.engine.prepare import plan_job, prepare
from headrace.errors import HeadraceError
from headrace.job import Job
from headrace.tuning.sweep import Sweep, timed_step
from headrace.tuning.timing.runner import TrialRunner
from headrace.tuning.timing.sample import Sample
from headrace.urls import redact

_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Rehearsal:
    sweep: Sweep
    job: Job
    """With the winner's settings and parameters."""
    uncached: bool

    @property
    def out(self) -> Path:
        return self.sweep.scratch / "command"

    def perform(self) -> float:
        """Start as a run does, and stream one batch on every lane twice. Returns the second time's seconds."""
        planned = plan_job(replace(self.job, out=self.out))
        with closing(self.sweep.workers(planned)) as workers:
            machine = workers.machine()
            attempt = Attempt(prepare(planned, machine), time.perf_counter())
            with attempt.output.claim():
                attempt.begin()
            # The sweep's own folder has any staged copy.
            prepared = self.sweep.prepare(planned, machine, self.job.settings)
            workers.start(machine, prepared.workers)
            step = timed_step(prepared)
            schedule = prepared.schedules[prepared.steps.index(step)]
            trial_runner = TrialRunner(prepared, workers, self.uncached)
            with trial_runner.open_timer(Sample(step), schedule, prepared.workers) as timer:
                timer.warm_up()
                begun = time.perf_counter()
                timer.warm_up()
                return time.perf_counter() - begun


def starting_and_ending_seconds(rehearsal: Rehearsal, *, direct: bool) -> float:
    """Raises `HeadraceError` if the rehearsal fails."""
    from headrace.engine.executors.dask.pickling import pack_with

    packed = pack_with(rehearsal.job.workloads, rehearsal, "The job")
    settings = rehearsal.job.settings
    # The words that decide what a command starts early.
    words = [
        "run",
        "--device",
        settings.device,
        *["--direct"] * direct,
        *["--scheduler"] * bool(settings.scheduler),
    ]
    command = [sys.executable, "-P", "-m", "headrace.cli.rehearsed_run", *words]
    paths = json.dumps([*packed.folders, *sys.path]).encode()
    begun = time.perf_counter()
    try:
        done = subprocess.run(
            command,
            input=paths + b"\n" + packed.work,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise HeadraceError(f"It took over {_PATIENCE_SECONDS} s.") from None
    seconds = time.perf_counter() - begun
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HeadraceError(redact(last_line) or f"It ended with the status {done.returncode}.")
    return seconds - 2 * float(done.stdout)
