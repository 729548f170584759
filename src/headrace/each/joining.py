"""The stores' tables as one, under a leading column `store`."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.each.records import has_record, read_table
from headrace.errors import StorageError
from headrace.storage.writing.arrow_columns import arrow_column
from headrace.storage.writing.tables import RowReader, write_arrow_tables
from headrace.units import MiB

STORE_COLUMN = "store"
_HELD_BYTES = 32 * MiB
"""Of the tables in records, so much stays in memory between looking at their columns and writing them."""


def join_tables(path: Path, by_store: Mapping[str, Path], temporaries: Path) -> Counter[str]:
    """Write the tables one after another, a row group at a time. A column that a store lacks is null there.

    `by_store` has each store's folder, whose table has the name of `path`. Gives the number of rows of each store.
    """
    try:
        rows, groups = _labelled_groups(path, by_store)
        write_arrow_tables(path, groups, rows.total(), temporaries)
    except (OSError, pa.ArrowException) as error:
        raise StorageError(
            f"Cannot join the stores' tables into {path}: {error}. Run unlike stores into folders of their own."
        ) from error
    return rows


def tables_are_joined(path: Path, by_store: Mapping[str, Path]) -> bool:
    """Whether the table at `path` has the values that joining these would give."""
    try:
        rows, groups = _labelled_groups(path, by_store)
        reader, start = RowReader(path, rows.total()), 0
        for group in groups:
            stored = reader.take(slice(start, start + len(group)))
            start += len(group)
            if not all(_are_equal(stored[name], group[name]) for name in group.column_names):
                return False
    except (OSError, KeyError, ValueError, pa.ArrowException):
        return False
    return True


def _are_equal(stored: Any, expected: Any) -> bool:
    """To Arrow, NaN differs from itself."""
    return bool(stored.equals(expected)) or repr(stored.to_pylist()) == repr(expected.to_pylist())


class _Piece(NamedTuple):
    """Some rows of one store, of which only the form is in memory."""

    schema: Any
    rows: int
    groups: Callable[[], Iterable[Any]]


def _labelled_groups(path: Path, by_store: Mapping[str, Path]) -> tuple[Counter[str], Iterator[Any]]:
    pieces, rows, room_bytes = [], Counter[str](), _HELD_BYTES
    for name, folder in by_store.items():
        if has_record(folder):
            table = read_table(folder, path.name)
            room_bytes -= table.get_total_buffer_size()
            read = functools.partial(_recorded, folder, path.name, table if room_bytes > 0 else None)
            pieces.append((name, _Piece(table.schema, len(table), read)))
        else:
            pieces += [(name, _piece_in(file)) for file in _files(folder / path.name)]
    schema = _joined_schema([piece.schema for _, piece in pieces], path)
    for name, piece in pieces:
        rows[name] += piece.rows

    def groups() -> Iterator[Any]:
        if not rows.total():
            yield schema.empty_table()
        for name, piece in pieces:
            label = arrow_column(np.array([name], object))
            for group in piece.groups() if piece.rows else ():
                yield _labelled(group, label, schema)

    return rows, groups()


def _recorded(folder: Path, name: str, held: Any) -> list[Any]:
    return [read_table(folder, name) if held is None else held]


def _files(table: Path) -> list[Path]:
    return sorted(table.glob("*.parquet")) if table.is_dir() else [table]


def _piece_in(file: Path) -> _Piece:
    footer = pq.read_metadata(file)

    def groups() -> Iterator[Any]:
        with pq.ParquetFile(file, metadata=footer) as opened:
            for group in range(footer.num_row_groups):
                yield opened.read_row_group(group, use_threads=False)

    return _Piece(footer.schema.to_arrow_schema(), footer.num_rows, groups)


def _joined_schema(schemas: list[Any], path: Path) -> Any:
    """Its note keeps what is the same for every store. Lists of unlike lengths lose their fixed length."""
    notes = [json.loads(schema.metadata[b"headrace"]) for schema in schemas]
    note = {key: value for key, value in notes[0].items() if all(other.get(key) == value for other in notes)}
    fields = list(pa.unify_schemas(schemas, promote_options="permissive"))
    if any(field.name == STORE_COLUMN for field in fields):
        raise StorageError(
            f"The table {path.name} has a column named {STORE_COLUMN!r}, which `each` needs. Rename that column."
        )
    return pa.schema([(STORE_COLUMN, pa.string()), *fields], {"headrace": json.dumps(note)})


def _labelled(table: Any, label: Any, schema: Any) -> Any:
    columns = [pa.repeat(label[0], len(table))]
    for field in list(schema)[1:]:
        column = table[field.name] if field.name in table.column_names else pa.nulls(len(table), field.type)
        columns.append(column if column.type == field.type else column.cast(field.type))
    return pa.Table.from_arrays(columns, schema=schema)
