"""NetCDF files as layers."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

from headrace.errors import InputError, require
from headrace.formats.name_dates import When, date_in, spelling_of
from headrace.formats.netcdf3 import refuse_if_cut_short
from headrace.formats.rasters.blocks.index import BlockIndex
from headrace.formats.rasters.blocks.netcdf import netcdf_blocks
from headrace.formats.rasters.files import RasterPath
from headrace.formats.rasters.layers import Layer, MissingRules, RasterFile, Read, Region, calendar_date
from headrace.formats.rasters.netcdf_times import Bounds, Times, read_times
from headrace.formats.rasters.netcdf_values import (
    all_attrs,
    describe_values,
    is_enumeration,
    is_numeric,
    plain_attrs,
    read_coordinate,
)
from headrace.source import Coordinate
from headrace.storage.zarr import cf

_LIBRARY_LOCK = threading.RLock()
"""The NetCDF library may be in use by only one thread at a time."""
_FLAG_ATTRS = {"flag_values", "flag_masks", "flag_meanings"}
_NORTH = {"degrees_north", "degree_north", "degrees_N", "degree_N", "degreesN", "degreeN"}
_EAST = {"degrees_east", "degree_east", "degrees_E", "degree_E", "degreesE", "degreeE"}
_HORIZONTAL_NAMES = {"latitude", "longitude", "projection_x_coordinate", "projection_y_coordinate"}


def netcdf_layers(paths: Sequence[RasterPath], date_format: str | None) -> list[Layer]:
    """The files' layers. A name gives a date only where the names hold several, as etopo_2022.nc does not."""
    stems = [path.shown.stem for path in paths]
    spelling = spelling_of(stems, date_format)
    named = [spelling.take(stem)[0] or (None if date_format else date_in(stem)) for stem in stems]
    several = bool(date_format) or len(set(named) - {None}) > 1
    layers = []
    for path, date in zip(paths, named, strict=True):
        refuse_if_cut_short(path.on_disk())
        with _LIBRARY_LOCK, _dataset(path) as dataset:
            layers += _describe(path, dataset, date if several else None, spelling.warning)
    return layers


@contextmanager
def _dataset(path: RasterPath) -> Iterator[Any]:
    on_disk = path.on_disk()
    try:
        with _LIBRARY_LOCK:
            dataset = require("netCDF4", "geo").Dataset(on_disk)
    except OSError as error:
        raise _unreadable(path, error) from error
    try:
        dataset.set_auto_maskandscale(False)
        yield dataset
    finally:
        with _LIBRARY_LOCK:
            dataset.close()


def _unreadable(path: RasterPath, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or str(error)
    if "HDF error" in cause:
        cause += ", so it is probably cut short or damaged, or another program is writing it"
    return InputError(f"Cannot read {path} as NetCDF: {cause}. Replace it, or leave it out.")


def _describe(path: RasterPath, dataset: Any, named: When | None, name_warning: str) -> list[Layer]:
    group = _group_with_rasters(path, dataset)
    arrays = {**dataset.variables, **group.variables}
    bounds = _bounds(arrays)
    supporting = {entry.name for entry in bounds.values()} | set(cf.coordinate_names(all_attrs(group)))
    for array in arrays.values():
        supporting.update(cf.supporting_names(all_attrs(array)))
    try:
        labels = {n: read_coordinate(a) for n, a in arrays.items() if n in supporting or a.dimensions == (n,)}
    except (OSError, RuntimeError) as error:
        raise _unreadable(path, error) from error
    when = calendar_date(named) if isinstance(named, datetime) else named
    by_name = Times(None, None, [when], [None], warnings=(name_warning,) if name_warning else ())
    times = read_times(path, labels, bounds) or by_name
    maps = [a for name, a in arrays.items() if name not in labels and _is_map(a, times.dim)]
    if not maps:
        raise InputError(f"{path} holds no variable with two grid dimensions. Leave it out.")

    largest = max(maps, key=lambda array: array.size)
    mapping = _grid_mapping(path, maps, labels)
    coordinates, cell_bounds = _coordinates(path, maps, labels, bounds, times)
    crs, grid_attrs, warnings = _crs(mapping, coordinates)
    used = {*coordinates, *cell_bounds, *_mapping_names(maps), *(array.name for array in maps), times.name}
    if times.name in bounds:
        used.add(bounds[times.name].name)
    other_groups = [name for name, other in dataset.groups.items() if other is not group]
    other_groups += [] if group is dataset else list(group.groups)
    sizes = list(_sizes(largest, times.dim).items())
    file = RasterFile(
        access=NetcdfAccess(path, group.path, {array.name: _time_axis(array, times.dim) for array in maps}),
        plane=dict(sizes[-2:]),
        coordinates=coordinates,
        crs=crs,
        grid_attrs=grid_attrs,
        cell_bounds=cell_bounds,
        left_out=(*(name for name in arrays if name not in used), *other_groups),
    )
    return [layer for array in maps for layer in _layers(file, array, times, warnings)]


def _group_with_rasters(path: RasterPath, dataset: Any) -> Any:
    """The top of the file; or the one group with rasters, where the top has none."""

    def has_rasters(group: Any) -> bool:
        return any(_is_map(array, None) for array in group.variables.values())

    groups = [group for group in dataset.groups.values() if has_rasters(group)]
    if has_rasters(dataset) or not dataset.groups:
        return dataset
    if len(groups) == 1:
        return groups[0]
    raise InputError(
        f"{path} keeps its variables in groups: {', '.join(dataset.groups)}. Copy those that you need, with "
        "their coordinates, to the top of a new file, for example with `ncks -G : -g GROUP`."
    )


def _is_map(array: Any, time_dim: str | None) -> bool:
    dims = array.dimensions
    return is_numeric(array) and len(set(dims)) == len(dims) and len(set(dims) - {time_dim}) >= 2


def _sizes(array: Any, time_dim: str | None) -> dict[str, int]:
    return {dim: size for dim, size in zip(array.dimensions, array.shape, strict=True) if dim != time_dim}


def _bounds(arrays: Mapping[str, Any]) -> dict[str, Bounds]:
    """The bounds of each coordinate that has some. Tools often lose the attribute and keep the usual name."""
    found = {}
    for name, array in arrays.items():
        attrs = all_attrs(array)
        candidates = [Bounds(str(attrs.get("climatology")), True), Bounds(str(attrs.get("bounds")), False)]
        if array.dimensions == (name,):
            candidates += [Bounds(f"{name}_bnds", False), Bounds(f"{name}_bounds", False)]
        present = [candidate for candidate in candidates if candidate.name in arrays]
        if present:
            found[name] = present[0]
    return found


def _mapping_names(maps: list[Any]) -> set[str]:
    return {name for array in maps for name in cf.grid_mapping_names(all_attrs(array))}


def _coordinates(
    path: RasterPath,
    maps: list[Any],
    labels: Mapping[str, Coordinate],
    bounds: Mapping[str, Bounds],
    times: Times,
) -> tuple[dict[str, Coordinate], dict[str, Coordinate]]:
    """The coordinates of the maps, but for time and the grid mapping; and the bounds of those coordinates."""
    dims = {dim for array in maps for dim in array.dimensions} - {times.dim}
    others = {times.name, *_mapping_names(maps), *(entry.name for entry in bounds.values())}
    coordinates, cell_bounds = {}, {}
    for name, stored in labels.items():
        if name in others or stored.dims == (times.dim,):
            continue
        label = _without_time(stored, times.dim)
        if label is None and _is_horizontal(stored):
            raise InputError(
                f"The coordinate {name!r} of {path} changes from step to step, so a pixel is not one place. "
                "Put the steps on one grid first, for example with cdo remap."
            )
        if label is None or not set(label.dims) <= dims:
            continue
        edges = _without_time(labels[bounds[name].name], times.dim) if name in bounds else None
        if edges and label.dims and edges.dims[:-1] == label.dims:
            cell_bounds[bounds[name].name] = edges
            label = replace(label, attrs={**label.attrs, "bounds": bounds[name].name})
        coordinates[name] = label
    return coordinates, cell_bounds


def _without_time(label: Coordinate, time_dim: str | None) -> Coordinate | None:
    """None if the coordinate changes with time. WRF repeats latitudes at every step, and xarray bounds."""
    if time_dim not in label.dims:
        return label
    steps = np.moveaxis(label.values, label.dims.index(time_dim), 0)
    has_nan = steps.dtype.kind == "f"
    if not len(steps) or not all(np.array_equal(step, steps[0], equal_nan=has_nan) for step in steps[1:]):
        return None
    return Coordinate(tuple(dim for dim in label.dims if dim != time_dim), steps[0], label.attrs)


def _is_horizontal(label: Coordinate) -> bool:
    has_degrees = str(label.attrs.get("units")) in _NORTH | _EAST
    return has_degrees or str(label.attrs.get("standard_name")) in _HORIZONTAL_NAMES


def _grid_mapping(path: RasterPath, maps: list[Any], labels: Mapping[str, Coordinate]) -> Mapping[str, Any]:
    """The attributes of the grid mapping that the maps name; none if they name none that the file has."""
    found = {}
    for array in maps:
        names = [name for name in cf.grid_mapping_names(all_attrs(array)) if name in labels]
        if names:
            found[array.name] = labels[names[0]].attrs
    first = next(iter(found), "")
    for name, attrs in found.items():
        if attrs != found[first]:
            raise InputError(
                f"{first!r} and {name!r} in {path} have different grid mappings, and a source has one CRS. "
                "Write them to separate files, and read those separately."
            )
    return found.get(first, {})


def _crs(
    mapping: Mapping[str, Any], coordinates: Mapping[str, Coordinate]
) -> tuple[Any, Mapping[str, Any], tuple[str, ...]]:
    """The CRS or None, the attributes to store beside those of the CRS, and warnings."""
    pyproj = require("pyproj", "geo")
    if mapping:
        try:
            crs = pyproj.CRS.from_cf(dict(mapping))
        except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError) as error:
            return None, mapping, (f"The grid mapping cannot be read ({error}). It is stored as it is.",)
        return crs, {key: value for key, value in mapping.items() if key == "GeoTransform"}, ()
    units = {str(label.attrs.get("units")) for name, label in coordinates.items() if label.dims == (name,)}
    if units & _NORTH and units & _EAST:
        warning = "Latitude and longitude come without a CRS, so WGS 84 is assumed."
        return pyproj.CRS.from_epsg(4326), {}, (warning,)
    return None, {}, ()


def _layers(file: RasterFile, array: Any, times: Times, file_warnings: tuple[str, ...]) -> list[Layer]:
    decoding, attrs = describe_values(array), plain_attrs(array)
    plain_map = Layer(
        file=file,
        name=array.name,
        when=None,
        position=None,
        sizes=_sizes(array, times.dim),
        dtype=decoding.dtype,
        packing=decoding.packing,
        attrs=attrs,
        block=_block(array, times.dim),
        array=array.name,
        rules=decoding.rules,
        has_classes=is_enumeration(array) or bool(_FLAG_ATTRS & attrs.keys()),
        warnings=(*file_warnings, *decoding.warnings),
    )
    dated = replace(plain_map, warnings=(*plain_map.warnings, *times.warnings))
    if times.dim in array.dimensions:
        steps = enumerate(zip(times.dates, times.periods, strict=True))
        return [replace(dated, when=date, period=period, position=step) for step, (date, period) in steps]
    if times.dim is None and "time" not in array.dimensions:
        return [replace(dated, when=times.dates[0], period=times.periods[0])]
    return [plain_map]


def _time_axis(array: Any, time_dim: str | None) -> int | None:
    return array.dimensions.index(time_dim) if time_dim in array.dimensions else None


def _block(array: Any, time_dim: str | None) -> tuple[int, ...]:
    chunks = array.chunking()
    if not isinstance(chunks, list):
        chunks = [*(1,) * (array.ndim - 1), array.shape[-1]]
    lengths = dict(zip(array.dimensions, chunks, strict=True))
    return lengths.pop(time_dim, 1), *lengths.values()


@dataclass(frozen=True, eq=False)
class NetcdfAccess:
    path: RasterPath
    group: str
    time_axes: Mapping[str, int | None]
    """By the name of each array."""
    library = "netCDF4"
    companions = ()

    @contextmanager
    def opened(self) -> Iterator[Read]:
        def read(array: str, positions: Sequence[Any], rules: MissingRules, region: Region) -> Any:
            axis, steps = self.time_axes[array], sorted(positions)
            try:
                with _LIBRARY_LOCK:
                    group = dataset if self.group == "/" else dataset[self.group]
                    variable = group.variables.get(array, dataset.variables.get(array))
                    values = variable[region if axis is None else (*region[:axis], steps, *region[axis:])]
            except (OSError, RuntimeError) as error:
                raise _unreadable(self.path, error) from error
            if axis is None:
                return values[None]
            return np.moveaxis(values, axis, 0)[np.searchsorted(steps, positions)]

        with _dataset(self.path) as dataset:
            yield read

    def blocks(self, array: str, is_whole: bool) -> BlockIndex:
        return netcdf_blocks(self.path, self.group, array).steps_first(self.time_axes[array])
