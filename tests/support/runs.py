"""A small job with every kind of output, and runs of it that are killed.

`python -m support.runs` is a warm process that forks a run for each line of JSON that it reads.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import zarr

import headrace
from headrace.outputs import Rows, Sum, Tiles
from headrace.workload import Input, Plan, Workload

ROWS, COLUMNS, PARTS = 24, 64, 6
SETTINGS = {"device": "cpu", "part_size": ROWS * COLUMNS * 8 // PARTS}
KILLS = int(os.environ.get("HEADRACE_TEST_KILLS", 12))
_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link"}


class Table(Workload):
    factor: float = 2

    def plan(self, source):
        values = source.variable()
        return Plan({"x": Input(values)}, ("row",), {"total": Rows()}, labels={"row": range(values.shape[0])})

    def compute(self, batch):
        return {"total": batch["x"].sum(axis=1) * self.factor}


class Reduced(Table):
    def plan(self, source):
        return Plan({"x": Input(source.variable())}, ("row",), {"total": Sum()})

    def compute(self, batch):
        return {"total": batch["x"].sum(axis=0) * self.factor}


class Array(Table):
    """Needs an earlier pass, so that a run has two steps."""

    def plan(self, source):
        outputs, constants = {"total": Tiles(("row", "column"), "f8", {"column": COLUMNS})}, np.zeros(COLUMNS)
        inputs = {"x": Input(source.variable())}
        return Plan(inputs, ("row",), outputs, {"total": constants}, earlier=Reduced(factor=1))

    def compute(self, batch):
        return {"total": batch["x"] * self.factor - batch.constants["total"]}


class Map(Table):
    def plan(self, source):
        outputs = {"total": Tiles(("row", "column"), "f8", {"column": COLUMNS})}
        return Plan({"x": Input(source.variable())}, ("row",), outputs)

    def compute(self, batch):
        return {"total": batch["x"] * self.factor}


KINDS = {"table": Table, "array": Array, "reduced": Reduced}


def make_store(path, seed=0):
    """Whole numbers, so that every sum is exact in any order."""
    values = np.random.default_rng(seed).integers(1, 1000, (ROWS, COLUMNS)).astype("f8")
    zarr.create_array(
        path, data=values, chunks=(2, COLUMNS), dimension_names=("row", "column"), overwrite=True
    )
    return path


def run(kinds, store, out, factor=2, **settings):
    return headrace.run(
        [(KINDS | {"map": Map})[kind](factor=factor) for kind in kinds], store, out, **SETTINGS | settings
    )


def result_path(out, kind):
    return Path(out, "array.zarr" if kind == "array" else f"{kind}.parquet")


def assert_right(kinds, store, out, factor=2):
    values = zarr.open_array(store)[:]
    for kind in kinds:
        path = result_path(out, kind)
        if kind == "array":
            np.testing.assert_array_equal(
                zarr.open_group(path)["total"][:], values * factor - values.sum(axis=0)
            )
        else:
            expected = values.sum(axis=1 if kind == "table" else 0) * factor
            np.testing.assert_array_equal(pyarrow.parquet.read_table(path)["total"], expected)


def status(out):
    card = Path(out, "run.json")
    return json.loads(card.read_text())["status"] if card.exists() else None


def markers(out):
    """Each marker, with what would change if its part were done again."""
    paths = Path(out).glob(".headrace/parts/*/*.part")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def stop_after(parts):
    """A progress function that interrupts the run, as Ctrl-C would."""
    calls = []

    def progress(done, total):
        calls.append(done)
        if len(set(calls)) > parts:
            raise KeyboardInterrupt

    return progress


class Forks:
    """Runs in processes of their own, without the cost of starting Python for each."""

    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as runs; runs.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )

    def run(self, kinds, store, out, fate=None, **options):
        """Gives `killed`, or the `error` or None, the `seconds` and the number of `changes` to the file system.

        A fate is `kill_after` seconds, `kill_at` a change, `kill_at_commit` of a part, a `file_limit` in bytes, or
        `unprivileged`.
        """
        print(
            json.dumps([kinds, str(store), str(out), fate or {}, options]),
            file=self._server.stdin,
            flush=True,
        )
        return json.loads(self._server.stdout.readline())

    def close(self):
        self._server.communicate()


def serve():
    with tempfile.TemporaryDirectory() as folder:
        run(list(KINDS), make_store(Path(folder, "store")), Path(folder, "out"))
    for line in sys.stdin:
        kinds, store, out, fate, options = json.loads(line)
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writing, json.dumps(_meet(fate, kinds, store, out, options)).encode())
            finally:
                os._exit(0)
        os.close(writing)
        if "kill_after" in fate:
            time.sleep(fate["kill_after"])
            os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        with os.fdopen(reading) as answer:
            print(answer.read() or json.dumps({"killed": True}), flush=True)


def _meet(fate, kinds, store, out, options):
    changes, commits, start, error = [], [], time.perf_counter(), None

    def count(event, arguments):
        if event in _CHANGES:
            changes.append(event)
            if event == "os.rename" and str(arguments[1]).endswith(".part"):
                commits.append(event)
            if len(changes) == fate.get("kill_at") or len(commits) == fate.get("kill_at_commit"):
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    if "file_limit" in fate:
        resource.setrlimit(resource.RLIMIT_FSIZE, (fate["file_limit"],) * 2)
    if "unprivileged" in fate:  # Root ignores permissions until it gives up its capabilities.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
    try:
        run(kinds, store, out, **options)
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    return {"killed": False, "error": error, "seconds": time.perf_counter() - start, "changes": len(changes)}
