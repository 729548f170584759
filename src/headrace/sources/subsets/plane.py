"""Which dimensions of a variable are its map, and where that lies."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, require
from headrace.source import Coordinate

Floats = NDArray[np.float64]

_DEGREES = {
    "y": {"lat", "latitude", "degrees_north", "degree_north", "degrees_n", "degree_n", "degreesn", "degreen"},
    "x": {"lon", "longitude", "degrees_east", "degree_east", "degrees_e", "degree_e", "degreese", "degreee"},
}
_OTHER_NAMES = {
    "y": {"y", "northing", "rlat", "grid_latitude", "projection_y_coordinate"},
    "x": {"x", "easting", "rlon", "grid_longitude", "projection_x_coordinate"},
}
_KILOMETRES = ("km", "kilometer", "kilometers", "kilometre", "kilometres")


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


def has_degrees(crs: Any) -> bool:
    """Whether x and y are longitude and latitude, and not those about a rotated pole."""
    return bool(crs.is_geographic and not crs.is_derived)


def find_plane(dims: Sequence[str], coordinates: Mapping[str, Coordinate], crs: Any = None) -> Plane | None:
    """None if no two dimensions are a map's axes. `crs` stands in for that of a grid mapping."""
    mapping = grid_mapping(coordinates)
    transform = geotransform(mapping)
    axes = {dim: coordinates[dim] for dim in dims if dim in coordinates and coordinates[dim].dims == (dim,)}
    y, x = (_axis_dim(letter, axes) for letter in "yx")
    if y is None or x is None:
        return None
    crs = crs or _crs(mapping)
    if crs is None and is_in_degrees("y", y, axes[y]) and is_in_degrees("x", x, axes[x]):
        crs = parse_crs("EPSG:4326")
    return Plane((y, x), _centres(axes[y], crs), _centres(axes[x], crs), crs, transform)


def grid_mapping(coordinates: Mapping[str, Coordinate]) -> Mapping[str, Any]:
    keys = {"crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform"}
    return next((each.attrs for each in coordinates.values() if not each.dims and keys & {*each.attrs}), {})


def geotransform(mapping: Mapping[str, Any]) -> tuple[float, ...] | None:
    try:
        numbers = tuple(map(float, str(mapping.get("GeoTransform", "")).split()))
    except ValueError:
        return None
    return numbers if len(numbers) == 6 else None


def is_in_degrees(letter: str, name: str, coordinate: Coordinate) -> bool:
    """Whether the coordinate is latitude, for `y`, or longitude, for `x`."""
    return not _DEGREES[letter].isdisjoint(_words(name, coordinate))


def unpacked(coordinate: Coordinate) -> Floats:
    scale, offset = coordinate.attrs.get("scale_factor", 1), coordinate.attrs.get("add_offset", 0)
    return np.asarray(coordinate.values.astype(np.float64) * scale + offset)


@functools.lru_cache(64)
def parse_crs(text: str) -> Any:
    return require("pyproj", "geo").CRS.from_user_input(text)


@functools.lru_cache(64)
def transformer(source: str, target: str) -> Any:
    """From one CRS to another, with x before y."""
    return require("pyproj", "geo").Transformer.from_crs(parse_crs(source), parse_crs(target), always_xy=True)


def _words(name: str, coordinate: Coordinate) -> set[str]:
    attrs = coordinate.attrs
    return {str(word).lower() for word in (name, *map(attrs.get, ("units", "standard_name", "axis")))}


def _axis_dim(letter: str, axes: Mapping[str, Coordinate]) -> str | None:
    for dim, axis in axes.items():
        is_named = _words(dim, axis) & (_DEGREES[letter] | _OTHER_NAMES[letter])
        if is_named and axis.values.dtype.kind in "iuf" and axis.values.size:
            return dim
    return None


def _centres(axis: Coordinate, crs: Any) -> Floats:
    """CF lets the axes of a projection in metres be in kilometres."""
    if crs and crs.is_projected and str(axis.attrs.get("units")).lower() in _KILOMETRES:
        return unpacked(axis) * float(1000 / crs.axis_info[0].unit_conversion_factor)
    return unpacked(axis)


def _crs(mapping: Mapping[str, Any]) -> Any:
    text = mapping.get("crs_wkt") or mapping.get("spatial_ref")
    if not text and "grid_mapping_name" not in mapping:
        return None
    pyproj = require("pyproj", "geo")
    try:
        return parse_crs(str(text)) if text else pyproj.CRS.from_cf(dict(mapping))
    except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The CRS cannot be read ({error}). Write it again, as with rio.write_crs."
        ) from None
