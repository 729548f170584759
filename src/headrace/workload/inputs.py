"""How a workload asks for a variable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import DTypeLike, NDArray

from headrace.source import Variable

Boundary = Literal["nan", "constant", "reflect", "mirror", "nearest", "wrap", "valid"]


@dataclass(frozen=True, eq=False)
class Input:
    """How one variable reaches `compute`: C-contiguous, and shared with other workloads, so never write to it.

    Example:
        >>> def plan(self, source):
        ...     positions = source.variable("positions").named("frame", "atom", "xyz")
        ...     first_ten = Input(positions, dtype="float32", select={"atom": range(10)})
        ...     return Plan({"xyz": first_ten}, ("frame",), {"height": Rows()})
    """

    variable: Variable
    """From `Source.variable`."""
    dtype: DTypeLike | None = None
    """None gives stored values. A type gives CF-decoded values, missing ones as NaN, converted to that type;
    `variable.decoded_dtype` loses nothing."""
    order: tuple[str, ...] | None = None
    """The dimensions in the order wanted; by default the variable's own."""
    select: Mapping[str, int | range | Sequence[int] | NDArray[Any]] = field(default_factory=dict)
    """Positions to take along dimensions, in any order, none negative. An int drops the dimension.
    Chunks that hold none of them are not read."""
    halo: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Extra positions before and after the batch's own, on split and whole dimensions alike."""
    boundary: Boundary = "nan"
    """What a halo holds beyond the edge: NaN, zeros (`constant`), or as `scipy.ndimage` extends an array.
    `valid` invents nothing and shortens the dimension by the halo instead."""
    used: Mapping[str, Sequence[int] | NDArray[Any]] = field(default_factory=dict)
    """The only stored positions along a dimension that the workload looks at. Unlike `select`, this leaves the
    batch its shape and costs no copy. The other positions may hold anything, since a reader may skip them."""
