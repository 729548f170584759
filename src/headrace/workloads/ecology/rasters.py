"""What the raster workloads share: choosing variables, matching their grids, and taking their values."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator

from headrace.errors import InputError
from headrace.source import Coordinate, Source, Variable
from headrace.storage.zarr import cf
from headrace.workload import Input
from headrace.workloads.ecology.grids import match_grid

BAND_NAMES = ("band", "bands", "channel", "wavelength")
BLOCK_VALUES = 1 << 18
"""NumPy paths work on this many values at a time, so that their temporaries stay in the cache."""
MOST_GRID_ROWS = 65535
"""CUDA's limit on gridDim.y."""


@dataclass(frozen=True)
class Scaling:
    """A variable's CF scale and offset, which a workload applies to its results instead of its input.

    Packed 16-bit values are exact in float32 only until they are scaled.
    """

    scale: float
    offset: float

    @classmethod
    def of(cls, variable: Variable) -> "Scaling":
        return cls(float(variable.packing.scale), float(variable.packing.offset))

    def apply(self, values: Any) -> Any:
        if (self.scale, self.offset) == (1, 0):
            return values
        return values * np.float64(self.scale) + self.offset

    def extremes(self, low: Any, high: Any) -> tuple[Any, Any]:
        """The physical minimum and maximum, which change places under a negative scale."""
        low, high = self.apply(low), self.apply(high)
        return (high, low) if self.scale < 0 else (low, high)


def float_type(*variables: Variable) -> np.dtype[Any]:
    """The narrowest float that holds every stored value: float32, or float64 for wider types."""
    for variable in variables:
        if variable.dtype.kind not in "biuf":
            raise InputError(f"{variable.name!r} holds {variable.dtype}. Choose a variable of real numbers.")
    return np.result_type(np.float32, *(variable.dtype for variable in variables))


def unscaled(variable: Variable, **how: Any) -> Input:
    """An input of floats, missing values as NaN, that still awaits its `Scaling`."""
    plain = replace(variable, packing=replace(variable.packing, scale=1.0, offset=0.0))
    return Input(plain, **{"dtype": float_type(variable), **how})


def pick(
    source: Source, name: str | None, fits: Callable[[Variable], bool], besides: str | None = None
) -> Variable:
    """The named variable, or else the only one that fits."""
    try:
        return source.variable(name)
    except InputError:
        if name is not None:
            raise
        arrays = [source.variable(other) for other in source.names() if other != besides]
        labels = {label for array in arrays for label in cf.supporting_names(array.attrs)}
        fitting = [a for a in arrays if len(a.dims) > 1 and a.name not in labels and fits(a)]
        if len(fitting) != 1:
            raise
        return fitting[0]


def _store_and_name(text: str) -> tuple[str, str] | None:
    """`other.zarr/cloud` as a store or file and a name, which is empty for `land.tif`. None for a plain name."""
    address, mark, query = text.partition("?") if "://" in text else (os.path.expanduser(text), "", "")  # noqa: PTH111
    steps, is_url = address.split("/"), "://" in address
    for count in range(len(steps), 3 if is_url else 0, -1):
        store = "/".join(steps[:count])
        if PurePosixPath(store).suffix and (is_url or os.path.exists(store)):  # noqa: PTH110
            return store + mark + query, "/".join(steps[count:])
    return None


def _from_anywhere(text: str) -> str:
    """With an absolute path, so that the job is the same from any folder."""
    is_a_path = "://" not in text and _store_and_name(text)
    return os.path.abspath(os.path.expanduser(text)) if is_a_path else text  # noqa: PTH100, PTH111


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


VariableName = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(_from_anywhere)]
"""A parameter for `find_variable`."""


def from_folder(annotation: Any, value: Any, folder: os.PathLike[str]) -> Any:
    """A parameter's value, with each `VariableName` that names a store or file in `folder` as its path there."""
    if not _holds_variable_names(annotation):
        return value
    if isinstance(value, dict):
        return {key: from_folder(annotation, each, folder) for key, each in value.items()}
    if isinstance(value, list):
        return [from_folder(annotation, each, folder) for each in value]
    if not isinstance(value, str) or "://" in value:
        return value
    place = os.path.join(folder, value)  # noqa: PTH118
    found = _store_and_name(place)
    return place if found and len(found[0]) > len(os.fspath(folder)) else value


def _holds_variable_names(annotation: Any) -> bool:
    return getattr(annotation, "func", None) is _from_anywhere or any(
        map(_holds_variable_names, get_args(annotation))
    )


def find_variable(source: Source, name: str) -> Variable:
    """A variable of the source; or of another store or file, as `other.zarr/cloud` or `land.tif`."""
    is_a_place = "://" in name or name.startswith("/")
    elsewhere = _store_and_name(name) if is_a_place or name not in source else None
    if elsewhere is None:
        try:
            return source.variable(name)
        except InputError as error:
            if os.path.isdir(name):  # noqa: PTH112
                advice = "give it as a further input, and name its variable here"
                raise InputError(f"{error} To read the folder {name}, {advice}.") from None
            if "." not in name:
                raise
            raise InputError(f"{error} No store or file of that name exists either.") from None
    other = source.open(elsewhere[0])
    try:
        return other.variable(elsewhere[1] or None)
    except InputError as error:
        raise InputError(str(error).replace("with -p variable=NAME", f"as {name}/NAME")) from None


def check_grid(source: Source, main: Variable, other: Variable, *, broadcast: bool = False) -> None:
    """Refuse a variable that does not lie as `main` does. With `broadcast` it may lack dimensions."""
    reordered = list(match_grid(source, main, other, broadcast=broadcast))
    if reordered:
        raise InputError(
            f"{main.name!r} and {other.name!r} are on different grids: their {reordered[0]!r} coordinates are "
            "in different orders. Sort one as the other, for example with xarray's reindex_like."
        )


def coordinates_without(source: Source, variable: Variable, dims: Collection[str]) -> dict[str, Coordinate]:
    """The coordinates that survive when `dims` are consumed."""
    return {name: c for name, c in source.coordinates(variable).items() if not set(c.dims) & set(dims)}


def described(variable: Variable, long_name: str) -> dict[str, Any]:
    """Attributes for a result in the variable's own units."""
    units = {"units": variable.attrs["units"]} if "units" in variable.attrs else {}
    return {"long_name": f"{long_name} of {variable.name}", **units}


def as_list(value: Any) -> Any:
    """Lets a list parameter be given as one item, or as text with commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if np.isscalar(value) else value


def blocks(length: int, values_each: int = 1) -> Iterator[slice]:
    """Cut `length` items into blocks of about `BLOCK_VALUES` values."""
    step = max(1, BLOCK_VALUES // max(1, values_each))
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def wanted_bits(wanted: Collection[str], offered: Sequence[str]) -> int:
    """A kernel's `WANTED` macro: bit i is set where it is to write the i-th statistic."""
    return sum(1 << bit for bit, name in enumerate(offered) if name in wanted)
