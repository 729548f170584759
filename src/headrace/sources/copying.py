"""Copying an array of files into a store, on every core."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import zarr

from headrace.source import Variable
from headrace.sources.file_source import ValueReader
from headrace.storage.opening import open_reader
from headrace.storage.reader import Findings
from headrace.system import allowed_cores
from headrace.units import GiB, MiB

_BLOCK_BYTES = 8 * MiB
_LARGEST_BLOCK_BYTES = 256 * MiB
_IN_FLIGHT_BYTES = GiB

Region = tuple[slice, ...]


def copy_array(variable: Variable, target: zarr.Array[Any], report: Callable[[int], None]) -> Findings:
    """Write a variable's values to an array of its shape. `report` is told how many values are written so far.

    Returns what the variable's reader counted. A chunk that lies across two blocks is read, and counted, twice.
    """
    block = _block_shape(variable, target.shards or target.chunks)
    block_bytes = math.prod(block) * variable.dtype.itemsize
    threads = max(1, min(len(allowed_cores()), _IN_FLIGHT_BYTES // (2 * block_bytes)))
    written = 0
    with closing(open_reader(variable.whole)) as reader, ThreadPoolExecutor(threads, "headrace copy") as pool:
        values = ValueReader(variable, reader)

        def copy(region: Region) -> int:
            target[region] = block_values = values.read(region)
            return block_values.size

        regions = _regions(variable.shape, block)
        running: deque[Future[int]] = deque(
            pool.submit(copy, region) for region in itertools.islice(regions, threads)
        )
        try:
            while running:
                written += running.popleft().result()
                running.extend(pool.submit(copy, region) for region in itertools.islice(regions, 1))
                report(written)
        except BaseException:
            reader.cancel()
            raise
    return values.findings


def _block_shape(variable: Variable, unit: tuple[int, ...]) -> list[int]:
    """Whole objects of the target, so that no two threads write one. They cover one of the source's chunks,
    unless that chunk is so long where the objects are short that they would not fit in memory."""
    block = [
        length * math.ceil(min(chunk, size) / length) or length
        for length, chunk, size in zip(unit, variable.chunks, variable.shape, strict=True)
    ]
    while math.prod(block) * variable.dtype.itemsize > _LARGEST_BLOCK_BYTES and tuple(block) != unit:
        axis = max(range(len(block)), key=lambda axis: block[axis] // unit[axis])
        block[axis] = math.ceil(block[axis] // unit[axis] / 2) * unit[axis]
    for axis in reversed(range(len(block))):
        room = _BLOCK_BYTES // (math.prod(block) * variable.dtype.itemsize)
        block[axis] *= max(1, min(room, math.ceil(variable.shape[axis] / block[axis])))
    return block


def _regions(shape: tuple[int, ...], block: list[int]) -> Iterator[Region]:
    cuts = [
        [slice(start, min(start + length, size)) for start in range(0, size, length)]
        for size, length in zip(shape, block, strict=True)
    ]
    return itertools.product(*cuts)
