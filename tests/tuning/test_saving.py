"""Which later runs get a sweep's winner."""

from contextlib import contextmanager

import pytest
import zarr

import headrace
from headrace.api.tune import tune_if_needed
from headrace.devices.machine import find_machine
from headrace.engine.prepare import plan_job
from headrace.job import make_job
from headrace.tuning.restrictions import find_tuning, save_tuning
from headrace.tuning.saved import save_settings
from headrace.tuning.search import strategy as search
from headrace.tuning.search.space import StepSpace
from headrace.tuning.timing.evaluator import LiveEvaluator
from headrace.tuning.timing.time_budget import TimeBudget


@pytest.fixture(autouse=True)
def _no_climbing(monkeypatch):
    """What is saved does not depend on how far the search goes."""
    monkeypatch.setattr("headrace.tuning.tuner.trial_seconds", lambda budget, listed: 0.01)
    monkeypatch.setattr(search, "_CLIMB_UNTIL", 0)
    monkeypatch.setattr(search, "_RACE_UNTIL", 0)
    monkeypatch.setattr("headrace.tuning.diagnosis.probes.Probes._probe", lambda self, *probes: None)


@pytest.fixture
def job(store, tmp_path):
    return lambda **settings: make_job("stats", store, tmp_path / "out", {}, {"device": "cpu", **settings})


@pytest.fixture
def sweep(store, tmp_path):
    return lambda **given: headrace.tune(
        "stats", store, tmp_path / "sweep", device="cpu", budget="5min", **given
    )


def found(job):
    settings = find_tuning(plan_job(job), find_machine("cpu"))
    return settings and settings.model_dump(
        include={"batch_size", "prefetch", "readers", "workers", "decode"}
    )


def sources(store, out, **settings):
    return headrace.run("stats", store, out, device="cpu", **settings).card["settings_sources"]


def test_a_free_sweep_serves_every_run_and_no_fixed_one_replaces_it(sweep, job, store, tmp_path):
    free = sweep()
    assert "Later runs pick these settings up" in free.card["verdict"]
    fixed = sweep(prefetch=0, readers=1)
    assert found(job()) == found(job(prefetch=0)) == found(job(host_memory="1GiB")) == free.best
    assert found(job(prefetch=0, readers=1)) == fixed.best != free.best
    used = sources(store, tmp_path / "run", readers=2)
    assert (used["prefetch"], used["readers"]) == ("saved tuning", "given")


@pytest.mark.parametrize(
    "given",
    [{"prefetch": 0}, {"host_memory": "4MiB"}, {"device_memory": "4MiB"}, {"part_size": "64KiB"}],
    ids=str,
)
def test_a_restricted_sweep_serves_only_runs_with_the_same_restrictions(sweep, job, store, tmp_path, given):
    tuning = sweep(**given)
    assert f"with the same --{next(iter(given)).replace('_', '-')}" in tuning.card["verdict"]
    assert found(job(**given)) == tuning.best
    assert tune_if_needed(job(**given)) is None
    assert found(job(**given, readers=1)) is None
    assert set(sources(store, tmp_path / "run").values()) == {"rule of thumb"}


def test_a_run_uses_the_tuning_that_was_made_for_its_restrictions(job, store, tmp_path):
    tune_if_needed(job(host_memory="4MiB"), "5min")
    assert sources(store, tmp_path / "out", host_memory="4MiB")["prefetch"] == "saved tuning"


def test_the_winner_of_a_list_is_not_saved(sweep, job):
    tuning = sweep(prefetch=[0, 1])
    assert "do not pick these settings up" in tuning.card["verdict"]
    assert found(job()) is found(job(prefetch=tuning.best["prefetch"])) is None


def test_a_winner_that_never_met_the_rule_of_thumb_is_not_saved(sweep, job, monkeypatch):
    """A short budget starts the search from smaller batches, and may end it there."""

    @contextmanager
    def too_late(time_budget):
        time_budget.charge(time_budget.budget_seconds)
        yield

    monkeypatch.setattr(
        StepSpace,
        "starting_point",
        lambda space, given, params=(): space.rule_of_thumb({"batch_size": "64KiB"}),
    )
    monkeypatch.setattr(LiveEvaluator, "spent_share", lambda evaluator: 2.0)
    monkeypatch.setattr(TimeBudget, "overtime", too_late)
    card = sweep().card
    assert "longer --budget" in card["saving"]["text"]
    assert (card["speedup"], card["defaults_are_fine"], card["payback_runs"]) == (None, False, None)
    assert found(job()) is None


@pytest.mark.parametrize(
    ("change", "used"), [({}, True), ({"batch_size": 4}, False), ({"workers": 2}, False)]
)
def test_an_older_file_is_ignored_if_no_search_could_have_chosen_its_settings(job, change, used):
    best = {"batch_size": "64KiB", "prefetch": 1, "readers": 1, "workers": 1, "decode": "host"} | change
    save_settings(plan_job(job()), find_machine("cpu"), best)
    assert found(job()) == (best if used else None)


@pytest.mark.parametrize("restrictions", [{}, {"prefetch": 1}], ids=str)
def test_a_tuning_survives_growth_and_a_void_one_is_announced(tmp_path, restrictions):
    def nightly():
        card = headrace.run("stats", store, tmp_path / "out", update=True, **settings).card
        return card["settings_sources"]["readers"], [each for each in card["warnings"] if "tuning" in each]

    store, settings = tmp_path / "growing", {"device": "cpu", **restrictions}
    array = zarr.create_array(store, shape=(100, 8), chunks=(10, 8), dtype="f4")
    assert nightly() == ("rule of thumb", [])
    best = {"batch_size": "64KiB", "prefetch": 1, "readers": 1, "workers": 1, "decode": "host"}
    planned = plan_job(make_job("stats", store, tmp_path / "out", {}, settings))
    save_tuning(planned, find_machine("cpu"), restrictions, best)
    for rows in (101, 800):
        array.resize((rows, 8))
        assert nightly() == ("saved tuning", [])
    array.resize((801, 8))
    source, (warning,) = nightly()
    assert source == "rule of thumb"
    assert "no longer holds, after a change of the input's size" in warning
