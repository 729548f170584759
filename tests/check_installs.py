"""Installs the last commit as a user would, and runs an XTC and a folder of GeoTIFFs in place.

    .venv/bin/python tests/check_installs.py /path/to/python3.11 /path/to/python3.14

For each Python it makes two environments outside the checkout: one from a wheel, and one from a git URL. Each starts
without extras, and gets them by the commands that headrace itself prints. The files are generated, and the answers
are held to MDAnalysis and SciPy. It needs a package index and takes minutes, so CI does not run it.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import MDAnalysis
import numpy as np
import pandas as pd
import rasterio
import scipy.stats
import xarray as xr

from headrace.cli.demo_files import generate_scenes, generate_xtc

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = {
    "molecular": "headrace run rg files/md.xtc --topology files/md.pdb --out {out}/rg -p weights=mass",
    "geo": "headrace run trend files/scenes --out {out}/trend -p variable=nir",
}


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def check(python, requirement, lab):
    with tempfile.TemporaryDirectory(dir=lab) as name:
        folder = Path(name)
        output_of(python, "-m", "venv", folder / "venv")
        homes = {key: str(folder / key) for key in ("HEADRACE_HOME", "PREFECT_HOME", "NUMBA_CACHE_DIR")}
        environment = {
            key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PREFECT_API_URL")
        }
        environment |= homes | {"PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"}
        here = {"cwd": lab, "env": environment}
        output_of("pip", "install", requirement, **here)
        for extra, template in COMMANDS.items():
            command = template.format(out=folder.name)
            refused = subprocess.run(command.split(), capture_output=True, text=True, **here)
            advice = re.search(r"Install it with: (.*)", refused.stderr)
            assert refused.returncode == 2, refused.stderr
            assert advice, refused.stderr
            assert f"[{extra}]" in advice[1]
            print(f"  {advice[1]}", flush=True)
            output_of(advice[1], shell=True, **here)
            output_of(*command.split(), **here)
        findings = json.loads(output_of("headrace", "doctor", "--json", **here))
        assert not any("missing" in findings[f"{extra} extra"] for extra in COMMANDS), findings
        check_answers(lab / "files", folder)
        print(f"  {output_of('headrace', '--version', **here)} gave the right answers", flush=True)


def check_answers(files, out):
    universe = MDAnalysis.Universe(files / "md.pdb", files / "md.xtc", in_memory=True)
    radii = [universe.atoms.radius_of_gyration() for _ in universe.trajectory]
    np.testing.assert_allclose(pd.read_parquet(out / "rg/rg.parquet")["rg"], radii, rtol=1e-5)
    scenes = sorted(files.glob("scenes/*_nir.tif"))
    years = [(pd.Timestamp(path.name[:8]) - pd.Timestamp(2017, 1, 1)).days / 365.25 for path in scenes]
    row = np.array([rasterio.open(path).read(1)[0] for path in scenes], float)
    slopes = [scipy.stats.theilslopes(series, years).slope for series in row.T]
    np.testing.assert_allclose(
        xr.open_zarr(out / "trend/trend.zarr")["slope"][0], slopes, rtol=1e-4, atol=1e-3
    )


def main(pythons):
    with tempfile.TemporaryDirectory() as name:
        lab = Path(name)
        generate_xtc(lab / "files", 1 << 20)
        generate_scenes(lab / "files", 1 << 20)
        output_of("git", "clone", ROOT, lab / "clone")
        output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", lab, lab / "clone")
        (wheel,) = lab.glob("headrace-*.whl")
        for python in pythons:
            for requirement in (str(wheel), f"git+{(lab / 'clone').as_uri()}"):
                print(f"{output_of(python, '--version')}: pip install {requirement}", flush=True)
                check(python, requirement, lab)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
