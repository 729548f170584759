"""What the trajectory workloads have in common: their parameters, and how they report frames that went wrong."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from headrace.formats.trajectories.structures import Indices
from headrace.outputs import Partial
from headrace.source import Source
from headrace.workload import Array, Batch, Chart, Finished, Input, Plan, Tolerance, Workload
from headrace.workloads.molecular.toolkit.frames import BOXES, Setting
from headrace.workloads.molecular.toolkit.splits import Splits
from headrace.workloads.molecular.toolkit.topology import Topology
from headrace.workloads.molecular.toolkit.trajectory import Trajectory

# `nan_frames` also counts split frames, in its upper half. A further output would keep the runs that version
# 0.1.0 left unfinished from resuming.
_ONE_SPLIT_FRAME = 1 << 32
_PER_FRAME = (BOXES, "inverse_boxes")
"""The constants that have a row for each frame."""


class TrajectoryWorkload(Workload):
    """A workload over the frames of a trajectory, with the parameters that all of them take.

    Plan it with a `System`, and compute it with `Frames.of(batch)`.

    Example:
        >>> from headrace.molecular import Frames, System
        >>> class Drift(TrajectoryWorkload):
        ...     def plan(self, source):
        ...         system = System(self, source)
        ...         return system.plan({"rmsd": Rows()}, fit=system.fit(None))
        ...
        ...     def compute(self, batch):
        ...         return {"rmsd": Frames.of(batch).rmsd()}
        >>> headrace.run(Drift(stop=3), "md.zarr", "out").table().num_rows
        3
    """

    # Near zero a root magnifies rounding: 1e-10 Å² in a mean square is 1e-5 Å.
    tolerance: ClassVar[Tolerance] = Tolerance(absolute=2e-5, relative=1e-7)

    start: int | None = None
    """The first frame, from 0. A negative one counts from the end."""
    stop: int | None = None
    """The frame to stop before."""
    step: PositiveInt = 1
    """Take every step-th frame."""
    topology: Path | None = None
    """A file that gives the atoms' names, residues, masses and bonds, in place of the store's."""
    variable: str | None = None
    """The array of positions, where it is neither `positions` nor a ZarrMD store's only one."""

    def open(self, source: Source) -> tuple[Trajectory, Topology]:
        trajectory = Trajectory.open(source, self.variable, slice(self.start, self.stop, self.step))
        return trajectory, Topology(trajectory, self.topology)

    @property
    def _is_users(self) -> bool:
        return not type(self).__module__.startswith("headrace.workloads.")

    def rests_on(self, plan: Plan, region: Mapping[str, slice]) -> Mapping[str, Any]:
        """Of the boxes, a part uses only those of its own frames."""
        if self._is_users and not isinstance(
            plan.context, Setting
        ):  # Such a plan need not be over frames at all.
            return super().rests_on(plan, region)
        frames, context = region["frame"], plan.context
        if isinstance(context, Setting):  # Its space follows all frames, but changes no answer.
            context = (context.angstroms, context.splits, context.superposition, context.context)
        items = list(context) if isinstance(context, tuple) else [context]
        for place, item in enumerate(items):
            if isinstance(item, Splits):
                items[place] = item.mender, None if item.boxes is None else item.boxes[frames], item.angstroms
        constants = {
            name: value[frames] if name in _PER_FRAME else value for name, value in plan.constants.items()
        }
        return constants | {"context": items}


class TrajectoryAnalysis(TrajectoryWorkload):
    """A built-in workload over frames. Each declares a `Sum` named `nan_frames`, of shape (1,)."""

    def _inputs(
        self, trajectory: Trajectory, *groups: Indices, splits: Splits | None = None
    ) -> dict[str, Input]:
        """For a plan over these groups of atoms. Files are then decoded, and made whole, only as far as they need."""
        if self._is_users or (splits and splits.looks_at_other_atoms):  # A subclass may look at others too.
            return {"positions": trajectory.input}
        return {"positions": replace(trajectory.input, used={"atom": np.concatenate(groups)})}

    def finish(self, merged: Mapping[str, Partial], plan: Plan, source: Source) -> Finished:
        return self.finished({}, merged, f"Their {self.name} is NaN.")

    def finished(self, columns: Mapping[str, Any], merged: Mapping[str, Partial], effect: str) -> Finished:
        split_count, nan_count = divmod(int(merged["nan_frames"][0].sum()), _ONE_SPLIT_FRAME)
        warnings = []
        if nan_count:
            warnings.append(
                f"{self.name}: frames with a NaN or infinite position among the selected atoms: {nan_count}. {effect}"
            )
        if split_count:
            warnings.append(
                f"{self.name}: frames in which molecules are split across the periodic boundary, or lie in different "
                f"images: {split_count}. That inflates the result. `headrace import trajectory` mends such frames."
            )
        return Finished(columns, {"nan_frames": nan_count}, warnings)


class TrajectoryAverage(TrajectoryAnalysis):
    """A workload that averages over frames. Its sums leave out the frames with NaN, and `finish` decides."""

    skip_nan: bool = False
    """Leave out frames that hold a NaN. Otherwise one such frame makes the result NaN."""

    def frames_used(self, merged: Mapping[str, Partial], frame_count: int) -> float:
        """The divisor of an average: NaN where there is no answer."""
        used = frame_count - nan_frames(merged)
        return used if used == frame_count or (used and self.skip_nan) else float("nan")

    def averaged(self, columns: Mapping[str, Any], merged: Mapping[str, Partial]) -> Finished:
        effect = (
            "They are left out." if self.skip_nan else "The result is NaN; -p skip_nan=true leaves them out."
        )
        return self.finished(columns, merged, effect)


def nan_frames(merged: Mapping[str, Partial]) -> int:
    return int(merged["nan_frames"][0].sum()) % _ONE_SPLIT_FRAME


def with_split_frames(nan_count: Array, splits: Splits, batch: Batch) -> Array:
    """A batch's `nan_frames` output."""
    return nan_count + splits.count_frames(batch) * _ONE_SPLIT_FRAME if splits.constants else nan_count


def series_chart(labels: Mapping[str, Any], column: str, title: str) -> Chart:
    x, x_title = ("time", "Time (ps)") if "time" in labels else ("frame", "Frame")
    return Chart(x, column, x_title, title)
