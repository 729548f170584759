"""A sweep as the user asked for it, and all that can refuse it. Nothing is written here."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.devices.machine import Machine
from headrace.engine.executors.choose import Workers
from headrace.engine.planning.grid import Coverage
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Planned, Prepared, prepare
from headrace.engine.resume.folder import FOLDER, OutputFolder
from headrace.engine.resume.identity import parameters
from headrace.errors import InputError
from headrace.job import Job, make_workloads
from headrace.jobfile import AllOptions
from headrace.settings import TUNED, Settings, validated
from headrace.tuning.parameters import tunable_values
from headrace.tuning.search.space import Lists, StepSpace
from headrace.tuning.search.trials import TRIALS
from headrace.units import GiB, format_bytes, format_seconds

TUNING = "tuning.json"
_SHORTEST_BUDGET_SECONDS = 0.05
_MOST_STAGED_BYTES = 8 * GiB
_MOST_COMBINATIONS = 10_000
_MOST_VARIED = 64


class UntunableError(InputError):
    """The job can run, but no sweep of it can be made."""


@dataclass(frozen=True)
class Sweep:
    job: Job
    """The job, with none of the tuned settings."""
    lists: Lists
    budget_seconds: float
    price_per_hour: float | None = None
    counters: bool = False
    vary: Mapping[str, Mapping[Any, Any]] = field(default_factory=dict)
    """For each key, its values under their labels: what the trials and the report show of them."""
    direct: bool = True
    """Whether the sweep runs without Prefect. It predicts a command that does likewise."""

    def value_of(self, key: str, label: Any) -> Any:
        return self.vary[key][label] if key in self.vary else label

    def own_params(self) -> dict[str, Any]:
        """The job's value of each parameter that has a column among the trials."""
        return tunable_values(self.job) | {key: _label(self.job, key) for key in self.vary}

    @property
    def scratch(self) -> Path:
        """The folder for trials. It lies beside the real results, so that trials write to the same disk."""
        return self.job.out / FOLDER / "sweep"

    def workers(self, planned: Planned) -> Workers:
        # A trial that filled the chunk cache would leave later ones timing the cache.
        settings = self._with_most_workers().replace(cache=None)
        return Workers(settings, None, planned.paths_for_workers())

    def prepare(self, planned: Planned, machine: Machine, settings: Settings | None = None) -> Prepared:
        """The job as a run would lay it out, but in the scratch folder."""
        job = replace(self.job, out=self.scratch, settings=settings or self._with_most_workers())
        return prepare(replace(planned, job=job), machine)

    def check(self, planned: Planned, machine: Machine) -> Prepared:
        output = OutputFolder(self.job.out)
        output.check_free([], [])
        for path in (self.job.out / TUNING, self.job.out / TRIALS):
            if path.exists() and not (output.working / "swept").exists():
                raise InputError(f"{path} exists, and headrace did not write it. Choose another --out.")
        prepared = self.prepare(planned, machine)
        _check_staging(prepared)
        if machine.workers and max(self.lists.get("workers", [0])) > machine.workers:
            raise InputError(f"The cluster has only {machine.workers} workers. Lower --workers.")
        space = StepSpace(timed_step(prepared), machine, self.job.settings, self.lists)
        if not any(map(space.fits, space.listed)):
            space.schedule(space.listed[0])  # Raises, and says what it needs.
        return prepared

    def _with_most_workers(self) -> Settings:
        return self.job.settings.replace(workers=max(self.lists.get("workers", ()), default=None))


def make_sweep(job: Job, tuned: Mapping[str, Any], options: AllOptions) -> Sweep:
    """`tuned` has a value or a list for some of the tuned settings."""
    lists = {name: _values(name, tuned[name]) for name in TUNED if tuned.get(name) is not None}
    count = math.prod(map(len, lists.values()))
    if count > _MOST_COMBINATIONS:
        raise InputError(f"The lists make {count} combinations. Shorten them, or leave one to the search.")
    untuned = replace(job, settings=job.settings.replace(**dict.fromkeys(TUNED)))
    if options.budget < _SHORTEST_BUDGET_SECONDS:
        raise too_short(options.budget, 5)
    return Sweep(
        untuned, lists, options.budget, options.price_per_hour, options.counters, _varied(job, options.vary)
    )


def _varied(job: Job, vary: Mapping[str, Sequence[Any]]) -> dict[str, dict[Any, Any]]:
    count = math.prod(map(len, vary.values()))
    if count > _MOST_VARIED:
        raise InputError(
            f"`vary` makes {count} combinations, and {_MOST_VARIED} is the most. Shorten its lists."
        )
    varied = {}
    for key, values in vary.items():
        if key in TUNED and not any(key in type(workload).model_fields for workload in job.workloads):
            raise InputError(
                f"{key!r} is a setting, not a parameter. List its values as --{key.replace('_', '-')} A,B."
            )
        jobs = [replace(job, workloads=make_workloads(job.workloads, {key: value})) for value in values]
        # The tunables' keys are these, and one parameter gets one column.
        own_key = key.rpartition(".")[2] if len(job.workloads) == 1 else key
        varied[own_key] = {_label(other, key): value for other, value in zip(jobs, values, strict=True)}
    return varied


def _label(job: Job, key: str) -> Any:
    """A parameter's value as a number or as text, without secrets."""
    owner, _, name = key.rpartition(".")
    takers = (own for own in job.workloads if owner in ("", own.name) and name in type(own).model_fields)
    taker = next(takers, None)
    if taker is None:
        raise InputError(f"`vary` takes single parameters, and {key!r} is a workload. Write {key}.NAME.")
    value = parameters(taker)[name]
    return json.dumps(value) if isinstance(value, list | dict) else value


def timed_step(prepared: Prepared) -> Step:
    """The pass that is likely to take longest. The settings that suit it serve the others too."""
    steps = [step for step in reversed(prepared.steps) if not step.stages_a_copy]
    return max(steps, key=lambda step: input_bytes(step) / step.work.core_bytes_per_second)


def input_bytes(step: Step) -> int:
    return Coverage(step.work, step.layout.grid).input_bytes


def too_short(budget_seconds: float, needed_seconds: float) -> InputError:
    return UntunableError(
        f"The budget of {format_seconds(budget_seconds)} is too short for any trial. "
        f"Give --budget {math.ceil(needed_seconds)}s or more."
    )


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, str):
        given = given.split(",")
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed or any(value is None for value in listed):
        raise InputError(f"The setting {name!r} cannot be {given!r}: give a value, or a list of values.")
    stripped = (value.strip() if isinstance(value, str) else value for value in listed)
    return list(
        dict.fromkeys(getattr(validated(Settings, {name: value}, "setting"), name) for value in stripped)
    )


def _check_staging(prepared: Prepared) -> None:
    """Trials need the whole staged copy, which a sweep makes as it starts."""
    staged_bytes = sum(input_bytes(step) for step in prepared.steps if step.stages_a_copy)
    if staged_bytes > _MOST_STAGED_BYTES:
        raise UntunableError(
            f"This job first copies {format_bytes(staged_bytes)} into smaller tiles, which is too much for a "
            "sweep. Make that copy once with `headrace rechunk`, and tune on it."
        )
