"""Running a job in the calling process."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.api.result import Result
from headrace.engine.execution import Progress, attempt
from headrace.engine.preparation import plan_job, prepare
from headrace.job import Job, Workloads, make_job


def run(
    workload: Workloads,
    store: str | Path,
    out: str | Path,
    *,
    params: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Result:
    """Run workloads over a Zarr store, and put their results in the folder `out`.

    The same job into the same folder resumes. `settings` are the fields of `headrace.Settings`. `progress` is
    called with the input bytes done and their total.
    """
    return run_job(make_job(workload, store, out, params, settings), progress)


def run_job(job: Job, progress: Progress | None = None) -> Result:
    started = time.perf_counter()
    with attempt(prepare(plan_job(job)), started) as running:
        running.stream(progress=progress)
        return Result(job.out, running.gather())
