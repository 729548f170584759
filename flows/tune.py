"""The flow that sweeps settings. As a script, `python flows/tune.py JOB.toml` is `headrace tune JOB.toml`."""

import runpy
import sys
from typing import Any

from headrace import tasks
from headrace.api.tune import Tuning, check_sweep
from headrace.flows.declaring import job_flow, placed
from headrace.jobfile import job_spec, sweep_of


@job_flow("headrace-tune", watched="tune", refuse=lambda spec: check_sweep(**sweep_of(spec)))
def tune_flow(
    workload: Any = None,
    store: Any = None,
    out: Any = None,
    params: dict[str, Any] | None = None,
    *,
    job: str | None = None,
    own_folder: bool | None = None,
    **settings: Any,
) -> Tuning:
    """Find a job's fastest settings, as `headrace.tune` does, and save them for later runs.

    Args:
        workload: A name, several names, or the path of a job file.
        store: The path or URL of the input.
        out: The folder for the trials and the report.
        params: The workloads' parameters.
        job: A job file. The other arguments override it.
        own_folder: Write into a new folder inside `out`. Scheduled sweeps do so unless this is false.
    """
    spec = placed(job_spec(workload, store, out, params, job, **settings), own_folder)
    folder = tasks.tune(spec)
    tasks.report_sweep(folder)
    return Tuning.open(folder)


if __name__ == "__main__":
    sys.argv.insert(1, "tune")
    runpy.run_module("headrace", run_name="__main__")
