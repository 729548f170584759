"""Sweeping a job's settings."""

from pathlib import Path

from headrace.api import tune as sweeps
from headrace.jobfile import Spec, job_of, options_of, sweep_of
from headrace.tasks.artifacts import publish_sweep
from headrace.tasks.declaring import progress_of, task


@task
def tune(job: Spec) -> str:
    """Time the job under many settings, save the best for later runs, and return the sweep's folder."""
    with progress_of("tune") as progress:
        return str(sweeps.tune(**sweep_of(job), progress=progress).out)


@task
def tune_if_needed(job: Spec) -> str | None:
    """The same, unless a tuning is saved for this workload, store layout and machine."""
    with progress_of("tune") as progress:
        tuning = sweeps.tune_if_needed(job_of(job), budget=options_of(job).budget, progress=progress)
    return str(tuning.out) if tuning else None


@task
def report_sweep(out: str) -> str:
    """Publish a sweep's trials and verdict as artifacts, and return the report's path."""
    publish_sweep(out, sweeps.Tuning.open(out).trials().to_pylist())
    return str(Path(out, "report.html"))
