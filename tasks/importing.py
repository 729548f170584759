"""Turning files into a store."""

from importlib import import_module
from inspect import signature
from typing import Any

from headrace.errors import InputError, choices
from headrace.job import absolute_path, store_names
from headrace.tasks.declaring import progress_of, task
from headrace.tasks.events import record_assets
from headrace.urls import is_url

KINDS = ("trajectory", "molecules", "raster")


@task
def import_files(kind: str, files: Any, out: Any, options: dict[str, Any] | None = None) -> dict[str, Any]:
    """Import files as a Zarr store, as `headrace import` does.

    Args:
        kind: trajectory, molecules or raster.
        files: A path, or a list of them.
        out: The path of the new store.
        options: The importer's own keywords, such as topology, select or overwrite.

    Returns:
        The importer's summary. Its `store` is the path of the new store.

    Raises:
        InputError: The files or an option are refused, or something at `out` would be lost.

    Example:
        store = tasks.import_files("raster", "scenes/", "scenes.zarr", {"nodata": 0})["store"]
    """
    if kind not in KINDS:
        raise InputError(f"There is no importer {kind!r}. {choices(kind, KINDS)}")
    importer = getattr(import_module(f"headrace.importers.{kind}"), f"import_{kind}")
    known = signature(importer).parameters.keys() - {"files", "out", "progress"}
    for name in options or {}:
        if name not in known:
            raise InputError(f"The {kind} importer has no option {name!r}. {choices(name, known)}")
    files = store_names(files)
    with progress_of("import_files") as progress:
        summary: dict[str, Any] = importer(files, out, progress=progress, **options or {})
    places = [str(name if is_url(str(name)) else absolute_path(name)) for name in files]
    record_assets(places, [str(absolute_path(summary["store"]))], {})
    return summary
