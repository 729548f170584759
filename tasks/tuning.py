"""Sweeping a job's settings. The tuner is imported when a task needs it, since a plain run does not."""

from pathlib import Path
from typing import TYPE_CHECKING

from headrace.api.run import RunRequest
from headrace.jobfile import Spec
from headrace.tasks.artifacts import publish_sweep
from headrace.tasks.declaring import pass_on, progress_of, task
from headrace.tasks.logs import log_sweep

if TYPE_CHECKING:
    from headrace.api.tune import SweepRequest


@task
def tune(job: "Spec | SweepRequest") -> str:
    """Time a job under many settings, and save the best for later runs, as `headrace.tune` does.

    Args:
        job: What `job_spec` returned. Each tuned setting may be a list.

    Returns:
        The sweep's folder.

    Raises:
        InputError: The job or a setting is refused, or the budget is too short for any trial.

    Example:
        folder = tasks.tune(tasks.job_spec("rmsd", "adk.zarr", "sweep", prefetch=[1, 4], budget="30s"))
    """
    from headrace.api import tune as sweeps

    request = job if isinstance(job, sweeps.SweepRequest) else sweeps.SweepRequest(job)
    with progress_of("tune") as progress:
        tuning = sweeps.run_sweep(request.sweep, request.planned, progress, direct=False)
    log_sweep(tuning.card)
    return str(tuning.out)


@task
def tune_if_needed(job: Spec | RunRequest) -> str | None:
    """Sweep the settings that a job leaves open, unless a tuning is saved for it on this machine.

    Args:
        job: What `job_spec` returned. Its `budget` limits the sweep.

    Returns:
        The sweep's folder, which is the job's. None if a tuning was saved, or the job cannot be tuned.

    Raises:
        InputError: The job is refused.

    Example:
        tasks.tune_if_needed(job)
        with tasks.opened(job) as folder:
            tasks.stream(folder)
    """
    from headrace.api import tune as sweeps

    request = job if isinstance(job, RunRequest) else RunRequest(job)
    with progress_of("tune") as progress:
        tuning = sweeps.tune_if_needed(request.planned, request.options.budget, progress, direct=False)
    pass_on(job)
    if tuning is None:
        return None
    log_sweep(tuning.card)
    return str(tuning.out)


@task
def report_sweep(out: str) -> str:
    """Publish a sweep's trials and its summary as artifacts.

    Args:
        out: The folder that `tune` returned.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: The folder holds no sweep.

    Example:
        tasks.report_sweep(tasks.tune(job))
    """
    from headrace.api import tune as sweeps

    publish_sweep(out, sweeps.Tuning.open(out).trials().to_pylist())
    return str(Path(out, "report.html"))
