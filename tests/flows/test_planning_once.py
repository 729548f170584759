"""Opening a source can take seconds, so no way in may do it twice. The job's workload prints when it plans."""

import pytest

import headrace
from headrace import flows, tasks
from headrace.cli import main
from headrace.flows import server as servers
from support.commands import PATIENCE_SECONDS

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)

SWEEP = {"budget": "0.5s", "batch_size": 8, "prefetch": 1, "readers": 1}
SWEEP_FLAGS = ("--budget", "0.5s", "--batch-size", "8", "--prefetch", "1", "--readers", "1")


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    assert ended.value.code == 0


def own_flow(job):
    from prefect import flow

    @flow
    def analyse():
        with tasks.opened(tasks.job_spec(job.file)) as folder:
            tasks.stream(folder)
            tasks.gather(folder)

    analyse()


RUNS = {
    "library": lambda job: headrace.run(job.workload, job.store, job.out, device="cpu"),
    "flags": lambda job: command("run", job.workload, job.store, "--out", job.out, "--device", "cpu"),
    "job file": lambda job: command("run", job.file),
    "direct": lambda job: command("run", job.file, "--direct"),
    "direct, tuning first": lambda job: command("run", job.file, "--direct", "--tune", *SWEEP_FLAGS),
    "flow": lambda job: flows.run_flow(job.file),
    "flow, tuning first": lambda job: flows.run_flow(job.file, tune=True, **SWEEP),
    "flow with options": lambda job: flows.run_flow.with_options(name="other")(job=job.file),
    "tasks": own_flow,
}
SWEEPS = {
    "library": lambda job: headrace.tune(job.workload, job.store, job.out, device="cpu", **SWEEP),
    "job file": lambda job: command("tune", job.file, *SWEEP_FLAGS),
    "direct": lambda job: command("tune", job.file, "--direct", *SWEEP_FLAGS),
    "flow": lambda job: flows.tune_flow(job.file, **SWEEP),
}


@pytest.fixture(autouse=True)
def _early_check(server, monkeypatch):
    """As in a new process, where a flow checks its job before it waits for the server."""
    monkeypatch.setattr(servers, "is_started", lambda: False)
    monkeypatch.setattr(servers, "preload", lambda: None)
    monkeypatch.setenv("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # Or a command would, for good.


@pytest.mark.parametrize("way", RUNS)
def test_a_run_plans_once(job, capfd, way):
    RUNS[way](job)
    assert capfd.readouterr().out.splitlines().count("planning") == 1
    job.assert_right()


@pytest.mark.parametrize("way", SWEEPS)
@pytest.mark.slow
def test_a_sweep_plans_once(job, capfd, way):
    SWEEPS[way](job)
    assert capfd.readouterr().out.splitlines().count("planning") == 1
    assert headrace.Tuning.open(job.out).best["prefetch"] == 1


def test_a_warning_from_planning_is_logged_once_and_reaches_the_card(job, caplog):
    result = flows.run_flow(job.file, params={"trouble": "warning"})
    assert caplog.text.count("Mind") == 1
    assert result.card["warnings"] == ["Mind [bold]this[/bold]."]
