"""Whole commands on a generated store, each beside its floor, in one run.

A floor is the least that any program of that kind takes: a script that reads the store, or an empty Prefect flow.
Every figure is the wall time of a new process. Commands take turns, so that a busy moment slows them alike.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.stores import make_kind
from headrace.devices.machine import find_machine
from headrace.flows.server import EmbeddedServer
from headrace.units import GiB, MiB, format_bytes, parse_bytes

READING = "import sys, zarr, pyarrow; zarr.open_array(sys.argv[1])[:]"
EMPTY_FLOW = "import prefect; prefect.flow(lambda: None, name='empty')()"
CUPY_START = "import cupy; cupy.zeros(1).get()"
WARM_RUN = """
import sys, time, headrace
for _ in range(2):
    start = time.perf_counter()
    headrace.run("stats", sys.argv[1], sys.argv[2], device="cuda", overwrite=True)
print(time.perf_counter() - start)
"""


def python(*arguments, **environment):
    """The seconds that it took, and what it printed."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start, done.stdout


def compare(command, floor, repeats):
    """Medians, after one round that is not counted."""
    rounds = [(command(), floor()) for _ in range(1 + repeats)][1:]
    seconds, floor_seconds = map(statistics.median, zip(*rounds, strict=True))
    return {"seconds": seconds, "floor": floor_seconds, "ratio": seconds / floor_seconds}


@contextmanager
def running_server():
    server = EmbeddedServer()
    try:
        server.wait()
        yield {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.password}
    finally:
        server.stop()


def measure(folder, device, options):
    store, out = folder / "store.zarr", folder / "out"
    make_kind("coordinates-zstd", store, options.size, 2 * GiB)
    python("-m", "headrace", "doctor")  # It compiles what a first run would leave unfinished.

    def run(*flags, **environment):
        shutil.rmtree(out, ignore_errors=True)
        job = ["stats", store, "--out", out, "--device", device, *flags]
        return python("-m", "headrace", "run", *job, **environment)[0]

    def first_run():
        empty = tempfile.mkdtemp(dir=folder)
        return run("--direct", NUMBA_CACHE_DIR=empty, CUPY_CACHE_DIR=empty, CUDA_CACHE_PATH=empty)

    def direct_floor():
        if device == "cpu":
            return python("-c", READING, store)[0]
        return python("-c", CUPY_START)[0] + float(python("-c", WARM_RUN, store, out)[1])

    def empty_flow(**environment):
        return python("-c", EMPTY_FLOW, **environment)[0]

    yield "--direct", compare(lambda: run("--direct"), direct_floor, options.repeats)
    yield "--direct, nothing compiled yet", compare(first_run, lambda: run("--direct"), options.repeats)
    if options.prefect:
        with running_server() as login:
            found = compare(lambda: run(**login), lambda: empty_flow(**login), options.repeats)
        yield "on a running server", found
        temporary = {"PREFECT_SERVER_EPHEMERAL_ENABLED": "true"}
        yield "on the embedded server", compare(run, lambda: empty_flow(**temporary), options.repeats)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", type=parse_bytes, default=4 * MiB, help="of the store")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--prefect", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args(arguments)
    machine = find_machine(options.device)
    print(
        f"{machine.name}, {machine.cores} cores; stats on a generated store of {format_bytes(options.size)}"
    )
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("PREFECT_API_URL", "PYTHONDONTWRITEBYTECODE"):
            os.environ.pop(name, None)
        os.environ.update(HEADRACE_HOME=f"{folder}/home", PREFECT_HOME=f"{folder}/prefect")
        os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
        for label, found in measure(Path(folder), machine.kind, options):
            figures[label] = found
            print(
                "{:32} {seconds:6.2f} s, {ratio:.2f} times {floor:.2f} s".format(label, **found), flush=True
            )
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))
    return figures


if __name__ == "__main__":
    main()
