"""The source as a workload of a chain sees it: the job's own variables, and the outputs of the workloads before."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.devices.cpu import CpuDevice
from headrace.devices.gather import OUTSIDE
from headrace.engine.chain.links import Link, positions_of, taken
from headrace.engine.pipeline.compute import call_workload
from headrace.engine.planning.inputs import plan_input
from headrace.engine.sinks.base import Sides
from headrace.errors import InputError
from headrace.source import Coordinate, Source, Variable
from headrace.storage.picked_chunks import PickedChunks
from headrace.workload import Input


class ChainSource:
    """An output goes by its name, which hides an earlier variable of that name, and by `workload/name`."""

    def __init__(
        self, source: Source, links: Sequence[Link], constants: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        """`constants` are by workload, for those that have them from an earlier pass."""
        self._source, self._links = source, {link.member.name: link for link in links}
        self._plain = {name: array for link in links for name, array in link.arrays.items()}
        self._named = self._plain | {
            f"{owner}/{name}": array
            for owner, link in self._links.items()
            for name, array in link.arrays.items()
        }
        self._constants = constants or {}

    @property
    def location(self) -> str:
        return self._source.location

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self._source.attrs

    def names(self) -> list[str]:
        return sorted({*self._source.names(), *self._plain})

    def __contains__(self, name: str) -> bool:
        return name in self._named or name in self._source

    def variable(self, name: str | None = None) -> Variable:
        """Without a name, the only array of the latest workload that gives any."""
        givers = [link for link in self._links.values() if link.arrays]
        if name is None and givers:
            (first, *others), owner = givers[-1].arrays.values(), givers[-1].member.name
            if others:
                raise InputError(
                    f"{owner} gives {', '.join(givers[-1].arrays)}. Name the one that the next workload of the "
                    f"chain reads, as with -p WORKLOAD.variable={first.name}."
                )
            return first
        if name in self._named:
            return self._named[name]
        try:
            return self._source.variable(name)
        except InputError as error:
            if not givers:
                raise
            raise InputError(f"{error} The chain has given {', '.join(self._plain)} so far.") from None

    def coordinates(self, variable: Variable) -> dict[str, Coordinate]:
        if not variable.derived_from:
            return self._source.coordinates(variable)
        owner, output = variable.derived_from
        link = self._links[owner]
        renamed = dict(zip(link.arrays[output].dims, variable.dims, strict=True))
        return {
            renamed.get(name, name): replace(each, dims=tuple(renamed[dim] for dim in each.dims))
            for name, each in link.coordinates[output].items()
        }

    def read(self, variable: Variable, index: Any = ...) -> NDArray[Any]:
        """An earlier workload's output is computed on the CPU, for the box around the positions asked for."""
        if not variable.derived_from:
            return self._source.read(variable, index)
        if isinstance(variable.opener, PickedChunks):
            return self._read_picked(variable.opener, _chosen(index, variable.shape))
        owner, output = variable.derived_from
        member, dims = self._links[owner].member, self._links[owner].arrays[output].dims
        if member.plan.earlier and owner not in self._constants:
            raise InputError(
                f"The values of {output!r} are needed before the chain runs, but {owner} gives them only after a "
                f"pass over its whole input. Run {owner} as a job of its own."
            )
        chosen = _chosen(index, variable.shape)
        if not all(along.size for along in chosen):
            return np.empty([along.size for along in chosen if along.ndim], variable.dtype)
        box = {
            dim: slice(int(along.min()), int(along.max()) + 1)
            for dim, along in zip(dims, chosen, strict=True)
        }
        sides = {dim: box[dim] for dim in member.plan.split}
        inputs = {
            key: self._input(wanted, member.plan.split, sides) for key, wanted in member.plan.inputs.items()
        }
        constants = self._constants.get(owner, member.plan.constants)
        (values,) = call_workload(member, CpuDevice(), inputs, constants, sides)[output]
        for axis in reversed(range(len(dims))):
            values = values.take(chosen[axis] - (sides[dims[axis]].start if dims[axis] in sides else 0), axis)
        return np.asarray(values)

    def _read_picked(self, picked: PickedChunks, chosen: list[NDArray[Any]]) -> NDArray[Any]:
        """What lies beyond the variable's edge repeats the edge, since it may hold anything."""
        variable, chunks = picked.variable, []
        for place in picked.places[chosen[0]]:
            index = chosen[1:]
            for axis, number in zip(picked.axes, place, strict=True):
                index[axis] = np.minimum(
                    number * variable.chunks[axis] + index[axis], variable.shape[axis] - 1
                )
            chunks.append(self.read(variable, tuple(index)))
        return np.stack(chunks)

    def _input(self, asked: Input, split: tuple[str, ...], sides: Sides) -> NDArray[Any]:
        # `read` counts positions within a window, and the engine within the stored array.
        wanted = plan_input(replace(asked, variable=replace(asked.variable, window=None)), split)
        listed = [along.listed() for along in positions_of(wanted, sides)]
        box = tuple(slice(int(along[along != OUTSIDE].min()), int(along.max()) + 1) for along in listed)
        stored = np.array(self.read(asked.variable, box), wanted.variable.dtype)
        return np.asarray(taken(CpuDevice(), stored, [side.start for side in box], wanted, sides))

    def open(self, location: str) -> Source:
        return self._source.open(location)

    def warn(self, message: str) -> None:
        self._source.warn(message)


def _chosen(index: Any, shape: tuple[int, ...]) -> list[NDArray[Any]]:
    """The positions that an orthogonal index takes along each axis; without dimensions where it drops the axis."""
    given = list(index) if isinstance(index, tuple) else [index]
    gap = next((place for place, each in enumerate(given) if each is ...), len(given))
    before, after = given[:gap], given[gap + 1 :]
    whole = [slice(None)] * (len(shape) - len(before) - len(after))
    return [
        np.asarray(np.arange(size)[each]) for size, each in zip(shape, before + whole + after, strict=True)
    ]
