"""The CPU path of `trend` for a short series, such as one of years: NumPy on all pairs, with no compiler to load.

It gives the numbers of `theil_sen.fit_rows`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_DATES = 24
_PIXELS_AT_ONCE = 2048

Floats = NDArray[Any]


def fit_short_rows(series: Floats, years: Floats, scale: float, offset: float) -> Floats:
    """For each row of (pixels, dates): slope, intercept, tau, z, p, S and n."""
    found = np.empty((7, len(series)))
    with np.errstate(all="ignore"):
        for start in range(0, len(series), _PIXELS_AT_ONCE):
            some = slice(start, start + _PIXELS_AT_ONCE)
            values = np.array(series[some].T, order="C")
            values[np.isinf(values)] = np.nan
            n = (values == values).sum(axis=0)
            slope, intercept = _line(values, years, n)
            test = _mann_kendall(values, n, -1 if scale < 0 else 1)
            found[:, some] = slope * scale, intercept * scale + offset, *test, n
    return found.T


def _line(values: Floats, years: Floats, n: Floats) -> tuple[Floats, Floats]:
    """From (dates, pixels) values, of which `n` are not NaN."""
    late, early = np.nonzero(years[:, None] > years)
    if not len(late):
        return np.full(len(n), np.nan), np.full(len(n), np.nan)
    slopes = (values[late] - values[early]) / (years[late] - years[early]).astype(values.dtype)[:, None]
    slope = _median(slopes, (slopes == slopes).sum(axis=0)) + 0.0
    return slope, _median(values, n) - slope * _median(np.where(values == values, years[:, None], np.nan), n)


def _median(columns: Floats, count: Floats) -> Floats:
    rows = np.array(columns.T, order="C")
    rows.sort(axis=1)  # NaN goes last
    starts = np.arange(0, rows.size, rows.shape[1])
    lower, upper = (
        rows.take(starts + rank).astype(np.float64) for rank in ((count - 1).clip(0) // 2, count // 2)
    )
    return np.asarray(0.5 * lower + 0.5 * upper)


def _mann_kendall(values: Floats, n: Floats, direction: int) -> Floats:
    """Tau, z, p and S."""
    score, ties = np.zeros((2, len(n)), np.int32)
    for i in range(1, len(values)):
        rises, falls, equal = (
            compare(values[i], values[:i]).view(np.int8).sum(axis=0, dtype=np.int8)
            for compare in (np.greater, np.less, np.equal)
        )
        score += direction * (rises - falls)
        ties += 6 * equal.astype(np.int32) * (equal + 2)  # what one more adds to t(t-1)(2t+5)
    variance = (n * (n - 1.0) * (2 * n + 5) - ties) / 18
    z = np.where(score, (score - np.sign(score)) / np.sqrt(variance), 0.0)
    distinct, places = np.unique(np.abs(z), return_inverse=True)  # There are few, and NumPy has no erfc.
    p = np.array([math.erfc(each / math.sqrt(2)) for each in distinct.tolist()])[places]
    return np.where(n < 2, np.nan, [score / (n * (n - 1) / 2), z, p, score])
