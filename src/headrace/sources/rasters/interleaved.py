"""Variables that are neighbouring bands of the same pixel-interleaved blocks, as one variable.

Read apart, each of them would fetch and decode every block again.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from headrace.source import Packing, Variable
from headrace.sources.rasters.block_reader import BlockReader
from headrace.sources.rasters.steps import FILE, NONE
from headrace.sources.rasters.variables import StackOpener
from headrace.storage.native import parts as p
from headrace.storage.reader import ByRow, ChunkReader, Opener, Reading, Table

BAND_AXIS = 1
"""The joined variable has its bands after its steps."""


def joined_bands(variables: Sequence[Variable]) -> Iterator[tuple[Variable, list[Variable]]]:
    """Each joined variable that these give, with its bands in order."""
    by_blocks: dict[Hashable, dict[int, Variable]] = defaultdict(dict)
    for variable in variables:
        if found := _blocks_and_band(variable.opener):
            by_blocks[found[0]][found[1]] = variable
    for bands in by_blocks.values():
        for _, run in groupby(enumerate(sorted(bands)), lambda pair: pair[1] - pair[0]):
            neighbours = [bands[band] for _, band in run]
            if len(neighbours) > 1:
                yield _joined(neighbours), neighbours


def _blocks_and_band(opener: Any) -> tuple[Hashable, int] | None:
    """What bands of the same blocks share, and this band's place. None unless its stored values are all it needs."""
    if not isinstance(opener, StackOpener) or opener.block_map is None:
        return None
    layout, steps, runs = opener.layout, opener.layout.steps, opener.block_map.runs
    is_plain = layout.counted is None and not any(map(layout.encoding.changes, steps.rules))
    has_every_step = layout.is_stacked and layout.chunks[0] == 1 and (steps.table[:, FILE] != NONE).all()
    is_one_band = (runs[:, p.VALUE_STRIDE] > 1).all() and (runs[:, p.FIRST] == runs[0, p.FIRST]).all()
    if not (is_plain and has_every_step and is_one_band and isinstance(opener.open(Reading()), BlockReader)):
        return None
    tables = steps.table[:, FILE], opener.block_map.offsets, runs[:, p.CONSTANT_BITS]
    files = tuple(access.path for access in steps.files), tuple(steps.arrays)
    return (files, layout.encoding.dtype, *(table.tobytes() for table in tables)), int(runs[0, p.FIRST])


def _joined(bands: list[Variable]) -> Variable:
    def with_bands(sizes: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
        return *sizes[:BAND_AXIS], value, *sizes[BAND_AXIS:]

    first, name = bands[0], "+".join(band.name for band in bands)
    return replace(
        first,
        name=name,
        location=f"{first.location}+{len(bands) - 1}",
        shape=with_bands(first.shape, len(bands)),
        chunks=with_bands(first.chunks, len(bands)),
        dims=with_bands(first.dims, name),
        packing=Packing(),
        opener=_BandsOpener(name, tuple(band.opener for band in bands)),
    )


@dataclass(frozen=True, eq=False)
class _BandsOpener(Opener):
    name: str
    bands: tuple[StackOpener, ...]

    def open(self, reading: Reading) -> ChunkReader:
        """To the reader each band is a step, as where a file's bands are dates, and a chunk holds one file's."""
        count, layout, block_map = len(self.bands), self.bands[0].layout, self.bands[0].block_map
        assert block_map
        chunks, runs = (count, *layout.chunks[1:]), block_map.runs.copy()
        runs[:, p.STEPS] = count
        steps = replace(layout.steps, table=layout.steps.table.repeat(count, axis=0))
        shape = (count * layout.shape[0], *layout.shape[1:])
        layout = replace(layout, name=self.name, shape=shape, chunks=chunks, steps=steps)
        reader = _BandsReader(layout, replace(block_map, chunks=chunks, runs=runs), reading.cache)
        reader.format = replace(reader.format, order=(0, *(axis + 1 for axis in reader.format.order)))
        return reader

    def identity(self) -> Any:
        return [band.identity() for band in self.bands]

    def by_row(self) -> ByRow:
        rows = [found for band in self.bands if (found := band.by_row())]
        return ByRow([each.common for each in rows], np.concatenate([each.rows for each in rows], axis=1))


class _BandsReader(BlockReader):
    def _with_steps(self, chunks: Table) -> Table:
        return np.delete(np.asarray(chunks, np.int64), BAND_AXIS, axis=1)
