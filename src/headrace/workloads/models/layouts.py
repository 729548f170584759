"""Where a source holds a model's features: in several variables, along one dimension, or in packed bits."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.errors import InputError, choices
from headrace.formats.compounds.fingerprints import Kind
from headrace.formats.compounds.library import FINGERPRINTS
from headrace.source import Coordinate, Source, Variable
from headrace.storage.zarr import cf
from headrace.workload import Batch, Input
from headrace.workloads.ecology.grids import match_grid
from headrace.workloads.ecology.rasters import BAND_NAMES, coordinates_without
from headrace.workloads.models.features import Features
from headrace.workloads.models.model import Model

_FEATURE_DIMS = (*BAND_NAMES, "feature", "features", "variable", "layer")


@dataclass(frozen=True)
class Assembly:
    """How a batch's inputs become rows of features."""

    count: int
    layers: Sequence[tuple[str, tuple[bool, ...]]] = ()
    """Where each feature is a variable: its input, and which of the batch's dimensions that has."""
    features_first: bool = False
    """Otherwise: whether they lie along the first axis of the only input, and not along the last."""
    were_integers: bool = False

    def features(self, batch: Batch) -> Features:
        if not self.layers:
            (values,) = batch.inputs.values()
            rows = (
                values.reshape(len(values), -1).T
                if self.features_first
                else values.reshape(-1, values.shape[-1])
            )
            return Features(rows, self.count, batch.xp, self.were_integers)
        shape = [side.stop - side.start for side in batch.region.values()]
        stack = batch.xp.empty(
            (self.count, *shape), np.result_type(*(a.dtype for a in batch.inputs.values()))
        )
        for layer, (name, has_dim) in zip(stack, self.layers, strict=True):
            layer[...] = batch[name][tuple(slice(None) if has else None for has in has_dim)]
        return Features(stack.reshape(self.count, -1).T, self.count, batch.xp, self.were_integers)


@dataclass(frozen=True)
class Layout:
    inputs: Mapping[str, Input]
    dims: tuple[str, ...]
    """Those of the result. With one it is a table, and with more a map."""
    assembly: Assembly
    description: Any
    """What the features are, for the result's attributes."""
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)

    @property
    def main(self) -> Variable:
        return next(iter(self.inputs.values())).variable

    @property
    def row_bytes(self) -> int:
        wanted = next(iter(self.inputs.values()))
        return (
            -(-self.assembly.count // 8)
            if wanted.dtype is None
            else self.assembly.count * np.dtype(wanted.dtype).itemsize
        )


def find_layout(
    source: Source, model: Model, features: Sequence[str] | None, variable: str | None, dim: str | int | None
) -> Layout:
    """`features`, `variable` and `dim` are the parameters of `predict`."""
    names = features or model.feature_names
    if (
        variable is None
        and features
        and len(features) == 1
        and model.feature_count != 1
        and features[0] in source
    ):
        variable, names = features[0], model.feature_names  # One array that holds them all.
    elif features:
        _check_names(source, model, features)
    if variable is None and names and any(name in source for name in names):
        return _of_variables(source, names)
    numbered = _numbered(source, names) if variable is None and names else None
    if names and numbered:
        source.warn(
            f"The {model.title}'s features are matched by their numbers: {names[0]!r} is {numbered[0]!r}."
        )
        return _of_variables(source, numbered)
    stack = _find_stack(source, model, names, variable)
    if stack.dtype == np.uint8 and len(stack.dims) == 2 and _is_packed(source, stack, model):
        return _of_bits(stack, model)
    if dim is None and _is_one_layer(stack, model):
        return _of_variables(source, [stack.name])
    return _of_stack(source, model, stack, names, dim, insist=bool(features) and names is features)


def _check_names(source: Source, model: Model, features: Sequence[str]) -> None:
    if model.feature_count not in (None, len(features)):
        raise InputError(
            f"The {model.title} takes {model.feature_count} features, but {len(features)} were named. "
            "Name those that it was trained on, in that order."
        )
    known = model.feature_names or ()
    given, trained = _folded(features), _folded(known)
    if given != trained and sorted(given) == sorted(trained):
        raise InputError(
            f"The features were named in another order than the {model.title} was trained on, which is "
            f"{', '.join(known)}. Name them in that order."
        )
    # This can be meant: the red band is B3 on one satellite, and B4 on the next.
    moved = [place for place, name in enumerate(given) if name in trained and name != trained[place]]
    if moved:
        source.warn(
            f"{features[moved[0]]!r} is given in the place of {known[moved[0]]!r}, but the {model.title} was "
            f"trained with it in another. Check the order of the features against {_listed(known)}."
        )


def _folded(names: Sequence[str]) -> list[str]:
    return [name.casefold() for name in names]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)


def _last_numbers(names: Sequence[str]) -> list[str]:
    """Those of names that differ in nothing else, such as bio1 and bio12. For other names, none."""
    stems = {name.rstrip(string.digits) for name in names}
    numbers = [name.removeprefix(min(stems)) for name in names]
    return numbers if len(stems) == 1 and all(numbers) else []


def _numbered(source: Source, names: Sequence[str]) -> list[str] | None:
    """The variables for names that differ only in a last number. Files such as WorldClim's go by that number."""
    numbers = _last_numbers(names)
    return numbers if numbers and all(number in source for number in numbers) else None


def _find_stack(source: Source, model: Model, names: Sequence[str] | None, variable: str | None) -> Variable:
    if variable is not None or FINGERPRINTS in source:
        return source.variable(variable or FINGERPRINTS)
    try:
        return source.variable(None)
    except InputError:
        arrays = [source.variable(name) for name in source.names()]
        labels = {label for array in arrays for label in (*array.dims, *cf.supporting_names(array.attrs))}
        offered = [array.name for array in arrays if array.name not in labels]
        fault = f"has no variable {names[0]!r}" if names else "has several variables"
        raise InputError(
            f"The input {fault}. Name the {model.title}'s features in the order of its training, with "
            f"-p features=A,B,..., or the array that holds them all, with -p variable=... {choices('', offered)}"
        ) from None


def _float_type(variables: Sequence[Variable]) -> np.dtype[Any]:
    """The narrowest that holds every physical value."""
    for variable in variables:
        if variable.dtype.kind not in "biuf" or not variable.dims:
            raise InputError(
                f"{variable.name!r} holds {variable.dtype} of shape {variable.shape}. Name arrays of numbers."
            )
    return np.result_type(np.float32, *(variable.decoded_dtype for variable in variables))


def _are_integers(variables: Sequence[Variable]) -> bool:
    return all(variable.dtype.kind in "biu" and not variable.packing.rescales for variable in variables)


def _is_one_layer(stack: Variable, model: Model) -> bool:
    """Whether the array is a model's only feature, and has no dimension of features."""
    has_features = 1 in stack.shape or any(dim.lower() in _FEATURE_DIMS for dim in stack.dims)
    return model.feature_count == 1 and not has_features


def _of_variables(source: Source, names: Sequence[str]) -> Layout:
    """A variable may lack dimensions of the others, as elevation lacks the dates of a climate."""
    variables = {name: source.variable(name) for name in names}
    main_name = max(variables, key=lambda name: len(variables[name].dims))
    main, dtype = variables[main_name], _float_type(list(variables.values()))
    inputs = {main_name: Input(main, dtype)}
    for name, variable in variables.items():
        if name != main_name:
            order = tuple(dim for dim in main.dims if dim in variable.dims)
            inputs[name] = Input(variable, dtype, order, match_grid(source, main, variable, broadcast=True))
    layers = [(name, tuple(dim in variables[name].dims for dim in main.dims)) for name in names]
    assembly = Assembly(len(names), layers, were_integers=_are_integers(list(variables.values())))
    return Layout(inputs, main.dims, assembly, list(names), source.coordinates(main))


def _is_packed(source: Source, stack: Variable, model: Model) -> bool:
    columns, is_named_so = stack.shape[1], stack.name.rpartition("/")[2] == FINGERPRINTS
    if -(-(Kind.recorded(stack.attrs).bits or 0) // 8) == columns:
        return True
    if model.feature_count is None:
        return is_named_so
    if model.feature_count != columns:
        return is_named_so or -(-model.feature_count // 8) == columns
    if is_named_so:
        source.warn(
            f"Each of the {columns} bytes in a row of {stack.name!r} is taken as one feature. If they hold "
            f"{8 * columns} packed bits, the {model.title} does not fit them, and the predictions are wrong."
        )
    return False


def _of_bits(stack: Variable, model: Model) -> Layout:
    row_bytes = stack.shape[1]
    bits = Kind.recorded(stack.attrs).bits
    count = model.feature_count or bits or 8 * row_bytes
    if -(-count // 8) != row_bytes or bits not in (
        None,
        count,
    ):  # MACCS keys come with 166 bits and with 167.
        raise InputError(
            f"The {model.title} takes {count} features, but {stack.name!r} has {bits or 8 * row_bytes} bits a row. "
            "Make the fingerprints as they were made for its training, for example with -s bits=..."
        )
    numbers = [int(number) for number in _last_numbers(model.feature_names or ())]
    if numbers != sorted(numbers):
        raise InputError(
            f"The {model.title} was trained on bits in the order {_listed(model.feature_names or ())}, but "
            "feature i must be bit i. Put the columns in the order of their numbers, and train it again."
        )
    return Layout(
        {"bits": Input(stack)}, stack.dims[:1], Assembly(count), f"the {count} bits of {stack.name}"
    )


def _of_stack(
    source: Source,
    model: Model,
    stack: Variable,
    names: Sequence[str] | None,
    dim: str | int | None,
    *,
    insist: bool,
) -> Layout:
    """With `insist`, the names must be labels along the dimension. Otherwise they are used if they are."""
    dtype = _float_type([stack])
    along = stack.dim(dim) if dim is not None else _feature_dim(source, model, stack, names)
    labels, select = _labels(source, stack, along, names), {}
    if names and names[0] not in labels and names[0].removeprefix(f"{stack.name}_") in labels:
        labels = [f"{stack.name}_{label}" for label in labels]  # As `sample` names its columns.
    places = {name: _place(name, labels) for name in names or ()}
    absent = [name for name, place in places.items() if place is None]
    if names and not absent:
        select, labels = {along: [places[name] or 0 for name in names]}, list(names)
    elif insist or len(absent) < len(names or ()):
        raise InputError(
            f"There is no feature {absent[0]!r}, as a variable or along {along!r} of {stack.name!r}. "
            f"{choices(absent[0], labels)}"
        )
    if model.feature_count not in (None, len(labels)) or len(stack.dims) < 2:
        raise InputError(
            f"The {model.title} takes {model.feature_count or 'rows of'} features, but {stack.name!r} has "
            f"{stack.sizes}. Name them with -p features=A,B,..., or their dimension with -p dim=..."
        )
    if names and absent:
        source.warn(
            f"{stack.name!r} does not name the {model.title}'s features, so they are taken by their position along "
            f"{along!r}: {_listed(labels)} stand for {_listed(names)}. Check that order."
        )
    dims, first = tuple(other for other in stack.dims if other != along), along != stack.dims[-1]
    wanted = Input(stack, dtype, (along, *dims) if first else (*dims, along), select)
    description = labels if select else f"{stack.name} along {along}"
    coordinates = coordinates_without(source, stack, [along])
    assembly = Assembly(len(labels), (), first, _are_integers([stack]))
    return Layout({"stack": wanted}, dims, assembly, description, coordinates)


def _place(name: str, labels: list[str]) -> int | None:
    """Capitals count only where they tell two labels apart."""
    if name in labels:
        return labels.index(name)
    folded = _folded(labels)
    return folded.index(name.casefold()) if folded.count(name.casefold()) == 1 else None


def _feature_dim(source: Source, model: Model, stack: Variable, names: Sequence[str] | None) -> str:
    labelled = [dim for dim in stack.dims if names and names[0] in _text_labels(source, stack, dim)]
    if not labelled and names and names[0].startswith(f"{stack.name}_"):
        wanted = [name.removeprefix(f"{stack.name}_") for name in names]
        labelled = [
            dim
            for dim in stack.dims
            if any(set(wanted) <= set(labels) for labels in _labellings(source, stack, dim, "OSTUiu"))
        ]
    called = [dim for dim in stack.dims if dim.lower() in _FEATURE_DIMS]
    if labelled or called or len(stack.dims) <= 2:
        return (labelled or called or [stack.dims[-1]])[0]
    fitting = [dim for dim, size in stack.sizes.items() if size == model.feature_count]
    if len(fitting) != 1:
        raise InputError(
            f"{stack.name!r} has {stack.sizes}, and the {model.title} takes {model.feature_count or 'rows of'} "
            "features. Say which dimension holds them, with -p dim=..."
        )
    return fitting[0]


def _text_labels(source: Source, stack: Variable, dim: str) -> list[str]:
    return [label for labels in _labellings(source, stack, dim, "OSTU") for label in labels]


def _labels(source: Source, stack: Variable, dim: str, names: Sequence[str] | None) -> list[str]:
    """Of the coordinates along `dim`, the one that has most of the names. Without any, the positions."""
    found = _labellings(source, stack, dim, "OSTUiu") or [list(map(str, range(stack.sizes[dim])))]
    return max(found, key=lambda labels: len(set(_folded(labels)) & set(_folded(names or ()))))


def _labellings(source: Source, stack: Variable, dim: str, kinds: str) -> list[list[str]]:
    return [
        [
            value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            for value in each.values.tolist()
        ]
        for each in source.coordinates(stack).values()
        if each.dims == (dim,) and each.values.dtype.kind in kinds
    ]
