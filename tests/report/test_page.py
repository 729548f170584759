"""The page in headless Chromium. `look` fails a test on any console error, dialog or request."""

import io
import json

import numpy as np
import pytest
import xarray as xr
import zarr

import headrace
from headrace.outputs import Rows, Sum, Tiles
from headrace.workload import Chart, Finished, Input, Plan, Workload

MARKUP = "<script>alert(1)</script><!--<script><img src=x onerror=alert(2)><b>b</b><br>&lt;%{x}\"'"
SWEEP_CHARTS = ["throughput", "memory", "heat", "scaling", "scaling", "roofline", "timeline"]


class Series(Workload):
    label: str

    def plan(self, source):
        chart, values = Chart("row", self.label, self.label, self.label), source.variable("v")
        outputs, labels = {self.label: Rows()}, {"row": range(values.shape[0])}
        return Plan({"v": Input(values)}, values.dims[:1], outputs, labels=labels, chart=chart)

    def compute(self, batch):
        return {self.label: batch["v"][:, 0]}


class Hits(Workload):
    label: str

    def plan(self, source):
        values = source.variable("v")
        return Plan({"v": Input(values)}, values.dims[:1], {"total": Sum()})

    def compute(self, batch):
        return {"total": batch["v"].sum()}

    def finish(self, merged, plan, source):
        return Finished({self.label: np.array([self.label])}, warnings=[self.label])


class Picture(Workload):
    label: str = "picture"

    def plan(self, source):
        values = source.variable("v")
        tiles = Tiles(values.dims, attrs={"long_name": self.label, "units": self.label})
        outputs = {"<script>": tiles, "negated": tiles}
        return Plan({"v": Input(values)}, values.dims, outputs, coordinates=source.coordinates(values))

    def compute(self, batch):
        return {"<script>": batch["v"], "negated": -batch["v"]}


@pytest.mark.slow
def test_a_sweep_draws_every_chart_and_leads_with_the_verdict(swept, look):
    seen = look(swept(), price_per_hour=3)
    assert seen.drawn() == SWEEP_CHARTS
    top = seen.text("header")
    wanted = ["Reading made-up is the limit.", "1.50× ± 0.07", "30 min", "3 runs", "at 3.00", "--prefetch 4"]
    assert sorted(wanted, key=top.index) == wanted
    assert all(text in seen.text("#tuning table") for text in ("half", "1.5×", "0.002", "unbounded"))
    best = seen.traces("throughput")[1]
    assert (best["x"], best["y"]) == ([2**26, 2**28], [16, 30])
    assert (best["error_y"]["arrayminus"], best["error_y"]["array"]) == ([0, 2], [0, 3])
    assert seen.traces("throughput")[-1]["y"] == [30]  # The ring on the chosen settings.
    assert seen.traces("heat")[0]["z"] == [[22, 26], [24, 30], [None, 7]]
    assert all(text in seen.text("#workers") for text in ("cuda:1", "10 GB/s", "Imbalance 1.33", "power cap"))
    assert seen.page.locator("#trials tbody tr").count() == 13

    seen.page.locator("header button").click()
    assert seen.page.evaluate("getSelection().toString()") == "headrace run rmsd 'made-up' --prefetch 4"
    assert seen.text("header button") == "Copied"


def test_the_timeline_zooms_and_shows_each_worker(swept, look):
    page = look(swept()).page
    timeline = page.locator("#timeline .plot")
    assert timeline.evaluate("plot => plot.layout.xaxis.range") == pytest.approx([0, 200], abs=0.01)
    timeline.scroll_into_view_if_needed()
    box = timeline.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    assert timeline.evaluate("plot => plot.layout.xaxis.range") == pytest.approx([50, 100], abs=1)
    page.select_option("#timeline select", label="second")
    assert timeline.locator(".ytick").all_text_contents() == ["lane 0"]


def test_users_text_stays_text_in_a_sweep_and_a_phone_needs_no_sideways_scrolling(swept, look):
    seen = look(swept(MARKUP), width=375)
    assert seen.drawn() == SWEEP_CHARTS
    assert seen.text("#verdict").strip() == f"Reading {MARKUP} is the limit."
    assert seen.text("#timeline .ytick") == MARKUP
    assert seen.text("#kernels .textpoint") == MARKUP[:40]
    for where in ("header .command", "#advice", "#workers", "#trials", "#card dt", "#card dd", "#warnings"):
        assert MARKUP in seen.text(where)
    assert seen.page.locator("main img, main b").count() == 0
    assert seen.page.evaluate("document.documentElement.scrollWidth") == 375


def test_users_text_stays_text_in_the_results_of_a_run(tmp_path, look):
    store = tmp_path / "<script>"
    zarr.open_group(store, mode="w").create_array("v", data=np.eye(6), dimension_names=["<b>y", "<br>x"])
    result = headrace.run(
        [Series, Hits, Picture], store, tmp_path / "out", params={"label": MARKUP}, device="cpu"
    )
    seen = look(result.out)
    assert seen.drawn() == ["line", "map", "timeline"]
    assert seen.text("h1") == "series, hits, picture on <script>"
    assert seen.text("#results :is(.xtitle, .ytitle)").split("\n") == [MARKUP, MARKUP, "<br>x", "<b>y"]
    assert seen.text("#results .cbtitle") == f"{MARKUP} ({MARKUP})"
    assert seen.text("#results :is(th, td, option)").split("\n") == [MARKUP, MARKUP, "<script>", "negated"]
    assert seen.traces("line")[0]["y"] == [1, 0, 0, 0, 0, 0]
    assert MARKUP in seen.text("#warnings")
    assert MARKUP in seen.text("#methods")
    assert seen.page.locator("main img, main b").count() == 0
    seen.page.select_option("#results select", label="negated")
    assert seen.traces("map")[0]["z"][0][0] == -1
    assert seen.text("#results dd").split("\n")[:3] == ["none", "100.0% (36 of 36)", "-1 to 0"]
    assert seen.page.locator("#results .histogram i").count() == 2


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.slow
def test_a_map_has_north_up_whichever_way_y_runs_and_nan_clear(tmp_path, look, step):
    image = pytest.importorskip("PIL.Image")
    values = np.kron([[1, 1], [9, np.nan]], np.ones((4, 4)))  # The north-west is high, the north-east empty.
    dataset = xr.Dataset(
        {"v": (("y", "x"), values)}, {"y": 5e6 + 10 * np.arange(8), "x": 10.0 * np.arange(8)}
    )
    dataset.isel(y=slice(None, None, step)).to_zarr(tmp_path / "in.zarr", consolidated=False)
    seen = look(headrace.run(Picture, tmp_path / "in.zarr", tmp_path / "out", device="cpu").out)
    shot = image.open(io.BytesIO(seen.page.locator("#results .nsewdrag").screenshot())).convert("RGB")
    corners = [shot.getpixel((shot.width * x // 4, shot.height * y // 4)) for y in (1, 3) for x in (1, 3)]
    high, low, paper = (253, 231, 37), (68, 1, 84), (255, 255, 255)
    np.testing.assert_allclose(corners, [high, paper, low, low], atol=2)


def test_arrays_of_awkward_shapes_and_values_are_drawn(ran, edit, look):
    arrays = {
        "empty": (("y", "x"), np.full((3, 4), np.nan)),
        "constant": (("y", "x"), np.ones((3, 4), bool)),
        "extreme": (("y", "x"), np.resize([np.inf, 1e300, -1, 0], (3, 4))),
        "series": (("one", "x"), np.arange(4, dtype="u8")[None]),
        "pixel": (("lat", "lon"), [[2.5]]),
        "volume": (("a", "b", "y", "x"), np.zeros((1, 3, 3, 4), "f2")),
    }
    coordinates = {
        "x": [350, 355, 0, 5],
        "y": np.array(list("abc"), object),
        "a": ("a", [np.nan], {"units": "days since 2000-01-01"}),
    }
    xr.Dataset(arrays, coordinates).to_zarr(ran / "odd.zarr", consolidated=False)
    edit(
        ran / "run.json",
        workloads=[{"name": "odd", "params": {}, "results": ["odd.zarr"], "arrays": list(arrays)}],
    )
    seen = look(ran)
    assert "Every value here is NaN" in seen.text("#results")
    shapes = []
    for choice in range(1, len(arrays)):
        seen.page.select_option("#results select", index=choice)
        trace = seen.traces("map")[0]
        shapes.append(np.shape(trace.get("z", trace["y"])))
    assert shapes == [(3, 4), (3, 4), (4,), (1, 1), (3, 4)]


@pytest.mark.slow
def test_a_real_sweep_and_its_run_share_one_page(store, tmp_path, look):
    settings = {"batch_size": [10, 30], "prefetch": [0, 2], "readers": 1, "workers": 1}
    tuning = headrace.tune("stats", store, tmp_path / "out", device="cpu", budget=10, **settings)
    result = headrace.run("stats", store, tuning.out, device="cpu", **tuning.best)
    seen = look(result.out)
    assert seen.drawn() == ["throughput", "memory", "heat", "timeline"]
    assert seen.text("#verdict").strip() == result.card["verdict"].replace("`", "")
    assert (
        seen.text("#speed .command code") == json.loads((result.out / "tuning.json").read_text())["command"]
    )
    assert seen.page.locator("#trials tbody tr").count() == len(tuning.trials())
    assert "stats.parquet" in seen.text("#results")


@pytest.mark.slow
def test_a_runs_page_has_results_warnings_and_methods_before_its_speed(ran, edit, look):
    edit(ran / "run.json", warnings=["Mind the gap."], startup_seconds=1.25)
    seen = look(ran, width=375)
    anchors = seen.page.locator("main section").evaluate_all("all => all.map((section) => section.id)")
    assert anchors[:5] == ["results", "warnings", "methods", "speed", "limits"]
    assert "1 warning to read" in seen.text("header")
    assert "/s" not in seen.text("header")
    assert "Start-up1.25 s" in seen.text("#speed .figures")
    methods = seen.text("#methods p")
    for words in (
        "values.zarr",
        "60 × 4 values of float64",
        "NaN left out",
        "std = divisor n",
        headrace.__version__,
    ):
        assert words in methods
    seen.page.locator("#methods button").click()
    assert seen.page.evaluate("getSelection().toString()") == methods
    assert seen.page.evaluate("document.documentElement.scrollWidth") == 375
