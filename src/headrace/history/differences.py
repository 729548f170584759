"""How far the results of two runs lie apart. They are read a block at a time."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from numpy.typing import NDArray

from headrace.report.folder import Folder, Json
from headrace.tuning.timing.consistency import largest_difference
from headrace.units import GiB, format_bytes

MOST_BYTES = 4 * GiB
"""Of one result, decoded. Of a larger one the start is compared, and the answer says so."""
_BLOCK_VALUES = 1 << 20

_Pair = tuple[str, NDArray[Any], NDArray[Any]]


class _UnlikeError(Exception):
    """The two results have no values that correspond."""


def compare_results(first: Folder, second: Folder) -> dict[str, Json]:
    """For each result, `equal`, a `text`, and each column's or array's `max_error`: None where that is no number."""
    names = [_result_names(folder) for folder in (first, second)]
    found = {}
    for name in dict.fromkeys(names[0] + names[1]):
        if name not in names[0] or name not in names[1]:
            found[name] = _unknown(f"only in the {'first' if name in names[0] else 'second'}")
        elif first.url or second.url:
            found[name] = _unknown("not compared, since it lies in a bucket")
        else:
            try:
                found[name] = _compare(first.path / name, second.path / name)
            except _UnlikeError as error:
                found[name] = {"equal": False, "max_error": {}, "text": str(error)}
            except (OSError, ValueError, RuntimeError, pa.ArrowException) as error:
                found[name] = _unknown(f"cannot be read: {error}")
    return found


def _unknown(text: str) -> Json:
    return {"equal": None, "max_error": {}, "text": text}


def _result_names(folder: Folder) -> list[str]:
    card = folder.run
    if card.get("status") != "complete" and not card.get("joined"):
        return []
    names = [Path(name).name for workload in card["workloads"] for name in workload["results"]]
    if "stores" not in card:
        return names
    tables = [name for name in names if name.endswith(".parquet")]
    done = [store["folder"] for store in card["stores"] if store["status"] == "complete"]
    return tables + [f"{store}/{name}" for store in done for name in names if name not in tables]


def _compare(first: Path, second: Path) -> Json:
    if first.suffix not in (".parquet", ".zarr"):
        return _unknown("this kind of result cannot be compared")
    pairs = _table_pairs(first, second) if first.suffix == ".parquet" else _array_pairs(first, second)
    errors: dict[str, float] = {}
    compared_bytes = 0
    for name, ours, theirs in pairs:
        error = largest_difference(ours, theirs) if ours.shape == theirs.shape else math.inf
        errors[name] = max(errors.get(name, 0.0), error)
        compared_bytes += ours.nbytes
        if compared_bytes > MOST_BYTES:
            break
    differences = [
        f"{name} differs by up to {error:.3g}"
        if math.isfinite(error)
        else f"{name} differs in text or missing values"
        for name, error in errors.items()
        if error
    ]
    is_whole = compared_bytes <= MOST_BYTES
    extent = "" if is_whole else f", in the first {format_bytes(MOST_BYTES)}"
    return {
        "equal": False if differences else is_whole or None,
        "max_error": {name: error if math.isfinite(error) else None for name, error in errors.items()},
        "text": ("; ".join(differences) or "equal") + extent,
    }


def _refuse_unlike(noun: str, first: set[str], second: set[str]) -> None:
    if first != second:
        raise _UnlikeError(f"the {noun} differ: only one has {', '.join(sorted(first ^ second))}")


def _table_pairs(first: Path, second: Path) -> Iterator[_Pair]:
    with pq.ParquetFile(first) as ours, pq.ParquetFile(second) as theirs:
        names, rows = ours.schema_arrow.names, ours.metadata.num_rows
        _refuse_unlike("columns", set(names), set(theirs.schema_arrow.names))
        if rows != theirs.metadata.num_rows:
            raise _UnlikeError(f"{rows:,} rows against {theirs.metadata.num_rows:,}")
        # A column of lists may hold thousands of values in a row.
        group = ours.metadata.row_group(0) if rows else None
        widest = (
            max(group.column(n).num_values for n in range(group.num_columns)) / group.num_rows if group else 1
        )
        block_rows = max(int(_BLOCK_VALUES / widest), 1)
        for name in names:
            for a, b in zip(_blocks(ours, name, block_rows), _blocks(theirs, name, block_rows), strict=True):
                yield name, _values(a), _values(b)


def _blocks(file: Any, name: str, rows: int) -> Iterator[Any]:
    """A column in blocks of exactly so many rows but the last, wherever its row groups end."""
    held = pa.chunked_array([], file.schema_arrow.field(name).type)
    for batch in file.iter_batches(rows, columns=[name]):
        held = pa.chunked_array([*held.chunks, batch.column(name)])
        if len(held) >= rows:
            yield held[:rows].combine_chunks()
            held = held[rows:]
    if len(held):
        yield held.combine_chunks()


def _values(column: Any) -> NDArray[Any]:
    while isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        column = column.flatten()
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _array_pairs(first: Path, second: Path) -> Iterator[_Pair]:
    ours, theirs = (dict(zarr.open_group(path, mode="r").arrays()) for path in (first, second))
    _refuse_unlike("arrays", set(ours), set(theirs))
    for name, array in ours.items():
        if array.shape != theirs[name].shape:
            raise _UnlikeError(f"{name} has the shape {array.shape} against {theirs[name].shape}")
    for name, array in sorted(ours.items(), key=lambda item: item[1].size):
        block = array.shards or array.chunks
        for starts in itertools.product(*map(range, [0] * array.ndim, array.shape, block)):
            cuts = tuple(slice(start, start + size) for start, size in zip(starts, block, strict=True))
            yield name, np.asarray(array[cuts]), np.asarray(theirs[name][cuts])
