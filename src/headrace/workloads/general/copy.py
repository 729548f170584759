"""Stored values, unchanged, in other chunks. Rechunking, staging and `batches` are built on it."""

from collections.abc import Mapping
from typing import Any

from headrace.outputs import Tiles
from headrace.source import Source, Variable
from headrace.workload import Batch, Input, Plan, Workload


class Copy(Workload):
    """A copy of an array in other chunks or another codec."""

    variable: str | None = None
    chunks: Mapping[str, int] = {}
    codec: str = "zstd"
    fill: int | float | None = None

    def plan(self, source: Source) -> Plan:
        return self.plan_for(source.variable(self.variable), "data")

    def plan_for(self, variable: Variable, output: str) -> Plan:
        tiles = Tiles(variable.dims, variable.dtype, chunks=self.chunks, codec=self.codec, fill=self.fill)
        return Plan(
            {"values": Input(variable)}, variable.dims, {output: tiles}, context=output, compute_scratch=0
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        return {batch.context: batch["values"]}
