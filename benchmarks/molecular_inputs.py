"""The inputs of benchmarks/molecular.py, and the peers' answers and times on them.

They are a few real frames of adenylate kinase (MDAnalysisTests) and the NCI compounds (RDKit). Longer inputs
repeat those with generated changes.
"""

import multiprocessing
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import zarr
from threadpoolctl import threadpool_limits

from benchmarks import molecular_peers as peers
from benchmarks.stores import write_repeated
from headrace.sources.opening import open_source
from headrace.units import GiB, MiB

PROTEIN_ATOMS, WATER_FRAMES = 3341, 2
TOPOLOGY = ("names", "resnames", "resids", "resindices", "segids", "masses", "elements")
SHARD_CHUNKS = 16
"""For each of the real frames, so that a shard repeats them whole."""
MATRIX_FRAMES, MATRIX_ROWS, BUTINA_ROWS = 5000, 200, 16_000


def real_files():
    import MDAnalysisTests

    return Path(MDAnalysisTests.__path__[0], "data")


def load_real():
    from rdkit import RDConfig

    def read(source, name):
        values = source.read(source.variable(name))
        return np.array(values.tolist()) if values.dtype.kind in "OT" else values

    source = open_source(real_files() / "adk_oplsaa.xtc", {"topology": real_files() / "adk_oplsaa.tpr"})
    real = {name: read(source, name) for name in (*TOPOLOGY, "bonds", "box")}
    hundredths = np.rint(100 * read(source, "positions")).astype(np.int16)  # the XTC's own precision
    real |= {"water": hundredths[:WATER_FRAMES], "protein": hundredths[:, :PROTEIN_ATOMS]}
    source = open_source(
        real_files() / "adk_dims.dcd", {"topology": real_files() / "adk.psf", "select": "name CA"}
    )
    real["alphas"] = np.rint(100 * read(source, "positions")).astype(np.int16)
    real["compounds"] = read(open_source(Path(RDConfig.RDDataDir, "NCI", "first_5K.smi")), "fingerprints")
    return real


def frames_of(real, system):
    return real[system] / np.float32(100)


def shaken_alphas(real, count):
    """Frames along the real transition, each with its own noise of 0.3 Å."""
    frames = frames_of(real, "alphas")
    chosen = frames[np.arange(count) * len(frames) // count]
    return chosen + 0.3 * np.random.default_rng(0).standard_normal(chosen.shape, np.float32)


def analogues(real, count):
    """The real compounds in turn. Each copy after the first has 12 random bits flipped."""
    library, random = np.resize(real["compounds"], (count, 256)), np.random.default_rng(0)
    copies = np.arange(len(real["compounds"]), count)
    for _ in range(12):
        library[copies, random.integers(256, size=len(copies))] ^= 1 << random.integers(
            8, size=len(copies), dtype="u1"
        )
    return library


def write_trajectory(path, real, system, frame_count):
    """A store of about so many frames, in chunks of 1 MiB with zstd and a checksum."""
    frames = frames_of(real, system)
    chunk_frames = max(MiB // frames[0].nbytes, 1)
    shard_chunks = min(SHARD_CHUNKS, max(frame_count // (chunk_frames * len(frames)), 1)) * len(frames)
    block = np.resize(frames, (shard_chunks * chunk_frames, *frames.shape[1:]))
    group, atoms = zarr.open_group(path, mode="w"), frames.shape[1]
    attributes = {"molecules_checked": True}
    layout = (frame_count * frames[0].nbytes, (chunk_frames, atoms, 3), "zstd+crc32c", block.shape, GiB)
    count = write_repeated(path / "positions", block, *layout, attributes=attributes) // frames[0].nbytes
    arrays = {name: real[name][:atoms] for name in TOPOLOGY}
    arrays |= {"bonds": real["bonds"][real["bonds"].max(axis=1) < atoms]}
    arrays |= {"box": np.resize(real["box"][: len(frames)], (count, 3, 3))}
    for name, values in arrays.items():
        values = values.astype(np.dtypes.StringDType()) if values.dtype.kind in "OU" else values
        group.create_array(name, data=values, chunks=values.shape)
    return count


def write_array(path, name, values):
    chunks = (max(MiB // values[0].nbytes, 1), *values.shape[1:])
    zarr.open_group(path, mode="w").create_array(name, data=values, chunks=chunks)
    return len(values)


def protein_structure(folder):
    """A PDB file of the protein, for mdtraj, which cannot read a TPR."""
    import MDAnalysis

    with warnings.catch_warnings(action="ignore"):
        universe = MDAnalysis.Universe(real_files() / "adk_oplsaa.tpr", real_files() / "adk_oplsaa.xtc")
        universe.atoms[:PROTEIN_ATOMS].write(Path(folder, "protein.pdb"))
    return Path(folder, "protein.pdb")


def seconds_for_one(work, processes, least_seconds):
    """The wall time that a call costs while so many processes repeat it. With one, the processor time."""
    forking, clock = (
        multiprocessing.get_context("fork"),
        time.perf_counter if processes > 1 else time.process_time,
    )
    ready, rates = forking.Barrier(processes), forking.Queue()

    def repeat():
        ready.wait()
        calls, began = 0, clock()
        while not calls or clock() - began < least_seconds:
            work()
            calls += 1
        rates.put(calls / (clock() - began))

    if processes == 1:
        repeat()
    else:
        for _ in range(processes):
            forking.Process(target=repeat).start()
    return 1 / sum(rates.get(timeout=600) for _ in range(processes))


def butina_peer(real, scale):
    """RDKit's clusters, and its processor seconds."""
    library, began = analogues(real, max(round(BUTINA_ROWS * scale), 300)), time.process_time()
    return peers.rdkit_butina(library), time.process_time() - began


def measure_peers(real, scale, processes):
    """For each job: the answer, and each peer's seconds for a frame or a pair."""
    import MDAnalysis
    import mdtraj
    from MDAnalysis.lib.mdamath import triclinic_box

    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        water = MDAnalysis.Universe(real_files() / "adk_oplsaa.tpr")
        protein, topology = (
            MDAnalysis.Merge(water.atoms[:PROTEIN_ATOMS]),
            mdtraj.load(protein_structure(folder)).topology,
        )
    for universe, system in ((water, "water"), (protein, "protein")):
        boxes = np.array([triclinic_box(*box) for box in real["box"][: len(real[system])]])
        universe.load_new(frames_of(real, system), order="fac", dimensions=boxes)
    frames = mdtraj.Trajectory(frames_of(real, "protein") / 10, topology)
    frames.unitcell_vectors = real["box"] / 10
    alphas = mdtraj.Trajectory(shaken_alphas(real, MATRIX_FRAMES) / 10, None)
    jobs = [
        ("hbonds, protein and water", "MDAnalysis", WATER_FRAMES, peers.mdanalysis_hbonds(water, "all")),
        ("hbonds, protein", "MDAnalysis", len(frames), peers.mdanalysis_hbonds(protein, "all")),
        ("hbonds, protein", "mdtraj", len(frames), lambda: peers.mdtraj_hbonds(frames)),
        ("contacts", "MDAnalysis", len(frames), lambda: peers.mdanalysis_contacts(protein)),
        ("contacts", "mdtraj", len(frames), lambda: peers.mdtraj_contacts(frames)),
        ("sasa", "mdtraj", len(frames), lambda: peers.mdtraj_sasa(frames)),
        (
            "rmsd_matrix",
            "mdtraj",
            MATRIX_ROWS * MATRIX_FRAMES,
            lambda: peers.mdtraj_matrix(alphas, MATRIX_ROWS)[:4],
        ),
    ]
    answers, seconds = {}, {}
    for job, peer, units, work in jobs:
        with threadpool_limits(1):
            answers.setdefault(job, work())
            seconds.setdefault(job, {})[peer] = seconds_for_one(work, processes, min(scale, 1)) / units
    return answers, seconds
