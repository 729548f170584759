"""Jobs on generated data, each built so that one stage is its limit."""

import os
from dataclasses import dataclass, field

import numpy as np

from benchmarks.stores import make_kind
from headrace.outputs import Extremes, Tiles
from headrace.workload import Input, Plan, Workload


class Glance(Workload):
    """The range of each row's first value: next to no computing."""

    def plan(self, source):
        variable = source.variable()
        outputs = {"range": Extremes()}
        return Plan(
            {"x": Input(variable)}, variable.dims[:1], outputs, compute_scratch=0, core_bytes_per_second=4e9
        )

    def compute(self, batch):
        first = batch["x"][:, 0].astype(np.float64)
        return {"range": (first.min(), first.max())}


class Churn(Workload):
    """The range of an iterated sine."""

    rounds: int = 100

    def plan(self, source):
        variable = source.variable()
        inputs, outputs = {"x": Input(variable, np.float32)}, {"range": Extremes()}
        return Plan(
            inputs, variable.dims[:1], outputs, compute_scratch=1, core_bytes_per_second=2e9 / self.rounds
        )

    def compute(self, batch):
        values = batch.xp.sin(batch["x"])
        for _ in range(self.rounds):
            batch.xp.sin(values, out=values)
        return {"range": (values[:, 0].min(), values[:, 0].max())}


class Echo(Workload):
    """The input again, compressed."""

    def plan(self, source):
        variable = source.variable()
        outputs = {"same": Tiles(variable.dims, variable.dtype)}
        return Plan({"x": Input(variable)}, variable.dims, outputs, compute_scratch=0)

    def compute(self, batch):
        return {"same": batch["x"]}


@dataclass(frozen=True)
class BoundJob:
    workload: object
    kind: str
    """Of `benchmarks.stores.KINDS`."""
    settings: dict = field(default_factory=dict)

    def store(self, folder, size_bytes):
        path = folder / f"{self.kind}-{size_bytes}.zarr"
        if not path.exists():
            make_kind(self.kind, path, size_bytes)
            os.sync()  # Its write-back would slow whatever is timed next.
        return path
