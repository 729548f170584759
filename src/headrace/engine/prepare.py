"""Everything that can refuse a job, done before any of it runs. Nothing is written here."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from headrace.devices.machine import Machine, find_machine
from headrace.engine.chain.planning import plan_chain
from headrace.engine.planning.memory import Budget, budget_of
from headrace.engine.planning.passes import Pass, plan_passes
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.staging import StepMaker, layout_key
from headrace.engine.planning.step import Step
from headrace.engine.resume import format_1
from headrace.engine.resume.basis import Basis, make_basis
from headrace.engine.resume.checks import changed_chunks, changed_rows, refuse_absent_chunks
from headrace.engine.resume.folder import Manifest, OutputFolder, nearest_existing
from headrace.engine.resume.identity import (
    Identity,
    chain_facts,
    differences,
    facts_from_json,
    job_differences,
    make_identity,
    parameter_files,
    source_facts,
    uncompared_code,
    workload_facts,
)
from headrace.engine.resume.update import Comparison, Kept, Update
from headrace.engine.resume.watched_source import Observations, WatchedSource
from headrace.errors import BudgetError, InputError
from headrace.job import Job, option_files, settle_topology
from headrace.settings import Settings
from headrace.sources.objects import ObjectName, folders_behind
from headrace.sources.opening import open_source
from headrace.storage import versions
from headrace.storage.group import Group
from headrace.units import MiB, format_bytes

_WORKER_BYTES = 128 * MiB  # Less than an idle worker process takes.


@dataclass(frozen=True, eq=False)
class Planned:
    """A job's open source and its passes, which depend on neither the machine nor the output folder.

    Opening a source can mean reading a topology or hundreds of scenes. So a job is planned once, and its check,
    its sweep and its run all get this object.
    """

    job: Job
    source: Group
    passes: list[Pass]
    identity: Identity
    seen: Observations
    seconds: float
    """How long it took to open the source and plan."""

    def input_files(self) -> list[str]:
        """The path or URL of everything that the job reads, which its output must not replace."""
        of_parameters = [str(path) for workload in self.job.workloads for path in parameter_files(workload)]
        return [*self._data_locations(), *option_files(self.job.source_options), *of_parameters]

    def paths_for_workers(self) -> list[str]:
        """The local paths that the workers of a running cluster must see."""
        locations = self._data_locations()
        if self.source.files:  # Some files are read from a store that is kept under HEADRACE_HOME.
            variables = [variable for work in self.passes for variable in work.variables]
            locations += [variable.location for variable in variables if variable.opener is None]
        local = [Path(location) for location in locations if "://" not in location]
        # The output may not exist yet, and a store may lie inside a zip file.
        return [str(nearest_existing(path)) for path in (*local, self.job.out)]

    def _data_locations(self) -> list[str]:
        if isinstance(self.job.store, ObjectName):
            return folders_behind(self.job.store)
        return [str(location) for location in self.source.files or self.job.locations]

    @contextmanager
    def warnings_set_aside(self, *, silent: bool) -> Iterator[None]:
        """Keep the warnings of the block out of later cards, and with `silent` out of the log.

        A check, a rehearsal and a sweep use the plan under other settings or in another folder than the run.
        """
        log, thread, count = logging.getLogger("headrace"), threading.get_ident(), len(self.source.warnings)

        def is_logged(record: logging.LogRecord) -> bool:
            return not silent or record.thread != thread

        log.addFilter(is_logged)
        try:
            yield
        finally:
            log.removeFilter(is_logged)
            del self.source.warnings[count:]

    def basis(self, step: Step) -> Basis:
        return make_basis(step, self.identity, self.seen)

    def changes_since(self, manifest: Manifest) -> list[str]:
        """A sentence for each way in which this job is not that of the results in its output folder."""
        return ["an update of it is unfinished"] if manifest.updating else self.differences(manifest)

    def differences(self, manifest: Manifest) -> list[str]:
        """A sentence for each way in which this job is not that of the manifest in its output folder."""
        output = OutputFolder(self.job.out)
        if manifest.format == 1:
            written = output.working / "manifest.json"
            return format_1.differences(manifest.identity, written, self.identity, self.seen, self.passes)
        try:
            before = facts_from_json(manifest.identity)
        except AttributeError as error:
            raise output.damaged() from error
        for name in uncompared_code(before, self.identity):
            self.source.warn(
                f"The run began under another version of Python, so an edit to the code of {name} would go "
                "unnoticed. If there was one, run it into a new folder."
            )
        return differences(before, self.identity)

    def refuse_another_job(self, manifest: Manifest) -> None:
        of_the_job = self.job_changes_since(manifest)
        if of_the_job:
            raise InputError(
                f"{self.job.out} holds the results of another job: {_listed(of_the_job)}. "
                "Choose another --out, or replace them with --overwrite."
            )

    def job_changes_since(self, manifest: Manifest) -> list[str]:
        """Those changes that `update` does not take, since they are not the input's."""
        if manifest.format == 1:
            return format_1.job_differences(manifest.identity, self.identity, self.job.workloads)
        return job_differences(facts_from_json(manifest.identity), self.identity)


@dataclass(frozen=True, eq=False)
class Prepared:
    job: Job
    source: Group
    machine: Machine
    workers: int
    budget: Budget
    steps: list[Step]
    schedules: list[Schedule]
    manifest: Manifest
    found: Manifest | None
    """What the output folder held when the job was prepared."""
    resumes: bool
    basis_of: Callable[[Step], Basis]
    update: Update | None = None
    """What is kept of the run in the output folder, where the input has changed since."""
    preferred: Settings | None = None
    """The saved tuning that filled in for settings not given."""

    def schedule(self, step: Step, settings: Settings) -> Schedule:
        """A step's schedule under other settings than the job's."""
        return _schedule(step, self.machine, self.budget, settings, self.preferred)


def plan_job(job: Job, source: Group | None = None) -> Planned:
    """Open the job's source, unless the caller has it open as `source`, and let each workload plan."""
    started = time.perf_counter()
    if source is None:
        job = settle_topology(job)
        source = open_source(job.store, job.source_options, cache=job.settings.cache)
    of_workloads, seen = workload_facts(job.workloads), Observations()
    if job.settings.chain and len(job.workloads) > 1:
        passes = plan_chain(job.workloads, WatchedSource(source, seen), job.settings.save)
        of_workloads |= chain_facts(job.workloads, job.settings.save)
    else:
        passes = plan_passes(job.workloads, WatchedSource(source, seen))
    for setup in (member.setup for work in passes for member in work.steps if member.setup):
        for warning in setup.warnings:
            source.warn(warning)
    identity = make_identity(source_facts(source) | of_workloads, source.location, seen, passes)
    return Planned(job, source, passes, identity, seen, time.perf_counter() - started)


def as_planned(job: Job | Planned) -> Planned:
    """Plan the job, unless that has been done."""
    return job if isinstance(job, Planned) else plan_job(job)


def prepare(
    planned: Planned,
    machine: Machine | None = None,
    preferred: Settings | None = None,
    find: Callable[[str], Machine] = find_machine,
) -> Prepared:
    """Lay the job out for `machine`. `preferred` fills in for tuned settings not given.

    `find` gives the machine for a device setting, where a run that is resumed began on another kind.
    """
    job, output = planned.job, OutputFolder(planned.job.out)
    results = [name for work in planned.passes for member in work.members for name in member.results]
    output.check_free(results, planned.input_files())
    found = output.manifest()
    machine = machine or find(job.settings.device)
    resumed, update = _meet(planned, found, machine, output) if found else (None, None)
    if found and not resumed:
        output.refuse_users_files(found.results, updating=found.updating)
    if resumed and resumed.device_kind != machine.kind:
        planned.source.warn(
            f"The run in {job.out} began on {resumed.device_kind}, and stays with that device's results."
        )
        if not output.is_complete():
            machine, preferred = _machine_of_kind(resumed.device_kind, job, find), None
    workers = _count_workers(planned, machine, preferred)
    budget, decided = budget_of(machine, job.settings, workers), resumed.decisions if resumed else {}
    for kept in update.kept.values() if update else ():
        if kept.parts:
            decided[layout_key(kept.step.work)] = asdict(kept.step.layout)
            if layout_key(kept.step.work) == kept.step.name:
                decided[f"{kept.step.name} staging"] = []
    # The layout of results should not follow the number of workers, and does only where memory demands it.
    try:
        steps, decisions = lay_out(planned, machine, budget_of(machine, job.settings), decided)
        schedules = [_schedule(step, machine, budget, job.settings, preferred) for step in steps]
    except BudgetError:
        if workers == 1:
            raise
        steps, decisions = lay_out(planned, machine, budget, decided)
        schedules = [_schedule(step, machine, budget, job.settings, preferred) for step in steps]
    for schedule in schedules:
        for notice in schedule.notices:
            planned.source.warn(notice)
    if resumed and job.settings.strict:
        refuse_absent_chunks(steps)
    for warning in update.warnings() if update else ():
        planned.source.warn(warning)
    updating = bool(update or (resumed and resumed.updating))
    if found and updating:  # An earlier result stays in the folder until the update ends.
        results = list(dict.fromkeys(results + found.results))
    kind = resumed.device_kind if resumed else machine.kind
    manifest = Manifest(planned.identity.to_json(), kind, decisions, results, updating=updating)
    if resumed and resumed.format == versions.MANIFEST and output.is_complete():
        manifest = resumed
    return Prepared(
        job,
        planned.source,
        machine,
        workers,
        budget,
        steps,
        schedules,
        manifest,
        found,
        bool(resumed),
        planned.basis,
        update,
        preferred,
    )


def _count_workers(planned: Planned, machine: Machine, preferred: Settings | None) -> int:
    asked = planned.job.settings.workers
    if machine.workers:
        if asked and machine.workers < asked:
            planned.source.warn(f"The cluster has {machine.workers} of the {asked} workers asked for.")
        return machine.workers
    workers = asked or (preferred.workers if preferred else None) or len(machine.devices)
    if workers > 1 and workers * _WORKER_BYTES > machine.free_host_bytes:
        raise BudgetError(
            f"{workers} worker processes do not fit in the {format_bytes(machine.free_host_bytes)} of memory "
            "that is free. Lower --workers."
        )
    return workers


def lay_out(
    planned: Planned, machine: Machine, budget: Budget, decided: dict[str, Any]
) -> tuple[list[Step], dict[str, Any]]:
    """The job's steps and the decisions behind them, among which those in `decided` stand."""
    maker = StepMaker(OutputFolder(planned.job.out).working, machine, budget, planned.job.settings, decided)
    return [step for work in planned.passes for step in maker.steps(work)], maker.decisions


def _schedule(
    step: Step, machine: Machine, budget: Budget, settings: Settings, preferred: Settings | None
) -> Schedule:
    if (
        step.stages_a_copy and not step.work.members[0].fusion
    ):  # The user sized batches for the workload, not for this copy.
        settings, preferred = settings.replace(batch_size=None, prefetch=None), None
    return step.scheduler(machine, budget).fit(settings, preferred)


def _meet(
    planned: Planned, found: Manifest, machine: Machine, output: OutputFolder
) -> tuple[Manifest | None, Update | None]:
    """The run to resume, or the update of it; neither, to start afresh. Another job's run is refused.

    With `overwrite`, an unfinished run of the same job still resumes: the command may just have been killed.
    """
    settings = planned.job.settings
    if not output.holds_work(found) or (settings.overwrite and output.is_complete()):
        return None, None
    differences = planned.differences(found)
    changes = differences or _changed_values(planned, found, machine, output)
    if settings.overwrite:
        return found if not changes and found.device_kind == machine.kind else None, None
    if not changes:
        return found, None
    if differences:
        planned.refuse_another_job(found)
    if not settings.update:
        raise InputError(
            f"{output.out} holds the results of another job, or of this one before its input changed: "
            f"{_listed(changes)}. Give --update to compute only what that touches, choose another --out, or "
            "replace them with --overwrite."
        )
    return None, Update(first_few(changes), _kept(planned, found, machine, same_identity=not differences))


def _changed_values(planned: Planned, found: Manifest, machine: Machine, output: OutputFolder) -> list[str]:
    try:
        steps, _ = lay_out(planned, machine, budget_of(machine, planned.job.settings), found.decisions)
    except (KeyError, TypeError) as error:
        raise output.damaged() from error
    return list(changed_chunks(steps)) or list(changed_rows(steps, planned.basis))


def _kept(planned: Planned, found: Manifest, machine: Machine, *, same_identity: bool) -> dict[str, Kept]:
    settings, output = planned.job.settings, OutputFolder(planned.job.out)
    # With the same shapes the earlier layout still fits, and an earlier headrace may have chosen another.
    steps, _ = lay_out(
        planned, machine, budget_of(machine, settings), found.decisions if same_identity else {}
    )
    if found.device_kind != machine.kind:
        cause = f"it was computed on {found.device_kind}, and this run is on {machine.kind}"
        return {step.name: Kept(step, {}, cause) for step in steps}
    comparison = Comparison(output, found, planned.basis, settings, same_identity=same_identity)
    try:
        return comparison.kept(steps)
    except (KeyError, TypeError) as error:
        raise output.damaged() from error


def first_few(changes: list[str]) -> list[str]:
    return changes if len(changes) <= 6 else [*changes[:5], f"and {len(changes) - 5} more"]


def _listed(changes: list[str]) -> str:
    return "; ".join(first_few(changes))


def _machine_of_kind(kind: str, job: Job, find: Callable[[str], Machine]) -> Machine:
    try:
        return find(kind)
    except InputError as error:
        raise InputError(
            f"The unfinished run in {job.out} began on {kind}, which this machine lacks. "
            "Resume it where there is one, or start again with --overwrite."
        ) from error
