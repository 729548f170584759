"""The tiles or strips of a TIFF's first image, as tifffile finds them."""

import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, require
from headrace.formats.rasters.blocks.index import BlockIndex, NoBlocks, grid_of, plain_values
from headrace.formats.rasters.files import RasterPath

BAND, Y, X = 0, 1, 2
_CODECS = {1: "none", 5: "lzw", 8: "deflate", 32946: "deflate", 50000: "zstd"}
_PLAIN_COLOURS = (0, 1, 2, 3)
"""Grey either way, RGB and palette. GDAL converts the others, such as YCbCr and CMYK, as it reads them."""
_PIXEL_INTERLEAVED = 1

# It remarks on tags that are of no use here, such as a nodata value that it cannot parse.
logging.getLogger("tifffile").addHandler(logging.NullHandler())
# That remark comes for each file with the usual nodata of -3.4e38, and a flow's log would show them all.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


def tiff_blocks(path: RasterPath) -> BlockIndex:
    """Its axes are band, y and x."""
    tifffile = require("tifffile", "geo")
    with path.open() as file:
        try:
            with tifffile.TiffFile(file, name=path.name) as tiff:
                return _blocks(tiff.pages.first, tiff.byteorder)
        except (NoBlocks, HeadraceError):
            raise
        except Exception as error:  # GDAL has opened the file, and is more forgiving.
            raise NoBlocks(f"has tags that tifffile cannot follow ({error})") from error


def _blocks(page: Any, byte_order: str) -> BlockIndex:
    _check_plain(page)
    dtype, codec = page.dtype.newbyteorder(byte_order), _CODECS[page.compression]
    bands, rows, columns = shape = page.samplesperpixel, page.imagelength, page.imagewidth
    is_interleaved = page.planarconfig == _PIXEL_INTERLEAVED and bands > 1
    plane = (page.tilelength, page.tilewidth) if page.is_tiled else (min(page.rowsperstrip, rows), columns)
    block = (bands if is_interleaved else 1, *plane)
    grid = grid_of(shape, block)
    # The tags' own values: tifffile would invent the sizes that a file lacks.
    names = ("TileOffsets", "TileByteCounts") if page.is_tiled else ("StripOffsets", "StripByteCounts")
    offsets, sizes = (np.array(page.tags[name].value, np.int64).reshape(grid) for name in names)
    if ((offsets == 0) & (sizes > 0)).any():
        raise NoBlocks("has blocks with a size but no place")
    whole = sizes[:, :-1] if grid[Y] > 1 and not page.is_tiled else sizes
    if codec == "none" and ((whole > 0) & (whole < math.prod(block) * dtype.itemsize)).any():
        raise NoBlocks("states too small a size for a block")
    if codec == "none" and not page.is_tiled and _lie_back_to_back(offsets, sizes, math.prod(shape), dtype):
        if not is_interleaved:
            return plain_values(shape, dtype, int(offsets.flat[0]))
        by_rows = plain_values((1, rows, columns * bands), dtype, int(offsets.flat[0]))
        if by_rows.block[X] == columns * bands:
            return replace(by_rows, shape=shape, block=(bands, by_rows.block[Y], columns), order=(Y, X, BAND))
    return BlockIndex(
        shape=shape,
        block=block,
        order=(Y, X, BAND) if is_interleaved else (BAND, Y, X),
        offsets=offsets,
        sizes=sizes,
        dtype=dtype,
        codec=codec,
        predictor=1 if codec == "none" else int(page.predictor),
        open_axis=Y,
        ends_short=not page.is_tiled,
    )


def _check_plain(page: Any) -> None:
    if page.compression not in _CODECS:
        raise NoBlocks(f"is compressed with {getattr(page.compression, 'name', page.compression)}")
    if page.dtype is None or page.bitspersample != 8 * page.dtype.itemsize or page.dtype == np.float16:
        raise NoBlocks(f"has values of {page.bitspersample} bits")
    if page.photometric not in _PLAIN_COLOURS:
        raise NoBlocks(f"has {getattr(page.photometric, 'name', page.photometric)} colours")
    if page.fillorder != 1 or page.imagedepth != 1:
        raise NoBlocks("has its bits reversed, or is a volume")
    if page.predictor not in (1, 2, 3) or (page.predictor == 3 and page.dtype.kind != "f"):
        raise NoBlocks(f"has the predictor {int(page.predictor)}")


def _lie_back_to_back(offsets: Any, sizes: Any, values: int, dtype: np.dtype[Any]) -> bool:
    """Such strips, which may be one for each row or one for the whole image, are cut anew."""
    offsets, sizes = offsets.ravel(), sizes.ravel()
    return bool(sizes.sum() == values * dtype.itemsize and (offsets[1:] == (offsets + sizes)[:-1]).all())
