"""A view of a variable that holds only some of its chunks, chosen freely along several dimensions at once.

`Input.select` takes every combination of the rows and columns that it lists. Points on a diagonal would thus read
the whole map. The view lists its chunks along a new first dimension, so the engine reads only those.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.source import Variable, Window
from headrace.storage.objects.locations import child, open_objects
from headrace.storage.opening import open_reader
from headrace.storage.reader import Bytes, ChunkReader, Decoded, Fetched, Findings, Opener, Reading, Table
from headrace.storage.zarr.metadata import read_node
from headrace.workload import Array


def picked_chunks(variable: Variable, dims: tuple[str, ...], places: Table, new_dim: str) -> Variable:
    """The view is one chunk long on `dims`. Position i of `new_dim` is the chunk at `places[i]` along them.

    The places are those of `variable.whole`. Beyond its edge, a chunk may hold anything.
    """
    axes = tuple(map(variable.dims.index, dims))
    opener = PickedChunks(variable.whole, axes, places)

    def viewed(along_axes: Sequence[Any], of_length: Callable[[int], Any]) -> tuple[Any, ...]:
        own = [of_length(variable.chunks[n]) if n in axes else each for n, each in enumerate(along_axes)]
        return of_length(len(places)), *own

    window = variable.window
    return replace(
        variable,
        name=f"{variable.name} (chosen chunks)",
        location=child(variable.location, f"chunks {opener.places_digest}"),
        shape=viewed(variable.shape, int),
        window=window and Window(viewed(window.stored_shape, int), viewed(window.positions, range)),
        chunks=(1, *variable.chunks),
        dims=(new_dim, *variable.dims),
        opener=opener,
    )


@dataclass(frozen=True, eq=False)
class PickedChunks(Opener):
    variable: Variable
    axes: tuple[int, ...]
    places: Table

    @property
    def places_digest(self) -> str:
        return hashlib.sha256(self.places.tobytes()).hexdigest()[:16]

    def open(self, reading: Reading) -> ChunkReader:
        return _Reader(self, open_reader(self.variable, replace(reading, needed=None)))

    def identity(self) -> Any:
        if self.variable.opener is not None:
            return [self.axes, self.places_digest, self.variable.opener.identity()]
        node = read_node(open_objects(self.variable.location))
        document = {key: value for key, value in node.document.items() if key != "shape"} if node else None
        return [self.axes, self.places_digest, str(self.variable.location), document]

    def warnings(self, findings: Findings) -> list[str]:
        return [] if self.variable.opener is None else list(self.variable.opener.warnings(findings))


class _Reader(ChunkReader):
    """Hands every call on to the variable's own reader, with the chunks' true places."""

    def __init__(self, picked: PickedChunks, reader: ChunkReader) -> None:
        self._picked, self._reader = picked, reader
        form = reader.format
        order = (0, *(axis + 1 for axis in form.order))
        self.format = replace(form, order=order, shards=form.shards and (1, *form.shards))

    def _true(self, chunks: Table) -> Table:
        table = chunks[:, 1:].copy()
        table[:, self._picked.axes] = self._picked.places[chunks[:, 0]]
        return table

    def read_decoded(self, chunks: Table, out: Bytes, *, is_slab: bool = False) -> Fetched:
        return self._reader.read_decoded(self._true(chunks), out, is_slab=is_slab)

    def read_encoded(self, chunks: Table, slab: Bytes) -> Fetched:
        return self._reader.read_encoded(self._true(chunks), slab)

    def is_compiled(self) -> bool:
        return self._reader.is_compiled()

    def assemble(self, blocks: Array, decoded: Decoded) -> None:
        self._reader.assemble(blocks, replace(decoded, chunks=self._true(decoded.chunks)))

    def finish(self, decoded: Decoded) -> Findings:
        return self._reader.finish(replace(decoded, chunks=self._true(decoded.chunks)))

    def stamps(self, chunks: Table) -> NDArray[np.uint64]:
        return self._reader.stamps(self._true(chunks))

    def absent(self, chunks: Table) -> NDArray[np.bool_]:
        return self._reader.absent(self._true(chunks))

    def key(self, chunk: Table) -> str:
        return self._reader.key(self._true(np.asarray(chunk)[None])[0])

    def files(self, chunks: Table) -> list[str]:
        return self._reader.files(self._true(chunks))

    def cancel(self) -> None:
        self._reader.cancel()

    def close(self) -> None:
        self._reader.close()
