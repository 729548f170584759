"""Reading a CRS, and taking coordinates from one to another. A CRS is a `pyproj.CRS`."""

import functools
from collections.abc import Mapping
from typing import Any

from headrace.errors import InputError, require

WGS84 = "EPSG:4326"


@functools.lru_cache(64)
def parse_crs(text: str | int, owner: str = "a map") -> Any:
    pyproj = require("pyproj", "geo")
    try:
        return pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        raise InputError(
            f"The CRS of {owner}, {str(text)[:80]!r}, cannot be read. Give a code such as EPSG:4326, or WKT."
        ) from None


def crs_of_mapping(mapping: Mapping[str, Any], owner: str) -> Any:
    """From the attributes of a CF grid mapping; None if they name no CRS."""
    text = mapping.get("crs_wkt") or mapping.get("spatial_ref")
    if text:
        return parse_crs(str(text), owner)
    if "grid_mapping_name" not in mapping:
        return None
    pyproj = require("pyproj", "geo")
    try:
        return pyproj.CRS.from_cf(dict(mapping))
    except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The CRS of {owner} cannot be read from its grid mapping ({error}). "
            "Write it again, as with rioxarray's write_crs."
        ) from None


def has_degrees(crs: Any) -> bool:
    """Whether x and y are longitude and latitude, and not those about a rotated pole."""
    return bool(crs.is_geographic and not crs.is_derived)


def crs_name(crs: Any) -> str:
    code = crs.to_epsg()
    return f"{crs.name} (EPSG:{code})" if code else str(crs.name)


@functools.lru_cache(64)
def transformer(from_crs: Any, to_crs: Any) -> Any:
    """Each CRS may also be text. Longitude or easting comes first in both."""
    pyproj = require("pyproj", "geo")
    try:
        return pyproj.Transformer.from_crs(from_crs, to_crs, always_xy=True)
    except pyproj.exceptions.ProjError:
        first, second = (pyproj.CRS(each).name for each in (from_crs, to_crs))
        raise InputError(
            f"There is no way from the CRS {first!r} to {second!r}. "
            "Give both files a CRS that lies on the Earth, such as one with an EPSG code."
        ) from None


def transform(from_crs: Any, to_crs: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """What cannot be projected becomes infinite."""
    if from_crs.equals(to_crs, ignore_axis_order=True):
        return x, y
    found: tuple[Any, Any] = transformer(from_crs, to_crs).transform(x, y)
    return found
