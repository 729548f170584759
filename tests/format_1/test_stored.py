"""What users stored with the release opens whole."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import headrace
from headrace.devices.host import processor_name
from headrace.devices.machine import find_machine
from headrace.importers.raster import import_raster
from headrace.report import write_report
from support.format_1 import JOBS, assert_same, run, values


def markers(out):
    return {path: path.read_bytes() for path in Path(out).glob(".headrace/parts/*/*.part")}


@pytest.mark.parametrize("name", JOBS["right"])
def test_runs_open_and_resume_with_the_same_results(released, name):
    stored = headrace.Result.open(f"complete/{name}")
    expected = values(stored)
    assert expected

    again = run(name, f"complete/{name}")
    assert again.card["parts_resumed"] == stored.card["parts_total"]
    assert_same(values(again), expected)

    finished = markers(f"unfinished/{name}")
    resumed = run(name, f"unfinished/{name}")
    assert 0 < len(finished) == resumed.card["parts_resumed"] < resumed.card["parts_total"]
    assert finished.items() <= markers(f"unfinished/{name}").items()
    assert_same(values(resumed), expected)

    assert_same(values(run(name, "fresh")), expected)


def test_results_are_verified_and_reported(released):
    assert headrace.verify("complete/rows").ok
    for out in ("complete/tiles", "unfinished/top", "sweep"):
        write_report(Path(out))
        assert "headrace" in Path(out, "report.html").read_text()


def test_imported_stores_are_read(released):
    def table(workload, store, **params):
        return headrace.run(workload, f"stores/imported-{store}.zarr", store, params=params).table()

    rg = headrace.Result.open("complete/rows").table("rg")
    np.testing.assert_allclose(table("rg", "trajectory")["rg"], rg["rg"], rtol=1e-6)
    hits = headrace.Result.open("complete/top").table()
    assert table("tanimoto", "library", queries="files/queries.smi", k=3).equals(hits)
    rasterio = pytest.importorskip("rasterio")
    red = np.array([rasterio.open(path).read(1) for path in Path("files").glob("*_red.tif")])
    assert table("stats", "scenes", variable="red")["mean"][0].as_py() == pytest.approx(red[red > 0].mean())
    total = float(xr.open_dataset("files/cube.nc")["v"].astype(float).sum())
    assert table("stats", "cube", variable="v")["sum"][0].as_py() == pytest.approx(total)


def test_an_imported_store_can_be_overwritten(released):
    import_raster("files/cube.nc", "stores/imported-scenes.zarr", overwrite=True)
    assert set(xr.open_zarr("stores/imported-scenes.zarr").data_vars) == {"v", "zones"}


def test_a_sweep_opens(released):
    tuning = headrace.Tuning.open("sweep")
    assert len(tuning.trials()) > 0
    card = headrace.run("rg", "stores/trajectory.zarr", "out", device="cpu", **tuning.best).card
    assert card["settings"]["prefetch"] == tuning.best["prefetch"]


@pytest.mark.parametrize(("workload", "key"), [("rg", "rg"), ("own.py:Energy", "energy")])
def test_a_saved_tuning_is_used(released, monkeypatch, workload, key):
    # A tuning holds for one machine, so it is filed again as the release would have filed it on this one.
    machine = find_machine("cpu")
    tunings = [json.loads(path.read_text()) for path in Path("home/tunings").iterdir()]
    (saved,) = (tuning for tuning in tunings if tuning["key"]["workloads"]["the workloads"] == [key])
    saved["key"]["hardware"] = ["cpu", machine.name, 1, machine.cores, processor_name()]
    saved["key"]["storage"] = str(next(path for path in released.parents if os.path.ismount(path)))
    digest = hashlib.sha256(json.dumps(saved["key"], sort_keys=True).encode()).hexdigest()[:32]
    Path(f"home/tunings/{digest}.json").write_text(json.dumps(saved))
    monkeypatch.setenv("HEADRACE_HOME", str(released / "home"))

    card = headrace.run(workload, "stores/trajectory.zarr", "out", device="cpu").card
    assert card["settings_sources"]["readers"] == "saved tuning"
    assert card["settings"]["readers"] == saved["best"]["readers"]


def test_a_resumed_run_gets_a_manifest_of_today_and_resumes_again(released):
    total = run("rows", "unfinished/rows").card["parts_total"]
    assert json.loads(Path("unfinished/rows/.headrace/manifest.json").read_text())["format"] > 1
    assert run("rows", "unfinished/rows").card["parts_resumed"] == total


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda store: store["masses"].__setitem__(0, 99), "the values of masses changed"),
        (
            lambda store: store["positions"].__setitem__(1, 0),
            "chunk c/0/0/0 of positions|values of positions",
        ),
        (lambda store: store.__delitem__("masses"), "the array masses is gone"),
        (lambda store: store["positions"].attrs.update(units="nm"), "the attributes of positions"),
    ],
)
def test_a_changed_input_is_still_refused(released, change, message):
    change(zarr.open_group("stores/trajectory.zarr", use_consolidated=False))
    with pytest.raises(headrace.InputError, match=message):
        run("rows", "unfinished/rows")


def test_an_array_added_since_the_release_ran_is_refused(released):
    manifest = Path("unfinished/rows/.headrace/manifest.json")
    saved = json.loads(manifest.read_text())
    saved["identity"] = {
        phrase: value for phrase, value in saved["identity"].items() if "masses" not in phrase
    }
    manifest.write_text(json.dumps(saved))
    later = manifest.stat().st_mtime + 3600
    for document in Path().glob("*/*.zarr/masses/zarr.json"):
        os.utime(document, (later, later))
    with pytest.raises(headrace.InputError, match="the array masses is new"):
        run("rows", "unfinished/rows")


@pytest.mark.parametrize("state", ["complete", "unfinished"])
@pytest.mark.parametrize("name", [name for name in JOBS["wrong"] if name != "flux"])
def test_a_wrong_result_is_corrected_or_refused(released, name, state):
    wrong = values(headrace.Result.open(f"complete/{name}"))
    right = values(run(name, "fresh"))
    with pytest.raises(AssertionError):
        assert_same(right, wrong)
    try:
        again = run(name, f"{state}/{name}")
    except headrace.InputError as error:
        assert "--overwrite" in str(error)  # noqa: PT017
        again = run(name, f"{state}/{name}", overwrite=True)
    assert_same(values(again), right)


@pytest.mark.parametrize("state", ["complete", "unfinished"])
@pytest.mark.parametrize("name", ["flux"])
def test_a_wrong_result_whose_input_cannot_give_a_right_one_is_refused(released, name, state):
    assert Path(state, name, "run.json").exists()
    with pytest.raises(headrace.InputError, match="kg m-2 s-1"):
        run(name, f"{state}/{name}")


def test_a_store_from_a_newer_headrace_is_refused(released):
    zarr.open_group("stores/imported-cube.zarr").attrs["headrace"] = {"format": 99}
    with pytest.raises(headrace.InputError, match=r"format 99.*Upgrade"):
        headrace.run("stats", "stores/imported-cube.zarr", "out", params={"variable": "v"})


@pytest.mark.parametrize("name", ["rows", "tiles"])
def test_an_update_keeps_the_parts_whose_chunks_are_unchanged(released, name):
    expected = values(headrace.Result.open(f"complete/{name}"))
    card = headrace.Result.open(f"complete/{name}").card
    chunks = Path(f"stores/{JOBS['right'][name][1]}.zarr", card["passes"][0]["inputs"][0]["name"], "c")
    last = max(path for path in chunks.rglob("*") if path.is_file())
    os.utime(last, (0, 0))
    updated = run(name, f"complete/{name}", update=True)
    assert 0 < updated.card["parts_resumed"] < updated.card["parts_total"]
    assert_same(values(updated), expected)
