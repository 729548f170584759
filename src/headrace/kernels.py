"""CUDA sources, compiled on first use."""

import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

OPTIONS = ("--std=c++17",)

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_C_TYPES = {
    "b1": "unsigned char",
    "i1": "signed char",
    "u1": "unsigned char",
    "i2": "short",
    "u2": "unsigned short",
    "i4": "int",
    "u4": "unsigned int",
    "i8": "long long",
    "u8": "unsigned long long",
    "f4": "float",
    "f8": "double",
}
_DEFAULT_SHARED_BYTES = 48 << 10


def c_type(dtype: DTypeLike) -> str:
    """The CUDA name of a NumPy type, for use as a macro."""
    return _C_TYPES[np.dtype(dtype).str[1:]]


class CudaSource:
    """A `.cu` file of `extern "C"` kernels. Making one touches neither CuPy nor the GPU.

    Variants are chosen by macros. Give each macro a default under `#ifndef`, so that the file compiles as it
    stands. Python ints arrive as `long long` and floats as `double`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def text(self, **macros: object) -> str:
        """The source with its quoted includes pasted in, so that CuPy's cache sees a change to any of them."""
        defines = "".join(f"#define {name} {value}\n" for name, value in sorted(macros.items()))
        return defines + _paste_includes(self.path)

    def launch(
        self,
        name: str,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        args: Sequence[Any],
        shared_bytes: int = 0,
        **macros: object,
    ) -> None:
        """Queue a kernel on the current stream. An empty grid does nothing."""
        grid, block = (size if isinstance(size, tuple) else (size,) for size in (grid, block))
        if 0 in grid:
            return
        kernel, static_bytes = _compiled(self, name, macros)
        if static_bytes + shared_bytes > _DEFAULT_SHARED_BYTES:
            with _lock:
                if kernel.max_dynamic_shared_size_bytes < shared_bytes:
                    kernel.max_dynamic_shared_size_bytes = shared_bytes
        kernel(grid, block, tuple(args), shared_mem=shared_bytes)


_lock = threading.Lock()
_kernels: dict[tuple[Any, ...], tuple[Any, int]] = {}


def _compiled(source: CudaSource, name: str, macros: dict[str, object]) -> tuple[Any, int]:
    """The kernel, and the shared memory that it declares itself."""
    key = (source.path, name, *sorted(macros.items()))
    if key not in _kernels:
        import cupy

        with _lock:
            if key not in _kernels:
                kernel = cupy.RawKernel(source.text(**macros), name, options=OPTIONS)
                kernel.compile()
                _kernels[key] = kernel, kernel.shared_size_bytes
    return _kernels[key]


def _paste_includes(path: Path) -> str:
    return _INCLUDE.sub(lambda match: _paste_includes(path.parent / match[1]), path.read_text("utf-8"))
