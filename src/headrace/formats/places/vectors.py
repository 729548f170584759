"""Reading a GeoPackage, Shapefile, GeoJSON or other vector file, through GDAL."""

import posixpath
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, choices, require
from headrace.formats.places.crs import parse_crs

VECTOR_SUFFIXES = (".gpkg", ".shp", ".geojson", ".json", ".fgb", ".kml", ".kmz", ".gml", ".gpx", ".gdb")
WORKBOOK_SUFFIXES = (".xlsx", ".ods")
MOST_FEATURES = 20_000_000

Warn = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Features:
    shapes: NDArray[Any] | None
    """Shapely's geometries, with None for a feature that has none. None for a plain table."""
    columns: dict[str, NDArray[Any]]
    crs: Any
    """A `pyproj.CRS`, or None."""


def read_features(
    path: Path, layer: str | None, kind: str, warn: Warn, columns: Sequence[str] | None = None
) -> Features:
    """Of several layers, the only one whose geometries are of the `kind` Point or Polygon needs no name."""
    pyogrio, shapely = require("pyogrio", "geo"), require("shapely", "geo")
    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() == ".shp" and not any(path.with_suffix(end).exists() for end in (".shx", ".SHX")):
        raise InputError(f"{path} lacks its .shx file. Copy the Shapefile's .shx, .dbf and .prj beside it.")
    # GDAL would guess from the cells' types whether a sheet has a header, and it misses one above text or gaps.
    place, options = _place(path), {"HEADERS": "FORCE"} if path.suffix.lower() in WORKBOOK_SUFFIXES else {}
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            layer = _layer(path, dict(pyogrio.list_layers(place)), layer, kind)
            info = pyogrio.read_info(place, layer, **options)
            _check_request(path, info, columns or ())
            meta, fids, wkb, values = pyogrio.raw.read(
                place,
                layer,
                columns=columns,
                force_2d=True,
                return_fids=True,
                datetime_as_string=True,
                **options,
            )
        shapes = None if wkb is None else shapely.from_wkb(wkb, on_invalid="fix")
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, UnicodeError) as error:
        cause = str(error).partition("; It might help")[0].rstrip(".")
        raise InputError(
            f"Cannot read {path}: {cause}. Save it again, for example as a GeoPackage."
        ) from error
    for warning in [each for each in caught if each.category is RuntimeWarning][:3]:
        warn(f"GDAL says of {path}: {warning.message}")
    found = dict(zip(meta["fields"].tolist(), map(_plain, values), strict=True))
    if info["fid_column"] and (columns is None or info["fid_column"] in columns):
        found = {info["fid_column"]: fids} | found
    is_defined = meta["crs"] and "Undefined" not in meta["crs"][:40]  # As a GeoPackage says that it has none.
    return Features(shapes, found, parse_crs(meta["crs"], str(path)) if is_defined else None)


def _place(path: Path) -> str | Path:
    """What GDAL is to open. By itself it looks only at the top of a zip, and people zip the folder."""
    if path.suffix.lower() != ".zip" or not zipfile.is_zipfile(path):
        return path
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    files = [name for name in names if name.lower().endswith(VECTOR_SUFFIXES)]
    folders = {posixpath.dirname(name) for name in files if name.lower().endswith(".shp")}
    inside = folders or set(files)
    return f"/vsizip/{path.absolute()}/{inside.pop()}".rstrip("/") if len(inside) == 1 else path


def _layer(path: Path, kinds: dict[str, str | None], name: str | None, kind: str) -> str:
    if name is not None:
        if name not in kinds:
            raise InputError(f"{path} has no layer {name!r}. {choices(name, kinds)}")
        return name
    fitting = [layer for layer, held in kinds.items() if held and (kind in held or held == "Unknown")]
    candidates = fitting or list(kinds)
    if len(candidates) != 1:
        raise InputError(
            f"{path} has {len(kinds)} layers. Name one with -p layer=... {choices('', candidates)}"
        )
    return candidates[0]


def _check_request(path: Path, info: dict[str, Any], columns: Sequence[str]) -> None:
    if info["features"] > MOST_FEATURES:
        raise InputError(
            f"{path} has {info['features']:,} features, and the limit is {MOST_FEATURES:,}. Split the file."
        )
    known = [*info["fields"].tolist(), *filter(None, [info["fid_column"]])]
    for name in columns:
        if name not in known:
            raise InputError(f"{path} has no column {name!r}. {choices(name, known)}")


def _plain(values: NDArray[Any]) -> NDArray[Any]:
    """Python objects become text, so that a column has one type in every block of a table."""
    if values.dtype.kind != "O":
        return values
    return np.array(["" if value is None else str(value) for value in values], object)
