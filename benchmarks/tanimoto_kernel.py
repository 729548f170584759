"""The Tanimoto search alone, on data that is already in place, beside what a user would otherwise write.

python -m benchmarks.tanimoto_kernel                  the CUDA kernels beside PyTorch, on generated bits
python -m benchmarks.tanimoto_kernel --device cpu     one core beside RDKit's bulk search, on NCI compounds
"""

import argparse
import platform
import statistics
import time
from pathlib import Path

import numpy as np

from headrace.outputs import TopK, start
from headrace.workloads.molecular.fingerprints.best_cuda import CudaSearch
from headrace.workloads.molecular.fingerprints.search_cpu import best_rows
from headrace.workloads.molecular.fingerprints.sets import QUAD_BYTES, padded

K = 10
DENSITY = 0.023
"""The share of bits set in 2,048-bit Morgan fingerprints of drug-like compounds."""


def median_seconds(work, repeats, clock=time.perf_counter):
    work()
    spans = []
    for _ in range(repeats):
        began = clock()
        work()
        spans.append(clock() - began)
    return statistics.median(spans)


def prepared(queries):
    return padded(queries, QUAD_BYTES), np.bitwise_count(queries).sum(axis=1, dtype=np.int32)


def ordered(hits, k=K):
    return start(TopK(k), tuple(hits))


def generated(rows, bits):
    """Random packed fingerprints on the GPU."""
    import cupy

    random, packed = cupy.random.RandomState(0), cupy.zeros((rows, -(-bits // 8)), np.uint8)
    for bit in range(8):
        columns = len(range(bit, bits, 8))
        chosen = random.rand(rows, columns, dtype=np.float32) < max(DENSITY, 48 / bits)
        packed[:, :columns] |= chosen.astype(np.uint8) << bit
    return packed


def cuda_seconds(library, query_count, k, **macros):
    """Seconds for one search among several that are queued, as in a run. It is first checked against the CPU."""
    import cupy

    queries = prepared(library[:query_count].get())
    on_device = [cupy.asarray(array) for array in queries]
    checked = slice(None, None, -(-query_count // 8))

    def search():
        return CudaSearch(library, 0, k, 0.0, **macros).best(*on_device)

    expected = best_rows(library.get(), 0, *(array[checked].copy() for array in queries), k, 0.0)
    np.testing.assert_equal(ordered([array.get()[checked] for array in search()], k), ordered(expected, k))

    def five_searches():
        for _ in range(5):
            search()
        cupy.cuda.get_current_stream().synchronize()

    return median_seconds(five_searches, 3) / 5


def torch_seconds(library, query_count):
    """Unpack, multiply in half precision and take the top k of the score matrix."""
    import cupy
    import torch

    packed, shifts = torch.from_dlpack(library), torch.arange(8, dtype=torch.uint8, device="cuda")

    def unpacked(rows):
        return ((rows[:, :, None] >> shifts) & 1).view(len(rows), -1).half()

    queries = unpacked(packed[:query_count])
    query_bits = queries.sum(1).float()

    def search():
        bits = unpacked(packed)
        both = (queries @ bits.T).float()
        best = (both / (query_bits[:, None] + bits.sum(1).float()[None] - both)).topk(K, dim=1)
        torch.cuda.synchronize()
        return best.values

    ours = CudaSearch(library, 0, K, 0.0).best(*map(cupy.asarray, prepared(library[:query_count].get())))
    np.testing.assert_allclose(search().cpu().numpy(), ordered([array.get() for array in ours])[0], atol=1e-6)
    return median_seconds(search, 3)


def run_cuda(rows, queries):
    import cupy

    def show(label, library, query_count, seconds):
        pairs, gigabytes = len(library) * query_count / seconds, library.nbytes / seconds / 1e9
        print(f"{label:<52}{pairs:>10.3g} pairs/s{gigabytes:>9.4g} GB/s of input", flush=True)

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), f"- {rows:,} generated fingerprints")
    library = generated(rows, 2048)
    baseline, ours = torch_seconds(library, queries), cuda_seconds(library, queries, K)
    show(f"PyTorch, {queries} queries, 2048 bits, k {K}", library, queries, baseline)
    show("headrace, the same", library, queries, ours)
    print(f"headrace is {baseline / ours:.1f} times PyTorch")
    show("  without tensor cores", library, queries, cuda_seconds(library, queries, K, TENSOR_CORES=0))
    show("  k 1000", library, queries, cuda_seconds(library, queries, 1000))
    alike = cupy.tile(library[:1], (rows, 1))
    show("  every score tied", alike, queries, cuda_seconds(alike, queries, K))
    for bits in (881, 166):
        narrow = generated(rows, bits)
        show(f"  {bits} bits", narrow, queries, cuda_seconds(narrow, queries, K))
    large = cupy.tile(library, (4, 1))
    for few in (1, 16, 64):
        show(f"  queries: {few}, on four times the rows", large, few, cuda_seconds(large, few, K))


def nci_fingerprints():
    from rdkit import Chem, RDConfig, rdBase
    from rdkit.Chem import rdFingerprintGenerator

    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()
    generator = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)
    with rdBase.BlockLogs():
        return [generator.GetFingerprint(mol) for mol in map(Chem.MolFromSmiles, lines) if mol]


def run_cpu(rows, queries):
    """RDKit is timed on its scores alone, with no top k, and its vectors stay in the cache: both favour it."""
    from rdkit import DataStructs

    distinct = nci_fingerprints()
    order = np.arange(rows) % len(distinct)
    vectors = [distinct[row] for row in order]
    library = np.array([list(DataStructs.BitVectToBinaryText(vector)) for vector in distinct], np.uint8)[
        order
    ]
    print(
        f"One core of {processor()} - {len(distinct):,} NCI compounds repeated to {rows:,}, 2048 bits, k {K}"
    )
    for count in (queries, 1):

        def bulk(count=count):
            return (DataStructs.BulkTanimotoSimilarity(query, vectors) for query in vectors[:count])

        def search(count=count):
            return best_rows(library, 0, *prepared(library[:count]), K, 0.0)

        expected = [np.argsort(-np.array(scores), kind="stable")[:K] for scores in bulk()]
        np.testing.assert_equal(ordered(search())[1], expected)
        theirs = median_seconds(lambda: sum(map(len, bulk())), 3, time.process_time)
        ours = median_seconds(search, 3, time.process_time)
        print(
            f"queries: {count:<5} RDKit {count * rows / theirs:.3g} pairs/s, "
            f"headrace {count * rows / ours:.3g} pairs/s: {theirs / ours:.1f} times RDKit"
        )


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--rows", type=int, help="1,048,576 on a GPU and 200,000 on the CPU")
    parser.add_argument("--queries", type=int, help="1,024 on a GPU and 64 on the CPU")
    options = parser.parse_args(arguments)
    if options.device == "cuda":
        run_cuda(options.rows or 1 << 20, options.queries or 1024)
    else:
        run_cpu(options.rows or 200_000, options.queries or 64)


if __name__ == "__main__":
    main()
