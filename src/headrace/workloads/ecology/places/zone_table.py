"""The table of `zonal`, made from its merged reduction a block of rows at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.outputs import Partial
from headrace.source import Variable
from headrace.workload import Columns
from headrace.workloads.ecology.rasters import Scaling

COLUMNS = ("zone", "count", "sum", "mean", "std", "min", "max")
_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class ZoneTable:
    """The result: a row for each zone of the first layer, then of the second, and so on."""

    arrays: Partial
    """Those of `zonal`'s reduction after its keys. Each is (stored zones, layers), and may lie on disk."""
    ids: NDArray[Any]
    places: NDArray[Any]
    """Where each of `ids` lies in the arrays; -1 for a zone that met no pixel."""
    scaling: Scaling
    labels: Mapping[str, NDArray[Any]]
    """For each dimension that the zones lack, what its positions are called."""

    @property
    def layer_count(self) -> int:
        return prod(map(len, self.labels.values()))

    def blocks(self) -> Iterator[Columns]:
        zone_count = max(len(self.ids), 1)
        step = max(_BLOCK_ROWS // zone_count, 1)
        for layer in range(0, self.layer_count, step):
            layers = slice(layer, min(layer + step, self.layer_count))
            for zone in range(0, zone_count, _BLOCK_ROWS):
                zones = slice(zone, zone + _BLOCK_ROWS)
                yield self._keys(layers, zones) | self._statistics(layers, zones)

    def _keys(self, layers: slice, zones: slice) -> dict[str, NDArray[Any]]:
        labels, ids = self.labels, self.ids[zones]
        numbers = np.arange(layers.start, layers.stop)
        positions = np.unravel_index(numbers, [len(each) for each in labels.values()]) if labels else ()
        columns = {}
        for dim, along in zip(labels, positions, strict=True):
            columns[f"{dim}_label" if dim in COLUMNS else dim] = labels[dim][along].repeat(len(ids))
        return columns | {"zone": np.tile(ids, len(numbers))}

    def _statistics(self, layers: slice, zones: slice) -> dict[str, NDArray[Any]]:
        places, scaling = self.places[zones], self.scaling
        is_met = places >= 0
        met = places[is_met]
        first, end = (int(met.min()), int(met.max()) + 1) if len(met) else (0, 0)
        is_whole_run = np.array_equal(places, np.arange(first, end))

        def column(array: NDArray[Any]) -> NDArray[Any]:
            if is_whole_run:
                return array[first:end, layers].T.reshape(-1)
            values = np.zeros((layers.stop - layers.start, len(places)), array.dtype)
            values[:, is_met] = array[first:end, layers][met - first].T
            return values.reshape(-1)

        weight, mean, m2, total, low, high, *beside_areas = map(column, self.arrays)
        (count,) = beside_areas or (weight,)
        with np.errstate(all="ignore"):
            # Markers of format 1 may hold NaN as the mean of a zone with an infinity. Their sum is right.
            mean = scaling.apply(np.where(np.isfinite(total), mean, total))
            total = total * scaling.scale + count * scaling.offset
            std = np.sqrt(m2 / weight) * abs(scaling.scale)
        low, high = scaling.extremes(low, high)
        found = {"sum": total, "mean": mean, "std": std, "min": low, "max": high}
        return {"count": count} | {
            name: np.where(count > 0, values, np.nan) for name, values in found.items()
        }


def decoded_ids(stored: NDArray[Any], zones: Variable) -> tuple[NDArray[Any], NDArray[Any]]:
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
