import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import headrace
from support import ROOT


def test_a_wheel_holds_every_module_kernel_and_asset(tmp_path):
    pytest.importorskip("setuptools")
    folders = {"src/headrace": "headrace", "flows": "headrace/flows", "tasks": "headrace/tasks"}
    expected = set()
    for folder, package in folders.items():
        copy = shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
        expected |= {
            f"{package}/{path.relative_to(copy).as_posix()}" for path in copy.rglob("*") if path.is_file()
        }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert wheel.name.startswith(f"headrace-{headrace.__version__}-")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("headrace/")} == expected


def test_importing_headrace_loads_neither_prefect_nor_cupy():
    code = "import sys, headrace; headrace.Workload; print({'prefect', 'cupy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_constraints_give_each_requirement_a_version_that_it_allows():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pinned = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [
        each for name in ("molecular", "geo", "models") for each in project["optional-dependencies"][name]
    ]
    for requirement in map(Requirement, project["dependencies"] + extras):
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier
