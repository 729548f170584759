"""Large stores of generated data, made quickly: one block is encoded, and its files are copied along axis 0."""

import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

from headrace.units import KiB, MiB

COLUMNS = 65536
BLOCK_BYTES = 64 * MiB
CODECS = {
    "raw": [],
    "zstd": [ZstdCodec(level=0)],
    "zstd+crc32c": [ZstdCodec(level=0), Crc32cCodec()],
    "blosc-lz4": [BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")],
}


def coordinates(size_bytes):
    """Atoms that jiggle about fixed places, at the precision of an XTC file."""
    random = np.random.default_rng(1)
    moved = random.standard_normal((size_bytes // 4 // COLUMNS, COLUMNS), np.float32)
    return np.round((moved + random.random(COLUMNS, np.float32) * 100) * 100) / np.float32(100)


def reflectances(size_bytes):
    """A smooth signal with sensor noise."""
    noise = np.random.default_rng(2).standard_normal((size_bytes // 2 // COLUMNS, COLUMNS), np.float32)
    return (3000 + 1500 * np.sin(np.arange(COLUMNS, dtype=np.float32) / 300) + 40 * noise).astype(np.int16)


def fingerprints(size_bytes):
    """Sparse bits, as many set as in Morgan fingerprints."""
    random, bits = np.random.default_rng(3), np.zeros(size_bytes * 8, bool)
    bits[random.integers(len(bits), size=round(len(bits) * 0.0233))] = True
    return np.packbits(bits).reshape(-1, COLUMNS)


@dataclass(frozen=True)
class Kind:
    values: object
    codec: str
    chunk_bytes: int
    shard_bytes: int | None = None


KINDS = {
    "coordinates-raw": Kind(coordinates, "raw", 4 * MiB),
    "coordinates-zstd": Kind(coordinates, "zstd", 4 * MiB),
    "cube-zstd": Kind(reflectances, "zstd", 256 * KiB),
    "fingerprints-zstd": Kind(fingerprints, "zstd", MiB),
    "cube-blosc": Kind(reflectances, "blosc-lz4", 4 * MiB),
    "cube-zstd-sharded": Kind(reflectances, "zstd", 256 * KiB, BLOCK_BYTES),
    "coordinates-zstd-crc32c": Kind(coordinates, "zstd+crc32c", 4 * MiB),
    "coordinates-zstd-large": Kind(coordinates, "zstd", 32 * MiB),
    "cube-zstd-small": Kind(reflectances, "zstd", 32 * KiB),
}


def make_kind(name, path, size_bytes, distinct_bytes=math.inf):
    """Write one of `KINDS`, and return the block that it repeats."""
    kind = KINDS[name]
    block = kind.values(min(BLOCK_BYTES, size_bytes))
    chunks, shards = (size and _shape_of(size, block) for size in (kind.chunk_bytes, kind.shard_bytes))
    write_repeated(path, block, size_bytes, chunks, kind.codec, shards, distinct_bytes)
    return block


def _shape_of(size_bytes, block):
    """Whole rows of the block, or a part of one."""
    rows = min(size_bytes // block[0].nbytes, len(block))
    return (rows, COLUMNS) if rows else (1, size_bytes // block.itemsize)


def write_repeated(
    path, block, size_bytes, chunks, codec="zstd", shards=None, distinct_bytes=math.inf, **options
):
    """An array of about `size_bytes` that repeats `block`, whose first axis holds whole chunks or shards.

    The copies are real files, so that the page cache holds as much as it would for real data. Beyond
    `distinct_bytes` they are hard links to those, which are quick to make and take no room.
    """
    path, repeats = Path(path), max(round(size_bytes / block.nbytes), 1)
    shutil.rmtree(path, ignore_errors=True)
    shape = (len(block) * repeats, *block.shape[1:])
    array = zarr.create_array(
        path,
        shape=shape,
        dtype=block.dtype,
        chunks=chunks,
        shards=shards,
        compressors=CODECS[codec],
        **options,
    )
    array[: len(block)] = block
    rows = len(block) // (shards or chunks)[0]
    files = [
        (file.relative_to(path / "c").parts, file.read_bytes())
        for file in (path / "c").rglob("*")
        if file.is_file()
    ]

    distinct = max(round(min(size_bytes, distinct_bytes) / block.nbytes), 1)

    def copy(repeat):
        for (row, *rest), content in files:
            target, original = (
                "/".join([f"{path}/c/{int(row) + own * rows}", *rest]) for own in (repeat, repeat % distinct)
            )
            Path(target.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
            if repeat >= distinct:
                os.link(original, target)
                continue
            descriptor = os.open(target, os.O_WRONLY | os.O_CREAT, 0o666)
            assert os.write(descriptor, content) == len(content)
            os.close(descriptor)

    # With small files, more threads only queue for the GIL.
    with ThreadPoolExecutor(3 if len(files) > 100 else 12) as threads:
        list(threads.map(copy, range(1, distinct)))
    for repeat in range(distinct, repeats):
        copy(repeat)
    return math.prod(shape) * block.itemsize
