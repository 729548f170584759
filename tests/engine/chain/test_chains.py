"""A chain is held to its steps run one by one, bit for bit."""

import shlex

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace import Finished, Input, Plan, Sum, Tiles, Tunable, Workload
from headrace.engine.pipeline import strips
from headrace.errors import InputError
from headrace.workloads.ecology.calc import Calc
from headrace.workloads.ecology.composite import Composite
from headrace.workloads.ecology.focal import Focal
from headrace.workloads.ecology.ndvi import Ndvi
from headrace.workloads.ecology.trend import Trend
from headrace.workloads.general.convolve import Convolve
from headrace.workloads.general.stats import Stats
from support.commands import python
from support.rasters import after
from support.runs import markers, stop_after
from support.updates import assert_as_fresh

GREENING = "ndvi,composite,trend"
PARAMS = {"mask": "qa", "drop_bits": 1, "period": "year", "statistics": "median"}
SMALL_PARTS = {"part_size": "1B"}
FEW_DAYS = range(0, 1000, 250)


@pytest.fixture(autouse=True)
def _narrow_strips(monkeypatch):
    monkeypatch.setattr(strips, "STRIP_VALUES", 100)
    monkeypatch.setattr(strips, "_STRIP_IN_HALOS", 0)


def scenes(days=range(0, 1500, 130), rows=7):
    shape, dims, random = (len(days), rows, 9), ("time", "y", "x"), np.random.default_rng(0)
    packed = {"scale_factor": 1e-4, "_FillValue": 0}
    bands = {name: (dims, random.integers(0, 30, shape, np.uint16), packed) for name in ("red", "nir")}
    coordinates = {"time": after(days), "y": -30.0 * np.arange(rows), "x": 30.0 * np.arange(9)}
    return xr.Dataset({**bands, "qa": (dims, random.integers(0, 3, shape, np.uint8))}, coordinates)


def one_by_one(workloads, store, folder, device):
    """The result of each workload, run on the store that the one before it wrote."""
    results = {}
    for workload in workloads:
        results[workload.name] = headrace.run(workload, store, folder / workload.name, device=device)
        store = folder / workload.name / f"{workload.name}.zarr"
    return results


def assert_as_one_by_one(workloads, store, folder, device, save=(), **options):
    chained = headrace.run(
        workloads, store, folder / "chain", chain=True, save=save, device=device, **options
    )
    expected, written = one_by_one(workloads, store, folder, device), {*save, workloads[-1].name}
    assert {path.stem for path in chained.out.glob("*.zarr")} == written
    for name in written:
        found, wanted = chained.dataset(name).load(), expected[name].dataset().load()
        xr.testing.assert_identical(found, wanted)
        for key, values in wanted.items():
            assert found[key].fillna(0).values.tobytes() == values.fillna(0).values.tobytes()
    return chained


def ways(result):
    return [each["chain"] for each in result.card["workloads"]]


class Lopsided(Workload):
    """It renames its dimensions, has an uneven halo and a model, uses its region, and works in place."""

    boundary: str = "nan"
    block: int = Tunable(1, [1, 2])

    def setup(self, device):
        return device.xp.asarray(np.float32([2]))

    def plan(self, source):
        values = source.variable().named("time", "row", "column")
        wanted = Input(values, "f4", halo={"row": (3, 0), "column": (0, 1)}, boundary=self.boundary)
        outputs = {"out": Tiles(values.dims, attrs={"scale_factor": 0.5}, sizes={"time": values.shape[0]})}
        return Plan({"v": wanted}, ("row", "column"), outputs, coordinates=source.coordinates(values))

    def compute(self, batch):
        values, rows = batch["v"], batch.region["row"]
        values *= batch.state
        places = batch.xp.arange(rows.start, rows.stop, dtype="f4")[:, None]
        return {"out": values[:, :-3, 1:] - values[:, 3:, :-1] + places}


class ByDate(Workload):
    """Each date needs its whole map."""

    def plan(self, source):
        values = source.variable()
        outputs = {
            "flipped": Tiles(values.dims, sizes=dict(zip(values.dims[1:], values.shape[1:], strict=True)))
        }
        return Plan({"v": Input(values, "f4")}, ("time",), outputs, coordinates=source.coordinates(values))

    def compute(self, batch):
        return {"flipped": batch["v"][:, ::-1, ::-1]}


class Positives(Workload):
    def plan(self, source):
        values = source.variable()
        return Plan({"v": Input(values, "f4")}, values.dims, {"count": Sum()})

    def compute(self, batch):
        return {"count": (batch["v"] > 0).sum()}

    def finish(self, merged, plan, source):
        return Finished({"count": np.atleast_1d(merged["count"][0])})


class Scaled(Workload):
    """It needs an earlier pass."""

    def plan(self, source):
        values = source.variable()
        plan = {"constants": {"count": np.zeros(1, int)}, "coordinates": source.coordinates(values)}
        outputs = {"scaled": Tiles(values.dims)}
        return Plan({"v": Input(values, "f4")}, values.dims, outputs, earlier=Positives(), **plan)

    def compute(self, batch):
        return {"scaled": batch["v"] * batch.constants["count"]}


class LessFirst(Workload):
    """It looks at values while it plans."""

    def plan(self, source):
        values = source.variable()
        first = {"first": source.read(values, (0, ..., [8, 2])).astype("f4")[3]}
        return Plan({"v": Input(values, "f4")}, values.dims, {"less": Tiles(values.dims)}, first)

    def compute(self, batch):
        return {"less": batch["v"] - batch.constants["first"][0] + batch.constants["first"][1]}


MIDDLES = [
    st.builds(Focal, window=st.sampled_from([(3, 5), (9, 1)]), statistics=st.sampled_from(["mean", "max"])),
    st.builds(
        Composite,
        period=st.sampled_from(["year", "season", "month"]),
        statistics=st.sampled_from(["p30", "count"]),
    ),
    st.builds(
        Convolve,
        weights=st.sampled_from([{"1": [1, 2, 4]}, {"0": [1, -1], "2": [1, 2, 3]}]),
        mode=st.sampled_from(["reflect", "mirror", "nearest", "wrap", "constant", "valid"]),
    ),
    st.builds(Lopsided, boundary=st.sampled_from(["nan", "reflect", "mirror", "wrap"])),
    st.just(ByDate()),
    st.just(Scaled()),
]


@st.composite
def chains(draw):
    first = draw(st.sampled_from([Ndvi(mask="qa", drop_bits=1), Calc(formula="nir / red - qa")]))
    middle = [draw(each) for each in draw(st.permutations(MIDDLES))[: draw(st.integers(1, 3))]]
    workloads = [first, *middle, *draw(st.sampled_from([[], [Trend()]]))]
    return workloads, draw(st.lists(st.sampled_from([each.name for each in workloads[:-1]]), max_size=2))


@pytest.mark.slow
@given(chain=chains(), rows=st.sampled_from([2, 4]), dates=st.sampled_from([3, 12]), in_order=st.booleans())
@settings(max_examples=20)
def test_any_chain_equals_its_steps(chain, rows, dates, in_order, write, tmp_path_factory, device):
    (workloads, save), data = chain, scenes()
    store = write(data if in_order else data.roll(time=5, roll_coords=True), time=dates, y=rows, x=5)
    assert_as_one_by_one(workloads, store, tmp_path_factory.mktemp("runs"), device, save, **SMALL_PARTS)


def test_an_index_a_composite_and_a_trend_take_one_read(write, tmp_path, device):
    steps = [Ndvi(mask="qa", drop_bits=1), Composite(period="year", statistics="median"), Trend()]
    result = assert_as_one_by_one(steps, write(scenes(), time=1, y=4), tmp_path, device, ["composite"])
    assert (len(result.card["passes"]), ways(result)) == (1, ["fused", "fused", "last"])
    assert (result.card["input_bytes"], result.card["warnings"]) == (12 * 7 * 9 * 5, [])
    assert "slope" in result.dataset()
    assert headrace.verify(result.out, sample="all").ok


def test_halos_add_up_and_saved_results_lose_them_again(write, tmp_path, device):
    steps = [Ndvi(), Focal(window=5, statistics="mean"), Lopsided(boundary="mirror")]
    result = assert_as_one_by_one(
        steps, write(scenes([0, 1]), y=2, x=5), tmp_path, device, ["ndvi"], **SMALL_PARTS
    )
    assert ways(result) == ["fused", "fused", "last"]


@pytest.mark.parametrize(
    "last",
    [
        Convolve(weights={"y": [1, 2, 3]}),
        Composite(period="year", statistics="max"),
        pytest.param(Trend(), marks=pytest.mark.slow),
    ],
)
def test_the_strips_of_a_batch_join_up(last, write, tmp_path):
    steps = [Ndvi(), Focal(window=5, statistics="mean"), last]
    assert_as_one_by_one(steps, write(scenes(FEW_DAYS), time=2, y=3, x=5), tmp_path, "cpu", batch_size="1MiB")


@pytest.mark.parametrize(("middle", "cause"), [(ByDate(), "along time"), (Scaled(), "earlier pass")])
def test_what_cannot_be_fused_is_staged_and_the_run_says_so(middle, cause, write, tmp_path, device):
    steps = [Ndvi(), middle, Composite(statistics="max")]
    result = assert_as_one_by_one(steps, write(scenes(FEW_DAYS), time=2, y=4), tmp_path, device)
    (warning,) = result.card["warnings"]
    assert cause in warning
    assert ways(result) == ["fused", "staged", "last"]
    assert not (result.out / ".headrace" / "arrays").exists()
    assert headrace.verify(result.out, sample="all").ok


def test_a_workload_may_look_at_earlier_outputs_while_it_plans(write, tmp_path):
    steps = [Ndvi(), Focal(statistics="max"), LessFirst()]
    assert_as_one_by_one(steps, write(scenes(), y=4), tmp_path, "cpu")


def test_a_step_reads_several_before_it_and_the_source_and_may_end_in_a_table(write, tmp_path, device):
    params = {"statistics": "max", "formula": "ndvi - max + qa"}
    store = write(scenes(), time=2, y=4)
    result = headrace.run(
        ["ndvi,composite,calc", Stats], store, tmp_path / "out", params=params, chain=True, device=device
    )
    data = xr.decode_cf(scenes())
    ndvi = (data.nir - data.red) / (data.nir + data.red)
    assert result.table()["mean"].to_pylist() == pytest.approx(
        [float((ndvi - ndvi.max("time") + data.qa).mean())]
    )
    assert len(result.card["passes"]) == 1


@pytest.mark.parametrize(
    ("middle", "parts"),
    [(Focal(statistics="mean"), 1), pytest.param(ByDate(), 1, marks=pytest.mark.slow), (ByDate(), 4)],
)
def test_an_interrupted_chain_resumes(middle, parts, write, tmp_path):
    steps, store = [Ndvi(), middle, Composite(statistics="max")], write(scenes(FEW_DAYS, rows=4), time=2, y=1)
    with pytest.raises(KeyboardInterrupt):
        headrace.run(
            steps,
            store,
            tmp_path / "chain",
            chain=True,
            device="cpu",
            progress=stop_after(parts),
            **SMALL_PARTS,
        )
    before = markers(tmp_path / "chain")
    result = assert_as_one_by_one(steps, store, tmp_path, "cpu", **SMALL_PARTS)
    assert result.card["parts_resumed"] == len(before) > 0
    # A staged workload has two parts, so that after four the run stops in the pass that reads it.
    assert len({path.parent for path in before}) == (2 if parts == 4 else 1)
    assert before.items() <= markers(result.out).items()


def test_another_order_or_other_parameters_are_another_job(write, tmp_path):
    store, out = write(scenes()), tmp_path / "out"
    headrace.run("ndvi,focal", store, out, chain=True, device="cpu")
    for change in ({"save": "ndvi"}, {"params": {"offset": 1}}):
        with pytest.raises(InputError, match="another job"):
            headrace.run("ndvi,focal", store, out, chain=True, update=True, device="cpu", **change)


@pytest.mark.parametrize(("names", "dim", "first"), [("ndvi,composite", "time", 9), (GREENING, "y", 4)])
def test_an_update_keeps_the_parts_that_read_nothing_new(names, dim, first, write, tmp_path):
    store, out = write(scenes().isel({dim: slice(first)}), time=1, y=4), tmp_path / "out"
    options = {"params": PARAMS, "chain": True, **SMALL_PARTS}
    headrace.run(names, store, out, device="cpu", **options)
    rest = xr.decode_cf(scenes()).isel({dim: slice(first, None)})
    rest.to_zarr(store, append_dim=dim, consolidated=False)
    result = headrace.run(names, store, out, update=True, device="cpu", **options)
    assert result.card["parts_resumed"] > 0
    assert_as_fresh(result, names, store, **options)


def test_an_update_sees_new_dates_for_the_same_values(write, tmp_path):
    store, out = write(scenes(days=[0, 400, 800, 1200]), y=4), tmp_path / "out"
    options = {"params": PARAMS, "chain": True, **SMALL_PARTS}
    headrace.run(GREENING, store, out, device="cpu", **options)
    times = zarr.open_array(store / "time")
    times[:] = times[:][::-1]
    assert_as_fresh(
        headrace.run(GREENING, store, out, update=True, device="cpu", **options), GREENING, store, **options
    )


def test_each_store_goes_through_the_chain(write, tmp_path):
    stores, options = [write(scenes(rows=rows)) for rows in (3, 5)], {"chain": True, "device": "cpu"}
    result = headrace.run([Ndvi, Positives], stores, tmp_path / "out", each=True, save="ndvi", **options)
    expected = [
        int((data.nir > data.red).where(data.red > 0).sum()) for data in map(scenes, [range(12)] * 2, (3, 5))
    ]
    assert result.table()["count"].to_pylist() == expected
    assert headrace.verify(result.out, workload=[Ndvi, Positives]).ok


def test_verify_finds_a_wrong_value_and_an_empty_mask_is_reported(write, tmp_path):
    params = {"mask": "qa", "keep": 7}
    result = headrace.run(
        "ndvi,focal", write(scenes()), tmp_path / "out", params=params, chain=True, device="cpu"
    )
    assert "none of the values in keep" in result.card["warnings"][0]
    zarr.open_array(result.out / "focal.zarr" / "max")[0, 0, 0] = 1
    assert not headrace.verify(result.out, sample="all").ok


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (GREENING, {"params": {"period": "year"}}, "composite gives median, mean"),
        ("ndvi,trend", {"params": {"trend.variable": "red"}}, "No later workload"),
        ("ndvi,trend", {"params": {"trend.variable": "nvdi"}}, "has given ndvi"),
        ("ndvi,trend", {"chain": False}, "To let trend read the result before it, add --chain"),
        ("ndvi,trend", {"params": {"bbox": "1,2,3,4"}}, "give -s bbox="),
        ("ndvi,trend", {"save": "calc"}, "not in the chain"),
        ("ndvi,trend", {"save": "ndvi", "chain": False}, "Add --chain"),
    ],
)
def test_a_chain_that_cannot_be_meant_is_refused(names, options, cause, write, tmp_path):
    with pytest.raises(InputError, match=cause):
        headrace.run(names, write(scenes()), tmp_path / "out", device="cpu", **{"chain": True} | options)


@pytest.mark.slow
def test_a_chain_runs_on_workers_within_a_small_budget_and_from_its_own_command(write, tmp_path):
    store = write(scenes(), time=4, y=2)
    assert_as_one_by_one(
        [Ndvi(), Lopsided(), ByDate(), Trend()], store, tmp_path, "cpu", workers=2, **SMALL_PARTS
    )
    large = write(scenes(days=range(0, 1500, 25), rows=4000), time=1)
    options = {"params": PARAMS, "chain": True, "save": "composite", "device": "cpu"}
    result = headrace.run(GREENING, large, tmp_path / "small", host_memory="32MiB", **options)
    assert any("smaller tiles" in warning for warning in result.card["warnings"])
    xr.testing.assert_identical(
        result.dataset(), headrace.run(GREENING, large, tmp_path / "ample", **options).dataset()
    )
    assert python("-m", *shlex.split(result.card["command"]), "--direct").returncode == 0
    assert headrace.Result.open(result.out).card["parts_resumed"] == result.card["parts_total"]


@pytest.mark.slow
@pytest.mark.parametrize("middle", [Lopsided(), ByDate()])
def test_a_chain_is_tuned_as_one_job(middle, write, tmp_path, monkeypatch):
    steps, store = [Ndvi(), middle, Trend()], write(scenes(rows=64), time=4, y=16)
    monkeypatch.setattr("headrace.tuning.tuner.trial_seconds", lambda budget, listed: 0.01)
    fixed = {"workers": 1, "prefetch": 1, "readers": 1}
    headrace.tune(steps, store, tmp_path / "sweep", chain=True, device="cpu", budget="5min", **fixed)
    result = assert_as_one_by_one(steps, store, tmp_path, "cpu", **fixed)
    assert result.card["settings_sources"]["batch_size"] == "saved tuning"
