"""Which code a launch runs. Where there is no GPU, CuPy is a stand-in whose machine code is the source itself."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import headrace
from headrace import CudaSource, Input, Plan, Rows, Workload, kernels
from support.workloads import write_array

DENORMAL = np.float32(1e-41)


@pytest.fixture
def cupy(monkeypatch, tmp_path):
    """`ran` has the text of each launch, and `compiled` that of each compilation."""
    cupy = mock.MagicMock(ran=[], compiled=[], __version__="14")

    def function(text):
        return mock.Mock(side_effect=lambda *args, **options: cupy.ran.append(text))

    class Module:
        def load(self, code):
            self.get_function = lambda name: function(code.decode())

    def compile_using_nvrtc(text, options):
        cupy.compiled.append(text)
        return text.encode(), None

    cupy.cuda.Module, cupy.cuda.compiler.compile_using_nvrtc = Module, compile_using_nvrtc
    cupy.RawKernel.side_effect = lambda text, name, options: SimpleNamespace(kernel=function(text))
    cupy.cuda.Device().compute_capability = "90"
    cupy.cuda.nvrtc.getVersion.return_value = (13, 0)
    cupy.cuda.runtime.getDevice.return_value = 0
    cupy.cuda.driver.funcGetAttribute.return_value = 0
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "_kernels", {})
    monkeypatch.setattr(kernels, "_modules", {})
    return cupy


def launcher(source):
    class Launches(Workload):
        def plan(self, store):
            variable = store.variable()
            return Plan({"x": Input(variable)}, variable.dims[:1], {"value": Rows(np.float32)})

        def compute(self, batch):
            values = batch.xp.zeros(len(batch["x"]), np.float32)
            source.launch("fill", 1, len(values), (values,))
            return {"value": values}

    return Launches()


def test_a_run_launches_what_is_on_the_disk_and_reads_it_once(cupy, tmp_path):
    store, main, header = (
        write_array(tmp_path / "in", np.ones(8), (1,)),
        tmp_path / "a.cu",
        tmp_path / "a.cuh",
    )
    source = CudaSource(main)
    for number, (outer, inner) in enumerate([("a", "b"), ("a", "c"), ("d", "c"), ("a", "b")]):
        main.write_text(f'#include "a.cuh"\n{outer}'), header.write_text(inner)
        cupy.ran.clear()
        headrace.run(launcher(source), store, tmp_path / str(number), device="cpu", batch_size=1)
        assert cupy.ran == [f"{inner}\n{outer}"] * 8
    assert len(cupy.compiled) == 3
    main.unlink(), header.unlink()
    source.launch("fill", 1, 1, ())
    assert cupy.ran[-1] == "b\na"


def test_a_source_made_after_an_edit_has_the_edit(cupy, tmp_path, monkeypatch):
    for text in ("old", "new"):
        monkeypatch.chdir(tmp_path)
        Path("a.cu").write_text(text)
        source = CudaSource("a.cu")
        monkeypatch.chdir("/")
        source.launch("fill", 1, 1, (), N=2)
    assert cupy.ran == ["#define N 2\nold", "#define N 2\nnew"]


def test_a_later_process_compiles_only_for_another_card_or_a_damaged_file(cupy, tmp_path):
    def compilations_after_a_new_process():
        kernels._kernels.clear(), kernels._modules.clear()
        CudaSource(tmp_path / "a.cu").launch("fill", 1, 1, ())
        assert cupy.ran[-1] == "text"
        return len(cupy.compiled)

    (tmp_path / "a.cu").write_text("text")
    assert [compilations_after_a_new_process(), compilations_after_a_new_process()] == [1, 1]
    (saved,) = (tmp_path / "cache").iterdir()
    saved.write_bytes(saved.read_bytes()[:-1])
    assert compilations_after_a_new_process() == 2
    cupy.cuda.Device().compute_capability = "80"
    assert compilations_after_a_new_process() == 3


def test_each_device_is_allowed_its_shared_memory(cupy, tmp_path):
    (tmp_path / "a.cu").write_text("text")
    source = CudaSource(tmp_path / "a.cu")
    for cupy.cuda.runtime.getDevice.return_value in (0, 1, 0):
        source.launch("fill", 1, 1, (), shared_bytes=100_000)
    assert cupy.cuda.driver.funcSetAttribute.call_count == 2


FILL = 'extern "C" __global__ void fill(float* values) { values[threadIdx.x] = VALUE; }'


@pytest.mark.gpu
def test_an_edited_header_changes_the_next_runs_result(tmp_path):
    (tmp_path / "a.cu").write_text(f'#include "a.cuh"\n{FILL}')
    store, workload = write_array(tmp_path / "in", np.ones(8), (4,)), launcher(CudaSource(tmp_path / "a.cu"))
    for value in (1, 2):
        (tmp_path / "a.cuh").write_text(f"#define VALUE {value}")
        result = headrace.run(workload, store, tmp_path / str(value), device="cuda")
        assert result.table()["value"].to_pylist() == [value] * 8


@pytest.mark.gpu
@pytest.mark.parametrize(("header", "kept"), [("", True), ("#include <cuda_fp16.h>\n", False)])
def test_a_kernel_keeps_denormals_unless_cupy_must_find_its_headers(tmp_path, header, kept):
    import cupy

    (tmp_path / "a.cu").write_text(header + FILL)
    values = cupy.asarray(np.array([0, DENORMAL, 2], np.float32))
    CudaSource(tmp_path / "a.cu").launch("fill", 1, 1, (values,), VALUE="values[1] * values[2]")
    assert values.get()[0] == (2 * DENORMAL if kept else 0)


@pytest.mark.gpu
def test_cupys_own_arithmetic_takes_denormals_for_zero_as_the_docs_say():
    import cupy

    assert (cupy.asarray(np.array([DENORMAL])) * np.float32(2)).get()[0] == 0


@pytest.mark.parametrize("attributes", [{}, {"missing_value": 0.0}], ids=["plain", "zero is missing"])
def test_denormals_are_neither_zero_nor_missing(tmp_path, device, attributes):
    values = np.arange(1, 65).reshape(8, 8).astype(np.float32) * DENORMAL
    store = write_array(tmp_path / "in", values, (4, 4), attributes=attributes)
    (row,) = headrace.run("stats", store, tmp_path / "out", device=device).table().to_pylist()
    assert (row["count"], row["min"], row["max"]) == (64, values.min(), values.max())
    assert row["sum"] == values.sum(dtype=np.float64)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cut",
    [np.s_[1, 2:9, 5:205], np.s_[:, 3, 100:], np.s_[1:2, :, 7:20], np.s_[:, 2:4, :200], np.s_[0, ::-1, :200]],
)
def test_a_part_of_an_array_is_downloaded_in_order(cut):
    from headrace.devices.machine import open_device

    device, values = open_device("cuda:0"), np.arange(9000, dtype="f4").reshape(3, 10, 300)
    with device.bound(), device.stream("writer") as stream:
        slab = device.new_slab(values[cut].nbytes)
        stream.download(slab, stream.launch(lambda: device.xp.asarray(values))()[cut], 0)
        stream.mark().wait()
    assert slab.tobytes() == values[cut].tobytes()
