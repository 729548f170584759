"""`examples/potency.yaml`, applied to a real server and carried out by a real worker, as its header says."""

import shutil
import sys

import numpy as np
import pytest

import headrace
from headrace.workloads.loading import load_workload
from support import ROOT
from support.commands import PATIENCE_SECONDS, python, started, until


@pytest.mark.slow
@pytest.mark.timeout(4 * PATIENCE_SECONDS)
def test_the_deployment_sweeps_the_network_and_scores_on_two_workers(api, tmp_path):
    pytest.importorskip("rdkit")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    example, screen = (
        sys.modules[load_workload(f"{ROOT}/examples/potency.py:Potency").__module__],
        tmp_path / "screen",
    )
    screen.mkdir()
    measured = example.prepare(screen / "library.zarr")
    example.train(screen / "library.zarr", measured, screen / "weights.npz")
    login = {
        "PREFECT_API_URL": api.url,
        "PREFECT_API_AUTH_STRING": api.login,
        "PREFECT_HOME": tmp_path / "prefect",
    }
    yaml = tmp_path / "examples/potency.yaml"
    yaml.write_text(
        yaml.read_text().replace("name: headrace", "name: example")
    )  # Other tests have that pool.
    api.call("POST", "/work_pools/", name="example", type="process")
    command = "-m", "prefect", "--no-prompt", "deploy", "--all", "--prefect-file", "examples/potency.yaml"
    deployed = python(*command, cwd=tmp_path, **login)
    assert deployed.returncode == 0, deployed.stdout + deployed.stderr

    def outcome(flow, **parameters):
        deployment = api.call("GET", f"/deployments/name/{flow}/potency")
        run = api.call("POST", f"/deployments/{deployment['id']}/create_flow_run", parameters=parameters)
        return until(lambda: (state := api.state(run)) in ("COMPLETED", "FAILED", "CRASHED") and state)

    worker = "-m", "prefect", "worker", "start", "--pool", "example"
    with started(*worker, log=tmp_path / "log", PREFECT_WORKER_QUERY_SECONDS=1, **login):
        states = outcome("headrace-tune", device="cpu", budget=8), outcome("headrace-run", device="cpu")
    assert states == ("COMPLETED", "COMPLETED"), (tmp_path / "log").read_text()

    result, tuning = headrace.Result.open(screen / "deployed"), headrace.Tuning.open(screen / "deployed")
    assert len(result.card["workers"]) == 2
    assert result.card["workloads"][0]["params"]["block"] == tuning.best["params"]["block"]
    assert result.card["settings_sources"]["readers"] == "saved tuning"
    assert np.corrcoef(result.table()["activity"].to_numpy()[::5], measured[::5])[0, 1] > 0.8
    full, half = tuning.card["vary"]
    assert (full["max_error"], 1e-5 < half["max_error"] < 1e-2) == (0, True)
    assert (tuning.card["command_kind"], tuning.card["command_seconds"] > 0) == ("prefect", True)
