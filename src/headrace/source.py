"""What a workload sees of a store while it plans: metadata and small arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace.errors import InputError, choices

DERIVED = "chain://"
"""The location of a workload's output in a chain is this, the workload's name, a slash and the output's name."""


@dataclass(frozen=True)
class Packing:
    """How CF attributes turn stored values into physical ones: reinterpret, mask, scale, offset."""

    view: np.dtype[Any] | None = None
    """The type that `_Unsigned` says the stored bits really have."""
    missing: tuple[int | float, ...] = ()
    """Stored values that mean "no data", already reinterpreted, each exact in the type. NaN is left out."""
    scale: float = 1.0
    offset: float = 0.0

    @property
    def rescales(self) -> bool:
        return self.scale != 1 or self.offset != 0

    def decoded_dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """The type that holds the physical values without loss."""
        if self.rescales:
            return np.dtype(np.float64)
        dtype = stored if self.view is None else self.view
        return np.promote_types(dtype, np.float32) if self.missing else dtype

    def decode(self, stored: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
        """Physical values as `dtype`. Scaling is done in float64, as it is on a GPU."""
        raw = stored if self.view is None else stored.view(self.view)
        if self.rescales:
            values = raw.astype(np.float64)
            values *= self.scale
            values += self.offset
            values = values.astype(dtype, copy=False)
        else:
            values = raw.astype(dtype, copy=bool(self.missing))
        for marker in self.missing:
            np.copyto(values, np.nan, where=raw == marker)
        return values


@dataclass(frozen=True, eq=False)
class Window:
    """The part of a stored array that the source options `bbox` and `dates` leave."""

    stored_shape: tuple[int, ...]
    positions: tuple[range | NDArray[np.int64], ...]
    """For each axis, where the variable's values lie in the stored array."""

    def stored(self, axis: int, chosen: Any) -> Any:
        """The stored positions of a range or an array of the variable's."""
        along = self.positions[axis]
        if isinstance(chosen, range):
            return along[chosen.start : chosen.stop if chosen.stop >= 0 else None : chosen.step]
        return along.start + chosen * along.step if isinstance(along, range) else along[chosen]


@dataclass(frozen=True)
class Variable:
    """One array of a store."""

    name: str
    """Its path inside the store; `data` for a bare array."""
    location: str
    """An absolute path or a URL that opens the array itself."""
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    """The shape that is decoded at once: the inner chunks of a sharded array."""
    dtype: np.dtype[Any]
    """The stored type, in this machine's byte order."""
    dims: tuple[str, ...]
    """Distinct dimension names; `dim_0`, `dim_1` and so on where the store has none."""
    attrs: Mapping[str, Any] = field(default_factory=dict, compare=False)
    packing: Packing = Packing()
    opener: Any = field(default=None, compare=False, repr=False)
    """For the engine: the `storage.reader.Opener` of a variable that is not a Zarr array."""
    window: Window | None = field(default=None, compare=False, repr=False)
    """For the engine: set where the variable is part of a larger array. `chunks` are then those of `whole`."""

    @property
    def whole(self) -> "Variable":
        """The array as it is stored, without the cuts of `bbox` and `dates`."""
        return replace(self, shape=self.window.stored_shape, window=None) if self.window else self

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))

    @property
    def decoded_dtype(self) -> np.dtype[Any]:
        return self.packing.decoded_dtype(self.dtype)

    @property
    def derived_from(self) -> tuple[str, str] | None:
        """In a chain, the earlier workload that gives this variable and its name there. None for stored ones."""
        if not self.location.startswith(DERIVED):
            return None
        workload, output, *_ = self.location.removeprefix(DERIVED).split("/")  # A view of it lies below.
        return workload, output

    def named(self, *dims: str) -> "Variable":
        """The same array under the workload's own dimension names."""
        if len(dims) != len(self.shape):
            raise InputError(
                f"{self.name!r} has shape {self.shape}, but this workload needs ({', '.join(dims)}). "
                "See what the store holds with `headrace inspect`."
            )
        return replace(self, dims=dims)

    def dim(self, axis: str | int) -> str:
        """The name of a dimension that a user gave by name or by number."""
        if isinstance(axis, str) and axis in self.dims:
            return axis
        if str(axis).removeprefix("-").isdecimal() and -len(self.dims) <= int(axis) < len(self.dims):
            return self.dims[int(axis)]
        raise InputError(f"{self.name!r} has no dimension {axis!r}. {choices(str(axis), self.dims)}")


@dataclass(frozen=True)
class Coordinate:
    """A small array that labels dimensions, as stored: times are numbers with `units` and `calendar`."""

    dims: tuple[str, ...]
    values: NDArray[Any]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    bounds: "Coordinate | None" = None
    """For dates, the array that CF's `bounds` or `climatology` attribute names: the two ends of each step."""
    lost_bounds: str | None = None
    """For dates, the name in that attribute where the store has no such array."""


class Source(Protocol):
    """A Zarr group, a bare array, or files that are read in place."""

    @property
    def location(self) -> str:
        """An absolute path or a URL."""

    @property
    def attrs(self) -> Mapping[str, Any]: ...

    def names(self) -> list[str]:
        """The path of every array, at any depth, sorted."""

    def __contains__(self, name: str) -> bool: ...

    def variable(self, name: str | None = None) -> Variable:
        """The named array, or the only one that is neither a coordinate nor a grid mapping."""

    def read(self, variable: Variable, index: Any = ...) -> NDArray[Any]:
        """Stored values of a small array or of a small piece, text included; `index` is orthogonal."""

    def coordinates(self, variable: Variable) -> dict[str, Coordinate]:
        """The variable's dimension coordinates, auxiliary coordinates and grid mapping."""

    def open(self, location: str) -> "Source":
        """Another store, such as one that holds queries."""

    def warn(self, message: str) -> None:
        """Tell the user something, once, now and in the run card."""
