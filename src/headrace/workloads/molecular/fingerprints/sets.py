"""Fingerprints as a search meets them: the library in a store, and queries in any form."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.compounds.columns import Columns
from headrace.formats.compounds.files import CompoundFile, open_compounds
from headrace.formats.compounds.fingerprints import COMPUTABLE, MOST_BITS, Kind
from headrace.formats.compounds.library import FINGERPRINTS, IDS, SMILES
from headrace.formats.compounds.records import convert
from headrace.source import Source, Variable

QUAD_BYTES = 16
"""A GPU reads fingerprints in pieces of this size."""
MOST_HITS = 50_000_000
"""Queries times k. Every batch in flight holds that many scores and rows."""

_ID_BYTES, _SMILES_BYTES = 48, 80  # a row and an id of about 20 characters, and a SMILES of about 60
_SOURCE_ADVICE = (
    "Leave that parameter out. For a library of molecule files, give it as a source option: -s radius=3."
)
_PACKING_ADVICE = "Pack rows of bits with numpy.packbits(bits, axis=1, bitorder='little')."


@dataclass(frozen=True)
class Stored:
    """The fingerprints of a store, not yet read."""

    source: Source
    fingerprints: Variable
    ids: Variable | None
    kind: Kind

    @classmethod
    def find(cls, source: Source, name: str | None = None) -> "Stored":
        variable = source.variable(name or (FINGERPRINTS if FINGERPRINTS in source else None))
        _check_packed(f"{variable.name!r} in {source.location}", variable.dtype, variable.shape)
        ids_name = "".join(variable.name.rpartition("/")[:2]) + IDS
        ids = source.variable(ids_name) if ids_name in source else None
        if ids is not None and ids.shape != variable.shape[:1]:
            raise InputError(
                f"{source.location} has {variable.shape[0]} fingerprints, but its ids have shape {ids.shape}. "
                "Store one id for each fingerprint, or none."
            )
        return cls(source, variable.named("row", "byte"), ids, Kind.recorded(variable.attrs))

    def refuse_if_empty(self) -> None:
        if not self.fingerprints.shape[0]:
            raise InputError(
                f"{self.source.location} holds no fingerprints. Import some with `headrace import molecules`."
            )

    def read_ids(self, rows: NDArray[np.int64]) -> NDArray[Any] | None:
        return None if self.ids is None else self.read_labels(self.ids, rows)

    @property
    def label_bytes(self) -> int:
        """What a table holds for each compound that it names. Those that RDKit read have a SMILES too."""
        return (self.ids is not None) * _ID_BYTES + ("rdkit" in self.fingerprints.attrs) * _SMILES_BYTES

    def labels(self) -> dict[str, Variable]:
        """The arrays that name the compounds, by column. Ask in `finish`: the SMILES are no part of a job."""
        name = "".join(self.fingerprints.name.rpartition("/")[:2]) + SMILES
        smiles = self.source.variable(name) if name in self.source else None
        if smiles is not None and smiles.shape != self.fingerprints.shape[:1]:
            self.source.warn(
                f"{name!r} has shape {smiles.shape}, not one entry for each compound, and is left out."
            )
            smiles = None
        return {
            column: array for column, array in (("id", self.ids), ("smiles", smiles)) if array is not None
        }

    def read_labels(self, variable: Variable, rows: NDArray[np.int64]) -> NDArray[Any]:
        distinct, places = np.unique(rows, return_inverse=True)
        if not len(distinct):
            labels = np.empty(0, variable.dtype)
        elif distinct[-1] - distinct[0] < len(distinct):
            labels = self.source.read(variable, slice(int(distinct[0]), int(distinct[-1]) + 1))
        else:
            labels = self.source.read(variable, (distinct,))
        if labels.dtype.kind == "S":
            labels = np.char.decode(labels, "utf-8", "replace")
        return (labels if labels.dtype.kind in "iuf" else labels.astype(object))[places]


def padded(fingerprints: NDArray[np.uint8], multiple_bytes: int) -> NDArray[np.uint8]:
    """C-contiguous fingerprints, with zeros added up to a multiple of the given width."""
    spare = -fingerprints.shape[1] % multiple_bytes
    return np.ascontiguousarray(np.pad(fingerprints, ((0, 0), (0, spare))) if spare else fingerprints)


@dataclass(frozen=True)
class Queries:
    fingerprints: NDArray[np.uint8]
    ids: NDArray[Any] | None
    kind: Kind
    is_revised: bool = False
    """Whether the first release may have read other queries from the same file. See `Plan.revision`."""


def load_queries(where: Path | str, library: Stored, asked: Kind) -> Queries:
    """Read queries, and refuse those that cannot be compared with the library. Warnings go to its source."""
    _check_kinds("The fingerprints asked for", asked, library, _SOURCE_ADVICE)
    if isinstance(where, str) or where.is_dir() or where.suffix.lower() == ".zip":
        queries = _from_store(Stored.find(library.source.open(str(where))))
    elif where.suffix.lower() == ".npy":
        queries = _from_npy(where)
    else:
        with open_compounds(where, Columns()) as file:
            queries = _from_text(where, file, library, asked)
    (count, row_bytes), library_bytes = queries.fingerprints.shape, library.fingerprints.shape[1]
    if not count:
        raise InputError(f"{where} holds no queries. Give at least one.")
    _check_kinds(
        f"The queries in {where}", queries.kind, library, "Give SMILES, which are fingerprinted to match."
    )
    if row_bytes != library_bytes:
        unpacked = math.ceil(row_bytes / 8) == library_bytes and queries.fingerprints.max() <= 1
        raise InputError(
            f"The queries in {where} are {row_bytes} bytes wide ({8 * row_bytes} bits), but the fingerprints in "
            f"{library.source.location} are {library_bytes} ({8 * library_bytes} bits). "
            + (_PACKING_ADVICE if unpacked else "Make the queries as the library was made.")
        )
    return queries


def _check_kinds(subject: str, kind: Kind, library: Stored, advice: str) -> None:
    if not kind.agrees(library.kind):
        computable = library.kind.name in COMPUTABLE
        raise InputError(
            f"{subject} are {kind}, but those in {library.source.location} are {library.kind}. "
            + (advice if computable else "Use the library's kind.")
        )


def _check_packed(subject: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    if dtype != np.uint8 or len(shape) != 2 or not 1 <= shape[1] <= MOST_BITS // 8:
        raise InputError(
            f"{subject} is {dtype} of shape {shape}, but fingerprints are uint8 of shape (compounds, bytes), "
            f"with 1 to {MOST_BITS // 8} bytes. {_PACKING_ADVICE}"
        )


def _from_store(stored: Stored) -> Queries:
    count = stored.fingerprints.shape[0]
    if count > MOST_HITS:
        raise InputError(
            f"{stored.source.location} holds {count:,} queries, and at most {MOST_HITS:,} fit in one search. "
            "Give the larger set as the store."
        )
    return Queries(stored.source.read(stored.fingerprints), stored.read_ids(np.arange(count)), stored.kind)


def _from_npy(path: Path) -> Queries:
    try:
        with path.open("rb") as file:
            fingerprints = np.atleast_2d(np.lib.format.read_array(file, allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {error}. Save packed uint8 rows with numpy.save.") from None
    _check_packed(str(path), fingerprints.dtype, fingerprints.shape)
    return Queries(fingerprints, None, Kind())


def _from_text(path: Path, file: CompoundFile, library: Stored, asked: Kind) -> Queries:
    if file.notation == "fps":
        kind = file.kind
        converted = convert(list(file.records), "fps", kind.filling(file.row_bytes or 1))
    else:
        kind = _kind_for_molecules(path, library, asked)
        converted = convert(list(file.records), file.notation, kind)
    # Leaving a query out would renumber those after it.
    rejections = converted.rejections
    if rejections:
        others = f" and {len(rejections) - 1} more like it" if len(rejections) > 1 else ""
        line, _, reason = rejections[0]
        raise InputError(
            f"{path}, line {line}: {reason}. Mend or remove this query{others}. Or give a store as the queries: "
            "`headrace import molecules` leaves out what it cannot read."
        )
    for warning in (*file.findings.record_warnings, *file.findings.name_warnings):
        library.source.warn(warning)
    return Queries(converted.fingerprints, np.array(converted.ids, object), kind, file.findings.is_revised)


def _kind_for_molecules(path: Path, library: Stored, asked: Kind) -> Kind:
    known = library.kind | asked
    if known.name not in (None, *COMPUTABLE):
        raise InputError(
            f"The fingerprints in {library.source.location} are {library.kind}, which headrace cannot compute "
            f"for the molecules in {path}. Give queries as an FPS file from the program that made the library."
        )
    row_bytes = library.fingerprints.shape[1]
    # A width that is no power of two belongs to structural keys, for which Morgan would be a wrong guess.
    if known.name is None and row_bytes.bit_count() != 1:
        raise InputError(
            f"{library.source.location} does not record its kind of fingerprint, and {row_bytes} bytes is no usual "
            f"width for morgan. Set the parameter fingerprint, or give the queries in {path} as FPS or .npy."
        )
    kind = known.filling(row_bytes).with_defaults()
    if known.name is None:
        library.source.warn(
            f"{library.source.location} does not record its kind of fingerprint, so the queries are taken as "
            f"{kind}. If that is wrong, the scores mean nothing: set the parameters fingerprint and radius."
        )
    return kind
