import json
import runpy

import numpy as np
import psutil
import pytest
import xarray as xr
import zarr

import headrace
from headrace import flows
from headrace.errors import InputError, WorkloadError
from headrace.flows import server as servers
from support import ROOT, manual, reference_data
from support.clusters import Troubled
from support.commands import PARTS, PATIENCE_SECONDS, free_port, until
from support.rasters import write_raster
from support.runs import SETTINGS, assert_right, make_store
from support.trajectories import tumbling, write_store

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)

RUN_TASKS = [(name, "COMPLETED") for name in ("gather", "plan", "report", "stream")]
PHASES = [f"{phase}_seconds" for phase in ("load", "transfer", "kernel", "gather")]


def test_a_run_records_its_tasks_and_its_stage_times(server, job):
    told = []
    result = flows.run_flow(
        job.file, params={"factor": 2}, prefetch=0, progress=lambda *both: told.append(both)
    )
    job.assert_right(factor=2)
    assert (result.card["settings"]["prefetch"], told[-1]) == (0, (job.values.nbytes,) * 2)
    run = server.latest_run()
    assert server.tasks(run, 4) == RUN_TASKS
    artifacts = server.artifacts(run)
    (times,) = json.loads(artifacts["headrace-run-times"])
    stages = sum(stage["seconds"] for stage in result.card["stages"].values())
    assert sum(times[phase] for phase in PHASES) == pytest.approx(stages, abs=1e-5)
    assert "totals.parquet" in artifacts["headrace-run-summary"]


def test_rmsd_matches_mdanalysis(server, device, tmp_path):
    store = reference_data("molecular/adk_ca.zarr")
    result = flows.run_flow("rmsd", store, out=tmp_path, device=device)
    assert result.card["settings"]["device"] == device
    np.testing.assert_allclose(
        result.table()["rmsd"], np.load(store.with_suffix(".npz"))["rmsd"], atol=1e-4, rtol=0
    )


def test_ndvi_of_landsat_and_sentinel_matches_xarray_spatial(server, device, tmp_path):
    for store, answers, params, dims in (
        ("landsat8_v3", "ndvi_uint16_fill", {"red": "red", "nir": "nir"}, ("y", "x")),
        ("s2_bands_v3", "ndvi_s2_offset", {"red": "B04", "nir": "B08"}, ("scene", "y", "x")),
    ):
        result = flows.run_flow(
            "ndvi", reference_data(f"rasters/{store}.zarr"), tmp_path / store, params, device=device
        )
        expected = np.load(reference_data(f"rasters/{answers}.npz"))["ndvi"]
        np.testing.assert_allclose(result.dataset()["ndvi"].transpose(*dims), expected, atol=1e-6)


@pytest.mark.slow
def test_a_sweep_publishes_each_trial_and_a_run_takes_its_winner(server, device, tmp_path):
    store = write_store(tmp_path / "a.zarr", tumbling(512, 256), chunk_frames=16)
    grid = {"batch_size": [32, 128], "prefetch": [1, 3], "readers": 1, "decode": "host"}
    tuning = flows.tune_flow("rmsd", store, tmp_path / "sweep", device=device, budget="5s", **grid)
    run = server.latest_run()
    assert server.tasks(run, 2) == [("report-sweep", "COMPLETED"), ("tune", "COMPLETED")]
    rows = json.loads(server.artifacts(run)["headrace-sweep-trials"])
    assert len(rows) == len(tuning.trials())
    assert all(row["kernel_seconds"] > 0 < row["load_seconds"] for row in rows if row["status"] == "ok")
    result = flows.run_flow("rmsd", store, tmp_path / "run", device=device, **tuning.best)
    assert result.card["settings"]["prefetch"] == tuning.best["prefetch"]


def test_a_flow_takes_files_and_objects_and_records_their_names(server, tmp_path):
    pytest.importorskip("rasterio")
    files = [
        str(write_raster(tmp_path / f"a_{year}-01-01.tif", np.int16([[year, 0]]))) for year in (2001, 2002)
    ]
    result = flows.run_flow("stats", files, tmp_path / "files", source={"nodata": 0}, device="cpu")
    assert result.table()["mean"].to_pylist() == [2001.5]
    assert {"store": files, "source": {"nodata": 0}}.items() <= server.latest_run()["parameters"].items()
    result = flows.run_flow("stats", xr.DataArray([1.0, 2.0], name="tas"), tmp_path / "object", device="cpu")
    assert result.table()["mean"].to_pylist() == [1.5]
    assert server.latest_run()["parameters"]["store"] == "<xarray DataArray tas>"


def test_a_failure_is_logged_as_its_message_alone(server, job, caplog):
    with pytest.raises(WorkloadError, match=r'batch\["y"\]'):
        flows.run_flow(job=job.file, params={"trouble": "bug"})
    run = server.latest_run()
    assert server.tasks(run, 2) == [("plan", "COMPLETED"), ("stream", "FAILED")]
    log = until(lambda: "Finished in state Failed" in (text := server.log(run)) and text)
    assert 'batch["y"]' in log
    assert "Traceback" not in log + caplog.text
    assert job.card()["status"] == "failed"


@pytest.mark.slow
def test_each_dask_worker_has_a_task_even_if_it_is_lost(server, tmp_path):
    store, before = make_store(tmp_path / "a.zarr"), set(psutil.Process().children(recursive=True))
    (tmp_path / "notes").mkdir()
    workload = Troubled(notes=str(tmp_path / "notes"), trouble="death")
    flows.run_flow(workload, store, tmp_path / "out", workers=2, **SETTINGS)
    assert_right(["table"], store, tmp_path / "out")
    shares = [state for name, state in server.tasks(server.latest_run(), 5) if name == "stream-share"]
    assert "COMPLETED" in shares
    assert set(shares) <= {"COMPLETED", "CRASHED"}
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_the_workers_of_a_running_cluster_account_for_every_part(server, job):
    from benchmarks.scaling import started_apart

    with started_apart(2, "--no-nanny") as cluster:
        flows.run_flow(job.file, scheduler=cluster.address, workers=2)
    job.assert_right()
    run = server.latest_run()
    assert server.tasks(run, 6) == sorted(RUN_TASKS + 2 * [("stream-share", "COMPLETED")])
    counts = [int(line.split()[1]) for line in server.log(run).splitlines() if line.startswith("Committed")]
    assert sum(counts) == PARTS


def test_workers_on_other_machines_do_not_report_to_a_server_on_loopback():
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from headrace.tasks.client import reaches_server

    with temporary_settings({PREFECT_API_URL: "http://127.0.0.1:4200/api"}):
        assert [reaches_server(f"tcp://{host}:1") for host in ("127.0.0.1", "node7.invalid")] == [True, False]
    with temporary_settings({PREFECT_API_URL: "http://head.invalid:4200/api"}):
        assert reaches_server("tcp://node7.invalid:1")


@pytest.mark.slow
def test_a_parameter_beyond_prefects_size_limit_still_runs(server, tmp_path):
    store = write_store(tmp_path / "a.zarr", tumbling(2, 120_000))
    result = flows.run_flow("rg", store, tmp_path / "out", {"select": list(range(110_000))}, device="cpu")
    assert len(result.table()) == 2


def test_a_python_call_is_refused_before_a_server_starts(job, monkeypatch):
    monkeypatch.setattr(servers, "preload", lambda: None)
    monkeypatch.setattr(servers, "start", lambda: pytest.fail("Prefect was started"))
    with pytest.raises(InputError, match="Did you mean 'prefetch'"):
        flows.run_flow(job.file, prefech=2)
    with pytest.raises(InputError, match="does not exist"):
        flows.tune_flow("stats", job.folder / "missing", job.out)


def test_a_configured_server_that_is_down_is_named(job):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    url = f"http://127.0.0.1:{free_port()}/api"
    with temporary_settings({PREFECT_API_URL: url}), pytest.raises(InputError, match=f"{url}.*--direct"):
        flows.run_flow(job.file)


def test_a_configured_server_that_needs_a_password_says_so(api, job):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: api.url}), pytest.raises(InputError, match="AUTH_STRING"):
        flows.run_flow(job.file)


def test_the_import_flow_makes_a_store(server, tmp_path):
    (tmp_path / "a.fps").write_text("#FPS1\n#num_bits=16\nff00\tone\n0f0f\ttwo\n")
    summary = flows.import_flow("molecules", tmp_path / "a.fps", tmp_path / "a.zarr", {"workers": 1})
    assert zarr.open_group(summary["store"])["fingerprints"][:].tolist() == [[255, 0], [15, 15]]
    with pytest.raises(InputError, match="Did you mean 'overwrite'"):
        flows.import_flow("molecules", tmp_path / "a.fps", tmp_path / "a.zarr", {"overwite": True})


def test_the_example_composes_the_tasks_into_a_flow_of_its_own(server, tmp_path, monkeypatch, capsys):
    positions = tumbling(12, 20)
    positions[7, :5] += 30
    monkeypatch.setattr(
        "sys.argv", ["own_flow.py", str(write_store(tmp_path / "a.zarr", positions)), str(tmp_path)]
    )
    runpy.run_path(str(ROOT / "examples" / "own_flow.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("Frame 7 ")
    assert headrace.Result.open(tmp_path).card["status"] == "complete"


def test_a_step_outside_its_block_says_where_it_belongs(tmp_path):
    from headrace import tasks

    with pytest.raises(InputError, match="opened"):
        tasks.stream.fn(str(tmp_path))


@pytest.mark.slow
@pytest.mark.usefixtures("server", "lab")
def test_the_manuals_flows_run():
    """test_blocks.py has a server for credentials."""
    names = {}
    for _, text in manual.blocks("docs/flows.md"):
        if "credentials" not in text:
            manual.run_python(text, names)
    assert names["result"].table("rg").num_rows == zarr.open_group("md.zarr")["positions"].shape[0] == 8
    assert names["analyse"]("md.xtc", "md.tpr", "own") > 0
