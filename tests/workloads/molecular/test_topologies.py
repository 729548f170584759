"""Topologies as people really have them: modified residues, caps, insertion codes, and no bonds or elements."""

from pathlib import Path

import numpy as np
import pytest

from headrace import InputError
from support.molecules import Peptide, columns, run
from support.trajectories import mdanalysis_files


@pytest.fixture(scope="module")
def data():
    return Path(mdanalysis_files().PSF).parent


def warnings_of(result):
    return " ".join(result.card["warnings"])


def test_residues_that_protein_leaves_out_are_named_with_the_selection_that_has_them(data, tmp_path):
    protease, remedy = data / "1hvr.pdb", "(protein or resname CSO)"
    assert remedy in warnings_of(run("rg", protease, tmp_path, select="protein"))
    assert remedy in warnings_of(run("rg", protease, tmp_path, settings={"source": {"select": "backbone"}}))
    whole = run("sasa", protease, tmp_path, select=remedy)
    assert "CSO" not in warnings_of(whole)
    assert columns(whole)["sasa"] == pytest.approx([9909.723], abs=0.01)  # mdtraj's


def test_a_selection_of_nothing_is_told_what_its_keywords_could_select(data, tmp_path):
    with pytest.raises(InputError, match=r"segids include A, B\. Its resnames include .*XK2\."):
        run("rg", data / "1hvr.pdb", tmp_path, select="segid C and resname LIG")


@pytest.mark.parametrize(
    ("name", "residue_count"),
    [("1osm.pdb.gz", 185), ("capping/maestro_aaqaa_capped.pdb", 14)],
    ids=["numbers that jump", "caps"],
)
def test_without_bonds_the_backbone_is_followed_by_its_distances(name, residue_count, data, tmp_path):
    mdtraj = pytest.importorskip("mdtraj")
    found, frame = columns(run("dihedrals", data / name, tmp_path)), mdtraj.load(data / name)
    assert len(found["phi"]) == residue_count
    for kind, measure in (("phi", mdtraj.compute_phi), ("psi", mdtraj.compute_psi)):
        np.testing.assert_allclose(
            found[kind][~np.isnan(found[kind])], np.degrees(measure(frame)[1][0]), atol=0.01
        )


def test_two_chains_that_are_numbered_as_one_give_what_their_bonds_would(tmp_path):
    peptide, names = Peptide(frames=2, waters=0), ["dihedrals", "contacts"]
    bare = peptide.write(tmp_path / "bare.zarr", ("bonds", "segids"), resids=peptide.residues + 1)
    found, expected = (run(names, store, tmp_path) for store in (bare, peptide.write(tmp_path / "md.zarr")))
    for table, column in (
        ("dihedrals", "phi"),
        ("dihedrals", "psi"),
        ("contacts", "count"),
        ("contacts", "q"),
    ):
        np.testing.assert_array_equal(columns(found, table)[column], columns(expected, table)[column])


def test_residues_of_one_number_are_told_apart_by_their_chains_and_insertion_codes(data, tmp_path):
    porin = run("dihedrals", data / "1osm.pdb.gz", tmp_path).table()
    assert "chainID" not in porin.column_names
    assert len(set(zip(porin["resid"].to_pylist(), porin["icode"].to_pylist(), strict=True))) == len(porin)
    peptide = Peptide(frames=2, waters=0)
    store = peptide.write(tmp_path / "md.zarr", segids=np.full(180, "PROT"), chainIDs=peptide.segids)
    assert columns(run("rmsf", store, tmp_path))["chainID"].tolist() == peptide.segids.tolist()


def test_a_ligands_own_masses_settle_what_its_names_leave_open(tmp_path):
    peptide = Peptide(frames=1, waters=0)
    ligand = {"resnames": np.full(180, "LIG"), "names": np.char.add(peptide.elements, "1")}
    expected = run("sasa", peptide.write(tmp_path / "md.zarr", **ligand), tmp_path, select="all")
    ligand["names"] = np.where(
        peptide.names == "CA", "Ca", np.where(peptide.names == "N", "NI", ligand["names"])
    )
    found = run("sasa", peptide.write(tmp_path / "odd.zarr", **ligand), tmp_path, select="all")
    assert columns(found)["sasa"] == columns(expected)["sasa"]
    assert not warnings_of(found)
    guessed = run("sasa", peptide.write(tmp_path / "bare.zarr", ["masses"], **ligand), tmp_path, select="all")
    assert "guessed from their names" in warnings_of(guessed)


def test_a_united_methylene_is_not_taken_for_nitrogen(tmp_path):
    store = Peptide(frames=1, waters=0).write(tmp_path / "md.zarr", ["names"], masses=np.full(180, 14.027))
    with pytest.raises(InputError, match="needs elements"):
        run("sasa", store, tmp_path, select="all")


@pytest.mark.filterwarnings("ignore::UserWarning:MDAnalysis")
def test_a_crystal_structure_with_alternate_locations_serves_as_the_reference(data, tmp_path):
    import MDAnalysis

    atoms = MDAnalysis.Universe(data / "4E43.pdb").select_atoms("protein and not altloc B")
    atoms.select_atoms("resname ILE and name CD1").names = "CD"  # as force fields call it
    atoms.universe.dimensions = None
    atoms.write(tmp_path / "start.pdb")
    found = run(["rmsd", "contacts"], tmp_path / "start.pdb", tmp_path, reference=data / "4E43.pdb")
    assert columns(found, "rmsd")["rmsd"] == pytest.approx([0], abs=1e-4)
    assert columns(found, "contacts")["q"] == pytest.approx([1], abs=1e-5)


@pytest.mark.slow
def test_guessed_bonds_give_a_gro_file_the_hydrogen_bonds_of_its_tpr(tmp_path):
    files, asked = mdanalysis_files(), {"stop": 2, "select_b": "resname SOL and resid 215-2000"}
    with pytest.raises(InputError, match=r"needs bonds .* guess_bonds=true"):
        run("hbonds", files.XTC, tmp_path, topology=files.GRO, **asked)
    found = run("hbonds", files.XTC, tmp_path, topology=files.GRO, guess_bonds=True, **asked)
    expected = run("hbonds", files.XTC, tmp_path, topology=files.TPR, **asked)
    shown = ["donor", "hydrogen", "acceptor", "occupancy"]
    assert found.table("hbonds.pairs").select(shown) == expected.table("hbonds.pairs").select(shown)


def test_limits_in_another_programs_convention_warn(tmp_path):
    store = Peptide(frames=3, waters=0).write(tmp_path / "md.zarr")
    limits = {"distance": 0.35, "angle": 30, "contacts.cutoff": 0.45, "probe": 0.14, "cluster.cutoff": 0.01}
    warnings = warnings_of(run(["hbonds", "contacts", "sasa", "cluster"], store, tmp_path, **limits))
    for advice in ("give 3.5", "give 4.5", "give 1.4", "nearly any angle", "a cluster of its own"):
        assert advice in warnings


def test_a_ligand_without_hydrogens_beside_a_protein_with_them_is_named(data, tmp_path):
    result = run("hbonds", data / "1hvr.pdb", tmp_path, select_b="resname XK2", guess_bonds=True)
    assert "XK2 have no hydrogens" in warnings_of(result)
