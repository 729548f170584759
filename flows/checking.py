"""Refusing a bad job before a server is started for it."""

from typing import Protocol

from headrace.errors import BudgetError
from headrace.jobfile import Spec, untuned_job_of


class Request(Protocol):
    """A `RunRequest` or a `SweepRequest`."""

    spec: Spec

    def __init__(self, spec: Spec) -> None: ...

    def check(self) -> None: ...


def check_early(request: Request) -> None:
    """Refuse what the flow would refuse. A job that lacks memory first waits for whoever has its GPUs."""
    try:
        request.check()
    except BudgetError:
        from headrace.tasks.gpus import holding_gpus

        with holding_gpus(untuned_job_of(request.spec).settings) as has_gpus:
            if not has_gpus:
                raise
            request.check()
