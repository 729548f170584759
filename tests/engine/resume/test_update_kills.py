"""A kill during an update loses neither the old result nor the new parts. HEADRACE_TEST_KILLS=30 tries every moment."""

import random
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import zarr

import headrace
from support import runs
from support.runs import COLUMNS, KILLS, PARTS

KINDS = ["table", "map", "reduced"]


def results(out):
    tables = [
        pyarrow.parquet.read_table(out / f"{kind}.parquet")["total"].to_numpy()
        for kind in ("table", "reduced")
    ]
    return [*tables, zarr.open_group(out / "map.zarr")["total"][:]]


def expected(store):
    values = 2 * zarr.open_array(store)[:]
    return [values.sum(axis=1), values.sum(axis=0), values]


def grow(store, rows):
    zarr.open_array(store).append(np.random.default_rng(rows).integers(1, 1000, (rows, COLUMNS)))


def assert_each_result_is_one_of(out, versions):
    assert runs.status(out) == "complete"
    for number, found in enumerate(results(out)):
        assert any(np.array_equal(found, version[number]) for version in versions)


@pytest.mark.slow
def test_a_kill_before_any_change_to_a_file_leaves_whole_results_and_the_new_parts(forks, store, tmp_path):
    first, old = tmp_path / "first", expected(store)
    runs.run(KINDS, store, first)
    zarr.open_array(store)[5] = 7
    grow(store, 12)
    new = expected(store)
    changes = forks.run(KINDS, store, shutil.copytree(first, tmp_path / "whole"), update=True)["changes"]
    for change in range(1, changes + 1, 1 if KILLS >= 30 else 13):
        out = shutil.copytree(first, tmp_path / f"out{change}")
        assert forks.run(KINDS, store, out, {"kill_at": change}, update=True)["killed"]
        assert_each_result_is_one_of(out, [old, new])
        # Of the first run's markers, one is void. Each further one is of a new part.
        has_switched = '"updating": true' in (out / ".headrace/manifest.json").read_text()
        finished = len(runs.markers(out)) if has_switched else PARTS - 1
        card = runs.run(KINDS, store, out, update=True).card
        assert card["parts_resumed"] >= finished
        assert_each_result_is_one_of(out, [new])
        assert not (out / ".headrace/arrays").exists()


def test_the_parts_that_a_killed_update_finished_are_kept_after_further_growth(forks, store, out):
    old = expected(store)
    runs.run(KINDS, store, out)
    grow(store, 48)
    assert forks.run(KINDS, store, out, {"kill_at_commit": 10}, update=True, prefetch=0)["killed"]
    assert_each_result_is_one_of(out, [old])
    assert headrace.Result.open(out).card["unfinished_update"]["status"] == "running"
    finished = len(runs.markers(out))
    grow(store, 5)
    assert runs.run(KINDS, store, out, update=True).card["parts_resumed"] == finished > PARTS
    assert_each_result_is_one_of(out, [expected(store)])


def test_updates_that_are_killed_while_the_store_goes_on_growing_end_right(forks, store, out):
    chance, versions, kills = random.Random(1), [expected(store)], 0
    runs.run(KINDS, store, out)
    grow(store, 3)
    whole = forks.run(KINDS, store, out, update=True)
    versions.append(expected(store))
    for _ in range(KILLS):
        grow(store, chance.randint(1, 5))
        zarr.open_array(store)[chance.randrange(runs.ROWS)] = chance.randrange(1000)
        versions.append(expected(store))
        on_the_clock = {"kill_after": chance.uniform(0, 1) * whole["seconds"]}
        fate = chance.choice([on_the_clock, {"kill_at": chance.randint(1, whole["changes"])}])
        outcome = forks.run(KINDS, store, out, fate, update=True)
        assert outcome["killed"] or not outcome["error"]
        kills += outcome["killed"]
        assert_each_result_is_one_of(out, versions)
    assert runs.run(KINDS, store, out, update=True).card["parts_resumed"]
    assert_each_result_is_one_of(out, versions[-1:])
    assert kills
