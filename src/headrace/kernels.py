"""CUDA sources, compiled on first use."""

import contextlib
import hashlib
import os
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from headrace.code_cache import CodeCache

OPTIONS = ("--std=c++17",)

_QUOTED_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_ANY_INCLUDE = re.compile(r"^\s*#\s*include\b", re.MULTILINE)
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
    """The CUDA name of a NumPy type, for use as a macro: `c_type("f4")` is `"float"`."""
    return _C_TYPES[np.dtype(dtype).str[1:]]


class CudaSource:
    """A `.cu` file of `extern "C"` kernels. Making one touches neither CuPy nor the GPU.

    Variants are chosen by macros. Give each macro a default under `#ifndef`, so that the file compiles as it
    stands. The file and its quoted includes are read at the first launch of each run, so the next run has your
    edits. Float32 denormals are kept, as on the CPU, unless the file includes a header in angle brackets.

    Args:
        path: The `.cu` file.

    Example:
        >>> source = CudaSource("scale.cu")
        >>> def kernel(self, batch):
        ...     x = batch["x"].copy()
        ...     source.launch("scale", math.ceil(x.size / 256), 256, (x, x.size, 2.0), VALUE=c_type(x.dtype))
        ...     return {"scaled": x}
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()

    def text(self, **macros: object) -> str:
        """The source as it is on the disk now, with `macros` defined and its quoted includes pasted in."""
        return _defines(macros) + _paste_includes(self.path)

    def launch(
        self,
        name: str,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        args: Sequence[Any],
        shared_bytes: int = 0,
        **macros: object,
    ) -> None:
        """Queue a kernel on the current stream.

        Args:
            name: The kernel's name in the file.
            grid: The number of blocks. An empty grid does nothing.
            block: The number of threads in a block.
            args: CuPy arrays and scalars. Python ints arrive as `long long`, and floats as `double`.
            shared_bytes: The dynamic shared memory of a block.
            **macros: Defined ahead of the source. Each set of values is compiled once.

        Raises:
            cupy.cuda.compiler.CompileException: The source does not compile.
        """
        grid, block = (size if isinstance(size, tuple) else (size,) for size in (grid, block))
        if 0 in grid:
            return
        kernel = _kernel(self, name, macros)
        if shared_bytes > kernel.allowed_shared_bytes:
            _allow_shared_bytes(kernel, shared_bytes)
        kernel.function(grid, block, tuple(args), shared_mem=shared_bytes)


@dataclass
class _Kernel:
    function: Any
    """A `cupy.cuda.Function`, which belongs to one device."""
    allowed_shared_bytes: int
    """The most dynamic shared memory that a launch may ask for."""


_lock = threading.Lock()
_texts: "weakref.WeakKeyDictionary[CudaSource, str]" = weakref.WeakKeyDictionary()
_modules: dict[tuple[str, int], Any] = {}
_kernels: dict[tuple[Any, ...], _Kernel] = {}
_compilers: dict[tuple[str, int], threading.Thread] = {}


def reread_sources() -> None:
    """Have each source read its files again at its next launch. Unchanged ones are not compiled again."""
    _texts.clear()


def is_compiled(source: CudaSource, macros: Mapping[str, object]) -> bool:
    """Whether a launch on the current device would find its code. If not, a thread compiles it meanwhile."""
    import cupy

    text, device = _defines(macros) + _text(source), cupy.cuda.runtime.getDevice()
    if (text, device) in _modules:
        return True

    def load() -> None:
        cupy.cuda.runtime.setDevice(device)
        with contextlib.suppress(Exception):  # The launch tries again, and shows the error.
            _module(text, device)

    # Not a daemon: it takes a second, and only a compilation that ends is kept for the next process.
    thread = threading.Thread(target=load, name="headrace NVRTC")
    if _compilers.setdefault((text, device), thread) is thread and not _cache().find(_saved_name(text)):
        thread.start()
    return not _compilers[text, device].is_alive()


def wait_for_kernels() -> None:
    """For those who time things: the host decodes until these compilations are done."""
    for thread in _compilers.copy().values():
        if thread.is_alive():
            thread.join()


def _text(source: CudaSource) -> str:
    return _texts.get(source) or _texts.setdefault(source, source.text())


def _kernel(source: CudaSource, name: str, macros: dict[str, object]) -> _Kernel:
    import cupy

    text, device = _text(source), cupy.cuda.runtime.getDevice()
    key = (text, device, name, *sorted(macros.items()))
    if key not in _kernels:
        with _lock:
            if key not in _kernels:
                driver, function = cupy.cuda.driver, _function(_defines(macros) + text, name, device)
                declared = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.ptr)
                _kernels[key] = _Kernel(function, _DEFAULT_SHARED_BYTES - declared)
    return _kernels[key]


def _allow_shared_bytes(kernel: _Kernel, size_bytes: int) -> None:
    import cupy

    driver = cupy.cuda.driver
    with _lock:
        if size_bytes > kernel.allowed_shared_bytes:
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(kernel.function.ptr, attribute, size_bytes)
            kernel.allowed_shared_bytes = size_bytes


def _function(text: str, name: str, device: int) -> Any:
    """`cupy.RawKernel` puts `-ftz=true` after the caller's options, so its kernels take denormals for zero.

    But only it knows where the headers of CuPy and CUDA are, so it still compiles a source that includes one.
    """
    import cupy

    if _ANY_INCLUDE.search(text):
        return cupy.RawKernel(text, name, options=OPTIONS).kernel
    return _module(text, device).get_function(name)


def _module(text: str, device: int) -> Any:
    import cupy

    if (text, device) not in _modules:
        module = cupy.cuda.Module()
        module.load(_machine_code(text))
        _modules.setdefault((text, device), module)
    return _modules[text, device]


def _cache() -> CodeCache:
    """Code is kept for later processes beside CuPy's own kernels."""
    folder = os.environ.get("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache"
    return CodeCache(Path(os.path.expanduser(folder)), "CUPY_CACHE_DIR")  # noqa: PTH111 (There may be no home.)


def _saved_name(text: str) -> str:
    """Of its code for the current device."""
    import cupy

    target = cupy.cuda.Device().compute_capability, cupy.cuda.nvrtc.getVersion(), cupy.__version__
    return f"headrace-{hashlib.sha256(repr((text, OPTIONS, target)).encode()).hexdigest()}.cubin"


def _machine_code(text: str) -> bytes:
    import cupy

    cache, name = _cache(), _saved_name(text)
    code = cache.find(name)
    if code is None:
        code = bytes(cupy.cuda.compiler.compile_using_nvrtc(text, OPTIONS)[0])
        cache.keep(name, code)
    return code


def _defines(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in sorted(macros.items()))


def _paste_includes(path: Path) -> str:
    return _QUOTED_INCLUDE.sub(lambda match: _paste_includes(path.parent / match[1]), path.read_text("utf-8"))
