"""What automations can react to: the events at the end of a run, and its input and results as assets."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prefect.assets import Asset, AssetProperties
from prefect.context import AssetContext, FlowRunContext
from prefect.events import emit_event

from headrace.job import Job
from headrace.storage.objects.locations import child
from headrace.tasks.naming import asset_key, common_folder, run_name, short_name, workload_names
from headrace.urls import redact

COMPLETED = "headrace.run.completed"
FAILED = "headrace.run.failed"

_MOST_ASSETS = 20
"""Each asset costs an event, and an event may name only 100. More than these go by their folder."""
_LONGEST_TEXT = 2000
_MEASURES = ("seconds", "input_bytes", "bytes_per_second", "parts_total", "parts_resumed")


def record_assets(inputs: Sequence[str], outputs: Sequence[str], metadata: Mapping[str, Any]) -> None:
    """Make the current task one that materialises `outputs` from `inputs`, which are absolute paths or URLs.

    `@materialize` needs the keys when the task is declared, and a run's results are known only at its end.
    """
    context = AssetContext.get()
    if context is None:
        return
    context.materialized_by = "headrace"
    context.direct_asset_dependencies.update(_assets(inputs))
    for asset in _assets(outputs):
        context.downstream_assets.add(asset)
        context.add_asset_metadata(asset.key, dict(metadata))
    context.update_tracked_assets()


def record_results(job: Job, card: Mapping[str, Any]) -> None:
    record_assets(_inputs(job), _results(job, card), {name: card[name] for name in _MEASURES})


def announce_completion(job: Job, card: Mapping[str, Any]) -> None:
    payload = {name: card[name] for name in _MEASURES} | {
        "results": _results(job, card)[:_MOST_ASSETS],
        "device": card["hardware"]["device"],
        "warnings": [warning[:_LONGEST_TEXT] for warning in card["warnings"][:_MOST_ASSETS]],
    }
    _emit(COMPLETED, job, payload)


@contextmanager
def announcing_failure(job: Job | None) -> Iterator[None]:
    """Emit `headrace.run.failed` if the block raises. `job` is None until it has been read."""
    try:
        yield
    except Exception as error:
        _emit(FAILED, job, {"error": redact(str(error))[:_LONGEST_TEXT]})
        raise


def _emit(event: str, job: Job | None, payload: dict[str, Any]) -> None:
    if FlowRunContext.get() is None:  # There may be no server then, and Prefect would start one.
        return
    if job is None:
        emit_event(event, {"prefect.resource.id": "headrace.job"}, payload=payload)
        return
    resource = {
        "prefect.resource.id": asset_key(job.destination),
        "prefect.resource.name": run_name(job.workloads, job.store),
        "headrace.workload": workload_names(job.workloads),
    }
    related = [AssetContext.asset_as_related(asset) for asset in _assets(_inputs(job))]
    emit_event(event, resource, related=related, payload=payload | {"out": str(job.destination)})


def _results(job: Job, card: Mapping[str, Any]) -> list[str]:
    """With `each`, a table is joined over the stores, and arrays lie in a folder for each store."""
    names = []
    for workload in card["workloads"]:
        for name in workload["results"]:
            if "stores" in card and name.endswith(".zarr"):
                names += [f"{store['folder']}/{name}" for store in card["stores"]]
            else:
                names.append(name)
    return [str(child(job.bucket or str(job.out), name)) for name in names]


def _inputs(job: Job) -> Sequence[str]:
    return () if job.reads_an_object else job.locations


def _assets(places: Sequence[str]) -> list[Asset]:
    if len(places) > _MOST_ASSETS:
        places = [common_folder(places)]
    return [
        Asset(key=asset_key(place), properties=AssetProperties(name=short_name([place]))) for place in places
    ]
