"""What the engine asks of a variable: groups of chunks, read into a buffer that the engine owns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.units import KiB
from headrace.workload import Array

Bytes = NDArray[np.uint8]
Table = NDArray[np.int64]
Findings = Mapping[str, int]
"""What a reader counted while it finished chunks, by name. The counts of a variable's batches are added up."""

STEP_BYTES = 512 * KiB
"""A reader passes this much at a time on to a slab, so that a checksum or a copy finds it in the L2 cache."""


@dataclass(frozen=True)
class ChunkFormat:
    """One array's decoded chunks as its reader delivers them, and the routes by which it can."""

    dtype: np.dtype[Any]
    """With the byte order that the delivered bytes have."""
    order: tuple[int, ...]
    """Axis i of a delivered chunk, which is C-contiguous and of full chunk shape, is the array's `order[i]`."""
    chunk_bytes: int
    encoded_bytes: int
    """Slab room for one chunk on the device route: a multiple of 16. A gate that decodes needs `chunk_bytes`."""
    scratch_bytes: int
    """Host memory that one reading thread may hold beside the buffer that it is given."""
    codecs: tuple[str, ...]
    """The codec chain, for people to read."""
    shards: tuple[int, ...] | None
    direct: bool
    """False where `library` does the reading."""
    compressed: bool
    checksummed: bool
    device_kinds: frozenset[int]
    """The compressed kinds of `headrace.pieces` that `read_encoded` may give. Empty: no device route."""
    shuffled: bool
    """Whether `read_encoded` may ask for unshuffling."""
    reason: str
    """Why the array is not direct or has no device route; empty if it has one."""
    library: str = "zarr-python"
    piece_bytes: int = 0
    """The decoded bytes of a usual piece, where a chunk has several."""
    block_bytes: int = 0
    """Room for the blocks of one chunk, where the pieces decode to those and `ChunkReader.assemble` follows."""
    finishes: str = ""
    """What `ChunkReader.finish` does to the chunks, for people to read; empty if it need not be called."""
    finish_scratch: float = 0.0
    """The memory that `finish` takes, as a multiple of the decoded bytes."""

    @property
    def slab_bytes(self) -> int:
        """Slab room for one chunk on either route."""
        return max(self.encoded_bytes, self.chunk_bytes)

    def route(self, on_device: bool) -> str:
        """Where the chunks are decoded, as the run card names it. `on_device` is what the schedule prefers."""
        if on_device and self.device_kinds:
            return "device"
        return "host" if self.direct else self.library


@dataclass(slots=True)
class Fetched:
    """What one read of a group of chunks found."""

    stamps: NDArray[np.uint64]
    """For each chunk, a hash of its object's size and time (or ETag); 0 where the object is absent."""
    stored_bytes: int
    filled: int
    """Chunks that were absent and so hold the fill value."""
    decode_seconds: float
    """The share of the call's time that went to decoding on the host."""
    used_bytes: int = 0
    """From here on, `read_encoded` only: how much of the slab must be uploaded."""
    pieces: Table | None = None
    shuffles: Table | None = None
    host_decoded: int = 0
    """Chunks that the gate kept from the device, which lie decoded in the slab."""


@dataclass(frozen=True)
class Decoded:
    """Chunks that lie decoded on a device, back to back."""

    chunks: Table
    data: Array
    """Their bytes, exactly."""
    xp: ModuleType
    """NumPy, or CuPy with the lane's stream as the current one."""
    scratch: Callable[[str, int], Array]
    """`scratch(name, bytes)` lends a buffer of at least that size on the same device."""


class ChunkReader(ABC):
    """Reads one array. Many threads call it at once. `chunks` is (n, ndim) positions on the chunk grid.

    A read of no chunks touches no file, but loads the compiled code that later reads of its kind need.
    """

    format: ChunkFormat

    @abstractmethod
    def read_decoded(self, chunks: Table, out: Bytes, *, is_slab: bool = False) -> Fetched:
        """Decode chunk i to `out[i * chunk_bytes:]`; an absent chunk is filled. No core will read a slab."""

    def read_encoded(self, chunks: Table, slab: Bytes) -> Fetched:
        """Pack the chunks, still compressed, into a slab of `len(chunks) * encoded_bytes`, and gate them."""
        raise NotImplementedError(self.format.reason)

    def is_compiled(self) -> bool:
        """Whether `read_encoded` has its compiled code. If not, that is being made, and the host can decode."""
        return True

    def assemble(self, blocks: Array, decoded: Decoded) -> None:
        """Fill `decoded` from what the pieces decoded to, which is `block_bytes` for each chunk."""
        raise NotImplementedError("the pieces are the chunks")

    def finish(self, decoded: Decoded) -> Findings:
        """Turn decoded chunks into the variable's values, in place, as by making molecules whole."""
        return {}

    @abstractmethod
    def stamps(self, chunks: Table) -> NDArray[np.uint64]:
        """The stamps that a read would give, without reading."""

    def absent(self, chunks: Table) -> NDArray[np.bool_]:
        """Which chunks a strict run refuses, because they should be stored and are not."""
        return np.zeros(len(chunks), bool)

    @abstractmethod
    def key(self, chunk: Table) -> str:
        """A chunk's name in messages, such as `c/1/0`."""

    def files(self, chunks: Table) -> list[str]:
        """The distinct local files that hold these chunks; none for a remote store."""
        return []

    def cancel(self) -> None:
        """End reads that wait for a server, and all later ones, with `CancelledError`. It does not block."""
        return

    def close(self) -> None:
        return


@dataclass(frozen=True)
class Reading:
    """How a reader is to read."""

    cache: Path | None = None
    """A folder for remote bytes."""
    strict: bool = False
    """Whether an absent chunk is an error."""
    needed: tuple[Table | None, ...] | None = None
    """For each axis, the sorted positions that anyone will look at; None stands for all. A reader may leave
    any other value of a chunk wrong."""


@dataclass(frozen=True, eq=False)
class ByRow:
    """What decides a variable's values, told apart along its first axis. It stands in for identity and stamps."""

    common: Any
    """As JSON: what holds for all rows."""
    rows: NDArray[Any]
    """Numbers for each row. They are equal wherever the row's values are, even if it has moved."""


class Opener(ABC):
    """Opens the reader of a variable that is not a Zarr array. It is pickled for workers, so it holds no open file."""

    @abstractmethod
    def open(self, reading: Reading) -> ChunkReader:
        """It must be quick: a job opens a variable several times, mostly to see its format or its stamps."""

    @abstractmethod
    def identity(self) -> Any:
        """As JSON: whatever decides the values, apart from the variable's own fields and its chunks' stamps."""

    def in_single_rows(self) -> "Opener | None":
        """The same values in chunks of one row of the first axis, if rows are stored apart."""
        return None

    def by_row(self) -> ByRow | None:
        """With this, an update keeps the parts whose rows are unchanged although the variable has gained others."""
        return None

    def growing_files(self) -> dict[str, list[int]]:
        """The size and stamp of each file whose rows `by_row` only samples. That is trusted only if the file grew."""
        return {}

    def warnings(self, findings: Findings) -> list[str]:
        """Sentences for the user about what the readers counted in all the chunks that a job read."""
        return []
