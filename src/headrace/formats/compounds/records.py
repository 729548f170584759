"""The entries of a compound file, and their way to fingerprints."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import require
from headrace.formats.compounds.fingerprints import Kind, fingerprinter

Notation = Literal["smiles", "sdf", "mol2", "fps"]

_SHOWN_CHARACTERS = 80
_WORD_CHARACTERS = 8
_SMILES_START = re.compile(r"[BCNOPSFIbcnops*\[]")


class Line(NamedTuple):
    number: int
    text: str


class Record(NamedTuple):
    line: int
    """Where it starts, from 1."""
    text: str
    """A SMILES, a mol block or hexadecimal digits."""
    id: str
    fault: str | None = None
    """Why the record cannot be used, where its place in the file already shows that."""


@dataclass
class Findings:
    """What reading a file showed, beside its records."""

    name_warnings: list[str] = field(default_factory=list)
    record_warnings: list[str] = field(default_factory=list)
    is_revised: bool = False
    """Whether the first release may have read other compounds from this file. See `Plan.revision`."""

    def warn_of_names(self, warning: str) -> None:
        if warning not in self.name_warnings:
            self.name_warnings.append(warning)


class Rejection(NamedTuple):
    line: int
    id: str
    reason: str


@dataclass(frozen=True)
class Converted:
    fingerprints: NDArray[np.uint8]
    ids: list[str]
    smiles: list[str]
    """As the file wrote them, or as RDKit writes a mol block's molecule. They are empty for FPS."""
    rejections: list[Rejection]


class _UnusableError(Exception):
    """Why one record gives no fingerprint."""


def convert(records: Sequence[Record], notation: Notation, kind: Kind) -> Converted:
    """The fingerprints of the usable records, in order, and a reason for each of the rest."""
    packed, ids, smiles, rejections = bytearray(), [], [], []
    fingerprint = _converter(notation, kind)
    with contextlib.nullcontext() if notation == "fps" else _without_logs():
        for record in records:
            if record.fault:
                rejections.append(Rejection(record.line, record.id, record.fault))
                continue
            try:
                bits, structure = fingerprint(record.text)
                packed += bits
                ids.append(record.id)
                smiles.append(structure)
            except (_UnusableError, ValueError, RuntimeError) as error:  # RDKit raises the latter two
                rejections.append(Rejection(record.line, record.id, " ".join(str(error).split())))
    return Converted(np.frombuffer(packed, np.uint8).reshape(-1, kind.row_bytes), ids, smiles, rejections)


def is_smiles(text: str) -> bool:
    """Whether the syntax is right. Words such as "no" have that too, so short texts must also be molecules."""
    if not _SMILES_START.match(text):
        return False
    with _without_logs():
        return _parse_smiles(text, sanitize=len(text) <= _WORD_CHARACTERS) is not None


def _without_logs() -> Any:
    return require("rdkit.rdBase", "molecular").BlockLogs()


def _converter(notation: Notation, kind: Kind) -> Callable[[str], tuple[bytes, str]]:
    """What gives a record's fingerprint and its SMILES."""
    if notation == "fps":
        return lambda text: (_from_hex(text, kind), "")
    fingerprint, chem = fingerprinter(kind), require("rdkit.Chem", "molecular")

    def convert_one(text: str) -> tuple[bytes, str]:
        molecule = _molecule(text, notation)
        return fingerprint(molecule), text if notation == "smiles" else chem.MolToSmiles(molecule)

    return convert_one


def _from_hex(text: str, kind: Kind) -> bytes:
    try:
        packed = bytes.fromhex(text)
    except ValueError:
        raise _UnusableError(f"{_shown(text)} is not whole bytes in hexadecimal") from None
    if len(packed) != kind.row_bytes:
        raise _UnusableError(
            f"the fingerprint has {len(packed)} bytes, but {kind.bits} bits take {kind.row_bytes}"
        )
    if int.from_bytes(packed, "little") >> (kind.bits or 0):
        raise _UnusableError(f"a bit is set beyond the fingerprint's {kind.bits}")
    return packed


def _parse_smiles(text: str, *, sanitize: bool) -> Any:
    chem = require("rdkit.Chem", "molecular")
    options = chem.SmilesParserParams()
    options.sanitize = options.removeHs = sanitize
    options.parseName = False
    # RDKit stops at a character beyond ASCII, and would take what came before for the whole molecule.
    return chem.MolFromSmiles(text, options) if text.isascii() and text.isprintable() else None


def _molecule(text: str, notation: Notation) -> Any:
    chem = require("rdkit.Chem", "molecular")
    parse = {"smiles": _parse_smiles, "sdf": chem.MolFromMolBlock, "mol2": chem.MolFromMol2Block}[notation]
    if not text:
        raise _UnusableError("the SMILES is missing")
    molecule = parse(text, sanitize=True)
    if molecule is None:
        unchecked = parse(text, sanitize=False)
        if unchecked is not None:
            chem.SanitizeMol(unchecked)  # This raises with the chemical reason.
        reasons = {
            "smiles": f"{_shown(text)} is not SMILES",
            "sdf": "not a valid mol block",
            "mol2": "the MOL2 block is cut short, or has atom types that RDKit does not accept",
        }
        raise _UnusableError(reasons[notation])
    if not molecule.GetNumAtoms():
        raise _UnusableError("the molecule has no atoms")
    # MOL2 gives no charges or counts of hydrogens. Without the atoms, RDKit makes radicals and ions.
    if notation == "mol2" and any(_is_carbon_radical(atom) for atom in molecule.GetAtoms()):
        raise _UnusableError("the molecule lacks hydrogens, which MOL2 needs to show what it is")
    return molecule


def _is_carbon_radical(atom: Any) -> bool:
    return bool(atom.GetSymbol() == "C" and atom.GetNumRadicalElectrons())


def _shown(text: str) -> str:
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")
