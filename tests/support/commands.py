"""The command line in processes of its own, and a job for it that can be caught while it runs."""

import atexit
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet
import zarr

PATIENCE_SECONDS = 600
"""Prefect starts several times slower on a busy machine than on an idle one."""
ROWS, PARTS = 64, 8
ROW_BY_ROW = ("--batch-size", "1", "--prefetch", "0")
"""With these and the gate, the second half of a run takes a minute, and no batch takes long."""

WORKLOAD = '''
import os
import time
from pathlib import Path

from headrace.outputs import Rows
from headrace.workload import Input, Plan, Workload


class Totals(Workload):
    """Each row's sum."""

    factor: float = 1
    gate: str = ""
    """While this file exists, batches in the second half of the rows are slow."""
    notes: Path | None = None
    trouble: str = ""

    def plan(self, source):
        print("planning")
        if self.trouble == "warning":
            source.warn("Mind [bold]this[/bold].")
        return Plan({"x": Input(source.variable())}, ("row",), {"total": Rows()})

    def compute(self, batch):
        if batch.region["row"].start >= 32 and os.path.exists(self.gate):
            time.sleep(2)
        if self.trouble == "bug":
            return {"total": batch["y"]}
        return {"total": batch["x"].sum(axis=1) * self.factor}
'''


def keep_prefect_out_of_the_users_home():
    """Prefect reads its home once, on import."""
    if "headrace-tests-" not in os.environ.get("PREFECT_HOME", ""):
        os.environ["PREFECT_HOME"] = tempfile.mkdtemp(prefix="headrace-tests-")
        atexit.register(shutil.rmtree, os.environ["PREFECT_HOME"], ignore_errors=True)
    os.environ.pop("PREFECT_PROFILE", None)


class JobFolder:
    """A store, a user's workload, and a job file that names both by relative paths."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.store, self.out = folder, folder / "rows.zarr", folder / "out"
        self.file, self.gate = folder / "job.toml", folder / "gate"
        self.workload = f"{folder / 'mine.py'}:Totals"
        self.values = np.arange(ROWS * 64.0).reshape(ROWS, 64)
        zarr.create_array(self.store, data=self.values, chunks=(1, 64), dimension_names=("row", "column"))
        (folder / "mine.py").write_text(WORKLOAD)
        self.file.write_text(
            'workload = "mine.py:Totals"\nstore = "rows.zarr"\nout = "out"\ndevice = "cpu"\n'
            f"part_size = {self.values.nbytes // PARTS}\n[params]\ngate = {json.dumps(str(self.gate))}\n"
        )

    def card(self, out=None):
        path = (out or self.out) / "run.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def is_half_done(self):
        return len(list(self.out.glob(".headrace/parts/*/[0-9]*"))) >= PARTS // 2

    @contextlib.contextmanager
    def half_done(self, *flags, **options):
        """The process of a `headrace run` that has reached the gate."""
        self.gate.touch()
        with started("-m", "headrace", "run", self.file, *ROW_BY_ROW, *flags, **options) as process:
            until(self.is_half_done, process)
            yield process

    def assert_right(self, out=None, factor=1):
        assert self.card(out)["status"] == "complete"
        table = pyarrow.parquet.read_table((out or self.out) / "totals.parquet")
        np.testing.assert_array_equal(table["total"], self.values.sum(axis=1) * factor)


def python(*arguments, cwd=None, **environment):
    """Run to the end, with the output as text."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


@contextlib.contextmanager
def started(*arguments, log, program=sys.executable, cwd=None, **environment):
    """A program in the background, writing to the file `log`. It and its descendants end with the block."""
    with Path(log).open("w") as file:
        process = psutil.Popen(
            [program, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def until(condition, process=None):
    """The first true value of `condition`. It fails at once if `process` ends first."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        assert process is None or process.poll() is None, "the process ended early"
        time.sleep(0.2)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
