"""A variable of raster files, read whole by each route."""

from contextlib import closing
from unittest import mock

import numpy as np
from storage.reading import POISON, all_chunks, grid_of

import headrace
from headrace.sources.opening import open_source
from headrace.sources.rasters import block_reader
from headrace.sources.rasters.library_reader import LibraryReader
from headrace.storage.native import symbols
from headrace.storage.opening import format_of, open_reader
from headrace.storage.reader import Decoded
from headrace.testing.decoder import decode_pieces


def read_chunks(reader, chunks, packed=False):
    """The chunks' bytes. With `packed` they take the device route, simulated. Buffers have a guard after them."""
    form = reader.format
    out, slab, blocks = (
        np.full(len(chunks) * size + 16, POISON, np.uint8)
        for size in (form.chunk_bytes, form.encoded_bytes, form.block_bytes)
    )
    if packed and form.device_kinds:
        fetched = reader.read_encoded(chunks, slab[:-16])
        if (
            decode_pieces(slab[: fetched.used_bytes], fetched.pieces, None, form.block_bytes, blocks[:-16])
            >= 0
        ):
            reader.read_decoded(chunks, out[:-16])
            raise AssertionError("the device failed where the host did not")
        reader.assemble(blocks[:-16], Decoded(chunks, out[:-16], np, None))
    else:
        reader.read_decoded(chunks, out[:-16])
    assert all((buffer[-16:] == POISON).all() for buffer in (out, slab, blocks))
    return out[:-16]


def read_variable(variable, route):
    """Half of the chunks go in a random order.

    `route` is library, device, or one of the host's: small (NumPy), host (compiled) and python (compiled, with the
    bytes fetched as from a server).
    """
    padded = np.empty(np.multiply(grid_of(variable), variable.chunks), variable.dtype)
    reader = LibraryReader(variable.opener.layout, "") if route == "library" else open_reader(variable)
    order, lengths = reader.format.order, np.array(variable.chunks)
    with (
        closing(reader),
        mock.patch.object(symbols, "HAS_FILES", symbols.HAS_FILES and route != "python"),
        mock.patch.object(block_reader, "_SMALL_BYTES", block_reader._SMALL_BYTES * (route == "small")),
    ):
        in_order, others = np.array_split(all_chunks(variable), 2)
        for group in (in_order, np.random.default_rng(0).permutation(others)):
            data = read_chunks(reader, group, route == "device").view(variable.dtype)
            for chunk, values in zip(group, data.reshape(len(group), *lengths[list(order)]), strict=True):
                padded[*map(slice, chunk * lengths, (chunk + 1) * lengths)] = values.transpose(
                    np.argsort(order)
                )
    return padded[*map(slice, variable.shape)]


def stream_variable(files, variable, **settings):
    values = np.empty(variable.shape, variable.dtype)
    for batch in headrace.batches(files, variable.name, **settings):
        values[batch.region] = batch.data if isinstance(batch.data, np.ndarray) else batch.data.get()
    return values


def check_every_route(files, name, expected, device="cpu"):
    """Every route gives the same bits, whose physical values are `expected` in the variable's own precision.

    Returns the variable's `ChunkFormat`.
    """
    variable = open_source(files).variable(name)
    found = read_variable(variable, "library")
    precision = variable.dtype if variable.dtype.kind == "f" else np.float64
    physical = variable.packing.decode(found, np.float64).astype(precision)
    np.testing.assert_array_equal(physical, np.asarray(expected).astype(precision), strict=True)
    if device == "cpu":
        others = [read_variable(variable, route) for route in ("small", "host", "device", "python")]
    else:
        others = [
            stream_variable(files, variable, device=device, decode=route) for route in ("host", "device")
        ]
    for other in others:
        np.testing.assert_array_equal(other.view(f"u{found.itemsize}"), found.view(f"u{found.itemsize}"))
    return format_of(variable)
