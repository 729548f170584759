"""The GPU's deflate decoder against zlib. Without a GPU, the same kernel runs on the host under sanitizers."""

import functools
import zlib

import deflate as libdeflate
import numpy as np
import pytest

from headrace.codecs import deflate
from headrace.units import KiB, MiB
from support import decoders
from support.decoders import damaged_streams, host_build, sound_streams, wrong_streams

on_gpu = functools.partial(decoders.on_gpu, deflate.ZlibOnDevice())
STRATEGIES = [zlib.Z_DEFAULT_STRATEGY] * 3 + [zlib.Z_FIXED, zlib.Z_RLE, zlib.Z_HUFFMAN_ONLY]


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    macros = deflate.MACROS | {"THREADS": 64, "TILE_BYTES": 2 * KiB}
    return host_build(tmp_path_factory.mktemp("deflate"), deflate.CUDA, macros)


@pytest.fixture(
    params=[pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("host", marks=pytest.mark.slow)]
)
def decode(request):
    return on_gpu if request.param == "gpu" else request.getfixturevalue("on_host")


def compressed(random, content):
    """A piece from libdeflate or from zlib, at any level, whole or flushed now and then."""
    if random.random() < 0.4:
        return bytes(libdeflate.zlib_compress(content, int(random.choice([1, 6, 12]))))[2:]
    level, memory = int(random.choice([0, 1, 1, 6, 6, 9])), int(random.choice([4, 8, 9]))
    encoder = zlib.compressobj(level, zlib.DEFLATED, 15, memory, int(random.choice(STRATEGIES)))
    step = len(content) if random.random() < 0.7 else int(random.integers(500, 20_000))
    blocks = [
        encoder.compress(content[start : start + step]) + encoder.flush(int(random.choice([1, 2, 3])))
        for start in range(0, len(content) - step, step)
    ]
    return (b"".join(blocks) + encoder.compress(content[len(blocks) * step :]) + encoder.flush())[2:]


def by_zlib(piece):
    try:
        return zlib.decompress(piece[: -deflate.CHECKSUM_BYTES], -zlib.MAX_WBITS)
    except zlib.error:
        return None


def test_any_stream_decodes_to_what_was_compressed(decode):
    count, most_bytes = (400, MiB) if decode is on_gpu else (66, 80 * KiB)
    assert wrong_streams(decode, sound_streams(compressed, count, most_bytes, seed=1)) == []


def test_the_longest_codes_and_the_farthest_matches_decode(decode):
    random = np.random.default_rng(0)
    rare = random.permutation(
        np.repeat(np.arange(16, dtype="u1"), np.rint(1.75 ** np.arange(16)).astype(int))
    )
    encoder = zlib.compressobj(6, zlib.DEFLATED, 15, 9, zlib.Z_HUFFMAN_ONLY)
    far = random.bytes(32 * KiB) * 2
    pairs = [
        ((encoder.compress(rare) + encoder.flush())[2:], rare.tobytes()),
        (bytes(libdeflate.zlib_compress(far[: 32 * KiB - 1] * 2, 12))[2:], far[: 32 * KiB - 1] * 2),
        (bytes(libdeflate.zlib_compress(far, 12))[2:], far),
    ]
    assert len(pairs[1][0]) < 40 * KiB
    assert wrong_streams(decode, pairs) == []


def test_a_damaged_stream_is_refused_or_decodes_as_zlib_has_it(decode):
    """zlib also refuses codes that leave bit strings unused, which do no harm unless the stream holds one."""
    count = 3000 if decode is on_gpu else 600
    pieces, sizes = zip(*damaged_streams(compressed, count, 3 * KiB, seed=2), strict=True)
    found, expected = decode(pieces, sizes), list(map(by_zlib, pieces))
    both = [i for i in range(count) if found[i] is not None and expected[i] is not None]
    assert [i for i in both if found[i] != expected[i]] == []
    assert found.count(None) > count / 4
    if decode is on_gpu:  # Its checksums are verified too.
        decoded = [i for i in range(count) if found[i] is not None]
        assert [i for i in decoded if zlib.adler32(found[i]).to_bytes(4, "big") != pieces[i][-4:]] == []
    else:
        assert len(both) > count / 10
