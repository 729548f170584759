"""Several compound files as one library of fingerprints, computed on every core."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, InputError, require
from headrace.formats.compounds.columns import Columns
from headrace.formats.compounds.files import open_compounds
from headrace.formats.compounds.fingerprints import COMPUTABLE, Kind
from headrace.formats.compounds.records import Converted, Findings, Notation, Record, convert

TASK_RECORDS = 1000

_LOCAL_TASKS = 5
_TASKS_PER_WORKER = 3

_Task = tuple[Path, int, list[Record], Notation]
"""A file, the bytes of all files that had been read by the end of these records, the records and their notation."""


FINGERPRINTS, IDS, SMILES = "fingerprints", "ids", "smiles"
"""The arrays of a fingerprint store."""


class Library:
    """Making one refuses what cannot work. `kind` is that of its fingerprints, and RDKit `computes` some or none."""

    def __init__(self, paths: list[Path], columns: Columns, encoding: str | None, asked: Kind) -> None:
        self.paths, self._columns, self._encoding = paths, columns, encoding
        self.kind, self.computes = _survey(paths, columns, encoding, asked)
        self.findings = Findings()
        """Complete once all compounds have been read."""

    def converted(self, workers: int | None) -> Generator[tuple[Path, int, Converted]]:
        """Runs of compounds in order, each with its file and the stored bytes of all files that are done."""
        if workers is not None and workers < 1:
            raise InputError(f"workers is {workers}. Give 1 or more, or leave it out to use every core.")
        tasks = _tasks(self.paths, self._columns, self._encoding, self.findings)
        return _convert_all(tasks, self.kind, workers if self.computes else 1)


def _survey(paths: list[Path], columns: Columns, encoding: str | None, asked: Kind) -> tuple[Kind, bool]:
    """The store's kind, and whether RDKit has to compute any of it. What cannot work is refused here."""
    if not paths:
        raise InputError("There is no file to import. Name at least one SMILES, CSV, SDF, MOL2 or FPS file.")
    kind, origin = asked, "the options ask for"
    widths: dict[int, Path] = {}
    molecules: Path | None = None
    has_records = False
    for path in paths:
        if path.exists() and not path.is_file():
            raise InputError(
                f"{path} is not a regular file. Name the SMILES, CSV, SDF, MOL2 or FPS files themselves."
            )
        with open_compounds(path, columns, encoding) as file:
            has_records |= next(file.records, None) is not None
        if not kind.agrees(file.kind):
            raise InputError(
                f"{path} holds {file.kind}, but {origin} {kind}. Import each kind into its own store."
            )
        if kind | file.kind != kind:
            kind, origin = kind | file.kind, f"{path} holds"
        if file.notation != "fps":
            molecules = path
        elif file.row_bytes:
            widths[file.row_bytes] = path
    if not has_records:
        raise InputError(f"There are no compounds in {', '.join(map(str, paths[:3]))}. Check the file names.")
    if widths and molecules and kind.name not in COMPUTABLE:
        raise InputError(
            f"The FPS fingerprints are {kind}, so those of {molecules} cannot be made to match. "
            "Import them apart, or say which fingerprint the FPS files hold."
        )
    return _with_width(kind, widths), molecules is not None


def _with_width(kind: Kind, widths: dict[int, Path]) -> Kind:
    """The kind in full. `widths` has a file for each number of bytes that FPS fingerprints were found to take."""
    if widths:
        kind = kind.filling(next(iter(widths)))
    if not widths or kind.name in COMPUTABLE:
        kind = kind.with_defaults()
    for row_bytes, path in widths.items():
        if row_bytes != kind.row_bytes:
            raise InputError(
                f"{path} holds fingerprints of {row_bytes} bytes, but the store's have {kind.bits} bits. "
                "Import each width into its own store."
            )
    return kind


def _tasks(paths: list[Path], columns: Columns, encoding: str | None, findings: Findings) -> Iterator[_Task]:
    """The records of all files. Each file's warnings are added to `findings` when it has been read."""
    earlier_bytes = 0
    for path in paths:
        with open_compounds(path, columns, encoding) as file:
            while records := list(islice(file.records, TASK_RECORDS)):
                yield path, earlier_bytes + file.raw.tell(), records, file.notation
        findings.name_warnings += file.findings.name_warnings
        findings.record_warnings += file.findings.record_warnings
        earlier_bytes += path.stat().st_size


def _convert_all(
    tasks: Iterator[_Task], kind: Kind, workers: int | None
) -> Generator[tuple[Path, int, Converted]]:
    """Results in order. The first tasks run here, so that a small file does not wait for workers to start."""
    for path, done_bytes, records, notation in tasks if workers == 1 else islice(tasks, _LOCAL_TASKS):
        yield path, done_bytes, convert(records, notation, kind)
    following = next(tasks, None)
    if following is None:
        return
    # Unlike the standard library's, these workers neither fork threads nor run the caller's script again.
    loky = require("joblib.externals.loky", "molecular")
    workers = workers or loky.cpu_count()
    pool = loky.ProcessPoolExecutor(workers, initializer=_follow_parent, initargs=(os.getpid(),))
    waiting = deque[Any]()
    try:
        for path, done_bytes, records, notation in chain([following], tasks):
            waiting.append((path, done_bytes, pool.submit(convert, records, notation, kind)))
            if len(waiting) > _TASKS_PER_WORKER * workers:
                yield _result(*waiting.popleft())
        yield from starmap(_result, waiting)
    finally:
        pool.shutdown(kill_workers=True)


def _follow_parent(parent: int) -> None:
    """Make a worker leave Ctrl-C to its parent, and end when the parent does, even if that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _result(path: Path, done_bytes: int, future: Any) -> tuple[Path, int, Converted]:
    try:
        return path, done_bytes, future.result()
    except BrokenExecutor:
        raise HeadraceError(
            f"A worker died while fingerprinting {path}, as happens when memory runs out or RDKit crashes. "
            "Try again with fewer workers."
        ) from None
