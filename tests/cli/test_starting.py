"""The first second of a command."""

import os
import pty
import subprocess
import sys
import time

import pytest

import headrace
from headrace.cli.starting import _takes_the_first_gpu
from support.commands import JobFolder


def test_a_terminal_is_told_what_is_awaited_and_the_card_counts_it_as_start_up(tmp_path):
    job, (screen, terminal) = JobFolder(tmp_path), pty.openpty()
    slow_to_load = "import time; time.sleep(0.5)\n" + (tmp_path / "mine.py").read_text()
    (tmp_path / "mine.py").write_text(slow_to_load.replace('print("planning")', "time.sleep(0.5)"))
    command, started = [sys.executable, "-m", "headrace", "run", job.file, "--direct"], time.perf_counter()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, env=environment, check=True)
    seconds, shown = time.perf_counter() - started, os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert shown.startswith("Loading headrace")
    assert "Opening the input" in shown
    assert 1 < job.card()["startup_seconds"] < seconds


def test_the_start_up_of_a_call_lies_within_its_time(tmp_path):
    job = JobFolder(tmp_path)
    card = headrace.run("stats", job.store, job.out, device="cpu").card
    assert 0 < card["startup_seconds"] < card["seconds"]


@pytest.mark.parametrize(
    ("words", "is_taken"),
    [
        ("run stats x.zarr", True),
        ("run stats x.zarr --device=CUDA", True),
        ("run stats x.zarr --device cpu", False),
        ("run stats x.zarr --device=cuda:1", False),
        ("run stats x.zarr --scheduler=tcp://127.0.0.1:8786", False),
        ("run job.TOML", False),
    ],
)
def test_no_context_is_opened_early_on_a_card_that_the_job_may_not_have(words, is_taken):
    assert _takes_the_first_gpu(words.split()) == is_taken
