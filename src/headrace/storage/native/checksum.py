"""crc32c at about the speed of the cache.

The CRC instruction takes 8 bytes a cycle, which slows a read from the page cache by a sixth. AVX-512's carry-less
multiply takes 32. It folds a message into 256 bytes that have the same CRC, and the library finishes those.
Elsewhere the library does it all.
"""

from typing import Any

import numpy as np

from headrace.jit import Intrinsic, inner
from headrace.storage.native import symbols as c
from headrace.storage.native.job import FOLDED_BYTES, Job
from headrace.storage.reader import Bytes

POLYNOMIAL = 0x82F63B78
"""Castagnoli's, with the bits reversed."""
RESIDUE = 0x48674BC7
"""The crc32c of any message that ends in its own crc32c."""
VECTOR_BYTES = 64
FEATURES = {"+avx512f", "+avx512vl", "+vpclmulqdq"}
MULTIPLY = "llvm.x86.pclmulqdq.512"
ALL_ONES = 0xFFFFFFFF


def _power_of_x(exponent: int) -> int:
    """Modulo the polynomial, with the bits reversed."""
    value = 1 << 31
    for _ in range(exponent):
        value = value >> 1 ^ POLYNOMIAL * (value & 1)
    return value


def _emit_fold(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    from llvmlite import ir
    from numba.core import cgutils

    state, source, blocks, target = arguments
    word, byte, words = ir.IntType(64), ir.IntType(8), VECTOR_BYTES // 8
    if not FEATURES.issubset(context.codegen().magic_tuple()[2].split(",")):
        return word(0)
    vector = ir.VectorType(word, words)
    multiply = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector, vector, byte]), MULTIPLY
    )
    # These carry the low and the high half of each 16 bytes one block further on.
    factors = vector([_power_of_x(8 * FOLDED_BYTES + 31), _power_of_x(8 * FOLDED_BYTES - 33)] * (words // 2))
    offsets = range(0, FOLDED_BYTES, VECTOR_BYTES)

    def at(address: Any, offset: int) -> Any:
        return builder.inttoptr(builder.add(address, word(offset)), vector.as_pointer())

    first = [builder.load(at(source, offset), align=1) for offset in offsets]
    first[0] = builder.xor(first[0], builder.insert_element(vector([0] * words), state, word(0)))
    sums = [cgutils.alloca_once_value(builder, value) for value in first]
    with cgutils.for_range(builder, blocks, start=word(1)) as loop:
        block = builder.add(source, builder.mul(loop.index, word(FOLDED_BYTES)))
        for offset, total in zip(offsets, sums, strict=True):
            low, high = (
                builder.call(multiply, [builder.load(total), factors, byte(half)]) for half in (0, 0x11)
            )
            builder.store(
                builder.xor(builder.xor(low, high), builder.load(at(block, offset), align=1)), total
            )
    for offset, total in zip(offsets, sums, strict=True):
        builder.store(builder.load(total), at(target, offset), align=1)
    return builder.mul(blocks, word(FOLDED_BYTES))


def _type_fold(context: Any, state: Any, source: Any, blocks: Any, target: Any) -> Any:
    from numba import types

    return types.int64(types.int64, types.int64, types.int64, types.int64), _emit_fold


_fold = Intrinsic(_type_fold)
"""Fold at least one block, and give the bytes taken: 0 on a processor that cannot."""


@inner
def extend(job: Job, crc: int, data: Bytes) -> int:
    """The crc32c of a message that had `crc` before `data` was appended; an empty one has 0."""
    source, done = np.int64(data.ctypes.data), 0
    if len(data) >= 2 * FOLDED_BYTES:
        done = _fold(crc ^ ALL_ONES, source, len(data) // FOLDED_BYTES, np.int64(job.folded.ctypes.data))
    if done:
        crc = c.crc32c_extend(ALL_ONES, job.folded.ctypes.data, FOLDED_BYTES)
    return int(np.int64(c.crc32c_extend(crc, source + done, len(data) - done)))
