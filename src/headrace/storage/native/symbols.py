"""The C functions that compiled code calls. They are bound by name at load time, so that code can be cached.

The codecs are those inside the wheels of numcodecs, deflate and google-crc32c. Pointers are passed as integers.
"""

import ctypes
import importlib
import platform
import sys

from headrace.jit import CFunction

_WORD, _INT = "int64", "int32"

# The numbers of fstat and newfstatat, which glibc before 2.33 does not export, and the byte at which st_mode
# lies in `struct stat`.
_LINUX = {"x86_64": (5, 262, 24), "aarch64": (80, 79, 16)}
HAS_FILES = sys.platform == "linux" and platform.machine() in _LINUX and sys.maxsize > 2**32
SYS_FSTAT, SYS_FSTATAT, MODE_BYTE = _LINUX.get(platform.machine(), (0, 0, 0))
# The words of `struct stat`.
INODE, SIZE, MTIME_SECONDS, MTIME_NANOSECONDS, STAT_WORDS = 1, 6, 11, 12, 18

missing: set[str] = set()
"""Codecs that this installation's wheels do not export. Their functions must not be called."""


def _shipped(codec: str, module: str, name: str, result: str, words: int) -> CFunction:
    try:
        function = ctypes.CDLL(importlib.import_module(module).__file__)[name]
        address = ctypes.cast(function, ctypes.c_void_p).value
    except (ImportError, OSError, AttributeError):
        missing.add(codec)
        address = 1  # Linking needs some address.
    return CFunction(f"headrace_{name}", result, words, address)


openat = CFunction("openat", _INT, 3)
close = CFunction("close", _INT, 1)
pread = CFunction("pread", _WORD, 4)
faccessat = CFunction("faccessat", _INT, 4)
readlinkat = CFunction("readlinkat", _WORD, 4)
syscall = CFunction("syscall", _WORD, 5)
clock_gettime = CFunction("clock_gettime", _INT, 2)
errno_location = CFunction("__errno_location", _WORD, 0)
memmove = CFunction("memmove", _WORD, 3)

# It uses the processor's CRC instruction on three interleaved streams where there is one, else tables.
crc32c_extend = _shipped("crc32c", "google_crc32c._crc32c", "crc32c_extend", "uint32", 3)
zstd_new = _shipped("zstd", "numcodecs.zstd", "ZSTD_createDCtx", _WORD, 0)
zstd_free = _shipped("zstd", "numcodecs.zstd", "ZSTD_freeDCtx", _WORD, 1)
zstd_decompress = _shipped("zstd", "numcodecs.zstd", "ZSTD_decompressDCtx", _WORD, 5)
lz4_decompress = _shipped("lz4", "numcodecs.lz4", "LZ4_decompress_safe", _INT, 4)
blosc_decompress = _shipped("blosc", "numcodecs.blosc", "blosc_decompress_ctx", _INT, 4)
inflater_new = _shipped("zlib", "deflate._deflate", "libdeflate_alloc_decompressor", _WORD, 0)
inflater_free = _shipped("zlib", "deflate._deflate", "libdeflate_free_decompressor", "void", 1)
zlib_decompress = _shipped("zlib", "deflate._deflate", "libdeflate_zlib_decompress_ex", _INT, 7)
gzip_decompress = _shipped("gzip", "deflate._deflate", "libdeflate_gzip_decompress_ex", _INT, 7)
