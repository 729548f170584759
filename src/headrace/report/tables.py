"""Previews of a table result: its workload's chart, or else its first rows."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace.report.blocks import Panel, Table, counted, packed
from headrace.report.folder import Json
from headrace.storage.writing.arrow_columns import column_values

_BUCKETS = 1000
_SHOWN_ROWS = 20
_SHOWN_COLUMNS = 24
_SHOWN_ITEMS = 4
_CELL_CHARACTERS = 200


def table_preview(path: Path, chart: Json | None, limit_rows: int) -> Panel:
    """A line reads about `limit_rows` rows."""
    paths = sorted(path.glob("*.parquet")) if path.is_dir() else [path]
    if not paths:
        raise FileNotFoundError("the folder holds no Parquet files")
    footers = {own: pq.read_metadata(own) for own in paths}
    rows, schema = sum(footer.num_rows for footer in footers.values()), pq.read_schema(paths[0])
    if rows and chart and all(is_number(schema, chart[axis]) for axis in "xy"):
        return _line(path.name, footers, rows, chart, limit_rows)
    return _first_rows(path.name, paths[0], rows, schema)


def is_number(schema: Any, name: str) -> bool:
    kind = schema.field(name).type if name in schema.names else pa.null()
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def extremes(values: NDArray[Any], bucket: int) -> NDArray[np.intp]:
    """The places of both ends, and of the lowest and the highest value in each bucket, in order.

    A bucket that has nothing but NaN keeps one of them, so the line shows the gap.
    """
    if bucket <= 2:
        return np.arange(len(values))
    finite = np.isfinite(values)
    places = [np.array([0, len(values) - 1])]
    for pick, never in ((np.argmin, np.inf), (np.argmax, -np.inf)):
        own = values if finite.all() else np.where(finite, values, never)
        whole = len(own) // bucket * bucket
        places.append(pick(own[:whole].reshape(-1, bucket), axis=1) + np.arange(0, whole, bucket))
        if whole < len(own):
            places.append(np.array([whole + pick(own[whole:])]))
    return np.unique(np.concatenate(places))


def _line(name: str, footers: dict[Path, Any], rows: int, chart: Json, limit_rows: int) -> Panel:
    bucket, read_rows = math.ceil(rows / _BUCKETS), 0
    xs, ys, bands = [], [], list[list[float]]()
    for path, footer in footers.items():
        with pq.ParquetFile(path, metadata=footer) as file:
            for group in range(footer.num_row_groups):
                if read_rows >= limit_rows:
                    bands += _band(footer.row_group(group), chart)
                    continue
                table = file.read_row_group(group, list({chart["x"], chart["y"]}))
                x, y = (column_values(table[chart[axis]]) for axis in "xy")
                kept = extremes(y, bucket)
                xs.append(x[kept])
                ys.append(y[kept])
                read_rows += len(table)
    caption = f"{counted(rows, 'row')}."
    if bucket > 2:
        caption += f" The line keeps the lowest and the highest value of every {bucket:,}."
    if read_rows < rows:
        caption += f" After row {read_rows:,} a band shows only their range; `headrace report` draws more."
    drawn = {"x": packed(np.concatenate(xs)), "y": packed(np.concatenate(ys)), "bands": bands}
    return Panel(name, caption, chart | drawn | {"kind": "line"})


def _band(group: Any, chart: Json) -> Iterator[list[float]]:
    """A row group's range in x and in y, which its footer tells without any reading."""
    columns = {
        (column := group.column(i)).path_in_schema: column.statistics for i in range(group.num_columns)
    }
    x, y = columns[chart["x"]], columns[chart["y"]]
    if all(own and own.has_min_max and math.isfinite(own.max - own.min) for own in (x, y)):
        yield [x.min, x.max, y.min, y.max]


def _first_rows(name: str, path: Path, rows: int, schema: Any) -> Panel:
    headers = schema.names[:_SHOWN_COLUMNS]
    with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        batch = next(file.iter_batches(_SHOWN_ROWS, columns=headers, use_threads=False), None)
    columns = [[cell_text(value) for value in batch[header]] for header in headers] if batch else []
    caption = f"The first {_SHOWN_ROWS} of {rows:,} rows" if rows > _SHOWN_ROWS else counted(rows, "row")
    if len(headers) < len(schema):
        caption += f", and {len(headers)} of {len(schema)} columns"
    text = [place for place, header in enumerate(headers) if not is_number(schema, header)]
    return Panel(name, f"{caption}.", table=Table(headers, list(zip(*columns, strict=True)), text), wide=True)


def cell_text(scalar: Any) -> str:
    if isinstance(scalar, pa.ListScalar) and scalar.is_valid:
        items = [cell_text(item) for item in scalar.values[:_SHOWN_ITEMS]]
        text = f"[{', '.join(items + ['…'] * (len(scalar) > _SHOWN_ITEMS))}]"
    elif isinstance(value := scalar.as_py(), float):
        text = "NaN" if math.isnan(value) else f"{value:.6g}"
    else:
        text = "" if value is None else str(value)
    return text if len(text) <= _CELL_CHARACTERS else f"{text[:_CELL_CHARACTERS]}…"
