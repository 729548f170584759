"""A file of points: its columns, and where each point lies."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, choices, require
from headrace.formats.places.crs import WGS84, parse_crs
from headrace.formats.places.map_grid import MapGrid
from headrace.formats.places.placing import Floats, are_degrees, both_extents, check_degrees, pixels_at
from headrace.formats.places.point_tables import MISSING, read_table, table_in_zip
from headrace.formats.places.vectors import VECTOR_SUFFIXES, WORKBOOK_SUFFIXES, Features, Warn, read_features

_NAMES = (
    (("decimallongitude",), ("decimallatitude",)),
    (("longitude", "locationlong"), ("latitude", "locationlat")),
    (("longitude", "lon", "long", "lng"), ("latitude", "lat")),
    (("x", "easting", "pointx", "xcoord"), ("y", "northing", "pointy", "ycoord")),
)
"""In order of preference. The last pair does not say that they are degrees."""
_UNIT_WORDS = re.compile(r"\(.*\)|\[.*\]|(?<=[ _.-])(dd|deg|degrees|decimal|wgs ?84)\b")
_DEGREES = re.compile(
    r"(?P<before>[NSEW])?\s*(?P<degrees>[+-]?(\d+\.?\d*|\.\d+)(E[+-]?\d+)?)\s*"
    r"([°º]\s*((?P<minutes>[0-5]?\d(\.\d*)?)\s*['′’]\s*"  # noqa: RUF001
    r"((?P<seconds>[0-5]?\d(\.\d*)?)\s*(\"|″|”|'')\s*)?)?)?(?P<after>[NSEW])?"
)
_MOST_TITLE_ROWS = 20
_ABSENT, _POINT, _MULTIPOINT = -1, 0, 4


@dataclass(frozen=True, eq=False)
class Points:
    path: Path
    columns: dict[str, NDArray[Any]]
    x: Floats
    """NaN, in `y` too, where a point has no place."""
    y: Floats
    crs: Any
    swap_advice: str


def read_points(
    path: Path,
    *,
    x_column: str | None,
    y_column: str | None,
    crs: str | None,
    layer: str | None,
    encoding: str | None,
    warn: Warn,
) -> Points:
    features = _features(path, layer, encoding, warn)
    own_crs = features.crs if crs is None else parse_crs(crs, "the parameter crs")
    if features.shapes is not None and x_column is None and y_column is None:
        x, y = _of_shapes(path, features.shapes)
        swap_advice = "Swap them back, for example with QGIS's 'Swap X and Y coordinates'."
        if own_crs is None:
            raise InputError(f"{path} has no CRS. Name it, as with -p crs=EPSG:4326.")
    else:
        x_name, y_name = _coordinate_columns(path, features.columns, x_column, y_column)
        x = _numbers(path, x_name, features.columns[x_name], "EW")
        y = _numbers(path, y_name, features.columns[y_name], "NS")
        swap_advice = f"Rename the columns, or give -p x_column={y_name!r} -p y_column={x_name!r}."
        own_crs = parse_crs(WGS84) if crs is None else own_crs
    is_placed = np.isfinite(x + y)
    if not is_placed.any():
        raise InputError(f"{path} holds no point with both coordinates. Check the file.")
    if not is_placed.all():
        warn(f"{_some(~is_placed, path)} no coordinates, and NaN for every value.")
    if own_crs.is_geographic:
        check_degrees(path, x[is_placed], y[is_placed], swap_advice)
        is_wrong = is_placed & ~are_degrees(x, y)
        if is_wrong.any():
            warn(
                f"{_some(is_wrong, path)} coordinates that are not degrees or are swapped, and NaN for every value."
            )
        is_placed &= ~is_wrong
    x, y = np.where(is_placed, [x, y], np.nan)
    return Points(path, features.columns, x, y, own_crs, swap_advice)


def locate(points: Points, grid: MapGrid, warn: Warn) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The row and column of each point, or -1. InputError if the points lie on the map only when swapped."""
    grid.needed_crs(f"the points of {points.path} cannot be placed on it")
    rows, columns = pixels_at(grid, points.crs, points.x, points.y)
    is_outside = (rows < 0) & np.isfinite(points.x)
    if not is_outside.any():
        return rows, columns
    x, y = points.x[is_outside], points.y[is_outside]
    swapped = int((pixels_at(grid, points.crs, y, x)[0] >= 0).sum())
    if (rows >= 0).any():
        hint = f" With longitude and latitude swapped, {swapped:,} would lie on it." if swapped else ""
        warn(f"{_some(is_outside, points.path)} NaN, for lying outside the map.{hint}")
    elif swapped:
        raise InputError(
            f"No point of {points.path} lies on {grid.name!r}, but {swapped:,} would with longitude and latitude "
            f"swapped. {points.swap_advice}"
        )
    else:
        warn(
            f"No point of {points.path} lies on the map, so every value is NaN. {both_extents(grid, points.crs, x, y)}"
        )
    return rows, columns


def _some(chosen: NDArray[np.bool_], path: Path) -> str:
    """The start of a sentence, such as `Point 3 of a.csv and 2 more have`."""
    others = int(chosen.sum()) - 1
    return f"Point {chosen.argmax() + 1:,} of {path} " + (f"and {others:,} more have" if others else "has")


def _features(path: Path, layer: str | None, encoding: str | None, warn: Warn) -> Features:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path.")
    if suffix in WORKBOOK_SUFFIXES:
        columns = read_features(path, layer, "Point", warn).columns
        is_used = np.logical_or.reduce([(cells != "") & (cells == cells) for cells in columns.values()])
        return Features(None, {name: cells[is_used] for name, cells in columns.items()}, None)
    if suffix in VECTOR_SUFFIXES or (suffix == ".zip" and table_in_zip(path) is None):
        return read_features(path, layer, "Point", warn)
    if layer is not None:
        raise InputError(f"{path} is a text table, which has no layers. Leave out the parameter layer.")
    return Features(None, read_table(path, encoding, warn), None)


def _of_shapes(path: Path, shapes: NDArray[Any]) -> tuple[Floats, Floats]:
    shapely = require("shapely", "geo")
    is_other = ~np.isin(shapely.get_type_id(shapes), (_ABSENT, _POINT, _MULTIPOINT))
    is_other |= shapely.get_num_coordinates(shapes) > 1
    if is_other.any():
        raise InputError(
            f"Feature {is_other.argmax() + 1:,} of {path} is a {shapes[is_other][0].geom_type}, not one point. "
            "Split multipoints, take centroids, or use the workload zonal for polygons."
        )
    x, y = shapely.bounds(shapes)[:, :2].T
    return x, y


def _plain(title: str) -> str:
    return re.sub("[^a-z0-9]", "", _UNIT_WORDS.sub("", title.lower()))


def _coordinate_columns(
    path: Path, columns: dict[str, NDArray[Any]], x: str | None, y: str | None
) -> tuple[str, str]:
    titles = list(columns)
    for name in filter(None, (x, y)):
        if name not in titles:
            raise InputError(f"{path} has no column {name!r}. {choices(name, titles)}")
    plain = {title: _plain(title) for title in titles}
    advice = f"Name the two with -p x_column=... -p y_column=... {choices('', titles)}"
    for x_names, y_names in _NAMES:
        xs = [x] if x else [title for title in titles if plain[title] in x_names]
        ys = [y] if y else [title for title in titles if plain[title] in y_names]
        if len(xs) == len(ys) == 1:
            return xs[0], ys[0]
        if xs and ys:
            raise InputError(f"{path} has several columns of coordinates: {', '.join(xs + ys)}. {advice}")
    first_cells = {_plain(str(cell)) for cells in columns.values() for cell in cells[:_MOST_TITLE_ROWS]}
    if any(first_cells & {*x_names} and first_cells & {*y_names} for x_names, y_names in _NAMES):
        raise InputError(
            f"The names of the columns of {path} are not in its first row. Delete the rows above them."
        )
    if len(titles) == 1:
        advice = (
            "It has only one column: put commas, semicolons or tabs between the cells, as R's write.csv does."
        )
    raise InputError(
        f"{path} has no columns named longitude and latitude, or lon and lat, or x and y. {advice}"
    )


def _numbers(path: Path, name: str, cells: NDArray[Any], hemispheres: str) -> Floats:
    if cells.dtype.kind in "iuf":
        return cells.astype(np.float64)
    numbers = np.empty(len(cells))
    for row, cell in enumerate(cells):
        number = _number(str(cell).strip(), hemispheres)
        if number is None:
            raise InputError(
                f"Point {row + 1:,} of {path} has {str(cell)[:40]!r} as its {name}, which is no number or "
                f"no position to the {' or '.join(hemispheres)}. Mend that cell, or leave it empty."
            )
        numbers[row] = number
    return numbers


def _number(text: str, hemispheres: str) -> float | None:
    """Also with a decimal comma, or as degrees, minutes and seconds. None if it is something else."""
    if text in MISSING:
        return math.nan
    found = _DEGREES.fullmatch(text.removeprefix("'").upper().replace(",", ".").replace("−", "-"))
    if not found:
        return None
    side, is_negative = (found["before"] or "") + (found["after"] or ""), found["degrees"].startswith("-")
    if side and (len(side) > 1 or side not in hemispheres or (is_negative and side in "NE")):
        return None
    size = (
        abs(float(found["degrees"])) + float(found["minutes"] or 0) / 60 + float(found["seconds"] or 0) / 3600
    )
    return -size if is_negative or side in ("S", "W") else size
