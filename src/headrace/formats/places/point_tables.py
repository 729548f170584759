"""Reading a table of records as spreadsheets, R and GBIF save it."""

import csv
import gzip
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.places.vectors import Warn
from headrace.formats.text import UTF_8, decode_text, encoding_warning
from headrace.units import GiB, MiB, format_bytes

MOST_BYTES = 2 * GiB
"""Of text. GBIF's simple format takes about 0.5 KB a record."""
MISSING = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "\\N")

_ENCODING_ADVICE = "Save it as CSV UTF-8, or name its encoding, as with -p encoding=cp1251."
_DELIMITERS = "\t;,|"
_PREAMBLE = re.compile(r'(?:[ \t,;]*[\r\n]+|# [^\r\n]*[\r\n]+)*(?:"?sep=(.)"?[\r\n]+)?')
_WHOLE = r"^(0|-?[1-9]\d{0,17})$"
_DECIMAL = r"^[+-]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+|\d(\.\d+)?[eE][+-]\d+)$"
"""Codes such as 007, 1E5 and those of many digits are not numbers."""
_NUMBERING = r"^\d{1,4}\.\d{1,3}$"
_QUOTED = r'^"([^"]|"")*"$'


def table_in_zip(path: Path) -> str | None:
    """The member that holds the records of a GBIF download, or else the only text table."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    tables = [name for name in names if name.lower().endswith((".csv", ".tsv"))]
    return "occurrence.txt" if "occurrence.txt" in names else tables[0] if len(tables) == 1 else None


def read_table(path: Path, encoding: str | None, warn: Warn) -> dict[str, NDArray[Any]]:
    """Columns of numbers where every cell is one, and else of text. Rows that are wholly empty are left out."""
    text = _text(path, encoding, warn)
    preamble = _PREAMBLE.match(text)
    assert preamble
    header = re.compile(r'(?:"[^"]*"|[^\r\n])*').match(text, preamble.end())
    if not header or not text[header.end() :].strip():
        raise InputError(f"{path} holds no points. It needs a header, and a row for each point.")
    outside_quotes = re.sub(r'"[^"]*"', "", header[0])
    delimiter = preamble[1] or next((each for each in _DELIMITERS if each in outside_quotes), ",")
    titles = [title.strip() for title in next(csv.reader([header[0]], delimiter=delimiter))]
    content = text[header.end() :].encode()
    del text, preamble, header
    cells = _cells(path, content, delimiter, titles)
    is_filled = [pc.not_equal(column, "") for column in cells]
    is_used = np.logical_or.reduce([each.to_numpy() for each in is_filled])
    columns: dict[str, NDArray[Any]] = {}
    for number, (title, column) in enumerate(zip(titles, cells, strict=True), 1):
        if title or pc.any(is_filled[number - 1]).as_py():
            name = title if title and title not in columns else f"{title or 'column'}_{number}"
            columns[name] = _typed(column.filter(is_used), has_decimal_commas=delimiter == ";")
    return columns


def _text(path: Path, encoding: str | None, warn: Warn) -> str:
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive, archive.open(str(table_in_zip(path))) as member:
                content = member.read(MOST_BYTES + 1)
        elif path.suffix.lower() == ".gz":
            with gzip.open(path) as file:
                content = b"".join(_limited(file))
        else:
            _check_size(path, path.stat().st_size)
            content = path.read_bytes()
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    _check_size(path, len(content))
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old Excel workbook. Save it as .xlsx or as CSV.")
    if encoding is None:
        text, found = decode_text(content, path, _ENCODING_ADVICE)
        if found != UTF_8:
            warn(encoding_warning(path, found, _ENCODING_ADVICE))
        return text
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as {encoding}: {error}. {_ENCODING_ADVICE}") from error


def _limited(file: Any) -> list[bytes]:
    return [file.read(64 * MiB) for _ in range(MOST_BYTES // (64 * MiB) + 1)]


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MOST_BYTES:
        raise InputError(
            f"{path} holds over {format_bytes(MOST_BYTES)} of text, the limit. Drop columns, or split the file."
        )


def _cells(path: Path, content: bytes, delimiter: str, titles: list[str]) -> list[Any]:
    """Each column's text. Between tabs a quote is usually just a character, as it always is in GBIF's files."""
    if delimiter == "\t":
        cells = _parsed(content, delimiter, len(titles), quoted=False)
        if not isinstance(cells, str):
            return cells if "gbifID" in titles else list(map(_unquoted, cells))
    cells = _parsed(content, delimiter, len(titles), quoted=True)
    if isinstance(cells, str):
        raise InputError(
            f"{path} {cells}. Its first row is {delimiter.join(titles)[:80]!r}: if that is a title, delete it. "
            f"Otherwise give each row a cell for each name, put text that holds {delimiter!r} in quotes, and close "
            "every quote. R's write.table needs row.names = FALSE."
        )
    if content.count(b'"') % 2 and any(pc.any(pc.match_substring(each, "\n")).as_py() for each in cells):
        raise InputError(f"{path} has a quote that is never closed, which hides the rows after it. Close it.")
    return cells


def _parsed(content: bytes, delimiter: str, count: int, *, quoted: bool) -> list[Any] | str:
    """The columns, or what is wrong with the rows."""
    names, faults = list(map(str, range(count))), []

    def note(row: Any) -> str:
        if not row.text.strip(f" {delimiter}"):
            return "skip"
        faults.append(f"has {row.actual_columns} cells, not {count}, in the row {row.text[:80]!r}")
        return "error"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=16 * MiB),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                invalid_row_handler=note,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        return faults[0] if faults else f"cannot be read as a table ({error!s:.100})"
    return list(table.columns)


def _unquoted(cells: Any) -> Any:
    inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, _QUOTED), inner, cells)


def _typed(cells: Any, *, has_decimal_commas: bool) -> NDArray[Any]:
    trimmed = pc.utf8_trim_whitespace(cells)
    given = pc.if_else(pc.is_in(trimmed, pa.array(MISSING)), None, trimmed)
    given = pc.replace_substring(given, ",", ".") if has_decimal_commas else given
    if not given.null_count and pc.all(pc.match_substring_regex(given, _WHOLE)).as_py():
        return np.asarray(given.cast(pa.int64()))
    if pc.all(pc.match_substring_regex(given, _DECIMAL)).as_py() and not _is_numbering(given):
        return np.asarray(given.cast(pa.float64()))
    return np.asarray(cells, object)


def _is_numbering(cells: Any) -> bool:
    """Whether they count as plots do, where 1.10 comes after 1.9. As numbers, 1.1 and 1.10 would be one plot."""
    if not pc.all(pc.match_substring_regex(cells, _NUMBERING)).as_py():
        return False
    return len(pc.unique(cells)) > len(pc.unique(cells.cast(pa.float64())))
