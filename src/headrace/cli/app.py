"""The table of commands."""

from collections.abc import Sequence
from typing import Annotated

import typer

import headrace
from headrace.cli import about, demo, imports, inspection, jobs, results
from headrace.cli.flags import with_setting_flags
from headrace.cli.status import reporting_errors

_RESUMES = "Run the same command again to resume."
_EPILOG = "Exit status: 0 done, 1 failed while running, 2 refused before work began, 130 interrupted."


def make_app(arguments: Sequence[str]) -> typer.Typer:
    """Only a command that `arguments` names gets its setting flags, since they need pydantic, which is slow to load."""
    app = _group("Stream trajectories, rasters, compounds and Zarr arrays through a GPU.", _EPILOG)
    app.callback()(_version_flag)
    app.command("demo")(reporting_errors(demo.demo))
    for command, advice in ((jobs.run, _RESUMES), (jobs.tune, _RESUMES), (jobs.serve, "")):
        name = command.__name__
        app.command(name)(reporting_errors(with_setting_flags(command, name in arguments), advice))
    for other in (
        inspection.inspect,
        imports.rechunk,
        results.verify,
        results.report,
        results.export,
        results.history,
        results.compare,
        about.workloads,
        about.doctor,
    ):
        app.command(other.__name__)(reporting_errors(other))
    importers = _group(
        "Copy trajectory, compound or raster files into a Zarr store. `run` needs no such copy."
    )
    for importer in (imports.trajectory, imports.molecules, imports.raster):
        importers.command(importer.__name__)(reporting_errors(importer, "No store was written."))
    app.add_typer(importers, name="import")
    return app


def _group(description: str, epilog: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=description,
        epilog=epilog,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def _print_version(asked: bool) -> None:
    if asked:
        print(f"headrace {headrace.__version__}")
        raise typer.Exit


def _version_flag(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    return
