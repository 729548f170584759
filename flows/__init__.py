"""Prefect flows. They chain the tasks of `headrace.tasks`, and hold no logic.

Names load on first use, so that the embedded server can start while Prefect is still being imported.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.flows.importing import import_flow as import_flow
    from headrace.flows.run import run_flow as run_flow
    from headrace.flows.server import prefect_server as prefect_server
    from headrace.flows.tune import tune_flow as tune_flow

os.environ.setdefault("DO_NOT_TRACK", "1")  # Prefect reads it on import.

_HOMES = {"import_flow": "importing", "prefect_server": "server", "run_flow": "run", "tune_flow": "tune"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace.flows' has no attribute {name!r}")
    return getattr(import_module(f"headrace.flows.{_HOMES[name]}"), name)
