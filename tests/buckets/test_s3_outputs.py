"""Runs whose output is in SeaweedFS, a real S3 server, on loopback."""

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr

import headrace
from headrace.buckets import lease, working_copy
from headrace.buckets.client import Bucket
from headrace.errors import HeadraceError, InputError, StorageError
from headrace.report import summary, write_report
from headrace.storage.objects.credentials import using_credentials
from support import manual
from support.clusters import eventually
from support.commands import python, started, until
from support.rasters import after, cube
from support.runs import KINDS, PARTS, assert_right, make_store, run, stop_after
from support.s3 import KEY, SECRET, bucket, serving_s3

pytestmark = pytest.mark.slow

ALL = list(KINDS)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with serving_s3(tmp_path_factory.mktemp("weed")) as url:
        yield url


class Output:
    """A URL of its own in the bucket, as any S3 client sees it."""

    def __init__(self, endpoint, folder):
        self._store, self._prefix, self._folder = bucket(endpoint, "private"), uuid.uuid4().hex, folder
        self.url = f"s3://private/{self._prefix}"

    def all_keys(self):
        return {meta["path"].partition("/")[2] for page in self._store.list(self._prefix) for meta in page}

    def shown(self):
        return {key for key in self.all_keys() if ".headrace" not in key}

    def get(self, key):
        with suppress(FileNotFoundError):
            return bytes(self._store.get(f"{self._prefix}/{key}").bytes())

    def put(self, key, content):
        self._store.put(f"{self._prefix}/{key}", content)

    def delete(self, key):
        self._store.delete(f"{self._prefix}/{key}")

    def status(self):
        return json.loads(self.get("run.json") or "{}").get("status")

    def saved_parts(self):
        return sum(
            name.endswith(".part")
            for name in json.loads(self.get(".headrace/objects.json") or '{"files": []}')["files"]
        )

    def download(self):
        folder = self._folder / uuid.uuid4().hex
        for key in self.shown():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.get(key))
        return folder


@pytest.fixture
def out(endpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "STALE_SECONDS", 1.5)
    return Output(endpoint, tmp_path)


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "in.zarr")


@pytest.fixture
def move(tmp_path, monkeypatch):
    """Go on as on another machine."""
    return lambda: monkeypatch.setenv("HEADRACE_HOME", str(tmp_path / uuid.uuid4().hex))


def test_results_are_read_verified_and_reported_by_their_url(out, store, move):
    card = run(ALL, store, out.url + "/").card
    assert_right(ALL, store, out.download())
    assert {"run.json", "report.html", "trace.json"} < out.shown()
    assert f"--out {out.url} " in card["command"]
    assert not list(Path(os.environ["HEADRACE_HOME"]).rglob("*.parquet"))
    move()
    result, values = headrace.Result.open(out.url), zarr.open_array(store)[:]
    np.testing.assert_array_equal(result.table("table")["total"], values.sum(axis=1) * 2)
    np.testing.assert_array_equal(result.dataset()["total"], values * 2 - values.sum(axis=0))
    assert headrace.verify(out.url).ok
    assert write_report(out.url, 2.5) == f"{out.url}/report.html"
    assert b"2.50 an hour" in out.get("report.html")
    assert f"{out.url}/array.zarr" in summary(out.url)
    assert run(ALL, store, out.url).card["parts_resumed"] == card["parts_total"]
    assert not any(SECRET.encode() in out.get(key) for key in out.all_keys())
    out.put("array.zarr/total/c/0/0", out.get("array.zarr/total/c/1/0"))
    assert not headrace.verify(out.url, sample="all").ok


def test_the_manuals_commands_run(out, tmp_path):
    days, store = np.array([0, 400, 800]), tmp_path / "scenes.zarr"
    cube(np.ones((3, 4, 5)) * days[:, None, None] / 365.25, after(days)).to_zarr(store, consolidated=False)
    for path in filter(Path.is_file, store.rglob("*")):
        out.put(str(path.relative_to(tmp_path)), path.read_bytes())
    ((_, text),) = manual.blocks("docs/buckets.md")
    manual.run_script(text.replace("s3://lab", out.url))
    np.testing.assert_allclose(
        headrace.Result.open(f"{out.url}/results/trend").dataset()["slope"], 1, rtol=1e-5
    )


STALLING = """
import os, sys, time, headrace
from support.runs import KINDS, SETTINGS
class Stalling(KINDS["array"]):
    name = "array"
    def compute(self, batch):
        if batch.region["row"].start >= 12 and "STALL" in os.environ:
            time.sleep(300)
        return super().compute(batch)
print(headrace.run([Stalling(factor=2), KINDS["table"](factor=2)], *sys.argv[1:], **SETTINGS).card["parts_resumed"])
"""


@pytest.mark.parametrize("machine", ["same", "other"])
def test_a_killed_run_resumes_and_equals_a_local_one(out, store, tmp_path, move, monkeypatch, machine):
    (tmp_path / "job.py").write_text(STALLING)
    tests = Path(__file__).parents[1]
    with started(tmp_path / "job.py", store, out.url, log=tmp_path / "log", STALL=1, PYTHONPATH=tests) as job:
        until(lambda: out.saved_parts() >= PARTS + 3, job)
        if machine == "other":
            move()
        monkeypatch.setattr(lease, "STALE_SECONDS", 30)
        with pytest.raises(InputError, match=f"Another run is using {out.url}"):
            run(["table"], store, out.url)
    assert (out.shown(), out.status()) == ({"run.json"}, "running")
    with pytest.raises(InputError, match="still going, or it was killed"):
        headrace.Result.open(out.url).table()
    done = python(tmp_path / "job.py", store, out.url, PYTHONPATH=tests)
    assert int(done.stdout) >= PARTS + 3, done.stderr
    assert ("Waiting up to" in done.stderr) == (machine == "other")
    local, remote = run(["array", "table"], store, tmp_path / "local").out, out.download()
    assert out.shown() == {
        str(path.relative_to(local))
        for path in local.rglob("*")
        if path.is_file() and ".headrace" not in path.parts
    }
    for key in out.shown() - {"run.json", "report.html", "trace.json"}:
        assert (remote / key).read_bytes() == (local / key).read_bytes(), key


class Cut(BaseException):
    """The process ends here: from now on no request of its arrives."""


def test_an_update_that_is_cut_off_at_any_request_shows_only_whole_results(out, store, tmp_path, move):
    old, kinds = make_store(tmp_path / "old.zarr"), ["table", "array"]
    run(kinds, store, out.url)
    before = {key: out.get(key) for key in out.all_keys()}
    zarr.open_array(store, mode="r+")[5] = 7
    retrying, outcomes = Bucket._retrying, []
    for allowed in range(2, 400, 11):
        left = allowed

        def cutting(self, key, request, verb="read"):
            nonlocal left
            left -= verb != "read" and key != lease.KEY
            if left < 0 and key != lease.KEY:
                raise Cut
            return retrying(self, key, request, verb)

        move()
        with suppress(Cut), pytest.MonkeyPatch.context() as patch:
            patch.setattr(Bucket, "_retrying", cutting)
            patch.setattr(working_copy, "SAVE_SECONDS", 1000)
            run(kinds, store, out.url, update=True)
        if left >= 0:
            break
        card = out.get("run.json") or b""
        is_old = card == before["run.json"] or b"unfinished_update" in card
        outcomes.append("old" if is_old else out.status())
        if out.status() == "complete":
            assert_right(kinds, old if is_old else store, out.download())
        elif out.get("array.zarr/zarr.json") and out.get("run.json") is None:
            assert len({key for key in out.shown() if "/c/" in key}) == len(
                [key for key in before if "/c/" in key]
            )
        move()
        run(kinds, store, out.url, update=True)
        assert_right(kinds, store, out.download())
        for key in out.all_keys() - before.keys():
            out.delete(key)
        for key, content in before.items():
            out.put(key, content)
    assert {"old", None} <= set(outcomes)


@pytest.mark.parametrize("key", ["table.parquet", "run.json", "array.zarr/notes.txt"])
def test_an_object_in_the_way_is_refused_before_any_work(out, store, key):
    out.put(key, b"mine")
    with pytest.raises(InputError, match="headrace did not write it"):
        run(ALL, store, out.url, overwrite=True)
    assert {key: out.get(key) for key in out.all_keys()} == {key: b"mine"}


def test_overwriting_removes_only_what_headrace_wrote(out, store):
    out.put("notes/a.txt", b"mine")
    run(ALL, store, out.url)
    with pytest.raises(InputError, match=f"^{out.url} holds the results of another job"):
        run(["table"], store, out.url)
    with pytest.raises(InputError, match="would be lost"):
        headrace.run("stats", f"{out.url}/array.zarr", out.url, overwrite=True)
    for key in ("array.zarr/mine/zarr.json", "reduced.parquet"):
        ours = out.get(key)
        out.put(key, b"mine")
        with pytest.raises(InputError, match=f"{key} exists"):
            run(["table"], store, out.url, factor=3, overwrite=True)
        assert out.get(key) == b"mine"
        out.delete(key)
        if ours:
            out.put(key, ours)
    run(["table"], store, out.url, factor=3, overwrite=True)
    assert out.shown() == {"notes/a.txt", "table.parquet", "run.json", "report.html", "trace.json"}
    assert len(out.all_keys() - out.shown()) <= PARTS + 3
    assert_right(["table"], store, out.download(), factor=3)


@pytest.mark.parametrize("setting", ["update", "overwrite"])
def test_the_earlier_result_stays_when_the_run_that_replaces_it_stops(out, store, tmp_path, move, setting):
    run(ALL, store, out.url)
    make_store(store, seed=1)
    with pytest.raises(KeyboardInterrupt):
        run(ALL, store, out.url, progress=stop_after(2), **{setting: True})
    assert out.status() == "complete"
    assert (b"an update was interrupted" in out.get("run.json")) == (setting == "update")
    assert_right(ALL, make_store(tmp_path / "old.zarr"), out.download())
    move()
    assert run(ALL, store, out.url, **{setting: True}).card["parts_resumed"]
    assert_right(ALL, store, out.download())
    assert b"unfinished_update" not in out.get("run.json")


def test_an_object_that_appears_during_the_run_is_kept(out, store):
    with pytest.raises(InputError, match=r"table\.parquet exists"):
        run(["table"], store, out.url, progress=lambda *_: out.put("table.parquet", b"mine"))
    assert (out.get("table.parquet"), out.status()) == (b"mine", "running")
    out.delete("table.parquet")
    assert run(["table"], store, out.url).card["parts_resumed"] == PARTS
    assert_right(["table"], store, out.download())


def test_what_the_bucket_lost_is_done_again(out, store, move):
    with pytest.raises(KeyboardInterrupt):
        run(ALL, store, out.url, progress=stop_after(2))
    assert out.status() == "interrupted"
    move()
    assert run(ALL, store, out.url).card["parts_resumed"] >= 2
    out.delete("array.zarr/total/c/0/0")
    out.delete("table.parquet")
    run(ALL, store, out.url)
    assert_right(ALL, store, out.download())


def test_a_run_that_was_taken_over_stops(out, store):
    def take_over(done_bytes, total_bytes):
        out.put(".headrace/objects.json", b'{"format": 1}')

    with pytest.raises(StorageError, match="taken over"):
        run(["table"], store, out.url, progress=take_over)
    assert out.shown() == {"run.json"}


def test_each_reads_a_folder_of_a_bucket_and_updates_its_results_there(out, endpoint, tmp_path, move):
    inputs, kinds = Output(endpoint, tmp_path), ["table", "array"]

    def upload(name, seed):
        store = make_store(tmp_path / name, seed)
        for path in filter(Path.is_file, store.rglob("*")):
            inputs.put(str(path.relative_to(tmp_path)), path.read_bytes())

    upload("a.zarr", 0)
    upload("b.zarr", 1)
    inputs.put("b.zarr/c/3/0", b"damaged")
    with pytest.raises(HeadraceError, match=r"1 of 2 stores failed: b\.zarr"):
        run(kinds, inputs.url, out.url, each=True)
    assert out.status() == "failed"
    move()
    upload("b.zarr", 2)
    card = run(kinds, f"{inputs.url}/*.zarr", out.url, each=True, update=True).card
    assert [each["parts_resumed"] == each["parts_total"] for each in card["stores"]] == [True, False]
    for name in ("a.zarr", "b.zarr"):
        assert_right(kinds, tmp_path / name, out.download() / name)
    assert headrace.Result.open(out.url).dataset(store="b.zarr")["total"].shape == (24, 64)
    assert headrace.verify(out.url, sample="all").ok


def test_records_of_small_stores_are_saved_as_they_end_and_serve_another_machine(
    out, tmp_path, move, monkeypatch
):
    monkeypatch.setattr(working_copy, "SAVE_SECONDS", 0.01)
    stores, saved = [make_store(tmp_path / f"{name}.zarr") for name in "ab"], []
    job = {"each": True, "part_size": None}

    def wait_for_the_record(done, total):
        if done == total:
            eventually(lambda: b".record" in out.get(".headrace/objects.json"))
            saved.append(True)

    run(["table"], stores[:1], out.url, progress=wait_for_the_record, **job)
    assert saved
    move()
    card = run(["table"], stores, out.url, update=True, **job).card
    assert [each["parts_resumed"] for each in card["stores"]] == [1, 0]
    assert headrace.verify(out.url, sample="all").ok


def test_wrong_keys_are_refused_and_given_ones_reach_the_workers(
    out, store, endpoint, tmp_path, monkeypatch, caplog
):
    run(["array"], store, out.url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(InputError, match=r"403.*AWS_SECRET_ACCESS_KEY") as caught:
        run(["table"], store, out.url)
    assert "wrong-secret" not in str(caught.value) + caplog.text
    second = Output(endpoint, tmp_path)
    with using_credentials({"s3://private": {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}}):
        card = run(["table"], f"{out.url}/array.zarr", second.url, workers=2).card
    assert card["settings"]["workers"] == 2
    assert_right(["table"], out.download() / "array.zarr/total", second.download())


def test_a_large_object_goes_up_in_pieces(out, tmp_path):
    content = np.random.default_rng(0).bytes(20 << 20)
    (tmp_path / "large").write_bytes(content)
    with (tmp_path / "large").open("rb") as file:
        Bucket(out.url).upload("large", file)
    Bucket(out.url).download("large", tmp_path / "again")
    assert out.get("large") == (tmp_path / "again").read_bytes() == content
