"""The output folder's own records: who is using it, which job it holds, and which files headrace wrote."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock

from headrace.errors import InputError, StorageError
from headrace.storage.durable import TEMPORARY_SUFFIX, sync, write_text, writing

FORMAT = 1
"""Of the manifest, the markers, the run card, and the notes in result files."""
FOLDER = ".headrace"
CARD = "run.json"
PAGES = ("report.html", "trace.json")
_WORKING = ("parts", "arrays", "temporary")


@dataclass(frozen=True)
class Manifest:
    identity: dict[str, Any]
    device_kind: str
    decisions: dict[str, Any]
    """Staging, parts and output chunks, which stand for as long as the markers do."""
    results: list[str]
    """The names in the output folder that this job writes."""
    format: int = FORMAT


def read_json(path: Path) -> dict[str, Any] | None:
    """One of headrace's own files, or None if it is absent."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content["format"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Remove it, or choose another --out.") from error
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, from a newer headrace than this one. Upgrade headrace."
        )
    return content


class Ledger:
    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out / FOLDER

    def manifest(self) -> Manifest | None:
        saved = read_json(self.folder / "manifest.json")
        return Manifest(**saved) if saved else None

    def is_complete(self) -> bool:
        return (read_json(self.out / CARD) or {}).get("status") == "complete"

    def has_parts(self) -> bool:
        return any((self.folder / "parts").glob("*/[0-9]*.npz"))

    def check_free(self, results: Iterable[str], store: str) -> None:
        """Refuse, before anything is written, a folder in use or a file that would be lost."""
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{self.out} is a file. Give --out a folder.")
        if (self.folder / "lock").exists():
            with self.claim():
                pass
        manifest = self.manifest()
        ours = {*(manifest.results if manifest else ()), *((CARD, *PAGES) if self.folder.is_dir() else ())}
        for name in (*results, CARD, *PAGES):
            if name not in ours and (self.out / name).exists():
                raise InputError(
                    f"{self.out / name} exists, and headrace did not write it. Choose another --out."
                )
        if any(Path(store).resolve().is_relative_to((self.out / name).resolve()) for name in ours):
            raise InputError(
                f"The input {store} is a result in {self.out}, and would be lost. Choose another --out."
            )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder. The lock ends with its process, however that ends."""
        lock = filelock.FileLock(self.folder / "lock", thread_local=False)
        try:
            with writing(self.out):
                self.folder.mkdir(parents=True, exist_ok=True)
                busy = not _acquired(lock)
        except StorageError as error:
            raise InputError(str(error)) from error
        if busy:
            raise InputError(f"Another run is using {self.out}. Wait for it, or choose another --out.")
        try:
            yield
        finally:
            lock.release()

    def start_afresh(self, manifest: Manifest) -> None:
        """In this order, a crash never leaves a card or a marker that vouches for something removed."""
        old = self.manifest()
        with writing(self.out):
            if old:
                for name in (CARD, *PAGES):
                    remove(self.out / name)
                sync(self.out)
            for name in _WORKING:
                self.discard(self.folder / name)
            for name in old.results if old else ():
                self.discard(self.out / Path(name).name)
        write_text(self.folder / "manifest.json", json.dumps(asdict(manifest), indent=1))

    def discard(self, path: Path) -> None:
        """Remove a file or a folder all at once."""
        if path.exists():
            remove(self.folder / "discarded")
            path.rename(self.folder / "discarded")
            sync(path.parent)
        remove(self.folder / "discarded")

    def clear_temporaries(self) -> None:
        with writing(self.out):
            for path in (
                *self.out.glob(f".*{TEMPORARY_SUFFIX}"),
                *self.folder.glob(f"parts/*/.*{TEMPORARY_SUFFIX}"),
            ):
                remove(path)
            remove(self.folder / "temporary")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _acquired(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return False
    return True
