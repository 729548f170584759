"""The commands that take a job: run, tune and serve."""

from typing import Annotated, Any

import typer

from headrace.cli.flags import (
    STORE_HELP,
    Direct,
    Json,
    Params,
    Source,
    Topology,
    Verbose,
    parse_params,
    parse_source,
    split_pair,
)
from headrace.errors import InputError

Workload = Annotated[
    str,
    typer.Argument(
        metavar="WORKLOAD|JOB.toml",
        help="Names with commas between (see `headrace workloads`), file.py:Name, or a job file. "
        "Flags override a job file.",
    ),
]
Store = Annotated[list[str] | None, typer.Argument(metavar="INPUT", help=STORE_HELP)]
Out = Annotated[
    str | None,
    typer.Option(
        "--out",
        "-o",
        metavar="DIR",
        help="The folder for the results, or for a run a URL in a bucket; by default results/INPUT-WORKLOADS.",
    ),
]
Vary = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=A,B",
        help="Values of a parameter that changes the answer. Each is timed and compared with the first; none is saved.",
    ),
]


def run(
    workload: Workload,
    store: Store = None,
    out: Out = None,
    params: Params = None,
    source: Source = None,
    topology: Topology = None,
    direct: Direct = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **given: Any,
) -> None:
    """Run workloads over a store or files. The same job into the same folder resumes."""
    from headrace.cli.execution import execute_run, show_outcome
    from headrace.cli.terminal import keeping_stdout_clear, progress_bars, warn
    from headrace.jobfile import job_spec

    with keeping_stdout_clear(as_json), progress_bars() as bars:
        spec = job_spec(workload, store or None, **_job_keys(out, params, source, topology, given))
        if given["budget"] and not spec.get("tune"):
            warn(["--budget is the time for tuning, and has no effect without --tune."])
        result = execute_run(spec, bars, direct=direct)
    show_outcome(result, spec, as_json=as_json)


def tune(
    workload: Workload,
    store: Store = None,
    out: Out = None,
    params: Params = None,
    source: Source = None,
    topology: Topology = None,
    vary: Vary = None,
    direct: Direct = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **given: Any,
) -> None:
    """Find the fastest settings, and save them for later runs.

    Every combination of the comma lists is timed, budget allowing. Settings and Tunable parameters
    that are not given are searched.
    """
    from headrace.cli.execution import execute_sweep, show_outcome
    from headrace.cli.terminal import keeping_stdout_clear, progress_bars
    from headrace.jobfile import job_spec

    with keeping_stdout_clear(as_json), progress_bars() as bars:
        keys = _job_keys(out, params, source, topology, given)
        spec = job_spec(workload, store or None, **keys, vary=_parse_vary(vary or []) or None)
        tuning = execute_sweep(spec, bars, direct=direct)
    show_outcome(tuning, spec, as_json=as_json)


def serve(
    job: Annotated[str, typer.Argument(metavar="JOB.toml", help="It is read again at each run.")],
    cron: Annotated[
        str, typer.Option(metavar="EXPR", help="When to run, such as '0 2 * * *' for 02:00 daily.")
    ],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="Of --cron, such as Europe/Oslo.")] = "UTC",
    name: Annotated[
        str | None, typer.Option(help="The deployment's name. By default the job file's.")
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Of the embedded server, on loopback; 0 takes any free one.")
    ] = 0,
    out: Out = None,
    params: Params = None,
    source: Source = None,
    topology: Topology = None,
    verbose: Annotated[bool, typer.Option("--verbose/--quiet", help="Show Prefect's log.")] = True,
    **given: Any,
) -> None:
    """Run a job on a schedule, until stopped. Each run gets its own folder inside the job's, unless it updates."""
    from headrace.cli.terminal import note
    from headrace.flows.serving import serve_job
    from headrace.jobfile import is_job_file

    if not is_job_file(job):
        raise InputError(f"{job} is not a job file. Write the job in a file whose name ends in .toml.")
    overrides = _job_keys(out, params, source, topology, given)
    serve_job(job, cron, timezone=timezone, name=name, port=port, overrides=overrides, announce=note)


def _parse_vary(pairs: list[str]) -> dict[str, list[Any]]:
    """Values have commas between, and are read as those of `-p`. Ones that hold commas go in a JSON list."""
    vary: dict[str, list[Any]] = {}
    for pair in pairs:
        key, text = split_pair(pair, "--vary")
        values = parse_params([pair])[key]
        if not isinstance(values, list):
            items = filter(None, map(str.strip, text.split(",")))
            values = [parse_params([f"{key}={item}"])[key] for item in items]
        vary.setdefault(key, []).extend(values)
    return vary


def _job_keys(
    out: str | None,
    params: list[str] | None,
    source: list[str] | None,
    topology: str | None,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """The flags as the keys of a job file. None stands for a flag that was not given."""
    from headrace.settings import TUNED

    keys: dict[str, Any] = {"out": out, "params": parse_params(params)}
    keys["source"] = parse_source(source, topology) or None
    for name, text in settings.items():
        is_list = name in TUNED and text is not None and "," in text
        keys[name] = [item.strip() for item in text.split(",") if item.strip()] if is_list else text
    return keys
