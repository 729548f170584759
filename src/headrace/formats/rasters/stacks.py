"""Arranging layers as variables on one time axis."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from headrace.errors import InputError
from headrace.formats.rasters import timeline
from headrace.formats.rasters.layers import Layer, RasterFile, Read, Region
from headrace.formats.rasters.timeline import Moment, moment

_Key = tuple[Moment, int]
"""A step of an axis: its date, and how often the same file has had that date before."""

_COMPARED_VALUES = 2**22
_SAME_UNITS = {
    **dict.fromkeys(("kelvin", "kelvins", "degk", "degreek", "degreesk"), "K"),
    **dict.fromkeys(
        ("celsius", "°c", "degc", "degreec", "degreesc", "degreecelsius", "degreescelsius"), "degC"
    ),
    **dict.fromkeys(("meter", "meters", "metre", "metres"), "m"),
    **dict.fromkeys(("millimeter", "millimeters", "millimetre", "millimetres"), "mm"),
    "percent": "%",
}


@dataclass(frozen=True)
class Stack:
    """One variable: its layers in the order of its axis."""

    name: str
    dim: str | None
    """`time`, `month`, or None for a plain map."""
    steps: Sequence[Layer | None]
    """None where no file has the variable at that step."""
    attrs: Mapping[str, Any]
    warnings: tuple[str, ...]

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.steps if layer]

    @property
    def sizes(self) -> dict[str, int]:
        stacked = {self.dim: len(self.steps)} if self.dim else {}
        return stacked | dict(self.layers[0].sizes)


@dataclass(frozen=True)
class Arrangement:
    stacks: list[Stack]
    axes: dict[str, list[Layer]]
    """For `time` and `month`, a layer of each step. It has the step's period if any of them has."""
    warnings: list[str]
    """Of variables that are left out."""


def arrange(layers: Sequence[Layer]) -> Arrangement:
    """Stack the layers by name and date. InputError names two files that cannot be joined."""
    timeline.check_calendars(layers)
    by_name: dict[str, dict[RasterFile, list[Layer]]] = defaultdict(lambda: defaultdict(list))
    names_in: dict[RasterFile, set[str]] = defaultdict(set)
    for layer in layers:
        by_name[layer.name][layer.file].append(layer)
        names_in[layer.file].add(layer.name)
    dated_files = {layer.file for layer in layers if layer.dim}

    joined, left_out = {}, []
    for name, by_file in sorted(by_name.items()):
        try:
            joined[name] = _join(by_file, dated_files)
        except _Clash as clash:
            ours, theirs = names_in[clash.first.file], names_in[clash.second.file]
            if ours <= theirs or theirs <= ours:
                raise clash.refusal() from None
            left_out.append(
                f"{name!r} is left out as an auxiliary variable: files of different variables, such as "
                f"{clash.first.file.path.name} and {clash.second.file.path.name}, each hold a copy of it."
            )
    if not joined:
        raise InputError(f"Every variable of {layers[0].file.path} is in another file too. Leave one out.")

    axes: dict[str | None, dict[_Key, Layer]] = defaultdict(dict)
    for steps, _ in joined.values():
        for key, layer in steps.items():
            earlier = axes[layer.dim].setdefault(key, layer)
            timeline.check_same_period(earlier, layer)
            if layer.period and not earlier.period:
                axes[layer.dim][key] = layer
    axes = {dim: dict(sorted(axis.items())) for dim, axis in axes.items()}
    stacks = [_stack(steps, axes, warnings) for steps, warnings in joined.values()]
    return Arrangement(stacks, {dim: list(axis.values()) for dim, axis in axes.items() if dim}, left_out)


class _Clash(Exception):
    """Two files hold one variable for the same dates, as two tiles, versions or scenarios do."""

    def __init__(self, first: Layer, second: Layer) -> None:
        self.first, self.second = first, second

    def refusal(self) -> InputError:
        first, second = self.first, self.second
        found = "with no date to tell them apart" if first.when is None else f"for {first.when}"
        return InputError(
            f"{first.file.path} and {second.file.path} both hold {first.name!r} {found}. Leave one out, merge "
            "them, or put a band and a date in each name, as in B04_2020-06-01.tif. For dates that are spelt "
            "otherwise, give the option date_format, as in %d_%m_%Y."
        )


def _join(
    by_file: Mapping[RasterFile, list[Layer]], dated_files: set[RasterFile]
) -> tuple[dict[_Key, Layer], list[str]]:
    """One variable's layers by step, and warnings. Where two files overlap, the one that starts first counts."""
    steps: dict[_Key, Layer] = {}
    skipped: list[tuple[Layer, Layer]] = []
    for layers in sorted(
        by_file.values(), key=lambda layers: (min(moment(x.when) for x in layers), -len(layers))
    ):
        count_before = len(steps)
        for key, layer in _keyed(layers):
            taken = steps.setdefault(key, layer)
            if taken is not layer:
                skipped.append((taken, layer))
        # A map that comes with every file of a series, such as the area of each cell, is no second version.
        comes_with_series = layers[0].when is None and layers[0].file in dated_files
        if len(steps) == count_before and not comes_with_series:
            raise _Clash(*skipped[-len(layers)])
    _check_alike([layer for layers in by_file.values() for layer in layers[:1]])
    return steps, _repeat_warnings(steps, skipped)


def _keyed(layers: list[Layer]) -> list[tuple[_Key, Layer]]:
    """One file may hold two scenes of one date. But two steps with the same bounds are one step, repeated."""
    seen: Counter[Moment] = Counter()
    keyed = []
    for layer in layers:
        date = moment(layer.when)
        keyed.append(((date, 0 if layer.period else seen[date]), layer))
        seen[date] += 1
    return keyed


def _repeat_warnings(steps: Mapping[_Key, Layer], skipped: list[tuple[Layer, Layer]]) -> list[str]:
    warnings = []
    for taken, other in skipped:
        timeline.check_same_period(taken, other)
    unlike = _unlike_at_seams([(taken, other) for taken, other in skipped if taken.when is not None])
    if skipped:
        taken, other = skipped[0]
        if taken.when is None:
            warnings.append(
                f"{taken.name!r} has no date and is in several files; it is taken from {taken.file.path.name}."
            )
        else:
            warnings.append(
                f"{taken.name!r} has {len(skipped)} repeated date{'s' if len(skipped) > 1 else ''}, and each is "
                f"taken once. The first is {taken.when}, which is taken from {taken.file.path.name} and also "
                f"lies in {other.file.path.name}."
            )
    for taken, other in unlike:
        warnings.append(
            f"{taken.file.path.name} ends and {other.file.path.name} begins on {taken.when}, with different "
            f"values of {taken.name!r}. Those of the first are taken."
        )
    twice = [layer for (_, earlier), layer in steps.items() if earlier]
    if twice:
        warnings.append(
            f"{twice[0].file.path.name} holds {twice[0].name!r} more than once for {twice[0].when}. "
            "Each such step is kept."
        )
    return warnings


def _unlike_at_seams(repeats: list[tuple[Layer, Layer]]) -> list[tuple[Layer, Layer]]:
    """Refuse a date that repeats with different values, unless it is the one at which two files meet.

    Published model runs have such seams, where the run was restarted. Those are returned.
    """
    seams = []
    for (ours, theirs), pairs in groupby(repeats, key=lambda pair: (pair[0].file, pair[1].file)):
        shared = list(pairs)
        with ours.access.opened() as read_ours, theirs.access.opened() as read_theirs:
            unlike = next((pair for pair in shared if _differ(*pair, read_ours, read_theirs)), None)
        if unlike and len(shared) == 1 and ours is not theirs:
            seams.append(unlike)
        elif unlike:
            where = f"in {ours.path}" if ours is theirs else f"in {ours.path} and {theirs.path}"
            raise InputError(
                f"The date {unlike[0].when} of {unlike[0].name!r} repeats with different values, {where}. They "
                "may be two versions or scenarios. Leave one out, or cut the repeated dates from it."
            )
    return seams


def _differ(first: Layer, second: Layer, read_first: Read, read_second: Read) -> bool:
    """Files that are packed differently may differ by their rounding."""
    if first.tiles:
        pairs = zip(first.tiles, second.tiles, strict=False)
        return len(first.tiles) != len(second.tiles) or any(_tiles_differ(*pair) for pair in pairs)
    rows, *others = first.sizes.values()
    step = max(_COMPARED_VALUES // math.prod(others), 1)
    rounding = sum(abs(x.packing.scale) / 2 for x in (first, second) if x.packing.rescales)
    tolerances = {"rtol": 1e-6, "atol": 0 if first.packing == second.packing else rounding}
    for start in range(0, rows, step):
        region = (slice(start, min(start + step, rows)), *(slice(0, size) for size in others))
        ours, theirs = _physical(first, read_first, region), _physical(second, read_second, region)
        if not np.allclose(ours, theirs, equal_nan=True, **tolerances):
            return True
    return False


def _tiles_differ(first: Layer, second: Layer) -> bool:
    with first.file.access.opened() as read_first, second.file.access.opened() as read_second:
        return first.sizes != second.sizes or _differ(first, second, read_first, read_second)


def _physical(layer: Layer, read: Read, region: Region) -> Any:
    stored = read(layer.array, [layer.position], layer.rules, region)
    values = layer.packing.decode(np.ma.getdata(stored).astype(layer.dtype), np.float64)
    return np.where(np.ma.getmaskarray(stored), np.nan, values)


def _check_alike(layers: Sequence[Layer]) -> None:
    first = layers[0]
    for other in layers:
        if (other.dim, *other.sizes.items()) != (first.dim, *first.sizes.items()):
            forms = (f"{dict(x.sizes)} {'with' if x.when else 'without'} a date" for x in (first, other))
            raise InputError(
                f"{first.file.path} and {other.file.path} hold {first.name!r} in different forms: "
                f"{' and '.join(forms)}. Read them separately."
            )
    with_units = [tile for layer in layers for tile in layer.tiles or [layer] if tile.attrs.get("units")]
    for other in with_units:
        ours, theirs = with_units[0].attrs["units"], other.attrs["units"]
        if _one_spelling(ours) != _one_spelling(theirs):
            raise InputError(
                f"{with_units[0].file.path} and {other.file.path} hold {first.name!r} in different units: "
                f"{ours!r} and {theirs!r}. Convert one, or read them separately."
            )


def _one_spelling(units: Any) -> str:
    """The same text for `Kelvin` and `K`, and for `m/s`, `m s**-1` and `m s-1`."""
    text = re.sub(r"\*\*|\^", "", str(units))
    text = re.sub(r"\s*/\s*([A-Za-z]+)(\d?)", lambda match: f" {match[1]}-{match[2] or 1}", text)
    return _SAME_UNITS.get(re.sub(r"[\s_]", "", text.lower()), " ".join(text.split()))


def _stack(
    steps: Mapping[_Key, Layer], axes: Mapping[str | None, Mapping[_Key, Layer]], repeats: list[str]
) -> Stack:
    layers = [steps[key] for key in sorted(steps)]
    first, axis = layers[0], axes[layers[0].dim]
    name, attrs = first.name, dict(first.attrs)
    warnings = [*(warning for layer in layers for warning in layer.warnings), *repeats]
    if len(steps) < len(axis):
        warnings.append(
            f"{name!r} has no file for {len(axis) - len(steps)} of {len(axis)} dates; those are missing."
        )

    with_units = [layer for layer in layers if layer.attrs.get("units")]
    without_units = [layer for layer in layers if not layer.attrs.get("units")]
    if with_units and without_units:
        attrs["units"] = with_units[0].attrs["units"]
        warnings.append(
            f"{without_units[0].file.path.name} gives no units for {name!r}. They are taken to be "
            f"{attrs['units']!r}, as in {with_units[0].file.path.name}."
        )
    without_bounds = [layer for layer in layers if not layer.period]
    if without_bounds and any(layer.period for layer in axis.values()):
        warnings.append(
            f"{without_bounds[0].file.path.name} gives no time bounds for {name!r}, though other files have "
            "some. Its steps take the bounds of another variable of their date, or else count as instants."
        )
    return Stack(name, first.dim, [steps.get(key) for key in axis], attrs, tuple(dict.fromkeys(warnings)))
