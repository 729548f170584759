"""Running a job on a schedule, from one process and with no set-up."""

import asyncio
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

from headrace import flows
from headrace.errors import InputError, choices
from headrace.flows import server
from headrace.flows.checking import check_early
from headrace.flows.folders import inside, updates
from headrace.flows.withholding import passing_secrets
from headrace.jobfile import job_spec
from headrace.urls import Location, hide_secrets


def serve_job(
    job: str | Path,
    cron: str,
    *,
    timezone: str = "UTC",
    name: str | None = None,
    port: int = 0,
    overrides: Mapping[str, Any] | None = None,
    announce: Callable[[str], None] = print,
) -> None:
    """Deploy `run_flow` for a job file, and carry out its runs, one at a time, until interrupted.

    Args:
        job: The job file, which is read again at each run.
        cron: When to run: minute, hour, day, month and weekday.
        timezone: Of the schedule.
        name: The deployment's name; by default the job file's.
        port: The embedded server's, if no server is configured. 0 takes any free one.
        overrides: Keys that are laid over the file at each run.
        announce: Told once what is served, and how to sign in.

    Raises:
        InputError: The job or the schedule is refused, or the configured Prefect server does not answer.

    Example:
        serve_job("job.toml", "0 2 * * *", timezone="Europe/Oslo", overrides={"source": {"nodata": 0}})
    """
    from headrace.api.run import RunRequest

    job = Path(job).expanduser().absolute()
    given = {key: value for key, value in (overrides or {}).items() if value not in (None, {})}
    spec = job_spec(job, **given)
    schedule = _schedule(cron, timezone)
    request = RunRequest(spec if updates(spec) else inside(spec, "next-run"))
    check_early(request)
    # Flags come as text, and the server refuses text for a number.
    checked = dict(request.job.settings) | dict(request.options)
    given |= {key: checked[key] for key in given if isinstance(checked.get(key), int | float)}
    where = "bringing up to date" if updates(spec) else "each run into a new folder of"
    server.preload(port, schedules=True)
    with server.prefect_server() as url, _sign_in_advice() as sign_in, passing_secrets(spec):
        from prefect.runner import Runner
        from prefect.types.entrypoint import EntrypointType

        name = name or job.stem
        runner = Runner(name, limit=1)
        runner.add_flow(
            flows.run_flow,
            name=name,
            schedules=[schedule],
            paused=False,
            parameters={"job": str(job), **hide_secrets(given)},
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        announce(
            f"Serving {flows.run_flow.name}/{name} at {cron!r} ({timezone}), {where} "
            f"{Location(spec['out'])}.\nPrefect's API is at {Location(url)}.{sign_in}\n"
            "Ctrl-C stops serving and pauses the schedule."
        )
        asyncio.run(runner.start())


@contextmanager
def _sign_in_advice() -> Iterator[str]:
    """How to sign in to the embedded server. The password goes in a file, since others may read this output."""
    from prefect.settings import get_current_settings

    embedded = server.start()
    if embedded is None:
        yield ""
        return
    home = get_current_settings().home
    with tempfile.NamedTemporaryFile("w", prefix="headrace-password-", dir=home) as file:
        print(embedded.password, file=file, flush=True)
        yield (
            f" To sign in at {embedded.url.removesuffix('/api')}, paste the line in {file.name}, which only "
            f"you can read. For the `prefect` command:\n  export PREFECT_API_URL={embedded.url} "
            f'PREFECT_API_AUTH_STRING="$(cat {shlex.quote(file.name)})"'
        )


def _schedule(cron: str, timezone: str) -> Any:
    from prefect.client.schemas.schedules import CronSchedule

    if timezone not in available_timezones():
        raise InputError(f"There is no time zone {timezone!r}. {choices(timezone, available_timezones())}")
    try:
        return CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise InputError(
            f"{cron!r} is not a cron expression. Give minute, hour, day, month and weekday, in quotes: "
            "'0 2 * * *' is 02:00 daily."
        ) from None
