"""Commands with no server configured. Each starts one, so they share a database and are few."""

import json
import sqlite3
from contextlib import closing

import pytest

from support import ROOT
from support.clusters import alive
from support.commands import PARTS, PATIENCE_SECONDS, free_port, python, until

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A Prefect home whose profile switches Prefect's own temporary server off."""
    folder = tmp_path_factory.mktemp("prefect")
    (folder / "profiles.toml").write_text(
        'active = "mine"\n[profiles.mine]\nPREFECT_SERVER_EPHEMERAL_ENABLED = "false"\n'
    )
    return folder


def last_flow(home):
    """The state of the flow run that started last, and those of its tasks."""
    with closing(sqlite3.connect(home / "prefect.db")) as database:
        run, state = database.execute(
            "select id, state_type from flow_run order by start_time desc"
        ).fetchone()
        tasks = database.execute("select name, state_type from task_run where flow_run_id = ?", [run])
        return state, {name.rpartition("-")[0]: own for name, own in tasks}


@pytest.mark.slow
def test_a_killed_command_takes_its_server_along_and_the_script_resumes_with_all_recorded(
    home, job, tmp_path
):
    with job.half_done(log=tmp_path / "log", PREFECT_HOME=home) as process:
        children = process.children(recursive=True)
        process.kill()
    assert children
    until(lambda: not any(map(alive, children)))
    job.gate.unlink()
    proxy = f"http://127.0.0.1:{free_port()}"
    done = python(ROOT / "flows/run.py", job.file, "--json", PREFECT_HOME=home, http_proxy=proxy, no_proxy="")
    assert (done.returncode, done.stderr.replace("planning\n", "")) == (0, "")
    assert json.loads(done.stdout)["parts_resumed"] >= PARTS // 2
    job.assert_right()
    assert last_flow(home) == (
        "COMPLETED",
        dict.fromkeys(["plan", "stream", "gather", "report"], "COMPLETED"),
    )


@pytest.mark.slow
def test_sigterm_is_recorded_and_leaves_no_process(home, job, tmp_path):
    with job.half_done(log=tmp_path / "log", PREFECT_HOME=home) as process:
        children = process.children(recursive=True)
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 130
    assert not any(map(alive, children))
    log = (tmp_path / "log").read_text().replace("planning\n", "")
    assert log == "Interrupted. Run the same command again to resume.\n"
    assert job.card()["status"] == "interrupted"
    assert last_flow(home) == ("CRASHED", {"plan": "COMPLETED", "stream": "CRASHED"})


@pytest.mark.slow
def test_the_tune_script_takes_a_job_file(home, job):
    done = python(ROOT / "flows/tune.py", job.file, "--budget", "1s", PREFECT_HOME=home)
    assert done.returncode == 0, done.stderr
    assert json.loads((job.out / "tuning.json").read_text())["status"] == "complete"
    assert last_flow(home) == ("COMPLETED", {"tune": "COMPLETED", "report-sweep": "COMPLETED"})


@pytest.mark.slow
def test_the_demo_finishes(home, device, tmp_path):
    small = ["--size", "8MiB", "--budget", "1s"] if device == "cpu" else []
    done = python(
        "-m", "headrace", "demo", "--device", device, *small, "--json", cwd=tmp_path, PREFECT_HOME=home
    )
    assert done.returncode == 0, done.stderr
    card = json.loads(done.stdout)
    assert (card["status"], card["settings"]["device"], last_flow(home)[0]) == (
        "complete",
        device,
        "COMPLETED",
    )


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why(job, tmp_path):
    (tmp_path / "prefect.db").write_text("These are not the bytes of a database. " * 100)
    done = python("-m", "headrace", "run", job.file, PREFECT_HOME=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert all(words in done.stderr for words in ("not a database", "PREFECT_HOME", "--direct"))


def test_automations_are_left_off_only_where_the_database_has_none(tmp_path):
    from prefect.settings import Settings

    from headrace.flows.server_process import may_have_automations

    database, settings = tmp_path / "prefect.db", Settings(home=tmp_path)
    database.touch()
    assert not may_have_automations(settings)
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        connection.execute("CREATE TABLE automation (enabled)")
        assert not may_have_automations(settings)
        connection.execute("INSERT INTO automation VALUES (1)")
    assert may_have_automations(settings)
    elsewhere = {"database": {"connection_url": "postgresql+asyncpg://127.0.0.1/prefect"}}
    assert may_have_automations(Settings(home=tmp_path / "other", server=elsewhere))
