"""Statistics of a variable within zones, which are a second variable's values or polygons."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import field_validator

from headrace.errors import InputError
from headrace.formats.places.labels import labels_along
from headrace.formats.places.map_grid import MapGrid, find_grid, is_map
from headrace.formats.places.polygons import explain_no_overlap, read_zones, rings_on
from headrace.formats.places.vectors import VECTOR_SUFFIXES
from headrace.kernels import CudaSource, c_type
from headrace.outputs import ByKey, Extremes, Moments, Partial, Sum
from headrace.source import Source, Variable
from headrace.workload import Array, Batch, BlockTable, Finished, Input, Plan
from headrace.workloads.ecology.masks import Mask, MaskedWorkload
from headrace.workloads.ecology.places.areas import CellAreas, cell_areas, warn_if_not_weighted_by_area
from headrace.workloads.ecology.places.coverage import tally_spans
from headrace.workloads.ecology.places.outlines import Outlines, make_outlines
from headrace.workloads.ecology.places.parameters import CrsName, Name
from headrace.workloads.ecology.places.zonal_counts import ZoneCount, count_zones, distinct_zones
from headrace.workloads.ecology.places.zone_table import ZoneTable, decoded_ids
from headrace.workloads.ecology.rasters import (
    MOST_GRID_ROWS,
    Scaling,
    VariableName,
    check_grid,
    find_variable,
    float_type,
    pick,
    unscaled,
)

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
SPANS_CUDA = CudaSource(Path(__file__).parent / "places" / "span_tallies.cu")
THREADS, RUN, SPAN_RUN = 256, 16, 8
STAGED_ZONES = 512
EMPTY_TALLY = (0.0, 0.0, 0.0, np.inf, np.inf)
"""Count, sum, squared deviations, minimum and negated maximum, as `Tally` in tally.cuh lays them out."""
MOST_LAYERS = 10_000_000
"""Dates, or whatever else the zones lack. A batch holds all of them."""
_ID_BYTES, _LAYER_BYTES = 8, 48  # A partial has six numbers for each zone and layer, and one more by area.
_SPAN_GROUP_BYTES = 16 << 20
_FOR_POLYGONS = ("zone_id", "layer", "crs", "repair")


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


class Zonal(MaskedWorkload):
    """Count, sum, mean, standard deviation and extremes of a variable within each zone.

    Result:
        A table with a row for each zone, and for each date or band that the variable has. A polygon weights each
        pixel by the exact share of it that it covers.

    Raises:
        InputError: The zones are not numbers on the variable's grid, or their polygons are invalid, lack a CRS or
            have swapped coordinates.

    Example:
        >>> result = headrace.run(Zonal(variable="nir", zones="parcels"), "scenes.zarr", "out")
        >>> result.table().column_names
        ['time', 'zone', 'count', 'sum', 'mean', 'std', 'min', 'max']
    """

    variable: str | None = None
    """The array to summarise. It may be left out where there is only one beside the zones."""
    zones: VariableName | Path
    """A file of polygons (GeoPackage, Shapefile, GeoJSON), or the variable that holds each pixel's zone. A dimension
    that the zones lack, such as time, gets a column."""
    zone_id: Name | None = None
    """The polygons' column that names each zone. By default a zone is a feature's number, from 0."""
    weights: Literal["none", "area"] = "none"
    """With `area`, each cell counts by its area on the sphere in the mean and the standard deviation."""
    layer: Name | None = None
    """The polygons' layer, in a file that has several."""
    crs: CrsName | None = None
    """The polygons' CRS, such as EPSG:4326, where their file has none or a wrong one."""
    repair: bool = False
    """Repair invalid polygons, such as those that cross themselves, even where that changes their area by 0.1%."""

    @field_validator("zones", mode="wrap")
    @classmethod
    def _polygons_are_a_path(cls, zones: Any, validate: Any) -> Any:
        """The job then notices when the file changes. Anything else stays the name of a variable."""
        name = fspath(zones) if isinstance(zones, PathLike) else zones
        if isinstance(name, str) and name.lower().endswith((*VECTOR_SUFFIXES, ".zip")):
            return validate(name) if name.lower().endswith(".zarr.zip") else Path(name).expanduser()
        return validate(name)

    def plan(self, source: Source) -> Plan:
        if isinstance(self.zones, Path):
            return self._plan_polygons(source, self.zones)
        for name in _FOR_POLYGONS:
            if getattr(self, name):
                raise InputError(
                    f"{name} is for a file of polygons, but {self.zones!r} is a variable. Leave it out."
                )
        zones = find_variable(source, self.zones)
        variable = pick(source, self.variable, lambda each: each.name != self.mask, besides=self.zones)
        check_grid(source, variable, zones, broadcast=True)
        if zones.dtype.kind not in "biuf":
            raise InputError(f"The zones {zones.name!r} hold {zones.dtype}. Choose a variable of numbers.")
        split = tuple(dim for dim in variable.dims if dim in zones.dims)
        grid = find_grid(source, variable) if self.weights == "area" else None
        if grid and not set(grid.dims) <= set(split):
            raise InputError(f"weights=area needs zones that have both of {grid.dims}, not {zones.dims}.")
        plan = self._plan(source, variable, split, grid, {})
        # Ids travel as stored, where no float can round them, and `finish` decodes the few distinct ones.
        ids = unscaled(zones, order=split) if zones.dtype == np.float16 else Input(zones, order=split)
        return replace(
            plan,
            inputs={**plan.inputs, "zones": ids},
            partial_bytes=count_zones(source, zones, _zone_bytes(plan.context)).partial_bytes,
        )

    def _plan_polygons(self, source: Source, path: Path) -> Plan:
        variable = pick(source, self.variable, lambda each: is_map(source, each), besides=self.mask)
        grid = find_grid(source, variable)
        zones = read_zones(path, **self.model_dump(include=set(_FOR_POLYGONS)), warn=source.warn)
        outlines = make_outlines(rings_on(zones, grid, source.warn), len(zones.ids), grid)
        on_map = int(np.count_nonzero(np.diff(outlines.starts)))
        if not on_map:
            source.warn(explain_no_overlap(zones, grid))
        plan = self._plan(
            source, variable, grid.dims, grid, dict(zip(grid.dims, outlines.extent, strict=True))
        )
        height, width = (min(variable.chunks[variable.dims.index(d)], variable.sizes[d]) for d in grid.dims)
        most_in_a_chunk, zone_bytes = outlines.most_zones_in((height, width)), _zone_bytes(plan.context)
        return replace(
            plan,
            context=replace(plan.context, outlines=outlines, ids=zones.ids),
            attrs={**plan.attrs, "count": "the sum of the shares of valid pixels that the polygon covers"},
            core_bytes_per_second=5e8,
            fixed_scratch_bytes=_SPAN_GROUP_BYTES,
            partial_bytes=ZoneCount(
                on_map, most_in_a_chunk, height * width, zone_bytes, may_overlap=True
            ).partial_bytes,
        )

    def _plan(
        self,
        source: Source,
        variable: Variable,
        split: tuple[str, ...],
        grid: MapGrid | None,
        select: dict[str, range],
    ) -> Plan:
        """All of a plan that does not depend on the kind of zones."""
        layers = prod(size for dim, size in variable.sizes.items() if dim not in split)
        if layers > MOST_LAYERS:
            raise InputError(
                f"{variable.name!r} has {layers:,} values for each pixel of {str(self.zones)!r}, and the limit is "
                f"{MOST_LAYERS:,}. Check the shape {variable.sizes}, or summarise fewer dates."
            )
        areas = cell_areas(grid) if grid and self.weights == "area" else None
        if areas is None:
            rows = select[grid.y.dim] if grid else None
            warn_if_not_weighted_by_area(source, variable, " Give -p weights=area to weight them.", rows)
        labels = {dim: labels_along(source, variable, dim) for dim in variable.dims if dim not in split}
        values = unscaled(variable, order=(*labels, *split), select=select)
        masking = self._masking(source, values)
        float64_plane = 8 / float_type(variable).itemsize / max(layers, 1)
        shared_scratch = masking.scratch + (4 * float64_plane if areas else 0)
        return Plan(
            inputs={"values": values, **masking.inputs},
            split=split,
            outputs={"zones": ByKey(Moments(), Sum(), Extremes(), *([Sum()] if areas else []))},
            constants={"empty": np.array(EMPTY_TALLY), **masking.constants},
            context=Zoning(Scaling.of(variable), labels, masking.mask, grid.dims if grid else (), areas),
            attrs={
                "std": "divisor n",
                "missing": "NaN is skipped; a zone with no valid value has count 0 and NaN",
                "units": variable.attrs.get("units"),
            },
            compute_scratch=6 * float64_plane + 1 + shared_scratch,
            kernel_scratch=3.0 + shared_scratch,
            core_bytes_per_second=1.5e8,
            finish_in_slices=True,
        )

    def compute(self, batch: Batch) -> dict[str, Any]:
        return _partial(batch)

    def kernel(self, batch: Batch) -> dict[str, Any]:
        return _partial(batch)

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        zoning: Zoning = plan.context
        stored, warnings = merged["zones"][0][:], self._empty_mask(source, plan)
        if zoning.ids is not None:
            ids, places = zoning.ids, np.full(len(zoning.ids), -1)
            places[stored] = np.arange(len(stored))
        else:
            zones = find_variable(source, str(self.zones))
            ids, places = decoded_ids(stored, zones)
            if 0 in zones.packing.missing and 0 in stored:
                warnings.append(
                    f"{zones.name!r} declares 0 as its missing value, so pixels with 0 belong to no zone."
                )
        table = ZoneTable(merged["zones"][1:], ids, places, zoning.scaling, zoning.labels)
        return Finished(BlockTable(table.layer_count * len(ids), table.blocks), {"zones": len(ids)}, warnings)


def _zone_bytes(zoning: Zoning) -> int:
    """What one zone takes in a partial. By area, a batch has a second table of tallies too."""
    return _ID_BYTES + prod(map(len, zoning.labels.values())) * _LAYER_BYTES * (2 if zoning.areas else 1)


def _partial(batch: Batch) -> dict[str, Any]:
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
