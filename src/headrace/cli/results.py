"""The commands that look at finished work: verify, report, export, history and compare."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from headrace.cli.flags import Json, Source, Topology, parse_source
from headrace.cli.imports import listed, print_summary
from headrace.cli.status import FAILED

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The folder or URL that was given as --out.")]


def verify(
    out: Folder,
    sample: Annotated[
        str | None,
        typer.Option(metavar="SIZE|all", help="How much input to compute again; by default up to 512MiB."),
    ] = None,
    store: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="The store's whole URL, where it holds a token. Repeat it for several."
        ),
    ] = None,
    source: Source = None,
    topology: Topology = None,
    as_json: Json = False,
) -> None:
    """Check a run's results by computing a sample again. The status is 1 if they differ."""
    from headrace.api.verify import verify as verify_run
    from headrace.cli.terminal import keeping_stdout_clear, print_json, progress_bars

    with keeping_stdout_clear(as_json), progress_bars() as bars:
        verdict = verify_run(
            out,
            sample=sample,
            store=store or None,
            source=parse_source(source, topology),
            progress=bars.bar("Verifying"),
        )
    if as_json:
        print_json(verdict.card)
    else:
        print(verdict.summary())
    if not verdict.ok:
        sys.exit(FAILED)


def report(
    out: Folder,
    price_per_hour: Annotated[
        float | None, typer.Option(min=0, metavar="PRICE", help="What the machine costs, to price the job.")
    ] = None,
) -> None:
    """Write the full report of a run or a sweep. Its summary is printed."""
    from headrace.cli.terminal import print_markdown
    from headrace.report import summary, write_report

    write_report(out, price_per_hour, thorough=True)
    print_markdown(summary(out, price_per_hour))


def export(
    result: Annotated[
        str, typer.Argument(metavar="RESULT", help="A .zarr or .parquet result, or the folder of a run.")
    ],
    out: Annotated[str, typer.Argument(metavar="FILE", help="The new file: .tif, .nc or .csv.")],
    variables: Annotated[
        list[str] | None,
        typer.Option(
            "--variables", "--variable", metavar="NAME,...", help="The arrays or columns; by default all."
        ),
    ] = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="A CSV for programs, without the guards for spreadsheets.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write a result as a GeoTIFF, NetCDF or CSV file."""
    from headrace.api.export import export as export_result
    from headrace.cli import terminal

    with terminal.keeping_stdout_clear(as_json), terminal.progress_bars() as bars:
        unit = terminal.counting("rows") if out.lower().endswith(".csv") else terminal.in_bytes
        summary = export_result(
            result,
            out,
            variables=listed(variables),
            plain=plain,
            overwrite=overwrite,
            progress=bars.bar("Writing", unit),
        )
    print_summary(summary, as_json)


def history(
    workload: Annotated[str | None, typer.Argument(help="List only the jobs with this workload.")] = None,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="How many to list.")] = 50,
    as_json: Json = False,
) -> None:
    """List this machine's latest runs and sweeps, oldest first."""
    from headrace.cli.terminal import print_json
    from headrace.history.listing import history_table
    from headrace.history.records import entries

    # A workload of one's own may be named as it is for a run: file.py:Name.
    wanted = {name.rpartition(":")[2].strip().lower() for name in workload.split(",")} if workload else set()
    found = [entry for entry in entries() if wanted <= {name.lower() for name in entry["workloads"]}][-last:]
    if as_json:
        print_json(found)
    elif found:
        table = history_table(found)
        _print_rows([table.headers, *table.rows])
    else:
        print(f"No run or sweep{f' of {workload}' if workload else ''} is recorded on this machine.")


def compare(
    first: Folder,
    second: Folder,
    as_json: Json = False,
) -> None:
    """Set two runs or sweeps side by side: settings, times, machines and results."""
    from headrace.cli.terminal import print_json
    from headrace.history import comparison

    found = comparison.compare(first, second)
    if as_json:
        print_json(found)
        return
    _print_rows(comparison.comparison_rows(found))
    if found["results"]:
        print("\nResults")
        _print_rows([f"  {name}", result["text"]] for name, result in found["results"].items())


def _print_rows(rows: Iterable[Sequence[str]]) -> None:
    from headrace.cli.terminal import print_columns
    from headrace.report.markdown import printable

    print_columns([printable(cell).replace("\n", " ") for cell in row] for row in rows)
