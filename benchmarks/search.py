"""The tuner's search against an exhaustive grid, Optuna's TPE and random search, on generated data.

python -m benchmarks.search record DIR     time every point of each grid; one JSON file for each job
python -m benchmarks.search replay DIR     give each method a tenth of each grid's time, on those recordings
python -m benchmarks.search live DIR       the real search in that time, then its choice against the grid's best

The jobs `decode`, `read` and `compute` are for a GPU, and their grids are small, so each method gets a fifth.
`remote`, `tunable` and `tight` run on the CPU.
"""

import argparse
import itertools
import json
import math
import random
import statistics
import tempfile
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bound_jobs import BoundJob, Churn, Glance
from benchmarks.replay import METHODS, Recording, outcomes
from benchmarks.waiting_jobs import Blocked, Hungry, make_store, served_slowly
from headrace.engine.prepare import plan_job
from headrace.job import make_job
from headrace.jobfile import AllOptions
from headrace.tuning.search.space import StepSpace
from headrace.tuning.search.strategy import search
from headrace.tuning.search.trials import Point
from headrace.tuning.sweep import make_sweep, timed_step
from headrace.tuning.timing.evaluator import LiveEvaluator
from headrace.tuning.timing.runner import TrialRunner
from headrace.tuning.timing.time_budget import TimeBudget
from headrace.tuning.timing.warm_up import run_warm_up
from headrace.tuning.variants import Variants
from headrace.units import MiB, exact_bytes, format_rate, parse_bytes
from headrace.workload import tunables

SHARE_OF_THE_GRID = 0.1
SHARE_OF_A_SMALL_GRID = 0.2
"""A tenth of 64 points would be six trials."""
_RETIMED_POINTS, _RETIMINGS = 6, 4
"""The leaders are timed again, and their first rates, which made them leaders, are set aside."""


@dataclass(frozen=True)
class Grid:
    """A job, and the values of each setting. Every candidate of a `Tunable` is in the grid too."""

    job: BoundJob
    batches: tuple
    """Sizes; or, for the stores that `--size` sets, how many batches the store makes."""
    depths: tuple
    readers: tuple
    size_bytes: int | None = None
    remote: bool = False


_SIZES = ("64KiB", "128KiB", "256KiB", "512KiB", "1MiB", "2MiB", "4MiB")
_TIGHT = BoundJob(Hungry(), "noise", {"host_memory": "64MiB"})
GRIDS = {
    "decode": Grid(BoundJob("stats", "coordinates-zstd"), (64, 32, 16, 8), (1, 2, 4, 6), (4, 8, 14, 20)),
    "read": Grid(BoundJob("stats", "coordinates-raw"), (256, 64, 32, 16), (1, 3, 7, 11), (6, 10, 14, 20)),
    "compute": Grid(BoundJob(Churn(), "coordinates-raw"), (512, 128, 32, 16), (0, 1, 3, 7), (2, 4, 8, 14)),
    "remote": Grid(
        BoundJob(Glance(), "noise"), _SIZES[2:], (1, 2, 5, 11), (1, 2, 4, 8, 16, 32), 32 * MiB, True
    ),
    "tunable": Grid(BoundJob(Blocked(), "noise"), _SIZES[2:], (0, 1, 2, 5), (1, 2), 32 * MiB),
    "tight": Grid(_TIGHT, _SIZES, (0, 1, 2, 3, 5, 7, 11, 15), (1, 2, 4, 8), 256 * MiB),
}
CPU_GRID = (64, 32, 16, 8), (0, 1, 2, 4), (1, 2, 3, 4)


def share_for(recording):
    return SHARE_OF_THE_GRID if len(recording.points) > 64 else SHARE_OF_A_SMALL_GRID


@contextmanager
def open_evaluator(grid, options, budget_seconds):
    with ExitStack() as held:
        if grid.size_bytes:
            store = make_store(options.stores / f"noise-{grid.size_bytes}.zarr", grid.size_bytes)
        else:
            store = grid.job.store(options.stores, options.size)
        store = held.enter_context(served_slowly(store)) if grid.remote else store
        out = held.enter_context(tempfile.TemporaryDirectory())
        settings = grid.job.settings | {"device": "cpu" if grid.size_bytes else options.device}
        sweep = make_sweep(make_job(grid.job.workload, store, out, {}, settings), {}, AllOptions())
        planned = plan_job(sweep.job)
        workers = held.enter_context(closing(sweep.workers(planned)))
        prepared = sweep.prepare(planned, workers.machine())
        workers.start(prepared.machine, 1)
        variants = Variants(sweep, planned, prepared)
        space = StepSpace(timed_step(prepared), prepared.machine, sweep.job.settings, {}, variants=variants)
        warm_up = run_warm_up(TrialRunner(prepared, workers), space)
        trial_runner, rate = TrialRunner(prepared, workers, warm_up.uncached), warm_up.bytes_per_second
        time_budget = TimeBudget(budget_seconds)
        # No baseline or diagnosis follows, so the search has the whole budget.
        yield LiveEvaluator(trial_runner, space, time_budget, options.seconds, rate, later_shares=(0, 0))


def _points(grid, space, options):
    usual, (sizes, depths, readers) = space.untuned, (grid.batches, grid.depths, grid.readers)
    if not grid.size_bytes:
        shares, depths, readers = CPU_GRID if space.machine.kind == "cpu" else (sizes, depths, readers)
        sizes = [exact_bytes(options.size // share) for share in shares]
    candidates = tunables(grid.job.workload) if grid.size_bytes else {}
    params = [
        tuple(zip(candidates, values, strict=True)) for values in itertools.product(*candidates.values())
    ]
    return [
        Point(*own, 1, usual.decode, values)
        for *own, values in itertools.product(sizes, depths, readers, params)
    ]


def record(name, options):
    """Every trial's output is checked against the first's. The grid's time is that of its first pass."""
    grid = GRIDS[name]
    with open_evaluator(grid, options, math.inf) as evaluator:
        space = evaluator.space
        points = [point for point in _points(grid, space, options) if space.fits(point)]
        random.Random(0).shuffle(points)
        # Large slabs serve as smaller ones, so in this order the grid is not charged for pinning them again.
        points = sorted(points[: options.points], key=lambda point: -space.unbounded(point).slab_bytes)
        trials = {point: [evaluator.run(point, "search", "", options.seconds)] for point in points}
        grid_seconds = evaluator.time_budget.spent_seconds
        for number in range(1, options.passes):
            for point in random.Random(number).sample(points, len(points)):
                trials[point].append(evaluator.run(point, "repeat", "", options.seconds))
        leaders = sorted(points, key=lambda point: -_median_rate(trials[point]))[:_RETIMED_POINTS]
        trials |= {point: [] for point in leaders}
        for point in leaders * _RETIMINGS:
            trials[point].append(evaluator.run(point, "repeat", "", options.seconds))
        usual = space.untuned
        usual_trials = [evaluator.run(usual, "default", "", options.seconds) for _ in range(options.passes)]
    workload, size = grid.job.workload, exact_bytes(grid.size_bytes or options.size)
    entries = [_recorded(point, trials[point]) for point in sorted(trials, key=str)]
    return {
        "job": f"{getattr(workload, 'name', workload)} on generated {grid.job.kind}, {size}",
        "hardware": f"{space.machine.name}, {space.machine.cores} cores",
        "trial_seconds": options.seconds,
        "grid_seconds": round(grid_seconds, 3),
        "rule_of_thumb": _recorded(usual, usual_trials),
        "columns": list(entries[0]),
        "points": [list(entry.values()) for entry in entries],
    }


def _median_rate(trials):
    return statistics.median(trial.bytes_per_second or 0 for trial in trials)


def _recorded(point, trials):
    return point.keywords() | {
        "status": trials[0].status,
        "bottleneck": trials[0].bottleneck,
        "rates": [round(trial.bytes_per_second or 0) for trial in trials],
        "cost_seconds": round(statistics.fmean(trial.cost_seconds for trial in trials), 3),
        "memory_bytes": trials[0].planned_host_bytes + trials[0].planned_device_bytes,
    }


def save(name, options):
    recording = record(name, options)
    text = json.dumps(recording, separators=(",", ":")).replace('],["', '],\n["')
    (options.folder / f"{name}.json").write_text(text + "\n")
    print(
        f"{name}: {len(recording['points'])} points in {recording['grid_seconds']} s on {recording['hardware']}"
    )


def replay(name, options):
    recording = Recording(options.folder / f"{name}.json")
    saved, usual = recording.saved, recording.share_of_the_best(recording.listed[0])
    print(
        f"{saved['job']}, recorded on {saved['hardware']}: {len(recording.points)} points in {saved['grid_seconds']} s"
    )
    print(
        f"  best {format_rate(recording.best_rate)}, noise {recording.noise:.1%}, starting point {usual:.1%}"
    )
    for start, anywhere in (("the rule of thumb", False), ("any point", True)):
        print(f"  from {start}, {options.seeds} times")
        for label, method in METHODS.items():
            shares = outcomes(recording, method, share_for(recording), options.seeds, anywhere)
            near = statistics.fmean(share >= 0.95 for share in shares)
            print(f"    {label:10} mean {statistics.fmean(shares):.1%} of the best, within 5% in {near:.0%}")


def live(name, options):
    """The search is free to leave the grid. Its choice and the grid's best three are then timed in turns."""
    recording = Recording(options.folder / f"{name}.json")
    grid_seconds, options.seconds = recording.saved["grid_seconds"], recording.saved["trial_seconds"]
    with open_evaluator(GRIDS[name], options, share_for(recording) * grid_seconds) as evaluator:
        chosen = search(evaluator.space, evaluator).best
        spent, count, evaluator.time_budget.budget_seconds = (
            evaluator.time_budget.spent_seconds,
            len(evaluator.trials),
            math.inf,
        )
        rivals = sorted(recording.rates, key=recording.rates.get)[-3:]
        trials = {point: [] for point in (chosen, *rivals)}
        for point in [*trials] * options.rounds:
            trials[point].append(evaluator.run(point, "repeat", "", options.seconds))
    rate, best = _median_rate(trials[chosen]), max(_median_rate(trials[point]) for point in rivals)
    print(
        f"{name} on {evaluator.space.machine.name}: {count} trials in {spent / grid_seconds:.1%} of the grid's time"
    )
    print(f"  chose {chosen}: {format_rate(rate)}, {rate / best:.1%} of the grid's best, {format_rate(best)}")
    for point, own in trials.items():
        print(
            " ", *point.keywords().values(), *(f"{(trial.bytes_per_second or 0) / 1e9:.3g}" for trial in own)
        )
    for trial in evaluator.trials if options.verbose else ():
        print(
            "   ",
            *trial.point.keywords().values(),
            trial.phase,
            trial.status,
            trial.bytes_per_second,
            trial.reason,
        )


MODES = {"record": save, "replay": replay, "live": live}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=(*MODES, "record+live"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", default=list(GRIDS), choices=GRIDS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=parse_bytes, default="8GiB")
    parser.add_argument("--seconds", type=float, default=0.1, help="length of a trial")
    parser.add_argument("--points", type=int, help="record only this many")
    parser.add_argument("--passes", type=int, default=2, help="timings of each point; at least 2")
    parser.add_argument("--stores", type=Path, help="a folder in which to make and keep the stores")
    parser.add_argument("--seeds", type=int, default=256, help="replays of each method")
    parser.add_argument("--rounds", type=int, default=6, help="timings of the live choice and its rivals")
    parser.add_argument("--verbose", action="store_true", help="list the live trials")
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as stores:
        options.stores = options.stores or Path(stores)
        for mode, name in itertools.product(options.mode.split("+"), options.jobs):
            MODES[mode](name, options)


if __name__ == "__main__":
    main()
