"""What the release at commit 8a3eb6a left on its users' disks; tests/format_1/make.py shows how it was made."""

import json
import os
import tarfile
from pathlib import PurePosixPath

import numpy as np
import xarray as xr

import headrace
from support import ROOT

FOLDER = ROOT / "tests" / "format_1"
MADE_IN = "/tmp/headrace-format-1"

with tarfile.open(FOLDER / "frozen.tar.xz") as _archive:
    JOBS = json.load(_archive.extractfile("./jobs.json"))


def unpack(folder, jobs=None, stores=None):
    """Unpack the fixtures as if they had been made in `folder`.

    Given `jobs`, it leaves out the others' runs, and given `stores`, the other stores.
    """

    def is_wanted(member):
        parts = PurePosixPath(member.name).parts
        if stores is not None and len(parts) > 1 and parts[0] == "stores":
            return parts[1].removesuffix(".zarr") in stores
        is_run = len(parts) > 1 and parts[0] in ("complete", "unfinished")
        return jobs is None or not is_run or parts[1] in jobs

    with tarfile.open(FOLDER / "frozen.tar.xz") as archive:
        archive.extractall(folder, filter(is_wanted, archive), filter="data")
    for path in folder.rglob("*.json"):
        if MADE_IN in (text := path.read_text()):
            status = path.stat()
            path.write_text(text.replace(MADE_IN, str(folder)))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return folder


def run(name, out, **settings):
    """Run one of the fixtures' jobs, from the folder in which they are unpacked."""
    workloads, store, params = (JOBS["right"] | JOBS["wrong"])[name]
    return headrace.run(workloads, f"stores/{store}.zarr", out, params=params, **{"device": "cpu"} | settings)


def values(result):
    """Every column and array of a result, by name."""
    found = {}
    for workload in result.card["workloads"]:
        name = workload["name"]
        if f"{name}.parquet" in workload["results"]:
            table = result.table(name)
            found |= {
                f"{name}.{column}": np.array(table[column].to_pylist()) for column in table.column_names
            }
        if f"{name}.zarr" in workload["results"]:
            dataset = xr.open_zarr(result.out / f"{name}.zarr")
            found |= {f"{name}.{key}": array.values for key, array in dataset.variables.items()}
    return found


def assert_same(found, expected):
    assert found.keys() >= expected.keys()
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(found[name], array, rtol=1e-9, atol=1e-9, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], array, err_msg=name)
