"""nvCOMP's batched C calls, through ctypes. Its Python API stalls streams."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, ClassVar

import numpy as np

from headrace.codecs.interface import DeviceDecoder, DevicePieces
from headrace.errors import DeviceFaultError

NOT_INSTALLED = "nvCOMP is not installed"
WRONG_VERSION = "the installed nvCOMP is not version 6"


class _Options(ctypes.Structure):
    """The decompression options of every family. Zeros after the back end are the defaults."""

    _fields_ = (("backend", c_int), ("rest", ctypes.c_byte * 60))


# NVCOMP_DECOMPRESS_BACKEND_CUDA. Left to choose, nvCOMP gives LZ4 to the decompression engine of Blackwell's
# data-centre cards. That engine reports success for every stream, and what it does with a damaged one is undefined.
_OPTIONS = _Options(backend=2)


class _Alignments(ctypes.Structure):
    _fields_ = (("input", c_size_t), ("output", c_size_t), ("temporary", c_size_t))


class NvcompDecoder(DeviceDecoder):
    family: ClassVar[str]
    """As nvCOMP's functions spell it."""

    def obstacle(self) -> str:
        return _obstacle(self.family)

    def on_gpu(self, pieces: DevicePieces) -> tuple[Any, Any]:
        import cupy

        count, scratch_bytes = c_size_t(len(pieces)), c_size_t()
        largest, total = c_size_t(int(pieces.target_bytes.max())), c_size_t(int(pieces.target_bytes.sum()))
        current = c_void_p(cupy.cuda.get_current_stream().ptr)
        _call(self.family, "GetTempSize", count, largest, _OPTIONS, byref(scratch_bytes), total, current)
        scratch = c_void_p(pieces.scratch("nvcomp", max(scratch_bytes.value, 1)).data.ptr)
        statuses, sizes = cupy.empty(len(pieces), np.int32), cupy.empty(len(pieces), np.int64)
        sources, source_bytes, targets, target_bytes = map(c_void_p, pieces.addresses())

        def queue(stream: int) -> None:
            inputs = sources, source_bytes, target_bytes, c_void_p(sizes.data.ptr), count
            outputs = targets, _OPTIONS, c_void_p(statuses.data.ptr), c_void_p(stream)
            _call(self.family, "Async", *inputs, scratch, scratch_bytes, *outputs)

        pieces.in_background(queue)
        return statuses, sizes


@functools.cache
def _library() -> Any:
    try:
        from nvidia.libnvcomp import load_library

        return load_library()
    except (ImportError, OSError, RuntimeError):
        return None


def _call(family: str, name: str, *args: Any) -> None:
    function = f"nvcompBatched{family}Decompress{name}"
    status = getattr(_library(), function)(*args)
    if status:
        explain = _library().nvcompGetStatusString
        explain.restype = c_char_p
        raise DeviceFaultError(
            f"{function} failed with status {status} ({explain(status).decode()}). Run again with --decode host."
        )


@functools.cache
def _obstacle(family: str) -> str:
    if _library() is None:
        return NOT_INSTALLED
    needed = _Alignments()
    try:
        _call(family, "GetRequiredAlignments", _OPTIONS, byref(needed))
        getattr(_library(), f"nvcompBatched{family}DecompressGetTempSize")
    except (AttributeError, DeviceFaultError):
        return WRONG_VERSION
    if needed.input > 1 or needed.output > 1:
        return f"this nvCOMP needs aligned {family} streams, and those in chunks start anywhere"
    return ""
