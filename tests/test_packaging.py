import shutil
import subprocess
import sys
import zipfile

import pytest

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
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("headrace/")} == expected


def test_importing_headrace_loads_neither_prefect_nor_cupy():
    code = "import sys, headrace; headrace.Workload; print({'prefect', 'cupy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
