import numpy as np
import pytest
import xarray as xr
from scipy import stats

from headrace.workloads.ecology.temporal.short_trends import MOST_DATES, fit_short_rows
from headrace.workloads.ecology.temporal.theil_sen import fit_rows
from support.quick_runs import quick_runs  # noqa: F401
from support.rasters import after, close, cube, noise

NAMES = ("slope", "intercept", "tau", "z", "p", "s", "n")


def by_definition(values, years):
    """One pixel's results: SciPy's line, and Mann-Kendall from every pair."""
    order = np.argsort(years, kind="stable")
    y, t = (a[order][np.isfinite(values[order])] for a in (values.astype(np.float64), years - years.min()))
    if (n := len(y)) < 2:
        return [np.nan] * 6 + [n]
    line = stats.theilslopes(y, t)[:2] if np.ptp(t) else (np.nan, np.nan)
    s, ties = np.tril(np.sign(y[:, None] - y)).sum(), np.unique(y, return_counts=True)[1]
    variance = (n * (n - 1) * (2 * n + 5) - (ties * (ties - 1) * (2 * ties + 5)).sum()) / 18
    z = (s - np.sign(s)) / np.sqrt(variance) if s else 0
    return [*line, s / (n * (n - 1) / 2), z, 2 * stats.norm.sf(abs(z)), s, n]


def check(found, values, days, rtol=1e-5):
    expected = np.apply_along_axis(by_definition, 0, values, np.asarray(days) / 365.25)
    for name, wanted in zip(NAMES, expected, strict=True):
        close(found[name], wanted, rtol, rtol / 5)


def test_the_slope_is_per_year_at_true_times(maps, write):
    steps = np.array([0.0, 1, 5, 6])
    found = maps("trend", write(cube(steps, after(steps * 365.25))))
    assert (found.slope.item(), found.intercept.item()) == (1, 0)


def test_ties_and_gaps_give_the_textbook_test(maps, write):
    found = maps("trend", write(cube(np.float32([1, 2, 2, np.nan, 3, 5]), after(range(6)))))
    close([found[name].item() for name in ("s", "z", "p", "tau", "n")], [9, 2.0212, 0.04326, 0.9, 5], 0, 5e-5)


def test_a_constant_series_has_slope_zero_and_p_one(maps, write):
    found = maps("trend", write(cube(np.full(40, 0.3, np.float32), after(range(40)))))
    assert [found[name].item() for name in ("slope", "p", "z", "s")] == [0, 1, 0, 0]


def test_mann_kendall_is_that_of_pymannkendall(maps, write):
    original_test = pytest.importorskip("pymannkendall").original_test
    values = np.rint(2 * noise((30, 1, 5), 0.2))
    found = maps("trend", write(cube(values, after(range(30)))))
    expected = [original_test(series) for series in values[:, 0].T]
    for name, field in (("s", "s"), ("z", "z"), ("p", "p"), ("tau", "Tau")):
        close(found[name][0], [getattr(result, field) for result in expected])


@pytest.mark.parametrize("dates", [1, 2, 3, 23, 33, 68, 130, 700])
def test_series_of_any_length_and_shape_match_scipy(maps, write, dates):
    days = np.cumsum(np.random.default_rng(dates).integers(1, 20, dates))
    rough = noise((dates, 2 if dates < 200 else 1), seed=dates)
    gappy = np.where(noise(rough.shape, 0.4) < 9, rough, np.nan)
    kinds = [gappy, np.rint(rough), rough / 100 - days[:, None] / 100, rough > 1, np.exp(5 * rough)]
    values = np.stack(kinds, axis=1).astype(np.float32)
    check(maps("trend", write(cube(values, after(days)), time=50, y=3)), values, days)


@pytest.mark.parametrize("dates", [90, 92])  # An odd and an even number of pairs.
def test_the_slope_is_exactly_the_median_however_the_slopes_bunch(dates):
    rng, years = np.random.default_rng(dates), np.arange(dates) / 8
    levels = rng.integers(0, rng.integers(2, 200, (2000, 1)), (2000, dates))
    jitter = rng.normal(size=levels.shape) * 10.0 ** rng.integers(-7, 1, (2000, 1))
    series, (late, early) = np.float32(levels + jitter), np.tril_indices(dates, -1)
    slopes = (series[:, late] - series[:, early]) / np.float32(years[late] - years[early])
    np.testing.assert_array_equal(
        fit_rows(series, years, 1.0, 0.0)[:, 0], np.median(np.float64(slopes), axis=1)
    )


def test_float64_values_keep_their_digits(maps, write):
    values, days = 1e9 + noise((50, 2, 3), 0.1, np.float64), np.arange(50) * 7
    check(maps("trend", write(cube(values, after(days)))), values, days, rtol=1e-10)


def test_unsorted_and_repeated_dates_give_the_right_results(maps, write, caplog):
    days = np.random.default_rng(1).integers(0, 25, 40) * 30
    values = noise((40, 3, 3), 0.2) + np.float32(days / 300)[:, None, None]
    values[days != days[0], 0, 0], values[days == days[0], 0, 0] = np.nan, np.arange((days == days[0]).sum())
    check(maps("trend", write(cube(values, after(days)), time=7)), values, days)
    assert "repeat an earlier one" in caplog.text


def test_scenes_seconds_apart_keep_their_true_slope(maps, write):
    days, values = np.array([0, 14600, 14600 + 2 / 86400]), np.float32([np.nan, 1, 2])
    close(maps("trend", write(cube(values, after(days)))).slope.item(), 365.25 * 43200, 1e-4)


def test_masked_values_are_dropped_and_an_all_cloud_pixel_is_nan(maps, write):
    values, days = noise((20, 2, 3)), np.arange(20) * 10
    scl = np.random.default_rng(0).choice(np.uint8([4, 5, 9]), values.shape)
    scl[:, 0, 0], scl[1:, 0, 1], values[3, 1, 1] = 9, 9, np.inf
    found = maps("trend", write(cube(values, after(days), scl=scl), time=1), mask="scl", keep=[4, 5])
    check(found, np.where(scl == 9, np.nan, values), days)
    assert found.n[0, 0] == 0


def test_a_negative_scale_turns_the_trend_round(maps, write):
    packed, days = np.int16(1000 * noise((15, 2, 2))), np.arange(15) * 100
    dataset = cube(packed, after(days))
    dataset.v.attrs = {"scale_factor": -0.01, "add_offset": 290.0, "units": "K"}
    found = maps("trend", write(dataset))
    check(found, packed * -0.01 + 290, days)
    assert found.slope.attrs["units"] == "K year-1"


@pytest.mark.parametrize(
    ("steps", "units", "calendar", "days"),
    [
        ([0, 360, 750], "days since 2000-02-30", "360_day", [0, 360, 750]),
        ([0, 12, 25], "months since 2000-01", "360_day", [0, 360, 750]),
        ([0.0, 1.0, 2.5], "months since 2000-01-01", "standard", [0, 31, 75.5]),
        ([0, 1, 2], "years since 2000-01-01", "noleap", [0, 365, 730]),
        ([12, 36, 96], "hours since 1900-01-01 00:00:00.0", "gregorian", [0, 1, 3.5]),
        ([0, 864 * 10**11, 864 * 10**12], "nanoseconds since 2000-01-01T10:00:00Z", "julian", [0, 1, 10]),
    ],
)
def test_time_may_have_any_unit_and_calendar(maps, write, steps, units, calendar, days):
    values, times = np.float32([1, 2, 5]), ("time", steps, {"units": units, "calendar": calendar})
    check(maps("trend", write(cube(values, times))), values[:, None, None], days)


def test_dates_may_be_an_auxiliary_coordinate(maps, write):
    values = noise((2, 6, 3))
    dataset = xr.Dataset({"v": (("band", "scene", "x"), values)}, {"acquired": ("scene", after(range(6)))})
    check(maps("trend", write(dataset)), values.transpose(1, 0, 2), range(6))


def test_a_time_axis_without_dates_is_refused(refusal, write):
    values = noise((3, 2, 2))
    assert "'time' of 'v' has no dates" in refusal("trend", write(cube(values, [2001, 2002, 2003])))
    assert "no time dimension" in refusal("trend", write(xr.Dataset({"v": (("a", "b", "c"), values)})))
    with_gap = np.array(["2020-01-01", "NaT", "2020-03-01"], "datetime64[ns]")
    assert "no date at position 1" in refusal("trend", write(cube(values, with_gap)))
    unreadable = ("time", [0, 1, 2], {"units": "days since launch"})
    assert "days since launch" in refusal("trend", write(cube(values, unreadable)))


def test_a_mask_that_cannot_apply_is_refused(refusal, write):
    dataset = cube(noise((3, 2, 2)), after(range(3)), cloud=np.zeros((3, 2, 2), np.uint8))
    store = write(dataset.assign(coarse=(("time", "y2", "x2"), np.zeros((3, 1, 1)))))
    assert "different grids" in refusal("trend", store, variable="v", mask="coarse")
    assert "holds uint8" in refusal("trend", store, variable="v", mask="cloud", keep=[-1])
    assert "there is no mask" in refusal("trend", store, variable="v", keep=[4])


@pytest.mark.parametrize("dates", [1, 2, 7, MOST_DATES])
def test_the_path_for_short_series_gives_the_numbers_of_the_compiled_one(dates):
    random = np.random.default_rng(dates)
    choices = np.float32([np.nan, np.nan, np.inf, 0, 1, 1, *random.normal(size=9)])
    series, years = random.choice(choices, (3000, dates)), np.sort(random.integers(0, 30, dates)) / 7
    series[0], series[1] = np.nan, 1
    found, expected = (fit(series, years, -0.5, 3.0) for fit in (fit_short_rows, fit_rows))
    np.testing.assert_allclose(found, expected, rtol=1e-14)
