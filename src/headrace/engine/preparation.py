"""Everything that can refuse a job, done before any of it runs. Nothing is written here."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.devices.machine import Machine, find_machine
from headrace.engine.budget import Budget, budget_of
from headrace.engine.identity import Identity, WatchedSource, changed_chunks, differences, job_identity
from headrace.engine.ledger import Ledger, Manifest
from headrace.engine.passes import Member, Pass, plan_passes
from headrace.engine.schedule import Schedule
from headrace.engine.steps import Step, StepMaker
from headrace.errors import InputError
from headrace.job import Job
from headrace.outputs import Rows, Tiles
from headrace.settings import Settings
from headrace.storage.source import ZarrSource, open_source


@dataclass(frozen=True, eq=False)
class Planned:
    """A job's passes, which depend on neither the machine nor the output folder."""

    job: Job
    source: ZarrSource
    passes: list[Pass]
    identity: Identity


@dataclass(frozen=True, eq=False)
class Prepared:
    job: Job
    source: ZarrSource
    machine: Machine
    workers: int
    budget: Budget
    steps: list[Step]
    schedules: list[Schedule]
    manifest: Manifest
    found: Manifest | None
    """What the output folder held when the job was prepared."""
    resumes: bool
    preferred: Settings | None = None
    """The saved tuning that filled in for settings not given."""


def plan_job(job: Job) -> Planned:
    source = open_source(job.store, cache=job.settings.cache)
    identity = job_identity(job.workloads, source.location)
    passes = plan_passes(job.workloads, WatchedSource(source, identity))
    return Planned(job, source, passes, dict(identity))


def prepare(planned: Planned, machine: Machine | None = None, preferred: Settings | None = None) -> Prepared:
    """Lay the job out for `machine`, by default this one. `preferred` fills in for tuned settings not given."""
    job, ledger = planned.job, Ledger(planned.job.out)
    results = [name for work in planned.passes for member in work.members for name in result_names(member)]
    ledger.check_free(results, job.store)
    found = ledger.manifest()
    machine = machine or find_machine(job.settings.device)
    resumed = found if found and _can_resume(planned, found, machine, ledger) else None
    if resumed and resumed.device_kind != machine.kind:
        planned.source.warn(
            f"The run in {job.out} began on {resumed.device_kind}, and stays with that device's results."
        )
        machine = machine if ledger.is_complete() else _machine_of_kind(resumed.device_kind, job)
    workers = job.settings.workers or (preferred.workers if preferred else None) or len(machine.devices)
    budget = budget_of(machine, job.settings, workers)
    maker = StepMaker(ledger.folder, machine, budget, job.settings, resumed.decisions if resumed else {})
    steps = [step for work in planned.passes for step in maker.steps(work)]
    schedules = [_schedule(step, machine, budget, job.settings, preferred) for step in steps]
    manifest = resumed or Manifest(planned.identity, machine.kind, maker.decisions, results)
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
        preferred,
    )


def result_names(member: Member) -> list[str]:
    """A workload with only reductions has a table; one that also has tiles has a table only for its rows."""
    tiles = bool(member.outputs(Tiles))
    kinds = ["zarr"] * tiles + ["parquet"] * (bool(member.outputs(Rows)) or not tiles)
    return [f"{member.name}.{kind}" for kind in kinds] if member.final else []


def _schedule(
    step: Step, machine: Machine, budget: Budget, settings: Settings, preferred: Settings | None
) -> Schedule:
    if step.stages_a_copy:  # The user sized batches for the workload, not for this copy.
        settings, preferred = settings.replace(batch_size=None, prefetch=None), None
    return step.scheduler(machine, budget).fit(settings, preferred)


def _can_resume(planned: Planned, found: Manifest, machine: Machine, ledger: Ledger) -> bool:
    """With `overwrite`, an unfinished run of the same job still resumes: the command may just have been killed."""
    job = planned.job
    if not ledger.has_parts() or (job.settings.overwrite and ledger.is_complete()):
        return False
    changes: Sequence[str] = differences(found.identity, planned.identity)
    if not changes:
        maker = StepMaker(
            ledger.folder, machine, budget_of(machine, job.settings), job.settings, found.decisions
        )
        changes = list(changed_chunks([step for work in planned.passes for step in maker.steps(work)]))
    if job.settings.overwrite:
        return not changes and found.device_kind == machine.kind
    if changes:
        raise InputError(
            f"{job.out} holds the results of another job: {'; '.join(changes[:5])}. "
            "Choose another --out, or replace them with --overwrite."
        )
    return True


def _machine_of_kind(kind: str, job: Job) -> Machine:
    try:
        return find_machine(kind)
    except InputError as error:
        raise InputError(
            f"The unfinished run in {job.out} began on {kind}, which this machine lacks. "
            "Resume it where there is one, or start again with --overwrite."
        ) from error
