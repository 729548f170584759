"""Filling a slab without dragging it through the processor's cache.

The kernel's copy out of the page cache first loads each line that it overwrites, and no core ever reads a slab.
Reading into a buffer that stays in L2, and moving that on with non-temporal stores, is a sixth faster.
"""

import platform
from typing import Any

import numpy as np

from headrace.jit import Intrinsic, inner
from headrace.storage.native import symbols as c
from headrace.storage.reader import Bytes

PAYS = platform.machine() == "x86_64"
"""It has been measured on no other processor."""
LINE_BYTES = 64


def _emit_stream(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    from llvmlite import ir
    from numba.core import cgutils

    target, source, lines = arguments
    word = ir.IntType(64)
    line = ir.VectorType(word, LINE_BYTES // 8).as_pointer()
    with cgutils.for_range(builder, lines) as loop:
        offset = builder.mul(loop.index, word(LINE_BYTES))
        value = builder.load(builder.inttoptr(builder.add(source, offset), line), align=1)
        store = builder.store(value, builder.inttoptr(builder.add(target, offset), line), align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
    if PAYS:  # Such stores are weakly ordered, and the upload must see them.
        fence = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, fence, "llvm.x86.sse.sfence"), [])
    return builder.mul(lines, word(LINE_BYTES))


def _type_stream(context: Any, target: Any, source: Any, lines: Any) -> Any:
    from numba import types

    return types.int64(types.int64, types.int64, types.int64), _emit_stream


_stream = Intrinsic(_type_stream)
"""Copy whole lines to an aligned target, and give the bytes taken."""


@inner
def copy(target: Bytes, source: Bytes) -> None:
    to, origin, size = np.int64(target.ctypes.data), np.int64(source.ctypes.data), len(source)
    head = -to % LINE_BYTES
    done = head if head < size else size
    c.memmove(to, origin, done)
    done += _stream(to + done, origin + done, (size - done) // LINE_BYTES)
    c.memmove(to + done, origin + done, size - done)
