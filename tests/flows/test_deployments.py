"""`deploy/prefect.yaml`, applied to a real server and carried out by a real worker, as its header says."""

import json
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import zarr

import headrace
from headrace.cli.demo_data import CHUNK_FRAMES, FRAME_BYTES, generate_trajectory
from support import ROOT
from support.commands import PARTS, PATIENCE_SECONDS, ROWS, python, started, until

pytestmark = pytest.mark.timeout(3 * PATIENCE_SECONDS)

ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class Site:
    def __init__(self, api, root):
        self.api, self.root = api, root
        self.environment = {
            "PREFECT_API_URL": api.url,
            "PREFECT_API_AUTH_STRING": api.login,
            "PREFECT_HOME": root / "prefect",
            "HEADRACE_HOME": root,
        }

    def prefect(self, *arguments):
        done = python("-m", "prefect", "--no-prompt", *arguments, cwd=self.root, **self.environment)
        assert done.returncode == 0, done.stdout + done.stderr

    def deployment(self, name):
        return self.api.call("GET", f"/deployments/name/{name}")

    def bring_the_night_forward(self):
        nightly, retune = self.deployment("headrace-run/nightly"), self.deployment("headrace-tune/retune")
        self.crons = [own["schedules"][0]["schedule"]["cron"] for own in (nightly, retune)]
        self.due = (datetime.now(UTC) + timedelta(seconds=45)).replace(microsecond=0)
        daily = {"interval": 86400, "anchor_date": self.due.isoformat(), "timezone": "UTC"}
        self.api.call(
            "PATCH", f"/deployments/{nightly['id']}", schedules=[{"schedule": daily, "active": True}]
        )

    def first_run(self, deployment, **filters):
        chosen = {"deployment_id": {"any_": [deployment["id"]]}, **filters}
        return until(lambda: self.api.call("POST", "/flow_runs/filter", flow_runs=chosen))[0]

    def announce_data(self):
        """Emit the event, and return the run that it starts."""
        chosen = {"deployment_id": {"any_": [self.deployment("headrace-run/arrivals")["id"]]}}

        def runs():
            return {run["id"]: run for run in self.api.call("POST", "/flow_runs/filter", flow_runs=chosen)}

        earlier = runs()
        self.prefect("event", "emit", "headrace.data.arrived", "--resource-id", "demo")
        (run,) = until(lambda: [run for key, run in runs().items() if key not in earlier])
        return run

    def outcome(self, run):
        return until(lambda: (state := self.api.state(run)) in ENDED and state)


@pytest.fixture(scope="module")
def site(api, tmp_path_factory):
    own = Site(api, tmp_path_factory.mktemp("checkout"))
    shutil.copytree(ROOT / "deploy", own.root / "deploy")
    generate_trajectory(
        own.root / "headrace-demo/generated.zarr", 200 * FRAME_BYTES, lambda done, total: None
    )
    api.call("POST", "/work_pools/", name="headrace", type="process")
    command = "-m", "prefect", "worker", "start", "--pool", "headrace", "--limit", "2"
    with started(*command, log=own.root / "log", PREFECT_WORKER_QUERY_SECONDS=1, **own.environment):
        own.prefect("deploy", "--all", "--prefect-file", "deploy/prefect.yaml")
        own.bring_the_night_forward()  # The other tests run while it falls due.
        yield own


@pytest.mark.slow
def test_a_sweep_on_demand_completes_with_the_settings_given(site):
    site.prefect("deployment", "run", "headrace-tune/sweep", "-p", "prefetch=[0, 3]", "-p", "budget=3")
    run = site.first_run(site.deployment("headrace-tune/sweep"))
    assert site.outcome(run) == "COMPLETED"
    assert site.api.tasks(run, 2) == [("report-sweep", "COMPLETED"), ("tune", "COMPLETED")]
    trials = json.loads(site.api.artifacts(run)["headrace-sweep-trials"])
    assert {trial["prefetch"] for trial in trials} <= {0, 3}
    assert json.loads((site.root / "headrace-demo/grid/tuning.json").read_text())["budget_seconds"] == 3


@pytest.mark.slow
def test_a_cancelled_run_resumes_in_its_own_folder(site, job):
    job.gate.touch()
    parameters = {"job": str(job.file), "batch_size": 1, "prefetch": 0, "own_folder": True}
    path = f"/deployments/{site.deployment('headrace-run/nightly')['id']}/create_flow_run"
    run = site.api.call("POST", path, parameters=parameters)
    (job.out,) = until(lambda: list(job.out.glob("*")))
    until(job.is_half_done)
    site.api.call("POST", f"/flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
    assert site.outcome(run) == "CANCELLED"
    until(lambda: job.card()["status"] == "interrupted")
    job.gate.unlink()
    site.prefect("flow-run", "retry", run["id"])
    assert site.outcome(run) == "COMPLETED"
    assert job.card()["parts_resumed"] >= PARTS // 2
    job.assert_right()


@pytest.mark.slow
def test_a_scheduled_run_completes_in_a_folder_of_its_own(site):
    assert site.crons == ["0 2 * * *", "0 0 * * 0"]
    due = {"after_": site.due.isoformat(), "before_": site.due.isoformat()}
    run = site.first_run(site.deployment("headrace-run/nightly"), expected_start_time=due)
    assert (site.outcome(run), run["auto_scheduled"]) == ("COMPLETED", True)
    assert site.api.tasks(run, 4) == [(name, "COMPLETED") for name in ("gather", "plan", "report", "stream")]
    assert {"headrace-run-times", "headrace-run-summary"} <= site.api.artifacts(run).keys()
    (folder,) = (site.root / "headrace-demo/nightly").iterdir()
    assert folder.name.startswith(f"{site.due:%Y-%m-%dT%H%M%SZ}")
    assert len(headrace.Result.open(folder).table("rg")) == 200


def grow(job):
    """By one part. The chunks are there before the shape says so, as a writer should have it."""
    job.values = np.concatenate([job.values, job.values[:8] + 1])
    grown = job.folder / "grown.zarr"
    zarr.create_array(grown, data=job.values, chunks=(1, 64), dimension_names=("row", "column"))
    for name in [*(f"c/{row}" for row in range(ROWS, len(job.values))), "zarr.json"]:
        (grown / name).rename(job.store / name)


def arrivals_with(site, text):
    (site.root / "deploy/jobs/arrivals.toml").write_text(text)


@pytest.mark.slow
def test_an_event_starts_two_successive_updates_of_one_folder(site):
    store, out = site.root / "headrace-demo/growing.zarr", site.root / "headrace-demo/current"
    shutil.copytree(site.root / "headrace-demo/generated.zarr", store)
    shipped = (ROOT / "deploy/jobs/arrivals.toml").read_text()
    arrivals_with(site, shipped.replace("generated", "growing") + f"part_size = {CHUNK_FRAMES * FRAME_BYTES}")
    group = zarr.open_group(store)
    for frames, parts_kept in ((200, 0), (240, 5), (280, 6)):
        for name in ("positions", "time") if parts_kept else ():
            group[name].append(group[name][-CHUNK_FRAMES:] * 1.25)
        run = site.announce_data()
        assert site.outcome(run) == "COMPLETED", site.api.log(run)
        result = headrace.Result.open(out)
        fresh = headrace.run("rmsd", store, site.root / f"fresh-{frames}", device="cpu")
        assert len(result.table("rmsd")) == frames
        assert result.table("rmsd").equals(fresh.table())

        (completed,) = site.api.events(run, "headrace.run.")
        assert (completed["event"], completed["payload"]["parts_resumed"]) == (
            "headrace.run.completed",
            parts_kept,
        )
        assert completed["resource"]["prefect.resource.name"] == "rmsd, rg on growing.zarr"
        assert site.api.edges(run, 4) == {("plan", "stream"), ("stream", "gather"), ("gather", "report")}
        assets = {
            event["resource"]["prefect.resource.id"] for event in site.api.events(run, "prefect.asset.", 3)
        }
        assert assets == {f"file://{path}" for path in (store, out / "rmsd.parquet", out / "rg.parquet")}
        log = "\n".join(line["message"] for line in site.api.whole_log(run))
        assert re.search(rf"(?s)Device: .* of which {parts_kept} are already done.*B/s", log)
        assert not parts_kept or f"The update computes {CHUNK_FRAMES / frames:.1%} of the job" in log


@pytest.mark.slow
def test_data_that_arrive_during_a_run_get_a_run_after_it(site, job):
    keys = (
        job.file.read_text().replace('"mine', f'"{job.folder}/mine').replace('"rows', f'"{job.folder}/rows')
    )
    arrivals_with(
        site, "update = true\nbatch_size = 1\nprefetch = 0\n" + keys.replace('"out"', f'"{job.out}"')
    )
    job.gate.touch()
    first = site.announce_data()
    until(job.is_half_done)
    grow(job)
    second = site.announce_data()
    state = until(
        lambda: (name := site.api.state(second, "state_name")) not in ("Scheduled", "Late") and name
    )
    assert state == "AwaitingConcurrencySlot"
    job.gate.unlink()
    assert (site.outcome(first), site.outcome(second)) == ("COMPLETED", "COMPLETED")
    job.assert_right()
    assert job.card()["parts_resumed"] == PARTS


@pytest.mark.slow
def test_scheduled_runs_with_update_keep_one_folder(api, job, tmp_path):
    flags = "--cron", "* * * * * */5", "--name", "updating", "--update", "--prefetch", "1"
    login = {"PREFECT_API_URL": api.url, "PREFECT_API_AUTH_STRING": api.login}
    command = "-m", "headrace", "serve", job.file, *flags
    with started(*command, log=tmp_path / "log", PREFECT_RUNNER_POLL_FREQUENCY=1, **login) as process:
        until((job.out / "report.html").exists, process)
        grow(job)
        until(lambda: job.card().get("parts_total") == PARTS + 1, process)
        process.terminate()
        process.wait(PATIENCE_SECONDS)
    job.assert_right()
    assert job.card()["settings"]["prefetch"] == 1
    assert not list(job.out.glob("*/run.json"))


@pytest.mark.parametrize("script", sorted(ROOT.glob("deploy/*.sbatch")), ids=lambda path: path.name)
def test_the_slurm_scripts_parse(script):
    assert subprocess.run(["bash", "-n", script]).returncode == 0
