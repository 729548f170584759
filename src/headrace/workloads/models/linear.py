"""The weighted sums of a linear model, for a batch."""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from headrace.kernels import CudaSource, c_type
from headrace.workload import Array
from headrace.workloads.models.features import Features, blocks

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
_THREADS, _WARP = 256, 32
_MOST_OUTPUTS = 16
"""The sums that a thread keeps in registers. More take further launches."""
_CPU_BLOCK_VALUES = 1 << 16


@dataclass(frozen=True)
class Linear:
    weights: Array
    """(outputs, features) of float64."""
    start: Array
    """Each output's intercept."""

    @property
    def row_seconds(self) -> float:
        """Roughly what one core takes for a row."""
        return float(self.weights.size) * 2e-9

    def on(self, xp: ModuleType) -> "Linear":
        return Linear(xp.asarray(self.weights, order="C"), xp.asarray(self.start))

    def scores(self, features: Features) -> Array:
        """(outputs, rows) of float64, with NaN in the rows that lack a feature."""
        scores = features.xp.empty((len(self.start), len(features)))
        (self._fill_on_cpu if features.xp is np else self._fill_on_gpu)(features, scores)
        return scores

    def _fill_on_cpu(self, features: Features, scores: Array) -> None:
        for block in blocks(len(features), max(_CPU_BLOCK_VALUES // features.count, 1)):
            with np.errstate(invalid="ignore"):
                sums = self.weights @ features[block].unpacked(np.float64).T + self.start[:, None]
            scores[:, block] = np.where(features[block].whole_rows(), sums, np.nan)

    def _fill_on_gpu(self, features: Features, scores: Array) -> None:
        values = features.values
        lanes = _WARP if values.strides[1] == values.itemsize and values.shape[1] >= _WARP else 1
        for outputs in blocks(len(scores), _MOST_OUTPUTS):
            model = self.weights[outputs], features.count, self.start[outputs]
            CUDA.launch(
                "weigh",
                -(-len(features) * lanes // _THREADS),
                _THREADS,
                (*features.kernel_arguments(), *model, scores[outputs]),
                VALUE=c_type(values.dtype),
                PACKED=int(features.is_packed),
                OUTPUTS=outputs.stop - outputs.start,
                LANES=lanes,
            )
