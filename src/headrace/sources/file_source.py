"""The field's own files, as workloads see them while they plan."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.source import Variable
from headrace.sources.arrays import Contents, FileArray, HeldValues
from headrace.storage.group import Group, OpenOther, Origin
from headrace.storage.reader import ChunkReader, Decoded, Findings, Reading
from headrace.storage.selection import DeliverValues, read_selection, stored_index
from headrace.storage.writing.tiles import strict_json
from headrace.storage.zarr.metadata import Node
from headrace.units import MiB

_GROUP_BYTES = 8 * MiB


class FileSource(Group):
    """It has the arrays, attributes and warnings of the store that importing the files would make."""

    def __init__(self, origin: Origin, contents: Contents, cache: Path | None, open_other: OpenOther) -> None:
        super().__init__(
            origin, Node("zarr.json", {"node_type": "group"}, strict_json(contents.attrs)), open_other
        )
        self.contents, self._cache = contents, cache
        self._nodes = {"": self._root} | {name: _node(array) for name, array in contents.arrays.items()}
        for warning in contents.warnings:
            self.warn(warning)

    def names(self) -> list[str]:
        return sorted(self.contents.arrays)

    def _node(self, path: str) -> Node | None:
        return self._nodes.get(path)

    def _bare_variable(self, name: str, node: Node) -> Variable:
        array, location = self.contents.arrays[name], self._array_location(name)
        return Variable(
            name, location, array.shape, array.chunks, array.dtype, node.dims, opener=array.opener
        )

    def _read(self, variable: Variable, node: Node, index: Any) -> NDArray[Any]:
        bare = self._bare_variable(variable.name, node)
        opener = bare.opener
        if isinstance(opener, HeldValues):
            if index is ... or isinstance(index, slice):
                return np.array(opener.values[index], bare.dtype, order="C")
            whole = replace(bare, chunks=tuple(max(size, 1) for size in bare.shape))
            return read_selection(whole, index, lambda _, deliver: deliver(0, opener.values), 0)
        by_rows = opener.in_single_rows() if _picks_one_row(index) else None
        if by_rows:  # Such as a reference frame, for which a whole chunk would be decoded.
            opener, bare = by_rows, replace(bare, chunks=(1, *bare.chunks[1:]))
        with closing(opener.open(Reading(self._cache))) as reader:
            return ValueReader(bare, reader).read(index)


class ValueReader:
    """Reads any selection of a variable on the host, with its chunks finished. Threads may share it."""

    def __init__(self, variable: Variable, reader: ChunkReader) -> None:
        self._variable, self._reader = variable, reader
        self._findings: Counter[str] = Counter()
        self._lock = threading.Lock()

    @property
    def findings(self) -> Findings:
        """What the reader has counted in the chunks that were read so far."""
        return self._findings

    def read(self, index: Any) -> NDArray[Any]:
        return read_selection(self._variable.whole, stored_index(self._variable, index), self._read_chunks, 0)

    def _read_chunks(self, chunks: Sequence[Sequence[int]], deliver: DeliverValues) -> None:
        form = self._reader.format
        table = np.array(chunks, np.int64).reshape(len(chunks), len(form.order))
        stored_shape = [self._variable.chunks[axis] for axis in form.order]
        step = max(_GROUP_BYTES // form.chunk_bytes, 1)
        for first in range(0, len(table), step):
            group = table[first : first + step]
            data = np.empty(len(group) * form.chunk_bytes, np.uint8)
            self._reader.read_decoded(group, data)
            if form.finishes:
                findings = self._reader.finish(Decoded(group, data, np, _new_scratch))
                with self._lock:
                    self._findings.update(findings)
            for row, values in enumerate(data.view(form.dtype).reshape(len(group), *stored_shape), first):
                deliver(row, values.transpose(np.argsort(form.order)))


def _picks_one_row(index: Any) -> bool:
    match index:
        case slice(start=int(start), stop=int(stop)):
            return stop == start + 1
    return isinstance(index, int)


def _new_scratch(name: str, size_bytes: int) -> NDArray[np.uint8]:
    return np.empty(size_bytes, np.uint8)


def _node(array: FileArray) -> Node:
    document = {"node_type": "array", "shape": list(array.shape), "dimension_names": list(array.dims)}
    return Node("zarr.json", document, strict_json(array.attrs))
