"""`--each` over many small trajectories, beside one run over the same frames joined. Whole commands are timed.

python -m benchmarks.many_stores

Each trajectory repeats the 98 frames of adenylate kinase (3,341 atoms) that MDAnalysisTests ships, as XTC. The
joined run names the same files, so both index each of them. Every command starts without indexes. Without
MDAnalysis the frames are generated, and have no topology.

Each time is printed as it is taken. On a GPU, whatever would end after `--seconds` is left out.
"""

import argparse
import importlib.util
import json
import math
import os
import resource
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet

SAMPLE_FRAMES, SAMPLE_ATOMS = 98, 3341
GPU_SECONDS = 30
WORKLOADS = ("rmsd", "rg")


def make_sample(folder):
    """Gives the bytes of an XTC file, and the flags that name its topology."""
    import MDAnalysis
    from MDAnalysisTests.datafiles import DCD, PSF

    with warnings.catch_warnings(action="ignore"):
        universe = MDAnalysis.Universe(PSF, DCD)
        with MDAnalysis.Writer(str(folder / "sample.xtc"), len(universe.atoms)) as writer:
            for frame in universe.trajectory:
                frame.dimensions = [120, 120, 120, 90, 90, 90]
                writer.write(universe.atoms)
    return (folder / "sample.xtc").read_bytes(), ["--topology", PSF]


def generated_sample():
    """An XTC file of atoms that jiggle about fixed places. Each takes 39 bits, and one that says it starts no run."""
    side, random = 8191, np.random.default_rng(0)
    places, frames = random.integers(2000, 6000, (SAMPLE_ATOMS, 3)), []
    for number in range(SAMPLE_FRAMES):
        x, y, z = (places + random.integers(-100, 100, places.shape)).T
        packed = ((x * side + y) * side + z).astype("<u8").view(np.uint8).reshape(-1, 8)[:, :5].copy()
        packed[:, 4] <<= 1
        head = struct.pack(">3i10f", 1995, SAMPLE_ATOMS, number, number, *(12 * np.eye(3)).flat)
        head += struct.pack(">if8i", SAMPLE_ATOMS, 1000, 0, 0, 0, *[side - 1] * 3, 21, packed.size)
        frames.append(head + packed.tobytes() + bytes(-packed.size % 4))
    return b"".join(frames)


def find_sample(folder, given):
    """As `make_sample`, with what the frames are."""
    if given:
        return given.read_bytes(), [], f"the frames of {given.name}, without a topology"
    if all(map(importlib.util.find_spec, ("MDAnalysis", "MDAnalysisTests"))):
        return *make_sample(folder), "real frames of adenylate kinase, with its topology"
    return generated_sample(), [], "generated frames, without a topology"


def make_replicas(folder, content, count):
    """They are names of one file, so that they fit the page cache as files that were just written do."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "rep0.xtc").write_bytes(content)
    for number in range(1, count):
        (folder / f"rep{number}.xtc").hardlink_to(folder / "rep0.xtc")
    return f"{folder}/*.xtc"


def timed(arguments, out, home):
    """The wall seconds and the processor seconds of one command."""
    for folder in (out, *(home / topic for topic in ("frames", "topologies", "bonds", "mending"))):
        shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "headrace", "run", ",".join(WORKLOADS), *arguments, "--out", str(out)]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"HEADRACE_HOME": str(home)}
    )
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == 0, done.stderr
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def check(apart, joined, stores, frames):
    """All replicas begin with the same frame, so both runs have the same reference."""
    labels = np.repeat([f"rep{number}.xtc" for number in range(stores)], frames)
    for name in WORKLOADS:
        ours, theirs = (pyarrow.parquet.read_table(out / f"{name}.parquet") for out in (apart, joined))
        assert ours["store"].to_pylist() == labels.tolist()
        np.testing.assert_array_equal(ours["frame"], np.tile(np.arange(frames), stores))
        np.testing.assert_array_equal(ours[name], theirs[name])
        assert np.isfinite(ours[name]).all()


class Comparison:
    """Of the two commands over some replicas. They take turns, so that other work on the machine slows both alike."""

    def __init__(self, folder, way, flags, content, stores, length):
        self.folder, self.stores, self.frames = folder, stores, length * SAMPLE_FRAMES
        self.title = f"{stores} x {self.frames} frames, {way}"
        self.arguments = [make_replicas(folder / f"md{length}", content * length, stores), *flags]
        self.times = {"joined": [], "each": []}
        self.report_bytes = 0

    def take_turn(self):
        for name, flags in (("joined", []), ("each", ["--each"])):
            self.times[name].append(
                timed([*self.arguments, *flags], self.folder / name, self.folder / "home")
            )
            print(f"  {self.title}, {name}: {self.times[name][-1][0]:.2f} s", flush=True)
        check(self.folder / "each", self.folder / "joined", self.stores, self.frames)
        self.report_bytes = (self.folder / "each/report.html").stat().st_size
        print(self.summary(), flush=True)

    def summary(self):
        (each_wall, each_busy), (wall, busy) = (
            map(statistics.median, zip(*self.times[name], strict=True)) for name in ("each", "joined")
        )
        return (
            f"{self.title}: each {each_wall:.1f} s, joined {wall:.1f} s: {each_wall / wall:.2f} times (medians of "
            f"{len(self.times['each'])}). Processor seconds {each_busy:.1f} and {busy:.1f}. The report has "
            f"{self.report_bytes / 1e6:.1f} MB. The results are equal."
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stores", type=int, default=200)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 10], help="in samples of 98 frames")
    parser.add_argument("--ways", nargs="+", choices=("direct", "prefect"), default=["direct"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, help=f"by default {GPU_SECONDS} on a GPU, and no limit on the CPU"
    )
    parser.add_argument(
        "--sample", type=Path, help="an XTC file of 98 frames, which is read without a topology"
    )
    options, started = parser.parse_args(arguments), time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        folder, comparisons = Path(name), []
        content, source, what = find_sample(folder, options.sample)
        for way in options.ways:
            flags = [*source, "--device", options.device, *["--direct"] * (way == "direct")]
            # The first command after an install compiles kernels and creates Prefect's database.
            timed([make_replicas(folder / "md", content, 1), *flags], folder / "first", folder / "home")
            comparisons += [
                Comparison(folder, way, flags, content, options.stores, n) for n in options.lengths
            ]
        hardware = json.loads((folder / "first/run.json").read_text())["hardware"]
        print(f"{hardware['device']}, {hardware['cores']} cores; {what}.", flush=True)
        limit_seconds = options.seconds or (GPU_SECONDS if "cuda" in hardware["devices"][0] else math.inf)
        longest_seconds = 0.0
        for comparison in comparisons * options.repeats:
            begun = time.perf_counter()
            margin = 1.1 if comparison.times["each"] else 1.7  # Longer files may be yet to come.
            if longest_seconds and begun - started + margin * longest_seconds > limit_seconds:
                print(f"The rest is left out, to end within {limit_seconds:g} s.", flush=True)
                return
            comparison.take_turn()
            longest_seconds = max(longest_seconds, time.perf_counter() - begun)


if __name__ == "__main__":
    main()
