"""Whether a scheduled run gets a folder of its own, and where that is."""

from headrace.jobfile import Spec
from headrace.settings import Settings
from headrace.storage.objects.locations import child


def updates(spec: Spec) -> bool:
    """Whether the job keeps one folder up to date. It would have nothing to go on from in a new one."""
    return Settings().replace(update=spec.get("update") or False).update


def inside(spec: Spec, name: str) -> Spec:
    """The job, writing into the folder `name` inside its `out`. That may be a URL."""
    return spec | {"out": child(spec["out"], name).reveal()}
