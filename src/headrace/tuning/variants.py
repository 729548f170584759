"""The timed step under other values of its workloads' parameters. Each set of values is planned once."""

from dataclasses import replace
from typing import Any

from headrace.engine.planning.step import Step
from headrace.engine.prepare import Planned, Prepared
from headrace.errors import InputError
from headrace.storage.writing.durable import writing
from headrace.tuning.parameters import default_tunables, open_tunables, replanned, tunable_values, with_values
from headrace.tuning.search.trials import Params
from headrace.tuning.sweep import Sweep, timed_step
from headrace.units import MiB

_KEPT_STATE_BYTES = 64 * MiB
"""Larger models are loaded again for each change of values, so that the budget never holds two."""


class Variants:
    def __init__(self, sweep: Sweep, planned: Planned, prepared: Prepared) -> None:
        self._sweep, self._planned, self._machine = sweep, planned, prepared.machine
        self._timed, job = timed_step(prepared), planned.job
        # An earlier pass is named like `rmsf (earlier pass)`.
        owners = {member.name.partition(" (")[0] for member in self._timed.work.steps}
        self.candidates = {
            key: values
            for key, values in open_tunables(job).items()
            if key not in sweep.vary and ("." not in key or key.rpartition(".")[0] in owners)
        }
        """Of the tunables that are swept: the open ones of the pass that is timed."""
        self.default: Params = tuple((key, default_tunables(job)[key]) for key in self.candidates)
        as_planned = tuple((key, tunable_values(job)[key]) for key in self.candidates)
        self._plans: dict[Params, tuple[Planned, Step]] = {as_planned: (planned, self._timed)}
        self._usable: dict[Params, bool] = {}

    def planned(self, params: Params) -> Planned:
        return self._plan(params)[0]

    def step(self, params: Params) -> Step:
        return self._plan(params)[1]

    def is_usable(self, params: Params) -> bool:
        """Whether the job can be planned with these values of its tunables, and then cuts the work alike."""
        if params not in self._usable:
            try:
                alike = self.step(params).layout == self._timed.layout
                fault = "" if alike else "It changes what is read or written, which a Tunable must not."
            except InputError as error:
                fault = str(error)
            if fault:
                self._planned.source.warn(f"The sweep leaves out {in_words(params)}. {fault}")
            self._usable[params] = not fault
        return self._usable[params]

    def unload_others(self, params: Params) -> None:
        for other, (planned, _) in self._plans.items():
            for member in (member for work in planned.passes for member in work.steps):
                if other != params and member.setup and member.state_bytes > _KEPT_STATE_BYTES:
                    member.setup.unload()

    def _plan(self, params: Params) -> tuple[Planned, Step]:
        if params not in self._plans:
            self.unload_others(params)
            values = {key: self._sweep.value_of(key, label) for key, label in params}
            planned = replanned(self._planned, with_values(self._planned.job, values))
            with planned.warnings_set_aside(silent=True):
                steps = self._sweep.prepare(planned, self._machine).steps
            step = next((step for step in steps if step.name == self._timed.name), None)
            if step is None:
                raise InputError(f"With {in_words(params)}, the job has other passes.")
            self._plans[params] = planned, self._with_the_same_parts(step)
        return self._plans[params]

    def _with_the_same_parts(self, step: Step) -> Step:
        """Outputs are compared part by part, and a plan's estimates of speed and memory would move the parts."""
        ours, theirs = step.layout, self._timed.layout
        if ours.arrays != theirs.arrays:  # Such as those of another type, which need stores of their own.
            stores = step.folder / f"variant {len(self._plans)}"
            with writing(stores):
                stores.mkdir(parents=True, exist_ok=True)
            step = replace(step, stores=stores)
        same_cells = replace(ours.grid, part=theirs.grid.part, cuts=theirs.grid.cuts) == theirs.grid
        return replace(step, layout=replace(ours, grid=theirs.grid)) if same_cells else step


def in_words(params: Params | dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in dict(params).items())
