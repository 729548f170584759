"""`Rows` outputs: the columns of a Parquet table, with a row for each position along the split dimension."""

import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine.sinks.base import (
    Collector,
    Comparer,
    Comparison,
    Destination,
    Lengths,
    Parts,
    Sides,
    Sink,
)
from headrace.engine.sinks.spill import SavedPartial, loaded
from headrace.errors import WorkloadError, users_code
from headrace.outputs import Partial, Rows
from headrace.storage.writing.arrow_columns import column_values
from headrace.storage.writing.tables import RowReader, write_table
from headrace.workload import Array, Columns


class RowsSink(Sink[Rows]):
    kind = Rows
    suffix = ".parquet"

    def faults(self) -> Iterator[str]:
        for name, rows in self.outputs.items():
            if np.dtype(rows.dtype).kind not in "biuf" or 0 in rows.shape:
                yield f"the rows of {name!r} hold {np.dtype(rows.dtype)} {rows.shape}; return real numbers"
            if len(self.plan.split) != 1:
                yield f"the rows of {name!r} need exactly one split dimension, not {self.plan.split}"

    def identity(self, name: str) -> list[Any]:
        return ["rows", np.dtype(self.outputs[name].dtype).name, self.outputs[name].shape]

    def batch_bytes(self, lengths: Lengths) -> int:
        row_bytes = sum(
            math.prod(rows.shape) * np.dtype(rows.dtype).itemsize for rows in self.outputs.values()
        )
        return math.prod(lengths.values()) * row_bytes

    def kept_bytes(self, lengths: Lengths) -> int:
        return self.batch_bytes(lengths)

    def checked(
        self, name: str, value: Any, lengths: Lengths, xp: ModuleType, what: str
    ) -> tuple[Array, ...]:
        array = xp.asarray(value, np.dtype(self.outputs[name].dtype), order="C")
        expected = (*lengths.values(), *array.shape[1:])
        if array.shape != expected:
            raise WorkloadError(
                f"{what} with shape {array.shape}, but the batch needs {expected}; leave out any halo."
            )
        return (array,)

    def collector(self, name: str, destination: Destination, held_bytes: int) -> Collector:
        return _RowCollector(self.member)

    def publish(self, parts: Parts, destination: Destination, result: Path, note: Mapping[str, Any]) -> None:
        (rows,) = destination.extent.values()
        write_table(result, self.blocks(parts), rows, note, destination.temporaries)

    def blocks(self, parts: Parts) -> Iterator[Columns]:
        """The table's rows, a part at a time."""
        for sides, outputs in parts:
            yield self._labels(sides) | {name: loaded(partial)[0] for name, partial in outputs.items()}

    def comparer(self, result: Path, destination: Destination) -> Comparer:
        reader = RowReader(result, *destination.extent.values())

        def compare(sides: Sides, outputs: Mapping[str, Partial]) -> Iterator[Comparison]:
            (rows,) = sides.values()
            table = reader.take(rows)
            expected = self._labels(sides) | {name: outputs[name][0] for name in self.outputs}
            for name, values in expected.items():
                yield Comparison(name, column_values(table[name]), values, [rows.start])

        return compare

    def gathering_seconds(self, part: Mapping[str, Partial], parts: int, destination: Destination) -> float:
        def seconds_for(count: int) -> float:
            begun, columns = time.perf_counter(), {name: rows[:count] for name, (rows,) in part.items()}
            write_table(destination.temporaries / "rows.parquet", [columns], 0, {}, destination.temporaries)
            return time.perf_counter() - begun

        count, (all_rows,) = len(next(iter(part.values()))[0]), destination.extent.values()
        fixed_seconds = seconds_for(1)
        return fixed_seconds + max(seconds_for(count) - fixed_seconds, 0) * all_rows / count

    def _labels(self, sides: Sides) -> dict[str, NDArray[Any]]:
        (rows,) = sides.values()
        columns = {}
        for name, labels in self.plan.labels.items():
            chosen = labels[rows]
            if isinstance(chosen, range):  # NumPy would go through it in Python.
                chosen = np.arange(chosen.start, chosen.stop, chosen.step)
            columns[name] = np.asarray(chosen)
        return columns


class _RowCollector:
    def __init__(self, member: str) -> None:
        self._member = member
        self._batches: list[NDArray[Any]] = []

    def add(self, partial: SavedPartial) -> None:
        self._batches += loaded(partial)

    def for_marker(self) -> SavedPartial:
        with users_code(f"Joining the rows of {self._member}, which must have one shape,"):
            return (np.concatenate(self._batches),)
