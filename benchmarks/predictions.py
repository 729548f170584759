"""A sweep's `command_seconds` against the wall time of the command that it prints, on generated data.

python -m benchmarks.predictions [--device cpu] [--jobs stats:16GiB churn:8GiB] [--prefect]

A job is a name and the size of its store. Beyond 1 GiB the store's files are hard links, so it is made in seconds.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks import bound_jobs
from benchmarks.commands import python
from benchmarks.stores import make_kind
from headrace.units import GiB, parse_bytes

JOBS = {
    "stats": ("stats", "coordinates-zstd"),
    "churn": (f"{bound_jobs.__file__}:Churn", "coordinates-raw"),
    "slow": (f"{bound_jobs.__file__}:Churn", "coordinates-raw", "-p", "rounds=1500"),
    "echo": (f"{bound_jobs.__file__}:Echo", "coordinates-raw"),
}
"""A workload, a kind of store, and further words of the command."""


def examine(job, options, folder):
    """The sweep's card, and the seconds of each real command."""
    name, _, size = job.partition(":")
    workload, kind, *words = JOBS[name]
    store, out = (options.stores or folder) / f"{kind}-{size}.zarr", folder / "out"
    if not store.exists():
        make_kind(kind, store, parse_bytes(size), GiB)
    words += ["--device", options.device, "--budget", options.budget, *["--direct"] * (not options.prefect)]
    card = json.loads(python("-m", "headrace", "tune", workload, store, "--out", out, "--json", *words)[1])
    seconds = []
    for _ in range(options.runs):
        shutil.rmtree(out)
        seconds.append(python("-m", *shlex.split(card["command"]))[0])
        if json.loads((out / "run.json").read_text())["input_bytes"] != card["prediction"]["input_bytes"]:
            raise AssertionError("The command did not do the whole job.")
    shutil.rmtree(out)
    return card, seconds


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--jobs", nargs="+", default=["stats:16GiB", "churn:32GiB", "echo:2GiB"], metavar="NAME:SIZE"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--budget", default="10s")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--prefect", action="store_true", help="commands without --direct")
    parser.add_argument("--stores", type=Path, help="a folder in which to make and keep the stores")
    parser.add_argument("--cards", type=Path, help="a folder in which to keep each tuning.json")
    options = parser.parse_args(arguments)
    errors = {}
    with tempfile.TemporaryDirectory() as folder:
        homes = {"HEADRACE_HOME": f"{folder}/home", "PREFECT_HOME": f"{folder}/prefect", "DO_NOT_TRACK": "1"}
        with mock.patch.dict(os.environ, homes):
            for job in options.jobs:
                card, seconds = examine(job, options, Path(folder))
                predicted, real = card["command_seconds"], statistics.median(seconds)
                errors[job] = predicted / real - 1
                print(
                    f"{job} on {card['hardware']['device']}, {card['command_kind']}: predicted {predicted:.3g} s, took "
                    f"{', '.join(f'{one:.3g}' for one in seconds)} s ({errors[job]:+.0%}); "
                    f"the sweep took {card['seconds'] / card['budget_seconds']:.0%} of its budget\n  {card['verdict']}",
                    flush=True,
                )
                if options.cards:
                    name = f"{job}-{options.device}-{card['command_kind']}.json".replace(":", "-")
                    (options.cards / name).write_text(json.dumps(card))
    return errors


if __name__ == "__main__":
    main()
