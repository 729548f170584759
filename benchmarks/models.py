"""`predict` from a store to a stored answer: a forest beside scikit-learn, and a network beside a `DataLoader`.

python -m benchmarks.models [forest] [network] [--device cpu] [--size 16GiB] [--trees 500] [--folder DIR]

The stores are generated, compressed with zstd, and in the page cache: one block, repeated. headrace's time is that
of a whole `headrace.run` at its defaults, in a process that has run before: it loads the model's file, reads,
computes, and writes and syncs the result. Answers are compared before any figure is printed.

scikit-learn gets its values in memory and writes nothing. It is timed on a share of the raster, in the better of
`n_jobs` and a process a core, and its time is scaled to the whole. The `DataLoader`'s processes decode chunk files
without zarr-python, its batches are pinned, and it writes nothing. It is timed for some seconds after its workers
have started, at its best setting, and scaled too.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import zarr
from numcodecs import Zstd

import headrace
from benchmarks.stores import write_repeated
from headrace.sources.compiling import compile_loops
from headrace.units import GiB, format_bytes, format_rate, parse_bytes

LAYERS, TILE = 19, 512
SITES = 20_000
FEATURES, CHUNK_ROWS = 1024, 256
DISTINCT_BYTES = 2 * GiB
CORES = len(os.sched_getaffinity(0))


def climate(shape):
    """Layers that share hills and valleys of many sizes, as those of a climate do, each with noise of its own."""
    random = np.random.default_rng(0)
    y, x = (np.arange(length, dtype="f4") for length in shape)

    def field():
        periods, phases = np.geomspace(3, 1000, 8, dtype="f4"), random.random((2, 8, 1), "f4") * 7
        down, across = np.sin(y / periods[:, None] + phases[0]), np.sin(x / periods[:, None] + phases[1])
        return (down * np.sqrt(periods / 1000)[:, None]).T @ across

    shared = [field() for _ in range(4)]
    layers = np.empty((LAYERS, *shape), "f4")
    for layer in layers:
        mixed = sum(
            weight * each for weight, each in zip(random.standard_normal(4, "f4"), shared, strict=True)
        )
        layer[...] = np.round(100 * (mixed + field() + 0.03 * random.standard_normal(shape, "f4")), 1)
    return layers


def train_forest(layers, trees, sites):
    """Presence and absence at random sites, by chance within a niche, so that the trees grow deep."""
    from sklearn.ensemble import RandomForestClassifier

    random, pixels = np.random.default_rng(1), layers.reshape(LAYERS, -1)
    values = pixels[:, random.integers(pixels.shape[1], size=sites)].T
    z = (values - values.mean(axis=0)) / values.std(axis=0)
    suitability = 1 - z[:, 0] ** 2 + z[:, 3] * z[:, 11] + z[:, 14] - 0.5 * z[:, 6] ** 2
    is_present = random.random(sites) < 1 / (1 + np.exp(-2 * suitability))
    return RandomForestClassifier(trees, n_jobs=-1, random_state=0).fit(values, is_present)


def timed(work):
    begun = time.perf_counter()
    result = work()
    return time.perf_counter() - begun, result


def time_headrace(store, params, out, options):
    """The seconds of each run, and the last result."""
    run = functools.partial(headrace.run, "predict", store, params=params, device=options.device)
    runs = [timed(functools.partial(run, out / str(number))) for number in range(options.repeats + 1)]
    return [seconds for seconds, _ in runs], runs[-1][1]


_inherited = {}
"""What forked processes find in their memory, so that neither the forest nor the values are sent to them."""


def predict_piece(rows):
    return _inherited["forest"].predict_proba(_inherited["rows"][rows])


def time_scikit_learn(forest, rows):
    """Seconds by the way of using every core, and the probabilities."""
    seconds = {}
    seconds["n_jobs"], probability = timed(lambda: forest.set_params(n_jobs=-1).predict_proba(rows))
    _inherited.update(forest=forest.set_params(n_jobs=1), rows=rows)
    ends = np.linspace(0, len(rows), CORES + 1).astype(int)
    with multiprocessing.get_context("fork").Pool(CORES) as processes:
        work = functools.partial(processes.map, predict_piece, list(map(slice, ends, ends[1:])), 1)
        seconds["processes"] = min(timed(work)[0] for _ in range(2))  # The first may wait for them to start.
    return seconds, probability


def forest_figures(folder, options):
    pixels = options.size // (4 * LAYERS)
    tile = min(TILE, int((pixels // 16) ** 0.5))
    layers = climate((tile, 8 * tile))
    forest, names = train_forest(layers, options.trees, min(SITES, layers[0].size)), []
    joblib.dump(forest, folder / "forest.joblib")
    store = zarr.create_group(folder / "climate.zarr").store.root
    for number, layer in enumerate(layers, 1):
        names.append(f"bio{number}")
        layout = {"distinct_bytes": DISTINCT_BYTES / LAYERS, "dimension_names": ("y", "x")}
        layer_bytes = write_repeated(store / names[-1], layer, 4 * pixels, (tile, tile), **layout)

    params = {"model": folder / "forest.joblib", "features": names}
    seconds, result = time_headrace(store, params, folder / "range", options)
    share = layers[:, :, : 2 * tile]
    peers, probability = time_scikit_learn(forest, np.ascontiguousarray(share.reshape(LAYERS, -1).T))
    found = result.dataset()["probability"]
    error = max(
        float(np.abs(found[:, rows, : 2 * tile].values.reshape(2, -1).T - probability).max())
        for rows in (slice(tile), slice(-tile, None))
    )
    assert error <= 1e-6, f"The probabilities differ from scikit-learn's by {error}."
    scale = layer_bytes / share[0].nbytes
    return {
        "input_bytes": LAYERS * layer_bytes,
        "nodes_a_tree": round(statistics.mean(tree.tree_.node_count for tree in forest.estimators_)),
        "depth": round(statistics.mean(tree.get_depth() for tree in forest.estimators_)),
        "peer_share": 1 / scale,
        "peer_seconds": {name: scale * each for name, each in peers.items()},
        **_ours(seconds, result, error),
    }


class Chunks:
    """A dataset whose items are batches of whole chunks, decoded straight into memory that processes share."""

    def __init__(self, path, rows):
        self.path, self.rows, self.all_rows = path, rows, zarr.open_array(path, mode="r").shape[0]

    def __len__(self):
        return -(-self.all_rows // self.rows)

    def __getitem__(self, number):
        import torch

        first = number * self.rows
        rows = min(self.rows, self.all_rows - first)
        storage = torch.UntypedStorage._new_shared(4 * rows * FEATURES)  # As PyTorch's own collating does.
        batch = torch.empty(0).set_(storage).view(rows, FEATURES)
        for chunk, values in enumerate(batch.numpy().reshape(-1, CHUNK_ROWS, FEATURES), first // CHUNK_ROWS):
            Zstd().decode((self.path / f"c/{chunk}/0").read_bytes(), out=values)
        return batch


def time_data_loader(network, store, device, workers, rows, most_seconds):
    """Seconds for the whole store, scaled from the batches that come within `most_seconds`; and their scores."""
    import torch

    chunks = Chunks(store, rows)
    loader = torch.utils.data.DataLoader(chunks, None, num_workers=workers, pin_memory=device == "cuda")
    batches, scores = iter(loader), []

    def score(batch):
        scores.append(network(batch.to(device, non_blocking=True)))

    with torch.no_grad():
        for batch in itertools.islice(batches, min(2 * workers, len(chunks) // 2)):
            score(batch)
        begun, rows_before = time.perf_counter(), sum(map(len, scores))
        for batch in batches:
            score(batch)
            if time.perf_counter() - begun > most_seconds:
                break
        scores = torch.cat(scores).cpu().numpy()
    return (time.perf_counter() - begun) * chunks.all_rows / (len(scores) - rows_before), scores[:, 0]


def network_figures(folder, options):
    import torch

    rows = max(min(options.size // 4, 64 << 20) // (4 * FEATURES * CHUNK_ROWS), 1) * CHUNK_ROWS
    block = np.round(np.random.default_rng(2).standard_normal((rows, FEATURES), "f4"), 2)
    store = folder / "rows.zarr"
    size_bytes = write_repeated(
        store, block, options.size, (CHUNK_ROWS, FEATURES), distinct_bytes=DISTINCT_BYTES
    )
    torch.manual_seed(0)
    linear, relu = torch.nn.Linear, torch.nn.ReLU()
    network = torch.nn.Sequential(linear(FEATURES, 128), relu, linear(128, 32), relu, linear(32, 1)).eval()
    program = torch.export.export(
        network, (torch.ones(4, FEATURES),), dynamic_shapes=[{0: torch.export.Dim("n")}]
    )
    torch.export.save(program, folder / "network.pt2")

    seconds, result = time_headrace(store, {"model": folder / "network.pt2"}, folder / "scores", options)
    found, peers, error = result.table()["prediction"].to_numpy(), {}, 0.0
    network.to(options.device)
    settings = itertools.product({max(CORES // 2, 1), max(CORES - 2, 1)}, options.chunks)
    for workers, chunks in sorted(settings):
        peer = time_data_loader(
            network, store, options.device, workers, chunks * CHUNK_ROWS, options.peer_seconds
        )
        peers[f"{workers} workers, {chunks} chunks a batch"], scores = peer
        error = max(error, float(np.abs(found[: len(scores)] - scores).max()))
    assert error <= 1e-5, f"The scores differ from the DataLoader's by {error}."
    return {"input_bytes": size_bytes, "peer_seconds": peers, **_ours(seconds, result, error)}


def _ours(seconds, result, error):
    """The first run compiles, and is left out of the median."""
    return {
        "seconds": statistics.median(seconds[1:]),
        "runs": seconds,
        "max_error": error,
        "limiting_seconds": result.card["limiting_seconds"],
    }


JOBS = {"forest": forest_figures, "network": network_figures}


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--size", type=parse_bytes, default=16 * GiB, help="of each store, decoded")
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chunks", type=int, nargs="+", default=[1, 4, 16], help="in a DataLoader's batch")
    parser.add_argument("--peer-seconds", type=float, default=2, help="for each setting of the DataLoader")
    parser.add_argument("--folder", type=Path)
    options, figures = parser.parse_args(arguments), {}
    compile_loops()  # Otherwise the slower routes of a first run would be timed.
    for name in options.jobs:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            figures[name] = found = JOBS[name](Path(folder), options)
        setting, peer_seconds = min(found["peer_seconds"].items(), key=lambda item: item[1])
        print(json.dumps(found))
        print(
            f"{name} on {options.device}, {format_bytes(found['input_bytes'])}: {found['seconds']:.2f} s "
            f"({format_rate(found['input_bytes'] / found['seconds'])}). The peer, on {CORES} cores with {setting}: "
            f"{peer_seconds:.2f} s, scaled. That is {peer_seconds / found['seconds']:.1f} times as fast.",
            flush=True,
        )
    return figures


if __name__ == "__main__":
    main()
