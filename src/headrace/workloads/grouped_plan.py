"""A plan whose results along one dimension each rest on a group of the input's positions, such as a month's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.workload import Plan


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedPlan(Plan):
    """The engine may also cut the work along `dim`, between groups. All outputs are `Tiles` that have `dim`.

    `batch.region[dim]` then counts groups, and the inputs begin with the first position of the first of them.
    Where all of a batch's groups are empty, the inputs hold one position that belongs to none of them.
    """

    dim: str
    starts: NDArray[np.int64]
    """Where each group starts among the selected positions, and where the last one, which is not empty, ends."""
