from pathlib import Path

import pytest

import headrace
from headrace.kernels import CudaSource
from support import ROOT
from support.nvrtc import compile_cuda

SOURCES = sorted([*Path(headrace.__file__).parent.rglob("*.cu"), *(ROOT / "examples").rglob("*.cu")])


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_every_cuda_source_compiles_without_errors(path, architecture):
    assert "error" not in compile_cuda(CudaSource(path), architecture)


def test_a_broken_source_fails_to_compile(tmp_path):
    (tmp_path / "bad.cu").write_text('extern "C" __global__ void bad() { nothing(); }')
    with pytest.raises(AssertionError, match="nothing"):
        compile_cuda(CudaSource(tmp_path / "bad.cu"))
