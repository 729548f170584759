"""A set of raster files as variables on one grid, described without reading their values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.errors import InputError, choices
from headrace.formats import netcdf3
from headrace.formats.date_range import DateRange
from headrace.formats.places.axes import find_plane
from headrace.formats.rasters import geotiff, grids, netcdf, sensors, timeline
from headrace.formats.rasters.files import NETCDF_SIGNATURES, NETCDF_SUFFIXES, RasterPath
from headrace.formats.rasters.layers import Layer, RasterFile, files_of
from headrace.formats.rasters.options import ValueOptions, apply_options
from headrace.formats.rasters.stacks import Stack, arrange
from headrace.source import Coordinate


@dataclass(frozen=True)
class Collection:
    """The variables of some raster files, and all that places them."""

    stacks: list[Stack]
    coordinates: dict[str, dict[str, Coordinate]]
    """Those of each variable, with its grid mapping."""
    bounds: dict[str, Coordinate]
    """The arrays that coordinates name in their `bounds` or `climatology` attribute."""
    crs: Any
    """A `pyproj.CRS`, or None."""
    options: dict[str, list[str]]
    """For each option that was given, the variables that it applies to."""
    warnings: list[str]
    """Of what is left out. Each stack has the warnings that concern it."""


def describe_files(
    paths: Sequence[RasterPath],
    options: ValueOptions,
    dates: DateRange | None = None,
    variables: Sequence[str] | None = None,
    align: Callable[[Sequence[Layer]], list[Layer]] | None = None,
    date_format: str | None = None,
) -> Collection:
    """Read the files' metadata and join them. `align` puts the chosen layers on one grid.

    InputError names a file that cannot be read, or two that cannot be joined.
    """
    layers = _layers(paths, date_format, may_be_tiles=align is not None)
    layers = _within(layers, dates) if dates else layers
    layers, touched = apply_options(sensors.with_common_names(layers), options)
    layers = _named(layers, variables) if variables else layers
    layers = align(layers) if align else layers
    grids.check_same_grid(layers)
    arranged = arrange(layers)
    kept_names = {stack.name for stack in arranged.stacks}
    kept = [layer for layer in layers if layer.name in kept_names]

    shared, bounds = grids.grid_coordinates(kept)
    axes = {}
    if "month" in arranged.axes:
        axes["month"] = Coordinate(("month",), np.array([layer.when for layer in arranged.axes["month"]]))
    if "time" in arranged.axes:
        axes["time"], time_bounds = timeline.time_axis(
            arranged.axes["time"], _dims_unlike_bounds(kept, bounds)
        )
        bounds |= time_bounds
    scalars = grids.scalar_coordinates(arranged.stacks)
    first = layers[0].file
    grid_warnings = [] if first.crs else [_without_crs(first)]

    stacks, coordinates = [], {}
    for stack in arranged.stacks:
        candidates = scalars[stack.name].coordinates | shared | axes
        coordinates[stack.name] = {n: c for n, c in candidates.items() if set(c.dims) <= stack.sizes.keys()}
        further = [*scalars[stack.name].warnings, *sensors.product_warnings(stack.name, stack.layers)]
        stacks.append(replace(stack, warnings=(*stack.warnings, *further, *grid_warnings)))
    _check_names(stacks, coordinates, bounds)
    return Collection(
        stacks=stacks,
        coordinates=coordinates,
        bounds=bounds,
        crs=first.crs,
        options={option: [name for name in names if name in kept_names] for option, names in touched.items()},
        warnings=[*_left_out_warnings(layers), *arranged.warnings],
    )


def _within(layers: Sequence[Layer], dates: DateRange) -> list[Layer]:
    """Layers without a date stay."""
    middles = {layer: timeline.middle(layer) for layer in layers if layer.dim == "time"}
    if not middles:
        raise InputError(f"{layers[0].file.path} and any files beside it have no dates. Leave `dates` out.")
    if not any(map(dates.holds, middles.values())):
        raise dates.missed("the files", sorted(middles.values(), key=timeline.moment))
    return [layer for layer in layers if layer not in middles or dates.holds(middles[layer])]


def _named(layers: Sequence[Layer], variables: Sequence[str]) -> list[Layer]:
    names = {layer.name for layer in layers}
    for name in variables:
        if name not in names:
            raise InputError(f"The files hold no variable {name!r}. {choices(name, sorted(names))}")
    return [layer for layer in layers if layer.name in variables]


def _layers(paths: Sequence[RasterPath], date_format: str | None, may_be_tiles: bool) -> list[Layer]:
    is_netcdf = {path: _is_netcdf(path) for path in paths}
    layers = geotiff.geotiff_layers(
        [path for path in paths if not is_netcdf[path]], may_be_tiles, date_format
    )
    layers += netcdf.netcdf_layers([path for path in paths if is_netcdf[path]], date_format)
    if not layers:
        raise InputError(f"{paths[0]} holds no time steps. Choose files with data.")
    if date_format and not any(layer.dim for layer in layers):
        raise InputError(
            f"With date_format={date_format}, names such as {paths[0].name!r} hold no date. Spell it as they do."
        )
    for layer in layers:
        if 0 in layer.sizes.values():
            raise InputError(f"{layer.name!r} in {layer.file.path} holds no values. Choose files with data.")
    return layers


def _is_netcdf(path: RasterPath) -> bool:
    """Under another suffix, NetCDF stays with GDAL only where it is one plain image, as a GMT grid is."""
    signature = path.signature()
    if path.shown.suffix.lower() in NETCDF_SUFFIXES:
        return True
    if signature not in NETCDF_SIGNATURES:
        return False
    netcdf3.refuse_if_cut_short(path.on_disk())
    return not geotiff.is_plain_image(path)


def _dims_unlike_bounds(layers: Sequence[Layer], bounds: Mapping[str, Coordinate]) -> set[str]:
    """The dimensions whose length is not 2."""
    sizes = {dim: size for layer in layers for dim, size in layer.sizes.items()}
    for edges in bounds.values():
        sizes |= dict(zip(edges.dims, edges.values.shape, strict=True))
    return {dim for dim, size in sizes.items() if size != 2}


def _check_names(
    stacks: Sequence[Stack],
    coordinates: Mapping[str, Mapping[str, Coordinate]],
    bounds: Mapping[str, Coordinate],
) -> None:
    taken = set(bounds)
    for stack in stacks:
        taken |= {*coordinates[stack.name], *stack.sizes}
    for stack in stacks:
        if stack.name in taken or stack.dim in stack.layers[0].sizes:
            raise InputError(
                f"{stack.name!r} in {stack.layers[0].file.path} clashes with the name of a coordinate. Rename it."
            )


def _left_out_warnings(layers: Sequence[Layer]) -> list[str]:
    names = sorted({name for file in files_of(layers) for name in file.left_out})
    if not names:
        return []
    return [f"These are not rasters at the top of their file, and are left out: {', '.join(names)}."]


def _without_crs(file: RasterFile) -> str:
    plane = find_plane(list(file.plane), file.coordinates, file.path.name)
    if plane and plane.crs:
        return (
            f"{file.path.name} has no CRS, so its {' and '.join(plane.dims)} are taken as degrees in WGS 84."
        )
    return f"{file.path.name} has no CRS, so what is made from it has none."
