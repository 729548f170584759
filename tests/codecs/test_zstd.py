"""The GPU's zstd decoder against libzstd. Without a GPU, the same kernels run on the host under sanitizers."""

import numpy as np
import pytest
import zstandard

from headrace import pieces
from headrace.codecs import zstd
from headrace.storage.native.frames import is_plain_zstd
from headrace.units import KiB, MiB
from support.zstd import CONTENTS, damaged_frames, host_build, on_gpu, sound_frames


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    return host_build(tmp_path_factory.mktemp("zstd"), threads=64)


@pytest.fixture(
    params=[pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("host", marks=pytest.mark.slow)]
)
def decode(request):
    return on_gpu if request.param == "gpu" else request.getfixturevalue("on_host")


def wrong_frames(decode, pairs):
    frames, contents = zip(*pairs, strict=True)
    found = decode(frames, [len(content) for content in contents])
    return [number for number, content in enumerate(contents) if found[number] != content]


def by_libzstd(frame, size):
    try:
        return zstd.Zstd().decompress(frame, size)
    except Exception:
        return None


def test_any_frame_decodes_to_what_was_compressed(decode):
    count, most_bytes = (300, MiB) if decode is on_gpu else (150, 400 * KiB)
    assert wrong_frames(decode, sound_frames(count, most_bytes, seed=1)) == []


@pytest.mark.gpu
def test_a_match_reaches_far_back_in_a_large_frame():
    content = np.random.default_rng(0).bytes(100 * MiB) * 2
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=27, enable_ldm=True)
    frame = zstandard.ZstdCompressor(compression_params=parameters).compress(content)
    assert len(frame) < 101 * MiB
    assert wrong_frames(on_gpu, [(frame, content)]) == []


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
    assert wrong_frames(decode, [(frame, content)]) == []


def test_a_damaged_frame_is_refused_or_decodes_as_libzstd_has_it(decode):
    frames, sizes = zip(*damaged_frames(3000, 6 * KiB, seed=2), strict=True)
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
