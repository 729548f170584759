"""Opening structure files and selecting atoms through MDAnalysis, with errors that a user can act on."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.trajectories.library import cause, mdanalysis, quiet, refusing
from headrace.formats.trajectories.periodic import is_periodic, shortest
from headrace.formats.trajectories.readers import (
    amber,
    dcd,
    dlpoly,
    gromacs,
    gromos,
    h5md,
    lammps_data,
    lammps_dump,
    others,
    pdb,
    xyz,
)
from headrace.formats.trajectories.readers.base import Reader
from headrace.formats.trajectories.recognition import file_format

__all__ = ["Indices", "Universe", "mdanalysis", "open_universe", "place", "quiet", "select_atoms"]

Indices = NDArray[np.int32]

LONGEST_PEPTIDE_BOND_ANGSTROMS = 2.0
Universe = Any

_READERS: dict[str, type[Reader]] = {
    "CIF": pdb.MmcifReader,
    "CONFIG": dlpoly.ConfigReader,
    "DATA": lammps_data.DataReader,
    "DCD": dcd.DcdReader,
    "DMS": others.DesmondReader,
    "FHIAIMS": others.FhiAimsReader,
    "GRO": gromacs.GroReader,
    "GSD": others.HoomdReader,
    "H5MD": h5md.H5mdReader,
    "HISTORY": dlpoly.HistoryReader,
    "INPCRD": amber.RestartReader,
    "ITP": gromacs.GromacsTopologyReader,
    "LAMMPSDUMP": lammps_dump.DumpReader,
    "MMTF": pdb.MmtfReader,
    "NAMDBIN": others.NamdReader,
    "NCDF": amber.NetcdfReader,
    "PDB": pdb.PdbReader,
    "PDBQT": pdb.PdbReader,
    "PQR": pdb.PqrReader,
    "PSF": others.PsfReader,
    "TNG": others.LibraryReader,
    "TOP": amber.PrmtopReader,
    "TRC": gromos.GromosReader,
    "TRJ": amber.MdcrdReader,
    "TRR": gromacs.TrrReader,
    "TRZ": others.TrzReader,
    "TXYZ": xyz.TinkerReader,
    "XPDB": pdb.PdbReader,
    "XTC": gromacs.XtcReader,
    "XYZ": xyz.XyzReader,
}
"""The formats that are not simply read as MDAnalysis reads them."""


def open_reader(path: Path, role: str) -> Reader:
    """The reader for a file's format. `role` is what the user gave the file as, such as "topology"."""
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"The {role} {path} does not exist. Check the path.")
    with refusing(f"Cannot read the {role} {path}", "Check that it is the right file, and copy it again."):
        if not path.stat().st_size:
            raise ValueError("it is empty")
        name = file_format(path)
    if name is None:
        raise InputError(
            f"Cannot read the {role} {path}: neither its name nor its first lines show a format that headrace "
            "reads. Give it its format's usual extension, such as .pdb, .gro or .xyz, or convert it."
        )
    return reader_class(name)(path, name)


def reader_class(format_name: str) -> type[Reader]:
    return _READERS.get(format_name, others.LibraryStructureReader)


def open_universe(path: Path, role: str) -> Universe:
    """The atoms of a file, at the positions of its first frame if it has one.

    Args:
        path: A topology, structure or trajectory.
        role: What the user gave the file as, for error messages.

    Returns:
        An MDAnalysis `Universe`. It has a `trajectory`, of one frame, only if the file holds positions.

    Raises:
        InputError: The file is missing, of no known format, damaged or cut short.

    Example:
        >>> open_universe(Path("md.tpr"), "topology").atoms.masses
    """
    return read_universe(open_reader(path, role), role)


def read_universe(reader: Reader, role: str) -> Universe:
    """As `open_universe`, from a file's reader."""
    library = mdanalysis()
    with refusing(
        f"Cannot read the {role} {reader.path} as {reader.format_name}",
        "Check that it is the right file, and that it is whole.",
    ):
        universe = library.Universe(reader.topology())
        if not len(universe.atoms):
            raise ValueError("it holds no atoms")
        frame = reader.first_frame()
        if frame is not None:
            place(universe, frame.positions, frame.box)
    return universe


def place(universe: Universe, positions: NDArray[Any], box: NDArray[Any] | None) -> None:
    """Put the atoms where one frame has them, for selections by distance."""
    dimensions = None
    if box is not None and is_periodic(box):
        geometry = mdanalysis("lib.mdamath")
        if np.linalg.det(box) < 0:  # the same lattice, which can be turned without mirroring the atoms
            box = -box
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
            f"Cannot apply {parameter}={text!r}: {cause(error)}. Write an MDAnalysis selection such as "
            "'name CA', over attributes that the topology has."
        ) from error
    if not len(atoms):
        raise InputError(
            f"{parameter}={text!r} selects none of the {len(universe.atoms)} atoms. "
            f"Check it against the topology.{_what_there_is(universe, text)}"
        )
    return np.asarray(atoms.indices, np.int32)


def _what_there_is(universe: Universe, text: str) -> str:
    """The topology's values for the keywords that a selection uses, or else its residues' names."""
    used = [word for word in ("segid", "chainID", "resname", "resid", "name") if word in text.split()]
    sentences = []
    for keyword in used or ["resname"]:
        values = list(dict.fromkeys(getattr(universe.atoms, keyword + "s", ())))
        if values and keyword == "resid":
            sentences.append(f" Its resids run from {min(values)} to {max(values)}.")
        elif values:
            # A ligand is rarely among the first residues.
            shown = values[-30:] if keyword == "resname" else values[:12]
            kind = "atom name" if keyword == "name" else keyword
            sentences.append(f" Its {kind}s include {', '.join(shown)}.")
    return "".join(sentences)


def protein_warnings(universe: Universe, text: str) -> list[str]:
    """MDAnalysis knows a protein by its residues' names, so it silently drops modified residues and some caps."""
    has_names = hasattr(universe.atoms, "names") and hasattr(universe.atoms, "resnames")
    if not (has_names and re.search(r"\b(protein|backbone)\b", text)):
        return []
    residues = universe.residues
    in_chain = np.zeros(len(residues), bool)
    in_chain[universe.select_atoms("protein").resindices] = True
    ends = [(int(end), 1) for end in np.flatnonzero(in_chain[:-1] & ~in_chain[1:])]
    ends += [(int(end) + 1, -1) for end in np.flatnonzero(~in_chain[:-1] & in_chain[1:])]
    dropped = set()
    for end, step in ends:
        beyond = end + step
        while 0 <= beyond < len(residues) and not in_chain[beyond]:
            if not _goes_on(residues[beyond - step].atoms, "C" if step > 0 else "N", residues[beyond].atoms):
                break
            dropped.add(residues[beyond].resname)
            beyond += step
    names = " ".join(sorted(dropped - set(re.split(r"[\s()]+", text))))
    warning = (
        f"The selections `protein` and `backbone` leave out the residues named {names}, though they are part of a "
        f"peptide chain. To count them, write `(protein or resname {names})`."
    )
    return [warning] if names else []


def _goes_on(residue: Any, name: str, other: Any) -> bool:
    """Whether the residue's atom of that name is as near to the other residue as a bond."""
    steps = other.positions - residue.positions[residue.names == name][:, None]
    if residue.dimensions is not None:
        steps = shortest(steps, residue.ts.triclinic_dimensions)
    return bool((np.linalg.norm(steps, axis=-1) < LONGEST_PEPTIDE_BOND_ANGSTROMS).any())
