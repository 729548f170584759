"""The public toolkit, against every image and every pair."""

import importlib

import numpy as np
import pytest

from headrace import InputError, Rows
from headrace.molecular import Frames, System, TrajectoryWorkload
from headrace.testing import check_workload
from support import molecules, trajectories
from support.molecules import SKEWED_BOX, degrees_between, shortest_images

TURNED_BOX = SKEWED_BOX @ np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
BOXES = {"none": None, "skewed": SKEWED_BOX, "turned": TURNED_BOX, "slab": np.diag([9.0, 60, 200])}


@pytest.fixture
def xp(device):
    return np if device == "cpu" else importlib.import_module("cupy")


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def scattered(box, xp, atoms=150, spread=30):
    positions = np.random.default_rng(1).uniform(-spread, spread, (3, atoms, 3))
    return positions, Frames.of_positions(positions, None if box is None else [box] * 3, xp)


@pytest.mark.parametrize("box", [*BOXES.values(), np.array([[10.0, 0, 0], [24, 8, 0], [-13, 15, 9]])])
def test_a_step_is_its_shortest_image_at_any_length(box, xp):
    positions, frames = scattered(box, xp)
    a, b, c, d = np.arange(148).reshape(4, -1)
    ab, bc, cd = (
        shortest_images(positions[:, y] - positions[:, x], box, 5) for x, y in ((a, b), (b, c), (c, d))
    )
    np.testing.assert_allclose(host(frames.steps(a, b)), ab, atol=1e-10)
    np.testing.assert_allclose(host(frames.distances(a, b, a % 3)), np.linalg.norm(ab[a % 3, a], axis=1))
    np.testing.assert_allclose(host(frames.angles(a, b, c)), degrees_between(-ab, bc), atol=1e-6)
    torsions = degrees_between(np.cross(ab, bc), np.cross(bc, cd)) * np.sign(np.vecdot(ab, np.cross(bc, cd)))
    np.testing.assert_allclose(host(frames.dihedrals(a, b, c, d)), torsions, atol=1e-6)
    between = np.linalg.norm(
        shortest_images(positions[:, a[:9], None] - positions[:, None, b], box, 5), axis=-1
    )
    np.testing.assert_allclose(host(frames.least_distances(a[:9], b)), between.min(axis=(1, 2)))


@pytest.mark.parametrize("cutoff", [1.5, 4.4])
@pytest.mark.parametrize("box", BOXES.values(), ids=BOXES)
def test_the_neighbours_are_all_pairs_under_the_cutoff_and_each_comes_once(box, cutoff, xp):
    positions, frames = scattered(box, xp, spread=8 if box is None or box[2, 2] > 100 else 60)
    lengths = np.linalg.norm(shortest_images(positions[:, :, None] - positions[:, None], box), axis=-1)
    atoms, ranks = np.arange(150), np.arange(150) // 4
    near = (lengths < cutoff) & (atoms[:, None] != atoms)

    def found(*groups, **options):
        return sorted(
            np.column_stack(list(map(host, frames.neighbours(cutoff, *groups, **options)))).tolist()
        )

    assert found(atoms) == np.argwhere(near & (atoms[:, None] < atoms)).tolist() != []
    assert found(atoms[:100], atoms[:70:-1]) == np.argwhere(near[:, :100, :70:-1]).tolist()
    assert (
        found(atoms, atoms, apart=9, ranks=ranks)
        == np.argwhere(near & (abs(ranks[:, None] - ranks) >= 9)).tolist()
    )
    assert found(atoms, atoms[:0]) == []


def test_a_frame_may_lack_its_box_and_an_atom_its_position(xp):
    positions = np.array([[[1, 0, 0], [9, 0, 0], [2, 0, 0], [np.nan, 0, 0], [np.inf, 0, 0]]] * 2)
    frames = Frames.of_positions(positions, [10 * np.eye(3), np.full((3, 3), np.nan)], xp)
    pairs = np.column_stack(list(map(host, frames.neighbours(3.0, range(5)))))
    assert sorted(pairs.tolist()) == [[0, 0, 1], [0, 0, 2], [1, 0, 2]]  # 3 Å exactly is not under 3 Å
    np.testing.assert_array_equal(
        host(frames.distances([0, 0, 0], [1, 3, 4])), [[2, np.nan, np.nan], [8, np.nan, np.nan]]
    )
    assert host(frames.finite([0, 1])).all()
    assert not host(frames.finite([0, 4])).any()


def test_large_groups_have_their_least_distance_whether_or_not_they_touch(xp):
    positions = np.random.default_rng(0).uniform(0, 20, (3, 800, 3))
    positions[1, 400:] += 40
    positions[2, 0] = np.nan
    least = np.linalg.norm(positions[:, :400, None] - positions[:, None, 400:], axis=-1).min(axis=(1, 2))
    found = Frames.of_positions(positions, xp=xp).least_distances(np.arange(400), np.arange(400, 800))
    np.testing.assert_allclose(host(found), least)


def test_a_search_refuses_a_cutoff_beyond_the_box_and_atoms_in_one_place(xp):
    with pytest.raises(InputError, match="half the narrowest width"):
        scattered(SKEWED_BOX, xp)[1].neighbours(11.0, [0, 1])
    with pytest.raises(InputError, match="all atoms in one place"):
        Frames.of_positions(np.zeros((1, 100, 3)), xp=xp).neighbours(1.0, range(100), most=1000)


def test_an_index_out_of_range_is_an_error_on_the_cpu():
    with pytest.raises(IndexError, match="there are 150"):
        scattered(None, np)[1].distances([0], [150])


class Laid(TrajectoryWorkload):
    def plan(self, source):
        system = System(self, source)
        outputs = {"rmsd": Rows(), "places": Rows(shape=(4, 3)), "centre": Rows(shape=(3,))}
        return system.plan(
            outputs, constants={"atoms": system.select((3, 1, 20, 7))}, fit=system.fit(tuple(range(10)))
        )

    def compute(self, batch):
        frames, atoms = Frames.of(batch), batch.constants["atoms"]
        return {
            "rmsd": frames.rmsd(),
            "places": frames.superposed(atoms),
            "centre": frames.centres(atoms, atoms),
        }


def test_a_workload_of_ones_own_gets_superposed_frames_in_angstroms(tmp_path, device):
    positions, atoms = trajectories.tumbling(9, 30), [3, 1, 20, 7]
    store = trajectories.write_store(tmp_path / "md.zarr", positions / 10, units="nm")
    found = molecules.columns(molecules.run(Laid(), store, tmp_path, device))
    laid = trajectories.superposed(positions, positions[0], slice(10))
    np.testing.assert_allclose(found["places"], laid[:, atoms] - laid[0, :10].mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(
        found["rmsd"] ** 2, 3 * ((laid - laid[0])[:, :10] ** 2).mean(axis=(1, 2)), atol=1e-4
    )
    np.testing.assert_allclose(found["centre"], np.average(positions[:, atoms], 1, atoms), atol=1e-4)
    check_workload(Laid(), store)
