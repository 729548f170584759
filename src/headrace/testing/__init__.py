"""For authors of workloads: `check_workload`, and the device named `test`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.testing.contract import ContractError, check_workload

__all__ = ["ContractError", "check_workload"]


def __getattr__(name: str) -> Any:
    """On first use, so that a worker that only opens the test device does not load the rest."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from headrace.testing import contract

    return getattr(contract, name)
