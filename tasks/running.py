"""The steps of a run: plan, stream, gather, report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from headrace.api.run import RunRequest, open_run
from headrace.engine.executors.choose import Dispatch
from headrace.errors import InputError
from headrace.jobfile import Spec
from headrace.storage.objects.locations import child
from headrace.tasks.artifacts import publish_run
from headrace.tasks.declaring import pass_on, progress_of, task
from headrace.tasks.events import announce_completion, announcing_failure, record_results
from headrace.tasks.gpus import holding_gpus
from headrace.tasks.logs import forwarding_warnings, log_outcome, log_plan

if TYPE_CHECKING:
    from headrace.tasks.client import PartClient


class _OpenRun:
    """A run that holds its folder until `stack` closes."""

    def __init__(self, request: RunRequest, stack: ExitStack) -> None:
        self.out = request.job.bucket or str(request.job.out)
        self.price_per_hour = request.options.price_per_hour
        self.job, self.stack = request.job, stack
        self.client: PartClient | None = None
        dispatch = Dispatch(self._connect, preload=("headrace.tasks.client",))
        self.run = stack.enter_context(open_run(request.planned, dispatch))

    async def _connect(self, address: str, **options: Any) -> "PartClient":
        from headrace.tasks.client import PartClient  # Dask takes seconds to import, and most runs need none.

        self.client = await PartClient.connect(address, **options)
        return self.client


_open_runs: dict[str, _OpenRun] = {}
"""By output folder. A lock, engines and workers cannot travel as JSON, so the tasks pass the folder instead."""


@contextmanager
def opened(job: Spec | RunRequest) -> Iterator[str]:
    """Plan a job, as the task `plan`, and hold its output folder for the length of the block.

    It first waits for any other run or sweep that has the job's GPUs. However the block ends, the run can be
    resumed and no worker is left. It ends with the event `headrace.run.completed` if the results were gathered,
    or with `headrace.run.failed` if it raises.

    Args:
        job: What `job_spec` returned.

    Yields:
        The output folder or its URL, for `stream`, `gather` and `report`.

    Raises:
        InputError: The job is refused, or another run is using the folder.

    Example:
        with tasks.opened(tasks.job_spec("rmsd", "adk.zarr", "results")) as folder:
            tasks.stream(folder)
            tasks.gather(folder)
            tasks.report(folder)
    """
    with announcing_failure(None):
        request = job if isinstance(job, RunRequest) else RunRequest(job)
    with announcing_failure(request.job), ExitStack() as stack:
        with forwarding_warnings():  # The plan must see the memory that the GPU's last holder has freed.
            stack.enter_context(holding_gpus(request.job.settings))

        @task
        def plan() -> str:
            """Open the store, refuse what cannot work, and claim the output folder."""
            held = _OpenRun(request, stack)
            _open_runs[str(held.out)] = held
            stack.callback(_open_runs.pop, str(held.out))
            log_plan(held.run.card)
            return held.out

        out = plan(wait_for=[job])
        run = _open_runs[str(out)].run
        yield out
    if run.card["status"] == "complete":  # Only now is the folder free for whatever the event starts.
        announce_completion(request.job, run.card)


@task
def stream(out: str) -> None:
    """Run every part that is not yet committed. On Dask workers, each worker gets a task `stream-share`.

    Args:
        out: The folder that `opened` yielded.

    Raises:
        InputError: It was called outside the block of `opened`.
        HeadraceError: The run failed. Its finished parts are kept.

    Example:
        with tasks.opened(job) as folder:
            tasks.stream(folder)
    """
    held, failure = _held(out), "The run was interrupted."
    try:
        with progress_of("stream") as progress:
            held.run.stream(progress)
        failure = ""
    except Exception as error:
        failure = f"The run failed: {error}"
        raise
    finally:
        if held.client:
            finish_shares = held.client.end_shares(failure)
            held.stack.callback(finish_shares)


@task
def gather(out: str) -> dict[str, Any]:
    """Turn the parts into results, mark the run complete, and record the input and the results as assets.

    Args:
        out: The folder that `opened` yielded.

    Returns:
        The run card.

    Raises:
        InputError: It was called outside the block of `opened`, or before `stream` had finished.

    Example:
        seconds = tasks.gather(folder)["seconds"]
    """
    held = _held(out)
    card = held.run.gather().card
    log_outcome(card)
    record_results(held.job, card)
    return card


@task
def report(out: str) -> str:
    """Write the report and the trace, and publish the summary and the stage times as artifacts.

    Args:
        out: The folder that `opened` yielded.

    Returns:
        The path or URL of `report.html`.

    Raises:
        InputError: It was called outside the block of `opened`.

    Example:
        webbrowser.open(tasks.report(folder))
    """
    held = _held(out)
    held.run.report(held.price_per_hour)
    publish_run(held.out, held.run.card, held.price_per_hour)
    return str(child(held.out, "report.html"))


def _held(out: str) -> _OpenRun:
    """The open run, of which the current task becomes the latest step."""
    if str(out) not in _open_runs:
        raise InputError(
            f"No run into {out} is open in this process. Call this task inside `with tasks.opened(job) as out:`."
        )
    pass_on(out)
    return _open_runs[str(out)]
