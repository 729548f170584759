import importlib.util
import json
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import xarray
import zarr

import headrace
from headrace.cli.demo_data import FRAME_BYTES, OPENINGS, SHAKE_ANGSTROMS
from headrace.cli.demo_files import GREENING_PER_YEAR
from headrace.errors import install_command
from headrace.workloads import BUILT_IN


def test_inspect_describes_each_array_and_survives_a_broken_one(cli, tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr")
    attributes = {"scale_factor": 0.5, "units": "[bold]K"}
    group.create_array("heat", shape=(10, 7), chunks=(4, 7), dtype="i2", attributes=attributes)
    group.create_array("names", shape=(3,), dtype=str)
    group.create_array("odd", shape=(3,), dtype="f4")
    odd = tmp_path / "a.zarr/odd/zarr.json"
    odd.write_text(odd.read_text().replace('"zstd"', '"unheard-of"'))
    heat, names, odd = cli("inspect", "a.zarr", "--json").json()["arrays"]
    assert (heat["chunks_total"], heat["decoded_bytes"], heat["route"]) == (3, 140, "device")
    assert names["dtype"] == "text"
    assert "unheard-of" in odd["error"]
    assert all(words in cli("inspect", "a.zarr").out for words in ("[bold]K", "scale 0.5", "unreadable"))


def test_rechunk_keeps_the_values_in_the_chunks_asked_for(cli, job):
    outcome = cli("rechunk", job.store, "--out", "copy.zarr", "--chunks", "row=-1,column=8", "--codec", "lz4")
    assert outcome.status == 0, outcome.err
    (copy,) = cli("inspect", "copy.zarr", "--json").json()["arrays"]
    assert (copy["chunks"], "blosc-lz4" in copy["codecs"]) == ([64, 8], True)
    card = cli("run", job.file, "copy.zarr", "--direct", "--json").json()
    assert card["store"].endswith("copy.zarr")
    job.assert_right()


def test_a_trajectory_is_imported_with_its_selection(cli):
    files = pytest.importorskip("MDAnalysisTests.datafiles")
    arguments = (
        "import",
        "trajectory",
        files.DCD,
        "--topology",
        files.PSF,
        "--select",
        "name CA",
        "--out",
        "a.zarr",
    )
    summary = cli(*arguments, "--json").json()
    assert (summary["frames"], summary["atoms"]) == (98, 214)
    assert cli(*arguments).status == 2
    assert "214" in cli(*arguments, "--overwrite", "--no-unwrap").out


def test_molecules_are_imported_and_rejected_lines_are_listed(cli, tmp_path):
    pytest.importorskip("rdkit")
    (tmp_path / "a.csv").write_text("name,structure\nлидж,CCO\nbroken,C[/bold]\nbenzene,c1ccccc1\n", "cp1251")
    flags = "--smiles-column", "2", "--id-column", "name", "--bits", "512", "--encoding", "cp1251"
    outcome = cli("import", "molecules", "a.csv", "--out", "a.zarr", *flags)
    assert (outcome.status, "line 3" in outcome.err) == (0, True)
    group = zarr.open_group(tmp_path / "a.zarr")
    assert (group["fingerprints"].shape, list(group["ids"][:])) == ((2, 64), ["лидж", "benzene"])


def test_a_raster_is_imported_with_the_packing_given(cli, tmp_path):
    pytest.importorskip("rioxarray")
    image = xarray.DataArray(
        np.arange(6, dtype="u2").reshape(2, 3), {"y": [15.0, 5.0], "x": [5.0, 15.0, 25.0]}
    )
    image.rio.write_crs(32633).rio.to_raster(tmp_path / "a.tif")
    flags = "--nodata", "0", "--scale", "2", "--offset", "-1"
    (name,) = cli("import", "raster", "a.tif", "--out", "a.zarr", *flags, "--json").json()["variables"]
    values = xarray.open_zarr(tmp_path / "a.zarr", consolidated=False)[name].squeeze()
    np.testing.assert_array_equal(values, [[np.nan, 1, 3], [5, 7, 9]])


def test_workloads_lists_the_built_in_ones_and_describes_a_users_own(cli, job):
    assert [own["name"] for own in cli("workloads", "--json").json()] == list(BUILT_IN)
    assert "the second half of the rows are slow" in cli("workloads", job.workload).out


def hide(module, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != module and find(name, *rest))


def test_doctor_gives_the_command_that_installs_what_is_missing(cli, monkeypatch):
    hide("rdkit", monkeypatch)
    hide("sklearn", monkeypatch)
    findings = cli("doctor", "--json").json()
    assert all(
        words in findings["molecular extra"] for words in ("rdkit missing", "pip install", "[molecular]")
    )
    assert "[models]" in findings["models extra"]


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///", "dir_info": {"editable": True}}, ["-e", "/[geo]"]),
        (
            {"url": "file:///", "vcs_info": {"commit_id": "abc"}},
            ["headrace[geo] @ git+file://localhost/@abc"],
        ),
        ({"url": "file:///removed/headrace.whl"}, ["h5py>=3"]),
        ({}, ["h5py>=3"]),
    ],
)
def test_an_extra_comes_from_where_headrace_did_or_else_by_its_packages(origin, expected, monkeypatch):
    requires = ["numpy>=2", 'h5py>=3; extra == "geo"', 'rdkit; extra == "molecular"']
    installed = SimpleNamespace(read_text=lambda name: json.dumps(origin), requires=requires)
    leftovers = SimpleNamespace(read_text=lambda name: None)
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [leftovers, installed])
    monkeypatch.setenv("PATH", "")
    assert shlex.split(install_command("geo")) == [sys.executable, "-m", "pip", "install", *expected]


@pytest.mark.gpu
def test_doctor_finds_that_the_gpu_works(cli):
    findings = cli("doctor", "--json").json()
    assert (findings["kernels"], "nvCOMP" in findings["decoding"]) == ("compile and run", True)


def test_the_demo_runs_twice_on_data_that_says_it_is_generated(cli, tmp_path, monkeypatch):
    arguments = "demo", "--size", 240 * FRAME_BYTES, "--budget", "1s", "--device", "cpu", "--direct"
    for module in ("MDAnalysis", "rdkit", "rioxarray"):
        pytest.importorskip(module)
    assert "is generated" in cli(*arguments).out
    hide("rdkit", monkeypatch)
    hide("rioxarray", monkeypatch)
    again = cli(*arguments, "--json")
    assert (again.json()["parts_resumed"], again.err.count("install with: ")) == (0, 2)
    out = tmp_path / "headrace-demo"
    assert "generated" in json.loads((out / "generated.zarr/zarr.json").read_text())["attributes"]["headrace"]
    assert (out / "report.html").exists()
    assert (out / "sweep/report.html").exists()
    rmsd = headrace.Result.open(out).table("rmsd")["rmsd"].to_numpy()
    closed, opened = rmsd[240 // OPENINGS], rmsd[120 // OPENINGS]
    assert closed == pytest.approx(SHAKE_ANGSTROMS * 6**0.5, rel=0.05)  # Two frames' noise, on three axes.
    assert opened > 5 * closed

    of_the_xtc = headrace.Result.open(out / "generated-xtc/results").table("rmsd")["rmsd"]
    np.testing.assert_allclose(of_the_xtc, rmsd, atol=0.01)
    slope = headrace.Result.open(out / "generated-scenes/results").dataset()["slope"].values
    corners = [slope[:9, -9:].mean(), slope[-9:, :9].mean()]
    assert corners == pytest.approx([GREENING_PER_YEAR, -GREENING_PER_YEAR], rel=0.1)
    assert len(list(out.glob("generated-*/results/report.html"))) == 2


def test_the_demo_leaves_another_runs_results_alone(cli, job):
    cli("run", job.file, "--direct")
    assert cli("demo", "--out", job.out).status == 2
    job.assert_right()
    (job.folder / "generated-xtc").mkdir()
    assert "was not made by the demo" in cli("demo", "--out", job.folder).err
