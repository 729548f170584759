"""Zstandard: libzstd decodes it on the host, and the kernels of `zstd.cu` on a GPU.

nvCOMP takes a tenth of a second for a frame of 4 MiB however few there are, and so needs gigabytes in flight.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from headrace import pieces
from headrace.codecs.interface import Buffer, Codec, Damage, DeviceDecoder, DevicePieces, check_decoded_size
from headrace.kernels import CudaSource, is_compiled
from headrace.units import KiB, MiB

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
MACROS = {
    "BYTES_PER_BLOCK": pieces.ZSTD_BYTES_PER_BLOCK,
    "SPARE_BLOCKS": pieces.ZSTD_SPARE_BLOCKS,
    "MOST_FRAME_BYTES": pieces.ZSTD_MOST_FRAME_BYTES,
    "HEAP_BYTES_PER_BLOCK": 48,  # Two more sequences, and alignment.
    "THREADS": 1024,
}
_WARP_THREADS = 32
_FULL_BLOCK_BYTES = 128 * KiB
_BLOCKS_PER_WARP = 8
_FRAME_RECORD_BYTES, _BLOCK_RECORD_BYTES = 8, 96


class Zstd(Codec):
    name = "zstd"
    errors = (zstandard.ZstdError, ValueError)

    @property
    def has_checksum(self) -> bool:
        return bool(self.settings.get("checksum"))

    def decompress(self, stored: Buffer, limit_bytes: int) -> Buffer:
        decoder = zstandard.ZstdDecompressor()
        if 0 < zstandard.frame_content_size(stored) <= limit_bytes:
            try:
                return decoder.decompress(stored, allow_extra_data=False)
            except zstandard.ZstdError:
                pass  # There may be several frames.
        # A stream reader is bounded but overlooks a missing end; a decompressobj is the reverse.
        reader, total_bytes = decoder.stream_reader(stored, read_across_frames=True), 0
        while step_bytes := len(reader.read(MiB)):
            total_bytes += step_bytes
            check_decoded_size(total_bytes, limit_bytes)
        frames = []
        while stored:
            frame = decoder.decompressobj()
            frames.append(frame.decompress(stored))
            if not frame.eof:
                raise Damage("its zstd frame ends early")
            stored = frame.unused_data
        return b"".join(frames)

    def device_kind(self) -> int | str:
        return "zstd's own checksum can be verified only on the host" if self.has_checksum else pieces.ZSTD


class ScratchLayout(NamedTuple):
    """The scratch begins with a record for each frame. These are the bytes at which the rest begins, and ends."""

    blocks: int
    heap: int
    end: int


def scratch_layout(target_bytes: NDArray[np.int64]) -> ScratchLayout:
    """Room for the worst frames of these sizes: a sequence takes eight bytes, and may decode to three."""
    frames, total_bytes = len(target_bytes), int(target_bytes.sum())
    most_blocks = total_bytes // pieces.ZSTD_BYTES_PER_BLOCK + frames * pieces.ZSTD_SPARE_BLOCKS
    blocks = 16 * math.ceil(frames * _FRAME_RECORD_BYTES / 16)
    heap = blocks + most_blocks * _BLOCK_RECORD_BYTES
    return ScratchLayout(
        blocks, heap, heap + total_bytes * 8 // 3 + most_blocks * MACROS["HEAP_BYTES_PER_BLOCK"]
    )


class ZstdOnDevice(DeviceDecoder):
    kind = pieces.ZSTD
    scratch = 2.8
    pieces_per_core = 0.5

    def is_compiled(self) -> bool:
        return is_compiled(CUDA, MACROS)

    def on_gpu(self, pieces: DevicePieces) -> tuple[Any, Any]:
        import cupy

        count, layout = len(pieces), scratch_layout(pieces.target_bytes)
        frames = pieces.scratch("zstd", layout.end).data.ptr
        blocks, heap = frames + layout.blocks, frames + layout.heap
        taken, statuses, sizes = (
            cupy.zeros(2, np.uint64),
            cupy.empty(count, np.int32),
            cupy.empty(count, np.int64),
        )
        sources, source_bytes, targets, target_bytes = pieces.addresses()
        # Encoders split some blocks. Warps that find nothing to do end at once, and too few take several turns.
        likely_blocks = 2 * int(pieces.target_bytes.sum()) // _FULL_BLOCK_BYTES + count

        finding = sources, source_bytes, target_bytes, count, taken, frames, blocks, heap, statuses
        CUDA.launch("find_blocks", math.ceil(count / _WARP_THREADS), _WARP_THREADS, finding, **MACROS)
        grid = math.ceil(likely_blocks / _BLOCKS_PER_WARP), 2
        CUDA.launch("decode_streams", grid, _WARP_THREADS, (taken, blocks, statuses), **MACROS)
        writing = frames, blocks, targets, target_bytes, statuses, sizes
        CUDA.launch("write_frames", count, MACROS["THREADS"], writing, **MACROS)
        return statuses, sizes

    def reference(self, source: bytes, target_bytes: int) -> Buffer:
        return zstandard.ZstdDecompressor().decompress(source, target_bytes, allow_extra_data=False)
