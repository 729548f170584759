"""Taking one batch of a step through every stage."""

import math
from concurrent.futures import CancelledError
from contextlib import ExitStack

from headrace.devices.interface import Device
from headrace.engine.metrics.record import Record
from headrace.engine.pipeline.compute import Computer
from headrace.engine.pipeline.load import Lane, Loader
from headrace.engine.pipeline.merge import Outcome
from headrace.engine.pipeline.stages import Stages
from headrace.engine.pipeline.transfer import SlabSource
from headrace.engine.pipeline.write import Writer
from headrace.engine.planning.grid import Coverage, volume
from headrace.engine.planning.inputs import Region
from headrace.engine.planning.schedule import Schedule
from headrace.engine.planning.step import Step
from headrace.settings import Settings


class Carrier:
    """The stages of one step, which close with `resources`. Make it in a thread that is bound to the device.

    `slabs` stands in for the device's own. With a `borrowed` lane it has no other.
    """

    def __init__(
        self,
        step: Step,
        schedule: Schedule,
        device: Device,
        settings: Settings,
        resources: ExitStack,
        *,
        slabs: SlabSource | None = None,
        borrowed: Lane | None = None,
    ) -> None:
        input_bytes = Coverage(step.work, step.layout.grid).input_bytes
        self._bytes_per_position = input_bytes / math.prod(step.work.extent)
        self._is_stopping = False
        self._loader = Loader(step.work, schedule, device, slabs or device, settings, resources, borrowed)
        self._writer = Writer(step, schedule, device, slabs or device, resources)
        self.lanes = self._loader.lanes
        computer = Computer(step.work, device, self.lanes[0].stream)
        self.stages = Stages(
            self._loader.read, self._loader.decode, computer.compute, self._writer.write, Lane.release
        )

    def carry(self, lane: Lane, region: Region, record: Record) -> Outcome:
        """On the lane's thread. The caller releases the lane afterwards."""
        loaded = self.stages.read(lane, region, record)
        self.stages.decode(lane, loaded, record)
        if self._is_stopping:
            raise CancelledError
        outputs = self.stages.compute(lane, loaded, region, record)
        on_host = self._writer.download_for_marker(lane, outputs, record)
        folders = self.stages.write(outputs, region, record)
        record.counts["batches"] += 1
        record.counts["input_bytes"] += volume(region) * self._bytes_per_position
        record.samples.append(dict(record.seconds))
        return Outcome(on_host, loaded.stamps, folders, record)

    def stop(self) -> None:
        """End the batches that are under way in `CancelledError`, at their next stage."""
        self._is_stopping = True
        self._loader.stop()
        self._writer.stop()
