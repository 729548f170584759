"""hbonds, contacts, sasa, rmsd_matrix and butina beside mdtraj, MDAnalysis and RDKit. Answers are compared first.

python -m benchmarks.molecular rates     on a GPU or one core: frames that are in place, and whole runs on a store
python -m benchmarks.molecular limits    a million atoms, 100,000 frames and a million compounds
python -m benchmarks.molecular paper     one command for a paper's analyses, beside the same script in mdtraj

Against a GPU, mdtraj and MDAnalysis get a process on every core, and against the CPU one core. They have their frames
in memory and write nothing. RDKit always has one core, since its clustering is one Python loop.
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import headrace
from benchmarks import molecular_inputs as inputs
from benchmarks.tanimoto_kernel import median_seconds, processor
from headrace.devices.host import usable_cores
from headrace.molecular import Frames
from headrace.sources.compiling import compile_loops
from headrace.sources.opening import open_source
from headrace.workloads.molecular.butina import Butina
from headrace.workloads.molecular.cluster import Cluster
from headrace.workloads.molecular.contacts import Contacts
from headrace.workloads.molecular.hbonds import Hbonds
from headrace.workloads.molecular.rmsd_matrix import RmsdMatrix
from headrace.workloads.molecular.sasa import Sasa

PROTEIN = tuple(range(inputs.PROTEIN_ATOMS))
FRAME_JOBS = {
    "hbonds, protein and water": (Hbonds(select="all", pair_table=False), "water", "count", 1000, 20_000),
    "hbonds, protein": (Hbonds(select="all"), "protein", "count", 20_000, 400_000),
    "contacts": (Contacts(select="all"), "protein", "count", 20_000, 200_000),
    "sasa": (Sasa(select="all"), "protein", "sasa", 4000, 50_000),
}
"""The workload, its system, the column to check, and on a GPU the frames of one batch and of a whole run."""
PAPER = "rmsd,rg,rmsf,hbonds,contacts,sasa,dihedrals,pca"
CPU_SHARE = 1 / 200  # of a GPU's frames


class Bench:
    def __init__(self, real, folder, device, scale):
        self.real, self.folder, self.device, self.scale = real, folder, device, scale
        self.on_gpu = device == "cuda"
        self.clock = time.perf_counter if self.on_gpu else time.process_time
        self.runs = 0

    @property
    def xp(self):
        return importlib.import_module("cupy") if self.on_gpu else np

    def describe(self):
        if self.on_gpu:
            return f"{self.xp.cuda.runtime.getDeviceProperties(0)['name'].decode()}, {usable_cores()} cores"
        return f"{processor()}, in processor time"

    def frames(self, on_gpu):
        return max(round(on_gpu * self.scale * (1 if self.on_gpu else CPU_SHARE)), 10)

    def seconds(self, work, repeats=3):
        def finished():
            work()
            if self.on_gpu:
                self.xp.cuda.get_current_stream().synchronize()

        return median_seconds(finished, repeats, self.clock)

    def run(self, workload, store):
        """Each run has a folder of its own, so that removing the last is not timed."""
        self.runs += 1
        return headrace.run(workload, store, self.folder / f"out{self.runs}", device=self.device)

    def timed_run(self, workload, store):
        began = self.clock()
        result = self.run(workload, store)
        return result, self.clock() - began

    def in_place(self, workload, store, positions, rows=None, **constants):
        """A function that computes one batch whose frames are on the device already."""
        plan, xp = workload.plan(open_source(store)), self.xp
        on_device = {
            name: xp.asarray(values, order="C") for name, values in (plan.constants | constants).items()
        }
        frames = slice(0, rows or len(positions))
        batch = headrace.Batch(
            {"positions": xp.asarray(positions[frames])}, {"frame": frames}, on_device, plan.context, xp
        )
        return lambda: (workload.kernel if self.on_gpu else workload.compute)(batch)


def report(job, route, seconds, unit, peer_seconds):
    peer = min(peer_seconds, key=peer_seconds.get)
    print(
        f"{job:<27}{route:<22}{1 / seconds:>11.4g} {unit}/s  {peer} {1 / peer_seconds[peer]:.4g}/s: "
        f"{peer_seconds[peer] / seconds:.1f} times",
        flush=True,
    )


def rates(bench):
    real = bench.real
    answers, peer_seconds = inputs.measure_peers(real, bench.scale, usable_cores() if bench.on_gpu else 1)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        by_rdkit = pool.apply_async(inputs.butina_peer, (real, bench.scale))  # It takes a core meanwhile.
        print(bench.describe())
        for job in FRAME_JOBS:
            frame_rates(bench, job, answers[job], peer_seconds[job])
        matrix_rates(bench, answers["rmsd_matrix"], peer_seconds["rmsd_matrix"])
        butina_rates(bench, *by_rdkit.get())


def frame_rates(bench, job, expected, peer_seconds):
    workload, system, column, batch_frames, run_frames = FRAME_JOBS[job]
    store = bench.folder / f"{system}.zarr"
    count = inputs.write_trajectory(store, bench.real, system, bench.frames(run_frames))
    found = bench.run(workload, store).table()[column].to_numpy()
    # The peers measure in float32, so a pair or a point at the limit may fall on the other side.
    np.testing.assert_allclose(found, np.resize(expected, count), rtol=2e-4, atol=1)
    frames = inputs.frames_of(bench.real, system)
    frames = np.resize(frames, (min(bench.frames(batch_frames), count), *frames.shape[1:]))
    seconds = bench.seconds(bench.in_place(workload, store, frames))
    report(job, "frames in place", seconds / len(frames), "frames", peer_seconds)
    report(job, f"run of {count:,}", bench.timed_run(workload, store)[1] / count, "frames", peer_seconds)


def matrix_rates(bench, expected, peer_seconds):
    store, workload = bench.folder / "alphas.zarr", RmsdMatrix(select="all")
    frames = inputs.shaken_alphas(bench.real, inputs.MATRIX_FRAMES)
    inputs.write_array(store, "positions", frames)
    centred = frames - frames.mean(axis=1, keepdims=True, dtype=float)
    held = {"centred": centred.transpose(2, 1, 0), "squares": (centred**2).sum(axis=(1, 2))}
    rows = len(frames) if bench.on_gpu else inputs.MATRIX_ROWS
    compare = bench.in_place(workload, store, frames, rows, **held)
    found = np.array(compare()["rmsd"][:4].tolist())
    np.testing.assert_allclose(found[found > 0], expected[found > 0], atol=1e-3)
    seconds = bench.seconds(compare) / (rows * len(frames))
    report("rmsd_matrix", "frames in place", seconds, "pairs", peer_seconds)
    count = max(round((40_000 if bench.on_gpu else 3000) * bench.scale), 10)
    inputs.write_array(store, "positions", inputs.shaken_alphas(bench.real, count))
    seconds = bench.seconds(lambda: bench.run(workload, store), 1) / count**2
    report("rmsd_matrix", f"run of {count:,}", seconds, "pairs", peer_seconds)


def butina_rates(bench, expected, peer_seconds):
    store = bench.folder / "library.zarr"
    inputs.write_array(store, "fingerprints", inputs.analogues(bench.real, len(expected)))
    np.testing.assert_array_equal(bench.run(Butina(), store).table()["cluster"], expected)
    seconds = bench.seconds(lambda: bench.run(Butina(), store))
    report("butina", f"run of {len(expected):,}", seconds, "runs", {"RDKit": peer_seconds})


def limits(bench):
    print(f"{bench.describe()}; generated inputs")
    for atoms in (round(bench.scale * count) + 300 for count in (10_000, 100_000, 1_000_000)):
        box = np.array([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0.5**0.5]]) * (atoms / 0.1 / 0.5**0.5) ** (1 / 3)
        count = max(round(bench.scale * 4_000_000) // atoms, 1) if bench.on_gpu else 1
        frames = Frames.of_positions(
            np.random.default_rng(0).random((count, atoms, 3)) @ box, [box] * count, bench.xp
        )
        group = bench.xp.arange(atoms, dtype=np.int32)
        pairs = len(frames.neighbours(4.5, group).frames) / count
        np.testing.assert_allclose(pairs, atoms / 2 * 0.1 * 4 / 3 * np.pi * 4.5**3, rtol=0.05)
        seconds = bench.seconds(lambda frames=frames, group=group: frames.neighbours(4.5, group))
        print(
            f"neighbours within 4.5 Å, {atoms:>9,} atoms: {seconds / count / atoms * 1e9:.3g} ns an atom",
            flush=True,
        )
    jobs = [
        (
            Cluster(select="all"),
            "positions",
            inputs.shaken_alphas(bench.real, max(round(bench.scale * 100_000), 10)),
        ),
        (Butina(), "fingerprints", inputs.analogues(bench.real, max(round(bench.scale * 1_000_000), 10))),
    ]
    for workload, name, values in jobs:
        inputs.write_array(bench.folder / "large.zarr", name, values)
        result, seconds = bench.timed_run(workload, bench.folder / "large.zarr")
        sizes = result.table(f"{workload.name}.sizes")["size"].to_numpy()
        assert sizes.sum() == len(values)
        print(f"{workload.name} of {len(values):,}: {seconds:.1f} s, {len(sizes):,} clusters", flush=True)


def paper(bench):
    """Whole commands. headrace's comes after one that fills the caches."""
    count, path, out = bench.frames(20_000) // 10 * 10, bench.folder / "md.xtc", bench.folder / "paper"
    with path.open("wb") as file:
        file.writelines([(inputs.real_files() / "adk_oplsaa.xtc").read_bytes()] * (count // 10))
    command = ["headrace", "run", PAPER, path, "--topology", inputs.real_files() / "adk_oplsaa.tpr"]
    command += ["-p", "rmsd.fit=name CA", "-p", "rmsf.select=name CA", "-p", "rg.select=protein"]
    command += ["--out", out, "--overwrite", "--direct", "--device", bench.device]
    print(f"{bench.describe()}; {count:,} frames of 47,681 atoms")
    print(f"headrace, the first time: {timed_command(command)}", flush=True)
    print(f"headrace: {timed_command(command)}", flush=True)
    paper_in_mdtraj(bench, headrace.Result.open(out), count)


def paper_in_mdtraj(bench, result, count):
    from benchmarks.molecular_peers import mdtraj_paper
    from benchmarks.trajectory_files import Inputs

    files, structure = Inputs(bench.folder), inputs.protein_structure(bench.folder)
    expected = mdtraj_paper(files.sample, structure, files.bonds)
    for name in ("rmsd", "rg", "sasa"):
        np.testing.assert_allclose(result.table(name)[name][:10], expected[name], rtol=1e-3, atol=1e-2)
    np.testing.assert_allclose(result.table("contacts")["count"][:10], expected["contacts"], atol=1)
    np.save(bench.folder / "bonds.npy", files.bonds)
    count = min(count, 50 if bench.on_gpu else 200)
    command = ["benchmarks.molecular_peers", files.repeated(count), structure, bench.folder / "bonds.npy"]
    print(f"mdtraj, {count} frames: {timed_command(command, OMP_NUM_THREADS='1', OPENBLAS_NUM_THREADS='1')}")


def timed_command(words, **environment):
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{time.perf_counter() - began:.1f} s, and {busy:.1f} s of processor time"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["rates", "limits", "paper"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    options = parser.parse_args(arguments)
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    logging.getLogger("headrace").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1 if options.device == "cpu" else None):
        {"rates": rates, "limits": limits, "paper": paper}[options.mode](
            Bench(inputs.load_real(), Path(folder), options.device, options.scale)
        )


if __name__ == "__main__":
    main()
