"""Previews of an array result: planes of its variables, from a bounded number of chunks, and facts about each."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.places.axes import AXIS_NAMES
from headrace.report.blocks import Panel, packed
from headrace.report.folder import Json
from headrace.source import Source, Variable
from headrace.sources.opening import open_source
from headrace.storage.zarr import cf
from headrace.units import MiB, format_bytes

_SIDE_PIXELS = 400
_LINE_POINTS = 4000
_THREADS = 4
_BLOCK_BYTES = 4 * MiB
BINS = 40
_WKT_NAME = re.compile(r'\s*\w+\[\s*"([^"]*)"')
_WKT_CODE = re.compile(r'(?:ID|AUTHORITY)\["(\w+)",\s*"?(\w+)"?\]\]\s*$')


@dataclass(frozen=True)
class Allowance:
    """How much one store's preview may decode."""

    size_bytes: int
    chunks: int
    layers: int

    def chunks_of(self, variable: Variable) -> int:
        """A single chunk may be twice the allowance: that is better than no picture."""
        chunk_bytes = _chunk_bytes(variable)
        return min(max(self.size_bytes // chunk_bytes, int(chunk_bytes <= 2 * self.size_bytes)), self.chunks)


@dataclass(frozen=True)
class Plane:
    """The part of a variable that one picture shows."""

    variable: Variable
    shown: dict[str, range]
    """The positions along y, then x. A variable with one dimension has only x."""
    fixed: dict[str, int]

    @property
    def chunks(self) -> int:
        lengths = dict(zip(self.variable.dims, self.variable.chunks, strict=True))
        return math.prod(math.ceil((own.stop - own.start) / lengths[dim]) for dim, own in self.shown.items())


@dataclass(frozen=True)
class Census:
    """Of every pixel that was read, drawn or not. A valid pixel is a finite one."""

    pixels: int
    valid: int
    low: float
    high: float

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Census":
        finite = values[np.isfinite(values)]
        low, high = float(finite.min(initial=math.inf)), float(finite.max(initial=-math.inf))
        return cls(values.size, finite.size, low + 0.0, high + 0.0)  # Adding 0 takes the sign off -0.

    @classmethod
    def joined(cls, parts: Iterable["Census"]) -> "Census":
        pixels, valid, lows, highs = zip(*((c.pixels, c.valid, c.low, c.high) for c in parts), strict=True)
        return cls(sum(pixels), sum(valid), min(lows), max(highs))


def map_preview(path: Path, arrays: Sequence[str], allowance: Allowance) -> Panel:
    """`arrays` names the data variables, the chief one first."""
    source = open_source(path)
    variables = [own for own in map(source.variable, arrays) if own.dims and own.dtype.kind in "biuf"]
    planes = list(_affordable(_planes(source, variables, allowance), allowance))
    if planes:
        layers = [_layer(source, plane) for plane in planes]
        return Panel(path.name, _caption(planes[0], arrays, planes), {"kind": "map", "layers": layers})
    if not variables:
        return Panel(path.name, "It holds no array of real numbers to draw.")
    size = format_bytes(_chunk_bytes(variables[0]))
    return Panel(
        path.name, f"Its chunks of {size} are too large for a quick look; `headrace report` reads more."
    )


def _chunk_bytes(variable: Variable) -> int:
    return math.prod(variable.chunks) * variable.dtype.itemsize


def _planes(source: Source, variables: list[Variable], allowance: Allowance) -> Iterator[Plane]:
    """Each variable at its first position, such as a date; then each at its second, and so on."""
    windows = [
        (own, _window(own, _map_dims(source, own), n)) for own in variables if (n := allowance.chunks_of(own))
    ]
    for position in range(allowance.layers):
        for variable, shown in windows:
            others = [dim for dim in variable.dims if dim not in shown]
            # Further dimensions are taken for depths, whose middles say more than their edges.
            fixed = {dim: variable.sizes[dim] // 2 if place else position for place, dim in enumerate(others)}
            if position < (variable.sizes[others[0]] if others else 1):
                yield Plane(variable, shown, fixed)


def _affordable(planes: Iterator[Plane], allowance: Allowance) -> Iterator[Plane]:
    size_bytes = chunks = 0
    for count, plane in enumerate(itertools.islice(planes, allowance.layers)):
        size_bytes, chunks = size_bytes + plane.chunks * _chunk_bytes(plane.variable), chunks + plane.chunks
        if count and (size_bytes > allowance.size_bytes or chunks > allowance.chunks):
            return
        yield plane


def _axis_of(source: Source, dim: str) -> str:
    """`X` or `Y` for a dimension of a map, by its name or else its CF attribute."""
    named = [axis for axis, names in AXIS_NAMES.items() if dim.lower() in names]
    return named[0] if named else str(source.variable(dim).attrs.get("axis", "")) if dim in source else ""


def _map_dims(source: Source, variable: Variable) -> tuple[str, ...]:
    axes = {_axis_of(source, dim): dim for dim in variable.dims}
    if "X" in axes and "Y" in axes:
        return axes["Y"], axes["X"]
    return (tuple(dim for dim, size in variable.sizes.items() if size > 1) or variable.dims)[-2:]


def _window(variable: Variable, dims: tuple[str, ...], chunks: int) -> dict[str, range]:
    """The central block of at most this many chunks, about as high as wide, thinned to fit a screen."""
    sizes, lengths = variable.sizes, dict(zip(variable.dims, variable.chunks, strict=True))
    counts = {dim: math.ceil(sizes[dim] / lengths[dim]) for dim in dims}
    taken = dict.fromkeys(dims, 1)
    while growing := [
        dim
        for dim in dims
        if taken[dim] < counts[dim] and math.prod(taken.values()) // taken[dim] * (taken[dim] + 1) <= chunks
    ]:
        taken[min(growing, key=lambda dim: taken[dim] * lengths[dim])] += 1
    window = {}
    for dim in dims:
        start = (counts[dim] - taken[dim]) // 2 * lengths[dim]
        stop = min(start + taken[dim] * lengths[dim], sizes[dim])
        window[dim] = range(
            start, stop, math.ceil((stop - start) / (_SIDE_PIXELS if dims[1:] else _LINE_POINTS))
        )
    return window


def _values(source: Source, plane: Plane) -> tuple[NDArray[Any], Census]:
    """The values that are drawn, and a census of all in the plane. Each thread holds a few chunks at a time."""
    variable = plane.variable
    cuts: list[list[slice]] = []
    for dim, shown in plane.shown.items():
        length = variable.chunks[variable.dims.index(dim)]
        if len(cuts) == len(plane.shown) - 1:
            length *= max(_BLOCK_BYTES // _chunk_bytes(variable), 1)
        cuts.append([slice(n, min(n + length, shown.stop)) for n in range(shown.start, shown.stop, length)])
    stored_order = [dim for dim in variable.dims if dim in plane.shown]
    drawn = np.empty([len(shown) for shown in plane.shown.values()])

    def read(block: tuple[slice, ...]) -> Census:
        index = plane.fixed | dict(zip(plane.shown, block, strict=True))
        stored = source.read(variable, tuple(index[dim] for dim in variable.dims))
        values = variable.packing.decode(stored, np.promote_types(variable.decoded_dtype, np.float32))
        values = values if stored_order == list(plane.shown) else values.T
        taken, placed = [], []
        for side, shown in zip(block, plane.shown.values(), strict=True):
            first, end = (len(range(shown.start, edge, shown.step)) for edge in (side.start, side.stop))
            taken.append(slice(shown.start + first * shown.step - side.start, None, shown.step))
            placed.append(slice(first, end))
        drawn[tuple(placed)] = values[tuple(taken)]
        return Census.of(values)

    blocks = list(itertools.product(*cuts))
    with ThreadPoolExecutor(_THREADS) as pool:
        return drawn, Census.joined(pool.map(read, blocks) if blocks[1:] else map(read, blocks))


def _layer(source: Source, plane: Plane) -> Json:
    variable = plane.variable
    where = [f"{dim} {_label(source, dim, place)}" for dim, place in plane.fixed.items()]
    axes = [_axis(source, dim, places) for dim, places in plane.shown.items()]
    values, census = _values(source, plane)
    layer = {
        "name": ", ".join([variable.name, *where]),
        "title": _title(str(variable.attrs.get("long_name", variable.name)), variable),
        "values": packed(values, "<f4"),
        "x": axes[-1],
        "y": axes[0] if axes[1:] else None,
    }
    if not axes[1:]:
        return layer
    is_whole = census.pixels == math.prod(variable.sizes[dim] for dim in plane.shown)
    facts = _facts(source, variable, census, is_whole=is_whole)
    return layer | {"facts": facts, "histogram": _histogram(values, census)}


def _title(name: str, variable: Variable) -> str:
    units = variable.attrs.get("units", "1")
    return name if units == "1" else f"{name} ({units})"


def _coordinate(source: Source, dim: str) -> Variable | None:
    return own if dim in source and (own := source.variable(dim)).dims == (dim,) else None


def _axis(source: Source, dim: str, places: range) -> Json:
    """Coordinates where they run one way; else positions, which count from the top as in an image."""
    coordinate = _coordinate(source, dim)
    if coordinate and coordinate.dtype.kind in "iuf":
        stored = source.read(coordinate, (slice(places.start, places.stop, places.step),))
        values = coordinate.packing.decode(stored, np.float64)
        steps = np.diff(values)
        if np.isfinite(values).all() and ((steps > 0).all() or (steps < 0).all()):
            return {"title": _title(dim, coordinate), "values": packed(values), "positions": False}
    return {"title": dim, "values": packed(places), "positions": True}


def _label(source: Source, dim: str, place: int) -> str:
    coordinate = _coordinate(source, dim)
    if not coordinate:
        return str(place)
    value, attrs = source.read(coordinate, (slice(place, place + 1),)).tolist()[0], coordinate.attrs
    if " since " in str(attrs.get("units")):
        import cftime

        try:
            date = cftime.num2date(value, attrs["units"], attrs.get("calendar", "standard"))
            return str(date.strftime("%Y-%m-%d %H:%M")).removesuffix(" 00:00")
        except (ValueError, OverflowError, AttributeError):  # Units that cftime lacks, or a missing date.
            return f"{value} {attrs['units']}"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _caption(chief: Plane, arrays: Sequence[str], planes: list[Plane]) -> str:
    variable = chief.variable
    sentences = [f"{' × '.join(f'{size:,}' for size in variable.shape)} ({', '.join(variable.dims)})."]
    spans = [own.stop - own.start for own in chief.shown.values()]
    cropped = spans != [variable.sizes[dim] for dim in chief.shown]
    if cropped:
        sentences.append(f"Only the central {' × '.join(f'{span:,}' for span in spans)} are shown.")
    if any(own.step > 1 for own in chief.shown.values()):
        sentences.append(f"One value in {math.prod(own.step for own in chief.shown.values()):,} is drawn.")
    if left := [name for name in arrays if name not in {plane.variable.name for plane in planes}]:
        sentences.append(f"It also holds {', '.join(left)}.")
    if cropped or left:
        sentences.append("`headrace report` draws more.")
    return " ".join(sentences)


def _facts(source: Source, variable: Variable, census: Census, *, is_whole: bool) -> dict[str, str]:
    share = census.valid / census.pixels
    # Rounding must not hide that some pixels, or all but a few, are missing.
    words = "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"
    where = "" if is_whole else " in the part shown"
    is_of_frames = "frame" in variable.dims
    crs = {} if is_of_frames else {"CRS": _crs_in_words(source, variable)}
    return crs | {
        "Valid values"
        if is_of_frames
        else "Valid pixels": f"{words} ({census.valid:,} of {census.pixels:,}{where})",
        "Range": f"{census.low:.6g} to {census.high:.6g}{where}" if census.valid else "none",
    }


def _histogram(drawn: NDArray[Any], census: Census) -> Json | None:
    """The drawn values, in equal bins over the census's range. A few whole numbers get a bin each."""
    finite = drawn[np.isfinite(drawn)]
    span = census.high - census.low
    if not finite.size or not math.isfinite(span):
        return None
    if span == 0 or (span < BINS and (finite == np.rint(finite)).all()):
        counts = np.bincount((finite - census.low).astype(np.int64), minlength=int(span) + 1)
        labels = [f"{census.low + number:.6g}" for number in range(len(counts))]
    else:
        bins = np.minimum(((finite - census.low) / span * BINS).astype(np.int64), BINS - 1)
        counts, edges = np.bincount(bins, minlength=BINS), np.linspace(census.low, census.high, BINS + 1)
        labels = [f"{edges[number]:.4g} to {edges[number + 1]:.4g}" for number in range(BINS)]
    return {"counts": counts.tolist(), "labels": labels, "ends": [f"{census.low:.4g}", f"{census.high:.4g}"]}


def _crs_in_words(source: Source, variable: Variable) -> str:
    """From the attributes' own text, since a run would wait for PROJ to load."""
    names = [name for name in cf.grid_mapping_names(variable.attrs) if name in source]
    attrs = source.variable(names[0]).attrs if names else {}
    text = str(attrs.get("crs_wkt") or attrs.get("spatial_ref") or "")
    name, code = _WKT_NAME.match(text), _WKT_CODE.search(text)
    if name:
        return f"{name[1]} ({code[1]}:{code[2]})" if code else name[1]
    is_in_degrees = any(dim.lower() in ("lat", "latitude") for dim in variable.dims)
    unnamed = "latitude and longitude" if is_in_degrees else "none"
    return text[:80] or str(attrs.get("grid_mapping_name", unnamed)).replace("_", " ")
