"""Counting bits in compiled code."""

from typing import Any

from headrace.jit import Intrinsic


@Intrinsic
def popcount(_context: Any, word: Any) -> Any:
    from numba import int64

    return int64(word), lambda _context, builder, _signature, args: builder.ctpop(args[0])
