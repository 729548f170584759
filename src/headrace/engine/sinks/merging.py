"""Merging a reduction's partials in order, in bounded memory and in time that grows as they do.

`ByKey` and `TopK` grow as they merge, so merging each partial into all earlier ones would take quadratic time.
Their partials wait until they outweigh what is merged, and are then merged together, a block of keys or queries
at a time. Whatever does not fit in memory lies on disk. Each key still meets its partials one after another,
so neither the waiting nor the budget changes a bit of the result.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from headrace.engine.sinks.base import Key
from headrace.engine.sinks.spill import Encoding, SavedPartial, SpillFile, loaded, memory_bytes
from headrace.errors import WorkloadError, users_code
from headrace.outputs import ByKey, Partial, Reduction, TopK, start
from headrace.units import KiB, MiB

_WAITING_PER_MERGED = 3
_BLOCKS_PER_HELD = 6  # Merging a block takes about this many times its size.
_LARGEST_BLOCK_BYTES = 4 * MiB
_OBJECT_BYTES = KiB  # What Python itself takes for a partial.
_COMPRESSED_FROM_BYTES = 64 * KiB


def merge(key: Key, reduction: Reduction, so_far: Partial | None, partial: Partial) -> Partial:
    """One step of merging in memory."""
    with users_code(f"Merging {key[1]!r} of {key[0]}"):
        if so_far is None:
            return start(reduction, partial)
        return tuple(np.asarray(array) for array in reduction.merge(so_far, partial))


def merges_in_blocks(reduction: Reduction) -> bool:
    """A subclass with another `merge` may need all keys or queries at once."""
    return type(reduction).merge in (ByKey.merge, TopK.merge)


def with_sorted_keys(key: Key, reduction: Reduction, partial: Partial) -> Partial:
    """A batch's partial in the form that a `Merger` takes, which for `ByKey` has its keys in order."""
    if not (isinstance(reduction, ByKey) and merges_in_blocks(reduction)):
        return partial
    what, keys = f"Merging {key[1]!r} of {key[0]}", partial[0]
    if keys.ndim != 1 or any(values.shape[:1] != keys.shape for values in partial):
        raise WorkloadError(
            f"{what} failed: its arrays have the shapes {[values.shape for values in partial]}. "
            "Return a list of keys, and arrays with one entry for each key."
        )
    with users_code(what):
        distinct, order = np.unique(keys, return_index=True)
    if len(distinct) < len(keys):
        raise WorkloadError(f"{what} failed: one batch returned a key twice. Return each distinct key once.")
    is_sorted = (np.diff(order) > 0).all()
    return partial if is_sorted else tuple(values[order] for values in partial)


class Merger:
    """Merges one reduction's partials as they are added. About `held_bytes` of them stay in memory."""

    def __init__(self, key: Key, reduction: Reduction, folder: Path, held_bytes: int) -> None:
        self._key, self._reduction, self._folder, self._held_bytes = key, reduction, folder, held_bytes
        self._what = f"Merging {key[1]!r} of {key[0]}"
        self._in_blocks = merges_in_blocks(reduction)
        self._room_bytes = held_bytes // _BLOCKS_PER_HELD
        """The most that is merged as one block."""
        self._partials: list[SavedPartial] = []
        """What is merged so far, then the partials that wait."""
        self._waiting_bytes = self._memory_bytes = 0
        self._file: SpillFile | None = None

    def add(self, partial: SavedPartial) -> None:
        if self._in_blocks and not self._partials:
            with users_code(self._what):
                self._in_blocks = _can_be_cut(self._reduction, partial)
        if not self._in_blocks:
            so_far = self._partials[0] if self._partials else None
            self._partials = [merge(self._key, self._reduction, so_far, loaded(partial))]
            return
        if self._memory_bytes + memory_bytes(partial) > self._held_bytes:
            self._file = self._file or SpillFile(self._folder)
            partial = self._file.save_all(partial)
        self._partials.append(partial)
        self._memory_bytes += memory_bytes(partial)
        self._waiting_bytes += _size_bytes(partial) + _OBJECT_BYTES
        if self._has_waited_enough():
            merged = self._merged("rows", self._held_bytes)
            self._partials, self._file = [merged], None
            self._waiting_bytes, self._memory_bytes = 0, memory_bytes(merged)

    def _has_waited_enough(self) -> bool:
        """Keys that lie on disk take no memory, so they wait for as long as they can be merged in one block."""
        merged_bytes = _size_bytes(self._partials[0]) + _OBJECT_BYTES
        is_on_disk = self._memory_bytes + len(self._partials) * _OBJECT_BYTES < merged_bytes
        if isinstance(self._reduction, ByKey) and is_on_disk and self._waiting_bytes < self._room_bytes // 2:
            return False
        return self._waiting_bytes > _WAITING_PER_MERGED * merged_bytes

    def for_marker(self) -> SavedPartial:
        """All partials, merged. Sorted scores and row numbers compress well, and every part has k of them."""
        if not self._in_blocks:
            return self._partials[0]
        if isinstance(self._reduction, TopK):
            return self._merged("compressed", _COMPRESSED_FROM_BYTES)
        return self._merged("rows", self._held_bytes) if len(self._partials) > 1 else self._partials[0]

    def for_finish(self) -> SavedPartial:
        """All partials, merged. Those of `ByKey` are quick to read along either axis."""
        if not self._in_blocks:
            return self._partials[0]
        return self._merged("columns" if isinstance(self._reduction, ByKey) else "rows", self._held_bytes)

    def _merged(self, encoding: Encoding, most_memory_bytes: int) -> SavedPartial:
        """The result is in memory, or on disk in this encoding if it takes more than `most_memory_bytes`."""
        block_bytes = min(self._room_bytes, _LARGEST_BLOCK_BYTES)
        with users_code(self._what):
            if isinstance(self._reduction, ByKey):
                if sum(map(_size_bytes, self._partials)) <= self._room_bytes:
                    return self._reduction.merge_all(self._partials)
                blocks = _blocks_of_keys(self._reduction, self._partials, block_bytes)
            else:
                assert isinstance(self._reduction, TopK)
                blocks = _blocks_of_queries(self._reduction, self._partials, block_bytes)
            held, size_bytes = [], 0
            for block in blocks:
                held.append(block)
                size_bytes += _size_bytes(block)
                if size_bytes > most_memory_bytes:
                    return _saved(SpillFile(self._folder), held, blocks, encoding)
            return tuple(np.concatenate(arrays) for arrays in zip(*held, strict=True))


def _can_be_cut(reduction: Reduction, partial: SavedPartial) -> bool:
    if any(array.dtype.hasobject or not array.shape for array in partial):
        return False
    return not isinstance(reduction, ByKey) or reduction.merges_in_place(partial)


def _size_bytes(partial: SavedPartial) -> int:
    return sum(array.nbytes for array in partial)


def _rows(partial: SavedPartial, first: int, end: int) -> Partial:
    return tuple(array[first:end] for array in partial)


def _saved(file: SpillFile, held: list[Partial], rest: Iterator[Partial], encoding: Encoding) -> SavedPartial:
    """All blocks in one file. `held` is emptied on the way."""
    saved = file.save_all(held.pop(0), encoding)

    def append(block: Partial) -> None:
        for array, values in zip(saved, block, strict=True):
            file.append(array, values)

    while held:
        append(held.pop(0))
    for block in rest:
        append(block)
    return saved


def _blocks_of_queries(top: TopK, partials: Sequence[SavedPartial], block_bytes: int) -> Iterator[Partial]:
    counts = {len(array) for partial in partials for array in partial}
    if len(counts) > 1:
        raise ValueError(f"every batch must return a row for each query, but they have {sorted(counts)} rows")
    queries, size_bytes = counts.pop(), sum(map(_size_bytes, partials))
    step = max(queries * block_bytes // max(size_bytes, 1), 1)
    for first in range(0, max(queries, 1), step):
        yield top.merge_all([_rows(partial, first, first + step) for partial in partials])


def _blocks_of_keys(by_key: ByKey, partials: Sequence[SavedPartial], block_bytes: int) -> Iterator[Partial]:
    size_bytes = sum(map(_size_bytes, partials))
    # An empty partial of the common types gives them to every block, whichever partials reach into it.
    empty = by_key.merge_all([_rows(partial, 0, 0) for partial in partials])
    entries = sum(len(partial[0]) for partial in partials)
    edges = _block_edges(partials, max(entries * block_bytes // size_bytes, 1))
    pieces: dict[int, list[tuple[SavedPartial, int, int]]] = defaultdict(list)
    for partial in partials:
        bounds = np.concatenate([[0], np.searchsorted(partial[0][:], edges), [len(partial[0])]])
        for block in np.flatnonzero(np.diff(bounds)).tolist():
            pieces[block].append((partial, int(bounds[block]), int(bounds[block + 1])))
    for block in sorted(pieces):
        yield by_key.merge_all([empty, *(_rows(*piece) for piece in pieces.pop(block))])


def _block_edges(partials: Sequence[SavedPartial], block_entries: int) -> np.ndarray:
    """Keys between which the partials together have about `block_entries` entries, and at most twice that."""
    stride = max(block_entries // len(partials), 1)
    samples = np.sort(np.concatenate([partial[0][:][::stride].copy() for partial in partials]))
    step = block_entries // stride
    return np.unique(samples[step::step])
