"""Compound files as a source.

How many rows a library has is known only once every record has been parsed, and parsing is nearly all the work.
So the fingerprints are computed when the files are opened, and kept under `HEADRACE_HOME` for the next search.
"""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from headrace.errors import InputError, require
from headrace.formats.compounds.columns import Columns
from headrace.formats.compounds.fingerprints import KIND_ATTRIBUTE, Kind
from headrace.formats.compounds.library import FINGERPRINTS, IDS, SMILES, Library
from headrace.formats.compounds.records import Converted, Findings
from headrace.sources.options import CompoundOptions
from headrace.sources.rejections import RejectedList
from headrace.storage.group import OpenOther, Origin
from headrace.storage.kept import kept_folder
from headrace.storage.objects.files import RangeFile
from headrace.storage.objects.local import Folder
from headrace.storage.writing.creation import compressors
from headrace.storage.zarr.metadata import read_node
from headrace.storage.zarr.notes import add_warnings
from headrace.storage.zarr.source import ZarrSource
from headrace.units import MiB
from headrace.urls import is_url

CHUNK_BYTES = 1 * MiB
SHARD_CHUNKS = 32
MOST_SHARD_ROWS = 1 << 18
"""A shard's ids and SMILES wait in memory, which for narrow fingerprints is the larger cost."""
ID_CHUNK_ROWS = 512
"""A search reads a chunk of ids for each hit, so these are small."""
_VERSION = 2
"""Raised whenever the same files would give another store, so that none that were kept is used."""
_NAMED_REJECTIONS = 3


def open_compound_files(origin: Origin, options: CompoundOptions, open_other: OpenOther) -> ZarrSource:
    for file in origin.files:
        if is_url(file):
            raise InputError(
                f"{file} is a remote compound file, which cannot be read in place. Download it first."
            )
    library = open_library([Path(file) for file in origin.files], options)
    key = {
        "version": _VERSION,
        "files": [[str(file), RangeFile(file).size_and_stamp()[1]] for file in origin.files],
        "options": options.model_dump(exclude={"workers"}),
        "rdkit": require("rdkit", "molecular").__version__ if library.computes else None,
    }
    objects = Folder(str(kept_folder("fingerprints", key, lambda folder: _keep(library, options, folder))))
    root = read_node(objects)
    if root is None:
        raise InputError(f"The fingerprints kept in {objects.location} are damaged. Remove that folder.")
    return ZarrSource(objects, root, None, open_other, origin)


def open_library(paths: list[Path], options: CompoundOptions) -> Library:
    columns = Columns(options.smiles_column, options.id_column)
    return Library(
        paths, columns, options.encoding, Kind.asked(options.fingerprint, options.bits, options.radius)
    )


def write_library(
    library: Library, folder: Path, rejected: RejectedList, workers: int | None, report: Callable[[int], None]
) -> "LibraryWriter":
    """Write the arrays. `report` is told the stored bytes that are done."""
    writer = LibraryWriter(folder, library.kind, library.computes)
    with closing(library.converted(workers)) as results:
        for path, done_bytes, converted in results:
            writer.add(converted)
            rejected.add(path, converted.rejections)
            report(done_bytes)
    if not writer.close():
        raise InputError(
            f"No record of {', '.join(map(str, library.paths[:3]))} could be used. {rejected.sentences()[0]} "
            "Check the file's format, or name its SMILES column."
        )
    return writer


def _keep(library: Library, options: CompoundOptions, folder: Path) -> None:
    with Path(os.devnull).open("w", errors="ignore") as log:
        rejected = RejectedList(log, _NAMED_REJECTIONS)
        writer = write_library(library, folder, rejected, options.workers, lambda done_bytes: None)
    if rejected.count:
        library.findings.record_warnings.append(
            f"Records that were rejected and have no row: {rejected.count:,}. {' '.join(rejected.sentences())} "
            "`headrace import molecules` lists them all."
        )
    writer.annotate({}, library.findings)
    # With the files' own time, chunks that are computed again have the same stamps, and a run can still resume.
    newest_ns = max(path.stat().st_mtime_ns for path in library.paths)
    for path in folder.rglob("*"):
        os.utime(path, ns=(newest_ns, newest_ns))


class LibraryWriter:
    """Appends to the store a shard at a time."""

    def __init__(self, folder: Path, kind: Kind, computed: bool) -> None:
        chunk_rows = 1 << ((CHUNK_BYTES // kind.row_bytes).bit_length() - 1)
        self.rows, self._shard_rows = 0, max(chunk_rows, min(SHARD_CHUNKS * chunk_rows, MOST_SHARD_ROWS))
        self._packed, self._names, self._structures = bytearray(), list[str](), list[str]()
        made_by = {"rdkit": require("rdkit", "molecular").__version__} if computed else {}
        self._group = zarr.create_group(folder)
        self._fingerprints = self._group.create_array(
            FINGERPRINTS,
            shape=(0, kind.row_bytes),
            dtype=np.uint8,
            chunks=(chunk_rows, kind.row_bytes),
            shards=(self._shard_rows, kind.row_bytes),
            compressors=compressors(),
            dimension_names=("compound", "byte"),
            attributes={KIND_ATTRIBUTE: kind.record(), "bit_order": "little", "coordinates": IDS, **made_by},
        )
        self._ids = self._create_texts(IDS)
        self._smiles = self._create_texts(SMILES) if computed else None

    def _create_texts(self, name: str) -> "zarr.Array[Any]":
        return self._group.create_array(
            name,
            shape=(0,),
            dtype=str,
            chunks=(min(ID_CHUNK_ROWS, self._shard_rows),),
            shards=(self._shard_rows,),
            compressors=compressors(),
            dimension_names=("compound",),
        )

    def add(self, converted: Converted) -> None:
        self._packed += converted.fingerprints.tobytes()
        self._names += converted.ids
        self._structures += converted.smiles
        while len(self._names) >= self._shard_rows:
            self._write(self._shard_rows)

    def close(self) -> int:
        """Write what is left, and return the number of rows."""
        if self._names:
            self._write(len(self._names))
        return self.rows

    def annotate(self, note: dict[str, str], findings: Findings) -> None:
        """Store `note` with the group, and each warning with the array that it concerns."""
        self._group.attrs["headrace"] = note
        add_warnings(self._fingerprints, findings.record_warnings)
        add_warnings(self._ids, findings.name_warnings)

    def _write(self, count: int) -> None:
        row_bytes = self._fingerprints.shape[1]
        self._fingerprints.append(
            np.frombuffer(self._packed[: count * row_bytes], np.uint8).reshape(count, -1)
        )
        self._ids.append(np.array(self._names[:count], np.dtypes.StringDType()))
        if self._smiles is not None:
            self._smiles.append(np.array(self._structures[:count], np.dtypes.StringDType()))
        del self._packed[: count * row_bytes], self._names[:count], self._structures[:count]
        self.rows += count
