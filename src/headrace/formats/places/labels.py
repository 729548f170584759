"""What the positions along a dimension are called, in a table's column or a band's name."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.dates import dates_along
from headrace.formats.places.axes import axis_dims
from headrace.source import Source, Variable


def labels_along(source: Source, variable: Variable, dim: str) -> NDArray[Any]:
    """Dates, the coordinate's values, or else the positions."""
    dates = dates_along(source, variable, dim)
    if dates is not None:
        return dates.labels()
    coordinate = source.coordinates(variable).get(dim)
    return np.arange(variable.sizes[dim]) if coordinate is None else coordinate.values


def as_words(labels: NDArray[Any]) -> list[str]:
    """Dates lose their time of day where all are at midnight."""
    words = [str(label) for label in (labels.astype("M8[s]") if labels.dtype.kind == "M" else labels)]
    days = [word.removesuffix("T00:00:00") for word in words]
    return days if all(day != word for day, word in zip(days, words, strict=True)) else words


def layer_names(source: Source, variable: Variable, map_dims: tuple[str, ...]) -> list[str]:
    """A name for each map in the variable, in C order: `slope`, `median_2018-01-01` or `bio_12`."""
    names = [variable.name]
    for dim in variable.dims:
        if dim not in map_dims:
            words = as_words(labels_along(source, variable, dim))
            names = [f"{name}_{word}" for name in names for word in words]
    return names


def owners_of_layer(source: Source, name: str) -> list[Variable]:
    """The variables of which a name such as `bio_12` may be a layer."""
    starts = [name[:end] for end in range(1, len(name)) if name[end] == "_"]
    return [source.variable(start) for start in starts if start in source]


def find_layer(source: Source, name: str) -> tuple[Variable, dict[str, int]] | None:
    """The variable, and the position along one of its dimensions, that a name such as `bio_12` stands for."""
    for variable in owners_of_layer(source, name):
        label, plane = name[len(variable.name) + 1 :], axis_dims(variable.dims, source.coordinates(variable))
        others = [dim for dim in variable.dims if plane and dim not in plane]
        for dim in others:
            words = as_words(labels_along(source, variable, dim))
            if words.count(label) == 1:
                return variable, {dim: words.index(label)}
    return None
