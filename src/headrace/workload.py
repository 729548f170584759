"""The contract between an analysis and the engine.

A workload plans once and computes batch by batch. Reading, streams, merging and checkpoints are not its job.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BaseModel, ConfigDict, Field

from headrace.errors import InputError
from headrace.outputs import Output, Partial
from headrace.source import Coordinate, Source, Variable

Array = Any
"""A NumPy array on the CPU, a CuPy array on a GPU."""

Boundary = Literal["nan", "constant", "reflect", "mirror", "nearest", "wrap", "valid"]
Value = TypeVar("Value", bool, int, float, str)


@dataclass(frozen=True, eq=False)
class Input:
    """How one variable reaches `compute`: C-contiguous, and shared with other workloads, so never write to it.

    Example:
        >>> def plan(self, source):
        ...     positions = source.variable("positions").named("frame", "atom", "xyz")
        ...     first_ten = Input(positions, dtype="float32", select={"atom": range(10)})
        ...     return Plan({"xyz": first_ten}, ("frame",), {"height": Rows()})
    """

    variable: Variable
    """From `Source.variable`."""
    dtype: DTypeLike | None = None
    """None gives stored values. A type gives CF-decoded values, missing ones as NaN, converted to that type;
    `variable.decoded_dtype` loses nothing."""
    order: tuple[str, ...] | None = None
    """The dimensions in the order wanted; by default the variable's own."""
    select: Mapping[str, int | range | Sequence[int] | NDArray[Any]] = field(default_factory=dict)
    """Positions to take along dimensions, in any order, none negative. An int drops the dimension.
    Chunks that hold none of them are not read."""
    halo: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Extra positions before and after the batch's own, on split and whole dimensions alike."""
    boundary: Boundary = "nan"
    """What a halo holds beyond the edge: NaN, zeros (`constant`), or as `scipy.ndimage` extends an array.
    `valid` invents nothing and shortens the dimension by the halo instead."""
    used: Mapping[str, Sequence[int] | NDArray[Any]] = field(default_factory=dict)
    """The only stored positions along a dimension that the workload looks at. Unlike `select`, this leaves the
    batch its shape and costs no copy. The other positions may hold anything, since a reader may skip them."""


@dataclass(frozen=True)
class Chart:
    """The line that a report draws from a result table. Give it as `Plan.chart`.

    Example:
        >>> chart = Chart("time", "rmsd", "Time (ps)", "RMSD (Å)")
    """

    x: str
    """The column along the horizontal axis."""
    y: str
    """The column along the vertical axis."""
    x_title: str
    """The horizontal axis's title, with its unit."""
    y_title: str
    """The vertical axis's title."""


@dataclass(frozen=True)
class Room:
    """What a job may use. `Plan.check_room` gets it.

    Example:
        >>> def check_room(room):
        ...     if room.disk_bytes < 1e9:
        ...         raise InputError("The result needs 1 GB of disk. Use step=2.")
    """

    host_bytes: int
    """The budget of host memory."""
    batch_bytes: int
    """The budget of the device that computes: a GPU's, or else the host's."""
    disk_bytes: int
    """What is free where the results go."""


@dataclass(frozen=True, eq=False)
class Plan:
    """What a workload will read and write for one store.

    A plan that cannot work is refused with an `InputError` before anything is written.

    Example:
        >>> def plan(self, source):
        ...     dem = source.variable("dem")
        ...     return Plan(inputs={"dem": Input(dem)}, split=dem.dims, outputs={"feet": Tiles(dem.dims)})
    """

    inputs: Mapping[str, Input]
    """The first is the main input: it has every split dimension, and batches follow its chunks."""
    split: tuple[str, ...]
    """The dimensions along which the work may be cut. A batch holds all of every other dimension."""
    outputs: Mapping[str, Output]
    """`Rows`, `Tiles` or reductions, under the names by which `compute` returns them."""
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Arrays that are put on the device once, for every batch."""
    context: Any = None
    """Anything else that `compute` or `finish` needs. It stays on the host."""
    labels: Mapping[str, range | NDArray[Any]] = field(default_factory=dict)
    """Columns that stand before the `Rows` outputs, such as frame numbers and times."""
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    """Written beside the `Tiles` outputs. Those that fit no output's dimensions and sizes are left out."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Units and conventions, as JSON values, recorded with the result beside the parameters."""
    chart: Chart | None = None
    """What the report draws from the table."""
    earlier: "Workload | None" = None
    """A pass that runs first. The columns from its `finish` replace the constants of the same names, which
    until then hold stand-ins of the right shape."""
    compute_scratch: float = 3.0
    """Peak temporaries of `compute`, as a multiple of the batch's input arrays. The memory budget counts it."""
    kernel_scratch: float | None = None
    """The same for `kernel`, where there is one."""
    fixed_scratch_bytes: int = 0
    """Temporaries of one batch that do not grow with it."""
    core_bytes_per_second: float = 5e8
    """Roughly how much input one CPU core computes. Slow workloads get smaller parts and batches."""
    revision: int = 1
    """Raise it where a correction changes the answer for this store and these parameters. Results of another
    revision are then refused, never resumed."""
    partial_bytes: int | Callable[[int], int] = 0
    """The size of the reductions' arrays for one batch or part: a number, or a function of how many positions
    of the split dimensions it holds. The memory budget counts it."""
    finish_scratch_bytes: int = 0
    """What `finish` allocates. A job whose budget cannot hold that is refused before it starts."""
    finish_in_slices: bool = False
    """Whether `finish` reads the arrays of `ByKey` and `TopK` only as `array[a:b]` or `array[a:b, c:d]`.
    Large ones then stay on disk, and need not fit in the budget."""
    tables: Sequence[str] = ()
    """The names of the further tables that `finish` gives. Each is written as `<workload>.<name>.parquet`."""
    check_room: Callable[[Room], None] | None = None
    """Called before a run begins. It raises `InputError` for a result that is too large, and says what would fit."""
    state_bytes: int | None = None
    """The size of what `Workload.setup` returns. By default `setup` runs on the CPU while the job is planned, and
    the arrays in its result are measured. Give a size where that would miss memory, or where it needs a GPU."""


@dataclass(frozen=True)
class Device:
    """Where a workload will compute, as `Workload.setup` is told.

    Example:
        >>> def setup(self, device):
        ...     return device.xp.asarray(np.load(self.weights))
    """

    kind: str
    """`cpu` or `cuda`."""
    label: str
    """`cpu`, or the GPU with its number, such as `cuda:1`. PyTorch takes it as a device."""
    xp: ModuleType
    """`numpy` or `cupy`."""


@dataclass(frozen=True)
class Batch:
    """The data of one kernel call. `batch["name"]` is an input. The engine makes batches; a test may too.

    Example:
        >>> batch = Batch({"x": np.ones((2, 3))}, {"row": slice(4, 6)}, {}, None, np)
        >>> batch.xp.sum(batch["x"], axis=1).tolist()
        [3.0, 3.0]
    """

    inputs: Mapping[str, Array]
    """The arrays on the device, under their names in `Plan.inputs`."""
    region: Mapping[str, slice]
    """Where the batch lies along each split dimension, counted in selected positions, halo left out."""
    constants: Mapping[str, Array]
    """`Plan.constants`, on the device."""
    context: Any
    """`Plan.context`, on the host."""
    xp: ModuleType
    """`numpy` or `cupy`."""
    state: Any = None
    """What `Workload.setup` returned for this device. Every batch gets the same object, several at once."""

    def __getitem__(self, name: str) -> Array:
        return self.inputs[name]


Columns = Mapping[str, NDArray[Any]]


class BlockTable(Mapping[str, Any]):
    """Columns for `Finished` that are made and written a block of rows at a time, and so never held whole.

    Args:
        rows: How many rows all blocks hold together.
        blocks: Gives the blocks in order, and at least one. It may be called more than once.

    Example:
        >>> table = BlockTable(2000, lambda: ({"n": np.arange(start, start + 1000)} for start in (0, 1000)))
        >>> len(table["n"])
        2000
    """

    def __init__(self, rows: int, blocks: Callable[[], Iterable[Columns]]) -> None:
        self.rows, self.blocks = rows, blocks
        self._first = next(iter(blocks()))

    def __getitem__(self, name: str) -> Any:
        first = self._first[name]
        return first if len(first) == self.rows else _Column(self, name, (self.rows, *first.shape[1:]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)


@dataclass(frozen=True, eq=False)
class _Column:
    """A column of several blocks. `numpy.asarray` joins them."""

    table: BlockTable
    name: str
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.concatenate([block[self.name] for block in self.table.blocks()], dtype=dtype)


@dataclass(frozen=True)
class Finished:
    """What `finish` makes of the reductions.

    Example:
        >>> def finish(self, merged, plan, source):
        ...     (counts,) = merged["counts"]
        ...     return Finished({"share": counts / counts.sum()}, facts={"total": int(counts.sum())})
    """

    columns: Columns = field(default_factory=dict)
    """The result table. A workload with `Rows` outputs leaves this empty."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON values for the run card, such as a count of frames with NaN."""
    warnings: Sequence[str] = ()
    """Sentences for the user, which also go into the run card."""
    tables: Mapping[str, Columns] = field(default_factory=dict)
    """The further tables, under the names in `Plan.tables`."""


@dataclass(frozen=True)
class Tolerance:
    """How far a GPU's result may lie from the CPU's: `absolute + relative * abs(expected)`.

    Example:
        >>> class Noisy(Workload):
        ...     tolerance = Tolerance(absolute=1e-4, relative=1e-3)
    """

    absolute: float = 1e-6
    """In the unit of the output."""
    relative: float = 1e-5
    """A share of the expected value."""


MODEL_TOLERANCE = Tolerance(absolute=1e-4, relative=1e-4)
"""The default of a workload with a `setup`. A float32 network sums in another order on each device."""


def Tunable(default: Value, candidates: Iterable[Value]) -> Value:
    """Declare a parameter that changes a workload's speed, but not its answer.

    It is no part of the job's identity, so a run may resume under another value.

    Args:
        default: Its value where none is given.
        candidates: The numbers or words that are worth trying. The default is always among them.

    Returns:
        A pydantic field, to stand as the default of a workload's field or of a function's parameter.

    Raises:
        InputError: A value is neither a number nor text.

    Example:
        >>> class Score(Workload):
        ...     block: int = Tunable(256, [64, 256, 1024])
        >>> tunables(Score)
        {'block': (64, 256, 1024)}
    """
    is_list = isinstance(candidates, Iterable) and not isinstance(candidates, str)
    given = [default, *candidates] if is_list else []
    plain: list[Any] = [value.item() if isinstance(value, np.generic) else value for value in given]
    if not plain or not all(isinstance(value, int | float | str) for value in plain):
        raise InputError(
            f"Tunable({default!r}, {candidates!r}) needs a default and a list of numbers or words, "
            "as in Tunable(256, [64, 256, 1024])."
        )
    values = list(dict.fromkeys(plain[1:] + plain[:1]))
    return cast(Value, Field(plain[0], json_schema_extra={"candidates": values}))


def tunables(workload: "Workload | type[Workload]") -> dict[str, tuple[Any, ...]]:
    """The candidates of each of a workload's `Tunable` parameters."""
    cls = workload if isinstance(workload, type) else type(workload)
    extras: dict[str, Any] = {name: field.json_schema_extra for name, field in cls.model_fields.items()}
    return {
        name: tuple(extra["candidates"])
        for name, extra in extras.items()
        if isinstance(extra, dict) and "candidates" in extra
    }


def has_setup(cls: "type[Workload]") -> bool:
    """Whether the class has a `setup`. A method of that name that takes no device is the author's own."""
    try:
        inspect.signature(cls.setup).bind("self", "device")
    except (AttributeError, TypeError, ValueError):
        return False
    return True


class Workload(BaseModel):
    """An analysis. Its fields are its parameters, and the first line of its docstring describes it.

    A parameter that names a file has the type `Path`, so that a job file's relative paths count from the job
    file and a changed file is noticed on resume. A workload that needs a model loads it in a method
    `setup(self, device)`, whose result `compute` gets as `batch.state`.

    Raises:
        pydantic.ValidationError: A parameter is unknown, missing or of the wrong type.

    Example:
        >>> class Highest(Workload):
        ...     axis: int = 2
        ...
        ...     def plan(self, source):
        ...         positions = source.variable("positions").named("frame", "atom", "xyz")
        ...         return Plan({"xyz": Input(positions)}, ("frame",), {"top": Rows()})
        ...
        ...     def compute(self, batch):
        ...         return {"top": batch["xyz"][:, :, self.axis].max(axis=1)}
        >>> headrace.run(Highest(axis=0), "md.zarr", "out").table().column_names
        ['top']
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    name: ClassVar[str]
    """Names the result file. By default the class's name in lower case."""
    tolerance: ClassVar[Tolerance] = Tolerance()
    later_columns: ClassVar[tuple[str, ...]] = ()
    """Columns that the workload's first version did not write. `verify` accepts a table without them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()
        if has_setup(cls) and cls.tolerance is Workload.tolerance:
            cls.tolerance = MODEL_TOLERANCE

    @abstractmethod
    def plan(self, source: Source) -> Plan:
        """Say what the workload reads and gives. It is called once for a job.

        Args:
            source: The job's input. Read only its metadata and small arrays here.

        Returns:
            The inputs, the dimensions to cut, and the outputs.

        Raises:
            InputError: The input or the parameters cannot work.
        """

    if TYPE_CHECKING:  # It is optional, and absent at run time, so that a parameter may have its name.

        def setup(self, device: Device) -> Any:
            """Load what every batch needs, such as a model. A job calls it once for each process and device.

            Args:
                device: Where the batches will be.

            Returns:
                Anything. `compute` gets it as `batch.state`, and the memory budget counts it.
            """

    @abstractmethod
    def compute(self, batch: Batch) -> Mapping[str, Any]:
        """Compute one batch.

        It runs on several threads at once, so it changes no state and starts no threads. Without a `kernel` it
        also runs on the GPU, through `batch.xp`. An exception ends the run as a `WorkloadError`.

        Args:
            batch: The inputs, which must not be changed.

        Returns:
            For each name in `Plan.outputs`, an array or a reduction's tuple of arrays. PyTorch's tensors serve too.
        """

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        """`compute` for a GPU, on the current CuPy stream. Override it to launch a `CudaSource`."""
        return self.compute(batch)

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        """Turn the merged reductions into a table. By default each of their arrays becomes a column.

        Args:
            merged: Each reduction's arrays, merged over all batches.
            plan: What `plan` returned.
            source: The job's input.

        Returns:
            The table's columns, facts for the run card, and warnings.
        """
        if len(merged) < len(plan.outputs):
            return Finished(facts={name: [a.tolist() for a in arrays] for name, arrays in merged.items()})
        return Finished(
            {
                name if len(arrays) == 1 else f"{name}_{i}": np.atleast_1d(values)
                for name, arrays in merged.items()
                for i, values in enumerate(arrays)
            }
        )

    def rests_on(self, plan: Plan, region: Mapping[str, slice]) -> Mapping[str, Any]:
        """Say what `compute` uses of the plan for a region. An update does a part again when any of that changes.

        Override it where the plan holds something that changes as the input grows, such as a value for each frame.

        Args:
            plan: What `plan` returned.
            region: A part's place along each split dimension, as in `Batch.region`.

        Returns:
            Values under any names. By default all constants, and the context.
        """
        return {**plan.constants, "context": plan.context}
