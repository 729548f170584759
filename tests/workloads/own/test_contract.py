import ast
import importlib
import sys
import types

import numpy as np
import pytest
from scipy.spatial.distance import pdist

import headrace
from headrace.testing import ContractError, check_workload
from headrace.workloads import BUILT_IN
from support import ROOT, fingerprints, molecules, trajectories
from support.places import on_globe
from support.rasters import after, cube, noise, scene

PARAMS = {
    "stats": {"variable": "v"},
    "convolve": {"variable": "v", "weights": {"y": [0.1, 0.7, 0.3], "x": [0.9, 0.2]}},
    "ndvi": {"red": "v", "nir": "w"},
    "calc": {"formula": "where(w > 0, v / w, sqrt(v))"},
    "composite": {"variable": "v"},
    "trend": {"variable": "v"},
    "bioclim": {"prec": "v", "tmin": "w", "tmax": "w"},
    "focal": {"variable": "v", "window": [5, 3]},
    "zonal": {"variable": "v", "zones": "zones"},
    "rdf": {"r_max": 20, "bins": 10},
    "distances": {"pairs": {"ends": [[0], [39]]}},
    "butina": {"cutoff": 0.75},
    **{name: {"select": "all"} for name in ("pca", "rmsd_matrix", "cluster")},
}
NEED_A_TOPOLOGY = ("hbonds", "contacts", "dihedrals", "sasa")


@pytest.fixture
def trajectory(tmp_path):
    box = np.broadcast_to(np.eye(3, dtype="f4") * 50, (11, 3, 3))
    return trajectories.write_store(tmp_path / "trajectory.zarr", trajectories.tumbling(11, 40), box=box)


@pytest.fixture
def rasters(tmp_path):
    shape = (12, 11, 8)
    others = {"w": noise(shape, seed=1), "zones": np.random.default_rng(0).integers(0, 4, shape)}
    cube(noise(shape, 0.01) + 5, after(np.arange(12) * 31), **others).to_zarr(
        tmp_path / "c.zarr", consolidated=False
    )
    return tmp_path / "c.zarr"


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_every_built_in_workload_passes(name, request, tmp_path, device):
    params = PARAMS.get(name, {})
    if name == "predict":
        forest = pytest.importorskip("sklearn.ensemble").ExtraTreesClassifier(3)
        params = {"model": forest.fit(noise((50, 2)), np.arange(50) % 3), "features": ["v", "w"]}
    if name == "tanimoto":
        params = {"queries": tmp_path / "queries.npy"}
        np.save(params["queries"], fingerprints.random_fingerprints(3, 256, seed=1))
    if name in ("tanimoto", "butina"):
        store = fingerprints.write_store(
            tmp_path / "library.zarr", fingerprints.random_fingerprints(100, 256)
        )
    elif name == "sample":
        pytest.importorskip("pyproj")
        store, params = tmp_path / "globe.zarr", {"points": tmp_path / "points.csv"}
        on_globe(noise((18, 36))).to_zarr(store, encoding={"v": {"chunks": (5, 7)}}, consolidated=False)
        params["points"].write_text("lon,lat\n170,80\n-20,5\n3,-60\n171,81\n")
    elif name in NEED_A_TOPOLOGY:
        store, params = molecules.Peptide(waters=0).write(tmp_path / "md.zarr"), {"select": "all"}
    else:
        store = request.getfixturevalue("trajectory" if "molecular" in BUILT_IN[name] else "rasters")
    checks = check_workload(name, store, params, device=device)
    assert len(checks) == (2 + (device == "cuda")) * (1 if name in ("tanimoto", "butina") else 2)


@headrace.over_tiles
def forgets_its_halo(v, xp):
    return xp.roll(v, 1, -1)


@headrace.over_rows
def centres_on_its_batch(v):
    return (v - v.mean()).sum(axis=(1, 2))


@headrace.over_tiles
def spreads_nan_over_its_batch(w):
    return w + 0 * w.sum()


@headrace.over_rows
def writes_to_its_input(w):
    w *= 2
    return w.sum(axis=(1, 2))


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (forgets_its_halo, r"differs; at \[0, 0, 0\]"),
        (centres_on_its_batch(v="w"), "ragged batches on cpu"),
        (spreads_nan_over_its_batch, "with a NaN in the input"),
        (writes_to_its_input, "writes to its input 'w'"),
    ],
)
def test_a_workload_that_breaks_the_contract_is_caught(rasters, workload, message):
    with pytest.raises(ContractError, match=message):
        check_workload(workload, rasters, device="cpu")


@pytest.mark.gpu
def test_a_kernel_that_disagrees_with_the_cpu_is_caught(rasters):
    doubled = headrace.over_tiles(lambda w, xp: w if xp is np else 2 * w)
    with pytest.raises(ContractError, match="on cuda"):
        check_workload(doubled, rasters)


def test_native_contacts_match_scipy_and_keep_the_contract(trajectory, tmp_path, device):
    name, positions = f"{ROOT}/examples/native_contacts.py:Contacts", trajectories.tumbling(11, 40)
    found = headrace.run(name, trajectory, tmp_path / "out", params={"cutoff": 12}, device=device).table()[
        "q"
    ]
    first, second = np.triu_indices(40, 1)
    native = (pdist(positions[0]) < 12) & (second - first >= 4)
    np.testing.assert_allclose(found, [(pdist(frame)[native] < 12).mean() for frame in positions])
    assert len(check_workload(name, trajectory, {"cutoff": 12}, device=device)) >= 4


def test_habitat_matches_numpy_and_keeps_the_contract(tmp_path, device):
    name, dem, ndvi = (
        f"{ROOT}/examples/habitat.py:habitat",
        noise((20, 17)) * 5,
        noise((20, 17), 0.05, seed=1),
    )
    scene(dem=dem, ndvi=ndvi).to_zarr(store := tmp_path / "scene.zarr", consolidated=False)
    found = headrace.run(name, store, tmp_path / "out", device=device).dataset()["suitability"]
    expected = 1 / (1 + np.exp(2 - 5 * ndvi + 3 * np.hypot(*np.gradient(dem, 10))))
    np.testing.assert_allclose(found[1:-1, 1:-1], expected[1:-1, 1:-1], rtol=1e-4)
    assert len(check_workload(name, store, device=device)) >= 4


@pytest.mark.parametrize("example", ["native_contacts.py", "habitat.py"])
def test_a_worked_example_is_under_thirty_lines_of_code(example):
    text = (ROOT / "examples" / example).read_text()
    assert ast.get_docstring(ast.parse(text))
    assert len([line for line in text.splitlines() if line.strip()]) < 30


def test_the_checks_own_settings_give_no_warning(rasters, caplog):
    check_workload("stats", rasters, PARAMS["stats"], device="cpu")
    assert "batch_size" not in caplog.text


def test_defining_a_workload_wakes_no_lazy_module(tmp_path, monkeypatch):
    """CuPy has such modules, and they import SciPy and pytest."""
    asked, lazy = [], types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: asked.append(name) or getattr(types, name)
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    monkeypatch.syspath_prepend(tmp_path)
    text = (
        'import headrace\nclass Scaled(headrace.Workload):\n    factor: int = 2\n    """How many times."""\n'
    )
    (tmp_path / "scaled_workload.py").write_text(text)
    fields = importlib.import_module("scaled_workload").Scaled.model_fields
    assert (fields["factor"].description, asked) == ("How many times.", [])
