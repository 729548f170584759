"""A workload and its plan, each of which can hold the other."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from headrace.checked_model import CheckedModel
from headrace.outputs import Output, Partial
from headrace.source import Coordinate, Source
from headrace.workload.batch import Batch, Device
from headrace.workload.inputs import Input
from headrace.workload.results import Chart, Finished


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


def has_setup(cls: "type[Workload]") -> bool:
    """Whether the class has a `setup`. A method of that name that takes no device is the author's own."""
    try:
        inspect.signature(cls.setup).bind("self", "device")
    except (AttributeError, TypeError, ValueError):
        return False
    return True


class Workload(CheckedModel):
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
