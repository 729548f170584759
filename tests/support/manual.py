"""The manual's code blocks, small files under the names that they use, and a way to run them in this process."""

import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xarray as xr

import headrace
from headrace import cli
from support import ROOT, trajectories
from support.rasters import after, cube, noise, scene, write_raster
from support.xtc import write_xtc

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("sh", "bash")
BUDGET = "1s"
"""In place of a sweep's own."""


def blocks(page):
    """The language and the text of each."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(text):
    """The arguments of each `headrace` in a script. Bash expands them, and runs the other lines."""
    script = f"set -e; headrace() {{ printf '%s\\0' \"$@\"; echo; }}\n{text}"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    listed = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    return [line.split("\0")[:-1] for line in listed.splitlines()]


def run_command(words, *flags):
    """Without Prefect, which has tests of its own."""
    flags = [*flags, "--direct"] if words[0] in ("run", "tune") else []
    if words[0] == "tune" or "--tune" in words:
        flags += ["--budget", BUDGET]
    with mock.patch.dict(os.environ), pytest.raises(SystemExit) as ended:
        cli.main([*words, *flags])
    assert ended.value.code == 0, words


def run_script(text, *flags):
    for words in commands(text):
        run_command(words, *flags)


def run_python(text, names):
    def brief_tune(*arguments, tune=headrace.tune, **keywords):
        return tune(*arguments, **keywords | {"budget": BUDGET})

    with mock.patch.object(headrace, "tune", brief_tune):
        exec(re.sub(r'budget="\w+"', f'budget="{BUDGET}"', text), names)


def make_simulation(folder):
    """Lysozyme's TPR, with some water, and eight made-up frames. Frame 3 is the TPR's own."""
    topology = shutil.copy(trajectories.mdanalysis_files().TPR2021, folder / "md.tpr")
    universe = pytest.importorskip("MDAnalysis", "2.10").Universe(topology)
    shake = np.random.default_rng(0).normal(0, 0.1, (8, len(universe.atoms), 3))
    shake[3] = 0
    frames_nm, box_nm = (universe.atoms.positions + shake) / 10, np.diag(universe.dimensions[:3] / 10)
    (folder / "replicas").mkdir()
    write_xtc(folder / "md.xtc", frames_nm, box_nm)
    with warnings.catch_warnings(action="ignore"):
        universe.atoms.write(folder / "crystal.pdb", bonds=None)
    (folder / "data").mkdir()
    for name in ("md.xtc", "md.tpr"):
        shutil.copy(folder / name, folder / "data")
    (job,) = [text for language, text in blocks("docs/cli.md") if language == "toml"]
    (folder / "job.toml").write_text(job)
    for number, half in enumerate(np.split(frames_nm, 2), 1):
        for name in (f"part{number}.xtc", f"md.part{number}.xtc", f"replicas/{number}.xtc"):
            write_xtc(folder / name, half, box_nm)


def make_scenes(folder):
    """Three summers of 6 by 8 pixels, which lie inside the raster guide's box."""
    pytest.importorskip("rioxarray")
    for step, date in enumerate(("20200601", "20200706", "20210601", "20220601")):
        ndvi, counts = noise((6, 8), seed=step), np.full((6, 8), 2000 + 100 * step, "u2")
        classes = np.full((6, 8), 4, "u1")
        layers = {
            "scenes": {"ndvi": ndvi, "SCL": classes, "B5": counts},
            "bands": {"B04": counts, "B08": 2 * counts},
        }
        layers |= {f"sites/{site}": {"B5": counts} for site in ("north", "south")}
        for place, bands in layers.items():
            for band, values in bands.items():
                write_raster(folder / place / f"T33TVM_{date}_{band}.tif", values)


def make_others(folder):
    smiles = "CCO ethanol\nCCN ethylamine\nc1ccccc1 benzene\nCC(=O)Oc1ccccc1C(=O)O aspirin\n"
    for name in ("library.smi", "queries.smi", "hits.smi"):
        (folder / name).write_text(smiles)
    for year in (1989, 1990, 1991, 1992):
        tas = cube(np.full((1, 2, 3), 0.5 * year), after([0], f"{year}-07-01")).rename(v="tas")
        tas.to_netcdf(folder / f"tas_{year}.nc")
    trajectories.write_store(folder / "adk.zarr", trajectories.tumbling(9, 20), masses=np.ones(20))
    dims, values = ("time", "y", "x"), noise((4, 6, 8)) + 5
    stores = {
        "dem.zarr": scene(dem=values[0]),
        "scene.zarr": scene(dem=values[0]),
        "scenes.zarr": xr.Dataset(
            {"red": (dims, values), "nir": (dims, 2 * values)}, {"time": after([0, 9, 18, 27])}
        ),
    }
    for name, dataset in stores.items():
        dataset.to_zarr(folder / name, consolidated=False)


def make_results(folder):
    """For the examples of exporting."""
    earlier = folder / "earlier"
    headrace.run("trend", folder / "scenes", earlier / "trend", params={"variable": "ndvi"}, device="cpu")
    zones = {"variable": "ndvi", "zones": str(write_raster(earlier / "zones.tif", np.ones((6, 8), "u1")))}
    headrace.run("zonal", folder / "scenes", earlier / "zonal", params=zones, device="cpu")
    shutil.copytree(earlier / "trend/trend.zarr", folder / "results/trend.zarr")
    shutil.copy(earlier / "zonal/zonal.parquet", folder / "results")
    shutil.rmtree(earlier)


def make_files(folder):
    pytest.importorskip("rdkit")
    for make in (make_simulation, make_scenes, make_others, make_results):
        make(folder)
    return folder
