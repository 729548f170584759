"""Buckets and web servers, through obstore."""

import hashlib
import random
import re
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlsplit

import obstore
from obstore import exceptions

from headrace.errors import InputError, StorageError, TransientError
from headrace.storage.objects.connections import ADVICE, PROVIDERS, TIMEOUT_VARIABLE, connect, find_region
from headrace.storage.objects.local import UNVERSIONED, Blob, ForbiddenError
from headrace.storage.objects.waiting import Waiter
from headrace.urls import HIDDEN, Location, redact

ATTEMPTS = 5
TIMEOUTS = 2
"""How many of the attempts may end in a time-out."""
FIRST_PAUSE_SECONDS = 0.25

Result = TypeVar("Result")

# obstore gives a reply's status and body only inside the text of its error.
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_LASTING = re.compile(r"redirect|header missing|invalid peer certificate|builder error", re.IGNORECASE)
_OTHER_REGION = re.compile(
    r"redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint"
)
_WRITING_RIGHTS = "An output needs the rights to list, read, write and delete."
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_UNREAD_LOGIN = re.compile(r"external_account|impersonated_service_account")


class Remote:
    remote = True

    def __init__(self, url: str) -> None:
        base, mark, query = url.partition("?")
        self._provider = PROVIDERS.get(url.partition(":")[0])
        # In a bucket, # is part of a key. On the web it begins a fragment, which is never sent.
        base = base.replace("#", "%23") if self._provider else base.partition("#")[0]
        self.location = Location(base.rstrip("/") + mark + query)
        self._waiter = Waiter()
        _check_url(Location(url), self._provider)
        try:
            if not urlsplit(base).hostname:
                raise ValueError("it names no host or bucket")
            self._store = connect(self.location.reveal())
        except (exceptions.BaseError, ValueError) as error:
            raise InputError(
                f"Cannot open {Location(url)}: {_summary(error)}. {self._advice(error)}"
            ) from None

    def get(self, key: str, start: int, count: int) -> Blob | None:
        return self._retrying(key, lambda: self._get_range(key, start, count))

    def whole(self, key: str, limit_bytes: int) -> Blob | None:
        return self._retrying(key, lambda: _receive(obstore.get(self._store, key), limit_bytes))

    def stamp(self, key: str) -> int:
        meta = self._retrying(key, lambda: obstore.head(self._store, key))
        return _stamp(meta) if meta else 0

    def folders(self, prefix: str) -> list[str] | None:
        if self._provider is None:
            return None
        try:
            listing = self._retrying(prefix, lambda: obstore.list_with_delimiter(self._store, prefix or None))
        except StorageError:
            return None
        return listing and [path.rstrip("/").rpartition("/")[2] for path in listing["common_prefixes"]]

    def entries(self) -> tuple[list[str], list[str]]:
        """The names of the folders at the top, and those of the objects."""
        if self._provider is None:
            raise InputError(f"{self.location} cannot be listed, as it is no bucket. Name each store.")
        listing = self._retrying("", lambda: obstore.list_with_delimiter(self._store))
        if listing is None:
            return [], []
        folders = [path.rstrip("/") for path in listing["common_prefixes"]]
        return folders, [meta["path"] for meta in listing["objects"] if meta["path"]]

    def keys(self, most: int) -> list[str] | None:
        def listed() -> list[str]:
            found: list[str] = []
            for page in obstore.list(self._store, chunk_size=1000):
                found += [meta["path"] for meta in page]
                if len(found) > most:
                    raise InputError(
                        f"{self.location} holds more than {most:,} objects. Name a folder inside it."
                    )
            return found

        if self._provider is None:
            return None
        try:
            return self._retrying("", listed)
        except ForbiddenError:
            return None

    def cancel(self) -> None:
        self._waiter.cancel()

    def _get_range(self, key: str, start: int, count: int) -> Blob:
        wanted: Any = {"suffix": count} if start < 0 else (start, start + count)
        try:
            return _receive(obstore.get(self._store, key, options={"range": wanted}), count)
        except exceptions.BaseError as error:
            # Azure has no suffix ranges, and servers differ over a range that an object cannot fill.
            about_range = _status(error) == 416 or "range" in _summary(error).lower()
            if not (about_range or isinstance(error, exceptions.NotSupportedError)):
                raise
        meta = obstore.head(self._store, key)
        first = max(0, meta["size"] + start) if start < 0 else start
        end = min(first + count, meta["size"])
        if first >= end:
            return Blob(b"", meta["size"], _stamp(meta))
        if end - first == meta["size"]:
            return _receive(obstore.get(self._store, key), count)
        return _receive(obstore.get(self._store, key, options={"range": (first, end)}), count)

    def _retrying(self, key: str, request: Callable[[], Result], verb: str = "read") -> Result | None:
        """None for 404 alone. Retrying here rather than in obstore also covers bodies that break off."""
        attempt = timeouts = 0
        while True:
            try:
                return self._waiter.call(request)
            except (exceptions.BaseError, OSError, ValueError) as error:
                if isinstance(error, FileNotFoundError) and _code(error) not in _NO_BUCKET:
                    return None
                attempt, timeouts = attempt + 1, timeouts + _timed_out(error)
                if attempt == 1 and self._follow_region(error):
                    continue
                problem = f"Cannot {verb} {key or '.'} of {self.location}: {_summary(error)}."
                if not _may_pass(error):
                    kind = ForbiddenError if _status(error) == 403 else StorageError
                    is_denied = kind is ForbiddenError and verb != "read"
                    advice = (
                        f"{_WRITING_RIGHTS} {ADVICE[self._provider]}" if is_denied else self._advice(error)
                    )
                    raise kind(f"{problem} {advice}") from None
                if attempt == ATTEMPTS or timeouts == TIMEOUTS:
                    raise TransientError(
                        f"{problem} It failed {attempt} times. Check the network and the server, then run the "
                        "same command again."
                    ) from None
            self._waiter.pause(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1))

    def _follow_region(self, error: Exception) -> bool:
        """If S3 says that the bucket is in another region, connect to that one."""
        url = self.location.reveal()
        if self._provider != "AWS" or not _OTHER_REGION.search(str(error)) or not find_region(url):
            return False
        self._store = connect(url)
        return True

    def _advice(self, error: Exception) -> str:
        if isinstance(error, exceptions.NotSupportedError):
            return "Sharded arrays need a server that answers range requests."
        if "MissingContentLength" in str(error):
            return (
                "Replies that do not state their length cannot be read. Have the server or its proxy send the files "
                "as they are stored, or download the store first."
            )
        if _code(error) in _NO_BUCKET:
            return "There is no such bucket or container. Check its name."
        if self._provider == "AWS" and _OTHER_REGION.search(str(error)):
            return "Set AWS_REGION to the bucket's region."
        if self._provider == "GOOGLE" and _UNREAD_LOGIN.search(str(error)):
            return (
                "Only the logins of users and the keys of service accounts can be read. Give a token instead: "
                'export GOOGLE_BEARER_TOKEN="$(gcloud auth application-default print-access-token)"'
            )
        if _status(error) == 403:
            return (
                f"{ADVICE[self._provider]} A bucket that you may not list also answers 403 for what is absent: "
                "ask for that right, or for a store with every chunk written and its metadata consolidated."
            )
        return ADVICE[self._provider]


def _check_url(location: Location, provider: str | None) -> None:
    base, _, query = location.reveal().partition("?")
    scheme = base.partition(":")[0]
    if query == HIDDEN or f"://{HIDDEN}@" in base:
        raise InputError(
            f"{location} lacks its token or password, which is never recorded. Give the whole URL."
        )
    if provider is None and scheme not in ("http", "https"):
        raise InputError(
            f"Cannot read {location}: {scheme}:// is not supported. Use s3, gs, az, http or https."
        )
    if ".zip/" in base.lower() + "/":
        raise InputError(
            f"{location} is a remote zip file, which cannot be read in place. Download it first."
        )
    is_signature = provider == "AZURE" and "sig" in parse_qs(query)
    if provider and query and not is_signature:
        raise InputError(
            f"Cannot read {location}: a bucket's URL takes no query, except Azure's shared access signature. "
            "Write a ? in a key as %3F, and put credentials in the environment."
        )


def _receive(response: Any, limit_bytes: int) -> Blob:
    meta, (first, end) = response.meta, response.range
    if end - first > limit_bytes:
        return Blob(b"", meta["size"], _stamp(meta))
    data = memoryview(response.bytes())
    if len(data) != end - first:
        raise ConnectionError(f"the server sent {len(data)} of {end - first} bytes")
    return Blob(data, meta["size"], _stamp(meta))


def _stamp(meta: Any) -> int:
    version = (meta["e_tag"] or "").removeprefix("W/") or meta["last_modified"].timestamp()
    digest = hashlib.blake2b(f"{meta['size']} {version}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) & ~UNVERSIONED or 2) | (0 if version else UNVERSIONED)


def _status(error: Exception) -> int | None:
    found = _STATUS.search(str(error))
    return int(found[1]) if found else None


def _code(error: Exception) -> str | None:
    """The name that a bucket's server gives the error."""
    found = _CODE.search(str(error))
    return found[1] if found else None


def _timed_out(error: Exception) -> bool:
    return _status(error) is None and ("timed out" in str(error).lower() or "TimedOut" in str(error))


def _may_pass(error: Exception) -> bool:
    status = _status(error)
    if status is not None:
        return status in (408, 429) or status >= 500 or _code(error) == "RequestTimeout"
    return isinstance(error, exceptions.GenericError | OSError) and not _LASTING.search(str(error))


def _summary(error: Exception) -> str:
    """obstore's first line, without the URL, which may hold a token."""
    line = str(error).partition("\n")[0]
    status, code = _status(error), _code(error)
    if status:
        return f"the server answered {status}" + (f" ({code})" if code else "")
    line = re.sub(r"Error performing \w+ \S+ in \S+( - |, )?|Generic \w+ error: ", "", line)
    if _timed_out(error):
        line += f" (timed out; {TIMEOUT_VARIABLE} sets the limit)"
    return redact(line).strip(" .:")[:300]
