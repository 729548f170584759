"""What a bucket holds of a run: restoring a folder from it, saving a folder to it, and showing the results."""

import itertools
import os
import re
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from headrace.buckets.client import LARGEST_COPY_BYTES, Bucket, Listed
from headrace.buckets.index import CONTENTS, KEY, File, Shown, content_key, parse_index
from headrace.buckets.lease import taken_over
from headrace.buckets.snapshots import opened
from headrace.engine.resume.folder import CARD, FOLDER, PAGES
from headrace.errors import InputError
from headrace.storage.writing.durable import remove, writing

Files = Mapping[str, File]

_IN_A_RESULT = re.compile(r"(.*\.(?:zarr|parquet))/")
_METADATA = "zarr.json"


class Contents:
    """Making it reads the index, and holds it to the objects that are there now. Nothing is written."""

    def __init__(self, bucket: Bucket, names: Iterable[str] = ()) -> None:
        """`names` are the results that a job is about to write."""
        self.bucket = bucket
        found = bucket.read(KEY)
        self.index, self._version = parse_index(bucket, found), found and found.version
        known = {
            *self.index.shown,
            *self.index.announced,
            *itertools.filterfalse(_is_hidden, self.index.files),
        }
        self._objects = bucket.listing([*names, CARD, *PAGES, *known])
        self._hidden = {key.rpartition("/")[2] for key in bucket.under(CONTENTS)} if found else set()
        """The digests whose content lies in the hidden folder."""
        keys = list(self._objects.keys() & known)
        recognised = zip(keys, bucket.map(self._recognise, keys), strict=True)
        self.index.shown, self.index.announced = {key: shown for key, shown in recognised if shown}, {}

    def refuse_users_objects(
        self, names: Collection[str], objects: Mapping[str, Listed] | None = None
    ) -> None:
        """Refuse to write these results or pages if someone else has put an object in them or in their place."""
        names = set(names)
        for key, listed in (self._objects if objects is None else objects).items():
            shown = self.index.shown.get(key)
            is_in_the_way = not names.isdisjoint(itertools.accumulate(key.split("/"), "{}/{}".format))
            if is_in_the_way and (shown is None or shown.tag != listed.tag):
                raise InputError(
                    f"{key} exists in {self.bucket.location}, and headrace did not write it. "
                    "Move it away, or choose another --out."
                )

    def results(self) -> set[str]:
        """The names of the results and pages that are shown, or were."""
        return {_result_of(key) for key in self.index.files if not _is_hidden(key)}

    def restore(self, folder: Path, present: Files, *, as_they_are: bool = False) -> None:
        """Make `folder`, which holds `present`, the index's state. What the bucket has lost is left out.

        With `as_they_are`, results are taken as they stand, even if someone has changed them.
        """
        files, sources = self.index.files, self._sources()

        def fetch(name: str) -> None:
            path, file = folder / name, files[name]
            is_taken_as_it_is = as_they_are and name in self._objects
            source = name if is_taken_as_it_is else sources.get(file.digest)
            if source is None or (as_they_are and not is_taken_as_it_is and not _is_hidden(name)):
                return
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            digest = self.bucket.download(source, path)
            with writing(path):
                if digest == file.digest or (digest and is_taken_as_it_is):
                    os.utime(path, ns=(file.modified_ns, file.modified_ns))
                else:  # Whatever rested on it is done again.
                    remove(path)
                    self._hidden.discard(file.digest)

        with writing(folder):
            for name in present.keys() - {name for name, file in files.items() if present.get(name) == file}:
                remove(folder / name)
            for parent, _, _ in os.walk(folder, topdown=False):
                if not any(Path(parent).iterdir()):
                    Path(parent).rmdir()
        self.bucket.map(fetch, [name for name, file in files.items() if present.get(name) != file])

    def save(self, folder: Path, files: Files) -> None:
        """Make these files the state that a run resumes from. What is shown stays as it is."""
        if files != self.index.files:
            self._hide(folder, files, self._sources().keys())
            self.index.files = dict(files)
            self.write_index()
            self._drop_unused_contents()

    def show(self, folder: Path, files: Files) -> None:
        """Save these files, and put the results and pages among them under their own names.

        What says that a result is whole, a store's metadata or a card, is removed first and written last.
        """
        index, bucket = self.index, self.bucket
        wanted = {name: file for name, file in files.items() if not _is_hidden(name)}
        same = {
            name
            for name, shown in index.shown.items()
            if name in wanted and wanted[name].digest == shown.digest
        }
        changing = {_result_of(name) for name in (wanted.keys() | index.shown.keys()) - same}
        if not changing:
            self.save(folder, files)
            return
        self.refuse_users_objects(changing, bucket.listing(changing))
        withdrawn = self._vouching_for(changing)
        same -= withdrawn
        written = {name: file for name, file in wanted.items() if name not in same}
        # The saved state must not rest on an object that is about to go.
        safe = {index.shown[name].digest for name in same} | self._hidden
        if all(map(_is_card_or_page, index.shown.keys() - same)):
            self._hide(folder, {name: file for name, file in files.items() if _is_hidden(name)}, safe)
        else:
            self._hide(folder, files, safe)
            index.files = dict(files)
        index.announced = written
        self.write_index()
        for _, names in itertools.groupby(sorted(withdrawn, key=_turn, reverse=True), _turn):
            bucket.map(bucket.delete, list(names))
        bucket.map(bucket.delete, index.shown.keys() - wanted.keys() - withdrawn)
        for _, names in itertools.groupby(sorted(written, key=_turn), _turn):
            bucket.map(lambda name: self._put(folder, name, written[name]), list(names))
        listed = bucket.listing(written)
        index.shown = {name: index.shown[name] for name in same}
        for name in written.keys() & listed.keys():
            index.shown[name] = Shown(written[name].digest, *listed[name])
        index.files, index.announced = dict(files), {}
        self.write_index()
        self._drop_unused_contents()

    def write_index(self) -> None:
        self.index.revision = uuid.uuid4().hex
        version = self.bucket.replace(KEY, self.index.model_dump_json().encode(), self._version)
        if version is None:
            raise taken_over(self.bucket)
        self._version = version

    def _recognise(self, key: str) -> Shown | None:
        """The object's entry, if it is as headrace wrote it. Copying a bucket changes tags, so content decides."""
        listed, shown = self._objects[key], self.index.shown.get(key)
        if shown and shown.tag == listed.tag:
            return shown
        entries = [
            entry for entry in (shown, self.index.announced.get(key), self.index.files.get(key)) if entry
        ]
        digests = {entry.digest for entry in entries if entry.size_bytes == listed.size_bytes}
        digest = self.bucket.download(key, None) if digests else None
        return Shown(digest, *listed) if digest and digest in digests else None

    def _sources(self) -> dict[str, str]:
        """By digest, an object with that content."""
        hidden = {digest: content_key(digest) for digest in self._hidden}
        return hidden | {shown.digest: key for key, shown in self.index.shown.items()}

    def _vouching_for(self, results: set[str]) -> set[str]:
        """The shown metadata of these results, and the cards of the folders that hold them."""
        folders = {folder for name in results if not _is_card_or_page(name) for folder in Path(name).parents}
        cards = {str(folder / CARD) for folder in folders}
        metadata = {key for key in self.index.shown if key.endswith(_METADATA) and _result_of(key) in results}
        return metadata | (cards & self.index.shown.keys())

    def _hide(self, folder: Path, files: Files, safe: Collection[str]) -> None:
        """Upload to the hidden folder each content that is not among the `safe` digests."""
        missing = {file.digest: name for name, file in files.items() if file.digest not in safe}

        def upload(digest: str) -> None:
            with opened(folder / missing[digest], files[missing[digest]][1:]) as file:
                self.bucket.upload(content_key(digest), file)
            self._hidden.add(digest)

        self.bucket.map(upload, missing)

    def _put(self, folder: Path, name: str, file: File) -> None:
        is_copyable = file.digest in self._hidden and file.size_bytes <= LARGEST_COPY_BYTES
        if not (is_copyable and self.bucket.copy(content_key(file.digest), name)):
            with opened(folder / name, file[1:]) as content:
                self.bucket.upload(name, content)

    def _drop_unused_contents(self) -> None:
        shown = {entry.digest for entry in self.index.shown.values()}
        needed = {
            file.digest
            for name, file in self.index.files.items()
            if _is_hidden(name) or file.digest not in shown
        }
        unused = self._hidden - needed
        self._hidden -= unused
        self.bucket.map(self.bucket.delete, [content_key(digest) for digest in unused])


def _is_hidden(name: str) -> bool:
    return FOLDER in name.split("/")


def _is_card_or_page(name: str) -> bool:
    return name.rpartition("/")[2] in (CARD, *PAGES)


def _result_of(key: str) -> str:
    """The store or the folder of tables that an object is a part of; or else the object itself."""
    folder, _, name = key.rpartition("/")
    if _is_card_or_page(key) or (name.endswith(".parquet") and not folder.endswith(".parquet")):
        return key  # With `each` it may lie in a folder that is named after a Zarr store.
    inside = _IN_A_RESULT.match(key)
    return inside[1] if inside else key


def _turn(name: str) -> tuple[int, int]:
    """Data is written first, then metadata and then cards, each from the inside out."""
    rank = {_METADATA: 1, CARD: 2}.get(name.rpartition("/")[2], 0)
    return rank, -name.count("/") if rank else 0
