"""`composite` of scenes on shifted grids, beside rioxarray's `reproject_match`; and what a `bbox` reads.

python -m benchmarks.aligning [--device cpu] [--side 2048] [--dates 12] [--folder DIR]

The scenes are generated COGs, each shifted by up to 200 pixels and a fraction. Each job runs in a new process, after
one that compiles, and the two medians are compared before any figure is printed.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.raster_files import landscape

CORNER, PIXEL = (400_000, 5_100_000), 30


def write_scenes(folder, rows, columns, dates):
    import rasterio

    random = np.random.default_rng(0)
    folder.mkdir()
    for day in np.datetime64("2020-01-01") + np.arange(dates):
        values, gaps = landscape(random, columns, 0.02)
        stored = np.tile(np.where(gaps, 0, 3000 + 2000 * values).astype("u2"), (rows // columns, 1))
        left, top = CORNER + PIXEL * random.uniform(0, 200, 2)
        grid = {
            "crs": "EPSG:32633",
            "transform": rasterio.Affine(PIXEL, 0, left, 0, -PIXEL, top),
            "nodata": 0,
        }
        layout = {"compress": "deflate", "predictor": 2, "level": 1, "overviews": "none"}
        with rasterio.open(
            folder / f"{day}_B5.tif", "w", "COG", columns, rows, 1, dtype="uint16", **grid, **layout
        ) as file:
            file.write(stored, 1)


def with_headrace(scenes, out, source, device):
    import headrace

    job = {"params": {"statistics": ["median"]}, "source": source, "device": device, "overwrite": True}
    return headrace.run("composite", scenes, out, **job).card["counts"]["stored_bytes"]


def with_rioxarray(scenes, out, like, method):
    import rioxarray
    import xarray as xr
    from rasterio.enums import Resampling

    grid = xr.open_zarr(like, decode_coords="all")["median"]
    opened = (rioxarray.open_rasterio(path, masked=True)[0] for path in sorted(scenes.iterdir()))
    aligned = [scene.rio.reproject_match(grid, resampling=Resampling[method]) for scene in opened]
    xr.concat(aligned, "time").median("time").to_dataset(name="median").to_zarr(out, mode="w")


def _timed(job, *arguments):
    began = time.perf_counter()
    read_bytes = job(*arguments)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {
        "wall_seconds": round(time.perf_counter() - began, 2),
        "processor_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_mebibytes": int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024,
        "read_bytes": read_bytes,
    }


def measured(job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, job, *arguments).result()


def main(arguments=None):
    import pyproj
    import xarray as xr

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", type=int, default=2048)
    parser.add_argument("--dates", type=int, default=12)
    parser.add_argument("--folder")
    given, figures = parser.parse_args(arguments), {}
    with tempfile.TemporaryDirectory(dir=given.folder) as temporary:
        scenes, tall, out, theirs = (
            Path(temporary, name) for name in ("scenes", "tall", "out", "theirs.zarr")
        )
        write_scenes(scenes, given.side, given.side, given.dates)
        write_scenes(tall, 10 * given.side, given.side, given.dates)
        measured(with_headrace, scenes, out, {"align": "nearest"}, given.device)
        for method in ("nearest", "bilinear"):
            figures[method] = measured(with_headrace, scenes, out, {"align": method}, given.device)
            figures[f"{method}, rioxarray"] = measured(
                with_rioxarray, scenes, theirs, out / "composite.zarr", method
            )
            ours, expected = (
                xr.open_zarr(path)["median"].squeeze() for path in (out / "composite.zarr", theirs)
            )
            np.testing.assert_allclose(ours, expected, rtol=1e-6)
        figures["nearest, ten times the area"] = measured(
            with_headrace, tall, out, {"align": "nearest"}, given.device
        )
        taller = Path(temporary, "taller")
        write_scenes(taller, 20 * given.side, given.side, given.dates)
        figures["nearest, twenty times"] = measured(
            with_headrace, taller, out, {"align": "nearest"}, given.device
        )
        left, top = CORNER[0] + PIXEL * given.side / 2, CORNER[1] - PIXEL * given.side / 2
        to_degrees = pyproj.Transformer.from_crs(32633, 4326, always_xy=True)
        box = to_degrees.transform_bounds(left, top - 100 * PIXEL, left + 100 * PIXEL, top)
        source = {"align": "nearest", "bbox": box}
        figures["a box of 100 by 100 pixels in ten times"] = measured(
            with_headrace, tall, out, source, given.device
        )
        figures["bytes of the files"] = [
            sum(x.stat().st_size for x in each.iterdir()) for each in (scenes, tall)
        ]
    print(json.dumps(figures, indent=1))
    return figures


if __name__ == "__main__":
    main()
