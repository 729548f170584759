"""Finding the frames that hold a NaN. CuPy's own reductions would take seconds each to compile."""

from pathlib import Path
from types import ModuleType

import numpy as np

from headrace.kernels import CudaSource, c_type
from headrace.workload import Array

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
_THREADS = 128


def finite_rows(values: Array, xp: ModuleType) -> tuple[Array, Array]:
    """Whether each row of a contiguous array is finite throughout; and how many are not, with shape (1,)."""
    rows = values.reshape(len(values), -1)
    if xp is np:
        finite = np.isfinite(rows).all(axis=1)
        return finite, (~finite).sum(keepdims=True)
    finite, others = xp.empty(len(rows), np.bool_), xp.zeros(1, np.int64)
    arguments = (rows, *rows.shape, finite, others)
    CUDA.launch("mark_finite", -(-32 * len(rows) // _THREADS), _THREADS, arguments, REAL=c_type(rows.dtype))
    return finite, others
