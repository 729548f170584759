"""Where parts run: in this process, on a local Dask cluster, or on one that is already running.

Dask is imported only when a cluster is needed, because it takes longer to import than many runs last.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace.devices.machine import Machine, find_machine, open_device, worker_environment
from headrace.engine.executors.runner import Runner, WholeStores
from headrace.engine.pipeline.engine import Engine
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Prepared
from headrace.kernels import reread_sources
from headrace.settings import Settings
from headrace.workload import Workload

if TYPE_CHECKING:
    from headrace.engine.executors.dask.cluster import Cluster
    from headrace.engine.executors.dask.executor import Placement
    from headrace.engine.executors.dask.pickling import PickledStep

_BACKLOG_PARTS = 16384


@dataclass(frozen=True)
class Dispatch:
    """How an orchestrator makes the tasks that go to Dask workers tasks of its own."""

    client: Callable[..., Any]
    """A subclass of `distributed.Client`, or a function that makes one. Parts go through its `submit`, as
    `headrace.engine.executors.dask.worker.run_parts`, under the context variables of the thread that streams them."""
    preload: tuple[str, ...] = ()
    """Modules that are imported once for all the workers of a local cluster."""


class Workers:
    """Starts nothing until it must. `paths` are what the workers of a running cluster have to see."""

    _machine: Machine
    _count: int

    def __init__(
        self, settings: Settings, dispatch: Dispatch | None = None, paths: Sequence[str] = ()
    ) -> None:
        self._settings, self._dispatch, self._paths = settings, dispatch, paths
        self._resources = ExitStack()
        self._cluster: Cluster | None = None
        self._local_device_faulted = False
        reread_sources()  # A user may have edited a kernel since the last run in this process.
        if settings.scheduler:  # The client connects while the job is planned.
            self._cluster = self._connect(settings.scheduler)

    def machine(self, device: str | None = None) -> Machine:
        """What to plan for: this machine, or the workers behind the `scheduler` setting."""
        device = device or self._settings.device
        if self._cluster and self._settings.scheduler:
            describing = self._cluster.describe_machine(device, self._settings.workers, self._paths)
            return self._cluster.spawn(describing).result()
        return find_machine(device)

    def check(self, prepared: Prepared) -> None:
        """Refuse a workload that could not be sent to the workers that will need it."""
        if prepared.workers > 1 or self._settings.scheduler:
            for step, schedule in zip(prepared.steps, prepared.schedules, strict=True):
                self._pack(step, schedule)

    def start(self, machine: Machine, count: int) -> None:
        """Say where runners will run, and on how many workers at most."""
        self._machine, self._count = machine, count

    def runner(self, step: Step, schedule: Schedule, count: int | None = None) -> Runner:
        """Warm engines on the first `count` workers, by default all."""
        if self.is_in_process(count):
            return Engine(step, schedule, open_device(self._machine.devices[0]), self._settings)
        cluster = self._cluster = self._cluster or self._start_local()
        from headrace.engine.executors.dask.executor import DaskExecutor, task_slots

        grid = step.layout.grid
        slots = task_slots(schedule, grid.batches_total(schedule.batch) / grid.parts_total)
        return DaskExecutor(cluster, self._placement(count), self._pack(step, schedule), slots)

    def store_runner(self, workloads: Sequence[Workload], stores: WholeStores) -> Runner:
        """A runner on all workers, whose parts are whole stores."""
        cluster = self._cluster = self._cluster or self._start_local()
        from headrace.engine.executors.dask.executor import DaskExecutor

        return DaskExecutor(cluster, self._placement(None), self.pack_stores(workloads, stores), slots=1)

    def pack_stores(self, workloads: Sequence[Workload], stores: WholeStores) -> "PickledStep":
        """Refuses workloads that cannot be sent to workers."""
        from headrace.engine.executors.dask.pickling import pack_with

        return pack_with(workloads, (stores,), ",".join(workload.name for workload in workloads))

    def window(self, schedule: Schedule) -> int:
        """How many parts a runner on all workers should be given at once."""
        return schedule.lanes + 2 if self.is_in_process() else _BACKLOG_PARTS

    def renew(self) -> None:
        """After a device fault, later runners use fresh processes. A cluster replaces its faulted workers."""
        self._local_device_faulted = True

    def close(self) -> None:
        self._resources.close()
        self._cluster = None

    def is_in_process(self, count: int | None = None) -> bool:
        return (count or self._count) == 1 and not self._settings.scheduler and not self._local_device_faulted

    def _placement(self, count: int | None) -> "Placement":
        from headrace.engine.executors.dask.executor import Placement

        machine = self._machine
        device = self._settings.device if self._settings.device.startswith(machine.kind) else machine.kind
        if self._settings.scheduler:
            count_is_fixed = bool(count or self._settings.workers)
            return Placement(count or self._count, device, elastic=not count_is_fixed)
        device = "cuda" if machine.kind == "cuda" else device  # A local worker sees only its own GPU.
        return Placement(count or self._count, device, machine.devices)

    def _pack(self, step: Step, schedule: Schedule) -> "PickledStep":
        from headrace.engine.executors.dask.pickling import pack

        return pack(step, schedule, self._settings)

    def _start_local(self) -> "Cluster":
        from headrace.engine.executors.dask.local_cluster import LocalCluster

        devices = self._machine.devices
        environments = [worker_environment(devices[rank % len(devices)]) for rank in range(self._count)]
        preload = self._dispatch.preload if self._dispatch else ()
        local_cluster = self._resources.enter_context(closing(LocalCluster(environments, preload)))
        import headrace.engine.executors.dask.executor  # noqa: F401 (Dask loads here while it does there.)

        return self._connect(*local_cluster.address_and_security())

    def _connect(self, address: str, security: Any = None) -> "Cluster":
        from headrace.engine.executors.dask.cluster import Cluster

        client = self._dispatch.client if self._dispatch else None
        return self._resources.enter_context(
            closing(Cluster(address, client, security, local=bool(security)))
        )
