"""The `cli` fixture fails a test that starts Prefect."""

import pytest

from headrace.devices.machine import gpu_obstacle
from support.commands import python


def assert_refused(outcome, *words):
    assert (outcome.status, outcome.out.replace("planning\n", "")) == (2, "")
    assert outcome.err.startswith("Error: ")
    assert outcome.err.count("\n") == 1
    assert all(word in outcome.err for word in words), outcome.err


@pytest.mark.parametrize("command", ["run", "tune"])
@pytest.mark.parametrize(
    ("workload", "store", "flags", "words"),
    [
        ("stats", "row.zarr", [], ["my [red]job/row.zarr does not exist", "'rows.zarr'"]),
        ("rmsd", "rows.zarr", [], ["(64, 64)"]),
        ("stat", "rows.zarr", [], ["'stat'", "'stats'"]),
        ("stats", "rows.zarr", ["-p", "varible=x"], ["'varible'", "'variable'"]),
        ("stats", "rows.zarr", ["-p", "variable"], ["NAME=VALUE"]),
        ("stats", "rows.zarr", ["--host-memory", "100B"], ["100 B"]),
        ("stats", "rows.zarr", ["--batch-size", "[/big]"], ["'batch_size'", "[/big]"]),
        ("stats", "rows.zarr", ["--budget", "0"], ["'budget'"]),
    ],
)
def test_bad_input_gets_one_message_and_nothing_is_written(cli, job, command, workload, store, flags, words):
    assert_refused(
        cli(command, workload, job.folder / store, "--out", job.out, "--device", "cpu", *flags), *words
    )
    assert not job.out.exists()


@pytest.mark.parametrize("command", ["run", "tune", "demo"])
def test_a_gpu_that_is_not_there_is_refused(cli, job, command):
    if not gpu_obstacle():
        pytest.skip("this machine has a GPU")
    assert_refused(
        cli(command, *([job.file] if command != "demo" else []), "--device", "cuda"), "--device cpu"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "stats"], ["no store", "JOB.toml"]),
        (["run", "JOB", "--prefetch", "1,2"], ["headrace tune"]),
        (["serve", "stats", "--cron", "* * * * *"], ["not a job file"]),
        (["serve", "JOB", "--cron", "nightly"], ["'nightly' is not a cron expression"]),
        (["serve", "JOB", "--cron", "0 2 * * *", "--timezone", "Europe/Olso"], ["'Europe/Oslo'"]),
        (["serve", "JOB", "--cron", "0 2 * * *", "--host-memory", "100B"], ["100 B"]),
        (["inspect", "nowhere"], ["does not exist"]),
        (["report", "nowhere"], ["nowhere"]),
        (["verify", "nowhere"], ["nowhere"]),
        (["workloads", "rsmd"], ["'rmsd'"]),
        (["rechunk", "a", "--out", "b", "--chunks", "time=long"], ["'long'"]),
        (["import", "raster", "a.tif", "--out", "s3://bucket/b"], ["is a URL"]),
        (["demo", "--size", "big"], ["'big' is not a size"]),
    ],
)
def test_other_misuse_gets_one_message(cli, job, arguments, words):
    assert_refused(cli(*(job.file if word == "JOB" else word for word in arguments)), *words)


def test_an_unknown_flag_is_bad_usage(cli, job):
    outcome = cli("run", job.file, "--prefech", "2")
    assert outcome.status == 2
    assert "--prefetch" in outcome.err


def test_a_refused_command_has_opened_no_prefect_database(job, tmp_path):
    done = python("-m", "headrace", "run", job.file, "missing.zarr", PREFECT_HOME=tmp_path / "prefect")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert not list(tmp_path.glob("prefect/*.db"))
