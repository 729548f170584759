"""A chain's workloads, each planned alone, and their array outputs as variables that later ones can read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.devices.gather import OUTSIDE, Gather, Positions
from headrace.devices.interface import Device
from headrace.engine.planning.inputs import PlannedInput
from headrace.engine.planning.passes import Member
from headrace.engine.sinks.base import Sides
from headrace.engine.sinks.tiles import TilesSink
from headrace.source import DERIVED, Coordinate, Packing, Variable
from headrace.storage.writing import tiles
from headrace.storage.zarr import cf
from headrace.storage.zarr.metadata import Node
from headrace.workload import Array

_KERNELS_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Link:
    """One workload of a chain."""

    member: Member
    """As it is planned alone. Some of its inputs may be derived variables."""
    arrays: Mapping[str, Variable]
    """Its array outputs, each as it would be read from the store that the workload writes."""
    coordinates: Mapping[str, Mapping[str, Coordinate]]
    """By output."""

    @classmethod
    def of(cls, member: Member) -> "Link":
        plan, main = member.plan, member.main.variable
        offered = {name: each for name, each in plan.coordinates.items() if name not in plan.outputs}
        arrays, coordinates = {}, {}
        for sink in member.sinks:
            if not isinstance(sink, TilesSink):
                continue
            for name, array in sink.arrays(
                extent_of(member), dict(zip(main.dims, main.chunks, strict=True))
            ).items():
                coordinates[name] = tiles.fitting(offered, array)
                attrs = tiles.strict_json({**sink.outputs[name].attrs, **tiles.links(coordinates[name])})
                dtype, location = np.dtype(array.dtype), f"{DERIVED}{member.name}/{name}"
                packing = cf.packing(Node("zarr.json", {}, attrs), dtype, name)
                arrays[name] = Variable(
                    name, location, array.shape, array.chunks, dtype, array.dims, attrs, packing
                )
        return cls(member, arrays, coordinates)


def extent_of(member: Member) -> dict[str, int]:
    """The length of each split dimension, in the plan's order."""
    extents = {axis.split: axis.extent for axis in member.main.axes}
    return {dim: extents[place] for place, dim in enumerate(member.plan.split)}


def spans_of(wanted: PlannedInput, sides: Sides) -> list[slice]:
    """For each stored axis, the selected positions that a region takes."""
    return [
        sides[dim]
        if axis.split is not None or (dim in sides and number in wanted.order)
        else slice(0, axis.extent)
        for number, (dim, axis) in enumerate(zip(wanted.variable.dims, wanted.axes, strict=True))
    ]


def positions_of(wanted: PlannedInput, sides: Sides) -> list[Positions]:
    """For each stored axis, the stored positions that a region takes, halo included."""
    return [
        axis.stored(s.start, s.stop) for axis, s in zip(wanted.axes, spans_of(wanted, sides), strict=True)
    ]


def taken(device: Device, held: Array, origin: list[int], wanted: PlannedInput, sides: Sides) -> Array:
    """A region's input, from stored values that begin at `origin`.

    The device takes them as it takes one chunk of a store, so a chain gives the bits that its steps give one by one.
    """
    positions = [
        _counted_from(first, along) for first, along in zip(origin, positions_of(wanted, sides), strict=True)
    ]
    return _gathered(device, held, positions, wanted.order, wanted.dtype, wanted.packing, wanted.outside)


def cropped(device: Device, array: Array, box: list[range]) -> Array:
    """A contiguous array of these positions along each axis."""
    positions = [Positions(run=run) for run in box]
    return _gathered(device, array, positions, tuple(range(array.ndim)), array.dtype, Packing(), 0.0)


def _gathered(device: Device, array: Array, positions: list[Positions], *result: Any) -> Array:
    # A workload may have returned a view.
    is_aligned = device.kind != "cuda" or array.data.ptr % _KERNELS_ALIGNMENT == 0
    chunk = array if array.flags.c_contiguous and is_aligned else array.copy(order="C")
    gather = Gather(
        (1,) * array.ndim, array.shape, tuple(range(array.ndim)), array.dtype, tuple(positions), *result
    )
    return device.gather(chunk.reshape(-1).view(np.uint8), gather)


def _counted_from(first: int, positions: Positions) -> Positions:
    head, tail = (
        np.where(each == OUTSIDE, OUTSIDE, each - first) for each in (positions.head, positions.tail)
    )
    run = positions.run
    run = range(run.start - first, run.stop - first, run.step) if run else range(0)
    return replace(positions, head=head, run=run, tail=tail)
