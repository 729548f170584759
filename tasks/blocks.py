"""Credentials for buckets, from Prefect's blocks.

A block is read as its stored document, so prefect-aws, prefect-gcp and prefect-azure need not be installed.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from headrace.errors import InputError
from headrace.storage.objects.credentials import using_credentials
from headrace.urls import Location

Blocks = str | Sequence[str] | Mapping[str, str] | None
Document = Mapping[str, Any]
Variables = dict[str, Any]
"""By the names of the provider's environment variables."""


@contextmanager
def credentials_from(blocks: Blocks) -> Iterator[None]:
    """During the block, read and write buckets with the credentials that Prefect's server keeps.

    Args:
        blocks: A block's `type/name`, or a list of them; each serves all buckets of its provider. Or a table
            from URLs to blocks, each of which serves its URL and all below it. The types are `aws-credentials`,
            `minio-credentials`, `gcp-credentials`, `azure-blob-storage-credentials`, and `secret` with a JSON
            table of the provider's environment variables.

    Raises:
        InputError: A block does not exist or holds no such credentials, or two would serve the same buckets.

    Example:
        with tasks.credentials_from("aws-credentials/lab"), tasks.opened(job) as folder:
            tasks.stream(folder)
    """
    by_url: dict[str, Variables] = {}
    for url, block in _entries(blocks):
        served = _by_url(url, block, _read(block))
        if served.keys() & by_url.keys():
            raise InputError(
                f"The block {block!r} and an earlier one are for the same provider. Give a table that says "
                f'which serves where, such as {{"s3://bucket": "{block}"}}.'
            )
        by_url |= served
    with using_credentials(by_url):
        yield


def _entries(blocks: Blocks) -> list[tuple[str | None, str]]:
    if isinstance(blocks, Mapping):
        return list(blocks.items())
    listed: Sequence[Any] = blocks if isinstance(blocks, list | tuple) else [blocks]
    return [(None, block) for block in listed if block]


def _by_url(url: str | None, block: str, variables: Variables) -> dict[str, Variables]:
    """The variables of each provider, under `url` or else under the provider's schemes."""
    from headrace.storage.objects.connections import PROVIDERS  # It loads obstore, which few runs need.

    served = {}
    for scheme, provider in PROVIDERS.items():
        of_provider = {name: value for name, value in variables.items() if name.startswith(f"{provider}_")}
        if of_provider and (url is None or url.startswith(f"{scheme}://")):
            served[url or f"{scheme}://"] = of_provider
    if not served:
        raise InputError(
            f"The block {block!r} holds no credentials for {Location(url) if url else 'a bucket'}. "
            "Fill it in, or name another."
        )
    return served


def _read(block: Any) -> Variables:
    kind, _, name = block.partition("/") if isinstance(block, str) else ("", "", "")
    if kind not in _READERS or not name:  # What was given may be a secret itself, so it is not repeated.
        raise InputError(
            "'credentials' takes blocks as TYPE/NAME, such as aws-credentials/lab. "
            f"The types are {', '.join(_READERS)}."
        )
    try:
        with get_client(sync_client=True) as client:
            document = client.read_block_document_by_name(name, kind, include_secrets=True).data
    except ObjectNotFound:
        raise InputError(f"Prefect's server has no block {block!r}. `prefect block ls` lists them.") from None
    try:
        variables = _READERS[kind](document)
    except ValueError as error:
        raise InputError(f"The block {block!r} cannot be used: {error}.") from None
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in variables.items()
        if value not in (None, "")
    }


def _secret(document: Document) -> Variables:
    table = document["value"]
    if isinstance(table, str):
        with suppress(ValueError):
            table = json.loads(table)
    if not isinstance(table, dict):
        raise ValueError('its value should be a JSON table, such as {"AWS_ACCESS_KEY_ID": "..."}')
    return table


def _aws(document: Document) -> Variables:
    key = document.get("aws_access_key_id") or document.get("minio_root_user")
    if document.get("assume_role_arn") or (document.get("profile_name") and not key):
        raise ValueError("headrace neither reads AWS profiles nor assumes roles. Put keys in the block")
    return {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": document.get("aws_secret_access_key") or document.get("minio_root_password"),
        "AWS_SESSION_TOKEN": document.get("aws_session_token"),
        "AWS_REGION": document.get("region_name"),
        "AWS_ENDPOINT_URL": (document.get("aws_client_parameters") or {}).get("endpoint_url"),
    }


def _google(document: Document) -> Variables:
    return {
        "GOOGLE_SERVICE_ACCOUNT_KEY": document.get("service_account_info"),
        "GOOGLE_SERVICE_ACCOUNT": document.get("service_account_file"),
    }


def _azure(document: Document) -> Variables:
    pairs = (pair.partition("=") for pair in (document.get("connection_string") or "").split(";"))
    connection = {name.strip(): value for name, _, value in pairs}
    endpoint = connection.get("BlobEndpoint") or document.get("account_url")
    account_in_host = (urlsplit(endpoint or "").hostname or "").partition(".")[0]
    return {
        "AZURE_STORAGE_ACCOUNT_NAME": connection.get("AccountName") or account_in_host,
        "AZURE_STORAGE_ACCOUNT_KEY": connection.get("AccountKey"),
        "AZURE_STORAGE_SAS_TOKEN": connection.get("SharedAccessSignature"),
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_CLIENT_ID": document.get("client_id"),
        "AZURE_STORAGE_CLIENT_SECRET": document.get("client_secret"),
        "AZURE_STORAGE_TENANT_ID": document.get("tenant_id"),
    }


_READERS: dict[str, Callable[[Document], Variables]] = {
    "aws-credentials": _aws,
    "minio-credentials": _aws,
    "gcp-credentials": _google,
    "azure-blob-storage-credentials": _azure,
    "secret": _secret,
}
