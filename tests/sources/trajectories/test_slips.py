"""Slips in naming files and atoms, each of which would give a plausible but wrong number without its warning."""

import numpy as np
import pytest

import headrace
from headrace.errors import InputError
from headrace.formats.trajectories.files import Clock
from headrace.formats.trajectories.library import mdanalysis
from headrace.importers.trajectory import import_trajectory
from support.trajectories import mdanalysis_files
from support.trajectory_files import solvated
from support.xtc import write_xtc

files = mdanalysis_files()


def warnings_of(store, out, workload="rg", params=None, **source):
    result = headrace.run(workload, store, out, params=params, source=source, device="cpu")
    return " ".join(result.card["warnings"])


@pytest.mark.parametrize("has_box", [True, False])
@pytest.mark.parametrize("shift", [0, 5])
@pytest.mark.slow
def test_a_topology_in_another_order_is_noticed(tmp_path, has_box, shift):
    with mdanalysis("lib.formats.libmdaxdr").XTCFile(files.XTC) as file:
        frame = file.read()
    path = write_xtc(tmp_path / "md.xtc", [np.roll(frame.x, shift, axis=0)], frame.box if has_box else None)
    found = warnings_of(path, tmp_path / "out", topology=files.TPR, select="protein")
    assert ("bonds to hydrogen" in found) == bool(shift)


def test_a_structure_among_the_trajectorys_files_is_named(tmp_path):
    trajectory, topology = solvated(tmp_path)
    assert "md.pdb holds one structure, which counts as frame 12" in warnings_of(
        [trajectory, topology], tmp_path / "last", topology=topology
    )
    assert "one structure" not in warnings_of([topology, trajectory], tmp_path / "first")
    assert "one structure" not in warnings_of([topology, topology], tmp_path / "snapshots")


@pytest.mark.parametrize(("workload", "parameter"), [("rmsd", "fit"), ("rg", "select"), ("rmsf", "select")])
def test_water_counts_without_a_warning_only_where_it_was_asked_for(tmp_path, workload, parameter):
    trajectory, topology = solvated(tmp_path)
    import_trajectory([trajectory], tmp_path / "md.zarr", topology=topology)
    expected = "all 144 count, and 120 of them are in water"
    assert expected in warnings_of(trajectory, tmp_path / "files", workload, topology=topology)
    assert expected in warnings_of(tmp_path / "md.zarr", tmp_path / "store", workload)
    assert not warnings_of(trajectory, tmp_path / "all", workload, {parameter: "all"}, topology=topology)
    assert not warnings_of(trajectory, tmp_path / "protein", workload, topology=topology, select="protein")


@pytest.mark.parametrize(
    ("parts", "said", "unsaid"),
    [
        ([[0, 1], [18, 19], [2, 3]], "out of order", "twice"),
        ([[0, 1], [0, 1]], "starts again", "out of order"),
        ([[0, 1], [1, 2]], "count twice", "out of order"),
        ([[0, 1, 2, 0, 1]], "goes back to 0 ps at its frame 3", "out of order"),
    ],
)
def test_times_that_do_not_follow_on_name_the_likely_cause(parts, said, unsaid):
    clock = Clock()
    for times in parts:
        clock.read(np.array(times, float), "part.xtc")
    (warning,) = clock.warnings
    assert said in warning
    assert unsaid not in warning


@pytest.mark.parametrize("size_bytes", [0, 2, 30, 150])
def test_a_last_file_without_a_whole_frame_is_left_out_until_it_has_one(size_bytes, tmp_path):
    first, topology = solvated(tmp_path, frame_count=4)
    last, job = tmp_path / "md2.xtc", {"source": {"topology": topology}, "device": "cpu", "update": True}
    last.write_bytes(first.read_bytes()[:size_bytes])
    result = headrace.run("rg", [first, last], tmp_path / "out", **job)
    before = result.table()["rg"].to_pylist()
    assert len(before) == 4
    assert any("md2.xtc, was left out" in warning for warning in result.card["warnings"])
    for files in ([last, first], [first, last, last], [topology, last], [last]):
        with pytest.raises(InputError, match=r"md2\.xtc"):
            headrace.run("rg", files, tmp_path / "refused", device="cpu")
    last.write_bytes(first.read_bytes())
    values = headrace.run("rg", [first, last], tmp_path / "out", **job).table()["rg"].to_pylist()
    assert values == 2 * before
