"""Making molecules whole and keeping solutes together in a batch of frames, on the host or on a GPU.

`formats.trajectories.mending` works out the tables and describes the method. mending_cpu.py and mending.cu do
the same arithmetic in the same order, so a position has the same bits on any device.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.trajectories.mending import Tables, Tally
from headrace.formats.trajectories.periodic import Floats
from headrace.kernels import CudaSource
from headrace.storage.reader import Findings, Table
from headrace.workload import Array

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
MOVED, DOUBTFUL, AMBIGUOUS = 1, 2, 4
"""The bits of a frame's outcome, as in `formats.trajectories.mending.Mended`."""
MOVED_FRAMES = "moved"
_PROBLEMS = {"doubtful": DOUBTFUL, "ambiguous": AMBIGUOUS}
_THREADS = 256
_ALIGNMENT_BYTES = 16

Outcomes = NDArray[np.uint8]


class BatchMender:
    """Changes (frames, atoms, 3) in place. A frame whose box is NaN stays. Threads may share it."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self.reach = tables, tables.reach
        landmarks, molecules = len(tables.landmarks), len(tables.member_starts) - 1
        self._integer_count = max(len(tables.atoms) + 1, landmarks + 2 * molecules)
        self._real_count = 5 * landmarks
        self.scratch_bytes = 8 * (self._integer_count + self._real_count)
        """For each frame, on a GPU."""
        self._lock = threading.Lock()
        self._on_gpu: Tables | None = None

    def mend_on_host(self, positions: NDArray[np.float32], boxes: Floats) -> Outcomes:
        from headrace.sources.trajectories.mending_cpu import mend_frames

        self._check(positions, boxes)
        outcomes = np.zeros(len(positions), np.uint8)
        scratch = np.empty(self._integer_count, np.int64), np.empty(self._real_count), np.empty((3, 3))
        mend_frames(positions, boxes, self._tables, *scratch, outcomes)
        return outcomes

    def mend_on_gpu(self, positions: Array, boxes: Floats, scratch: Callable[[str, int], Array]) -> Outcomes:
        """It waits for the current stream."""
        import cupy

        self._check(positions, boxes)
        tables, count = self._uploaded(), len(positions)
        outcomes = cupy.empty(count, np.uint8)
        molecules = (
            tables.atoms,
            tables.parents,
            tables.sizes,
            len(tables.atoms),
            tables.cuts,
            len(tables.cuts),
        )
        arguments = (
            *(positions, positions.shape[1], cupy.asarray(boxes)),
            *(*molecules, tables.rings, len(tables.rings)),
            *(tables.members, tables.member_starts, len(tables.member_starts) - 1),
            *(tables.landmarks, tables.landmark_starts, tables.owners, int(self._tables.large_count[0])),
            *(tables.fixed_offsets, len(tables.fixed_offsets)),
            *(
                scratch("mending", count * self.scratch_bytes),
                self._integer_count,
                self._real_count,
                outcomes,
            ),
        )
        CUDA.launch("mend_frames", count, _THREADS, arguments, THREADS=_THREADS)
        return np.asarray(outcomes.get())

    def _check(self, positions: Any, boxes: Floats) -> None:
        if positions.shape[1] < self.reach or boxes.shape != (len(positions), 3, 3):
            raise ValueError("each frame needs a box, and all the atoms that the tables name")

    def _uploaded(self) -> Tables:
        import cupy

        with self._lock:
            if self._on_gpu is None:
                self._on_gpu = Tables(*_uploaded_together(self._tables))
                cupy.cuda.get_current_stream().synchronize()  # Other streams use them too.
            return self._on_gpu


def _uploaded_together(arrays: Sequence[NDArray[Any]]) -> list[Array]:
    """In one copy, since each takes as long as a small store's kernels."""
    import cupy

    pieces = [array.tobytes() + bytes(-array.nbytes % _ALIGNMENT_BYTES) for array in arrays]
    packed = cupy.asarray(np.frombuffer(b"".join(pieces), np.uint8))
    starts = itertools.accumulate(map(len, pieces), initial=0)
    return [
        cupy.ndarray(array.shape, array.dtype, packed.data + start)
        for array, start in zip(arrays, starts, strict=False)
    ]


def start_compiling() -> None:
    """Have the host's loop compiled in the background, unless it has been."""
    from headrace.sources.trajectories.mending_cpu import mend_frames

    atoms, integers = np.empty(0, np.int32), np.empty(0, np.int64)
    tables = Tables(atoms, atoms, atoms, atoms, integers, np.empty((0, 2), np.int32))
    frames, boxes = np.empty((0, 0, 3), np.float32), np.empty((0, 3, 3))
    mend_frames.is_ready(
        frames, boxes, tables, integers, np.empty(0), np.empty((3, 3)), np.empty(0, np.uint8)
    )


def count_outcomes(frames: Table, outcomes: Outcomes) -> Findings:
    """Findings can only be added up, so a problem's name holds the first of these frames that has it."""
    counts = Counter(outcomes.tobytes())
    findings = {MOVED_FRAMES: sum(count for outcome, count in counts.items() if outcome & MOVED)}
    for name, bit in _PROBLEMS.items():
        if any(outcome & bit for outcome in counts):
            affected = frames[(outcomes & bit) > 0]
            findings[f"{name} from {affected.min()}"] = len(affected)
    return findings


def outcome_warnings(findings: Findings) -> list[str]:
    tally = Tally()
    for finding, count in findings.items():
        name, _, first = finding.partition(" from ")
        if name in _PROBLEMS:
            (tally.doubtful if _PROBLEMS[name] == DOUBTFUL else tally.ambiguous).add(int(first), count)
    return tally.warnings()
