"""What a real Prefect server holds after a run: its name, graph, log, events and assets."""

import logging
import threading

import pytest
from prefect import flow
from prefect.assets import Asset

from headrace import flows, tasks
from headrace.errors import InputError, WorkloadError
from headrace.flows import server as servers
from headrace.tasks.declaring import task
from headrace.tasks.naming import asset_key, common_folder, run_name
from headrace.units import format_rate
from support.commands import PARTS, PATIENCE_SECONDS

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)

CHAIN = {("plan", "stream"), ("stream", "gather"), ("gather", "report")}


def warnings_of(lines):
    return [line["message"] for line in lines if line["level"] == logging.WARNING]


def related(event, role):
    return [each["prefect.resource.id"] for each in event["related"] if each["prefect.resource.role"] == role]


def test_a_run_is_named_chained_logged_and_announced(server, job, monkeypatch):
    monkeypatch.setattr(servers, "is_started", lambda: False)  # So it is planned, and warns, before its flow.
    monkeypatch.setattr(servers, "preload", lambda: None)
    card = flows.run_flow(job.file, params={"trouble": "warning"}).card
    run = server.latest_run()
    assert run["name"] == "Totals on rows.zarr"
    assert server.edges(run, 4) == CHAIN

    lines = server.whole_log(run)
    assert warnings_of(lines) == ["Mind [bold]this[/bold]."]
    text = "\n".join(line["message"] for line in lines)
    assert f"Device: cpu ({card['hardware']['device']}): asked for." in text
    assert f"at {format_rate(card['bytes_per_second'])}." in text

    (completed,) = server.events(run, "headrace.run.")
    assert (completed["event"], completed["resource"]["prefect.resource.id"]) == (
        "headrace.run.completed",
        f"file://{job.out}",
    )
    expected = {"parts_total": PARTS, "results": [f"{job.out}/totals.parquet"], "warnings": card["warnings"]}
    assert expected.items() <= completed["payload"].items()

    made, read = sorted(server.events(run, "prefect.asset.", 2), key=lambda event: event["event"])
    assert made["event"] == "prefect.asset.materialization.succeeded"
    assert made["resource"]["prefect.resource.id"] == f"file://{job.out}/totals.parquet"
    assert made["payload"]["bytes_per_second"] == card["bytes_per_second"]
    assert related(made, "asset") == [read["resource"]["prefect.resource.id"]] == [f"file://{job.store}"]


def test_a_flow_of_ones_own_gets_the_chain_and_the_event_too(server, job):
    @flow
    def analyse():
        spec = tasks.job_spec(job.file, budget="0.3s", batch_size=8, prefetch=1, readers=1)
        tasks.tune_if_needed(spec)
        with tasks.opened(spec) as folder:
            tasks.stream(folder)
            tasks.gather(folder)
            tasks.report(folder)

    analyse()
    run = server.latest_run()
    assert server.edges(run, 5) == CHAIN | {("tune-if-needed", "plan")}
    assert [event["event"] for event in server.events(run, "headrace.run.")] == ["headrace.run.completed"]


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"params": {"trouble": "bug"}}, WorkloadError, 'batch["y"]'),
        ({"prefetch": -1}, InputError, "'prefetch' cannot be -1"),
    ],
)
def test_a_run_that_fails_or_is_refused_says_so_in_one_event(server, job, keywords, error, words):
    with pytest.raises(error):
        flows.run_flow(job.file, **keywords)
    run = server.latest_run()
    (failed,) = server.events(run, "headrace.run.")
    assert failed["event"] == "headrace.run.failed"
    assert words in failed["payload"]["error"]


def test_a_warning_from_another_thread_reaches_the_log_of_its_task_without_secrets(server):
    @task
    def work():
        message = "Retrying http://127.0.0.1/a?token=hunter2"
        thread = threading.Thread(target=logging.getLogger("headrace").warning, args=[message])
        thread.start()
        thread.join()

    flow(lambda: work(), name="warning")()
    (line,) = [line for line in server.whole_log(server.latest_run()) if line["level"] == logging.WARNING]
    assert line["message"] == "Retrying http://127.0.0.1/a?REDACTED"
    assert line["task_run_id"]


def test_an_import_is_named_and_its_store_is_an_asset(server, tmp_path):
    (tmp_path / "a.fps").write_text("#FPS1\n#num_bits=16\nff00\tone\n")
    flows.import_flow("molecules", tmp_path / "a.fps", tmp_path / "a.zarr", {"workers": 1})
    run = server.latest_run()
    (made,) = server.events(run, "prefect.asset.materialization.")
    assert (run["name"], made["resource"]["prefect.resource.id"], related(made, "asset")) == (
        "import to a.zarr",
        f"file://{tmp_path}/a.zarr",
        [f"file://{tmp_path}/a.fps"],
    )


@pytest.mark.parametrize(
    ("workload", "store", "name"),
    [
        ("rmsd,rg", "/data/md.xtc", "rmsd, rg on md.xtc"),
        (["/code/mine.py:Score"], ["a/1.xtc", "a/2.xtc", "a/3.xtc"], "Score on 1.xtc and 2 more"),
        ("trend", "/data/scenes/*.tif", "trend on scenes/*.tif"),
        ("stats", "https://me:hunter2@example.org/a.zarr/?token=hunter2", "stats on a.zarr"),
        ("stats", "/data/caf\udce9.zarr", "stats on caf\ufffd.zarr"),
    ],
)
def test_a_run_is_named_for_its_workloads_and_its_store(workload, store, name):
    assert run_name(workload, store) == name


def test_every_place_has_a_key_of_its_own_that_prefect_takes():
    places = [
        "/a b",
        "/a%20b",
        "/a~20b",
        "/å#?&[x]",
        "/caf\udce9",
        "/" + "a" * 600,
        "/" + "a" * 601,
        "s3://b/k",
    ]
    assert len({Asset(key=asset_key(place)).key for place in places}) == len(places)
    assert asset_key("https://me:hunter2@example.org/a.zarr?token=hunter2") == "https://example.org/a.zarr"


def test_many_files_go_by_the_folder_that_holds_them():
    assert common_folder(["/data/run1/md.xtc", "/data/run10/md.xtc"]) == "/data"
    assert common_folder(["s3://bucket/a/1.tif", "s3://bucket/b/1.tif"]) == "s3://bucket"
    assert common_folder(["s3://one/1.tif", "s3://two/1.tif", "/three/1.tif"]) == "s3://one"
