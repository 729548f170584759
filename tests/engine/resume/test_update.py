"""An update ends with the results of a fresh run, and computes little more than what is new."""

import os
import random
import shutil
import threading

import numpy as np
import pytest
import xarray
import zarr

import headrace
from headrace.errors import InputError
from headrace.outputs import Rows, Sum, Tiles
from headrace.workload import Input, Plan, Workload
from headrace.workloads.ecology.composite import Composite
from support import runs
from support.updates import assert_as_fresh, redone, touch_later

CPU = {"device": "cpu"}
SEEDS = int(os.environ.get("HEADRACE_TEST_UPDATES", 3))


class RowTotals(Workload):
    def plan(self, source):
        values = source.variable("values")
        labels = {"time": source.read(source.variable("time"))}
        return Plan({"x": Input(values, "f8")}, ("time",), {"total": Rows()}, labels=labels)

    def compute(self, batch):
        return {"total": batch["x"].sum(axis=(1, 2))}


class FromReference(Workload):
    """Rests on the second frame, and on an attribute."""

    def plan(self, source):
        values = source.variable("values")
        inputs, constants = {"x": Input(values, "f8")}, {"reference": source.read(values, (1,))}
        return Plan(inputs, ("time",), {"far": Rows()}, constants, context=values.attrs["gain"])

    def compute(self, batch):
        return {"far": abs(batch["x"] - batch.constants["reference"]).sum(axis=(1, 2)) * batch.context}


class Totals(Workload):
    def plan(self, source):
        return Plan({"x": Input(source.variable("values"), "f8")}, ("time",), {"total": Sum()})

    def compute(self, batch):
        return {"total": batch["x"].sum(axis=0)}


class Anomaly(Workload):
    def plan(self, source):
        values = source.variable("values")
        tiles = Tiles(values.dims, "f8", {"y": values.sizes["y"], "x": values.sizes["x"]})
        constants = {"total": np.zeros(values.shape[1:])}
        return Plan({"x": Input(values, "f8")}, ("time",), {"anomaly": tiles}, constants, earlier=Totals())

    def compute(self, batch):
        return {"anomaly": batch["x"] - batch.constants["total"]}


class Smoothed(Workload):
    """A map with a halo in time and in space."""

    boundary: str

    def plan(self, source):
        values = source.variable("values")
        wanted = Input(values, "f8", halo={"time": (2, 3), "y": (1, 1)}, boundary=self.boundary)
        outputs = {"smooth": Tiles(values.dims, "f8", attrs={"gain": values.attrs["gain"]})}
        return Plan({"x": wanted}, values.dims, outputs, coordinates=source.coordinates(values))

    def compute(self, batch):
        x = batch["x"]
        return {"smooth": x[:-5, 1:-1] + x[5:, 1:-1] + x[2:-3, :-2] + x[2:-3, 2:]}


def make_cube(path, shape, chunks, seed=0, days=9, **options):
    """Whole numbers, so that every sum is exact in any order."""
    group = zarr.create_group(path)
    values = np.random.default_rng(seed).integers(1, 1000, shape).astype("f4")
    names, attributes = ("time", "y", "x"), {"gain": 2}
    group.create_array(
        "values", data=values, chunks=chunks, dimension_names=names, attributes=attributes, **options
    )
    units = {"units": "days since 1980-01-01"}
    group.create_array("time", data=np.arange(shape[0]) * days, dimension_names=("time",), attributes=units)
    group.create_array("y", data=np.arange(shape[1]) * 30.0, dimension_names=("y",))
    return group


def append(group, count, days=9):
    values, time = group["values"], group["time"]
    values.append(np.random.default_rng(values.shape[0]).integers(1, 1000, (count, *values.shape[1:])))
    time.append(time[-1] + days * np.arange(1, count + 1))


def change(group, chance):
    """One of the things that happen to a store between two nights."""
    values, time = group["values"], group["time"]
    kind = chance.choice(
        ["append"] * 5 + ["rewrite"] * 3 + ["reference", "shrink", "widen", "attribute", "dates", "lose"]
    )
    if kind == "append":
        append(group, chance.choice([1, 1, 2, 3, 7, 40]), days=chance.choice([9, 9, 70]))
    elif kind in ("rewrite", "reference"):
        row = 1 if kind == "reference" else chance.randrange(values.shape[0])
        values[row, chance.randrange(values.shape[1]), chance.randrange(values.shape[2])] = chance.randrange(
            2000, 9000
        )
    elif kind == "shrink":
        count = max(values.shape[0] - chance.randint(1, 6), 8)
        values.resize((count, *values.shape[1:]))
        time.resize((count,))
    elif kind == "widen":
        values.append(np.full((values.shape[0], values.shape[1], 3), 5, "f4"), axis=2)
    elif kind == "attribute":
        values.attrs[chance.choice(["gain", "scale_factor", "history"])] = chance.randint(2, 9)
    elif kind == "dates":
        time[-chance.randint(1, 8) :] += 17
        group["y"][:] += 30
    else:
        chunks = sorted(path for path in (group.store.root / "values/c").rglob("*") if path.is_file())
        chance.choice(chunks).unlink()
    return kind


@pytest.mark.parametrize(
    "seed", [*range(SEEDS), *(pytest.param(100 + n, marks=pytest.mark.slow) for n in range(8))]
)
def test_after_any_appends_and_rewrites_an_update_equals_a_fresh_run(seed, tmp_path):
    chance = random.Random(seed)
    chunks = chance.choice([1, 3, 4]), chance.choice([3, 6]), 8
    shards = {"shards": (2 * chunks[0], 6, 8)} if chance.random() < 0.3 else {}
    group = make_cube(tmp_path / "cube", (chance.randint(10, 24), 6, 8), chunks, seed, **shards)
    composite = Composite(variable="values", period="month", statistics=("median", "count"))
    smoothed = Smoothed(boundary=chance.choice(["nan", "wrap", "reflect"]))
    jobs = [[RowTotals(), Totals()], [smoothed], [FromReference(), composite], [Anomaly()]]
    job, settings = jobs[seed % 4], CPU | chance.choice([{}, {"part_size": 1200}])
    store, out, kept = tmp_path / "cube", tmp_path / "out", 0
    headrace.run(job, store, out, **settings, update=seed % 3 > 0)
    for night in range(4):
        kinds = [change(group, chance) for _ in range(chance.randint(1, 2))]
        print(night, kinds)
        if chance.random() < 0.25:  # The update is interrupted, and the store changes again before the next.
            try:
                headrace.run(job, store, out, **settings, update=True, progress=runs.stop_after(2))
            except KeyboardInterrupt:
                change(group, chance)
        result = headrace.run(job, store, out, **settings, update=True)
        assert_as_fresh(result, job, store)
        kept += result.card["parts_resumed"]
    assert kept or seed % 4 == 3
    again = headrace.run(job, store, out, **settings).card
    assert again["parts_resumed"] == again["parts_total"]


@pytest.mark.parametrize(
    ("workload", "params", "chunks", "options"),
    [
        (RowTotals, {}, (7, 64, 64), {}),
        (RowTotals, {}, (5, 64, 64), {"shards": (35, 64, 64)}),
        ("stats", {"variable": "values"}, (7, 32, 64), {}),
        ("composite", {"variable": "values", "period": "year", "statistics": "max"}, (7, 64, 64), {}),
        pytest.param(Smoothed, {"boundary": "nearest"}, (3, 32, 32), {}, marks=pytest.mark.slow),
        pytest.param(
            "composite",
            {"variable": "values", "period": "month", "statistics": "max"},
            (1, 64, 64),
            {},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_one_percent_more_recomputes_under_five_after_a_run_without_update(
    workload, params, chunks, options, tmp_path
):
    group = make_cube(tmp_path / "cube", (1500, 64, 64), chunks, days=12, compressors=None, **options)
    store, out = tmp_path / "cube", tmp_path / "out"
    headrace.run(workload, store, out, params=params, **CPU)
    for _ in range(3):
        append(group, 15, days=12)
        result = headrace.run(workload, store, out, params=params, update=True, **CPU)
        assert 0 < redone(result) < 0.05
    assert_as_fresh(result, workload, store, params=params)


def test_parts_grow_with_the_store(tmp_path):
    group = make_cube(tmp_path / "cube", (8, 4, 4), (2, 4, 4))
    headrace.run(RowTotals, tmp_path / "cube", tmp_path / "out", update=True, **CPU)
    append(group, 600)
    card = headrace.run(RowTotals, tmp_path / "cube", tmp_path / "out", update=True, **CPU).card
    assert card["parts_resumed"] >= 1
    assert card["parts_total"] < 8


@pytest.fixture
def cube(tmp_path):
    return make_cube(tmp_path / "cube", (24, 6, 8), (2, 6, 8))


def nightly(workload, cube, **settings):
    store = cube.store.root
    return headrace.run(workload, store, store.with_name("out"), **CPU | {"part_size": 800} | settings)


@pytest.mark.parametrize(
    ("workload", "params", "cause"),
    [
        (
            "trend",
            {"variable": "values"},
            "reads all of 'values' along 'time', where it had 24 positions and has 26",
        ),
        (Anomaly, {}, "anomaly rests on an earlier pass"),
    ],
)
def test_where_all_must_be_redone_the_run_says_why(workload, params, cause, cube, caplog):
    nightly(workload, cube, params=params)
    append(cube, 2)
    card = nightly(workload, cube, params=params, update=True).card
    assert cause in "".join(card["update"]["all_redone"].values())
    assert cause in "".join(card["warnings"])
    assert cause in caplog.text


def test_a_rewritten_reference_frame_redoes_every_part_and_another_frame_only_its_own(cube):
    nightly(FromReference, cube)
    cube["values"][9, 0, 0] = 0
    assert nightly(FromReference, cube, update=True).card["parts_resumed"] == 5
    cube["values"][1, 0, 0] = 0
    card = nightly(FromReference, cube, update=True).card
    assert card["parts_resumed"] == 0
    assert "`reference` changed" in card["update"]["all_redone"]["fromreference"]


def test_a_store_of_one_short_chunk_is_redone_for_a_plain_reason(tmp_path):
    cube = make_cube(tmp_path / "cube", (2, 6, 8), (16, 6, 8))
    nightly(Smoothed(boundary="nan"), cube)
    append(cube, 30)
    card = nightly(Smoothed(boundary="nan"), cube, update=True).card
    assert "only one part" in card["update"]["all_redone"]["smoothed"]


class Opaque(RowTotals):
    def plan(self, source):
        values = source.variable("values")
        context = threading.local()
        context.count = values.shape[0]
        return Plan({"x": Input(values)}, ("time",), {"total": Rows()}, context=context)

    def compute(self, batch):
        return {"total": batch["x"][:, 0, 0]}


class Private(RowTotals):
    _count: int = 0

    def plan(self, source):
        self._count = source.variable("values").shape[0]
        return super().plan(source)

    def compute(self, batch):
        return {"total": batch["x"][:, 0, 0] / self._count}


class Weighted(RowTotals):
    def plan(self, source):
        constants = {"days": source.read(source.variable("time"))}
        return Plan({"x": Input(source.variable("values"))}, ("time",), {"total": Rows()}, constants)

    def compute(self, batch):
        return {"total": batch["x"][:, 0, 0] * batch.constants["days"][batch.region["time"]]}

    def rests_on(self, plan, region):
        return {"days": plan.constants["days"][region["time"]]}


@pytest.mark.parametrize(("workload", "kept"), [(Opaque, 0), (Private, 0), (Weighted, 5)])
def test_a_part_is_kept_only_if_all_that_it_uses_of_the_plan_is_seen_to_be_equal(workload, kept, cube):
    nightly(workload, cube)
    append(cube, 4)
    cube["time"][5] += 1
    result = nightly(workload, cube, update=True)
    assert result.card["parts_resumed"] == kept
    assert_as_fresh(result, workload, cube.store.root)


def test_without_update_a_changed_input_is_refused_and_with_it_another_job(cube, tmp_path):
    nightly(Smoothed(boundary="nan"), cube)
    append(cube, 2)
    before = runs.markers(tmp_path / "out")
    with pytest.raises(InputError, match=r"2 more along 'time'.* Give --update"):
        nightly(Smoothed(boundary="nan"), cube)
    with pytest.raises(InputError, match=r"another job: the parameter smoothed.boundary") as refusal:
        nightly(Smoothed(boundary="wrap"), cube, update=True)
    assert "--update" not in str(refusal.value)
    other = shutil.copytree(tmp_path / "cube", tmp_path / "other")
    with pytest.raises(InputError, match="another job: the store"):
        headrace.run(Smoothed(boundary="nan"), other, tmp_path / "out", update=True, **CPU)
    assert runs.markers(tmp_path / "out") == before


def test_the_earlier_result_stays_while_an_update_runs_and_after_it_is_interrupted(cube, tmp_path):
    job = [Smoothed(boundary="nan"), RowTotals()]
    before = nightly(job, cube)
    table, arrays = before.table(), before.dataset().load()
    append(cube, 20)
    interrupt = runs.stop_after(3)

    def look(done, total):
        result = headrace.Result.open(before.out)
        assert result.table() == table
        xarray.testing.assert_identical(result.dataset(), arrays)
        interrupt(done, total)

    with pytest.raises(KeyboardInterrupt):
        nightly(job, cube, update=True, progress=look)
    with pytest.raises(KeyboardInterrupt):
        look(-1, 0)
    with pytest.raises(InputError, match="an update of it is unfinished"):
        headrace.verify(before.out, workload=job)
    result = nightly(job, cube)  # The input is now the manifest's, so this resumes.
    assert_as_fresh(result, job, cube.store.root)
    assert headrace.verify(result.out, workload=job, sample="all").ok
    assert sorted(path.name for path in (result.out / ".headrace").iterdir()) == [
        "lock",
        "manifest.json",
        "parts",
    ]


def test_an_update_computes_lost_chunks_again_and_keeps_the_users_files(cube):
    result = nightly(Smoothed(boundary="nan"), cube)
    (result.out / "smoothed.zarr/smooth/c/1/0/0").unlink()
    notes = result.out / "smoothed.zarr/notes.txt"
    notes.write_text("mine")
    append(cube, 2)
    with pytest.raises(InputError, match=r"notes.txt exists, and headrace did not write it"):
        nightly(Smoothed(boundary="nan"), cube, update=True)
    notes.unlink()
    assert_as_fresh(
        nightly(Smoothed(boundary="nan"), cube, update=True), Smoothed(boundary="nan"), cube.store.root
    )


def test_an_update_works_without_hard_links_and_without_swapping_names(cube, monkeypatch):
    def refuse(source, target, link=os.link):
        if not str(target).endswith(".json"):  # zarr-python needs links for its own files.
            raise PermissionError
        link(source, target)

    nightly(Smoothed(boundary="nan"), cube)
    append(cube, 2)
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr("headrace.storage.writing.durable._RENAME_EXCHANGE", 1 << 20)
    result = nightly(Smoothed(boundary="nan"), cube, update=True)
    assert result.card["parts_resumed"]
    assert_as_fresh(result, Smoothed(boundary="nan"), cube.store.root)


def test_a_strict_update_refuses_an_absent_chunk_that_a_finished_part_read(cube):
    (cube.store.root / "values/c/0/0/0").unlink()
    nightly(RowTotals, cube)
    append(cube, 2)
    with pytest.raises(headrace.HeadraceError, match="absent"):
        nightly(RowTotals, cube, update=True, strict=True)


def test_a_run_that_does_not_say_what_its_parts_rest_on_keeps_them_only_by_their_stamps(cube, tmp_path):
    basis = nightly(RowTotals, cube).out / ".headrace/parts/basis.json"
    basis.unlink()
    touch_later(cube.store.root / "values/c/3/0/0")
    assert nightly(RowTotals, cube, update=True).card["parts_resumed"] == 5
    basis.write_text("{")
    append(cube, 2)
    result = nightly(RowTotals, cube, update=True)
    assert "does not say what its parts rest on" in result.card["update"]["all_redone"]["rowtotals"]
    assert_as_fresh(result, RowTotals, cube.store.root)


def test_an_xarray_object_that_grew_is_updated(cube, tmp_path):
    def update():
        dataset = xarray.open_zarr(cube.store.root, consolidated=False, decode_times=False)
        return headrace.run(RowTotals, dataset, tmp_path / "out", update=True, **CPU)

    update()
    append(cube, 3)
    result = update()
    assert result.card["parts_resumed"]
    np.testing.assert_array_equal(result.table()["total"], cube["values"][:].sum(axis=(1, 2)))


@pytest.mark.slow
def test_workers_carry_out_an_update(cube):
    nightly(Smoothed(boundary="nan"), cube)
    append(cube, 9)
    result = nightly(Smoothed(boundary="nan"), cube, update=True, workers=2)
    assert result.card["parts_resumed"]
    assert_as_fresh(result, Smoothed(boundary="nan"), cube.store.root)
