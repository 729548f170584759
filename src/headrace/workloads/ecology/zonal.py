"""Statistics of a variable within zones, which are a second variable's values or polygons."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import field_validator

from headrace.errors import InputError
from headrace.formats.places.labels import labels_along
from headrace.formats.places.map_grid import MapGrid, find_grid, is_map
from headrace.formats.places.polygons import explain_no_overlap, explain_overhang, read_zones, rings_on
from headrace.formats.places.vectors import VECTOR_SUFFIXES
from headrace.outputs import ByKey, Extremes, Moments, Partial, Sum
from headrace.source import Source, Variable
from headrace.workload import Batch, BlockTable, Finished, Input, Plan
from headrace.workloads.ecology.masks import MaskedWorkload
from headrace.workloads.ecology.places.areas import cell_areas, warn_if_not_weighted_by_area
from headrace.workloads.ecology.places.outlines import make_outlines
from headrace.workloads.ecology.places.parameters import CrsName, Name
from headrace.workloads.ecology.places.tallies import EMPTY_TALLY, Zoning, tally_batch
from headrace.workloads.ecology.places.zonal_counts import ZoneCount, count_zones
from headrace.workloads.ecology.places.zone_table import ZoneTable, decoded_ids
from headrace.workloads.ecology.rasters import (
    Scaling,
    VariableName,
    blocks,
    check_grid,
    find_variable,
    float_type,
    pick,
    unscaled,
)

MOST_LAYERS = 10_000_000
"""Dates, or whatever else the zones lack. A batch holds all of them."""
_ID_BYTES, _LAYER_BYTES = 8, 48  # A partial has six numbers for each zone and layer, and one more by area.
_SPAN_GROUP_BYTES = 16 << 20
_FOR_POLYGONS = ("zone_id", "layer", "crs", "repair")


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
        # In a chain, a reader that takes only a part of the map would make the workload before it be staged.
        rings, is_in_chain = rings_on(zones, grid, source.warn), variable.derived_from is not None
        outlines = make_outlines(rings, len(zones.ids), grid, whole_map=is_in_chain)
        on_map = int(np.count_nonzero(np.diff(outlines.starts)))
        if not on_map:
            source.warn(explain_no_overlap(zones, grid))
        overhangs = outlines.reach_beyond(grid)
        if overhangs.any():
            source.warn(explain_overhang(zones, grid, overhangs))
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
        return tally_batch(batch)

    def kernel(self, batch: Batch) -> dict[str, Any]:
        return tally_batch(batch)

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        zoning: Zoning = plan.context
        stored, warnings = merged["zones"][0][:], self._empty_mask(source, plan)
        if zoning.ids is not None:
            ids, places = zoning.ids, np.full(len(zoning.ids), -1)
            places[stored] = np.arange(len(stored))
            weights = merged["zones"][1]
            has_values = any(weights[rows].any() for rows in blocks(len(stored), weights.shape[-1]))
            if len(stored) and not has_values and not warnings:
                warnings.append(
                    f"The polygons of {self.zones} lie only where the map has no value, as it may have none at "
                    "sea. Check their CRS, and that their x and y are not swapped."
                )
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
