"""The manual's commands that leave a server running, given to a shell. Only ports, folders and sizes are changed."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import headrace
from headrace.cli.demo_data import FRAME_BYTES, generate_trajectory
from support import ROOT, manual
from support.commands import PATIENCE_SECONDS, free_port, started, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * PATIENCE_SECONDS)]


class Shell:
    """Of a user whose home is the current folder."""

    def __init__(self, home, stack):
        self.home, self.stack, self.port = home, stack, free_port()
        self.numbers = itertools.count()
        self.environment = {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(home / ".prefect"),
            "PREFECT_SERVER_API_PORT": str(self.port),
            "PREFECT_WORKER_QUERY_SECONDS": "1",
        }

    def block(self, page, words):
        (text,) = [text for _, text in manual.blocks(f"docs/{page}") if words in text]
        return text.replace("4200", str(self.port))

    def start(self, script):
        log = self.home / f"{next(self.numbers)}.log"
        process = started("-ec", script, program="bash", log=log, cwd=self.home, **self.environment)
        return self.stack.enter_context(process)

    def run(self, script):
        subprocess.run(["bash", "-ec", script], cwd=self.home, env=os.environ | self.environment, check=True)

    def deployments(self, login_files):
        """None until the server answers to that login."""
        with contextlib.suppress(httpx.HTTPError, StopIteration):
            user, _, password = next(self.home.glob(login_files)).read_text().strip().partition(":")
            url = f"http://127.0.0.1:{self.port}/api/deployments/filter"
            return httpx.post(url, auth=(user, password), trust_env=False).raise_for_status().json()


@pytest.fixture
def shell(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Shell(tmp_path, stack)


def generate(store):
    generate_trajectory(store, 200 * FRAME_BYTES, lambda done, total: None)


def test_serve_schedules_the_job_behind_its_password(shell, job):
    server = shell.start(shell.block("deploying.md", "headrace serve").replace("job.toml", str(job.file)))
    (deployment,) = until(lambda: shell.deployments(".prefect/headrace-password-*"), server)
    schedule = deployment["schedules"][0]["schedule"]
    assert (schedule["cron"], schedule["timezone"]) == ("0 2 * * *", "Europe/Oslo")


def test_a_server_a_worker_and_an_event_bring_a_result(shell, tmp_path):
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    generate(tmp_path / "headrace-demo/generated.zarr")
    server = shell.start(shell.block("deploying.md", "prefect server start"))
    until(lambda: shell.deployments(".prefect-login") == [], server)
    connect, *applying, working = shell.block("deploying.md", "prefect worker start").splitlines()
    shell.run("\n".join([connect, *applying]))
    assert len(shell.deployments(".prefect-login")) == 4
    worker, out = shell.start(f"{connect}\n{working}"), tmp_path / "headrace-demo/current"
    shell.run(f"{connect}\n{shell.block('deploying.md', 'prefect event emit')}")
    until((out / "report.html").exists, worker)
    assert len(headrace.Result.open(out).table("rg")) == 200


def test_a_scheduler_file_joins_workers_and_a_run(shell, tmp_path):
    generate(tmp_path / "md.zarr")
    text = shell.block("scaling.md", "dask scheduler").replace("/shared", str(tmp_path))
    text = text.replace("--nworkers 4", "--nworkers 2").replace("--workers 8", "--workers 2")
    *daemons, run = (line.partition("#")[0] for line in text.splitlines())
    on_loopback = "--host 127.0.0.1 --dashboard-address 127.0.0.1:0"
    scheduler = shell.start(f"{daemons[0]} {on_loopback} --port 0")
    until((tmp_path / "scheduler.json").exists, scheduler)
    shell.start(f"{daemons[1]} {on_loopback}")
    shell.run(f"{run} --direct")
    result = headrace.Result.open(tmp_path / "out")
    assert (len(result.table()), result.card["settings"]["workers"]) == (200, 2)
