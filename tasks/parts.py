"""The task that runs on Dask workers."""

from headrace.engine.record import PartReport
from headrace.engine.worker import run_parts
from headrace.errors import TransientError
from headrace.tasks.declaring import task


@task
def stream_parts(engine: str, parts: list[int]) -> list[PartReport | TransientError]:
    """Hand about a second's worth of parts to the worker's warm engine, and wait for their commits."""
    return run_parts(engine, parts)
