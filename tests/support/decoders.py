"""Compressed streams of many contents, and a decoder's kernels run on them: on a GPU, or compiled for the host."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from headrace.codecs.interface import DevicePieces


def _words(random, size):
    words = [random.bytes(length) for length in random.integers(3, 12, 300)]
    return b"".join(words[i] for i in random.zipf(1.3, size // 3 + 1) % len(words))


def _runs(random, size):
    lengths = random.geometric(1 / random.choice([4, 300, 50_000]), size // 3 + 1)
    lengths = lengths[: np.searchsorted(lengths.cumsum(), size) + 1]
    return np.repeat(random.integers(256, size=len(lengths), dtype=np.uint8), lengths).tobytes().ljust(size)


def _records(random, size):
    """Each differs from the one before in a byte or two, so matches copy matches, at recent offsets."""
    width = int(random.integers(5, 70))
    changes = random.random((size // width + 1, width)) < 1.5 / width
    return changes.cumsum(axis=0, dtype=np.uint8).tobytes()


def _mixed(random, size):
    kinds = [kind for kind in CONTENTS.values() if kind is not _mixed]
    return b"".join(random.choice(kinds)(random, size // 5 + 1)[: size // 5 + 1] for _ in range(5))


CONTENTS = {
    "noise": lambda random, size: random.bytes(size),
    "zeros": lambda random, size: bytes(size),
    "few values": lambda random, size: random.geometric(0.3, size).astype(np.uint8).tobytes(),
    "coordinates": lambda random, size: (random.random(size // 4 + 1) * 100).round(2).astype("f4").tobytes(),
    "reflectances": lambda random, size: random.normal(3000, 40, size // 2 + 1).astype("i2").tobytes(),
    "fingerprints": lambda random, size: np.packbits(random.random(8 * size) < 0.02).tobytes(),
    "triples": lambda random, size: random.integers(256, size=(40, 3), dtype=np.uint8)[
        random.integers(40, size=size // 3 + 1)
    ].tobytes(),
    "words": _words,
    "runs": _runs,
    "records": _records,
    "mixed": _mixed,
}


def sound_streams(compressed, count, most_bytes, seed):
    """Pairs of a stream and its content."""
    random, kinds, pairs = np.random.default_rng(seed), list(CONTENTS.values()), []
    for number in range(count):
        size = int(most_bytes ** (random.random() ** 0.3))
        content = kinds[number % len(kinds)](random, size)[:size]
        pairs.append((compressed(random, content), content))
    return pairs


def damaged_streams(compressed, count, most_bytes, seed):
    """Pairs of a stream and the size that it should have. Most of the damage is near the headers and tables."""
    random, sound, pairs = (
        np.random.default_rng(seed),
        sound_streams(compressed, count // 20, most_bytes, seed),
        [],
    )
    for number in range(count):
        stream, content = sound[number % len(sound)]
        stream = bytearray(stream)
        for _ in range(random.integers(1, 3)):
            place = (
                int(len(stream) ** random.random()) if random.random() < 0.6 else random.integers(len(stream))
            )
            stream[min(place, len(stream) - 1)] ^= 1 << int(random.integers(8))
        pairs.append((bytes(stream), len(content)))
    return pairs


def on_gpu(decoder, streams, sizes):
    """What each stream decodes to, or None where the kernels refuse it. The bytes between targets are checked."""
    import cupy

    source_bytes, target_bytes = np.array([len(stream) for stream in streams]), np.array(sizes)
    packed = cupy.asarray(np.frombuffer(b"".join(streams), np.uint8))
    ends = (target_bytes + 1).cumsum() - 1
    decoded, starts = cupy.full(int(ends[-1]) + 1, 0xA5, np.uint8), ends - target_bytes
    sources = packed.data.ptr + source_bytes.cumsum() - source_bytes
    table = cupy.asarray(np.array([sources, source_bytes, decoded.data.ptr + starts, target_bytes]))
    kept = []

    def scratch(name, size):
        kept.append(cupy.full(size, 0xA5, np.uint8))
        return kept[-1]

    statuses, found = decoder.on_gpu(DevicePieces(table, source_bytes, target_bytes, scratch, None))
    is_sound, decoded = (statuses.get() == 0) & (found.get() == target_bytes), decoded.get()
    assert (decoded[ends] == 0xA5).all()
    return [decoded[a:b].tobytes() if ok else None for a, b, ok in zip(starts, ends, is_sound, strict=True)]


def host_build(folder, source, macros, layout=lambda size: ()):
    """A function like `on_gpu`, which fails if the kernels read or write out of bounds.

    `layout` gives the further numbers that the program takes for a target of some size.
    """
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    here, program = Path(__file__).parent, folder / source.path.stem
    (folder / source.path.name).write_text(source.text(**macros))
    checks = "-fsanitize=address,bounds,alignment,shift-exponent,integer-divide-by-zero"
    options = ["-std=c++17", "-O1", "-g", "-w", checks, "-fno-sanitize-recover=all", f"-I{folder}"]
    subprocess.run(["g++", *options, here / f"{program.name}_on_host.cpp", "-o", program], check=True)

    def decode(streams, sizes):
        requests = [
            np.array([len(stream), size, *layout(size)], np.int64).tobytes() + stream
            for stream, size in zip(streams, sizes, strict=True)
        ]
        quiet = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
        done = subprocess.run(
            [program], input=b"".join(requests), capture_output=True, env=quiet, check=False
        )
        assert done.returncode == 0, done.stderr.decode()
        found, at = [], 0
        for size in sizes:
            is_sound = np.frombuffer(done.stdout, np.int64, 2, at).tolist() == [0, size]
            at += 16 + size
            found.append(done.stdout[at - size : at] if is_sound else None)
        return found

    return decode


def wrong_streams(decode, pairs):
    streams, contents = zip(*pairs, strict=True)
    found = decode(streams, [len(content) for content in contents])
    return [number for number, content in enumerate(contents) if found[number] != content]
