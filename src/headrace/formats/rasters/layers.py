"""What is known of a raster file, whatever its format."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Protocol

import cftime
import numpy as np

from headrace.formats.rasters.blocks.index import BlockIndex
from headrace.formats.rasters.files import RasterPath
from headrace.source import Coordinate, Packing

Number = int | float
Region = tuple[slice, ...]


class Read(Protocol):
    def __call__(
        self, array: str, positions: Sequence[int | None], rules: "MissingRules", region: Region
    ) -> Any:
        """Stored values of some layers of one array, stacked: a masked array where the rules read a mask."""


class Access(Protocol):
    """The ways to one file's values. It is small and holds nothing open, so it can go to a worker."""

    @property
    def path(self) -> RasterPath: ...

    @property
    def library(self) -> str: ...

    @property
    def companions(self) -> tuple[RasterPath, ...]:
        """The other files from which the library takes values or a mask, such as the sources of a VRT."""

    def opened(self) -> AbstractContextManager[Read]:
        """The library's way. One thread at a time may use it."""

    def blocks(self, array: str, is_whole: bool) -> BlockIndex:
        """With the steps as the first axis; `is_whole` says that the array is one layer. Raises `NoBlocks`."""


@dataclass(frozen=True, eq=False)
class RasterFile:
    """A file's grid, and the way to read its values."""

    access: Access
    plane: Mapping[str, int]
    """The lengths of its two horizontal dimensions."""
    coordinates: Mapping[str, Coordinate]
    """All but time and the grid mapping. A `bounds` attribute names an array of `cell_bounds`."""
    crs: Any
    """A `pyproj.CRS`, or None."""
    grid_attrs: Mapping[str, Any] = field(default_factory=dict)
    """Attributes for the grid mapping, beside those of the CRS."""
    cell_bounds: Mapping[str, Coordinate] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    """The variables and groups of the file that are neither layers nor coordinates."""

    @property
    def path(self) -> RasterPath:
        return self.access.path


@dataclass(frozen=True)
class MissingRules:
    """Which values of a layer are missing, beside its packing's markers. Numbers are stored values.

    A variable has no such rules, so each value that they find becomes the variable's one marker.
    """

    valid_min: Number | None = None
    valid_max: Number | None = None
    """Values below the minimum or above the maximum are missing."""
    missing_range: tuple[Number, Number] | None = None
    """Values from the first to the second, both included, are missing."""
    alpha_band: int | None = None
    """The band, from 1, that holds 0 wherever the other bands of the file are missing."""
    mask_band: bool = False
    """Whether GDAL's mask band says what is missing: one inside the file, a .msk file, or NODATA_VALUES."""

    @property
    def has_valid_range(self) -> bool:
        return self.valid_min is not None or self.valid_max is not None

    @property
    def reads_a_mask(self) -> bool:
        """Whether the values alone do not show what is missing. The file's reader then masks them."""
        return self.mask_band or self.alpha_band is not None

    def spare_integer(self, dtype: np.dtype[Any]) -> int | None:
        """A value of this integer type that the ranges make missing, and that can therefore be a marker."""
        limits = np.iinfo(dtype)
        if self.missing_range is not None:
            return int(self.missing_range[0])
        if self.valid_max is not None and self.valid_max < limits.max:
            return limits.max
        if self.valid_min is not None and self.valid_min > limits.min:
            return limits.min
        return None


@dataclass(frozen=True)
class StoredValues:
    """What the stored values of a layer mean."""

    dtype: np.dtype[Any]
    """The type that their bits really have."""
    packing: Packing
    """Without a view."""
    rules: MissingRules

    def missing_ranges(self) -> list[tuple[Number, Number]]:
        """The stored values that are missing, as ranges that hold both their ends. NaN needs no finding."""
        rules, is_float = self.rules, self.dtype.kind == "f"
        lowest, highest = (
            (-math.inf, math.inf) if is_float else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        )
        ranges = [rules.missing_range] if rules.missing_range else []
        if rules.valid_min is not None and rules.valid_min > lowest:
            ranges.append((lowest, min(self._next(rules.valid_min, -1), highest)))
        if rules.valid_max is not None and rules.valid_max < highest:
            ranges.append((max(self._next(rules.valid_max, 1), lowest), highest))
        for marker in self.packing.missing:
            if not any(low <= marker <= high for low, high in ranges):
                ranges.append((marker, marker))
        return ranges

    def _next(self, value: Number, direction: int) -> Number:
        if self.dtype.kind != "f":
            return value + direction
        with np.errstate(over="ignore"):
            return float(np.nextafter(self.dtype.type(value), self.dtype.type(direction * math.inf)))


@dataclass(frozen=True)
class Period:
    """The time that a layer covers, as two `cftime` dates."""

    start: Any
    end: Any
    climatological: bool = False
    """Whether the layer covers the same part of each year between them, as a mean of all Januaries does."""


@dataclass(frozen=True, eq=False)
class Layer:
    """One variable at one date, in one file."""

    file: RasterFile
    name: str
    when: Any
    """A `cftime` date, a month of the year from 1, or None."""
    position: int | None
    """Its place among the bands or the time steps of its array, from 0. None if it is the whole array."""
    sizes: Mapping[str, int]
    dtype: np.dtype[Any]
    packing: Packing
    attrs: Mapping[str, Any]
    block: tuple[int, ...]
    """What the library decodes at once: the steps, and then a length for each of `sizes`."""
    array: str = ""
    """The array's name, in a file that may have several."""
    rules: MissingRules = field(default_factory=MissingRules)
    period: Period | None = None
    has_classes: bool = False
    """Whether the file says that the values are codes, by a palette or by flags."""
    warnings: tuple[str, ...] = ()
    """What every user of this variable should be told."""
    tiles: tuple["Layer", ...] = ()
    """Where scenes are aligned: the layers, each on its own grid, for which this one stands."""

    @property
    def value_dtype(self) -> np.dtype[Any]:
        """The type that the stored bits really have."""
        return self.dtype if self.packing.view is None else self.packing.view

    @property
    def stored(self) -> StoredValues:
        return StoredValues(self.value_dtype, replace(self.packing, view=None), self.rules)

    @property
    def dim(self) -> str | None:
        """The dimension along which the layer is stacked: `time`, `month`, or None for a plain map."""
        if self.when is None:
            return None
        return "month" if isinstance(self.when, int) else "time"

    def with_warning(self, sentence: str) -> "Layer":
        return replace(self, warnings=(*self.warnings, sentence))


def files_of(layers: Sequence[Layer]) -> list[RasterFile]:
    """The files that hold these layers, each once and in order."""
    return list(dict.fromkeys(layer.file for layer in layers))


def calendar_date(date: datetime) -> Any:
    return cftime.datetime(*date.timetuple()[:6], calendar="proleptic_gregorian")


def exact_marker(value: float | None, dtype: np.dtype[Any]) -> tuple[Number, ...]:
    """A nodata value as this type holds it; nothing if it cannot, or if it is NaN."""
    if value is None or math.isnan(value):
        return ()
    if dtype.kind == "f":
        # GDAL writes float32's limits as text, which may round to just outside them.
        limit = float(np.finfo(dtype).max)
        inside = value if math.isinf(value) else min(max(value, -limit), limit)
        return (float(dtype.type(inside)),)
    fits = float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    return (int(value),) if fits else ()
