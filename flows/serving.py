"""Running a job on a schedule, from one process and with no set-up."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

from headrace import flows
from headrace.errors import InputError, choices
from headrace.flows import server
from headrace.jobfile import job_of, job_spec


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

    `overrides` are laid over the file at each run. `port` is the embedded server's, if none is configured.
    """
    from headrace.api.run import check_job

    job = Path(job).expanduser().absolute()
    given = {key: value for key, value in (overrides or {}).items() if value not in (None, {})}
    spec = job_spec(job, **given)
    schedule = _schedule(cron, timezone)
    check_job(job_of(spec | {"out": str(Path(spec["out"], "next-run"))}))
    server.preload(port, schedules=True)
    with server.prefect_server() as url:
        from prefect.runner import Runner
        from prefect.types.entrypoint import EntrypointType

        name = name or job.stem
        runner = Runner(name, limit=1)
        runner.add_flow(
            flows.run_flow,
            name=name,
            schedules=[schedule],
            paused=False,
            parameters={"job": str(job), **given},
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        announce(
            f"Serving {flows.run_flow.name}/{name} at {cron!r} ({timezone}), each run into a new folder of "
            f"{spec['out']}.\nPrefect's API is at {url}. Ctrl-C stops serving and pauses the schedule."
        )
        asyncio.run(runner.start())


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
