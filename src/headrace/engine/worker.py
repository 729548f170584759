"""What runs on a Dask worker."""

from headrace.engine.record import PartReport


def run_part(engine: str, part: int) -> PartReport:
    """Hand a part to the warm engine of that name, and wait for its commit."""
    raise NotImplementedError
