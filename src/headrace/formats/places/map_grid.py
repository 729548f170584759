"""Which dimensions of a variable are a map, where its pixels lie, and in which CRS."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, require
from headrace.source import Coordinate, Source, Variable
from headrace.storage.zarr import cf

AXIS_NAMES = {
    "Y": ("y", "lat", "lats", "latitude", "rlat", "northing", "row", "rows"),
    "X": ("x", "lon", "lons", "long", "longitude", "rlon", "easting", "col", "column", "columns"),
}
EVEN_PIXELS = 0.01
"""An axis whose pixels lie within this share of a pixel of even steps is even, as float32 coordinates are."""
WGS84 = "EPSG:4326"

_STANDARD_NAMES = {
    "Y": ("latitude", "grid_latitude", "projection_y_coordinate"),
    "X": ("longitude", "grid_longitude", "projection_x_coordinate"),
}
_DEGREES_NORTH = re.compile(r"degrees?_?n(orth)?", re.IGNORECASE)
_KILOMETRES = re.compile(r"km|kilomet(er|re)s?", re.IGNORECASE)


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


def map_dims(variable: Variable, coordinates: Mapping[str, Coordinate]) -> tuple[str, str] | None:
    """The dimensions of the rows and the columns, where their attributes or their names show them."""
    attrs = {dim: coordinates[dim].attrs for dim in variable.dims if dim in coordinates}
    found = []
    for axis, names in AXIS_NAMES.items():
        marked = [
            dim
            for dim, marks in attrs.items()
            if marks.get("axis") == axis or marks.get("standard_name") in _STANDARD_NAMES[axis]
        ]
        found += (marked or [dim for dim in variable.dims if dim.lower() in names])[-1:]
    return (found[0], found[1]) if len(set(found)) == 2 else None


def data_variables(source: Source) -> list[Variable]:
    """The arrays that are neither coordinates, bounds nor grid mappings."""
    arrays = [source.variable(name) for name in source.names()]
    labels = {name for array in arrays for name in cf.supporting_names(array.attrs)}
    labels |= {dim for array in arrays for dim in array.dims} | set(cf.coordinate_names(source.attrs))
    return [array for array in arrays if array.dims and array.name.rpartition("/")[2] not in labels]


def find_grid(source: Source, variable: Variable) -> MapGrid:
    """InputError if the variable is no map, or if nothing says where its pixels lie."""
    coordinates = source.coordinates(variable)
    dims = map_dims(variable, coordinates)
    if dims is None or 0 in variable.shape:
        raise InputError(
            f"{variable.name!r} is not a map: it has the dimensions {variable.sizes}. "
            "Choose a variable with y and x, or with latitude and longitude."
        )
    mapping = grid_mapping(coordinates)
    crs = _crs(variable.name, mapping) if mapping else None
    if crs is None and _is_latitude(dims[0], coordinates):
        crs = _crs(variable.name, {"crs_wkt": WGS84})
    is_in_metres = crs is not None and crs.axis_info[0].unit_name == "metre"
    axes = []
    for dim, stated in zip(dims, _stated_steps(mapping), strict=True):
        edges = _edges(source, variable, dim, coordinates.get(dim), stated)
        if (
            is_in_metres
            and dim in coordinates
            and _KILOMETRES.fullmatch(str(coordinates[dim].attrs.get("units")))
        ):
            edges = edges * 1000
        axes.append(MapAxis(dim, edges))
    return MapGrid(variable.name, axes[0], axes[1], crs)


def grid_mapping(coordinates: Mapping[str, Coordinate]) -> Mapping[str, Any]:
    """The attributes of the CF grid mapping; none if there is none."""
    keys = {"crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform"}
    return next(
        (each.attrs for each in coordinates.values() if not each.dims and keys & each.attrs.keys()), {}
    )


def crs_name(crs: Any) -> str:
    code = crs.to_epsg()
    return f"{crs.name} (EPSG:{code})" if code else str(crs.name)


def transform(from_crs: Any, to_crs: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Longitude or easting comes first in every CRS. What cannot be projected becomes infinite."""
    if from_crs.equals(to_crs, ignore_axis_order=True):
        return x, y
    found: tuple[Any, Any] = transformer(from_crs, to_crs).transform(x, y)
    return found


@functools.lru_cache(8)
def transformer(from_crs: Any, to_crs: Any) -> Any:
    pyproj = require("pyproj", "geo")
    try:
        return pyproj.Transformer.from_crs(from_crs, to_crs, always_xy=True)
    except pyproj.exceptions.ProjError:
        raise InputError(
            f"There is no way from the CRS {from_crs.name!r} to {to_crs.name!r}. "
            "Give both files a CRS that lies on the Earth, such as one with an EPSG code."
        ) from None


def parse_crs(text: str | int, owner: str) -> Any:
    pyproj = require("pyproj", "geo")
    try:
        return pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        raise InputError(
            f"The CRS of {owner}, {str(text)[:80]!r}, cannot be read. Give a code such as EPSG:4326, or WKT."
        ) from None


def _crs(name: str, mapping: Mapping[str, Any]) -> Any:
    text = mapping.get("crs_wkt") or mapping.get("spatial_ref")
    if text or "grid_mapping_name" not in mapping:
        return parse_crs(text, repr(name)) if text else None
    pyproj = require("pyproj", "geo")
    try:
        return pyproj.CRS.from_cf(dict(mapping))
    except (pyproj.exceptions.CRSError, KeyError) as error:
        raise InputError(
            f"The grid mapping of {name!r} cannot be read: {error}. Mend its attributes."
        ) from None


def _is_latitude(dim: str, coordinates: Mapping[str, Coordinate]) -> bool:
    """Climate files name no CRS for plain latitudes and longitudes."""
    if dim not in coordinates:
        return False
    attrs = coordinates[dim].attrs
    return (
        dim.lower().startswith("lat")
        or attrs.get("standard_name") == "latitude"
        or bool(_DEGREES_NORTH.fullmatch(str(attrs.get("units"))))
    )


def _stated_steps(mapping: Mapping[str, Any]) -> list[tuple[float, float] | None]:
    """The first edge and the step along y and x, from GDAL's attribute, unless the map is rotated."""
    numbers = re.findall(r"-?\d+\.?\d*(?:[eE][+-]?\d+)?", str(mapping.get("GeoTransform", "")))
    if len(numbers) != 6:
        return [None, None]
    left, width, row_shift, top, column_shift, height = map(float, numbers)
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
    attrs = labels.attrs
    centres = labels.values.astype(np.float64) * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)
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
