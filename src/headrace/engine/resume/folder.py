"""The output folder's own records: who is using it, which job it holds, and which files headrace wrote."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from headrace.engine.resume.ownership import users_files
from headrace.engine.sinks.registry import result_suffixes
from headrace.errors import InputError, StorageError
from headrace.storage import versions
from headrace.storage.writing.durable import (
    TEMPORARY_SUFFIX,
    put_in_place,
    remove,
    replacing,
    sync,
    sync_folders,
    write_text,
    writing,
)
from headrace.storage.writing.locking import locked

FOLDER = ".headrace"
CARD = "run.json"
PAGES = ("report.html", "trace.json")
MARKER_SUFFIX = ".part"
_WORKING = ("temporary", "parts", "arrays")
_NEXT = "next"
_PROBE_SECONDS = 0.1  # Longer than `check_free` holds the lock.
ENDINGS = {
    "failed": "failed",
    "interrupted": "was interrupted",
    "running": "has not finished: it is still going, or it was killed",
}
"""What became of a run or a sweep that is not complete, by its status."""
_STOPS = {
    "running": "began at {}, and is still running or was killed.",
    "interrupted": "was interrupted at {}.",
    "failed": "failed at {}.",
}


@dataclass(frozen=True)
class Manifest:
    identity: dict[str, Any]
    device_kind: str
    decisions: dict[str, Any]
    """Staging, parts and output chunks, which stand for as long as the markers do."""
    results: list[str]
    """The names in the output folder that this job writes."""
    format: int = versions.MANIFEST
    marker_format: int = versions.MARKERS
    updating: bool = False
    """Whether the results and the card in the folder are still those of an earlier input."""


def read_json(path: Path, newest_format: int = versions.RUN_CARD) -> dict[str, Any] | None:
    """A run card or another of headrace's own files, or None if it is absent."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        found_format = int(content["format"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UnreadableRecordError(
            f"Cannot read {path} ({error}). Run the command that wrote it again, or choose another --out."
        ) from error
    versions.refuse_newer(path, found_format, newest_format)
    return content


class UnreadableRecordError(InputError):
    """One of headrace's own files is damaged."""


class OutputFolder:
    def __init__(self, out: Path) -> None:
        self.out, self.working = out, out / FOLDER
        self.keeps_results = False
        """Set during an update: the card stays for as long as the results that it vouches for."""

    def manifest(self) -> Manifest | None:
        path = self.working / "manifest.json"
        try:
            saved = read_json(path, versions.MANIFEST)
            manifest = TypeAdapter(Manifest).validate_python(saved) if saved else None
        except (UnreadableRecordError, ValidationError) as error:
            raise self.damaged() from error
        if manifest:
            versions.refuse_newer(self.working / "parts", manifest.marker_format, versions.MARKERS)
        return manifest

    def damaged(self) -> InputError:
        return InputError(
            f"{self.working / 'manifest.json'} is damaged or unreadable, so headrace cannot tell which job or "
            f"which files in {self.out} are its own. Choose another --out, or move that whole folder away."
        )

    def write_manifest(self, manifest: Manifest, *, sync_folder: bool = True) -> None:
        with replacing(self.working / "manifest.json", sync_folder=sync_folder) as temporary:
            temporary.write_text(json.dumps(vars(manifest)), "utf-8")

    def is_complete(self) -> bool:
        """Whether the results are those of the manifest."""
        if not self.has_results():
            return False
        manifest = self.manifest()
        return not (manifest and manifest.updating)

    def has_results(self) -> bool:
        """Whether the card says `complete`."""
        try:
            return (read_json(self.out / CARD) or {}).get("status") == "complete"
        except InputError:  # A damaged card vouches for nothing, and the markers can make it again.
            return False

    def holds_work(self, manifest: Manifest) -> bool:
        """Whether starting afresh would lose anything."""
        markers = (self.working / "parts").glob(f"*/*{MARKER_SUFFIX}")
        return any(markers) or any((self.out / name).exists() for name in manifest.results)

    def check_free(self, results: Sequence[str], inputs: Iterable[str | Path]) -> None:
        """Refuse, before anything is written, a folder in use or a file that would be lost."""
        nearest = nearest_existing(self.working)
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file. Give --out a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write in {nearest}. Mend its permissions, or choose another --out.")
        if (self.working / "lock").exists() or (self.working / _NEXT).exists():
            with self.claim():
                pass
        manifest = self.manifest()
        ours = set(manifest.results if manifest else ())
        if self.working.is_dir():
            ours |= {CARD, *PAGES}
        for name in (*results, CARD, *PAGES):
            if name in ours or not os.path.lexists(self.out / name):
                continue
            if not self.working.exists() and not users_files(self.out / name):
                raise InputError(
                    f"{self.out / name} seems to be copied from another run, without the hidden folder {FOLDER} "
                    "that says which job it belongs to. Remove it yourself, or choose another --out."
                )
            raise InputError(
                f"{self.out / name} exists, and headrace did not write it. Choose another --out."
            )
        # These are written anew by any run. A store is looked into only when it is about to change.
        self.refuse_users_files(name for name in (*results, CARD, *PAGES) if not name.endswith(".zarr"))
        out = self.out.resolve()
        for path in inputs if ours else ():
            if any(map(Path(path).resolve().is_relative_to, (out / name for name in ours))):
                raise InputError(
                    f"The input {path} is a result in {self.out}, and would be lost. Choose another --out."
                )

    def refuse_users_files(self, names: Iterable[str], *, updating: bool = False) -> None:
        """Refuse to replace these results or pages if the user has put something in them or in their place."""
        for name in names:
            for path in users_files(self.out / name, self._last_written(updating=updating)):
                if path != self.out / name and (path / "zarr.json").exists():
                    raise InputError(
                        f"The array {path} was added or changed after the run, or was copied without its files' "
                        f"times (`cp -r`; `cp -a` keeps them). Move it away, remove {name} yourself, or choose "
                        "another --out."
                    )
                raise InputError(
                    f"{path} exists, and headrace did not write it. Move it away, or choose another --out."
                )

    def _last_written(self, *, updating: bool) -> float:
        """The Unix time after which headrace has written no chunk of a result.

        A chunk comes before its marker, and before the card unless an update is unfinished. The card alone will
        not do, since a run that finds nothing to do writes it again.
        """
        parts, card, times = self.working / "parts", self.out / CARD, [math.inf]
        if parts.is_dir():
            times.append(max(path.stat().st_mtime for path in (parts, *parts.glob("*/"))))
        if card.exists() and not updating:
            times.append(card.stat().st_mtime)
        return min(times)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder. The lock ends with its process, however that ends."""
        busy = f"Another run is using {self.out}. Wait for it, or choose another --out."
        with ExitStack() as held:
            try:
                with writing(self.out):
                    self.working.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(self.working / "lock", busy, wait_seconds=_PROBE_SECONDS))
            except StorageError as error:
                raise InputError(str(error)) from error
            self._finish_switch()
            yield

    def switch(self, draft: Path, manifest: Manifest) -> None:
        """Replace the manifest, the markers and the unfinished arrays at once, by those in a folder of temporaries."""
        write_text(draft / "manifest.json", json.dumps(vars(manifest)))
        with writing(self.out):
            sync_folders(draft)
            draft.rename(self.working / _NEXT)
            sync(self.working)
        self._finish_switch()

    def _finish_switch(self) -> None:
        """After a kill, whoever next holds the folder goes on from here."""
        source = self.working / _NEXT
        if not source.exists():
            return
        with writing(self.out):
            for name in ("parts", "arrays", "manifest.json"):
                if (source / name).is_dir():
                    self.discard(self.working / name)
                if (source / name).exists():
                    (source / name).replace(self.working / name)
                    sync(self.working)
                    sync(source)
            self.discard(source)

    def replace_results(self, source: Path, names: Iterable[str]) -> None:
        """Put the whole results in `source` in the place of the earlier ones. One that it lacks is removed."""
        with writing(self.out):
            for name in PAGES:
                remove(self.out / name)
            for name in (Path(name).name for name in names if name.endswith(result_suffixes())):
                if (source / name).exists():
                    put_in_place(source / name, self.out / name)
                else:
                    self.discard(self.out / name)
            sync(self.out)

    def start_afresh(self, manifest: Manifest) -> None:
        """In this order, a crash never leaves a card or a marker that vouches for something removed."""
        old = self.manifest()
        with writing(self.out):
            self.withdraw()
            for name in _WORKING:
                self.discard(self.working / name)
            for name in old.results if old else ():
                if name.endswith(result_suffixes()):
                    self.discard(self.out / Path(name).name)
        # The manifest's name is flushed with the folders for the markers, before there is any marker.
        self.write_manifest(manifest, sync_folder=False)

    def write_card(self, card: Mapping[str, Any]) -> None:
        """Only a card that says `complete` is flushed. Any other promises nothing, and is replaced soon."""
        path = self.out / CARD
        if card["status"] == "complete":
            write_text(path, json.dumps(card, indent=1))
            return
        if self.keeps_results and self.has_results():
            self.note_unfinished_update(card)
            return
        temporary = self.working / f".card{TEMPORARY_SUFFIX}"
        with writing(path):
            temporary.write_text(json.dumps(card, indent=None if card["status"] == "running" else 1), "utf-8")
            temporary.replace(path)

    def note_unfinished_update(self, update_card: Mapping[str, Any]) -> None:
        """Say in the card of the earlier results that an update of them is running, or how it stopped."""
        card = read_json(self.out / CARD) or {}
        status, written, error = update_card["status"], update_card["written"], update_card.get("error", "")
        when = f"{datetime.fromisoformat(written):%Y-%m-%d %H:%M} UTC"
        notice = f"These results may be out of date: an update {_STOPS[status].format(when)} {error}".strip()
        earlier = card.get("unfinished_update", {}).get("notice")
        card["warnings"] = [notice, *(text for text in card.get("warnings", ()) if text != earlier)]
        card["unfinished_update"] = {"status": status, "written": written, "error": error, "notice": notice}
        write_text(self.out / CARD, json.dumps(card, indent=1))

    def withdraw(self) -> None:
        """Remove the card and the pages, before anything that they vouch for changes."""
        present = [self.out / name for name in (CARD, *PAGES) if (self.out / name).exists()]
        if present and not self.keeps_results:
            for path in present:
                remove(path)
            sync(self.out)

    def discard(self, path: Path) -> None:
        """Remove a file or a folder all at once."""
        if path.exists():
            remove(self.working / "discarded")
            path.rename(self.working / "discarded")
            sync(path.parent)
        remove(self.working / "discarded")

    def clear_temporaries(self) -> None:
        """After this no worker of an earlier attempt can publish anything, since each writes there first."""
        with writing(self.out):
            for folder in (self.out, self.working, self.working / "parts"):
                for path in folder.glob(f".*{TEMPORARY_SUFFIX}"):
                    remove(path)
            remove(self.working / "discarded")
            if (self.working / "temporary").exists():
                (self.working / "temporary").rename(self.working / "discarded")
                with suppress(OSError):  # A file may still be open on NFS.
                    remove(self.working / "discarded")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))
