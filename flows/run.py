"""The flow that runs a job. As a script, `python flows/run.py JOB.toml` is `headrace run JOB.toml`."""

import runpy
import sys
from contextlib import ExitStack
from typing import Any

from headrace import tasks
from headrace.api.result import Result
from headrace.api.run import RunRequest
from headrace.flows.declaring import job_flow, request_of_flow
from headrace.flows.form import OptionalBlocks, OptionalText, OptionalTextOrList
from headrace.tasks.events import announcing_failure


@job_flow("headrace-run", watched="stream", request_type=RunRequest)
def run_flow(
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
) -> Result:
    """Run workloads over a store or files, as `headrace.run` does. The same job into the same folder resumes.

    Args:
        workload: A name, several names, or the path of a job file.
        store: A Zarr store, a file, a list of files, a folder or a glob, as paths or URLs; or an xarray or
            zarr object.
        out: The folder for the results, or a URL in a bucket; by default one such as `results/md-rmsd`.
        params: The workloads' parameters.
        source: How to read the files, such as the topology of a trajectory.
        job: A job file. The other arguments override it.
        own_folder: Write into a new folder inside `out`. Scheduled runs without `update` do so by default.
        credentials: The block with the keys to the buckets, such as aws-credentials/lab; a list of blocks; or
            a table from URLs to blocks.
        **settings: The other keys of a job file: the fields of `headrace.Settings`, `tune`, `budget` and
            `price_per_hour`.

    Returns:
        The results, with the run card.

    Raises:
        InputError: The job is refused, or the configured Prefect server does not answer.
        HeadraceError: The run failed. Its finished parts are kept.

    Example:
        result = run_flow("rmsd", "md.xtc", "results", source={"topology": "md.tpr"})
    """
    with announcing_failure(None):
        request = request_of_flow(
            RunRequest, own_folder, workload, store, out, params, job, source=source, **settings
        )
    with ExitStack() as keys:
        with announcing_failure(request.job):  # From then on, `opened` does that.
            keys.enter_context(tasks.credentials_from(credentials))
            if request.options.tune:
                tasks.tune_if_needed(request)
        with tasks.opened(request) as folder:
            tasks.stream(folder)
            tasks.gather(folder)
            tasks.report(folder)
        return Result.open(folder)


if __name__ == "__main__":
    sys.argv.insert(1, "run")
    runpy.run_module("headrace", run_name="__main__")
