"""Whether two variables lie on one grid, and how to take one so that it lies as the other does."""

import re
from posixpath import dirname
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.dates import has_dates, read_dates
from headrace.source import Coordinate, Source, Variable

Positions = NDArray[np.intp]

CELL_TOLERANCE = 0.01
"""Coordinates that differ by less than this share of a cell are the same, as in float32 and float64."""
RESAMPLE = (
    "If both are raster files, add -s align=nearest. Otherwise resample one onto the other's grid first, for "
    "example with rioxarray's reproject_match."
)

_GRID_ATTRIBUTES = ("grid_mapping", "_CRS", "proj:wkt2", "proj:code")
_EPSG_CODE = re.compile(r'EPSG(?:",\s*"?|:|/0/)(\d+)(?:"?\]\])?\s*$')


def match_grid(
    source: Source, main: Variable, other: Variable, *, broadcast: bool = False
) -> dict[str, Positions]:
    """The `select` that puts `other` on the grid of `main`, such as one that flips its latitudes.

    It is empty where the two agree already. With `broadcast`, `other` may lack dimensions.

    Raises:
        InputError: Their sizes, coordinates or CRSs differ by more than their order.
    """
    different = f"{main.name!r} and {other.name!r} are on different grids"
    inside = other.dims and other.sizes.items() <= main.sizes.items()
    if not (inside if broadcast else other.sizes == main.sizes):
        unlike = [dim for dim, size in other.sizes.items() if main.sizes.get(dim) != size]
        advice = _advice(source, other, unlike, broadcast=broadcast)
        raise InputError(f"{different}: {main.sizes} and {other.sizes}. {advice}")
    select, differing = compare_coordinates(source, main, other)
    if differing:
        advice = _advice(source, other, differing, broadcast=broadcast)
        raise InputError(f"{different}: their {differing[0]!r} coordinates differ. {advice}")
    check_projection(source, main, other)
    return select


def _advice(source: Source, other: Variable, dims: list[str], *, broadcast: bool) -> str:
    """For variables that differ along `dims`. Resampling does not mend dates."""
    coordinates = source.coordinates(other)
    if len(dims) != 1 or dims[0] not in coordinates or not has_dates(coordinates[dims[0]]):
        return RESAMPLE
    if broadcast and other.sizes[dims[0]] == 1:
        return (
            f"{other.name!r} has a date, so it holds for that date alone. To use it for all dates, take the date "
            f"out of its file's name, or drop its dimension {dims[0]!r}."
        )
    return "Give both the same dates."


def compare_coordinates(
    source: Source, main: Variable, other: Variable
) -> tuple[dict[str, Positions], list[str]]:
    """Compare the dimensions that both variables have, with one length.

    Returns:
        The positions to take from `other` along each dimension that holds the same labels in another order,
        and the dimensions whose labels differ.
    """
    if _share_coordinates(main, other):
        return {}, []
    ours, theirs = source.coordinates(main), source.coordinates(other)
    shared = [dim for dim, size in other.sizes.items() if main.sizes.get(dim) == size]
    select, differing = {}, []
    for name in sorted(ours.keys() & theirs.keys()):
        dims = ours[name].dims
        if not dims or dims != theirs[name].dims or not set(dims) <= set(shared):
            continue
        # Other coordinates, such as 2-D latitudes, place the data only where its dimensions have none.
        is_axis = dims == (name,)
        if not is_axis and all(dim in ours and dim in theirs for dim in dims):
            continue
        if not is_axis and len(dims) == 1 and not has_dates(ours[name]):
            continue
        positions = _positions(name, ours[name], theirs[name])
        if positions is None:
            differing.append(dims[0])
        elif (np.diff(positions) < 0).any():
            select[dims[0]] = positions
    return select, differing


def check_projection(source: Source, main: Variable, other: Variable) -> None:
    """Refuse two CRSs, and two geotransforms where no coordinates place the pixels."""
    if _share_coordinates(main, other):
        return
    ours, theirs = source.coordinates(main), source.coordinates(other)
    different = f"{main.name!r} and {other.name!r} are on different grids"
    if len({_crs(ours), _crs(theirs)} - {None}) > 1:
        raise InputError(f"{different}: their CRSs differ. {RESAMPLE}")
    has_axes = sum(dim in ours and dim in theirs for dim in other.dims if dim.lower() in ("x", "y")) == 2
    if not has_axes and len({_geotransform(ours), _geotransform(theirs)} - {None}) > 1:
        raise InputError(f"{different}: their GeoTransform attributes differ. {RESAMPLE}")


def _share_coordinates(main: Variable, other: Variable) -> bool:
    same_mapping = all(main.attrs.get(key) == other.attrs.get(key) for key in _GRID_ATTRIBUTES)
    return same_mapping and dirname(main.location) == dirname(other.location)


def _positions(name: str, ours: Coordinate, theirs: Coordinate) -> Positions | None:
    """Where each of our labels lies among theirs, along the first dimension; None if some label does not."""
    if ours.values.shape != theirs.values.shape:
        return None
    try:
        wanted, offered = _comparable(name, ours, theirs)
    except TypeError:
        return None
    if _same(wanted, offered):
        return np.arange(len(wanted))
    if wanted.ndim > 1 or len(np.unique(wanted)) < len(wanted):
        return None
    positions = np.empty(len(wanted), np.intp)
    positions[np.argsort(wanted)] = np.argsort(offered)
    return positions if _same(wanted, offered[positions]) else None


def _comparable(name: str, ours: Coordinate, theirs: Coordinate) -> tuple[NDArray[Any], NDArray[Any]]:
    """The labels in one unit. TypeError for dates in calendars that do not compare."""
    same_scale = all(
        ours.attrs.get(key) == theirs.attrs.get(key)
        for key in ("units", "calendar", "scale_factor", "add_offset")
    )
    if has_dates(ours) and has_dates(theirs) and len(ours.dims) == 1 and not same_scale:
        dates = read_dates(name, ours)
        return dates.microseconds, read_dates(name, theirs).microseconds_since(dates)
    return _unpacked(ours), _unpacked(theirs)


def _unpacked(coordinate: Coordinate) -> NDArray[Any]:
    values, attrs = coordinate.values, coordinate.attrs
    if values.dtype.kind not in "biuf":
        return np.array(values.tolist(), str)
    if "scale_factor" in attrs or "add_offset" in attrs:
        return np.asarray(values * np.float64(attrs.get("scale_factor", 1)) + attrs.get("add_offset", 0))
    return values


def _same(wanted: NDArray[Any], offered: NDArray[Any]) -> bool:
    kinds = {wanted.dtype.kind, offered.dtype.kind}
    if "f" not in kinds or "U" in kinds:
        return np.array_equal(wanted, offered)
    gaps = np.diff(np.unique(wanted[np.isfinite(wanted)])) if wanted.ndim == 1 else np.empty(0)
    if gaps.size:
        return bool(np.allclose(offered, wanted, 0, CELL_TOLERANCE * gaps.min(), equal_nan=True))
    return bool(np.allclose(offered, wanted, float(np.finfo(np.float32).eps), 0, equal_nan=True))


def _crs(coordinates: dict[str, Coordinate]) -> str | None:
    """The EPSG code where the CRS has one, since programs spell the same CRS differently; else its text."""
    for coordinate in coordinates.values():
        text = coordinate.attrs.get("crs_wkt") or coordinate.attrs.get("spatial_ref")
        if text:
            code = _EPSG_CODE.search(str(text))
            return code[1] if code else str(text)
    return None


def _geotransform(coordinates: dict[str, Coordinate]) -> tuple[str, ...] | None:
    for coordinate in coordinates.values():
        numbers = re.findall(r"-?\d+\.?\d*(?:[eE][+-]?\d+)?", str(coordinate.attrs.get("GeoTransform", "")))
        if numbers:
            return tuple(f"{float(number) + 0.0:.9g}" for number in numbers)
    return None
