"""What a workload says that it will read and write."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike, NDArray

from headrace.outputs import Output
from headrace.source import Coordinate, Variable

if TYPE_CHECKING:
    from headrace.workload import Workload


Boundary = Literal["nan", "constant", "reflect", "mirror", "nearest", "wrap", "valid"]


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
