"""Small workloads that show what the engine does."""

import time
from typing import Any

import numpy as np
import zarr

from headrace.outputs import Rows, Tiles
from headrace.workload import Input, Plan, Workload


def write_array(path, values, chunks, **options):
    options.setdefault(
        "dimension_names", None if options.get("zarr_format") == 2 else list("tyxw"[: values.ndim])
    )
    zarr.create_array(path, shape=values.shape, dtype=values.dtype, chunks=chunks, **options)[...] = values
    return path


def dawdle(batch, seconds):
    """Keep the batch's stream busy, without blocking the host on a GPU."""
    if batch.xp is np:
        time.sleep(seconds)
    elif seconds:
        code = (
            'extern "C" __global__ void spin(long long n) { for (auto t = clock64(); clock64() - t < n;); }'
        )
        batch.xp.RawKernel(code, "spin")((1,), (1,), (int(seconds * 1.5e9),))


class RowSums(Workload):
    seconds: float = 0

    def plan(self, source):
        variable = source.variable()
        return Plan({"x": Input(variable)}, variable.dims[:1], {"total": Rows(np.float64)})

    def compute(self, batch):
        dawdle(batch, self.seconds)
        return {"total": batch["x"].reshape(len(batch["x"]), -1).sum(axis=1, dtype=np.float64)}


class Views(Workload):
    """Returns its input itself, as tiles and as rows."""

    def plan(self, source):
        variable = source.variable()
        tiles = Tiles(variable.dims, variable.dtype, sizes=dict(list(variable.sizes.items())[1:]))
        return Plan({"x": Input(variable)}, variable.dims[:1], {"tile": tiles, "row": Rows(variable.dtype)})

    def compute(self, batch):
        return {"tile": batch["x"], "row": batch["x"]}


class Corners(Workload):
    """Reads through any `Input`, and writes the lowest and highest corner of each position's window."""

    wanted: dict[str, Any]
    split: tuple[str, ...]

    def plan(self, source):
        variable = source.variable()
        wanted = Input(variable, **self.wanted)
        halo = {dim: wanted.halo.get(dim, (0, 0)) for dim in wanted.order}
        sizes = {
            dim: len(wanted.select.get(dim, range(variable.sizes[dim])))
            - sum(halo[dim]) * (wanted.boundary == "valid")
            for dim in wanted.order
        }
        tiles = Tiles(
            wanted.order,
            wanted.dtype or variable.dtype,
            sizes={d: n for d, n in sizes.items() if d not in self.split},
        )
        return Plan({"x": wanted}, self.split, {"low": tiles, "high": tiles}, context=list(halo.values()))

    def compute(self, batch):
        values = batch["x"]
        assert values.flags.c_contiguous
        widths = [sum(halo) for halo in batch.context]
        low = tuple(slice(0, size - width) for size, width in zip(values.shape, widths, strict=True))
        return {"low": values[low], "high": values[tuple(slice(width, None) for width in widths)]}
