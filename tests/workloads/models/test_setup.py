"""`setup`, `Tunable`, and functions with bound arguments."""

import functools
import os
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import zarr

import headrace
from headrace.errors import BudgetError
from headrace.testing import check_workload
from headrace.workload import tunables
from headrace.workloads.loading import load_workload
from headrace.workloads.models.contents import Contents
from headrace.workloads.models.setup import CPU, new_setup, sharing_states
from support import ROOT, fingerprints
from support.rasters import close, noise
from support.workloads import write_array

VALUES, WEIGHTS = noise((40, 6)), noise(6, seed=1)


class Weigh(headrace.Workload):
    weights: Path
    notes: str
    ballast_bytes: int = 0
    block: int = headrace.Tunable(256, [64, 1024])

    def plan(self, source):
        return headrace.Plan({"x": headrace.Input(source.variable())}, ("t",), {"score": headrace.Rows()})

    def setup(self, device):
        Path(self.notes, f"{os.getpid()} {device.kind} {time.time_ns()}").touch()
        return device.xp.asarray(np.load(self.weights)), np.zeros(self.ballast_bytes, "u1")

    def compute(self, batch):
        return {"score": batch["x"] @ batch.state[0]}


@pytest.fixture
def store(tmp_path):
    return write_array(tmp_path / "in.zarr", VALUES, (4, 6))


@pytest.fixture
def weigh(tmp_path):
    np.save(tmp_path / "weights.npy", WEIGHTS)
    (tmp_path / "notes").mkdir()
    return Weigh(weights=tmp_path / "weights.npy", notes=str(tmp_path / "notes"))


def loads(workload):
    """The process and the kind of device of each call of `setup`."""
    return sorted(tuple(path.name.split()[:2]) for path in Path(workload.notes).iterdir())


def test_setup_runs_once_for_each_device_however_many_batches_there_are(weigh, store, tmp_path, device):
    result = headrace.run(
        weigh, store, tmp_path / "out", device=device, batch_size=1, part_size=1, prefetch=3
    )
    close(result.table()["score"], VALUES @ WEIGHTS)
    assert [kind for _, kind in loads(weigh)] == sorted({"cpu", device})


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_sweep_loads_the_model_once_in_each_process(weigh, store, tmp_path, workers):
    headrace.tune(
        Weigh(
            **dict(weigh)
        ),  # This gives the Tunable a value. Each of its candidates has a setup of its own.
        store,
        tmp_path / "sweep",
        device="cpu",
        workers=workers,
        prefetch=[0, 2],
        budget="2s",
        part_size=1,
    )
    assert len(loads(weigh)) == len(set(loads(weigh))) == (1 if workers == 1 else 3)


def test_jobs_of_one_scope_share_a_model_and_a_later_job_loads_its_own(weigh, store, tmp_path):
    for name in "ab":
        with sharing_states("both"):
            headrace.run(weigh.model_copy(), store, tmp_path / name, device="cpu")
    assert len(loads(weigh)) == 1
    headrace.run(weigh, store, tmp_path / "c", device="cpu")
    assert len(loads(weigh)) == 2


def test_a_state_that_was_unloaded_is_freed_and_loads_again(weigh):
    setup = new_setup(weigh)
    weights = weakref.ref(setup.state(CPU)[0])
    setup.unload()
    assert weights() is None
    close(setup.state(CPU)[0], WEIGHTS)


def test_another_model_is_another_job_but_another_tunable_value_is_not(weigh, store, tmp_path):
    headrace.run(weigh, store, tmp_path / "out")
    card = headrace.run(weigh, store, tmp_path / "out", params={"block": 64}).card
    assert card["parts_resumed"] == card["parts_total"]
    np.save(weigh.weights, 2 * WEIGHTS)
    with pytest.raises(headrace.InputError, match=r"the content of .*weights.npy changed"):
        headrace.run(weigh, store, tmp_path / "out")
    close(headrace.run(weigh, store, tmp_path / "out", overwrite=True).table()["score"], VALUES @ WEIGHTS * 2)


def test_a_model_whose_file_no_parameter_names_is_known_by_its_arrays(weigh, store, tmp_path):
    path = str(weigh.weights)

    @headrace.over_rows(setup=lambda device: np.load(path))
    def score(x, state):
        return x @ state

    run = functools.partial(headrace.run, score, store, tmp_path / "out", device="cpu")
    close(run().table()["score"], VALUES @ WEIGHTS)
    assert run().card["parts_resumed"]
    np.save(path, 2 * WEIGHTS)
    with pytest.raises(headrace.InputError, match="the model of score changed"):
        run()


def test_a_state_of_whole_numbers_is_known_by_them(store, tmp_path):
    (tmp_path / "column").write_text("1")
    path = str(tmp_path / "column")

    @headrace.over_rows(setup=lambda device: {"columns": [int(Path(path).read_text())]})
    def pick(x, state):
        return x[:, state["columns"][0]]

    run = functools.partial(headrace.run, pick, store, tmp_path / "out", device="cpu")
    close(run().table()["pick"], VALUES[:, 1])
    assert run().card["parts_resumed"]
    (tmp_path / "column").write_text("2")
    with pytest.raises(headrace.InputError, match="the model of pick changed"):
        run()


def test_a_model_counts_against_the_budget(weigh, store, tmp_path):
    def planned_bytes(ballast_bytes):
        params, out = {"ballast_bytes": ballast_bytes}, tmp_path / str(ballast_bytes)
        result = headrace.run(weigh, store, out, params=params, device="cpu", host_memory="64MiB")
        return result.card["passes"][0]["planned_host_bytes"]

    assert planned_bytes(20 << 20) - planned_bytes(0) == 20 << 20
    with pytest.raises(BudgetError, match="model takes 70"):
        planned_bytes(70 << 20)


def test_a_declared_size_spares_the_setup_while_planning(weigh, store, tmp_path):
    class Declared(Weigh):
        def plan(self, source):
            return headrace.Plan(**vars(super().plan(source)) | {"state_bytes": 70 << 20})

    with pytest.raises(BudgetError):
        headrace.run(Declared(**dict(weigh)), store, tmp_path / "out", device="cpu", host_memory="64MiB")
    assert not loads(weigh)


def test_a_state_is_measured_through_closures_and_objects_that_do_not_pickle():
    weights, holder = np.ones(1000), threading.Thread()
    holder.more = {"twice": [weights, np.ones(50, "f4")]}
    contents = Contents((lambda x: x @ weights, holder), with_digest=True)
    assert 8200 <= contents.size_bytes < 9000
    assert contents.is_partial


def test_a_setup_that_fails_is_shown_by_its_line_before_anything_is_written(weigh, store, tmp_path):
    weigh.weights.write_text("no array")
    with pytest.raises(
        headrace.InputError, match=r"(?s)The setup of weigh on cpu failed.*np.load\(self.weights\)"
    ):
        headrace.run(weigh, store, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def load(device, weights: Path, gain: float = 1.0):
    return gain * device.xp.asarray(np.load(weights))


@headrace.over_tiles(setup=load)
def scaled(x, state, shift: float = 0.0, block: int = headrace.Tunable(1, [2])):
    return {"total": x * state.sum() + shift, "sign": x > 0}


def test_a_functions_setup_adds_its_parameters_to_the_workloads(weigh, store, tmp_path, device):
    params = {"weights": str(weigh.weights), "gain": 3, "shift": 1}
    maps = headrace.run(scaled, store, tmp_path / "out", params=params, device=device).dataset()
    close(maps["total"], VALUES * 3 * WEIGHTS.sum() + 1, atol=1e-5)
    assert maps["sign"].dtype == bool
    assert headrace.verify(tmp_path / "out", workload=scaled(**params)).ok
    assert check_workload(scaled, store, params, device=device)


def test_setup_and_state_remain_free_names_where_no_model_is_loaded(store, tmp_path):
    @headrace.over_rows
    def total(state, setup: int = 2):
        return setup * state.sum(axis=1)

    class Own(total):
        name = "total"

    close(headrace.run(Own, store, tmp_path / "out").table()["total"], 2 * VALUES.sum(axis=1))

    class Helper(Weigh):
        def setup(self):
            return 5

        def compute(self, batch):
            return {"score": batch["x"][:, 0] * self.setup()}

    close(
        headrace.run(Helper(weights="", notes=""), store, tmp_path / "b").table()["score"], 5 * VALUES[:, 0]
    )


def test_a_model_has_a_wider_tolerance_unless_it_gives_its_own():
    strict = headrace.Tolerance(0, 0)
    assert Weigh.tolerance == scaled.tolerance == headrace.Tolerance(1e-4, 1e-4)
    assert headrace.over_rows(lambda x, state: x, setup=load, tolerance=strict).tolerance == strict
    assert headrace.over_rows(lambda x: x).tolerance == headrace.Tolerance()


def test_tunables_lists_each_ones_candidates_with_its_default():
    assert tunables(Weigh) == {"block": (64, 1024, 256)}
    assert (tunables(scaled(weights="")), scaled(weights="").block) == ({"block": (2, 1)}, 1)
    assert tunables(load_workload("stats")) == {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: headrace.Tunable(1, 4), "a list of numbers or words"),
        (lambda: headrace.Tunable(1, [[2]]), "a list of numbers or words"),
        (lambda: headrace.over_rows(lambda x: x, setup=load), "needs a parameter named state"),
        (lambda: headrace.over_rows(lambda x, state: x, setup=lambda: 1), "must take the device"),
        (lambda: headrace.over_rows(lambda x, state: x, setup=WEIGHTS), "is not a function"),
        (lambda: headrace.over_rows(functools.partial(load, gian=2)), "cannot give load those arguments"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(make, message):
    with pytest.raises(headrace.InputError, match=message):
        make()


def weighted(weights, x, xp, power):
    return (x @ xp.asarray(weights)) ** power


def test_a_partials_arguments_are_parameters_or_else_part_of_its_identity(store, tmp_path, device):
    def run(weights, out, **params):
        workload = headrace.over_rows(functools.partial(weighted, weights, power=2))
        return headrace.run(workload, store, tmp_path / out, params=params, device=device)

    close(run(WEIGHTS, "a").table()["weighted"], (VALUES @ WEIGHTS) ** 2)
    close(run(WEIGHTS, "b", power=1).table()["weighted"], VALUES @ WEIGHTS)
    assert run(WEIGHTS.copy(), "a").card["parts_resumed"]
    with pytest.raises(headrace.InputError, match="another job"):
        run(-WEIGHTS, "a")


def test_a_partial_in_a_file_is_found_again_from_its_run_card(store, tmp_path):
    (tmp_path / "own.py").write_text(
        "import functools, headrace\n"
        "def column(x, number):\n    return x[:, number]\n"
        "third = headrace.over_rows(functools.partial(column, number=2))\n"
    )
    close(headrace.run(f"{tmp_path}/own.py:third", store, tmp_path / "out").table()["column"], VALUES[:, 2])
    assert headrace.verify(tmp_path / "out").ok


@pytest.mark.slow
def test_the_example_learns_real_activities_and_scores_them_on_two_workers(tmp_path):
    pytest.importorskip("rdkit")
    example = sys.modules[load_workload(f"{ROOT}/examples/potency.py:Potency").__module__]
    result = example.main(tmp_path, device="cpu", budget="8s")
    assert len(set(headrace.Tuning.open(tmp_path / "sweep").trials()["param.block"].to_pylist())) > 1
    assert len(result.card["workers"]) == 2
    exact, measured = result.table()["activity"].to_numpy(), example.prepare(tmp_path / "again.zarr")
    assert np.corrcoef(exact[::5], measured[::5])[0, 1] > 0.8
    assert headrace.verify(result.out).ok

    def scores(**params):
        workload = example.Potency(weights=tmp_path / "weights.npz", **params)
        rerun = headrace.run(
            workload, tmp_path / "library.zarr", tmp_path / "b", device="cpu", overwrite=True
        )
        return rerun.table()["activity"].to_numpy()

    close(scores(block=100), exact)
    assert 1e-5 < np.abs(scores(precision="float16") - exact).max() < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_examples_network_gives_the_cpus_answer_on_a_gpu(precision, tmp_path):
    shapes = {"hidden": (256, 32), "hidden_bias": 32, "last": 32, "last_bias": 1}
    np.savez(tmp_path / "made_up.npz", **{name: noise(shape) / 10 for name, shape in shapes.items()})
    store = fingerprints.write_store(
        tmp_path / "in.zarr", fingerprints.random_fingerprints(99, 256), ["a"] * 99
    )
    params = {"weights": tmp_path / "made_up.npz", "precision": precision, "block": 16}
    assert check_workload(f"{ROOT}/examples/potency.py:Potency", store, params, device="cuda")


class ScaledOverTime(headrace.Workload):
    def setup(self, device):
        return 3.0

    def plan(self, source):
        outputs = {"total": headrace.Tiles(("y", "x"), np.float32)}
        return headrace.Plan({"v": headrace.Input(source.variable())}, ("y", "x"), outputs)

    def compute(self, batch):
        return {"total": batch["v"].sum(axis=0) * batch.state}


def test_a_workload_keeps_its_state_where_its_input_is_staged(tmp_path):
    values = np.random.default_rng(0).integers(9, size=(64, 256, 256)).astype(np.float32)
    zarr.create_array(tmp_path / "in", data=values, chunks=(1, 256, 256), dimension_names=("time", "y", "x"))
    result = headrace.run(
        ScaledOverTime(), tmp_path / "in", tmp_path / "out", device="cpu", host_memory="12MiB"
    )
    assert any("staged" in each["name"] for each in result.card["passes"])
    np.testing.assert_array_equal(result.dataset()["total"], 3 * values.sum(axis=0))
