"""A step: a pass with its layout, as an engine runs it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from headrace.devices.machine import Machine
from headrace.engine.planning.memory import Budget, Formats
from headrace.engine.planning.part_layout import Layout
from headrace.engine.planning.passes import Member, Pass
from headrace.engine.planning.schedule import Scheduler
from headrace.engine.sinks.base import Destination
from headrace.source import Variable
from headrace.units import GiB
from headrace.workloads.general.copy import Copy

_MODEST_BUDGET = Budget(host_bytes=GiB, device_bytes=0, cores=1)


@dataclass(frozen=True, eq=False)
class Step:
    """All that an engine needs to know of a pass. It can be pickled."""

    work: Pass
    layout: Layout
    formats: Formats
    folder: Path
    """The run's working folder, which holds markers and unfinished arrays."""
    attempt: str = ""
    """Names the folder for temporary files. Workers of a killed attempt lose it, and so can publish nothing."""
    budget: Budget = _MODEST_BUDGET
    """Says how much of the partials stays in memory while they are merged."""
    stores: Path | None = None
    """Holds the unfinished arrays in place of `folder`."""

    @property
    def name(self) -> str:
        return self.work.name

    @property
    def stages_a_copy(self) -> bool:
        """Whether it writes arrays only for later steps to read: a copy in other chunks, or a chain's output."""
        member = self.work.members[0]
        return not member.final and (isinstance(member.workload, Copy) or member.stages_an_output)

    @cached_property
    def temporaries(self) -> Path:
        return self.folder / "temporary" / self.attempt

    def store(self, member: str) -> Path:
        return unfinished_store(self.stores or self.folder, member)

    def destination(self, member: Member) -> Destination:
        return self._destinations[member.name]

    @cached_property
    def _destinations(self) -> dict[str, Destination]:
        arrays, extent = self.layout.arrays, self.work.named(self.work.extent)
        return {
            name: Destination(self.folder, self.temporaries, self.store(name), arrays.get(name, {}), extent)
            for name in (member.name for member in self.work.members)
        }

    def sides(self, part: int) -> dict[str, slice]:
        """Where a part lies along each split dimension."""
        return dict(zip(self.work.split, self.layout.grid.part_region(part), strict=True))

    def is_staged(self, variable: Variable) -> bool:
        return Path(variable.location).is_relative_to(self.folder)

    def scheduler(self, machine: Machine, budget: Budget) -> Scheduler:
        return Scheduler(self.work, self.layout, self.formats, machine, budget, self.budget.held_bytes)


def unfinished_store(folder: Path, member: str) -> Path:
    return folder / f"arrays/{member}.zarr"
