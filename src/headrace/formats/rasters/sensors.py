"""Band numbers that mean different things to different satellites: B4 is infrared on Landsat 7 and red on 8."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace.errors import InputError
from headrace.formats.rasters.layers import Layer, RasterFile, files_of
from headrace.formats.rasters.names import band_code, holds_classes


@dataclass(frozen=True, eq=False)
class Sensor:
    name: str
    pattern: str
    """How the names of its products begin."""
    product_line: str
    """Sensors of one line are processed to one scale, and can be stacked."""
    bands: Mapping[str, str]
    """What each band measures, by its code without a leading zero."""


def _numbered(names: str) -> dict[str, str]:
    return {f"B{number}": name for number, name in enumerate(names.split(), start=1)}


_OLI = _numbered("coastal blue green red nir swir1 swir2 pan cirrus thermal thermal2")
_TM = _numbered("blue green red nir swir1 thermal swir2 pan")
_MSS = _numbered("green red rededge nir")
_FIRST_MSS = {"B4": "green", "B5": "red", "B6": "rededge", "B7": "nir"}
_MSI = {
    **_numbered("coastal blue green red rededge1 rededge2 rededge3 nir_broad vapour cirrus swir1 swir2"),
    "B8A": "nir",
}
_LANDSAT_REST = r"(?:_|\d{13})"
_SENSORS = (
    Sensor("HLS Landsat", r"HLS[._]?L30", "HLS", _OLI),
    Sensor("HLS Sentinel-2", r"HLS[._]?S30", "HLS", _MSI),
    Sensor("Landsat 8-9 OLI", rf"L[COT]0?[89]{_LANDSAT_REST}", "Landsat", _OLI),
    Sensor("Landsat 4-7 TM/ETM+", rf"L(?:T0?[45]|E0?7){_LANDSAT_REST}", "Landsat", _TM),
    Sensor("Landsat 4-5 MSS", rf"LM0?[45]{_LANDSAT_REST}", "Landsat MSS", _MSS),
    Sensor("Landsat 1-3 MSS", rf"LM0?[123]{_LANDSAT_REST}", "Landsat MSS", _FIRST_MSS),
    Sensor("Sentinel-2", r"S2[A-D]_|T\d\d[A-Z]{3}_", "Sentinel-2", _MSI),
)
_LANDSAT_LEVEL = re.compile(r"L[COTEM]0\d_L([12])[A-Z]{2}_")
_LANDSAT_REFLECTANCE = re.compile(r"L[COTEM]0\d_L2S[PR]_\w+_SR_B\d")
_SENTINEL_BASELINE = re.compile(r"S2[A-D]_MSIL\w\w_\d{8}T\d{6}_N(\d{4})_")
_FIRST_BASELINE_WITH_OFFSET = 400


def with_common_names(layers: Sequence[Layer]) -> list[Layer]:
    """Where one band number would join unlike bands, name all numbered bands by what they measure."""
    sensors = _sensors(layers)
    common_names: dict[Layer, str] = {}
    meanings = defaultdict(set)
    for layer in layers:
        code = re.sub(r"^B(?:AND)?0?", "B", band_code(layer.name).upper())
        if layer.file in sensors and code in sensors[layer.file].bands:
            common_names[layer] = sensors[layer.file].bands[code]
            meanings[layer.name].add(common_names[layer])
    if all(len(names) == 1 for names in meanings.values()):
        return list(layers)

    _check_one_scale(list(common_names), sensors)
    listed = " and ".join(sorted({sensor.name for sensor in sensors.values()}))
    renamed = []
    for layer in layers:
        if layer in common_names:
            warning = (
                f"The sensors {listed} number their bands differently, so bands are named by what they "
                "measure, such as red and nir. Small differences between the sensors are not corrected."
            )
            layer = replace(layer, name=common_names[layer]).with_warning(warning)
        elif layer.file in sensors:
            layer = layer.with_warning(
                f"{layer.name!r} comes from the sensors {listed}, whose codes or values may differ."
            )
        renamed.append(layer)
    return renamed


def _sensors(layers: Sequence[Layer]) -> dict[RasterFile, Sensor]:
    """The sensor of each file whose name, or whose folder's name, shows one."""
    found = {}
    for file in files_of(layers):
        for text, sensor in itertools.product((file.path.shown.stem, file.path.shown.parent.name), _SENSORS):
            if re.search(rf"(?<![^\W_])(?:{sensor.pattern})", text):
                found[file] = sensor
                break
    return found


def _check_one_scale(layers: Sequence[Layer], sensors: Mapping[RasterFile, Sensor]) -> None:
    first = layers[0]
    for other in layers:
        ours, theirs = sensors[first.file], sensors[other.file]
        both_declare_a_scale = first.packing.rescales and other.packing.rescales
        same_depth = (
            first.dtype.itemsize == other.dtype.itemsize or first.dtype.kind == other.dtype.kind == "f"
        )
        alike = ours is theirs or (ours.product_line == theirs.product_line and same_depth)
        if not alike and not both_declare_a_scale:
            raise InputError(
                f"{first.file.path} and {other.file.path} come from the sensors {ours.name} and {theirs.name}, "
                "whose band numbers and scales both differ. Read each sensor separately, or use a product "
                "that puts them on one scale, such as Landsat Level-2 or HLS."
            )


def product_warnings(name: str, layers: Sequence[Layer]) -> list[str]:
    """What the files' names show to be unlike among the layers of one variable."""
    warnings = []
    sensors = sorted(set(_sensors(layers).values()), key=lambda sensor: sensor.name)
    if "band" in layers[0].sizes and any(sensor.bands != sensors[0].bands for sensor in sensors):
        warnings.append(
            f"{name!r} joins the bands of the sensors {' and '.join(sensor.name for sensor in sensors)} by "
            "their order in the files. Check that each position holds the same colour for all."
        )
    if len({(layer.packing.scale, layer.packing.offset) for layer in layers}) > 1 or holds_classes(name):
        return warnings
    paths = " ".join(str(file.path) for file in files_of(layers))
    is_as_stored = not layers[0].packing.rescales and layers[0].dtype == np.uint16
    if len(set(_LANDSAT_LEVEL.findall(paths))) > 1:
        warnings.append(
            f"{name!r} joins Landsat scenes of Level-1 and Level-2, which are on different scales. "
            "Read one level only."
        )
    elif is_as_stored and _LANDSAT_REFLECTANCE.search(layers[0].file.path.name):
        warnings.append(
            "Landsat's Level-2 numbers are read as stored, and an index such as NDVI is wrong for them. "
            "For reflectance, give -s scale=0.0000275 -s offset=-0.2."
        )
    baselines = map(int, _SENTINEL_BASELINE.findall(paths)) if band_code(name) else ()
    have_offset = {baseline >= _FIRST_BASELINE_WITH_OFFSET for baseline in baselines}
    if is_as_stored and have_offset == {True}:
        warnings.append(
            "Sentinel-2's numbers are read as stored, and since baseline 04.00 they hold an offset of 1000, which "
            "changes an index such as NDVI. Unless it is taken off, give -s scale=0.0001 -s offset=-0.1."
        )
    elif len(have_offset) > 1:
        warnings.append(
            f"{name!r} joins Sentinel-2 scenes from before and after processing baseline 04.00, which adds "
            "1000 to each value. Read the two periods separately."
        )
    return warnings
