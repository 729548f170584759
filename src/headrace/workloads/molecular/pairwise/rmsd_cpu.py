"""The comparison of rmsd.cu for one CPU core, and the clustering that follows it."""

import math

import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories.periodic import Floats
from headrace.jit import entry, inner
from headrace.workloads.molecular.cpu.bits import popcount

NO_CLUSTER = -1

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


@inner
def _replace_top(heap: NDArray[np.int64], size: int, value: int) -> None:
    """The first `size` entries are a heap with the largest on top."""
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and heap[child + 1] > heap[child]:
            child += 1
        if value >= heap[child]:
            break
        heap[place], place = heap[child], child
    heap[place] = value


@entry
def _form_clusters(
    near: NDArray[np.uint64],
    free: NDArray[np.uint64],
    heap: NDArray[np.int64],
    clusters: NDArray[np.int64],
    is_center: NDArray[np.bool_],
) -> None:
    """An entry of the heap is a frame's last count times the number of frames, plus the frames after it."""
    frames, size, formed = len(near), len(near), 0
    while size:
        last_count, later = divmod(heap[0], frames)
        frame, count = frames - 1 - later, 0
        for word in range(len(free) if clusters[frame] == NO_CLUSTER else 0):
            count += popcount(near[frame, word] & free[word])
        if 0 < count < last_count:
            _replace_top(heap, size, count * frames + later)
            continue
        size -= 1
        _replace_top(heap, size, heap[size])
        if not count:
            continue
        for word in range(len(free)):
            taken = near[frame, word] & free[word]
            free[word] ^= taken
            while taken:
                rest = taken & (taken - np.uint64(1))
                clusters[64 * word + popcount((taken ^ rest) - np.uint64(1))] = formed
                taken = rest
        is_center[frame] = True
        formed += 1


def gromos_clusters(near: NDArray[np.uint64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each frame's cluster and whether it is a centre, from its row of bits. One that is near none has no cluster.

    A frame's count of free neighbours only falls, so its last count is a bound. Only the frame with the highest
    bound is counted again, and it is the next centre if its count still stands.
    """
    frames = len(near)
    clusters, is_center = np.full(frames, NO_CLUSTER), np.zeros(frames, bool)
    heap = frames * frames + np.arange(frames - 1, -1, -1)
    _form_clusters(near, np.full(near.shape[1], ~np.uint64(0)), heap, clusters, is_center)
    return clusters, is_center
