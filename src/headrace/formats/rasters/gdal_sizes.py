"""Refusing files that are cut short, in the formats where GDAL does not notice it.

GDAL fills the lost end of an ENVI, PCRaster, PCIDSK or NetCDF-3 file with zeros. It passes over a lost tag or
mask of a TIFF, the last message of a GRIB file, and a side file that it cannot read. In the other formats the
reading fails.
"""

import hashlib
import struct
from typing import Any, BinaryIO, Literal

import numpy as np

from headrace.errors import InputError
from headrace.formats import netcdf3
from headrace.formats.rasters.files import TIFF_SIGNATURES, RasterPath

_TIFF_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 16: 8, 17: 8}
_TIFF_BLOCK_TAGS = {273: 279, 324: 325}
"""The tag that holds the offsets of the strips or tiles, and the tag that holds their sizes."""
_PLACE_TAGS = {*_TIFF_BLOCK_TAGS, *_TIFF_BLOCK_TAGS.values()}
_PCRASTER_HEADER_BYTES = 256
_PCIDSK_BLOCK_BYTES = 512
_MOST_PADDING_BYTES = 65536
_NOTES_ENDINGS = (b"</PAMDataset>", b"<PAMDataset/>", b"<PAMDataset />")


def check_file_and_side_files(path: RasterPath) -> bytes | None:
    """The checks that need no open dataset. They come first, since they name the cause better than GDAL.

    For a TIFF, it gives a digest of all its tags but those that say where its blocks lie.
    """
    signature = path.signature()
    if signature in netcdf3.SIGNATURES:
        netcdf3.refuse_if_cut_short(path.on_disk())
    tags_digest = _check_tiff(path)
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
    return tags_digest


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


def _check_tiff(path: RasterPath) -> bytes | None:
    with path.open() as file:
        signature = file.read(4)
        return _TiffChecker(path, file, signature).check() if signature in TIFF_SIGNATURES else None


class _TiffChecker:
    """Follows the chain of a TIFF's images, and checks that every tag, strip and tile lies inside the file."""

    def __init__(self, path: RasterPath, file: BinaryIO, signature: bytes) -> None:
        self._path, self._file = path, file
        self._order = "<" if signature[:2] == b"II" else ">"
        self._byte_order: Literal["little", "big"] = "little" if self._order == "<" else "big"
        self._is_big = b"+" in signature
        self._offset_bytes = 8 if self._is_big else 4
        self._entry = struct.Struct(self._order + ("HHQ8s" if self._is_big else "HHI4s"))
        self._digest = hashlib.sha256(signature)

    def check(self) -> bytes:
        start, seen = self._integer(self._offset_bytes, self._offset_bytes), set()
        while start and start not in seen:
            seen.add(start)
            start = self._check_image(start)
        return self._digest.digest()

    def _check_image(self, start: int) -> int:
        """Returns the start of the next image's tags, or 0."""
        count_bytes = 8 if self._is_big else 2
        first = start + count_bytes
        end = first + self._integer(start, count_bytes) * self._entry.size
        next_start = self._integer(end, self._offset_bytes)
        tags = {}
        for number, kind, count, field in self._entry.iter_unpack(self._read(first, end - first)):
            size_bytes = _TIFF_TYPE_BYTES.get(kind, 0)
            tags[number] = size_bytes, self._tag_values(field, size_bytes * count)
            self._digest.update(repr((number, kind, count)).encode())
            if number not in _PLACE_TAGS:
                self._digest.update(tags[number][1] if size_bytes else field)
        self._digest.update(b"end")
        for offsets_tag, sizes_tag in _TIFF_BLOCK_TAGS.items():
            if offsets_tag in tags and sizes_tag in tags:
                offsets, sizes = self._integers(*tags[offsets_tag]), self._integers(*tags[sizes_tag])
                if len(offsets) == len(sizes):
                    self._expect(int((offsets + sizes).max(initial=0)))
        return next_start

    def _tag_values(self, field: bytes, size_bytes: int) -> bytes:
        """An entry's last field holds values that fit in it, and otherwise where they start."""
        if size_bytes <= len(field):
            return field[:size_bytes]
        start = int.from_bytes(field, self._byte_order)
        self._expect(start + size_bytes)
        return self._read(start, size_bytes)

    def _integer(self, start: int, size_bytes: int) -> int:
        self._expect(start + size_bytes)
        return int.from_bytes(self._read(start, size_bytes), self._byte_order)

    def _integers(self, size_bytes: int, stored: bytes) -> Any:
        return np.frombuffer(stored, f"{self._order}u{size_bytes or 1}").astype(np.uint64)

    def _read(self, start: int, size_bytes: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size_bytes)

    def _expect(self, end: int) -> None:
        _check_size(self._path, end)
