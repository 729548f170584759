"""The loader alone, for a loop of one's own."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.devices.interface import Device, Mark
from headrace.devices.machine import find_machine, open_device
from headrace.engine.metrics.record import Record
from headrace.engine.pipeline.load import Lane, Loader
from headrace.engine.planning.inputs import Region
from headrace.engine.planning.memory import budget_of
from headrace.engine.planning.part_layout import choose_layout
from headrace.engine.planning.passes import Pass, make_member
from headrace.engine.planning.schedule import Schedule, Scheduler
from headrace.errors import InputError
from headrace.job import Store, make_settings, open_named_source
from headrace.outputs import Sum
from headrace.settings import Settings
from headrace.source import Variable
from headrace.storage.opening import format_of
from headrace.units import MiB, parse_bytes
from headrace.workload import Array, Input, Plan
from headrace.workloads.general.copy import Copy

_OF_RUNS_ONLY = ("workers", "scheduler", "part_size", "overwrite", "update")
_LARGEST_ROW_BYTES = 256 * MiB


@dataclass(frozen=True)
class LoadedBatch:
    data: Array
    """Stored values: a CuPy array that is ready on the current stream, or a NumPy array on the CPU."""
    region: tuple[slice, ...]
    """Where it lies in the array."""
    _exported_to: list[int] = field(default_factory=list, repr=False, compare=False)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        """For `torch.from_dlpack(batch)`. The memory is not used again until the taker's stream has moved on."""
        self._exported_to.append(stream or 0)
        return self.data.__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> Any:
        return self.data.__dlpack_device__()


def batches(
    store: Store,
    variable: str | None = None,
    *,
    source: Mapping[str, Any] | None = None,
    reuse: bool = False,
    **settings: Any,
) -> Generator[LoadedBatch, None, None]:
    """An array's batches, in order, loaded ahead of the loop that takes them.

    A batch holds whole rows of the first axis, unless one row of chunks is larger than `batch_size` or
    256 MiB. Its data is the caller's own. With `reuse` it is only lent, until the current stream has passed
    the work that was queued before the next batch is asked for.

    Args:
        store: A Zarr store or array, a file, a list of files, a folder or a glob, as paths or URLs; or an
            xarray or zarr object.
        variable: The array to read. It may be left out where the store has only one, and for a trajectory.
        source: How to read the files, such as `{"topology": "md.tpr"}`.
        reuse: Lend each batch's memory instead of handing it over, which saves a copy.
        **settings: Fields of `headrace.Settings`. A batch holds whole chunks, so a `batch_size` may be
            rounded; the logger `headrace` then warns.

    Returns:
        A generator of `LoadedBatch`. Closing it stops the loading.

    Raises:
        InputError: The store or a setting cannot be used.
        BudgetError: The batches do not fit in the memory budget.

    Example:
        for batch in headrace.batches("scene.zarr", "dem", batch_size="64MiB"):
            print(batch.region, batch.data.mean())
    """
    for name in _OF_RUNS_ONLY:
        if name in settings:
            raise InputError(f"The setting {name!r} belongs to `run`; `batches` reads in this process.")
    chosen = make_settings(settings)
    opened = open_named_source(store, source, chosen.cache)
    array = opened.variable(variable)
    formats, machine = {array.location: format_of(array)}, find_machine(chosen.device)
    if 0 in array.shape:
        return (batch for batch in list[LoadedBatch]())
    plan = Plan({"values": Input(array)}, _split(array, chosen), {"unused": Sum()}, compute_scratch=not reuse)
    work, budget = Pass((make_member("batches", Copy(), plan, final=False),)), budget_of(machine, chosen)
    layout = choose_layout(work, budget, None)
    layout = replace(layout, grid=replace(layout.grid, part=layout.grid.cells))
    schedule = Scheduler(work, layout, formats, machine, budget).fit(chosen)
    for notice in schedule.notices:
        opened.warn(notice)
    regions = layout.grid.batches(0, schedule.batch)
    return _stream(work, schedule, open_device(machine.devices[0]), chosen, regions, reuse)


def _split(array: Variable, settings: Settings) -> tuple[str, ...]:
    if isinstance(settings.batch_size, int) or not array.dims:
        return array.dims[:1]
    row_bytes = min(array.chunks[0], array.shape[0]) * math.prod(array.shape[1:]) * array.dtype.itemsize
    limit = parse_bytes(settings.batch_size) if settings.batch_size else _LARGEST_ROW_BYTES
    budgets = [budget // 8 for budget in (settings.host_memory, settings.device_memory) if budget]
    return array.dims[:1] if row_bytes <= min([limit, *budgets]) else array.dims


def _stream(
    work: Pass, schedule: Schedule, device: Device, settings: Settings, regions: Iterator[Region], reuse: bool
) -> Generator[LoadedBatch, None, None]:
    batch_input = work.inputs[0]
    whole = tuple(slice(0, axis.extent) for axis in batch_input.axes)
    lent: dict[Lane, tuple[Mark, Array]] = {}  # The array must outlive the caller's work on it.

    def take_back(lane: Lane) -> None:
        if lane in lent:
            with device.bound():
                lent[lane][0].wait()
            del lent[lane]
            lane.release()

    def load(lane: Lane, region: Region) -> Array:
        with device.bound():
            take_back(lane)
            loaded = loader.read(lane, region, Record())
            loader.decode(lane, loaded, Record())
            data = lane.stream.launch(lambda: device.gather(*loaded.gathers[batch_input.key]))
            lane.stream.mark().wait()
            if device.shares_host_memory and not reuse and data().base is not None:
                lane.give_away()
            return data()

    def send(lane: Lane) -> None:
        region = next(regions, None)
        if region is not None:
            loading.append((lane, region, threads.submit(load, lane, region)))

    loading: deque[tuple[Lane, Region, Future[Array]]] = deque()
    with ExitStack() as resources:
        with device.bound():
            loader = Loader(work, schedule, device, device, settings, resources)
        for lane in loader.lanes:
            resources.callback(take_back, lane)
        threads = resources.enter_context(ThreadPoolExecutor(schedule.lanes, "headrace lane"))
        resources.callback(loader.stop)
        for lane in loader.lanes:
            send(lane)
        while loading:
            lane, region, future = loading.popleft()
            data = future.result()
            with device.bound():
                stream = device.callers_stream()
                given = data if reuse or device.shares_host_memory else data.copy()
            batch = LoadedBatch(given, (*region, *whole[len(region) :]))
            try:
                yield batch
            finally:
                if not device.shares_host_memory:
                    with device.bound():
                        for taker in batch._exported_to:
                            device.follow(stream, taker)
                        lent[lane] = stream.mark(), data
            del data, given, future, batch
            send(lane)
