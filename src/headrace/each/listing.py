"""From a list, a pattern or a folder to the stores that are analysed apart, and their names."""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from headrace.engine.resume.folder import FOLDER
from headrace.engine.resume.identity import parameter_files
from headrace.errors import HeadraceError, InputError
from headrace.formats.trajectories.recognition import format_by_name
from headrace.job import TOPOLOGY, Job, option_files
from headrace.sources.finding import MOST_FILES, is_raster_name, is_remote, natural_order
from headrace.sources.kinds import MOLECULES, TRAJECTORY, kind_by_name, kind_of
from headrace.storage.objects.locations import METADATA_FILES, child
from headrace.urls import Location, is_url

_FRAME_FORMATS = {
    "DCD",
    "GSD",
    "H5MD",
    "HISTORY",
    "LAMMPSDUMP",
    "NCDF",
    "TNG",
    "TRC",
    "TRJ",
    "TRR",
    "TRZ",
    "XTC",
}
"""The formats that hold a run's frames. The others are mostly its topology or its first structure."""
_PLAIN_TEXT = (".csv", ".tsv", ".txt")

_ZARR, _FRAMES, _RASTERS, _COMPOUNDS, _STRUCTURES, _TABLES = range(6)


class NamedStore(NamedTuple):
    name: str
    """The shortest end of the path that tells the stores apart."""
    location: Location
    topology_first: Location | None = None
    """The file that stood before the trajectories in the list, and describes the atoms of each."""

    @property
    def places(self) -> Location | tuple[Location, ...]:
        """As the store of a job."""
        return (self.topology_first, self.location) if self.topology_first else self.location


def list_stores(job: Job) -> list[NamedStore]:
    """The job's stores: those of a list in its order, and those of a pattern or a folder by their names."""
    if job.reads_an_object:
        raise InputError("`each` takes a list, a pattern or a folder of stores, not an object. Leave it out.")
    places = [_as_plain_path(place) for place in job.locations]
    topology = places.pop(0) if _begins_with_topology(places) else None
    if topology and TOPOLOGY in job.source_options:
        raise InputError(
            f"{topology} stands before the trajectories, and --topology is given too. Leave one out."
        )
    own_files = [str(path) for workload in job.workloads for path in parameter_files(workload)]
    others = {*option_files(job.source_options), *own_files, str(job.destination)}
    locations = []
    for place in places:
        if _is_pattern(place):
            locations += [match for match in _matches(place, job.out) if str(match) not in others]
        elif len(job.locations) == 1:
            locations += _stores_in(place, others)
        else:
            locations.append(place)
    if not locations:
        raise InputError(
            f"{places[0]} holds no stores, trajectories, rasters or compound files to analyse. Check the path."
        )
    if len(locations) > MOST_FILES:
        raise InputError(
            f"{len(locations):,} stores were named, and one job takes {MOST_FILES:,}. Name fewer."
        )
    return [NamedStore(*pair, topology) for pair in zip(shortest_names(locations), locations, strict=True)]


def shortest_names(locations: Sequence[Location]) -> list[str]:
    """The same number of last steps of every path: as few as tell them all apart."""
    paths: dict[tuple[str, ...], None] = {}
    for location in locations:
        steps = _steps(location)
        if steps in paths:
            raise InputError(f"{location} is named twice. With `each`, name every store once.")
        paths[steps] = None
    count = 1
    while len({steps[-count:] for steps in paths}) < len(paths):
        count += 1
    return ["/".join(steps[-count:]) for steps in paths]


def _steps(location: Location) -> tuple[str, ...]:
    """They become the names of folders in the output, so none leads out of it. They are UTF-8, as Arrow needs."""
    path = unquote(location.partition("?")[0]) if is_url(location) else str(location)
    text = path.encode(errors="backslashreplace").decode()
    return tuple(step for step in text.split("/") if step not in ("", ".", ".."))


def _as_plain_path(place: Location) -> Location:
    return Location(unquote(urlsplit(place).path)) if place.startswith("file://") else place


def _begins_with_topology(places: Sequence[Location]) -> bool:
    first, *rest = (_sort_by_name(place.partition("?")[0].rpartition("/")[2]) for place in places)
    return first == _STRUCTURES and set(rest) == {_FRAMES} and not _is_pattern(places[0])


def _is_pattern(place: Location) -> bool:
    if is_remote(place):
        return "*" in place.partition("?")[0]
    return bool(re.search(r"[*?[]", place)) and not os.path.lexists(place)


def _matches(pattern: Location, out: Path) -> list[Location]:
    """Folders match too: each is a Zarr store, or a series of rasters."""
    if is_remote(pattern):
        address, mark, query = pattern.reveal().partition("?")
        root = address.partition("*")[0].rpartition("/")[0]
        found = [Location(root + mark + query)]
        for step in address[len(root) + 1 :].rstrip("/").split("/"):
            found = [
                child(folder, name)
                for folder in found
                for names in _entries(folder)
                for name in fnmatch.filter(names, step)
                if step.startswith(".") or not name.startswith(".")
            ]
    else:
        # The folders that exist are no part of the pattern, whatever their names hold.
        base = next(folder for folder in Path(pattern).parents if folder.is_dir())
        names = glob.glob(str(Path(pattern).relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
        found = [Location(base / name) for name in names if not _is_a_result(base, Path(name), out)]
    if not found:
        raise InputError(f"Nothing matches {pattern}. Check the pattern.")
    return sorted(found, key=natural_order)


def _is_a_result(base: Path, match: Path, out: Path) -> bool:
    """A pattern may match the job's own results, if they lie among its stores."""
    return out != base and out.is_relative_to(base) and (base / match).is_relative_to(out)


def _stores_in(place: Location, others: set[str]) -> list[Location]:
    """The Zarr stores in a folder, and its files of the first kind that it holds. Any other place is one store."""
    if not _is_folder(place):
        return [place]
    folders, files = _entries(place)
    if not set(METADATA_FILES).isdisjoint(files):
        return [place]
    by_sort: dict[int, dict[Location, None]] = defaultdict(dict)
    for sort, location, top in _walk(place, folders, files, others, set()):
        by_sort[sort][top if sort == _RASTERS else location] = None  # A folder of rasters is one series.
    # Beside Zarr stores, a structure or a table is more likely a topology or a note.
    sorts = [sort for sort in by_sort if sort != _ZARR and (sort < _STRUCTURES or _ZARR not in by_sort)]
    return sorted([*by_sort[_ZARR], *by_sort[min(sorts, default=-1)]], key=natural_order)


def _walk(
    folder: Location, folders: list[str], files: list[str], others: set[str], visited: set[str]
) -> Iterator[tuple[int, Location, Location]]:
    """Each store below a folder: its sort, its location, and the entry of the folder that holds it."""
    for name in files:
        file = child(folder, name)
        sort = None if name.startswith(".") or str(file) in others else _sort_of(file, name)
        if sort is not None:
            yield sort, file, file
    for name in folders:
        inner = child(folder, name)
        real = str(inner) if is_remote(inner) else os.path.realpath(inner)
        if name.startswith(".") or str(inner) in others or real in visited:
            continue
        visited.add(real)
        inner_folders, inner_files = _entries(inner)
        if not set(METADATA_FILES).isdisjoint(inner_files):
            yield _ZARR, inner, inner
        elif FOLDER not in inner_folders:  # That one holds the results of a run.
            for sort, location, _ in _walk(inner, inner_folders, inner_files, others, visited):
                yield sort, location, inner


def _sort_of(file: Location, name: str) -> int | None:
    if name.lower().endswith(".nc"):  # Amber's trajectories and climate data share this ending.
        try:
            return _FRAMES if kind_of([file], {}) is TRAJECTORY else _RASTERS
        except HeadraceError:
            return _RASTERS
    return _sort_by_name(name)


def _sort_by_name(name: str) -> int | None:
    name = name.lower()
    if name.endswith(".zarr.zip"):
        return _ZARR
    if format_by_name(name) in _FRAME_FORMATS:
        return _FRAMES
    if is_raster_name(name):
        return _RASTERS
    if kind_by_name(name) is MOLECULES:
        return _TABLES if name.endswith(_PLAIN_TEXT) else _COMPOUNDS
    return _STRUCTURES if kind_by_name(name) is TRAJECTORY else None


def _is_folder(place: Location) -> bool:
    if is_remote(place):
        return not place.startswith("http") and not kind_by_name(_steps(place)[-1])
    return os.path.isdir(place)  # noqa: PTH112


def _entries(folder: Location) -> tuple[list[str], list[str]]:
    """The names of the folders in a folder, and those of the files."""
    if is_remote(folder):
        from headrace.storage.objects.remote import Remote

        return Remote(folder.reveal()).entries()
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Mend its permissions.") from error
    folders = [entry.name for entry in entries if entry.is_dir()]
    return folders, [entry.name for entry in entries if not entry.is_dir()]
