"""From an XTC file to the answer, beside mdtraj. Answers are compared before anything is timed.

python -m benchmarks.trajectory_files rates    whole runs, beside mdtraj in a process on every core
python -m benchmarks.trajectory_files cpu      whole commands on the CPU: processor time, and peak memory

The input is the ten frames of adenylate kinase in water that MDAnalysisTests ships, repeated.
"""

import argparse
import logging
import multiprocessing
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from headrace.sources.compiling import compile_loops
from headrace.units import MiB, parse_bytes

ATOMS, SAMPLE_FRAMES = 47681, 10
FRAME_BYTES = 12 * ATOMS
PROTEIN = {"rmsd.fit": "protein", "rg.select": "protein", "rg.weights": "none", "rmsf.select": "protein"}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""For the peer, whose idle threads would spin."""
JOBS = {
    "stats as stored": ("stats", "stats", {}, {"unwrap": False}),
    "stats, all molecules made whole": ("stats", "stats", {}, {}),
    "rmsd,rg,rmsf of the protein": ("protein", "rmsd,rg,rmsf", PROTEIN, {}),
}
"""The peer's job, and headrace's workloads, parameters and source options. For stats the peer mends nothing."""


class Inputs:
    def __init__(self, folder):
        import MDAnalysisTests

        from headrace.sources.opening import open_source

        data = Path(MDAnalysisTests.__path__[0], "data")
        self.folder, self.sample, self.topology = folder, data / "adk_oplsaa.xtc", data / "adk_oplsaa.tpr"
        source = open_source(self.sample, {"topology": self.topology})
        ends = source.read(source.variable("bonds")).T
        graph = coo_array((np.ones(ends.shape[1]), ends), (ATOMS, ATOMS))
        atoms, parents = breadth_first_order(graph, 0, directed=False)
        self.bonds = np.column_stack([parents[atoms[1:]], atoms[1:]]).astype(np.int32)

    def repeated(self, frame_count):
        path, sample = self.folder / f"{frame_count}.xtc", self.sample.read_bytes()
        with path.open("wb") as file:
            for _ in range(frame_count // SAMPLE_FRAMES):
                file.write(sample)
            file.flush()
            os.fsync(file.fileno())
        return path

    def run(self, job, files, **settings):
        import headrace

        _, workloads, params, options = JOBS[job]
        out, source = Path(tempfile.mkdtemp(dir=self.folder), "out"), {"topology": self.topology, **options}
        return headrace.run(workloads.split(","), files, out, params=params, source=source, **settings)

    def check(self, path, **settings):
        """Every repetition in `path` must give what mdtraj finds in the sample."""
        from benchmarks import mdtraj_peer

        table = self.run("stats as stored", path, **settings).table()
        for name, expected in mdtraj_peer.stats(self.sample, self.bonds)[1].items():
            np.testing.assert_allclose(table[name], expected, rtol=1e-3)
        result = self.run("rmsd,rg,rmsf of the protein", path, **settings)
        for name, expected in mdtraj_peer.protein(self.sample, self.bonds)[1].items():
            found = result.table(name)[name].to_numpy().reshape(-1, len(expected))
            assert abs(found - expected).max() < 2e-3, name


def peer_rates(inputs, path, frame_count, repeats):
    """Frames per second for each of the peer's jobs. Starting the processes and importing are not timed."""
    from benchmarks import mdtraj_peer

    cores, context, rates = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn"), {}
    before = dict(os.environ)
    os.environ.update(ONE_THREAD)
    with context.Manager() as manager, context.Pool(cores) as pool:
        os.environ.clear()
        os.environ.update(before)
        for job in mdtraj_peer.JOBS:
            arguments, rates[job] = (job, path, inputs.bonds, frame_count, manager.Barrier(cores)), []
            for _ in range(repeats):
                frames, starts, ends = np.array(pool.starmap(mdtraj_peer.timed, [arguments] * cores, 1)).T
                rates[job].append((frames / (ends - starts)).sum())
    return rates


def spread(rates):
    return f"{statistics.median(rates):,.0f} frames/s ({min(rates):,.0f}-{max(rates):,.0f})"


def run_rates(inputs, options):
    frame_count = max(1, options.distinct // (SAMPLE_FRAMES * FRAME_BYTES)) * SAMPLE_FRAMES
    path = inputs.repeated(frame_count)
    files = [path] * max(1, options.size // options.distinct)
    inputs.check(path, device=options.device)
    peers = peer_rates(inputs, path, options.peer_frames, options.repeats)
    print(f"{len(files)} times a file of {frame_count:,} frames, {path.stat().st_size / 1e9:.2f} GB")
    for job, (peer_job, *_) in JOBS.items():
        rates = []
        for _ in range(1 + options.repeats):
            start = time.perf_counter()
            card = inputs.run(job, files, device=options.device).card
            rates.append(len(files) * frame_count / (time.perf_counter() - start))
        rate, waits = statistics.median(rates[1:]), card["limiting_seconds"]
        print(
            f"{job}, on {card['hardware']['device']} with {card['hardware']['cores']} cores: {spread(rates[1:])}, "
            f"{rate * FRAME_BYTES / 1e9:.1f} GB/s; mdtraj {spread(peers[peer_job])}; "
            f"{rate / statistics.median(peers[peer_job]):.1f} times. Seconds of the last run: "
            + ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in waits.items())
        )


def measured(*arguments, **environment):
    """A Python command's processor seconds, and its peak resident bytes."""
    before, peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    command = [sys.executable, "-m", *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        while process.poll() is None:  # The peak in `getrusage` would count this process's memory too.
            with suppress(OSError, TypeError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
            time.sleep(0.02)
        log.seek(0)
        assert process.returncode == 0, log.read().decode()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak_bytes


def run_cpu(inputs, options):
    from benchmarks.tanimoto_kernel import processor

    inputs.check(inputs.sample, device="cpu")
    path, short = inputs.repeated(options.frames), inputs.repeated(max(SAMPLE_FRAMES, options.frames // 10))
    bonds = inputs.folder / "bonds.npy"
    np.save(bonds, inputs.bonds)
    print(f"{processor()}, {len(os.sched_getaffinity(0))} cores, {options.frames:,} frames")
    for job, (peer_job, workloads, params, source) in JOBS.items():
        flags = [f"--param={name}={value}" for name, value in params.items()]
        flags += [f"--source={name}={value}" for name, value in source.items()]
        flags += [] if source else ["--topology", inputs.topology]  # Positions as stored need none.

        def command(file, flags=flags, workloads=workloads):
            home = tempfile.mkdtemp(
                dir=inputs.folder
            )  # Each command indexes the file and parses the topology.
            out = ["--out", Path(home, "out"), "--device", "cpu", "--direct"]
            return measured("headrace", "run", workloads, file, *out, *flags, HEADRACE_HOME=home)

        ours, peers = [], []
        for _ in range(options.repeats):  # In turn, so that other work on the machine slows both alike.
            ours.append(command(path))
            peers.append(measured("benchmarks.mdtraj_peer", peer_job, path, bonds, **ONE_THREAD)[0])
        seconds, peak_bytes = np.median(ours, axis=0)
        print(
            f"{job}: processor seconds {seconds:.1f}; mdtraj "
            f"{np.median(peers):.1f}; peak {peak_bytes / MiB:.0f} MiB, and {command(short)[1] / MiB:.0f} MiB "
            "for a tenth of the frames"
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=("rates", "cpu"))
    parser.add_argument("--device", default="cuda", help="for rates")
    parser.add_argument("--size", type=parse_bytes, default="192GiB", help="decoded bytes of a run")
    parser.add_argument("--distinct", type=parse_bytes, default="8GiB", help="of the file that a run repeats")
    parser.add_argument("--peer-frames", type=int, default=300, help="for each of mdtraj's processes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--frames", type=int, default=20_000, help="for cpu")
    options = parser.parse_args(arguments)
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    with tempfile.TemporaryDirectory() as folder:
        (run_rates if options.mode == "rates" else run_cpu)(Inputs(Path(folder)), options)


if __name__ == "__main__":
    logging.getLogger("headrace").setLevel(logging.ERROR)  # Each repetition starts its times again.
    main()
