"""What a folder says after an update that failed or had nothing to do, and after an edit to its results."""

import os

import numpy as np
import pytest
import zarr

import headrace
from headrace.errors import HeadraceError, InputError
from headrace.report import summary
from support import runs
from support.runs import COLUMNS
from support.updates import touch_later

KINDS = ["table", "map"]


def grow(store):
    zarr.open_array(store).append(np.ones((4, COLUMNS)))


def backdate(out):
    """As if all had been written an hour ago."""
    for path in out.rglob("*"):
        earlier_ns = path.stat().st_mtime_ns - 3600 * 10**9
        os.utime(path, ns=(earlier_ns, earlier_ns))


def fail_an_update(store, out):
    """Gives the function that mends the store."""
    grow(store)
    chunk = store / f"c/{runs.ROWS // 2}/0"
    content = chunk.read_bytes()
    chunk.write_bytes(content[:5])
    with pytest.raises(HeadraceError, match="damaged"):
        runs.run(KINDS, store, out, update=True)
    return lambda: chunk.write_bytes(content)


def test_the_card_the_report_and_the_result_say_that_an_update_failed(store, out, caplog):
    table, trace = runs.run(KINDS, store, out).table(), (out / "trace.json").read_bytes()
    mend = fail_an_update(store, out)
    result = headrace.Result.open(out)
    assert (result.card["status"], result.card["unfinished_update"]["status"]) == ("complete", "failed")
    (warning,) = result.card["warnings"]
    assert "is damaged" in warning
    assert result.table() == table
    assert (out / "trace.json").read_bytes() == trace
    for text in (warning, caplog.text, summary(out), (out / "report.html").read_text()):
        assert "may be out of date: an update failed" in text
    mend()
    card = runs.run(KINDS, store, out, update=True).card
    assert "unfinished_update" not in card
    assert not card["warnings"]


def test_an_update_with_nothing_to_do_does_not_claim_the_earlier_ones_work(store, out):
    runs.run(["array"], store, out)
    grow(store)
    earlier = runs.run(["array"], store, out, update=True).card
    assert earlier["warnings"]
    for _ in range(2):
        card = runs.run(["array"], store, out, update=True).card
        assert card["verdict"].startswith("Nothing has changed")
        assert card["verdict"].partition(". ")[2] == earlier["verdict"]
        assert not card["warnings"]


def test_an_edit_made_right_after_a_run_is_not_carried_into_an_update(store, out):
    runs.run(KINDS, store, out)
    zarr.open_group(out / "map.zarr")["total"][0] = -1
    touch_later(out / "map.zarr/total/c/0/0")
    grow(store)
    result = runs.run(KINDS, store, out, update=True)
    assert result.card["parts_resumed"] == runs.PARTS - 1
    assert "changed after the run" in result.card["warnings"][0]
    np.testing.assert_array_equal(result.dataset()["total"], 2 * zarr.open_array(store)[:])


@pytest.mark.parametrize("setting", ["update", "overwrite"])
def test_a_run_with_nothing_to_do_does_not_hide_a_later_edit(setting, store, out):
    runs.run(KINDS, store, out)
    backdate(out)
    zarr.open_group(out / "map.zarr")["total"][0] = -1
    runs.run(KINDS, store, out, update=True)
    grow(store)
    with pytest.raises(InputError, match="changed after the run"):
        runs.run(KINDS, store, out, **{setting: True})
    assert zarr.open_group(out / "map.zarr")["total"][0, 0] == -1


def test_an_edit_made_after_a_failed_update_is_not_lost(store, out):
    runs.run(KINDS, store, out)
    fail_an_update(store, out)()
    backdate(out)
    zarr.open_group(out / "map.zarr")["total"][0] = -1
    with pytest.raises(InputError, match="changed after the run"):
        runs.run(KINDS, store, out, update=True)
