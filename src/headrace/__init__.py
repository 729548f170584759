"""Stream Zarr arrays through a GPU as fast as the machine can feed it.

Names load on first use, so importing headrace costs nothing and imports neither Prefect nor CuPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.api.batches import batches as batches
    from headrace.api.result import Result as Result
    from headrace.api.run import run as run
    from headrace.errors import HeadraceError as HeadraceError
    from headrace.settings import Settings as Settings
    from headrace.workload import Workload as Workload

__version__ = "0.1.0"

_HOMES = {
    "HeadraceError": "errors",
    "Result": "api.result",
    "Settings": "settings",
    "Workload": "workload",
    "batches": "api.batches",
    "run": "api.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(import_module(f"headrace.{_HOMES[name]}"), name)
