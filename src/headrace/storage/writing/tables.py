"""Table results, as Parquet."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace.storage.writing.arrow_columns import arrow_column
from headrace.storage.writing.durable import replacing, sync, sync_tree, writing
from headrace.workload import BlockTable
from headrace.workload import Columns as Columns

FILE_ROWS = 10**8
"""A longer table is a folder of files, each of about this many rows."""
_GROUP_ROWS = 1 << 20
_GROUP_BYTES = 2 << 20  # Writing a row group takes about five times its size.


def write_table(
    path: Path, blocks: Iterable[Columns], rows: int, about: Mapping[str, Any], temporaries: Path
) -> None:
    """Write blocks of rows in order, one in memory at a time. `about` goes under the metadata key `headrace`."""
    write_arrow_tables(path, arrow_tables(blocks, about), rows, temporaries)


def arrow_tables(blocks: Iterable[Columns], about: Mapping[str, Any]) -> Iterator[Any]:
    """The blocks' rows in order, a few megabytes at a time."""
    metadata = {"headrace": json.dumps(about)}
    return (_as_arrow(block, metadata) for block in _small_blocks(blocks))


def write_arrow_tables(path: Path, tables: Iterable[Any], rows: int, temporaries: Path) -> None:
    """Write tables of one schema in order, as one."""
    groups = _grouped(tables)
    if rows <= FILE_ROWS:
        with replacing(path) as temporary:
            _write_file(temporary, next(groups), groups)
        return
    folder = temporaries / path.name
    with writing(path):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for number, first in enumerate(groups):
            _write_file(folder / f"{number:06}.parquet", first, groups)
        sync_tree(folder)
        shutil.rmtree(path, ignore_errors=True)
        folder.rename(path)
        sync(path.parent)


def _small_blocks(blocks: Iterable[Columns]) -> Iterator[Columns]:
    """Converting and encoding copy a block, so long ones are cut."""
    for block in blocks:
        if isinstance(block, BlockTable):
            yield from _small_blocks(block.blocks())
            continue
        columns = {name: np.asarray(values) for name, values in block.items()}
        rows = max(map(len, columns.values()), default=0)
        size_bytes = sum(values.nbytes for values in columns.values())
        # Arrow finds the type of Python objects from all of them, unless they are text.
        if size_bytes <= _GROUP_BYTES or not all(map(_has_one_type, columns.values())):
            yield columns
            continue
        step = math.ceil(rows * _GROUP_BYTES / size_bytes)
        for start in range(0, rows, step):
            yield {name: values[start : start + step] for name, values in columns.items()}


def _has_one_type(values: NDArray[Any]) -> bool:
    return values.dtype.kind != "O" or all(isinstance(value, str) for value in values)


def _as_arrow(block: Columns, metadata: Mapping[str, str]) -> Any:
    return pa.table({name: arrow_column(values) for name, values in block.items()}, metadata=metadata)


def _write_file(path: Path, first: Any, rest: Iterator[Any]) -> None:
    # Measured floats hardly compress, and frame numbers need no compressor once they are differences.
    plain = [field for field in first.schema if pa.types.is_primitive(field.type)]
    compression = dict.fromkeys(first.column_names, "zstd") | {field.name: "none" for field in plain}
    encoding = {
        field.name: "DELTA_BINARY_PACKED" for field in plain if pa.types.is_signed_integer(field.type)
    }
    options = {"compression": compression, "column_encoding": encoding, "use_dictionary": False}
    with pq.ParquetWriter(path, first.schema, **options) as writer:
        group, rows = first, 0
        while group is not None:
            writer.write_table(group)
            rows += len(group)
            group = next(rest, None) if rows < FILE_ROWS else None


def _grouped(tables: Iterable[Any]) -> Iterator[Any]:
    """Small parts join into row groups of a useful size."""
    waiting, rows, size_bytes = [], 0, 0
    for table in tables:
        waiting.append(table)
        rows, size_bytes = rows + len(table), size_bytes + table.nbytes
        if rows >= min(_GROUP_ROWS, FILE_ROWS) or size_bytes >= _GROUP_BYTES:
            yield pa.concat_tables(waiting)
            waiting, rows, size_bytes = [], 0, 0
    if waiting:
        yield pa.concat_tables(waiting)


class RowReader:
    """Gives stretches of a table in rising order, and holds little more than the stretch."""

    def __init__(self, path: Path, rows: int) -> None:
        import pyarrow.dataset  # It is slow to import, and runs do not need it.

        dataset = pyarrow.dataset.dataset(path)
        if dataset.count_rows() != rows:
            raise ValueError(f"it has {dataset.count_rows()} rows, not {rows}")
        self._batches, self._first = dataset.to_batches(), 0
        self._held = dataset.schema.empty_table()

    def take(self, rows: slice) -> Any:
        while True:
            passed = min(rows.start - self._first, len(self._held))
            self._held, self._first = self._held.slice(passed), self._first + passed
            if self._first + len(self._held) >= rows.stop:
                return self._held.slice(0, rows.stop - rows.start)
            self._held = pa.concat_tables([self._held, pa.Table.from_batches([next(self._batches)])])
