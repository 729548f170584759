"""Maps as one cloud-optimised GeoTIFF, with a named band for each variable, date and class."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, StorageError, choices, require
from headrace.exporters.blocks import Advance, read_blocks
from headrace.formats.places.crs import crs_name
from headrace.formats.places.labels import layer_names
from headrace.formats.places.map_grid import EVEN_PIXELS, MapAxis, MapGrid, find_grid
from headrace.source import Source, Variable
from headrace.units import MiB

MOST_BANDS = 4096
"""A tile holds every band, and GDAL needs several tiles in memory."""
MOST_SHIFT_PIXELS = 0.25
"""How far a pixel may move when an uneven axis, such as a Gaussian grid's, is written with even steps."""
_TILE_BYTES = 8 * MiB
_CACHE_BYTES = 64 * MiB
_THREADS = 4


def write_geotiff(
    source: Source, variables: Sequence[Variable], path: Path, advance: Advance, chosen: Sequence[str] = ()
) -> dict[str, Any]:
    """GDAL makes a COG only by copying, so the bands first go to a plain file beside `path`.

    `chosen` names the variables and the single bands to write, in order. By default all are written.
    """
    rasterio, files = require("rasterio", "geo"), require("rasterio.shutil", "geo")
    grid = _common_grid(source, variables)
    names = [layer_names(source, variable, grid.dims) for variable in variables]
    numbers = _band_numbers(variables, names, chosen)
    count = int(max(each.max() for each in numbers))
    if count > MOST_BANDS:
        raise InputError(
            f"The GeoTIFF would have {count:,} bands, and the limit is {MOST_BANDS:,}. "
            "Export to .nc, or choose fewer with --variables."
        )
    dtype, nodata = _band_type(variables)
    side = next((n for n in (512, 256) if n * n * count * dtype.itemsize <= _TILE_BYTES), 128)
    west, north = grid.x.span[0], grid.y.span[1]
    profile = {
        "width": grid.x.size,
        "height": grid.y.size,
        "count": count,
        "dtype": dtype.name,
        "nodata": nodata,
        "crs": grid.crs and grid.crs.to_wkt(),
        "transform": rasterio.Affine(abs(grid.x.step), 0, west, 0, -abs(grid.y.step), north),
    }
    layout = {"tiled": True, "blockxsize": side, "blockysize": side, "interleave": "band", "bigtiff": "yes"}
    try:
        with (
            rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES),
            tempfile.TemporaryDirectory(prefix=".headrace-export-", dir=path.parent) as folder,
        ):
            plain, finished = Path(folder, "plain.tif"), Path(folder, "finished.tif")
            with rasterio.open(plain, "w", "GTiff", photometric="minisblack", **profile, **layout) as file:
                for variable, own_names, own_numbers in zip(variables, names, numbers, strict=True):
                    _describe_bands(file, own_numbers, variable, own_names)
                    _write_bands(file, own_numbers, source, variable, grid, advance)
                bands = list(file.descriptions)
            files.copy(
                plain,
                finished,
                driver="COG",
                compress="deflate",
                predictor="yes",
                blocksize=side,
                resampling="nearest",  # An average of classes would be another class.
                bigtiff="if_safer",
                num_threads=_THREADS,
            )
            if finished.with_suffix(".tif.aux.xml").exists():
                raise InputError(f"A GeoTIFF cannot hold the CRS {grid.crs.name!r}. Export to .nc.")
            finished.replace(path)
    except (rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
        raise StorageError(
            f"GDAL could not write the GeoTIFF: {error.__cause__ or error}. Check the free space in {path.parent}."
        ) from error
    return {"bands": bands, "type": dtype.name, "crs": grid.crs and crs_name(grid.crs)}


def _band_numbers(
    variables: Sequence[Variable], names: Sequence[list[str]], chosen: Sequence[str]
) -> list[NDArray[Any]]:
    """For each map of each variable, its band from 1, or 0 if it is left out."""
    numbers, count = [np.zeros(len(own), int) for own in names], 0
    for name in chosen or [variable.name for variable in variables]:
        is_known = False
        for variable, own_names, own_numbers in zip(variables, names, numbers, strict=True):
            is_meant = (np.array(own_names) == name) | (name == variable.name)
            new = np.flatnonzero(is_meant & (own_numbers == 0))
            own_numbers[new] = count + 1 + np.arange(len(new))
            count, is_known = count + len(new), is_known or bool(is_meant.any())
        if not is_known:
            raise InputError(
                f"There is no band {name!r}. {choices(name, [each for own in names for each in own])}"
            )
    return numbers


def _common_grid(source: Source, variables: Sequence[Variable]) -> MapGrid:
    grid, *others = (find_grid(source, variable) for variable in variables)
    for other in others:
        if not grid.lies_as(other) or grid.dims != other.dims:
            raise InputError(
                f"{grid.name!r} and {other.name!r} are on different grids. Export them apart, with --variables."
            )
    for axis in (grid.y, grid.x):
        _check_even(source, grid, axis)
    if grid.crs is None:
        source.warn(f"{grid.name!r} has no CRS, so a GIS cannot place the GeoTIFF on the Earth.")
    return grid


def _check_even(source: Source, grid: MapGrid, axis: MapAxis) -> None:
    shift = np.abs(axis.in_steps(axis.edges) - np.arange(axis.size + 1)).max()
    uneven = f"The steps of {grid.name!r} along {axis.dim!r} are uneven, and a GeoTIFF's are even"
    if shift > MOST_SHIFT_PIXELS:
        raise InputError(f"{uneven}: pixels would move by up to {shift:.1f} of their size. Export to .nc.")
    if shift > EVEN_PIXELS:
        source.warn(
            f"{uneven}, so pixels move by up to {shift:.0%} of their size. A .nc file keeps their places."
        )


def _band_type(variables: Sequence[Variable]) -> tuple[np.dtype[Any], float | None]:
    """The one type and nodata value of all bands. Whole numbers stay so where they agree on what is missing."""
    stored = {np.dtype(each.packing.view or each.dtype) for each in variables}
    missing = {each.packing.missing for each in variables}
    are_whole = all(dtype.kind in "biu" for dtype in stored) and not any(
        v.packing.rescales for v in variables
    )
    if are_whole and missing == {()}:
        return np.result_type(np.uint8 if stored == {np.dtype(bool)} else bool, *stored), None
    if are_whole and len(stored) == len(missing) == 1 and len(variables[0].packing.missing) == 1:
        return stored.pop(), variables[0].packing.missing[0]
    return np.result_type(np.float32, *(each.decoded_dtype for each in variables)), math.nan


def _describe_bands(file: Any, numbers: NDArray[Any], variable: Variable, names: Sequence[str]) -> None:
    for band, name in zip(numbers.tolist(), names, strict=True):
        if not band:
            continue
        file.set_band_description(band, name)
        if "units" in variable.attrs:
            file.set_band_unit(band, str(variable.attrs["units"]))


def _write_bands(
    file: Any, numbers: NDArray[Any], source: Source, variable: Variable, grid: MapGrid, advance: Advance
) -> None:
    """With north at the top and west on the left, whichever way the variable runs."""
    dtype, packing = np.dtype(file.dtypes[0]), variable.packing
    others = [dim for dim in variable.dims if dim not in grid.dims]
    order = [variable.dims.index(dim) for dim in (*others, *grid.dims)]
    sizes = [variable.sizes[dim] for dim in others]
    bands = numbers.reshape(sizes)
    for place, stored in read_blocks(source, variable, advance):
        *layers, rows, columns = (place[axis] for axis in order)
        own_bands = np.ravel(bands[tuple(layers)])
        if not own_bands.any():
            continue
        if dtype.kind == "f":
            values = packing.decode(stored, dtype)
        else:
            values = stored.view(packing.view or stored.dtype).astype(dtype, copy=False)
        values = values.transpose(order).reshape(-1, rows.stop - rows.start, columns.stop - columns.start)
        if grid.y.step > 0:
            values, rows = values[:, ::-1], _mirrored(rows, grid.y.size)
        if grid.x.step < 0:
            values, columns = values[:, :, ::-1], _mirrored(columns, grid.x.size)
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        file.write(values[own_bands > 0], own_bands[own_bands > 0].tolist(), window)


def _mirrored(side: slice, size: int) -> slice:
    return slice(size - side.stop, size - side.start)
