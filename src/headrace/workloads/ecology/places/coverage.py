"""The compiled loops of zones that are polygons: the exact share of each pixel that a zone covers, and its tally.

Each edge adds to every pixel of a row the signed area that lies between the edge and the pixel's right side. Over
closed rings those areas add up to the share that is inside. An edge notes only how they change from pixel to pixel,
and a running sum along the row does the rest, so the work is an outline's length plus one sweep of its window.

A *span* is a run of pixels in one row that a zone covers by the same share. Its columns are the zone's number in
the batch, the first pixel's number in the batch, and the length.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.jit import entry, inlined, inner

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]

SPAN_COLUMNS = 3
LONGEST_SPAN = 64
"""So that a large zone spreads over many of a GPU's threads."""
FAINT_SHARE = 1e-9
"""What the running sum may leave where it should be 0 or 1."""


@inlined
def _cell_at(lines: Floats, first: int, end: int, value: float) -> int:
    """The last cell from `first` to before `end` that begins at or before the value."""
    while end - first > 1:
        middle = (first + end) // 2
        if lines[middle] <= value:
            first = middle
        else:
            end = middle
    return first


@inner
def _add_piece(
    field: Floats, at: int, lines: Floats, left: int, right: int, a: float, b: float, rise: float
) -> None:
    """The piece of an edge in one row, from x = a to b. Column c of that row is `field[at + c]`."""
    low, high = min(a, b), max(a, b)
    if high <= lines[left]:
        field[at + left] += rise
        return
    if low < lines[left]:
        field[at + left] += rise * (lines[left] - low) / (high - low)
    column = _cell_at(lines, left, right + 1, low)
    while column < right:
        start, stop = max(low, lines[column]), min(high, lines[column + 1])
        part = rise * (stop - start) / (high - low) if high > low else rise
        middle = ((start + stop) / 2 - lines[column]) / (lines[column + 1] - lines[column])
        field[at + column] += part * (1 - middle)
        field[at + column + 1] += part * middle
        if stop >= high:
            return
        column += 1


@inner
def _add_edges(
    field: Floats, edges: Floats, first: int, end: int, window: Indexes, lines: tuple[Floats, Floats]
) -> None:
    top, bottom, left, right = window[0], window[1], window[2], window[3]
    rows, columns = lines
    for edge in range(first, end):
        x0, y0, x1, y1 = edges[edge, 0], edges[edge, 1], edges[edge, 2], edges[edge, 3]
        low, high = max(min(y0, y1), rows[top]), min(max(y0, y1), rows[bottom])
        if low >= high or min(x0, x1) >= columns[right]:
            continue
        sign, slope = 1.0 if y1 > y0 else -1.0, (x1 - x0) / (y1 - y0)
        row = _cell_at(rows, top, bottom, low)
        while row < bottom and rows[row] < high:
            start, stop = max(low, rows[row]), min(high, rows[row + 1])
            rise = sign * (stop - start) / (rows[row + 1] - rows[row])
            at = (row - top) * (right - left + 1) - left
            _add_piece(
                field, at, columns, left, right, x0 + (start - y0) * slope, x0 + (stop - y0) * slope, rise
            )
            row += 1


@inner
def _sweep(
    field: Floats,
    zone: int,
    window: Indexes,
    width: int,
    faint: float,
    spans: Indexes,
    shares: Floats,
    count: int,
) -> int:
    """Append a zone's spans to the `count` that there are. Gives the new count, or -1 if there is no room."""
    top, bottom, left, right = window[0], window[1], window[2], window[3]
    for row in range(top, bottom):
        at, running, last_share = (row - top) * (right - left + 1) - left, 0.0, 0.0
        for column in range(left, right):
            running += field[at + column]
            share = 0.0 if running <= faint else 1.0 if running >= 1 - FAINT_SHARE else running
            if share > 0 and share == last_share and spans[count - 1, 2] < LONGEST_SPAN:
                spans[count - 1, 2] += 1
            elif share > 0:
                if count == len(shares):
                    return -1
                spans[count, 0], spans[count, 1], spans[count, 2] = zone, row * width + column, 1
                shares[count] = share
                count += 1
            last_share = share
    return count


@entry
def find_spans(
    edges: Floats,
    stretches: Indexes,
    windows: Indexes,
    faint_shares: Floats,
    lines: tuple[Floats, Floats],
    first_zone: int,
    field: Floats,
    spans: Indexes,
    shares: Floats,
) -> tuple[int, int]:
    """Fill `spans` and `shares` with as many whole zones as fit. Gives the next zone, and the number of spans.

    `stretches` has each zone's first edge and the one after its last, and `lines` the edges of rows and columns.
    """
    count = 0
    for zone in range(first_zone, len(windows)):
        window = windows[zone]
        for place in range((window[1] - window[0]) * (window[3] - window[2] + 1)):
            field[place] = 0
        _add_edges(field, edges, stretches[zone, 0], stretches[zone, 1], window, lines)
        new_count = _sweep(field, zone, window, len(lines[1]) - 1, faint_shares[zone], spans, shares, count)
        if new_count < 0:
            return zone, count
        count = new_count
    return len(windows), count


def tally_spans(values: NDArray[Any], areas: Floats, spans: Indexes, shares: Floats, tallies: Floats) -> None:
    """The reference of span_tallies.cu. `values` is (layers, pixels), and `tallies` (layers, zones, 5).

    A value's weight is its share, times its pixel's area unless `areas` is empty.
    """
    pixels, weights = np.empty(values.shape[1], np.uint64), np.empty(values.shape[1])
    _tally_zones(values, areas, spans, shares, pixels, weights, tallies)


@entry
def _tally_zones(
    values: NDArray[Any],
    areas: Floats,
    spans: Indexes,
    shares: Floats,
    pixels: NDArray[np.uint64],
    weights: Floats,
    tallies: Floats,
) -> None:
    """A zone's pixels are listed once for all layers, since most spans are too short for a quick loop."""
    span = 0
    while span < len(spans):
        zone, count = spans[span, 0], 0
        while span < len(spans) and spans[span, 0] == zone:
            for pixel in range(spans[span, 1], spans[span, 1] + spans[span, 2]):
                pixels[count] = pixel
                weights[count] = shares[span] * areas[pixel] if len(areas) else shares[span]
                count += 1
            span += 1
        for layer in range(len(values)):
            _tally_zone(values[layer], pixels[:count], weights[:count], tallies[layer, zone])


@inner
def _tally_zone(values: NDArray[Any], pixels: NDArray[np.uint64], weights: Floats, tally: Floats) -> None:
    """A missing value adds zeros, since a branch would be guessed wrongly at every cloud."""
    count, total, squares, low, high = 0.0, 0.0, 0.0, np.inf, -np.inf
    for place in range(len(pixels)):
        value = np.float64(values[pixels[place]])
        count += weights[place] * np.float64(value == value)
        total += weights[place] * _zero_if_missing(value)
        low, high = value if value < low else low, value if value > high else high
    if count == 0:
        return
    mean = total / count
    for place in range(len(pixels)):
        gap = _zero_if_missing(np.float64(values[pixels[place]]) - mean)
        squares += weights[place] * gap * gap
    tally[0], tally[1], tally[3], tally[4] = count, total, low, -high
    tally[2] = squares if np.isfinite(mean) else np.nan


@inlined
def _zero_if_missing(value: Any) -> Any:
    """Each choice is one instruction, a maximum and a minimum, where a test for NaN would become a branch."""
    return (value if value > 0.0 else 0.0) + (value if value < 0.0 else 0.0)
