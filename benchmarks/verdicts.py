"""Four jobs on generated data, each built to have one limit: the verdict, and the predicted against the real time.

python -m benchmarks.verdicts [--device cpu] [--size 16GiB] [--budget 10s]
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import headrace
from benchmarks.bound_jobs import BoundJob, Churn, Echo, Glance
from headrace.units import format_rate, parse_bytes

JOBS = {
    "read": (BoundJob(Glance(), "coordinates-raw"), 1),
    "decode": (BoundJob(Glance(), "coordinates-zstd", {"decode": "host"}), 1),
    "compute": (BoundJob(Churn(), "coordinates-raw"), 1),
    "write": (BoundJob(Echo(), "coordinates-raw"), 8),
}
"""Each job, and by how much its store is smaller."""


def examine(name, options, folder):
    """The sweep's card, and the cards of whole runs with its settings. The last run's results are verified."""
    job, smaller = JOBS[name]
    store = job.store(options.stores or folder, options.size // smaller)
    tuning = headrace.tune(
        job.workload, store, folder / name, budget=options.budget, device=options.device, **job.settings
    )
    runs = [
        headrace.run(job.workload, store, folder / f"{name}{n}", device=options.device, **tuning.best)
        for n in range(options.runs)
    ]
    if options.verify and not (found := headrace.verify(runs[-1].out, sample="1B")).ok:
        raise AssertionError(found.summary())
    return tuning.card, [run.card for run in runs]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", type=parse_bytes, default="16GiB")
    parser.add_argument("--budget", default="10s")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--stores", type=Path, help="a folder in which to make and keep the stores")
    parser.add_argument("--no-verify", dest="verify", action="store_false")
    parser.add_argument("--out", type=Path, help="keep the sweeps and runs here")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, HEADRACE_HOME=folder):
        for name in options.jobs:
            sweep, runs = examine(name, options, options.out or Path(folder))
            predicted, real = (
                sweep["prediction"]["seconds"],
                statistics.median(run["seconds"] for run in runs),
            )
            ceilings = ", ".join(f"{k} {format_rate(v)}" for k, v in sweep["diagnosis"]["ceilings"].items())
            print(
                f"built to {name}, on {sweep['hardware']['device']}: {format_rate(sweep['bytes_per_second'])}"
            )
            print(
                f"  verdict {sweep['bottleneck']}; the run's own {runs[-1]['bottleneck']}; ceilings: {ceilings}"
            )
            print(f"  predicted {predicted:.3g} s, took {real:.3g} s ({predicted / real - 1:+.0%})")
            print(
                f"  the sweep took {sweep['seconds'] / sweep['budget_seconds']:.0%} of its budget", flush=True
            )


if __name__ == "__main__":
    main()
