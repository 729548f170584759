"""Estimators with scikit-learn's interface: those that the kernels compute, and any other through its own methods."""

import copy
import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, require
from headrace.units import MiB
from headrace.workload import Array, Device
from headrace.workloads.models.features import Features, blocks
from headrace.workloads.models.linear import Linear
from headrace.workloads.models.model import Answer, Model
from headrace.workloads.models.trees import Tree, Trees, flatten

Link = Literal["identity", "exp", "softmax", "logistic"]

_FORESTS = {
    f"{kind}{task}"
    for kind in ("RandomForest", "ExtraTrees", "DecisionTree", "ExtraTree")
    for task in ("Classifier", "Regressor")
}
_BOOSTING = {"GradientBoostingClassifier", "GradientBoostingRegressor"}
_HISTOGRAM_BOOSTING = {"HistGradientBoostingClassifier", "HistGradientBoostingRegressor"}
_LINEAR: dict[str, Link] = {
    **dict.fromkeys(("LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV", "LassoLars"), "identity"),
    **dict.fromkeys(
        ("ElasticNet", "ElasticNetCV", "BayesianRidge", "ARDRegression", "LinearSVR"), "identity"
    ),
    **dict.fromkeys(("HuberRegressor", "QuantileRegressor", "SGDRegressor"), "identity"),
    **dict.fromkeys(("RidgeClassifier", "RidgeClassifierCV", "LinearSVC", "Perceptron"), "identity"),
    **dict.fromkeys(("PoissonRegressor", "GammaRegressor"), "exp"),
    **dict.fromkeys(("LogisticRegression", "LogisticRegressionCV"), "softmax"),
}
_LINKS: dict[str, Link] = {
    "IdentityLink": "identity",
    "LogLink": "exp",
    "LogitLink": "softmax",
    "MultinomialLogit": "softmax",
}
_HOST_BLOCK_BYTES = 4 * MiB


def from_estimator(estimator: Any) -> Model:
    """A kernel's model where there is one for exactly this class, since a subclass may predict otherwise."""
    _check_trained(estimator)
    inner = estimator.best_estimator_ if _kind(estimator).endswith("SearchCV") else estimator
    sums = _as_sums(inner)
    return KernelModel(inner, sums) if sums else HostModel(estimator)


def _kind(estimator: Any) -> str:
    """The name of one of scikit-learn's own classes; else nothing."""
    return type(estimator).__name__ if type(estimator).__module__.startswith("sklearn.") else ""


def _check_trained(estimator: Any) -> None:
    title = type(estimator).__name__
    if _kind(estimator) and hasattr(estimator, "fit"):
        try:
            require("sklearn.utils.validation", "models").check_is_fitted(estimator)
        except ValueError:
            raise InputError(f"The {title} has not been trained. Call its fit method first.") from None
    if isinstance(estimator, type) or not hasattr(estimator, "predict"):
        raise InputError(
            f"The model is a {title}, which cannot predict. Give a trained estimator or a PyTorch model."
        )
    classes = getattr(estimator, "classes_", None)
    if isinstance(classes, list) and np.ndim(classes[0]):
        raise InputError(
            f"The {title} classifies {len(classes)} targets at once. Give a model for each target."
        )


@dataclass(frozen=True)
class _Sums:
    terms: Trees | Linear
    link: Link = "identity"
    averaged: int = 0
    """For a forest: the number of trees, whose mean is the value or the probability."""
    tie: float = 0.0
    """Of two classes, the second wins where its score is greater than this."""


def _as_sums(estimator: Any) -> _Sums | None:
    kind = _kind(estimator)
    if kind in _FORESTS:
        return _forest(estimator)
    if kind in _BOOSTING and estimator.init in (None, "zero") and estimator.loss != "exponential":
        return _boosting(estimator)
    if kind in _HISTOGRAM_BOOSTING and estimator.is_categorical_ is None:
        return _histogram_boosting(estimator)
    if kind in _LINEAR and np.ndim(estimator.coef_) > 0 and isinstance(estimator.coef_, np.ndarray):
        return _linear(estimator)
    return None


def _tree(estimator: Any, scale: float = 1.0) -> Tree:
    tree = estimator.tree_
    value = tree.value[:, 0, :] if hasattr(estimator, "classes_") else scale * tree.value[:, :, 0]
    left = tree.children_left
    return Tree(left < 0, left, tree.children_right, tree.feature, tree.threshold, value)


def _forest(forest: Any) -> _Sums:
    members = getattr(forest, "estimators_", [forest])
    start = [0.0] * (len(forest.classes_) if hasattr(forest, "classes_") else forest.n_outputs_)
    trees = flatten(map(_tree, members), start, forest.n_features_in_, compares_float32=True)
    return _Sums(trees, averaged=len(members))


def _boosting(model: Any) -> _Sums | None:
    if not hasattr(model, "_raw_predict_init"):
        return None
    start = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    trees = (_tree(member, model.learning_rate) for member in model.estimators_.flat)
    link: Link = "softmax" if hasattr(model, "classes_") else "identity"
    return _Sums(flatten(trees, start, model.n_features_in_, compares_float32=True), link, tie=-math.ulp(0))


def _histogram_boosting(model: Any) -> _Sums | None:
    """scikit-learn has no public way to these trees. Where a version keeps them elsewhere, the host predicts."""
    try:
        link, start = _LINKS[type(model._loss.link).__name__], model._baseline_prediction.reshape(-1)
        fields = "left", "right", "feature_idx", "num_threshold"
        trees = [
            Tree(nodes["is_leaf"] != 0, *(nodes[name] for name in fields), nodes["value"][:, None])  # type: ignore[call-arg]
            for nodes in (tree.nodes for iteration in model._predictors for tree in iteration)
        ]
    except (AttributeError, KeyError, ValueError):
        return None
    return _Sums(flatten(trees, start, model.n_features_in_, compares_float32=False), link)


def _linear(model: Any) -> _Sums | None:
    weights, link = np.atleast_2d(model.coef_).astype(np.float64), _LINEAR[_kind(model)]
    start = np.zeros(len(weights)) + np.ravel(model.intercept_)
    if getattr(getattr(model, "_label_binarizer", None), "y_type_", "").startswith("multilabel"):
        return None
    # Before version 1.8, a logistic regression could also be one of each class against the rest.
    scheme = getattr(model, "multi_class", None)
    if link == "softmax" and scheme == "multinomial" and len(weights) == 1:
        return None
    if link == "softmax" and (scheme == "ovr" or model.solver == "liblinear"):
        link = "logistic"
    return _Sums(Linear(weights, start), link)


class _Estimator(Model):
    def __init__(self, estimator: Any) -> None:
        self.title = type(estimator).__name__
        self.feature_count = getattr(estimator, "n_features_in_", None)
        names, classes = getattr(estimator, "feature_names_in_", None), getattr(estimator, "classes_", None)
        self.feature_names = None if names is None else tuple(map(str, names))
        self.classes = None if classes is None else np.asarray(classes)
        self.gives_probability = classes is not None and hasattr(estimator, "predict_proba")


class KernelModel(_Estimator):
    """Sums over trees or weights, and then what scikit-learn makes of them."""

    def __init__(self, estimator: Any, sums: _Sums) -> None:
        super().__init__(estimator)
        self.terms, self._link, self._averaged = sums.terms, sums.link, sums.averaged
        self._tie = sums.tie
        self.route = "trees" if isinstance(sums.terms, Trees) else "linear"
        self.row_seconds, self.scratch_bytes = sums.terms.row_seconds, 2 * MiB

    def count_outputs(self, feature_count: int) -> int:
        return len(self.terms.start) if self.classes is None else 1

    def on(self, device: Device) -> Model:
        moved = copy.copy(self)
        moved.terms = self.terms.on(device.xp)
        return moved

    def answer(self, features: Features, outputs: int) -> Answer:
        xp, scores = features.xp, self.terms.scores(features)
        if self._averaged:
            scores /= self._averaged
        with np.errstate(over="ignore", invalid="ignore"):
            if self.classes is None:
                return Answer(xp.exp(scores) if self._link == "exp" else scores)
            if len(scores) == 1 and not self._averaged:  # The score of the second class against the first.
                winner = (scores[0] > self._tie).astype(np.float32)
                scores = xp.concatenate([xp.zeros_like(scores), scores])
            else:
                winner = _first_largest(scores, xp)
            winner = xp.where(xp.isnan(scores[-1]), np.nan, winner)
            return Answer(winner[None], self._probability(scores, xp) if self.gives_probability else None)

    def _probability(self, scores: Array, xp: Any) -> Array:
        if self._averaged:
            return scores
        if self._link == "logistic" and len(scores) > 2:
            shares = 1 / (1 + xp.exp(-scores))
        else:
            shares = xp.exp(scores - functools.reduce(xp.maximum, scores))
        shares /= functools.reduce(xp.add, shares)
        return shares


def _first_largest(scores: Array, xp: Any) -> Array:
    """`argmax` along axis 0, which both libraries are slow at where that axis is short."""
    best, place = scores[0], xp.zeros(scores.shape[1], np.float32)
    for number in range(1, len(scores)):
        place = xp.where(scores[number] > best, np.float32(number), place)
        best = xp.maximum(best, scores[number])
    return place


class HostModel(_Estimator):
    """Any object with a `predict` method. A batch on a GPU comes back to the host for it."""

    route = "host"
    scratch_bytes = 8 * _HOST_BLOCK_BYTES

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self._estimator = estimator
        working = [dtype for dtype in (np.float32, np.float64) if self._takes(dtype)]
        self._only_type = working[0] if len(working) == 1 else None

    def _takes(self, dtype: type) -> bool:
        """Some estimators, such as KMeans, take only the type of float that they were trained on."""
        try:
            self._estimator.predict(self._named(np.ones((2, self.feature_count or 1), dtype)))
        except Exception:
            return False
        return True

    def count_outputs(self, feature_count: int) -> int:
        try:
            return self._predicted(self._named(np.ones((2, feature_count), self._only_type))).size // 2
        except Exception:  # It may work on real values. If not, the run shows the error with its batch.
            return 1

    def answer(self, features: Features, outputs: int) -> Answer:
        xp = features.xp
        features = replace(features, values=features.values if xp is np else features.values.get(), xp=np)
        # scikit-learn computes on whole numbers in float64, and on floats in their own type.
        dtype = self._only_type or (np.float64 if features.is_packed or features.were_integers else None)
        prediction = np.full((outputs, len(features)), np.nan)
        class_count = len(self.classes) if self.classes is not None and self.gives_probability else 0
        probability = np.full((class_count, len(features)), np.nan, np.float32)
        for block in blocks(len(features), max(_HOST_BLOCK_BYTES // (8 * features.count), 1)):
            rows = np.flatnonzero(features[block].whole_rows())
            if not len(rows):
                continue
            values = self._named(features[block].unpacked(dtype)[rows])
            prediction[:, block.start + rows] = self._predicted(values).reshape(len(rows), -1).T
            if class_count:
                probability[:, block.start + rows] = np.asarray(self._estimator.predict_proba(values)).T
        return Answer(xp.asarray(prediction), xp.asarray(probability) if class_count else None)

    def _predicted(self, values: Any) -> NDArray[Any]:
        predicted = np.asarray(self._estimator.predict(values))
        if self.classes is None:
            return predicted
        order = np.argsort(self.classes)
        return order[np.searchsorted(self.classes, predicted, sorter=order)]

    def _named(self, values: NDArray[Any]) -> Any:
        """An estimator that was trained on a table may pick its columns by name."""
        if self.feature_names is None:
            return values
        import pandas

        return pandas.DataFrame(values, columns=list(self.feature_names), copy=False)
