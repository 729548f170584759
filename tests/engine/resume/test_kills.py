"""HEADRACE_TEST_KILLS sets how many runs are killed; from 30 on, some of them have a local cluster."""

import itertools
import random

import pytest

from support import runs
from support.runs import KILLS

JOBS = [["table"], ["array"], ["reduced"], ["table", "array", "reduced"]]


def assert_nothing_looks_finished_that_is_not(kinds, store, out):
    present = [kind for kind in kinds if runs.result_path(out, kind).exists()]
    runs.assert_right(present, store, out)
    assert runs.status(out) in ((None, "running", "complete") if present == kinds else (None, "running"))


@pytest.mark.timeout(300 + 10 * KILLS)
def test_killed_runs_end_as_an_undisturbed_one_and_redo_no_finished_part(forks, store, tmp_path):
    chance, kills, partial = random.Random(4), 0, 0
    for number, kinds in enumerate(itertools.cycle(JOBS)):
        out, workers = tmp_path / f"out{number}", 2 if KILLS >= 30 and number % 9 == 8 else 1
        whole = forks.run(kinds, store, tmp_path / f"whole{number}", workers=workers)
        finished = {}
        for _ in range(chance.randint(1, 3)):
            settings = {"batch_size": chance.choice([2, 4]), "prefetch": chance.choice([0, 3])}
            # Moments on the clock land mostly in long stretches, so half are just before a change to a file.
            on_the_clock = {"kill_after": chance.uniform(0.8 * (workers > 1), 1) * whole["seconds"]}
            fate = chance.choice([on_the_clock, {"kill_at": chance.randint(1, whole["changes"])}])
            kills += forks.run(kinds, store, out, fate, workers=workers, **settings)["killed"]
            assert_nothing_looks_finished_that_is_not(kinds, store, out)
            assert finished.items() <= runs.markers(out).items()
            finished = runs.markers(out)
        card = runs.run(kinds, store, out).card
        runs.assert_right(kinds, store, out)
        assert finished.items() <= runs.markers(out).items()
        assert card["status"] == "complete"
        assert (
            card["parts_resumed"] >= len(finished) if workers > 1 else card["parts_resumed"] == len(finished)
        )
        assert not list(out.rglob("*.headrace-tmp"))
        partial += 0 < len(finished) < card["parts_total"]
        if kills >= KILLS and partial:
            print(
                f"{kills} kills over {number + 1} jobs, {partial} of which resumed with only some parts done"
            )
            return


def test_a_kill_at_any_step_of_overwriting_never_mixes_two_jobs(forks, store, tmp_path):
    kinds = ["table", "array"]

    def overwritten(out, fate=None):
        runs.run(kinds, store, out, factor=5, part_size="1MiB")
        return forks.run(kinds, store, out, fate, overwrite=True, part_size="1MiB")

    for change in range(1, overwritten(tmp_path / "whole")["changes"], 1 if KILLS >= 30 else 13):
        out = tmp_path / f"out{change}"
        overwritten(out, {"kill_at": change})
        if runs.status(out) == "complete":
            factor = runs.headrace.Result.open(out).card["workloads"][0]["params"]["factor"]
            runs.assert_right(kinds, store, out, factor)
        runs.run(kinds, store, out, overwrite=True, part_size="1MiB")
        runs.assert_right(kinds, store, out)


@pytest.mark.parametrize("folder", [".", ".headrace", ".headrace/parts"])
def test_the_next_run_removes_a_file_that_a_kill_left_half_written(store, tmp_path, folder):
    out = tmp_path / "out"
    runs.run(["table"], store, out)
    (left := out / folder / ".cut.headrace-tmp").write_text("{")
    runs.run(["table"], store, out)
    assert not left.exists()
