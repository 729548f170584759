"""Array results: a Zarr v3 store whose objects are written whole, by many threads, and made durable."""

import itertools
import math
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
import zstandard
from numcodecs import blosc
from numpy.typing import NDArray

from headrace.codecs.interface import Buffer
from headrace.source import Coordinate
from headrace.storage.writing.creation import BLOSC_LEVEL, ZSTD_LEVEL, compressors
from headrace.storage.writing.durable import flush, sync, writing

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
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if value is None or isinstance(value, str | int | float) else str(value)


class ObjectWriter:
    """Writes the objects of one array. Each is replaced whole, so a part may be attempted twice at once."""

    def __init__(self, folder: Path, array: TileArray, fill: float | None, temporaries: Path) -> None:
        self.folder, self.array, self._temporaries = folder, array, temporaries
        self._fill = default_fill(array.dtype, fill)
        self._per_thread = threading.local()

    def write(self, place: tuple[int, ...], values: NDArray[Any]) -> tuple[Path, int]:
        """Returns the file and its size. Its name is durable only after `sync_names`."""
        path = object_path(self.folder, place)
        content = self._shard(values) if self.array.shards else self._chunk(values)
        temporary = self._temporaries / uuid.uuid4().hex
        with writing(path):
            with temporary.open("wb") as file:
                file.writelines(content)
                size_bytes = file.tell()
                file.flush()
                flush(file.fileno())
            try:
                temporary.replace(path)
            except FileNotFoundError:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary.replace(path)
        return path, size_bytes

    def _chunk(self, values: NDArray[Any]) -> list[Buffer]:
        """Its bytes in pieces. Joining them would hold the GIL, and keep every other writer waiting."""
        if values.shape != self.array.chunks:
            whole = np.full(self.array.chunks, self._fill, values.dtype)
            whole[tuple(map(slice, values.shape))] = values
            values = whole
        flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if self.array.codec == "none":
            return [flat.data]
        if self.array.codec == "lz4":
            return _checksummed(
                blosc.compress(flat, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, typesize=values.itemsize)
            )
        if not hasattr(self._per_thread, "zstd"):
            self._per_thread.zstd = zstandard.ZstdCompressor(ZSTD_LEVEL)
        return _checksummed(self._per_thread.zstd.compress(flat))

    def _shard(self, values: NDArray[Any]) -> Iterator[Buffer]:
        counts = [
            size // chunk for size, chunk in zip(self.array.object_shape, self.array.chunks, strict=True)
        ]
        index, offset = np.full((*counts, 2), 2**64 - 1, "<u8"), 0
        inside = [
            math.ceil(size / chunk) for size, chunk in zip(values.shape, self.array.chunks, strict=True)
        ]
        for place in np.ndindex(*inside):
            cuts = (
                slice(i * chunk, (i + 1) * chunk) for i, chunk in zip(place, self.array.chunks, strict=True)
            )
            content = self._chunk(values[tuple(cuts)])
            size_bytes = sum(map(len, content))
            index[place] = offset, size_bytes
            offset += size_bytes
            yield from content
        yield from _checksummed(index.tobytes())


def _checksummed(content: bytes) -> list[Buffer]:
    checksum: int = google_crc32c.value(content)
    return [content, checksum.to_bytes(4, "little")]


def sync_names(folders: Iterable[Path], root: Path) -> None:
    """Flush these folders and those above them, as far as `root`."""
    with_parents = {
        path for folder in folders for path in (folder, *folder.parents) if path.is_relative_to(root)
    }
    for folder in with_parents:
        with writing(folder):
            sync(folder)
