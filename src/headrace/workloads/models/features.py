"""A batch's features as every kind of model takes them."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from headrace.workload import Array


@dataclass(frozen=True)
class Features:
    values: Array
    """(rows, columns), with any strides. Floats, or bytes that hold eight features each, lowest bit first."""
    count: int
    """How many features a row has."""
    xp: ModuleType
    were_integers: bool = False
    """Whether the input stores them as whole numbers."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Features":
        return replace(self, values=self.values[rows])

    @property
    def is_packed(self) -> bool:
        return bool(self.values.dtype == np.uint8)

    def unpacked(self, dtype: DTypeLike | None = None) -> Array:
        """(rows, features). Bits become float32 unless another type is asked for."""
        if not self.is_packed:
            return self.values.astype(dtype or self.values.dtype, copy=False)
        bits = self.xp.unpackbits(self.values.ravel(), bitorder="little").reshape(len(self), -1)
        return bits[:, : self.count].astype(dtype or np.float32)

    def whole_rows(self) -> Array:
        """Whether all of a row's features are finite."""
        return self.xp.ones(len(self), bool) if self.is_packed else self.xp.isfinite(self.values).all(axis=1)

    def kernel_arguments(self) -> tuple[Any, ...]:
        """The values, the numbers of rows and columns, and the strides of both, counted in values."""
        strides = (stride // self.values.itemsize for stride in self.values.strides)
        return self.values, *self.values.shape, *strides


def blocks(rows: int, rows_each: int) -> list[slice]:
    return [slice(start, min(start + rows_each, rows)) for start in range(0, rows, rows_each)]
