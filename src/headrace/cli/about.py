"""The commands that describe this installation: workloads and doctor."""

import importlib.metadata
import importlib.util
import json
import platform
import shutil
from typing import Annotated, Any

import typer

import headrace
from headrace.cli.flags import Json
from headrace.errors import InputError, install_command
from headrace.units import format_bytes

_EXTRAS = {
    "molecular": ("MDAnalysis", "rdkit"),
    "geo": ("rioxarray", "netCDF4", "h5py", "tifffile", "pyogrio", "pyproj", "shapely"),
    "models": ("sklearn", "joblib"),
}
_PACKAGES = {"sklearn": "scikit-learn"}
_LIBRARIES = ("numpy", "zarr", "numba", "prefect", "distributed")


def workloads(
    name: Annotated[
        str | None, typer.Argument(metavar="WORKLOAD", help="Describe this one's parameters.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the workloads, or one workload's parameters."""
    from headrace.cli.terminal import keeping_stdout_clear, print_columns, print_json, warn
    from headrace.workloads.loading import catalogue

    found = []
    for each in [name] if name else catalogue():
        try:
            with keeping_stdout_clear(as_json):
                found.append(_workload(each))
        except InputError as error:
            if name:
                raise
            warn([str(error)])  # One broken plug-in must not hide the rest.
    if as_json:
        print_json(found)
    elif name:
        print(found[0]["description"], end="\n\n")
        print_columns([("parameter", "default", "meaning"), *map(_parameter_row, found[0]["parameters"])])
    else:
        print_columns((entry["name"], entry["description"].partition("\n")[0]) for entry in found)
        print(
            "\n`headrace workloads NAME` lists a workload's parameters. One's own is named as file.py:Name."
        )


def doctor(as_json: Json = False) -> None:
    """Check the GPU, driver and extras, say what to install, and compile the reading loops."""
    from headrace.cli.terminal import print_columns, print_json, progress_bars

    with progress_bars() as bars, bars.waiting("Checking, and compiling the reading loops if they are new"):
        extras = {f"{extra} extra": _extra(extra) for extra in _EXTRAS}
        findings = {**_host(), **_gpu(), **extras, **_prefect(), **_loops()}
    if as_json:
        print_json(findings)
    else:
        print_columns(findings.items())


def _workload(name: str) -> dict[str, Any]:
    from inspect import cleandoc

    from headrace.workloads.loading import load_workload

    workload = load_workload(name)
    parameters = [
        {
            "name": key,
            "required": field.is_required(),
            "default": None if field.is_required() else field.get_default(call_default_factory=True),
            "description": " ".join((field.description or "").split()),
        }
        for key, field in workload.model_fields.items()
    ]
    description = cleandoc(workload.__doc__ or "").partition("\n\nRaises:")[0]  # The rest is for Python.
    return {"name": name, "description": description, "parameters": parameters}


def _parameter_row(parameter: dict[str, Any]) -> tuple[str, str, str]:
    default = "-" if parameter["default"] is None else json.dumps(parameter["default"], default=str)
    return parameter["name"], "required" if parameter["required"] else default, parameter["description"]


def _versions(*names: str) -> str:
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in names)
    return ", ".join(f"{package.name} {package.version}" for package in found if package)


def _host() -> dict[str, str]:
    from headrace.devices.host import free_host_bytes, processor_name, usable_cores

    return {
        "headrace": f"{headrace.__version__} on Python {platform.python_version()}, {platform.system()}",
        "libraries": _versions(*_LIBRARIES),
        "CPU": f"{processor_name()}; {usable_cores()} usable cores, {format_bytes(free_host_bytes())} free",
    }


def _gpu() -> dict[str, str]:
    from headrace import pieces
    from headrace.codecs import nvcomp
    from headrace.devices.cuda import cards, compatibility
    from headrace.devices.machine import find_machine

    driver, installed = cards.driver_version(), _versions("cupy-cuda13x", "cupy-cuda12x", "cupy")
    if not driver:
        return {
            "driver": "no NVIDIA driver was found. Install one; in a container, pass --gpus all; under Slurm, --gpus",
            "GPU": "none, so runs use the CPU",
            "CUDA extra": installed
            or f"not needed without a GPU; with one: {install_command('cuda13')} "
            "(cuda12 for drivers before 580, and for cards below compute capability 7.5, such as the V100)",
        }
    machine, install = find_machine(), compatibility.install_advice()
    findings = {
        "driver": f"supports CUDA {driver // 1000}.{driver % 1000 // 10}",
        "cards": "; ".join(map(str, cards.visible_cards())) or "none is visible",
        "GPU": f"not usable, so runs use the CPU: {machine.reason}",
        "CUDA extra": installed or f"missing; install it with: {install}",
    }
    if machine.kind != "cuda":
        return findings
    free = format_bytes(machine.free_device_bytes)
    findings["GPU"] = f"{len(machine.devices)} x {machine.name}; {free} free on the first"
    obstacles = [compatibility.card_obstacle(card) for card in cards.visible_cards()]
    if any(obstacles):
        findings["left out"] = ". ".join(dict.fromkeys(filter(None, obstacles)))
    findings["kernels"] = _try_a_kernel(machine.devices[0], install)
    findings["decoding"] = "on the GPU (LZ4 by nvCOMP)"
    obstacle = machine.decoder_obstacles.get(pieces.LZ4)
    if obstacle:
        remedy = (
            f"; mend it with: {install}" if obstacle in (nvcomp.NOT_INSTALLED, nvcomp.WRONG_VERSION) else ""
        )
        findings["decoding"] = f"LZ4 on the host only, as {obstacle}{remedy}"
    findings["counters"] = shutil.which("ncu") or "tune --counters needs Nsight Compute (ncu) on PATH"
    return findings


def _try_a_kernel(label: str, install: str) -> str:
    from headrace import pieces
    from headrace.devices.machine import open_device

    device = open_device(label)
    try:
        with device.bound():
            for kind in (pieces.ZSTD, pieces.ZLIB):
                device.has_decoders([kind])  # This compiles it, for later runs.
            int(device.xp.arange(4).sum())
    except Exception as error:  # A missing compiler or header shows in many ways.
        return f"cannot be compiled ({' '.join(str(error).split()):.200}); try: {install}"
    return "compile and run"


def missing_extra(extra: str) -> str | None:
    """What is missing of an extra, and the command that installs it."""
    missing = [module for module in _EXTRAS[extra] if not importlib.util.find_spec(module)]
    return f"{' and '.join(missing)} missing; install with: {install_command(extra)}" if missing else None


def _extra(extra: str) -> str:
    return missing_extra(extra) or _versions(*(_PACKAGES.get(module, module) for module in _EXTRAS[extra]))


def _loops() -> dict[str, str]:
    from headrace.jit import cache
    from headrace.sources.compiling import compile_loops

    compile_loops()
    if folder := cache.loops().writable_folder():
        return {"reading loops": f"compiled, and kept in {folder}"}
    return {
        "reading loops": f"cannot be kept in {cache.loops().folder}; set NUMBA_CACHE_DIR to a writable folder"
    }


def _prefect() -> dict[str, str]:
    from headrace.flows.server import describe

    return {"Prefect": describe()}
