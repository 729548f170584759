"""Carrying out a job, through its flow or directly. What can be refused is refused before Prefect starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from headrace import flows
from headrace.cli.terminal import Bars, of_the_budget, print_json, print_markdown, warn
from headrace.flows import server
from headrace.jobfile import Spec, job_of, options_of, sweep_of

if TYPE_CHECKING:
    from headrace.api.result import Result
    from headrace.api.tune import Tuning


def carry_out_run(spec: Spec, bars: Bars, *, direct: bool) -> "Result":
    job, options = job_of(spec), options_of(spec)
    streaming, tuning = bars.bar("Running"), bars.bar("Tuning", of_the_budget)
    if not direct:
        server.preload()
    from headrace.api.run import check_job, open_run

    if not direct:
        check_job(job)
        with _prefect(bars, stream=streaming, tune=tuning):
            result: Result = flows.run_flow(**spec)
        return result
    if options.tune:
        from headrace.api.tune import tune_if_needed

        check_job(job)
        tune_if_needed(job, budget=options.budget, progress=tuning)
    with open_run(job) as run:
        run.stream(streaming)
        result = run.gather()
        run.report(options.price_per_hour)
    return result


def carry_out_sweep(spec: Spec, bars: Bars, *, direct: bool) -> "Tuning":
    if not direct:
        server.preload()
    from headrace.api.tune import check_sweep, tune_sweep

    sweep, progress = check_sweep(**sweep_of(spec)), bars.bar("Tuning", of_the_budget)
    if direct:
        return tune_sweep(sweep, progress)
    with _prefect(bars, tune=progress):
        tuning: Tuning = flows.tune_flow(**spec)
    return tuning


def show(outcome: "Result | Tuning", spec: Spec, *, as_json: bool) -> None:
    warn(outcome.card["warnings"])  # A run that was already complete has not given them again.
    if as_json:
        print_json(outcome.card)
    else:
        from headrace.report import summary

        print_markdown(summary(outcome.out, options_of(spec).price_per_hour, warnings=False))


@contextmanager
def _prefect(bars: Bars, **callbacks: Any) -> Iterator[None]:
    """The server starts while this process imports what the flow will need."""
    with bars.waiting("Starting Prefect"):
        embedded = server.start()
        import prefect.flow_engine  # noqa: F401

        import headrace.storage.native.workspace  # noqa: F401
        from headrace.tasks import watching

        if embedded:
            embedded.wait()
    with watching(**callbacks):
        yield
