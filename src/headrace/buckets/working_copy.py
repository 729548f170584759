"""The folder on this machine in which a run works when its results go to a bucket."""

import json
import logging
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from headrace.buckets.client import Bucket
from headrace.buckets.contents import Contents
from headrace.buckets.index import File
from headrace.buckets.lease import Lease
from headrace.buckets.snapshots import ChangedError, take_snapshot
from headrace.engine.resume.folder import CARD, FOLDER, PAGES, OutputFolder, read_json
from headrace.errors import HeadraceError, InputError, StorageError
from headrace.storage import versions
from headrace.storage.home import home, working_folder
from headrace.storage.objects.locations import child
from headrace.storage.writing.durable import remove, write_text, writing
from headrace.storage.writing.locking import locked
from headrace.urls import Location

SAVE_SECONDS = 1.0
"""The least pause between two saves. A kill costs another machine the parts since the last one."""
_PAUSES_PER_LISTING = 10
"""A snapshot looks at every file, so a large output is saved less often."""


class WorkingCopy:
    """Made by `holding`. One thread at a time talks to the bucket through it."""

    def __init__(self, folder: Path, contents: Contents, lease: Lease) -> None:
        self.folder, self.contents, self._lease = folder, contents, lease
        self._files: dict[str, File] = dict(contents.index.files)
        self._settled: set[Path] = set()
        self._has_warned = False
        self.is_shown = False
        """Whether the last call of `show` came to its end."""

    def show(self) -> None:
        """Bring the bucket up to date with the folder, in which nothing may change meanwhile.

        A complete result there stays until the folder has results to take its place.
        """
        self.is_shown = False
        card = read_json(self.folder / CARD) or {}
        if card.get("status") != "complete" and not card.get("joined") and self._shows_a_complete_run():
            self.save()
            return
        self._lease.check()
        try:
            with writing(self.folder):
                self._files = take_snapshot(self.folder, self.folder, self._files)
                self.contents.show(self.folder, self._files)
        except ChangedError as error:
            raise StorageError(
                f"{error} changed while it was uploaded. Run the same command again."
            ) from None
        self.is_shown = True

    def show_unless_complete(self) -> None:
        """Say in the bucket that a run is under way. A complete result there stays until the new one is whole."""
        if not self._shows_a_complete_run():
            self.show()

    def _shows_a_complete_run(self) -> bool:
        card = read_card(self.contents.bucket.location) if CARD in self.contents.index.shown else None
        return card is not None and card["status"] == "complete"

    def save(self) -> None:
        """Keep the folder's state in the bucket, and leave what is shown there as it is."""
        self._save([self.folder])

    def refuse_losses(self, inputs: Collection[str], *, will_replace: bool) -> None:
        """Refuse, before any work, a run that would have to replace its own input or an object of the user's."""
        results, url = self.contents.results(), self.contents.bucket.location
        for location in inputs:
            key = location.partition("?")[0].removeprefix(url.partition("?")[0] + "/")
            if any(f"{key}/".startswith(f"{result}/") for result in results):
                raise InputError(
                    f"The input {location} is a result in {url}, and would be lost. Choose another --out."
                )
        # An array that the user has added to a finished store may stay for as long as that store does.
        stays = not will_replace and OutputFolder(self.folder).is_complete()
        self.contents.refuse_users_objects(
            {name for name in results if not (stays and name.endswith(".zarr"))}
        )

    def check(self) -> None:
        self._lease.check()

    def note_settled(self, folder: Path) -> None:
        """Have the next save take this folder or file, in which nothing will change any more."""
        self._settled.add(folder)

    @contextmanager
    def saving(self, *, everything: bool) -> Iterator[None]:
        """During the block, save the whole folder now and then; or only the folders that are noted as settled."""
        stopping = threading.Event()

        def keep_saving() -> None:
            pause_seconds = 0.0
            while not stopping.wait(max(SAVE_SECONDS, pause_seconds)):
                pause_seconds = _PAUSES_PER_LISTING * self._save(
                    [self.folder] if everything else list(self._settled)
                )

        thread = threading.Thread(target=keep_saving, name="headrace save", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def _save(self, folders: list[Path]) -> float:
        """Gives the processor seconds that it took. What is not saved now is saved next time, or at the end."""
        begun = time.thread_time()
        prefixes = tuple(
            "" if each == self.folder else f"{each.relative_to(self.folder)}/" for each in folders
        )
        try:
            files = {name: file for name, file in self._files.items() if not name.startswith(prefixes)}
            for folder in folders:
                files |= take_snapshot(self.folder, folder, self._files)
            self._files = files
            self._lease.check()
            self.contents.save(self.folder, files)
            self._settled -= set(folders)
        except ChangedError:
            pass
        except (HeadraceError, OSError) as error:
            if not self._has_warned:
                logging.getLogger("headrace").warning(
                    "The run goes on, but its parts are not yet saved. %s", error
                )
            self._has_warned = True
        return time.thread_time() - begun


def check_bucket(url: Location, results: Collection[str]) -> None:
    """Refuse a bucket that cannot be read, or in which a user's object is in the way. Nothing is written."""
    with _refusing():
        contents = Contents(Bucket(url.reveal()), results)
        contents.refuse_users_objects({*results, CARD, *PAGES} - contents.results())


@contextmanager
def holding(
    url: Location, results: Collection[str] = (), *, keep: bool = False, must_exist: bool = False
) -> Iterator[WorkingCopy]:
    """Hold the URL against other runs, with its working copy as the bucket has it, or further on.

    The copy is removed once the bucket has a complete run, unless `keep` says that the next run will need it.
    `must_exist` is for changing a run's pages: it refuses a URL without a run, and leaves a copy that was kept.
    """
    folder, bucket = working_folder(url), Bucket(url.reveal())
    with ExitStack() as held:
        with _refusing():
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            busy = f"Another run is using {url}. Wait for it, or choose another --out."
            held.enter_context(locked(folder.with_suffix(".lock"), busy))
            lease = held.enter_context(closing(Lease(bucket, _name_in(folder.with_suffix(".owner")))))
            contents = Contents(bucket, results)
            if must_exist:
                _refuse_without_a_run(contents)
            contents.refuse_users_objects({*results, CARD, *PAGES} - contents.results())
        state = folder.with_suffix(".state")
        was_kept = state.exists() and (folder / FOLDER / "manifest.json").exists()
        if not was_kept or state.read_text() != contents.index.writer:
            with writing(folder):
                remove(state)
                contents.restore(folder, take_snapshot(folder, folder, contents.index.files))
        contents.index.writer = _name_in(state)
        contents.write_index()  # From now on, a run that had the lease before can change nothing.
        copy = WorkingCopy(folder, contents, lease)
        with _naming(url, folder):
            yield copy
        if not (keep or (must_exist and was_kept)) and copy.is_shown and OutputFolder(folder).is_complete():
            with writing(folder):
                remove(state)
                remove(folder)


@contextmanager
def downloaded(url: Location) -> Iterator[Path]:
    """A passing copy of the run under a URL, with its results as they are now. Nothing is written to the bucket."""
    with _refusing():
        contents = Contents(Bucket(url.reveal()))
    _refuse_without_a_run(contents)
    with writing(home()):
        working_folder(url).parent.mkdir(parents=True, exist_ok=True)
        passing = tempfile.TemporaryDirectory(dir=working_folder(url).parent)
    with passing:
        folder = Path(passing.name, "out")
        contents.restore(folder, {}, as_they_are=True)
        with _naming(url, folder):
            yield folder


def read_card(url: Location, name: str = CARD) -> dict[str, Any] | None:
    """A card that is shown under the URL, or None if there is none."""
    with _refusing():
        found = Bucket(url.reveal()).read(name)
    if found is None:
        return None
    try:
        card: dict[str, Any] = json.loads(found.content)
        versions.refuse_newer(child(url, name), int(card["format"]), versions.RUN_CARD)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{child(url, name)} is no run card ({error}). Give the URL that a run had as --out."
        ) from None
    return card


def _refuse_without_a_run(contents: Contents) -> None:
    if not contents.index.files:
        raise InputError(
            f"No run had {contents.bucket.location} as its --out. If it is a copy of a run's folder, download it first."
        )


def _name_in(path: Path) -> str:
    """The random name that the file holds, or is given now."""
    if not path.exists():
        write_text(path, uuid.uuid4().hex)
    return path.read_text()


@contextmanager
def _refusing() -> Iterator[None]:
    """Before any work, a bucket that cannot be used is a fault of the job."""
    try:
        yield
    except StorageError as error:
        raise InputError(str(error)) from None


@contextmanager
def _naming(url: Location, folder: Path) -> Iterator[None]:
    """A refusal that is about the run speaks of the URL. An error of the disk keeps its path."""
    try:
        yield
    except InputError as error:
        error.args = (
            re.sub(rf"(^| in ){re.escape(str(folder))}", lambda found: found[1] + str(url), str(error)),
        )
        raise
