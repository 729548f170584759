"""The stores' tables as one, under a leading column `store`."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import StorageError
from headrace.storage.writing.arrow_columns import arrow_column
from headrace.storage.writing.tables import RowReader, write_arrow_tables

STORE_COLUMN = "store"


def join_tables(path: Path, by_store: Mapping[str, Path], temporaries: Path) -> Counter[str]:
    """Write the tables one after another, a row group at a time. A column that a store lacks is null there.

    Gives the number of rows of each store.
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


def _labelled_groups(path: Path, by_store: Mapping[str, Path]) -> tuple[Counter[str], Iterator[Any]]:
    files = [
        (name, file, pq.read_metadata(file)) for name, table in by_store.items() for file in _files(table)
    ]
    schema = _joined_schema([footer.schema.to_arrow_schema() for _, _, footer in files], path)
    rows: Counter[str] = Counter()
    for name, _, footer in files:
        rows[name] += footer.num_rows

    def groups() -> Iterator[Any]:
        if not any(footer.num_row_groups for _, _, footer in files):
            yield schema.empty_table()
        for name, file, footer in files:
            label = arrow_column(np.array([name], object))
            with pq.ParquetFile(file, metadata=footer) as opened:
                for group in range(footer.num_row_groups):
                    yield _labelled(opened.read_row_group(group, use_threads=False), label, schema)

    return rows, groups()


def _files(table: Path) -> list[Path]:
    return sorted(table.glob("*.parquet")) if table.is_dir() else [table]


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
