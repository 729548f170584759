"""From what a user names as a job's input to its source."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.errors import InputError
from headrace.settings import validated
from headrace.sources.file_source import FileSource
from headrace.sources.finding import find_files
from headrace.sources.kinds import KINDS, RASTER, TRAJECTORY, Kind, kind_of
from headrace.sources.objects import ObjectName
from headrace.sources.options import (
    CompoundOptions,
    RasterOptions,
    SourceOptions,
    StoreOptions,
    TrajectoryOptions,
)
from headrace.storage.group import Group, Origin
from headrace.storage.zarr.source import open_store
from headrace.urls import Location, is_url

if TYPE_CHECKING:
    from headrace.sources.rasters.describing import Description

Store = str | Path | Sequence[str | Path]
"""A Zarr store, a file, a folder or a pattern, local or remote; or several files."""


def open_source(
    store: Store, options: Mapping[str, Any] | None = None, *, cache: Path | None = None
) -> Group:
    """Open a Zarr store, or the field's own files as the store that importing them would make.

    Args:
        store: What the user named.
        options: How to read files: the fields of their kind's class in `sources.options`, and `kind`.
        cache: A folder that keeps what is read from a server.

    Raises:
        InputError: Nothing usable lies there, or an option does not suit it.
    """
    places = [store] if isinstance(store, str | Path) else list(store)
    given = {name: value for name, value in (options or {}).items() if value is not None}

    def open_other(location: str) -> Group:
        return open_source(location, cache=cache)

    if isinstance(store, ObjectName):
        for name in given:
            raise InputError(f"{store} takes no source option {name!r}. Select from the object itself.")
        from headrace.sources.object_arrays import describe_object

        return FileSource(Origin(Location(store)), describe_object(store.value), None, open_other)
    files = find_files(places)
    if not files:
        source = open_store(places[0], cache, open_other)
        for name in sorted(given.keys() - StoreOptions.model_fields.keys()):
            raise InputError(
                f"{source.location} is a Zarr store, which takes no source option {name!r}. Leave it out. "
                f"It takes {', '.join(StoreOptions.model_fields)}."
            )
        if not given:
            return source
        from headrace.sources.subsets.subset import Subset

        chosen = validated(StoreOptions, given, "source option")
        source.options = _as_json(chosen, given)
        return Subset(source, chosen)
    kind = kind_of(files, given)
    checked = _checked_options(kind, files[0], given)
    origin = Origin(_location(places), tuple(files), _as_json(checked, given))
    # Each kind is imported only when it is needed, since its libraries are slow to load.
    if isinstance(checked, CompoundOptions):
        from headrace.sources.compounds import open_compound_files

        return open_compound_files(origin, checked, open_other)
    if isinstance(checked, TrajectoryOptions):
        _refuse_folders(places)
        from headrace.sources.trajectories import describing as trajectories

        return FileSource(origin, trajectories.describe(files, checked, cache), cache, open_other)
    assert isinstance(checked, RasterOptions)
    return raster_source(origin, checked, describe_rasters(files, checked, cache), cache)


def describe_rasters(files: Sequence[Location], options: RasterOptions, cache: Path | None) -> "Description":
    from headrace.sources.rasters.describing import kept_description

    like = None
    if options.like is not None:
        from headrace.sources.rasters.aligned.lattice import grid_of_source

        like = grid_of_source(open_source(options.like, cache=cache))
    return kept_description(list(dict.fromkeys(files)), options, like)


def raster_source(
    origin: Origin, options: RasterOptions, description: "Description", cache: Path | None
) -> Group:
    """Where the scenes are aligned, so are the raster files that a workload opens, such as a mask's."""

    def open_other(location: str) -> Group:
        files = find_files([location]) if description.grid else []
        if not files or kind_of(files, {}) is not RASTER:
            return open_source(location, cache=cache)
        from headrace.sources.rasters.describing import kept_description

        contents = kept_description(files, RasterOptions(), description.grid).contents
        return FileSource(Origin(_location([location]), tuple(files)), contents, cache, open_other)

    source = FileSource(origin, description.contents, cache, open_other)
    if options.bbox is None and options.dates is None:
        return source
    from headrace.sources.subsets.subset import Subset

    # The files were chosen by variable and by date already. The dates are still for other stores, such as a mask's.
    return Subset(source, options.model_copy(update={"variables": None}), is_cut_in_time=True)


def is_trajectory(store: Store, options: Mapping[str, Any]) -> bool:
    """Whether `open_source` would read the store as trajectory files."""
    if isinstance(store, ObjectName):
        return False
    files = find_files([store] if isinstance(store, str | Path) else list(store))
    return bool(files) and kind_of(files, options) is TRAJECTORY


def _checked_options(kind: Kind, file: Location, given: Mapping[str, Any]) -> SourceOptions:
    options = {name: value for name, value in given.items() if name != "kind"}
    for name in options.keys() - kind.options.model_fields.keys():
        for other in KINDS.values():
            if name in other.options.model_fields:
                raise InputError(
                    f"The source option {name!r} is for {other.noun}, but {file} is {kind.noun}. Leave it out."
                )
    checked = validated(kind.options, options, "source option")
    paths = {name: value.expanduser().absolute() for name, value in checked if isinstance(value, Path)}
    return checked.model_copy(update=paths)


def _as_json(options: SourceOptions, given: Mapping[str, Any]) -> dict[str, Any]:
    """The number of workers is left out, since it decides no value and may differ when a run resumes."""
    chosen = options.model_dump(mode="json", exclude_defaults=True, exclude={"workers"})
    return chosen | ({"kind": given["kind"]} if "kind" in given else {})


def _location(places: Sequence[str | Path]) -> Location:
    """The first place stands for all of them."""
    first = Location(places[0])
    return first if is_url(first) else Location(Path(first).expanduser().absolute())


def _refuse_folders(places: Sequence[str | Path]) -> None:
    """The trajectories of a folder may be replicas, and joining those would give wrong answers."""
    for place in places:
        if os.path.isdir(place):  # noqa: PTH112
            raise InputError(
                f"{place} is a folder of trajectories, which may or may not follow one another in time. "
                "Name one file, or several in their order, or a pattern."
            )
