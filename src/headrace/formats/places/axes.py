"""Which dimensions of a variable are a map's axes, and what their coordinates say of its place."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.places.crs import WGS84, crs_of_mapping, has_degrees, parse_crs
from headrace.source import Coordinate

Floats = NDArray[np.float64]
Coordinates = Mapping[str, Coordinate]

AXIS_NAMES = {
    "Y": ("y", "lat", "lats", "latitude", "rlat", "northing", "row", "rows"),
    "X": ("x", "lon", "lons", "long", "longitude", "rlon", "easting", "col", "column", "columns"),
}
_STANDARD_NAMES = {
    "Y": ("latitude", "grid_latitude", "projection_y_coordinate"),
    "X": ("longitude", "grid_longitude", "projection_x_coordinate"),
}
_DEGREES = {
    "Y": re.compile(r"lat(s|itude)?|degrees?_?n(orth)?", re.IGNORECASE),
    "X": re.compile(r"lon(s|g|gitude)?|degrees?_?e(ast)?", re.IGNORECASE),
}
"""A name, a standard name or a unit of latitudes and of longitudes."""
_KILOMETRES = re.compile(r"km|kilomet(er|re)s?", re.IGNORECASE)
_MAPPING_KEYS = {"crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform"}


@dataclass(frozen=True, eq=False)
class Plane:
    """A map whose rows and columns each have one coordinate."""

    dims: tuple[str, str]
    """Of y and of x, in whichever order the variable has them."""
    y: Floats
    x: Floats
    """The pixels' centres, in the units of the CRS."""
    crs: Any
    """A `pyproj.CRS`, or None."""
    transform: tuple[float, ...] | None
    """GDAL's six numbers as they were stored. Tools that cut a store often leave them out of date."""

    @property
    def is_in_degrees(self) -> bool:
        return self.crs is not None and has_degrees(self.crs)


def find_plane(dims: Sequence[str], coordinates: Coordinates, owner: str, crs: Any = None) -> Plane | None:
    """None unless two dimensions are a map's axes, with numbers along both. `crs` stands in for a grid mapping's."""
    found = axis_dims(dims, coordinates)
    if found is None or not all(has_numbers(dim, coordinates) for dim in found):
        return None
    crs = map_crs(found, coordinates, owner, crs)
    y, x = (unpacked(coordinates[dim]) * unit_in_crs(coordinates[dim], crs) for dim in found)
    return Plane(found, y, x, crs, geotransform(grid_mapping(coordinates)))


def axis_dims(dims: Sequence[str], coordinates: Coordinates) -> tuple[str, str] | None:
    """The dimensions of the rows and the columns, where their attributes or their names show them."""
    found = []
    for axis, names in AXIS_NAMES.items():
        marked = [dim for dim in dims if dim in coordinates and _is_marked(axis, coordinates[dim].attrs)]
        found += (marked or [dim for dim in dims if dim.lower() in names])[-1:]
    return (found[0], found[1]) if len(set(found)) == 2 else None


def _is_marked(axis: str, attrs: Mapping[str, Any]) -> bool:
    return (
        str(attrs.get("axis")).upper() == axis
        or attrs.get("standard_name") in _STANDARD_NAMES[axis]
        or bool(_DEGREES[axis].fullmatch(str(attrs.get("units"))))
    )


def has_numbers(dim: str, coordinates: Coordinates) -> bool:
    """Whether the dimension has a coordinate of its own that could place pixels."""
    labels = coordinates.get(dim)
    return bool(labels and labels.dims == (dim,) and labels.values.dtype.kind in "iuf" and labels.values.size)


def is_in_degrees(axis: str, name: str, coordinate: Coordinate) -> bool:
    """Whether the coordinate is latitude, for the axis `Y`, or longitude, for `X`."""
    words = name, coordinate.attrs.get("units"), coordinate.attrs.get("standard_name")
    return any(_DEGREES[axis].fullmatch(str(word)) for word in words)


def curved_degrees(coordinates: Coordinates) -> tuple[Coordinate, Coordinate] | None:
    """Latitudes and longitudes in two dimensions."""
    planes = {name: each for name, each in coordinates.items() if len(each.dims) == 2}
    latitudes, longitudes = (
        [each for name, each in planes.items() if is_in_degrees(axis, name, each)] for axis in "YX"
    )
    if latitudes and longitudes and latitudes[0].dims == longitudes[0].dims:
        return latitudes[0], longitudes[0]
    return None


def map_crs(dims: tuple[str, str], coordinates: Coordinates, owner: str, stated: Any = None) -> Any:
    """The CRS of the coordinates along y and x, or None. `stated` stands in for a grid mapping's."""
    crs = stated or crs_of_mapping(grid_mapping(coordinates), owner)
    if all(
        has_numbers(dim, coordinates) and is_in_degrees(axis, dim, coordinates[dim])
        for axis, dim in zip("YX", dims, strict=True)
    ):
        return crs or parse_crs(WGS84)  # Climate files name no CRS for plain latitudes and longitudes.
    # On a curved grid, a CRS in degrees is that of its 2-D coordinates, and y and x only count the cells.
    return None if crs and has_degrees(crs) and curved_degrees(coordinates) else crs


def grid_mapping(coordinates: Coordinates) -> Mapping[str, Any]:
    """The attributes of the CF grid mapping; none if there is none."""
    mappings = (
        each.attrs for each in coordinates.values() if not each.dims and _MAPPING_KEYS & {*each.attrs}
    )
    return next(mappings, {})


def geotransform(mapping: Mapping[str, Any]) -> tuple[float, ...] | None:
    """GDAL's six numbers, which programs store as text or as a list."""
    numbers = re.findall(r"-?\d+\.?\d*(?:[eE][+-]?\d+)?", str(mapping.get("GeoTransform", "")))
    return tuple(map(float, numbers)) if len(numbers) == 6 else None


def unpacked(coordinate: Coordinate) -> Floats:
    scale, offset = coordinate.attrs.get("scale_factor", 1), coordinate.attrs.get("add_offset", 0)
    return np.asarray(coordinate.values.astype(np.float64) * scale + offset)


def unit_in_crs(axis: Coordinate, crs: Any) -> float:
    """The axis's unit in that of the CRS. CF lets the axes of a projection be in kilometres."""
    if crs and crs.is_projected and _KILOMETRES.fullmatch(str(axis.attrs.get("units"))):
        return float(1000 / crs.axis_info[0].unit_conversion_factor)
    return 1.0
