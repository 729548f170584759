"""The flow that sweeps settings. As a script, `python flows/tune.py JOB.toml` is `headrace tune JOB.toml`."""

import runpy
import sys
from typing import Any

from headrace import tasks
from headrace.api.tune import SweepRequest, Tuning
from headrace.flows.declaring import job_flow, request_of_flow
from headrace.flows.form import OptionalBlocks, OptionalText, OptionalTextOrList
from headrace.settings import TUNED


@job_flow("headrace-tune", watched="tune", request_type=SweepRequest, listable=TUNED)
def tune_flow(
    workload: OptionalTextOrList = None,
    store: OptionalTextOrList = None,
    out: OptionalText = None,
    params: dict[str, Any] | None = None,
    *,
    source: dict[str, Any] | None = None,
    job: str | None = None,
    own_folder: bool | None = None,
    credentials: OptionalBlocks = None,
    **settings: Any,
) -> Tuning:
    """Find a job's fastest settings, as `headrace.tune` does, and save them for later runs.

    Args:
        workload: A name, several names, or the path of a job file.
        store: A Zarr store, a file, a list of files, a folder or a glob, as paths or URLs; or an xarray or
            zarr object.
        out: The folder for the trials and the report; by default one such as `results/md-rmsd`.
        params: The workloads' parameters.
        source: How to read the files, such as the topology of a trajectory.
        job: A job file. The other arguments override it.
        own_folder: Write into a new folder inside `out`. Scheduled sweeps do so unless this is false.
        credentials: The block with the keys to the buckets, such as aws-credentials/lab; a list of blocks; or
            a table from URLs to blocks.
        **settings: The other keys of a job file: the fields of `headrace.Settings`, `budget`, `price_per_hour`,
            `counters` and `vary`. Each tuned setting may be a list.

    Returns:
        The sweep's outcome.

    Raises:
        InputError: The job is refused, the budget is too short, or the configured Prefect server does not answer.

    Example:
        best = tune_flow("rmsd", "adk.zarr", "sweep", prefetch=[1, 4], budget="30s").best
    """
    request = request_of_flow(
        SweepRequest, own_folder, workload, store, out, params, job, source=source, **settings
    )
    with tasks.credentials_from(credentials):
        folder = tasks.tune(request)
    tasks.report_sweep(folder)
    return Tuning.open(folder)


if __name__ == "__main__":
    sys.argv.insert(1, "tune")
    runpy.run_module("headrace", run_name="__main__")
