"""What headrace's flows add to Prefect's: a name for each run, early refusal, and a server."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC
from pathlib import Path
from typing import Any, Self, TypeVar

from prefect import Flow
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from headrace.api.run import RunRequest
from headrace.errors import InputError
from headrace.flows import server
from headrace.flows.checking import Request, check_early
from headrace.flows.folders import inside, updates
from headrace.flows.form import with_form
from headrace.flows.withholding import with_secrets
from headrace.jobfile import Spec, is_job_file, job_spec, read_job_file
from headrace.sources.objects import name_of_object
from headrace.tasks import watching
from headrace.tasks.declaring import hiding_secrets
from headrace.tasks.naming import run_name
from headrace.urls import hide_secrets

R = TypeVar("R")
SomeRequest = TypeVar("SomeRequest", bound=Request)

_RECORDED_CHARACTERS = 50_000
"""Of one parameter. Prefect refuses a flow run whose parameters pass 512 KiB."""
_PREFECTS_KEYWORDS = ("return_state", "wait_for")

_checked: ContextVar[list[Request]] = ContextVar("checked")
"""The request that the caller has planned, until the flow's function takes it. A plan cannot be a parameter."""


class ServedFlow(Flow[..., R]):
    """A flow that starts a server if there is none, and keeps the secrets in URLs out of its records.

    A call may add the keyword `progress`, a callback to which the task named `watched` reports.
    """

    def __init__(self, declared: Flow[..., R], watched: str) -> None:
        """The new flow has the function and the options of `declared`."""
        super().__init__(declared.fn, **_options_of(declared))
        self._storage, self._entrypoint = declared._storage, declared._entrypoint
        self._watched = watched

    def __call__(self, *args: Any, progress: Any = None, **kwargs: Any) -> Any:
        callbacks = {self._watched: progress} if progress else {}
        with server.prefect_server(), watching(**callbacks):
            return super().__call__(*args, **kwargs)

    def with_options(self, **options: Any) -> Self:
        """As Prefect's, but the new flow is of this class. A plain `Flow` would record the secrets in URLs."""
        return self._like(super().with_options(**options))

    def _like(self, declared: Flow[..., R]) -> Self:
        return type(self)(declared, self._watched)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the server keeps of the parameters. The flow's function gets them whole."""
        named_object = name_of_object(parameters.get("store"))
        if named_object:  # Prefect would go through all of its values.
            parameters = parameters | {"store": str(named_object)}
        recorded = hide_secrets(super().serialize_parameters(parameters))
        return {name: _shortened(value) for name, value in recorded.items()}


class JobFlow(ServedFlow[R]):
    """A flow over one job. It refuses a bad job before it waits for a server, and plans a good one only once."""

    def __init__(self, declared: Flow[..., R], watched: str, request_type: type[Request]) -> None:
        super().__init__(declared, watched)
        self._request_type = request_type

    def __call__(self, *args: Any, progress: Any = None, **kwargs: Any) -> Any:
        parameters = {name: value for name, value in kwargs.items() if name not in _PREFECTS_KEYWORDS}
        request = hiding_secrets(self._check_early)(*args, **parameters)
        with _handing_over(request):
            return super().__call__(*args, progress=progress, **kwargs)

    def call_checked(self, request: Request) -> R:
        """Run the flow on a request that the caller has already planned and checked."""
        with _handing_over(request):
            outcome: R = super().__call__(**request.spec)
        return outcome

    def _check_early(
        self, *args: Any, own_folder: bool | None = None, credentials: Any = None, **kwargs: Any
    ) -> Request | None:
        """The checked request, or None where the flow's own tasks are to plan it."""
        if FlowRunContext.get():  # A subflow's arguments may be futures, and its refusal is worth a record.
            return None
        spec = with_secrets(job_spec(*args, **kwargs))
        # The folder has no name yet, the server has the keys, or there is no wait to spare.
        if own_folder or credentials or server.is_started():
            return None
        server.preload()
        request = self._request_type(spec)
        check_early(request)
        return request

    def _like(self, declared: Flow[..., R]) -> Self:
        return type(self)(declared, self._watched, self._request_type)


def served_flow(
    name: str, *, watched: str, name_of_run: Callable[[], str] | None = None
) -> Callable[[Callable[..., R]], ServedFlow[R]]:
    """A decorator that makes a function a `ServedFlow`."""
    return lambda fn: ServedFlow(_plain_flow(fn, name, name_of_run), watched)


def job_flow(
    name: str, *, watched: str, request_type: type[Request], listable: Collection[str] = ()
) -> Callable[[Callable[..., R]], JobFlow[R]]:
    """A decorator that makes a function a `JobFlow`. The function gets its job from `request_of_flow`.

    The settings in `listable` may be lists.
    """
    return lambda fn: JobFlow(_plain_flow(with_form(fn, listable), name, _name_of_run), watched, request_type)


def request_of_flow(
    request_type: type[SomeRequest], own_folder: bool | None, *args: Any, **kwargs: Any
) -> SomeRequest:
    """Inside a `JobFlow`: the request that the caller planned, or else a new one from `job_spec`'s arguments.

    Nothing is handed over to a deployment, which calls the function directly, or to a retry.
    """
    handed_over = _checked.get([])
    request = handed_over.pop() if handed_over else None
    if isinstance(request, request_type):
        return request
    spec = with_secrets(job_spec(*args, **kwargs))
    if own_folder is None:  # A sweep of the same job file is no update.
        keeps_one_folder = request_type is RunRequest and updates(spec)
        own_folder = _flow_run().auto_scheduled and not keeps_one_folder
    return request_type(_in_own_folder(spec) if own_folder else spec)


@contextmanager
def _handing_over(request: Request | None) -> Iterator[None]:
    token = _checked.set([request] if request else [])
    try:
        yield
    finally:
        _checked.reset(token)


def _in_own_folder(spec: Spec) -> Spec:
    """The job, moved into a new folder inside `out`.

    The folder's name depends only on the flow run, so a retry of that run resumes it.
    """
    run = _flow_run()
    due = run.expected_start_time or run.created
    assert due is not None
    return inside(spec, f"{due.astimezone(UTC):%Y-%m-%dT%H%M%SZ}-{run.id.hex[-6:]}")


def _flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None  # noqa: PT018
    return context.flow_run


def _plain_flow(fn: Callable[..., R], name: str, name_of_run: Callable[[], str] | None) -> Flow[..., R]:
    """The library checks the parameters, with its own messages, and the results are in the output folder."""
    return Flow(
        hiding_secrets(fn),
        name=name,
        flow_run_name=name_of_run,
        validate_parameters=False,
        persist_result=False,
    )


def _options_of(flow: Flow[..., Any]) -> dict[str, Any]:
    """The value of each option that `with_options` can change, as keywords of `Flow`."""
    options = {}
    for name in inspect.signature(Flow.with_options).parameters.keys() - {"self"}:
        if name == "validate_parameters":
            options[name] = flow.should_validate_parameters
        else:
            options[name] = getattr(flow, f"{name}_hooks" if name.startswith("on_") else name)
    return options


def _name_of_run() -> str:
    """Such as `rmsd on md.xtc`. A job that cannot be read keeps Prefect's name, and the flow then says why."""
    context = FlowRunContext.get()
    assert context is not None
    keys = {name: value for name, value in (context.parameters or {}).items() if value is not None}
    if "job" not in keys and isinstance(keys.get("workload"), str | Path) and is_job_file(keys["workload"]):
        keys["job"] = keys.pop("workload")
    with suppress(InputError, KeyError, TypeError):
        if not {"workload", "store"} <= keys.keys():
            keys = read_job_file(Path(keys["job"]).expanduser()) | keys
        return run_name(keys["workload"], keys["store"])
    return _flow_run().name


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        value = {key: _shortened(item) for key, item in value.items()}
    if len(json.dumps(value, default=str)) > _RECORDED_CHARACTERS:
        return "<too long to record>"
    return value
