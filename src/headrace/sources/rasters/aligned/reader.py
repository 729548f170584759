"""Reading an aligned variable: the chunks of its scenes, by their own readers, and then resampling them."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import pieces
from headrace.sources.rasters.aligned.mosaics import Mosaics, Recipe
from headrace.sources.rasters.aligned.resampling import kernel_tables, resample_on_gpu, resample_on_host
from headrace.sources.rasters.assembling import assemble_on_gpu, rule_tables
from headrace.sources.rasters.stack_reader import Layout, StackReader
from headrace.sources.rasters.steps import NONE
from headrace.sources.rasters.variables import RasterOpener
from headrace.storage.native import parts as p
from headrace.storage.reader import ByRow, Bytes, Decoded, Fetched, Reading, Table
from headrace.workload import Array

_MOST_IDLE_SCENES = 4
"""Each holds buffers, and perhaps an open file."""


@dataclass(frozen=True, eq=False)
class AlignedOpener(RasterOpener):
    """The `steps` of its layout have a row for each tile, in the order of the variable's steps."""

    mosaics: Mosaics
    tile_steps: Table
    """The step of each tile."""
    hashes: Table
    """For each step, of its files and of where they lie."""
    format_fields: dict[str, Any]

    def open(self, reading: Reading) -> "AlignedReader":
        return AlignedReader(self, reading)

    def identity(self) -> Any:
        places = [
            [
                [mosaic.grid.transform, mosaic.grid.crs, mosaic.method, mosaic.tiles.tolist()]
                for mosaic in step
            ]
            for step in self.mosaics.by_step
        ]
        return [self.layout.steps.identity(), self._target(), places]

    def by_row(self) -> ByRow | None:
        layout = self.layout
        common = [
            layout.shape[1:],
            layout.chunks,
            str(layout.encoding.gap),
            str(layout.counted),
            self._target(),
        ]
        if layout.is_stacked:
            return ByRow(common, self.hashes)
        return ByRow([common, self.hashes.tolist()], np.arange(layout.shape[1]))

    def _target(self) -> Any:
        target = self.mosaics.target
        return [list(target.y), list(target.x), target.crs]


class AlignedReader(StackReader):
    """On the device's route, a chunk's room holds, for each scene in turn, its blocks and then its chunks."""

    def __init__(self, opener: AlignedOpener, reading: Reading) -> None:
        layout: Layout = opener.layout
        super().__init__(layout, tuple(range(len(layout.shape))), **opener.format_fields)
        self._opener, self._mosaics, self._reading = opener, opener.mosaics, reading
        self._gap = layout.encoding.dtype.type(layout.encoding.gap)
        self._idle: list[tuple[int, StackReader]] = []
        self._busy: set[StackReader] = set()
        self._lock, self._is_cancelled = threading.Lock(), False

    def read_decoded(self, chunks: Table, out: Bytes, *, is_slab: bool = False) -> Fetched:
        fetched, dtype = Fetched(self.stamps(chunks), 0, 0, 0.0), self.format.dtype
        held: dict[Any, Any] = {}  # Neighbours share some of their scenes' chunks.
        for row, recipe in enumerate(self._recipes(chunks)):
            wanted = {(scene, chunk) for scene, numbers in recipe.chunks.items() for chunk in numbers}
            held = {key: values for key, values in held.items() if key in wanted}
            for scene, numbers in recipe.chunks.items():
                new = [chunk for chunk in numbers if (scene, chunk) not in held]
                if not new:
                    continue
                data = np.empty((len(new), self._mosaics.scenes[scene].format.chunk_bytes), np.uint8)
                with self._scene_reader(scene) as reader:
                    _add(fetched, reader.read_decoded(np.array(new, np.int64), data.reshape(-1)))
                held |= {(scene, chunk): values for chunk, values in zip(new, data.view(dtype), strict=True)}
            began = time.perf_counter()
            scenes = {scene: [held[scene, chunk] for chunk in each] for scene, each in recipe.chunks.items()}
            resample_on_host(recipe, scenes, self._planes(out, row, 1), self._gap)
            fetched.decode_seconds += time.perf_counter() - began
        return fetched

    def read_encoded(self, chunks: Table, slab: Bytes) -> Fetched:
        fetched = Fetched(self.stamps(chunks), 0, 0, 0.0)
        tables = [np.empty((0, pieces.PIECE_COLUMNS), np.int64)]
        for row, recipe in enumerate(self._recipes(chunks)):
            for scene, table, blocks_start, _ in self._rooms(row, recipe):
                with self._scene_reader(scene) as reader:
                    read = reader.read_encoded(table, slab[fetched.used_bytes :])
                assert read.pieces is not None
                read.pieces[:, pieces.SOURCE] += fetched.used_bytes
                read.pieces[:, pieces.TARGET] += blocks_start
                tables.append(read.pieces)
                _add(fetched, read)
        fetched.pieces = np.concatenate(tables)
        return fetched

    def is_compiled(self) -> bool:
        from headrace.storage.native import blocks

        return blocks.is_compiled()

    def assemble(self, blocks: Array, decoded: Decoded) -> None:
        recipes = list(self._recipes(decoded.chunks))
        if decoded.xp is not np:
            self._assemble_on_gpu(recipes, blocks, decoded.data)
            return
        for row, recipe in enumerate(recipes):
            scenes = {}
            for scene, table, blocks_start, start in self._rooms(row, recipe):
                data = blocks[start : start + len(table) * self._mosaics.scenes[scene].format.chunk_bytes]
                with self._scene_reader(scene) as reader:
                    reader.assemble(blocks[blocks_start:start], Decoded(table, data, np, decoded.scratch))
                scenes[scene] = data.view(self.format.dtype).reshape(len(table), -1)
            resample_on_host(recipe, scenes, self._planes(decoded.data, row, 1), self._gap)

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for reader in self._busy:
                reader.cancel()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    def _assemble_on_gpu(self, recipes: list[Recipe], blocks: Array, data: Array) -> None:
        """The blocks of all scenes become chunks in one launch, unless chunks have several steps and differ."""
        layout, width = self._layout, self.format.dtype.itemsize
        starts, by_plane = {}, defaultdict(list)
        for row, recipe in enumerate(recipes):
            for scene, table, blocks_start, start in self._rooms(row, recipe):
                block_map = self._mosaics.scenes[scene].opener.block_map
                assert block_map is not None
                parts, values = block_map.parts(table), int(np.prod(block_map.chunks))
                parts[:, p.ROOM] += blocks_start
                parts[:, p.TARGET] += start // width
                by_plane[values // block_map.chunks[0] if block_map.chunks[0] > 1 else 0].append(parts)
                starts[row, scene] = start // width, values
        rules = rule_tables(layout.encoding, layout.steps.rules)
        for plane_values, tables in by_plane.items():
            assemble_on_gpu(np.concatenate(tables), blocks, blocks, plane_values, rules)

        def start_of(row: int, scene: int, chunk: int) -> int:
            return starts[row, scene][0] + chunk * starts[row, scene][1]

        out = self._planes(data, 0, len(recipes))
        resample_on_gpu(kernel_tables(recipes, len(out) // len(recipes), start_of), blocks, out, self._gap)

    def _recipes(self, chunks: Table) -> Iterator[Recipe]:
        return map(self._mosaics.recipe, self._with_steps(chunks).tolist())

    def _rooms(self, row: int, recipe: Recipe) -> Iterator[tuple[int, Table, int, int]]:
        """Each scene, its chunks, and the bytes at which their blocks and their values begin."""
        start = row * self.format.block_bytes
        for scene, table in recipe.tables():
            form = self._mosaics.scenes[scene].format
            yield scene, table, start, start + len(table) * form.block_bytes
            start += len(table) * (form.block_bytes + padded(form.chunk_bytes))
        if start > (row + 1) * self.format.block_bytes:  # A device would write beyond its buffer.
            raise AssertionError(f"the scenes of a chunk of {self._layout.name!r} do not fit in its room")

    def _planes(self, data: Array, row: int, count: int) -> Array:
        size = self.format.chunk_bytes
        return (
            data[row * size : (row + count) * size]
            .view(self.format.dtype)
            .reshape(-1, *self._layout.chunks[-2:])
        )

    @contextmanager
    def _scene_reader(self, scene: int) -> Iterator[StackReader]:
        with self._lock:
            place = next((i for i, (number, _) in enumerate(self._idle) if number == scene), None)
            opener = self._mosaics.scenes[scene].opener
            reader = opener.open(self._reading) if place is None else self._idle.pop(place)[1]
            self._busy.add(reader)
            if self._is_cancelled:
                reader.cancel()
        try:
            yield reader
        finally:
            with self._lock:
                self._busy.remove(reader)
                self._idle.append((scene, reader))
                oldest = self._idle.pop(0) if len(self._idle) > _MOST_IDLE_SCENES else None
            if oldest:
                oldest[1].close()

    @functools.cached_property
    def _steps_by_chunk(self) -> Table:
        """The tiles of each chunk along the steps."""
        layout, chunk_of = self._layout, self._opener.tile_steps // self._layout.chunks[0]
        within = np.arange(len(chunk_of)) - np.searchsorted(chunk_of, chunk_of)
        table = np.full((-(-layout.shape[0] // layout.chunks[0]), within.max() + 1, 3), NONE, np.int64)
        table[chunk_of, within] = layout.steps.table
        return table


def padded(size_bytes: int) -> int:
    return -(-size_bytes // 16) * 16


def _add(total: Fetched, read: Fetched) -> None:
    total.stored_bytes += read.stored_bytes
    total.decode_seconds += read.decode_seconds
    total.used_bytes += padded(read.used_bytes)
    total.host_decoded += read.host_decoded
