"""The code in the guide to writing a workload runs as it is written."""

import re

import numpy as np
import pytest

import headrace
from support import manual, trajectories
from support.rasters import noise, scene

BLOCKS = manual.blocks("docs/own-workloads.md")
SCRIPTS = [text for language, text in BLOCKS if language == "python" and text[0] != "#"]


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
    manual.run_script("".join(text for language, text in BLOCKS if language == "sh"), "--device", device)
    positions, dem = trajectories.tumbling(9, 20), noise((12, 14))
    spread = headrace.Result.open("spread").table()["spread"]
    np.testing.assert_allclose(spread, np.sqrt(positions.var(axis=1, ddof=1).sum(axis=1)), rtol=1e-4)
    edges = headrace.Result.open("edges").dataset()["edges"]
    np.testing.assert_allclose(edges[1:-1, 1:-1], 2 * np.hypot(*np.gradient(dem))[1:-1, 1:-1], rtol=1e-5)
    assert headrace.Result.open("above").table()["share"].to_pylist() == [(dem > 0.5).mean()]


@pytest.mark.parametrize("text", SCRIPTS, ids=["check", "loop", "torch"])
@pytest.mark.slow
def test_the_scripts_run(folder, text):
    if "torch" in text:
        pytest.importorskip("torch")
    names = {}
    exec(text, names)
    assert names.keys() & {"check_workload", "total", "loss"}
