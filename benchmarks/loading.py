"""Zarr to the device: headrace beside the machine's limits and the peers, on generated stores, in one run.

Rates are decoded input bytes per second. headrace is timed over whole `headrace.run("stats", ...)` calls at
default settings, results and report included. A peer is timed without opening the store or pinning its
buffers, at the best of four settings, on as much of the store as it reads in `--seconds`.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import headrace
from benchmarks import limits
from benchmarks.peers import PEERS, Target
from benchmarks.stores import BLOCK_BYTES, KINDS, make_kind
from headrace.devices.machine import find_machine
from headrace.jit.background import wait_for_compilers
from headrace.kernels import wait_for_kernels
from headrace.units import GiB, KiB, MiB, format_bytes, parse_bytes

PEER_SETTINGS = [(16 * MiB, 16), (32 * MiB, 6), (64 * MiB, 12), (256 * MiB, 3)]
"""Batch bytes, and batches in flight."""
STORE_BYTES = {"cuda": 32 * GiB, "cpu": GiB}
"""Enough for a run of half a second."""
UNCACHED_BYTES = 4 * GiB


def spread(rates):
    return {"median": statistics.median(rates), "min": min(rates), "max": max(rates)}


def time_run(store, block, size_bytes, device, out, **settings):
    """The rate of one whole run, whose result is checked against NumPy's."""
    shutil.rmtree(out, ignore_errors=True)
    start = time.perf_counter()
    result = headrace.run("stats", store, out, device=device, **settings)
    seconds = time.perf_counter() - start
    wait_for_compilers()  # Slower routes serve meanwhile, and would be timed in the next run.
    wait_for_kernels()
    (row,) = result.table().to_pylist()
    assert row["count"] * block.itemsize == size_bytes == result.card["input_bytes"]
    assert (row["min"], row["max"]) == (block.min(), block.max())
    assert math.isclose(row["mean"], block.mean(dtype=np.float64), rel_tol=1e-10)
    return size_bytes / seconds, result.card


def time_batches(store, size_bytes, target, device):
    start = time.perf_counter()
    for batch in headrace.batches(store, device=device, reuse=True):
        target.consume(batch.data)
    target.wait()
    return size_bytes / (time.perf_counter() - start)


def time_peer(peer, store, block, size_bytes, target, options):
    def timed(batch_bytes, depth, guess, check=False):
        rows = min(batch_bytes, size_bytes) // block[0].nbytes
        count = min(
            max(round(guess * options.seconds / batch_bytes), 1), size_bytes // block[0].nbytes // rows
        )
        slices = [slice(i * rows, (i + 1) * rows) for i in range(count)]
        with peer(store, target, rows, depth) as read:
            start = time.perf_counter()
            for own, values in zip(slices, read(slices), strict=True):
                target.consume(values)
                if check:
                    expected = block[np.arange(own.start, own.stop) % len(block)]
                    assert (values == target.xp.asarray(expected)).all()
            target.wait()
            return count * rows * block[0].nbytes / (time.perf_counter() - start)

    timed(*PEER_SETTINGS[0], BLOCK_BYTES / options.seconds, check=True)
    guess = timed(*PEER_SETTINGS[0], 4 * BLOCK_BYTES / options.seconds)
    best = max((timed(*setting, guess), setting) for setting in PEER_SETTINGS)
    rates = [timed(*best[1], best[0]) for _ in range(options.peer_repeats)]
    return spread(rates) | {"batch_bytes": best[1][0], "in_flight": best[1][1]}


def measure_store(name, folder, target, device, options):
    store, out = folder / f"{name}.zarr", folder / "out"
    block = make_kind(name, store, options.size, options.distinct)
    os.sync()  # Write-back would compete with everything that follows.
    size_bytes = block.nbytes * round(options.size / block.nbytes)
    runs = [time_run(store, block, size_bytes, device, out) for _ in range(1 + options.repeats)]
    card = runs[-1][1]
    found = {
        "compression": card["counts"]["decoded_bytes"] / card["counts"]["stored_bytes"],
        "route": card["passes"][0]["inputs"][0]["route"],
        "waited for": {
            name: round(own / card["seconds"], 2) for name, own in card["limiting_seconds"].items()
        },
        "device memory": format_bytes(card["peak_device_bytes"]),
        "headrace": spread([rate for rate, _ in runs[1:]]),
        "headrace.batches": spread([time_batches(store, size_bytes, target, device) for _ in range(3)]),
    }
    chunks, chunk_bytes = card["passes"][0]["inputs"][0]["chunks"], KINDS[name].chunk_bytes
    if chunk_bytes < 64 * KiB:
        grid = np.ndindex(size_bytes // block[0].nbytes // chunks[0], block.shape[1] // chunks[1])
        files = [f"{store}/c/{row}/{column}" for row, column in grid]
        found["only reading the files"] = spread([limits.file_rate(files) * chunk_bytes for _ in range(3)])
    for budget in options.device_memory if target.on_gpu and name == "coordinates-zstd" else ():
        runs = [time_run(store, block, size_bytes, device, out, device_memory=budget) for _ in runs]
        assert all(card["peak_device_bytes"] <= budget for _, card in runs)
        found[f"within {format_bytes(budget)}"] = spread([rate for rate, _ in runs[1:]])
    for label in options.peers:
        if target.on_gpu or "GPU" not in label:
            try:
                found[label] = time_peer(PEERS[label], store, block, size_bytes, target, options)
            except (ImportError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
                found[label] = {"failed": f"{type(error).__name__}: {error}"[:200]}
    return found


def measure_machine(folder, target, device, size_bytes):
    """The limits, and headrace against them, on the uncompressed store."""
    store, out = folder / "limits.zarr", folder / "out"
    block = make_kind("coordinates-raw", store, size_bytes)
    size_bytes = block.nbytes * round(size_bytes / block.nbytes)
    os.sync()
    files, disk, uncached = limits.chunk_files(store), [], []
    found = {"page-cache read": spread([limits.read_rate(files) for _ in range(3)])}
    if target.on_gpu:
        found["link"] = spread([limits.link_rate(target, min(size_bytes, GiB))])
    time_run(store, block, size_bytes, device, out)  # From here on, compiled code comes from disk.
    shutil.rmtree(out)
    start = time.perf_counter()
    job = ["stats", store, "--out", out, "--direct", "--device", device]
    subprocess.run([sys.executable, "-m", "headrace", "run", *job], check=True, capture_output=True)
    found[f"seconds of a cold command on {format_bytes(size_bytes)}"] = time.perf_counter() - start
    for _ in range(2):
        limits.evict(files)
        disk.append(limits.read_rate(files))
        limits.evict(files)
        uncached.append(time_run(store, block, size_bytes, device, out)[0])
    shutil.rmtree(store)
    return found | {"uncached read": spread(disk), "headrace, uncached": spread(uncached)}


def show(label, found):
    print(label, flush=True)
    for name, value in found.items():
        if isinstance(value, dict) and "median" in value:
            value = (
                f"{value['median'] / 1e9:6.2f} GB/s ({value['min'] / 1e9:.2f} to {value['max'] / 1e9:.2f})"
            )
        print(f"  {name:24} {f'{value:6.2f}' if isinstance(value, float) else value}", flush=True)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", type=parse_bytes, help="of each store, which must fit in the page cache")
    parser.add_argument(
        "--distinct",
        type=parse_bytes,
        default=math.inf,
        help="beyond this size a store's files are hard links",
    )
    parser.add_argument("--stores", nargs="*", choices=KINDS, default=list(KINDS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--device-memory",
        nargs="*",
        type=parse_bytes,
        default=[12 * GiB, 6 * GiB, 3 * GiB],
        help="smaller budgets, for the zstd coordinates",
    )
    parser.add_argument("--limits", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seconds", type=float, default=0.25, help="of one timing of a peer")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer-repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where the stores are made, one at a time")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    machine = find_machine(options.device)
    usual_bytes = min(STORE_BYTES[machine.kind], max(machine.free_host_bytes // 2 // GiB, 1) * GiB)
    options.size = options.size or usual_bytes
    target = Target(machine.kind, max(min(size, options.size) * (depth + 1) for size, depth in PEER_SETTINGS))
    figures = {"device": machine.name, "cores": machine.cores, "store_bytes": options.size, "stores": {}}
    figures["distinct_bytes"] = min(options.size, options.distinct)
    print(f"{machine.name}, {machine.cores} cores; generated stores of {format_bytes(options.size)}")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        os.environ["HEADRACE_HOME"] = str(folder / "home")  # No saved tuning may help.
        if options.limits:
            figures["limits"] = measure_machine(
                folder, target, machine.kind, min(options.size, UNCACHED_BYTES)
            )
            show("limits", figures["limits"])
        for kind in options.stores:
            found = figures["stores"][kind] = measure_store(kind, folder, target, machine.kind, options)
            if rates := [
                found[label]["median"] for label in options.peers if "median" in found.get(label, {})
            ]:
                found["lead over the best peer"] = found["headrace"]["median"] / max(rates)
            show(kind, found)
            if options.json:
                options.json.write_text(json.dumps(figures, indent=1))
            shutil.rmtree(folder / f"{kind}.zarr")
    return figures


if __name__ == "__main__":
    main()
