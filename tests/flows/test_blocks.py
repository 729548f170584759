"""Credentials from blocks, which a real server keeps."""

import json
import uuid

import obstore.store
import pytest
from prefect.blocks.core import Block
from prefect.blocks.system import Secret
from pydantic import SecretStr

from headrace import flows, tasks
from headrace.errors import InputError
from headrace.storage.objects.connections import connect
from headrace.storage.objects.credentials import credentials_for, given_credentials
from support.commands import PATIENCE_SECONDS
from support.web import serving

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)

SECRET = "dummy-secret"


# The type and the fields of the blocks of prefect-aws, prefect-gcp and prefect-azure.
class AwsCredentials(Block):
    _block_type_name = "AWS Credentials"
    aws_access_key_id: str | None = None
    aws_secret_access_key: SecretStr | None = None
    profile_name: str | None = None
    aws_client_parameters: dict = {}  # noqa: RUF012


class GcpCredentials(Block):
    _block_type_name = "GCP Credentials"
    service_account_info: dict


class AzureCredentials(Block):
    _block_type_name = "Azure Blob Storage Credentials"
    connection_string: SecretStr


def saved(block):
    name = uuid.uuid4().hex
    block.save(name)
    return f"{block.get_block_type_slug()}/{name}"


@pytest.mark.slow
def test_a_run_signs_with_the_keys_of_a_block_and_records_none(server, job, tmp_path, monkeypatch):
    with serving(tmp_path / "served") as web:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"{web.url}/not-the-blocks")
        (web.root / "lab").mkdir(parents=True)
        job.store.rename(web.root / "lab/rows.zarr")
        keys = {"aws_access_key_id": "dummy-key", "aws_secret_access_key": SECRET}
        block = saved(AwsCredentials(**keys, aws_client_parameters={"endpoint_url": web.url}))
        flows.run_flow(job.file, "s3://lab/rows.zarr", credentials=block)
    job.assert_right()
    assert all("Credential=dummy-key/" in login for login in web.logins)
    run = server.latest_run()
    records = [run, server.whole_log(run), server.events(run, "headrace.run."), job.card()]
    assert SECRET not in json.dumps(records)
    assert given_credentials() == {}


def test_each_block_serves_its_provider_or_its_url(server):
    google = saved(GcpCredentials(service_account_info={"client_email": "dummy"}))
    endpoint = "http://127.0.0.1:1/lab"
    azure = saved(
        AzureCredentials(connection_string=f"AccountName=lab;AccountKey=ZHVtbXk=;BlobEndpoint={endpoint}")
    )
    secret = saved(Secret(value={"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_REQUEST_PAYER": True}))
    with tasks.credentials_from([google, azure]), tasks.credentials_from({"s3://one": secret}):
        assert credentials_for("gs://any") == {"GOOGLE_SERVICE_ACCOUNT_KEY": '{"client_email": "dummy"}'}
        client = connect("az://any")
        assert isinstance(client, obstore.store.AzureStore)
        assert {
            "account_name": "lab",
            "account_key": "ZHVtbXk=",
            "endpoint": endpoint,
        }.items() <= client.config.items()
        assert credentials_for("s3://one/a") == {
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_REQUEST_PAYER": "true",
        }
        assert credentials_for("s3://two/a") == {}


def test_a_block_that_cannot_serve_is_refused_with_the_cause(server):
    keys = saved(AwsCredentials(aws_access_key_id="dummy-key"))
    for blocks, cause in (
        (SECRET, "TYPE/NAME"),
        ("secret/absent", "has no block"),
        (saved(Secret(value=SECRET)), "JSON table"),
        (saved(AwsCredentials(profile_name="lab")), "profiles"),
        ([keys, keys], "same provider"),
        ({"gs://lab": keys}, "no credentials for gs://lab"),
    ):
        with pytest.raises(InputError, match=cause) as refusal, tasks.credentials_from(blocks):
            pass
        assert SECRET not in str(refusal.value)
