"""Reading a small orthogonal selection of an array of any type, with the checks of every other read."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from headrace.errors import BudgetError, InputError
from headrace.source import Variable
from headrace.units import MiB, format_bytes

CHUNKS_PER_FETCH = 4096
ALWAYS_FITS_BYTES = 64 * MiB

Indices = NDArray[np.int64]
DeliverValues = Callable[[int, NDArray[Any]], None]
"""Takes a chunk's row and its values, in the chunk shape. Several threads may call it at once."""
ReadChunks = Callable[[Sequence[Sequence[int]], DeliverValues], None]
"""Delivers each of these chunks, unless it is absent."""


def read_selection(variable: Variable, index: Any, read_chunks: ReadChunks, fill: Any) -> NDArray[Any]:
    where, chunks, item_bytes = variable.location, variable.chunks, variable.dtype.itemsize
    selectors = _one_per_axis(index, len(variable.shape))
    picks = [_pick(selector, size, where) for selector, size in zip(selectors, variable.shape, strict=True)]
    shape = [len(pick) for pick in picks]
    _check_fits(f"a chunk of {where}, whose chunk shape is {chunks},", math.prod(chunks) * item_bytes)
    _check_fits(f"a selection of {shape} from {where}", math.prod(shape) * item_bytes)
    values = np.full(shape, fill, variable.dtype)
    if values.size:
        axes = [_by_chunk(pick, chunks[i], len(picks) - i - 1) for i, pick in enumerate(picks)]
        is_box = all(isinstance(pick, range) and pick.step == 1 for pick in picks)
        _copy_chunks(read_chunks, axes, values, is_box)
    kept = [isinstance(selector, slice) or np.ndim(selector) > 0 for selector in selectors]
    return values.reshape(list(itertools.compress(shape, kept)))


def stored_index(variable: Variable, index: Any) -> Any:
    """The index into `variable.whole` that selects the same values."""
    if variable.window is None:
        return index
    stored = []
    for axis, selector in enumerate(_one_per_axis(index, len(variable.shape))):
        along = variable.window.stored(axis, _pick(selector, variable.shape[axis], variable.location))
        if isinstance(along, range):
            along = (
                slice(along.start, along.stop, along.step) if along.step > 0 else np.array(along, np.int64)
            )
        stored.append(along if isinstance(selector, slice) or np.ndim(selector) else int(along[0]))
    return tuple(stored)


def _copy_chunks(
    read_chunks: ReadChunks,
    axes: list[dict[int, tuple[Indices, Indices]]],
    values: NDArray[Any],
    is_box: bool,
) -> None:
    def copy(row: int, chunk: NDArray[Any]) -> None:
        pairs = [axis[at] for axis, at in zip(axes, chunks[row], strict=True)]
        into, taken = zip(*pairs, strict=True) if pairs else ((), ())
        if is_box:  # Slices are copied many times as fast as lists of indices.
            into, taken = (tuple(slice(at.flat[0], at.flat[-1] + 1) for at in side) for side in (into, taken))
        values[into] = chunk[taken]

    positions = itertools.product(*axes)
    while chunks := list(itertools.islice(positions, CHUNKS_PER_FETCH)):
        read_chunks(chunks, copy)


def _one_per_axis(index: Any, rank: int) -> list[Any]:
    given = list(index) if isinstance(index, tuple) else [index]
    at = next((i for i, selector in enumerate(given) if selector is ...), len(given))
    before, after = given[:at], given[at + 1 :]
    if len(before) + len(after) > rank:
        raise IndexError(f"{index!r} has more indices than the array's {rank} dimensions")
    return [*before, *[slice(None)] * (rank - len(before) - len(after)), *after]


def _pick(selector: Any, size: int, location: str) -> range | Indices:
    if isinstance(selector, slice):
        return range(size)[selector]
    given = np.atleast_1d(selector)
    indices = np.flatnonzero(given) if given.dtype == bool else given.astype(np.int64)
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise InputError(f"Index {outside[0]} lies outside an axis of {location}, which has length {size}.")
    return np.where(indices < 0, indices + size, indices)


def _by_chunk(
    pick: range | Indices, chunk_length: int, later_axes: int
) -> dict[int, tuple[Indices, Indices]]:
    """For each chunk that one axis touches: where its items go in the result, and where they lie in it.

    Both are shaped to broadcast against the later axes' indices.
    """
    indices = np.arange(pick.start, pick.stop, pick.step) if isinstance(pick, range) else pick
    places = np.argsort(indices, kind="stable")
    chunks, within = np.divmod(indices[places], chunk_length)
    bounds = [0, *(np.flatnonzero(np.diff(chunks)) + 1).tolist(), len(chunks)]
    places, within = (each.reshape(-1, *[1] * later_axes) for each in (places, within))
    return {int(chunks[a]): (places[a:b], within[a:b]) for a, b in itertools.pairwise(bounds)}


def _check_fits(what: str, size: int) -> None:
    if size <= ALWAYS_FITS_BYTES:
        return
    free = psutil.virtual_memory().available
    if size > free // 2:
        raise BudgetError(
            f"Reading {what} takes {format_bytes(size)}, and {format_bytes(free)} of memory is free. "
            "Store it in smaller chunks, or select less."
        )
