"""Where the edges of a map's pixels lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.places.axes import (
    axis_dims,
    curved_degrees,
    geotransform,
    grid_mapping,
    map_crs,
    unit_in_crs,
    unpacked,
)
from headrace.source import Coordinate, Source, Variable
from headrace.storage.zarr import cf

EVEN_PIXELS = 0.01
"""An axis whose pixels lie within this share of a pixel of even steps is even, as float32 coordinates are."""


@dataclass(frozen=True, eq=False)
class MapAxis:
    dim: str
    edges: NDArray[np.float64]
    """Where each pixel begins, and where the last one ends, in the CRS's unit. They rise or fall."""

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    @property
    def step(self) -> float:
        """The mean width of a pixel; negative where the coordinates fall."""
        return float(self.edges[-1] - self.edges[0]) / self.size

    @property
    def centres(self) -> NDArray[np.float64]:
        return (self.edges[:-1] + self.edges[1:]) / 2

    @property
    def span(self) -> tuple[float, float]:
        return float(self.edges.min()), float(self.edges.max())

    def in_steps(self, coordinates: NDArray[Any]) -> NDArray[np.float64]:
        """Counted in mean pixel widths from the first edge. Rounding does not move one off a pixel's edge."""
        steps = (coordinates - self.edges[0]) / self.step
        whole = np.rint(steps)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.where(np.abs(steps - whole) < 1e-8, whole, steps))

    def pixels(self, coordinates: NDArray[Any]) -> NDArray[np.int64]:
        """The pixel that holds each coordinate, or -1. One on an edge belongs to the later pixel, as in GDAL."""
        found = np.searchsorted(self.in_steps(self.edges), self.in_steps(coordinates), side="right") - 1
        return np.where(found < self.size, found, -1)


@dataclass(frozen=True, eq=False)
class MapGrid:
    name: str
    """The variable's, for messages."""
    y: MapAxis
    x: MapAxis
    crs: Any
    """A `pyproj.CRS`, or None."""

    @property
    def dims(self) -> tuple[str, str]:
        return self.y.dim, self.x.dim

    @property
    def is_geographic(self) -> bool:
        return self.crs is not None and bool(self.crs.is_geographic)

    def lies_as(self, other: "MapGrid") -> bool:
        is_same = np.array_equal(self.x.edges, other.x.edges) and np.array_equal(self.y.edges, other.y.edges)
        return is_same and bool(self.crs == other.crs)

    def needed_crs(self, purpose: str) -> Any:
        if self.crs is None:
            raise InputError(
                f"{self.name!r} has no CRS, so {purpose}. Give its files one, for example with "
                "`gdal_edit -a_srs EPSG:32633 FILE` or rioxarray's write_crs."
            )
        return self.crs


def is_map(source: Source, variable: Variable) -> bool:
    return axis_dims(variable.dims, source.coordinates(variable)) is not None


def data_variables(source: Source) -> list[Variable]:
    """The arrays that are neither coordinates, bounds nor grid mappings."""
    arrays = [source.variable(name) for name in source.names()]
    labels = {name for array in arrays for name in cf.supporting_names(array.attrs)}
    labels |= {dim for array in arrays for dim in array.dims} | set(cf.coordinate_names(source.attrs))
    return [array for array in arrays if array.dims and array.name.rpartition("/")[2] not in labels]


def find_grid(source: Source, variable: Variable) -> MapGrid:
    """InputError if the variable is no map, or if nothing says where its pixels lie."""
    coordinates = source.coordinates(variable)
    dims = axis_dims(variable.dims, coordinates)
    if dims is None or 0 in variable.shape:
        raise InputError(
            f"{variable.name!r} is not a map: it has the dimensions {variable.sizes}. "
            "Choose a variable with y and x, or with latitude and longitude."
        )
    crs = map_crs(dims, coordinates, repr(variable.name))
    if crs is None and curved_degrees(coordinates):
        raise InputError(
            f"{variable.name!r} has no CRS, and only 2-D latitudes and longitudes say where its pixels lie. "
            "Put it on a regular grid first, for example with cdo remap. A .nc export keeps it as it is."
        )
    axes = []
    for dim, stated in zip(dims, _stated_steps(geotransform(grid_mapping(coordinates))), strict=True):
        labels = coordinates.get(dim)
        edges = _edges(source, variable, dim, labels, stated)
        axes.append(MapAxis(dim, edges * unit_in_crs(labels, crs) if labels else edges))
    return MapGrid(variable.name, axes[0], axes[1], crs)


def _stated_steps(numbers: tuple[float, ...] | None) -> list[tuple[float, float] | None]:
    """The first edge and the step along y and x, from GDAL's six numbers, unless the map is rotated."""
    if numbers is None:
        return [None, None]
    left, width, row_shift, top, column_shift, height = numbers
    return [None, None] if row_shift or column_shift or not width * height else [(top, height), (left, width)]


def _edges(
    source: Source,
    variable: Variable,
    dim: str,
    labels: Coordinate | None,
    stated: tuple[float, float] | None,
) -> NDArray[np.float64]:
    counted = np.arange(variable.sizes[dim] + 1.0)
    if labels is None or labels.values.dtype.kind not in "iuf":
        if stated is None:
            raise InputError(
                f"{variable.name!r} has no coordinates along {dim!r}, so nothing says where its pixels lie. "
                "A rotated or curved grid must first be resampled, for example with gdalwarp."
            )
        return stated[0] + stated[1] * counted
    centres = unpacked(labels)
    steps = np.diff(centres)
    if not np.isfinite(centres).all() or not ((steps > 0).all() or (steps < 0).all()):
        raise InputError(
            f"The {dim!r} coordinates of {variable.name!r} neither rise nor fall throughout. "
            "Sort them, for example with xarray's sortby."
        )
    # A stated corner is exact, but it may date from before the map was cut or thinned.
    guesses = [stated, (centres[0] - stated[1] / 2, stated[1])] if stated else []
    if len(steps):
        step = (centres[-1] - centres[0]) / len(steps)
        guesses.append((centres[0] - step / 2, step))
    rounding = np.spacing(np.abs(labels.values).max()) if labels.values.dtype.kind == "f" else 0
    for first, step in guesses:
        if np.abs(first + step * (counted[:-1] + 0.5) - centres).max() <= max(
            EVEN_PIXELS * abs(step), rounding
        ):
            return np.asarray(first + step * counted)
    bounds = _bounds(source, dim, centres)
    if bounds is not None:
        return bounds
    if not len(steps):
        raise InputError(
            f"{variable.name!r} has one pixel along {dim!r}, and nothing says how wide it is. "
            "Give that coordinate bounds, or use a larger map."
        )
    return np.concatenate(
        [centres[:1] - steps[0] / 2, centres[:-1] + steps / 2, centres[-1:] + steps[-1] / 2]
    )


def _bounds(source: Source, dim: str, centres: NDArray[Any]) -> NDArray[np.float64] | None:
    """The edges that CF's `bounds` give, where they hold the centres and leave no gaps."""
    name = cf.bounds_name(source.variable(dim).attrs) if dim in source else None
    if name is None or name not in source or source.variable(name).shape != (len(centres), 2):
        return None
    array = source.variable(name)
    pairs = np.sort(array.packing.decode(source.read(array), np.float64), axis=1)
    if not ((pairs[:, 0] <= centres) & (centres <= pairs[:, 1]) & (pairs[:, 0] < pairs[:, 1])).all():
        return None
    pairs = pairs[:, ::-1] if centres[-1] < centres[0] else pairs
    return np.append(pairs[:, 0], pairs[-1, 1]) if np.allclose(pairs[1:, 0], pairs[:-1, 1]) else None
