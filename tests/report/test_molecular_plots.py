"""The molecular workloads' own plots, as a browser draws them."""

import numpy as np
import pytest

import headrace
from headrace.report.molecular import plot_panels
from support.molecules import Peptide, columns, run

NAMES = ["rmsf", "hbonds", "contacts", "distances", "dihedrals", "sasa", "pca", "cluster"]
PARAMS = {"select": list(range(180)), "distances.pairs": {"<b>ends": [[0], [99]], "bond": [[0], [1]]}}


@pytest.mark.slow
def test_a_papers_plots_show_the_tables_values(look, tmp_path):
    result = run(NAMES, Peptide(frames=6, waters=0).write(tmp_path / "md.zarr"), tmp_path, **PARAMS)
    seen = look(result.out)
    for title in ("Contact map", "Ramachandran plot", "The first two components", "Cluster populations"):
        assert title in seen.text("h3")
    chains, rmsf = seen.traces("profile"), columns(result, "rmsf")["rmsf"].reshape(20, 9).mean(axis=1)
    assert [(chain["name"], chain["x"]) for chain in chains] == [
        ("A", [*range(1, 13)]),
        ("B", [*range(1, 9)]),
    ]
    np.testing.assert_allclose(chains[0]["y"] + chains[1]["y"], rmsf, rtol=1e-6)
    cells, pairs = np.array(seen.traces("density")[0]["z"], float), columns(result, "contacts.pairs")
    np.testing.assert_allclose(cells[pairs["residue_a"], pairs["residue_b"]], pairs["frequency"], rtol=1e-6)
    assert np.isfinite(cells).sum() == 2 * len(pairs["frequency"])
    np.testing.assert_allclose(seen.traces("points")[0]["y"], columns(result, "pca")["pc2"], rtol=1e-6)
    assert "<b>ends" in seen.text(".legendtext")


@pytest.mark.slow
def test_replicas_are_joined_and_their_plots_chosen_from_a_menu(look, tmp_path):
    stores = [Peptide(frames=4, waters=0, seed=seed).write(tmp_path / f"run{seed}.zarr") for seed in (1, 2)]
    joined = headrace.run(NAMES, stores, tmp_path / "out", params=PARAMS, each=True, device="cpu")
    pairs, alone = (
        columns(joined, "contacts.pairs"),
        run("contacts", stores[1], tmp_path, select=PARAMS["select"]),
    )
    frequencies = columns(alone, "contacts.pairs")["frequency"]
    assert pairs["frequency"][pairs["store"] == "run2.zarr"].tolist() == frequencies.tolist()
    panel = look(joined.out).page.locator("figure", has_text="Contact map")
    panel.locator("select").select_option("run2.zarr")
    cells = np.array(panel.locator(".plot").evaluate("plot => plot.data[0].z"), float)
    assert np.nansum(cells) == pytest.approx(2 * frequencies.sum())


@pytest.mark.slow
def test_hits_and_centres_are_drawn_as_structures(look, tmp_path):
    pytest.importorskip("rdkit")
    (tmp_path / "few.smi").write_text("CCO <i>ethanol\nCCCO propanol\nc1ccccc1 benzene\n")
    seen = look(
        run(["tanimoto", "butina"], tmp_path / "few.smi", tmp_path, queries=tmp_path / "few.smi", k=1).out
    )
    widths = seen.page.locator("[data-kind=structures] img").evaluate_all(
        "all => all.map((one) => one.naturalWidth)"
    )
    assert widths == [260] * 6
    assert "<i>ethanol: 1.00 to <i>ethanol" in seen.text("small")


def drawn(result, name, title):
    workload = next(each for each in result.card["workloads"] if each["name"] == name.partition(".")[0])
    panels = plot_panels(workload, result.out / f"{name}.parquet", 1 << 20)
    return next((panel.chart for _, panel in panels if panel.title == title), None)


def test_plots_keep_inserted_residues_apart_and_name_a_ligands_contacts_briefly(tmp_path):
    peptide = Peptide(frames=2, waters=0)
    labels = {
        "segids": np.where(peptide.segids == "A", "seg_0_Protein_chain_A", "seg_1_LIG"),
        "resids": np.where(peptide.residues == 1, 1, peptide.resids),
        "icodes": np.where(peptide.residues == 1, "A", ""),
    }
    groups = {"contacts.select": np.arange(108), "select_b": np.arange(108, 117)}
    result = run(["rmsf", "contacts"], peptide.write(tmp_path / "md.zarr", **labels), tmp_path, **groups)
    chains = drawn(result, "rmsf", "RMSF by residue")["lines"]
    assert [chain["name"] for chain in chains] == ["A", "LIG"]
    assert chains[0]["text"][:3] == ["SER 1", "SER 1A", "SER 3"]
    pairs = columns(result, "contacts.pairs")
    best = pairs["frequency"].argmax()
    names = drawn(result, "contacts.pairs", "The steadiest contacts")["names"]
    assert names[0].split()[::2] == [f"A:SER{pairs['resid_a'][best]}{pairs['icode_a'][best]}", "LIG:SER1"]
    assert drawn(result, "contacts.pairs", "Contact map") is None
