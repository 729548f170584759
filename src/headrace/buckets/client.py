"""Writing, listing and downloading the objects under an output's URL."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import obstore
from obstore import exceptions

from headrace.storage.objects.remote import Remote
from headrace.storage.writing.durable import writing
from headrace.units import GiB, MiB

LARGEST_COPY_BYTES = 4 * GiB
"""S3 copies at most 5 GiB in one request."""

_THREADS = 16
_PIECE_BYTES = 8 * MiB
_MOST_PIECES = 9000  # S3 takes 10,000.

Item = TypeVar("Item")
Result = TypeVar("Result")


class Listed(NamedTuple):
    size_bytes: int
    tag: str
    """Changes when the object does."""


class Versioned(NamedTuple):
    content: bytes
    version: Any
    """What a conditional write names."""


class Bucket(Remote):
    """Keys count from the output's URL. Requests that may pass are tried again, as reads are."""

    def read(self, key: str) -> Versioned | None:
        def request() -> Versioned:
            response = obstore.get(self._store, key)
            version = _version(response.meta)
            return Versioned(bytes(response.bytes()), version)

        return self._retrying(key, request)

    def replace(self, key: str, content: bytes, version: Any) -> Any:
        """Write only over that version, or with None only where nothing is. Gives the new version, or else None."""

        def request() -> Any:
            try:
                return _version(
                    obstore.put(self._store, key, content, mode=version or "create", use_multipart=False)
                )
            except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
                return None

        written = self._retrying(key, request, "write")
        if written:
            return written
        found = self.read(key)  # A try whose answer was lost may have written it.
        return found.version if found and found.content == content else None

    def upload(self, key: str, file: BinaryIO) -> None:
        size_bytes = os.fstat(file.fileno()).st_size
        piece_bytes = max(_PIECE_BYTES, size_bytes // _MOST_PIECES)

        def request() -> Any:
            file.seek(0)
            if size_bytes <= piece_bytes:
                return obstore.put(self._store, key, file.read(), use_multipart=False)
            pieces = iter(lambda: file.read(piece_bytes), b"")
            return obstore.put(self._store, key, pieces, chunk_size=piece_bytes, max_concurrency=4)

        self._retrying(key, request, "write")

    def copy(self, source: str, key: str) -> bool:
        """On the server. False if `source` is absent."""

        def request() -> bool:
            obstore.copy(self._store, source, key)
            return True

        return bool(self._retrying(key, request, "write"))

    def delete(self, key: str) -> None:
        self._retrying(key, lambda: obstore.delete(self._store, key), "remove")

    def download(self, key: str, path: Path | None) -> str | None:
        """The digest of the object, which is saved at `path` if there is one. None if it is absent."""

        def request() -> str:
            digest, pieces = hashlib.sha256(), obstore.get(self._store, key).stream(_PIECE_BYTES)
            target = path or Path(os.devnull)
            with writing(target):
                file = target.open("wb", buffering=0)
            with file:
                for piece in pieces:
                    digest.update(piece)
                    with writing(target):
                        file.write(piece)
            return digest.hexdigest()

        return self._retrying(key, request)

    def under(self, folder: str) -> dict[str, Listed]:
        def request() -> dict[str, Listed]:
            pages = obstore.list(self._store, folder, chunk_size=1000)
            return {meta["path"]: _listed(meta) for page in pages for meta in page}

        return self._retrying(folder, request) or {}

    def listing(self, keys: Iterable[str]) -> dict[str, Listed]:
        """All objects that begin with the same step as one of these keys. The URL may hold much else."""
        steps = {key.partition("/")[0] for key in keys}
        top = self._retrying("", lambda: obstore.list_with_delimiter(self._store))
        found = (
            {meta["path"]: _listed(meta) for meta in top["objects"] if meta["path"] in steps} if top else {}
        )
        folders = steps & {folder.rstrip("/") for folder in top["common_prefixes"]} if top else set()
        for objects in self.map(self.under, folders):
            found |= objects
        return found

    def map(self, request: Callable[[Item], Result], items: Collection[Item]) -> list[Result]:
        """Several requests at once. After an error or an interrupt, no more are begun."""
        threads = ThreadPoolExecutor(_THREADS, "headrace bucket")
        try:
            return list(threads.map(request, items))
        finally:
            threads.shutdown(cancel_futures=True)


def _version(answer: Any) -> dict[str, str]:
    """S3 and Azure compare the tag, and Google the version."""
    return {name: answer[name] for name in ("e_tag", "version") if answer.get(name)}


def _listed(meta: Any) -> Listed:
    return Listed(meta["size"], (meta["e_tag"] or str(meta["last_modified"])).strip('"'))
