"""The one object that says what a bucket holds of a run, and which objects there headrace wrote.

Every file of the run's folder is known by the digest of its content. That content lies under the file's own name
if it is *shown*, as a finished result is, and else under its digest in a hidden folder. Such objects never change,
so writing the index takes the run from one whole state to the next.
"""

from pathlib import PurePosixPath
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from headrace.buckets.client import Bucket, Versioned
from headrace.errors import InputError
from headrace.storage import versions

KEY = ".headrace/objects.json"
CONTENTS = ".headrace/contents"


def _inside(path: str) -> str:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ValueError("it leads out of the folder")
    return path


Name = Annotated[str, AfterValidator(_inside)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class File(NamedTuple):
    digest: Digest
    size_bytes: int
    modified_ns: int


class Shown(NamedTuple):
    digest: Digest
    size_bytes: int
    tag: str


class Index(BaseModel):
    format: int = versions.BUCKET_INDEX
    writer: str = ""
    """Names the working copy that this is a state of."""
    revision: str = ""
    files: dict[Name, File] = {}
    shown: dict[Name, Shown] = {}
    """The objects that headrace wrote outside the hidden folder. It replaces and removes no others."""
    announced: dict[Name, File] = {}
    """Those that it was about to write."""


def parse_index(bucket: Bucket, found: Versioned | None) -> Index:
    if found is None:
        return Index()
    try:
        versions.refuse_newer(
            f"{bucket.location}/{KEY}",
            _Format.model_validate_json(found.content).format,
            versions.BUCKET_INDEX,
        )
        return Index.model_validate_json(found.content)
    except ValidationError as error:
        raise InputError(
            f"{KEY} in {bucket.location} is damaged, so headrace cannot tell which objects there are its own. "
            "Choose another --out."
        ) from error


class _Format(BaseModel):
    format: int


def content_key(digest: str) -> str:
    return f"{CONTENTS}/{digest}"
