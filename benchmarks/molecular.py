"""hbonds, contacts, sasa, rmsd_matrix and butina beside mdtraj, MDAnalysis and RDKit. Answers are compared first.

python -m benchmarks.molecular rates     on a GPU or one core: frames that are in place, and whole runs on a store
python -m benchmarks.molecular limits    a million atoms, 100,000 frames and a million compounds
python -m benchmarks.molecular paper     one command for a paper's analyses, beside the same script in mdtraj
python -m benchmarks.molecular save      keep the inputs and the peers' times in --saved, for a machine without them

Peers are timed on one core. Against a GPU their rate is multiplied by the host's cores, as if they scaled perfectly.
RDKit's is not, since its clustering is one Python loop.
"""

import argparse
import importlib.util
import logging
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
        self.xp = importlib.import_module("cupy") if self.on_gpu else np
        self.clock = time.perf_counter if self.on_gpu else time.process_time
        self.runs = 0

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

    def report(self, job, route, seconds, unit):
        times = {
            key.rpartition("/")[2]: float(each)
            for key, each in self.real.items()
            if key.startswith(f"seconds/{job}/")
        }
        peer = min(times, key=times.get)
        cores = usable_cores() if self.on_gpu and peer != "RDKit" else 1
        print(
            f"{job:<27}{route:<22}{1 / seconds:>11.4g} {unit}/s  {peer} on one core {1 / times[peer]:.4g}/s, "
            f"on {cores}: {times[peer] / cores / seconds:.1f} times",
            flush=True,
        )


def rates(bench):
    real = bench.real
    print(f"{bench.describe()}; peers timed on {real['peer processor']}")
    for job, (workload, system, column, batch_frames, run_frames) in FRAME_JOBS.items():
        store, expected = bench.folder / f"{system}.zarr", real[f"answer/{job}"]
        count = inputs.write_trajectory(store, real, system, bench.frames(run_frames))
        found = bench.run(workload, store).table()[column].to_numpy()
        # The peers measure in float32, so a pair or a point at the limit may fall on the other side.
        np.testing.assert_allclose(found, np.resize(expected, count), rtol=2e-4, atol=1)
        frames = inputs.frames_of(real, system)
        frames = np.resize(frames, (min(bench.frames(batch_frames), count), *frames.shape[1:]))
        bench.report(
            job,
            "frames in place",
            bench.seconds(bench.in_place(workload, store, frames)) / len(frames),
            "frames",
        )
        bench.report(job, f"run of {count:,}", bench.timed_run(workload, store)[1] / count, "frames")
    matrix_rates(bench)
    butina_rates(bench)


def matrix_rates(bench):
    store, workload = bench.folder / "alphas.zarr", RmsdMatrix(select="all")
    frames = inputs.shaken_alphas(bench.real, inputs.MATRIX_FRAMES)
    inputs.write_array(store, "positions", frames)
    centred = frames - frames.mean(axis=1, keepdims=True, dtype=float)
    held = {"centred": centred.transpose(2, 1, 0), "squares": (centred**2).sum(axis=(1, 2))}
    rows = len(frames) if bench.on_gpu else inputs.MATRIX_ROWS
    compare = bench.in_place(workload, store, frames, rows, **held)
    found, expected = np.array(compare()["rmsd"][:4].tolist()), bench.real["answer/rmsd_matrix"]
    np.testing.assert_allclose(found[found > 0], expected[found > 0], atol=1e-3)
    bench.report("rmsd_matrix", "frames in place", bench.seconds(compare) / (rows * len(frames)), "pairs")
    count = max(round((20_000 if bench.on_gpu else 3000) * bench.scale), 10)
    inputs.write_array(store, "positions", inputs.shaken_alphas(bench.real, count))
    bench.report(
        "rmsd_matrix",
        f"run of {count:,}",
        bench.seconds(lambda: bench.run(workload, store), 1) / count**2,
        "pairs",
    )


def butina_rates(bench):
    store, expected = bench.folder / "library.zarr", bench.real["answer/butina"]
    inputs.write_array(store, "fingerprints", inputs.analogues(bench.real, len(expected)))
    np.testing.assert_array_equal(bench.run(Butina(), store).table()["cluster"], expected)
    bench.report(
        "butina", f"run of {len(expected):,}", bench.seconds(lambda: bench.run(Butina(), store)), "runs"
    )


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
    """Whole commands, each after one that fills the caches. Without the peers' packages, headrace reads a store."""
    count, real = bench.frames(20_000) // 10 * 10, bench.real
    alphas = np.flatnonzero(real["names"][: len(PROTEIN)] == "CA").tolist()
    if importlib.util.find_spec("MDAnalysisTests"):
        sample, store = (inputs.real_files() / "adk_oplsaa.xtc").read_bytes(), bench.folder / "md.xtc"
        with store.open("wb") as file:
            file.writelines([sample] * (count // 10))
        words = ["--topology", inputs.real_files() / "adk_oplsaa.tpr"]
        params = {"rmsd.fit": "name CA", "rmsf.select": "name CA", "rg.select": "protein"}
    else:
        store, words = bench.folder / "md.zarr", []
        count = inputs.write_trajectory(store, real, "water", count)
        params = {"select": list(PROTEIN), "rmsd.fit": alphas, "rmsf.select": alphas, "pca.select": alphas}
    words += [word for name, value in params.items() for word in ("-p", f"{name}={value}")]
    out = bench.folder / "paper"
    command = [
        "headrace",
        "run",
        PAPER,
        store,
        "--out",
        out,
        "--overwrite",
        "--direct",
        "--device",
        bench.device,
        *words,
    ]
    print(f"{bench.describe()}; {count:,} frames of 47,681 atoms in {store.name}")
    print(f"headrace: {timed_command(command)}", flush=True)
    if store.suffix == ".xtc" and importlib.util.find_spec("mdtraj"):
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
    for _ in range(2):
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        assert done.returncode == 0, done.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{time.perf_counter() - began:.1f} s, and {busy:.1f} s of processor time"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["rates", "limits", "paper", "save"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument(
        "--saved", type=Path, help="the .npz file that `save` writes, and the other modes then read"
    )
    options = parser.parse_args(arguments)
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    logging.getLogger("headrace").setLevel(logging.ERROR)
    real = dict(np.load(options.saved)) if options.saved and options.mode != "save" else inputs.load_real()
    if options.mode in ("rates", "save") and "peer processor" not in real:
        real |= inputs.measure_peers(real, options.scale)
    if options.mode == "save":
        np.savez_compressed(options.saved or "molecular.npz", **real)
        return
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1 if options.device == "cpu" else None):
        {"rates": rates, "limits": limits, "paper": paper}[options.mode](
            Bench(real, Path(folder), options.device, options.scale)
        )


if __name__ == "__main__":
    main()
