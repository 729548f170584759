"""Whether a scheduled run gets a folder of its own, and where that is."""

from headrace.jobfile import Spec


def updates(spec: Spec) -> bool:
    """Whether the job keeps one folder up to date. It would have nothing to go on from in a new one."""
    return bool(spec.get("update"))


def inside(spec: Spec, name: str) -> Spec:
    """The job, writing into the folder `name` inside its `out`. That may be a URL, with a query."""
    out = str(spec["out"])
    base, mark, query = out.partition("?") if "://" in out else (out, "", "")
    return spec | {"out": f"{base.rstrip('/')}/{name}{mark}{query}"}
