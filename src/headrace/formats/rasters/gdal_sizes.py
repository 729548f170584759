"""Refusing files that are cut short, in the formats where GDAL does not notice it.

GDAL fills the lost end of an ENVI, PCRaster, PCIDSK or NetCDF-3 file with zeros. It passes over a lost tag or
mask of a TIFF, the last message of a GRIB file, and a side file that it cannot read. In the other formats the
reading fails.
"""

from typing import Any, BinaryIO

import numpy as np

from headrace.errors import InputError
from headrace.formats import netcdf3
from headrace.formats.rasters.files import TIFF_SIGNATURES, RasterPath

_TIFF_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 16: 8, 17: 8}
_TIFF_BLOCK_TAGS = {273: 279, 324: 325}
"""The tag that holds the offsets of the strips or tiles, and the tag that holds their sizes."""
_PCRASTER_HEADER_BYTES = 256
_PCIDSK_BLOCK_BYTES = 512
_MOST_PADDING_BYTES = 65536
_NOTES_ENDINGS = (b"</PAMDataset>", b"<PAMDataset/>", b"<PAMDataset />")


def check_file_and_side_files(path: RasterPath) -> None:
    """The checks that need no open dataset. They come first, since they name the cause better than GDAL."""
    signature = path.signature()
    if signature in netcdf3.SIGNATURES:
        netcdf3.refuse_if_cut_short(path.on_disk())
    _check_tiff(path)
    if signature == b"GRIB":
        _check_grib(path)
    mask_path, notes_path = path.side(".msk"), path.side(".aux.xml")
    if mask_path:
        _check_size(mask_path, len(TIFF_SIGNATURES[0]))
        _check_tiff(mask_path)
    if notes_path and not _last_bytes(notes_path).endswith(_NOTES_ENDINGS):
        raise InputError(
            f"{notes_path} is cut short. It may hold the nodata value, scale or grid of {path.name}. "
            "Copy it again, or remove it."
        )


def check_dataset(path: RasterPath, dataset: Any) -> None:
    """The checks for which GDAL has read the header."""
    value_bytes = dataset.width * dataset.height * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
    if dataset.driver == "ENVI":
        header = dataset.tags(ns="ENVI")
        if header.get("file_compression", "0") == "0":
            _check_size(path, int(header.get("header_offset", 0)) + value_bytes)
    elif dataset.driver == "PCRaster":
        _check_size(path, _PCRASTER_HEADER_BYTES + value_bytes)
    elif dataset.driver == "PCIDSK":
        with path.open() as file:
            blocks = int(file.read(32)[16:])
        _check_size(path, blocks * _PCIDSK_BLOCK_BYTES)


def _check_size(path: RasterPath, needed_bytes: int) -> None:
    file_bytes = path.size_bytes
    if file_bytes < needed_bytes:
        raise InputError(
            f"Cannot read {path}: it is cut short. It has {file_bytes:,} bytes, and its header describes at "
            f"least {needed_bytes:,}. Download or copy it again."
        )


def _last_bytes(path: RasterPath) -> bytes:
    """The end of a file, without the padding that some writers add."""
    with path.open() as file:
        file.seek(max(0, path.size_bytes - _MOST_PADDING_BYTES))
        return file.read().rstrip(b"\0\r\n\t\x03 ")


def _check_grib(path: RasterPath) -> None:
    if not _last_bytes(path).endswith(b"7777"):
        raise InputError(
            f"Cannot read {path}: it is cut short inside its last GRIB message. Download or copy it again."
        )


def _check_tiff(path: RasterPath) -> None:
    with path.open() as file:
        signature = file.read(4)
        if signature in TIFF_SIGNATURES:
            _TiffChecker(path, file, signature).check()


class _TiffChecker:
    """Follows the chain of a TIFF's images, and checks that every tag, strip and tile lies inside the file."""

    def __init__(self, path: RasterPath, file: BinaryIO, signature: bytes) -> None:
        self._path, self._file = path, file
        self._order = "<" if signature[:2] == b"II" else ">"
        self._is_big = b"+" in signature
        self._offset_bytes = 8 if self._is_big else 4

    def check(self) -> None:
        start, seen = self._integer(self._offset_bytes, self._offset_bytes), set()
        while start and start not in seen:
            seen.add(start)
            start = self._check_image(start)

    def _check_image(self, start: int) -> int:
        """Returns the start of the next image's tags, or 0."""
        count_bytes, entry_bytes = (8, 20) if self._is_big else (2, 12)
        first = start + count_bytes
        end = first + self._integer(start, count_bytes) * entry_bytes
        next_start = self._integer(end, self._offset_bytes)
        tags = {self._integer(entry, 2): self._tag_values(entry) for entry in range(first, end, entry_bytes)}
        for offsets_tag, sizes_tag in _TIFF_BLOCK_TAGS.items():
            if offsets_tag in tags and sizes_tag in tags:
                offsets, sizes = self._integers(*tags[offsets_tag]), self._integers(*tags[sizes_tag])
                if len(offsets) == len(sizes):
                    self._expect(int((offsets + sizes).max(initial=0)))
        return next_start

    def _tag_values(self, entry: int) -> tuple[int, int, int]:
        """Where a tag's values start, the size of each, and how many there are."""
        size_bytes = _TIFF_TYPE_BYTES.get(self._integer(entry + 2, 2), 0)
        count = self._integer(entry + 4, self._offset_bytes)
        start = entry + 4 + self._offset_bytes
        if size_bytes * count > self._offset_bytes:
            start = self._integer(start, self._offset_bytes)
        self._expect(start + size_bytes * count)
        return start, size_bytes, count

    def _integer(self, start: int, size_bytes: int) -> int:
        self._expect(start + size_bytes)
        order: Any = "little" if self._order == "<" else "big"
        return int.from_bytes(self._read(start, size_bytes), order)

    def _integers(self, start: int, size_bytes: int, count: int) -> Any:
        stored = self._read(start, size_bytes * count)
        return np.frombuffer(stored, f"{self._order}u{size_bytes or 1}").astype(np.uint64)

    def _read(self, start: int, size_bytes: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size_bytes)

    def _expect(self, end: int) -> None:
        _check_size(self._path, end)
