"""Arrays that nine Zarr implementations wrote, against the hashes of their values."""

import hashlib
import importlib.util
import json

import pytest
import zarr
from storage.reading import ROUTES, read_array, reader_of, stream_array

from headrace.errors import DamagedChunkError, InputError
from support import reference_data


def public_arrays():
    """Each array's folder, and its hash, which is None unless it is numeric and this zarr-python reads it."""
    root = reference_data("zarr-public")
    peer = "zarr_python_3.1.6" if zarr.__version__.startswith("3.1.") else "zarr_python_3.4.2"
    for entry in json.loads((root / "manifest.json").read_text()):
        installed = "pcodec" not in entry["special"] or importlib.util.find_spec("pcodec")
        readable = peer in entry["read_by"] and installed and "time" not in entry["expected"]["dtype"]
        yield root / entry["path"], entry["expected"]["sha256_c_le"] if readable else None


def digest(values):
    return hashlib.sha256(values.astype(values.dtype.newbyteorder("<"), order="C", copy=False)).hexdigest()


@pytest.mark.parametrize("route", ROUTES)
def test_every_public_array_gives_its_hash(route):
    expected = {path: known for path, known in public_arrays() if known}
    assert len(expected) > 140
    assert {path: digest(read_array(path, route)) for path in expected} == expected


def test_every_public_array_streams_to_the_device(device):
    expected = {path: known for path, known in public_arrays() if known}
    assert {path: digest(stream_array(path, device, "host")) for path in expected} == expected


@pytest.mark.gpu
def test_every_public_array_with_a_device_route_decodes_there():
    expected = {
        path: known for path, known in public_arrays() if known and reader_of(path).format.device_kinds
    }
    assert len(expected) > 60
    assert {path: digest(stream_array(path, "cuda", "device")) for path in expected} == expected


def test_the_other_public_arrays_are_refused_by_name():
    for path in (path for path, known in public_arrays() if not known):
        with pytest.raises((InputError, DamagedChunkError)) as refusal:
            read_array(path, "direct")
        assert str(path) in str(refusal.value)
