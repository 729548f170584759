"""Finding a job's fastest settings, and what limits it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.api.run import AnyPlan, plan_run, unwinding_on_sigterm
from headrace.each.plan import EachPlan
from headrace.engine.prepare import Planned, plan_job
from headrace.engine.resume.folder import CARD, ENDINGS, read_json
from headrace.errors import InputError
from headrace.history import records
from headrace.job import Job, Store, Workloads, make_job
from headrace.jobfile import Spec, options_of, untuned_job_of
from headrace.report import write_report, write_trace
from headrace.settings import TUNED
from headrace.storage import versions
from headrace.tuning.parameters import replanned
from headrace.tuning.restrictions import find_tuning
from headrace.tuning.saved_values import with_saved_values
from headrace.tuning.search.trials import TRIALS
from headrace.tuning.sweep import TUNING, Sweep, UntunableError, make_sweep
from headrace.tuning.tuner import Progress, find_best_settings

if TYPE_CHECKING:
    import pyarrow


@dataclass(frozen=True)
class Tuning:
    """What a sweep leaves behind."""

    out: Path
    card: dict[str, Any] = field(repr=False)
    """The content of `tuning.json`."""

    @classmethod
    def open(cls, out: str | Path) -> "Tuning":
        """Open the outcome of an earlier sweep.

        Args:
            out: The sweep's folder.

        Returns:
            The outcome. Its card's `status` says whether the sweep is complete.

        Raises:
            InputError: The folder has no readable `tuning.json`.

        Example:
            headrace.run("rmsd", "adk.zarr", "out", **headrace.Tuning.open("sweep").best)
        """
        out = Path(out).expanduser().absolute()
        card = read_json(out / TUNING, versions.SWEEP)
        if card is None:
            raise InputError(f"{out} has no {TUNING}. Give the folder that a sweep had as --out.")
        return cls(out, card)

    @property
    def best(self) -> dict[str, Any]:
        """The winning settings, as keywords of `run`. Swept tunables stand under `params`.

        It is an `InputError` if the sweep is unfinished.
        """
        if self.card["status"] != "complete":
            raise InputError(
                f"The sweep in {self.out} {ENDINGS[self.card['status']]}. Start it again to finish it."
            )
        return dict(self.card["best"])

    def trials(self) -> "pyarrow.Table":
        """Read the sweep's trials.

        Returns:
            A row for each trial, in the order run, with its settings, its rate and its stages' times.

        Example:
            fastest = tuning.trials().to_pandas().nlargest(5, "bytes_per_second")
        """
        import pyarrow.parquet

        return pyarrow.parquet.read_table(self.out / TRIALS)


def tune(
    workload: Workloads,
    store: Store,
    out: str | Path | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    source: Mapping[str, Any] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    budget: str | float = "60s",
    price_per_hour: float | None = None,
    counters: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> Tuning:
    """Time a sample of a job under many settings, find the fastest, and say what limits the job.

    Each `Tunable` parameter that is not given is swept with the settings. An interrupted sweep goes on when it
    is started again. The winner is saved for later runs of the job. If settings, tunables or memory budgets were
    given, it serves only runs that are given the same; if several values were listed, it is not saved.

    Args:
        workload: A workload, its name, or several of them.
        store: A Zarr store, a file, a list of files, a folder or a glob, as paths or URLs; or an xarray or
            zarr object.
        out: The folder for `tuning.json`, `trials.parquet` and `report.html`. By default that of `run`.
        params: The workloads' parameters.
        source: How to read the files, such as `{"topology": "md.tpr"}`.
        vary: Values of parameters that change the answer, such as `{"precision": ["float32", "float16"]}`.
            Each is timed, and its output is compared with the first one's. None is chosen or saved.
        budget: The time for trials, like `60s`. It leaves out start-up.
        price_per_hour: Adds a predicted cost.
        counters: Adds hardware counters from Nsight Compute.
        progress: Called with the seconds spent, and those of the budget.
        **settings: The fields of `headrace.Settings`. Each of `batch_size`, `prefetch`, `readers`, `workers`
            and `decode` may be a list. Every combination of those given is timed, budget allowing, and the
            others are searched.

    Returns:
        The sweep's outcome.

    Raises:
        InputError: The job or a setting is refused, or the budget is too short for any trial.

    Example:
        tuning = headrace.tune("rmsd", "adk.zarr", "sweep", prefetch=[1, 4])
        headrace.run("rmsd", "adk.zarr", "out", **tuning.best)
    """
    untuned = {name: value for name, value in settings.items() if name not in TUNED}
    job = make_job(workload, store, out, params, untuned, source)
    options = options_of(
        {"budget": budget, "price_per_hour": price_per_hour, "counters": counters, "vary": vary or {}}
    )
    sweep = make_sweep(job, settings, options)
    _refuse_what_only_runs_take(job)
    return run_sweep(sweep, plan_job(job), progress)


class SweepRequest:
    """A sweep as the command line, a job file or a flow asked for it. It is planned once, when first needed."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.sweep = spec, make_sweep(untuned_job_of(spec), spec, options_of(spec))
        _refuse_what_only_runs_take(self.sweep.job)

    @cached_property
    def planned(self) -> Planned:
        return plan_job(self.sweep.job)

    def check(self) -> None:
        """Refuse what the sweep would refuse. Nothing is written or started."""
        sweep, planned = self.sweep, self.planned
        with planned.warnings_set_aside(silent=True), closing(sweep.workers(planned)) as workers:
            sweep.check(planned, workers.machine())


def _refuse_what_only_runs_take(job: Job) -> None:
    if job.bucket:
        raise InputError(
            f"A sweep's output cannot be {job.bucket}. Give a folder as --out; the tuning serves any run."
        )
    if job.settings.each:
        raise InputError(
            "A sweep times one store. Name one without `each`, or give `headrace run --each --tune`."
        )


def run_sweep(
    sweep: Sweep, planned: Planned, progress: Progress | None = None, *, direct: bool = True
) -> Tuning:
    """Carry out a sweep of the job that `planned` is the plan of, and write its report.

    `direct` says whether the command whose time it predicts has `--direct`.
    """
    out = sweep.job.out
    # Planning may have moved a topology between the parameters and the source's options.
    sweep = replace(sweep, job=replace(planned.job, settings=sweep.job.settings), direct=direct)
    with unwinding_on_sigterm(), planned.warnings_set_aside(silent=False):
        card, timeline = find_best_settings(sweep, planned, progress)
    records.remember(records.entry_of_sweep(card, out))
    if not (out / CARD).exists():  # The timeline of a run in the same folder is kept.
        write_trace(out, timeline)
    write_report(out, price_per_hour=sweep.price_per_hour)
    return Tuning(out, card)


def tune_if_needed(
    job: Job | AnyPlan, budget: str | float = "60s", progress: Progress | None = None, *, direct: bool = True
) -> Tuning | None:
    """Sweep the settings that the job leaves open. None if a tuning is saved, or no sweep can be made.

    With `each`, the first store is timed for all.
    """
    plan = plan_run(job)
    planned = plan.first if isinstance(plan, EachPlan) else plan
    given = {name: getattr(planned.job.settings, name) for name in TUNED}
    try:
        sweep = make_sweep(planned.job, given, options_of({"budget": budget}))
        with closing(sweep.workers(planned)) as workers:
            saved = find_tuning(planned, workers.machine(), warn=False)
            if saved:
                return None
            at_defaults = with_saved_values(planned, workers.machine())
        if at_defaults is not planned.job:
            planned = replanned(planned, at_defaults)
        return run_sweep(sweep, planned, progress, direct=direct)
    except UntunableError as error:
        logging.getLogger("headrace").warning("The job runs untuned. %s", error)
        return None
