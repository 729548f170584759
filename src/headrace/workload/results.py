"""The tables that a workload's `finish` gives, and the chart that is drawn from them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Columns = Mapping[str, NDArray[Any]]


class BlockTable(Mapping[str, Any]):
    """Columns for `Finished` that are made and written a block of rows at a time, and so never held whole.

    Args:
        rows: How many rows all blocks hold together.
        blocks: Gives the blocks in order, and at least one. It may be called more than once.

    Example:
        >>> table = BlockTable(2000, lambda: ({"n": np.arange(start, start + 1000)} for start in (0, 1000)))
        >>> len(table["n"])
        2000
    """

    def __init__(self, rows: int, blocks: Callable[[], Iterable[Columns]]) -> None:
        self.rows, self.blocks = rows, blocks
        self._first = next(iter(blocks()))

    def __getitem__(self, name: str) -> Any:
        first = self._first[name]
        return first if len(first) == self.rows else _Column(self, name, (self.rows, *first.shape[1:]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)


@dataclass(frozen=True, eq=False)
class _Column:
    """A column of several blocks. `numpy.asarray` joins them."""

    table: BlockTable
    name: str
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.concatenate([block[self.name] for block in self.table.blocks()], dtype=dtype)


@dataclass(frozen=True)
class Finished:
    """What `finish` makes of the reductions.

    Example:
        >>> def finish(self, merged, plan, source):
        ...     (counts,) = merged["counts"]
        ...     return Finished({"share": counts / counts.sum()}, facts={"total": int(counts.sum())})
    """

    columns: Columns = field(default_factory=dict)
    """The result table. A workload with `Rows` outputs leaves this empty."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON values for the run card, such as a count of frames with NaN."""
    warnings: Sequence[str] = ()
    """Sentences for the user, which also go into the run card."""
    tables: Mapping[str, Columns] = field(default_factory=dict)
    """The further tables, under the names in `Plan.tables`."""


@dataclass(frozen=True)
class Chart:
    """The line that a report draws from a result table. Give it as `Plan.chart`.

    Example:
        >>> chart = Chart("time", "rmsd", "Time (ps)", "RMSD (Å)")
    """

    x: str
    """The column along the horizontal axis."""
    y: str
    """The column along the vertical axis."""
    x_title: str
    """The horizontal axis's title, with its unit."""
    y_title: str
    """The vertical axis's title."""
