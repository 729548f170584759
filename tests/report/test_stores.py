"""The report of a run with `each`, in headless Chromium."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import headrace
from headrace.outputs import Rows, Tiles
from headrace.report import write_report
from headrace.workload import Chart, Input, Plan, Workload

NAME = "<img src=x onerror=alert(1)><b>%{x}.zarr"


class Both(Workload):
    def plan(self, source):
        values = source.variable("v")
        outputs = {"first": Rows(), "map": Tiles(values.dims, sizes={"x": values.shape[1]})}
        chart, labels = Chart("row", "first", "Row", "First"), {"row": range(values.shape[0])}
        return Plan({"v": Input(values)}, ("y",), outputs, labels=labels, chart=chart)

    def compute(self, batch):
        return {"first": batch["v"][:, 0], "map": batch["v"]}


def run_on(tmp_path, names, rows):
    for number, name in enumerate(names):
        values = np.arange(rows * 2.0).reshape(rows, 2) + number
        xr.Dataset({"v": (("y", "x"), values)}).to_zarr(tmp_path / "in" / name, consolidated=False)
    return headrace.run(Both, tmp_path / "in", tmp_path / "out", each=True, device="cpu").out


@pytest.mark.slow
def test_every_store_is_drawn_under_its_own_name(tmp_path, look):
    width = 390
    seen = look(run_on(tmp_path, [NAME, "b.zarr"], 5), width)
    assert sorted(seen.drawn()) == ["lines", "spread", "timeline"]
    assert seen.page.locator(".thumbnails canvas").count() == 2
    assert [trace["y"] for trace in seen.traces("lines")] == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]
    assert seen.traces("spread")[0]["y"] == [4, 5]
    assert NAME in seen.text(".key")
    assert seen.page.get_by_text(".parquet: ").filter(has_text="of each store").count() == 1
    assert NAME in seen.text(".thumbnails")
    assert seen.page.evaluate("document.documentElement.scrollWidth") == width


def test_the_page_stays_small_for_many_long_stores(tmp_path):

    out, rows = run_on(tmp_path, ["a.zarr"], 3), 2000
    card = json.loads((out / "run.json").read_text())
    entry = card["stores"][0] | {"rows": {"both.parquet": rows}}
    card["stores"] = [entry | {"name": f"{number}.zarr"} for number in range(600)]
    (out / "run.json").write_text(json.dumps(card))
    values = np.random.default_rng(0).random(600 * rows)
    pq.write_table(pa.table({"row": np.tile(np.arange(rows), 600), "first": values}), out / "both.parquet")
    page = write_report(out)
    assert "The first 500 stores are shown" in page.read_text()
    assert page.stat().st_size < 7e6
