"""Runs with a manifest of format 2 resume, and can be updated."""

import json
import os
import tarfile
from pathlib import Path

import pytest
import zarr

import headrace
from headrace.engine.resume.digests import digest
from support import runs
from support.updates import assert_as_fresh

MADE_IN = "/tmp/headrace-format-2"
JOBS = {
    "frames": ("rmsd,rmsf", "md.xtc", {}),
    "months": ("composite", "cube.zarr", {"period": "month", "statistics": "median"}),
}


@pytest.fixture
def folder(tmp_path):
    """The fixtures, as if they had been made here."""
    with tarfile.open(Path(__file__).with_name("frozen.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in [*tmp_path.rglob("manifest.json"), *tmp_path.rglob("run.json")]:
        status, text = path.stat(), path.read_text().replace(MADE_IN, str(tmp_path))
        path.write_text(text.replace(digest([f"{MADE_IN}/md.xtc"]), digest([f"{tmp_path}/md.xtc"])))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert json.loads(text)["format"] == (2 if path.name == "manifest.json" else 1)
    return tmp_path


def run(folder, name, state, **settings):
    workloads, store, params = JOBS[name]
    result = headrace.run(
        workloads, folder / store, folder / state / name, params=params, device="cpu", **settings
    )
    assert_as_fresh(result, workloads, folder / store, later_params=["drop_bits"], params=params)
    return result.card


def grow(folder):
    with (folder / "md.xtc").open("ab") as file:
        file.write((folder / "md.xtc").read_bytes())
    for name in ("v", "time"):
        array = zarr.open_array(folder / "cube.zarr" / name)
        array.append(array[-1:] + 1)
    zarr.consolidate_metadata(folder / "cube.zarr")


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(("state", "parts"), [("complete", 3), ("unfinished", 1)])
def test_a_stored_run_resumes(folder, name, state, parts):
    finished = runs.markers(folder / state / name)
    assert run(folder, name, state)["parts_resumed"] == len(finished) == parts
    assert finished.items() <= runs.markers(folder / state / name).items()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", JOBS)
def test_the_first_update_after_growth_redoes_all_and_the_next_keeps_parts(folder, name):
    grow(folder)
    assert "earlier headrace" in str(run(folder, name, "complete", update=True)["update"]["all_redone"])
    grow(folder)
    assert run(folder, name, "complete", update=True)["parts_resumed"]
