"""One run to a GPU. The simulated device takes the same lock as a card."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from prefect import flow

from headrace import flows, tasks
from headrace.api.run import RunRequest
from headrace.devices.machine import find_machine
from headrace.engine.executors.choose import Workers
from headrace.errors import BudgetError
from headrace.flows.checking import check_early
from headrace.tuning.lock import sole_use
from support.commands import PATIENCE_SECONDS, JobFolder, until

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)

WAITING = "Another run or sweep is using"


@pytest.fixture
def taken():
    """The device `test:0`, held by someone else."""
    holder, hold = contextvars.Context(), sole_use(find_machine("test:0"))
    holder.run(hold.__enter__)
    yield
    holder.run(hold.__exit__, None, None, None)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["test", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_waits_for_the_device_and_goes_on_when_its_holder_is_killed(
    server, job, tmp_path, caplog, device
):
    other = JobFolder(tmp_path / "other")
    login = {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.login}
    waiting = threading.Thread(
        target=contextvars.copy_context().run, args=[lambda: flows.run_flow(job.file, device=device)]
    )
    with other.half_done("--device", device, log=tmp_path / "log", **login) as holder:
        waiting.start()
        until(lambda: WAITING in caplog.text or not waiting.is_alive())
        waiting.join(1)
        assert not job.out.exists()
        holder.kill()
        waiting.join()
    job.assert_right()
    assert any(WAITING in line["message"] for line in server.whole_log(server.latest_run()))


@pytest.mark.parametrize(("device", "sharing"), [("test:1", ""), ("cpu", ""), ("test:0", "1")])
def test_a_run_does_not_wait_on_another_device_or_where_sharing_is_allowed(
    server, job, taken, monkeypatch, device, sharing
):
    monkeypatch.setenv("HEADRACE_SHARE_GPU", sharing)
    flows.run_flow(job.file, device=device)
    job.assert_right()


def test_a_run_inside_the_block_of_another_does_not_wait_for_it(server, job):
    @flow
    def nested():
        with tasks.opened(tasks.job_spec(job.file, out=job.folder / "outer", device="test")):
            flows.run_flow(job.file, device="test")

    nested()
    job.assert_right()


def test_a_job_is_not_refused_for_the_memory_that_another_run_will_free(job, monkeypatch, caplog):
    machine = find_machine("test:0")
    states = [replace(machine, free_device_bytes=2)]
    monkeypatch.setattr(Workers, "machine", lambda *_: states[-1])
    request = RunRequest(tasks.job_spec(job.file, device="test:0"))
    with pytest.raises(BudgetError):
        check_early(request)
    with ThreadPoolExecutor() as threads:
        with sole_use(machine):
            checked = threads.submit(check_early, request)
            until(lambda: WAITING in caplog.text or checked.done())
            states.append(machine)
        checked.result()
