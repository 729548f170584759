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
