"""Which files are rasters, and one such file on a disk or on a server. Importing this loads no format's library."""

import functools
import io
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import numpy as np

from headrace.errors import InputError, StorageError
from headrace.formats import netcdf3
from headrace.storage.kept import kept_folder
from headrace.storage.objects.files import RangeFile, SeekableStream
from headrace.storage.objects.local import ForbiddenError, stamp_of
from headrace.units import KiB, MiB
from headrace.urls import Location, is_url

NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
FOLDER_SUFFIXES = (".tif", ".tiff", ".jp2", *NETCDF_SUFFIXES)
"""The files that are taken from a folder."""
RASTER_SUFFIXES = (
    *FOLDER_SUFFIXES,
    ".vrt",
    ".img",
    ".asc",
    ".bil",
    ".grd",
    ".hgt",
    ".grib",
    ".grib2",
    ".grb",
)
"""The files whose name shows that they are rasters."""
SIDE_FILE_ENDINGS = (".msk", ".ovr", ".aux.xml")
"""What GDAL adds to a raster's name for its mask, its overviews and its further metadata."""

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HDF5_SIGNATURE = b"\x89HDF"
NETCDF_SIGNATURES = (*netcdf3.SIGNATURES, HDF5_SIGNATURE)

REQUESTS_AT_ONCE = 16
_PAGE_BYTES = 64 * KiB
_DOWNLOAD_BYTES = 16 * MiB


@dataclass(frozen=True)
class RasterPath:
    """A file as it was when the job found it. As text it is its location, without any secret."""

    location: Location
    size_bytes: int
    stamp: int
    sides: tuple["RasterPath", ...] = ()
    """The files beside it from which GDAL may take its grid, its nodata value or its mask."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_remote(self) -> bool:
        return is_url(self.location)

    @functools.cached_property
    def shown(self) -> PurePosixPath:
        """For the parts of its name, and that of its folder."""
        return PurePosixPath(unquote(self.location.partition("?")[0]) if self.is_remote else self.location)

    @property
    def name(self) -> str:
        return self.shown.name

    def side(self, ending: str) -> "RasterPath | None":
        return next((side for side in self.sides if side.name == self.name + ending), None)

    def open(self) -> BinaryIO:
        """A file object that can seek. From a server it fetches only what is read."""
        if self.is_remote:
            return io.BufferedReader(_RemoteBytes(self))
        try:
            return Path(self.location).open("rb")
        except OSError as error:
            raise InputError(f"Cannot read {self}: {error.strerror}. Check its rights.") from error

    def signature(self) -> bytes:
        with self.open() as file:
            return file.read(4)

    def on_disk(self) -> Path:
        """The file itself; or, for a library that cannot read from a server, a copy under `HEADRACE_HOME`."""
        if not self.is_remote:
            return Path(self.location)

        def download(folder: Path) -> None:
            for path in (self, *self.sides):
                with path.open() as remote, (folder / path.name).open("wb") as copy:
                    while content := remote.read(_DOWNLOAD_BYTES):
                        copy.write(content)

        key = [[str(path), path.stamp] for path in (self, *self.sides)]
        return kept_folder("downloads", key, download) / self.name

    def check_stamp(self, found: int) -> None:
        if found != self.stamp:
            raise StorageError(f"{self} changed after the job began. Run again when nothing writes to it.")


def find_paths(files: Sequence[Location]) -> list[RasterPath]:
    """Each file as it is now, with its side files."""
    remote = [file for file in files if is_url(file)]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "headrace stamps") as pool:
        found = dict(zip(remote, pool.map(_remote_path, remote), strict=True))
    namesakes = functools.cache(_namesakes)
    for file in (file for file in files if file not in found):
        path = Path(file)
        sides = (side for side in namesakes(path.parent).get(path.stem.lower(), ()) if side.is_file())
        found[file] = replace(local_path(path), sides=tuple(map(local_path, sides)))
    return [found[file] for file in files]


def local_path(path: Path) -> RasterPath:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its rights.") from error
    return RasterPath(Location(path), status.st_size, stamp_of(status.st_size, status.st_mtime_ns))


def _namesakes(folder: Path) -> dict[str, list[Path]]:
    """The folder's files that are no rasters, under each beginning of their names that a full stop follows."""
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return {}
    found = defaultdict(list)
    for name in names:
        words = name.lower().split(".")
        if f".{words[-1]}" not in FOLDER_SUFFIXES:
            for count in range(1, len(words)):
                found[".".join(words[:count])].append(folder / name)
    return found


def _remote_path(url: Location) -> RasterPath:
    """A web server lists no folder, so the usual side files are asked for by name."""
    path = RasterPath(url, *RangeFile(url).size_and_stamp())
    suffix = path.shown.suffix.lower()
    if suffix in NETCDF_SUFFIXES:
        return path
    others = (".tfw",) if suffix in (".tif", ".tiff") else (".hdr", ".prj", ".j2w", ".wld")
    address, mark, query = url.reveal().partition("?")
    sides = []
    for name in (f"{path.name}.aux.xml", f"{path.name}.msk", *(path.shown.stem + end for end in others)):
        side = Location(f"{address.rpartition('/')[0]}/{quote(name)}{mark}{query}")
        try:
            sides.append(RasterPath(side, *RangeFile(side).size_and_stamp()))
        except (InputError, ForbiddenError):  # A bucket that may not be listed forbids what is absent.
            continue
    return replace(path, sides=tuple(sides))


class _RemoteBytes(SeekableStream):
    """Several libraries read the same header in turn, so small reads are served from pages that are kept."""

    def __init__(self, path: RasterPath) -> None:
        super().__init__(path.size_bytes)
        self._path = path

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._path.size_bytes - self._position)
        if count <= 0:
            return 0
        if count > _PAGE_BYTES:
            content = _fetch(self._path, self._position, count)
        else:
            page, within = divmod(self._position, _PAGE_BYTES)
            content = _page(self._path, page)[within : within + count]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


@functools.lru_cache(maxsize=64)
def _page(path: RasterPath, number: int) -> memoryview:
    start = number * _PAGE_BYTES
    return _fetch(path, start, min(_PAGE_BYTES, path.size_bytes - start))


def _fetch(path: RasterPath, start: int, count: int) -> memoryview:
    content = np.empty(count, np.uint8)
    path.check_stamp(RangeFile(path.location).read_into(start, content))
    return content.data
