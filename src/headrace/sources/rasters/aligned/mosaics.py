"""From a chunk of an aligned variable to the pixels of the files that make it.

A *mosaic* is the tiles of one step whose pixels lie on one endless grid. It is resampled as one image, so its seams
do not show. Where tiles or mosaics overlap, the first that has a value counts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from headrace.formats.places.axes import Floats
from headrace.sources.rasters.aligned.lattice import Grid
from headrace.sources.rasters.aligned.taps import reach, taps
from headrace.sources.rasters.variables import StackOpener
from headrace.storage.reader import ChunkFormat, Table

SCENE, STEP, TOP, LEFT, BOTTOM, RIGHT = range(6)
"""The columns of a table of tiles."""
_SHRINKING = 0.95
"""GDAL widens bilinear weights below this scale."""

Window = tuple[tuple[int, int], tuple[int, int]]
"""The start and the stop of some rows, and of some columns."""


@dataclass(frozen=True, eq=False)
class Scene:
    """One variable of one file, on the file's own grid."""

    opener: StackOpener
    format: ChunkFormat
    is_transposed: bool
    """Whether x comes before y."""

    def y_first(self, values: Sequence[int]) -> tuple[int, int]:
        """The last two of some numbers that follow the scene's axes; or the reverse."""
        return (values[-1], values[-2]) if self.is_transposed else (values[-2], values[-1])

    @property
    def strides(self) -> list[int]:
        """In values, for each axis of a chunk."""
        lengths, order = self.opener.layout.chunks, self.format.order
        return [math.prod(lengths[i] for i in order[order.index(axis) + 1 :]) for axis in range(len(order))]


@dataclass(frozen=True, eq=False)
class Mosaic:
    grid: Grid
    """Its rows and columns count from this grid's corner."""
    method: str
    is_warped: bool
    """Whether its CRS is not the target's."""
    scales: tuple[float, float]
    """The pixels of the target for each of its own, along y and x."""
    tiles: Table

    def taps(self, target: Grid) -> tuple[Floats, Floats]:
        shrinks = min(self.scales) < _SHRINKING
        return taps(target.y, self.grid.y, self.method, shrinks), taps(
            target.x, self.grid.x, self.method, shrinks
        )

    def window(self, target: Grid) -> Window:
        """The rows and columns that make these pixels of the target, as far as there are tiles."""
        if self.is_warped:
            extent = target.extent_in(self.grid)
            if extent is None:
                return (0, 0), (0, 0)
            rows = _with_margin(self.grid.y.places(extent[0]), target.y.length)
            columns = _with_margin(self.grid.x.places(extent[1]), target.x.length)
        else:
            rows, columns = map(reach, self.taps(target))
        low, high = (
            self.tiles[:, TOP:BOTTOM].min(axis=0).tolist(),
            self.tiles[:, BOTTOM:].max(axis=0).tolist(),
        )
        return (
            (int(max(rows[0], low[0])), int(min(rows[1], high[0]))),
            (int(max(columns[0], low[1])), int(min(columns[1], high[1]))),
        )

    def tiles_in(self, window: Window) -> Table:
        (top, bottom), (left, right) = window
        shared_rows = np.minimum(self.tiles[:, BOTTOM], bottom) - np.maximum(self.tiles[:, TOP], top)
        shared_columns = np.minimum(self.tiles[:, RIGHT], right) - np.maximum(self.tiles[:, LEFT], left)
        return self.tiles[(shared_rows > 0) & (shared_columns > 0)]


def _with_margin(places: Sequence[float], target_pixels: int) -> tuple[int, int]:
    low, high = places
    margin = 2 + 2 * (high - low) / target_pixels
    return math.floor(low - margin), math.ceil(high + margin)


class Patch(NamedTuple):
    """A rectangle of a mosaic that lies in one chunk of one scene. Offsets and strides count values."""

    scene: int
    chunk: int
    """Its row in the recipe's table for that scene."""
    offset: int
    row_stride: int
    column_stride: int
    top: int
    left: int
    bottom: int
    right: int


class Sheet(NamedTuple):
    """What one mosaic gives to one plane of a chunk."""

    plane: int
    mosaic: Mosaic
    window: Window
    patches: list[Patch]


@dataclass
class Recipe:
    """For one chunk. Its *planes* are its maps: one for each step, band or level."""

    target: Grid
    """The chunk's own pixels, without any beyond the variable's edge."""
    sheets: list[Sheet] = field(default_factory=list)
    """In the order of the planes, and in each by precedence."""
    chunks: dict[int, dict[tuple[int, ...], int]] = field(default_factory=dict)
    """For each scene, the chunks to read, numbered."""

    def tables(self) -> Iterator[tuple[int, Table]]:
        return ((scene, np.array(list(chunks), np.int64)) for scene, chunks in self.chunks.items())


@dataclass(frozen=True, eq=False)
class Mosaics:
    """All that makes one variable. Its shapes begin with the steps."""

    target: Grid
    scenes: Sequence[Scene]
    by_step: Sequence[Sequence[Mosaic]]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]

    def recipe(self, chunk: Sequence[int]) -> Recipe:
        *leading, rows, columns = (
            range(at * n, (at + 1) * n) for at, n in zip(chunk, self.chunks, strict=True)
        )
        y, x = self.target.y.cut(rows.start, rows.stop), self.target.x.cut(columns.start, columns.stop)
        recipe = Recipe(replace(self.target, y=y, x=x))
        for plane, (step, *others) in enumerate(itertools.product(*leading)):
            if any(at >= size for at, size in zip((step, *others), self.shape, strict=False)):
                continue
            for mosaic in self.by_step[step]:
                window = mosaic.window(recipe.target)
                tiles = mosaic.tiles_in(window).tolist()
                patches = [patch for tile in tiles for patch in self._patches(tile, others, window, recipe)]
                if patches:
                    recipe.sheets.append(Sheet(plane, mosaic, window, patches))
        return recipe

    def _patches(self, tile: list[int], others: list[int], window: Window, recipe: Recipe) -> Iterator[Patch]:
        scene, numbers = self.scenes[tile[SCENE]], recipe.chunks.setdefault(tile[SCENE], {})
        lengths, strides = scene.opener.layout.chunks, scene.strides
        places = [divmod(at, length) for at, length in zip((tile[STEP], *others), lengths, strict=False)]
        leading = [chunk for chunk, _ in places]
        start = sum(within * stride for (_, within), stride in zip(places, strides, strict=False))
        (height, width), (row_stride, column_stride) = scene.y_first(lengths), scene.y_first(strides)
        rows = _stretches(window[0], tile[TOP], tile[BOTTOM], height)
        columns = _stretches(window[1], tile[LEFT], tile[RIGHT], width)
        for (row, down, top, bottom), (column, across, left, right) in itertools.product(rows, columns):
            number = numbers.setdefault((*leading, *scene.y_first((row, column))), len(numbers))
            offset = start + down * row_stride + across * column_stride
            yield Patch(tile[SCENE], number, offset, row_stride, column_stride, top, left, bottom, right)


def _stretches(wanted: tuple[int, int], first: int, end: int, length: int) -> Iterator[tuple[int, ...]]:
    """For each chunk of a tile along one axis: its number, a place in it, and the wanted stretch from there."""
    start, stop = max(wanted[0], first), min(wanted[1], end)
    for chunk in range((start - first) // length, (stop - 1 - first) // length + 1):
        edge = first + chunk * length
        yield chunk, max(start - edge, 0), max(start, edge), min(stop, edge + length)
