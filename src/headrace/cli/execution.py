"""Carrying out a job, through its flow or directly. What can be refused is refused before Prefect starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from headrace import flows
from headrace.cli.starting import importing
from headrace.cli.terminal import Bars, of_the_budget, print_json, print_markdown, warn
from headrace.flows import server
from headrace.flows.checking import check_early
from headrace.jobfile import Spec, options_of

if TYPE_CHECKING:
    from headrace.api.result import Result
    from headrace.api.tune import Tuning


def execute_run(spec: Spec, bars: Bars, *, direct: bool) -> "Result":
    if not direct:
        server.preload()
    with importing(), bars.waiting("Loading headrace"):
        from headrace.api.run import RunRequest, run_job

    request = RunRequest(spec)
    bars.begin("Opening the input, and starting the device")
    streaming, tuning = bars.bar("Running"), bars.bar("Tuning", of_the_budget)
    if not direct:
        check_early(request)
        with _prefect(bars, stream=streaming, tune=tuning):
            return flows.run_flow.call_checked(request)
    if request.options.tune:
        from headrace.api.tune import tune_if_needed

        check_early(request)  # A job that the run would refuse is not worth a sweep.
        tune_if_needed(request.planned, request.options.budget, tuning)
    return run_job(request.planned, streaming, request.options.price_per_hour)


def execute_sweep(spec: Spec, bars: Bars, *, direct: bool) -> "Tuning":
    if not direct:
        server.preload()
    with importing(), bars.waiting("Loading headrace"):
        from headrace.api.tune import SweepRequest, run_sweep

    bars.begin("Opening the input, and starting the device")
    request, progress = SweepRequest(spec), bars.bar("Tuning", of_the_budget)
    if direct:
        return run_sweep(request.sweep, request.planned, progress)
    check_early(request)
    with _prefect(bars, tune=progress):
        return flows.tune_flow.call_checked(request)


def show_outcome(outcome: "Result | Tuning", spec: Spec, *, as_json: bool) -> None:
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
        with importing():
            import prefect.flow_engine  # noqa: F401

            from headrace.tasks import watching

        if embedded:
            embedded.wait()
    bars.begin("Starting the flow")
    with watching(**callbacks):
        yield
