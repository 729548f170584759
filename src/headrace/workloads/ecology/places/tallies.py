"""What `zonal` computes from a batch: a tally for each zone and layer, on the host or on a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels import CudaSource, c_type
from headrace.workload import Array, Batch
from headrace.workloads.ecology.masks import Mask
from headrace.workloads.ecology.places.areas import CellAreas
from headrace.workloads.ecology.places.coverage import tally_spans
from headrace.workloads.ecology.places.outlines import Outlines
from headrace.workloads.ecology.places.zonal_counts import distinct_zones
from headrace.workloads.ecology.rasters import (
    MOST_GRID_ROWS,
    Scaling,
)

CUDA = CudaSource(Path(__file__).parents[1] / "zonal.cu")
SPANS_CUDA = CudaSource(Path(__file__).with_name("span_tallies.cu"))
THREADS, RUN, SPAN_RUN = 256, 16, 8
STAGED_ZONES = 512
EMPTY_TALLY = (0.0, 0.0, 0.0, np.inf, np.inf)
"""Count, sum, squared deviations, minimum and negated maximum, as `Tally` in tally.cuh lays them out."""


@dataclass(frozen=True, eq=False)
class Zoning:
    """What `compute` and `finish` need beside the arrays."""

    scaling: Scaling
    labels: Mapping[str, NDArray[Any]]
    """For each dimension that the zones lack, what its positions are called."""
    mask: Mask | None
    map_dims: tuple[str, ...] = ()
    """y and x, where polygons or areas need them."""
    areas: CellAreas | None = None
    outlines: Outlines | None = None
    ids: NDArray[Any] | None = None
    """Of the polygons."""


def tally_batch(batch: Batch) -> dict[str, Any]:
    """The reduction's arrays, each (zones, layers). They reuse the memory of the tallies, which can be large."""
    xp, values = batch.xp, batch["values"]
    zoning: Zoning = batch.context
    if zoning.mask is not None:
        values = zoning.mask.applied(batch, values)
    values = values.reshape(-1, prod(side.stop - side.start for side in batch.region.values()))
    weightings = [None] if zoning.areas is None else [None, xp.asarray(_areas(batch, zoning, zoning.areas))]
    with np.errstate(all="ignore"):
        if zoning.outlines is not None:
            ids, tallies = _tally_polygons(batch, zoning.outlines, values, weightings)
        else:
            # On a GPU this waits for the stream, because the number of zones decides the shape of the result.
            zones = batch["zones"].reshape(-1)
            ids, tally = distinct_zones(xp, zones), _tally_on_host if xp is np else _tally_on_gpu
            tallies = [tally(batch, values, areas, zones, ids) for areas in weightings]
        count, total, _, low, high = tallies[0]
        xp.negative(high, out=high)
        for extreme in (low, high):
            xp.copyto(extreme, np.nan, where=count == 0)
        kept_count = count.astype(np.int64 if zoning.outlines is None else np.float64)
        if zoning.areas is None:
            return {
                "zones": (
                    ids,
                    kept_count,
                    xp.divide(total, count, out=count),
                    tallies[0][2],
                    total,
                    low,
                    high,
                )
            }
        area, mean, squares, _, _ = tallies[1]
        return {"zones": (ids, area, xp.divide(mean, area, out=mean), squares, total, low, high, kept_count)}


def _areas(batch: Batch, zoning: Zoning, areas: CellAreas) -> NDArray[np.float64]:
    """The area of each of the batch's pixels, flat."""
    y, x = zoning.map_dims
    rows, columns = batch.region[y], batch.region[x]
    top, left = (side.start for side in zoning.outlines.extent) if zoning.outlines else (0, 0)
    plane = areas.of(
        slice(rows.start + top, rows.stop + top), slice(columns.start + left, columns.stop + left)
    )
    dims, shape = list(batch.region), [side.stop - side.start for side in batch.region.values()]
    plane = plane if dims.index(y) < dims.index(x) else plane.T
    others = tuple(axis for axis, dim in enumerate(dims) if dim not in (y, x))
    return np.broadcast_to(np.expand_dims(plane, others), shape).flatten()


def _empty_tallies(batch: Batch, layer_count: int, zone_count: int) -> Array:
    tallies = batch.xp.empty((layer_count, zone_count, len(EMPTY_TALLY)))
    tallies[...] = batch.constants["empty"]
    return tallies


def _tally_polygons(
    batch: Batch, outlines: Outlines, values: Array, weightings: list[Any]
) -> tuple[Array, list[Array]]:
    """The zones that reach into the batch, and for each weighting their tallies, as (5, zones, layers)."""
    xp, (rows, columns) = batch.xp, (batch.region[dim] for dim in batch.context.map_dims)
    zones = outlines.zones_in(rows, columns)
    tallies = [_empty_tallies(batch, len(values), len(zones)) for _ in weightings]
    for group in outlines.spans(zones, rows, columns):
        spans, shares = map(xp.asarray, group)
        for areas, table in zip(weightings, tallies, strict=True):
            if xp is np:
                tally_spans(values, np.empty(0) if areas is None else areas, spans, shares, table)
                continue
            for second_sweep in (0, 1):
                weights = shares if areas is None else areas
                SPANS_CUDA.launch(
                    "span_tallies",
                    (-(-len(spans) // (THREADS * SPAN_RUN)), min(len(values), MOST_GRID_ROWS)),
                    THREADS,
                    (
                        values,
                        weights,
                        spans,
                        shares,
                        len(spans),
                        len(zones),
                        *values.shape,
                        second_sweep,
                        table,
                    ),
                    VALUE=c_type(values.dtype),
                    BY_AREA=int(areas is not None),
                    RUN=SPAN_RUN,
                )
    return zones, [xp.ascontiguousarray(table.transpose(2, 1, 0)) for table in tallies]


def _tally_on_host(batch: Batch, values: Array, areas: Array | None, zones: Array, ids: Array) -> Array:
    """The numbers of `EMPTY_TALLY`, as (5, zones, layers)."""
    all_places = np.asarray(np.searchsorted(ids, zones))  # NaN lands past the end
    in_a_zone = all_places < len(ids)
    tallies = np.empty((len(EMPTY_TALLY), len(ids), len(values)))
    for number, layer in enumerate(values):
        valid = ~np.isnan(layer) & in_a_zone
        weights = None if areas is None else areas[valid]
        tallies[:, :, number] = _tally(layer[valid].astype(np.float64), weights, all_places[valid], len(ids))
    return tallies


def _tally(
    values: NDArray[Any], weights: NDArray[Any] | None, places: NDArray[Any], zone_count: int
) -> list[Any]:
    def summed(terms: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(places, terms if weights is None else terms * weights, zone_count)

    count, total = np.bincount(places, weights, zone_count), summed(values)
    squares = summed((values - (total / count)[places]) ** 2)
    low, negated_high = np.full((2, zone_count), np.inf)
    np.minimum.at(low, places, values)
    np.minimum.at(negated_high, places, -values)
    return [count, total, squares, low, negated_high]


def _tally_on_gpu(batch: Batch, values: Array, areas: Array | None, zones: Array, ids: Array) -> Array:
    tallies, staged = _empty_tallies(batch, len(values), len(ids)), len(ids) <= STAGED_ZONES
    for second_sweep in (0, 1) if tallies.size else ():
        CUDA.launch(
            "zonal",
            (-(-zones.size // (THREADS * RUN)), min(len(values), MOST_GRID_ROWS)),
            THREADS,
            (
                values,
                values if areas is None else areas,
                zones,
                ids,
                len(ids),
                *values.shape,
                second_sweep,
                tallies,
            ),
            tallies[0].nbytes if staged else 0,
            VALUE=c_type(values.dtype),
            ZONE=c_type(zones.dtype),
            STAGED=int(staged),
            BY_AREA=int(areas is not None),
            RUN=RUN,
        )
    return batch.xp.ascontiguousarray(tallies.transpose(2, 1, 0))
