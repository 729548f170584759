"""How frozen.tar.xz was made, with commit 462d7bd as the importable headrace. It is never made again."""

import os
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import headrace
from support.rasters import after, cube, noise
from support.runs import stop_after
from support.trajectories import tumbling
from support.xtc import write_xtc

MADE_IN = Path("/tmp/headrace-format-2")
JOBS = {
    "frames": ("rmsd,rmsf", "md.xtc", {}, 1),
    "months": ("composite", "cube.zarr", {"period": "month", "statistics": "median"}, 1),
}
"""Workloads, input, parameters and part size."""


def main():
    MADE_IN.mkdir()
    write_xtc(MADE_IN / "md.xtc", np.repeat(tumbling(6, 20), 1500, axis=1) / 10)
    dataset = cube(noise((12, 4, 6), 0.2), after(range(0, 120, 10)))
    dataset.to_zarr(MADE_IN / "cube.zarr", encoding={"v": {"chunks": (1, 4, 2)}})
    for path in MADE_IN.rglob("*"):  # An archive keeps only whole seconds exactly.
        os.utime(path, (1_700_000_000, 1_700_000_000))
    for name, (workloads, store, params, part_size) in JOBS.items():
        options = {"params": params, "part_size": part_size, "device": "cpu", "prefetch": 0}
        headrace.run(workloads, MADE_IN / store, MADE_IN / "complete" / name, **options)
        with suppress(KeyboardInterrupt):
            out = MADE_IN / "unfinished" / name
            headrace.run(workloads, MADE_IN / store, out, progress=stop_after(1), **options)
        for marker in sorted(out.glob(".headrace/parts/*/*.part"))[1:]:
            marker.unlink()
    for page in [*MADE_IN.rglob("report.html"), *MADE_IN.rglob("trace.json")]:
        page.unlink()
    with tarfile.open(Path(__file__).with_name("frozen.tar.xz"), "w:xz") as archive:
        archive.add(MADE_IN, ".")


if __name__ == "__main__":
    main()
