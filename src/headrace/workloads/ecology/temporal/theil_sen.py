"""The CPU path of `trend`, compiled by Numba.

The median slope is found as Floyd and Rivest do it: a sample brackets it, and one pass over the pairs counts the
slopes below the bracket and keeps the few inside. The loops over all pairs have no branches, so they vectorise.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

Floats = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

UNSAMPLED_PAIRS = 200
"""With fewer pairs than this, keeping them all is quicker than sampling."""
BUFFERED = 2048
"""Slopes are sifted this many at a time, while they are in the L1 cache."""
VECTOR = 16
BYTES_TO_BITS = np.uint64(0x0102040810204080)
"""Multiplying by this gathers the lowest bit of each of eight bytes in the top byte."""


def compiled(function: Function) -> Function:
    """Cached on disk where there is a folder to write to, as there may not be in a container."""
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    except RuntimeError:
        return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))


@compiled
def fit_rows(series: Floats, years: Floats, scale: float, offset: float) -> Floats:
    """For each row of (pixels, dates): slope, intercept, tau, z, p, S and n."""
    found = np.empty((len(series), 7))
    values, times = np.empty(len(years), series.dtype), np.empty(len(years))
    for pixel in range(len(series)):
        n = 0
        for date in range(len(years)):
            values[n], times[n] = series[pixel, date], years[date]
            n += math.isfinite(series[pixel, date])
        tau, z, p, score = _mann_kendall(values[:n], -1 if scale < 0 else 1)
        slope, intercept = _line(values[:n], times[:n])
        for i, result in enumerate((slope * scale, intercept * scale + offset, tau, z, p, score, float(n))):
            found[pixel, i] = result
    return found


@compiled
def _mann_kendall(values: Floats, direction: int) -> tuple[float, float, float, float]:
    n, score, ties = len(values), 0, 0
    if n < 2:
        return math.nan, math.nan, math.nan, math.nan
    earlier = np.full(n + VECTOR, np.nan, values.dtype)  # NaN counts for nothing, so rows are whole vectors.
    for i in range(n):
        rises, equal, late = np.int32(0), np.int32(0), values[i]
        for j in range(-(-i // VECTOR) * VECTOR):
            rises = np.int32(rises + (late > earlier[j]))
            equal = np.int32(equal + (late == earlier[j]))
        earlier[i] = late
        score += direction * int(2 * rises + equal - i)
        ties += int(6 * equal * (equal + 2))  # what one more adds to t(t-1)(2t+5) for a group of `equal`
    variance = (n * (n - 1.0) * (2 * n + 5) - ties) / 18
    z = (score - math.copysign(1, score)) / math.sqrt(variance) if score else 0.0
    return score / (n * (n - 1) / 2), z, math.erfc(abs(z) / math.sqrt(2)), float(score)


@compiled
def _line(values: Floats, times: Floats) -> tuple[float, float]:
    """Slope and intercept. `values` is reordered."""
    n, pairs, earlier = len(values), 0, 0
    for i in range(1, n):
        earlier = i if times[i] > times[i - 1] else earlier
        pairs += earlier
    if not pairs:
        return math.nan, math.nan
    slope = _median_slope(values, times, pairs) + 0.0  # The sample's zeros may be negative.
    middle = _middle(values, (n - 1) // 2, n // 2, -np.inf, np.inf)
    return slope, middle - slope * (times[(n - 1) // 2] + times[n // 2]) / 2


@compiled
def _median_slope(values: Floats, times: Floats, pairs: int) -> float:
    sample = _sample(values, times, int(pairs ** (2 / 3)) if pairs >= UNSAMPLED_PAIRS else 0)
    margin = 1.25 * math.sqrt(len(sample)) + 1  # 2.5 standard deviations of the median's rank in the sample
    first, last = (pairs - 1) // 2, pairs // 2
    while True:
        low, high = values.dtype.type(-np.inf), values.dtype.type(np.inf)
        if margin < len(sample) // 2:
            start = int(len(sample) / 2 - margin)
            low = values.dtype.type(_ranked(sample, start))
            high = values.dtype.type(_ranked(sample[start:], int(2 * margin)))
        room = int(pairs * min(1.0, 3 * margin / (len(sample) + 1)))
        below, up_to_low, up_to_high, inside = _between(values, times, low, high, room)
        if below <= first and last < up_to_high:
            inside, skipped = _near(inside, first - up_to_low, low, high)
            return _middle(inside, first - up_to_low - skipped, last - up_to_low - skipped, low, high)
        if margin > len(sample):
            return math.nan  # the differences overflowed
        margin *= 3


@compiled
def _sample(values: Floats, times: Floats, size: int) -> Floats:
    """Slopes of pairs that are spread evenly. They steer the search and never change its answer."""
    sample, count, n = np.empty(size, values.dtype), 0, len(values)
    for k in range(size):
        # The R2 low-discrepancy sequence, in 32-bit fixed point.
        i, j = ((k * 3242174889) & 0xFFFFFFFF) * n >> 32, ((k * 2447445414) & 0xFFFFFFFF) * n >> 32
        sample[count] = (values[i] - values[j]) / values.dtype.type(times[i] - times[j])
        count += times[i] != times[j]
    return sample[:count]


@compiled
def _between(values: Floats, times: Floats, low: Any, high: Any, room: int) -> tuple[int, int, int, Floats]:
    """How many slopes are < low, <= low and <= high, and those strictly between the two."""
    n = len(values)
    # Rows are computed in whole vectors, and the next row overwrites the excess.
    values, times = _with_room(values, VECTOR), _with_room(times, VECTOR)
    inside, slopes = (
        np.empty(room + BUFFERED + n, values.dtype),
        np.empty(BUFFERED + n + VECTOR, values.dtype),
    )
    below = up_to_low = up_to_high = earlier = filled = kept = 0
    for i in range(1, n):
        earlier = i if times[i] > times[i - 1] else earlier
        value, time, row = values[i], times[i], slopes[filled:]
        for j in range(-(-earlier // VECTOR) * VECTOR):
            row[j] = (value - values[j]) / values.dtype.type(time - times[j])
        filled += earlier
        if filled >= BUFFERED or i == n - 1:
            under, at_low, at_high = _counts(slopes[:filled], low, high)
            below, up_to_low, up_to_high = below + under, up_to_low + at_low, up_to_high + at_high
            if kept + filled > len(inside):
                inside = _with_room(inside[:kept], kept + filled)
            kept += _keep(slopes[:filled], low, high, inside[kept:])
            filled = 0
    return below, up_to_low, up_to_high, inside[:kept]


@compiled
def _with_room(values: Floats, extra: int) -> Floats:
    """A copy followed by zeros. `np.concatenate` would take seconds to compile."""
    longer = np.zeros(len(values) + extra, values.dtype)
    for i in range(len(values)):
        longer[i] = values[i]
    return longer


@compiled
def _counts(slopes: Floats, low: Any, high: Any) -> tuple[int, int, int]:
    below = up_to_low = up_to_high = np.int32(0)
    for i in range(len(slopes)):
        below = np.int32(below + (slopes[i] < low))
        up_to_low = np.int32(up_to_low + (slopes[i] <= low))
        up_to_high = np.int32(up_to_high + (slopes[i] <= high))
    return int(below), int(up_to_low), int(up_to_high)


@compiled
def _keep(slopes: Floats, low: Any, high: Any, inside: Floats) -> int:
    """Copy the slopes strictly between the two. They are few, so it jumps from one set bit to the next."""
    flags, kept = np.zeros(-(-len(slopes) // 64) * 64, np.uint8), 0
    for i in range(len(slopes)):
        flags[i] = (slopes[i] > low) & (slopes[i] < high)
    eights = flags.view(np.uint64)
    for word in range(len(eights) // 8):
        bits = np.uint64(0)
        for k in range(8):
            bits |= (eights[8 * word + k] * BYTES_TO_BITS >> np.uint64(56)) << np.uint64(8 * k)
        while bits:
            inside[kept] = slopes[np.uint64(64 * word) + trailing_zeros(bits)]
            kept += 1
            bits &= bits - np.uint64(1)
    return kept


@compiled
def _near(slopes: Floats, rank: int, low: Any, high: Any) -> tuple[Floats, int]:
    """Fewer slopes that still hold `rank` and the next, and how many smaller ones were left out.

    Slopes in a narrow bracket are spread almost evenly, which says where to look. If they are not, all are kept.
    """
    if len(slopes) < UNSAMPLED_PAIRS:
        return slopes, 0
    step, reach = (high - low) / len(slopes), 1.5 * math.sqrt(len(slopes))
    start = slopes.dtype.type(low + (rank - reach) * step)
    stop = slopes.dtype.type(low + (rank + reach) * step)
    near = np.empty_like(slopes)
    skipped, kept = _counts(slopes, start, stop)[1], _keep(slopes, start, stop, near)
    return (near[:kept], skipped) if skipped <= rank < skipped + kept - 1 else (slopes, 0)


@compiled
def _middle(values: Floats, first: int, last: int, low: float, high: float) -> float:
    """The mean of two equal or neighbouring ranks. A rank before the values is `low`, and one after is `high`."""
    lower = upper = low if first < 0 else high if first >= len(values) else _ranked(values, first)
    if last > first and last >= 0:
        upper = high
        for i in range(last, len(values)):
            upper = min(upper, values[i])
    return 0.5 * lower + 0.5 * upper


@compiled
def _ranked(values: Floats, rank: int) -> float:
    """The value at `rank` in sorted order. Smaller ones are moved before it and larger ones after."""
    start, stop = 0, len(values)
    while stop - start > 1:
        a, b, c = values[start], values[rank], values[stop - 1]
        pivot = max(min(a, b), min(max(a, b), c))
        smaller = _partition(values, start, stop, pivot, False)
        if rank < smaller:
            stop = smaller
        elif smaller > start:
            start = smaller
        else:
            start = _partition(values, start, stop, pivot, True)
            if rank < start or start == smaller:
                break
    return float(values[rank])


@compiled
def _partition(values: Floats, start: int, stop: int, pivot: Any, inclusive: bool) -> int:
    """Lomuto's partition, without a branch to mispredict. Returns where the upper side starts."""
    edge = np.uint64(start)
    for i in range(np.uint64(start), np.uint64(stop)):
        value = values[i]
        values[i], values[edge] = values[edge], value
        edge += np.uint64(value <= pivot if inclusive else value < pivot)
    return np.int64(edge).item()
