"""Other users cannot use the embedded server, and no record holds the secret of a URL."""

import base64
import contextlib
import json
import re
import signal
import stat
from pathlib import Path

import httpx
import numpy as np
import psutil
import pyarrow.parquet
import pytest
import zarr
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from headrace import flows
from headrace.errors import HeadraceError
from headrace.flows.server_process import make_private
from support.clusters import alive
from support.commands import PATIENCE_SECONDS, started, until
from support.web import serving

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)

SECRET = "hunter2"
VALUES = np.arange(32.0).reshape(8, 4)
WEBSOCKETS = [
    "/events/in",
    "/events/out",
    "/logs/out",
    "/task_runs/subscriptions/scheduled",
    "/work_pools/any/workers/connect",
]

WORKLOAD = '''
import time
from pathlib import Path

from pydantic import BaseModel

from headrace.outputs import Rows
from headrace.workload import Input, Plan, Workload


class Extra(BaseModel):
    url: str


class Sums(Workload):
    """Each row's sum over the store and over the other stores."""

    single: str
    listed: list[str]
    table: dict[str, list[str]]
    model: Extra
    gate: str = ""
    """Batches wait while this file exists."""
    fail: bool = False

    def plan(self, source):
        urls = [self.single, *self.listed, *self.table["inner"], self.model.url]
        inputs = {"main": Input(source.variable())}
        inputs |= {f"other{number}": Input(source.open(url).variable()) for number, url in enumerate(urls)}
        source.warn(f"It adds {urls} to {source.location}, which is {inputs['main'].variable}.")
        return Plan(inputs, ("row",), {"total": Rows()})

    def compute(self, batch):
        if self.fail:
            raise ValueError(f"It cannot add {self.listed[0]} to the store.")
        while self.gate and Path(self.gate).exists():
            Path(self.gate + ".reached").touch()
            time.sleep(0.1)
        names = ["main", "other0", "other1", "other2", "other3"]
        return {"total": sum(batch[name].sum(axis=1) for name in names)}
'''


class SecretJob:
    """A job with a secret in each of its URLs. Whatever headrace writes goes in `written`."""

    def __init__(self, folder, web):
        self.web, self.written, self.gate = web, folder / "written", folder / "gate"
        self.file, self.out, self.log = folder / "job.toml", self.written / "out", self.written / "log"
        self.home = self.written / "prefect"
        self.home.mkdir(parents=True)
        self.home.chmod(0o755)
        zarr.create_array(web.root / "a.zarr", data=VALUES, chunks=(2, 4), dimension_names=("row", "column"))
        (folder / "sums.py").write_text(WORKLOAD)
        base = web.url.replace("//", f"//me:{SECRET}@") + "/a.zarr"
        self.url = f"{base}?token={SECRET}"
        self.params = {
            "single": f"{base}?single={SECRET}",
            "listed": [f"{base}?two words={SECRET}"],
            "table": {"inner": [f"{base}?quoted='{SECRET}'"]},
            "model": {"url": f"{base}?model={SECRET}"},
        }
        self.flags = []
        for name in ("listed", "table", "model"):
            self.flags += ["-p", f"{name}={json.dumps(self.params[name])}"]
        self.file.write_text(
            f'workload = "sums.py:Sums"\nstore = "{self.url}"\nout = "written/out"\ncache = "written/cache"\n'
            f'device = "cpu"\n[params]\nsingle = "{self.params["single"]}"\ngate = "{self.gate}"\n'
        )
        self.environment = {"PREFECT_HOME": self.home, "HEADRACE_HOME": self.written / "home"}

    def assert_right(self, out):
        totals = pyarrow.parquet.read_table(out / "sums.parquet")["total"]
        np.testing.assert_array_equal(totals, 5 * VALUES.sum(axis=1))
        assert self.web.logins == {"Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()}
        assert all(SECRET in path for _, _, path in self.web.log)


@pytest.fixture
def job(tmp_path):
    with serving(tmp_path / "served") as web:
        yield SecretJob(tmp_path, web)


def files_that_hold(text, folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in paths if text in str(path) or text.encode() in path.read_bytes()]


def embedded_server_of(command):
    """Its address and its login, which only the owner of a process can read from the environment."""
    (server,) = [child for child in command.children() if "server_process.py" in " ".join(child.cmdline())]
    (port,) = {link.laddr.port for link in server.net_connections() if link.status == psutil.CONN_LISTEN}
    return f"http://127.0.0.1:{port}/api", server.environ()["PREFECT_SERVER_API_AUTH_STRING"]


def websocket_reply(url, login, subprotocols):
    try:
        with connect(url.replace("http", "ws", 1), subprotocols=subprotocols, proxy=None) as websocket:
            websocket.send(json.dumps({"type": "auth", "token": login}))
            return json.loads(websocket.recv(PATIENCE_SECONDS))["type"]
    except (ConnectionClosedError, InvalidStatus):
        return "refused"


def assert_only_the_owner_gets_in(command, url, login, home):
    requests = [
        ("GET", "/admin/settings", None),
        ("POST", "/flow_runs/filter", {}),
        ("POST", "/logs/filter", {}),
        ("POST", "/flows/", {"name": "uninvited"}),
        ("POST", "/deployments/", {"name": "uninvited"}),
        # Prefect exempts GET /health and GET /ready, and must exempt nothing that resembles them.
        ("GET", "/variables/name/health", None),
        ("POST", "/health", {}),
    ]
    with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE_SECONDS) as http:
        for wrong in (None, ("headrace", ""), ("headrace", "wrong")):
            answers = {
                http.request(method, path, json=body, auth=wrong).status_code
                for method, path, body in requests
            }
            assert answers == {httpx.codes.UNAUTHORIZED}
        assert [http.get(path).json() for path in ("/health", "/ready")] == [True, {"message": "OK"}]
        recorded = http.post("/flows/filter", auth=tuple(login.split(":"))).json()
        assert [flow["name"] for flow in recorded] == ["headrace-run"]
    for path in WEBSOCKETS:
        for wrong, subprotocols in ((None, None), (None, ["prefect"]), ("headrace:wrong", ["prefect"])):
            assert websocket_reply(url + path, wrong, subprotocols) == "refused"
    assert websocket_reply(url + "/events/in", login, ["prefect"]) == "auth_success"
    for process in (command, *command.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert login.partition(":")[2] not in " ".join(process.cmdline())
            listening = [link for link in process.net_connections() if link.status == psutil.CONN_LISTEN]
            assert {link.laddr.ip for link in listening} <= {"127.0.0.1"}
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home, home / "prefect.db")] == [0o700, 0o600]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_run_lets_no_stranger_in_and_records_no_secret(job, workers):
    job.gate.touch()
    command = "-m", "headrace", "run", job.file, *job.flags, "--workers", workers, "--verbose"
    with started(*command, log=job.log, **job.environment) as process:
        until(job.gate.with_suffix(".reached").exists, process)
        url, login = embedded_server_of(process)
        assert_only_the_owner_gets_in(process, url, login, job.home)
        job.gate.unlink()
        assert process.wait(PATIENCE_SECONDS) == 0, job.log.read_text()
    job.assert_right(job.out)
    assert {job.log, job.out / "run.json"} <= set(files_that_hold("a.zarr?REDACTED", job.written))
    assert files_that_hold("a.zarr?REDACTED", job.home)
    assert files_that_hold(SECRET, job.written) + files_that_hold(login, job.written) == []


@pytest.mark.slow
def test_serve_lets_no_stranger_in_records_no_secret_and_gives_each_run_a_folder(job):
    every_two_seconds = "* * * * * */2"
    command = "-m", "headrace", "serve", job.file, "--cron", every_two_seconds, *job.flags
    quick = {"PREFECT_RUNNER_POLL_FREQUENCY": 1, "PREFECT_SERVER_UI_ENABLED": "false"}
    with started(*command, log=job.log, **job.environment, **quick) as process:
        advice = until(
            lambda: re.search(r'API_URL=(\S+) \w+="\$\(cat (\S+)\)"', job.log.read_text()), process
        )
        url, password_file = advice[1], Path(advice[2])
        login = password_file.read_text().strip()
        assert stat.S_IMODE(password_file.stat().st_mode) == 0o600
        assert_only_the_owner_gets_in(process, url, login, job.home)
        (report, *_) = until(lambda: sorted(job.out.glob("*/report.html")), process)
        children = process.children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE_SECONDS) == 0
        until(lambda: not any(map(alive, children)))
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d{6}Z-\w{6}", report.parent.name)
    job.assert_right(report.parent)
    assert files_that_hold("a.zarr?REDACTED", job.home)
    assert files_that_hold(SECRET, job.written) + files_that_hold(login, job.written) == []


@pytest.mark.slow
def test_sweeps_failures_and_changed_flows_record_no_secret(server, job, monkeypatch, caplog):
    monkeypatch.setenv("HEADRACE_HOME", str(job.written / "home"))
    flows.tune_flow(job.file, params=job.params, budget="1s", prefetch=[0, 1], workers=1)
    changed = flows.run_flow.with_options(name="changed")
    changed(job.file, job.url, params=job.params)
    job.assert_right(job.out)
    for failing in (
        lambda: changed(job.file, params=job.params | {"fail": True}, out=job.written / "failed"),
        lambda: changed(job.file, params=job.params | {"listed": job.url}),
        lambda: changed(job.file, params=job.params, out=job.url),
        lambda: changed(job.file, params=job.params, cache=job.url),
        lambda: changed("rmsd", job.url, job.written / "other", {"reference": job.url}),
        lambda: changed("tanimoto", job.url, job.written / "other", {"queries": job.url}),
        lambda: flows.import_flow("molecules", [job.url], job.written / "imported.zarr"),
    ):
        with pytest.raises(HeadraceError) as failure:
            failing()
        assert SECRET not in str(failure.value)
    run = server.latest_run()
    until(lambda: "Finished in state Failed" in server.log(run))
    assert files_that_hold("a.zarr?REDACTED", server.home)
    assert files_that_hold(SECRET, job.written) + files_that_hold(SECRET, server.home) == []
    assert SECRET not in caplog.text


def test_an_error_from_a_library_is_recorded_without_its_secret(server):
    from headrace.flows.declaring import served_flow
    from headrace.tasks.declaring import task

    @task
    def fetch(url):
        raise OSError(2, "It is gone", url)

    @served_flow("fetching", watched="fetch")
    def fetching(url):
        fetch(url)

    with pytest.raises(HeadraceError, match=r"FileNotFoundError.*a.zarr\?REDACTED"):
        fetching(f"http://127.0.0.1/a.zarr?token={SECRET}")
    run = server.latest_run()
    assert server.tasks(run, 1) == [("fetch", "FAILED")]
    until(lambda: "Finished in state Failed" in server.log(run))
    assert files_that_hold(SECRET, server.home) == []


def test_a_folder_that_all_users_share_is_neither_used_nor_changed(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(PermissionError, match="would not be private"):
        make_private(tmp_path)
    assert (stat.S_IMODE(tmp_path.stat().st_mode), list(tmp_path.iterdir())) == (0o1777, [])
