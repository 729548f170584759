"""How long the whole job will take with the winning settings."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from headrace.engine import publish
from headrace.engine.attempt import Attempt
from headrace.engine.planning.passes import Member
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Planned, Prepared, prepare
from headrace.engine.resume.markers import Markers
from headrace.engine.sinks.base import Parts, Sink
from headrace.source import Source
from headrace.storage.writing.tables import write_table
from headrace.tuning.sweep import input_bytes
from headrace.tuning.timing.evaluator import LiveEvaluator
from headrace.tuning.timing.sample import Sample
from headrace.tuning.timing.timer import Timing


def other_passes_seconds(evaluator: LiveEvaluator, prepared: Prepared, rate: float) -> float:
    """The time of the passes that the search did not time. One that the budget does not reach counts at `rate`."""
    seconds = 0.0
    for step, schedule in zip(prepared.steps, prepared.schedules, strict=True):
        if step.stages_a_copy or step.name == evaluator.space.step.name:
            continue
        pass_rate = rate
        if evaluator.time_budget.left_seconds > 3 * evaluator.seconds:
            with evaluator.trial_runner.open_timer(
                Sample(step), schedule, prepared.workers, evaluator.time_budget.deadline
            ) as timer:
                timing = timer.time(evaluator.seconds)
            pass_rate = rate if timing.stopped else timing.bytes_per_second
        seconds += input_bytes(step) / pass_rate
    return seconds


def opening_seconds(evaluator: LiveEvaluator, planned: Planned, prepared: Prepared) -> float:
    """Planning, the run's records, and starting an engine, in a process that is warm."""
    begun = time.perf_counter() - planned.seconds
    job = replace(prepared.job, out=prepared.job.out / "rehearsal")
    attempt = Attempt(prepare(replace(planned, job=job), prepared.machine), begun)
    with attempt.output.claim():
        attempt.begin()
        for step, timed, schedule in zip(
            attempt.prepared.steps, prepared.steps, prepared.schedules, strict=True
        ):
            publish.create_outputs(step)
            if timed.name == evaluator.space.step.name:
                evaluator.trial_runner.workers.runner(timed, schedule, prepared.workers).close()
        attempt.output.clear_temporaries()
    return time.perf_counter() - begun


def gathering_seconds(sample: Sample, source: Source, timing: Timing) -> float:
    """Reading every marker, merging, finishing and writing the tables, scaled from one excerpt of the timing."""
    step, seconds = sample.step, 0.0
    markers, parts = Markers(step), step.layout.grid.parts_total
    for member in step.work.members:
        for sink in member.sinks:
            begun = time.perf_counter()
            saved = markers.arrays(timing.excerpts[0], sink)
            if saved:
                seconds += (time.perf_counter() - begun) * parts
                seconds += sink.gathering_seconds(saved, parts, step.destination(member))
        if member.final and member.table:
            seconds += _finishing_seconds(step, member, source, timing.excerpts[0])
    return seconds


def _finishing_seconds(step: Step, member: Member, source: Source, excerpt: int) -> float:
    def only_part(sink: Sink[Any]) -> Parts:
        return [(step.sides(excerpt), Markers(step).open_arrays(excerpt, sink))]

    begun = time.perf_counter()
    with suppress(Exception):  # A workload may refuse to finish from a sample.
        columns = publish.finish(step, member, source, only_part).columns
        write_table(step.temporaries / "rows.parquet", [columns], 0, {}, step.temporaries)
    return time.perf_counter() - begun
