"""A workload's further tables, and its check of the room that they need."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace import Finished, Input, InputError, Plan, Rows, Sum, Workload
from headrace.errors import WorkloadError
from support.runs import COLUMNS, ROWS, make_store


class Totals(Workload):
    declared: tuple[str, ...] = ("columns",)
    needed_bytes: int = 0

    def plan(self, source):
        outputs = {"total": Rows(), "sums": Sum()}
        inputs = {"x": Input(source.variable())}
        return Plan(inputs, ("row",), outputs, tables=self.declared, check_room=self._check_room)

    def _check_room(self, room):
        if self.needed_bytes > min(room.host_bytes, room.disk_bytes):
            raise InputError(f"Only {room.host_bytes} bytes fit.")

    def compute(self, batch):
        return {"total": batch["x"].sum(axis=1), "sums": batch["x"].sum(axis=0)}

    def finish(self, merged, plan, source):
        return Finished(tables={"columns": {"column": np.arange(COLUMNS), "sum": merged["sums"][0]}})


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "store")


def test_a_further_table_is_written_read_and_verified(store, tmp_path):
    result = headrace.run(Totals(), store, tmp_path / "out", device="cpu")
    assert result.card["workloads"][0]["results"] == ["totals.parquet", "totals.columns.parquet"]
    rows, columns = result.table(), result.table("totals.columns")
    assert (len(rows), len(columns)) == (ROWS, COLUMNS)
    assert sum(rows["total"].to_pylist()) == sum(columns["sum"].to_pylist())
    with pytest.raises(InputError, match=r"totals\.columns"):
        result.table("totals.column")

    assert headrace.verify(result.out, workload=Totals()).ok
    pq.write_table(
        columns.set_column(1, "sum", pa.array(np.zeros(COLUMNS))), result.out / "totals.columns.parquet"
    )
    assert not headrace.verify(result.out, workload=Totals()).ok


def test_a_lost_further_table_is_made_again(store, tmp_path):
    first = headrace.run(Totals(), store, tmp_path / "out", device="cpu").table("totals.columns")
    (tmp_path / "out" / "totals.columns.parquet").unlink()
    assert headrace.run(Totals(), store, tmp_path / "out", device="cpu").table("totals.columns") == first


def test_further_tables_must_be_declared_under_plain_names(store, tmp_path):
    with pytest.raises(WorkloadError, match="Name the same ones"):
        headrace.run(Totals(declared=()), store, tmp_path / "a", device="cpu")
    with pytest.raises(InputError, match="letters, digits"):
        headrace.run(Totals(declared=("../x",)), store, tmp_path / "b", device="cpu")


def test_a_result_that_has_no_room_is_refused_before_anything_is_written(store, tmp_path):
    with pytest.raises(InputError, match=f"Only {64 << 20} bytes fit"):
        headrace.run(
            Totals(needed_bytes=65 << 20), store, tmp_path / "out", device="cpu", host_memory="64MiB"
        )
    assert not (tmp_path / "out").exists()
