"""GeoTIFFs, and whatever else GDAL opens, as layers."""

import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import InputError, require
from headrace.formats.dates import has_dates, read_dates
from headrace.formats.name_dates import date_in
from headrace.formats.rasters import gdal_sizes
from headrace.formats.rasters.blocks.index import BlockIndex, NoBlocks
from headrace.formats.rasters.blocks.tiff import BAND, tiff_blocks
from headrace.formats.rasters.files import TIFF_SIGNATURES, RasterPath, find_paths
from headrace.formats.rasters.gdal_missing import describe_missing
from headrace.formats.rasters.layers import Layer, MissingRules, RasterFile, Read, Region, calendar_date
from headrace.formats.rasters.names import Clues, place
from headrace.source import Coordinate, Packing
from headrace.units import MiB
from headrace.urls import Location

GDAL_CACHE_BYTES = 256 * MiB
_NO_VALUES = (".ovr", ".aux.xml")
"""A viewer may write these at any time. What a job takes from them is part of its variables' attributes."""
_OPENING = threading.Lock()
"""Threads share Python's filters of warnings."""


def _gdal_settings() -> Any:
    """They hold for the calling thread."""
    return require("rasterio", "geo").Env(
        GDAL_CACHEMAX=GDAL_CACHE_BYTES,
        # These two shortcuts read the lost end of a raw file, and of a PNG, without an error.
        GDAL_ONE_BIG_READ="NO",
        GDAL_PNG_WHOLE_IMAGE_OPTIM="NO",
    )


def geotiff_layers(paths: Sequence[RasterPath], may_be_tiles: bool, date_format: str | None) -> list[Layer]:
    """The files' layers. Names are read together, since what sets one apart depends on the others."""
    if not paths:
        return []
    by_tags: dict[bytes, list[Layer]] = {}
    with _gdal_settings():
        found = [layer for path in paths for layer in _describe(path, by_tags)]
    clues, depth = [], 1 + (date_format or "").count("/")  # A date may span folders, as 2020/06/01 does.
    for layer in found:
        shown = layer.file.path.shown
        clues.append(Clues(layer.name, shown.stem, "/".join(shown.parent.parts[-depth:])))

    def are_tiles(numbers: Sequence[int]) -> bool:
        return _lie_side_by_side([found[number].file for number in numbers])

    layers = []
    for layer, spot in zip(
        found, place(clues, are_tiles if may_be_tiles else None, date_format), strict=True
    ):
        named = replace(layer, name=spot.name)
        if layer.when is None:
            named = replace(
                named, when=calendar_date(spot.when) if isinstance(spot.when, datetime) else spot.when
            )
            named = named.with_warning(spot.warning) if spot.warning else named
        layers.append(named)
    return layers


def _lie_side_by_side(files: Sequence[RasterFile]) -> bool:
    """Whether no file holds the middle of another, as tiles do not, and two bands of one scene do."""
    spans = np.array([[sorted(file.coordinates[dim].values[[0, -1]]) for dim in "yx"] for file in files])
    systems = np.unique([file.crs.srs if file.crs else "" for file in files], return_inverse=True)[1]
    for middle, system in zip(spans.mean(axis=2), systems, strict=True):
        holds = ((spans[..., 0] <= middle) & (middle <= spans[..., 1])).all(axis=1)
        if np.count_nonzero(holds & (systems == system)) > 1:
            return False
    # Maps in one CRS each, such as elevation in degrees and land cover in metres, cannot be compared so.
    return bool(systems.max() == 0) or all(date_in(str(file.path.shown)) for file in files)


def is_plain_image(path: RasterPath) -> bool:
    """Whether GDAL sees one image in a NetCDF or HDF5 file, and so loses none of its coordinates."""
    with suppress(InputError), _gdal_settings(), _dataset(path) as dataset:
        if dataset.driver == "netCDF":
            return dataset.count == 1 and "NETCDF_DIM_EXTRA" not in dataset.tags()
        is_netcdf4 = "_NCProperties" in dataset.tags()
        return bool(dataset.count) and not is_netcdf4
    return False


@contextmanager
def _dataset(path: RasterPath) -> Iterator[Any]:
    """An open file. GDAL's errors, in opening it and later, become refusals that name it."""
    rasterio = require("rasterio", "geo")
    try:
        with (
            _OPENING,
            warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        ):
            if path.is_remote and path.signature() in TIFF_SIGNATURES:
                dataset = rasterio.open(f"remote/{path.name}", opener=_remote_folder(path))
            else:
                dataset = rasterio.open(path.on_disk())
        try:
            yield dataset
        finally:
            dataset.close()
    except rasterio.errors.RasterioError as error:
        raise _unreadable(path, error) from error


def _remote_folder(path: RasterPath) -> Any:
    """Shows GDAL a file and its side files, so that they are fetched with the same credentials as any store."""
    members = {f"remote/{member.name}": member for member in (path, *path.sides)}

    def member(name: str) -> RasterPath:
        if name not in members:
            raise FileNotFoundError(name)
        return members[name]

    methods = {
        "open": lambda _, name, *modes, **options: member(name).open(),
        "size": lambda _, name: member(name).size_bytes,
        "isfile": lambda _, name: name in members,
        "isdir": lambda _, name: name == "remote",
        "ls": lambda _, name: [each.name for each in members.values()],
        "mtime": lambda _, name: 0,
        "rm": None,
    }
    return type("RemoteFolder", (require("rasterio.abc", "geo").FileContainer,), methods)()


def _unreadable(path: RasterPath, error: Exception) -> InputError:
    return InputError(
        f"Cannot read {path} as a raster: {error.__cause__ or error} Replace it, or leave it out."
    )


def _describe(path: RasterPath, by_tags: dict[bytes, list[Layer]]) -> list[Layer]:
    """The scenes of a series often have the same tags. Then GDAL, which is slow, opens only the first."""
    tags = gdal_sizes.check_file_and_side_files(path)
    if tags in by_tags and not path.sides:
        file = replace(by_tags[tags][0].file, access=GdalAccess(path, "GTiff", ()))
        return [replace(layer, file=file) for layer in by_tags[tags]]
    with _dataset(path) as dataset:
        layers = _layers(path, dataset)
        # Side files and the values of an alpha band count too, and a warning may name its file.
        is_in_tags = dataset.driver == "GTiff" and not path.sides and dataset.colorinterp[-1].name != "alpha"
    if tags and is_in_tags and layers[0].file.crs and not any(layer.warnings for layer in layers):
        by_tags[tags] = layers
    return layers


def _layers(path: RasterPath, dataset: Any) -> list[Layer]:
    """A layer for each band, named by its description; bands that nothing tells apart stay together."""
    _check_contents(path, dataset)
    _check_north_up(path, dataset)
    bands = _bands(_file(path, dataset), dataset)
    if dataset.driver == "GRIB":
        return _grib_messages(bands, dataset)
    if len(bands) == 1 or len({band.name for band in bands} - {""}) == len(bands):
        return bands
    return _netcdf_steps(path, bands, dataset) or _joined(bands)


def _check_contents(path: RasterPath, dataset: Any) -> None:
    if not dataset.count or any(dtype.startswith("complex") for dtype in dataset.dtypes):
        raise InputError(f"{path} holds no band of real numbers. Convert it with gdal_translate.")
    # Smaller further pages are previews of the first.
    size = f"({dataset.width}P x {dataset.height}L "
    pages = sum(size in text for text in dataset.tags(ns="SUBDATASETS").values())
    if dataset.driver == "GTiff" and pages > 1:
        raise InputError(
            f"{path} holds {pages} images as pages, not as bands. Write each to a file of its own, as with "
            f"`gdal_translate -sds {path.name} page.tif`."
        )
    gdal_sizes.check_dataset(path, dataset)
    if dataset.driver == "VRT":
        _check_sources(path, dataset)


def _check_sources(path: RasterPath, dataset: Any) -> None:
    """A virtual raster shows the lost end of a source as GDAL reads it."""
    for source in _companions(path, dataset):
        gdal_sizes.check_file_and_side_files(source)
        if Path(source.location).with_suffix(".hdr").is_file():
            with _dataset(source) as opened:
                gdal_sizes.check_dataset(source, opened)


def _companions(path: RasterPath, dataset: Any) -> tuple[RasterPath, ...]:
    if path.is_remote:
        return tuple(side for side in path.sides if not side.name.endswith(_NO_VALUES))
    if dataset.driver == "GTiff" and not path.sides:  # Asking GDAL takes longer than opening the file.
        return ()
    others = [name for name in dataset.files if name != path.location and not name.endswith(_NO_VALUES)]
    sides = {str(side): side for side in path.sides}
    further = [Location(name) for name in others if name not in sides and Path(name).is_file()]
    return (*(sides[name] for name in others if name in sides), *find_paths(further))


def _check_north_up(path: RasterPath, dataset: Any) -> None:
    transform = dataset.transform
    if transform.b or transform.d:
        raise InputError(f"{path} has a rotated grid. Make it north-up first, for example with gdalwarp.")
    if not transform.is_identity:
        return
    for present, means, command in (
        (dataset.gcps[0], "ground control points (GCPs)", "gdalwarp"),
        (dataset.tags(ns="RPC"), "a camera model (RPCs)", "gdalwarp -rpc"),
        (dataset.tags(ns="GEOLOCATION"), "geolocation arrays", "gdalwarp -geoloc"),
    ):
        if present:
            raise InputError(
                f"{path} is located by {means}, not by a grid. Put it on a grid first, with `{command}`."
            )


def _file(path: RasterPath, dataset: Any) -> RasterFile:
    """GDAL gives the corner of the first pixel, also for a file that locates pixels by their centres."""
    transform, wkt = dataset.transform, dataset.crs.to_wkt() if dataset.crs else None
    coordinates = {
        "y": _axis("y", transform.f, transform.e, dataset.height, wkt),
        "x": _axis("x", transform.c, transform.a, dataset.width, wkt),
    }
    access = GdalAccess(path, dataset.driver, _companions(path, dataset))
    plane = {"y": dataset.height, "x": dataset.width}
    grid_attrs = {"GeoTransform": " ".join(map(str, transform.to_gdal()))}
    return RasterFile(access, plane, coordinates, _crs(wkt) if wkt else None, grid_attrs)


@functools.lru_cache(8)
def _axis(dim: str, corner: float, step: float, length: int, wkt: str | None) -> Coordinate:
    """The scenes of a series share it."""
    axes = {attrs.get("axis"): attrs for attrs in _crs(wkt).cs_to_cf()} if wkt else {}
    return Coordinate((dim,), corner + (np.arange(length) + 0.5) * step, axes.get(dim.upper(), {}))


@functools.lru_cache(8)
def _crs(wkt: str) -> Any:
    return require("pyproj", "geo").CRS.from_wkt(wkt)


def _bands(file: RasterFile, dataset: Any) -> list[Layer]:
    # rasterio builds each of these tuples anew when it is asked for one.
    dtypes, descriptions, units = dataset.dtypes, dataset.descriptions, _units(dataset)
    scales, offsets, colours = dataset.scales, dataset.offsets, dataset.colorinterp
    is_interleaved = dataset.count > 1 and dataset.tags(ns="IMAGE_STRUCTURE").get("INTERLEAVE") == "PIXEL"
    block = (dataset.count if is_interleaved else 1, *dataset.block_shapes[0])
    return [
        Layer(
            file=file,
            name=descriptions[i] or "",
            when=None,
            position=i,
            sizes=file.plane,
            dtype=np.dtype(dtypes[i]),
            packing=Packing(None, missing.markers, scales[i], offsets[i]),
            attrs={"units": units[i]} if units[i] else {},
            block=block,
            rules=missing.rules,
            has_classes=colours[i].name == "palette",
            warnings=missing.warnings,
        )
        for i, missing in enumerate(describe_missing(dataset))
    ]


def _units(dataset: Any) -> list[str | None]:
    """Each band's unit. rioxarray and GDAL's conversions write it as a tag."""
    of_file = dataset.tags().get("units")
    stated = zip(dataset.indexes, dataset.units, strict=True)
    return [unit or dataset.tags(band).get("units") or of_file for band, unit in stated]


def _joined(bands: list[Layer]) -> list[Layer]:
    """One layer with a `band` dimension; or a numbered layer for each band, if they are stored differently."""
    first = bands[0]
    if any(date_in(band.name) for band in bands) and len({band.name for band in bands}) > 1:
        warning = (
            f"The bands of {first.file.path.name} are numbered and have no dates, since their descriptions "
            "repeat or are absent. Give each band a description of its own."
        )
        bands = [band.with_warning(warning) for band in bands]
    if len({(band.dtype, band.packing, band.attrs.get("units")) for band in bands}) > 1:
        return [replace(band, name=f"band{number}") for number, band in enumerate(bands, start=1)]
    numbers = Coordinate(("band",), np.arange(1, len(bands) + 1))
    file = replace(first.file, coordinates={**first.file.coordinates, "band": numbers})
    rules = replace(first.rules, mask_band=any(band.rules.mask_band for band in bands))
    sizes = {"band": len(bands), **file.plane}
    return [
        replace(
            bands[0], file=file, name="", position=None, sizes=sizes, block=(1, *first.block), rules=rules
        )
    ]


def _netcdf_steps(path: RasterPath, bands: list[Layer], dataset: Any) -> list[Layer]:
    """The bands of a series that GDAL converted from NetCDF, with their dates; nothing for other files."""
    tags = dataset.tags()
    dim = tags.get("NETCDF_DIM_EXTRA", "").strip("{}")
    if not dim:
        return []
    try:
        steps = np.array([float(dataset.tags(number)[f"NETCDF_DIM_{dim}"]) for number in dataset.indexes])
    except (KeyError, ValueError):
        return []
    attrs = {key: tags[f"{dim}#{key}"] for key in ("units", "calendar") if f"{dim}#{key}" in tags}
    time = Coordinate((dim,), steps, attrs)
    if not has_dates(time) or len(set(steps)) < len(steps):
        return []
    dates = read_dates(f"{path}:{dim}", time).decoded()
    return [replace(band, name="", when=date) for band, date in zip(bands, dates, strict=True)]


def _grib_messages(bands: list[Layer], dataset: Any) -> list[Layer]:
    layers = []
    for number, band in enumerate(bands, start=1):
        tags = dataset.tags(number)
        valid_time = datetime.fromtimestamp(int(tags["GRIB_VALID_TIME"].split()[0]), UTC)
        name = f"{tags['GRIB_ELEMENT']} {tags['GRIB_SHORT_NAME']}"
        attrs = {"units": tags["GRIB_UNIT"].strip("[]")}
        layers.append(replace(band, name=name, when=calendar_date(valid_time), attrs=attrs))
    places = {(layer.name, layer.when) for layer in layers}
    if len(places) < len(layers):
        raise InputError(
            f"{bands[0].file.path} holds several messages for one quantity, level and time, as an ensemble does. "
            "Choose one of each, for example with grib_copy, or convert the file to NetCDF."
        )
    return layers


@dataclass(frozen=True, eq=False)
class GdalAccess:
    path: RasterPath
    driver: str
    companions: tuple[RasterPath, ...]
    library = "GDAL"

    @contextmanager
    def opened(self) -> Iterator[Read]:
        def read(array: str, positions: Sequence[Any], rules: MissingRules, region: Region) -> Any:
            *bands, rows, columns = region
            indexes = list(dataset.indexes[bands[0]]) if bands else [position + 1 for position in positions]
            window = (rows.start, rows.stop), (columns.start, columns.stop)
            try:
                with _gdal_settings():
                    values = _read_bands(dataset, rules, indexes, window)
            except OSError as error:
                raise _unreadable(self.path, error) from error
            return values[None] if bands else values

        with ExitStack() as stack:
            with _gdal_settings():
                dataset = stack.enter_context(_dataset(self.path))
            yield read

    def blocks(self, array: str, is_whole: bool) -> BlockIndex:
        if self.driver != "GTiff":
            raise NoBlocks(f"is in the format {self.driver}")
        index = tiff_blocks(self.path)
        if not index.sizes.all():
            index = replace(index, absent=self._absent_values(index, is_whole))
        return index.steps_first(None if is_whole else BAND)

    def _absent_values(self, index: BlockIndex, is_whole: bool) -> Any:
        """What GDAL gives, in each band, for the blocks that a sparse file leaves out."""
        values = np.zeros(index.shape[BAND], index.dtype.newbyteorder("="))
        bands = [band for band in range(len(values)) if not index.sizes[band // index.block[BAND]].all()]
        with _gdal_settings(), _dataset(self.path) as dataset:
            for band in bands:
                row, column = np.argwhere(index.sizes[band // index.block[BAND]] == 0)[0] * index.block[1:]
                values[band] = dataset.read(band + 1, window=((row, row + 1), (column, column + 1)))[0, 0]
        if is_whole and len(np.unique(values[bands])) > 1:
            raise NoBlocks("leaves out blocks of bands with different nodata values")
        return values[bands[0]] if is_whole else values


def _read_bands(dataset: Any, rules: MissingRules, indexes: list[int], window: Any) -> Any:
    values = dataset.read(indexes, window=window)
    if not rules.reads_a_mask:
        return values
    missing = np.zeros(values.shape, bool)
    if rules.mask_band:
        missing |= dataset.read_masks(indexes, window=window) == 0
    if rules.alpha_band is not None:
        others = np.array(indexes) != rules.alpha_band
        missing[others] |= dataset.read(rules.alpha_band, window=window) == 0
    return np.ma.MaskedArray(values, missing)
