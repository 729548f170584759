"""S3, Google's and Azure's buckets, whose reads are plain HTTP, against a web server on loopback."""

import json

import pytest
import zarr
from storage.reading import assert_same_bits, read_array
from storage.stores import VALUES, make

from headrace.errors import InputError, StorageError
from headrace.sources.opening import open_source
from headrace.storage.objects import connections
from headrace.storage.objects.credentials import using_credentials
from support.web import serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AWS_KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
TOKENS = {"s3": AWS_KEYS, "gs": {"GOOGLE_BEARER_TOKEN": "dummy"}, "az": {"AZURE_STORAGE_TOKEN": "dummy"}}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It stands for every provider and its metadata address, and holds the sharded array `bucket/a.zarr`."""
    with serving(tmp_path / "served") as server:
        make(server.root / "bucket/a.zarr", shards=(32, 1024))
        for name in (
            "AWS_ENDPOINT_URL",
            "AWS_METADATA_ENDPOINT",
            "GOOGLE_BASE_URL",
            "AZURE_STORAGE_ENDPOINT",
        ):
            monkeypatch.setenv(name, server.url)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"):
            monkeypatch.setenv(name, server.url.removeprefix("http://"))
        monkeypatch.setenv("IDENTITY_ENDPOINT", server.url)
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "dummy")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setattr(connections, "_regions", {})
        yield server


@pytest.fixture
def export(monkeypatch):
    def export(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return export


@pytest.mark.parametrize("scheme", TOKENS)
def test_requests_are_signed_if_there_are_credentials_and_signing_is_not_switched_off(server, export, scheme):
    switch = f"{connections.PROVIDERS[scheme]}_SKIP_SIGNATURE"
    assert switch in connections.ADVICE[connections.PROVIDERS[scheme]]
    for variables, signed in (
        ({}, False),
        (TOKENS[scheme], True),
        ({switch: "true"}, False),
        ({switch: "false"}, True),
    ):
        export(variables)
        server.logins.clear()
        assert_same_bits(read_array(f"{scheme}://bucket/a.zarr", "encoded"), VALUES)
        assert {login is not None for login in server.logins} == {signed}


def test_credentials_that_are_given_for_a_url_replace_the_environments_there(server, export, tmp_path):
    export(AWS_KEYS | {"AWS_SESSION_TOKEN": "dummy"})
    with serving(tmp_path / "second") as second:
        make(second.root / "other/a.zarr")
        given = {"AWS_ACCESS_KEY_ID": "given", "AWS_SECRET_ACCESS_KEY": "x", "AWS_ENDPOINT_URL": second.url}
        with using_credentials({"s3://other": given, "s3://buck": given}):
            for bucket in ("bucket", "other"):
                assert_same_bits(read_array(f"s3://{bucket}/a.zarr", "encoded"), VALUES)
    assert {("=given/" in login, "security-token" in login) for login in second.logins} == {(True, False)}
    assert {("=dummy/" in login, "security-token" in login) for login in server.logins} == {(True, True)}
    with pytest.raises(StorageError, match="404"):  # The environment's server has no such bucket.
        open_source("s3://other/a.zarr")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_token_that_is_given_for_a_whole_provider_is_sent(server, scheme):
    with using_credentials({f"{scheme}://": TOKENS[scheme]}):
        assert_same_bits(read_array(f"{scheme}://bucket/a.zarr", "encoded"), VALUES)
    assert server.logins == {"Bearer dummy"}


@pytest.mark.parametrize(
    ("name", "value", "anonymous"),
    [
        ("AZURE_STORAGE_SAS_TOKEN", "sig=1", False),
        ("AZURE_STORAGE_USE_EMULATOR", "true", False),
        ("AZURE_CREDENTIAL_TYPE", "azure_cli", False),
        ("AZURE_OBJECT_ID", "1234", False),
        ("AZURE_USE_AZURE_CLI", "false", True),
        ("AZURE_OPENAI_API_KEY", "1234", True),
    ],
)
def test_only_the_variables_that_obstore_reads_count_as_credentials(name, value, anonymous):
    assert connections.is_anonymous("AZURE", {name: value}) == anonymous


@pytest.mark.parametrize(
    ("scheme", "variable", "header"),
    [
        ("s3", "AWS_REQUEST_PAYER", "x-amz-request-payer"),
        ("gs", "GOOGLE_CLOUD_QUOTA_PROJECT", "x-goog-user-project"),
    ],
)
def test_a_requester_pays_bucket_is_read_once_the_user_agrees_to_pay(
    server, export, scheme, variable, header
):
    server.gate = lambda headers: None if headers[header] == "requester" else 403
    export(TOKENS[scheme])
    with pytest.raises(InputError, match=variable):
        open_source(f"{scheme}://bucket/a.zarr")
    export({variable: "requester"})
    assert_same_bits(read_array(f"{scheme}://bucket/a.zarr", "direct"), VALUES)


def test_a_federated_google_login_is_refused_with_the_way_around_it(server, export, tmp_path):
    (tmp_path / "login.json").write_text(json.dumps({"type": "external_account"}))
    export({"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "login.json")})
    with pytest.raises(InputError, match="export GOOGLE_BEARER_TOKEN"):
        open_source("gs://bucket/a.zarr")
    export(TOKENS["gs"])
    assert_same_bits(read_array("gs://bucket/a.zarr", "direct"), VALUES)


def test_only_azure_takes_a_query_and_it_goes_with_each_request(server):
    zarr.create_group(server.root / "bucket")
    assert_same_bits(read_array("az://bucket?sv=1&sig=hush", "direct", "a.zarr"), VALUES)
    assert all("sig=hush" in path for _, _, path in server.log)
    with pytest.raises(InputError, match="%3F"):
        open_source("s3://bucket/a.zarr?b")


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_the_region_of_a_bucket_is_found_or_asked_for(server, export, status, code):
    export(AWS_KEYS)
    told = {}
    server.gate = lambda headers: (
        None if "/eu-north-1/" in str(headers["Authorization"]) else (status, told, code)
    )
    with pytest.raises(InputError, match="Set AWS_REGION"):
        open_source("s3://bucket/a.zarr")
    told["x-amz-bucket-region"] = "eu-north-1"
    server.log.clear()
    assert_same_bits(read_array("s3://bucket/a.zarr", "direct"), VALUES)
    assert [key for _, key, _ in server.log].count("bucket") == 1


def test_a_request_timeout_passes_and_a_missing_bucket_is_named(server):
    server.faults["bucket/a.zarr/c/1/0"] = [(400, {}, "RequestTimeout")] * 2
    assert_same_bits(read_array("s3://bucket/a.zarr", "direct"), VALUES)
    server.gate = lambda headers: (404, {}, "NoSuchBucket")
    with pytest.raises(InputError, match="no such bucket"):
        open_source("s3://bucket/a.zarr")


@pytest.mark.parametrize("chain", ["zstd", "v2-zlib"])
def test_without_the_right_to_list_only_what_is_known_to_be_absent_is_taken_so(server, chain):
    server.absent, group, url = 403, server.root / "bucket/group", "s3://bucket/group"
    zarr.create_group(group, zarr_format=2 if chain.startswith("v2") else 3)
    for name in ("a", "forbidden"):
        make(group / name, chain)
    with pytest.raises(InputError, match=r"403.*may not list.*consolidated"):
        open_source(url).variable("box")
    zarr.consolidate_metadata(group)
    if chain.startswith("v2"):  # zarr-python 2 writes no .zattrs where there are no attributes.
        summary = json.loads((group / ".zmetadata").read_text())
        for key in (".zattrs", "a/.zattrs"):
            (group / key).unlink()
            del summary["metadata"][key]
        (group / ".zmetadata").write_text(json.dumps(summary))
    source = open_source(url)
    assert (source.names(), "box" in source) == (["a", "forbidden"], False)
    assert (source.coordinates(source.variable("a")), source.warnings) == ({}, [])
    assert_same_bits(read_array(url, "direct", "a"), VALUES)
    for key in ("zarr.json", ".zattrs"):
        server.faults[f"bucket/group/forbidden/{key}"] = [403]
    with pytest.raises(InputError, match="403"):
        source.variable("forbidden")
    next(path for path in sorted((group / "a").rglob("[0-9]*")) if path.is_file()).unlink()
    with pytest.raises(StorageError, match=r"403.*every chunk written"):
        read_array(url, "direct", "a")
