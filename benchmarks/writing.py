"""Jobs that write maps, beside what the cores can compress and what the folder can take, in one run.

python -m benchmarks.writing [--folders /dev/shm /scratch] [--device cpu]

Rates are bytes of results, before compression, per second. headrace is timed over whole `headrace.run` calls on
generated bands in the page cache. The limits are measured on the chunks and files that it wrote.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr
import zstandard

import headrace
from benchmarks.ecology_jobs import CUBE, generate, reflectance
from benchmarks.limits import chunk_files
from headrace.devices.host import usable_cores
from headrace.devices.machine import find_machine
from headrace.kernels import wait_for_kernels
from headrace.sources.compiling import compile_loops
from headrace.storage.writing.creation import ZSTD_LEVEL
from headrace.units import GiB, format_bytes, parse_bytes

JOBS = {"ndvi": {}, "focal": {"variable": "nir"}}
SAMPLE_CHUNKS = 32


def compressing_rate(arrays, seconds):
    """With a thread on each core, which compresses the results' chunks as the writers do, and keeps nothing."""
    places = [(array, place) for array in arrays for place in np.ndindex(*array.cdata_shape)]
    picks = np.random.default_rng(0).permutation(len(places))[:SAMPLE_CHUNKS]
    chunks = [places[pick][0].blocks[places[pick][1]].tobytes() for pick in picks]
    ready = threading.Barrier(usable_cores())

    def compress(number):
        compressor, done_bytes = zstandard.ZstdCompressor(ZSTD_LEVEL), 0
        ready.wait()
        start = time.perf_counter()
        while time.perf_counter() - start < seconds:
            number += 1
            compressor.compress(chunks[number % len(chunks)])
            done_bytes += len(chunks[number % len(chunks)])
        return done_bytes / (time.perf_counter() - start)

    with ThreadPoolExecutor(usable_cores()) as threads:
        return sum(threads.map(compress, range(usable_cores())))


def storing_seconds(files, folder):
    """To write and flush as many files of the same sizes from memory, with two threads for each core."""
    sizes = [path.stat().st_size for path in files]
    content = memoryview(max(files, key=lambda path: path.stat().st_size).read_bytes())
    folder.mkdir()

    def store(number):
        with (folder / str(number)).open("wb", buffering=0) as file:
            file.write(content[: sizes[number]])
            os.fsync(file.fileno())

    with ThreadPoolExecutor(2 * usable_cores()) as threads:
        start = time.perf_counter()
        list(threads.map(store, range(len(files))))
        seconds = time.perf_counter() - start
    shutil.rmtree(folder)
    return seconds


def check(name, store, result):
    """A corner of the result against NumPy."""
    red, nir = (zarr.open_array(store / band)[-1, -3:, -3:] * 1e-4 - 0.1 for band in ("red", "nir"))
    expected = ((nir - red) / (nir + red))[1, 1] if name == "ndvi" else nir.mean()
    found = zarr.open_array(result / ("ndvi" if name == "ndvi" else "mean"))[-1, -2, -2]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def measure(name, store, folder, options):
    out, seconds, stored_seconds = folder / "out", [], []
    result = out / f"{name}.zarr"
    for repeat in range(1 + options.repeats):
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        start = time.perf_counter()
        card = headrace.run(name, store, out, params=JOBS[name], device=options.device).card
        if not repeat:
            wait_for_kernels()
        else:
            seconds.append(time.perf_counter() - start)
            files = [file for array in card["workloads"][0]["arrays"] for file in chunk_files(result / array)]
            stored_seconds.append(storing_seconds(files, folder / "limit"))
    check(name, store, result)
    arrays = [zarr.open_array(result / array) for array in card["workloads"][0]["arrays"]]
    size_bytes = sum(array.nbytes for array in arrays)
    return {
        "bytes": size_bytes,
        "headrace": size_bytes / statistics.median(seconds),
        "compressing": compressing_rate(arrays, options.seconds),
        "storing": size_bytes / statistics.median(stored_seconds),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--folders", nargs="+", default=["/dev/shm", tempfile.gettempdir()], help="to write in"
    )
    parser.add_argument("--inputs", help="the folder in which the bands are made")
    parser.add_argument("--size", type=parse_bytes, default=2 * GiB, help="of each band")
    parser.add_argument("--chunk", type=int, default=1024, help="the side of a chunk, in pixels")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing the compressor")
    options, figures = parser.parse_args(arguments), {}
    machine = find_machine(options.device)
    compile_loops()
    print(f"{machine.name}, {machine.cores} cores; generated bands of {format_bytes(options.size)}")
    with tempfile.TemporaryDirectory(dir=options.inputs) as inputs:
        store, dates = Path(inputs, "in.zarr"), max(options.size // (2 * 64 * options.chunk**2), 1)
        packing = {"scale_factor": 1e-4, "add_offset": -0.1, "_FillValue": 0}
        for band in ("red", "nir"):
            generate(
                store, band, CUBE, (1, options.chunk, options.chunk), (dates, 8, 8), reflectance, **packing
            )
        for place in options.folders:
            for name in options.jobs:
                with tempfile.TemporaryDirectory(dir=place) as folder:
                    found = figures[name, place] = measure(name, store, Path(folder), options)
                limits = ", ".join(
                    f"{found['headrace'] / found[limit]:.0%} of {limit} ({found[limit] / 1e9:.2f})"
                    for limit in ("compressing", "storing")
                )
                rate = f"{format_bytes(found['bytes'])} at {found['headrace'] / 1e9:.2f} GB/s"
                print(f"{name} to {place}: {rate}, {limits}", flush=True)
    return figures


if __name__ == "__main__":
    main()
