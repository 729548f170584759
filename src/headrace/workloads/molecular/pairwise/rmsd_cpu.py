"""The comparison of rmsd.cu for one CPU core, and the clustering that follows it."""

import heapq
import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories.periodic import Floats
from headrace.jit import entry

_MOST_STEPS = 60
_ROUNDING = 2e-15  # of the quartic's value, as a share of its leading term


@entry
def deviations(
    sums: Floats, squares: Floats, atoms: int, top: int, left: int, quartics: Floats, out: Floats
) -> None:
    """`sums` is (3, rows, 3, columns), from frame `top` and frame `left`. Each loop over columns is vectorised."""
    columns = sums.shape[3]
    for row in range(sums.shape[1]):
        for column in range(columns):
            xx, yy, zz = sums[0, row, 0, column], sums[1, row, 1, column], sums[2, row, 2, column]
            xy, xz, yz = sums[0, row, 1, column], sums[0, row, 2, column], sums[1, row, 2, column]
            yx, zx, zy = sums[1, row, 0, column], sums[2, row, 0, column], sums[2, row, 1, column]
            if top + row > left + column:  # Both orders of a pair then do the same arithmetic.
                xy, yx, xz, zx, yz, zy = yx, xy, zx, xz, zy, yz
            a, b, c = xx * xx + xy * xy + xz * xz, yx * yx + yy * yy + yz * yz, zx * zx + zy * zy + zz * zz
            d, e, f = xx * yx + xy * yy + xz * yz, xx * zx + xy * zy + xz * zz, yx * zx + yy * zy + yz * zz
            norm, gram_norm = a + b + c, a * a + b * b + c * c + 2 * (d * d + e * e + f * f)
            determinant = xx * (yy * zz - yz * zy) - xy * (yx * zz - yz * zx) + xz * (yx * zy - yy * zx)
            quartics[0, column], quartics[1, column] = 2 * gram_norm - norm * norm, -8 * determinant
            quartics[2, column] = -2 * norm
        for column in range(columns):
            bound = (squares[top + row] + squares[np.uint64(left + column)]) / 2
            out[row, column] = min(bound, math.sqrt(-1.5 * quartics[2, column]))
        for _ in range(_MOST_STEPS):
            moving = 0
            for column in range(columns):
                root, c1, c2 = out[row, column], quartics[1, column], quartics[2, column]
                square = root * root
                value = ((square + c2) * root + c1) * root + quartics[0, column]
                better, moves = (
                    root - value / ((4 * square + 2 * c2) * root + c1),
                    value > _ROUNDING * square * square,
                )
                out[row, column] = better if moves else root
                moving += moves
            if not moving:
                break
        for column in range(columns):
            bound = (squares[top + row] + squares[np.uint64(left + column)]) / 2
            mean_square = 2 * (bound - (bound if top + row == left + column else out[row, column])) / atoms
            out[row, column] = math.sqrt(0.0 if mean_square < 0 else mean_square)


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _popcount(_context: Any, word: Any) -> Any:
    return numba.int64(word), lambda _context, builder, _signature, args: builder.ctpop(args[0])


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def gromos_clusters(
    near: NDArray[np.uint64], clusters: NDArray[np.int64], is_center: NDArray[np.bool_]
) -> None:
    """Fill in the clusters from a row of bits for each frame. A frame that is not near itself keeps its entry.

    A frame's count of free neighbours only falls, so its last count is a bound. Only the frame with the highest
    bound is counted again, and it is the next centre if it is still ahead.
    """
    free = np.full(near.shape[1], ~np.uint64(0))
    waiting = [(-len(near), frame) for frame in range(len(near))]
    formed = 0
    while waiting:
        frame = heapq.heappop(waiting)[1]
        if not free[frame >> 6] >> np.uint64(frame & 63) & np.uint64(1):
            continue
        count = 0
        for word in range(len(free)):
            count += _popcount(near[frame, word] & free[word])
        if count and waiting and (-count, frame) > waiting[0]:
            heapq.heappush(waiting, (-count, frame))
        elif count:
            for word in range(len(free)):
                taken = near[frame, word] & free[word]
                free[word] ^= taken
                while taken:
                    rest = taken & (taken - np.uint64(1))
                    clusters[64 * word + _popcount((taken ^ rest) - np.uint64(1))] = formed
                    taken = rest
            is_center[frame] = True
            formed += 1
