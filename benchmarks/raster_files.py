"""`composite` of COGs and of NetCDF-4 files, from the files to a stored answer, beside xarray with Dask.

python -m benchmarks.raster_files [cog] [netcdf] [--device cpu] [--size 3GiB] [--folder DIR]

The files are generated, compressed with deflate, and in the page cache. xarray writes the same types, codec and
chunks as headrace, syncs them too, and gets the best of Dask's threads and processes on all cores. The two
results are compared before any figure is printed.

On a GPU the figures are wall times in a warm process. On the CPU they are the processor time and the peak memory
of a new process, in which headrace has to index the files. Memory is also taken at a tenth of the scenes.
"""

import argparse
import json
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

from headrace.sources.compiling import compile_loops
from headrace.units import format_bytes, format_rate, parse_bytes

DATES = {"cog": 100, "netcdf": 200}
VALUE_BYTES = {"cog": 2, "netcdf": 4}
STEPS_PER_FILE = {"cog": 1, "netcdf": 4}
DISTINCT_FILES = 8
TILE = 512
STATISTICS = ("median", "mean", "min", "max", "count")


def landscape(random, side, noise):
    """Smooth hills with noise, and a tenth of the pixels in square gaps."""
    wave = np.sin(np.arange(side, dtype="f4") / 300 + random.random())
    values = wave * wave[:, None] + noise * random.standard_normal((side, side), "f4")
    gaps = random.random((side // 16, side // 16)) < 0.1
    return values, gaps.repeat(16, 0).repeat(16, 1)


def write_cog(path, side, seed):
    import rasterio

    values, gaps = landscape(np.random.default_rng(seed), side, 0.03)
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
    layout = {"compress": "deflate", "predictor": "YES", "blocksize": TILE, "overviews": "NONE"}
    with rasterio.open(path, "w", "COG", side, side, 1, dtype="uint16", nodata=0, **grid, **layout) as file:
        file.write(np.where(gaps, 0, 3000 + 1500 * values).astype("u2"), 1)


def write_netcdf(path, side, seed):
    import netCDF4

    random, tile = np.random.default_rng(seed), min(TILE, side)
    with netCDF4.Dataset(path, "w") as file:
        for name, size in (("time", STEPS_PER_FILE["netcdf"]), ("y", side), ("x", side)):
            file.createDimension(name, size)
            file.createVariable(name, "f8", (name,))[:] = np.arange(size)
        file["time"].units = "days since 2001-01-01"
        layout = {"zlib": True, "shuffle": True, "chunksizes": (1, tile, tile), "fill_value": 1e20}
        variable = file.createVariable("v", "f4", ("time", "y", "x"), **layout)
        for step in range(len(variable)):
            values, gaps = landscape(random, side, 0.03)
            variable[step] = np.where(gaps, 1e20, 280 + 15 * values)


def generate(folder, kind, side, dates):
    """The first files are distinct, and the others are copies of them with later dates."""
    import netCDF4

    folder.mkdir()
    steps, suffix = STEPS_PER_FILE[kind], "tif" if kind == "cog" else "nc"
    paths = [folder / f"v_{date(2001, 1, 1) + timedelta(day)}.{suffix}" for day in range(0, dates, steps)]
    distinct = paths[:DISTINCT_FILES]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        write = write_cog if kind == "cog" else write_netcdf
        list(pool.map(write, distinct, [side] * len(distinct), range(len(distinct))))
    for number, path in enumerate(paths):
        if path not in distinct:
            shutil.copy(distinct[number % len(distinct)], path)
        if kind == "netcdf":
            with netCDF4.Dataset(path, "a") as file:
                file["time"][:] = number * steps + np.arange(steps)
    os.sync()
    return paths


def with_xarray(kind, files, model, out):
    import xarray as xr

    from benchmarks.ecology_jobs import write_like

    paths = sorted(Path(files).iterdir())
    if kind == "cog":
        import rioxarray

        chunks = {"y": TILE, "x": 2 * TILE}
        scenes = [rioxarray.open_rasterio(path, masked=True, chunks=chunks, lock=False)[0] for path in paths]
        values = xr.concat(scenes, "time", coords="minimal", compat="override", join="override")
    else:
        same_grid = {"coords": "minimal", "compat": "override", "join": "override", "data_vars": "minimal"}
        chunks = {"time": -1, "y": TILE, "x": TILE}
        values = xr.open_mfdataset(paths, chunks=chunks, combine="nested", concat_dim="time", **same_grid).v
    values = values.chunk(time=-1)
    result = xr.Dataset({name: getattr(values, name)("time") for name in STATISTICS})
    shutil.rmtree(out, ignore_errors=True)
    with warnings.catch_warnings(action="ignore"):
        write_like(result.drop_vars(list(result.coords)), Path(model), Path(out))


def with_headrace(workload, files, out, device, **settings):
    import headrace

    return headrace.run(workload, files, out, params={"variable": "v"}, device=device, **settings).card


def check_equal(ours, theirs):
    import zarr

    for name in STATISTICS:
        found, expected = (zarr.open_array(Path(store, name), mode="r")[:] for store in (ours, theirs))
        np.testing.assert_allclose(found, expected, rtol=1e-5 if name == "mean" else 1e-7)


def seconds_of(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def in_new_process(function, *arguments):
    """Its processor seconds and peak bytes."""
    script = (
        f"from benchmarks.raster_files import *; {function.__name__}(*{list(map(str, arguments))}); report()"
    )
    with tempfile.TemporaryDirectory() as home:
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"HEADRACE_HOME": home}
        )
    return json.loads(printed.splitlines()[-1])


def report():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(json.dumps([usage.ru_utime + usage.ru_stime, 1024 * int(peak_kib)]))


def on_the_cpu(kind, files, folder, size_bytes, options):
    tenth, paths = folder / "tenth", sorted(files.iterdir())
    tenth.mkdir()
    for path in paths[: max(len(paths) // 10, 2)]:
        os.link(path, tenth / path.name)
    in_new_process(with_headrace, "stats", tenth, folder / "compiling", "cpu")
    ours = in_new_process(with_headrace, "composite", files, folder / "ours", "cpu")
    theirs = in_new_process(with_xarray, kind, files, folder / "ours/composite.zarr", folder / "theirs")
    check_equal(folder / "ours/composite.zarr", folder / "theirs")
    peaks = [
        in_new_process(with_headrace, "stats", some, f"{some} stats", "cpu")[1] for some in (tenth, files)
    ]
    print(f"  headrace {ours[0]:.1f} processor seconds, {format_bytes(ours[1])} at its peak")
    print(
        f"  xarray {theirs[0]:.1f} processor seconds, {format_bytes(theirs[1])}; {theirs[0] / ours[0]:.1f}x"
    )
    print("  peak of stats on a tenth of the scenes {}, on all {}".format(*map(format_bytes, peaks)))
    return {"headrace": ours, "xarray": theirs, "stats_peak_bytes": peaks}


def on_a_gpu(kind, files, folder, size_bytes, options):
    from distributed import Client

    def timed(label, is_indexed=True, **settings):
        seconds = []
        for repeat in range(1 + options.repeats):  # The first compiles, and pins memory.
            out = folder / f"{label} {repeat}"
            os.environ["HEADRACE_HOME"] = str(folder / "home" if is_indexed else f"{out} home")
            took, card = seconds_of(with_headrace, "composite", files, out, options.device, **settings)
            seconds.append(took)
        figures[label] = median = statistics.median(seconds[1:])
        route, spread = (
            card["passes"][0]["inputs"][0]["route"],
            f"{min(seconds[1:]):.2f} to {max(seconds[1:]):.2f}",
        )
        rate = format_rate(size_bytes / median)
        print(
            f"  {label}: {median:.2f} s ({spread}), {rate}, on the {route}, limited by {card['bottleneck']}"
        )
        return out / "composite.zarr"

    figures = {}
    timed("headrace, decoding on the host", decode="host")
    timed("headrace, indexing the files first", is_indexed=False)
    ours = timed("headrace")
    job = kind, files, ours, folder / "theirs"
    figures["xarray, threads"] = seconds_of(with_xarray, *job)[0]
    check_equal(ours, folder / "theirs")
    cores = len(os.sched_getaffinity(0))
    with Client(n_workers=cores, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        client.run(exec, "import rioxarray, netCDF4, zarr", {})
        figures["xarray, processes"] = seconds_of(with_xarray, *job)[0]
    peers = {label: seconds for label, seconds in figures.items() if label.startswith("xarray")}
    for label, seconds in peers.items():
        print(f"  {label}: {seconds:.2f} s, {format_rate(size_bytes / seconds)}")
    leads = (
        min(peers.values()) / figures[label] for label in ("headrace", "headrace, indexing the files first")
    )
    print("  {:.1f}x the faster of them; {:.1f}x with indexing".format(*leads))
    return figures


def main(arguments=None):
    from headrace.devices.machine import find_machine

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", help="cog, netcdf, or by default both")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--size", type=parse_bytes, default="3GiB", help="decoded, and rounded to whole tiles"
    )
    parser.add_argument("--dates", type=int, help=f"by default {DATES}")
    parser.add_argument("--repeats", type=int, default=3, help="of headrace on a GPU")
    parser.add_argument("--folder", help="where to put the files and the results")
    options, figures = parser.parse_args(arguments), {}
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    machine = find_machine(options.device)
    print(f"{machine.name}, {machine.cores} cores; generated data")
    for kind in options.kinds or DATES:
        dates = options.dates or DATES[kind]
        side = round((options.size / dates / VALUE_BYTES[kind]) ** 0.5 / TILE) * TILE or 64
        size_bytes = dates * side**2 * VALUE_BYTES[kind]
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            paths = generate(Path(folder, "files"), kind, side, dates)
            ratio = size_bytes / sum(path.stat().st_size for path in paths)
            shape = f"{dates} dates of {side} x {side}"
            print(
                f"{kind}: {len(paths)} files, {shape}, {format_bytes(size_bytes)}, compressed {ratio:.2f} times"
            )
            measure = on_the_cpu if machine.kind == "cpu" else on_a_gpu
            figures[kind] = measure(kind, Path(folder, "files"), Path(folder), size_bytes, options)
    return figures


if __name__ == "__main__":
    main()
