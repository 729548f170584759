"""The code in the manual runs as it is written."""

import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray

import headrace
from support import ROOT, trajectories
from support.rasters import after, cube, noise, scene


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


BLOCKS = blocks("docs/own-workloads.md")
SCRIPTS = [text for language, text in BLOCKS + blocks("README.md") if language == "python" and text[0] != "#"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The manual's stores, and each block that begins with a file's name."""
    monkeypatch.chdir(tmp_path)
    trajectories.write_store("trajectory.zarr", trajectories.tumbling(9, 20), masses=np.ones(20))
    scene(dem=noise((12, 14))).to_zarr("scene.zarr", consolidated=False)
    for _, text in BLOCKS:
        if named := re.match(r"(?:#|//) (\S+)\n", text):
            (tmp_path / named[1]).write_text(text)
    return tmp_path


def test_the_commands_give_what_numpy_gives(folder, device):
    for command in (text for language, text in BLOCKS if language == "sh"):
        subprocess.run(
            [sys.executable, "-m", *shlex.split(command), "--direct", "--device", device], check=True
        )
    positions, dem = trajectories.tumbling(9, 20), noise((12, 14))
    spread = headrace.Result.open("spread").table()["spread"]
    np.testing.assert_allclose(spread, np.sqrt(positions.var(axis=1, ddof=1).sum(axis=1)), rtol=1e-4)
    edges = headrace.Result.open("edges").dataset()["edges"]
    np.testing.assert_allclose(edges[1:-1, 1:-1], 2 * np.hypot(*np.gradient(dem))[1:-1, 1:-1], rtol=1e-5)
    assert headrace.Result.open("above").table()["share"].to_pylist() == [(dem > 0.5).mean()]


@pytest.mark.parametrize("text", SCRIPTS, ids=["check", "loop", "torch", "readme"])
@pytest.mark.slow
def test_the_scripts_run(folder, text):
    if "torch" in text:
        pytest.importorskip("torch")
    if "md.xtc" in text:
        shutil.copy(trajectories.mdanalysis_files().XTC, "md.xtc")
        shutil.copy(trajectories.mdanalysis_files().TPR, "md.tpr")
    names = {}
    exec(text, names)
    assert names.keys() & {"check_workload", "total", "loss", "result"}


def python_page_script(word):
    (text,) = [text for _, text in blocks("docs/python.md") if word in text]
    return text


@pytest.mark.slow
def test_the_python_page_tunes_and_runs_on_trajectory_files(folder):
    files = trajectories.mdanalysis_files()
    universe = pytest.importorskip("MDAnalysis").Universe(files.TPR, shutil.copy(files.XTC, folder))
    universe.atoms.write("part1.xtc", frames=[0, 1, 2])
    universe.atoms.write("part2.xtc", frames=[3, 4, 5])
    shutil.copy(files.TPR, "md.tpr")
    names = {}
    exec(python_page_script("md.tpr"), names)
    assert len(names["frames"]) == 6
    assert names["frames"]["rmsd"].idxmin() == 3


def test_the_python_page_runs_on_an_xarray_selection(folder):
    pytest.importorskip("netCDF4")
    for year in (1989, 1990, 1991, 1992):
        tas = cube(np.full((1, 2, 3), 0.5 * year), after([0], f"{year}-07-01")).rename(v="tas")
        tas.to_netcdf(f"tas_{year}.nc")
    names = {"headrace": headrace, "xarray": xarray}
    exec(python_page_script("open_mfdataset"), names)
    trend = names["result"].dataset()
    assert (trend["n"] == 3).all()
    np.testing.assert_allclose(trend["slope"], 0.5, rtol=0.01)


def test_every_link_in_the_manual_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
