"""What `out` may be, before any server is asked."""

from pathlib import Path

import pytest

import headrace
from headrace.engine.command import run_command
from headrace.errors import InputError
from headrace.job import make_job


@pytest.mark.parametrize("out", ["s3://b/k", "s3://b/k/", Path("s3://b/k")])
def test_every_spelling_of_a_url_has_one_working_copy(out):
    job = make_job("stats", "a.zarr", out)
    assert (job.destination, job.out) == ("s3://b/k", make_job("stats", "a.zarr", "s3://b/k").out)
    assert job.out != make_job("stats", "a.zarr", "gs://b/k").out


def test_a_signature_is_no_part_of_the_command_or_of_the_working_copys_name():
    first, second = (make_job("stats", "a.zarr", f"az://b/k?sig={secret}") for secret in ("one", "two"))
    assert "--out 'az://b/k?REDACTED'" in run_command(first)
    assert first.out == second.out


def test_only_a_run_writes_to_a_url_and_only_to_a_buckets():
    with pytest.raises(InputError, match="begins with s3://"):
        make_job("stats", "a.zarr", "https://host/results")
    with pytest.raises(InputError, match="Give a folder"):
        headrace.tune("stats", "a.zarr", "s3://b/k")
