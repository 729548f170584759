"""A paper's analyses on real files, against known values and against MDAnalysis, mdtraj and RDKit."""

import warnings

import numpy as np
import pytest

from benchmarks import molecular_peers as peers
from headrace.importers.molecules import import_molecules
from support import reference_data
from support.fingerprints import nci_smiles
from support.molecules import columns, gromos, run
from support.trajectories import mdanalysis_files

ALL = ["hbonds", "contacts", "dihedrals", "sasa", "pca", "rmsd_matrix", "cluster", "rmsf"]


def test_adenylate_kinase_gives_its_known_values(tmp_path, device):
    files = mdanalysis_files()
    result = run(ALL, files.DCD, tmp_path, device, topology=files.PSF, **{"sasa.step": 97})
    assert result.card["warnings"] == []
    assert columns(result, "hbonds")["count"][:3].tolist() == [91, 95, 100]
    assert columns(result, "contacts")["count"][:3].tolist() == [570, 558, 571]
    assert columns(result, "contacts")["q"][97] == pytest.approx(0.91878, abs=1e-5)
    assert result.card["workloads"][1]["attrs"]["native_pairs"] == 2624
    arginine = result.table("dihedrals").slice(1, 1).to_pylist()[0]
    assert (arginine["resname"], arginine["resid"]) == ("ARG", 2)
    assert [arginine["phi"], arginine["psi"]] == pytest.approx([-103.524, 129.974], abs=1e-3)
    assert columns(result, "sasa")["sasa"] == pytest.approx([10420.07, 11569.49], abs=0.01)
    assert columns(result, "pca.modes")["variance"][:3] == pytest.approx([1045.449, 56.560, 15.639], abs=1e-3)
    matrix, sizes = result.dataset()["rmsd"].values, columns(result, "cluster.sizes")
    assert matrix.max() == matrix[0, 90] == pytest.approx(6.8334, abs=1e-4)
    assert (sizes["center"].tolist(), sizes["size"].tolist()) == ([61, 19, 0, 40], [57, 38, 2, 1])
    named = {"atom": 4, "segid": "4AKE", "resid": 1, "resname": "MET", "name": "CA"}
    assert result.table("rmsf").slice(4, 1).to_pylist()[0].items() > named.items()


def test_the_nci_compounds_give_their_known_hits_and_clusters(tmp_path, device):
    (tmp_path / "aspirin.smi").write_text("CC(=O)Oc1ccccc1C(=O)O aspirin\n")
    asked = {"queries": tmp_path / "aspirin.smi", "k": "all", "threshold": 0.3}
    result = run(["tanimoto", "butina"], nci_smiles(), tmp_path, device, **asked)
    hits, sizes = columns(result, "tanimoto"), columns(result, "butina.sizes")
    smiles_of = dict(line.split()[::-1] for line in nci_smiles().read_text().splitlines())
    assert len(hits["row"]) == 156
    assert hits["smiles"].tolist() == [smiles_of[name] for name in hits["id"]]
    assert len(sizes["size"]) == 3877
    assert (sizes["center"][:3].tolist(), sizes["size"][:3].tolist()) == ([4390, 2186, 4750], [19, 19, 5])
    assert sizes["smiles"].tolist() == [smiles_of[name] for name in sizes["id"]]


@pytest.mark.parametrize("cutoff", [0.35, 0.6])
def test_butina_is_rdkits_and_a_mol_block_gets_its_smiles(cutoff, tmp_path, device):
    import zarr

    chem = pytest.importorskip("rdkit.Chem")
    smiles = [chem.CanonSmiles(line.split()[0]) for line in nci_smiles().read_text().splitlines()[:300]]
    blocks = [chem.MolToMolBlock(chem.MolFromSmiles(each)) + "$$$$\n" for each in smiles]
    (tmp_path / "some.sdf").write_text("".join(blocks))
    import_molecules(tmp_path / "some.sdf", tmp_path / "some.zarr")
    stored = zarr.open_group(tmp_path / "some.zarr")
    assert stored["smiles"][:5].tolist() == smiles[:5]
    found = columns(run("butina", tmp_path / "some.zarr", tmp_path, device, cutoff=cutoff))
    assert found["cluster"].tolist() == peers.rdkit_butina(stored["fingerprints"][:], cutoff).tolist()


@pytest.fixture(scope="module", params=["solvated triclinic box", "complex across a face"])
def simulation(request, tmp_path_factory):
    """The files, and the peers' answers. MDAnalysis takes the frames as they are stored, split by the boundary."""
    files = mdanalysis_files()
    import MDAnalysis
    from MDAnalysis.analysis.dihedrals import Dihedral
    from MDAnalysis.analysis.hydrogenbonds import HydrogenBondAnalysis
    from MDAnalysis.lib.distances import distance_array

    mdtraj, paths = pytest.importorskip("mdtraj"), (files.TPR, files.XTC)
    if request.param.startswith("complex"):
        paths = reference_data("molecular/hiv/md.tpr"), reference_data("molecular/hiv/md.xtc")
    with warnings.catch_warnings(action="ignore"):
        universe = MDAnalysis.Universe(*paths, in_memory=True, in_memory_step=4)
        protein, polar = universe.select_atoms("protein"), "name N* O* and not name NA"
        hydrogens = f"name H* and bonded ({polar})"
        hbonds = (
            HydrogenBondAnalysis(universe, None, hydrogens, polar, update_selections=False)
            .run()
            .results.hbonds
        )
        quartets = [residue.psi_selection() for residue in protein.residues]
        psi = Dihedral([each for each in quartets if each and len(each.fragments) == 1]).run().results.angles
        protein.write(structure := tmp_path_factory.mktemp("peers") / "protein.pdb")
        topology = mdtraj.load(structure).topology
    heavy, contacts, least = protein.select_atoms("not name H*"), [], []
    apart = abs(heavy.resindices[:, None] - heavy.resindices) + 99 * (
        heavy.fragindices[:, None] != heavy.fragindices
    )
    for step in universe.trajectory:
        lengths = distance_array(heavy, heavy, step.dimensions)
        contacts.append(
            len(np.unique(heavy.resindices[np.argwhere(np.triu((lengths < 4.5) & (apart >= 3)))], axis=0))
        )
        least.append(distance_array(protein[:20], protein[-20:], step.dimensions).min())
    return paths, {"hbonds": hbonds, "psi": psi, "contacts": contacts, "least": least, "topology": topology}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"batch_size": 1, "part_size": "1MiB"}], ids=["one batch", "many"])
def test_a_simulation_gives_what_mdanalysis_and_mdtraj_do(simulation, settings, tmp_path, device):
    import mdtraj

    import headrace

    (topology, trajectory), expected = simulation
    count = expected["topology"].n_atoms
    params = {"hbonds.select": "all", "mode": "min", "cluster.cutoff": 1.0, "step": 4}
    params["distances.pairs"] = {"ends": [list(range(20)), list(range(count - 20, count))]}
    result = run([*ALL, "distances"], trajectory, tmp_path, device, settings, topology=topology, **params)

    # The peers measure in float32, so a pair or a point at the limit may fall on the other side.
    theirs, pairs = expected["hbonds"].astype(int), columns(result, "hbonds.pairs")
    np.testing.assert_allclose(columns(result, "hbonds")["count"], np.bincount(theirs[:, 0]), atol=2)
    bonds = set(zip(pairs["donor"], pairs["hydrogen"], pairs["acceptor"], strict=True))
    assert len(bonds ^ set(map(tuple, theirs[:, 1:4]))) <= 1e-4 * len(bonds) + 1
    np.testing.assert_allclose(columns(result, "contacts")["count"], expected["contacts"], atol=1)
    np.testing.assert_allclose(columns(result, "distances")["ends"], expected["least"], atol=1e-3)
    psi = columns(result, "dihedrals")["psi"]
    np.testing.assert_allclose(psi[np.isfinite(psi)], expected["psi"].ravel(), atol=1e-2)

    whole = np.concatenate(
        [
            batch.data.copy()
            for batch in headrace.batches(trajectory, source={"topology": topology}, device="cpu")
        ]
    )
    frames = mdtraj.Trajectory(whole[::4, :count] / 10, expected["topology"])
    np.testing.assert_allclose(columns(result, "sasa")["sasa"], peers.mdtraj_sasa(frames), atol=0.5)
    alphas = frames.atom_slice(frames.topology.select("name CA"))
    matrix = peers.mdtraj_matrix(alphas, len(alphas))
    np.testing.assert_allclose(result.dataset()["rmsd"].values, matrix, atol=1e-3)
    assert columns(result, "cluster")["cluster"].tolist() == gromos(matrix, 1.0)[0].tolist()
    variances = (
        np.linalg.svd(
            10 * (fitted := alphas.superpose(alphas[0]).xyz.reshape(len(alphas), -1))
            - 10 * fitted.mean(axis=0)
        )[1]
        ** 2
    )
    np.testing.assert_allclose(
        columns(result, "pca.modes")["variance"], variances[:-1] / (len(alphas) - 1), rtol=1e-3
    )
