"""Making a chunk from the chunks of its scenes, on the host and on a GPU. Both give the same bits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from headrace.errors import require
from headrace.formats.places.axes import Floats
from headrace.kernels import CudaSource, c_type
from headrace.sources.rasters.aligned.lattice import Grid
from headrace.sources.rasters.aligned.mosaics import Recipe, Sheet
from headrace.sources.rasters.aligned.taps import FIRST, NEAREST, WEIGHTS
from headrace.storage.reader import Table
from headrace.workload import Array

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS = 256
_PIXELS_PER_BLOCK = 2**12
_WARP_ERROR_PIXELS = 0.001
_BAND_VALUES = 2**16
"""NumPy weights about so many of a scene's values at a time, and they stay in the processor's cache."""

Values = NDArray[Any]


def resample_on_host(recipe: Recipe, scenes: Mapping[int, Sequence[Values]], out: Values, gap: Any) -> None:
    """`scenes` has each chunk that the recipe names, flat. `out` is (planes, rows, columns)."""
    out[...] = gap
    target, last_plane = recipe.target, -1
    for sheet in recipe.sheets:
        plane = out[sheet.plane, : target.y.length, : target.x.length]
        resample = _warped if sheet.mosaic.is_warped else _resampled
        values = resample(_pasted(sheet, scenes, gap), sheet, target, gap)
        np.copyto(plane, values, where=_is_gap(plane, gap) if sheet.plane == last_plane else True)
        last_plane = sheet.plane


def _is_gap(values: Values, gap: Any) -> NDArray[np.bool_]:
    return np.asarray(values == gap if gap == gap else np.isnan(values))


def _pasted(sheet: Sheet, scenes: Mapping[int, Sequence[Values]], gap: Any) -> Values:
    """The sheet's window, and after it a row and a column of gaps that stand for all beyond it."""
    (top, bottom), (left, right) = sheet.window
    image = np.full((bottom - top + 1, right - left + 1), gap)
    may_overlap = len(sheet.mosaic.tiles) > 1
    for patch in sheet.patches:
        place = image[patch.top - top : patch.bottom - top, patch.left - left : patch.right - left]
        strides = patch.row_stride * image.itemsize, patch.column_stride * image.itemsize
        values = as_strided(scenes[patch.scene][patch.chunk][patch.offset :], place.shape, strides)
        np.copyto(place, values, where=_is_gap(place, gap) if may_overlap else True)
    return image


def _resampled(image: Values, sheet: Sheet, target: Grid, gap: Any) -> Values:
    down, across = sheet.mosaic.taps(target)
    rows, columns = (
        _inside(table[:, NEAREST], ends) for table, ends in zip((down, across), sheet.window, strict=True)
    )
    if sheet.mosaic.method == "nearest":
        return _taken(_taken(image, rows, 0), columns, 1)
    values = np.empty((len(down), len(across)), image.dtype)
    band = max(_BAND_VALUES * len(down) // max(image.size, values.size), 8)
    for first in range(0, len(down), band):
        values[first : first + band] = _weighted(image, down[first : first + band], across, sheet)
    if sheet.mosaic.method == "bilinear":
        values[np.isnan(_taken(_taken(image, rows, 0), columns, 1))] = gap
    return values


def _inside(positions: Floats, ends: tuple[int, int]) -> Table:
    """Positions in a pasted image, where the last stands for any outside."""
    start, stop = ends
    return np.where((start <= positions) & (positions < stop), positions - start, stop - start).astype(
        np.int64
    )


def _taken(image: Values, positions: Table, axis: int) -> Values:
    if (np.diff(positions) == 1).all():
        return image[(slice(None),) * axis + (slice(positions[0], positions[-1] + 1),)]
    return image.take(positions, axis)


def _weighted(image: Values, down: Floats, across: Floats, sheet: Sheet) -> Floats:
    """The weighted mean of the values that are not NaN, summed along x and then along y, as the kernel does."""
    used, rows = np.unique(_weighted_positions(down, sheet.window[0]), return_inverse=True)
    rows, columns = rows.reshape(len(down), -1), _weighted_positions(across, sheet.window[1])
    values = image[used].astype(np.float64)
    is_present = ~np.isnan(values)
    values[~is_present] = 0
    sums = []
    with np.errstate(invalid="ignore", over="ignore"):
        for term in (values, is_present):
            along_x = np.zeros((len(term), len(across)))
            for positions, weights in zip(columns.T, across[:, WEIGHTS:].T, strict=True):
                along_x += term.take(positions, 1) * weights
            total = np.zeros((len(down), len(across)))
            for positions, weights in zip(rows.T, down[:, WEIGHTS:].T, strict=True):
                total += along_x[positions] * weights[:, None]
            sums.append(total)
        return np.where(sums[1] > 0, sums[0] / sums[1], np.nan)


def _weighted_positions(table: Floats, ends: tuple[int, int]) -> Table:
    """A pixel without weight is not looked at, since it may be infinite."""
    weights = table[:, WEIGHTS:]
    return _inside(np.where(weights > 0, table[:, FIRST, None] + np.arange(weights.shape[1]), math.inf), ends)


def _warped(image: Values, sheet: Sheet, target: Grid, gap: Any) -> Values:
    rasterio, vrt = require("rasterio", "geo"), require("rasterio.vrt", "geo")
    grid, ((top, _), (left, _)) = sheet.mosaic.grid, sheet.window
    place = replace(grid, y=grid.y._replace(first=top), x=grid.x._replace(first=left))

    def profile(on: Grid, height: int, width: int) -> dict[str, Any]:
        transform = rasterio.Affine.from_gdal(*on.transform)
        return {"transform": transform, "height": height, "width": width, "nodata": gap.item()}

    warping = {
        "src_crs": grid.crs,  # A GeoTIFF cannot hold every CRS.
        "crs": target.crs,
        "resampling": rasterio.enums.Resampling[sheet.mosaic.method],
        "tolerance": _WARP_ERROR_PIXELS,
        # GDAL would estimate these for each block, and the blocks would show in the result.
        "YSCALE": sheet.mosaic.scales[0],
        "XSCALE": sheet.mosaic.scales[1],
        **profile(target, target.y.length, target.x.length),
    }
    with rasterio.MemoryFile() as file:  # rasterio warps only a dataset that is open for reading.
        with file.open(driver="GTiff", count=1, dtype=image.dtype, **profile(place, *image.shape)) as scene:
            scene.write(image, 1)
        with file.open() as scene, vrt.WarpedVRT(scene, **warping) as warped:
            return np.asarray(warped.read(1))


def kernel_tables(
    recipes: Sequence[Recipe], planes_each: int, start_of: Callable[[int, int, int], int]
) -> tuple[Table, list[int]]:
    """The planes, sheets, patches and taps of resampling.cu as one array, and where the last three begin.

    `start_of(recipe, scene, chunk)` gives the place, in values, of a chunk that a recipe names.
    """
    planes = np.zeros((len(recipes) * planes_each, 4), np.int64)
    sheets: list[list[int]] = []
    patches: list[list[int]] = []
    tables: list[Table] = []
    known: dict[Any, list[int]] = {}
    words = 0
    for number, recipe in enumerate(recipes):
        for sheet in recipe.sheets:
            mosaic, plane = sheet.mosaic, planes[number * planes_each + sheet.plane]
            first_sheet = plane[0] if plane[1] else len(sheets)
            plane[:] = first_sheet, len(sheets) + 1, recipe.target.y.length, recipe.target.x.length
            key = mosaic.grid, mosaic.method, recipe.target
            if key not in known:
                known[key] = []
                for table in mosaic.taps(recipe.target):
                    known[key] += [words, table.shape[1] - WEIGHTS]
                    tables.append(table.ravel().view(np.int64))
                    words += table.size
            ends = len(patches), len(patches) + len(sheet.patches)
            sheets.append([*ends, *known[key], mosaic.method != "average"])
            patches += [[start_of(number, x.scene, x.chunk) + x.offset, *x[3:]] for x in sheet.patches]
    parts = [np.array(rows, np.int64).ravel() for rows in (planes, sheets, patches)]
    return np.concatenate([*parts, *tables]), np.cumsum([len(part) for part in parts]).tolist()


def resample_on_gpu(tables: tuple[Table, list[int]], scenes: Array, out: Array, gap: Any) -> None:
    """`scenes` has the bytes of the scenes' chunks. `out` is (planes, rows, columns)."""
    import cupy

    # One upload, because each waits its turn behind the readers' slabs.
    words, (planes, rows, columns) = cupy.asarray(tables[0]), out.shape
    grid = planes, min(-(-rows * columns // _PIXELS_PER_BLOCK), 1024)
    arguments = words, *tables[1], scenes, out, rows, columns, gap
    CUDA.launch("resample", grid, THREADS, arguments, VALUE=c_type(out.dtype))
