"""What an update costs after 1% of growth, beside a fresh run on the grown store. The data is generated."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import xarray
import zarr

import headrace
from headrace.sources.compiling import compile_loops

JOBS = {
    "stats": ("stats", {}),
    "focal": ("focal", {"window": 3, "statistics": "mean"}),
    "composite by month": ("composite", {"period": "month", "statistics": "median"}),
    "composite by year": ("composite", {"period": "year", "statistics": "median"}),
}
DAYS_APART = 16


def make_store(path, dates, side):
    group, tile = zarr.create_group(path), min(side, 512)
    names, units = ("time", "y", "x"), {"units": "days since 1980-01-01"}
    group.create_array("v", shape=(0, side, side), chunks=(1, tile, tile), dtype="f4", dimension_names=names)
    group.create_array(
        "time", shape=(0,), chunks=(4096,), dtype="i8", dimension_names=names[:1], attributes=units
    )
    grow(group, dates)
    return group


def grow(group, count):
    values, start = group["v"], group["time"].shape[0]
    random = np.random.default_rng(start)
    for first in range(0, count, 64):
        values.append(random.integers(0, 4096, (min(64, count - first), *values.shape[1:]), np.int16))
    group["time"].append(np.arange(start, start + count) * DAYS_APART)


def timed(job, store, out, **settings):
    workload, params = job
    begun = time.perf_counter()
    result = headrace.run(workload, store, out, params={"variable": "v", **params}, **settings)
    return result, time.perf_counter() - begun


def check(updated, fresh):
    if fresh.card["workloads"][0]["arrays"]:
        xarray.testing.assert_identical(updated.dataset(), fresh.dataset())
    else:
        np.testing.assert_allclose(updated.table().to_pandas(), fresh.table().to_pandas(), rtol=1e-10)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dates", type=int, default=1000)
    parser.add_argument("--side", type=int, default=1024, help="pixels along each side of a scene")
    parser.add_argument("--nights", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--folder", help="where the store and the results are written for the time being")
    options = parser.parse_args(arguments)
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    figures = {name: [] for name in options.jobs}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        store, device = Path(folder, "store"), options.device
        group = make_store(store, options.dates, options.side)
        for name in figures:
            timed(JOBS[name], store, Path(folder, name), device=device)
        for night in range(options.nights):
            grow(group, max(options.dates // 100, 1))
            for name, rows in figures.items():
                updated, seconds = timed(JOBS[name], store, Path(folder, name), device=device, update=True)
                fresh, fresh_seconds = timed(
                    JOBS[name], store, Path(folder, f"{name} {night}"), device=device
                )
                if night == options.nights - 1:
                    check(updated, fresh)
                rows.append((updated.card["update"]["recomputed_share"], seconds, fresh_seconds))
    print(
        f"{fresh.card['hardware']['device']}; the largest share and the median times of {options.nights} updates"
    )
    for name, rows in figures.items():
        shares, seconds, fresh_seconds = zip(*rows, strict=True)
        print(
            f"{name}: {max(shares):.1%} recomputed in {statistics.median(seconds):.2f} s; "
            f"a fresh run takes {statistics.median(fresh_seconds):.2f} s"
        )
    return figures


if __name__ == "__main__":
    main()
