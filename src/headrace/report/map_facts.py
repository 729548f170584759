"""What the page says beside each map: its CRS, its share of valid pixels, its range and its histogram."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.report.folder import Json
from headrace.source import Source, Variable
from headrace.storage.zarr import cf

BINS = 40
_WKT_NAME = re.compile(r'\s*\w+\[\s*"([^"]*)"')
_WKT_CODE = re.compile(r'(?:ID|AUTHORITY)\["(\w+)",\s*"?(\w+)"?\]\]\s*$')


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


def map_facts(source: Source, variable: Variable, census: Census, *, is_whole: bool) -> dict[str, str]:
    share = census.valid / census.pixels
    # Rounding must not hide that some pixels, or all but a few, are missing.
    words = "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"
    where = "" if is_whole else " in the part shown"
    return {
        "CRS": _crs_in_words(source, variable),
        "Valid pixels": f"{words} ({census.valid:,} of {census.pixels:,}{where})",
        "Range": f"{census.low:.6g} to {census.high:.6g}{where}" if census.valid else "none",
    }


def histogram(drawn: NDArray[Any], census: Census) -> Json | None:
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
