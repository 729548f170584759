"""Opening structure files and selecting atoms through MDAnalysis, with errors that a user can act on."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, require
from headrace.workloads.molecular.periodic import is_periodic

Indices = NDArray[np.int32]
Universe = Any


def mdanalysis(module: str = "") -> ModuleType:
    with quiet():
        return require(f"MDAnalysis.{module}".rstrip("."), "molecular")


@contextmanager
def quiet() -> Iterator[None]:
    """MDAnalysis warns of deprecations and guesses in almost every call; headrace reports those that matter."""
    with warnings.catch_warnings(action="ignore"):
        yield


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")


def existing_file(path: Path, role: str) -> Path:
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"The {role} {path} does not exist. Check the path.")
    return path


def open_universe(path: Path, role: str) -> Universe:
    """The atoms of a file. `role` is what the user gave it as."""
    path, library = existing_file(path, role), mdanalysis()
    try:
        with quiet():
            return library.Universe(str(path))
    except Exception as error:  # its parsers raise whatever they run into
        raise InputError(
            f"Cannot read the {role} {path}: {first_line(error)}. "
            "Give a file that MDAnalysis reads, with its usual extension."
        ) from error


def place(universe: Universe, positions: NDArray[Any], box: NDArray[Any] | None) -> None:
    """Put the atoms where one frame has them, for selections by distance."""
    dimensions = None
    if box is not None and is_periodic(box):
        geometry = mdanalysis("lib.mdamath")
        dimensions = geometry.triclinic_box(*box)
        if np.triu(box, 1).any():  # MDAnalysis knows a box in one orientation only
            positions = positions @ np.linalg.solve(box, geometry.triclinic_vectors(dimensions))
    with quiet():
        universe.load_new(positions[None].astype(np.float32), order="fac", dimensions=dimensions)


def select_atoms(universe: Universe, text: str, parameter: str) -> Indices:
    try:
        with quiet():
            atoms = universe.select_atoms(text)
    except Exception as error:  # a missing attribute is not always a SelectionError
        raise InputError(
            f"Cannot apply {parameter}={text!r}: {first_line(error)}. Write an MDAnalysis selection such as "
            "'name CA', over attributes that the topology has."
        ) from error
    if not len(atoms):
        names = getattr(universe.atoms, "names", ())
        some = f" Its atom names include {', '.join(list(dict.fromkeys(names))[:12])}." if len(names) else ""
        raise InputError(
            f"{parameter}={text!r} selects none of the {len(universe.atoms)} atoms. "
            f"Check it against the topology.{some}"
        )
    return np.asarray(atoms.indices, np.int32)
