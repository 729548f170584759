"""Real files, imported and analysed, against MDAnalysis on the same files."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from headrace.errors import InputError
from headrace.importers.trajectory import import_trajectory
from support.trajectories import analyse, mdanalysis_files

files = mdanalysis_files()
mda = pytest.importorskip("MDAnalysis")
align, rdf, rms = (pytest.importorskip(f"MDAnalysis.analysis.{name}") for name in ("align", "rdf", "rms"))
pytestmark = pytest.mark.filterwarnings("ignore:::MDAnalysis", "ignore::DeprecationWarning")


def imported(factory, trajectory, topology, **options):
    store = factory.mktemp("store") / "in.zarr"
    import_trajectory([trajectory], store, topology=topology, **options)
    return store


@pytest.fixture(scope="module")
def adk(tmp_path_factory):
    return imported(tmp_path_factory, files.DCD, files.PSF)


@pytest.fixture(scope="module")
def solvated(tmp_path_factory):
    return imported(tmp_path_factory, files.XTC, files.TPR)


@pytest.fixture(scope="module")
def solvated_universe():
    return mda.Universe(files.TPR, files.XTC)


@pytest.fixture
def universe():
    return mda.Universe(files.PSF, files.DCD, in_memory=True)


@pytest.mark.parametrize("weights", ["none", "mass"])
def test_rmsd_of_one_domain_after_a_fit_of_the_backbone(adk, universe, tmp_path, device, weights):
    lid, kind = "resid 122-159 and not type 1", None if weights == "none" else weights
    analysis = rms.RMSD(
        universe,
        select="backbone",
        groupselections=[lid],
        weights=kind,
        weights_groupselections=[kind],
        ref_frame=9,
    )
    expected = analysis.run().results.rmsd
    for measure, column in ((None, 2), (lid, 3)):
        found = analyse(
            "rmsd", adk, tmp_path, device, fit="backbone", measure=measure, weights=weights, reference=9
        )
        assert_allclose(found["rmsd"], expected[:, column], atol=1e-4)


@pytest.mark.parametrize("only_selected", [False, True])
def test_rmsd_from_a_structure_file(adk, universe, tmp_path, device, only_selected):
    path = files.PDB_small
    if only_selected:
        mda.Universe(path).select_atoms("backbone").write(path := tmp_path / "backbone.pdb")
    expected = rms.RMSD(universe, mda.Universe(path), select="name CA").run().results.rmsd[:, 2]
    assert_allclose(
        analyse("rmsd", adk, tmp_path, device, fit="name CA", reference=path)["rmsd"], expected, atol=1e-4
    )


def test_rg_and_times(adk, tmp_path, device):
    universe = mda.Universe(files.PSF, files.DCD)
    expected = np.array([(step.time, universe.atoms.radius_of_gyration()) for step in universe.trajectory])
    found = analyse("rg", adk, tmp_path, device)
    assert_allclose(np.column_stack([found["time"], found["rg"]]), expected, atol=1e-4)


@pytest.mark.parametrize("reference", [0, "mean"])
def test_rmsf(adk, universe, tmp_path, device, reference):
    target = mda.Universe(files.PSF, files.DCD)
    if reference == "mean":
        target = align.AverageStructure(universe, select="name CA", ref_frame=0).run().results.universe
    align.AlignTraj(universe, target, select="name CA", in_memory=True).run()
    atoms = universe.select_atoms("resname LYS")
    found = analyse("rmsf", adk, tmp_path, device, select="resname LYS", fit="name CA", reference=reference)
    assert_array_equal(found["atom"], atoms.indices)
    assert_allclose(found["rmsf"], rms.RMSF(atoms).run().results.rmsf, atol=1e-4)


@pytest.mark.parametrize(("other", "block"), [("name OW", (1, 1)), ("name HW1 HW2", (1, 2))])
@pytest.mark.slow
def test_rdf_of_water_in_a_dodecahedron(solvated, solvated_universe, tmp_path, device, other, block):
    a, b = (f"({names}) and resid 300-3000" for names in ("name OW", other))
    groups = map(solvated_universe.select_atoms, (a, b))
    expected = rdf.InterRDF(*groups, nbins=40, range=(0, 8), exclusion_block=block).run(step=4).results
    found = analyse(
        "rdf", solvated, tmp_path, device, select=a, select_b=b, exclude="residue", r_max=8, bins=40, step=4
    )
    # MDAnalysis measures in float32, so a few pairs at a bin's edge fall on its other side.
    assert_allclose(found["count"], expected.count, atol=8)
    assert_allclose(found["g"], expected.rdf, atol=2e-3)


@pytest.mark.parametrize(
    "selection",
    [
        "protein and name C*",
        "segid seg_2_NA+",
        "around 3 resid 5",
        "same residue as bonded index 30",
        "mass 30 to 40",
        "prop charge > 0.9 or (molnum 1 and element O) or id 7",
    ],
)
@pytest.mark.slow
def test_the_stored_topology_selects_what_the_file_does(solvated, solvated_universe, tmp_path, selection):
    solvated_universe.trajectory.rewind()
    found = analyse("rmsf", solvated, tmp_path, select=selection, stop=1)
    assert_array_equal(found["atom"], solvated_universe.select_atoms(selection).indices)


def test_the_split_adk_imports_whole(solvated, solvated_universe, tmp_path, device):
    found = analyse("rmsd", solvated, tmp_path, device, fit="name CA")
    protein, whole = mda.Merge(solvated_universe.select_atoms("protein")), []
    for step in solvated_universe.trajectory:
        protein.atoms.positions, protein.dimensions = step.positions[:3341], step.dimensions
        whole.append(mda.lib.mdamath.make_whole(protein.atoms)[protein.atoms.names == "CA"])
    assert_allclose(
        found["rmsd"], [rms.rmsd(frame, whole[0], superposition=True) for frame in whole], atol=1e-4
    )
    assert found["rmsd"].max() < 2.2
    assert "split" not in found.warnings


def test_every_bond_and_virtual_site_is_whole_after_import(solvated):
    store = zarr.open_group(solvated, mode="r")
    positions, sites = store["positions"][:], np.flatnonzero(store["names"][:] == "MW")
    first, second = np.concatenate([store["bonds"][:], np.column_stack([sites, sites - 3])]).T
    assert np.linalg.norm(positions[:, first] - positions[:, second], axis=2).max() < 2


@pytest.mark.slow
def test_a_selection_without_bonds_of_its_own_is_whole_too(solvated, tmp_path_factory):
    alphas = zarr.open_group(imported(tmp_path_factory, files.XTC, files.TPR, select="name CA"), mode="r")
    everything = zarr.open_group(solvated, mode="r")
    assert_array_equal(alphas["positions"][:], everything["positions"][:][:, everything["names"][:] == "CA"])
    assert alphas["resids"].shape == (214,)


@pytest.mark.slow
def test_the_split_adk_left_as_stored_warns(tmp_path_factory, tmp_path):
    store = imported(tmp_path_factory, files.XTC, files.TPR, select="protein", unwrap=False)
    found = analyse("rmsd", store, tmp_path, fit="name CA")
    assert found["rmsd"].max() > 20
    assert "split across the periodic boundary" in found.warnings


@pytest.mark.parametrize("name", ["TRICLINIC", "NAMD_TRICLINIC"])
def test_triclinic_dcds_keep_their_cell_lengths_and_angles(tmp_path_factory, name):
    topology, trajectory = getattr(files, f"PSF_{name}"), getattr(files, f"DCD_{name}")
    boxes = zarr.open_array(imported(tmp_path_factory, trajectory, topology) / "box", mode="r")[:]
    expected = [step.dimensions.copy() for step in mda.Universe(topology, trajectory).trajectory]
    assert_allclose([mda.lib.mdamath.triclinic_box(*box) for box in boxes], expected, atol=1e-3)


def test_no_oxygens_overlap_in_the_charmm_triclinic_cell(tmp_path_factory, tmp_path, device):
    store = imported(tmp_path_factory, files.DCD_TRICLINIC, files.PSF_TRICLINIC)
    found = analyse("rdf", store, tmp_path, device, select="name OH2", r_max=5, bins=50)
    assert not found["count"][found["r"] < 2.5].any()
    assert 2.6 < found["r"][found["g"].argmax()] < 3


def test_a_topology_file_gives_a_bare_store_names_and_masses(adk, tmp_path):
    found = analyse("rg", adk / "positions", tmp_path, topology=files.PSF, select="resname ARG")
    assert_array_equal(found["rg"], analyse("rg", adk, tmp_path, select="resname ARG")["rg"])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"topology": files.PSF_TRICLINIC}, "has 375 atoms, but the trajectory has 3341"),
        ({"fit": "name XX"}, "selects none of the 3341 atoms.*include N, HT1"),
        ({"fit": "nmae CA"}, "Cannot apply fit='nmae CA'"),
        ({"reference": files.PSF}, "holds no positions"),
        ({"reference": files.PDB_helix, "fit": "name CA"}, "gives 13 atoms for fit, but the store gives 214"),
    ],
)
def test_files_and_selections_that_do_not_match_are_refused(adk, tmp_path, params, message):
    with pytest.raises(InputError, match=message):
        analyse("rmsd", adk, tmp_path, **params)
