"""Take trajectories, rasters, compounds and Zarr through a GPU, as fast as the machine can feed it.

Names load on first use, so importing headrace costs nothing and imports neither Prefect nor CuPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.api.batches import batches as batches
    from headrace.api.export import export as export
    from headrace.api.rechunk import rechunk as rechunk
    from headrace.api.result import Result as Result
    from headrace.api.run import run as run
    from headrace.api.tune import Tuning as Tuning
    from headrace.api.tune import tune as tune
    from headrace.api.verify import verify as verify
    from headrace.errors import HeadraceError as HeadraceError
    from headrace.errors import InputError as InputError
    from headrace.kernels import CudaSource as CudaSource
    from headrace.outputs import ByKey as ByKey
    from headrace.outputs import Extremes as Extremes
    from headrace.outputs import Moments as Moments
    from headrace.outputs import Rows as Rows
    from headrace.outputs import Sum as Sum
    from headrace.outputs import Tiles as Tiles
    from headrace.outputs import TopK as TopK
    from headrace.settings import Settings as Settings
    from headrace.workload import Batch as Batch
    from headrace.workload import Chart as Chart
    from headrace.workload import Device as Device
    from headrace.workload import Finished as Finished
    from headrace.workload import Input as Input
    from headrace.workload import Plan as Plan
    from headrace.workload import Tolerance as Tolerance
    from headrace.workload import Tunable as Tunable
    from headrace.workload import Workload as Workload
    from headrace.workloads.functions import over_rows as over_rows
    from headrace.workloads.functions import over_tiles as over_tiles

__version__ = "0.2.0"

_HOMES = {
    "Batch": "workload",
    "ByKey": "outputs",
    "Chart": "workload",
    "CudaSource": "kernels",
    "Device": "workload",
    "Extremes": "outputs",
    "Finished": "workload",
    "HeadraceError": "errors",
    "Input": "workload",
    "InputError": "errors",
    "Moments": "outputs",
    "Plan": "workload",
    "Result": "api.result",
    "Rows": "outputs",
    "Settings": "settings",
    "Sum": "outputs",
    "Tiles": "outputs",
    "Tolerance": "workload",
    "TopK": "outputs",
    "Tunable": "workload",
    "Tuning": "api.tune",
    "Workload": "workload",
    "batches": "api.batches",
    "export": "api.export",
    "over_rows": "workloads.functions",
    "over_tiles": "workloads.functions",
    "rechunk": "api.rechunk",
    "run": "api.run",
    "tune": "api.tune",
    "verify": "api.verify",
}
__all__ = list(_HOMES)
_PUBLIC_MODULES = ("errors", "flows", "importers", "molecular", "report", "tasks", "testing")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return import_module(f"headrace.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(import_module(f"headrace.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "errors", "__version__"])
