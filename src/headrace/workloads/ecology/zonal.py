"""Statistics of a variable within each zone of another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.dates import dates_along
from headrace.kernels import CudaSource, c_type
from headrace.outputs import ByKey, Extremes, Moments, Partial, Sum
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, BlockTable, Columns, Finished, Input, Plan, Workload
from headrace.workloads.ecology.places.areas import warn_if_not_weighted_by_area
from headrace.workloads.ecology.places.zonal_counts import count_zones, distinct_zones
from headrace.workloads.ecology.rasters import MOST_GRID_ROWS, Scaling, check_grid, float_type, pick, unscaled

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
THREADS, RUN = 256, 16
STAGED_ZONES = 512
EMPTY_TALLY = (0.0, 0.0, 0.0, np.inf, np.inf)
"""Count, sum, squared deviations, minimum and negated maximum, as `Tally` in zonal.cu lays them out."""
COLUMNS = ("zone", "count", "sum", "mean", "std", "min", "max")
MOST_LAYERS = 10_000_000
"""Dates, or whatever else the zones lack. A batch holds all of them."""
_ID_BYTES, _LAYER_BYTES = 8, 48  # A partial has six numbers for each zone and layer.
_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class Layers:
    scaling: Scaling
    labels: Mapping[str, NDArray[Any]]
    """For each dimension that the zones lack, what its positions are called."""


class Zonal(Workload):
    """Count, sum, mean, standard deviation and extremes of a variable within each zone.

    Result:
        A table with a row for each zone, and for each date or band that the variable has.

    Raises:
        InputError: The zones are not numbers, or are not on the variable's grid.

    Example:
        >>> result = headrace.run(Zonal(variable="nir", zones="parcels"), "scenes.zarr", "out")
        >>> result.table().column_names
        ['time', 'zone', 'count', 'sum', 'mean', 'std', 'min', 'max']
    """

    variable: str | None = None
    """The array to summarise. It may be left out where there is only one beside the zones."""
    zones: str
    """The variable that holds each pixel's zone. A dimension that it lacks, such as time, gets a column."""

    def plan(self, source: Source) -> Plan:
        zones = source.variable(self.zones)
        variable = pick(source, self.variable, lambda _: True, besides=zones.name)
        check_grid(source, variable, zones, broadcast=True)
        if zones.dtype.kind not in "biuf":
            raise InputError(f"The zones {zones.name!r} hold {zones.dtype}. Choose a variable of numbers.")
        split = tuple(dim for dim in variable.dims if dim in zones.dims)
        layers = prod(size for dim, size in variable.sizes.items() if dim not in split)
        if layers > MOST_LAYERS:
            raise InputError(
                f"{variable.name!r} has {layers:,} values for each pixel of {zones.name!r}, and the limit is "
                f"{MOST_LAYERS:,}. Check the shapes {variable.sizes} and {zones.sizes}, or summarise fewer dates."
            )
        warn_if_not_weighted_by_area(source, variable)
        labels = {dim: _labels(source, variable, dim) for dim in variable.dims if dim not in split}
        # Ids travel as stored, where no float can round them, and `finish` decodes the few distinct ones.
        ids = unscaled(zones, order=split) if zones.dtype == np.float16 else Input(zones, order=split)
        return Plan(
            inputs={"values": unscaled(variable, order=(*labels, *split)), "zones": ids},
            split=split,
            outputs={"zones": ByKey(Moments(), Sum(), Extremes())},
            constants={"empty": np.array(EMPTY_TALLY)},
            context=Layers(Scaling.of(variable), labels),
            attrs={
                "std": "divisor n",
                "missing": "NaN is skipped; a zone with no valid value has count 0 and NaN",
                "units": variable.attrs.get("units"),
            },
            compute_scratch=8 * 6 / float_type(variable).itemsize / max(layers, 1) + 1,
            kernel_scratch=3.0,
            core_bytes_per_second=1.5e8,
            partial_bytes=count_zones(source, zones, _ID_BYTES + layers * _LAYER_BYTES).partial_bytes,
            finish_in_slices=True,
        )

    def compute(self, batch: Batch) -> dict[str, Any]:
        values, zones, ids = _flat(batch)
        places = np.asarray(np.searchsorted(ids, zones))  # NaN lands past the end
        tallies = np.empty((len(EMPTY_TALLY), len(ids), len(values)))
        in_a_zone = places < len(ids)
        with np.errstate(all="ignore"):
            for number, layer in enumerate(values):
                valid = ~np.isnan(layer) & in_a_zone
                tallies[:, :, number] = _tally(layer[valid].astype(np.float64), places[valid], len(ids))
            return _partial(np, ids, tallies)

    def kernel(self, batch: Batch) -> dict[str, Any]:
        values, zones, ids = _flat(batch)
        tallies = batch.xp.empty((len(values), len(ids), len(EMPTY_TALLY)))
        tallies[...] = batch.constants["empty"]
        staged = len(ids) <= STAGED_ZONES
        for second_sweep in (0, 1) if tallies.size else ():
            CUDA.launch(
                "zonal",
                (-(-zones.size // (THREADS * RUN)), min(len(values), MOST_GRID_ROWS)),
                THREADS,
                (values, zones, ids, len(ids), *values.shape, second_sweep, tallies),
                tallies[0].nbytes if staged else 0,
                VALUE=c_type(values.dtype),
                ZONE=c_type(zones.dtype),
                STAGED=int(staged),
                RUN=RUN,
            )
        tallies = batch.xp.ascontiguousarray(tallies.transpose(2, 1, 0))
        return _partial(batch.xp, ids, tallies)

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        zones = source.variable(self.zones)
        stored = merged["zones"][0][:]
        ids, places = _decoded_ids(stored, zones)
        table = _Table(merged["zones"][1:], ids, places, plan.context)
        warnings = []
        if 0 in zones.packing.missing and 0 in stored:
            warnings.append(
                f"{zones.name!r} declares 0 as its missing value, so pixels with 0 belong to no zone."
            )
        return Finished(BlockTable(table.layer_count * len(ids), table.blocks), {"zones": len(ids)}, warnings)


@dataclass(frozen=True)
class _Table:
    """The result: a row for each zone of the first layer, then of the second, and so on."""

    arrays: Partial
    """Each is (stored zones, layers), and may lie on disk."""
    ids: NDArray[Any]
    places: NDArray[Any]
    """Where each of `ids` lies in the arrays."""
    layers: Layers

    @property
    def layer_count(self) -> int:
        return prod(map(len, self.layers.labels.values()))

    def blocks(self) -> Iterator[Columns]:
        zone_count = max(len(self.ids), 1)
        step = max(_BLOCK_ROWS // zone_count, 1)
        for layer in range(0, self.layer_count, step):
            layers = slice(layer, min(layer + step, self.layer_count))
            for zone in range(0, zone_count, _BLOCK_ROWS):
                zones = slice(zone, zone + _BLOCK_ROWS)
                yield self._keys(layers, zones) | self._statistics(layers, zones)

    def _keys(self, layers: slice, zones: slice) -> dict[str, NDArray[Any]]:
        labels, ids = self.layers.labels, self.ids[zones]
        numbers = np.arange(layers.start, layers.stop)
        positions = np.unravel_index(numbers, [len(each) for each in labels.values()]) if labels else ()
        columns = {}
        for dim, along in zip(labels, positions, strict=True):
            columns[f"{dim}_label" if dim in COLUMNS else dim] = labels[dim][along].repeat(len(ids))
        return columns | {"zone": np.tile(ids, len(numbers))}

    def _statistics(self, layers: slice, zones: slice) -> dict[str, NDArray[Any]]:
        places, scaling = self.places[zones], self.layers.scaling
        first, end = (int(places.min()), int(places.max()) + 1) if len(places) else (0, 0)
        count, mean, m2, total, low, high = (
            array[first:end, layers][places - first].T.reshape(-1) for array in self.arrays
        )
        with np.errstate(all="ignore"):
            # Markers of format 1 may hold NaN as the mean of a zone with an infinity. Their sum is right.
            mean = scaling.apply(np.where(np.isfinite(total), mean, total))
            total = total * scaling.scale + count * scaling.offset
            std = np.sqrt(m2 / count) * abs(scaling.scale)
        low, high = scaling.extremes(low, high)
        found = {"sum": total, "mean": mean, "std": std, "min": low, "max": high}
        return {"count": count} | {
            name: np.where(count > 0, values, np.nan) for name, values in found.items()
        }


def _labels(source: Source, variable: Variable, dim: str) -> NDArray[Any]:
    dates = dates_along(source, variable, dim)
    if dates is not None:
        return dates.labels()
    coordinate = source.coordinates(variable).get(dim)
    return np.arange(variable.sizes[dim]) if coordinate is None else coordinate.values


def _flat(batch: Batch) -> tuple[Array, Array, Array]:
    """Values as (layers, pixels), the zone of each pixel, and the distinct zones in order.

    On a GPU this waits for the stream, because the number of zones decides the shape of the result.
    """
    zones = batch["zones"].reshape(-1)
    return batch["values"].reshape(-1, zones.size), zones, distinct_zones(batch.xp, zones)


def _tally(values: NDArray[Any], places: NDArray[Any], zone_count: int) -> list[NDArray[Any]]:
    """The numbers of `EMPTY_TALLY` for each zone of one layer."""
    count, total = np.bincount(places, None, zone_count), np.bincount(places, values, zone_count)
    squares = np.bincount(places, (values - (total / count)[places]) ** 2, zone_count)
    low, negated_high = np.full((2, zone_count), np.inf)
    np.minimum.at(low, places, values)
    np.minimum.at(negated_high, places, -values)
    return [count, total, squares, low, negated_high]


def _partial(xp: Any, ids: Array, tallies: Array) -> dict[str, Any]:
    """The reduction's arrays, each (zones, layers). They reuse the memory of `tallies`, which can be large."""
    count, total, squares, low, high = tallies
    xp.negative(high, out=high)
    for extreme in (low, high):
        xp.copyto(extreme, np.nan, where=count == 0)
    whole_count = count.astype(np.int64)
    mean = xp.divide(total, count, out=count)
    return {"zones": (ids, whole_count, mean, squares, total, low, high)}


def _decoded_ids(stored: NDArray[Any], zones: Variable) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids that are not missing, in order and as integers where they are whole, and the row of each."""
    packing, stored = zones.packing, stored.astype(zones.dtype)
    physical = packing.decode(stored, np.float64)
    ids = (
        physical if packing.rescales else stored.view(stored.dtype if packing.view is None else packing.view)
    )
    rows = np.flatnonzero(~np.isnan(physical))
    rows = rows[np.argsort(ids[rows])]
    ids = ids[rows]
    whole = ids.dtype.kind == "f" and bool(((ids == np.rint(ids)) & (np.abs(physical[rows]) < 2**63)).all())
    return ids.astype(np.int64) if whole or ids.dtype.kind == "b" else ids, rows
