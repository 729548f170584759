"""Decoding a batch's chunks on the GPU: each kind of piece by its decoder, then unshuffling."""

import math
from collections.abc import Callable
from pathlib import Path

import cupy
import numpy as np

from headrace import pieces
from headrace.codecs.interface import DevicePieces
from headrace.codecs.registry import device_decoder
from headrace.devices.interface import Encoded
from headrace.kernels import CudaSource
from headrace.workload import Array

SOURCE = CudaSource(Path(__file__).with_suffix(".cu"))
_BLOCK = 256
_BYTES_PER_BLOCK = 64 << 10
_COLUMNS = [pieces.SOURCE, pieces.SOURCE_BYTES, pieces.TARGET, pieces.TARGET_BYTES]

Scratch = Callable[[str, int], Array]
Background = Callable[[Callable[[int], None]], None]
"""Calls its argument with a stream of low priority that follows the current one, and waits for that stream."""


def decode_on_device(encoded: Encoded, decoded: Array, scratch: Scratch, background: Background) -> Array:
    shuffles = encoded.shuffles
    if shuffles is not None and not shuffles[:, pieces.MODE].any():
        shuffles = None
    target = decoded if shuffles is None else scratch("shuffled", len(decoded))
    rows = encoded.pieces[np.argsort(encoded.pieces[:, pieces.KIND], kind="stable")]
    on_host = np.ascontiguousarray(rows[:, _COLUMNS].T)
    on_host[0] += encoded.packed.data.ptr
    on_host[2] += target.data.ptr
    # One upload, because each waits its turn behind the readers' slabs. The first word is the verdict.
    tables = [on_host] if shuffles is None else [on_host, shuffles]
    words = cupy.asarray(np.concatenate([[-1], *(table.ravel() for table in tables)], dtype=np.int64))
    failed, table = words[:1], words[1 : 1 + on_host.size].reshape(on_host.shape)
    kinds = rows[:, pieces.KIND]
    plain_count = int(np.searchsorted(kinds, pieces.REPEAT, side="right"))
    if plain_count:
        grid = plain_count, _blocks(int(on_host[3, :plain_count].max()))
        SOURCE.launch("copy_pieces", grid, _BLOCK, (table, len(rows)))
    for kind in np.unique(kinds[plain_count:]).tolist():
        columns = slice(*np.searchsorted(kinds, [kind, kind + 1]).tolist())
        decoder = device_decoder(kind)
        lend = _lending(scratch, int(decoder.scratch * len(target)))
        batch = DevicePieces(table[:, columns], on_host[1, columns], on_host[3, columns], lend, background)
        statuses, sizes = decoder.on_gpu(batch)
        checked = statuses, sizes, *batch.addresses()[2:], len(batch), target, failed
        SOURCE.launch("check_pieces", math.ceil(len(batch) / _BLOCK), _BLOCK, checked)
    if shuffles is not None:
        arguments = target, decoded, words[1 + on_host.size :], encoded.chunk_bytes
        SOURCE.launch("unshuffle", (len(shuffles), _blocks(encoded.chunk_bytes)), _BLOCK, arguments)
    return failed


def _lending(scratch: Scratch, least_bytes: int) -> Scratch:
    """A lane's first batch may be a small one. If its scratch had to grow, the pool would hold both sizes."""
    return lambda name, size: scratch(name, max(size, least_bytes))


def _blocks(size: int) -> int:
    return min(math.ceil(size / _BYTES_PER_BLOCK), 1024)
