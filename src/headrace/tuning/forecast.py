"""How long the whole job will take with the winning settings."""

import time
from typing import Any

from headrace.engine.parts import Markers, merge
from headrace.engine.preparation import Prepared
from headrace.engine.steps import Step
from headrace.outputs import Reduction, Rows
from headrace.storage.tables import write_table
from headrace.tuning.bench import LiveBench
from headrace.tuning.reference import saved_outputs
from headrace.tuning.sample import Sample
from headrace.tuning.stopwatch import Lap
from headrace.tuning.sweep import input_bytes


def other_passes_seconds(bench: LiveBench, prepared: Prepared, rate: float) -> float:
    """Of the passes that the sweep did not time. One that the budget does not reach is taken to run at `rate`."""
    seconds = 0.0
    for step, schedule in zip(prepared.steps, prepared.schedules, strict=True):
        if step.stages_a_copy or step.name == bench.space.step.name:
            continue
        own = rate
        if bench.clock.left_seconds > 3 * bench.seconds:
            with bench.rig.stopwatch(Sample(step), schedule, prepared.workers, bench.clock.deadline) as watch:
                lap = watch.time(bench.seconds)
            own = rate if lap.stopped else lap.bytes_per_second
        seconds += input_bytes(step) / own
    return seconds


def gathering_seconds(bench: LiveBench, lap: Lap) -> float:
    """Reading every marker, merging, and writing the tables, scaled from one piece of the lap."""
    step, piece = bench.sample.step, lap.pieces[0]
    seconds = 0.0
    for member in step.work.members:
        begun = time.perf_counter()
        saved = saved_outputs(Markers(step), piece, member)
        for name, output in member.plan.outputs.items():
            if isinstance(output, Reduction):
                merge((member.name, name), output, saved[name], saved[name])
        seconds += (time.perf_counter() - begun) * step.layout.grid.parts_total * bool(saved)
        if rows := {name: saved[name][0] for name in member.outputs(Rows)}:
            count = len(next(iter(rows.values())))
            fixed, whole = (_writing_seconds(step, {k: v[:n] for k, v in rows.items()}) for n in (1, count))
            seconds += fixed + max(whole - fixed, 0) * step.work.extent[0] / count
    return seconds


def _writing_seconds(step: Step, columns: dict[str, Any]) -> float:
    begun = time.perf_counter()
    write_table(step.temporaries / "rows.parquet", [columns], 0, {}, step.temporaries)
    return time.perf_counter() - begun
