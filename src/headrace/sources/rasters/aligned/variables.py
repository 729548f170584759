"""A stack whose layers lie on other grids as a variable: its encoding, its mosaics, its chunks and its route."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.errors import InputError
from headrace.formats.rasters.layers import Layer
from headrace.formats.rasters.options import is_class_layer
from headrace.formats.rasters.stacks import Stack
from headrace.source import Packing
from headrace.sources.rasters.aligned.lattice import Grid
from headrace.sources.rasters.aligned.mosaics import BOTTOM, SCENE, STEP, TOP, Mosaic, Mosaics, Scene
from headrace.sources.rasters.aligned.reader import AlignedOpener, padded
from headrace.sources.rasters.aligned.scenes import Alignment
from headrace.sources.rasters.aligned.taps import reach
from headrace.sources.rasters.block_map import FindIndex
from headrace.sources.rasters.encoding import Encoding
from headrace.sources.rasters.stack_reader import Layout
from headrace.sources.rasters.steps import FILE, Steps, short_hash
from headrace.sources.rasters.variables import RasterOpener, routed, stack_opener, telling_value
from headrace.storage.reader import Reading
from headrace.units import GiB, format_bytes

_FEWEST_VALUES, _USUAL_VALUES = 2**17, 2**20
"""In a chunk, and in the part of a scene that makes it."""
_LARGEST_WINDOW_BYTES = 2 * GiB


def aligned_openers(
    stacks: Sequence[Stack], alignment: Alignment, find_index: FindIndex
) -> list[RasterOpener]:
    openers = [_opener(stack, alignment, find_index) for stack in stacks]
    if all(isinstance(opener, AlignedOpener) and not opener.mosaics.scenes for opener in openers):
        raise InputError(
            f"None of the files, such as {stacks[0].layers[0].file.path}, reaches the grid that `like` or `bbox` "
            "gives. Check that they cover the same place, and that each has the right CRS."
        )
    return openers


def _opener(stack: Stack, alignment: Alignment, find_index: FindIndex) -> RasterOpener:
    target = alignment.target
    if all(_is_in_place(layer, alignment) for layer in stack.layers):
        return stack_opener(
            replace(stack, steps=[layer and layer.tiles[0] for layer in stack.steps]), find_index
        )
    tiles = [tile for layer in stack.layers for tile in layer.tiles]
    tile_steps = np.repeat(np.arange(len(stack.steps)), [len(x.tiles) if x else 0 for x in stack.steps])
    method = "nearest" if any(map(is_class_layer, tiles)) else alignment.method
    numbered: list[list[tuple[int, Grid]]] = [[] for _ in stack.steps]
    for number, (step, tile) in enumerate(zip(tile_steps.tolist(), tiles, strict=True)):
        numbered[step].append((number, alignment.grids[tile.file]))
    by_step = [_mosaics(each, target, method) for each in numbered]

    flat = replace(stack, steps=tiles)
    steps, encoding = Steps.of(flat), _encoding(flat, by_step, target)
    hashes = np.zeros((len(by_step), 1), np.int64)
    for step, mosaics in enumerate(by_step):
        places = [
            (x.grid, x.method, steps.hashes[x.tiles[:, SCENE]].tolist(), x.tiles[:, TOP:].tolist())
            for x in mosaics
        ]
        hashes[step] = short_hash(places)
    scenes = _number_scenes(flat, steps, encoding, by_step, alignment, find_index)
    shape = (len(stack.steps), *stack.layers[0].sizes.values())
    mosaics_of_all = Mosaics(target, scenes, by_step, shape, _chunks(shape, scenes, by_step))
    counted = telling_value(flat, encoding)
    layout = Layout(stack.name, shape, mosaics_of_all.chunks, bool(stack.dim), steps, encoding, counted)
    return AlignedOpener(layout, mosaics_of_all, tile_steps, hashes, _format_fields(mosaics_of_all, layout))


def _is_in_place(layer: Layer, alignment: Alignment) -> bool:
    grid, target = alignment.grids[layer.tiles[0].file], alignment.target
    is_alike = list(layer.tiles[0].sizes.values()) == list(layer.sizes.values())
    has_y_first = tuple(layer.tiles[0].sizes)[-2:] == grid.dims
    is_there = _place(grid, target) == (target.y.first, target.x.first)
    return len(layer.tiles) == 1 and is_alike and has_y_first and is_there


def _place(grid: Grid, on: Grid) -> tuple[int, int] | None:
    top, left = on.y.place_of(grid.y), on.x.place_of(grid.x)
    return None if top is None or left is None or not grid.shares_crs(on) else (top, left)


def _mosaics(tiles: Sequence[tuple[int, Grid]], target: Grid, method: str) -> list[Mosaic]:
    """Those of one step, with the tiles that reach the target. For now a tile's SCENE is the number it came with."""
    rows: dict[Grid, list[list[int]]] = defaultdict(list)
    for number, grid in tiles:
        for turned in _turns(grid):
            anchor, (top, left) = next(
                (anchor, place) for anchor in (target, *rows, turned) if (place := _place(turned, anchor))
            )
            rows[anchor].append([number, 0, top, left, top + grid.y.length, left + grid.x.length])
    mosaics = []
    for anchor, table in rows.items():
        how = "nearest" if anchor is target else method
        mosaic = Mosaic(anchor, how, not anchor.shares_crs(target), _scales(anchor, target), np.array(table))
        mosaics.append(replace(mosaic, tiles=mosaic.tiles_in(mosaic.window(target))))
    return [mosaic for mosaic in mosaics if len(mosaic.tiles)]


def _turns(grid: Grid) -> Iterator[Grid]:
    """Longitudes repeat, so a scene from 0 to 360 also lies from -360 to 0."""
    for turn in (0, -360, 360) if grid.is_in_degrees else (0,):
        yield replace(grid, x=grid.x._replace(corner=grid.x.corner + turn))


def _scales(grid: Grid, target: Grid) -> tuple[float, float]:
    """The pixels of the target for each of a scene's, along y and x, in the scene's middle."""
    y, x = (line.cut(line.length // 2, line.length // 2 + 1) for line in (grid.y, grid.x))
    if grid.shares_crs(target):
        return abs(y.step / target.y.step), abs(x.step / target.x.step)
    thin_y, thin_x = (line._replace(corner=line.ends[0], first=0, step=line.step / 1e6) for line in (y, x))
    scales = []
    for side in (replace(grid, y=y, x=thin_x), replace(grid, y=thin_y, x=x)):
        (south, north), (west, east) = side.extent_in(target) or ((0, 0), (0, 0))
        scales.append(math.hypot((north - south) / target.y.step, (east - west) / target.x.step))
    return (scales[0], scales[1]) if all(0 < scale < math.inf for scale in scales) else (1.0, 1.0)


def _encoding(flat: Stack, by_step: Sequence[Sequence[Mosaic]], target: Grid) -> Encoding:
    """Weighted means are floats. Integers that cannot mark a gap stay so only if one tile covers each step."""
    hides_values = any(x.rules.reads_a_mask or x.stored.missing_ranges() for x in flat.layers)
    encoding = Encoding.of(flat, hides_values or not all(_covers(step, target) for step in by_step))
    if encoding.dtype.kind == "f" or all(x.method == "nearest" for step in by_step for x in step):
        return encoding
    return Encoding(np.result_type(np.float32, encoding.dtype), Packing(), unpacks=True)


def _covers(mosaics: Sequence[Mosaic], target: Grid) -> bool:
    if len(mosaics) != 1 or len(mosaics[0].tiles) != 1 or mosaics[0].is_warped:
        return False
    return tuple(map(reach, mosaics[0].taps(target))) == mosaics[0].window(target)


def _number_scenes(
    flat: Stack,
    steps: Steps,
    encoding: Encoding,
    by_step: Sequence[Sequence[Mosaic]],
    alignment: Alignment,
    find_index: FindIndex,
) -> list[Scene]:
    """The files that reach the target. The mosaics' tiles get their places in those."""
    tables = [mosaic.tiles for step in by_step for mosaic in step]
    by_file = defaultdict(list)
    for number in sorted({number for table in tables for number in table[:, SCENE].tolist()}):
        by_file[int(steps.table[number, FILE])].append(number)
    scenes: list[Scene] = []
    places = np.zeros((len(flat.layers), 2), np.int64)
    for file, numbers in by_file.items():
        places[numbers] = np.column_stack([np.full(len(numbers), len(scenes)), np.arange(len(numbers))])
        table = steps.table[numbers]
        table[:, FILE] = 0
        # All scenes keep the whole list of rules, so that one launch can assemble them.
        own = Steps(table, [steps.files[file]], [steps.arrays[file]], steps.rules)
        layers = [flat.layers[number] for number in numbers]
        opener = routed(replace(flat, dim="step", steps=layers), own, encoding, None, find_index)
        is_transposed = tuple(layers[0].sizes)[-2:] != alignment.grids[layers[0].file].dims
        with closing(opener.open(Reading())) as reader:
            scenes.append(Scene(opener, reader.format, is_transposed))
    for table in tables:
        table[:, [SCENE, STEP]] = places[table[:, SCENE]]
    return scenes


def _chunks(
    shape: tuple[int, ...], scenes: Sequence[Scene], by_step: Sequence[Sequence[Mosaic]]
) -> tuple[int, ...]:
    """Twice a scene's chunk along y and x: a shifted chunk then decodes 3 by 3 of those for the area of 2 by 2."""
    mosaics = [mosaic for step in by_step for mosaic in step]
    if not mosaics:
        return *(1 for _ in shape[:-2]), min(shape[-2], 1024), min(shape[-1], 1024)
    finest = min(mosaics, key=lambda mosaic: math.prod(mosaic.scales))
    scene = scenes[finest.tiles[0, SCENE]]
    lengths = scene.opener.layout.chunks
    others = {each.opener.layout.chunks[1:-2] for each in scenes}
    leading = (lengths[0], *(lengths[1:-2] if len(others) == 1 else (1 for _ in shape[1:-2])))
    sides = zip(scene.y_first(lengths), finest.scales, shape[-2:], strict=True)
    plane = [min(max(round(2 * length * scale), 1), size) for length, scale, size in sides]

    def values() -> float:
        return math.prod([*leading, *plane]) / min(math.prod(finest.scales), 1)

    while values() < _FEWEST_VALUES and tuple(plane) != shape[-2:]:
        axis = min((axis for axis in (0, 1) if plane[axis] < shape[axis - 2]), key=lambda axis: plane[axis])
        plane[axis] = min(2 * plane[axis], shape[axis - 2])
    while values() > 1.1 * max(_USUAL_VALUES, 2 * math.prod(lengths)) and max(plane) > 1:
        is_strip = scene.y_first(lengths)[1] >= scene.y_first(scene.opener.layout.shape)[1]
        axis = 0 if plane[0] >= plane[1] or (is_strip and plane[0] > 1) else 1
        plane[axis] = -(-plane[axis] // 2)
    return *leading, *plane


def _format_fields(mosaics: Mosaics, layout: Layout) -> dict[str, Any]:
    forms = [scene.format for scene in mosaics.scenes]
    chunk_bytes = math.prod(layout.chunks) * layout.encoding.dtype.itemsize
    decoded_bytes, encoded_bytes = _most_bytes(mosaics)
    if decoded_bytes > max(_LARGEST_WINDOW_BYTES, 16 * max((form.chunk_bytes for form in forms), default=0)):
        raise InputError(
            f"One chunk of {layout.name!r} would be made from {format_bytes(decoded_bytes)} of its files, and the "
            f"limit is {format_bytes(_LARGEST_WINDOW_BYTES)}. Choose a finer grid, or shrink them with gdalwarp."
        )
    reasons = [form.reason for form in forms if not form.device_kinds]
    if any(mosaic.is_warped for step in mosaics.by_step for mosaic in step):
        reasons.insert(0, "GDAL changes the CRS")
    reason = next(iter(reasons), "" if forms else "no file reaches the grid")
    methods = sorted({mosaic.method for step in mosaics.by_step for mosaic in step})
    return {
        "encoded_bytes": max(padded(chunk_bytes), 0 if reason else encoded_bytes),
        "scratch_bytes": max((form.scratch_bytes for form in forms), default=0)
        + 3 * decoded_bytes
        + 3 * chunk_bytes,
        "codecs": (
            *dict.fromkeys(x for form in forms for x in form.codecs),
            *(f"aligned by {x}" for x in methods),
        ),
        "direct": all(form.direct for form in forms),
        "compressed": True,
        "checksummed": all(form.checksummed for form in forms),
        "device_kinds": frozenset(() if reason else (kind for form in forms for kind in form.device_kinds)),
        "reason": reason,
        "piece_bytes": max((form.piece_bytes for form in forms), default=0),
        "block_bytes": 0 if reason else decoded_bytes + encoded_bytes,
    }


def _most_bytes(mosaics: Mosaics) -> tuple[int, int]:
    """A bound on the scenes' chunks that any one chunk needs, decoded and as blocks."""
    depth, most = mosaics.chunks[0], np.zeros(2, np.int64)
    sides = np.array(mosaics.chunks[-2:])
    for first in range(0, len(mosaics.by_step), depth):
        tiles: dict[tuple[Any, ...], Mosaic] = {}
        for mosaic in (mosaic for step in mosaics.by_step[first : first + depth] for mosaic in step):
            for scene, step, *corners in mosaic.tiles[: 1 if mosaic.is_warped else None].tolist():
                chunk = step // mosaics.scenes[scene].opener.layout.chunks[0]
                tiles[mosaic.grid, scene, chunk, *corners] = mosaic
        total = np.zeros((*-(-np.array(mosaics.shape[-2:]) // sides), 2), np.int64)
        for (_, number, _, *corners), mosaic in tiles.items():
            scene = mosaics.scenes[number]
            rows, columns = _chunk_counts(mosaics, mosaic, scene, corners)
            some_rows, some_columns = np.flatnonzero(rows), np.flatnonzero(columns)
            counts = np.outer(rows[some_rows], columns[some_columns])[..., None]
            sizes = [padded(scene.format.chunk_bytes), scene.format.encoded_bytes]
            total[np.ix_(some_rows, some_columns)] += counts * sizes
        most = np.maximum(most, total.max(axis=(0, 1)))
    return int(most[0]), int(most[1])


def _chunk_counts(mosaics: Mosaics, mosaic: Mosaic, scene: Scene, corners: Sequence[int]) -> Iterator[Any]:
    """Along y and then x: for each chunk of the variable, at most how many chunks of a tile it needs."""
    target, lengths = mosaics.target, scene.y_first(scene.opener.layout.chunks)
    for axis, (line, own) in enumerate([(target.y, mosaic.grid.y), (target.x, mosaic.grid.x)]):
        side, first, end = mosaics.chunks[axis - 2], corners[axis], corners[axis + BOTTOM - TOP]
        starts = np.arange(0, line.length, side)
        if mosaic.is_warped:  # An estimate for all its tiles, which only the host's budget rests on.
            yield np.full(
                len(starts), math.ceil(min(side / mosaic.scales[axis], end - first) / lengths[axis]) + 1
            )
            continue
        edges = (
            line.corner
            + (line.first + np.array([starts, np.minimum(starts + side, line.length)])) * line.step
        )
        low, high = np.sort(own.positions(edges), axis=0)
        margin = 0 if mosaic.grid is target else 2 + 1 / mosaic.scales[axis]
        low, high = np.maximum(np.round(low - margin), first), np.minimum(np.round(high + margin), end)
        counts = (high - 1 - first) // lengths[axis] - (low - first) // lengths[axis] + 1
        yield np.where(high > low, counts, 0).astype(np.int64)
