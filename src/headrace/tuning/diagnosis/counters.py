"""Hardware counters of one batch's kernels, from Nsight Compute. It is told to leave the card's clocks alone."""

import csv
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.devices.machine import open_device, worker_environment
from headrace.engine.executors.dask.pickling import pack
from headrace.storage.writing.durable import writing
from headrace.tuning.search.space import StepSpace
from headrace.tuning.search.trials import Point
from headrace.tuning.timing.sample import Loop
from headrace.units import MiB, exact_bytes

_LARGEST_BATCH_BYTES = 256 * MiB  # The profiler saves and restores the batch around each replay of a kernel.
_MOST_LAUNCHES = 200
_TIMEOUT_SECONDS = 300
_SATURATED_PERCENT = 40

_OPERATIONS = {
    f"sm__sass_thread_inst_executed_op_{width}{operation}_pred_on.sum": 2 if operation == "fma" else 1
    for width in "fd"
    for operation in ("add", "mul", "fma")
}
_NANOSECONDS, _INSTRUCTIONS = "gpu__time_duration.sum", "smsp__inst_executed.sum"
_DRAM, _L2 = "dram__bytes.sum", "lts__t_bytes.sum"
_COMPUTE = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
_MEMORY = "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"
_PEAK_FMAS = (
    "sm__sass_thread_inst_executed_op_ffma_pred_on.sum.peak_sustained",
    "sm__cycles_elapsed.avg.per_second",
)
_PEAK_DRAM = "dram__bytes.sum.peak_sustained", "dram__cycles_elapsed.avg.per_second"
"""Each peak is a count per cycle, and cycles per second."""
_METRICS = (
    *_OPERATIONS,
    _NANOSECONDS,
    _INSTRUCTIONS,
    _DRAM,
    _L2,
    _COMPUTE,
    _MEMORY,
    *_PEAK_FMAS,
    *_PEAK_DRAM,
)

Launch = Mapping[str, float]


class _ProfilerError(Exception):
    pass


def count_kernels(space: StepSpace, best: Point) -> dict[str, Any]:
    """Counters are an extra, so whatever prevents them becomes a `note`."""
    machine = space.machine
    try:
        if machine.kind != "cuda" or machine.workers:
            raise _ProfilerError("they need a GPU on this machine")
        profiler = _profiler()
        if not profiler:
            raise _ProfilerError("Nsight Compute is not installed, or its `ncu` is not on the PATH")
        step_file = _write_pickled_step(space, best)
        devices = [
            {"device": label, "name": machine.name, **summarise(_profile(profiler, label, step_file))}
            for label in machine.devices
        ]
    except _ProfilerError as error:
        return {"note": f"There are no hardware counters: {error}.", "devices": []}
    return {"note": None, "devices": devices}


def summarise(table: str) -> dict[str, Any]:
    """From the profiler's raw page, as CSV in base units: the card's roofline, and each kernel's place under it."""
    lines = table.splitlines()
    header = next((n for n, line in enumerate(lines) if line.startswith('"ID"')), len(lines))
    kernels: dict[str, list[Launch]] = defaultdict(list)
    for row in csv.DictReader(lines[header:]):
        if row["ID"].isdecimal():
            kernels[row["Kernel Name"]].append({name: _number(row.get(name)) for name in _METRICS})
    if not kernels:
        raise _ProfilerError("the batch launched no kernel")
    longest = max(
        (each for launches in kernels.values() for each in launches), key=lambda each: each[_NANOSECONDS]
    )
    return {
        "peak_flops": 2 * longest[_PEAK_FMAS[0]] * longest[_PEAK_FMAS[1]] or None,
        "peak_bytes_per_second": longest[_PEAK_DRAM[0]] * longest[_PEAK_DRAM[1]] or None,
        "kernels": sorted(
            (_kernel(name, launches) for name, launches in kernels.items()), key=lambda k: -k["seconds"]
        ),
    }


def _kernel(name: str, launches: Sequence[Launch]) -> dict[str, Any]:
    total = {metric: sum(launch[metric] for launch in launches) for metric in _METRICS}
    nanoseconds = total[_NANOSECONDS] or 1
    flops = sum(total[metric] * weight for metric, weight in _OPERATIONS.items())
    compute, memory = (
        sum(launch[metric] * launch[_NANOSECONDS] for launch in launches) / nanoseconds
        for metric in (_COMPUTE, _MEMORY)
    )
    busiest = "compute" if compute > memory else "memory"
    return {
        "name": name,
        "launches": len(launches),
        "seconds": nanoseconds / 1e9,
        "instructions": total[_INSTRUCTIONS],
        "flops": flops,
        "dram_bytes": total[_DRAM],
        "l2_bytes": total[_L2],
        "flops_per_byte": flops / total[_DRAM] if total[_DRAM] else None,
        "flops_per_second": flops / nanoseconds * 1e9,
        "bytes_per_second": total[_DRAM] / nanoseconds * 1e9,
        "compute_percent": compute,
        "memory_percent": memory,
        "bound": busiest if max(compute, memory) > _SATURATED_PERCENT else "latency",
    }


def _number(text: str | None) -> float:
    """0 for a counter that this card lacks."""
    digits = (text or "").replace(",", "")
    return float(digits) if digits[:1].isdecimal() else 0.0


def _profiler() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return shutil.which("ncu") or shutil.which("ncu", path=toolkit / "bin")


def _write_pickled_step(space: StepSpace, best: Point) -> Path:
    small = space.schedule(best).batch_bytes <= _LARGEST_BATCH_BYTES
    size = best.batch_size if small else exact_bytes(_LARGEST_BATCH_BYTES)
    schedule = space.schedule(replace(best, batch_size=size, prefetch=0, decode="host"))
    folders, work = pack(Loop(space.step_of(best.params)).step, schedule, space.settings.replace(cache=None))
    path = space.step.folder / "profiled"
    with writing(path):
        path.write_bytes(json.dumps([*sys.path, *folders]).encode() + b"\n" + work)
    open_device(space.machine.devices[0]).expect(None)  # The profiled process needs the memory now.
    return path


def _profile(profiler: str, label: str, step_file: Path) -> str:
    command = [profiler, "--clock-control", "none", "--profile-from-start", "off", "--csv", "--page", "raw"]
    command += [
        "--print-units",
        "base",
        "--launch-count",
        str(_MOST_LAUNCHES),
        "--metrics",
        ",".join(_METRICS),
    ]
    command += [sys.executable, "-m", "headrace.tuning.diagnosis.profiled_process", str(step_file)]
    environment = os.environ | worker_environment(label) | {"LC_ALL": "C"}
    try:
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _ProfilerError(f"`ncu` did not finish ({type(error).__name__})") from error
    if "ERR_NVGPUCTRPERM" in done.stdout:
        raise _ProfilerError("the driver lets only administrators read them (ERR_NVGPUCTRPERM)")
    if done.returncode:
        errors = [line for line in done.stdout.splitlines() if line.startswith("==ERROR==")]
        raise _ProfilerError(f"`ncu` failed: {' '.join(done.stderr.splitlines()[-1:] + errors[:1]):.300}")
    return done.stdout
