"""`Tiles` outputs: the arrays of a Zarr store, into which each batch writes its own chunks."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import zarr

from headrace.engine.sinks.base import Comparer, Comparison, Destination, Lengths, Parts, Sides, Sink
from headrace.errors import WorkloadError
from headrace.outputs import Partial, Tiles
from headrace.source import Coordinate
from headrace.storage.writing import tiles
from headrace.storage.writing.creation import consolidate
from headrace.storage.writing.durable import remove, sync, sync_tree, writing
from headrace.storage.writing.object_writer import ObjectWriter
from headrace.storage.writing.tiles import TileArray
from headrace.units import MiB
from headrace.workload import Array

_USUAL_CHUNK_BYTES = 8 * MiB
"""A chunk grows to this size along the dimensions that the input lacks."""


class TilesSink(Sink[Tiles]):
    kind = Tiles
    suffix = ".zarr"

    def faults(self) -> Iterator[str]:
        split = self.plan.split
        for name, output in self.outputs.items():
            if "/" in str(name) or str(name).strip(".") in ("", "zarr.json"):
                yield f"an output cannot be named {name!r}; choose another name"
            if np.dtype(output.dtype).kind not in "biufc":
                yield f"the tiles of {name!r} hold {np.dtype(output.dtype)}; return numbers"
            if set(output.dims) != {*split, *output.sizes}:
                yield f"the dimensions of {name!r} must be the split ones, {split}, and those in its sizes"

    def identity(self, name: str) -> list[Any]:
        output = self.outputs[name]
        return ["tiles", np.dtype(output.dtype).name, output.dims, output.sizes, output.fill]

    def arrays(self, extent: Lengths, input_chunks: Lengths) -> dict[str, TileArray]:
        arrays = {}
        for name, output in self.outputs.items():
            shape, dtype = self._shape(name, extent), np.dtype(output.dtype)
            lengths = {**input_chunks, **output.chunks}
            sides = list(zip(output.dims, shape, strict=True))
            given_values = math.prod(min(lengths[dim], size) for dim, size in sides if dim in lengths)
            free_length = max(_USUAL_CHUNK_BYTES // dtype.itemsize // given_values, 1)
            chunks = tuple(int(min(lengths.get(dim, free_length), size)) for dim, size in sides)
            arrays[name] = TileArray(output.dims, shape, dtype.name, chunks, None, output.codec)
        return arrays

    def batch_bytes(self, lengths: Lengths) -> int:
        return sum(
            math.prod(self._shape(name, lengths)) * np.dtype(output.dtype).itemsize
            for name, output in self.outputs.items()
        )

    def create(self, destination: Destination, note: Mapping[str, Any]) -> None:
        draft = destination.temporaries / "store"
        remove(draft)
        group = zarr.create_group(draft, attributes={"headrace": dict(note)})
        offered = {
            name: each for name, each in self.plan.coordinates.items() if name not in self.plan.outputs
        }
        used: dict[str, Coordinate] = {}
        for name, output in self.outputs.items():
            array = destination.arrays[name]
            coordinates = tiles.fitting(offered, array)
            tiles.create_array(group, name, array, output.fill, {**output.attrs, **tiles.links(coordinates)})
            used |= coordinates
        tiles.write_coordinates(group, used)
        consolidate(draft)
        sync_tree(draft)
        destination.store.parent.mkdir(exist_ok=True)
        _move_missing(draft, destination.store)

    def checked(
        self, name: str, value: Any, lengths: Lengths, xp: ModuleType, what: str
    ) -> tuple[Array, ...]:
        array, expected = xp.asarray(value, np.dtype(self.outputs[name].dtype)), self._shape(name, lengths)
        if array.shape != expected:
            raise WorkloadError(
                f"{what} with shape {array.shape}, but the batch needs {expected}; leave out any halo."
            )
        return (array,)

    def writer(self, name: str, destination: Destination) -> ObjectWriter:
        array, fill = destination.arrays[name], self.outputs[name].fill
        return ObjectWriter(destination.store / name, array, fill, destination.temporaries)

    def array_count(self, name: str) -> int:
        return 0

    def publish(self, parts: Parts, destination: Destination, result: Path, note: Mapping[str, Any]) -> None:
        if destination.store.exists():  # Otherwise an earlier attempt has published it.
            with writing(result):
                destination.store.rename(result)
                sync(result.parent)

    def comparer(self, result: Path, destination: Destination) -> Comparer:
        arrays = {name: zarr.open_array(result / name, mode="r") for name in self.outputs}

        def compare(sides: Sides, outputs: Mapping[str, Partial]) -> Iterator[Comparison]:
            for name, output in self.outputs.items():
                cuts = tuple(sides.get(dim, slice(0, None)) for dim in output.dims)
                stored = np.asarray(arrays[name][cuts])
                yield Comparison(name, stored, outputs[name][0], [cut.start for cut in cuts])

        return compare

    def _shape(self, name: str, lengths: Lengths) -> tuple[int, ...]:
        sizes = {**self.outputs[name].sizes, **lengths}
        return tuple(int(sizes[dim]) for dim in self.outputs[name].dims)


def _move_missing(source: Path, target: Path) -> None:
    """Move a new store into place, or only those of its files that an unfinished store has lost."""
    if not target.exists():
        source.rename(target)
        sync(target.parent)
    elif source.is_dir():
        for entry in source.iterdir():
            _move_missing(entry, target / entry.name)
