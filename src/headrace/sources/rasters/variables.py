"""One stack of layers as a variable: its encoding, its chunks, and the route by which they are read."""

import importlib.util
import logging
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.formats.rasters.blocks.index import NoBlocks, grid_of
from headrace.formats.rasters.layers import Layer, Number
from headrace.formats.rasters.options import is_class_layer
from headrace.formats.rasters.stacks import Stack
from headrace.source import Coordinate
from headrace.sources.arrays import FileArray
from headrace.sources.rasters.block_map import BlockMap, FindIndex, map_blocks
from headrace.sources.rasters.block_reader import BlockReader
from headrace.sources.rasters.encoding import Encoding
from headrace.sources.rasters.library_reader import LibraryReader, library_chunks
from headrace.sources.rasters.stack_reader import FOUND, VALUES, Layout, StackReader
from headrace.sources.rasters.steps import Steps
from headrace.storage.reader import ByRow, Decoded, Findings, Opener, Reading
from headrace.storage.writing.tiles import links
from headrace.storage.zarr.notes import ATTRIBUTE
from headrace.system import allowed_cores
from headrace.units import GiB, MiB

SUSPICIOUS_ZEROS = 0.05
_SCANNED_BYTES = 4 * MiB


@dataclass(frozen=True, eq=False)
class RasterOpener(Opener):
    layout: Layout

    def warnings(self, findings: Findings) -> list[str]:
        name, found, count = self.layout.name, findings.get(FOUND, 0), findings.get(VALUES, 0)
        if any(stored.rules.has_valid_range for stored in self.layout.steps.rules):
            if not count or found < count:
                return []
            return [
                f"Every value of {name!r} is missing or outside its valid range. If the range is left from other "
                "units, remove the attributes valid_range, valid_min and valid_max from the files."
            ]
        if found <= SUSPICIOUS_ZEROS * count:
            return []
        return [
            f"{found / count:.0%} of {name!r} is 0, and its files declare no nodata value. If 0 means no data, "
            "give -s nodata=0 to a run on the files, or --nodata 0 to their import."
        ]


@dataclass(frozen=True, eq=False)
class StackOpener(RasterOpener):
    block_map: BlockMap | None
    reason: str
    """Why there is no map of blocks."""

    def open(self, reading: Reading) -> StackReader:
        if self.block_map is None:
            return LibraryReader(self.layout, self.reason)
        if "deflate" in self.block_map.codecs and not importlib.util.find_spec("deflate"):
            return LibraryReader(self.layout, "the package deflate is not installed")
        return BlockReader(self.layout, self.block_map, reading.cache)

    def identity(self) -> Any:
        return self.layout.steps.identity()

    def by_row(self) -> ByRow | None:
        layout = self.layout
        common = [layout.shape[1:], str(layout.encoding.gap), str(layout.counted)]
        return ByRow(common, layout.steps.hashes) if layout.is_stacked else None


def stack_array(stack: Stack, coordinates: Mapping[str, Coordinate], opener: RasterOpener) -> FileArray:
    layout, encoding = opener.layout, opener.layout.encoding
    attrs = {**stack.attrs, **encoding.attrs, **links(coordinates)}
    warnings = [*stack.warnings, *([encoding.warning] if encoding.warning else [])]
    if warnings:
        attrs[ATTRIBUTE] = list(dict.fromkeys(warnings))
    own = slice(0 if layout.is_stacked else 1, None)
    return FileArray(tuple(stack.sizes), layout.shape[own], layout.chunks[own], encoding.dtype, attrs, opener)


def stack_opener(stack: Stack, find_index: FindIndex) -> StackOpener:
    """Integers get a marker, or become floats, only if a date is absent or a mask or a range hides one of them."""
    steps = Steps.of(stack)
    encoding = Encoding.of(stack, has_gaps=len(stack.layers) < len(stack.steps))
    if not encoding.marks_gaps and any(x.rules.reads_a_mask or x.missing_ranges() for x in steps.rules):
        marking = Encoding.of(stack, has_gaps=True)
        if _holds_counted(routed(stack, steps, marking, marking.gap, find_index)):
            encoding = marking
        else:
            steps = steps.without_missing()
    return routed(stack, steps, encoding, telling_value(stack, encoding), find_index)


def routed(
    stack: Stack, steps: Steps, encoding: Encoding, counted: Number | None, find_index: FindIndex
) -> StackOpener:
    sizes = tuple(stack.layers[0].sizes.values())
    try:
        block_map, reason = map_blocks(steps, sizes, find_index), ""
    except NoBlocks as cause:
        block_map, reason = None, str(cause)
    chunks = block_map.chunks if block_map else library_chunks(stack)
    layout = Layout(stack.name, (len(stack.steps), *sizes), chunks, bool(stack.dim), steps, encoding, counted)
    return StackOpener(layout, block_map, reason)


def telling_value(stack: Stack, encoding: Encoding) -> Number | None:
    """The value that is counted while the variable is read, because much of it calls for a warning."""
    if encoding.marks_gaps and any(layer.rules.has_valid_range for layer in stack.layers):
        return encoding.gap
    return 0 if all(map(_may_hide_nodata, stack.layers)) else None


def _may_hide_nodata(layer: Layer) -> bool:
    """Whether this is a 16-bit measurement whose file says nothing of missing values, as in old Landsat scenes."""
    declares = bool(layer.packing.missing) or layer.rules.reads_a_mask or layer.rules.has_valid_range
    return layer.dtype.str[1:] in ("u2", "i2") and not declares and not is_class_layer(layer)


def _holds_counted(opener: StackOpener) -> bool:
    """Read the variable on every core, until its counted value turns up."""
    layout = opener.layout
    grid = grid_of(layout.shape, layout.chunks)[0 if layout.is_stacked else 1 :]
    chunk_bytes = math.prod(layout.chunks) * layout.encoding.dtype.itemsize
    count, at_once = math.prod(grid), max(_SCANNED_BYTES // chunk_bytes, 1)
    if count * chunk_bytes > GiB:
        logging.getLogger("headrace").info("Looking once through %r for missing values.", layout.name)

    def holds(first: int) -> bool:
        chunks = np.column_stack(np.unravel_index(np.arange(first, min(first + at_once, count)), grid))
        data = np.empty(len(chunks) * chunk_bytes, np.uint8)
        reader.read_decoded(chunks, data)
        return reader.finish(Decoded(chunks, data, np, lambda _, size: np.empty(size, np.uint8)))[FOUND] > 0

    threads = max(min(len(allowed_cores()), GiB // (4 * chunk_bytes)), 1)
    with closing(opener.open(Reading())) as reader, ThreadPoolExecutor(threads, "headrace scan") as pool:
        firsts = range(0, count, at_once)
        rounds = (firsts[start : start + 4 * threads] for start in range(0, len(firsts), 4 * threads))
        return any(any(pool.map(holds, some)) for some in rounds)
