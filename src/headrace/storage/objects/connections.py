"""From a URL and the environment to an obstore client: credentials, regions and what to advise if they fail."""

import base64
import functools
import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from obstore.store import HTTPStore, from_url

from headrace.errors import InputError
from headrace.storage.objects.credentials import credentials_for
from headrace.units import parse_seconds

CONNECT_SECONDS = 5
TIMEOUT_VARIABLE = "HEADRACE_TIMEOUT"
DEFAULT_TIMEOUT = "30s"

PROVIDERS = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE", "abfs": "AZURE", "abfss": "AZURE"}
"""By scheme, the word with which the provider's environment variables begin."""

ADVICE = {
    "AWS": "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or set AWS_SKIP_SIGNATURE=false to "
    "use this machine's role. A requester-pays bucket needs AWS_REQUEST_PAYER=requester.",
    "GOOGLE": "Check GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_BEARER_TOKEN, or set GOOGLE_SKIP_SIGNATURE=false to use "
    "this machine's service account. A requester-pays bucket needs GOOGLE_CLOUD_QUOTA_PROJECT.",
    "AZURE": "Check AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN (a connection "
    "string is not read), or set AZURE_SKIP_SIGNATURE=false to use this machine's identity.",
    None: "Check the address, and that the server allows reading it.",
}

# The variables by which obstore chooses credentials, without the provider's word. Its S3Config, GCSConfig and
# AzureConfig list them.
_CREDENTIALS = {
    "AWS": "ACCESS_KEY_ID WEB_IDENTITY_TOKEN_FILE CONTAINER_CREDENTIALS_RELATIVE_URI CONTAINER_CREDENTIALS_FULL_URI",
    "GOOGLE": "APPLICATION_CREDENTIALS BEARER_TOKEN SERVICE_ACCOUNT SERVICE_ACCOUNT_KEY SERVICE_ACCOUNT_PATH",
    "AZURE": "STORAGE_ACCOUNT_KEY STORAGE_ACCESS_KEY STORAGE_MASTER_KEY STORAGE_SAS_KEY STORAGE_SAS_TOKEN "
    "STORAGE_TOKEN STORAGE_USE_EMULATOR STORAGE_CLIENT_ID CLIENT_ID FEDERATED_TOKEN_FILE USE_AZURE_CLI "
    "CREDENTIAL_TYPE MSI_ENDPOINT MSI_RESOURCE_ID IDENTITY_ENDPOINT OBJECT_ID FABRIC_SESSION_TOKEN",
}
_SWITCHED_OFF = ("false", "0", "no", "n", "off")
_GCLOUD_LOGIN = Path("~/.config/gcloud/application_default_credentials.json")

_regions: dict[str, str] = {}
"""By an S3 bucket's address, the region that its server named."""


def connect(url: str) -> Any:
    """A client whose keys count from `url`. It sends nothing yet."""
    provider = PROVIDERS.get(url.partition(":")[0])
    try:
        timeout_seconds = parse_seconds(os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT)
    except ValueError as error:
        raise InputError(f"{TIMEOUT_VARIABLE}: {error}.") from None
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(f"{provider}_") and value
    }
    region = _regions.get(_bucket_address(url)) if provider == "AWS" else None
    given = frozenset(credentials_for(url).items())
    return _client(url, provider, frozenset(variables.items()), given, region, timeout_seconds, os.getpid())


def find_region(url: str) -> bool:
    """Ask S3 where the bucket is, since obstore does not. If S3 tells, `connect` uses that region from then on."""
    import httpx

    address = _bucket_address(url)
    try:
        region = httpx.head(address, timeout=CONNECT_SECONDS).headers.get("x-amz-bucket-region")
    except httpx.HTTPError:
        return False
    if region:
        _regions[address] = region
    return bool(region)


def is_anonymous(provider: str, variables: dict[str, str]) -> bool:
    """With no credentials in sight, obstore would ask the cloud's metadata address, and stall outside one."""
    if f"{provider}_SKIP_SIGNATURE" in variables:
        return False
    for name in _CREDENTIALS[provider].split():
        if variables.get(f"{provider}_{name}", "false").lower() not in _SWITCHED_OFF:
            return False
    return not (provider == "GOOGLE" and _GCLOUD_LOGIN.expanduser().exists())


def _bucket_address(url: str) -> str:
    variables = {**os.environ, **credentials_for(url)}
    region = variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION") or "us-east-1"
    endpoint = f"https://s3.{region}.amazonaws.com"
    for name in (
        "AWS_ENDPOINT",
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
    ):  # The last one that is set counts.
        endpoint = variables.get(name) or endpoint
    return f"{endpoint.rstrip('/')}/{urlsplit(url).hostname}"


@functools.lru_cache(maxsize=32)
def _client(
    url: str,
    provider: str | None,
    environment: frozenset[tuple[str, str]],
    given: frozenset[tuple[str, str]],
    region: str | None,
    timeout_seconds: float,
    process: int,
) -> Any:
    """Kept, so that a later run finds its connections open; but they never cross a fork, hence `process`."""
    options: Any = {
        "allow_http": True,
        "connect_timeout": f"{CONNECT_SECONDS}s",
        "timeout": "24h",  # A slow link may take long; it is silence that counts as a fault.
        "read_timeout": f"{max(1, round(timeout_seconds * 1e3))}ms",
    }
    retries: Any = {"max_retries": 0}
    if provider is None:
        login = urlsplit(url).netloc.rpartition("@")[0]
        if login:  # obstore would drop it.
            secret = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()
            options["default_headers"] = {"Authorization": f"Basic {secret}"}
            url = url.replace(f"{login}@", "", 1)
        return HTTPStore.from_url(url, client_options=options, retry_config=retries)
    variables = dict(environment) | dict(given)
    base, _, signature = url.partition("?")
    config: Any = {name.lower(): value for name, value in given}
    if region:
        config.pop("aws_default_region", None)
        config["aws_region"] = region
    if signature:
        config |= {"sas_key": signature, "credential_type": "sas_token"}
    elif is_anonymous(provider, variables):
        config["skip_signature"] = True
    elif "GOOGLE_CLOUD_QUOTA_PROJECT" in variables:
        options["default_headers"] = {"x-goog-user-project": variables["GOOGLE_CLOUD_QUOTA_PROJECT"]}
    keys = _given_aws_keys(dict(given))
    return from_url(
        base, config=config, client_options=options, retry_config=retries, credential_provider=keys
    )


def _given_aws_keys(given: dict[str, str]) -> Any:
    """As settings, obstore would send these keys with the session token of the environment's."""
    if "AWS_ACCESS_KEY_ID" not in given:
        return None
    keys = {
        "access_key_id": given["AWS_ACCESS_KEY_ID"],
        "secret_access_key": given.get("AWS_SECRET_ACCESS_KEY", ""),
        "token": given.get("AWS_SESSION_TOKEN"),
        "expires_at": None,
    }
    return lambda: keys
