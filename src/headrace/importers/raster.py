"""GeoTIFF and NetCDF files to one Zarr store, stacked by band and date."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import zarr

from headrace.errors import DamagedChunkError, InputError
from headrace.settings import validated
from headrace.source import Coordinate, Variable
from headrace.sources.arrays import HeldValues, held_array
from headrace.sources.copying import copy_array
from headrace.sources.finding import find_files
from headrace.sources.opening import describe_rasters, raster_source
from headrace.sources.options import RasterOptions
from headrace.sources.rasters.describing import Description
from headrace.sources.rasters.variables import RasterOpener
from headrace.storage.group import Origin
from headrace.storage.writing.creation import compressors, consolidate, new_store
from headrace.storage.writing.tiles import strict_json, write_coordinates
from headrace.storage.zarr.notes import add_warnings, stored_warnings
from headrace.urls import Location, is_url

SIDE = 256
CHUNK_VALUES = 8 * SIDE * SIDE
"""Eight dates of a large raster: a column of such chunks, which `trend` needs at once, stays small."""
SHARD_CHUNKS = 32
"""Chunks side by side in one file."""
MOST_STEPS = 128
"""Dates in a chunk."""

Progress = Callable[[int, int | None], None]


def import_raster(
    files: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    nodata: float | None = None,
    scale: float | None = None,
    offset: float | None = None,
    variables: Sequence[str] | str | None = None,
    bbox: Sequence[float] | str | None = None,
    dates: str | None = None,
    align: str | None = None,
    like: str | Path | None = None,
    date_format: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Stack GeoTIFF, NetCDF and other raster files by band and date in a new store.

    Args:
        files: Files, patterns, or folders that are searched at any depth; on a disk or on a server.
        out: The path of the new store.
        nodata: A stored value that is missing, beside those that the files declare.
        scale: Replaces the files' own: physical = stored * scale + offset.
        offset: Replaces the files' own. The three leave class bands alone, and undated maps beside a series.
        variables: The only variables to copy.
        bbox: West, south, east and north, in degrees. Only the pixels that it touches are copied.
        dates: `FIRST/LAST`, both inclusive. Either may be a year or a month, or be left out.
        align: `nearest`, `bilinear` or `average`: how to put unlike grids on one. It also joins tiles of one date.
        like: A file or a store whose grid that is. By default it is the first scene's, widened to cover all.
        date_format: How the names spell their dates, as in `%d_%m_%Y`. The usual spellings need none.
        overwrite: Whether to replace a store that headrace wrote.
        progress: Is told how many values have been written, and of how many.

    Returns:
        A summary: `store`, the numbers of `files` and `dates`, the sizes of the `variables`, the name of the
        `crs`, `warnings`, and under `options` the variables that each of `nodata`, `scale` and `offset` applies
        to (None if none was given).

    Raises:
        InputError: A file cannot be read or is cut short, two files cannot be joined, or `out` exists.

    Example:
        >>> import_raster("scenes", "cube.zarr", nodata=0)["options"]
        {'nodata': ['B4', 'B5']}
    """
    out = Path(out).expanduser().absolute()
    found = _raster_files([files] if isinstance(files, str | Path) else files)
    given: dict[str, Any] = {
        "nodata": nodata,
        "scale": scale,
        "offset": offset,
        "variables": variables,
        "bbox": bbox,
    }
    given |= {"dates": dates, "align": align, "like": like, "date_format": date_format}
    options = validated(RasterOptions, {key: x for key, x in given.items() if x is not None}, "option")
    description = describe_rasters(found, options, None)
    arrays = _chosen(found, options, description)
    try:
        with new_store(out, overwrite=overwrite) as folder:
            warnings = _write_store(zarr.open_group(folder, mode="w"), arrays, description, progress)
            consolidate(folder)
    except DamagedChunkError as error:
        raise InputError(str(error)) from error
    sizes = {name: arrays[name].sizes for name in description.variables}
    return {
        "store": str(out),
        "files": len(found),
        "variables": sizes,
        "dates": description.dates,
        "crs": description.crs_name,
        "options": description.options or None,
        "warnings": list(dict.fromkeys([*description.contents.warnings, *warnings])),
    }


def _raster_files(places: Sequence[str | Path]) -> list[Location]:
    for place in (Location(place) for place in places):
        is_plain_path = not is_url(place) and not set(place) & set("*?[")
        if is_plain_path and not Path(place).expanduser().exists():
            raise InputError(f"There is no file {Path(place).expanduser().absolute()}. Check the path.")
    files = find_files(places) if places else []
    if not files:
        listed = ", ".join(map(Location, places)) or "an empty list"
        raise InputError(f"Found no GeoTIFF or NetCDF file in {listed}. Name the files, or a folder of them.")
    return list(dict.fromkeys(files))


def _chosen(
    files: Sequence[Location], options: RasterOptions, description: Description
) -> dict[str, Variable]:
    """Every array, as far as it lies in the box. The small ones are cut here, and the others as they are read."""
    source = raster_source(Origin(files[0]), options, description, None) if options.bbox else None
    variables = {}
    for name, array in description.contents.arrays.items():
        variable = Variable(
            name, name, array.shape, array.chunks, array.dtype, array.dims, array.attrs, opener=array.opener
        )
        if source:
            cut = source.variable(name)
            moved = {key: cut.attrs[key] for key in array.attrs.keys() & {"GeoTransform"}}
            variable = replace(variable, shape=cut.shape, window=cut.window, attrs={**array.attrs, **moved})
            if isinstance(array.opener, HeldValues):
                variable = replace(
                    variable, window=None, opener=held_array(source.read(cut), cut.dims).opener
                )
        variables[name] = variable
    return variables


def _write_store(
    group: zarr.Group, arrays: Mapping[str, Variable], description: Description, progress: Progress | None
) -> list[str]:
    """Returns the warnings that it stored with the variables."""
    held = {name: array for name, array in arrays.items() if isinstance(array.opener, HeldValues)}
    write_coordinates(group, {name: Coordinate(x.dims, x.opener.values, x.attrs) for name, x in held.items()})
    total = sum(math.prod(arrays[name].shape) for name in description.variables)
    warnings, done = [], 0

    def report(written: int) -> None:
        if progress:
            progress(done + written, total)

    for name in description.variables:
        array = arrays[name]
        target = _create(group, name, array)
        add_warnings(target, array.opener.warnings(copy_array(array, target, report)))
        warnings += stored_warnings(target.attrs)
        done += target.size
    return warnings


def _create(group: zarr.Group, name: str, array: Variable) -> Any:
    assert isinstance(array.opener, RasterOpener)
    layout = array.opener.layout
    steps, *others, rows, columns = array.shape if layout.is_stacked else (1, *array.shape)
    side = SIDE if steps > 2 else 2 * SIDE
    plane = min(rows, side), min(columns, side)
    depth = [min(steps, CHUNK_VALUES // math.prod(plane), MOST_STEPS)] if layout.is_stacked else []
    chunks = (*depth, *(1 for _ in others), *plane)
    across = min(-(-columns // plane[1]), SHARD_CHUNKS)
    return group.create_array(
        name,
        shape=array.shape,
        dtype=array.dtype,
        chunks=chunks,
        shards=(*chunks[:-1], across * chunks[-1]) if across > 1 else None,
        compressors=compressors(),
        fill_value=layout.encoding.gap,
        dimension_names=array.dims,
        attributes=strict_json(array.attrs),
    )
