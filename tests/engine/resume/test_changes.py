import json
import os
import textwrap
from dataclasses import replace

import numpy as np
import pytest
import zarr

import headrace
from headrace.api.run import check_job, open_run
from headrace.errors import InputError
from headrace.job import make_job
from headrace.workload import Input
from support import runs


def interrupted(kinds, store, out, **settings):
    with pytest.raises(KeyboardInterrupt):
        runs.run(kinds, store, out, progress=runs.stop_after(2), prefetch=0, **settings)
    assert runs.status(out) == "interrupted"


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


@pytest.fixture(params=[interrupted, runs.run], ids=["unfinished", "complete"])
def begun(request, store, out):
    request.param(["table"], store, out)
    return listing(out)


def test_a_changed_parameter_is_refused_with_both_values(begun, store, out):
    with pytest.raises(InputError, match=r"table\.factor was 2\.0 and is now 3\.0.*--overwrite"):
        runs.run(["table"], store, out, factor=3)
    assert listing(out) == begun


def test_a_changed_chunk_is_refused_by_its_key(begun, store, out):
    zarr.open_array(store)[2] = 7
    with pytest.raises(InputError, match="chunk c/1/0 of data changed"):
        runs.run(["table"], store, out)
    assert listing(out) == begun


def test_a_changed_shape_is_refused_with_both_shapes(store, out):
    headrace.run("stats", store, out)
    zarr.open_array(store).append(np.ones((2, runs.COLUMNS)))
    with pytest.raises(InputError, match=r"shape of data was \[24, 64\] and is now \[26, 64\]"):
        headrace.run("stats", store, out)


def test_a_chunk_that_no_finished_part_read_may_change(store, out):
    interrupted(["table"], store, out)
    assert len(runs.markers(out)) < runs.PARTS
    zarr.open_array(store)[-1] = 7
    assert runs.run(["table"], store, out).card["parts_resumed"] >= 2
    runs.assert_right(["table"], store, out)


def test_the_manifests_part_size_and_device_win_over_new_settings(store, out):
    interrupted(["table"], store, out)
    card = runs.run(["table"], store, out, part_size="1GiB", device="test").card
    assert (card["parts_total"], card["settings"]["device"]) == (runs.PARTS, "cpu")
    assert "began on cpu" in card["warnings"][0]


WORKLOAD = """
    from headrace.outputs import Sum
    from headrace.workload import Input, Plan, Workload

    SCALE = 2

    def helper(x):
        return x.sum() * SCALE

    class Mine(Workload):
        def plan(self, source):
            return Plan({"x": Input(source.variable())}, ("row",), {"total": Sum()})

        def compute(self, batch):
            return {"total": helper(batch["x"])}
"""
EDITS = {
    "method": ('batch["x"])', 'batch["x"] + 1)'),
    "helper": ("x.sum()", "x.max()"),
    "constant": ("= 2", "= 3"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_code_is_refused_but_a_new_comment_is_not(edit, store, out, tmp_path):
    def run(text):
        (tmp_path / "mine.py").write_text(textwrap.dedent(text))
        return headrace.run(f"{tmp_path}/mine.py:Mine", store, out).card

    run(WORKLOAD)
    assert run("# A remark.\n" + textwrap.dedent(WORKLOAD))["parts_resumed"]
    with pytest.raises(InputError, match=r"the code of mine .* changed"):
        run(WORKLOAD.replace(*EDITS[edit]))


def test_a_class_edited_at_a_prompt_is_refused(store, out):
    def run(text):
        cell = {"__name__": "typed_in"}
        exec(textwrap.dedent(text), cell)
        return headrace.run(cell["Mine"], store, out).card

    run(WORKLOAD)
    assert run(WORKLOAD)["parts_resumed"]
    with pytest.raises(InputError, match="the code of mine"):
        run(WORKLOAD.replace(*EDITS["helper"]))


def test_a_plan_that_changes_without_its_code_is_refused(store, out, monkeypatch):
    class Windowed(runs.Reduced):
        def plan(self, source):
            halo = {"row": (int(os.environ["HALO"]), 0)}
            return replace(
                super().plan(source), inputs={"x": Input(source.variable(), halo=halo, boundary="wrap")}
            )

    monkeypatch.setenv("HALO", "1")
    headrace.run(Windowed, store, out)
    monkeypatch.setenv("HALO", "2")
    with pytest.raises(InputError, match="the plan of windowed changed"):
        headrace.run(Windowed, store, out)


def test_overwrite_removes_only_what_headrace_wrote(store, out):
    runs.run(["table", "array"], store, out)
    for name in ("notes.txt", "other.parquet"):
        (out / name).write_text("mine")
    runs.run(["reduced"], store, out, overwrite=True)
    kept = {
        ".headrace",
        "notes.txt",
        "other.parquet",
        "reduced.parquet",
        "run.json",
        "report.html",
        "trace.json",
    }
    assert {path.name for path in out.iterdir()} == kept


@pytest.mark.parametrize("name", ["table.parquet", "run.json", "report.html"])
def test_a_users_file_in_the_way_is_refused_even_with_overwrite(name, store, out):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(InputError, match="headrace did not write it"):
        runs.run(["table"], store, out, overwrite=True)
    assert listing(out) == {out / name: b"mine"}


def test_a_result_that_is_the_input_is_not_overwritten(store, out):
    runs.run(["array"], store, out)
    with pytest.raises(InputError, match="would be lost"):
        headrace.run("stats", out / "array.zarr", out, overwrite=True)


def test_results_stay_protected_when_their_markers_are_gone(store, out):
    runs.run(["table"], store, out)
    for marker in runs.markers(out):
        marker.unlink()
    with pytest.raises(InputError, match="another job"):
        runs.run(["reduced"], store, out)


def test_a_complete_run_is_not_computed_again_and_keeps_its_figures(store, out):
    first = runs.run(["table", "array"], store, out).card
    table, trace = (out / "table.parquet").stat().st_ino, (out / "trace.json").read_bytes()
    again = runs.run(["table", "array"], store, out).card
    assert again == first | {"parts_resumed": first["parts_total"], "verdict": again["verdict"]}
    assert ((out / "table.parquet").stat().st_ino, (out / "trace.json").read_bytes()) == (table, trace)


def test_a_moved_output_folder_resumes(store, out, tmp_path):
    interrupted(["array"], store, out)
    moved = out.rename(tmp_path / "moved")
    assert runs.run(["array"], store, moved).card["parts_resumed"] >= 2
    runs.assert_right(["array"], store, moved)


def test_a_damaged_card_is_made_again(store, out):
    runs.run(["table"], store, out)
    os.truncate(out / "run.json", 10)
    assert runs.run(["table"], store, out).card["parts_resumed"] == runs.PARTS


def test_a_newer_format_is_refused(store, out):
    runs.run(["table"], store, out)
    manifest = out / ".headrace" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="Upgrade headrace"):
        runs.run(["table"], store, out)


def test_a_second_run_is_refused_while_the_first_lives(forks, store, out):
    with open_run(make_job(runs.Table(), store, out, settings=runs.SETTINGS)) as first:
        assert "Another run is using" in forks.run(["table"], store, out, overwrite=True)["error"]
        with pytest.raises(InputError, match="Another run is using"):
            runs.run(["table"], store, out)
        first.stream()
        first.gather()
    runs.assert_right(["table"], store, out)


def test_checking_a_job_refuses_as_a_run_would_and_writes_nothing(store, out):
    assert check_job(make_job(runs.Table(), store, out, settings={"workers": 2}))["status"] == "planned"
    assert not out.exists()
    runs.run(["table"], store, out)
    with pytest.raises(InputError, match="another job"):
        check_job(make_job(runs.Table(factor=3), store, out))


def test_gathering_before_streaming_is_refused(store, out):
    with pytest.raises(InputError, match="missing"), open_run(make_job(runs.Table(), store, out)) as run:
        run.gather()
    assert runs.status(out) == "failed"
