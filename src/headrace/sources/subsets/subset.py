"""A source seen through `variables`, `bbox` and `dates`.

Nothing is copied. A variable carries a `Window`, which planning turns into a selection of the stored array, so only
the chunks in it are read, and by the same routes as ever.
"""

import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, choices
from headrace.source import Coordinate, Variable, Window
from headrace.sources.options import StoreOptions
from headrace.sources.subsets.cuts import Cuts, cuts_in_space, cuts_in_time
from headrace.storage.group import Group, Origin
from headrace.storage.selection import stored_index
from headrace.storage.zarr import cf
from headrace.storage.zarr.metadata import Node
from headrace.urls import Location


class Subset(Group):
    """The stores that a workload opens beside it, such as a mask's, are cut in the same way where they can be."""

    def __init__(
        self, whole: Group, options: StoreOptions, *, is_cut_in_time: bool = False, beside: Cuts | None = None
    ) -> None:
        """`beside` are the cuts of the job's own source. They serve for arrays that have no coordinates."""
        origin = Origin(Location(whole.location), whole.files, whole.options)
        super().__init__(origin, whole._root, self._open_beside)
        whole.report_to(self.warnings)
        self._whole, self._choice, self._beside = whole, options, beside
        self._dates = None if is_cut_in_time else options.dates
        self._names = self._chosen_names() if options.variables else None
        self._cuts: dict[str, Cuts] = {}
        if beside is None:
            self._cuts_of("")

    def names(self) -> list[str]:
        return self._whole.names() if self._names is None else sorted(self._names)

    def report_to(self, warnings: list[str]) -> None:
        super().report_to(warnings)
        self._whole.report_to(warnings)

    def _open_beside(self, location: str) -> Group:
        options = self._choice.model_copy(update={"variables": None})
        return Subset(self._whole._open_other(location), options, beside=self._beside or self._cuts_of(""))

    def _array_location(self, name: str) -> Location:
        return self._whole._array_location(name)

    def _node(self, path: str) -> Node | None:
        node = self._whole._node(path)
        is_left_out = node and node.is_array and self._names is not None and path not in self._names
        return None if is_left_out else node

    def _describe(self, name: str, node: Node) -> Variable:
        variable = super()._describe(name, node)
        if "GeoTransform" not in variable.attrs:
            return variable
        return replace(variable, attrs=self._cuts_of(name).moved(variable.attrs))

    def _bare_variable(self, name: str, node: Node) -> Variable:
        variable, cuts = self._whole._bare_variable(name, node), self._cuts_of(name)
        positions = tuple(cuts.positions.get(side, range(side[1])) for side in variable.sizes.items())
        if all(isinstance(x, range) and len(x) == n for x, n in zip(positions, variable.shape, strict=True)):
            return variable
        return replace(variable, shape=tuple(map(len, positions)), window=Window(variable.shape, positions))

    def _read(self, variable: Variable, node: Node, index: Any) -> NDArray[Any]:
        turns = self._cuts_of(variable.name).turns.get(posixpath.basename(variable.name))
        if turns is None:
            return self._whole._read(variable.whole, node, stored_index(variable, index))
        values = self._whole._read(variable.whole, node, stored_index(variable, ...))
        turned = _turned(values, turns)
        for axis, selector in reversed(list(enumerate(index if isinstance(index, tuple) else (index,)))):
            turned = turned[(slice(None),) * axis + (selector,)]
        return turned

    def _coordinates(self, node: Node, variable: Variable) -> dict[str, Coordinate]:
        whole, cuts = variable.whole, self._cuts_of(variable.name)
        positions = (
            dict(zip(variable.dims, variable.window.positions, strict=True)) if variable.window else {}
        )
        stored_names = dict(zip(variable.dims, node.dims, strict=True))
        found = {}
        for name, coordinate in self._whole._coordinates(node, whole).items():
            cut, turns = _cut(coordinate, positions), cuts.turns.get(stored_names.get(name, name))
            values = cut.values if turns is None else _turned(cut.values, turns)
            found[name] = replace(cut, values=values, attrs=cuts.moved(cut.attrs))
        return found

    def _chosen_names(self) -> set[str]:
        """The variables that were named, and the arrays that label them."""
        whole, names = self._whole, set()
        for name in self._choice.variables or ():
            if name not in whole:
                raise InputError(f"{self.location} has no array {name!r}. {choices(name, whole.names())}")
            variable = whole.variable(name)
            names.add(variable.name)
            for label in whole.coordinates(variable):
                labels = whole._find(posixpath.dirname(name), label)
                bounds = labels and whole._find(
                    posixpath.dirname(name), cf.bounds_name(labels.attrs) or label
                )
                names |= {each.name for each in (labels, bounds) if each}
        return names

    def _cuts_of(self, name: str) -> Cuts:
        """The arrays of one group share their dimensions, and so their cuts."""
        group = posixpath.dirname(name)
        if group not in self._cuts:
            self._cuts[group] = self._find_cuts(group)
        return self._cuts[group]

    def _find_cuts(self, group: str) -> Cuts:
        whole, box = self._whole, self._choice.bbox
        cuts = Cuts(dict(self._beside.positions) if self._beside else {})
        if not (box or self._dates):
            return cuts
        nodes = {name: node for name in self._neighbours(group) if (node := whole._optional_array(name))}
        in_space = in_time = False
        seen: set[tuple[str, int]] = set()
        for name, node in sorted(nodes.items(), key=lambda item: _placing(item[1]), reverse=True):
            sides = set(zip(node.dims, node.document.get("shape", ()), strict=False))
            if sides <= seen:
                continue
            seen |= sides
            variable = replace(whole._bare_variable(name, node), attrs=node.attrs)
            coordinates = whole._coordinates(node, variable)
            # A mask may have no CRS, or a date of its own. Whether it fits is for the workload to say.
            faults = () if self._beside is None else (InputError,)
            with suppress(*faults):
                in_space |= box is not None and cuts_in_space(cuts, variable, coordinates, box)
            with suppress(*faults):
                in_time |= self._dates is not None and cuts_in_time(cuts, variable, coordinates, self._dates)
        if self._beside is None and not group:
            self._check_used(in_space, in_time)
        return cuts

    def _neighbours(self, group: str) -> list[str]:
        """The arrays of a group; and for the top, whose arrays may label those of any group, all."""
        try:
            names = self.names()
        except InputError:
            raise InputError(
                f"{self.location} cannot be listed, so bbox and dates cannot find its arrays. Name them with "
                "-s variables=NAME,NAME, or run zarr.consolidate_metadata on the store."
            ) from None
        return [name for name in names if not group or posixpath.dirname(name) == group]

    def _check_used(self, in_space: bool, in_time: bool) -> None:
        if self._choice.bbox and not in_space:
            raise InputError(
                f"{self.location} has no coordinates of longitude and latitude, or of x and y, so bbox cannot "
                "cut it. Give it some, or leave bbox out."
            )
        if self._dates and not in_time:
            raise InputError(
                f"{self.location} has no coordinate with dates. Give it one, with units such as 'days since "
                "2020-01-01', or leave `dates` out."
            )


def _placing(node: Node) -> tuple[bool, bool, int]:
    """Of the arrays on one map, the one that says most about its place speaks for all."""
    return bool(cf.grid_mapping_names(node.attrs)), bool(cf.coordinate_names(node.attrs)), node.rank


def _cut(coordinate: Coordinate, positions: Mapping[str, Any]) -> Coordinate:
    values = coordinate.values
    for axis, dim in enumerate(coordinate.dims):
        if dim in positions:
            values = values.take(np.asarray(positions[dim]), axis)
    return replace(coordinate, values=values, bounds=coordinate.bounds and _cut(coordinate.bounds, positions))


def _turned(longitudes: NDArray[Any], turns: NDArray[Any]) -> NDArray[Any]:
    dtype = np.result_type(longitudes.dtype, np.int16)
    return np.asarray(longitudes + turns.reshape(-1, *[1] * (longitudes.ndim - 1)), dtype)
