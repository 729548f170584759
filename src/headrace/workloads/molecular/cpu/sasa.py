"""The test of sasa.cu for one CPU core."""

import math

import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories.periodic import Floats
from headrace.formats.trajectories.structures import Indices
from headrace.jit import entry, inner

Singles = NDArray[np.float32]

CAP_ROWS = 6
"""A cap's direction, then the cosines beyond which it buries a point, covers a patch, and reaches a patch."""
_NEVER, _MARGIN = 2.0, 1e-5


@inner
def _make_cap(
    caps: Singles, k: int, step: Floats, own_radius: float, radius: float, patch: tuple[float, float]
) -> bool:
    """Say whether the neighbour buries anything."""
    length = math.sqrt(step[0] * step[0] + step[1] * step[1] + step[2] * step[2])
    cosine, scale = -_NEVER if radius > own_radius else _NEVER, 0.0
    if length > 0:
        cosine = (own_radius * own_radius + length * length - radius * radius) / (2 * own_radius * length)
        scale = 1 / length
    if np.float32(cosine) >= 1:
        return False
    caps[0, k], caps[1, k], caps[2, k], caps[3, k] = scale * step[0], scale * step[1], scale * step[2], cosine
    c, (patch_cosine, patch_sine) = max(cosine, -1.0), patch
    s = math.sqrt(1 - c * c)
    caps[4, k] = c * patch_cosine + s * patch_sine + _MARGIN if c < patch_cosine else _NEVER
    caps[5, k] = c * patch_cosine - s * patch_sine - _MARGIN if c > -patch_cosine else -_NEVER
    return True


@inner
def _open_points(caps: Singles, count: int, points: Singles, axes: Singles, patch: int, real: int) -> int:
    """`real` has a bit for each of the patch's points that counts."""
    x, y, z, covering = axes[patch, 0], axes[patch, 1], axes[patch, 2], 0
    for k in range(count):
        covering += x * caps[0, k] + y * caps[1, k] + z * caps[2, k] > caps[4, k]
    left = 0 if covering else real
    for k in range(count):
        if not left:
            return 0
        u, v, w, cosine = caps[0, k], caps[1, k], caps[2, k], caps[3, k]
        if x * u + y * v + z * w > caps[5, k]:
            buried = 0
            for i in range(32):
                is_buried = (
                    points[patch, 0, i] * u + points[patch, 1, i] * v + points[patch, 2, i] * w > cosine
                )
                buried |= int(is_buried) << i
            left &= ~buried
    total = 0
    while left:
        left, total = left & (left - 1), total + 1
    return total


@entry
def count_exposed(
    starts: NDArray[np.int64],
    others: Indices,
    steps: Floats,
    own_radii: Floats,
    radii: Floats,
    points: Singles,
    axes: Singles,
    masks: NDArray[np.int64],
    patch: tuple[float, float],
    caps: Singles,
    exposed: Indices,
) -> None:
    """The neighbours of atom i are `others[starts[i]:starts[i + 1]]`. `points` is (patches, 3, 32)."""
    for atom in range(len(exposed)):
        count = 0
        for pair in range(starts[atom], starts[atom + 1]):
            count += _make_cap(caps, count, steps[pair], own_radii[atom], radii[others[pair]], patch)
        exposed[atom] = 0
        for number in range(len(axes)):
            exposed[atom] += _open_points(caps, count, points, axes, number, masks[number])
