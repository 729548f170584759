"""What a workload is given: the device for `setup`, and the batches for `compute`."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

Array = Any
"""A NumPy array on the CPU, a CuPy array on a GPU."""


@dataclass(frozen=True)
class Device:
    """Where a workload will compute, as `Workload.setup` is told.

    Example:
        >>> def setup(self, device):
        ...     return device.xp.asarray(np.load(self.weights))
    """

    kind: str
    """`cpu` or `cuda`."""
    label: str
    """`cpu`, or the GPU with its number, such as `cuda:1`. PyTorch takes it as a device."""
    xp: ModuleType
    """`numpy` or `cupy`."""


@dataclass(frozen=True)
class Batch:
    """The data of one kernel call. `batch["name"]` is an input. The engine makes batches; a test may too.

    Example:
        >>> batch = Batch({"x": np.ones((2, 3))}, {"row": slice(4, 6)}, {}, None, np)
        >>> batch.xp.sum(batch["x"], axis=1).tolist()
        [3.0, 3.0]
    """

    inputs: Mapping[str, Array]
    """The arrays on the device, under their names in `Plan.inputs`."""
    region: Mapping[str, slice]
    """Where the batch lies along each split dimension, counted in selected positions, halo left out."""
    constants: Mapping[str, Array]
    """`Plan.constants`, on the device."""
    context: Any
    """`Plan.context`, on the host."""
    xp: ModuleType
    """`numpy` or `cupy`."""
    state: Any = None
    """What `Workload.setup` returned for this device. Every batch gets the same object, several at once."""

    def __getitem__(self, name: str) -> Array:
        return self.inputs[name]
