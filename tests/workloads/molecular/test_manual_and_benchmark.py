"""The commands of the trajectory pages run as they are written, and the benchmark checks its own answers."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import headrace
from benchmarks import molecular, molecular_inputs
from support import ROOT, manual
from support.trajectories import mdanalysis_files

pytestmark = pytest.mark.slow


def run_first_command(page, device):
    text = (ROOT / "docs" / page).read_text().replace("\\\n", "")
    command = shlex.split(re.search(r"^headrace run .*", text, re.MULTILINE)[0])
    manual.run_command(command[1:], "--device", device)
    return headrace.Result.open(command[command.index("--out") + 1])


@pytest.fixture
def universe(tmp_path, monkeypatch):
    files = mdanalysis_files()
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("MDAnalysis").Universe(
        shutil.copy(files.TPR, "md.tpr"), shutil.copy(files.XTC, "md.xtc")
    )


def test_one_command_gives_a_papers_analyses_from_one_read(universe, device):
    result = run_first_command("trajectories.md", device)
    assert [each["name"] for each in result.card["passes"]] == [molecular.PAPER]
    assert result.card["warnings"] == []
    assert "Ramachandran plot" in (result.out / "report.html").read_text()
    assert headrace.verify(result.out, sample="all").ok


def test_the_distance_between_domains_is_that_of_their_whole_centres(universe, device):
    universe.select_atoms("protein").unwrap(compound="fragments")
    lid, core = (universe.select_atoms(text).center_of_mass() for text in ("resid 122-159", "resid 1-29"))
    found = run_first_command("trajectory-analyses.md", device).table()["lid"][0].as_py()
    assert found == pytest.approx(np.linalg.norm(lid - core), abs=1e-3)


def test_the_toolkits_example_counts_the_waters_that_mdanalysis_does(universe, device):
    text = (ROOT / "docs" / "trajectory-toolkit.md").read_text()
    Path("waters.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    around = "name OW and around 3.5 (protein and not name H*)"
    expected = [len(universe.select_atoms(around)) for _ in universe.trajectory[::2]]
    assert run_first_command("trajectory-toolkit.md", device).table()["waters"].to_pylist() == expected


@pytest.fixture(scope="module")
def two_real_frames():
    mdanalysis_files()
    real = molecular_inputs.load_real()
    return real | {name: real[name][:2] for name in ("protein", "box")}


@pytest.mark.parametrize(
    ("mode", "last_line"), [("rates", "butina"), ("limits", "butina of"), ("paper", "mdtraj")]
)
def test_the_benchmark_runs_at_a_tiny_size(mode, last_line, capsys, device, monkeypatch, request):
    mdanalysis_files()
    monkeypatch.setattr(
        molecular, "usable_cores", lambda: 1
    )  # A fork copies all memory that tests have pinned.
    if device == "cpu":  # These sizes do not shrink with --scale.
        real = request.getfixturevalue("two_real_frames")
        monkeypatch.setattr(molecular_inputs, "load_real", lambda: real)
        monkeypatch.setattr(molecular_inputs, "MATRIX_FRAMES", 200)
        monkeypatch.setattr(molecular_inputs, "MATRIX_ROWS", 20)
        if mode == "rates":
            monkeypatch.setattr(molecular.Bench, "frames", lambda self, on_gpu: 2)
    molecular.main([mode, "--scale", "0.001", "--device", device])
    assert capsys.readouterr().out.splitlines()[-1].startswith(last_line)
