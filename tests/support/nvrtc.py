"""Compile CUDA with NVRTC alone, which needs no GPU and no driver."""

import ctypes
import functools
import importlib.util
from pathlib import Path

import pytest

from headrace.kernels import OPTIONS


@functools.cache
def _library():
    spec = importlib.util.find_spec("nvidia")
    for root in spec.submodule_search_locations if spec else ():
        for path in sorted(Path(root).glob("*/lib/libnvrtc.so.*"), reverse=True):
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
            return ctypes.CDLL(str(path))
    pytest.skip("needs the nvidia-cuda-nvrtc package")


def compile_cuda(source, architecture="sm_90", extra=(), **macros):
    """Compile a `CudaSource` to machine code and return the compiler's log."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    text, name = source.text(**macros).encode(), source.path.name.encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, name, 0, None, None) == 0
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={architecture}", *extra)]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()
    return log.value.decode()
