"""A table as a CSV file in which a spreadsheet finds no formula and changes no text."""

import codecs
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

MOST_SPREADSHEET_ROWS = 1_048_575
"""Excel's and LibreOffice's limit, less the header."""

_FORMULA = r"^[\s\x{00A0}\x{FEFF}]*[=+\-@＝＋－＠]|^[\t\r]"  # noqa: RUF001
_NUMBER_THAT_CHANGES = r"^(0\d+|\d{16,}|\d+(\.\d+)?[eE][+-]?\d+)$"
"""A spreadsheet drops leading zeros, keeps 15 digits, and reads a code such as 1E5 as a power of ten."""
_MARKED = f"{_FORMULA}|{_NUMBER_THAT_CHANGES}"

Batches = Callable[[Sequence[str]], Iterator[Any]]
"""Reads the named columns from the start, as Arrow record batches."""


def write_csv(
    schema: Any, batches: Batches, path: Path, *, plain: bool, advance: Callable[[int], None]
) -> dict[str, Any]:
    """Unless `plain`, it has the byte order mark by which Excel knows UTF-8, and risky text gets an apostrophe."""
    times = {field.name: _time_type(field, batches) for field in schema if pa.types.is_timestamp(field.type)}
    marked_columns: dict[str, None] = {}

    def converted(batch: Any) -> Any:
        names, columns = [], []
        for field, stored in zip(batch.schema, batch.columns, strict=True):
            for name, column in _flat(field.name, stored.cast(times.get(field.name, field.type))):
                safe = column if plain else _as_text(column)
                if safe is not column:
                    marked_columns[name] = None
                names.append(name)
                columns.append(safe)
        return pa.record_batch(columns, names if plain else _as_text(pa.array(names)).to_pylist())

    empty, rows = converted(pa.RecordBatch.from_pylist([], schema)), 0
    with path.open("wb") as file:
        file.write(b"" if plain else codecs.BOM_UTF8)
        with pyarrow.csv.CSVWriter(file, empty.schema) as writer:
            for batch in batches(schema.names):
                writer.write_batch(converted(batch))
                rows += len(batch)
                advance(len(batch))
    warnings = []
    if marked_columns:
        warnings.append(
            f"Some text in {', '.join(map(repr, marked_columns))} got a leading apostrophe, or a spreadsheet "
            "would take it for a formula or a number. --plain leaves text as it is, for R or pandas."
        )
    if rows > MOST_SPREADSHEET_ROWS and not plain:
        warnings.append(
            f"The table has {rows:,} rows, and a spreadsheet opens only {MOST_SPREADSHEET_ROWS:,}."
        )
    return {"rows": rows, "columns": empty.schema.names, "warnings": warnings}


def _time_type(field: Any, batches: Batches) -> Any:
    """Days or whole seconds where that loses nothing, since spreadsheets know those forms."""
    units = {"day": pa.date32(), "second": pa.timestamp("s", field.type.tz)}
    for batch in batches([field.name]):
        times = batch.column(0)
        units = {
            unit: kind for unit, kind in units.items() if pc.floor_temporal(times, unit=unit).equals(times)
        }
    return next(iter(units.values()), field.type)


def _flat(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    """A list of fixed length becomes a column for each item, and NaN becomes an empty cell."""
    kind = column.type
    if pa.types.is_fixed_size_list(kind):
        for place in range(kind.list_size):
            yield from _flat(f"{name}_{place}", pc.list_element(column, place))
    elif pa.types.is_dictionary(kind):
        yield from _flat(name, column.dictionary_decode())
    elif pa.types.is_floating(kind):
        column = column.cast(pa.float32()) if pa.types.is_float16(kind) else column
        yield name, pc.if_else(pc.is_nan(column), None, column)
    elif pa.types.is_nested(kind) or pa.types.is_binary(kind):
        items = column.to_pylist()
        texts = [None if item is None else json.dumps(item, default=str) for item in items]
        yield name, pa.array(texts, pa.string())
    else:
        yield name, column


def _as_text(column: Any) -> Any:
    """The column itself, if none of its cells needs an apostrophe."""
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    is_risky = pc.match_substring_regex(column, _MARKED)
    if not pc.any(is_risky).as_py():
        return column
    return pc.if_else(is_risky, pc.utf8_replace_slice(column, 0, 0, "'"), column)
