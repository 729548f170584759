"""What the engine asks of a kind of output. A new kind is one file: its class, and a `Sink` for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from headrace.engine.sinks.spill import SavedPartial
from headrace.errors import InputError
from headrace.outputs import Partial
from headrace.storage.writing.object_writer import ObjectWriter
from headrace.storage.writing.tiles import TileArray
from headrace.workload import Array, Plan

Kind = TypeVar("Kind")
Lengths = Mapping[str, int]
"""The size of a batch or a part along each split dimension."""
Sides = Mapping[str, slice]
"""Where a batch or a part lies along each split dimension."""
Key = tuple[str, str]
"""A member's name, and the name of one of its outputs."""
Parts = Iterable[tuple[Sides, Mapping[str, SavedPartial]]]
"""Every part in order, with what its marker holds of each output."""


@dataclass(frozen=True)
class Destination:
    """Where one workload's outputs lie while its run is unfinished."""

    working: Path
    """The run's working folder."""
    temporaries: Path
    """A folder for files that are renamed into place. The next attempt removes it."""
    store: Path
    """The workload's unfinished Zarr store."""
    arrays: Mapping[str, TileArray]
    """The chunks and shards of that store's arrays."""
    extent: Lengths
    """The size of the whole job."""


class Collector(Protocol):
    """Puts one output together from the batches of a part, which it gets in index order."""

    def add(self, partial: SavedPartial) -> None: ...

    def for_marker(self) -> SavedPartial: ...


class Comparison(NamedTuple):
    """Some stored values of a result, beside the same values computed again."""

    name: str
    stored: NDArray[Any]
    expected: NDArray[Any]
    origin: Sequence[int]
    """Where the values begin in the result."""


Comparer = Callable[[Sides, Mapping[str, Partial]], Iterator[Comparison]]
"""Compares a result with recomputed values. It is given regions in rising order, with their recomputed outputs."""


class Sink(ABC, Generic[Kind]):
    """All that the engine does with a workload's outputs of one kind. Defining a subclass registers it.

    An output takes one of two ways. If the sink has a `writer` for it, each batch is written at once as Zarr
    chunks. Otherwise its `collector` joins the batches of a part, the part's marker keeps that, and `merge` or
    `publish` gets the markers when all are there.
    """

    kind: ClassVar[type]
    """The class of the outputs in `Plan.outputs`."""
    suffix: ClassVar[str] = ""
    """The sink's result is `<workload><suffix>` in the output folder. Without a suffix it has none."""
    by_kind: ClassVar[dict[type, type["Sink[Any]"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            Sink.by_kind[cls.kind] = cls

    def __init__(self, member: str, plan: Plan, outputs: Mapping[str, Kind]) -> None:
        self.member, self.plan, self.outputs = member, plan, outputs

    # Planning.

    def faults(self) -> Iterable[str]:
        """Why the outputs cannot work as they are declared, as clauses."""
        return ()

    def identity(self, name: str) -> list[Any]:
        """JSON values that decide the output's form. A run whose values differ is not resumed."""
        return [self.kind.__name__]

    def arrays(self, extent: Lengths, input_chunks: Lengths) -> dict[str, TileArray]:
        """The Zarr arrays that batches write. Parts are cut so that no two share a chunk."""
        return {}

    def batch_bytes(self, lengths: Lengths) -> int:
        """What one batch's outputs take on the device that computes them."""
        return 0

    def partial_bytes(self, lengths: Lengths) -> int:
        """What a region's outputs take once they are merged, if merging makes them smaller."""
        return 0

    def kept_bytes(self, lengths: Lengths) -> int:
        """Host memory that fills as a part's batches finish, and is held until its commit."""
        return 0

    def merging_bytes(self, lengths: Lengths, held_bytes: int) -> int:
        """The peak of a part's collectors, which should keep about `held_bytes` in memory."""
        return 0

    # Running.

    def create(self, destination: Destination, note: Mapping[str, Any]) -> None:
        """Create what batches write into, or put back what it has lost. `note` describes the workload."""
        return

    @abstractmethod
    def checked(
        self, name: str, value: Any, lengths: Lengths, xp: ModuleType, what: str
    ) -> tuple[Array, ...]:
        """What `compute` returned, as arrays on the device. An error's message begins with `what`."""

    def writer(self, name: str, destination: Destination) -> ObjectWriter | None:
        """What writes the output's batches as Zarr chunks, if it is one of `arrays`."""
        return None

    def array_count(self, name: str) -> int:
        """How many arrays a marker holds for the output."""
        return 1

    def normalised(self, name: str, partial: Partial) -> Partial:
        """A batch's arrays, on the host, in the form that the collector takes."""
        return partial

    def collector(self, name: str, destination: Destination, held_bytes: int) -> Collector:
        """What joins the batches of one part. It should keep at most about `held_bytes` in memory."""
        raise NotImplementedError(f"{type(self).__name__} needs a collector or a writer")

    # Gathering.

    def merge(self, parts: Parts, destination: Destination, held_bytes: int) -> dict[str, SavedPartial]:
        """What the workload's `finish` gets."""
        return {}

    def publish(self, parts: Parts, destination: Destination, result: Path, note: Mapping[str, Any]) -> None:
        """Make `result` appear whole and durable, or not at all."""
        return

    # Checking and tuning.

    def comparer(self, result: Path, destination: Destination) -> Comparer:
        """How `verify` reads the result."""
        raise InputError(f"{result} cannot be verified, since its kind of output has no way to read it back.")

    def comparable(self, name: str, partial: Partial) -> Partial:
        """A marker's arrays, without the entries that may differ between two right runs."""
        return partial

    def gathering_seconds(self, part: Mapping[str, Partial], parts: int, destination: Destination) -> float:
        """How long `merge` and `publish` will take, from a rehearsal on one of so many parts."""
        return 0.0
