"""GROMACS's XTC frames, decoded to float32 Å on the host or on a GPU.

A frame rounds its positions to integers, and packs them in *groups*. A group is one atom in full, a flag, and a
*run* of up to ten atoms that are each a small step from the one before. Three integers are the digits of one
number of mixed radix. A set flag is followed by five bits: the new length of the run, and whether later steps
take one bit more or less.

A piece is one frame with its header, aligned to four bytes. Its target may hold fewer atoms than the frame.
Then only the first atoms are decoded, and the source needs only `leading_bytes` of the frame.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import pieces
from headrace.codecs.interface import Buffer, Damage, DeviceDecoder, DevicePieces
from headrace.kernels import CudaSource

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))

ATOM_BYTES = 12
_LONGEST_HEADER_BYTES = 96
_MOST_PACKED_BITS = 3 * 32 + 6  # An atom in full, with a flag.
_LONGEST_RUN = 10
_WARP_THREADS = 32
_BLOCK_FRAMES = 2

_FAULTS = (
    "its header is not that of an XTC frame",
    "its packed positions end before its atoms do",
    "a run of atoms in it has an impossible length or width",
    "an atom lies outside the bounds that its header gives",
    "its packed positions go on after its last atom",
)
"""By the status that the decoders give, less one."""


class FrameDamage(Damage):
    """`row` is the frame's among those that were to be decoded."""

    def __init__(self, clause: str, row: int) -> None:
        super().__init__(clause)
        self.row = row


def leading_bytes(atom_count: int) -> int:
    """How much of a frame holds its first atoms at most, however badly they pack. It is a multiple of four."""
    return _LONGEST_HEADER_BYTES + 4 * math.ceil((atom_count + _LONGEST_RUN) * _MOST_PACKED_BITS / 32)


def start_compiling() -> None:
    """Have the host's decoder compiled in the background, unless it has been."""
    from headrace.codecs.xtc_cpu import decode

    no_frames = np.empty(0, np.int64)
    decode.is_ready(np.empty(0, np.uint8), no_frames, no_frames, np.empty(0, np.float32), 0, 0)


def decode_frames(
    packed: NDArray[np.uint8],
    starts: NDArray[np.int64],
    sizes: NDArray[np.int64],
    out: NDArray[np.float32],
    atom_count: int,
) -> None:
    """Decode the first atoms of some frames on the host, without the GIL.

    Args:
        packed: Holds the frames. Nothing outside a frame's own bytes is read.
        starts: The byte at which each frame starts, a multiple of four.
        sizes: The bytes of each frame that are there.
        out: (frames, atoms, 3), contiguous. It gets the positions in Å, bit for bit as MDAnalysis gives them.
        atom_count: How many atoms to decode. The others in `out` are left as they are.

    Raises:
        FrameDamage: A frame cannot be decoded.

    Example:
        out = np.empty((1, 3341, 3), np.float32)
        decode_frames(frame, np.array([0]), np.array([len(frame)]), out, 3341)
    """
    from headrace.codecs.xtc_cpu import decode

    fits = (starts >= 0) & (starts % 4 == 0) & (sizes >= 0) & (starts + sizes <= len(packed))
    has_room = out.shape[0] == len(starts) and out.shape[1] >= atom_count > 0 and out.shape[2] == 3
    if not (fits.all() and has_room and out.flags.c_contiguous):
        raise ValueError("the frames must lie inside `packed`, and their atoms inside `out`")
    row, status = decode(packed, starts, sizes, out.reshape(-1), 3 * out.shape[1], atom_count)
    if status:
        raise FrameDamage(_FAULTS[status - 1], row)


class XtcDecoder(DeviceDecoder):
    kind = pieces.XTC
    pieces_per_core = 4

    def on_gpu(self, pieces: DevicePieces) -> tuple[Any, Any]:
        import cupy

        statuses = cupy.zeros(len(pieces), np.int32)
        arguments = (*pieces.addresses(), len(pieces), statuses)
        blocks = math.ceil(len(pieces) / _BLOCK_FRAMES)
        CUDA.launch("decode_frames", blocks, _BLOCK_FRAMES * _WARP_THREADS, arguments)
        return statuses, pieces.table[3]

    def reference(self, source: bytes, target_bytes: int) -> Buffer:
        out = np.empty((1, target_bytes // ATOM_BYTES, 3), np.float32)
        packed = np.frombuffer(bytearray(source), np.uint8)
        decode_frames(packed, np.zeros(1, np.int64), np.array([len(source)]), out, out.shape[1])
        return out.tobytes()
