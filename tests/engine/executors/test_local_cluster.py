import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import zarr

import headrace
from headrace.devices.machine import open_device
from headrace.engine.executors.runner import ClusterError
from headrace.engine.pipeline import engine as pipeline
from headrace.errors import DamagedChunkError, DeviceFaultError, InputError
from support import runs
from support.clusters import Troubled, alive, eventually, processes_at
from support.strangers import strangers_let_in

KINDS = list(runs.KINDS)
ON_DEVICE = runs.SETTINGS | {"device": "test", "decode": "device"}


@pytest.fixture(autouse=True)
def _nothing_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("headrace")]


def test_each_simulated_device_gets_a_worker_that_only_this_run_can_reach(store, out, capfd):
    before, ports, sockets, let_in = set(psutil.Process().children(recursive=True)), set(), set(), []

    def look(done, total):
        if done < total:
            return
        for child in set(psutil.Process().children(recursive=True)) - before:
            ports.update(c.laddr for c in child.net_connections() if c.status == psutil.CONN_LISTEN)
            sockets.update(c.laddr for c in child.net_connections("unix") if c.laddr)
        assert [stat.S_IMODE(Path(name).parent.stat().st_mode) for name in sockets] == [
            0o700
        ]  # The fork server's.
        for port in ports:
            let_in.extend(strangers_let_in(port.ip, port.port))

    card = runs.run(KINDS, store, out, device="test:0,1", progress=look).card
    runs.assert_right(KINDS, store, out)
    assert [own["device"] for own in card["workers"]] == ["test:0", "test:1"]
    assert [port.ip for port in ports] == ["127.0.0.1"] * 5  # A scheduler, two nannies, two workers.
    assert let_in == []
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_four_workers_share_two_devices_and_survive_a_death_mid_part(store, out, notes):
    workload = Troubled(notes=notes, trouble="death")
    card = headrace.run(workload, store, out, **runs.SETTINGS | {"device": "test:0,1", "workers": 4}).card
    runs.assert_right(["table"], store, out)
    assert len(set(processes_at(notes, 8))) == 2
    assert {own["device"] for own in card["workers"]} == {"test:0", "test:1"}
    assert "was lost" in card["warnings"][0]


@pytest.mark.slow
def test_a_part_that_kills_every_worker_ends_the_run_and_is_named(store, out, notes):
    workload, settings = Troubled(notes=notes, trouble="death", times=3), runs.SETTINGS | {"prefetch": 0}
    with pytest.raises(ClusterError, match="3 workers were lost while they held part"):
        headrace.run(workload, store, out, workers=2, **settings)
    assert headrace.run(workload, store, out, **settings).card["parts_resumed"]
    runs.assert_right(["table"], store, out)


def test_after_a_stall_a_fresh_process_finishes_with_host_decoding(store, out, monkeypatch):
    device, unstuck, calls = open_device("test:0"), threading.Event(), []
    decode, engines = device.decode, []

    def stalling(*arguments):
        calls.append(1)
        return (len(calls) < 3 or unstuck.wait()) and decode(*arguments)

    def noted_engine(*arguments):
        engines.append(pipeline.Engine(*arguments))
        return engines[-1]

    monkeypatch.setattr(device, "decode", stalling)
    monkeypatch.setattr("headrace.engine.executors.choose.Engine", noted_engine)
    monkeypatch.setattr(pipeline, "STALL_SECONDS", 1)
    try:
        card = runs.run(KINDS, store, out, prefetch=0, **ON_DEVICE).card
    finally:
        unstuck.set()
        for engine in engines:  # The run has to abandon a stalled engine, with its threads.
            eventually(lambda engine=engine: not engine._stalled())
            engine.close()
    runs.assert_right(KINDS, store, out)
    assert len(card["workers"]) == 2
    assert card["settings"]["decode"] == "host"
    assert "fresh process" in card["warnings"][0]


@pytest.mark.slow
def test_after_a_fault_host_decoding_names_the_damaged_chunk(store, out, monkeypatch):
    def faulting(*arguments):
        (store / "c/11/0").write_bytes((store / "c/11/0").read_bytes()[:-9])
        raise DeviceFaultError("test:0 faulted: simulated.")

    monkeypatch.setattr(open_device("test:0"), "decode", faulting)
    with pytest.raises(DamagedChunkError, match="c/11/0"):
        runs.run(["table"], store, out, prefetch=0, **ON_DEVICE)


@pytest.mark.slow
def test_a_worker_whose_device_faults_is_replaced(store, out, notes):
    card = headrace.run(Troubled(notes=notes, trouble="fault"), store, out, workers=2, **ON_DEVICE).card
    runs.assert_right(["table"], store, out)
    assert len(set(processes_at(notes, 8))) == 2
    assert card["settings"]["decode"] == "host"


def test_a_fault_with_host_decoding_is_not_tried_again(store, out, notes):
    with pytest.raises(DeviceFaultError):
        headrace.run(Troubled(notes=notes, trouble="fault"), store, out, **ON_DEVICE | {"decode": "host"})
    assert len(processes_at(notes, 8)) == 1


SCRIPT = """
import os, sys, time
from contextlib import suppress
from pathlib import Path
import headrace
from headrace.outputs import Rows
from headrace.workload import Input, Plan, Workload

store, out, hold, workers = sys.argv[1:]
print("started", flush=True)

def is_among_the_first_two(part):
    # Parts reach a worker in any order, so the two that may finish are those that begin first.
    for place in (hold + "-first", hold + "-second"):
        with suppress(FileExistsError):
            os.symlink(part, place)
        if os.readlink(place) == part:
            return True
    return False

class Table(Workload):
    def plan(self, source):
        return Plan({"x": Input(source.variable())}, ("row",), {"total": Rows()})

    def compute(self, batch):
        while Path(hold).exists() and not is_among_the_first_two(str(batch.region["row"].start // 4)):
            time.sleep(0.05)
        return {"total": batch["x"].sum(axis=1) * 2}

headrace.run(Table, store, out, device="cpu", part_size=2048, prefetch=0, workers=int(workers))
print("imported:", [name for name in ("dask", "distributed", "prefect") if name in sys.modules])
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
@pytest.mark.slow
def test_a_script_without_a_main_guard_stops_mid_batch_and_leaves_no_orphan(ending, store, out, tmp_path):
    script, hold = tmp_path / "script.py", tmp_path / "hold"
    script.write_text(SCRIPT)
    hold.touch()
    command = [sys.executable, script, store, out, hold]
    with subprocess.Popen(
        [*command, "2"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            eventually(lambda: len(runs.markers(out)) == 2 or process.poll() is not None, 120)
            children = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, ending)  # As a terminal does.
            printed, errors = process.communicate(timeout=20)
        finally:
            process.kill()
    eventually(lambda: not any(map(alive, children)), 10)
    assert len(children) >= 3
    assert printed == "started\n"
    assert ending == signal.SIGINT or errors == ""
    assert runs.status(out) == ("running" if ending == signal.SIGKILL else "interrupted")
    if ending == signal.SIGKILL:
        hold.unlink()
        assert "imported: []" in subprocess.check_output([*command, "1"], text=True)
        assert headrace.Result.open(out).card["parts_resumed"] == 2
        runs.assert_right(["table"], store, out)


@pytest.mark.slow
def test_a_cell_that_runs_inside_an_event_loop_can_use_workers(store, out, tmp_path):
    """A notebook's classes have no file, and its cells run inside a running loop."""
    cell = SCRIPT.replace("headrace.run(", "async def cell():\n    headrace.run(") + (
        "import asyncio\nasyncio.run(cell())"
    )
    subprocess.run([sys.executable, "-c", cell, store, out, tmp_path / "absent", "2"], check=True)
    runs.assert_right(["table"], store, out)


@pytest.mark.gpu
def test_two_workers_that_share_a_gpu_give_the_result_of_one(tmp_path):
    from benchmarks.stores import make_kind

    make_kind("coordinates-zstd", store := tmp_path / "store.zarr", 256 << 20)
    settings = {"device": "cuda", "decode": "device", "part_size": "32MiB", "batch_size": "16MiB"}
    one, two = (headrace.run("stats", store, tmp_path / str(n), workers=n, **settings) for n in (1, 2))
    assert two.table().equals(one.table())
    assert [own["device"] for own in two.card["workers"]] == ["cuda:0", "cuda:0"]
    assert two.card["passes"][0]["inputs"][0]["route"] == "device"
    assert two.table()["mean"][0].as_py() == pytest.approx(
        zarr.open_array(store)[:256].mean(dtype="f8"), rel=1e-9
    )


@pytest.mark.gpu
def test_a_workers_own_environment_decides_which_gpus_it_sees(store, out, monkeypatch):
    """With one GPU, hiding it is the only way to show that CUDA starts after the fork."""
    monkeypatch.setattr(
        "headrace.engine.executors.choose.worker_environment", lambda label: {"CUDA_VISIBLE_DEVICES": ""}
    )
    with pytest.raises(InputError, match="cannot be used"):
        runs.run(["table"], store, out, device="cuda", workers=2)


@pytest.mark.gpu
def test_a_worker_finds_its_gpu_by_uuid(store, out, monkeypatch):
    listed = subprocess.check_output(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], text=True)
    open_device("cuda:0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed.split()[0])
    card = runs.run(KINDS, store, out, device="cuda:0", workers=2).card
    runs.assert_right(KINDS, store, out)
    assert card["settings"]["device"] == "cuda:0"
