"""The command that shows the whole product on generated data."""

from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.about import missing_extra
from headrace.cli.flags import Direct, Json, Verbose
from headrace.errors import InputError
from headrace.units import GiB, MiB, format_bytes, parse_bytes

CPU_BYTES, GPU_BYTES = 256 * MiB, 2 * GiB
STORE, SWEEP = "generated.zarr", "sweep"
XTC, SCENES = "generated-xtc", "generated-scenes"


def demo(
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Where all of it goes.")] = Path(
        "headrace-demo"
    ),
    device: Annotated[str, typer.Option(metavar="DEVICE", help="auto, cpu or cuda.")] = "auto",
    size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of the store; by default 2GiB on a GPU, else 256MiB.")
    ] = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="For the sweep.")] = "15s",
    direct: Direct = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Generate an XTC, GeoTIFFs and a Zarr store, and take each to its report. It uses a GPU if there is one."""
    from headrace.cli import terminal
    from headrace.cli.execution import execute_run, execute_sweep, show_outcome
    from headrace.flows import server
    from headrace.jobfile import job_of, job_spec

    out = out.expanduser().absolute()
    # A folder without the demo's store may hold the user's own results.
    job = job_spec(
        "rmsd,rg", out / STORE, out, device=device, budget=budget, overwrite=(out / STORE).exists()
    )
    if not job["overwrite"] and (out / "run.json").exists():
        raise InputError(f"{out} holds the results of another run. Choose another --out.")
    device, asked_bytes = job_of(job).settings.device, _bytes(size) if size else None
    if not direct:
        server.preload()
    from headrace.cli.demo_data import generate_trajectory
    from headrace.cli.demo_files import generate_scenes, generate_xtc, refuse_foreign
    from headrace.devices.machine import find_machine

    refuse_foreign(out / XTC)
    refuse_foreign(out / SCENES)
    machine = find_machine(device)
    size_bytes = asked_bytes or (GPU_BYTES if machine.kind == "cuda" else CPU_BYTES)
    terminal.note(f"Device: {machine.kind} ({machine.name}): {machine.reason}.")
    fields = [
        ("an XTC", "molecular", generate_xtc, out / XTC),
        ("GeoTIFFs", "geo", generate_scenes, out / SCENES),
    ]
    reports = {}
    with terminal.keeping_stdout_clear(as_json), terminal.progress_bars() as bars:
        if not direct:
            server.start()
        for step, (files, extra, generate, folder) in enumerate(fields, 1):
            if missing := missing_extra(extra):
                terminal.warn([f"The demo leaves out {files}: {missing}"])
                continue
            terminal.note(f"{step}/4 Generating {files} of made-up data, to analyse in place.")
            keys = generate(folder, size_bytes)
            on_files = job_spec(**keys, out=folder / "results", device=device, overwrite=True)
            execute_run(on_files, bars, direct=direct)
            reports[f"{keys['workload']} of {files}"] = folder / "results"
        terminal.note(f"3/4 Generating {format_bytes(size_bytes)} of trajectory as Zarr, and tuning on it.")
        generate_trajectory(out / STORE, size_bytes, bars.bar("Generating"))
        tuning = execute_sweep(job | {"out": str(out / SWEEP)}, bars, direct=direct)
        terminal.note("4/4 Running rmsd and rg with the best settings.")
        result = execute_run(job | tuning.best, bars, direct=direct)
    reports |= {"the sweep": out / SWEEP, "the tuned run": out}
    if not as_json:
        show_outcome(tuning, job, as_json=False)
        print()
    show_outcome(result, job, as_json=as_json)
    if not as_json:
        print(f"\nThe demo's data in {out} is generated. Open these in a browser:")
        rows = [(name, str(folder / "report.html")) for name, folder in reports.items()]
        terminal.print_columns(rows, indent="  ")


def _bytes(size: str) -> int:
    try:
        return parse_bytes(size)
    except ValueError as error:
        raise InputError(f"--size: {error}.") from None
