"""The statistics of `composite`: their names, and their values on the host."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.workloads.ecology.rasters import Scaling

NAMED = ("median", "mean", "min", "max", "count", "sum", "std")
"""In the order of the bits of `WANTED` in composite.cu."""

_PERCENTILE = re.compile(r"p(\d{1,3}(?:\.\d+)?)", re.ASCII)


def checked_name(name: str) -> str:
    found = _PERCENTILE.fullmatch(name)
    if name not in NAMED and not (found and float(found[1]) <= 100):
        raise ValueError(f"{name!r} is none of {', '.join(NAMED)}, and no percentile from p0 to p100")
    return name


def stored_quantiles(names: Collection[str], scaling: Scaling) -> dict[str, float]:
    """For each percentile, the share of the stored values that lies below it."""
    shares = {name: float(name[1:]) / 100 for name in names if name not in NAMED}
    return {name: 1 - share if scaling.scale < 0 else share for name, share in shares.items()}


def statistics_of(values: NDArray[Any], scaling: Scaling, names: Collection[str]) -> dict[str, Any]:
    """The statistics of each row of (pixels, dates), which is overwritten."""
    if not values.shape[1]:
        return dict.fromkeys(names, np.nan) | {"count": 0}
    values.sort(axis=1)  # NaN goes last
    missing, rows = np.isnan(values), np.arange(len(values))
    count = np.where(missing[:, -1], missing.argmax(axis=1), values.shape[1])

    def ranked(rank: Any) -> Any:
        return values[rows, rank].astype(np.float64)

    found: dict[str, Any] = {"count": count}
    with np.errstate(all="ignore"):
        if "median" in names:
            found["median"] = scaling.apply(0.5 * ranked((count - 1) // 2) + 0.5 * ranked(count // 2))
        if "min" in names or "max" in names:
            found["min"], found["max"] = scaling.extremes(ranked(0), ranked(count - 1))
        for name, quantile in stored_quantiles(names, scaling).items():
            place = np.maximum(count - 1, 0) * quantile
            rank = place.astype(np.intp)
            low, high, share = ranked(rank), ranked(np.minimum(rank + 1, count - 1)), place - rank
            between = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
            found[name] = scaling.apply(between)
        if {"mean", "sum", "std"} & set(names):
            values[missing] = 0
            found |= _moments(values.astype(np.float64), missing, count, scaling, "std" in names)
    return found


def _moments(values: NDArray[Any], missing: Any, count: Any, scaling: Scaling, std: bool) -> dict[str, Any]:
    """`values` has zeros for the missing ones, and is overwritten."""
    total = values.sum(axis=1)
    found = {
        "mean": scaling.apply(total / count),
        "sum": np.where(count, total * scaling.scale + count * scaling.offset, np.nan),
    }
    if std:
        values -= (total / count)[:, None]
        values[missing] = 0
        found["std"] = np.sqrt((values * values).sum(axis=1) / count) * abs(scaling.scale)
    return found
