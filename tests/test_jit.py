"""Compiled loops: their calls, their cache, and first runs that do not wait for them."""

import json
import math
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import zarr
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

import headrace
from headrace import jit
from headrace.jit import cache, compiling
from headrace.storage.native import groups
from headrace.workloads.general.copy import Copy
from support import ROOT


class Weights(NamedTuple):
    factors: np.ndarray
    offset: float


def weigh(values, weights, is_negated, scale):
    total = weights.offset
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            total += values[row, column] * weights.factors[column] * (row + 1) * scale
    return (-total if is_negated else total), total > 0, np.int32(values.size)


def next_number(number):
    return number + 1


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The functions compiled so far, with an empty cache."""
    made, compile_and_keep = [], compiling.compile_and_keep
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "compile_and_keep", lambda *how: made.append(1) or compile_and_keep(*how))
    return made


def test_arrays_of_any_layout_tuples_and_numbers_arrive_as_python_has_them():
    values, weights = np.arange(24, dtype=np.int16).reshape(4, 6), Weights(np.arange(6.0), 0.5)
    compiled = jit.entry(weigh)
    for array, is_negated in ((values, False), (values.T.copy().T, True), (values[::-1, ::2], True)):
        arguments = array, weights, is_negated, np.float32(0.25)
        assert compiled(*arguments) == weigh(*arguments)


def test_code_is_compiled_again_only_for_other_types_or_a_damaged_file(compilations):
    assert [jit.entry(next_number)(number) for number in (1, 2, 2.5)] == [2, 3, 3.5]
    assert len(compilations) == 2
    for path in cache.loops().folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert (jit.entry(next_number)(1), len(compilations)) == (2, 3)


def test_code_that_its_folder_cannot_keep_goes_to_a_private_one_or_gives_a_warning(
    compilations, monkeypatch, tmp_path, caplog
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert [jit.entry(next_number)(1) for _ in range(2)] == [2, 2]
    assert (len(compilations), caplog.messages) == (1, [])

    cache.loops().writable_folder().chmod(0o777)  # What others can write to is not run.
    assert (jit.entry(next_number)(1), len(compilations)) == (2, 2)
    (warning,) = caplog.messages
    assert all(words in warning for words in (str(tmp_path / "file"), "NUMBA_CACHE_DIR"))


def test_code_that_needs_numbas_runtime_is_not_kept_for_processes_without_it(compilations):
    assert jit.entry(lambda number: math.frexp(number)[1])(8.0) == 4
    assert not list(cache.loops().folder.glob("*"))


@pytest.mark.parametrize("file", ["native/checksum.py", "native/job.py", "headrace/pieces.py"])
def test_an_edit_to_a_function_or_a_constant_in_another_file_voids_the_code(monkeypatch, file):
    before, read_text = cache._sources_digest.__wrapped__(groups.__name__), cache.Path.read_text
    edited = lambda path, encoding: read_text(path, encoding) + "#" * str(path).endswith(file)  # noqa: E731
    monkeypatch.setattr(cache.Path, "read_text", edited)
    assert cache._sources_digest.__wrapped__(groups.__name__) != before


@pytest.mark.parametrize("device", ["cpu", "test", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("codec", [ZstdCodec(), GzipCodec(), BloscCodec(cname="zstd", shuffle="shuffle")])
def test_python_reads_the_same_until_the_loop_is_compiled(tmp_path, monkeypatch, device, codec):
    values = np.random.default_rng(0).integers(100, size=(9, 5000), dtype=np.int32)
    values[2:4] = 0  # This chunk is absent.
    zarr.create_array(tmp_path / "in", data=values, chunks=(2, 5000), compressors=codec)
    monkeypatch.setattr(jit.entry, "is_ready", lambda *arguments: False)
    monkeypatch.setattr(jit.entry, "__call__", None)
    result = headrace.run(Copy(), tmp_path / "in", tmp_path / "out", device=device, decode="device")
    (array,) = zarr.open_group(result.out / "copy.zarr").array_values()
    assert (array[...] == values).all()
    assert result.card["counts"]["gated_chunks"] == 0


RUN = """
import json, sys, psutil, headrace
from headrace.jit.background import wait_for_compilers
job = json.loads(sys.argv[1])
table = headrace.run(job.pop("workload"), **job, device="cpu", overwrite=True).table()
children = [child.pid for child in psutil.Process().children()]
if sys.argv[2] == "wait":
    wait_for_compilers()
print(json.dumps([table.to_pylist(), "numba" in sys.modules, children]))
"""


def in_new_process(folder, job, ending):
    """The table, whether Numba was imported, and the child processes that there were."""
    command = [sys.executable, "-c", RUN, json.dumps(job | {"out": str(folder / "out")}), ending]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": str(ROOT / "tests")}
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.slow
def test_a_first_run_leaves_compiling_to_a_child_that_ends_with_it(tmp_path):
    zarr.create_array(tmp_path / "in", data=np.arange(6000.0), chunks=(10,))
    job = {"workload": "stats", "store": str(tmp_path / "in")}
    first, used_numba, children = in_new_process(tmp_path, job, "leave")
    assert (first[0]["sum"], used_numba, len(children)) == (5999 * 3000, False, 1)
    assert not psutil.pid_exists(children[0])
    in_new_process(tmp_path, job, "wait")
    assert in_new_process(tmp_path, job, "leave") == [first, False, []]


@pytest.mark.slow
def test_the_loops_for_an_xtc_file_are_those_that_were_compiled_meanwhile(tmp_path):
    files = pytest.importorskip("MDAnalysisTests.datafiles")
    job = {"workload": "stats", "store": files.XTC, "source": {"topology": files.TPR}}
    first, used_numba, _ = in_new_process(tmp_path, job, "wait")
    assert not used_numba
    assert in_new_process(tmp_path, job, "leave") == [first, False, []]
