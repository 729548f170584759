"""From the paths, folders, patterns and URLs that a user names to a list of files."""

import fnmatch
import glob
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from headrace.errors import InputError
from headrace.formats.rasters.files import FOLDER_SUFFIXES, SIDE_FILE_ENDINGS
from headrace.sources.kinds import kind_by_name
from headrace.storage.objects.locations import METADATA_FILES, child, open_objects
from headrace.storage.zarr.metadata import read_node
from headrace.urls import Location, is_url

MOST_FILES = 100_000


def find_files(places: Sequence[str | Path]) -> list[Location]:
    """The files that these places stand for, in order. Nothing, if the one place is left to be opened as Zarr.

    A folder stands for the rasters in it, at any depth. A pattern's matches are sorted with their numbers as
    numbers, so that `part2.xtc` comes before `part10.xtc`.
    """
    if not places:
        raise InputError("No input was named. Give a file, a folder, a pattern or a Zarr store.")
    files: list[Location] = []
    for place in map(Location, places):
        found = _remote_files(place) if is_remote(place) else _local_files(place)
        if not found and len(places) > 1:
            open_objects(place)  # Its error says what is wrong with a path.
            raise InputError(
                f"{place} is not a trajectory, a raster or a compound file. Only such files can be joined, so "
                "give a Zarr store on its own."
            )
        files += found
    if len(files) > MOST_FILES:
        raise InputError(f"{len(files):,} files were named, and one job reads {MOST_FILES:,}. Name fewer.")
    # GDAL reads these beside a raster, and a shell's * lists them too.
    side_files = {file + ending for file in files for ending in SIDE_FILE_ENDINGS}
    return [file for file in files if str(file) not in side_files]


def is_remote(place: Location) -> bool:
    return is_url(place) and not place.startswith("file://")


def _local_files(place: Location) -> list[Location]:
    text = unquote(urlsplit(place).path) if is_url(place) else str(place)
    if not text or "\0" in text:
        return []
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return _rasters_in(path)
    if os.path.lexists(path):
        return [] if _is_zarr_file(path) else [Location(path)]
    # The folders that exist are no part of the pattern, whatever their names hold.
    root = next(folder for folder in path.parents if os.path.isdir(folder))  # noqa: PTH112
    pattern = str(path.relative_to(root))
    if not re.search(r"[*?[]", pattern):
        return []
    matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    files = [
        Location(root / match) for match in sorted(matches, key=natural_order) if (root / match).is_file()
    ]
    if not files:
        raise InputError(f"No file matches {path}. Check the pattern.")
    return files


def _is_zarr_file(path: Path) -> bool:
    if not path.is_file():  # A pipe or a broken link, for which opening a store has the words.
        return True
    return path.name in METADATA_FILES or path.suffix.lower() == ".zip" or zipfile.is_zipfile(path)


def _rasters_in(folder: Path) -> list[Location]:
    if any(os.path.lexists(folder / name) for name in METADATA_FILES):
        return []
    found, searched = [], {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        if not set(METADATA_FILES).isdisjoint(names):
            folders.clear()  # A Zarr store may hold millions of files, and none is a raster.
            continue
        folders[:] = [name for name in sorted(folders) if _is_new_folder(Path(parent, name), searched)]
        found += [Path(parent, name) for name in names if is_raster_name(name)]
    return [Location(path) for path in sorted(found)]


def _is_new_folder(folder: Path, searched: set[Path]) -> bool:
    """A link is followed, and its target added to `searched`, unless it leads back or to what is searched anyway."""
    if folder.name.startswith("."):
        return False
    target = folder.resolve()
    if not folder.is_symlink():
        return target not in searched
    if not searched.isdisjoint([target, *target.parents]) or target in folder.parent.resolve().parents:
        return False
    searched.add(target)
    return True


def is_raster_name(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(FOLDER_SUFFIXES)


def _remote_files(url: Location) -> list[Location]:
    address, mark, query = url.reveal().partition("?")
    steps = address.split("/")
    first_pattern = next((number for number, step in enumerate(steps) if number > 2 and "*" in step), None)
    if first_pattern is not None:
        return _remote_matches(
            url, Location("/".join(steps[:first_pattern]) + mark + query), steps[first_pattern:]
        )
    if len(steps) > 3 and kind_by_name(unquote(steps[-1])):
        return [url]
    objects = open_objects(url)
    if url.startswith("http") or read_node(objects, with_attrs=False) is not None:
        return []
    keys = objects.keys(MOST_FILES * 10) or []
    return [child(url, key) for key in sorted(keys) if is_raster_name(PurePosixPath(key).name)]


def _remote_matches(url: Location, folder: Location, patterns: list[str]) -> list[Location]:
    keys = open_objects(folder).keys(MOST_FILES * 10)
    if keys is None:
        raise InputError(f"{folder} cannot be listed, so the pattern {url} cannot be used. Name each file.")
    matches = [
        key
        for key in keys
        if key.count("/") == len(patterns) - 1 and all(map(fnmatch.fnmatchcase, key.split("/"), patterns))
    ]
    if not matches:
        raise InputError(f"No file matches {url}. Check the pattern.")
    return [child(folder, key) for key in sorted(matches, key=natural_order)]


def natural_order(name: str) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]
