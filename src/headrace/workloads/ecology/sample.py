"""The values of maps at points."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from headrace.errors import InputError, choices
from headrace.formats.dates import time_dims
from headrace.formats.places.labels import labels_along, layer_names
from headrace.formats.places.map_grid import MapGrid, data_variables, find_grid, is_map
from headrace.formats.places.points import Points, locate, read_points
from headrace.outputs import ByKey, Partial, Sum
from headrace.source import Packing, Source, Variable
from headrace.storage.picked_chunks import picked_chunks
from headrace.workload import Batch, BlockTable, Columns, Finished, Input, Plan, Room, Workload
from headrace.workloads.ecology.grids import compare_coordinates
from headrace.workloads.ecology.places.parameters import CrsName, Name
from headrace.workloads.ecology.rasters import VariableName, as_list, find_variable

MOST_COLUMNS = 10_000
TILE, TIME = "chunk with points", "time"
"""The split dimensions. A tile is a place at which every variable has one chunk."""
_BLOCK_VALUES = 1 << 18

Indexes = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class _Map:
    """One variable, and where the points lie in it."""

    variable: Variable
    grid: MapGrid
    time: str | None
    rows: Indexes
    columns: Indexes

    @property
    def bands(self) -> tuple[str, ...]:
        """The dimensions that become columns."""
        return tuple(dim for dim in self.variable.dims if dim not in (*self.grid.dims, self.time))

    @property
    def chunk_shape(self) -> tuple[int, int]:
        height, width = (self.variable.chunks[self.variable.dims.index(dim)] for dim in self.grid.dims)
        return height, width

    def chunks_and_pixels(self, points: Indexes) -> tuple[Indexes, Indexes]:
        """Each point's chunk, and its pixel there. One that lies outside takes any other's, to be dropped later."""
        rows, columns = self.rows[points], self.columns[points]
        stand_in = self.rows.argmax()
        rows = np.where(rows < 0, max(self.rows[stand_in], 0), rows)
        columns = np.where(columns < 0, max(self.columns[stand_in], 0), columns)
        if window := self.variable.window:
            y, x = map(self.variable.dims.index, self.grid.dims)
            rows, columns = window.stored(y, rows), window.stored(x, columns)
        height, width = self.chunk_shape
        return np.stack([rows // height, columns // width], axis=1), rows % height * width + columns % width


@dataclass(frozen=True, eq=False)
class _Values:
    """What `compute` and `finish` need of one variable."""

    pixels: Indexes
    """Within its chunk, for each point that is read, tile by tile."""
    is_inside: NDArray[np.bool_]
    """For each point of the file."""
    names: list[str]
    has_time: bool
    stored_dtype: np.dtype[Any]
    packing: Packing


@dataclass(frozen=True, eq=False)
class _Sampling:
    values: dict[str, _Values]
    starts: Indexes
    """Where each tile's points begin among those that are read, and where the last tile's end."""
    ranks: Indexes
    """For those points, their number in the file's order, counting only points that are read."""
    is_read: NDArray[np.bool_]
    own_columns: Columns
    dates: Mapping[str, NDArray[Any]]
    """The column of dates under its name, if there is one."""

    @property
    def date_count(self) -> int:
        return prod(map(len, self.dates.values()))


class Sample(Workload):
    """The values of maps at points, such as the climate where a species was seen.

    Result:
        A table in the points' order: their own columns, then each variable's value, with a row for each date.
        A point outside the map has NaN.

    Raises:
        InputError: The points cannot be read, lack a CRS or have swapped coordinates, or a variable is no map.

    Example:
        >>> _ = Path("sites.csv").write_text("site,lon,lat\\nbog,6.1,49.8\\n")
        >>> result = headrace.run(Sample(points="sites.csv"), "elevation.zarr", "out")
        >>> result.table().column_names
        ['site', 'lon', 'lat', 'elevation']
    """

    points: Path
    """A CSV file or workbook with longitude and latitude columns, a download from GBIF, or a vector file."""
    variables: Annotated[tuple[VariableName, ...] | None, BeforeValidator(as_list), Field(min_length=1)] = (
        None
    )
    """The maps to read; by default all, or in a chain those of the workload before. One may lie in another store or
    file, on any grid."""
    x_column: Name | None = None
    """The column of longitudes or eastings, where its name is not a usual one."""
    y_column: Name | None = None
    """The column of latitudes or northings."""
    crs: CrsName | None = None
    """The points' CRS, such as EPSG:32633. By default a vector file's own, and degrees for a table."""
    layer: Name | None = None
    """The layer or sheet, in a file that has several."""
    encoding: str | None = None
    """Of a text file that is not UTF-8, UTF-16 or Windows-1252."""

    def plan(self, source: Source) -> Plan:
        options = self.model_dump(include={"x_column", "y_column", "crs", "layer", "encoding"})
        points = read_points(self.points, **options, warn=source.warn)
        maps = _located(source, self._variables(source), points)
        # Batches follow the first input, which must have every split dimension.
        main = min(maps.values(), key=lambda each: (each.time is None, prod(each.chunk_shape)))
        is_read = np.logical_or.reduce([each.rows >= 0 for each in maps.values()])
        is_read[0] |= not is_read.any()  # A job reads at least one chunk.
        read = np.flatnonzero(is_read)
        ordered = dict(sorted(maps.items(), key=lambda item: item[1] is not main))
        inputs, pixels, ranks, starts = _by_tile(source, ordered, read)
        names = _column_names(source, maps)
        values = {
            key: _Values(
                pixels[key],
                each.rows >= 0,
                names[key],
                bool(each.time),
                each.variable.dtype,
                each.variable.packing,
            )
            for key, each in maps.items()
        }
        dates = {main.time: labels_along(source, main.variable, main.time)} if main.time else {}
        own_columns = _apart(source, points, {*dates, *(name for each in names.values() for name in each)})
        sampling = _Sampling(values, starts, ranks, is_read, own_columns, dates)
        row_bytes = 8 * (1 + sum(map(len, names.values())))
        rows, most_in_a_tile = len(read) * sampling.date_count, int(np.diff(starts).max())

        def check_room(room: Room) -> None:
            if len(is_read) * sampling.date_count * row_bytes > room.disk_bytes:
                raise InputError(
                    f"{len(is_read):,} points on {sampling.date_count:,} dates give a larger table than the disk "
                    "has room for. Take fewer points, variables or dates."
                )

        return Plan(
            inputs,
            (TILE, TIME) if dates else (TILE,),
            {"values": ByKey(*(Sum() for _ in maps))},
            context=sampling,
            attrs={
                "value": "that of the pixel which holds the point",
                "missing": "NaN, also outside the map",
            },
            compute_scratch=0.0,
            core_bytes_per_second=2e9,
            partial_bytes=lambda positions: 2 * row_bytes * min(rows, positions * most_in_a_tile),
            finish_in_slices=True,
            check_room=check_room,
        )

    def _variables(self, source: Source) -> list[Variable]:
        if self.variables is not None:
            return [find_variable(source, name) for name in dict.fromkeys(self.variables)]
        arrays = [each for each in data_variables(source) if each.dtype.kind in "biuf"]
        maps = [each for each in arrays if is_map(source, each)]
        givers = {each.derived_from[0] for each in maps if each.derived_from}
        if len(givers) == 1:
            return [each for each in maps if each.derived_from]
        if not givers:
            return maps or [source.variable()]
        try:
            return [source.variable()]
        except InputError:
            given = [each.name for each in maps if each.derived_from]
            raise InputError(f"Name the maps to sample, with -p variables=... {choices('', given)}") from None

    def compute(self, batch: Batch) -> dict[str, Any]:
        """Each pair of a point and a date is a key that one batch gives, so merging only puts them in order."""
        sampling: _Sampling = batch.context
        tiles, dates = batch.region[TILE], batch.region.get(TIME, slice(0, 1))
        starts = sampling.starts[tiles.start : tiles.stop + 1]
        points = slice(starts[0], starts[-1])
        tile_of_point = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        keys = sampling.ranks[points, None] * sampling.date_count + np.arange(dates.start, dates.stop)
        found = [keys.reshape(-1)]
        for key, values in sampling.values.items():
            chunks, band_count = batch[key], len(values.names)
            date_count = keys.shape[1] if values.has_time else 1
            planes = tile_of_point[:, None] * date_count + np.arange(keys.shape[1]) % date_count
            planes = planes[:, :, None] * band_count + np.arange(band_count)
            places = planes * prod(chunks.shape[-2:]) + values.pixels[points, None, None]
            found.append(chunks.reshape(-1).take(batch.xp.asarray(places.reshape(-1, band_count))))
        return {"values": tuple(found)}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        sampling: _Sampling = plan.context
        count, inside = len(sampling.is_read), [each.is_inside for each in sampling.values.values()]
        table = BlockTable(count * sampling.date_count, lambda: _blocks(sampling, merged["values"][1:]))
        facts = {"points": count, "points_inside": int(np.logical_or.reduce(inside).sum())}
        without, looked_at = _points_without_values(sampling, merged["values"][1:])
        if 2 * without <= looked_at:
            return Finished(table, facts)
        warning = (
            f"{without:,} of {'the first ' * (looked_at < facts['points_inside'])}{looked_at:,} points on the map lie "
            "where it has no value, as it may have none at sea. Check that longitude and latitude are not swapped."
        )
        return Finished(table, facts, [warning])


def _located(source: Source, variables: list[Variable], points: Points) -> dict[str, _Map]:
    maps: list[_Map] = []
    for variable in variables:
        if variable.dtype.kind not in "biuf":
            raise InputError(f"{variable.name!r} holds {variable.dtype}. Choose variables of real numbers.")
        grid = find_grid(source, variable)
        twin = next((each for each in maps if each.grid.lies_as(grid)), None)
        rows, columns = (twin.rows, twin.columns) if twin else locate(points, grid, source.warn)
        time = next((dim for dim in time_dims(source, variable) if dim not in grid.dims), None)
        maps.append(_Map(variable, grid, time, rows, columns))
    return {str(number): each for number, each in enumerate(maps)}


def _by_tile(
    source: Source, maps: Mapping[str, _Map], read: Indexes
) -> tuple[dict[str, Input], dict[str, Indexes], Indexes, Indexes]:
    """The inputs; and for the points in tile order, their pixels, their ranks, and where each tile's begin."""
    views, chunk_of_point, pixels = {}, {}, {}
    for key, each in maps.items():
        chunks, pixels[key] = each.chunks_and_pixels(read)
        across = chunks[:, 1].max() + 1
        numbers, chunk_of_point[key] = np.unique(chunks[:, 0] * across + chunks[:, 1], return_inverse=True)
        view = picked_chunks(
            each.variable, each.grid.dims, np.stack(np.divmod(numbers, across), axis=1), TILE
        )
        views[key] = view.named(*(TIME if dim == each.time else dim for dim in view.dims))
    ranks = np.lexsort(list(chunk_of_point.values())[::-1])
    is_first = np.logical_or.reduce(
        [np.diff(each[ranks], prepend=-1) != 0 for each in chunk_of_point.values()]
    )
    firsts, main = np.flatnonzero(is_first), next(iter(maps.values()))
    inputs = {}
    for key, each in maps.items():
        select = {TILE: chunk_of_point[key][ranks[firsts]]} | _matching_dates(source, main, each)
        order = (TILE, *([TIME] if each.time else []), *each.bands, *each.grid.dims)
        inputs[key] = Input(views[key], order=order, select=select)
    return inputs, {key: each[ranks] for key, each in pixels.items()}, ranks, np.append(firsts, len(read))


def _matching_dates(source: Source, main: _Map, other: _Map) -> dict[str, Any]:
    """The `select` that puts the other's dates in the main variable's order."""
    if other.time is None or other is main:
        return {}
    is_alike = other.time == main.time and other.variable.sizes[other.time] == main.variable.sizes[other.time]
    select, differing = compare_coordinates(source, main.variable, other.variable)
    if not is_alike or other.time in differing:
        raise InputError(
            f"{main.variable.name!r} and {other.variable.name!r} have different dates, and a row has one date. "
            "Sample them apart, with -p variables=..."
        )
    return {TIME: select[other.time]} if other.time in select else {}


def _column_names(source: Source, maps: Mapping[str, _Map]) -> dict[str, list[str]]:
    count = sum(prod(each.variable.sizes[dim] for dim in each.bands) for each in maps.values())
    if count > MOST_COLUMNS:
        raise InputError(
            f"The table would have {count:,} columns of values, and the limit is {MOST_COLUMNS:,}. "
            "Choose fewer with -p variables=..., or give a long dimension dates, so that it becomes rows."
        )
    names, taken = {}, set[str]()
    for key, each in maps.items():
        others = tuple(dim for dim in each.variable.dims if dim not in each.bands)
        names[key] = [_unused(name, taken) for name in layer_names(source, each.variable, others)]
    return names


def _unused(name: str, taken: set[str]) -> str:
    """The name, with a number after it if it is taken. It is then taken too."""
    free = next(
        each for each in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 3))) if each not in taken
    )
    taken.add(free)
    return free


def _apart(source: Source, points: Points, taken: set[str]) -> Columns:
    """The points' own columns. The maps keep their names, by which `predict` finds a model's features."""
    clashing = [name for name in points.columns if name in taken]
    taken = taken | points.columns.keys()
    renamed = {name: _unused(f"{name}_of_point", taken) for name in clashing}
    for old, new in renamed.items():
        source.warn(
            f"The column {old!r} of {points.path} is called {new!r}, since the map has that name too."
        )
    return {renamed.get(name, name): values for name, values in points.columns.items()}


def _points_without_values(sampling: _Sampling, arrays: Partial) -> tuple[int, int]:
    """How many of the first points on the map have no value at all, and how many were looked at.

    Swapped coordinates still lie on a map of the whole Earth, but most of them then lie at sea.
    """
    width = sampling.date_count * sum(len(each.names) for each in sampling.values.values())
    points = np.flatnonzero(sampling.is_read)[: max(_BLOCK_VALUES // max(width, 1), 1)]
    is_inside, has_value = np.zeros((2, len(points)), bool)
    for values, array in zip(sampling.values.values(), arrays, strict=True):
        stored = array[: len(points) * sampling.date_count].astype(values.stored_dtype)
        is_missing = np.isnan(values.packing.decode(stored, np.float64)).reshape(len(points), -1)
        is_inside |= values.is_inside[points]
        has_value |= values.is_inside[points] & ~is_missing.all(axis=1)
    return int((is_inside & ~has_value).sum()), int(is_inside.sum())


def _blocks(sampling: _Sampling, arrays: Partial) -> Iterator[Columns]:
    """`arrays` have a row for each date of each point that was read, and may lie on disk."""
    date_count = sampling.date_count
    read_before: Indexes = np.cumsum(sampling.is_read) - sampling.is_read
    width = len(sampling.own_columns) + sum(len(each.names) for each in sampling.values.values())
    step, total = max(_BLOCK_VALUES // width, 256), len(sampling.is_read) * date_count
    for start in range(0, total, step):
        points, dates = np.divmod(np.arange(start, min(start + step, total)), date_count)
        is_read = sampling.is_read[points]
        keys = (read_before[points] * date_count + dates)[is_read]
        stretch = slice(int(keys[0]), int(keys[-1]) + 1) if len(keys) else slice(0, 0)
        block = {name: values[points] for name, values in sampling.own_columns.items()}
        block |= {name: labels[dates] for name, labels in sampling.dates.items()}
        for values, array in zip(sampling.values.values(), arrays, strict=True):
            dtype = np.promote_types(values.packing.decoded_dtype(values.stored_dtype), np.float32)
            found = np.full((len(points), len(values.names)), np.nan, dtype)
            found[is_read] = values.packing.decode(array[stretch].astype(values.stored_dtype), dtype)
            found[~values.is_inside[points]] = np.nan
            block |= dict(zip(values.names, found.T, strict=True))
        yield block
