"""`--each` over many small trajectories, beside one run over the same frames joined. Whole commands are timed.

python -m benchmarks.many_stores

Each trajectory repeats the 98 frames of adenylate kinase (3,341 atoms) that MDAnalysisTests ships, as XTC. The
joined run names the same files, so both index each of them. Every command starts without indexes.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet

SAMPLE_FRAMES = 98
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


def check(apart, joined, rows):
    """All replicas begin with the same frame, so both runs have the same reference."""
    for name in WORKLOADS:
        ours, theirs = (pyarrow.parquet.read_table(out / f"{name}.parquet")[name] for out in (apart, joined))
        assert len(ours) == rows
        np.testing.assert_array_equal(ours, theirs)


def compare(folder, arguments, rows, repeats):
    home, apart, joined = folder / "home", folder / "apart", folder / "joined"
    each_times, joined_times = [], []
    for _ in range(repeats):  # In turn, so that other work on the machine slows both alike.
        joined_times.append(timed(arguments, joined, home))
        each_times.append(timed([*arguments, "--each"], apart, home))
        check(apart, joined, rows)
    (each_wall, each_busy), (wall, busy) = (
        map(statistics.median, zip(*times, strict=True)) for times in (each_times, joined_times)
    )
    return (
        f"each {each_wall:.1f} s, joined {wall:.1f} s: {each_wall / wall:.2f} times. Processor seconds "
        f"{each_busy:.1f} and {busy:.1f}. The report has {(apart / 'report.html').stat().st_size / 1e6:.1f} MB"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stores", type=int, default=200)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 10], help="in samples of 98 frames")
    parser.add_argument("--ways", nargs="+", choices=("direct", "prefect"), default=["direct", "prefect"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--sample", type=Path, help="an XTC file of 98 frames, which is read without a topology"
    )
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        content, source = (options.sample.read_bytes(), []) if options.sample else make_sample(folder)
        for way in options.ways:
            flags = [*source, "--device", options.device, *["--direct"] * (way == "direct")]
            # The first command after an install compiles kernels and creates Prefect's database.
            timed([make_replicas(folder / "md", content, 1), *flags], folder / "first", folder / "home")
            for length in options.lengths:
                pattern = make_replicas(folder / "md", content * length, options.stores)
                rows = options.stores * length * SAMPLE_FRAMES
                outcome = compare(folder, [pattern, *flags], rows, options.repeats)
                print(f"{options.stores} x {length * SAMPLE_FRAMES} frames, {way}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
