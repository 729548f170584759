"""gzip and zlib chunks: which streams the gate admits, and that a device verifies their checksums."""

import gzip
import io
import zlib

import numcodecs
import numpy as np
import pytest
import zarr
from storage.reading import assert_same_bits, read_group, reader_of, stream_array

import headrace
from headrace.codecs.registry import find_codec
from headrace.errors import DamagedChunkError

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.integers(1, 40, 30_000, "u1")
FIRST = np.array([[0]])
COMPRESSORS = {"gzip": numcodecs.GZip(), "zlib": numcodecs.Zlib()}


def store_of(path, name, streams, size=VALUES.size):
    shape = size * len(streams)
    zarr.create_array(
        path, shape=shape, chunks=size, dtype="u1", compressors=COMPRESSORS[name], zarr_format=2
    )
    for number, stream in enumerate(streams):
        (path / str(number)).write_bytes(stream)
    return path


def compressed(name, values, level=6, strategy=zlib.Z_DEFAULT_STRATEGY):
    encoder = zlib.compressobj(level, zlib.DEFLATED, 31 if name == "gzip" else 15, 8, strategy)
    return encoder.compress(values) + encoder.flush()


def named_member(name, values):
    stream = io.BytesIO()
    with gzip.GzipFile(name, "wb", fileobj=stream) as member:
        member.write(values)
    return stream.getvalue()


def sound_streams(name, values):
    """Stored, fixed and dynamic blocks. The names put gzip's streams at every alignment."""
    streams = [compressed(name, values, *how) for how in ((0,), (1,), (9,), (6, zlib.Z_FIXED))]
    return streams + [named_member("x" * length, values) for length in range(1, 5) if name == "gzip"]


@pytest.mark.parametrize("name", COMPRESSORS)
def test_sound_streams_pass_the_gate(tmp_path, name):
    streams = sound_streams(name, VALUES)
    chunks = np.arange(len(streams))[:, None]
    data, fetched = read_group(reader_of(store_of(tmp_path, name, streams)), chunks, encoded=True)
    assert (data.tobytes(), fetched.host_decoded) == (VALUES.tobytes() * len(streams), 0)


def test_the_constant_byte_of_a_shuffled_field_is_not_taken_for_a_hole(tmp_path):
    stream = compressed("zlib", VALUES.tobytes() + b"\x43" * 2**20)
    assert bytes(512) in stream
    reader = reader_of(store_of(tmp_path, "zlib", [stream], VALUES.size + 2**20))
    assert read_group(reader, FIRST, encoded=True)[1].host_decoded == 0


@pytest.mark.parametrize("name", COMPRESSORS)
@pytest.mark.parametrize("count", [1, 2])
def test_the_host_decodes_every_stream_of_a_chunk_whose_size_it_is_not_told(name, count):
    decoded = find_codec(name).decode(compressed(name, VALUES) * count, 2**31)
    assert bytes(decoded) == VALUES.tobytes() * count


DAMAGE = {
    "a wrong offset": lambda stream, start: stream[1:],
    "a reserved type of block": lambda stream, start: stream[:start] + b"\x07" + stream[start + 1 :],
    "an incomplete code": lambda stream, start: stream[: start + 3] + bytes(7) + stream[start + 10 :],
    "an unwritten page": lambda stream, start: stream[:5000] + bytes(4096) + stream[9096:],
    "an unwritten end": lambda stream, start: stream[:-20] + bytes(20),
    "too few bytes": lambda stream, start: stream[:20] + stream[-8:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", COMPRESSORS)
def test_the_usual_damage_is_kept_from_a_device(tmp_path, name, damage):
    stream = DAMAGE[damage](compressed(name, VALUES), 10 if name == "gzip" else 2)
    reader = reader_of(store_of(tmp_path, name, [stream]))
    with pytest.raises(DamagedChunkError):
        reader.read_encoded(FIRST, np.empty(reader.format.encoded_bytes, np.uint8))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 15, 4097, 70_001, 2**22 + 16])
@pytest.mark.parametrize("name", COMPRESSORS)
def test_streams_of_any_size_and_alignment_decode_on_a_gpu(tmp_path, name, size):
    values = np.random.default_rng(size).integers(200, 256, size, "u1")
    streams = sound_streams(name, values)
    found = stream_array(store_of(tmp_path, name, streams, size), "cuda", "device")
    assert_same_bits(found, np.tile(values, len(streams)))


@pytest.mark.parametrize("device", ["test", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("changed", [0, 12_345, -1])
@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_device_finds_one_changed_byte_by_the_checksum(tmp_path, name, changed, device):
    """The stream is a sound one of other values."""
    sound, other, trailer_bytes = compressed(name, VALUES), VALUES.copy(), 8 if name == "gzip" else 4
    other[changed] += 1
    wrong = compressed(name, other)[:-trailer_bytes] + sound[-trailer_bytes:]
    store = store_of(tmp_path / "a.zarr", name, [sound, wrong, sound])
    assert read_group(reader_of(store), FIRST, encoded=True)[1].host_decoded == 0
    with pytest.raises(DamagedChunkError, match=r"Chunk 1 .*incorrect data check"):
        headrace.run("stats", store, tmp_path / "out", device=device, decode="device")
