"""The GPU's zstd decoder against libzstd. Without a GPU, the same kernels run on the host under sanitizers."""

import functools

import numpy as np
import pytest
import zstandard

from headrace import pieces
from headrace.codecs import zstd
from headrace.storage.native.frames import is_plain_zstd
from headrace.units import KiB, MiB
from support import decoders
from support.decoders import CONTENTS, damaged_streams, host_build, sound_streams, wrong_streams

on_gpu = functools.partial(decoders.on_gpu, zstd.ZstdOnDevice())


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    folder, macros = tmp_path_factory.mktemp("zstd"), zstd.MACROS | {"THREADS": 64}
    return host_build(folder, zstd.CUDA, macros, lambda size: zstd.scratch_layout(np.array([size])))


@pytest.fixture(
    params=[pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("host", marks=pytest.mark.slow)]
)
def decode(request):
    return on_gpu if request.param == "gpu" else request.getfixturevalue("on_host")


def compressed(random, content):
    """At any level, in one piece or flushed now and then, with or without its size in the header."""
    level = int(random.choice([-5, 1, 3, 3, 7, 13, 19 if len(content) < 300_000 else 9]))
    changes = {"min_match": 3} if level > 9 else {"window_log": 12} if random.random() < 0.1 else {}
    parameters = zstandard.ZstdCompressionParameters.from_level(level, source_size=len(content), **changes)
    compressor = zstandard.ZstdCompressor(compression_params=parameters)
    if random.random() < 0.6:
        return compressor.compress(content)
    stream, step = compressor.compressobj(), int(random.integers(4096, 60_000))
    blocks = [
        stream.compress(content[start : start + step]) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for start in range(0, len(content), step)
    ]
    return b"".join(blocks) + stream.flush()


def by_libzstd(frame, size):
    try:
        return zstd.Zstd().decompress(frame, size)
    except Exception:
        return None


def test_any_frame_decodes_to_what_was_compressed(decode):
    count, most_bytes = (300, MiB) if decode is on_gpu else (150, 400 * KiB)
    assert wrong_streams(decode, sound_streams(compressed, count, most_bytes, seed=1)) == []


@pytest.mark.gpu
def test_a_match_reaches_far_back_in_a_large_frame():
    content = np.random.default_rng(0).bytes(100 * MiB) * 2
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=27, enable_ldm=True)
    frame = zstandard.ZstdCompressor(compression_params=parameters).compress(content)
    assert len(frame) < 101 * MiB
    assert wrong_streams(on_gpu, [(frame, content)]) == []


def test_the_most_sequences_that_a_frame_can_hold_fit_the_scratch(decode):
    """Each block has no literals, and 43,690 matches of three bytes that take no bits at all."""
    sequences = b"\x00\xff" + (43_690 - 0x7F00).to_bytes(2, "little") + b"\x54\x00\x00\x00\x01"
    blocks = [(0, b"12345678"), *[(2, sequences)] * 3]
    frame = b"\x28\xb5\x2f\xfd\x00\x50" + b"".join(
        (len(content) << 3 | kind << 1 | (number == 3)).to_bytes(3, "little") + content
        for number, (kind, content) in enumerate(blocks)
    )
    content = zstandard.ZstdDecompressor().decompress(frame, MiB)
    assert len(content) == 8 + 9 * 43_690
    assert wrong_streams(decode, [(frame, content)]) == []


def test_a_damaged_frame_is_refused_or_decodes_as_libzstd_has_it(decode):
    frames, sizes = zip(*damaged_streams(compressed, 3000, 6 * KiB, seed=2), strict=True)
    found = decode(frames, sizes)
    # The gate holds a frame to its header's size and window, which the kernels do not look at.
    admitted = [
        i for i, frame in enumerate(frames) if is_plain_zstd(np.frombuffer(frame, np.uint8), sizes[i])
    ]
    decoded = [i for i in admitted if found[i] is not None]
    assert [i for i in decoded if found[i] != by_libzstd(frames[i], sizes[i])] == []
    assert 100 < len(decoded) < len(admitted) - 100


def test_the_gate_keeps_a_frame_with_more_blocks_than_there_is_room_for_on_the_host():
    content = CONTENTS["words"](np.random.default_rng(0), 64 * KiB)[: 64 * KiB]

    def is_admitted(step):
        stream, parts = zstandard.ZstdCompressor().compressobj(), []
        for start in range(0, len(content), step):
            parts += [stream.compress(content[start : start + step])]
            parts += [stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
        return is_plain_zstd(np.frombuffer(b"".join(parts) + stream.flush(), np.uint8), len(content))

    assert is_admitted(pieces.ZSTD_BYTES_PER_BLOCK)
    assert not is_admitted(pieces.ZSTD_BYTES_PER_BLOCK // 2)


def test_the_budget_allows_for_the_scratch():
    sizes = np.full(100, 32 * KiB)
    assert zstd.scratch_layout(sizes).end <= zstd.ZstdOnDevice.scratch * sizes.sum()
