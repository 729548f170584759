"""The columns by which a table names atoms and residues."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.workloads.molecular.toolkit.chemistry import residue_numbers
from headrace.workloads.molecular.toolkit.topology import Topology

RESIDUE_COLUMNS = ("segid", "chainID", "resid", "icode", "resname")
ATOM_COLUMNS = (*RESIDUE_COLUMNS, "name")


class Names:
    """A column is left out where the topology lacks it, and `chainID` and `icode` where they tell nothing apart.

    In a `pattern`, `{}` stands for `resid` and the like.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology

    def of_atoms(self, atoms: NDArray[Any], pattern: str = "{}") -> dict[str, NDArray[Any]]:
        return {
            pattern.format(name): _as_column(values[atoms], name) for name, values in self._per_atom.items()
        }

    def of_residues(self, residues: NDArray[Any], pattern: str = "{}") -> dict[str, NDArray[Any]]:
        return {pattern.format(name): values[residues] for name, values in self._per_residue.items()}

    @cached_property
    def _per_atom(self) -> dict[str, NDArray[Any]]:
        stored = {name: self._topology.per_atom(name + "s") for name in ATOM_COLUMNS}
        chains, segids, icodes = stored["chainID"], stored["segid"], stored["icode"]
        if chains is not None:
            same_segment = True if segids is None else segids[1:] == segids[:-1]
            stored["chainID"] = chains if ((chains[1:] != chains[:-1]) & same_segment).any() else None
        if icodes is not None and (icodes == icodes[0]).all():
            stored["icode"] = None
        return {name: values for name, values in stored.items() if values is not None}

    @cached_property
    def _per_residue(self) -> dict[str, NDArray[Any]]:
        stored = self._topology.per_atom("resindices")
        if stored is None:
            return {}
        heads = np.unique(residue_numbers(stored), return_index=True)[1]
        return {name: values for name, values in self.of_atoms(heads).items() if name in RESIDUE_COLUMNS}


def _as_column(values: NDArray[Any], name: str) -> NDArray[Any]:
    """NumPy cannot tell the width of its variable-length strings without going through Python's."""
    if name == "resid":
        return values.astype(np.int64)
    return values if values.dtype.kind == "U" else np.array(values.tolist(), str)
