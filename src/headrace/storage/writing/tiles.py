"""Array results: the arrays, objects and coordinates of a Zarr v3 store."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from headrace.source import Coordinate
from headrace.storage.writing.creation import compressors
from headrace.storage.writing.durable import sync, writing

_MAPPING_KEYS = {"grid_mapping_name", "crs_wkt", "spatial_ref"}


@dataclass(frozen=True)
class TileArray:
    """The shape of one array on disk. An *object* is a file: a shard, or else a chunk."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    codec: str

    @property
    def object_shape(self) -> tuple[int, ...]:
        return self.shards or self.chunks

    @property
    def object_bytes(self) -> int:
        return math.prod(self.object_shape) * np.dtype(self.dtype).itemsize

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def objects(self, sides: Mapping[str, slice]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """Each object in a region that holds whole ones: its place on the grid, and in the region.

        The region spans every dimension that `sides` leaves out.
        """
        region = [sides.get(dim, slice(0, size)) for dim, size in zip(self.dims, self.shape, strict=True)]
        along = [
            [
                (start // size, slice(start - side.start, start - side.start + size))
                for start in range(side.start, side.stop, size)
            ]
            for side, size in zip(region, self.object_shape, strict=True)
        ]
        for steps in itertools.product(*along):
            yield tuple(place for place, _ in steps), tuple(cut for _, cut in steps)


def object_path(array_folder: Path, place: Sequence[int]) -> Path:
    return array_folder.joinpath("c", *map(str, place))


def default_fill(dtype: str, fill: float | None) -> Any:
    if fill is not None:
        return fill
    return math.nan if np.dtype(dtype).kind == "f" else np.zeros((), dtype).item()


def create_array(
    group: zarr.Group, name: str, array: TileArray, fill: float | None, attrs: Mapping[str, Any]
) -> None:
    group.create_array(
        name,
        shape=array.shape,
        dtype=array.dtype,
        chunks=array.chunks,
        shards=array.shards,
        compressors=compressors(array.codec),
        fill_value=default_fill(array.dtype, fill),
        dimension_names=array.dims,
        attributes=strict_json(attrs),
    )


def write_coordinates(group: zarr.Group, coordinates: Mapping[str, Coordinate]) -> None:
    with_bounds = _with_bounds(coordinates)
    bounds_names = [name for name in with_bounds if name not in coordinates]
    if bounds_names:  # Unless they are listed here, xarray takes them for data.
        group.attrs["coordinates"] = " ".join(bounds_names)
    for name, coordinate in with_bounds.items():
        values = np.asarray(coordinate.values)
        is_text = values.dtype.kind in "OSTU"
        group.create_array(
            name,
            shape=values.shape,
            dtype=str if is_text else values.dtype,
            fill_value=math.nan if values.dtype.kind == "f" else None,
            dimension_names=coordinate.dims,
            attributes=strict_json({k: v for k, v in coordinate.attrs.items() if k != "_ARRAY_DIMENSIONS"}),
        )[...] = values.astype(str).astype(object) if values.dtype.kind in "SU" else values


def _with_bounds(coordinates: Mapping[str, Coordinate]) -> dict[str, Coordinate]:
    """The coordinates and their bounds, with attributes that name just the bounds that are there."""
    found = dict(coordinates)
    for name, coordinate in coordinates.items():
        attrs = {key: value for key, value in coordinate.attrs.items() if key != "climatology"}
        if coordinate.bounds is not None:
            key = "climatology" if "climatology" in coordinate.attrs else "bounds"
            found[f"{name}_bounds"] = coordinate.bounds
            found[name] = replace(coordinate, attrs=attrs | {key: f"{name}_bounds"})
        elif coordinate.lost_bounds:
            found[name] = replace(coordinate, attrs=attrs)
    return found


def fitting(coordinates: Mapping[str, Coordinate], array: TileArray) -> dict[str, Coordinate]:
    sizes = dict(zip(array.dims, array.shape, strict=True))
    return {
        name: coordinate
        for name, coordinate in coordinates.items()
        if tuple(sizes.get(dim) for dim in coordinate.dims) == np.shape(coordinate.values)
    }


def links(coordinates: Mapping[str, Coordinate]) -> dict[str, str]:
    """The attributes by which xarray and rioxarray find an array's CRS and other coordinates."""
    others = [name for name, coordinate in coordinates.items() if coordinate.dims != (name,)]
    mappings = [
        name for name in others if not coordinates[name].dims and _MAPPING_KEYS & {*coordinates[name].attrs}
    ]
    attrs = {}
    if others:
        attrs["coordinates"] = " ".join(others)
    if mappings:
        attrs["grid_mapping"] = mappings[0]
    return attrs


def strict_json(value: Any) -> Any:
    """Plain Python values, with text for the NaN and infinities that JSON lacks."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if isinstance(value, str | int | float) else str(value)


def sync_names(folders: Iterable[Path], root: Path) -> None:
    """Flush these folders and those above them, as far as `root`."""
    with_parents = {
        path for folder in folders for path in (folder, *folder.parents) if path.is_relative_to(root)
    }
    for folder in with_parents:
        with writing(folder):
            sync(folder)
