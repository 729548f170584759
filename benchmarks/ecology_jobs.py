"""Whole raster jobs, store to store, on generated data in the page cache.

python -m benchmarks.ecology_jobs [ndvi] [composite] [convolve] [--device cpu] [--folder DIR]

ndvi and composite stand beside the same job in xarray with Dask on all cores, which writes the same types, codec
and chunks, and syncs them too; headrace's time is its second run's.
convolve runs over (5000, 47, 47, 47) float32 within a 1 GiB device budget.
"""

import argparse
import os
import shutil
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import scipy.ndimage
import xarray as xr
import zarr

import headrace
from headrace.sources.compiling import compile_loops
from headrace.storage.writing.creation import compressors
from headrace.storage.writing.durable import sync_tree
from headrace.units import GiB, format_bytes, format_rate

DISTINCT_CHUNKS = 4
CUBE = ("time", "y", "x")
TAPS = [0.05, 0.1, 0.2, 0.35, 0.15, 0.1, 0.05]


def generate(store, name, dims, chunks, grid, chunk_values, **attrs):
    """An array of `grid` chunks, which are copies of a few that `chunk_values(random, chunks)` makes."""
    random, places = np.random.default_rng(list(name.encode())), list(np.ndindex(*grid))
    first = [chunk_values(random, chunks) for _ in places[:DISTINCT_CHUNKS]]
    array = zarr.open_group(store, mode="a").create_array(
        name,
        shape=np.multiply(chunks, grid).tolist(),
        chunks=chunks,
        dtype=first[0].dtype,
        compressors=compressors(),
        dimension_names=dims,
        attributes=attrs,
    )
    for place, values in zip(places, first, strict=False):
        array.blocks[place] = values
    files = [Path(store, name, "c", *map(str, place)) for place in places]
    for folder in {file.parent for file in files}:
        folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda i: shutil.copy(files[i % len(first)], files[i]), range(len(first), len(files))))
    sync_tree(Path(store, name))
    return array.nbytes


def reflectance(random, shape):
    return random.normal(3000, 400, shape).astype(np.uint16)


def clouds(random, shape):
    return (
        (random.random((shape[0], shape[1] // 8, shape[2] // 8)) < 0.3).repeat(8, 1).repeat(8, 2).view("u1")
    )


def ndvi_job(store, tiny):
    chunks, grid = ((1, 32, 32), (2, 2, 2)) if tiny else ((1, 1024, 1024), (8, 8, 8))
    packing = {"scale_factor": 1e-4, "add_offset": -0.1, "_FillValue": 0}
    size = sum(generate(store, band, CUBE, chunks, grid, reflectance, **packing) for band in ("red", "nir"))
    return size, {}, lambda data: xr.Dataset({"ndvi": (data.nir - data.red) / (data.nir + data.red)})


def composite_job(store, tiny):
    chunks, grid = ((4, 32, 32), (2, 2, 2)) if tiny else ((8, 512, 512), (8, 4, 8))
    size = generate(store, "nir", CUBE, chunks, grid, reflectance, scale_factor=1e-4, _FillValue=0)
    size += generate(store, "cloud", CUBE, chunks, grid, clouds)

    def with_xarray(data):
        clear = data.nir.where(data.cloud == 0)
        return xr.Dataset({s: getattr(clear, s)("time") for s in ("median", "mean", "min", "max", "count")})

    return size, {"variable": "nir", "mask": "cloud"}, with_xarray


def timed_run(name, store, params, runs, **settings):
    """The last of some runs in this process: its seconds, result store and card."""
    for out in (store.with_name(f"run{number}") for number in range(runs)):
        began = time.perf_counter()
        card = headrace.run(name, store, out=out, params=params, **settings).card
        seconds = time.perf_counter() - began
    return seconds, out / f"{name}.zarr", card


def write_like(result, model, out):
    """Write an xarray result with the types, chunks and codecs of the store `model`, and sync it."""
    encoding = {}
    for name, variable in result.items():
        array = zarr.open_array(model / name, mode="r")
        lengths = dict(zip(variable.dims, array.shards or array.chunks, strict=True))
        result[name] = variable.astype(array.dtype).chunk(lengths)
        encoding[name] = {"chunks": array.chunks, "shards": array.shards, "compressors": array.compressors}
    result.to_zarr(out, encoding=encoding, consolidated=False)
    sync_tree(out)


def beside_xarray(name, make_job, folder, options):
    store, theirs = folder / "in.zarr", folder / "xarray.zarr"
    size, params, with_xarray = make_job(store, options.tiny)
    seconds, ours, card = timed_run(name, store, params, 2, device=options.device)
    opened = xr.open_zarr(store, consolidated=False)
    corner = {"y": slice(-64, None), "x": slice(-64, None)}
    expected = with_xarray(opened.isel(corner)).compute()  # which also warms xarray and Dask
    xr.testing.assert_allclose(xr.open_zarr(ours, consolidated=False).isel(corner), expected, atol=1e-6)
    began = time.perf_counter()
    write_like(with_xarray(opened), ours, theirs)
    baseline = time.perf_counter() - began
    print(
        f"{name}, {format_bytes(size)}: {seconds:.3g} s, {format_rate(size / seconds)}, limited by "
        f"{card['bottleneck']}; xarray with Dask {baseline:.3g} s; {baseline / seconds:.1f}x"
    )
    return card


def convolve_within_budget(folder, options):
    store, (chunks, count) = (
        folder / "in.zarr",
        ((2, 9, 9, 9), 3) if options.tiny else ((10, 47, 47, 47), 500),
    )
    size = generate(
        store, "v", tuple("nzyx"), chunks, (count, 1, 1, 1), lambda r, shape: r.random(shape, "f4")
    )
    params = {"weights": dict.fromkeys("zyx", TAPS)}
    seconds, ours, card = timed_run("convolve", store, params, 1, device=options.device, device_memory="1GiB")
    expected = zarr.open_array(store / "v", mode="r")[-1]
    for axis in range(3):
        expected = scipy.ndimage.convolve1d(expected, TAPS, axis)
    np.testing.assert_allclose(zarr.open_array(ours / "v", mode="r")[-1], expected, rtol=1e-6)
    assert card["peak_device_bytes"] <= GiB
    print(
        f"convolve on three axes, {format_bytes(size)}: {seconds:.3g} s for one run; "
        f"peak device memory {format_bytes(card['peak_device_bytes'])}"
    )
    return card


def main(arguments=None):
    jobs = {
        "ndvi": lambda *how: beside_xarray("ndvi", ndvi_job, *how),
        "composite": lambda *how: beside_xarray("composite", composite_job, *how),
        "convolve": convolve_within_budget,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(jobs)}; by default all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--folder", help="where to put the stores, which take up to 8 GiB")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark itself")
    options, cards = parser.parse_args(arguments), {}
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    for name in options.jobs or jobs:
        with (
            tempfile.TemporaryDirectory(dir=options.folder) as folder,
            warnings.catch_warnings(action="ignore"),
        ):
            cards[name] = jobs[name](Path(folder), options)
    print(f"Generated data; {os.cpu_count()} cores; {cards[name]['hardware']}")
    return cards


if __name__ == "__main__":
    main()
