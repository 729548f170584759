"""What a codec and a device decoder offer. Defining a subclass of either registers it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from headrace.pieces import COPY
from headrace.units import KiB

Buffer = bytes | memoryview

CODECS: dict[str, type["Codec"]] = {}
DEVICE_DECODERS: dict[int, "DeviceDecoder"] = {}


class Damage(Exception):
    """What is wrong with some stored bytes, as a clause. The caller knows which chunk they are."""


@dataclass(frozen=True)
class DevicePieces:
    """The pieces of one kind in a batch, on a GPU. The lane's stream is the current one."""

    table: Any
    """A CuPy array of int64 with a column for each piece. Its rows, which are contiguous but not adjacent, are
    the source's address, the source's bytes, the target's address and the target's bytes."""
    source_bytes: NDArray[np.int64]
    target_bytes: NDArray[np.int64]
    """The same sizes, on the host."""
    scratch: Callable[[str, int], Any]
    """`scratch(name, bytes)` lends a device buffer, the same one for each of the lane's batches."""
    in_background: Callable[[Callable[[int], None]], None]
    """Calls its argument with a stream of low priority that follows the current one, and waits for that stream.
    Kernels that fill the GPU for tens of milliseconds belong there."""

    def __len__(self) -> int:
        return len(self.target_bytes)

    def addresses(self) -> list[int]:
        """Where each of the table's four rows begins on the device."""
        return [self.table.data.ptr + row * self.table.strides[0] for row in range(4)]


class DeviceDecoder:
    """Decodes one kind of piece of `headrace.pieces` on a device."""

    kind: ClassVar[int]
    scratch: ClassVar[float] = 0.0
    """The device memory that it borrows, as a multiple of the decoded bytes."""
    pieces_per_core: ClassVar[float] = 8
    """How many pieces the device must have at once to keep up with one core of the host."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            DEVICE_DECODERS[cls.kind] = cls()

    def obstacle(self) -> str:
        """Why it cannot run on this machine's GPU, or nothing."""
        return ""

    def is_compiled(self) -> bool:
        """Whether `on_gpu` would wait for no compiler to speak of. If it would, that is at work meanwhile."""
        return True

    def on_gpu(self, pieces: DevicePieces) -> tuple[Any, Any]:
        """Queue the decoding. Gives two device arrays: each piece's int32 status, 0 if sound, and its int64 size."""
        raise NotImplementedError

    def reference(self, source: bytes, target_bytes: int) -> Buffer:
        """Decode one piece on the host. The test device runs this in place of `on_gpu`."""
        raise NotImplementedError


class _AlreadyDecoded(DeviceDecoder):
    """Every device copies such pieces. A reader that gives no others has the device do only its `assemble`."""

    kind = COPY
    pieces_per_core = 0


class Codec:
    """A compressor, with the settings that an array's metadata give it."""

    name: ClassVar[str]
    """As Zarr's metadata spell it, without `numcodecs.`."""
    errors: ClassVar[tuple[type[Exception], ...]] = (OSError, RuntimeError, ValueError)
    """What its library raises for a damaged stream."""
    shuffles: ClassVar[bool] = False
    """Whether its pieces come with a shuffle table."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            CODECS[cls.name] = cls

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self.settings = settings or {}

    @classmethod
    def accepts(cls, settings: Mapping[str, Any]) -> bool:
        """False leaves a stream with these settings to zarr-python."""
        return True

    @property
    def has_checksum(self) -> bool:
        """Whether decoding verifies a checksum that the stream holds."""
        return False

    def stored_limit_bytes(self, decoded_bytes: int) -> int:
        """A longer stream is damaged, since no encoder expands its input so much."""
        return decoded_bytes + decoded_bytes // 128 + KiB

    def decode(self, stored: Buffer, limit_bytes: int) -> Buffer:
        """Decode on the host. Raises `Damage` for a stream that ends early, or gives more than `limit_bytes`."""
        if not stored:
            raise Damage("it is empty")
        try:
            return self.decompress(stored, limit_bytes)
        except self.errors as error:
            raise Damage(f"{self.name} cannot decode it ({error})") from error

    def decompress(self, stored: Buffer, limit_bytes: int) -> Buffer:
        """The library's part of `decode`."""
        raise NotImplementedError

    def device_kind(self) -> int | str:
        """The kind of piece as which a device decodes its streams, or the reason why none does."""
        return f"{self.name} is not decoded on the device"

    def gate(self, stored: NDArray[np.uint8], decoded_bytes: int) -> NDArray[np.uint8] | None:
        """The bytes to give the device decoder as one piece. None keeps a doubtful stream on the host.

        The codecs of `storage.native` have compiled gates, which are used in place of this.
        """
        return stored


def check_decoded_size(decoded_bytes: int, limit_bytes: int) -> None:
    if decoded_bytes > limit_bytes:
        raise Damage(f"it decodes to more than the {limit_bytes} bytes that the chunk can hold")
