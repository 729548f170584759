"""Copying a store into other chunks or another codec, within a memory budget."""

import base64
import math
import posixpath
import shutil
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from headrace.api.run import open_run
from headrace.engine.attempt import Progress
from headrace.engine.prepare import plan_job
from headrace.errors import InputError, choices
from headrace.job import Store, local_output, make_job, open_named_source, option_files
from headrace.source import Variable
from headrace.sources.file_source import FileSource
from headrace.storage.group import Group
from headrace.storage.objects.locations import child
from headrace.storage.writing.creation import compressors, consolidate, new_store
from headrace.storage.writing.tiles import strict_json
from headrace.storage.zarr import cf
from headrace.units import MiB
from headrace.workloads.general.copy import Copy

Chunker = Callable[[Variable], Sequence[int]]
_SMALL_BYTES = MiB
_CHUNKS_PER_STEP = 256


def rechunk(
    store: Store,
    out: str | Path,
    *,
    source: Mapping[str, Any] | None = None,
    chunks: Mapping[str, int] | Mapping[int, int] | Sequence[int] | None = None,
    codec: str = "zstd",
    variables: Sequence[str] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    host_memory: str | int | None = None,
) -> dict[str, Any]:
    """Copy a store, or files, to `out` as Zarr v3, with the same values, packing and coordinates.

    Args:
        store: A Zarr store, a file, a list of files, a folder or a glob, as paths or URLs; or an xarray or
            zarr object.
        out: The path of the copy, which appears only when it is whole.
        source: How to read the files, such as `{"topology": "md.tpr"}`.
        chunks: Lengths by dimension name or axis number, with -1 for the whole dimension. Others keep theirs.
        codec: `zstd`, `lz4` or `none`.
        variables: The only arrays to copy, with their coordinates.
        overwrite: Whether to replace a store that headrace wrote.
        progress: Called with the decoded bytes that are done, and their total.
        host_memory: The budget for buffers, like "8GiB".

    Returns:
        Each array's `chunks`, the `codec` and any `warnings`.

    Raises:
        InputError: The store cannot be read, an argument does not fit it, or something at `out` would be lost.

    Example:
        >>> rechunk("scenes.zarr", "series.zarr", chunks={"time": -1, "y": 4, "x": 4})["chunks"]["red"]
        [12, 4, 4]
    """
    out = local_output(out)
    compressors(codec)  # Refuses an unknown codec before the source is opened.
    opened = open_named_source(store, source)
    for location in (*(opened.files or [opened.location]), *option_files(opened.options)):
        _refuse_overlap(str(location), out)
    chosen = _chosen(opened, [variables] if isinstance(variables, str) else variables)
    lengths = chunks.items() if isinstance(chunks, Mapping) else enumerate(chunks or ())
    chunker = _chunker({str(dim): length for dim, length in lengths}, chosen)
    with new_store(out, overwrite=overwrite) as folder:
        copy_store(opened, chosen, folder, chunker, codec, progress, host_memory)
    shapes = {variable.name: list(chunker(variable)) for variable in chosen}
    return {"chunks": shapes, "codec": codec, "warnings": opened.warnings}


def _refuse_overlap(location: str, out: Path) -> None:
    if "://" in location:
        return
    input_path, out_path = Path(location).resolve(), out.resolve()
    if input_path.is_relative_to(out_path) or out_path.is_relative_to(input_path):
        raise InputError(f"{out} and the input {location} overlap. Choose another --out.")


def copy_store(
    source: Group,
    variables: Sequence[Variable],
    folder: Path,
    chunker: Chunker,
    codec: str = "zstd",
    progress: Progress | None = None,
    host_memory: str | int | None = None,
) -> None:
    """Fill an empty folder with a copy of these variables."""
    bare = [variable.location for variable in variables] == [source.location]
    if not bare:
        _copy_groups(source, variables, folder)
    sizes = [math.prod(variable.shape) * variable.dtype.itemsize for variable in variables]
    for number, variable in enumerate(variables):

        def tell(done: int, total: int, number: int = number) -> None:
            if progress:
                progress(sum(sizes[:number]) + sizes[number] * done // total, sum(sizes))

        target, chunks = folder if bare else folder / variable.name, chunker(variable)
        if sizes[number] > _SMALL_BYTES and variable.dtype.kind in "biufc":
            copy = Copy(
                variable=variable.name, chunks=dict(zip(variable.dims, chunks, strict=True)), codec=codec
            )
            _stream(source, copy, folder / ".copying", target, tell, host_memory)
        else:
            _copy_plainly(source, variable, target, chunks, codec)
        zarr.open_array(target).update_attributes(_attributes(variable))
        tell(1, 1)
    if not bare:
        consolidate(folder)


def _chosen(source: Group, names: Sequence[str] | None) -> list[Variable]:
    if not names:
        if not source.names():
            raise InputError(f"The group {source.location} holds no arrays. Check the path.")
        return [source.variable(name) for name in source.names()]
    chosen = {variable.name: variable for variable in map(source.variable, names)}
    for variable in list(chosen.values()):
        chosen |= _named_beside(source, variable, source.coordinates(variable))
    for variable in list(chosen.values()):
        bounds = cf.bounds_name(variable.attrs)
        chosen |= _named_beside(source, variable, [bounds] if bounds else [])
    return list(chosen.values())


def _named_beside(source: Group, variable: Variable, names: Iterable[str]) -> dict[str, Variable]:
    """Those of the arrays that lie in the variable's group, or else at the top of the store."""
    found = {}
    for name in names:
        for path in (posixpath.join(posixpath.dirname(variable.name), name), name):
            if path in source:
                found[path] = source.variable(path)
                break
    return found


def _chunker(lengths: Mapping[str, int], variables: Sequence[Variable]) -> Chunker:
    known = {dim for variable in variables for dim in variable.dims}
    rank = max(len(variable.dims) for variable in variables)
    for dim, length in lengths.items():
        if dim not in known and not (dim.isdecimal() and int(dim) < rank):
            raise InputError(f"The store has no dimension {dim!r}. {choices(dim, known)}")
        if not isinstance(length, int | np.integer) or (length < 1 and length != -1):
            raise InputError(
                f"A chunk cannot be {length!r} long along {dim!r}. Give a length from 1, or -1 for all."
            )

    def chunks(variable: Variable) -> list[int]:
        if variable.dims == (posixpath.basename(variable.name),):  # Readers take a coordinate all at once.
            return [max(min(variable.shape[0], _SMALL_BYTES), 1)]
        axes = enumerate(zip(variable.dims, variable.chunks, strict=True))
        wanted = [lengths.get(dim, lengths.get(str(axis), old)) for axis, (dim, old) in axes]
        return [
            max(size if n == -1 else min(int(n), size), 1)
            for n, size in zip(wanted, variable.shape, strict=True)
        ]

    return chunks


def _copy_groups(source: Group, variables: Sequence[Variable], folder: Path) -> None:
    root = zarr.create_group(folder, attributes=strict_json(source.attrs))
    paths = {parent.as_posix() for variable in variables for parent in Path(variable.name).parents[:-1]}
    for path in sorted(paths):
        attrs = {} if isinstance(source, FileSource) else source.open(child(source.location, path)).attrs
        root.create_group(path, attributes=strict_json(attrs))


def _stream(
    source: Group, copy: Copy, work: Path, target: Path, progress: Progress, host_memory: Any
) -> None:
    job = make_job(
        copy, source.location, work, settings={"device": "cpu", "host_memory": host_memory, "workers": 1}
    )
    with open_run(plan_job(job, source)) as running:
        running.stream(progress)
        running.gather()
    target.mkdir(exist_ok=True)
    for entry in (work / "copy.zarr" / "data").iterdir():
        entry.rename(target / entry.name)
    shutil.rmtree(work)


def _copy_plainly(source: Group, variable: Variable, target: Path, chunks: Sequence[int], codec: str) -> None:
    """For small arrays, text and dates."""
    array = zarr.create_array(
        target,
        shape=variable.shape,
        dtype=str if variable.dtype.kind in "OT" else variable.dtype,
        chunks=tuple(chunks),
        compressors=compressors(codec),
        dimension_names=variable.dims,
        config={"write_empty_chunks": True},
    )
    if not variable.shape:
        array[...] = source.read(variable)
    elif 0 not in variable.shape:
        step = chunks[0] * _CHUNKS_PER_STEP
        for start in range(0, variable.shape[0], step):
            array[start : start + step] = source.read(variable, (slice(start, start + step),))


def _attributes(variable: Variable) -> dict[str, Any]:
    """Zarr v2 masks by its fill value, and v3 by an attribute that xarray encodes in its own way."""
    attrs: dict[str, Any] = strict_json({k: v for k, v in variable.attrs.items() if k != "_FillValue"})
    packing = variable.packing
    if not packing.missing:
        attrs.pop("missing_value", None)
    elif variable.dtype.kind == "f":
        attrs["_FillValue"] = base64.b64encode(struct.pack("<d", packing.missing[0])).decode()
    else:
        attrs["_FillValue"] = (
            np.array(packing.missing[0], packing.view or variable.dtype).view(variable.dtype).item()
        )
    return attrs
