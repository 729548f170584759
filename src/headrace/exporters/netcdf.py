"""Arrays as a compressed NetCDF-4 file, with their stored values, attributes and coordinates."""

import json
import math
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, StorageError, require
from headrace.exporters.blocks import BLOCK_BYTES, Advance, read_blocks
from headrace.source import Coordinate, Source, Variable
from headrace.storage.zarr import cf

_WIDENED: dict[Any, np.dtype[Any]] = {
    np.dtype(bool): np.dtype(np.uint8),
    np.dtype(np.float16): np.dtype(np.float32),
}
"""Types that NetCDF lacks."""


def write_netcdf(
    source: Source, variables: Sequence[Variable], path: Path, advance: Advance
) -> dict[str, Any]:
    try:
        with require("netCDF4", "geo").Dataset(path, "w") as file:
            file.setncatts(
                _plain({key: value for key, value in source.attrs.items() if key != "coordinates"})
            )
            for variable in variables:
                coordinates = source.coordinates(variable)
                for name, coordinate in coordinates.items():
                    if name not in file.variables:
                        _write_coordinate(file, name, coordinate, _bounds(source, name, coordinate))
                _write_variable(file, source, variable, coordinates, advance)
    except RuntimeError as error:  # How netCDF4 reports all that its C library refuses.
        raise StorageError(
            f"The NetCDF library could not write the file: {error}. Check the free space in {path.parent}."
        ) from error
    return {"variables": [variable.name for variable in variables]}


def _write_variable(
    file: Any, source: Source, variable: Variable, coordinates: Mapping[str, Coordinate], advance: Advance
) -> None:
    attrs = {key: value for key, value in variable.attrs.items() if key not in ("_FillValue", "coordinates")}
    mappings = [name for name, each in coordinates.items() if {"crs_wkt", "spatial_ref"} & each.attrs.keys()]
    if mappings:
        attrs.setdefault("grid_mapping", mappings[0])
    further = [name for name in coordinates if name not in (*variable.dims, *cf.grid_mapping_names(attrs))]
    if further:
        attrs["coordinates"] = " ".join(further)
    dtype = _WIDENED.get(variable.dtype, variable.dtype)
    markers = np.array(variable.packing.missing, variable.packing.view or dtype).view(dtype)
    if "missing_value" in attrs or len(markers) > 1:
        attrs["missing_value"] = markers
    fill = markers[0] if len(markers) else math.nan if dtype.kind == "f" else False
    chunks = [max(min(chunk, size), 1) for chunk, size in zip(variable.chunks, variable.shape, strict=True)]
    storage = {"compression": "zlib", "complevel": 1, "chunksizes": chunks, "chunk_cache": BLOCK_BYTES // 8}
    name = posixpath.basename(variable.name)
    target = _create(file, name, variable.sizes, dtype, attrs, fill_value=fill, **storage)
    for place, values in read_blocks(source, variable, advance):
        target[place] = values.astype(dtype, copy=False)


def _bounds(source: Source, name: str, coordinate: Coordinate) -> Coordinate | None:
    bounds_name = cf.bounds_name(source.variable(name).attrs) if name in source else None
    if coordinate.bounds is not None or bounds_name is None or bounds_name not in source:
        return coordinate.bounds
    bounds = source.variable(bounds_name)
    return Coordinate(bounds.dims, source.read(bounds))


def _write_coordinate(file: Any, name: str, coordinate: Coordinate, bounds: Coordinate | None) -> None:
    values, attrs = _storable(coordinate.values), dict(coordinate.attrs)
    key = "climatology" if attrs.pop("climatology", None) else "bounds"
    if bounds is not None:
        attrs[key] = f"{name}_bnds"
        _write_coordinate(file, attrs[key], bounds, None)
    sizes = dict(zip(coordinate.dims, values.shape, strict=True))
    _create(file, name, sizes, str if values.dtype.kind == "O" else values.dtype, attrs)[...] = values


def _storable(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind in "biuf":
        return values.astype(_WIDENED.get(values.dtype, values.dtype))
    return np.array(np.array(values.tolist(), str), object)


def _create(
    file: Any, name: str, sizes: Mapping[str, int], dtype: Any, attrs: Mapping[str, Any], **storage: Any
) -> Any:
    for dim, size in sizes.items():
        if dim not in file.dimensions:
            file.createDimension(dim, size)
    if name in file.variables or any(len(file.dimensions[dim]) != size for dim, size in sizes.items()):
        raise InputError(
            f"{name!r} clashes with another array's name or dimensions. Export them apart, with --variables."
        )
    native = dtype if dtype is str else dtype.newbyteorder("=")
    target = file.createVariable(name, native, tuple(sizes), **storage)
    target.set_auto_maskandscale(False)
    target.setncatts(_plain(attrs))
    return target


def _plain(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """A NetCDF attribute is text or numbers, so anything else becomes JSON."""

    def is_plain(value: Any) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return isinstance(value, str | np.ndarray) or all(type(item) in (int, float) for item in items)

    return {key: value if is_plain(value) else json.dumps(value) for key, value in attrs.items()}
