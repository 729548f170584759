"""Polygons as directed edges on a map, and the spans of pixels that they cover in a batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.formats.places.map_grid import MapGrid
from headrace.formats.places.placing import TURN_DEGREES
from headrace.formats.places.polygons import Rings
from headrace.workloads.ecology.places.coverage import FAINT_SHARE, SPAN_COLUMNS, find_spans

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]

GROUP_SPANS = 1 << 18
"""A batch's spans come in groups of this many, unless one zone has more. So overlapping zones cost no memory."""
_COUNTED_CHUNKS = 1024


@dataclass(frozen=True, eq=False)
class Outlines:
    """Coordinates are in mean pixel widths. Rows and columns count from the corner of `extent`."""

    edges: Floats
    """x and y of each edge's start and end, zone by zone. Where y rises along an edge, its zone is at greater x."""
    starts: Indexes
    """Where each zone's edges begin, and where the last one's end."""
    windows: Indexes
    """For each zone: its first row, the row after its last, and the same of its columns. All 0 off the map."""
    faint_shares: Floats
    """For each zone, the share of a pixel up to which it is only a rounding error."""
    row_edges: Floats
    column_edges: Floats
    extent: tuple[range, range]
    """The rows and columns of the map that any zone reaches; one pixel if none does."""

    def zones_in(self, rows: slice, columns: slice) -> Indexes:
        top, bottom, left, right = self.windows.T
        return np.flatnonzero(
            (top < rows.stop) & (bottom > rows.start) & (left < columns.stop) & (right > columns.start)
        )

    def spans(self, zones: Indexes, rows: slice, columns: slice) -> Iterator[tuple[Indexes, Floats]]:
        """Groups of spans, as `coverage.py` describes them, and their shares. No zone is in two groups."""
        windows = np.hstack(
            [
                self.windows[zones, :2].clip(rows.start, rows.stop) - rows.start,
                self.windows[zones, 2:].clip(columns.start, columns.stop) - columns.start,
            ]
        ).copy(order="C")
        sizes = (windows[:, 1] - windows[:, 0]) * (windows[:, 3] - windows[:, 2] + 1)
        field = np.empty(sizes.max(initial=0))
        stretches = np.stack([self.starts[zones], self.starts[zones + 1]], axis=1)
        lines = (
            self.row_edges[rows.start : rows.stop + 1],
            self.column_edges[columns.start : columns.stop + 1],
        )
        faint_shares, done, room = self.faint_shares[zones], 0, GROUP_SPANS
        while done < len(zones):
            spans, shares = np.empty((room, SPAN_COLUMNS), np.int64), np.empty(room)
            done, count = find_spans(
                self.edges, stretches, windows, faint_shares, lines, done, field, spans, shares
            )
            if count:
                yield spans[:count], shares[:count]
            else:
                room *= 2

    def reach_beyond(self, grid: MapGrid) -> NDArray[np.bool_]:
        """Which zones lie on the map, and also more than a pixel beyond its edge."""
        x, y = self.edges[:, :2].T
        is_beyond = (y < -1) | (y > grid.y.size + 1)
        if not (grid.is_geographic and (grid.x.size + 1) * abs(grid.x.step) > TURN_DEGREES):
            is_beyond |= (x < -1) | (x > grid.x.size + 1)
        return np.diff(np.searchsorted(np.flatnonzero(is_beyond), self.starts)) > 0

    def most_zones_in(self, chunk_shape: tuple[int, int]) -> int:
        """An upper bound for one chunk. On a huge map, several chunks are counted as one."""
        windows, firsts, ends = self.windows[self.windows[:, 1] > 0], [], []
        for axis, (side, chunk) in enumerate(zip(self.extent, chunk_shape, strict=True)):
            length = chunk * math.ceil(len(side) / chunk / _COUNTED_CHUNKS)
            firsts.append((windows[:, 2 * axis] + side.start % chunk) // length)
            ends.append((windows[:, 2 * axis + 1] - 1 + side.start % chunk) // length + 1)
        changes = np.zeros((ends[0].max(initial=0) + 1, ends[1].max(initial=0) + 1), np.int64)
        for rows, row_sign in ((firsts[0], 1), (ends[0], -1)):
            for columns, column_sign in ((firsts[1], 1), (ends[1], -1)):
                np.add.at(changes, (rows, columns), row_sign * column_sign)
        return int(changes.cumsum(axis=0).cumsum(axis=1).max())


def make_outlines(rings: Rings, zone_count: int, grid: MapGrid, *, whole_map: bool = False) -> Outlines:
    """With `whole_map`, the extent is not narrowed to the zones."""
    row_edges, column_edges = grid.y.in_steps(grid.y.edges), grid.x.in_steps(grid.x.edges)
    # A map's longitudes may run from 0 to 360, and a polygon's from -180 to 180.
    turns = (0, TURN_DEGREES, -TURN_DEGREES) if grid.is_geographic else (0,)
    copies = [_edges_on_map(rings, grid, turn) for turn in turns]
    edges, zone_of_edge = (np.concatenate(arrays) for arrays in zip(*copies, strict=True))
    if len(edges) > len(copies[0][0]):
        edges = edges[np.argsort(zone_of_edge, kind="stable")]
    counts = np.bincount(zone_of_edge, minlength=zone_count)
    starts, is_on_map = np.append(0, counts.cumsum()), counts > 0
    # Rings are closed, so every vertex starts an edge.
    low, high = (each.reduceat(edges[:, :2], starts[:-1][is_on_map]) for each in (np.minimum, np.maximum))
    windows, faint_shares = np.zeros((zone_count, 4), np.int64), np.zeros(zone_count)
    faint_shares[is_on_map] = FAINT_SHARE * np.minimum((high - low).prod(axis=1), 1)
    extent = []
    for axis, lines in enumerate((row_edges, column_edges)):
        firsts = (np.searchsorted(lines, low[:, 1 - axis], side="right") - 1).clip(0)
        ends = np.searchsorted(lines, high[:, 1 - axis]).clip(max=len(lines) - 1)
        side = range(int(firsts.min()), int(ends.max())) if is_on_map.any() else range(1)
        side = range(len(lines) - 1) if whole_map else side
        windows[is_on_map, 2 * axis : 2 * axis + 2] = np.stack([firsts, ends], axis=1) - side.start
        extent.append(side)
    rows, columns = extent
    row_edges, column_edges = (
        row_edges[rows.start : rows.stop + 1],
        column_edges[columns.start : columns.stop + 1],
    )
    return Outlines(edges, starts, windows, faint_shares, row_edges, column_edges, (rows, columns))


def _edges_on_map(rings: Rings, grid: MapGrid, shift: float) -> tuple[Floats, Indexes]:
    """The edges of the rings whose bounds overlap the map when x is shifted so, and the zone of each."""
    x, y, ring = grid.x.in_steps(rings.x + shift), grid.y.in_steps(rings.y), rings.ring_of_vertex
    firsts = np.searchsorted(ring, np.arange(len(rings.is_hole)))
    overlaps = np.ones(len(firsts), bool)
    for values, size in ((x, grid.x.size), (y, grid.y.size)):
        low, high = np.minimum.reduceat(values, firsts), np.maximum.reduceat(values, firsts)
        overlaps &= (low < size) & (high > 0) & (low < high)
    start = np.flatnonzero((ring[1:] == ring[:-1]) & overlaps[ring[1:]])
    end, ring = start + 1, ring[start]
    # The shoelace formula, from the ring's first vertex, so that a tiny ring far from the corner keeps its digits.
    terms = (x[start] + x[end] - 2 * x[firsts[ring]]) * (y[end] - y[start])
    is_backwards = ((np.bincount(ring, terms, len(firsts)) > 0) != rings.is_hole)[ring]
    start, end = np.where(is_backwards, end, start), np.where(is_backwards, start, end)
    return np.stack([x[start], y[start], x[end], y[end]], axis=1), rings.zone_of_ring[ring]
