"""Updates of a trajectory that is still being written, and of a folder that gains scenes."""

import os
import random

import numpy as np
import pytest

import headrace
from headrace.errors import InputError
from headrace.molecular import Frames, System, TrajectoryWorkload
from headrace.outputs import Rows
from headrace.workloads.molecular.rmsf import Rmsf
from support import runs
from support.rasters import noise, write_raster
from support.trajectories import tumbling
from support.trajectory_files import solvated
from support.updates import assert_as_fresh, redone, touch_later
from support.xtc import write_xtc

CPU = {"device": "cpu"}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("headrace.sources.trajectories.describing.CHUNK_BYTES", 3 * 144 * 12)


def frames_of(path):
    """The bytes of each frame of an XTC file."""
    content, frames = path.read_bytes(), []
    while content:
        size = 92 + -(-int.from_bytes(content[88:92]) // 4) * 4
        frames.append(content[:size])
        content = content[size:]
    return frames


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    """The frames of a simulation with split molecules, other frames of the same atoms, and its topology."""
    xtc, topology = solvated(tmp_path_factory.mktemp("md"), 120)
    other, _ = solvated(tmp_path_factory.mktemp("other"), 120, seed=1)
    return frames_of(xtc), frames_of(other), {"topology": topology}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_a_trajectory_that_is_appended_to_and_rewritten_is_updated_to_a_fresh_runs_results(
    seed, simulation, tmp_path
):
    chance, (frames, others, source) = random.Random(seed), simulation
    job = "rmsd,rg,rmsf,rdf" if seed else "rmsd,rg,rmsf"
    options = {"source": source, "params": {"rmsd.reference": 4, "step": 1 + seed % 2}}
    files, used, kept = {tmp_path / "part2.xtc": frames[:14]}, 14, 0
    for night, kind in enumerate(
        ["nothing", *chance.sample(["grow", "grow", "restart", "rewrite", "after", "before"], 6)]
    ):
        last, more = max(files), frames[used : (used := used + chance.randint(1, 9))]
        if kind in ("after", "before"):
            last = tmp_path / ("part3.xtc" if kind == "after" else "part1.xtc")
        if kind == "restart":  # From a checkpoint: the last frames are written anew.
            files[last] = [*files[last][:-2], *others[used : used + 2]]
        if kind == "rewrite":
            files[last][chance.randrange(len(files[last]))] = others[used]
        files[last] = files.get(last, []) + more
        half_a_frame = frames[used][: chance.choice([0, 30, 300])]
        last.write_bytes(b"".join(files[last]) + half_a_frame)
        result = headrace.run(
            job, sorted(files), tmp_path / "out", update=night > 0, part_size="10KiB", **options, **CPU
        )
        assert_as_fresh(result, job, sorted(files), **options)
        assert len(result.table("rg")) == len(range(0, sum(map(len, files.values())), 1 + seed % 2))
        assert result.card["parts_resumed"] or kind not in ("grow", "after")
        kept += result.card["parts_resumed"]
    again = headrace.run(job, sorted(files), tmp_path / "out", **options, **CPU).card
    assert again["parts_resumed"] == again["parts_total"]


def test_one_percent_more_frames_recompute_under_five(tmp_path):
    frames = frames_of(write_xtc(tmp_path / "md.xtc", tumbling(1030, 1500) / 10, np.eye(3) * 20))
    (tmp_path / "md.xtc").write_bytes(b"".join(frames[:1000]))
    headrace.run("rmsd,rmsf", tmp_path / "md.xtc", tmp_path / "out", **CPU)
    for end in (1010, 1020):
        (tmp_path / "md.xtc").write_bytes(b"".join(frames[:end]) + frames[end][:999])
        result = headrace.run("rmsd,rmsf", tmp_path / "md.xtc", tmp_path / "out", update=True, **CPU)
        assert 0 < redone(result) < 0.05
    assert_as_fresh(result, "rmsd,rmsf", tmp_path / "md.xtc")


def test_a_grown_trajectory_is_refused_in_frames(simulation, tmp_path):
    path = tmp_path / "md.xtc"
    path.write_bytes(b"".join(simulation[0][:2]))
    headrace.run("rmsd", path, tmp_path / "out", **CPU)
    path.write_bytes(b"".join(simulation[0][:9]))
    with pytest.raises(InputError, match=r"7 more along 'frame'.* Give --update") as refusal:
        headrace.run("rmsd", path, tmp_path / "out", **CPU)
    assert "chunks" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_trajectory_replaced_by_one_of_the_same_size_and_time_is_indexed_again(simulation, tmp_path):
    frames, path = simulation[0][:12], tmp_path / "md.xtc"
    path.write_bytes(b"".join(frames))
    before, status = headrace.run("rg", path, tmp_path / "out", **CPU).table(), path.stat()
    path.write_bytes(b"".join(frames[::-1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = headrace.run("rg", path, tmp_path / "other", **CPU).table()
    np.testing.assert_array_equal(after["rg"], before["rg"][::-1])
    with pytest.raises(InputError, match="Give --update"):
        headrace.run("rg", path, tmp_path / "out", **CPU)
    assert headrace.run("rg", path, tmp_path / "out", update=True, **CPU).table() == after


def test_a_trajectory_that_changed_without_growing_is_not_trusted_to_its_samples(simulation, tmp_path):
    paths = [tmp_path / "a.xtc", tmp_path / "b.xtc"]
    for number, path in enumerate(paths):
        path.write_bytes(b"".join(simulation[0][12 * number :][:12]))
    headrace.run("rg", paths, tmp_path / "out", part_size="10KiB", **CPU)
    touch_later(paths[1])
    assert redone(headrace.run("rg", paths, tmp_path / "out", update=True, **CPU)) == pytest.approx(0.5)


def test_a_new_topology_redoes_all_and_is_named(simulation, tmp_path):
    path, topology = tmp_path / "md.xtc", tmp_path / "md.pdb"
    path.write_bytes(b"".join(simulation[0][:12]))
    topology.write_text("REMARK one\n" + simulation[2]["topology"].read_text())
    options = {"source": {"topology": topology}, "part_size": "10KiB", **CPU}
    headrace.run("rg", path, tmp_path / "out", **options)
    topology.write_text(topology.read_text().replace("one", "another"))
    card = headrace.run("rg", path, tmp_path / "out", update=True, **options).card
    assert card["update"]["all_redone"] == {"rg": f"the content of {topology} changed"}


def write_scene(folder, date, seed=0):
    write_raster(folder / f"red_{date}.tif", noise((1, 20, 24), 0.1, seed=int(date.replace("-", "")) + seed))


@pytest.mark.parametrize(
    ("workload", "params", "shares"),
    [
        ("composite", {"period": "month"}, [1 / 9, 1 / 9, 1 / 9, 1 / 9, 1]),
        pytest.param("focal", {"window": 3}, None, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_scenes_that_come_last_in_the_middle_and_first_are_taken_in(workload, params, shares, tmp_path):
    scenes, out = tmp_path / "scenes", tmp_path / "out"
    scenes.mkdir()
    for date in (f"2020-{month:02}-{day}" for month in (2, 3, 4, 6, 7, 8, 9) for day in (10, 20)):
        write_scene(scenes, date)
    options = {"params": params, "part_size": 1, **CPU}
    headrace.run(workload, scenes, out, **options)
    changes = [
        lambda: write_scene(scenes, "2020-10-05"),
        lambda: write_scene(scenes, "2020-04-15"),
        lambda: write_scene(scenes, "2020-07-10", seed=1),
        (scenes / "red_2020-03-10.tif").unlink,
        lambda: write_scene(scenes, "2020-01-15"),
    ]
    for number, change in enumerate(changes):
        change()
        result = headrace.run(workload, scenes, out, update=True, **options)
        assert_as_fresh(result, workload, scenes, params=params)
        if shares:
            assert redone(result) == pytest.approx(shares[number], abs=1e-3)
        assert result.card["parts_resumed"] or number == 4
        before = runs.markers(out)
        headrace.run(workload, scenes, out, **options)
        assert runs.markers(out) == before


def test_a_new_compound_file_is_searched_too(tmp_path):
    pytest.importorskip("rdkit")
    (tmp_path / "queries").mkdir()
    (tmp_path / "queries/one.smi").write_text("CCO query\n")
    params, hits = {"queries": tmp_path / "queries/one.smi", "k": 1}, []
    for name, smiles in (("b", "CCN"), ("a", "OCC")):
        (tmp_path / f"{name}.smi").write_text(f"{smiles} {name}\n")
        result = headrace.run(
            "tanimoto", tmp_path / "*.smi", tmp_path / "out", params=params, update=True, **CPU
        )
        hits += result.table()["id"].to_pylist()
    assert hits == ["b", "a"]


class Span(TrajectoryWorkload):
    def plan(self, source):
        return System(self, source).plan({"span": Rows()})

    def compute(self, batch):
        return {"span": Frames.of(batch).distances([0], [20])[:, 0]}


class FewerFrames(Rmsf):
    """Unlike its parent, it uses the number of frames in every batch."""

    def compute(self, batch):
        found = super().compute(batch)
        return {**found, "steps": found["steps"] / batch.context.frame_count}


@pytest.mark.parametrize(("workload", "kept"), [(Span, 2), (FewerFrames, 0)])
def test_a_users_workload_keeps_parts_on_the_toolkit_but_not_on_its_parents_word(
    workload, kept, simulation, tmp_path
):
    path, options = tmp_path / "md.xtc", {"source": simulation[2]}
    for count in (12, 16):
        path.write_bytes(b"".join(simulation[0][:count]))
        result = headrace.run(
            workload, path, tmp_path / "out", update=True, part_size="10KiB", **options, **CPU
        )
    assert result.card["parts_resumed"] == kept
    assert_as_fresh(result, workload, path, **options)
