"""Fuzzes the compiled parsers of zstd frames, Blosc frames and shard indexes, on the host only.

    NUMBA_BOUNDSCHECK=1 PYTHONPATH=tests python -m storage.fuzz [ROUNDS] [SEED]

Each mutant must end alike by the compiled loop and by the Python reader: the same bytes, or a damage error.
Where the gate admits a mutant, its pieces must be in bounds, and must not decode to anything but those bytes.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numcodecs
import numpy as np
import zstandard
from storage.reading import read_group, reader_of
from storage.stores import VALUES, make
from zarr.codecs import BytesCodec, ShardingCodec, ZstdCodec

from headrace.errors import DamagedChunkError
from headrace.jit import entry
from headrace.jit.background import wait_for_compilers
from headrace.jit.calling import CompiledCodeError
from headrace.storage.native import frames, workspace

WIDE_WINDOW = bytes([11 << 3])
EDGE_VALUES = (
    0,
    1,
    2,
    15,
    16,
    127,
    128,
    255,
    2**16,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**63 - 1,
    2**63,
    2**64 - 1,
)


def mutate(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randrange(min(len(data), random.choice([16, 64, len(data)])) or 1)
        width = random.choice([1, 1, 3, 4, 8])
        at -= at % random.choice([1, width])
        old = int.from_bytes(data[at : at + width], "little")
        new = random.choice(
            [old ^ 1 << random.randrange(8 * width), old + random.randint(-9, 9)] * 3 + [None] * 3
        )
        new = random.choice([*EDGE_VALUES, len(data), len(data) - 4]) if new is None else new
        data[at : at + width] = (new % 256**width).to_bytes(width, "little")
    if random.random() < 0.15:
        del data[random.randrange(min(len(data), random.choice([24, len(data)]))) :]
        if random.random() < 0.5 and len(data) >= 16:  # Get past Blosc's check of its own length.
            data[12:16] = len(data).to_bytes(4, "little")
    return bytes(data)


def outcome(reader, chunks, encoded=False):
    try:
        return read_group(reader, chunks, encoded)[0].tobytes()
    except DamagedChunkError:
        return None


def targets(folder):
    """Name, array, the chunks to read, and sound contents of its object c/0/0."""
    noisy = VALUES[:16] * 256 + np.random.default_rng(0).integers(0, 256, (16, 1024), np.int32)
    streamed = zstandard.ZstdCompressor(write_content_size=False).compressobj()
    blocks = [
        streamed.compress(row.tobytes()) + streamed.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for row in noisy
    ]
    zstd = [zstandard.compress(noisy.tobytes()), zstandard.compress(bytes(noisy.nbytes))]
    yield "zstd", make(folder / "zstd"), [[0, 0]], [*zstd, b"".join(blocks) + streamed.flush()]
    for name in ("lz4", "zstd"):
        shapes = [(5, 1, 0), (5, 2, 10_000), (5, 0, 20_000), (0, 1, 0)]
        seeds = [numcodecs.Blosc(name, *shape).encode(noisy) for shape in shapes]
        yield f"blosc-{name}", make(folder / f"blosc-{name}", f"blosc-{name}"), [[0, 0]], seeds
    for name, inner in (("index-raw", []), ("index-zstd", [ZstdCodec()])):
        codecs = {"codecs": [BytesCodec(), *inner], "index_codecs": [BytesCodec()]}
        sharding = ShardingCodec(chunk_shape=(1, 8), index_location="start", **codecs)
        path = make(folder / name, "raw", VALUES[:4, :8], chunks=(4, 8), serializer=sharding)
        yield name, path, [[row, 0] for row in range(4)], [(path / "c/0/0").read_bytes()]


def check(path, chunks, mutant):
    """What became of the mutant."""
    (path / "c/0/0").write_bytes(mutant)
    reader, chunks = reader_of(path), np.array(chunks)  # A new one: file times are too coarse for its index.
    expected = outcome(reader_of(path, direct=False), chunks)
    if (native := outcome(reader, chunks)) != expected:
        # Only a streaming decoder minds a zstd window that is too small; a wide one must settle it.
        assert expected is None
        assert mutant.startswith(zstandard.FRAME_HEADER)
        (path / "c/0/0").write_bytes(mutant[:5] + WIDE_WINDOW + mutant[6:])
        assert outcome(reader_of(path, direct=False), chunks) == native
        return "window too small"
    try:
        assert outcome(reader, chunks, encoded=True) == expected
    except (zstandard.ZstdError, RuntimeError, ValueError):
        assert expected is None
        return "damaged inside a payload"
    return "damaged" if expected is None else "decoded"


def main(rounds=2000, seed=0):
    try:
        entry(lambda data: frames.little_endian(data, 0, 2))(np.zeros(1, np.uint8))
        sys.exit("Bounds are not being checked: set NUMBA_BOUNDSCHECK=1.")
    except CompiledCodeError:
        pass
    workspace.start_compiling()
    wait_for_compilers()
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        for name, path, chunks, seeds in targets(Path(folder)):
            tally = Counter()
            for _ in range(rounds):
                mutant = mutate(chance.choice(seeds), chance)
                try:
                    tally[check(path, chunks, mutant)] += 1
                except AssertionError:
                    print(f"{name}: {len(mutant)} bytes that begin {mutant[:80].hex()}")
                    raise
            assert tally["damaged"]
            assert tally["decoded"]
            print(name, dict(tally))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
