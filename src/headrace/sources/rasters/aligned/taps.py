"""Which pixels of a scene make each pixel of the target, along one axis. The host and the GPU share the tables."""

import math

import numpy as np

from headrace.formats.places.axes import Floats
from headrace.sources.rasters.aligned.lattice import Line

NEAREST, FIRST, WEIGHTS = range(3)
"""The columns of a table: the pixel under the centre, the first that is weighted, and from there the weights."""

_ROUNDING_PIXELS = 1e-7
"""A centre that lies on an edge, but for rounding, belongs to the later pixel, as in GDAL."""


def taps(target: Line, scene: Line, method: str, shrinks: bool) -> Floats:
    """A row for each pixel of the target. Positions count on the scene's endless row.

    Where the image `shrinks`, bilinear weights reach as far as a pixel of the target is wide, as in GDAL.
    """
    centres = scene.positions(target.centres)[:, None]
    nearest, width = np.floor(centres + _ROUNDING_PIXELS), abs(target.step / scene.step)
    if method == "nearest":
        return np.hstack([nearest, nearest])
    if method == "bilinear":
        reach = max(width, 1) if shrinks else 1
        first = np.floor(centres - 0.5 - reach) + 1
        weights = 1 - np.abs(first + np.arange(math.ceil(2 * reach)) + 0.5 - centres) / reach
    else:
        edges = scene.positions(target.centres + np.array([[-0.5], [0.5]]) * target.step)
        low, high = np.sort(edges, axis=0)[..., None]
        first = np.floor(low)
        pixels = first + np.arange(int((np.ceil(high) - first).max()))
        weights = np.minimum(high, pixels + 1) - np.maximum(low, pixels)
    return np.hstack([nearest, first, np.where(weights > _ROUNDING_PIXELS, weights, 0)])


def reach(table: Floats) -> tuple[int, int]:
    """The start and the stop of the scene's pixels that the table uses."""
    ends = table[[0, -1]]
    weighted = (ends[:, FIRST, None] + np.arange(table.shape[1] - WEIGHTS))[ends[:, WEIGHTS:] > 0]
    used = [*ends[:, NEAREST].tolist(), *weighted.tolist()]
    return int(min(used)), int(max(used)) + 1
