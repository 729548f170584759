"""What `predict` asks of a trained model, whichever library made it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from headrace.workload import Array, Device
from headrace.workloads.models.features import Features


class Answer(NamedTuple):
    """Both have NaN for a row that lacks a feature."""

    prediction: Array
    """(outputs, rows). A classifier has one output: the place of the class in `Model.classes`."""
    probability: Array | None = None
    """(classes, rows)."""


class Model(ABC):
    """A loaded model. Several threads call `answer` at once."""

    title: str
    """Such as `RandomForestClassifier`."""
    route: str
    """`trees`, `linear`, `pytorch` or `host`."""
    feature_count: int | None = None
    feature_names: tuple[str, ...] | None = None
    classes: NDArray[Any] | None = None
    gives_probability = False
    warnings: tuple[str, ...] = ()
    dtype = "float64"
    """Of a predicted value that is no class."""
    row_seconds = 1e-5
    """Roughly what one core takes for a row."""
    scratch_bytes = 0
    """Temporaries of `answer` that do not grow with the batch."""

    @abstractmethod
    def count_outputs(self, feature_count: int) -> int:
        """How many values it predicts for a row with so many features."""

    def gpu_row_bytes(self, feature_count: int) -> int:
        """The temporaries of `answer` on a GPU for each row, beside its scores."""
        return 0

    def on(self, device: Device) -> "Model":
        """The model for batches that lie on a GPU."""
        return self

    @abstractmethod
    def answer(self, features: Features, outputs: int) -> Answer:
        """`outputs` is what `count_outputs` gave."""
