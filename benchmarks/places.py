"""`zonal` by polygons beside exactextract, and the memory of `zonal`, `sample` and `export`, on generated data.

python -m benchmarks.places [zonal] [memory] [--device cpu] [--polygons N] [--dates N] [--side N] [--folder DIR]

zonal: both sides read the same deflate GeoTIFFs, a date to a file, and the same GeoPackage of Voronoi cells, and give
count, sum, mean, std, min and max. exactextract gets its quicker strategy, and the dates are shared among all cores.
memory: the peak of each command, in a process of its own, on one map and on one of ten times the area.
The batch size is fixed, or the larger job would choose larger batches.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import date, timedelta
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely

import headrace
from headrace.kernels import wait_for_kernels
from headrace.sources.compiling import compile_loops
from headrace.units import format_bytes

CRS, LEFT, TOP, STEP = "EPSG:32633", 400_000, 5_000_000, 10
STATISTICS = ["count", "sum", "mean", "std", "min", "max"]
STRATEGIES = ("feature-sequential", "raster-sequential")
PEAK = """
import sys, headrace
{call}
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


def write_scenes(folder, dates, side):
    """Only two dates are distinct, and the others are links to them."""
    folder.mkdir(parents=True)
    grid = {"crs": CRS, "transform": rasterio.Affine(STEP, 0, LEFT, 0, -STEP, TOP), "nodata": 0}
    tiles = {
        "tiled": True,
        "blockxsize": 512,
        "blockysize": 512,
        "compress": "deflate",
        "predictor": 2,
        "zlevel": 1,
    }
    paths = [folder / f"red_{date(2020, 1, 1) + timedelta(day)}.tif" for day in range(dates)]
    for number, path in enumerate(paths):
        if number >= 2:
            os.link(paths[number % 2], path)
            continue
        random = np.random.default_rng(number)
        with rasterio.open(path, "w", "GTiff", side, side, 1, dtype="uint16", **grid, **tiles) as file:
            for _, window in file.block_windows():
                values = random.integers(2800, 3200, (window.height, window.width), np.uint16)
                file.write(values * (random.random(values.shape) > 0.05), 1, window)
    return paths


def write_zones(path, count, side):
    """Cells that tile the map, with a vertex every eighth of their usual width."""
    frame = shapely.box(LEFT, TOP - STEP * side, LEFT + STEP * side, TOP)
    seeds = np.array([LEFT, TOP]) + np.random.default_rng(0).random((count, 2)) * [STEP * side, -STEP * side]
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(seeds), extend_to=frame))
    cells = shapely.segmentize(shapely.intersection(cells, frame), STEP * side / math.sqrt(count) / 8)
    pyogrio.raw.write(path, shapely.to_wkb(cells), [], [], crs=CRS, geometry_type="Polygon")
    return seeds


def by_exactextract(paths, zones, strategy):
    """(dates, zones, statistics), and the processor seconds that took."""
    from exactextract import exact_extract

    begun, names = time.process_time(), [name.replace("std", "stdev") for name in STATISTICS]
    shapes = shapely.from_wkb(pyogrio.raw.read(zones)[2])
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {}} for shape in shapes
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such features have no CRS.
        table = exact_extract(list(map(str, paths)), features, names, strategy=strategy, output="pandas")
    prefixes = [f"{path.stem}_" for path in paths] if len(paths) > 1 else [""]
    found = np.array([table[[prefix + name for name in names]].to_numpy(float) for prefix in prefixes])
    return found, time.process_time() - begun


def warm_up(_):
    """The peer's imports are not timed. The wait lets every process take one of these calls."""
    import exactextract  # noqa: F401
    import pandas  # noqa: F401

    time.sleep(1)


def zonal(folder, options):
    paths, zones = write_scenes(folder / "scenes", options.dates, options.side), folder / "zones.gpkg"
    write_zones(zones, options.polygons, options.side)
    job = {"params": {"zones": zones}, "device": options.device}
    headrace.run("zonal", paths[:2], folder / "warm", **job)
    wait_for_kernels()
    runs = []
    for number in range(options.repeats):
        os.utime(paths[0])  # The index of the files is then made again.
        begun, processor = time.perf_counter(), time.process_time()
        result = headrace.run("zonal", paths, folder / f"out{number}", **job)
        runs.append({"wall": time.perf_counter() - begun, "processor": time.process_time() - processor})
    table, ours = result.table(), {kind: float(np.median([run[kind] for run in runs])) for kind in runs[0]}

    strategy = min(STRATEGIES, key=lambda each: by_exactextract(paths[:2], zones, each)[1])
    cores = min(options.processes or len(os.sched_getaffinity(0)), len(paths))
    shares = [list(share) for share in np.array_split(paths, cores)]
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        list(pool.map(warm_up, range(cores)))
        begun = time.perf_counter()
        found, seconds = zip(
            *pool.map(by_exactextract, shares, [zones] * cores, [strategy] * cores), strict=True
        )
        theirs = {"wall": time.perf_counter() - begun, "processor": sum(seconds)}
    expected = np.concatenate(found).reshape(-1, len(STATISTICS))
    actual = np.stack([table[name].to_numpy() for name in STATISTICS], axis=1)
    np.testing.assert_allclose(actual[:, :4], expected[:, :4], 1e-5, 1e-4)  # Its shares are float32.
    other_extremes = int((actual[:, 4:] != expected[:, 4:]).any(axis=1).sum())
    assert other_extremes <= len(actual) / 1000, "only a pixel that is barely touched may differ"
    print(
        f"zonal on {options.device}: {options.polygons:,} polygons, {options.dates} dates of {options.side}²"
    )
    print(f"  exactextract is {strategy}, in {cores} processes; {other_extremes} rows have other extremes")
    for kind in ours:
        lead = theirs[kind] / ours[kind]
        print(
            f"  {kind} seconds: headrace {ours[kind]:.2f}, exactextract {theirs[kind]:.2f}, lead {lead:.1f}"
        )
    print(f"  lead in wall time over exactextract on one core: {theirs['processor'] / ours['wall']:.1f}")
    return {"headrace": ours, "exactextract": theirs}


def memory(folder, options):
    peaks = {}
    for side in (options.side, round(options.side * math.sqrt(10))):
        place = folder / str(side)
        write_scenes(place / "scenes", options.memory_dates, side)
        seeds = write_zones(place / "zones.gpkg", options.polygons, side)
        np.savetxt(place / "points.csv", seeds, "%.2f", ",", header="x,y", comments="")
        run = f"headrace.run({{!r}}, 'scenes', {{!r}}, params={{!r}}, device={options.device!r}, batch_size='8MiB')"
        calls = {
            "zonal": run.format("zonal", "zonal", {"zones": "zones.gpkg"}),
            "sample": run.format("sample", "sample", {"points": "points.csv", "crs": CRS}),
            "export .tif": "headrace.export('scenes', 'map.tif')",
            "export .nc": "headrace.export('scenes', 'map.nc')",
        }
        for name, call in calls.items():
            # The first command on the smaller map may compile, and so it runs twice.
            for again in ("", ", overwrite=True")[: 1 if peaks.get(name) or "export" in name else 2]:
                script = PEAK.format(call=f"{call[:-1]}{again})")
                kibibytes = subprocess.check_output([sys.executable, "-c", script], cwd=place)
            peaks.setdefault(name, []).append(1024 * int(kibibytes))
    for name, (small, large) in peaks.items():
        print(f"{name}: peak memory {format_bytes(small)}; at ten times the area {format_bytes(large)}")
    return peaks


JOBS = {"zonal": zonal, "memory": memory}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--polygons", type=int, default=10_000)
    parser.add_argument("--dates", type=int, default=100)
    parser.add_argument(
        "--repeats", type=int, default=3, help="of headrace's run, of which the median counts"
    )
    parser.add_argument("--memory-dates", type=int, default=4)
    parser.add_argument("--side", type=int, default=4096, help="of the map, in pixels")
    parser.add_argument("--processes", type=int, help="for exactextract; by default one for each core")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args(arguments)
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        return {name: JOBS[name](Path(folder, name), options) for name in options.jobs}


if __name__ == "__main__":
    main()
