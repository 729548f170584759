"""Credentials that a program hands over for some URLs, in place of those in the environment."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

Variables = Mapping[str, str]
"""By the names of the provider's environment variables, such as `AWS_ACCESS_KEY_ID`."""

_lock = threading.Lock()
_given: list[tuple[str, Variables]] = []
"""They belong to the process, since a run reads and writes on many threads."""


@contextmanager
def using_credentials(by_url: Mapping[str, Variables]) -> Iterator[None]:
    """During the block, reach each URL and all below it with these variables. `s3://` stands for every S3 bucket.

    Where several URLs cover an object, the longest counts. A run passes them on to its Dask workers.
    """
    entries = [(_as_folder(url), dict(variables)) for url, variables in by_url.items()]
    with _lock:
        _given.extend(entries)
    try:
        yield
    finally:
        with _lock:
            for entry in entries:
                _given.remove(entry)


def given_credentials() -> dict[str, Variables]:
    """All that is in force, as `using_credentials` takes it."""
    with _lock:
        return dict(_given)


def credentials_for(url: str) -> Variables:
    given, folder = given_credentials(), _as_folder(url)
    return given.get(max(filter(folder.startswith, given), key=len, default=""), {})


def _as_folder(url: str) -> str:
    return url.partition("?")[0].removesuffix("/") + "/"
