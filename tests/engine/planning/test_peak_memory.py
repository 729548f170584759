"""Large reductions stay within the budget, measured as the peak resident memory of a fresh process."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

from headrace.units import MiB
from support.fingerprints import write_store
from support.molecules import Peptide
from support.trajectories import write_store as write_trajectory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MEASURE = """
import json, re, sys
import headrace

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

workload, (small_store, small_params), (store, params), budget = json.loads(sys.argv[1])
headrace.run(workload, small_store, "warm", params=small_params, device="cpu")  # Libraries are no buffers.
before = resident("VmRSS")
headrace.run(workload, store, "out", params=params, device="cpu", host_memory=budget)
print(resident("VmHWM") - before)
"""


def growth_bytes(folder, *job):
    """With a heap for each thread, glibc keeps up to 20 MiB more for each that happened to get a batch."""
    command, one_heap = [sys.executable, "-c", MEASURE, json.dumps(job)], {"MALLOC_ARENA_MAX": "1"}
    return int(subprocess.check_output(command, cwd=folder, env=os.environ | one_heap))


@pytest.mark.slow
def test_ten_thousand_zones_of_three_hundred_dates_fit_in_less_than_their_table(tmp_path):
    for name, dates, side in (("small.zarr", 2, 4), ("large.zarr", 300, 100)):
        group, pixels = (
            zarr.open_group(tmp_path / name),
            np.arange(side * side, dtype="i4").reshape(side, side),
        )
        values = pixels + np.arange(dates, dtype="f4")[:, None, None] / 2
        group.create_array("v", data=values, chunks=(150, 25, 50), dimension_names=("time", "y", "x"))
        group.create_array("z", data=pixels, chunks=(25, 50), dimension_names=("y", "x"))
    params, budget = {"zones": "z"}, 160 * MiB
    assert growth_bytes(tmp_path, "zonal", ("small.zarr", params), ("large.zarr", params), budget) < budget
    table = pq.read_table(tmp_path / "out" / "zonal.parquet", columns=["time", "zone", "mean"])
    np.testing.assert_array_equal(table["zone"], np.tile(np.arange(10_000), 300))
    np.testing.assert_array_equal(table["time"], np.arange(300).repeat(10_000))
    np.testing.assert_array_equal(table["mean"], values.reshape(-1))


@pytest.mark.parametrize(("rows", "queries", "k"), [(60_000, 30, 50_000), (1000, 15_000, 100)])
@pytest.mark.slow
def test_a_large_k_or_many_queries_fit_and_leave_small_markers(tmp_path, rows, queries, k):
    library = np.random.default_rng(0).integers(0, 256, (max(rows, queries), 8), np.uint8)
    write_store(tmp_path / "s.zarr", library[:rows], list(map(str, range(rows))), chunk_rows=4096)
    write_store(tmp_path / "small.zarr", library[:2], ["a", "b"])
    np.save(tmp_path / "q.npy", library[:queries])
    small, large = ("small.zarr", {"queries": "small.zarr"}), ("s.zarr", {"queries": "q.npy", "k": k})
    assert growth_bytes(tmp_path, "tanimoto", small, large, 96 * MiB) < 96 * MiB
    assert sum(path.stat().st_size for path in (tmp_path / "out").rglob("*.part")) < 8 * MiB
    last = pq.read_table(tmp_path / "out" / "tanimoto.parquet", filters=[("query", "=", queries - 1)])
    both, either = (
        np.bitwise_count(f(library[:rows], library[queries - 1])).sum(1)
        for f in (np.bitwise_and, np.bitwise_or)
    )
    best = np.argsort(-(both / either), kind="stable")[:k].tolist()
    assert (last["row"].to_pylist(), last["id"].to_pylist()) == (best, list(map(str, best)))


@pytest.mark.parametrize(
    ("workload", "frames", "atoms"),
    [("dihedrals", 10_000, 1800), ("cluster", 12_000, 9)],
)
@pytest.mark.slow
def test_a_long_trajectorys_tables_fit(tmp_path, workload, frames, atoms):
    peptide = Peptide(frames=10, chains=(200,), waters=0, box=None)
    for name, count in (("small.zarr", 2), ("large.zarr", frames)):
        positions = np.resize(peptide.positions, (count, *peptide.positions.shape[1:]))
        if workload == "cluster":
            write_trajectory(tmp_path / name, positions[:, :atoms], chunk_frames=1000)
        else:
            peptide.write(tmp_path / name, chunk_frames=50, positions=positions)
    params, budget = {"select": "all"}, 64 * MiB
    assert growth_bytes(tmp_path, workload, ("small.zarr", params), ("large.zarr", params), budget) < budget


@pytest.mark.slow
def test_every_hit_of_a_search_fits_in_less_than_its_table(tmp_path):
    library = np.random.default_rng(0).integers(0, 256, (20_000, 8), np.uint8)
    write_store(tmp_path / "s.zarr", library, chunk_rows=1000)
    write_store(tmp_path / "small.zarr", library[:2])
    np.save(tmp_path / "q.npy", library[:200])
    params, budget = {"queries": "q.npy", "k": "all"}, 96 * MiB
    assert growth_bytes(tmp_path, "tanimoto", ("small.zarr", params), ("s.zarr", params), budget) < budget
    assert pq.read_metadata(tmp_path / "out" / "tanimoto.parquet").num_rows == 4_000_000
