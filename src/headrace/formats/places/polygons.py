"""A file of polygons as zones: checked, joined by their ids, and brought into a map's CRS."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, require
from headrace.formats.places.crs import WGS84, has_degrees, parse_crs, transform, transformer
from headrace.formats.places.map_grid import MapGrid
from headrace.formats.places.placing import TURN_DEGREES, both_extents, check_degrees, pixels_at
from headrace.formats.places.vectors import Warn, read_features

MOST_VERTICES = 100_000_000
SLIGHT_REPAIR = 0.001
"""Simplified borders often cross themselves by a hair. A repair that changes less of the area needs no consent."""
_WIDE_DEGREES, _DENSE_DEGREES = 20, 0.1
_SWAP_ADVICE = "Swap them back, for example with QGIS's 'Swap X and Y coordinates'."
_ABSENT, _POLYGON, _MULTIPOLYGON = -1, 3, 6


@dataclass(frozen=True, eq=False)
class Zones:
    path: Path
    ids: NDArray[Any]
    """Distinct and in order."""
    shapes: NDArray[Any]
    """A valid polygon or multipolygon for each id, or None."""
    crs: Any


@dataclass(frozen=True, eq=False)
class Rings:
    """Closed rings in a map's CRS, zone by zone."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    ring_of_vertex: NDArray[np.int64]
    zone_of_ring: NDArray[np.int64]
    is_hole: NDArray[np.bool_]


def read_zones(
    path: Path, *, zone_id: str | None, layer: str | None, crs: str | None, repair: bool, warn: Warn
) -> Zones:
    shapely = require("shapely", "geo")
    features = read_features(path, layer, "Polygon", warn, [] if zone_id is None else [zone_id])
    shapes = features.shapes
    vertex_count = shapely.get_num_coordinates(shapes).sum()
    if shapes is None or not vertex_count:
        raise InputError(f"{path} holds no polygons. Check the file, and the layer.")
    if vertex_count > MOST_VERTICES:
        raise InputError(f"{path} has over {MOST_VERTICES:,} vertices, the limit. Split it, or simplify it.")
    ids = (
        np.arange(len(shapes)) if zone_id is None else _checked_ids(path, zone_id, features.columns[zone_id])
    )
    own_crs = features.crs if crs is None else parse_crs(crs, "the parameter crs")
    if own_crs is not None and own_crs.is_geographic:
        x, y = shapely.get_coordinates(shapes).T
        check_degrees(path, x, y, _SWAP_ADVICE)
    shapes = _valid(path, _only_polygons(path, shapes, ids), ids, repair, warn)
    is_empty = shapely.get_num_coordinates(shapes) == 0
    if is_empty.any():
        warn(f"{_some(ids, is_empty, path)} no polygon, and so no pixels.")
    shapes[is_empty] = None
    return Zones(path, *_joined(path, ids, shapes, warn), own_crs)


def _some(ids: NDArray[Any], chosen: NDArray[np.bool_], path: Path) -> str:
    """The start of a sentence, such as `Zone 3 of a.shp and 2 more have`."""
    others = int(chosen.sum()) - 1
    return f"Zone {ids[chosen][:1].tolist()[0]!r} of {path} " + (
        f"and {others:,} more have" if others else "has"
    )


def _checked_ids(path: Path, column: str, ids: NDArray[Any]) -> NDArray[Any]:
    is_missing = ids == "" if ids.dtype.kind == "O" else ids != ids
    if is_missing.any():
        raise InputError(
            f"The column {column!r} of {path} is empty for {is_missing.sum():,} features, first for number "
            f"{is_missing.argmax()}. Fill it in, or choose another zone_id."
        )
    is_whole = ids.dtype.kind == "f" and ((ids == np.rint(ids)) & (np.abs(ids) < 2**63)).all()
    return ids.astype(np.int64) if is_whole or ids.dtype.kind == "i" else ids


def _only_polygons(path: Path, shapes: NDArray[Any], ids: NDArray[Any]) -> NDArray[Any]:
    """Clipping in a GIS leaves collections of polygons and stray lines, and the lines are dropped."""
    shapely, shapes = require("shapely", "geo"), shapes.copy()
    is_other = ~np.isin(shapely.get_type_id(shapes), (_ABSENT, _POLYGON, _MULTIPOLYGON))
    for number in np.flatnonzero(is_other & ~shapely.is_empty(shapes)):
        if shapely.get_dimensions(shapes[number]) < 2:
            raise InputError(
                f"Zone {ids[number : number + 1].tolist()[0]!r} of {path} is a {shapes[number].geom_type}, which "
                "has no area. Buffer it into a polygon, or use the workload sample for points."
            )
        parts = shapely.get_parts(shapely.get_parts(shapes[number]))
        shapes[number] = shapely.MultiPolygon([part for part in parts if part.geom_type == "Polygon"])
    return shapes


def _valid(path: Path, shapes: NDArray[Any], ids: NDArray[Any], repair: bool, warn: Warn) -> NDArray[Any]:
    shapely = require("shapely", "geo")
    is_invalid = ~shapely.is_valid(shapes) & ~shapely.is_missing(shapes)
    if not is_invalid.any():
        return shapes
    invalid, invalid_ids = shapes[is_invalid], ids[is_invalid]
    repaired = shapely.make_valid(invalid, method="structure", keep_collapsed=False)

    def fault(chosen: NDArray[np.bool_]) -> str:
        reason = shapely.is_valid_reason(invalid[chosen][0])
        return f"{_some(invalid_ids, chosen, path)} an invalid polygon: {reason}."

    areas = shapely.area(repaired)
    is_grave = ~(np.abs(areas - shapely.area(invalid)) < SLIGHT_REPAIR * areas)
    if is_grave.any() and not repair:
        raise InputError(
            f"{fault(is_grave)} Give -p repair=true, or mend the file, as with QGIS's 'Fix geometries'."
        )
    effect = "" if is_grave.any() else f", which changed its area by less than {SLIGHT_REPAIR:.1%}"
    warn(f"{fault(np.ones(len(invalid), bool))} Each was repaired{effect}.")
    shapes[is_invalid] = repaired
    return shapes


def _joined(
    path: Path, ids: NDArray[Any], shapes: NDArray[Any], warn: Warn
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct ids in order, and the union of each one's features."""
    order = np.argsort(ids, kind="stable")
    distinct, firsts, counts = np.unique(ids[order], return_index=True, return_counts=True)
    joined = shapes[order[firsts]]
    for zone in np.flatnonzero(counts > 1):
        members = shapes[order[firsts[zone] : firsts[zone] + counts[zone]]]
        joined[zone] = require("shapely", "geo").union_all(members)
    if (counts > 1).any():
        warn(
            f"{_some(distinct, counts > 1, path)} several features, which count as one zone. "
            "To keep them apart, choose a zone_id that differs, or leave it out."
        )
    return distinct, joined


def rings_on(zones: Zones, grid: MapGrid, warn: Warn) -> Rings:
    """Only the vertices are projected, as in GeoPandas and QGIS. Polygons far from the map may be left out."""
    shapely = require("shapely", "geo")
    _check_crs(zones, grid, warn)
    is_projected_anew = zones.crs is not None and not zones.crs.equals(grid.crs, ignore_axis_order=True)
    parts, zone_of_part = _taken_apart(zones.shapes, shapely.get_parts)
    if is_projected_anew and not has_degrees(grid.crs):
        parts, origins = _near(parts, zones.crs, grid)
        zone_of_part = zone_of_part[origins]
    rings, part_of_ring = _taken_apart(parts, shapely.get_rings)
    vertices, ring_of_vertex = shapely.get_coordinates(rings, return_index=True)
    x, y = transform(zones.crs, grid.crs, *vertices.T) if is_projected_anew else vertices.T
    zone_of_ring = zone_of_part[part_of_ring]
    is_lost = ~np.isfinite(x + y)
    if not is_lost.any() and is_projected_anew and grid.is_geographic:
        only_shifts = has_degrees(zones.crs) and has_degrees(grid.crs)
        x, is_lost = _unwrapped(x, vertices[:, 0] if only_shifts else None, ring_of_vertex)
    if is_lost.any():
        chosen = np.isin(np.arange(len(zones.ids)), zone_of_ring[ring_of_vertex[is_lost]])
        raise InputError(
            f"{_some(zones.ids, chosen, zones.path)} no outline in the CRS of {grid.name!r}, as happens around a "
            "pole or beyond a projection's reach. Check the file's CRS, or clip it to the map."
        )
    is_hole = np.diff(part_of_ring, prepend=-1) == 0
    return Rings(x, y, ring_of_vertex, zone_of_ring, is_hole)


def _taken_apart(shapes: NDArray[Any], take: Callable[..., Any]) -> Any:
    """The parts or rings that `take` gives, and the shape of each. It copies them, so single rings stay as they are."""
    shapely = require("shapely", "geo")
    is_one_ring = (shapely.get_type_id(shapes) == _POLYGON) & (shapely.get_num_interior_rings(shapes) == 0)
    if is_one_ring.all() and not shapely.is_empty(shapes).any():
        return shapes, np.arange(len(shapes))
    return take(shapes, return_index=True)


def _check_crs(zones: Zones, grid: MapGrid, warn: Warn) -> None:
    if zones.crs is not None:
        grid.needed_crs(f"the polygons of {zones.path} cannot be placed on it")
    elif grid.crs is None:
        warn(f"Neither {zones.path} nor {grid.name!r} has a CRS, so they are taken to have the same.")
    else:
        remedy = "Copy its .prj file beside it, or name" if zones.path.suffix.lower() == ".shp" else "Name"
        raise InputError(f"{zones.path} has no CRS. {remedy} the CRS, as with -p crs=EPSG:4326.")


def _near(parts: NDArray[Any], crs: Any, grid: MapGrid) -> tuple[NDArray[Any], NDArray[Any]]:
    """The polygons around a projected map, and where each came from.

    A projection tears what lies on the far side of the Earth, and the pieces could land on the map. For the same
    reason a polygon in degrees of a continent's size is cut to the map's surroundings, and gets more vertices.
    """
    shapely, around = require("shapely", "geo"), _surroundings(grid)
    if not has_degrees(crs):
        to_degrees = transformer(crs, parse_crs(WGS84)).transform
        bounds = shapely.bounds(shapely.transform(parts, to_degrees, interleaved=False))
        # Bounds say nothing of a polygon that may cross 180° or hold a pole.
        is_unknown = ~np.isfinite(bounds).all(axis=1) | (bounds[:, 2] > bounds[:, 0] + TURN_DEGREES / 2)
        near = np.flatnonzero(is_unknown | shapely.intersects(around, shapely.box(*bounds.T)))
        return parts[near], near
    near = np.flatnonzero(shapely.intersects(around, parts))
    parts, bounds = parts[near], shapely.bounds(parts[near])
    is_wide = (bounds[:, 2:] - bounds[:, :2]).max(axis=1) > _WIDE_DEGREES
    parts[is_wide] = shapely.segmentize(shapely.intersection(parts[is_wide], around), _DENSE_DEGREES)
    pieces, origins = shapely.get_parts(parts, return_index=True)
    return pieces, near[origins]


def _surroundings(grid: MapGrid) -> Any:
    """A box in degrees around a projected map, and its copies a turn to the east and west."""
    shapely, degrees = require("shapely", "geo"), parse_crs(WGS84)
    (left, right), (bottom, top) = grid.x.span, grid.y.span
    west, south, east, north = transformer(grid.crs, degrees).transform_bounds(left, bottom, right, top, 100)
    east += TURN_DEGREES if east < west else 0
    # The bounds come from the map's rim, which says little if it leaves the Earth.
    corners = np.array([[left, left, right, right], [bottom, top, bottom, top]])
    there_and_back = transform(degrees, grid.crs, *transform(grid.crs, degrees, *corners))
    if not np.allclose(there_and_back, corners, 0, max(abs(grid.x.step), 1)):
        west, south, east, north = -180, -90, 180, 90
    turns = np.array([-TURN_DEGREES, 0, TURN_DEGREES])
    around = shapely.union_all(shapely.box(west - 1 + turns, south - 1, east + 1 + turns, north + 1))
    shapely.prepare(around)
    return around


def _unwrapped(
    x: NDArray[Any], longitudes_before: NDArray[Any] | None, ring_of_vertex: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Longitudes without the jump that projecting puts at 180°, and which vertices end a ring around a pole."""
    if longitudes_before is not None:
        return x - TURN_DEGREES * np.rint((x - longitudes_before) / TURN_DEGREES), np.zeros(len(x), bool)
    turns = np.cumsum(np.rint(np.diff(x, prepend=x[:1]) / TURN_DEGREES))
    turns -= turns[np.searchsorted(ring_of_vertex, ring_of_vertex)]
    is_last = np.diff(ring_of_vertex, append=-1) != 0
    return x - TURN_DEGREES * turns, is_last & (turns != 0)


def explain_overhang(zones: Zones, grid: MapGrid, chosen: NDArray[np.bool_]) -> str:
    """A warning, since a district's sum or mean looks no different when half of the district is missing."""
    return (
        f"{_some(zones.ids, chosen, zones.path)} a part beyond the edge of {grid.name!r}. "
        "The statistics are those of the part on the map."
    )


def explain_no_overlap(zones: Zones, grid: MapGrid) -> str:
    """A warning; or InputError, if the polygons would lie on the map with x and y swapped."""
    shapely = require("shapely", "geo")
    x, y = shapely.get_coordinates(zones.shapes).T
    problem = f"No polygon of {zones.path} lies on {grid.name!r}"
    if not len(x):
        return f"{problem}."
    middle = np.mean(grid.x.span), np.mean(grid.y.span)
    middle_x, middle_y = middle if zones.crs is None else transform(grid.crs, zones.crs, *middle)
    holds_the_map = shapely.intersects_xy(zones.shapes, middle_y, middle_x).any()
    if holds_the_map or (pixels_at(grid, zones.crs, y, x)[0] >= 0).any():
        raise InputError(f"{problem}, but they would with x and y swapped. {_SWAP_ADVICE}")
    return f"{problem}. {both_extents(grid, zones.crs, x, y)} Check their CRS."
