"""The GPU's way to an aligned variable gives the host's bits. These tests need no GDAL."""

import shutil
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from storage.reading import all_chunks

from headrace.formats.rasters import collection
from headrace.formats.rasters.geotiff import GdalAccess
from headrace.formats.rasters.layers import Layer, RasterFile
from headrace.kernels import CudaSource
from headrace.source import Coordinate, Packing
from headrace.sources.opening import open_source
from headrace.sources.rasters import assembling
from headrace.sources.rasters.aligned import resampling, variables
from headrace.storage.opening import open_reader
from headrace.storage.reader import Decoded
from headrace.testing.decoder import decode_pieces
from support import ROOT
from support.raster_routes import stream_variable

tifffile = pytest.importorskip("tifffile")

METHODS = ["nearest", "bilinear", "average"]
PLACES = {  # The month, the corner, the pixel's size and the layout.
    "a": (1, 0, 0, 10, {"tile": (16, 16)}),
    "b": (1, 500, -300, 10, {"tile": (32, 16)}),
    "c": (1, 333, 170, 7, {"rowsperstrip": 9}),
    "d": (2, -45, 28, 23, {"tile": (16, 16)}),
    "e": (3, 130, -70, 4, {"tile": (16, 32)}),
}


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    """TIFFs whose places are given here, as GDAL would give them."""

    def layers(paths, date_format, may_be_tiles):
        for path in paths:
            month, left, top, pixel, _ = PLACES[path.shown.stem]
            axes = {"y": top - pixel * (np.arange(50) + 0.5), "x": left + pixel * (np.arange(70) + 0.5)}
            sizes, coordinates = {"y": 50, "x": 70}, {dim: Coordinate((dim,), axes[dim]) for dim in axes}
            file = RasterFile(GdalAccess(path, "GTiff", ()), sizes, coordinates, None)
            yield Layer(file, "v", month, 0, sizes, np.dtype("u2"), Packing(missing=(0,)), {}, (1, 16, 16))

    for seed, (name, (*_, layout)) in enumerate(PLACES.items()):
        values = np.random.default_rng(seed).integers(-500, 3000, (50, 70)).clip(0).astype("u2")
        tifffile.imwrite(tmp_path / f"{name}.tif", values, compression="zlib", **layout)
    monkeypatch.setattr(collection, "_layers", lambda *given, **named: list(layers(*given, **named)))
    monkeypatch.setattr(variables, "_FEWEST_VALUES", 2**11)
    return sorted(tmp_path.glob("*.tif"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("device", ["test", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_device_gives_the_hosts_bits(scenes, device, method):
    source = open_source(scenes, {"align": method})
    variable = source.variable("v")
    expected = source.read(variable)
    assert all(np.count_nonzero(np.nan_to_num(step)) > 400 for step in expected)
    for route in ("device", "host"):
        found = stream_variable(scenes, variable, device=device, decode=route, source={"align": method})
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_kernels_give_the_hosts_bits_under_sanitizers(scenes, tmp_path, monkeypatch, method):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    program = tmp_path / "kernels"

    def launch(_, name, grid, threads, arguments, shared_bytes=0, **macros):
        if not program.exists():
            (tmp_path / "kernels.cu").write_text(assembling.CUDA.text(**macros) + resampling.CUDA.text())
            flags = ["-std=c++17", "-w", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
            harness = ROOT / "tests/support/rasters_on_host.cpp"
            subprocess.run(["g++", *flags, f"-I{tmp_path}", harness, "-o", program], check=True)
        paths = [tmp_path / f"argument {number}" for number in range(len(arguments))]
        for path, argument in zip(paths, arguments, strict=True):
            np.asarray(argument).tofile(path)
        subprocess.run(
            [program, name, *map(str, grid), *paths], check=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
        )
        written = 5 if name == "resample" else 3
        arguments[written].flat = np.fromfile(paths[written], arguments[written].dtype)

    variable = open_source(scenes, {"align": method}).variable("v")
    monkeypatch.setattr(CudaSource, "launch", launch)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=np.array))
    with closing(open_reader(variable)) as reader:
        form, chunks = reader.format, all_chunks(variable)
        sizes = form.chunk_bytes, form.chunk_bytes, form.encoded_bytes, form.block_bytes
        expected, found, slab, blocks = (np.full(len(chunks) * size, 0xAB, np.uint8) for size in sizes)
        reader.read_decoded(chunks, expected)
        assert (
            decode_pieces(slab, reader.read_encoded(chunks, slab).pieces, None, form.block_bytes, blocks) < 0
        )
        reader.assemble(blocks, Decoded(chunks, found, sys.modules["cupy"], None))
    np.testing.assert_array_equal(found.view(form.dtype), expected.view(form.dtype))
