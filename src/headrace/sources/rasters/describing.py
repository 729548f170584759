"""Raster files as the arrays that importing them would write.

Describing opens every file with its library and indexes its blocks. The result is kept under `HEADRACE_HOME`, so
a later command on the same files only looks at their sizes and times, and loads none of those libraries.
"""

import functools
import hashlib
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.formats.date_range import DateRange
from headrace.formats.rasters.collection import describe_files
from headrace.formats.rasters.files import RasterPath, find_paths, local_path
from headrace.formats.rasters.layers import files_of
from headrace.formats.rasters.options import ValueOptions
from headrace.sources.arrays import Contents, held_array
from headrace.sources.options import RasterOptions
from headrace.sources.rasters.variables import stack_array, stack_opener
from headrace.storage.kept import kept_folder
from headrace.urls import Location

if TYPE_CHECKING:
    from headrace.sources.rasters.aligned.lattice import Grid

_FILE_NAME = "description.pickle"
_CODE = (
    "formats/*.py",
    "formats/rasters/**/*.py",
    "sources/rasters/**/*.py",
    "sources/subsets/*.py",
    "storage/native/parts.py",
)
_FURTHER_CODE = (
    "source.py",
    "storage/reader.py",
    "sources/arrays.py",
    "storage/zarr/cf.py",
    "storage/writing/tiles.py",
)
"""What decides a description, or the classes in which it is kept."""


@dataclass(frozen=True, eq=False)
class Description:
    contents: Contents
    variables: tuple[str, ...]
    """The arrays that are no coordinates."""
    dates: int
    crs_name: str | None
    options: dict[str, list[str]]
    """For each option that was given, the variables that it applies to."""
    companions: tuple[RasterPath, ...]
    """Further files that were read, such as the sources of a VRT."""
    grid: "Grid | None"
    """The one onto which the files are put, if they are aligned."""


def kept_description(files: Sequence[Location], options: RasterOptions, like: "Grid | None") -> Description:
    """InputError names a file that cannot be read, or two that cannot be joined."""
    paths = find_paths(files)
    known = [each for path in paths for each in (path, *path.sides)]
    # Only aligned variables depend on the box, and on the grid of `like` rather than on its name.
    asked = options.model_dump(mode="json", exclude={"like"} if like or options.align else {"like", "bbox"})
    key: list[Any] = [_code_digest(), asked, repr(like), [_version(path) for path in known]]

    def write(folder: Path) -> None:
        with (folder / _FILE_NAME).open("wb") as file:
            _Pickler(file, known).dump(_description(paths, options, like))

    while True:
        try:
            with (kept_folder("rasters", key, write) / _FILE_NAME).open("rb") as file:
                description: Description = _Unpickler(file, known).load()
            now = [local_path(Path(path.location)).stamp for path in description.companions]
        except (OSError, EOFError, pickle.UnpicklingError):
            return _description(paths, options, like)
        if now == [path.stamp for path in description.companions]:
            return description
        key.append(now)


def _description(paths: Sequence[RasterPath], options: RasterOptions, like: "Grid | None") -> Description:
    from headrace.sources.rasters.aligned.scenes import Alignment
    from headrace.sources.rasters.aligned.variables import aligned_openers

    alignment = Alignment(options.align or "nearest", like, options.bbox) if like or options.align else None
    collection = describe_files(
        paths,
        ValueOptions(options.nodata, options.scale, options.offset),
        DateRange.parse(options.dates) if options.dates else None,
        options.variables,
        alignment.place if alignment else None,
        options.date_format,
    )
    labels = {name: c for linked in collection.coordinates.values() for name, c in linked.items()}
    arrays = {name: held_array(c.values, c.dims, c.attrs) for name, c in (labels | collection.bounds).items()}
    # The bands of one file may be several variables, and then they share its index.
    find_index: Any = functools.cache(lambda access, array, is_whole: access.blocks(array, is_whole))
    if alignment and alignment.grids:
        openers = aligned_openers(collection.stacks, alignment, find_index)
    else:
        openers = [stack_opener(stack, find_index) for stack in collection.stacks]
    for stack, opener in zip(collection.stacks, openers, strict=True):
        arrays[stack.name] = stack_array(stack, collection.coordinates[stack.name], opener)
    layers = [layer for stack in collection.stacks for layer in stack.layers]
    files = files_of([tile for layer in layers for tile in layer.tiles or [layer]])
    return Description(
        contents=Contents(arrays, warnings=tuple(collection.warnings)),
        variables=tuple(stack.name for stack in collection.stacks),
        dates=max((len(stack.steps) for stack in collection.stacks if stack.dim == "time"), default=0),
        crs_name=collection.crs.name if collection.crs else None,
        options=collection.options,
        companions=tuple(
            each
            for file in files
            for path in file.access.companions
            for each in (path, *path.sides)
            if not path.is_remote
        ),
        grid=alignment.target if alignment and alignment.grids else None,
    )


def _version(path: RasterPath) -> list[Any]:
    """A copy may bring along the size and the time of the file that it replaces, but not its time of change."""
    version: list[Any] = [str(path), path.stamp]
    if not path.is_remote:
        with suppress(OSError):
            version.append(Path(path.location).stat().st_ctime_ns)
    return version


@functools.cache
def _code_digest() -> str:
    package = Path(__file__).parents[2]
    sources = sorted(path for pattern in (*_CODE, *_FURTHER_CODE) for path in package.glob(pattern))
    return hashlib.sha256(b"".join([np.__version__.encode(), *map(Path.read_bytes, sources)])).hexdigest()


class _Pickler(pickle.Pickler):
    """It writes each of the job's files as a number, since a URL may hold a secret."""

    def __init__(self, file: Any, known: Sequence[RasterPath]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._numbers = {path: number for number, path in enumerate(known)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(value) if isinstance(value, RasterPath) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, known: Sequence[RasterPath]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_load(self, number: int) -> RasterPath:
        return self._known[number]
