"""The code in docs/models.md runs as it is written, and so does the benchmark."""

import joblib
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import headrace
from benchmarks import models
from support import manual
from support.rasters import close, noise, scene
from support.workloads import write_array

pytestmark = pytest.mark.slow


def test_the_manuals_commands_give_what_the_models_give(tmp_path, monkeypatch):
    torch, chem = pytest.importorskip("torch"), pytest.importorskip("rdkit.Chem.AllChem")
    monkeypatch.chdir(tmp_path)
    values, smiles = noise((30, 2)), ["CCO", "c1ccccc1", "CC(=O)Oc1ccccc1C(=O)O", "CCN"]
    bits = np.array([chem.GetMorganGenerator(2).GetFingerprintAsNumPy(chem.MolFromSmiles(s)) for s in smiles])
    forest, activity = RandomForestClassifier(5), RandomForestClassifier(9)
    joblib.dump(forest.fit(values, values[:, 0] > 0), "forest.joblib")
    joblib.dump(activity.fit(bits, [0, 1, 2, 3]), "activity.joblib")
    torch.save(network := torch.nn.Linear(2, 3), "network.pt")
    scene(bio1=values[:, 0].reshape(5, 6), bio12=values[:, 1].reshape(5, 6)).to_zarr(
        "climate.zarr", consolidated=False
    )
    write_array("rows.zarr", values, (7, 2))
    (tmp_path / "library.smi").write_text("".join(f"{each} C{n}\n" for n, each in enumerate(smiles)))

    for language, text in manual.blocks("docs/models.md"):
        if language == "sh":
            manual.run_script(text)
        elif text.startswith("# score.py"):
            (tmp_path / "score.py").write_text(text)
        else:
            exec(text, {})

    close(
        headrace.Result.open("range").dataset()["probability"][1].values.ravel(),
        forest.predict_proba(values)[:, 1],
    )
    close(headrace.Result.open("screen").table()["probability"].to_pylist(), activity.predict_proba(bits))
    close(
        headrace.Result.open("scores").table()["score"].to_pylist(),
        network(torch.from_numpy(values)).detach(),
    )
    assert headrace.verify("scores").ok


@pytest.mark.parametrize("job", models.JOBS)
def test_the_benchmark_compares_answers_at_a_tiny_size(job):
    if job == "network":
        pytest.importorskip("torch")
    tiny = "--device cpu --size 2MiB --trees 3 --repeats 1 --chunks 1"
    assert models.main([job, *tiny.split()])[job]["max_error"] < 1e-5
