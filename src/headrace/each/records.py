"""The record of a small store: one file that holds what a folder of its own would.

It lies where that folder would, with a suffix, and is a bundle: the manifest and the card as JSON, each table as an
Arrow stream, and the stamps of the chunks that were read. If the store has a folder too, the folder counts.
"""

import json
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.engine.card import Card
from headrace.engine.resume import bundles
from headrace.engine.resume.folder import Manifest, OutputFolder
from headrace.engine.resume.markers import Stamps
from headrace.errors import InputError
from headrace.storage import versions
from headrace.storage.writing.durable import writing
from headrace.storage.writing.tables import write_arrow_tables

SUFFIX = ".record"
_ABOUT = "about"
_READING, _WRITING = pa.ipc.IpcReadOptions(use_threads=False), pa.ipc.IpcWriteOptions(use_threads=False)


@dataclass(frozen=True)
class StoreRecord:
    manifest: Manifest
    card: Card
    frames: dict[str, str]
    """For each variable that is read from trajectory files, a digest of what their indexes hold."""


def record_path(folder: Path) -> Path:
    """`folder` is where the store's own run would lie."""
    return folder.with_name(folder.name + SUFFIX)


def has_record(folder: Path) -> bool:
    return bool(folder.name) and not folder.is_dir() and record_path(folder).is_file()


def write_record(
    folder: Path,
    record: StoreRecord,
    tables: Mapping[str, Sequence[Any]],
    stamps: Mapping[str, Stamps],
    temporaries: Path,
) -> None:
    """It appears whole or not at all. Its bytes are flushed, and flushing its name is left to the caller."""
    about = vars(record) | {"format": versions.STORE_RECORD, "manifest": vars(record.manifest)}
    entries: dict[str, Any] = {_ABOUT: np.frombuffer(json.dumps(about).encode(), np.uint8)}
    entries |= {f"tables/{name}": _as_stream(blocks) for name, blocks in tables.items()}
    for name, (chunks, values) in stamps.items():
        entries |= {f"chunks/{name}": chunks, f"stamps/{name}": values}
    path, temporary = record_path(folder), temporaries / uuid.uuid4().hex
    with writing(path):
        bundles.write(temporary, entries)
        temporary.replace(path)


def read_record(folder: Path) -> StoreRecord | None:
    """A record that the disk has damaged counts as absent, so its store is done again."""
    path = record_path(folder)
    if not bundles.is_sound(path):
        return None
    about = json.loads(bundles.read(path, [_ABOUT])[0].tobytes())
    versions.refuse_newer(path, about["format"], versions.STORE_RECORD)
    return StoreRecord(Manifest(**about["manifest"]), about["card"], about["frames"])


def read_stamps(folder: Path, name: str) -> Stamps:
    chunks, values = bundles.read(record_path(folder), [f"chunks/{name}", f"stamps/{name}"])
    return chunks, values


def read_table(folder: Path, name: str) -> Any:
    (stream,) = bundles.read(record_path(folder), [f"tables/{name}"])
    return pa.ipc.open_stream(pa.py_buffer(stream), options=_READING).read_all()


@contextmanager
def unpacked(folder: Path) -> Iterator[Path]:
    """A passing folder with the record's run in it, as a run alone leaves it but for the markers."""
    record = read_record(folder)
    if record is None:
        raise InputError(
            f"{record_path(folder)} is damaged. Run the same job again, which does that store anew."
        )
    with tempfile.TemporaryDirectory(prefix="headrace-") as name:
        output = OutputFolder(Path(name))
        output.working.mkdir()
        output.write_manifest(record.manifest)
        for result in record.manifest.results:
            write_arrow_tables(output.out / result, [read_table(folder, result)], 0, output.working)
        output.write_card(record.card)
        yield output.out


def _as_stream(blocks: Sequence[Any]) -> Any:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, blocks[0].schema, options=_WRITING) as writer:
        for block in blocks:
            writer.write_table(block)
    return np.frombuffer(stream.getvalue(), np.uint8)
