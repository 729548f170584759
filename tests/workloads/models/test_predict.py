"""`predict` beside scikit-learn's own methods."""

import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn import cluster, ensemble, linear_model, neighbors, pipeline, preprocessing, svm, tree
from sklearn.model_selection import GridSearchCV

import headrace
from headrace.workloads.models import trees
from headrace.workloads.models.estimators import from_estimator
from headrace.workloads.models.features import Features
from headrace.workloads.models.setup import Setup
from support import fingerprints
from support.nvrtc import compile_cuda
from support.rasters import close, noise, write_raster

NAMES = ["heat", "rain", "slope", "soil", "cover"]
TRAINING = noise((300, 5), dtype="f8") * [1, 100, 0.01, 1, 1e4]
SIGNAL = TRAINING[:, 0] + TRAINING[:, 1] / 100 * TRAINING[:, 3] + noise(300, seed=1)
TARGETS = {
    "two": SIGNAL > 0,
    "three": np.array([7, 3, 20])[np.digitize(SIGNAL, [-1, 1])],
    "many": np.arange(300) % 19,
    "amount": 1000 * np.exp(SIGNAL / 3),
    "amounts": np.stack([SIGNAL, SIGNAL**2, -SIGNAL], axis=1),
}
CASES = [
    (ensemble.RandomForestClassifier(10), "two", "trees"),
    (ensemble.RandomForestClassifier(6, class_weight="balanced", max_leaf_nodes=20), "three", "trees"),
    (ensemble.ExtraTreesClassifier(5, min_samples_leaf=2), "many", "trees"),
    (ensemble.RandomForestRegressor(7), "amount", "trees"),
    (ensemble.ExtraTreesRegressor(4), "amounts", "trees"),
    (tree.DecisionTreeClassifier(min_samples_split=999), "three", "trees"),
    (ensemble.HistGradientBoostingClassifier(max_iter=9), "two", "trees"),
    (ensemble.HistGradientBoostingClassifier(max_iter=5), "three", "trees"),
    (ensemble.HistGradientBoostingRegressor(max_iter=9, loss="poisson"), "amount", "trees"),
    (ensemble.GradientBoostingClassifier(n_estimators=5), "three", "trees"),
    (ensemble.GradientBoostingRegressor(n_estimators=6, loss="huber"), "amount", "trees"),
    (GridSearchCV(tree.DecisionTreeRegressor(), {"max_depth": [2, 3]}, cv=2), "amount", "trees"),
    (linear_model.LinearRegression(), "amounts", "linear"),
    (linear_model.Ridge(fit_intercept=False), "amount", "linear"),
    (linear_model.PoissonRegressor(solver="newton-cholesky"), "amount", "linear"),
    (linear_model.LogisticRegression(solver="liblinear"), "two", "linear"),
    (linear_model.LogisticRegression(solver="newton-cholesky"), "many", "linear"),
    (linear_model.RidgeClassifier(), "three", "linear"),
    (svm.LinearSVC(), "two", "linear"),
    (neighbors.KNeighborsClassifier(), "three", "host"),
    (pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()), "amounts", "host"),
]


def trained(estimator, target, values=TRAINING):
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    return estimator.fit(values, TARGETS[target])


def forest(target="two", named=False):
    values = pd.DataFrame(TRAINING, columns=NAMES) if named else TRAINING
    return trained(ensemble.RandomForestClassifier(5), target, values)


def answer_of(model, values, device, count=None):
    """The model's own answer for (rows, columns), without the engine."""
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    count = count or values.shape[1]
    model = model if device == "cpu" else model.on(headrace.Device("cuda", "cuda:0", xp))
    answer = model.answer(Features(xp.asarray(values), count, xp), model.count_outputs(count))
    return [None if array is None else (array if xp is np else array.get()).T for array in answer]


def require_same(estimator, model, answer, values):
    prediction, probability = answer
    if model.classes is None:
        close(prediction.squeeze(), estimator.predict(values), rtol=1e-9, atol=1e-9)
    else:
        assert model.classes[prediction[:, 0].astype(int)].tolist() == estimator.predict(values).tolist()
    assert (probability is None) == (not hasattr(estimator, "predict_proba"))
    if probability is not None:
        close(probability, estimator.predict_proba(values), rtol=0, atol=1e-7)


@pytest.mark.parametrize(("estimator", "target", "route"), CASES, ids=lambda case: str(case)[:26])
def test_a_model_answers_as_scikit_learn_does_and_with_nan_for_a_missing_feature(
    estimator, target, route, device
):
    model = from_estimator(trained(estimator, target))
    assert model.route == route
    for dtype, order in (("f4", "F"), ("f8", "C")):
        values = np.concatenate([TRAINING[:3], TRAINING, TRAINING * noise((300, 5), seed=2)]).astype(
            dtype, order
        )
        values[[0, 1, 2], [0, 2, 4]] = np.nan, np.inf, -np.inf
        answer = answer_of(model, values, device)
        assert all(np.isnan(array[:3]).all() for array in answer if array is not None)
        whole = values[3:].astype("f8" if route == "linear" else dtype)
        require_same(estimator, model, [a if a is None else a[3:] for a in answer], whole)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", [ensemble.ExtraTreesRegressor, ensemble.HistGradientBoostingRegressor])
def test_values_at_and_beside_each_threshold_take_scikit_learns_branch(kind, dtype, device):
    estimator = trained(
        kind(**{"max_iter" if "Hist" in kind.__name__ else "n_estimators": 3}), "amount", TRAINING[:, :1]
    )
    if hasattr(estimator, "estimators_"):
        thresholds = np.concatenate([each.tree_.threshold for each in estimator.estimators_])
    else:
        thresholds = np.concatenate([each.nodes["num_threshold"] for (each,) in estimator._predictors])
    at = thresholds.astype(dtype)
    values = np.concatenate([at, np.nextafter(at, np.inf), np.nextafter(at, -np.inf)])[:, None]
    (prediction, _) = answer_of(from_estimator(estimator), values, device)
    assert prediction[:, 0].tolist() == estimator.predict(values).tolist()


@pytest.mark.parametrize(
    "kind",
    [tree.DecisionTreeClassifier, ensemble.GradientBoostingClassifier, linear_model.LogisticRegression],
)
def test_a_tie_goes_to_scikit_learns_class(kind, device):
    values = np.zeros((4, 1))
    estimator = kind().fit(values, [0, 1, 0, 1])
    model = from_estimator(estimator)
    require_same(estimator, model, answer_of(model, values, device), values)


@pytest.mark.parametrize("bits", [167, 2048, 16384])
@pytest.mark.parametrize(
    "estimator",
    [ensemble.RandomForestClassifier(5), linear_model.LogisticRegression(), neighbors.KNeighborsRegressor()],
)
def test_packed_fingerprints_answer_as_their_bits_do(estimator, bits, device):
    packed = fingerprints.random_fingerprints(300, bits, 0.1)[: 300 if bits < 9999 else 40]
    values = np.unpackbits(packed, axis=1, count=bits, bitorder="little").astype("f8")
    model = from_estimator(estimator.fit(values[::2], np.arange(len(values) // 2) % 3))
    require_same(estimator, model, answer_of(model, packed, device, bits), values)


def test_a_tree_too_large_for_narrow_nodes_gets_wide_ones(device):
    values = noise((300, 1 << 14))
    estimator = trained(tree.ExtraTreeRegressor(max_features=3), "amount", values)
    nodes = estimator.tree_
    form = nodes.children_left < 0, nodes.children_left, nodes.children_right, nodes.feature, nodes.threshold
    flat = trees.flatten([trees.Tree(*form, nodes.value[:, 0])], [0.0], 1 << 31, compares_float32=True)
    assert flat.narrow is None
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    scores = flat.on(xp).scores(Features(xp.asarray(values), 1 << 14, xp))
    assert scores[0].tolist() == estimator.predict(values).tolist()


@pytest.mark.parametrize(
    "macros",
    [{"WIDE": 1, "VALUE": "double", "OUTPUTS": 16}, {"PACKED": 1, "VALUE": "unsigned char", "STAGED": 0}],
)
def test_the_tree_kernels_variants_keep_their_nodes_in_registers(macros):
    assert " 0 bytes spill stores" in compile_cuda(trees.CUDA, extra=["--ptxas-options=-v"], **macros)


@pytest.fixture(scope="module")
def layers():
    values = TRAINING[: 12 * 20].T.reshape(5, 12, 20).astype("f4")
    values[1, 2, 3] = np.nan
    grid = {"y": 50.0 - np.arange(12), "x": np.arange(20.0)}
    return xr.DataArray(values, {"band": NAMES, **grid}, name="stack")


def expected_maps(estimator, layers):
    """(classes, ...) and (...), from layers whose first dimension holds the features."""
    rows = layers.values.reshape(len(layers), -1).T
    is_whole = np.isfinite(rows).all(axis=1)
    rows = pd.DataFrame(rows, columns=getattr(estimator, "feature_names_in_", None))
    probability = np.where(is_whole, estimator.predict_proba(rows).T, np.nan)
    return probability.reshape(-1, *layers.shape[1:])


def stored(data, path, chunk=7):
    data.chunk(dict.fromkeys(data.dims, chunk)).to_zarr(path, consolidated=False)
    return path


LAYOUTS = {
    "variables in another order": lambda layers: layers.to_dataset("band")[NAMES[::-1]],
    "bands in another order": lambda layers: layers.isel(band=[4, 2, 0, 1, 3]),
    "bands last": lambda layers: layers.transpose("y", "x", "band"),
    "bands between": lambda layers: layers.rename(band="b").transpose("y", "b", "x"),
    "one layer turned": lambda layers: layers.to_dataset("band").assign(soil=layers[3].T.drop_vars("band")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_map_follows_the_models_own_feature_names(layout, layers, tmp_path, device):
    estimator = forest("three", named=True)
    joblib.dump(estimator, tmp_path / "forest.joblib")
    store, params = (
        stored(LAYOUTS[layout](layers), tmp_path / "in.zarr"),
        {"model": str(tmp_path / "forest.joblib")},
    )
    maps = headrace.run(
        "predict", store, tmp_path / "out", params=params, device=device, batch_size=1
    ).dataset()
    probability = expected_maps(estimator, layers)
    close(maps["probability"], probability)
    close(
        maps["prediction"],
        np.where(np.isnan(probability[0]), np.nan, estimator.classes_[probability.argmax(0)]),
    )
    assert (maps["class"].values.tolist(), maps["y"].values.tolist()) == (
        [3, 7, 20],
        layers["y"].values.tolist(),
    )
    assert headrace.verify(tmp_path / "out").ok


def test_a_layer_without_dates_serves_every_date_and_text_classes_are_numbered(layers, tmp_path, device):
    estimator = ensemble.ExtraTreesClassifier(3).fit(TRAINING, np.where(TARGETS["two"], "open woods", "bog"))
    dataset = layers.to_dataset("band")
    dataset["rain"] = xr.concat([dataset["rain"], 2 * dataset["rain"]], "year")
    params = {"model": estimator, "features": ",".join(NAMES)}
    maps = headrace.run("predict", dataset, tmp_path, params=params, device=device).dataset()
    close(
        maps["probability"], expected_maps(estimator, dataset.to_dataarray().transpose(..., "year", "y", "x"))
    )
    assert maps["class"].values.tolist() == ["bog", "open woods"]
    assert maps["prediction"].attrs["flag_meanings"] == "bog open_woods"


def test_a_screen_gives_a_table_with_the_compounds_ids(tmp_path, device):
    packed, ids = fingerprints.random_fingerprints(300, 256), [f"NSC{n}" for n in range(300)]
    bits = np.unpackbits(packed, axis=1, bitorder="little")
    estimator = trained(ensemble.RandomForestClassifier(5), "two", bits)
    store = fingerprints.write_store(tmp_path / "in.zarr", packed, ids, chunk_rows=64)
    params = {"model": estimator}
    table = headrace.run(
        "predict", store, tmp_path / "out", params=params, device=device, part_size="1B"
    ).table()
    assert table["id"].to_pylist() == ids
    assert table["prediction"].to_pylist() == estimator.predict(bits).tolist()
    close(table["probability"].to_pylist(), estimator.predict_proba(bits))
    assert headrace.verify(
        tmp_path / "out", workload=headrace.job.make_job("predict", store, tmp_path, params).workloads
    ).ok


def test_columns_and_a_matrix_give_tables_with_every_output(tmp_path, device):
    estimator = trained(linear_model.LinearRegression(), "amounts")
    columns = xr.Dataset({name: ("site", values) for name, values in zip(NAMES, TRAINING.T, strict=True)})
    for name, data, features in (("columns", columns, NAMES), ("matrix", xr.DataArray(TRAINING), None)):
        params = {"model": estimator, "features": features}
        table = headrace.run("predict", data, tmp_path / name, params=params, device=device).table()
        close(table["prediction"].to_pylist(), estimator.predict(TRAINING), rtol=1e-9)


def test_a_map_that_is_empty_because_a_layer_is_says_so(layers, tmp_path):
    dataset = layers.to_dataset("band").assign(soil=lambda each: each["soil"] * np.nan)
    result = headrace.run("predict", dataset, tmp_path, params={"model": forest(named=True)}, device="cpu")
    assert result.dataset()["prediction"].isnull().all()
    assert "'soil' has no valid value" in result.card["warnings"][0]


def test_numbered_geotiffs_serve_for_numbered_features(layers, tmp_path):
    pytest.importorskip("rioxarray")
    numbers = [1, 10, 11, 2, 3]
    for number, layer in zip(numbers, layers.fillna(-9999).values, strict=True):
        write_raster(tmp_path / "climate" / f"wc2.1_10m_bio_{number}.tif", layer, nodata=-9999)
    estimator = trained(
        tree.DecisionTreeClassifier(), "two", pd.DataFrame(TRAINING, columns=[f"bio{n}" for n in numbers])
    )
    result = headrace.run("predict", tmp_path / "climate", tmp_path / "out", params={"model": estimator})
    close(result.dataset()["probability"], expected_maps(estimator, layers))
    assert result.dataset().rio.crs == "EPSG:32633"
    assert "'bio1' is '1'" in result.card["warnings"][0]


def test_unnamed_bands_are_taken_by_position_with_a_warning(layers, tmp_path):
    estimator = forest(named=True)
    result = headrace.run(
        "predict", layers.drop_vars("band"), tmp_path, params={"model": estimator}, device="cpu"
    )
    close(result.dataset()["probability"], expected_maps(estimator, layers))
    assert "by their position" in result.card["warnings"][0]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"model": "absent.joblib"}, "no model file"),
        ({"model": __file__}, "cannot be loaded as a model"),
        ({"model": ensemble.RandomForestClassifier()}, "has not been trained"),
        ({"model": {"weights": 1}}, "is a dict, which cannot predict"),
        ({"model": forest()}, "several variables. Name the RandomForestClassifier's features"),
        ({"model": forest(), "features": NAMES[:4]}, "takes 5 features, but 4 were named"),
        ({"model": forest(), "features": [*NAMES[:4], "cower"]}, "Did you mean 'cover'"),
        ({"model": forest(named=True), "features": NAMES[::-1]}, "in another order"),
        ({"model": forest(named=True), "features": [name.upper() for name in NAMES[::-1]]}, "another order"),
        ({"model": forest(), "variable": "heat"}, "takes 5 features, but 'heat' has"),
        ({"model": tree.DecisionTreeClassifier().fit(TRAINING, TARGETS["amounts"] > 0)}, "3 targets at once"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_model_that_cannot_work_is_refused_before_anything_is_written(params, message, layers, tmp_path):
    with pytest.raises(headrace.InputError, match=message):
        headrace.run("predict", layers.to_dataset("band"), tmp_path / "out", params=params, device="cpu")
    assert not (tmp_path / "out").exists()


def test_fingerprints_of_another_length_are_refused(tmp_path):
    store = fingerprints.write_store(tmp_path / "in.zarr", fingerprints.random_fingerprints(9, 1024))
    with pytest.raises(headrace.InputError, match="takes 5 features, but 'fingerprints' has 1024 bits"):
        headrace.run("predict", store, tmp_path / "out", params={"model": forest()})


def test_packed_bytes_are_not_taken_for_the_features_of_a_shorter_fingerprint(tmp_path):
    packed = fingerprints.random_fingerprints(300, 2048)
    params = {"model": trained(linear_model.Ridge(), "amount", noise((300, 256)))}
    store = fingerprints.write_store(tmp_path / "known.zarr", packed, kind={"name": "morgan", "bits": 2048})
    with pytest.raises(headrace.InputError, match="takes 256 features, but 'fingerprints' has 2048 bits"):
        headrace.run("predict", store, tmp_path / "out", params=params)
    store = fingerprints.write_store(tmp_path / "unknown.zarr", packed)
    result = headrace.run("predict", store, tmp_path / "out", params=params, device="cpu")
    assert "If they hold 2048 packed bits" in result.card["warnings"][0]


def test_a_model_whose_bits_were_sorted_as_text_is_refused(tmp_path):
    store = fingerprints.write_store(tmp_path / "in.zarr", fingerprints.random_fingerprints(9, 64))
    table = pd.DataFrame(noise((300, 64)), columns=sorted(f"bit{n}" for n in range(64)))
    params = {"model": trained(linear_model.Ridge(), "amount", table)}
    with pytest.raises(headrace.InputError, match="in the order bit0, bit1, bit10"):
        headrace.run("predict", store, tmp_path / "out", params=params)


def predicted(estimator, data, out, **params):
    return headrace.run("predict", data, out, params={"model": estimator, **params}, device="cpu")


@pytest.mark.parametrize("as_variables", [False, True])
def test_a_pipeline_gets_whole_numbers_as_scikit_learn_would(as_variables, tmp_path):
    values = np.random.default_rng(0).integers(0, 10_000, (300, 5), dtype="u2")
    steps = preprocessing.StandardScaler(), preprocessing.PolynomialFeatures(), linear_model.Ridge()
    estimator = trained(pipeline.make_pipeline(*steps), "amount", values)
    data = xr.DataArray(values, {"band": NAMES}, ("site", "band"))
    result = predicted(estimator, data.to_dataset("band") if as_variables else data, tmp_path, features=NAMES)
    close(result.table()["prediction"], estimator.predict(values), rtol=1e-12, atol=0)


@pytest.mark.parametrize(("trained_on", "given"), [("f4", "f8"), ("f8", "f4")])
def test_an_estimator_that_takes_one_type_of_float_gets_that(trained_on, given):
    estimator = cluster.KMeans(3, n_init=1, random_state=0).fit(TRAINING.astype(trained_on))
    prediction, _ = answer_of(from_estimator(estimator), TRAINING.astype(given), "cpu")
    assert prediction[:, 0].tolist() == estimator.labels_.tolist()


def test_a_model_with_the_same_arrays_and_other_settings_is_another_job(layers, tmp_path):
    estimator = trained(neighbors.KNeighborsRegressor(1), "amount")
    predicted(estimator, layers, tmp_path)
    assert predicted(estimator.set_params(n_jobs=1), layers, tmp_path).card["parts_resumed"]
    with pytest.raises(headrace.InputError, match="the model of predict changed"):
        predicted(estimator.set_params(n_neighbors=9), layers, tmp_path)


def test_a_run_that_recorded_no_settings_of_its_model_resumes(layers, tmp_path, monkeypatch):
    estimator = trained(neighbors.KNeighborsRegressor(1), "amount")
    with monkeypatch.context() as patch:
        patch.setattr(Setup, "settings", lambda self: [])
        predicted(estimator, layers, tmp_path)
    assert predicted(estimator, layers, tmp_path).card["parts_resumed"]


def test_bands_are_found_whatever_their_capitals(layers, tmp_path):
    estimator = forest(named=True)
    shouting = layers.assign_coords(band=[name.upper() for name in NAMES]).isel(band=[4, 2, 0, 1, 3])
    close(predicted(estimator, shouting, tmp_path).dataset()["probability"], expected_maps(estimator, layers))


def test_a_known_feature_in_anothers_place_gives_a_warning(layers, tmp_path):
    dataset = layers.to_dataset("band").rename(cover="trees")
    features = ["rain", "heat", "slope", "soil", "trees"]
    result = predicted(forest(named=True), dataset, tmp_path, features=features)
    assert "'rain' is given in the place of 'heat'" in result.card["warnings"][0]


def test_a_single_layer_serves_a_model_of_one_feature(layers, tmp_path):
    estimator = linear_model.LinearRegression().fit([[0], [1]], [1, 3])
    layer = layers[1].drop_vars("band")
    close(predicted(estimator, layer, tmp_path).dataset()["prediction"], 1 + 2 * layer)


def test_a_table_says_which_number_each_text_class_has(tmp_path):
    estimator = tree.DecisionTreeClassifier().fit(TRAINING, np.where(TARGETS["two"], "active", "inactive"))
    result = predicted(estimator, xr.DataArray(TRAINING), tmp_path)
    assert "holds 0 for 'active', 1 for 'inactive'" in result.card["warnings"][0]
    assert result.table()["prediction"].to_pylist() == (~TARGETS["two"]).tolist()


def test_without_the_extra_the_error_has_the_command_that_installs_it(layers, tmp_path, monkeypatch):
    joblib.dump(forest(), tmp_path / "forest.joblib")
    for name in [name for name in sys.modules if name.startswith("sklearn")]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(headrace.InputError, match=r"pip install .*\[models\]"):
        headrace.run("predict", layers, tmp_path / "out", params={"model": tmp_path / "forest.joblib"})
