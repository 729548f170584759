"""Sweeps of `Tunable` parameters and of `vary`, and the runs that follow them."""

import itertools
import json
import math
import time

import numpy as np
import pytest

import headrace
from headrace import Input, InputError, Plan, Rows, Tiles, Tunable, Workload
from headrace.cli import main
from headrace.report import summary
from headrace.tuning.search import strategy
from support.workloads import write_array

FIXED = {"batch_size": "256KiB", "prefetch": 1, "readers": 1, "device": "cpu", "budget": "5min"}
VALUES = np.linspace(1, 2, 64 * 8, dtype=np.float32).reshape(64, 8)


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr("headrace.tuning.tuner.trial_seconds", lambda budget, listed: 0.01)
    monkeypatch.setattr(strategy, "_MOST_REPEATS", 2)
    monkeypatch.setattr("headrace.tuning.diagnosis.probes.Probes._probe", lambda self, *probes: None)


@pytest.fixture
def values(tmp_path):
    return write_array(tmp_path / "values", VALUES, (16, 8))


class Score(Workload):
    """Only the block 4 does not wait. Its plan and its model both rest on the block."""

    precision: str = "float32"
    scale: float = 1.0
    block: int = Tunable(1, [1, 2, 4])

    def plan(self, source):
        inputs = {"x": Input(source.variable())}
        return Plan(inputs, source.variable().dims[:1], {"score": Rows("float32")}, context=self.block)

    def setup(self, device):
        print(f"loaded {self.block}")
        return {"seconds": 0.02 * (4 - self.block)}

    def compute(self, batch):
        time.sleep(batch.state["seconds"])
        with np.errstate(over="ignore"):
            return {"score": (batch["x"][:, 0] * self.scale).astype(self.precision)}


def used(result):
    return result.card["workloads"][0]["params"]["block"]


@pytest.mark.slow
def test_a_tunable_is_swept_saved_and_used_with_one_load_of_the_model(values, tmp_path, capsys):
    tuning = headrace.tune(Score, values, tmp_path / "sweep", **FIXED | {"batch_size": None})
    card = tuning.card
    assert set(tuning.trials()["param.block"].to_pylist()) == {1, 2, 4}
    assert (tuning.best["params"], card["default"]["settings"]["params"]) == ({"block": 4}, {"block": 1})
    assert card["speedup"] == pytest.approx(card["bytes_per_second"] / card["default_bytes_per_second"])
    assert card["speedup"] > 1.5
    assert not card["defaults_are_fine"]
    if card["beats_default"]:  # A busy machine may leave the gain in doubt.
        assert card["payback_runs"] * card["saved_seconds"] >= card["seconds"] + card["startup_seconds"]
    assert "-p block=4" in card["command"]
    assert "block=4" in summary(tuning.out)
    assert used(headrace.run(Score, values, tmp_path / "best", device="cpu", **tuning.best)) == 4

    fixed = {name: FIXED[name] for name in ("prefetch", "readers", "device")}
    capsys.readouterr()
    result = headrace.run(Score, values, tmp_path / "later", **fixed)
    assert (used(result), capsys.readouterr().out) == (4, "loaded 4\n")
    assert "block" not in result.card["command"]
    np.testing.assert_array_equal(result.table()["score"], VALUES[:, 0])
    assert headrace.verify(result.out, workload=Score).ok
    assert used(headrace.run(Score(block=2), values, tmp_path / "given", **fixed)) == 2
    assert used(headrace.run(Score(scale=2), values, tmp_path / "another job", **fixed)) == 1
    other = write_array(tmp_path / "other", VALUES, (16, 8))
    assert used(headrace.run(Score, [values, other], tmp_path / "each", each=True, **fixed)) == 4
    assert used(headrace.run(Score(scale=2), [values, other], tmp_path / "each 2", each=True, **fixed)) == 1


def test_a_run_that_began_before_the_sweep_goes_on_with_its_own_value(values, tmp_path):
    settings = {name: value for name, value in FIXED.items() if name != "budget"}
    headrace.run(Score, values, tmp_path / "out", **settings)
    assert headrace.tune(Score, values, tmp_path / "out", **FIXED).best["params"] == {"block": 4}
    again = headrace.run(Score, values, tmp_path / "out", **settings)
    assert (used(again), again.card["parts_resumed"]) == (1, 1)
    assert used(headrace.run(Score, values, tmp_path / "out", overwrite=True, **settings)) == 4


def test_a_given_tunable_is_not_swept_and_restricts_the_tuning(values, tmp_path):
    tuning = headrace.tune(Score(block=4), values, tmp_path / "sweep", **FIXED)
    assert set(tuning.trials()["param.block"].to_pylist()) == {4}
    assert "params" not in tuning.best
    assert "-p block" in tuning.card["saving"]["text"]


class Wrong(Score):
    block: int = Tunable(3, [3, 4, 5])

    def plan(self, source):
        if self.block == 5:
            raise InputError("Five is too many.")
        return super().plan(source)

    def compute(self, batch):
        return {"score": super().compute(batch)["score"] * self.block}


def test_values_that_change_the_answer_or_cannot_be_planned_never_win(values, tmp_path):
    tuning = headrace.tune(Wrong, values, tmp_path / "sweep", **FIXED)
    assert tuning.best["params"] == {"block": 3}
    assert (4, "mismatch") in {(row["param.block"], row["status"]) for row in tuning.trials().to_pylist()}
    warnings = " ".join(tuning.card["warnings"])
    assert "leaves out block=5. Five is too many." in warnings
    assert "Values of a Tunable change this job's results" in warnings


def test_tunables_of_several_workloads_go_by_their_workloads_names(values, tmp_path):
    tuning = headrace.tune([Score, "stats"], values, tmp_path / "sweep", **FIXED)
    assert tuning.best["params"] == {"score.block": 4}
    assert "param.score.block" in tuning.trials().column_names


def test_an_interrupted_sweep_of_a_tunable_goes_on(values, tmp_path):
    calls = itertools.count()

    def interrupt(spent, budget):
        if next(calls) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        headrace.tune(Score, values, tmp_path / "sweep", progress=interrupt, **FIXED)
    tuning = headrace.tune(Score, values, tmp_path / "sweep", **FIXED)
    searched = [row["param.block"] for row in tuning.trials().to_pylist() if row["phase"] == "search"]
    assert (tuning.card["trials_resumed"], searched) == (2, [1, 2, 4])


def test_large_models_are_held_one_at_a_time(values, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("headrace.tuning.variants._KEPT_STATE_BYTES", -1)
    headrace.tune(Score, values, tmp_path / "sweep", **FIXED)
    assert capsys.readouterr().out.count("loaded 1") > 1


def test_vary_gives_each_values_error_and_is_never_chosen(values, tmp_path):
    vary = {"precision": ["float32", "float16"], "scale": [1, 1e6]}
    tuning = headrace.tune(Score(block=4), values, tmp_path / "sweep", vary=vary, **FIXED)
    column = VALUES[:, 0]
    expected = {
        ("float32", 1): 0,
        ("float32", 1e6): float((column * 1e6).max()) - float(column.max()),
        ("float16", 1): np.abs(column.astype("float16") - column).max(),
        ("float16", 1e6): math.inf,
    }
    rows = tuning.trials().to_pylist()
    varied = [row for row in rows if row["phase"] == "vary"]
    assert {(row["param.precision"], row["param.scale"]): row["max_error"] for row in varied} == expected
    assert all(row["bytes_per_second"] > 0 for row in varied)
    assert {(row["param.precision"], row["max_error"]) for row in rows if row not in varied} == {
        ("float32", None)
    }
    assert [entry["finite"] for entry in tuning.card["vary"]] == [True, True, True, False]
    assert "params" not in tuning.best
    assert "precision" not in tuning.card["command"]
    assert "unbounded" in summary(tuning.out)


class Rounded(Workload):
    dtype: str = "float32"
    name_of_output: str = "tile"

    def plan(self, source):
        variable = source.variable()
        return Plan(
            {"x": Input(variable)}, variable.dims, {self.name_of_output: Tiles(variable.dims, self.dtype)}
        )

    def compute(self, batch):
        if self.dtype == "int8":
            raise ValueError("no such precision")
        return {self.name_of_output: batch["x"]}


def test_vary_compares_arrays_of_other_types_and_reports_a_value_that_fails(values, tmp_path):
    vary = {"dtype": ["float32", "float16", "int8"]}
    first, half, broken = headrace.tune(Rounded, values, tmp_path / "a", vary=vary, **FIXED).card["vary"]
    assert (first["max_error"], half["max_error"]) == (0, np.abs(VALUES.astype("float16") - VALUES).max())
    assert (broken["max_error"], broken["bytes_per_second"]) == (None, None)
    assert "no such precision" in broken["detail"]
    _, renamed = headrace.tune(
        Rounded, values, tmp_path / "b", vary={"name_of_output": ["a", "b"]}, **FIXED
    ).card["vary"]
    assert renamed["max_error"] is None
    assert "other names" in renamed["detail"]


def test_the_command_line_takes_vary(values, tmp_path, capsys):
    words = ["tune", f"{__file__}:Rounded", str(values), "--out", str(tmp_path / "out"), "--direct", "--json"]
    with pytest.raises(SystemExit) as ended:
        main(
            [
                *words,
                "--device",
                "cpu",
                "--prefetch",
                "1",
                "--readers",
                "1",
                "--vary",
                "dtype=float32, float16",
            ]
        )
    assert not ended.value.code
    entries = json.loads(capsys.readouterr().out)["vary"]
    assert [entry["params"] for entry in entries] == [{"dtype": "float32"}, {"dtype": "float16"}]


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ({"precison": ["float16"]}, "Did you mean 'precision'"),
        ({"scale": [1, "big"]}, "'scale' cannot be 'big'"),
        ({"scale": []}, "'vary' cannot be"),
        ({"precision": "float16"}, "'vary' cannot be"),
        ({"prefetch": [1, 2]}, "--prefetch A,B"),
        ({"scale": range(65)}, "65 combinations"),
    ],
)
def test_a_bad_vary_is_refused_before_anything_is_written(values, tmp_path, vary, words):
    with pytest.raises(InputError, match=words):
        headrace.tune(Score, values, tmp_path / "out", vary=vary, **FIXED)
    assert not (tmp_path / "out").exists()
