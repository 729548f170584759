"""The search of one batch, on each device and each GPU path, against a full sort of all scores."""

import numpy as np
import pytest

from benchmarks import tanimoto_kernel
from headrace.kernels import CudaSource
from headrace.outputs import TopK, start
from headrace.workloads.molecular.fingerprints.best_cuda import SOURCE, CudaSearch, key_bits
from headrace.workloads.molecular.fingerprints.search_cpu import best_rows
from headrace.workloads.molecular.fingerprints.sets import QUAD_BYTES, padded
from support.fingerprints import all_scores, random_fingerprints
from support.nvrtc import compile_cuda

FIRST_ROW = 5_000_000_000
GPU_PATHS = {"tensor cores": 1, "popcount": 0}


@pytest.fixture(params=["cpu", *(pytest.param(path, marks=pytest.mark.gpu) for path in GPU_PATHS)])
def check(request):
    def search(library, queries, k, threshold):
        asked = padded(queries, QUAD_BYTES), np.bitwise_count(queries).sum(axis=1, dtype=np.int32)
        if request.param == "cpu":
            return best_rows(library, FIRST_ROW, *asked, k, threshold)
        import cupy

        on_gpu = CudaSearch(
            cupy.asarray(library), FIRST_ROW, k, threshold, TENSOR_CORES=GPU_PATHS[request.param]
        )
        return tuple(array.get() for array in on_gpu.best(*map(cupy.asarray, asked)))

    def check(library, queries, k=10, threshold=0.0):
        scores, rows = start(TopK(k), search(library, queries, k, threshold))
        every = all_scores(library, queries)
        order = np.argsort(-every, axis=1, kind="stable")[:, :k]
        best = np.take_along_axis(every, order, 1)
        np.testing.assert_array_equal(scores, np.where(best >= threshold, best, -np.inf))
        np.testing.assert_array_equal(rows, np.where(best >= threshold, FIRST_ROW + order, -1))

    return check


@pytest.mark.parametrize("bits", [3, 166, 384, 881, 2048, 40_000])
def test_any_width_gives_the_best_rows(check, bits):
    check(random_fingerprints(333, bits, 0.8), random_fingerprints(19, bits, 0.9, seed=1))


@pytest.mark.parametrize("queries", [1, 16, 17, 65, 300])
def test_any_number_of_queries_is_served(check, queries):
    check(random_fingerprints(1500), random_fingerprints(queries, seed=1))


@pytest.mark.parametrize("rows", [1, 9, 32, 33, 70_001])
def test_a_batch_may_have_any_length(check, rows):
    check(random_fingerprints(rows, 166), random_fingerprints(20, 166, seed=1), k=3)


@pytest.mark.parametrize("k", [1, 33, 1025, 5000, 10**6])
def test_k_may_be_anything_up_to_and_beyond_the_rows(check, k):
    check(random_fingerprints(5000, 166), random_fingerprints(300, 166, seed=1), k)


@pytest.mark.parametrize("threshold", [0.25, 1 / 3, 0.7, 1.0])
def test_the_threshold_is_inclusive(check, threshold):
    library = random_fingerprints(3000, 166)
    library[:, 2:] = 0  # so that many scores fall exactly on the threshold
    check(library, library[:40], 200, threshold)


def test_ties_go_to_the_earliest_rows(check):
    library = random_fingerprints(3)[np.random.default_rng(0).integers(0, 3, 9000)]
    check(library, library[:5], 70)


def test_scores_that_rise_with_every_row_are_all_seen(check):
    library = np.packbits(np.tri(2048, dtype=bool), axis=1, bitorder="little")
    check(library, library[[0, 1000, 2046, 2047]], 50)


def test_two_empty_fingerprints_score_zero(check):
    library = random_fingerprints(100)
    library[::3] = 0
    check(library, library[:2], 100)


@pytest.mark.parametrize("row_bytes", [1, 21, 22, 23, 111, 256, 361, 362, 363, 1 << 17])
def test_the_closest_scores_get_different_keys(row_bytes):
    either = np.arange(2, 8 * row_bytes + 1)
    for scores in (1 / either, (either - 1) / either):
        assert len(np.unique(np.floor(scores * (2.0 ** key_bits(row_bytes) - 2)))) == len(either)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_unaligned_and_wide_rows_compile(architecture):
    macros = {"ROW_BYTES": 5000, "ALIGNED": 0, "KEY_BITS": 32, "QUERY_TILES": 1}
    assert "error" not in compile_cuda(SOURCE, architecture, **macros)


@pytest.mark.parametrize(
    ("architecture", "has_mma"),
    [("sm_75", False), ("sm_80", True), ("sm_90", True), ("sm_100", False), ("sm_120", False)],
)
def test_the_one_bit_mma_is_used_only_where_it_is_an_instruction(tmp_path, architecture, has_mma):
    # Only the path with tensor cores defines `add_tile`. One line needs that name, and the other clashes with it.
    names_it = "using ::add_tile;" if has_mma else "__device__ int add_tile;"
    (tmp_path / "probe.cu").write_text(f"{SOURCE.text()}\n{names_it}\n")
    assert "error" not in compile_cuda(
        CudaSource(tmp_path / "probe.cu"), architecture, QUERY_TILES=1, ROW_TILES=1
    )


def test_the_benchmark_runs_at_a_tiny_size(device, capsys):
    pytest.importorskip("rdkit" if device == "cpu" else "torch")
    tanimoto_kernel.main(["--device", device, "--rows", "6000", "--queries", "20"])
    assert "pairs/s" in capsys.readouterr().out
