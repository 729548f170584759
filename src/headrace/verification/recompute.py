"""A workload's outputs for a region by the plainest route: zarr-python and NumPy, with none of the engine's loading."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from headrace.devices.cpu import CpuDevice
from headrace.engine.pipeline.compute import compute_member
from headrace.engine.planning.inputs import Region
from headrace.engine.planning.passes import Member
from headrace.outputs import Partial
from headrace.source import Source, Variable
from headrace.sources.file_source import ValueReader
from headrace.storage.opening import open_reader
from headrace.storage.picked_chunks import PickedChunks
from headrace.storage.selection import stored_index
from headrace.workload import Input

_OUTSIDE = -1
_PAD_MODES: dict[str, Any] = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def can_widen(member: Member) -> bool:
    """Whether the workload asks for any input in a float type narrower than float64."""
    return any(_is_narrow(wanted) for wanted in member.plan.inputs.values())


def recompute(member: Member, region: Region, source: Source, *, widen: bool) -> dict[str, Partial]:
    """The member's outputs for a region. With `widen`, narrow floats keep their values but arrive as float64."""
    sides, inputs = dict(zip(member.plan.split, region, strict=True)), {}
    for name, wanted in member.plan.inputs.items():
        values = _assemble(wanted, sides, source)
        inputs[name] = values.astype(np.float64) if widen and _is_narrow(wanted) else values
    outputs = compute_member(member, CpuDevice(), inputs, member.plan.constants, region)
    return {name: arrays for (_, name), arrays in outputs.items()}


def _is_narrow(wanted: Input) -> bool:
    return wanted.dtype is not None and np.dtype(wanted.dtype) in (np.float16, np.float32)


def _assemble(wanted: Input, sides: dict[str, slice], source: Source) -> NDArray[Any]:
    variable = wanted.variable
    kept = [dim for dim in variable.dims if not isinstance(wanted.select.get(dim), int | np.integer)]
    positions = [_positions(wanted, dim, sides.get(dim) if dim in kept else None) for dim in variable.dims]
    distinct = [np.unique(along[along != _OUTSIDE]) for along in positions]
    values = _read(variable, distinct, source)
    if wanted.dtype is not None:
        values = variable.packing.decode(values, wanted.dtype)
    for axis, (needed, read) in enumerate(zip(positions, distinct, strict=True)):
        if not np.array_equal(needed, read):
            values = values.take(np.searchsorted(read, needed), axis)
        outside = needed == _OUTSIDE
        if outside.any():
            np.moveaxis(values, axis, 0)[outside] = np.nan if wanted.boundary == "nan" else 0
    lengths = dict(zip(variable.dims, map(len, positions), strict=True))
    values = values.reshape([lengths[dim] for dim in kept])
    return np.asarray(values.transpose([kept.index(dim) for dim in wanted.order or kept]), order="C")


def _positions(wanted: Input, dim: str, side: slice | None) -> NDArray[np.int64]:
    """Where each value along a dimension is stored, halo included."""
    chosen: Any = wanted.select.get(dim, range(wanted.variable.sizes[dim]))
    halo = wanted.halo.get(dim, (0, 0))
    if any(halo) and wanted.boundary in _PAD_MODES:
        chosen = np.pad(chosen, halo, _PAD_MODES[wanted.boundary])
    elif any(halo) and wanted.boundary != "valid":
        chosen = np.pad(chosen, halo, constant_values=_OUTSIDE)
    return np.array(chosen[side.start : side.stop + sum(halo)] if side else chosen, np.int64, ndmin=1)


def _as_index(positions: NDArray[np.int64]) -> slice | NDArray[np.int64]:
    """Sorted, distinct positions; as a slice where they are consecutive."""
    is_consecutive = positions[-1] - positions[0] < len(positions)
    return slice(positions[0], positions[-1] + 1) if is_consecutive else positions


def _read(variable: Variable, positions: list[NDArray[np.int64]], source: Source) -> NDArray[Any]:
    index = tuple(map(_as_index, positions))
    if variable.opener is None and variable.window is None and Path(variable.location).is_dir():
        return np.asarray(zarr.open_array(variable.location, mode="r").oindex[index], variable.dtype)
    if (
        isinstance(variable.opener, PickedChunks) and not variable.derived_from
    ):  # No source knows such a view.
        with closing(open_reader(variable.whole)) as reader:
            return ValueReader(variable.whole, reader).read(stored_index(variable, index))
    # Remote stores, archives and the field's own files are opened as the run opened them.
    return np.asarray(source.read(variable, index), variable.dtype)
