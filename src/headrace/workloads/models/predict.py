"""A trained model's predictions for every pixel or row."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import field_serializer, field_validator

from headrace.errors import HeadraceError, InputError, require
from headrace.formats.compounds.library import IDS
from headrace.outputs import Partial, Rows, Tiles
from headrace.source import Coordinate, Source
from headrace.workload import MODEL_TOLERANCE, Batch, Chart, Device, Finished, Plan, Tolerance, Workload
from headrace.workloads.ecology.emptiness import empty_inputs
from headrace.workloads.ecology.rasters import as_list
from headrace.workloads.models.estimators import from_estimator
from headrace.workloads.models.layouts import Assembly, Layout, find_layout
from headrace.workloads.models.model import Model
from headrace.workloads.models.networks import is_network, load_network
from headrace.workloads.models.setup import state_of

_SCORE_COPIES = 5
"""How many arrays of float64 scores are alive at once while they become probabilities."""
_CLASSES_SHOWN = 10


@dataclass(frozen=True)
class _Context:
    assembly: Assembly
    outputs: int
    is_table: bool


class Predict(Workload):
    """A trained model's prediction for each pixel or row, such as a species' range or a compound's activity.

    Result:
        `prediction`, and for a classifier also `probability`, along a dimension `class`: maps for rasters, and a
        table for rows such as fingerprints. Both are NaN where a feature is missing.

    Raises:
        InputError: The model cannot be loaded or has not been trained, or the input lacks its features.

    Example:
        >>> from sklearn.ensemble import RandomForestClassifier
        >>> forest = RandomForestClassifier(10).fit([[4, 9], [6, 11]], [0, 1])
        >>> result = headrace.run(Predict(model=forest, features=["red", "nir"]), "scenes.zarr", "out")
        >>> result.dataset()["probability"].dims
        ('class', 'time', 'y', 'x')
    """

    model: Any
    """A file from joblib, pickle or PyTorch; from Python also the model itself. Loading a file can run code."""
    features: list[str] | None = None
    """Variables or band labels, in the order of the model's training. By default the names that it recorded."""
    variable: str | None = None
    """The array that holds every feature, where they are not variables of their own."""
    dim: str | int | None = None
    """Its dimension of features, where neither its name nor its length shows which that is."""

    @field_validator("model")
    @classmethod
    def _text_is_a_path(cls, model: Any) -> Any:
        return Path(model).expanduser() if isinstance(model, str | os.PathLike) else model

    @field_validator("features", mode="before")
    @classmethod
    def _numbers_are_labels(cls, features: Any) -> Any:
        return None if features is None else [str(name) for name in as_list(features)]

    @field_serializer("model")
    def _shown(self, model: Any) -> Any:
        return model if isinstance(model, Path) else f"<{type(model).__name__}>"

    @property
    def tolerance(self) -> Tolerance:  # type: ignore[override]
        return MODEL_TOLERANCE if is_network(self.model) else Tolerance(absolute=1e-6, relative=1e-6)

    def setup(self, device: Device) -> Model:
        if device.kind == "cuda":
            on_host: Model = state_of(self)
            return on_host.on(device)
        if not isinstance(self.model, Path):
            return load_network(self.model) if is_network(self.model) else from_estimator(self.model)
        return _read(self.model)

    def plan(self, source: Source) -> Plan:
        model: Model = state_of(self)
        layout = find_layout(source, model, self.features, self.variable, self.dim)
        outputs = model.count_outputs(layout.assembly.count)
        for warning in model.warnings:
            source.warn(warning)
        is_table, classes = len(layout.dims) == 1, model.classes
        if is_table and classes is not None and classes.dtype.kind not in "biuf":
            source.warn(_class_key(classes))
        numbers = _class_numbers(classes)
        dtype = model.dtype if numbers is None else numbers.dtype
        results = {"prediction": _output(layout, "output", outputs, dtype, _prediction_attrs(classes))}
        if classes is not None and model.gives_probability:
            attrs = {"long_name": "probability", "units": "1"}
            results["probability"] = _output(layout, "class", len(classes), np.float32, attrs)
        scores = max(outputs, 0 if classes is None else len(classes))
        scratch = 1.5 + 8 * _SCORE_COPIES * scores / layout.row_bytes
        return Plan(
            layout.inputs,
            layout.dims,
            results,
            constants={} if numbers is None else {"classes": np.append(numbers, numbers.dtype.type(np.nan))},
            context=_Context(layout.assembly, outputs, is_table),
            labels=_labels(source, layout) if is_table else {},
            coordinates={} if is_table else {**layout.coordinates, **_class_coordinate(classes)},
            attrs={"model": model.title, "route": model.route, "features": layout.description}
            | ({} if classes is None else {"classes": classes.tolist()}),
            chart=Chart("row", "prediction", "Row", "Prediction") if is_table and outputs == 1 else None,
            compute_scratch=scratch,
            kernel_scratch=scratch + model.gpu_row_bytes(layout.assembly.count) / layout.row_bytes,
            fixed_scratch_bytes=model.scratch_bytes,
            core_bytes_per_second=layout.row_bytes / model.row_seconds,
        )

    def compute(self, batch: Batch) -> Mapping[str, Any]:
        context, xp = batch.context, batch.xp
        prediction, probability = batch.state.answer(context.assembly.features(batch), context.outputs)
        if "classes" in batch.constants:  # NaN picks the last, which is NaN.
            prediction = batch.constants["classes"][
                xp.where(xp.isnan(prediction), -1, prediction).astype(np.int32)
            ]
        shape = [side.stop - side.start for side in batch.region.values()]

        def shaped(values: Any) -> Any:
            return values.T if context.is_table else values.reshape(-1, *shape)

        answer = {"prediction": prediction.reshape(shape) if context.outputs == 1 else shaped(prediction)}
        return answer if probability is None else answer | {"probability": shaped(probability)}

    def kernel(self, batch: Batch) -> Mapping[str, Any]:
        """The same steps. The state of a GPU launches the kernels."""
        return self.compute(batch)

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        return Finished(warnings=empty_inputs(source, *plan.inputs.values()))


def _read(path: Path) -> Model:
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Save the model with joblib.dump(model, path).")
    try:
        if is_network(path):
            return load_network(path)
        with warnings.catch_warnings(record=True, action="always") as caught:
            loaded = require("joblib", "models").load(path)
    except HeadraceError:
        raise
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] == "sklearn":
            require("sklearn", "models")
        raise InputError(f"The model in {path} needs the module {error.name!r}. Install it.") from error
    except Exception as error:
        raise InputError(
            f"{path} cannot be loaded as a model: {type(error).__name__}: {error!s:.300}. Save it with "
            "joblib.dump or torch.export.save, under the versions that are installed here."
        ) from error
    model = load_network(loaded) if is_network(loaded) else from_estimator(loaded)
    saved_by = {getattr(each.message, "original_sklearn_version", None) for each in caught or ()} - {None}
    model.warnings += tuple(
        f"{path.name} was saved by scikit-learn {version}, and another version may read it wrongly. "
        "Install that version, or train the model again."
        for version in saved_by
    )
    return model


def _class_numbers(classes: NDArray[Any] | None) -> NDArray[Any] | None:
    """What `prediction` holds for each class: the class itself where it is a number, and else its place."""
    if classes is None:
        return None
    numbers = classes if classes.dtype.kind in "biuf" else np.arange(len(classes))
    narrow = numbers.astype(np.float32)
    return narrow if (narrow == numbers.astype(np.float64)).all() else numbers.astype(np.float64)


def _class_key(classes: NDArray[Any]) -> str:
    """Few readers of a table see its attributes, and 0 is as likely to be "active" as "inactive"."""
    shown = [f"{place} for {str(label)!r}" for place, label in enumerate(classes[:_CLASSES_SHOWN])]
    more = ", and so on as in the attribute `classes`" * (len(classes) > _CLASSES_SHOWN)
    return f"The column `prediction` holds {', '.join(shown)}{more}."


def _class_coordinate(classes: NDArray[Any] | None) -> dict[str, Coordinate]:
    if classes is None:
        return {}
    return {"class": Coordinate(("class",), classes if classes.dtype.kind in "biuf" else classes.astype(str))}


def _prediction_attrs(classes: NDArray[Any] | None) -> dict[str, Any]:
    """CF's flags name the classes that are text."""
    if classes is None or classes.dtype.kind in "biuf":
        return {"long_name": "prediction"}
    meanings = " ".join("_".join(str(label).split()) for label in classes)
    return {"long_name": "prediction", "flag_values": list(range(len(classes))), "flag_meanings": meanings}


def _output(layout: Layout, dim: str, size: int, dtype: Any, attrs: Mapping[str, Any]) -> Rows | Tiles:
    """An output with `size` values for each row, along `dim`. A lone predicted value needs no dimension."""
    sizes = {} if (dim, size) == ("output", 1) else {dim: size}
    if len(layout.dims) == 1:
        return Rows(dtype, tuple(sizes.values()))
    if sizes and dim in layout.dims:
        raise InputError(
            f"The result needs a dimension {dim!r}, which the input has already. Rename that one."
        )
    return Tiles((*sizes, *layout.dims), dtype, sizes, attrs, chunks=dict.fromkeys(sizes, 1))


def _labels(source: Source, layout: Layout) -> dict[str, Any]:
    """The row's number, and its id where the store has ids beside the features."""
    rows = layout.main.sizes[layout.dims[0]]
    labels: dict[str, Any] = {"row": range(rows)}
    name = "".join(layout.main.name.rpartition("/")[:2]) + IDS
    if name in source and source.variable(name).shape == (rows,):
        labels["id"] = _StoredIds(source, source.variable(name))
    return labels


@dataclass(frozen=True)
class _StoredIds:
    """A column of labels that is read a part at a time, since a library's ids may not fit in memory."""

    source: Source
    ids: Any

    def __len__(self) -> int:
        return int(self.ids.shape[0])

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        ids = self.source.read(self.ids, (rows,))
        return np.char.decode(ids, "utf-8", "replace") if ids.dtype.kind == "S" else ids
