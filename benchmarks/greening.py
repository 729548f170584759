"""From COGs with a cloud band to the trend of yearly median NDVI: the whole command, beside xarray with Dask.

python -m benchmarks.greening [--device cpu] [--side 6144] [--dates 200] [--folder DIR]

Each generated scene is one deflate COG with the bands red, nir and qa, in the page cache. Each side is a new
process, timed from its start to its end, in which headrace has to index the files. xarray computes the Theil-Sen
slope alone, with NumPy on whole blocks, where headrace gives seven maps. It writes the same type, codec and chunks,
syncs them too, and on a GPU's host gets the best of Dask's threads and processes on all cores. The two slopes are
compared before xarray's time is printed.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import date, timedelta
from pathlib import Path

import numpy as np

BANDS = ("red", "nir", "qa")
CLOUD_BIT = 3
YEARS = 10
DISTINCT_FILES = 23
"""A prime, so that each year has another set of them."""
TILE = 512
SCHEDULERS = ("threads", "processes")


def write_scene(path, side, seed):
    import rasterio

    from benchmarks.raster_files import landscape

    random = np.random.default_rng(seed)
    (hills, gaps), (other_hills, clouds) = (landscape(random, side, 0.03) for _ in range(2))
    red, nir = (np.where(gaps, 0, values) for values in (1000 + 500 * hills, 3000 + 1500 * other_hills))
    qa = 64 + ((clouds | clouds.T | clouds[::-1]) << CLOUD_BIT)
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 5_000_000)}
    layout = {"compress": "deflate", "predictor": "YES", "blocksize": TILE, "overviews": "NONE"}
    with rasterio.open(path, "w", "COG", side, side, 3, dtype="uint16", nodata=0, **grid, **layout) as file:
        file.write(np.uint16([red, nir, qa]))
        file.descriptions = BANDS


def generate(folder, side, dates):
    """The first files are distinct, and the others are hard links to them, with later dates."""
    folder.mkdir()
    days = [date(2001, 1, 5) + timedelta(number * 365 * YEARS // dates) for number in range(dates)]
    paths = [folder / f"scene_{day}.tif" for day in days]
    distinct = paths[:DISTINCT_FILES]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(write_scene, distinct, [side] * len(distinct), range(len(distinct))))
    for number, path in list(enumerate(paths))[len(distinct) :]:
        os.link(distinct[number % len(distinct)], path)
    os.sync()
    return paths


def theil_sen(values, years):
    """The median of the pairwise slopes along the last axis."""
    early, late = np.triu_indices(len(years), 1)
    with warnings.catch_warnings(action="ignore"):
        return np.nanmedian((values[..., late] - values[..., early]) / (years[late] - years[early]), axis=-1)


def with_xarray(files, model, out, scheduler, chunk_side):
    import rioxarray
    import xarray as xr

    from benchmarks.ecology_jobs import write_like

    if scheduler == "processes":
        from distributed import Client

        cores = len(os.sched_getaffinity(0))
        client = Client(n_workers=cores, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    paths, chunks = sorted(Path(files).iterdir()), {"band": -1, "y": chunk_side, "x": chunk_side}
    scenes = [rioxarray.open_rasterio(path, chunks=chunks, lock=False) for path in paths]
    cube = xr.concat(scenes, "time", coords="minimal", compat="override", join="override")
    cube = cube.assign_coords(time=np.array([path.stem.removeprefix("scene_") for path in paths], "M8[ns]"))
    red, nir, qa = (cube.isel(band=band, drop=True) for band in range(3))
    is_clear = (qa & 1 << CLOUD_BIT == 0) & (red != 0) & (nir != 0)
    red, nir = red.astype("f4"), nir.astype("f4")
    yearly = ((nir - red) / (nir + red)).where(is_clear).resample(time="YS").median().chunk(time=-1)
    years = np.float32((yearly.time - yearly.time[0]) / np.timedelta64(1, "D") / 365.25)
    how = {"input_core_dims": [["time"]], "dask": "parallelized", "output_dtypes": ["f4"]}
    slope = xr.apply_ufunc(theil_sen, yearly, kwargs={"years": years}, **how)
    shutil.rmtree(out, ignore_errors=True)
    write_like(xr.Dataset({"slope": slope.drop_vars(list(slope.coords))}), Path(model), Path(out))
    if scheduler == "processes":
        client.close()


def timed(command, **environment):
    """The wall seconds and the processor seconds of a command, with those of the processes that it waited for."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=os.environ | environment, capture_output=True
    )
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == 0, done.stderr.decode()
    return {"wall": seconds, "processor": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime}


def time_headrace(folder, options, *flags):
    """The median of some commands, after one that compiles what a first command after an install compiles."""
    params = ["mask=qa", f"drop_bits={CLOUD_BIT}", "period=year", "statistics=median"]
    command = ["-m", "headrace", "run", "ndvi,composite,trend", folder / "scenes", "--chain", *flags]
    command += ["--out", folder / "ours", "--device", options.device, *(f"--param={each}" for each in params)]
    runs = []
    for _ in range(1 + options.repeats):
        for stale in ("ours", "home/rasters"):
            shutil.rmtree(folder / stale, ignore_errors=True)
        runs.append(timed(command, HEADRACE_HOME=str(folder / "home")))
    return {key: statistics.median(run[key] for run in runs[1:]) for key in runs[0]}


def time_xarray(folder, scheduler, chunk_side):
    import zarr

    ours, theirs = folder / "ours" / "trend.zarr", folder / "theirs"
    arguments = [*map(str, (folder / "scenes", ours, theirs)), scheduler, chunk_side]
    times = timed(
        ["-Wignore", "-c", f"from benchmarks.greening import with_xarray; with_xarray(*{arguments})"]
    )
    found, expected = (zarr.open_array(store / "slope", mode="r")[:] for store in (ours, theirs))
    assert np.isfinite(expected).mean() > 0.9
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)
    return times


def main(arguments=None):
    import headrace
    from headrace.devices.machine import find_machine
    from headrace.sources.compiling import compile_loops
    from headrace.units import format_bytes

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", type=int, default=6144, help="of a scene, in pixels; a multiple of 16")
    parser.add_argument("--dates", type=int, default=200, help=f"spread over {YEARS} years")
    parser.add_argument("--repeats", type=int, default=3, help="of headrace's command")
    parser.add_argument("--schedulers", nargs="+", choices=SCHEDULERS, help="of Dask")
    parser.add_argument("--chunk", type=int, default=2 * TILE, help="the side of xarray's chunks")
    parser.add_argument("--prefect", action="store_true", help="also time the command without --direct")
    parser.add_argument("--folder", help="where to put the files and the results")
    options, figures = parser.parse_args(arguments), {}
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    machine = find_machine(options.device)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, size_bytes = Path(name), options.dates * options.side**2 * len(BANDS) * 2
        stored_bytes = sum(
            path.stat().st_size for path in generate(folder / "scenes", options.side, options.dates)
        )
        print(
            f"{machine.name}, {machine.cores} cores; {options.dates} generated scenes of {options.side} x "
            f"{options.side}, {format_bytes(size_bytes)}, compressed {size_bytes / stored_bytes:.2f} times"
        )

        def note(label, times):
            figures[label] = times
            print(f"  {label}: {times['wall']:.2f} s, {times['processor']:.1f} processor seconds", flush=True)

        if options.prefect:
            note("headrace", time_headrace(folder, options))
        note("headrace --direct", time_headrace(folder, options, "--direct"))
        card = headrace.Result.open(folder / "ours").card
        print(
            f"  The last run began to read after {card['startup_seconds']:.2f} s, decoded on the "
            f"{card['passes'][0]['inputs'][0]['route']}, and was limited by {card['bottleneck']}."
        )
        for scheduler in options.schedulers or (["threads"] if machine.kind == "cpu" else SCHEDULERS):
            note(f"xarray, {scheduler}", time_xarray(folder, scheduler, options.chunk))
    clock = "processor" if machine.kind == "cpu" else "wall"
    best = min(times[clock] for label, times in figures.items() if label.startswith("xarray"))
    for label in (label for label in figures if label.startswith("headrace")):
        print(f"  {label}: {best / figures[label][clock]:.1f}x in {clock} time")
    return figures


if __name__ == "__main__":
    main()
