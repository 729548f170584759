"""The one grid that a set of files must share, and the coordinates of each variable on it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.rasters.layers import Layer, RasterFile, files_of
from headrace.formats.rasters.stacks import Stack
from headrace.source import Coordinate

GRID_MAPPING = "spatial_ref"
GRID_TOLERANCE_PIXELS = 0.01


@dataclass(frozen=True)
class Scalars:
    """The coordinates with one value, such as the height of a thermometer, that hold for one variable."""

    coordinates: dict[str, Coordinate]
    warnings: list[str]


def check_same_grid(layers: Sequence[Layer]) -> None:
    """Refuse files that differ in size or CRS, or in a coordinate or dimension that both have."""
    first, *others = files_of(layers)
    first_with = dict.fromkeys(first.coordinates, first)
    for other in others:
        _check_plane(first, other)
        for name in sorted(other.coordinates):
            _check_coordinate(name, first_with.setdefault(name, other), other)
    first_along: dict[str, Layer] = {}
    for layer in layers:
        for dim, size in layer.sizes.items():
            earlier = first_along.setdefault(dim, layer)
            if earlier.sizes[dim] != size:
                raise _mismatch(
                    earlier.file, layer.file, f"{dim} has {earlier.sizes[dim]} and {size} steps", False
                )


def are_on_one_grid(layers: Sequence[Layer]) -> bool:
    try:
        check_same_grid(layers)
    except InputError:
        return False
    return True


def _mismatch(
    first: RasterFile, other: RasterFile, difference: str, is_of_the_map: bool = True
) -> InputError:
    return InputError(
        f"{first.path} and {other.path} are on different grids: {difference}. "
        + (
            "Put them on one with -s align=nearest, bilinear or average (--align for an import), or read them "
            "separately."
            if is_of_the_map
            else "Read them separately."
        )
    )


def _check_plane(first: RasterFile, other: RasterFile) -> None:
    if first.plane != other.plane:
        raise _mismatch(first, other, f"their sizes are {dict(first.plane)} and {dict(other.plane)}")
    if first.crs is other.crs:
        return
    if not (first.crs and other.crs and first.crs.equals(other.crs, ignore_axis_order=True)):
        names = [repr(file.crs.name) if file.crs else "none" for file in (first, other)]
        raise _mismatch(first, other, f"their CRSs are {' and '.join(names)}")


def _check_coordinate(name: str, first: RasterFile, other: RasterFile) -> None:
    ours, theirs = first.coordinates[name].values, other.coordinates[name].values
    if ours.ndim and not _same(ours, theirs):
        spans = (f"{values.flat[0]} to {values.flat[-1]}" for values in (ours, theirs))
        raise _mismatch(
            first,
            other,
            f"{name} runs from {' and from '.join(spans)}",
            not first.plane.keys().isdisjoint(first.coordinates[name].dims),
        )


def _same(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if ours.shape != theirs.shape or ours.dtype.kind != "f" or theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    if np.array_equal(ours, theirs, equal_nan=True):
        return True
    steps = np.abs(np.diff(ours))
    steps = steps[np.isfinite(steps)]
    step = np.median(steps) if steps.size else 0
    return np.allclose(ours, theirs, rtol=0, atol=GRID_TOLERANCE_PIXELS * step, equal_nan=True)


def grid_coordinates(layers: Sequence[Layer]) -> tuple[dict[str, Coordinate], dict[str, Coordinate]]:
    """The coordinates along the layers' dimensions, with the grid mapping; and the bounds that they name."""
    dims = {dim for layer in layers for dim in layer.sizes}
    coordinates: dict[str, Coordinate] = {}
    bounds = {}
    for file in files_of(layers):
        for name, coordinate in file.coordinates.items():
            if name not in coordinates and coordinate.dims and set(coordinate.dims) <= dims:
                coordinates[name] = coordinate
                if "bounds" in coordinate.attrs:
                    bounds[coordinate.attrs["bounds"]] = file.cell_bounds[coordinate.attrs["bounds"]]
    first = layers[0].file
    if first.crs:
        wkt = first.crs.to_wkt()
        attrs = {**first.crs.to_cf(), "crs_wkt": wkt, "spatial_ref": wkt, **first.grid_attrs}
        coordinates[GRID_MAPPING] = Coordinate((), np.zeros((), np.int64), attrs)
    elif "grid_mapping_name" in first.grid_attrs:
        coordinates[GRID_MAPPING] = Coordinate((), np.zeros((), np.int64), first.grid_attrs)
    return coordinates, bounds


def scalar_coordinates(stacks: Sequence[Stack]) -> dict[str, Scalars]:
    """By variable. One whose value depends on the variable is named for it, as `height_tas` beside `height_uas`."""
    found = {stack.name: _scalars(stack) for stack in stacks}
    values = defaultdict(set)
    for scalars in found.values():
        for name, coordinate in scalars.coordinates.items():
            values[name].add(_as_text(coordinate))
    for variable, scalars in found.items():
        for name in [name for name in scalars.coordinates if len(values[name]) > 1]:
            scalars.coordinates[f"{name}_{variable}"] = scalars.coordinates.pop(name)
    return found


def _scalars(stack: Stack) -> Scalars:
    first_with: dict[str, RasterFile] = {}
    varying = set()
    for file in files_of(stack.layers):
        for name, coordinate in file.coordinates.items():
            if coordinate.dims or name == GRID_MAPPING:
                continue
            first = first_with.setdefault(name, file)
            if _as_text(coordinate) == _as_text(first.coordinates[name]):
                continue
            if _is_vertical(coordinate):
                raise InputError(
                    f"{first.path} and {file.path} hold {stack.name!r} at different levels: {name} is "
                    f"{_as_text(first.coordinates[name])} and {_as_text(coordinate)}. Read them separately."
                )
            varying.add(name)
    return Scalars(
        {name: file.coordinates[name] for name, file in first_with.items() if name not in varying},
        [
            f"The files of {stack.name!r} differ in the coordinate {name!r}, so it is left out."
            for name in sorted(varying)
        ],
    )


def _as_text(scalar: Coordinate) -> str:
    """Floats are rounded, since one file may hold as float32 what another holds as float64."""
    value = scalar.values.item()
    number = f"{value:.7g}" if scalar.values.dtype.kind == "f" else str(value)
    return f"{number} {scalar.attrs.get('units', '')}".strip()


def _is_vertical(coordinate: Coordinate) -> bool:
    attrs = coordinate.attrs
    is_pressure = str(attrs.get("units")) in ("Pa", "hPa", "mbar", "millibar", "millibars")
    return is_pressure or "positive" in attrs or attrs.get("axis") == "Z"
