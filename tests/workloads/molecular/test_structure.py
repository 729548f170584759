"""hbonds, contacts, distances, dihedrals and sasa on a generated peptide, against every pair of atoms."""

from collections import Counter

import numpy as np
import pytest

from headrace import InputError
from headrace.workloads.molecular.sasa import sphere_points
from support.molecules import Peptide, columns, degrees_between, run, shortest_images

FRAMES = 5
SMALL_BATCHES = {"batch_size": 2, "part_size": "30KiB"}


@pytest.fixture(scope="module")
def peptide():
    return Peptide(FRAMES)


@pytest.fixture(scope="module")
def store(peptide, tmp_path_factory):
    return peptide.write(tmp_path_factory.mktemp("peptide") / "md.zarr")


def plain_hbonds(peptide, frame, a, b, gromacs):
    polar = np.flatnonzero(np.isin(peptide.elements, ["N", "O"]))
    donors, hydrogens = peptide.bonds[
        np.isin(peptide.bonds[:, 0], polar) & (peptide.elements[peptide.bonds[:, 1]] == "H")
    ].T
    to_acceptor = peptide.steps(frame, donors, polar)
    to_hydrogen = (peptide.positions[frame, hydrogens].astype(float) - peptide.positions[frame, donors])[
        :, None
    ]
    lengths = np.linalg.norm(to_acceptor, axis=-1)
    with np.errstate(invalid="ignore"):
        if gromacs:
            bonded = (lengths <= 3.5) & (degrees_between(to_hydrogen, to_acceptor) <= 30)
        else:
            bonded = (lengths <= 3) & (degrees_between(-to_hydrogen, to_acceptor - to_hydrogen) > 150)
    bonded &= np.outer(np.isin(donors, a), np.isin(polar, b)) | np.outer(
        np.isin(donors, b), np.isin(polar, a)
    )
    return [(donors[i], hydrogens[i], polar[j]) for i, j in np.argwhere(bonded)]


@pytest.mark.parametrize(
    ("case", "preset"), [("within", "mdanalysis"), ("between", "gromacs"), ("overlap", "gromacs")]
)
def test_hbonds_are_those_of_every_donor_and_acceptor(case, preset, peptide, store, tmp_path, device):
    everything = np.arange(len(peptide.names))
    a, b = {
        "within": (everything, None),
        "between": (peptide.protein, peptide.water),
        "overlap": (everything[:300], everything[90:]),
    }[case]
    result = run("hbonds", store, tmp_path, device, SMALL_BATCHES, select=a, select_b=b, preset=preset)
    expected = [
        plain_hbonds(peptide, frame, a, a if b is None else b, preset == "gromacs") for frame in range(FRAMES)
    ]
    assert columns(result)["count"].tolist() == list(map(len, expected))
    assert min(map(len, expected)) > 3
    pairs = columns(result, "hbonds.pairs")
    found = dict(
        zip(
            zip(pairs["donor"], pairs["hydrogen"], pairs["acceptor"], strict=True),
            pairs["occupancy"],
            strict=True,
        )
    )
    assert found == {bond: count / FRAMES for bond, count in Counter(sum(expected, [])).items()}  # noqa: RUF017
    assert (pairs["acceptor_name"] == peptide.names[pairs["acceptor"]]).all()
    assert (pairs["donor_resid"] == peptide.resids[pairs["donor"]]).all()


@pytest.mark.parametrize("case", ["within", "between", "overlap"])
def test_contacts_are_those_of_every_pair_of_heavy_atoms(case, peptide, store, tmp_path, device):
    protein, heavy = peptide.protein, np.flatnonzero(peptide.elements != "H")
    a, b = {
        "within": (protein, None),
        "between": (peptide.water, protein),
        "overlap": (protein[:135], protein[45:]),
    }[case]
    result = run("contacts", store, tmp_path, device, SMALL_BATCHES, select=a, select_b=b, reference=1)
    chosen = np.outer(np.isin(heavy, a), np.isin(heavy, a if b is None else b))
    chosen = np.triu(chosen | chosen.T)
    residues, chains = (
        peptide.residues[heavy],
        np.where(np.isin(heavy, protein), peptide.segids[heavy], heavy.astype(str)),
    )
    apart = np.where(chains[:, None] == chains, abs(residues[:, None] - residues), 99)
    lengths = np.array([peptide.distances(frame, heavy, heavy) for frame in range(FRAMES)])
    touching = [
        {tuple(residues[pair]) for pair in np.argwhere(chosen & (apart >= 3) & (each < 4.5))}
        for each in lengths
    ]
    native = chosen & (apart > 3) & (lengths[1] < 4.5)
    q = (1 / (1 + np.exp(5 * (lengths[:, native] - 1.8 * lengths[1, native])))).mean(axis=1)

    table, pairs = columns(result), columns(result, "contacts.pairs")
    assert table["count"].tolist() == list(map(len, touching))
    np.testing.assert_allclose(table["q"], q, rtol=1e-12)
    found = dict(
        zip(
            map(tuple, np.sort([pairs["residue_a"], pairs["residue_b"]], axis=0).T),
            pairs["frequency"],
            strict=True,
        )
    )
    assert found == {pair: sum(pair in each for each in touching) / FRAMES for pair in set().union(*touching)}
    assert set(pairs["resname_a"]) == {"SOL" if case == "between" else "SER"}


def test_distances_are_between_centres_of_mass_or_nearest_atoms(peptide, store, tmp_path, device):
    a, b = peptide.protein[:108], peptide.water[:3]
    pairs = {"chain to water": [a.tolist(), b.tolist()], "bond": [0, [1]]}
    centres = [np.average(peptide.positions[:, atoms], 1, peptide.masses[atoms]) for atoms in (a, b)]
    steps = [
        shortest_images(step, box) for step, box in zip(centres[1] - centres[0], peptide.boxes, strict=True)
    ]
    found = columns(run("distances", store, tmp_path, device, SMALL_BATCHES, pairs=pairs))
    np.testing.assert_allclose(found["chain to water"], np.linalg.norm(steps, axis=1), atol=1e-5)
    plain = columns(run("distances", store, tmp_path, device, pairs=pairs, weights="none", stop=1))
    step = peptide.positions[0, b].mean(axis=0) - peptide.positions[0, a].mean(axis=0)
    assert plain["chain to water"] == pytest.approx(
        np.linalg.norm(shortest_images(step, peptide.boxes[0])), abs=1e-4
    )
    found = columns(run("distances", store, tmp_path, device, pairs=pairs, mode="min"))
    np.testing.assert_allclose(
        found["chain to water"], [peptide.distances(frame, a, b).min() for frame in range(FRAMES)]
    )
    np.testing.assert_allclose(
        found["bond"], [peptide.distances(frame, [0], [1])[0, 0] for frame in range(FRAMES)]
    )


@pytest.mark.parametrize("without", [(), ("bonds",)])
def test_dihedrals_follow_each_chain_to_its_ends(without, peptide, tmp_path, device):
    store, kinds = peptide.write(tmp_path / "md.zarr", without), ["phi", "psi", "omega", "chi1"]
    found = columns(
        run(
            "dihedrals",
            store,
            tmp_path,
            device,
            SMALL_BATCHES,
            select=peptide.alphas[1:],
            kinds=kinds,
            step=2,
        )
    )
    assert found["frame"].tolist() == np.repeat([0, 2, 4], 19).tolist()
    assert found["resid"][:19].tolist() == [*range(2, 13), *range(1, 9)]
    quartets = {"phi": [-2, 0, 2, 7], "psi": [0, 2, 7, 9], "omega": [2, 7, 9, 11], "chi1": [0, 2, 4, 5]}
    for kind, ends in {"phi": [12], "psi": [11, 19], "omega": [11, 19], "chi1": []}.items():
        places = peptide.positions[found["frame"][:, None], 9 * found["residue"][:, None] + quartets[kind]]
        ab, bc, cd = np.diff(places.astype(float), axis=1).transpose(1, 0, 2)
        expected = degrees_between(np.cross(ab, bc), np.cross(bc, cd)) * np.sign(
            np.vecdot(ab, np.cross(bc, cd))
        )
        np.testing.assert_allclose(
            found[kind], np.where(np.isin(found["residue"], ends), np.nan, expected), atol=1e-4
        )


@pytest.mark.parametrize(("points", "probe"), [(960, 1.4), (1100, 2.5), (7, 0.0), (70, 1.4)])
def test_sasa_counts_the_points_that_no_other_atom_buries(points, probe, peptide, store, tmp_path, device):
    atoms = np.arange(240)
    result = run(
        "sasa", store, tmp_path, device, SMALL_BATCHES, select=atoms[::-1], points=points, probe=probe, step=3
    )
    radii = (
        np.array([{"H": 1.2, "C": 1.7, "N": 1.55, "O": 1.52}[element] for element in peptide.elements[atoms]])
        + probe
    )
    sphere = sphere_points(points).astype(float)
    areas = np.zeros((2, peptide.residues[atoms].max() + 1))
    for row, frame in enumerate((0, 3)):
        for atom, steps in enumerate(peptide.steps(frame, atoms, atoms)):
            squares = radii[atom] ** 2 - 2 * radii[atom] * sphere @ steps.T + np.vecdot(steps, steps)
            exposed = ~np.delete(squares < radii**2, atom, axis=1).any(axis=1)
            areas[row, peptide.residues[atom]] += 4 * np.pi * radii[atom] ** 2 * exposed.mean()
    np.testing.assert_allclose(columns(result)["sasa"], areas.sum(axis=1), rtol=1e-12)
    residues = columns(result, "sasa.residues")
    np.testing.assert_allclose(
        [residues["mean"], residues["std"]], [areas.mean(axis=0), areas.std(axis=0)], atol=1e-9
    )


def test_a_frame_with_nan_is_marked_and_spoils_averages_unless_it_is_skipped(peptide, tmp_path, device):
    positions = peptide.positions.copy()
    positions[4, 0] = np.nan
    store = peptide.write(tmp_path / "md.zarr", positions=positions)
    names, select = ["hbonds", "contacts", "sasa"], peptide.protein
    spoilt = run(names, store, tmp_path, device, select=select)
    skipped = run(names, store, tmp_path, device, select=select, skip_nan=True)
    clean = run(names, store, tmp_path, device, select=select, stop=4)
    assert [columns(spoilt, name)["count"][4] for name in names[:2]] == [-1, -1]
    assert np.isnan([columns(spoilt, "contacts")["q"][4], columns(spoilt, "sasa")["sasa"][4]]).all()
    assert (
        sum("infinite position among the selected atoms: 1." in each for each in spoilt.card["warnings"]) == 3
    )
    for table, share in (
        ("hbonds.pairs", "occupancy"),
        ("contacts.pairs", "frequency"),
        ("sasa.residues", "mean"),
    ):
        assert np.isnan(columns(spoilt, table)[share]).all()
        np.testing.assert_allclose(columns(skipped, table)[share], columns(clean, table)[share])


def test_sasa_of_a_part_is_its_share_of_the_whole_surface(peptide, store, tmp_path, device):
    whole = columns(run("sasa", store, tmp_path, device, stop=1), "sasa.residues")
    part = run("sasa", store, tmp_path, device, stop=1, measure=peptide.protein[108:])
    assert columns(part, "sasa.residues")["residue"].tolist() == list(range(12, 20))
    np.testing.assert_allclose(columns(part)["sasa"], whole["mean"][12:].sum())
    with pytest.raises(InputError, match="atoms that select lacks"):
        run("sasa", store, tmp_path, device, measure=peptide.water)
